"""Hands subgraphs to kernel libraries. A compile imports this only if one is installed or asked for."""

from thunkwright.libraries.base import Library, Refusal, fusion_type
from thunkwright.libraries.catalogue import implement, register

__all__ = ["Library", "Refusal", "fusion_type", "implement", "register"]
