"""Dots and convolutions on register tiles: preparing operands, walking tiles, and the shared micro-kernels."""
