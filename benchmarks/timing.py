"""Compiling one JAX function for both sides, timing them in turns, and the least time that this machine allows."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

import thunkwright as tw
from thunkwright.analysis import computation_cost


@dataclass
class Contest:
    executable: tw.Executable
    ours: Callable[[], Any]
    xla: Callable[[], Any]
    our_compile: float
    xla_compile: float
    flops: int
    bytes: int  # of the arguments and results
    widest_type: int  # bytes


def timed(action: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = action()
    return time.perf_counter() - start, result


def lower(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, str, list[Any]]:
    """JAX's lowering of the function on flat arguments, its HLO text, and those arguments."""
    leaves, tree = jax.tree.flatten(arguments)
    flat = jax.jit(lambda *xs: jax.tree.leaves(function(*tree.unflatten(xs))), keep_unused=True)
    traced = flat.trace(*leaves)
    lowered = traced.lower()
    # The lowering for a GPU has calls of jaxlib's own kernels.
    portable = lowered if jax.default_backend() == "cpu" else traced.lower(lowering_platforms=("cpu",))
    return lowered, portable.compiler_ir("hlo").as_hlo_text(print_large_constants=True), leaves


def prepare(
    function: Callable[..., Any], arguments: Sequence[Any], backend: str = "cpu", must_agree: bool = True
) -> Contest:
    """Raises if the two sides disagree. On a GPU, both keep their arguments and results there."""
    lowered, text, leaves = lower(function, arguments)
    (xla_compile, theirs), (our_compile, ours) = timed(lowered.compile), timed(lambda: tw.compile(text, backend))
    placed = jax.device_put(leaves)
    given = leaves if backend == "cpu" else tw.to_device(tuple(leaves), backend)
    results = [np.asarray(result) for result in jax.tree.leaves(ours(*given))]
    for got, expected in zip(results, theirs(*placed), strict=True):
        tolerance = 3e-2 if got.dtype.itemsize < 4 else 2e-3
        got, expected = got.astype(np.complex128), np.asarray(expected).astype(np.complex128)
        if must_agree and not np.linalg.norm(got - expected) <= tolerance * np.linalg.norm(expected):
            raise AssertionError("the results differ")
    return Contest(
        ours,
        (lambda: ours(*leaves)) if backend == "cpu" else lambda: jax.tree.leaves(ours(*given))[0].block_until_ready(),
        lambda: jax.block_until_ready(theirs(*placed)),
        our_compile,
        xla_compile,
        computation_cost(tw.parse(text).entry).flops,
        sum(array.nbytes for array in (*leaves, *results)),
        max(array.real.dtype.itemsize for array in leaves),
    )


def median_time(call: Callable[[], Any], seconds: float) -> float:
    """Over about that long, after one call that warms the caches."""
    call()
    times, end = [], time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < end:
        times.append(timed(call)[0])
    return statistics.median(times)


def median_times(calls: Sequence[Callable[[], Any]], rounds: int = 3, seconds: float = 0.15) -> list[float]:
    """The calls take turns, so that a drift in the machine's speed hits them alike."""
    found: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, medians in zip(calls, found, strict=True):
            time.sleep(0.02)  # the other side's threads stop spinning
            medians.append(median_time(call, seconds))
    return [statistics.median(medians) for medians in found]


def _fastest(text: str, *arguments: np.ndarray) -> float:
    executable = tw.compile(text)
    return min(timed(lambda: executable(*arguments))[0] for _ in range(30))


@functools.cache
def peak_flops() -> float:
    """In f32, from a matmul whose operands stay in cache."""
    text = """ENTRY main {
      a = f32[1536,384] parameter(0)
      b = f32[384,384] parameter(1)
      ROOT c = f32[1536,384] dot(a, b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
    }"""
    return 2 * 1536 * 384 * 384 / _fastest(text, np.ones((1536, 384), np.float32), np.ones((384, 384), np.float32))


@functools.cache
def _streaming_seconds(log_bytes: int) -> float:
    count = (1 << log_bytes) // 8
    text = f"ENTRY main {{ x = f32[{count}] parameter(0)  ROOT y = f32[{count}] negate(x) }}"
    return _fastest(text, np.ones(count, np.float32))


def floor_seconds(contest: Contest) -> float:
    """Its arithmetic at the peak rate, or one pass over as many bytes as it takes and gives, whichever is longer."""
    log_bytes = max(contest.bytes.bit_length() - 1, 6)
    streaming = _streaming_seconds(log_bytes) * max(1, contest.bytes / (1 << log_bytes))
    arithmetic = contest.flops / peak_flops() * max(contest.widest_type, 2) / 4
    return max(streaming, arithmetic)
