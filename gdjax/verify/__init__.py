"""Independent checks, sharing no code with the fast path."""
