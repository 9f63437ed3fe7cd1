"""Fusion: which values get memory (`stages`), which stages run together (`groups`), and in what tiles."""

from thunkwright.fusion.fuse import Fuse

__all__ = ["Fuse"]
