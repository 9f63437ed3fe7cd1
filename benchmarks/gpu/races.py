"""Times programs beside XLA. The worker is replaced after a failure, since a CUDA fault spoils its process."""

import argparse
import contextlib
import importlib.metadata
import json
import queue
import re
import runpy
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.gpu import ROOT

_SECONDS_FOR_A_PROGRAM = 60
_SHARED_LIBRARY = re.compile(r"/\S*/(lib(?:cu|nccl|nvrtc|nvJit|cccl)(?!r)\S*?\.so)[.\d]*")
_PACKAGES = {
    "llvmlite": "llvmlite", "cuda.bindings": "cuda-bindings", "cuda.pathfinder": "cuda-pathfinder",
    "nvmath": "nvmath-python", "cudnn": "nvidia-cudnn-frontend", "cuda.compute": "cuda-cccl", "nccl": "nccl4py",
}  # fmt: skip
Row = dict[str, Any]


@dataclass
class Races:
    sides: str = ""
    rows: dict[str, Row] = field(default_factory=dict)
    loaded: dict[str, str] = field(default_factory=dict)  # by either side

    @property
    def have_passed(self) -> bool:
        return not any(row.get("failure") or row.get("warning") for row in self.rows.values())


def load_suite(path: Path) -> dict[str, tuple[Callable[[], Any], bool]]:
    """For each name, what builds the function and its arguments, and whether it needs 64-bit types."""
    sys.path.append(str(path.parent))
    suite = runpy.run_path(str(path))
    if "WORKLOADS" in suite:
        return {name: (each.build, each.x64) for name, each in suite["WORKLOADS"].items()}
    return {name: (build, name in suite["NEED_X64"]) for name, build in suite["PROGRAMS"].items()}


def _loaded() -> dict[str, str]:
    """The file of each of NVIDIA's libraries in this process, and the version of each package."""
    files = {found[1]: found[0] for found in _SHARED_LIBRARY.finditer(Path("/proc/self/maps").read_text())}
    return files | {x: importlib.metadata.version(x) for module, x in _PACKAGES.items() if module in sys.modules}


def _cell(text: object) -> str:
    return str(text).split("\n")[0].replace("|", "/")[:240]


def work(options: argparse.Namespace) -> None:
    """Prints a line of JSON with the names that it will time, then one for each, and stops at the first failure."""
    output, sys.stdout = sys.stdout, sys.stderr

    def tell(**fields: Any) -> None:
        print(json.dumps(fields | {"loaded": _loaded()}), file=output, flush=True)

    try:
        import jax

        from benchmarks import programs, timing
        from thunkwright.backends.gpu.runtime.device import find_gpu
        from thunkwright.backends.gpu.vendor import NAMES, LibraryWarning

        jax.config.update("jax_default_matmul_precision", "highest")  # we use no TF32, so neither may XLA
        if "jax_embedded_constants_max_bytes" in jax.config.values:
            jax.config.update("jax_embedded_constants_max_bytes", 1 << 40)
        suite = load_suite(options.suite)
        if unknown := set(options.only) - set(suite):
            raise ValueError(f"no program {', '.join(sorted(unknown))} in {options.suite}")
        sides = f"thunkwright on {find_gpu(options.backend).driver.name}; JAX {jax.__version__}"
        timing.prepare(*programs.small_call(), options.backend)  # start-up stays out of the first compile
        tell(names=options.only or list(suite), sides=f"{sides} on {jax.devices()[0].device_kind}")
        for name in options.only or suite:
            build, x64 = suite[name]
            with jax.enable_x64(x64), warnings.catch_warnings(record=True, action="always") as caught:
                contest = timing.prepare(*build(), options.backend)
                ours, xla = timing.median_times([contest.ours, contest.xla], seconds=options.seconds)
            words = str(contest.executable.thunks).split()
            tell(
                ours=ours,
                xla=xla,
                compile_ratio=contest.xla_compile / contest.our_compile,
                libraries=[library for library in NAMES if library in words],
                warning=next((_cell(x.message) for x in caught if x.category is LibraryWarning), ""),
            )
    except Exception as error:
        tell(failure=_cell(f"{type(error).__name__}: {error}"))
        raise


@contextlib.contextmanager
def worker(
    options: argparse.Namespace, names: list[str], environment: dict[str, str], deadline: float
) -> Iterator[Callable[[], Row]]:
    """Gives a function that returns the worker's next line, or else a failure."""
    flags = f"--backend={options.backend}", f"--suite={options.suite}", f"--seconds={options.seconds}"
    command = [sys.executable, "-m", "benchmarks.gpu", "--work", *flags, "--", *names]
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True) as process:

        def read() -> None:
            for line in process.stdout:
                if line.startswith('{"'):  # native code may print there too
                    lines.put(line)
            lines.put(json.dumps({"failure": f"its process ended with the status {process.wait()}"}))

        def next_line() -> Row:
            try:
                return json.loads(lines.get(timeout=max(0, min(_SECONDS_FOR_A_PROGRAM, deadline - time.monotonic()))))
            except queue.Empty:
                return {"failure": "out of time"}

        (reader := threading.Thread(target=read, daemon=True)).start()
        try:
            yield next_line
        finally:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)  # for its traceback
            process.kill()
            reader.join()


def time_programs(options: argparse.Namespace, environment: dict[str, str], deadline: float) -> Races:
    races, names = Races(), options.only
    while True:
        with worker(options, names, environment, deadline) as next_line:
            races.loaded |= (first := next_line()).get("loaded", {})
            if "failure" in first:
                races.rows |= dict.fromkeys(names or ["all"], first)
                return races
            races.sides, names = first["sides"], first["names"]
            while names:
                name, *names = names
                row = races.rows[name] = next_line()
                races.loaded |= row.get("loaded", {})
                print(name, row.get("failure", "agrees"), file=sys.stderr, flush=True)
                if "failure" in row:
                    break
        if not names:
            return races
