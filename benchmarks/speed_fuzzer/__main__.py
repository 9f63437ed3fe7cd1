"""Times random JAX programs beside XLA, at their own size and at ten times that.

python -m benchmarks.speed_fuzzer [--first SEED] [--count N] [--seeds SEED ...] [--reduce FOLDER]
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

os.environ.update(JAX_PLATFORMS="cpu", THUNKWRIGHT_CACHE="off")

import jax
import numpy as np

import thunkwright as tw
from benchmarks.speed_fuzzer.programs import Program
from thunkwright.tools.reduce import reduce

ENOUGH, LEAST = 0.9, 0.5  # of XLA's speed
SCALES = (1, 10)
COPIES = 6
_TOO_STEEP = 2  # times the growth of the input


class Outcome(NamedTuple):
    speedup: float
    seconds: float
    compile_seconds: float
    differing: float  # the share of the elements, beyond those that a nudge to the inputs changes
    text: str
    arguments: list[np.ndarray]


class Stopwatch:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock

    def once(self, action: Callable[[], Any]) -> tuple[float, Any]:
        start = self._clock()
        result = action()
        return self._clock() - start, result

    def least(self, action: Callable[[], Any], seconds: float) -> float:
        times = [self.once(action)[0]]
        while sum(times) < seconds or (len(times) < 3 and times[0] < 0.1):
            times.append(self.once(action)[0])
        return sorted(times)[len(times) // 10]  # not the very least: on a virtual machine, CPU time can stand still


def lower(program: Program, scale: int = 1, copies: int = 1) -> tuple[Any, str, list[np.ndarray]]:
    function, arguments = program.build(scale, copies)
    lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    return lowered, lowered.compiler_ir("hlo").as_hlo_text(print_large_constants=True), arguments


def _share_differing(results: Any, references: Any) -> float:
    got, expected = (np.asarray(jax.tree.leaves(x)[0], np.float64) for x in (results, references))
    return (
        1
        - np.isclose(
            got, expected, 0.02, 0.02 * np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).mean(), equal_nan=True
        ).mean()
    )


def race(program: Program, scale: int, watch: Stopwatch) -> Outcome:
    lowered, text, arguments = lower(program, scale)
    theirs, placed = lowered.compile(), jax.device_put(arguments)
    compile_seconds, ours = watch.once(lambda: tw.compile(text))
    expected, nudged = theirs(*placed), [x * x.dtype.type(1.00001) if x.dtype.kind == "f" else x for x in arguments]
    differing = _share_differing(ours(*arguments), expected) - _share_differing(theirs(*nudged), expected)
    our_time = their_time = float("inf")
    for seconds in (0.004, 0.03, 0.1):  # only a loser is timed again, in case it met a busy moment
        their_time = min(their_time, watch.least(lambda: jax.block_until_ready(theirs(*placed)), seconds))
        our_time = min(our_time, watch.least(lambda: ours(*arguments), seconds))
        if their_time >= our_time:
            break
    return Outcome(their_time / our_time, our_time, compile_seconds, differing, text, arguments)


def compile_growth(program: Program, outcomes: list[Outcome], watch: Stopwatch) -> float:
    """Of the compile time with the size of the arrays or of the program, whichever is steeper: 1 is linear."""
    text = lower(program, copies=COPIES)[1]
    by_size = outcomes[1].compile_seconds / SCALES[1]
    return max(by_size, watch.once(lambda: tw.compile(text))[0] / COPIES) / outcomes[0].compile_seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seeds", type=int, nargs="+", help="run these, and print each")
    parser.add_argument("--reduce", type=Path, metavar="FOLDER", help="shrink each loser, and write it here")
    parser.add_argument("--cpu-time", action="store_true", help="on a busy machine, with the process held to one core")
    options = parser.parse_args()
    watch = Stopwatch(time.process_time if options.cpu_time else time.perf_counter)
    speedups, steep = [], 0
    for seed in options.seeds or range(options.first, options.first + options.count):
        program = Program(seed)
        with jax.enable_x64(program.dtype == np.float64):
            outcomes = [race(program, scale, watch) for scale in SCALES]
            growth = compile_growth(program, outcomes, watch)
        jax.clear_caches()
        worst = min(outcomes, key=lambda outcome: outcome.speedup)
        speedups.append(worst.speedup)
        steep += growth > _TOO_STEEP
        notes = {
            "slower": worst.speedup < ENOUGH,
            "steep run": outcomes[1].seconds > 2 * _TOO_STEEP * SCALES[1] * outcomes[0].seconds,
            "steep compile": growth > _TOO_STEEP,
            "differs": program.dtype.itemsize > 2 and max(outcome.differing for outcome in outcomes) > 0.1,
        }
        if options.seeds or any(notes.values()):
            times = "".join(f"{outcome.seconds * 1e3:9.3f} ms{outcome.speedup:7.2f}x" for outcome in outcomes)
            print(f"{seed:6}{times}  {program}  [{', '.join(filter(notes.get, notes))}]", flush=True)
        if options.reduce and notes["slower"]:
            options.reduce.mkdir(exist_ok=True)
            try:
                reduce(worst.text, options.reduce / f"{seed}.hlo", worst.arguments, slower_than=worst.speedup**0.5)
            except tw.Error as error:
                print(f"{seed:6}  not reduced: {error.message}")
    behind = sum(speedup < ENOUGH for speedup in speedups)
    print(
        f"{len(speedups)} programs, each at its worse size: {statistics.geometric_mean(speedups):.2f}x XLA, "
        f"{behind} under {ENOUGH}x, {sum(speedup < LEAST for speedup in speedups)} under {LEAST}x, "
        f"the least {min(speedups):.2f}x; {steep} with a compile time that grows too fast"
    )
    return int(behind > len(speedups) / 100 or min(speedups) < LEAST or steep > 0)


if __name__ == "__main__":
    sys.exit(main())
