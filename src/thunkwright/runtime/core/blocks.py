"""The pool of memory blocks, for results and scratch. It needs no GIL.

Fresh pages cost more than most kernels, so a released block waits in a free list for its size class.
"""

from thunkwright.codegen.function import Function
from thunkwright.codegen.kernel import ALIGNMENT
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import Value, intrinsic, select
from thunkwright.ir.dtypes import PRED, S64
from thunkwright.runtime.core import linux
from thunkwright.runtime.core.language import (
    MUTEX_BYTES,
    WORD,
    AtomicField,
    Field,
    Procedure,
    Struct,
    call,
    holding,
    leave_if,
    memory,
    round_up,
    symbol,
)

HEAP_SYMBOL = "thunkwright_heap"

_CLASSES = 4 * 65  # four to each power of two
_MAPPED_FROM = 128 << 10  # smaller blocks come from the C library


class Heap(Struct):
    """It starts with the mutex that guards it, and the heads of the free lists follow it."""

    limit = Field(at=MUTEX_BYTES)  # on `idle`
    idle = Field()  # the bytes in the free lists
    mappings = Field()  # how many have ever been made

    @property
    def free_lists(self) -> Pointer:
        return memory(self.address + Heap.size)


class Header(Struct, alignment=ALIGNMENT):
    """Sits just before a block."""

    capacity = Field()
    size_class = Field()
    next_free = Field()
    origin = Field()  # what the system returned
    mapped = Field()  # the size of the mapping, or zero if the block came from the C library
    owners = AtomicField()


HEAP_BYTES = Heap.size + _CLASSES * WORD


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
    boundary = select(capacity >= linux.HUGE_PAGE, fn.index(linux.HUGE_PAGE), linux.PAGE)
    mapped = capacity + boundary + linux.PAGE
    origin = linux.map_pages(mapped)
    leave_if(origin.eq(0))
    start = round_up(origin, boundary)
    with fn.when(capacity >= linux.HUGE_PAGE):
        linux.prefer_huge_pages(start, capacity & -linux.HUGE_PAGE)
    header = _header(start + stagger)
    header.origin, header.mapped = origin, mapped
    return start + stagger


@Procedure
def free_idle(fn: Function) -> None:
    heap = _heap(fn)
    with fn.loop(0, _CLASSES) as size_class, fn.repeat() as stop_if:
        block = heap.free_lists[size_class]
        stop_if(block.eq(0))
        header = _header(block)
        heap.free_lists[size_class] = header.next_free
        origin, mapped = header.origin, header.mapped
        with fn.when(mapped.eq(0)):
            call(fn, "free", origin)
        with fn.when(mapped.ne(0)):
            linux.unmap_pages(origin, mapped)
    heap.idle = 0


@Procedure
def find_block(fn: Function, size: Value) -> Value:
    heap, size = _heap(fn), intrinsic("umax", size, ALIGNMENT)
    leave_if((size >> 60).ne(0))
    bits = 64 - fn.call("llvm.ctlz.i64", S64, size - 1, fn.constant(PRED, False))
    capacity = round_up(size, size.like(1) << (bits - 3))
    size_class = bits * 4 + (capacity >> (bits - 3)) - 5
    idle = heap.free_lists[size_class]
    with fn.when(idle.ne(0)):
        heap.free_lists[size_class] = _header(idle).next_free
        heap.idle -= capacity
        fn.leave(idle)
    with fn.loop(0, 2):
        block = create_block(fn, capacity)
        with fn.when(block.ne(0)):
            _header(block).capacity, _header(block).size_class = capacity, size_class
            fn.leave(block)
        free_idle(fn)
    return fn.index(0)


@Procedure
def shelve(fn: Function, block: Value) -> None:
    """At the limit all the older blocks go, since most are of sizes that are no longer asked for."""
    heap, header = _heap(fn), _header(block)
    with fn.when(heap.idle + header.capacity > heap.limit, rare=True):
        free_idle(fn)
    header.next_free = heap.free_lists[header.size_class]
    heap.free_lists[header.size_class] = block
    heap.idle += header.capacity
    with fn.when(heap.idle > heap.limit, rare=True):
        free_idle(fn)


@Procedure
def drain(fn: Function) -> None:
    """Give every idle block back to the system."""
    with holding(_heap(fn).address):
        free_idle(fn)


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
