"""Rewriting sorts, top-ks and FFTs into the forms that have kernels. All that this adds around them can be fused."""

from thunkwright.analysis.orders import Key
from thunkwright.backends import sorts
from thunkwright.backends.cpu.algorithms.fft import MAX_COLUMN, radices
from thunkwright.backends.cpu.algorithms.top_k import MAX_WIDE_K
from thunkwright.ir import Builder, Instr, ops
from thunkwright.passes.expand.fft import simpler_fft
from thunkwright.passes.expand.sorting import take
from thunkwright.passes.rewrite import Rules

prepare_algorithms = Rules("prepare_algorithms")
prepare_algorithms.rule(ops.Sort, ops.TopK, ops.Fft)(sorts.fill_empty)
prepare_algorithms.rule(ops.GetTupleElement)(sorts.forward_element)
prepare_algorithms.rule(ops.Sort)(sorts.sort_last_dimension)
prepare_algorithms.rule(ops.Sort)(sorts.sort_by_keys)


@prepare_algorithms.rule(ops.TopK)
def sort_for_large_k(b: Builder, root: Instr) -> Instr | None:
    assert isinstance(root.op, ops.TopK)
    x, k = root.operands[0], root.op.k
    if k <= MAX_WIDE_K or (x.shape.dtype.size < 8 and 4 * k < x.shape.dims[-1]):
        return None
    indices = b.slice(sorts.sorting_order(b, [Key(x, root.op.largest, total_order=True)]), x.shape.rank - 1, 0, k)
    return b.pack([take(b, x, indices), indices])


prepare_algorithms.rule(ops.TopK)(sorts.widen_top_k)


@prepare_algorithms.rule(ops.Fft)
def reduce_fft(b: Builder, root: Instr) -> Instr | None:
    """Kernels take lengths with small factors. A real length must also be even, and an outer one short."""
    assert isinstance(root.op, ops.Fft)
    kind, (*outer, length), x = root.op.fft_type, root.op.fft_length, root.operands[0]
    is_real = kind in ("RFFT", "IRFFT")
    columns_fit = all(n <= MAX_COLUMN and radices(n) is not None for n in outer)
    if columns_fit and radices(length) is not None and not (is_real and length % 2):
        return None
    return simpler_fft(b, root.op, x)
