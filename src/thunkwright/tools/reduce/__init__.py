"""Shrinking a module while a check still fails, and naming the pass at fault."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from thunkwright import text
from thunkwright.compiler.request import Request, parameter_names
from thunkwright.errors import Error, OptionError
from thunkwright.expand.dynamic import is_dynamic
from thunkwright.ir import Module
from thunkwright.options import Options
from thunkwright.runtime.arguments import checked_value
from thunkwright.tools import values
from thunkwright.tools.reduce import checks
from thunkwright.tools.reduce.blame import blame
from thunkwright.tools.reduce.case import Case, instruction_count
from thunkwright.tools.reduce.search import Search
from thunkwright.tools.worker import Announce, Failure, Worker

__all__ = ["Reduction", "reduce"]

_MARK = "// Reduced by thunkwright."
_TRIVIAL = Case("HloModule trivial\n\nENTRY main {\n  ROOT x = f32[] parameter(0)\n}\n", [np.ones((), np.float32)])
_FIRST_TIMEOUT = 60.0
_QUIET_SECONDS = 5


class Reduction(NamedTuple):
    module: Module
    arguments: list[Any]
    failure: str  # how the check fails on them
    culprit: str | None  # the name of the pass at fault, if one is
    explanation: str  # what was found out about the passes


def reduce(
    program: Module | str,
    path: str | os.PathLike[str],
    arguments: Sequence[Any] | None = None,
    *,
    against: str | None = None,
    command: str | None = None,
    tolerance: float | None = None,
    timeout: float | None = None,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> Reduction:
    """Shrink a program for as long as it fails in the same way. `options` are those of `compile`.

    It fails if its compile or run does, or if its results differ from those of `against`: a backend, by default the
    interpreter, or "xla". With a `command` for the shell, it fails if that does. The best module so far is always at
    `path`, and its arguments are in a .npz beside it.
    """
    if command is not None and against is not None:
        raise OptionError("there is both a command and something to compare with", remedy="give one of them")
    if not (timeout is None or 0 < timeout < 1e6) or not (tolerance is None or 0 <= tolerance < float("inf")):
        raise OptionError("the timeout or the tolerance is out of range", remedy="give a positive number")
    chosen = Options.resolve(**options)
    module = Request(program, chosen).verified_module()
    case = Case(str(module), _checked_arguments(module, arguments), donate=chosen.donate)
    check = (
        checks.Comparison(chosen, against or "interpreter", tolerance) if command is None else checks.Command(command)
    )
    run = _Run(check, chosen, _Output(Path(path)), timeout, progress or (lambda line: None))
    with contextlib.closing(check), run.interpreter:
        case = run.shrink(case)
        check.close()  # so that nothing which an earlier check left behind counts
        is_steady = run.fails_alike(case)
        comparison = check if isinstance(check, checks.Comparison) else None
        culprit, explanation = blame(case, chosen, tolerance, run.timeout, comparison)
    failure = run.failure.detail + "\nIt did not fail like that when it was checked again." * (not is_steady)
    run.output.write(case, f"{failure}\n{explanation}")
    return Reduction(text.parse(case.text), case.arguments, failure, culprit, explanation)


def _checked_arguments(module: Module, given: Sequence[Any] | None) -> list[Any]:
    if given is None:
        return values.arguments(module, (), seed=0)
    shapes = [parameter.shape for parameter in module.entry.parameters]
    if len(given) != len(shapes):
        raise Error(f"the program takes {len(shapes)} arguments, but was given {len(given)}", cause="argument")
    places = (f"parameter {number} ({name})" for number, name in enumerate(parameter_names(module)))
    return [
        x if is_dynamic(s) else checked_value(x, s, where) for x, s, where in zip(given, shapes, places, strict=True)
    ]


class _Output:
    """It only ever replaces what an earlier reduction wrote."""

    def __init__(self, path: Path) -> None:
        if not path.name or path.suffix == ".npz":
            raise Error(f"{path} is no name for the reduced module", cause="file", remedy="call it NAME.hlo")
        self._module, self._arguments = path, path.with_suffix(".npz")
        is_ours = path.is_file() and path.read_bytes().startswith(_MARK.encode())
        for each in self._module, self._arguments:
            if each.exists() and not is_ours:
                problem = f"{each} is not from an earlier reduction, and would be overwritten"
                raise Error(problem, cause="file", remedy="move it, or choose another name")

    def write(self, case: Case, notes: str) -> None:
        lines = [*notes.splitlines(), *[f"donate={','.join(map(str, case.donate))}"] * bool(case.donate)]
        with values.replacing(str(self._arguments)) as arguments, values.replacing(str(self._module)) as module:
            module.write("".join([f"{_MARK}\n", *(f"// {line}\n" for line in lines), case.text]).encode())
            values.save(arguments, values.flatten(tuple(case.arguments)))


class _Run:
    failure: Failure

    def __init__(
        self,
        check: checks.Comparison | checks.Command,
        options: Options,
        output: _Output,
        timeout: float | None,
        progress: Callable[[str], None],
    ) -> None:
        self._check, self._options, self.output, self._progress = check, options, output, progress
        self.timeout, self._may_hurry = timeout or _FIRST_TIMEOUT, timeout is None
        self.interpreter = Worker(self._interpret)
        self._started = self._last_report = time.monotonic()
        self._checks = 1
        self._interpreter_hangs = False

    def shrink(self, case: Case) -> Case:
        self._begin(case)
        try:
            return Search(case, self._still_fails, self._evaluate).by_all_means()
        except KeyboardInterrupt:
            self.output.write(self._best, self.failure.detail)  # it may have come between the two files
            raise

    def _begin(self, case: Case) -> None:
        self._progress(f"checking the original, of {instruction_count(text.parse(case.text)):,} instructions")
        failure = self._check(case, self.timeout)
        if failure is None:
            remedy = "give the inputs, options and passes with which it fails"
            raise Error("the check does not fail, so there is nothing to reduce", cause="check", remedy=remedy)
        if failure.stage == checks.REFERENCE:
            remedy = "raise the timeout" if failure.kind == "hang" else "compare with something else, or give a command"
            raise Error(f"the other side cannot run the program: {failure.detail}", cause="check", remedy=remedy)
        seconds = time.monotonic() - self._started
        if self._may_hurry and failure.kind != "hang":
            self.timeout = min(self.timeout, 10 * seconds + 10)
        self.failure = failure
        if self.fails_alike(_TRIVIAL):
            raise Error(f"the check fails even on a program that does nothing: {failure.detail}", cause="check")
        self._progress(failure.detail)
        self._keep(case)

    def fails_alike(self, case: Case) -> bool:
        self._checks += 1
        failure = self._check(case, self.timeout)
        if failure is None or failure[:2] != self.failure[:2]:
            return False
        self.failure = failure
        return True

    def _still_fails(self, case: Case) -> bool:
        if fails := self.fails_alike(case):
            self._keep(case)
        elif time.monotonic() - self._last_report > _QUIET_SECONDS:
            self._report()
        return fails

    def _keep(self, case: Case) -> None:
        self._best = case
        self.output.write(case, self.failure.detail)
        self._report()

    def _report(self) -> None:
        self._last_report, module = time.monotonic(), text.parse(self._best.text)
        largest = max(leaf.size for x in module.instructions() for leaf in (x.shape, *x.shape.elements))
        self._progress(
            f"{self._last_report - self._started:6.1f} s {self._checks:5} checks "
            f"{instruction_count(module):7,} instructions, the largest of {largest:,} element{'s' * (largest != 1)}"
        )

    def _interpret(self, case: Case, announce: Announce) -> Any:
        return checks.results_of(checks.compile_plainly(case.text, "interpreter", self._options), case.arguments)[0]

    def _evaluate(self, case: Case) -> Any:
        """Where the interpreter cannot say, as for a custom call that it lacks, random values have to do."""
        if not self._interpreter_hangs:
            outcome = self.interpreter.run(case, timeout=self.timeout)
            if not isinstance(outcome, Failure):
                return outcome
            self._interpreter_hangs = outcome.kind == "hang"
        return values.random_value(text.parse(case.text).entry.root.shape, seed=0)
