"""A concatenation of many pieces, as a loop over a table of copies. Its code does not grow with their number."""

import itertools
import math

import numpy as np

from thunkwright.backends.cpu.algorithms.support import ceil_div, share, smaller, task_count
from thunkwright.codegen.kernel import Frame, Implementation, Kernel
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import Value, transposed
from thunkwright.fusion.loops import idioms
from thunkwright.fusion.loops.plan import UNFUSED, is_unfused
from thunkwright.fusion.stages import MOST_ARRAYS
from thunkwright.ir import Builder, Instr, dtypes, ops
from thunkwright.ir.dtypes import U8
from thunkwright.passes.rewrite import Rules
from thunkwright.target import Target

# A fusion chooses among the pieces at every vector, and has code for each. That is better up to:
_MOST_FUSED = 16
_MOST_FUSED_SMALL = 256  # since a piece that is computed would need a launch of its own
_SMALL_PIECE = 128  # elements
_SMALL_PIECES_PER_FUSION = 32

_BLOCK_BYTES = 16 << 10  # of the result, which stay in the nearest cache while the pieces fill them in
_MOST_CUTS = 1024  # in long pieces, which bounds the table
_WORTH_A_CALL = 128  # bytes
_BYTES_PER_NANOSECOND = 16
_WIDEST_SQUARE = 16  # lanes

prepare_concatenations = Rules("prepare_concatenations")


def _is_inner(instr: Instr) -> bool:
    """Whether it is a concatenation that only serves as a piece of a longer one."""
    return isinstance(instr.op, ops.Concatenate) and [user.op for user in instr.users] == [instr.op]


def _pieces(root: Instr) -> list[Instr]:
    pieces, pending, opened = [], list(reversed(root.operands)), set()
    while pending:
        piece = pending.pop()
        if _is_inner(piece) and piece not in opened:  # opening a repeated piece each time would take exponential time
            opened.add(piece)
            pending += reversed(piece.operands)
        elif piece.shape.size:
            pieces.append(piece)
    return pieces


def _is_small_and_computed(piece: Instr) -> bool:
    while isinstance(piece.op, ops.Reshape):
        piece = piece.operands[0]
    return piece.shape.size < _SMALL_PIECE and not isinstance(piece.op, ops.Parameter | ops.GetTupleElement)


@prepare_concatenations.rule(ops.Concatenate)
def copy_many_pieces(b: Builder, root: Instr) -> Instr | None:
    """Keeps it out of fusion. Small pieces are still computed some at a time, by fused concatenations."""
    if is_unfused(root) or _is_inner(root):
        return None
    pieces = _pieces(root)
    if len(pieces) <= (_MOST_FUSED_SMALL if root.shape.size < _SMALL_PIECE * len(pieces) else _MOST_FUSED):
        return None
    operands = []
    for is_small, neighbours in itertools.groupby(pieces, _is_small_and_computed):
        run, step = list(neighbours), _SMALL_PIECES_PER_FUSION if is_small else 1
        groups = (run[start : start + step] for start in range(0, len(run), step))
        operands += [b.add(root.op, *group) if len(group) > 1 else group[0] for group in groups]
    whole = b.add(root.op, *operands)
    whole.attributes = {**whole.attributes, "backend_config": UNFUSED}
    return whole


@prepare_concatenations.rule(ops.Reduce)
def combine_stacked_pieces(b: Builder, root: Instr) -> Instr | None:
    """A reduction that only undoes a stack needs no copies: it combines the pieces, pair by pair."""
    assert isinstance(root.op, ops.Reduce)
    stack, combine = root.operands[0], idioms.monoid(root.op.to_apply)
    if not (combine and is_unfused(stack) and len(stack.users) == 1 and len(stack.operands) <= MOST_ARRAYS):
        return None
    dims, dtype = root.shape.dims, root.shape.dtype
    if stack.op != ops.Concatenate(root.op.dimensions) or any(x.shape.size != root.shape.size for x in stack.operands):
        return None
    terms = [b.broadcast(root.operands[1], dims), *(b.reshape(x, dims) for x in stack.operands)]
    terms = [b.convert(x, idioms.accumulator_type(dtype)) for x in terms]
    while len(terms) > 1:
        terms = [*terms[2:], b.add(combine, *terms[:2])]
    return b.convert(terms[0], dtype)


