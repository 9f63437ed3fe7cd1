"""Reading a part of an updated array without making the array."""

import math

from thunkwright.ir import Builder, Instr, ops
from thunkwright.ir.arrays import Array, results_on_arrays, where
from thunkwright.ir.dtypes import S32
from thunkwright.passes.updates.regions import Access, Region
from thunkwright.passes.updates.table import update_of

_COMPARISONS_PER_ELEMENT = 2  # matching each box with each must cost less than a pass over the array


def after_update(b: Builder, update: Instr, written: Access, wanted: Region, before: Array) -> Array | None:
    """What `wanted` holds after `update`, given what it held before. None if their boxes are too unlike."""
    region, values = written.region, written.to_contents(Array(b, update_of(update)))
    if region is wanted and region.count == 1:
        return _combine(update, before, values, written.fits and region.spread(written.fits))
    if region.is_one_box and wanted.is_one_box:
        return _shifted(update, written, values, wanted, before)
    is_aligned = region.sizes == wanted.sizes and all(region.sizes[d] == 1 for d in region.starts)
    if not is_aligned or region.batch != wanted.batch or region.starts.keys() != wanted.starts.keys():
        return None
    comparisons = math.prod(wanted.boxes) * max(region.count, wanted.count)
    if not region.starts or comparisons > _COMPARISONS_PER_ELEMENT * math.prod(region.dims):
        return None
    return _matched(update, written, values, wanted, before)


def _combine(update: Instr, before: Array, values: Array, is_hit: Array | None) -> Array:
    if isinstance(update.op, ops.Scatter):
        values = Array(before.b, results_on_arrays(before.b, update.op.to_apply, [before.instr, values.instr])[0])
    return values if is_hit is None else where(is_hit, values, before)


def _shifted(update: Instr, written: Access, values: Array, wanted: Region, before: Array) -> Array:
    """Each is one box. The update is padded so that the wanted box lies within it wherever the two are."""
    region = written.region
    moving = [d for d, size in enumerate(region.dims) if min(region.sizes[d], wanted.sizes[d]) < size]
    padding = tuple((size, size, 0) if d in moving else (0, 0, 0) for d, size in enumerate(wanted.sizes))
    zero = next(iter((wanted.starts | region.starts).values()), before.scalar(0, S32)).reshape(()) * 0

    def start(box: Region, d: int) -> Array:
        return box.starts[d].reshape(()) if d in box.starts else zero

    def seen(x: Array) -> Array:
        offsets = {d: start(wanted, d) - start(region, d) + wanted.sizes[d] for d in moving}
        padded = x.reshape(region.sizes).build(ops.Pad(padding), x.scalar(0))
        return padded.window(offsets, wanted.sizes).reshape(wanted.contents)

    is_hit = region.spread(written.fits or before.scalar(0, S32).equals(0).reshape([1]))
    return _combine(update, before, seen(values), seen(is_hit))


def _matched(update: Instr, written: Access, values: Array, wanted: Region, before: Array) -> Array:
    """Boxes are equal or apart. The update goes to the first of each set of equal wanted boxes, which the rest copy."""
    lead, wanted_keys, written_keys = len(wanted.boxes), _keys(wanted), _keys(written.region)
    if written.fits:
        written_keys = where(written.fits, written_keys, -1)
    if written.region.count == 1:
        is_hit = wanted_keys.equals(written_keys.stretch(wanted.boxes))
        return _combine(update, before, values.stretch(wanted.contents), wanted.spread(is_hit))
    assert isinstance(update.op, ops.Scatter)
    window, batch = tuple(range(lead, before.rank)), tuple(range(lead - 1))
    scatter = ops.Scatter(window, (lead - 1,), (lead - 1,), lead, update.op.to_apply, batch, batch)
    firsts = before.build(scatter, _first_places(written_keys, wanted_keys), values)
    gather = ops.Gather(window, (lead - 1,), (lead - 1,), lead, (*[1] * lead, *before.dims[lead:]), batch, batch)
    return firsts.build(gather, _first_places(wanted_keys, wanted_keys))


def _keys(region: Region) -> Array:
    """A number for each box that tells where it is."""
    (_, keys), *rest = region.starts.items()
    for d, start in rest:
        keys = keys * region.dims[d] + start
    return keys


def _first_places(keys: Array, among: Array) -> Array:
    """Where each key first stands along the last dimension of `among`: past its end, if nowhere."""
    last, count = keys.rank - 1, among.dims[-1]
    pairs = (*keys.dims, count)
    is_equal = keys.broadcast(pairs, range(last + 1)).equals(among.broadcast(pairs, [*range(last), last + 1]))
    return where(is_equal, is_equal.iota(-1), count).reduce(ops.Minimum(), count, [last + 1])
