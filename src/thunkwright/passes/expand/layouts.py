"""Takes layouts out of a module. Only `bitcast` depends on them, so it is spelled out first."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from thunkwright.errors import UnsupportedError
from thunkwright.ir import Builder, Layout, Module, Shape, dtypes, ops
from thunkwright.ir.arrays import Array, stack
from thunkwright.ir.ops import Dims


def expand_bitcasts(module: Module) -> bool:
    """Each bitcast lays its operand out as it lies in memory, and reads its result from that."""
    changed = False
    for computation in module.computations():
        # The shapes are noted first, since an operand that is replaced loses its layout.
        found = [(x, x.operands[0].shape) for x in computation.instructions if type(x.op) is ops.Bitcast]
        for instr, source in found:
            if _memory_bits(source) != _memory_bits(instr.shape):
                raise UnsupportedError(
                    f"bitcast {instr.name} reads {source} as {instr.shape}, which takes another amount of memory",
                    location=instr.location,
                )
            x = Array(Builder(computation, instr), instr.operands[0])
            computation.replace(instr, _bitcast(x, source, instr.shape).instr)
            changed = True
    return changed


def drop_layouts(module: Module) -> bool:
    """Make arrays row-major, and forget what served the old plan: copies, control edges, threads, the schedule."""
    changed = module.is_scheduled or bool(module.uncalled)
    module.is_scheduled, module.uncalled = False, []
    changed |= module.attributes.pop("entry_computation_layout", None) is not None

    @functools.cache
    def plain(shape: Shape) -> Shape:
        return Shape(shape.dtype, shape.dims, None, tuple(map(plain, shape.elements)), shape.dynamic)

    for computation in module.computations():
        changed |= computation.execution_thread != module.entry.execution_thread
        computation.execution_thread = module.entry.execution_thread
        for instr in computation.instructions:
            if (instr.shape.layout or instr.shape.elements) and (shape := plain(instr.shape)) != instr.shape:
                computation.update(instr, shape=shape)
                changed = True
            if instr.control_predecessors and not computation.has_side_effect:
                for before in instr.control_predecessors:
                    computation.remove_control_edge(before, instr)
                changed = True
            if type(instr.op) is ops.Copy:
                computation.replace(instr, instr.operands[0])
                changed = True
    return changed


def drop_buffer_types(module: Module) -> bool:
    """A pinned buffer, `b(f32[2])`, becomes the array that it holds."""

    def held(leaf: Shape) -> Shape:
        return leaf.elements[0] if leaf.elements else leaf

    changed = False
    for instr in module.instructions():
        if instr.shape.elements and (shape := instr.shape.map_leaves(held)) != instr.shape:
            instr.parent.update(instr, shape=shape)
            changed = True
    return changed


class _Tiling(NamedTuple):
    """One level of tiles: `dims` are merged and padded, then split, and the parts within a tile moved last."""

    dims: Dims
    merged: Dims
    padded: Dims
    split: Dims
    order: Dims


def _layout(shape: Shape) -> Layout:
    return shape.layout or Layout.row_major(shape.rank)


def _tilings(shape: Shape) -> Iterator[_Tiling]:
    layout = _layout(shape)
    dims = tuple(shape.dims[d] for d in reversed(layout.minor_to_major))
    for tile in layout.tiles:
        wide = (1,) * (len(tile) - len(dims)) + dims
        outer, extents, carried = wide[: len(wide) - len(tile)], [], 1
        for size, step in zip(wide[len(outer) :], tile, strict=True):
            carried *= size
            if step > 0:  # `*` merges a dimension into the next
                extents.append((carried, -(-carried // step), step))
                carried = 1
        split = (*outer, *(n for _, count, step in extents for n in (count, step)))
        order = (*range(len(outer)), *range(len(outer), len(split), 2), *range(len(outer) + 1, len(split), 2))
        merged, padded = [size for size, _, _ in extents], [count * step for _, count, step in extents]
        yield _Tiling(dims, (*outer, *merged), (*outer, *padded), split, order)
        dims = tuple(split[d] for d in order)


def _element_bits(shape: Shape) -> int:
    return _layout(shape).element_bits or 8 * shape.dtype.size


def _memory_bits(shape: Shape) -> int:
    sizes = [shape.size, *(math.prod(tiling.split) for tiling in _tilings(shape))]
    return sizes[-1] * _element_bits(shape)


def _inverse(order: Dims) -> list[int]:
    return [order.index(d) for d in range(len(order))]


def _bitcast(x: Array, source: Shape, result: Shape) -> Array:
    x = x.transpose(reversed(_layout(source).minor_to_major))
    for tiling in _tilings(source):
        x = x.reshape(tiling.merged).pad_to(tiling.padded).reshape(tiling.split).transpose(tiling.order)
    if (source.dtype, _element_bits(source)) != (result.dtype, _element_bits(result)):
        x = _from_words(_to_words(x, _element_bits(source)), result)
    for tiling in reversed(list(_tilings(result))):
        x = x.reshape(tiling.split[d] for d in tiling.order).transpose(_inverse(tiling.order))
        x = x.reshape(tiling.padded).crop(tiling.merged)
    order = _layout(result).minor_to_major[::-1]
    return x.reshape(result.dims[d] for d in order).transpose(_inverse(order))


def _word(bits: int) -> dtypes.DType:
    if f"u{bits}" not in dtypes.BY_NAME:
        raise UnsupportedError(f"bitcast cannot change the type of elements that are stored in {bits} bits")
    return dtypes.unsigned(bits)


def _to_words(x: Array, bits: int) -> Array:
    """The unsigned integers that hold the elements, each of which takes `bits`."""
    if x.dtype.is_complex:
        return _to_words(stack([x.apply(ops.Real()), x.apply(ops.Imag())], -1), bits // 2)
    return (x if x.dtype is dtypes.PRED else x.view(_word(x.dtype.bits))).to(_word(bits))


def _from_words(words: Array, result: Shape) -> Array:
    dtype = result.dtype.real
    word = _word(_element_bits(result) * dtype.bits // result.dtype.bits)
    if (ratio := word.bits // words.dtype.bits) > 1:
        words = words.reshape((words.shape.size // ratio, ratio))
    words = words.view(word)
    x = words.to(dtype) if dtype is dtypes.PRED else words.to(_word(dtype.bits)).view(dtype)
    if result.dtype.is_complex:
        parts = x.reshape((x.shape.size // 2, 2))
        return parts[:, 0].apply(ops.Complex(), parts[:, 1])
    return x
