"""Top-k: scan a row for the few elements that beat the k-th best so far."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from thunkwright.backends.cpu.algorithms.quicksort import MAX_SCALAR_SORT, sort_words
from thunkwright.backends.cpu.algorithms.support import (
    ceil_div,
    each_vector,
    larger,
    mask_bits,
    pieces_per_row,
    share,
    smaller,
    task_count,
    word_range,
)
from thunkwright.codegen.kernel import Frame, Implementation, Kernel
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.orders import Encoding
from thunkwright.codegen.values import Value, any_lane, concatenate, select
from thunkwright.ir import ops
from thunkwright.ir.dtypes import PRED, S32, S64, U32, U64
from thunkwright.ir.graph import Instr
from thunkwright.target import Target

_BLOCK_VECTORS = 4
_MAX_BLOCK = 64
_CHUNK = 1024  # how many elements to scan between looks at the number of candidates
_REGISTER_VECTORS = 4
MAX_WIDE_K = 256  # for 64-bit keys, which leave no room in a word for a position; `prepare` sorts beyond this


class _Row(NamedTuple):
    elements: Pointer
    length: int | Value  # well above k, if it is only known at run time
    index_of: Callable[[Value], Value]  # from a position to the index that is reported


def implement_top_k(instr: Instr, target: Target) -> Implementation:
    assert isinstance(instr.op, ops.TopK)
    shape, k = instr.operands[0].shape, instr.op.k
    length = shape.dims[-1]
    rows = shape.size // length
    encoding = Encoding(shape.dtype, instr.op.largest)
    storage = encoding.storage
    row_nanoseconds = length / 10 + 2 * min(length, 16 * k)
    pieces = max(1, min(pieces_per_row(target, rows, row_nanoseconds), length // (16 * k + 2 * _MAX_BLOCK)))
    tasks = task_count(target, rows, rows * row_nanoseconds) if pieces == 1 else 1
    finalists = pieces * k

    def workspace(frame: Frame) -> tuple[Pointer, Pointer]:
        """The best of each piece: their values and their indices."""
        start = frame.argument(3, S64)
        return start.cast(storage), (start + rows * finalists).cast(S32)

    def select_in_pieces(frame: Frame) -> None:
        row, piece = frame.task / pieces, frame.task % pieces
        start, stop = piece * length / pieces, (piece + 1) * length / pieces
        elements = frame.argument(0, storage) + (row * length + start)
        values, indices = (array + frame.task * k for array in workspace(frame))
        _select(frame, encoding, _Row(elements, stop - start, lambda i: (start + i).to(S32)), k, values, indices)

    def select_in_rows(frame: Frame) -> None:
        with share(frame, rows, tasks) as row:
            values, indices = frame.argument(1, storage) + row * k, frame.argument(2, S32) + row * k
            if pieces == 1:
                elements = frame.argument(0, storage) + row * length
                _select(frame, encoding, _Row(elements, length, lambda i: i.to(S32)), k, values, indices)
            else:
                elements, origins = (array + row * finalists for array in workspace(frame))
                _select(frame, encoding, _Row(elements, finalists, lambda i: origins[i]), k, values, indices)

    finish = Kernel("top_k", select_in_rows, tasks)
    if pieces == 1:
        return Implementation([finish])
    kernels = [Kernel("top_k_pieces", select_in_pieces, rows * pieces), finish]
    return Implementation(kernels, rows * finalists * (S64.size + S32.size))


def _select(frame: Frame, encoding: Encoding, row: _Row, k: int, values: Pointer, indices: Pointer) -> None:
    is_short = isinstance(row.length, int) and row.length <= _MAX_BLOCK
    fits_registers = k * encoding.word.size <= _REGISTER_VECTORS * frame.fn.target.vector_bytes
    by_sorting = encoding.word is S32 and (is_short or not fits_registers)
    best = (_select_by_sorting if by_sorting else _select_by_insertion)(frame, encoding, row, k)
    with frame.fn.loop(0, k) as i:
        at = best[i].to(U32).to(S64)
        values[i], indices[i] = row.elements[at], row.index_of(at)


def _select_by_insertion(frame: Frame, encoding: Encoding, row: _Row, k: int) -> Pointer:
    """Keeps the best so far in order. An insertion moves whole vectors, with no branch."""
    fn, word = frame.fn, encoding.word
    lanes = fn.target.vector_bytes // word.size
    room = ceil_div(k, lanes) * lanes
    keys, positions = fn.stack(word, room), fn.stack(word, room)
    lowest, highest = word_range(word)

    def slots() -> Iterator[int | Value]:
        """Constant offsets keep a short list in registers."""
        if room <= _REGISTER_VECTORS * lanes:
            yield from range(0, room, lanes)
        else:
            with fn.loop(0, room, lanes) as i:
                yield i

    for i in slots():
        keys[i] = positions[i] = fn.constant(word, highest, lanes)

    def insert(at: Value, is_filling: bool = False) -> None:
        key, position = encoding.load(row.elements + at), at.to(word)
        earlier = [fn.variable(fn.constant(word, lowest, lanes)) for _ in range(2)]
        for i in slots():
            here = [(array + i).load(lanes) for array in (keys, positions)]
            before = [x.get().shuffle(range(lanes - 1, 2 * lanes - 1), y) for x, y in zip(earlier, here, strict=True)]
            moves, follows = key < here[0], key < before[0]
            if is_filling:  # an empty slot also gives way to the highest key
                moves |= fn.vector(word, range(lanes)) >= (at - i).to(word)
            keys[i] = select(moves, larger(before[0], key), here[0])
            positions[i] = select(moves, select(follows, before[1], position), here[1])
            for variable, value in zip(earlier, here, strict=True):
                variable.set(value)

    head = max(k, _BLOCK_VECTORS * lanes)
    with fn.loop(0, min(head, row.length) if isinstance(row.length, int) else head) as at:
        insert(at, is_filling=True)
    if isinstance(row.length, Value) or row.length > head:
        _scan(encoding, row.elements, fn.index(head), fn.index(row.length), lambda: keys[k - 1], insert)
    best = frame.local(word, room)
    for i in slots():
        best[i] = (positions + i).load(lanes)
    return best


def _select_by_sorting(frame: Frame, encoding: Encoding, row: _Row, k: int) -> Pointer:
    """Collects candidates, each a 32-bit key above its position, and sorts them whenever there are twice enough."""
    fn, length = frame.fn, row.length
    head = length if isinstance(length, int) and length <= 2 * k + _MAX_BLOCK else 2 * k
    lanes = 1 if head <= MAX_SCALAR_SORT else fn.target.vector_bytes // S64.size
    words, spare = frame.local(S64, head + _CHUNK), frame.local(S64, head + _CHUNK)
    for i, mask in each_vector(fn, head, lanes):
        words[i] = encoding.load(row.elements + i, lanes, mask).to(S64) << 32 | i + fn.vector(S64, range(lanes))
    if isinstance(length, int) and length == head:
        sort_words(words, spare, words, head, k)
    else:
        count, position = fn.variable(fn.index(head)), fn.variable(fn.index(head))

        def add(at: Value) -> None:
            words[count.get()] = encoding.load(row.elements + at).to(S64) << 32 | at
            count.set(count.get() + 1)

        with fn.repeat() as leave_if:
            sort_words(words, spare, words, count.get(), k)
            leave_if(position.get() >= length)
            count.set(k)
            threshold = (words[k - 1] >> 32).to(S32)
            with fn.repeat() as sort_if:
                start = position.get()
                stop = smaller(start + _CHUNK, length)
                _scan(encoding, row.elements, start, stop, lambda: threshold, add)
                position.set(stop)
                sort_if((count.get() >= head) | (stop >= length))
    return words


def _scan(
    encoding: Encoding,
    elements: Pointer,
    start: Value,
    stop: Value,
    threshold: Callable[[], Value],
    add: Callable[[Value], None],
) -> None:
    """Call `add` on each position whose word is below the threshold. At least a block lies before `stop`."""
    fn, lanes = elements.fn, elements.fn.target.vector_bytes // encoding.word.size
    block = _BLOCK_VECTORS * lanes
    with fn.loop(start, stop, block) as first:
        at = smaller(first, stop - block)  # the last block overlaps the one before
        words = [encoding.load(elements + at + v * lanes, lanes) for v in range(_BLOCK_VECTORS)]
        with fn.when(any_lane(smaller(smaller(*words[:2]), smaller(*words[2:])) < threshold()), rare=True):
            limit = threshold()
            found = fn.variable(mask_bits(concatenate([word < limit for word in words])) >> (first - at).to(U64))
            with fn.repeat() as leave_if:
                bits = found.get()
                leave_if(bits.eq(0))
                add(first + fn.call("llvm.cttz.i64", U64, bits, fn.constant(PRED, True)).to(S64))
                found.set(bits & (bits - 1))
