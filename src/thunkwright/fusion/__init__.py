"""Fusion: which values get memory (`stages`), which stages run block by block together (`groups`), and in what tiles."""

from thunkwright.fusion.fuse import Fuse

__all__ = ["Fuse"]
