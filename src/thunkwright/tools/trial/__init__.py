"""Runs a JAX script on XLA and on thunkwright, and sets the two runs side by side."""
