"""Shrinking a module while a check still fails, and naming the pass at fault."""

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from thunkwright import text
from thunkwright.compiler.request import Request, parameter_names
from thunkwright.errors import Error, OptionError
from thunkwright.ir import Module
from thunkwright.options import Options
from thunkwright.passes.expand.dynamic import is_dynamic
from thunkwright.runtime.arguments import checked_value
from thunkwright.tools import values
from thunkwright.tools.reduce import checks
from thunkwright.tools.reduce.blame import blame
from thunkwright.tools.reduce.case import Case
from thunkwright.tools.reduce.output import Output
from thunkwright.tools.reduce.run import CaseRun

__all__ = ["Reduction", "reduce"]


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
    slower_than: float | None = None,
    tolerance: float | None = None,
    timeout: float | None = None,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> Reduction:
    """Shrink a program for as long as it fails in the same way. `options` are those of `compile`.

    It fails if its compile or run does, or if its results differ from those of `against`: a backend, by default the
    interpreter, or "xla". With a `command` for the shell, it fails if that does. With `slower_than`, it fails if it
    runs at less than that share of XLA's speed. The best module so far is always at `path`, and its arguments are in
    a .npz beside it.
    """
    if command is not None and against is not None:
        raise OptionError("there is both a command and something to compare with", remedy="give one of them")
    if slower_than is not None and (command is not None or against is not None or not 0 < slower_than < float("inf")):
        raise OptionError("slower_than is a check of its own", remedy="give it a positive number, and no other check")
    if not (timeout is None or 0 < timeout < 1e6) or not (tolerance is None or 0 <= tolerance < float("inf")):
        raise OptionError("the timeout or the tolerance is out of range", remedy="give a positive number")
    chosen = Options.resolve(**options)
    module = Request(program, chosen).verified_module()
    case = Case(str(module), _checked_arguments(module, arguments), donate=chosen.donate)
    check: checks.Check
    if command is not None:
        check = checks.Command(command)
    elif slower_than is not None:
        check = checks.Slowness(chosen, slower_than)
    else:
        check = checks.Comparison(chosen, against or "interpreter", tolerance)
    run = CaseRun(check, chosen, Output(Path(path)), timeout, progress or (lambda line: None))
    with contextlib.closing(check), run.interpreter:
        case = run.shrink(case)
        if comparison := check if isinstance(check, checks.Comparison) else None:
            comparison.restart()
        is_steady = run.fails_alike(case)
        is_slow = run.failure.kind == "slow"
        culprit, explanation = (None, "") if is_slow else blame(case, chosen, tolerance, run.timeout, comparison)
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
