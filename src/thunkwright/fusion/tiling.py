"""The cost model: how long a kernel takes, and the tiles and tasks that make that least."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from thunkwright.fusion import costs

_TASKS_PER_THREAD = 8
_VECTOR = 16  # elements that fill a vector and a cache line, near enough for every type
_STREAM_START_BYTES = 400  # what starting a new run of addresses costs, before prefetching takes hold


class Axis(NamedTuple):
    extent: int
    granule: int  # a tile is a multiple of this
    is_minor: bool  # vectors run along it, so a short tile should be whole vectors
    partial_bytes: int  # of the results that cutting it leaves partial
    required: bool = False  # the kernel is only possible if this axis is cut
    repeated_cycles: int = 0  # of the work that two neighbouring blocks both do


class Traffic(NamedTuple):
    """An array that a kernel touches."""

    bytes: int
    steps: tuple[int, ...]  # per axis: the bytes between its steps, or 0 if every block along it needs the same part
    outside: int  # passes to or from memory outside the kernel
    inside: int  # further passes within a block
    replaces: bool = False  # it takes the memory of another array of the block


class Workload(NamedTuple):
    axes: tuple[Axis, ...]
    traffic: tuple[Traffic, ...]
    cycles: int
    stages: int
    handed_over: int  # bytes of small arrays, which the kernels before and after keep in one core's cache


class Tiling(NamedTuple):
    cycles: float
    tiles: tuple[int, ...]
    tasks: int


@functools.lru_cache(maxsize=4096)
def best_tiling(work: Workload, threads: int, cache_bytes: int) -> Tiling:
    """Halve whichever axis helps most, until that stops helping."""
    best = here = _estimate(work, tuple(axis.extent for axis in work.axes), threads, cache_bytes)
    setbacks = 0
    while setbacks < 3 and best.cycles > costs.PARALLEL_LAUNCH:
        options = [_estimate(work, tiles, threads, cache_bytes) for tiles in _finer(work.axes, here.tiles)]
        if not options:
            break
        previous, here = here, min(options, key=lambda option: option.cycles)
        setbacks = 0 if here.cycles < previous.cycles else setbacks + 1
        best = min(best, here, key=lambda option: option.cycles)
    return _reshaped(work, best, threads, cache_bytes) if threads >= costs.MANY_THREADS and best.tasks > 1 else best


def _reshaped(work: Workload, best: Tiling, threads: int, cache_bytes: int) -> Tiling:
    """Trade one halving for another while that helps. The first ones went by how many threads they put to work."""
    while True:
        traded = (tiles for coarse in _coarser(work.axes, best.tiles) for tiles in _finer(work.axes, coarse))
        options = [_estimate(work, tiles, threads, cache_bytes) for tiles in traded if tiles != best.tiles]
        if not options or min(options).cycles >= best.cycles:
            return best
        best = min(options)


def _coarser(axes: tuple[Axis, ...], tiles: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    for number, (axis, tile) in enumerate(zip(axes, tiles, strict=True)):
        larger = axis.extent
        while tile < (half := _halved(axis.extent, axis.granule, axis.is_minor, larger)) < larger:
            larger = half
        if larger > tile:
            yield (*tiles[:number], larger, *tiles[number + 1 :])


def _finer(axes: tuple[Axis, ...], tiles: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    for number, (axis, tile) in enumerate(zip(axes, tiles, strict=True)):
        if (smaller := _halved(axis.extent, axis.granule, axis.is_minor, tile)) < tile:
            yield (*tiles[:number], smaller, *tiles[number + 1 :])


@functools.lru_cache(maxsize=4096)
def _halved(extent: int, granule: int, is_minor: bool, tile: int) -> int:
    """About half of `tile`. A divisor of the extent spares the code for a last, short block."""
    whole = math.lcm(granule, _VECTOR)
    least = whole if is_minor else granule
    half = -(-tile // (2 * least)) * least
    for step in (whole, granule if half >= 8 * _VECTOR else least):
        near = range(-(-half * 6 // (10 * step)) * step, min(half * 14 // 10, tile - 1) + 1, step)
        if divisors := [size for size in near[:: len(near) // 4096 + 1] if extent % size == 0]:
            return min(divisors, key=lambda size: abs(size - half))
    return half if half < 4 * _VECTOR else -(-half // whole) * whole


def _estimate(work: Workload, tiles: tuple[int, ...], threads: int, cache_bytes: int) -> Tiling:
    counts = [-(-axis.extent // tile) for axis, tile in zip(work.axes, tiles, strict=True)]
    cut = [(number, tiles[number], count) for number, count in enumerate(counts) if count > 1]
    blocks = math.prod(counts)
    total: float = work.cycles + blocks * work.stages * costs.STAGE_START
    total += sum((count - 1) * work.axes[number].repeated_cycles for number, _, count in cut)
    held = inside = beyond_cache = read_by_all = 0.0
    for size, steps, passes, inner_passes, replaces in work.traffic:
        part, repeats, run, between = float(size), 1, size, 0.0
        for number, tile, count in cut:
            if step := steps[number]:
                part /= count
                run = min(run, step * tile)
            else:
                repeats, between = repeats * count, between or part  # what is read before an element comes again
        if passes:
            rate = costs.SECOND_LEVEL if 4 * size <= cache_bytes else costs.SHARED_LEVEL
            again = _rate(between, cache_bytes) / 2
            total += size * (passes * rate * (1 + _STREAM_START_BYTES / max(run, 64)) + (repeats - 1) * again)
            beyond_cache += size * passes * (size > threads * cache_bytes / 4)
            beyond_cache += size * (repeats - 1) * (between > cache_bytes)
            read_by_all += size * (bool(cut) and not steps[cut[0][0]] and 4 * size > cache_bytes)
        if inner_passes:
            held += 0 if replaces else part
            inside += size * repeats * inner_passes
    total += inside * (_rate(held, cache_bytes) + costs.SHARED_LEVEL * math.log2(max(1, 2 * held / cache_bytes)))
    if any(axis.required for axis in work.axes) and not any(work.axes[number].required for number, _, _ in cut):
        total *= 1e6

    partial = max((work.axes[number].partial_bytes for number, _, _ in cut), default=0)
    joining = partial and costs.SERIAL_LAUNCH * 5 + 3 * partial * _rate(partial * threads, cache_bytes)
    best = Tiling(total + joining + costs.SERIAL_LAUNCH, tiles, 1)
    if threads > 1 and blocks > 1:
        most = threads * _TASKS_PER_THREAD
        for tasks in {min(blocks, n) for n in ((threads, 2 * threads, most) if partial else (most,))}:
            busy, longest = min(threads, tasks), -(-blocks // tasks) / blocks
            share = max(-(-tasks // threads) / tasks, longest * (tasks // threads))
            straggling = longest / 4  # cores are never equally fast
            queueing = beyond_cache * costs.SHARED_LEVEL * (1 / costs.memory_speedup(busy) - 1 / busy)
            spreading = costs.launch(busy) + (work.handed_over + partial) * costs.BETWEEN_CORES
            # Threads divide the first axis. If they outnumber its blocks, several share the reading for each.
            spreading += read_by_all * costs.SHARED_LEVEL * (min(cut[0][2], busy) - 1) / busy
            cycles = total * (share + straggling) + queueing + _joining(joining, partial, tasks, busy) + spreading
            best = min(best, Tiling(cycles, tiles, tasks))
    return best


def _joining(each: float, partial_bytes: int, tasks: int, threads: int) -> float:
    """Clearing, filling and joining the tasks' partial results. `each` is what one of them costs two threads."""
    shared = min(1, 2 / costs.memory_speedup(threads))
    if partial_bytes * tasks > costs.WORTH_JOINING_IN_PARALLEL:
        return each * tasks * shared + costs.launch(threads) - costs.launch(2)
    return each * tasks * ((1 + 2 * shared) / 3)  # one thread does the last of the three


def _rate(working_set: float, cache_bytes: int) -> float:
    if working_set <= costs.FIRST_LEVEL_BYTES:
        return costs.FIRST_LEVEL
    return costs.SECOND_LEVEL if 2 * working_set <= cache_bytes else costs.SHARED_LEVEL
