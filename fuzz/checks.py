"""Runs one case every way that there is, against the interpreter."""

import contextlib
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

import thunkwright as tw
from fuzz.cases import Case, Tolerance, difference
from fuzz.overlaps import check_overlaps
from fuzz.plans import arbitrary_gpu_plans, arbitrary_plans
from thunkwright import interpreter
from thunkwright.errors import UnsupportedError
from thunkwright.ir import Module, verify
from thunkwright.options import Options
from thunkwright.passes import PassRecord, Pipeline, expand, standard
from thunkwright.tools.reduce.blame import after_each_change
from thunkwright.tools.worker import Failure

THREADS = (1, 2, 3, 4, 7, 16, 33, 64)
_EXACT_XLA = {  # its optimisations that change values are off
    "xla_allow_excess_precision": False,
    "xla_backend_optimization_level": 0,
    "xla_cpu_enable_fast_min_max": False,
    "xla_cpu_experimental_ynn_fusion_type": "",  # that library's maximum loses NaN
    "xla_disable_hlo_passes": "algsimp,fusion,constant_folding,simplify-fp-conversions",
}


@dataclass(frozen=True)
class Settings:
    passes: bool = True
    native: bool = True
    xla: bool = False
    cpu: str = "host"
    guard_pages: bool = False
    arbitrary_plans: bool = False
    backend: str = "cpu"


class Disagreement(Exception):
    pass


def check(case: Case, settings: Settings, announce: Callable[[str], None] = lambda stage: None) -> Failure | None:
    """`announce` hears of each stage before it starts, in case the process does not survive it."""
    stages = {"passes": _check_passes, "native": _check_native, "xla": _check_xla}
    announce(stage := "interpreter")
    try:
        module = tw.parse(case.text)
        expected = tw.compile(module, backend="interpreter")(*case.arguments)
        names = [x.name for x in module.entry.root.operands]

        def compare(results: Sequence[np.ndarray], any_zero: bool = False) -> None:
            for name, got, wanted in zip(names, results, expected, strict=True):
                tolerance = case.tolerances.get(name, Tolerance())
                if problem := difference(got, wanted, tolerance._replace(any_zero=tolerance.any_zero or any_zero)):
                    raise Disagreement(f"{name}: {problem}")

        for stage, run in stages.items():
            if getattr(settings, stage):
                announce(stage)
                run(case, module, settings, compare)
    except Disagreement as error:
        return Failure(stage, "wrong", " ".join([str(error), *getattr(error, "__notes__", [])]))
    except Exception as error:
        return Failure.of(stage, error)
    return None


def _check_passes(case: Case, module: Module, settings: Settings, compare: Callable[..., None]) -> None:
    def interpret(module: Module, record: PassRecord) -> None:
        try:
            verify(module)
            with contextlib.suppress(UnsupportedError):  # until the expansions have removed what has no rule
                compare(interpreter.Interpreter(module).run(case.arguments))
        except Exception as error:
            error.add_note(f"(after {record.name})")
            raise

    options = Options(cpu=settings.cpu, after_pass=(after_each_change(interpret),))
    Pipeline("fuzz", [*expand.for_native(options), *standard.optimisations()]).run(module.clone(), options)


def _check_native(case: Case, module: Module, settings: Settings, compare: Callable[..., None]) -> None:
    on_cpu = settings.backend == "cpu"
    options = {"cpu": settings.cpu, "guard_pages": settings.guard_pages, "donate": case.donate}
    deterministic = on_cpu or len(case.text) % 2 == 0
    if on_cpu:
        options["threads"] = random.Random(len(case.text)).choice(THREADS)
    else:
        options |= {"deterministic": deterministic, "gpu_libraries": "none" if settings.arbitrary_plans else "auto"}
    plans = arbitrary_plans if on_cpu else arbitrary_gpu_plans
    with plans(len(case.text)) if settings.arbitrary_plans else contextlib.nullcontext():
        executable = tw.compile(module, backend=settings.backend, **options)
    if on_cpu:
        check_overlaps(executable.module, executable.thunks, case.arguments)
    runs = []
    for _ in range(1 if case.stateful else 2):
        arguments = [x.copy() for x in case.arguments]
        runs.append(executable(*arguments))
        for number, (after, before) in enumerate(zip(arguments, case.arguments, strict=True)):
            if number not in case.donate and after.tobytes() != before.tobytes():
                raise Disagreement(f"argument {number} was written")
    compare(runs[0])
    if deterministic and [x.tobytes() for x in runs[0]] != [x.tobytes() for x in runs[-1]]:
        raise Disagreement("a second run gave other bits")


def _check_xla(case: Case, module: Module, settings: Settings, compare: Callable[..., None]) -> None:
    from thunkwright.tools import xla  # JAX is optional and slow to import

    compare(xla.Compiled(module, case.arguments, _EXACT_XLA).results, any_zero=True)
