"""Compiling functions and the routines that they call, on every core, while Python is still generating more."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Protocol

from llvmlite.binding import ffi

from thunkwright.codegen.function import Function, module_text
from thunkwright.codegen.kernel import Kernel
from thunkwright.codegen.native import symbols
from thunkwright.codegen.native.linker import Code, Library
from thunkwright.codegen.native.llvm import Translation, tuned_for
from thunkwright.codegen.native.workers import Workers
from thunkwright.support import forking
from thunkwright.target import Target

_BATCH_BYTES = 24_000  # of IR: enough to hide what LLVM spends on each module, and little enough to share out evenly


@dataclass(eq=False)
class _Unit:
    """Functions that are compiled into one object."""

    names: list[str] = field(default_factory=list)
    routines: dict[str, None] = field(default_factory=dict)  # those that they call
    provided: dict[str, str] = field(default_factory=dict)
    image: bytes = b""


_routine_units: dict[Target, dict[str, _Unit]] = {}  # a routine is compiled once, and linked into each of its users
forking.lock_that_delays_fork(ffi.lib._lock._lock)  # llvmlite's own, which is also held to link and to free code
_lock = forking.lock_that_delays_fork()  # a child must not inherit LLVM half-way through a compile


class KernelSet:
    """The distinct functions among kernels. `symbols`, in the order of `kernels`, is complete once `define` ends."""

    def __init__(self, kernels: Sequence[Kernel], target: Target) -> None:
        self._kernels = kernels
        self._target = target
        self.symbols: list[str] = []
        self.local_bytes: list[int] = []

    def define(self) -> Iterator[Function]:
        by_body: dict[tuple[str, bool], str] = {}
        for kernel in self._kernels:
            frame = kernel.define(f"{kernel.name}.{len(by_body)}", self._target)
            body = frame.fn.text().partition("\n")[2], kernel.is_cold
            if body not in by_body:
                by_body[body] = frame.fn.name
                yield frame.fn
            self.symbols.append(by_body[body])
            self.local_bytes.append(frame.local_bytes)


class RoutineStore(Protocol):
    """Keeps shared routines from one process to the next."""

    def read(self, name: str) -> tuple[Any, bytes] | None: ...
    def write(self, name: str, needs: Any, image: bytes) -> None: ...


def _recall(name: str, known: dict[str, _Unit], store: RoutineStore | None) -> bool:
    """Whether a routine is compiled already, with all that it calls."""
    if name not in known and store and (stored := store.read(name)):
        (routines, provided), image = stored
        if all(_recall(callee, known, store) for callee in routines):
            known[name] = _Unit([name], dict.fromkeys(routines), provided, image)
    return name in known


def with_routines(
    functions: Iterable[Function], is_known: Callable[[str], bool] = lambda name: False
) -> Iterator[tuple[Function, bool]]:
    """Each function, then the routines that it is the first to need, with whether it is a routine."""
    seen = set[str]()
    for function in functions:
        yield function, False
        callers = [function]
        while callers:
            for name, routine in callers.pop().routines.items():
                if name not in seen and not is_known(name):
                    seen.add(name)
                    callers.append(routine.define(function.target))
                    yield callers[-1], True


def _batches(
    functions: Iterable[tuple[Function, bool]], shares_routines: bool
) -> Iterator[tuple[list[Function], bool]]:
    """With whether each is a shared routine."""
    batches: dict[bool, list[Function]] = {False: [], True: []}  # by whether they are cold
    sizes = Counter[bool]()
    for function, is_routine in functions:
        if is_routine and shares_routines:
            yield [function], True
            continue
        batches[kind := function.is_cold].append(function)
        sizes[kind] += len(function.text())
        if sizes[kind] >= _BATCH_BYTES:
            yield batches[kind], False
            batches[kind], sizes[kind] = [], 0
    yield from ((batch, False) for batch in batches.values() if batch)


def _describe(batch: Sequence[Function]) -> _Unit:
    unit = _Unit([function.name for function in batch])
    for function in batch:
        unit.routines |= dict.fromkeys(function.routines)
        unit.provided |= {name: provider for name in function.globals if (provider := symbols.provider_of(name))}
    return unit


def build(
    functions: Iterable[Function],
    target: Target,
    verify: bool = False,
    report: Callable[[str], None] | None = None,
    shares_routines: bool = True,
    store: RoutineStore | None = None,
) -> Code:
    """Compile `functions`, which may still be being generated. The code includes the routines that they need.

    A shared routine is compiled once in a process, into an object of its own. So the code is the same whatever was
    built before. Code with many routines that is built once is quicker to build without sharing.
    """
    with _lock, tuned_for(target), closing(Workers()) as workers:
        known = _routine_units.setdefault(target, {}) if shares_routines else {}
        own: list[_Unit] = []
        fresh: dict[str, _Unit] = {}
        pending: dict[Translation, _Unit] = {}
        done = 0

        def collect(leaving: int) -> None:
            nonlocal done
            for translation in workers.collect(leaving):
                unit = pending.pop(translation)
                unit.image = translation.result()
                done += len(unit.names)
                if report:
                    report(f"{done} functions compiled")

        needed = with_routines(functions, lambda name: _recall(name, known, store))
        for batch, shared in _batches(needed, shares_routines):
            unit, text = _describe(batch), module_text(batch)
            translation = Translation(text, target, verify=verify, quickly=batch[0].is_cold)
            pending[translation] = unit
            workers.submit(translation, more_to_come=len(text) >= _BATCH_BYTES or len(pending) > 1)
            if shared:
                fresh |= dict.fromkeys(unit.names, unit)
            else:
                own.append(unit)
            collect(leaving=64 * workers.cores)  # parsed modules are large
        collect(leaving=0)
        known |= fresh
        if store:
            for name, unit in fresh.items():
                store.write(name, (list(unit.routines), unit.provided), unit.image)
        return _gather(own, known) if shares_routines else _code(own)


def _gather(own: Sequence[_Unit], routines: Mapping[str, _Unit]) -> Code:
    needed, pending = dict.fromkeys(own), list(own)
    while pending:
        for name in pending.pop().routines:
            if routines[name] not in needed:
                needed[routines[name]] = None
                pending.append(routines[name])
    return _code(list(needed))


def _code(units: Sequence[_Unit]) -> Code:
    return Code([unit.image for unit in units], {n: p for unit in units for n, p in unit.provided.items()})


def compile_object(text: str, target: Target, assembly: bool = False) -> bytes:
    """One LLVM module, verified, as an object or as assembly."""
    with _lock, tuned_for(target):
        translation = Translation(text, target, assembly, verify=True)
        translation.generate()
        return translation.result()


def load(functions: Sequence[Function], imports: Mapping[str, int] | None = None) -> Library:
    """Verify, compile and load functions, with the routines that they call."""
    code = build(functions, functions[0].target, verify=True, shares_routines=False)
    return Library(code, [fn.name for fn in functions], imports)
