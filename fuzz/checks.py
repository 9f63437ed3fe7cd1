"""Runs one case every way that there is, against the interpreter."""

import contextlib
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

import thunkwright as tw
from fuzz.cases import Case, Tolerance, difference
from fuzz.plans import arbitrary_plans
from thunkwright import expand, interpreter
from thunkwright.errors import UnsupportedError
from thunkwright.ir import Module, verify
from thunkwright.options import Options
from thunkwright.passes import Pipeline, standard


@dataclass(frozen=True)
class Settings:
    passes: bool = True
    native: bool = True
    xla: bool = False
    cpu: str = "host"
    guard_pages: bool = False
    arbitrary_plans: bool = False


class Failure(NamedTuple):
    stage: str
    kind: str  # shrinking keeps the stage and the kind
    detail: str = ""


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
        frames = traceback.extract_tb(error.__traceback__)
        place = next((frame for frame in reversed(frames) if "/thunkwright/" in frame.filename), frames[-1])
        kind = f"{type(error).__name__} in {Path(place.filename).stem} {place.name}"
        return Failure(stage, kind, "".join(traceback.format_exception(error, limit=-6))[-3000:])
    return None


class _AfterEachPass:
    """An observer of a pipeline, which interprets the module whenever a pass has changed it."""

    def __init__(self, case: Case, module: Module, compare: Callable[..., None]) -> None:
        self.case, self.module, self.compare = case, module, compare

    def started(self, name: str) -> None:
        self.first_record = len(self.module.pass_records) - 1

    def failed(self, name: str, error: tw.Error) -> None:
        pass

    def finished(self, name: str) -> None:
        if not self.module.pass_records[self.first_record].changed:
            return
        try:
            verify(self.module)
            with contextlib.suppress(UnsupportedError):  # until the expansions have removed what has no rule
                self.compare(interpreter.Interpreter(self.module).run(self.case.arguments))
        except Exception as error:
            error.add_note(f"(after {name})")
            raise


def _check_passes(case: Case, module: Module, settings: Settings, compare: Callable[..., None]) -> None:
    module, options = module.clone(), Options(cpu=settings.cpu)
    observer = _AfterEachPass(case, module, compare)
    for step in [*expand.for_native(options), *standard.optimisations()]:
        Pipeline("fuzz", _unrolled(step), observer=observer).run(module, options)


def _unrolled(step: object) -> list[object]:
    """Two rounds of a fixed point's passes, so that each is checked alone, and then the fixed point itself."""
    return [*(getattr(step, "children", None) or ())] * 2 + [step]


def _check_native(case: Case, module: Module, settings: Settings, compare: Callable[..., None]) -> None:
    options = {"cpu": settings.cpu, "guard_pages": settings.guard_pages, "donate": case.donate}
    with arbitrary_plans(len(case.text)) if settings.arbitrary_plans else contextlib.nullcontext():
        executable = tw.compile(module, backend="cpu", **options)
    runs = []
    for _ in range(1 if case.stateful else 2):
        arguments = [x.copy() for x in case.arguments]
        runs.append(executable(*arguments))
        for number, (after, before) in enumerate(zip(arguments, case.arguments, strict=True)):
            if number not in case.donate and after.tobytes() != before.tobytes():
                raise Disagreement(f"argument {number} was written")
    compare(runs[0])
    if [x.tobytes() for x in runs[0]] != [x.tobytes() for x in runs[-1]]:
        raise Disagreement("a second run gave other bits")


def _check_xla(case: Case, module: Module, settings: Settings, compare: Callable[..., None]) -> None:
    from fuzz import xla  # JAX is optional and slow to import

    compare(xla.run(case.text, case.arguments), any_zero=True)
