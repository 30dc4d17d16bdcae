"""What `solve` needs to run the steps of `core` inside a JAX program: no NumPy, no callbacks."""