def implement_concatenate(instr: Instr, target: Target) -> Implementation:
    assert isinstance(instr.op, ops.Concatenate)
    shape, count = instr.shape, len(instr.operands)
    rows = math.prod(shape.dims[: instr.op.dimensions[0]])
    widths = [x.shape.size // rows * shape.dtype.size for x in instr.operands]
    if len(set(widths)) == 1 and widths[0] in (1, 2, 4, 8):
        side = min(_WIDEST_SQUARE, target.vector_bytes // widths[0])
        if min(rows, count) >= side:
            return _by_squares(rows, count, widths[0], side, target)
    return _by_rows(rows, widths, target)


def _by_squares(rows: int, count: int, width: int, side: int, target: Target) -> Implementation:
    """Each piece is one column, so squares are transposed in registers. The last of a row or column overlaps."""
    word, bands = dtypes.unsigned(8 * width), ceil_div(rows, side)
    bands_per_block = max(1, _BLOCK_BYTES // (side * side * width * ceil_div(count, side)))
    blocks = ceil_div(bands, bands_per_block)
    tasks = task_count(target, blocks, rows * count * width / _BYTES_PER_NANOSECOND)

    def body(frame: Frame) -> None:
        fn, result = frame.fn, frame.argument(count, word)
        with share(frame, blocks, tasks) as block, fn.loop(0, count, side) as next_column:
            column = smaller(next_column, count - side)
            sources = [frame.chosen_argument(column + k, word) for k in range(side)]
            with fn.loop(block * bands_per_block, smaller((block + 1) * bands_per_block, bands)) as band:
                row = smaller(band * side, rows - side)
                for k, vector in enumerate(transposed([(source + row).load(side) for source in sources])):
                    (result + (row * count + column) + k * count).store(vector)

    return Implementation([Kernel("concatenate", body, tasks)])


def _by_rows(rows: int, widths: list[int], target: Target) -> Implementation:
    """A block copies one stretch of one piece, in several rows. `widths` are in bytes."""
    total = sum(widths)
    longest = max(_BLOCK_BYTES, total // _MOST_CUTS)
    stretches = []
    for number, (width, end) in enumerate(zip(widths, itertools.accumulate(widths), strict=True)):
        for start in range(0, width, longest):
            size = min(longest, width - start)
            stretches.append((number, width, start, end - width + start, size, _move_size(size)))
    moves = sorted({move for *_, move in stretches})
    rows_per_block = max(1, _BLOCK_BYTES // total)
    blocks = ceil_div(rows, rows_per_block) * len(stretches)
    tasks = task_count(target, blocks, rows * total / _BYTES_PER_NANOSECOND)

    def body(frame: Frame) -> None:
        fn, result = frame.fn, frame.argument(len(widths), U8)
        with share(frame, blocks, tasks) as block:
            number, width, start, offset, size, own_move = (
                fn.table(np.array(column, np.int64))[block % len(stretches)] for column in zip(*stretches, strict=True)
            )
            first = block / len(stretches) * rows_per_block
            destination, source = result + offset, frame.chosen_argument(number, U8) + start
            for move in moves:
                with (
                    fn.when(own_move.eq(move)) if len(moves) > 1 else fn.scope(),
                    fn.loop(first, smaller(first + rows_per_block, rows)) as row,
                ):
                    _copy(destination + row * total, source + row * width, size, move)

    return Implementation([Kernel("concatenate", body, tasks)])


def _move_size(size: int) -> int:
    """The power of two of which two moves cover `size` bytes, or 0 if it is worth a call."""
    return 1 << (size.bit_length() - 1) if size < _WORTH_A_CALL else 0


def _copy(destination: Pointer, source: Pointer, size: Value, move: int) -> None:
    if not move:
        destination.copy_from(source, size)
        return
    for start in 0, size - move:
        (destination + start).copy_from(source + start, move)
