"""Measures how fast this machine can multiply and add, and how fast it can stream through main memory."""

import functools
import timeit
from collections.abc import Callable
from typing import NoReturn

import numpy as np

from thunkwright.codegen.kernel import Frame, Kernel
from thunkwright.codegen.values import multiply_add
from thunkwright.debugging.profile import Ceilings
from thunkwright.ir import Shape
from thunkwright.ir.dtypes import F32
from thunkwright.options import Options
from thunkwright.runtime import loader
from thunkwright.runtime.arguments import Array
from thunkwright.runtime.image import build_image
from thunkwright.systems import this_system
from thunkwright.target import Target, find_target
from thunkwright.thunks.tree import Allocation, CommandBuffer, Launch, Program, Sequential, Slice

_CHAINS = 12  # independent sums: enough to hide the latency of a multiply-add, and few enough for 16 registers
_STEPS = 100_000
_STREAMED_BYTES = 256 << 20  # more than caches hold
_STREAMS = 4
_TASKS_PER_THREAD = 4
_TRIES = 5


@functools.cache
def measure_ceilings(threads: int) -> Ceilings:
    """Each is the best of several tries, since whatever else runs on the machine only slows them."""
    target = find_target(threads=threads)
    lanes, tasks = target.vector_bytes // F32.size, _TASKS_PER_THREAD * threads
    vectors = min(_STREAMED_BYTES, this_system().memory_bytes() // 16) // (target.vector_bytes * tasks * _STREAMS)
    data = np.ones(tasks * _STREAMS * vectors * lanes, np.float32)

    def arithmetic(frame: Frame) -> None:
        own = frame.argument(0, F32) + frame.task * (_CHAINS * lanes)
        factor = own.load(lanes)
        sums = [frame.fn.variable((own + chain * lanes).load(lanes)) for chain in range(_CHAINS)]
        with frame.fn.loop(0, _STEPS):
            for total in sums:
                total.set(multiply_add(total.get(), factor, factor))
        (own + lanes).store(functools.reduce(lambda a, b: a + b, (total.get() for total in sums)))

    def streaming(frame: Frame) -> None:
        own = frame.argument(0, F32) + frame.task * (_STREAMS * vectors * lanes)
        with frame.fn.loop(0, vectors * lanes, lanes) as offset:
            for stream in range(_STREAMS):
                place = own + (offset + stream * vectors * lanes)
                place.store(-place.load(lanes))

    flops = 2 * _CHAINS * _STEPS * lanes * tasks / _best_time(arithmetic, tasks, data, target)
    return Ceilings(flops, 2 * data.nbytes / _best_time(streaming, tasks, data, target))


def _best_time(body: Callable[[Frame], None], tasks: int, data: Array, target: Target) -> float:
    """Of a kernel that works in place on `data`."""
    shape, memory = Shape(F32, data.shape), Allocation(0, "parameter", data.nbytes)
    launch = Launch(Kernel(body.__name__, body, tasks), [], [Slice(memory, 0, shape, data.nbytes)])
    program = Program(Sequential([CommandBuffer(Sequential([launch]))]), [memory], [shape], shape, [memory], [memory])
    run = loader.load(build_image(program, target), target, Options(donate=(0,)), _no_module)
    return min(timeit.repeat(lambda: run(data), repeat=_TRIES, number=1))


def _no_module() -> NoReturn:
    raise AssertionError("a kernel that was written by hand has no module")
