"""The pool of memory blocks, for results and scratch. It needs no GIL.

Fresh pages cost more than most kernels, so a released block waits in a free list for its size class. Two rules bound
what waits:

- The pool only grows when a request finds no block. It then frees idle blocks until it holds no more than was recently
  in use at once, plus some slack. A request for a size that was just freed in this way adds to the slack, so a cycle of
  calls soon finds all its blocks.
- The free lists have two generations. Every few seconds a thread frees the older, and the younger takes its place.
"""

from thunkwright.codegen.function import Function
from thunkwright.codegen.kernel import ALIGNMENT
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import Value, intrinsic, select
from thunkwright.ir.dtypes import PRED, S64
from thunkwright.runtime.core import system
from thunkwright.runtime.core.language import (
    WORD,
    AtomicField,
    Field,
    Procedure,
    Struct,
    call,
    leave_if,
    memory,
    round_up,
    start_thread,
    symbol,
)
from thunkwright.runtime.core.mutexes import holding

HEAP_SYMBOL = "thunkwright_heap"

_CLASSES = 4 * 65  # four to each power of two
_MAPPED_FROM = 128 << 10  # smaller blocks come from the C library
_SPARE_BYTES = 32 << 20  # the slack that the pool always has
_WORTH_GIVING_BACK = 1 << 20
_SWEEP_SECONDS = 4  # an idle block lasts between one and two of these


class Heap(Struct):
    """It starts with the mutex that guards it. Three tables by size class follow it."""

    mutex = Field()
    most_idle = Field()
    idle = Field()  # the bytes in the free lists
    used = Field()  # the bytes that have an owner
    peak = Field()  # the most that was used at once since the last sweep, or that this sweep left
    slack = Field()  # beyond `_SPARE_BYTES`
    mappings = Field()  # how many have ever been made
    untrimmed = Field()  # the bytes of small blocks that were freed, which the C library may still hold
    has_sweeper = Field()

    def _table(self, number: int) -> Pointer:
        return memory(self.address + Heap.size) + number * _CLASSES

    @property
    def young(self) -> Pointer:
        """The first of the blocks that were released since the last sweep."""
        return self._table(0)

    @property
    def old(self) -> Pointer:
        return self._table(1)

    @property
    def evicted(self) -> Pointer:
        """How many blocks were freed to make room, and have not been asked for since."""
        return self._table(2)


class Header(Struct, alignment=ALIGNMENT):
    """Sits just before a block."""

    capacity = Field()
    size_class = Field()
    next_free = Field()
    origin = Field()  # what the system returned
    mapped = Field()  # the size of the mapping, or zero if the block came from the C library
    owners = AtomicField()


HEAP_BYTES = Heap.size + 3 * _CLASSES * WORD


def _heap(fn: Function) -> Heap:
    return Heap(symbol(fn, HEAP_SYMBOL))


def _header(block: Value) -> Header:
    return Header(block - Header.size)


@Procedure
def create_block(fn: Function, capacity: Value) -> Value:
    with fn.when(capacity < _MAPPED_FROM):
        origin = call(fn, "aligned_alloc", ALIGNMENT, round_up(capacity + Header.size, ALIGNMENT))
        leave_if(origin.eq(0))
        Header(origin).origin, Header(origin).mapped = origin, 0
        fn.leave(origin + Header.size)
    # A load stalls behind a store whose address is close to it modulo 4 KiB. So successive blocks start at different
    # places in their page, none of them near the start, where NumPy's large arrays lie.
    heap = _heap(fn)
    heap.mappings += 1
    stagger = heap.mappings * 5 % 12 * 256 + 1024
    boundary = select(capacity >= system.HUGE_PAGE, fn.index(system.HUGE_PAGE), system.PAGE)
    mapped = capacity + boundary + system.PAGE
    origin = system.map_pages(mapped)
    leave_if(origin.eq(0))
    start = round_up(origin, boundary)
    with fn.when(capacity >= system.HUGE_PAGE):
        system.prefer_huge_pages(start, capacity & -system.HUGE_PAGE)
    header = _header(start + stagger)
    header.origin, header.mapped = origin, mapped
    return start + stagger


@Procedure
def unshelve(fn: Function, free_list: Value) -> Value:
    """Take the first block of a free list. Null if it is empty."""
    block = memory(free_list)[0]
    leave_if(block.eq(0))
    memory(free_list)[0] = _header(block).next_free
    _heap(fn).idle -= _header(block).capacity
    return block


def _unshelve(lists: Pointer, size_class: Value) -> Value:
    return unshelve(lists.fn, (lists + size_class).address)


@Procedure
def free_block(fn: Function, block: Value) -> None:
    origin, mapped = _header(block).origin, _header(block).mapped
    with fn.when(mapped.eq(0)):
        _heap(fn).untrimmed += _header(block).capacity
        call(fn, "free", origin)
    with fn.when(mapped.ne(0)):
        system.unmap_pages(origin, mapped)


@Procedure
def evict(fn: Function, bytes_to_keep: Value) -> None:
    """Free idle blocks, the older generation first, and in each the largest."""
    heap = _heap(fn)
    for lists in heap.old, heap.young:
        with fn.loop(0, _CLASSES) as from_largest, fn.repeat() as stop_if:
            leave_if(heap.idle <= bytes_to_keep)
            size_class = _CLASSES - 1 - from_largest
            block = _unshelve(lists, size_class)
            stop_if(block.eq(0))
            heap.evicted[size_class] += 1
            free_block(fn, block)


