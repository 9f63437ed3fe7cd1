"""Thunks, the plain data that a compiled program is made of, and the passes over them."""
