"""The cost, the losses and the descent loop, in pure JAX."""
