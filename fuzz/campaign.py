"""Runs many seeds, and keeps one shrunk case for each distinct failure."""

import collections
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import thunkwright as tw
from fuzz import mutate
from fuzz.cases import Case
from fuzz.checks import Settings, check
from fuzz.generate import generate
from fuzz.scope import ELEMENT_TYPES
from thunkwright.ir import Module, ops
from thunkwright.ir.ops.collectives import Async, DeviceOp
from thunkwright.tools.reduce.case import PLUMBING
from thunkwright.tools.reduce.search import Search
from thunkwright.tools.worker import Failure, Worker

_OUT_OF_REACH = (ops.ElidedConstant, ops.Uninterpreted, DeviceOp, Async)  # no value, or not one device's alone
_SHRINKS_PER_KIND = {"wrong": 60, "hang": 0}  # a wrong value shows its cause only once it is shrunk


@dataclass
class Report:
    modules: int = 0
    refused_by_xla: int = 0
    reached: collections.Counter[str] = field(default_factory=collections.Counter)  # opcodes and element types
    failures: dict[tuple[str, str], list[int]] = field(default_factory=dict)  # the seeds, by stage and kind

    @property
    def missed(self) -> list[str]:
        wanted = [opcode for opcode, cls in ops.OPS.items() if not issubclass(cls, _OUT_OF_REACH)]
        wanted += [dtype.name for dtype in ELEMENT_TYPES]
        return [name for name in wanted if name not in self.reached]


def run(seeds: Iterable[int], mutants: Iterable[int], settings: Settings, folder: Path) -> Report:
    report = Report()
    with Worker(_strictly, fresh=True) as worker:
        for seed in seeds:
            _try_module(worker, seed, settings, folder, report)
        for seed in mutants:
            text = mutate.mutant(seed)
            if (failure := worker.run(mutate.check_text, text)) and _record(report, failure, seed) == 1:
                _stem(folder, failure, []).with_suffix(".txt").write_text(text)
                print(f"mutant {seed}: {failure.kind}\n{failure.detail}", flush=True)
    return report


def _strictly(job: Callable[..., object], *arguments: object) -> object:
    warnings.simplefilter("error", RuntimeWarning)  # none of NumPy's may reach a user
    return job(*arguments)


def shrink(case: Case, still_fails: Callable[[Case], bool]) -> Case:
    """Every value that stays is the same as before, so the case's tolerances still hold."""
    return Search(case, still_fails, lambda x: tw.compile(x.text, "interpreter")(*x.arguments)).keeping_values()


def _check_seed(seed: int, settings: Settings, announce: Callable[[str], None]) -> Failure | list[str]:
    announce("generator")
    case, module = generate(seed, settings.xla)
    return check(case, settings, announce) or reached_by(module)


def reached_by(module: Module) -> list[str]:
    return list(dict.fromkeys(name for x in module.instructions() for name in (x.op.opcode, x.shape.dtype.name)))


def _try_module(worker: Worker, seed: int, settings: Settings, folder: Path, report: Report) -> None:
    report.modules += 1
    outcome = worker.run(_check_seed, seed, settings)
    if not isinstance(outcome, Failure):
        report.reached.update(outcome)
    elif outcome.stage == "xla" and outcome.kind.startswith(("UnsupportedError", "crash")):
        report.refused_by_xla += 1
    elif (count := _record(report, outcome, seed)) <= max(limit := _SHRINKS_PER_KIND.get(outcome.kind, 3), 1):
        case = generate(seed, settings.xla)[0]
        _save(*_shrunk(worker, case, outcome, settings) if count <= limit else (case, outcome), seed, settings, folder)


def _record(report: Report, failure: Failure, seed: int) -> int:
    seeds = report.failures.setdefault(failure[:2], [])
    seeds.append(seed)
    return len(seeds)


def _shrunk(worker: Worker, case: Case, failure: Failure, settings: Settings) -> tuple[Case, Failure]:
    def still_fails(smaller: Case) -> bool:
        nonlocal failure
        found = worker.run(check, smaller, settings)
        if same := found is not None and found[:2] == failure[:2]:
            failure = found
        return same

    case = shrink(case, still_fails)
    return case, failure


def _save(case: Case, failure: Failure, seed: int, settings: Settings, folder: Path) -> None:
    """Cases with the same symptom and the same ops count as one."""
    opcodes = [x.op.opcode for x in tw.parse(case.text).entry.instructions if not isinstance(x.op, PLUMBING)]
    stem = _stem(folder, failure, list(dict.fromkeys(opcodes))[-3:] if " in " not in failure.kind else [])
    if not stem.with_suffix(".hlo").exists():
        case.save(stem, [f"seed {seed}, {settings}", f"{failure.stage}: {failure.kind}", failure.detail])
        print(f"seed {seed}: {stem}.hlo", flush=True)


def _stem(folder: Path, failure: Failure, opcodes: list[str]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder / re.sub(r"\W+", "-", " ".join([failure.stage, failure.kind, *opcodes]))
