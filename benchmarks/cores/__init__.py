"""How programs scale with the number of cores: projected from one core, or measured beside XLA."""
