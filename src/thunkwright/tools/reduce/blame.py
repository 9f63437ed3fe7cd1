"""Finding the pass that a failure comes from."""

from collections.abc import Callable
from typing import Any, NamedTuple

from thunkwright.errors import Error
from thunkwright.ir import Module, verify
from thunkwright.options import Options
from thunkwright.passes import PassRecord
from thunkwright.passes.base import name_of
from thunkwright.tools import values
from thunkwright.tools.reduce.case import Case
from thunkwright.tools.reduce.checks import Comparison, compile_plainly, compile_under_test, results_of
from thunkwright.tools.worker import Announce, Failure, Worker

_MISHAPS = {  # by what was announced last
    "original": "the interpreter {verb} on this module, so the passes were not checked",
    "pass": "the compile {verb} in the pass {name}",
    "result": "the interpreter {verb} on what the pass {name} leaves",
}


class Verdict(NamedTuple):
    culprit: str | None  # the name of a pass
    explanation: str


def after_each_change(look: Callable[[Module, PassRecord], None]) -> Callable[[Module, PassRecord], None]:
    """For the option `after_pass`. It skips a pipeline, whose passes have each been looked at."""

    def watch(module: Module, record: PassRecord) -> None:
        if record.changed and record is module.pass_records[-1]:
            look(module, record)

    return watch


class _Found(BaseException):
    """Ends a compile. It is no `Exception`, so that nothing on the way handles it."""


def _interpret_each_step(
    case: Case, options: Options, tolerance: float | None, announce: Announce
) -> Verdict | list[str]:
    """The first pass that changes what the interpreter gives, or else all that changed the module."""

    def interpreted(program: Any) -> Any:
        executable = compile_plainly(program, "interpreter", options)
        return values.flatten(tuple(results_of(executable, case.arguments)))

    announce("original:")
    expected = interpreted(case.text)
    announce("")
    changers: dict[str, None] = {}
    compiled: list[Module] = []  # a pass may try things out on other modules

    def begin(module: Module, record: PassRecord) -> None:
        compiled.append(module)
        if module is compiled[0]:
            announce(f"pass:{record.name}")

    def look(module: Module, record: PassRecord) -> None:
        if module is not compiled[0]:
            return
        announce(f"result:{record.name}")
        changers[record.name] = None
        name = record.name + (f" (by {', '.join(record.rules)})" if record.rules else "")
        try:
            verify(module)
        except Error as error:
            raise _Found(Verdict(record.name, f"{name} leaves the module invalid: {error.message}")) from None
        try:
            values.require_agreement(interpreted(module), expected, "the original", tolerance)
        except Error as error:
            if error.cause == "check":  # any other means that the interpreter cannot run this form
                raise _Found(Verdict(record.name, f"the first pass that changes the result is {name}")) from None

    hooks = {"before_pass": (begin,), "after_pass": (after_each_change(look), lambda *_: announce(""))}
    try:
        compile_under_test(case, options, **hooks)
    except _Found as found:
        verdict: Verdict = found.args[0]
        return verdict
    return list(changers)


def blame(case: Case, options: Options, tolerance: float | None, timeout: float, check: Comparison | None) -> Verdict:
    with Worker(lambda announce: _interpret_each_step(case, options, tolerance, announce)) as worker:
        outcome = worker.run(timeout=timeout)
    if isinstance(outcome, Verdict):
        return outcome
    if isinstance(outcome, Failure) and outcome.stage:
        activity, _, name = outcome.stage.partition(":")
        verb = {"hang": "hangs", "crash": "crashes"}.get(outcome.kind.split()[0], "fails")
        return Verdict(name or None, _MISHAPS[activity].format(verb=verb, name=name))
    if check is None:
        return Verdict(None, "")
    suspects = [*([] if isinstance(outcome, Failure) else outcome), *map(name_of, options.thunk_passes)]
    cures = [name for name in suspects if not check(case, timeout, disable_passes=(*options.disable_passes, name))]
    for name in map(name_of, options.thunk_passes):
        if name in cures:
            return Verdict(name, f"the failure goes away without the thunk pass {name}")
    explanation = (
        "no pass changes what the interpreter gives, so the fault is in what follows them or in the other side"
    )
    return Verdict(None, explanation + (f"; it goes away without {' or '.join(cures)}" if cures else ""))
