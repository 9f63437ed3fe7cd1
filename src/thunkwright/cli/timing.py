"""Timing for `thunkwright bench`."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from thunkwright import text
from thunkwright.compiler import GPU_BACKENDS
from thunkwright.debugging.tables import duration
from thunkwright.errors import Error
from thunkwright.ir import Module
from thunkwright.options import Options
from thunkwright.scheduling import predicted_waits
from thunkwright.text.reader import is_stablehlo

# Compiled first, so that no side's start-up counts as compile time.
WARM_UP = "HloModule warm_up\nENTRY main {\n  x = f32[4] parameter(0)\n  ROOT y = f32[4] add(x, x)\n}"
_ROUNDS = 5
_CALLS_IN_STEP = 5


class Contender(NamedTuple):
    name: str
    compile_time: float
    call: Callable[[], Any]
    temp_bytes: int


def load_xla() -> Callable[..., Contender]:
    try:
        from thunkwright.tools import xla  # it imports JAX, which is optional
    except ImportError:
        raise Error(
            "--against xla needs JAX", cause="dependency", remedy="pip install '.[jax]' in the checkout"
        ) from None

    def contender(source: str, module: Module, arguments: Sequence[Any], options: Options) -> Contender:
        """A simulated GPU is timed beside XLA:CPU."""
        on_gpu = options.backend == "cuda"
        xla.Compiled(text.parse(WARM_UP), [np.zeros(4, np.float32)], on_gpu=on_gpu)
        is_as_written = is_stablehlo(source) and module.entry.name.partition(".")[0] == "main"  # XLA runs only @main
        program = source.removeprefix("\ufeff") if is_as_written else module
        if options.backend in GPU_BACKENDS and not options.tf32:
            program = xla.without_tf32(module)
        compiled = xla.Compiled(program, arguments, on_gpu=on_gpu)
        return Contender("xla", compiled.compile_time, compiled, compiled.temp_bytes)

    return contender


def race(contenders: Sequence[Contender], seconds: float, in_step: bool = False) -> str:
    """A table of median times. The sides take turns, so that a busy moment of the machine falls on each.

    Ranks that are `in_step` have to make the same calls, so they go by a count and not by the clock.
    """
    samples: list[list[float]] = [[] for _ in contenders]
    for contender in contenders:
        contender.call()
    for _ in range(_ROUNDS):
        for contender, times in zip(contenders, samples, strict=True):
            times.append(_median_call(contender.call, *((0, _CALLS_IN_STEP) if in_step else (seconds / _ROUNDS, 1))))
    runs = list(map(statistics.median, samples))
    lines = [f"{'':12}{'compile':>12}{'run':>12}{'scratch bytes':>16}"]
    for contender, run in zip(contenders, runs, strict=True):
        times_shown = f"{duration(contender.compile_time):>12}{duration(run):>12}"
        lines.append(f"{contender.name:12}{times_shown}{contender.temp_bytes:>16,}")
    if len(contenders) == 2:
        compile_ratio = contenders[1].compile_time / contenders[0].compile_time
        lines.append(f"{'speed-up':12}{compile_ratio:>11.2f}x{runs[1] / runs[0]:>11.2f}x")
    return "\n".join(lines)


def prediction(module: Module) -> str:
    """A line on what the latency-hiding scheduler expects, if it ran."""
    waits = predicted_waits(module)
    return (
        "\nexposed communication, predicted: {} before scheduling, {} after".format(*map(duration, waits))
        if waits
        else ""
    )


def _median_call(call: Callable[[], Any], seconds: float, least_calls: int) -> float:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < least_calls:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
