"""JAX's tridiagonal solve for inverse iteration, whose matrices are singular on purpose."""

import numpy as np

from thunkwright.ir import ops
from thunkwright.ir.arrays import Array, concatenate, repeat, stack, where
from thunkwright.passes.expand.vendor_calls.call import LibraryCall, expands

_BAND = 3  # a row is three entries of the matrix, from its first that is not zero, and then the right-hand sides


@expands("tridiagonal_solve_perturbed_ffi")
def _solve_perturbed(call: LibraryCall) -> list[Array]:
    """Elimination with partial pivoting. A pivot that would overflow the solution becomes eps * max |U|."""
    below, diagonal, above, rhs = call.operands
    if not rhs.shape.size:
        return [rhs]
    *batch, n, count = rhs.dims
    band = stack([below, diagonal, where(above.iota(-1) < n - 1, above, 0)], -1)
    rows = concatenate([band, rhs], -1).pad_to((*batch, n + 1, _BAND + count))
    upper, _ = repeat(n, [rows.like(0), _shifted(rows[..., :1, :])], [rows], _eliminate)
    info = np.finfo(rhs.dtype.numpy)
    largest = _size(upper[..., :_BAND]).reduce(ops.Maximum(), 0, [rhs.rank - 2, rhs.rank - 1])
    nudge = (largest * info.eps).maximum(info.tiny).reshape((*batch, 1, 1)).to(rhs.dtype)
    (x,) = repeat(n, [rhs.like(0).pad_to((*batch, n + 2, count))], [upper, nudge], _substitute)
    return [x[..., :n, :]]


def _size(x: Array) -> Array:
    return x.apply(ops.Abs())


def _shifted(row: Array) -> Array:
    """Without its first entry."""
    return concatenate([row[..., 1:_BAND], row[..., :1].like(0), row[..., _BAND:]], -1)


def _eliminate(i: Array, upper: Array, current: Array, rows: Array) -> list[Array]:
    following = rows.at(i + 1, -2)
    swap = (_size(following[..., :1]) > _size(current[..., :1])).stretch(current.dims)
    kept, other = where(swap, following, current), where(swap, current, following)
    factor = other[..., :1] / where(kept[..., :1].equals(0), 1, kept[..., :1])
    return [upper.updated(kept, {upper.rank - 2: i}), _shifted(other - factor.stretch(kept.dims) * kept)]


def _substitute(step: Array, x: Array, upper: Array, nudge: Array) -> list[Array]:
    i = upper.dims[-2] - 2 - step
    row = upper.at(i, -2)
    rest, pivot = row[..., _BAND:], row[..., :1]
    for j in range(1, _BAND):
        rest = rest - row[..., j : j + 1].stretch(rest.dims) * x.at(i + j, -2)
    largest = _size(rest).reduce(ops.Maximum(), 1, [rest.rank - 1]).reshape(pivot.dims)
    pivot = where(_size(pivot) < largest * np.finfo(x.dtype.numpy).tiny, nudge, pivot)
    return [x.updated(rest / pivot.stretch(rest.dims), {x.rank - 2: i})]
