"""Compiles a program with the profiler in its driver, and runs it."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from thunkwright import compiler
from thunkwright.errors import ArgumentError, UnsupportedError
from thunkwright.ir import Module
from thunkwright.options import Options
from thunkwright.runtime.executable import Executable
from thunkwright.runtime.image import Image
from thunkwright.runtime.linked import Linked

if TYPE_CHECKING:
    from thunkwright.backends.gpu.runtime.calls import Caller
    from thunkwright.debugging.at_exit import Recording
    from thunkwright.debugging.profile import Profile

_CALLS_IN_STEP = 10  # ranks have to make the same calls, so they go by a count and not by the clock

_collected: ContextVar["list[Recording] | None"] = ContextVar("recorders", default=None)


def profile_calls(
    program: Module | str, call: Callable[[Executable], object], seconds: float = 1.0, **options: Any
) -> "Profile":
    """`call` runs an executable once."""
    with Measurement(seconds, options) as measurement:
        executable = compiler.compile(program, **options)
    return measurement.repeat(lambda: call(executable), _is_one_rank(executable))


def call_on_every_device(arguments: Sequence[Any], executable: Executable) -> object:
    if executable.devices == 1 or _is_one_rank(executable):
        return executable(*arguments)
    return executable.run_replicated([arguments] * executable.devices)


class Measurement:
    """What is compiled within it has the profiler in its driver."""

    def __init__(self, seconds: float, options: dict[str, Any]) -> None:
        if not 0 <= seconds < float("inf"):
            raise ArgumentError(f"cannot profile for {seconds} seconds", remedy="give 0 or more")
        _require_profiler(Options.resolve(**{name: value for name, value in options.items() if name != "bind"}))
        self._seconds = seconds
        self._recorders: list[Recording] = []

    def __enter__(self) -> "Measurement":
        self._token = _collected.set(self._recorders)
        return self

    def __exit__(self, *exception: object) -> None:
        _collected.reset(self._token)

    def repeat(self, call: Callable[[], object], in_step: bool = False) -> "Profile":
        """The first call, which finds the caches cold, is left out."""
        call()
        if not self._recorders:
            raise UnsupportedError("nothing was compiled that could be profiled", remedy="call it outside any jit")
        for recorder in self._recorders:
            recorder.reset()
        end, calls = time.perf_counter() + self._seconds, 0
        while calls < _CALLS_IN_STEP if in_step else not calls or time.perf_counter() < end:
            call()
            calls += 1
        return max((recorder.profile() for recorder in self._recorders), key=lambda found: found.total_seconds)


@contextlib.contextmanager
def left_out() -> Iterator[None]:
    """What is compiled within it is no part of a measurement."""
    token = _collected.set(None)
    try:
        yield
    finally:
        _collected.reset(token)


def is_profiled(options: Options) -> bool:
    return bool(options.profile_to) or _collected.get() is not None


def names_lines(options: Options) -> bool:
    """Whether a front end has to keep source lines in the text, which costs time and hits in the cache."""
    return bool(options.dump_to) or options.watches_thunks or is_profiled(options)


def attach_profiler(module: Module, image: Image, options: Options, linked: Linked) -> None:
    from thunkwright.debugging import recorder  # only a profiled program pays for the import

    _collect(recorder.Recorder(module, image, linked), options)


def attach_gpu_profiler(module: Module, caller: "Caller", options: Options) -> None:
    from thunkwright.debugging.gpu_recorder import GpuRecorder

    _collect(GpuRecorder(module, caller), options)


def _collect(recording: "Recording", options: Options) -> None:
    from thunkwright.debugging import at_exit

    if (collected := _collected.get()) is not None:
        collected.append(recording)
    if options.profile_to:
        at_exit.report(recording, options.profile_to)


def refuse_profiling(options: Options) -> None:
    """For a backend that has no profiler."""
    if options.profile_to:
        _require_profiler(options)


def _require_profiler(options: Options) -> None:
    if options.backend == "interpreter":
        raise UnsupportedError("the interpreter backend has no profiler", remedy="use the cpu backend")


def _is_one_rank(executable: Executable) -> bool:
    """Whether this process runs one of several devices, under MPI."""
    from thunkwright.runtime.devices import mpi  # which few programs need

    return executable.devices > 1 and mpi.world() is not None
