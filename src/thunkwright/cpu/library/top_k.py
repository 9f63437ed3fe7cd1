"""Top-k: scan a row for what beats the k-th best so far, and now and then sort those candidates."""

from collections.abc import Callable

from thunkwright.codegen.kernel import Frame, Implementation, Kernel
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import Value, any_lane, concatenate, select
from thunkwright.cpu.library.orders import Encoding
from thunkwright.cpu.library.quicksort import sort_words
from thunkwright.cpu.library.support import each_vector, mask_bits, pieces_per_row, share, smaller, task_count
from thunkwright.ir import ops
from thunkwright.ir.dtypes import PRED, S32, S64, U32, U64
from thunkwright.ir.graph import Instr
from thunkwright.target import Target

_BLOCK_VECTORS = 4
_MAX_BLOCK = 64
_CHUNK_BLOCKS = 16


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
        _select(frame, encoding, elements, stop - start, k, values, indices, lambda i: (start + i).to(S32))

    def select_in_rows(frame: Frame) -> None:
        with share(frame, rows, tasks) as row:
            values, indices = frame.argument(1, storage) + row * k, frame.argument(2, S32) + row * k
            if pieces == 1:
                elements = frame.argument(0, storage) + row * length
                _select(frame, encoding, elements, length, k, values, indices, lambda i: i.to(S32))
            else:
                elements, origins = (array + row * finalists for array in workspace(frame))
                _select(frame, encoding, elements, finalists, k, values, indices, lambda i: origins[i])

    finish = Kernel("top_k", select_in_rows, tasks)
    if pieces == 1:
        return Implementation([finish])
    kernels = [Kernel("top_k_pieces", select_in_pieces, rows * pieces), finish]
    return Implementation(kernels, rows * finalists * (S64.size + S32.size))


def _select(
    frame: Frame,
    encoding: Encoding,
    elements: Pointer,
    length: int | Value,
    k: int,
    values: Pointer,
    indices: Pointer,
    index_of: Callable[[Value], Value],
) -> None:
    """Write the best k of `length` elements. A length that is only known at run time must be well above k."""
    fn, lanes = frame.fn, frame.fn.target.vector_bytes // S64.size
    limit = max(2 * k, _MAX_BLOCK)
    head = min(length, limit) if isinstance(length, int) else limit
    room = head + _CHUNK_BLOCKS * _MAX_BLOCK
    candidates = _Packed(frame, k, room) if encoding.word is S32 else _Wide(frame, k, room)
    for i, mask in each_vector(fn, head, lanes):
        candidates.put(i, encoding.load(elements + i, lanes, mask), i + fn.vector(S64, range(lanes)))
    count, position = fn.variable(fn.index(head)), fn.variable(fn.index(head))
    with fn.repeat() as leave_if:
        candidates.keep_best(count.get())
        leave_if(position.get() >= length)
        if not isinstance(length, int) or length > head:
            count.set(k)
            threshold = candidates.worst_key()
            with fn.repeat() as sort_if:
                start, stop = position.get(), smaller(position.get() + _CHUNK_BLOCKS * _MAX_BLOCK, length)

                def add(at: Value) -> None:
                    candidates.put(count.get(), encoding.load(elements + at), at)
                    count.set(count.get() + 1)

                _scan(encoding, elements, start, stop, threshold, add)
                position.set(stop)
                sort_if((count.get() >= limit) | (stop >= length))
    with fn.loop(0, k) as i:
        at = candidates.position(i)
        values[i], indices[i] = elements[at], index_of(at)


def _scan(
    encoding: Encoding, elements: Pointer, start: Value, stop: Value, threshold: Value, add: Callable[[Value], None]
) -> None:
    """Call `add` on each position whose word is below the threshold. At least a block lies before `start`."""
    fn, lanes = elements.fn, elements.fn.target.vector_bytes // encoding.word.size
    block = _BLOCK_VECTORS * lanes
    with fn.loop(start, stop, block) as first:
        at = smaller(first, stop - block)  # the last block overlaps the one before
        words = [encoding.load(elements + at + v * lanes, lanes) for v in range(_BLOCK_VECTORS)]
        with fn.when(any_lane(smaller(smaller(*words[:2]), smaller(*words[2:])) < threshold), rare=True):
            again = [encoding.load(elements + at + v * lanes, lanes) < threshold for v in range(_BLOCK_VECTORS)]
            found = fn.variable(mask_bits(concatenate(again)) >> (first - at).to(U64))
            with fn.repeat() as leave_if:
                bits = found.get()
                leave_if(bits.eq(0))
                add(first + fn.call("llvm.cttz.i64", U64, bits, fn.constant(PRED, True)).to(S64))
                found.set(bits & (bits - 1))


class _Packed:
    """Candidates with 32-bit keys. Each is one word: the key above the position."""

    def __init__(self, frame: Frame, k: int, room: int) -> None:
        self.k = k
        self.words, self.spare = frame.local(S64, room), frame.local(S64, room)

    def put(self, slot: Value, keys: Value, positions: Value) -> None:
        self.words[slot] = keys.to(S64) << 32 | positions

    def keep_best(self, count: Value) -> None:
        """Leave the best k in the first slots, in order."""
        sort_words(self.words, self.spare, self.words, count, self.k)

    def worst_key(self) -> Value:
        return (self.words[self.k - 1] >> 32).to(S32)

    def position(self, slot: Value) -> Value:
        return self.words[slot].to(U32).to(S64)


class _Wide:
    """Candidates with 64-bit keys. The keys are sorted alone, and each position then finds its key's place."""

    def __init__(self, frame: Frame, k: int, room: int) -> None:
        self.k = k
        self.keys, self.positions, self.ordered, self.spare = (frame.local(S64, room) for _ in range(4))
        self.taken = frame.local(S64, k)

    def put(self, slot: Value, keys: Value, positions: Value) -> None:
        self.keys[slot], self.positions[slot] = keys, positions

    def keep_best(self, count: Value) -> None:
        fn, k = count.fn, self.k
        self.ordered.copy_from(self.keys, count)
        sort_words(self.ordered, self.spare, self.ordered, count, k)
        with fn.loop(0, k) as i:
            self.taken[i] = i
        with fn.loop(0, count) as i, fn.when((key := self.keys[i]) <= self.ordered[k - 1]):
            first, size = fn.index(0), k
            while size > 1:
                first = select(self.ordered[first + (size // 2 - 1)] < key, first + size // 2, first)
                size -= size // 2
            slot = self.taken[first]
            with fn.when(slot < k):
                self.spare[slot], self.taken[first] = self.positions[i], slot + 1
        self.keys.copy_from(self.ordered, k)
        self.positions.copy_from(self.spare, k)

    def worst_key(self) -> Value:
        return self.keys[self.k - 1]

    def position(self, slot: Value) -> Value:
        return self.positions[slot]
