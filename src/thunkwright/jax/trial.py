"""Within a script that `thunkwright try` runs: times each compile and call, and samples or compares the results."""

import atexit
import collections
import hashlib
import itertools
import math
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from thunkwright.jax import internals
from thunkwright.runtime.arguments import Array
from thunkwright.tools.trial import records, samples
from thunkwright.tools.trial.records import Tally
from thunkwright.tools.trial.samples import Sample, Samples

_CONTROL_FLOW = ("scan", "while", "cond")  # JAX dispatches them as eager ops, but they run the user's code


def watch(platform: str, folder: str) -> None:
    trial = _Trial(platform, Path(folder))
    internals.wrap_executables(trial.compiled)
    atexit.register(trial.finish)


class _Trial:
    def __init__(self, platform: str, folder: Path) -> None:
        self._platform, self._folder = platform, folder
        self.is_reference, self.samples = platform == records.XLA, Samples(folder)
        self._tallies: dict[str, Tally] = collections.defaultdict(Tally)
        self._seen = collections.Counter[str]()
        self._lock = threading.Lock()

    def note(self, function: str, tally: Tally) -> None:
        with self._lock:
            self._tallies[function].add(tally)

    def compiled(self, program: internals.CompiledProgram) -> "_Watched":
        """Both runs know a program by its text, which has no values, and by how many like it came before."""
        function, digest = _label(program), hashlib.sha256(program.text.encode()).hexdigest()
        self.note(function, Tally(compile_seconds=program.seconds))
        with self._lock:
            self._seen[digest] += 1
            return _Watched(self, program, function, f"{digest}-{self._seen[digest]}")

    def finish(self) -> None:
        with self._lock:
            records.write_tallies(self._folder, self._platform, self._tallies)


def _label(program: internals.CompiledProgram) -> str:
    if not program.file:
        return program.name
    if Path(program.file).is_relative_to(Path(jax.__file__).parent):
        return f"(eager {program.name})" if program.name in _CONTROL_FLOW else records.EAGER
    return f"{program.name}  {os.path.basename(program.file)}:{program.line}"


class _Watched:
    """Stands in for the callable that runs a program."""

    def __init__(self, trial: _Trial, program: internals.CompiledProgram, function: str, key: str) -> None:
        self._trial, self._function, self._key = trial, function, key
        self._run, self._is_pure, self._is_used = program.run, program.is_pure, program.is_used
        self._has_state, self._numbers = program.has_state, itertools.count(1)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._run, name)

    def __call__(self, *arguments: Any) -> Any:
        if self._has_state or not samples.is_sampled(number := next(self._numbers)):
            return self._timed(arguments)
        sampled = self._saving if self._trial.is_reference else self._comparing
        return sampled(f"{self._key}-{number}", arguments)

    def _timed(self, arguments: Sequence[Any]) -> Any:
        """Nothing is pending before the clock starts, or when it stops."""
        _wait_for(arguments)
        start = time.perf_counter()
        results = self._run(*arguments)
        _wait_for(results)
        if not self._is_pure:
            jax.effects_barrier()
        self._trial.note(self._function, Tally(calls=1, run_seconds=time.perf_counter() - start))
        return results

    def _copies(self, arguments: Sequence[Any]) -> list[Array | None]:
        """To be taken before the call, which may delete what is donated."""
        return [_copy(x) if self._is_used(number) else None for number, x in enumerate(arguments)]

    def _saving(self, key: str, arguments: Sequence[Any]) -> Any:
        store = self._trial.samples
        copies = self._copies(arguments) if store.reserve(_bytes(arguments)) else None
        results = self._timed(arguments)
        if copies is not None and store.reserve(_bytes(results)):
            store.save(key, Sample(copies, [*map(_copy, results)]))
        return results

    def _comparing(self, key: str, arguments: Sequence[Any]) -> Any:
        """If the runs have drifted apart, a second call on XLA's arguments shows what this function alone changes."""
        sample = self._trial.samples.load(key)
        is_in_step = sample and samples.are_identical(self._copies(arguments), sample.arguments)
        results = self._timed(arguments)
        if sample and is_in_step:
            self._trial.note(self._function, samples.compare([*map(_copy, results)], sample.results))
        elif sample and self._is_pure:
            self._trial.note(self._function, self._replay(sample, arguments))
        return results

    def _replay(self, sample: Sample, arguments: Sequence[Any]) -> Tally:
        try:
            results = [*map(_copy, self._run(*map(_in_place_of, arguments, sample.arguments)))]
        except jax.errors.JaxRuntimeError:  # the script did not make this call, so it must not see the error
            return Tally(compared=1, disagreed=1, difference=math.inf)
        return samples.compare(results, sample.results)


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _wait_for(values: Sequence[Any]) -> None:
    for value in values:
        if isinstance(value, jax.Array) and not value.is_deleted():
            value.block_until_ready()


def _bytes(values: Sequence[Any]) -> int:
    return sum(getattr(value, "nbytes", 0) for value in values)


def _copy(value: Any) -> Array | None:
    value = internals.key_data(value) if _is_key(value) else value
    aval = jax.typeof(value)
    has_elements = isinstance(aval, jax.core.ShapedArray) and isinstance(aval.dtype, np.dtype) and aval.dtype.itemsize
    is_deleted = isinstance(value, jax.Array) and value.is_deleted()  # the call is to raise that error
    return np.array(value, aval.dtype) if has_elements and not is_deleted else None


def _in_place_of(argument: Any, saved: Array | None) -> Any:
    if saved is None:
        return argument
    return internals.key_like(argument, saved) if _is_key(argument) else saved
