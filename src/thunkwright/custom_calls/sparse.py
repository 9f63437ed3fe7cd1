"""The product of a matrix in compressed sparse rows and a dense matrix or vector."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thunkwright.errors import ShapeError
from thunkwright.ir import DType, Instr, Shape
from thunkwright.ir.dtypes import C64, C128, F32, F64, S32, S64

TARGET = "cpu_csr_sparse_dense_ffi"

_ELEMENT_TYPES, _INDEX_TYPES = (S32, S64, F32, F64, C64, C128), (S32, S64)


@dataclass(frozen=True)
class SparseProduct:
    """Its operands are the entries' values, where each row starts, the entries' columns, and the dense factor.

    Starts are clamped to the entries that there are. An entry whose column is out of range adds nothing.
    """

    dtype: DType
    index_type: DType
    entries: int
    rows: int
    depth: int  # the sparse matrix's columns, and the dense one's rows
    width: int  # 1 for a vector

    def __call__(self, operands: list[NDArray[Any]], results: list[NDArray[Any]]) -> None:
        values, starts, columns, dense = operands
        dense, product = dense.reshape(self.depth, self.width), results[0].reshape(self.rows, self.width)
        starts, is_valid = starts.clip(0, self.entries), (columns >= 0) & (columns < self.depth)
        for row in range(self.rows):
            used = starts[row] + np.flatnonzero(is_valid[starts[row] : starts[row + 1]])
            with np.errstate(all="ignore"):  # NumPy only adds pairwise along a contiguous axis
                product[row] = np.multiply(dense[columns[used]].T, values[used], order="C").sum(1, product.dtype)


def bind(target: str, instr: Instr) -> SparseProduct | None:
    if target != TARGET:
        return None
    shapes, results = [x.shape for x in instr.operands], [leaf for _, leaf in instr.shape.leaves()]
    if len(shapes) == 4 and len(results) == 1 and shapes[3].rank in (1, 2) and results[0].rank:
        (values, starts, _, dense), rows = shapes, results[0].dims[0]
        dtype, index_type, entries = values.dtype, starts.dtype, values.size
        wanted = [
            Shape(dtype, (entries,)),
            Shape(index_type, (rows + 1,)),
            Shape(index_type, (entries,)),
            Shape(dtype, dense.dims),
            Shape(dtype, (rows, *dense.dims[1:])),
        ]
        fits = all(shape.compatible(other) for shape, other in zip(wanted, shapes + results, strict=True))
        if fits and dtype in _ELEMENT_TYPES and index_type in _INDEX_TYPES:
            return SparseProduct(dtype, index_type, entries, rows, dense.dims[0], (*dense.dims, 1)[1])
    raise ShapeError(
        f"{TARGET} cannot make {instr.shape} from {Shape.tuple_of(shapes)}",
        remedy="it makes T[m,n] from (T[e], I[m+1], I[e], T[k,n]), where n may be left out, I is s32 or s64, "
        f"and T is one of {', '.join(dtype.name for dtype in _ELEMENT_TYPES)}",
    )