@Procedure
def grow(fn: Function, capacity: Value, size_class: Value) -> Value:
    """Make room for a new block, and make it. Null if there is no memory."""
    heap = _heap(fn)
    with fn.when(heap.evicted[size_class] > 0):
        heap.evicted[size_class] -= 1
        heap.slack += capacity
    below_peak = intrinsic("smax", heap.peak - heap.used - capacity, 0)
    evict(fn, below_peak + heap.slack + _SPARE_BYTES)
    with fn.loop(0, 2):
        block = create_block(fn, capacity)
        with fn.when(block.ne(0)):
            _header(block).capacity, _header(block).size_class = capacity, size_class
            fn.leave(block)
        evict(fn, 0)
    return fn.index(0)


@Procedure
def find_block(fn: Function, size: Value) -> Value:
    heap, size = _heap(fn), intrinsic("umax", size, ALIGNMENT)
    leave_if((size >> 60).ne(0))
    bits = 64 - fn.call("llvm.ctlz.i64", S64, size - 1, fn.constant(PRED, False))
    capacity = round_up(size, size.like(1) << (bits - 3))
    size_class = bits * 4 + (capacity >> (bits - 3)) - 5
    block = fn.variable(_unshelve(heap.young, size_class))
    with fn.when(block.get().eq(0), rare=True):
        block.set(_unshelve(heap.old, size_class))
        with fn.when(block.get().eq(0)):
            block.set(grow(fn, capacity, size_class))
            leave_if(block.get().eq(0))
    heap.used += capacity
    heap.peak = intrinsic("smax", heap.peak, heap.used)
    return block.get()


@Procedure
def sweep(fn: Function) -> Value:
    """Free the older generation. Not zero if there is reason to sweep again."""
    heap = _heap(fn)
    with holding(heap.address):
        with fn.loop(0, _CLASSES) as size_class:
            with fn.repeat() as stop_if:
                block = _unshelve(heap.old, size_class)
                stop_if(block.eq(0))
                free_block(fn, block)
            heap.old[size_class], heap.young[size_class] = heap.young[size_class], 0
            heap.evicted[size_class] = 0
        heap.peak, heap.slack = heap.used + heap.idle, 0
        heap.has_sweeper = goes_on = heap.idle.ne(0).to(S64)
    return goes_on


@Procedure
def sweeper(fn: Function, unused: Value) -> None:
    with fn.repeat() as stop_if:
        call(fn, "sleep", _SWEEP_SECONDS)
        goes_on = sweep(fn)
        with fn.when(_heap(fn).untrimmed >= _WORTH_GIVING_BACK):
            _heap(fn).untrimmed = 0
            system.trim_heap(fn)
        stop_if(goes_on.eq(0))


@Procedure
def shelve(fn: Function, block: Value) -> None:
    heap, header = _heap(fn), _header(block)
    header.next_free = heap.young[header.size_class]
    heap.young[header.size_class] = block
    heap.idle += header.capacity
    heap.used -= header.capacity
    with fn.when(heap.idle > heap.most_idle, rare=True):
        evict(fn, heap.most_idle)
    with fn.when((heap.idle >= _WORTH_GIVING_BACK) & heap.has_sweeper.eq(0), rare=True):
        heap.has_sweeper = start_thread(sweeper.address(fn), 0)


@Procedure
def recover_from_fork(fn: Function) -> None:
    """In the child, which has none of the other threads."""
    heap = _heap(fn)
    heap.has_sweeper = 0
    with fn.when(heap.mutex.ne(0)):  # one of them held it, so the free lists may be half changed
        most_idle = heap.most_idle
        call(fn, "memset", heap.address, 0, HEAP_BYTES)
        heap.most_idle = most_idle


@Procedure
def acquire(fn: Function, size: Value) -> Value:
    """An aligned block with one owner, or null."""
    with holding(_heap(fn).address):
        block = find_block(fn, size)
    with fn.when(block.ne(0)):
        _header(block).owners.store(1)
    return block


@Procedure
def retain(fn: Function, block: Value) -> None:
    """Add an owner, who has to `release` the block too."""
    _header(block).owners.add(1)


def is_shared(block: Value) -> Value:
    return _header(block).owners.load() > 1


@Procedure
def release(fn: Function, block: Value) -> None:
    with fn.when(is_shared(block)):
        leave_if(_header(block).owners.add(-1).ne(0))
    with holding(_heap(fn).address):
        shelve(fn, block)


# NumPy's allocator interface. A result owns its block through these, so dropping it needs no Python.


@Procedure
def numpy_malloc(fn: Function, context: Value, size: Value) -> Value:
    return acquire(fn, size)


@Procedure
def numpy_calloc(fn: Function, context: Value, count: Value, size: Value) -> Value:
    block = acquire(fn, count * size)
    with fn.when(block.ne(0)):
        call(fn, "memset", block, 0, count * size)
    return block


@Procedure
def numpy_realloc(fn: Function, context: Value, old: Value, size: Value) -> Value:
    block = acquire(fn, size)
    with fn.when(block.ne(0) & old.ne(0)):
        call(fn, "memcpy", block, old, intrinsic("umin", size, _header(old).capacity))
        release(fn, old)
    return block


@Procedure
def numpy_free(fn: Function, context: Value, block: Value) -> None:
    with fn.when(block.ne(0)):
        release(fn, block)


NUMPY_ALLOCATOR = (numpy_malloc, numpy_calloc, numpy_realloc, numpy_free)
