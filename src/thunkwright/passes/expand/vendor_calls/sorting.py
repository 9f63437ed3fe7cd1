"""Library sorts, and the several spellings of top-k."""

from thunkwright.ir import Shape, ops
from thunkwright.ir.arrays import Array, function
from thunkwright.passes.expand.vendor_calls.call import LibraryCall, expands


@expands("__cub$DeviceRadixSort", "xla.gpu.ext.cub_sort_keys", "xla.gpu.ext.cub_sort_pairs")
def _radix_sort(call: LibraryCall) -> list[Array]:
    """A radix sort orders floats by their bits, but takes the two zeros as equal."""
    keys, *values = call.operands
    if len(values) > 1:
        raise call.refusal(f"{len(call.operands)} operands")
    compare = ops.Compare("GT" if call.config.number("descending") else "LT", keys.dtype.is_float)

    def precedes(x: Array, y: Array, *_: Array) -> list[Array]:
        return [x.apply(compare, y) & ~x.equals(y) if keys.dtype.is_float else x.apply(compare, y)]

    comparator = function("precedes", [Shape(x.dtype) for x in call.operands for _ in range(2)], precedes)
    return keys.build(ops.Sort((keys.rank - 1,), comparator, is_stable=True), *values).unpack()


@expands("TopK", "__gpu$TopK")
def _top_k(call: LibraryCall) -> list[Array]:
    (x,) = call.operands
    return x.build(ops.TopK(call.results[0].dims[-1])).unpack()


@expands("ApproxTopK", "PartialReduce")
def _approximate_top_k(call: LibraryCall) -> list[Array]:
    """Operands are n arrays and n initial values. The exact answer is one of those allowed."""
    first, *others = call.operands[: len(call.results)]
    (comparator,) = call.instr.op.called
    sort = ops.Sort((int(call.config.number("reduction_dim")),), comparator, is_stable=True)
    return [x.crop(call.results[0].dims) for x in first.build(sort, *others).unpack()]
