"""Sorts and top-ks in the forms that have kernels."""

from thunkwright.analysis.orders import Key
from thunkwright.backends.gpu.kernels.top_k import LARGEST_K
from thunkwright.backends.sorts import (
    fill_empty,
    forward_element,
    sort_by_keys,
    sort_last_dimension,
    sorting_order,
    widen_top_k,
)
from thunkwright.ir import Builder, Instr, ops
from thunkwright.passes import Rules
from thunkwright.passes.expand.sorting import take

_SHORT_ROW = 128  # several of these share a block when sorted

prepare_sorts = Rules("prepare_sorts")
prepare_sorts.rule(ops.Sort, ops.TopK)(fill_empty)
prepare_sorts.rule(ops.GetTupleElement)(forward_element)
prepare_sorts.rule(ops.Sort)(sort_last_dimension)
prepare_sorts.rule(ops.Sort)(sort_by_keys)


@prepare_sorts.rule(ops.TopK)
def sort_for_top_k(b: Builder, root: Instr) -> Instr | None:
    assert isinstance(root.op, ops.TopK)
    x, k = root.operands[0], root.op.k
    if k <= LARGEST_K and x.shape.dims[-1] > _SHORT_ROW:
        return None
    indices = b.slice(sorting_order(b, [Key(x, root.op.largest, total_order=True)]), x.shape.rank - 1, 0, k)
    return b.pack([take(b, x, indices), indices])


prepare_sorts.rule(ops.TopK)(widen_top_k)
