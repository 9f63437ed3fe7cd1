"""The ways in which a case can fail. Each runs in another process."""

import contextlib
import copy
import dataclasses
import importlib.util
import os
import re
import shlex
import signal
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

from thunkwright import compiler, text
from thunkwright.debugging.tables import duration
from thunkwright.errors import Error, OptionError
from thunkwright.options import Options, unknown
from thunkwright.passes import Pipeline
from thunkwright.passes.expand.constants import FillElidedConstants
from thunkwright.runtime.arguments import Array
from thunkwright.runtime.executable import Executable
from thunkwright.tools import values
from thunkwright.tools.reduce.case import Case
from thunkwright.tools.worker import Announce, Failure, Worker

REFERENCE = "reference"  # the stage of a failure that says nothing about the side under test
_PLACEHOLDER = re.compile(r"\{(?:inputs)?\}")
_LAST_LINES = 5
_TIMING_SECONDS = 0.05


def results_of(executable: Executable, arguments: list[Any]) -> list[Any]:
    """One for each device, all of which get the same arguments."""
    return executable.run_replicated([copy.deepcopy(arguments) for _ in range(executable.devices)])


def compile_plainly(program: Any, backend: str, options: Options) -> Executable:
    """With none of the options that may be at fault, even if the environment sets them."""
    kept = {name: getattr(options, name) for name in ("random_constants", "devices", "collective_timeout")}
    return compiler.compile(program, **vars(Options(backend=backend, **kept)))


def compile_under_test(case: Case, options: Options, **changes: Any) -> Executable:
    return compiler.compile(case.text, **vars(dataclasses.replace(options, donate=case.donate, dump_to="", **changes)))


def _compile_on_xla(case: Case, random_constants: bool) -> Any:
    from thunkwright.tools import xla  # it imports JAX, which only this process should

    module = text.parse(case.text)
    Pipeline("for_xla", [FillElidedConstants(random_constants)]).run(module)
    return xla.Compiled(module, values.flatten(tuple(case.arguments)))


def _on_xla(case: Case, random_constants: bool, announce: Announce) -> list[Array]:
    results: list[Array] = _compile_on_xla(case, random_constants).results
    return results


def _time_on_xla(case: Case, random_constants: bool, announce: Announce) -> float:
    return _least_seconds(_compile_on_xla(case, random_constants))


def _least_seconds(call: Callable[[], Any]) -> float:
    """The fastest call is the one that a busy machine disturbed least."""
    first = timeit.timeit(call, number=1)
    return min(timeit.repeat(call, number=1, repeat=max(2, min(int(_TIMING_SECONDS / first), 1000))))


def _require_jax() -> None:
    if not importlib.util.find_spec("jax"):
        raise Error("comparing with XLA needs JAX", cause="dependency", remedy="pip install '.[jax]' in the checkout")


class Comparison:
    """Fails where a compile with `options` raises, crashes or hangs, or gives other results than `against`."""

    def __init__(self, options: Options, against: str, tolerance: float | None) -> None:
        if against not in (known := (*compiler.BACKENDS, "xla")):
            raise unknown("backend to compare with", against, known)
        if against == "xla":
            _require_jax()
        self.options, self._against, self._tolerance = options, against, tolerance
        self.reference = {"xla": "XLA", "interpreter": "the interpreter"}.get(against, f"the {against} backend")
        self._xla, self._ours = Worker(_on_xla, fresh=True), Worker(self._compare)

    def __call__(self, case: Case, timeout: float, **changes: Any) -> Failure | None:
        """`changes` are to the options."""
        expected = None
        if self._against == "xla":
            expected = self._xla.run(case, self.options.random_constants, timeout=timeout)
            if isinstance(expected, Failure):
                return expected._replace(stage=REFERENCE)
        failure: Failure | None = self._ours.run(case, expected, changes, timeout=timeout)
        return failure

    def _compare(
        self, case: Case, expected: list[Array] | None, changes: dict[str, Any], announce: Announce
    ) -> Failure | None:
        if expected is None:
            announce(REFERENCE)
            reference = compile_plainly(case.text, self._against, self.options)
            expected = values.flatten(tuple(results_of(reference, case.arguments)))
        announce("compile")
        executable = compile_under_test(case, self.options, **changes)
        announce("run")
        results = values.flatten(tuple(results_of(executable, case.arguments)))
        try:
            values.require_agreement(results, expected, self.reference, self._tolerance)
        except Error as error:
            return Failure("run", "wrong", error.message)
        return None

    def restart(self) -> None:
        """After this, nothing that an earlier check left behind in the side under test counts."""
        self._ours.close()

    def close(self) -> None:
        self._xla.close()
        self._ours.close()


class Slowness:
    """Fails where a compile with `options` runs at less than `share` of the speed of XLA:CPU."""

    def __init__(self, options: Options, share: float) -> None:
        _require_jax()
        self._options, self._share = options, share
        self._xla, self._ours = Worker(_time_on_xla, fresh=True), Worker(self._time)

    def __call__(self, case: Case, timeout: float) -> Failure | None:
        theirs = self._xla.run(case, self._options.random_constants, timeout=timeout)
        if isinstance(theirs, Failure):
            return theirs._replace(stage=REFERENCE)
        if isinstance(ours := self._ours.run(case, timeout=timeout), Failure):
            return ours
        detail = f"it runs at {theirs / ours:.2f} of XLA's speed: {duration(ours)} against {duration(theirs)}"
        return Failure("run", "slow", detail) if theirs < self._share * ours else None

    def _time(self, case: Case, announce: Announce) -> float:
        announce("compile")
        executable = compile_under_test(Case(case.text, case.arguments), self._options)  # nothing is donated
        announce("run")
        return _least_seconds(lambda: executable(*case.arguments))

    def close(self) -> None:
        self._xla.close()
        self._ours.close()


class Command:
    """Fails where a line for the shell does. `{}` in it stands for the module's file, and `{inputs}` for a .npz."""

    def __init__(self, line: str) -> None:
        if "{}" not in line:
            raise OptionError("the command is never given the module", remedy="write {} where the module's file goes")
        self._line = line

    def __call__(self, case: Case, timeout: float) -> Failure | None:
        with tempfile.TemporaryDirectory(prefix="thunkwright-") as folder, tempfile.TemporaryFile() as output:
            files = {"{}": Path(folder, "module.hlo"), "{inputs}": Path(folder, "inputs.npz")}
            files["{}"].write_text(case.text, encoding="utf-8")
            with files["{inputs}"].open("wb") as file:
                values.save(file, values.flatten(tuple(case.arguments)))
            line = _PLACEHOLDER.sub(lambda found: shlex.quote(str(files[found[0]])), self._line)
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            with subprocess.Popen(line, shell=True, start_new_session=True, **streams) as process:
                try:
                    status = process.wait(timeout)
                except subprocess.TimeoutExpired:
                    return Failure("command", "hang", f"the command did not end in {timeout:g} s")
                finally:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)  # whatever it started, too
            output.seek(max(0, output.seek(0, os.SEEK_END) - 2000))
            said = output.read().decode(errors="replace").splitlines()[-_LAST_LINES:]
        ending = f"status {status if status >= 0 else 128 - status}"
        return Failure("command", ending, "\n".join([f"the command ends with {ending}", *said])) if status else None

    def close(self) -> None:
        pass


Check = Comparison | Slowness | Command
