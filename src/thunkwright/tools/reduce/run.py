"""One reduction: which failure to keep, how long to wait for it, and what to report on the way."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from thunkwright import text
from thunkwright.errors import Error
from thunkwright.options import Options
from thunkwright.tools import values
from thunkwright.tools.reduce import checks
from thunkwright.tools.reduce.case import Case, instruction_count
from thunkwright.tools.reduce.output import Output
from thunkwright.tools.reduce.search import Search
from thunkwright.tools.worker import Announce, Failure, Worker

_TRIVIAL = Case("HloModule trivial\n\nENTRY main {\n  ROOT x = f32[] parameter(0)\n}\n", [np.ones((), np.float32)])
_FIRST_TIMEOUT = 60.0
_QUIET_SECONDS = 5


class CaseRun:
    failure: Failure

    def __init__(
        self,
        check: checks.Check,
        options: Options,
        output: Output,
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
            self._progress(f"interrupted; the best so far is in {self.output}")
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
