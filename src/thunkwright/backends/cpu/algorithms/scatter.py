"""A scatter of whole rows, shared out by destination.

Every task reads all the places, in vectors, and applies the updates to its own rows in their order. So no task needs a
partial result, and any reducer will do.
"""

import dataclasses
import math

from thunkwright.backends.cpu.algorithms.support import compress, count_lanes, each_vector, smaller
from thunkwright.codegen import elements
from thunkwright.codegen.kernel import MAX_TASKS, Frame, Implementation, Kernel
from thunkwright.fusion import costs
from thunkwright.fusion.loops import idioms
from thunkwright.fusion.loops.plan import UNFUSED
from thunkwright.fusion.prepare.scatters import WindowList
from thunkwright.ir import Builder, Instr, ops
from thunkwright.ir.dtypes import S32, S64, U32
from thunkwright.target import Target

_FEWEST_UPDATES = 16_384  # elements
_RUN = 8192  # places, of which a task lists its own before it applies them
_AHEAD, _LINES_AHEAD = 16, 4  # updates, and cache lines of each. Their places are no pattern that a core could follow
_BLOCK_BYTES = 256  # of neighbouring rows with one owner, so that threads share few cache lines
_BLOCKS_PER_THREAD = 4  # with fewer, they would have unequal shares
_GOLDEN_RATIO = 0x9E3779B1  # times 2**32. Multiples of it spread any run of blocks evenly


def scatter_by_destination(b: Builder, instr: Instr, threads: int) -> Instr | None:
    """The form that has this kernel, unless threads have a cheaper way to share the scatter."""
    op, target, updates = instr.op, instr.operands[0].shape, instr.operands[-1].shape
    assert isinstance(op, ops.Scatter)
    moved = op.scatter_dims_to_operand_dims
    is_plain = instr.shape.is_array and target.dtype.numpy.kind in "fiu" and target.dtype.size >= 4
    if not is_plain or op.input_batching_dims or moved != tuple(range(len(moved))) or not WindowList.is_possible(instr):
        return None
    rows, width = math.prod(target.dims[: len(moved)]), math.prod(target.dims[len(moved) :])
    disjoint = math.prod(updates.dims[d] for d in idioms.disjoint_update_dims(instr))
    if disjoint != width or rows >= 1 << 31 or not _is_worthwhile(instr, rows, width, threads):
        return None
    windows = WindowList(b, instr)
    of_rows = dataclasses.replace(windows.op, update_window_dims=(1,), inserted_window_dims=(0,))
    of_rows = dataclasses.replace(of_rows, scatter_dims_to_operand_dims=(0,))
    listed = windows.updates[0].reshape((*windows.places.dims, width))
    scattered = windows.targets[0].reshape((rows, width)).build(of_rows, windows.places, listed)
    scattered.instr.attributes = {**scattered.instr.attributes, "backend_config": UNFUSED}
    return scattered.reshape(target.dims).instr


def _is_worthwhile(instr: Instr, rows: int, width: int, threads: int) -> bool:
    target, updates = instr.operands[0].shape, instr.operands[-1].shape
    has_cheap_partials = idioms.monoid(instr.op.called[0]) and 2 * threads * target.size < updates.size
    has_wide_rows = width * target.dtype.size >= threads * _BLOCK_BYTES  # of which each thread can take a stretch
    has_enough_rows = (
        rows >= threads * _BLOCKS_PER_THREAD and target.bytes >= threads * _BLOCKS_PER_THREAD * _BLOCK_BYTES
    )
    is_large = updates.size >= _FEWEST_UPDATES and threads >= costs.MANY_THREADS
    return is_large and has_enough_rows and not has_cheap_partials and not has_wide_rows


def implement_scatter(instr: Instr, target: Target) -> Implementation:
    """It updates its first operand in place."""
    (rows, width), [count], dtype = instr.shape.dims, instr.operands[1].shape.dims, instr.shape.dtype
    tasks, block_bits = min(target.threads, MAX_TASKS), ((_BLOCK_BYTES - 1) // (width * dtype.size)).bit_length()
    share = -(-(1 << 32) // tasks)  # of the hashes of blocks
    place_lanes, lanes = target.vector_bytes // S32.size, target.vector_bytes // dtype.size
    per_line = 64 // dtype.size

    def body(frame: Frame) -> None:
        fn, places = frame.fn, frame.argument(1, S32)
        updates, result, own = frame.argument(2, dtype), frame.argument(3, dtype), frame.local(S32, _RUN + place_lanes)
        low, high = (smaller(task * share, 1 << 32) for task in (frame.task, frame.task + 1))
        with fn.loop(0, count, _RUN) as first:
            found = fn.variable(fn.index(0))
            for offset, mask in each_vector(fn, smaller(count - first, _RUN), place_lanes):
                place = (places + first + offset).load(place_lanes, mask).to(U32)
                hashed = (place >> block_bits) * _GOLDEN_RATIO
                is_own = (hashed - low.to(U32) < (high - low).to(U32)) & (place < rows)
                is_own = is_own if mask is None else is_own & mask
                numbers = fn.vector(S32, range(place_lanes)) + (first + offset).to(S32)
                (own + found.get()).store(compress(numbers, is_own))
                found.set(found.get() + count_lanes(is_own))
            with fn.loop(0, found.get()) as turn:
                number, later = (own[at].to(S64) for at in (turn, smaller(turn + _AHEAD, found.get() - 1)))
                for line in range(0, min(width, _LINES_AHEAD * per_line), per_line):
                    (updates + later * width + line).prefetch()
                    (result + places[later].to(S64) * width + line).prefetch()
                row, update = result + places[number].to(S64) * width, updates + number * width
                at_once = lanes if width > 1 else 1
                for offset, mask in each_vector(fn, width, at_once):
                    operands = [(x + offset).load(at_once, mask) for x in (row, update)]
                    (row + offset).store(elements.evaluate(instr.op.called[0], operands)[0], mask)

    return Implementation([Kernel("scatter", body, tasks)])
