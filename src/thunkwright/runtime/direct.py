"""The usual way to run a program: a builtin that never enters Python for ordinary arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from thunkwright.ir import Shape
from thunkwright.runtime.arguments import Array, dims_of, nest
from thunkwright.runtime.core import entry
from thunkwright.runtime.core.driver import DriverState
from thunkwright.runtime.core.entry import CallPlan, Leaf
from thunkwright.runtime.core.language import WORD
from thunkwright.runtime.host import address_of
from thunkwright.runtime.image import Image
from thunkwright.runtime.limits import lack_of_memory
from thunkwright.runtime.linked import Linked, aligned, lay_out


def make_builtin(image: Image, linked: Linked) -> Callable[..., Any]:
    kept: list[object] = [linked]  # all that the plan points to

    def keep(thing: Any) -> int:
        kept.append(thing)
        return address_of(thing) if isinstance(thing, np.ndarray) else id(thing)

    slots, layout = lay_out_call(image, linked.constant_offsets)
    result = image.result_shape
    is_nested = any(element.is_tuple for element in result.elements)
    plan = CallPlan.pack(
        commands=address_of(linked.commands),
        slots=keep(slots),
        parameters=keep(_parameter_leaves(image, linked.donated)),
        parameter_count=len(image.parameters),
        argument_count=-1 if any(shape.is_tuple for shape in image.parameter_shapes) else len(image.parameters),
        by_address=keep(np.arange(len(image.parameters), dtype=np.int64)) if any(linked.donated) else 0,
        results=keep(_result_leaves(image, linked.donated)),
        result_count=len(image.results),
        returns_tuple=result.is_tuple,
        constants=address_of(linked.constants),
        float_mode=linked.float_mode,
        check=keep(linked.signature.check),
        nest=keep(lambda leaves: nest(result, iter(leaves))) if is_nested else 0,
        refuse=keep(functools.partial(_refuse, sum(image.sizes))),
        **layout,
    )
    words = np.array(plan, np.int64)
    linked.table = words[CallPlan.words["commands"] :][:1]
    return linked.host.builtin(words, *kept)


def lay_out_call(image: Image, constant_offsets: dict[int, int]) -> tuple[Array, dict[str, int]]:
    """The slots of a `CallPlan`, and its fields that describe the scratch block of a call."""
    slots_offset = aligned(
        DriverState.size + WORD * (entry.FIRST_PARAMETER_BASE + len(image.parameters) + len(image.results))
    )
    temp_offsets, temps_end = lay_out(image, ("temp",), slots_offset + WORD * len(image.slots))
    local_stride = aligned(image.local_bytes, 128)
    return _based_slots(image, temp_offsets, constant_offsets), {
        "slot_count": len(image.slots),
        "scratch_bytes": temps_end + image.threads * local_stride,
        "slots_offset": slots_offset,
        "local_end_offset": temps_end + local_stride,
        "local_stride": local_stride,
        "threads": image.threads,
    }


def _refuse(needed: int) -> NoReturn:
    raise lack_of_memory(needed)


def _based_slots(image: Image, temp_offsets: dict[int, int], constant_offsets: dict[int, int]) -> Array:
    """Each slot as one of the entry's bases and an offset from it."""
    places = np.zeros((len(image.kinds) + 1, 2), np.int64)  # the last row, for NO_ALLOCATION, stays NO_BASE
    for base, offsets in ((entry.SCRATCH_BASE, temp_offsets), (entry.CONSTANT_BASE, constant_offsets)):
        places[list(offsets), 0], places[list(offsets), 1] = base, list(offsets.values())
    for base, index in enumerate(image.parameters + image.results, entry.FIRST_PARAMETER_BASE):
        places[index, 0] = base
    slots: Array = places[image.slots[:, 0]]
    slots[:, 1] += image.slots[:, 1]
    return slots


def _parameter_leaves(image: Image, donated: Sequence[bool]) -> Array:
    shapes = [leaf for shape in image.parameter_shapes for _, leaf in shape.leaves()]
    fields = [
        {
            "bytes": shape.bytes,
            "flags": entry.DONATABLE if is_donated else entry.READABLE,
            "scalar_type": 0 if is_donated or dims_of(shape) else id(shape.dtype.numpy.type),
        }
        for shape, is_donated in zip(shapes, donated, strict=True)
    ]
    return _leaves(shapes, fields)


def _result_leaves(image: Image, donated: Sequence[bool]) -> Array:
    donors = {index: number for number, index in enumerate(image.parameters) if donated[number]}
    assert all(image.kinds[index] == "result" or index in donors for index in image.results)
    fields = [{"bytes": image.sizes[index], "donor": donors.get(index, -1)} for index in image.results]
    return _leaves([leaf for _, leaf in image.result_shape.leaves()], fields)


def _leaves(shapes: Sequence[Shape], fields: Sequence[dict[str, int]]) -> Array:
    """An array of `Leaf`, followed by the dimensions that they point to."""
    dims = [size for shape in shapes for size in dims_of(shape)]
    table = np.empty(len(shapes) * Leaf.size // WORD + len(dims), np.int64)
    words: list[int] = []
    next_dims = address_of(table) + len(shapes) * Leaf.size
    for shape, others in zip(shapes, fields, strict=True):
        rank = len(dims_of(shape))
        words += Leaf.pack(descr=id(shape.dtype.numpy), rank=rank, dims=next_dims, **others)
        next_dims += rank * WORD
    table[:] = words + dims
    return table
