"""Records a latency profile: runs a program with every collective synchronous, and a clock round each instruction."""

import collections
import itertools
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

from thunkwright import compiler
from thunkwright.errors import UnsupportedError
from thunkwright.ir import Computation, Module, ops
from thunkwright.options import Options
from thunkwright.runtime.executable import Executable
from thunkwright.scheduling.profile import Profile, profile_key
from thunkwright.thunks.passes import Context
from thunkwright.thunks.tree import HostCall, Program, Sequential, Thunk

_CALLS = 10  # a count and not a time, since every rank has to make the same calls
_NOTHING = ""  # the key of the clock's own time


def record_profile(program: Module | str, call: Callable[[Executable], object], **options: Any) -> Profile:
    """`call` runs an executable once. The profile fits compiles with the same `options`."""
    given, clocks = Options.resolve(**options), Clocks()
    if given.backend == "interpreter" or not given.latency_hiding:
        raise UnsupportedError("a latency profile needs a native backend, with latency_hiding on")
    synchronous = (*given.disable_passes, "make_collectives_asynchronous")
    options.update(thunk_passes=(clocks.insert, *given.thunk_passes), disable_passes=synchronous, latency_profile="")
    executable = compiler.compile(program, **options)
    call(executable)
    clocks.samples.clear()
    for _ in range(_CALLS):
        call(executable)
    overhead = min(clocks.samples.pop(_NOTHING))
    microseconds = {}
    for key, samples in clocks.samples.items():
        # A device that comes late waits less than one that comes early, and they often take turns.
        typical = statistics.fmean(samples) if key in clocks.waiting else statistics.median(samples)
        microseconds[key] = round(max(typical - overhead, 0) * 1e6, 1)
    return Profile(microseconds)


class Clocks:
    """`insert` is a thunk pass. Each run then adds the seconds that each instruction took to `samples`."""

    def __init__(self) -> None:
        self.samples: dict[str, list[float]] = collections.defaultdict(list)
        self.waiting: set[str] = set()
        self._device = threading.local()

    def insert(self, program: Program, context: Context) -> bool:
        assert context.module is not None
        self._insert(program.root, context.module.entry)
        program.root.thunks[:0] = self._timed(_NOTHING, [])
        return True

    def _insert(self, sequence: Sequential, computation: Computation) -> None:
        named = {instr.name: instr for instr in computation.instructions}
        thunks: list[Thunk] = []
        for name, group in itertools.groupby(sequence.thunks, lambda thunk: thunk.annotation):
            run, instr = list(group), named.get(name)
            if instr and run[-1].children:
                for child, callee in zip(run[-1].children, instr.op.called, strict=True):
                    self._insert(child, callee)
            elif instr:
                run = self._timed(profile_key(instr), run)
                if isinstance(instr.op, ops.DeviceOp):
                    self.waiting.add(profile_key(instr))
            thunks += run
        sequence.thunks = thunks

    def _timed(self, key: str, thunks: list[Thunk]) -> list[Thunk]:
        def begin(inputs: object, outputs: object) -> None:
            self._device.began = time.perf_counter()

        def end(inputs: object, outputs: object) -> None:
            elapsed = time.perf_counter() - self._device.began
            self.samples[key].append(elapsed)

        return [HostCall(begin, [], []), *thunks, HostCall(end, [], [])]
