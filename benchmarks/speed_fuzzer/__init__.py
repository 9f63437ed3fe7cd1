"""Random JAX programs, each timed beside XLA."""
