"""Programs large enough for tiles, blocks and threads, judged against the same function in f64. This needs JAX."""
