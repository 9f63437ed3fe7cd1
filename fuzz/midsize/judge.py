"""Draws a program, a type, arguments and a number of threads, and compares native code with f64."""

import random
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np

import thunkwright as tw
from fuzz.campaign import Report
from fuzz.checks import THREADS, Settings
from fuzz.midsize import programs
from fuzz.overlaps import check_overlaps
from thunkwright.tools.worker import Failure, Worker

SIZE = 1 << 21  # elements of the largest array, about
_BOUNDS = {"float32": 1e-5, "float64": 4e-14, "bfloat16": 2.0**-8}  # in f64, the oracle has an error too
_LOST_TO_CANCELLING = 8


class Trial(NamedTuple):
    family: str
    program: programs.Program
    arguments: list[np.ndarray]
    threads: int

    def text(self, dtype: Any) -> str:
        with jax.enable_x64():
            shapes = [jax.ShapeDtypeStruct(x.shape, dtype) for x in self.arguments]
            lowered = jax.jit(self.program.function, keep_unused=True).lower(*shapes)
        return str(lowered.compiler_ir("hlo").as_hlo_text(print_large_constants=True))


def draw_trial(seed: int, size: int = SIZE) -> Trial:
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    family = programs.FAMILIES[seed % len(programs.FAMILIES)]
    program = family(draw, size >> draw.randint(0, 4))
    if draw.random() < 0.5:
        program = programs.with_gradients(program)
    # A narrow type would round between the sums.
    dtype = draw.choice([np.float32] * 3 + [np.float64] + [ml_dtypes.bfloat16] * 2 * (program.sums == 1))
    # Terms that are nearly equal all round the same way, which is the worst case. They still show a misplaced element.
    spread = 1 if program.cancels else draw.choice([0, 0.01, 1])
    arguments = [np.asarray(0.1 + spread * numbers.random(dims)).astype(dtype) for dims in program.arguments]
    return Trial(family.__name__, program, arguments, draw.choice(THREADS))


def misjudged(program: programs.Program, results: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> str:
    """Says which result is further from its value in f64 than the bound allows, or nothing."""
    for number, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        in_turn = program.collisions * float(np.finfo(np.promote_types(got.dtype, np.float32)).epsneg)
        bound = _BOUNDS[got.dtype.name] * program.sums + in_turn
        scale = _LOST_TO_CANCELLING * abs(wanted).max() if program.cancels else abs(wanted)
        wrong = ~(abs(got.astype(np.float64) - wanted) <= bound * scale)
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            return f"result {number}: {wrong.sum()} of {got.size} differ; at {list(at)} {got[at]} for {wanted[at]}"
    return ""


def check(seed: int, settings: Settings, size: int, announce: Callable[[str], None] = lambda _: None) -> Failure | None:
    announce("interpreter")
    trial = draw_trial(seed, size)
    oracle = tw.compile(trial.text(np.float64), "interpreter")
    expected = jax.tree.leaves(oracle(*(x.astype(np.float64) for x in trial.arguments)))
    announce(trial.family)
    options = {"cpu": settings.cpu, "guard_pages": settings.guard_pages, "threads": trial.threads}
    try:
        executable = tw.compile(trial.text(trial.arguments[0].dtype), settings.backend, **options)
        if settings.backend == "cpu":
            check_overlaps(executable.module, executable.thunks, trial.arguments)
        problem = misjudged(trial.program, jax.tree.leaves(executable(*trial.arguments)), expected)
    except Exception as error:
        return Failure.of(trial.family, error)
    return Failure(trial.family, "wrong", problem) if problem else None


def run(seeds: Iterable[int], settings: Settings, folder: Path, size: int = SIZE) -> Report:
    report = Report()
    with Worker(check, fresh=True) as worker:
        for seed in seeds:
            report.modules += 1
            if failure := worker.run(seed, settings, size):
                report.failures.setdefault(failure[:2], []).append(seed)
                _save(seed, draw_trial(seed, size), failure, folder)
    return report


def _save(seed: int, trial: Trial, failure: Failure, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    comments = [f"seed {seed}, {trial.threads} threads", failure.kind, *failure.detail.splitlines()]
    path = folder / f"{trial.family}-{seed}.hlo"
    path.write_text("".join(f"// {line}\n" for line in comments) + trial.text(trial.arguments[0].dtype))
    print(f"seed {seed}: {path}: {failure.kind}: {comments[-1]}", flush=True)
