"""The parts that another command does: the tests, and how the CPU back end scales."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu import ROOT

_TESTS = ROOT / "tests/backends/gpu"
# Those that tell the most about the driver and the libraries. Kernels have at least run in the simulator.
_FIRST = "test_calls.py", "test_on_device.py", "test_graphs.py", "test_factorisations.py", "test_under_jax.py"
_SCALED = (
    "decoder_gradient", "unet_channels_first_gradient", "matmul_transposed", "attention_gradient",
    "group_norm_gradient", "embedding_gradient", "wave_3d", "lennard_jones_forces",
)  # fmt: skip
OUT_OF_TIME = "out of time"


class Outcome(NamedTuple):
    has_passed: bool
    text: str


def _python(arguments: Sequence[object], environment: dict[str, str], seconds: float) -> tuple[int | None, str, str]:
    """Its status, or None if its time ran out, and its two outputs."""
    command, pipes = [sys.executable, *map(str, arguments)], {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, env=environment, text=True, start_new_session=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=max(seconds, 0))
        except subprocess.TimeoutExpired:
            return None, "", ""
        finally:
            with contextlib.suppress(ProcessLookupError):  # and the processes that it has started
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, output, errors


def _pytest(name: str, arguments: Sequence[object], environment: dict[str, str], seconds: float) -> Outcome:
    flags = "-q", "--tb=short", "--color=no", "-p", "no:cacheprovider"
    status, output, errors = _python(["-m", "pytest", *flags, *arguments], environment, seconds)
    summary = OUT_OF_TIME if status is None else f"signal {-status}" if status < 0 else (output or errors).strip()
    outcome = Outcome(status in (0, 5), summary.split("\n")[-1])  # 5: it had no test to run
    print(name, outcome.text, "" if outcome.has_passed else f"\n{output}{errors}", file=sys.stderr, flush=True)
    return outcome


def files_that_need_a_card() -> list[Path]:
    files = [file for file in sorted(_TESTS.rglob("test_*.py")) if "gpu_backend" in file.read_text()]
    return sorted(files, key=lambda file: _FIRST.index(file.name) if file.name in _FIRST else len(_FIRST))


def run_on_card(files: Sequence[Path], environment: dict[str, str], deadline: float) -> dict[str, Outcome]:
    """Each file has a process, since a CUDA fault spoils the rest of one. None may take over half of the time left."""
    outcomes = {}
    for file in files:
        seconds = (deadline - time.monotonic()) / (1 if file is files[-1] else 2)
        outcomes[file.name] = _pytest(file.name, ["-m", "card", file.resolve()], environment, seconds)
    return outcomes


def run_the_rest(environment: dict[str, str], deadline: float) -> Outcome:
    """They run in CI too, but with other versions of our dependencies. It is no failure if no time is left for them."""
    chosen = "-m", "not card", _TESTS, f"--ignore={_TESTS / 'test_bindings.py'}"
    outcome = _pytest("the rest", chosen, environment, deadline - time.monotonic())
    return Outcome(True, "not run, for lack of time") if outcome.text == OUT_OF_TIME else outcome


def measure_scaling(names: Sequence[str], environment: dict[str, str], deadline: float) -> Outcome:
    command = "-m", "benchmarks.cores", "--measure", *(names or _SCALED)
    status, output, errors = _python(command, environment, deadline - time.monotonic())
    print(errors, end="", file=sys.stderr)
    return (
        Outcome(True, output.strip()) if status == 0 else Outcome(False, errors.strip().split("\n")[-1] or OUT_OF_TIME)
    )
