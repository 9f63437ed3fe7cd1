"""The intermediate representation: types, shapes, ops and the graph."""

from thunkwright.ir import dtypes, ops
from thunkwright.ir.builder import Builder, define, reducer
from thunkwright.ir.dtypes import DType
from thunkwright.ir.graph import Computation, Instr, Module
from thunkwright.ir.shapes import Layout, Shape
from thunkwright.ir.verifier import verify

__all__ = [
    "Builder", "Computation", "DType", "Instr", "Layout", "Module", "Shape", "define", "dtypes", "ops", "reducer",
    "verify",
]  # fmt: skip
