"""Finding the minimum: what the steps of `core` are evaluated on, and preconditioned by."""
