"""Decides which groups go to a library: all that it takes when it is forced, and else those that it runs faster."""

import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from thunkwright.errors import Error
from thunkwright.ir import Computation, Instr, Module, ops
from thunkwright.libraries import catalogue, samples
from thunkwright.libraries.base import Library, Refusal
from thunkwright.libraries.rewriter import Group, rewrite
from thunkwright.libraries.tiles import work
from thunkwright.options import Options
from thunkwright.target import Target

MARGIN = 0.95  # a library must take less than this share of our time
_LEAST_WORK = 1 << 22  # multiply-adds; with fewer, measuring costs more than thousands of calls could save
_MOST_NEIGHBOURS = 48
_MOST_BYTES = 1 << 30  # of a sample's arrays
_ROUND_SECONDS = 0.002
_FAR_BEHIND = 1.3  # a library that takes this many times as long gets no second round
_FEWEST_ROUNDS, _MOST_ROUNDS, _MOST_SECONDS = 3, 15, 2.0

Program = Callable[..., Any]


class Bench(Protocol):
    """What measuring needs from the compiler above it."""

    def compile(self, module: Module) -> Program:
        """Only the stages that follow this pass."""

    def remember(self, parts: Sequence[str], libraries: Sequence[str], measure: Callable[[], Any]) -> Any:
        """The stored answer for these parts, on this machine and with these libraries, or else a new one."""


def hand_over(module: Module, target: Target, options: Options, bench: Bench) -> bool:
    libraries, forced = catalogue.candidates(target, options), options.libraries != "auto"
    for library in libraries if forced else ():
        library.load()
    chooser = _Chooser(options, bench)
    return rewrite(module, libraries, chooser.first if forced else chooser.fastest)


class _Chooser:
    def __init__(self, options: Options, bench: Bench) -> None:
        self._options, self._bench = options, bench
        self._orders: dict[Computation, dict[Instr, int]] = {}

    def _report(self, group: Group, choice: str, reason: str) -> None:
        if self._options.report_libraries:
            print(f"{group.starter!r}: {choice}: {reason}", file=sys.stderr)

    def _is_taken(self, group: Group) -> bool:
        try:
            group.library.implement(group.body.computation)
        except Refusal as refusal:
            self._report(group, f"not {group.library.name}", refusal.message)
            return False
        return True

    def first(self, groups: Iterable[Group]) -> Group | None:
        group = next(filter(self._is_taken, groups), None)
        if group:
            self._report(group, group.library.name, "forced")
        return group

    def fastest(self, offered: Iterable[Group]) -> Group | None:
        groups = list(offered)
        first = groups[0]
        if max(sum(map(work, group.members)) for group in groups) < _LEAST_WORK:
            self._report(first, "ours", "too small to measure")
            return None
        if not self._options.fast_math:
            groups = [group for group in groups if all(map(group.library.is_accurate, group.members))]
        if not groups:
            self._report(first, "ours", "no library adds so many terms accurately")
            return None
        products = [x for group in groups for x in group.members if isinstance(x.op, ops.Dot | ops.Convolution)]
        if any(samples.views_loop_invariant(x) for product in products for x in product.operands):
            self._report(first, "ours", "a loop keeps an operand, which only our kernels can pack once")
            return None
        if not (groups := [group for group in groups if _loads(group.library)]):
            self._report(first, "ours", "no library loads")
            return None

        # Alone is quick to compile and shared by equal shapes, and most groups lose there already.
        for setting, most_neighbours in ("alone", 0), ("with its neighbours", _MOST_NEIGHBOURS):
            ours, *theirs = times = self._times(groups, most_neighbours)
            names = ["ours", *(group.library.name for group in groups)]
            figures = (f"{n} {f'{t * 1e6:.0f} us' if t else 'not run'}" for n, t in zip(names, times, strict=True))
            reason = ", ".join([setting, *figures])
            wins = {group: t for group, t in zip(groups, theirs, strict=True) if t and ours and t < MARGIN * ours}
            if not (groups := list(wins)):
                break
        chosen = next(filter(self._is_taken, sorted(wins, key=wins.__getitem__)), None)
        self._report(first, chosen.library.name if chosen else "ours", reason)
        return chosen

    def _times(self, groups: list[Group], most_neighbours: int) -> list[float | None]:
        """The seconds that a sample takes with our kernels, then with each group's library. None if it cannot run."""
        computation = groups[0].root.parent
        if computation not in self._orders:
            self._orders[computation] = {instr: place for place, instr in enumerate(computation.instructions)}
        sample = samples.Sample(groups, self._orders[computation], most_neighbours)
        modules = [sample.build(group) for group in (None, *groups)]
        names = [group.library.name for group in groups]
        times: list[float | None] = self._bench.remember(list(map(str, modules)), names, lambda: self._measure(modules))
        return times

    def _measure(self, modules: Sequence[Module]) -> list[float | None]:
        if sum(instr.shape.bytes for instr in modules[0].entry.instructions) > _MOST_BYTES:
            return [None] * len(modules)
        arguments, programs = samples.arguments(modules[0]), {}
        for number, module in enumerate(modules):
            try:
                programs[number] = self._bench.compile(module)
            except Error:
                if not number:
                    return [None] * len(modules)
        times = dict(zip(programs, race(list(programs.values()), arguments), strict=True))
        return [times.get(number) for number in range(len(modules))]


def _loads(library: Library) -> bool:
    try:
        library.load()
    except Refusal as refusal:
        warnings.warn(f"{refusal.message}, so thunkwright's own kernels run; {refusal.remedy}", stacklevel=1)
        return False
    return True


def race(programs: Sequence[Program], arguments: Sequence[Any]) -> list[float]:
    """The time of the first, and of each rival at its worst showing, so that noise favours the first.

    They take turns. A rival is judged by its best time and by three rounds in four, whichever is worse for it.
    """
    for program in programs:
        program(*arguments)
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _MOST_SECONDS
    while True:
        rounds.append([_best_time(program, arguments) for program in programs])
        best = [min(times) for times in zip(*rounds, strict=True)]
        share = min(best[1:], default=math.inf) / best[0]
        if share > _FAR_BEHIND:
            return best
        finished = share >= 1 or len(rounds) == _MOST_ROUNDS or time.perf_counter() > deadline
        if finished and len(rounds) >= _FEWEST_ROUNDS:
            break
    ratios = [[times[number] / times[0] for times in rounds] for number in range(len(programs))]
    return [max(t, best[0] * statistics.quantiles(r, method="inclusive")[2]) for t, r in zip(best, ratios, strict=True)]


def _best_time(program: Program, arguments: Sequence[Any]) -> float:
    times, first = list[float](), time.perf_counter()
    while (start := time.perf_counter()) < first + _ROUND_SECONDS or not times:
        program(*arguments)
        times.append(time.perf_counter() - start)
    return min(times)
