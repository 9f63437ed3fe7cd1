"""Runs every GPU test on the card, then times programs beside XLA's GPU back end, and ends with a table.

Each part runs in a process of its own, since a CUDA fault spoils the rest of its process.
"""

import argparse
import contextlib
import json
import os
import queue
import runpy
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
_SHARE_OF_TESTS = 0.5  # of the time
_SECONDS_FOR_A_PROGRAM = 60
Row = dict[str, Any]


def load_suite(path: Path) -> dict[str, tuple[Callable[[], Any], bool]]:
    """For each name, what builds the function and its arguments, and whether it needs 64-bit types."""
    sys.path.append(str(path.parent))
    suite = runpy.run_path(str(path))
    if "WORKLOADS" in suite:
        return {name: (each.build, each.x64) for name, each in suite["WORKLOADS"].items()}
    return {name: (build, name in suite["NEED_X64"]) for name, build in suite["PROGRAMS"].items()}


def work(options: argparse.Namespace) -> None:
    """Prints a line of JSON with the names that it will time, then one for each, and stops at the first failure."""
    output, sys.stdout = sys.stdout, sys.stderr

    def tell(**fields: Any) -> None:
        print(json.dumps(fields), file=output, flush=True)

    try:
        import jax

        from benchmarks import programs, timing
        from thunkwright.backends.gpu.runtime.device import find_gpu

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
            with jax.enable_x64(x64):
                contest = timing.prepare(*build(), options.backend)
                ours, xla = timing.median_times([contest.ours, contest.xla], seconds=options.seconds)
            tell(ours=ours, xla=xla, compile_ratio=contest.xla_compile / contest.our_compile)
    except Exception as error:
        tell(failure=f"{type(error).__name__}: {error}".split("\n")[0].replace("|", "/")[:160])
        raise


@contextlib.contextmanager
def worker(options: argparse.Namespace, names: list[str], deadline: float) -> Iterator[Callable[[], Row]]:
    """Gives a function that returns the worker's next line, or else a failure."""
    flags = f"--backend={options.backend}", f"--suite={options.suite}", f"--seconds={options.seconds}"
    settings = {"JAX_PLATFORMS": "cuda" if options.backend == "cuda" else "cpu", "THUNKWRIGHT_CACHE": "off"}
    environment = os.environ | settings | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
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


def time_programs(options: argparse.Namespace, deadline: float) -> tuple[str, dict[str, Row]]:
    sides, names, rows = "", options.only, {}
    while True:
        with worker(options, names, deadline) as next_line:
            if "failure" in (first := next_line()):
                return sides, rows | dict.fromkeys(names or ["all"], first)
            sides, names = first["sides"], first["names"]
            while names:
                name, *names = names
                rows[name] = next_line()
                print(name, rows[name].get("failure", "agrees"), file=sys.stderr, flush=True)
                if "failure" in rows[name]:
                    break
        if not names:
            return sides, rows


def run_tests(files: list[Path], backend: str, deadline: float) -> dict[str, tuple[bool, str]]:
    """For each file, whether it passed, and pytest's last line. None may take more than half of the time left."""
    outcomes = {}
    for file in files:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--color=no", str(file.resolve())]
        environment = os.environ | {"THUNKWRIGHT_TEST_GPU": backend}
        seconds = (deadline - time.monotonic()) / (1 if file is files[-1] else 2)
        try:
            ended = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            outcomes[file.name] = False, "out of time"
            continue
        summary = ended.stdout.strip().split("\n")[-1] if ended.returncode >= 0 else f"signal {-ended.returncode}"
        outcomes[file.name] = ended.returncode in (0, 5), summary  # 5: all of it was skipped
        details = "" if outcomes[file.name][0] else f"\n{ended.stdout}{ended.stderr}"
        print(file.name, summary, details, file=sys.stderr, flush=True)
    return outcomes


def table(tests: dict[str, tuple[bool, str]], sides: str, rows: dict[str, Row]) -> Iterator[str]:
    if tests:
        yield "| Tests | Outcome |\n|---|---|"
        yield from (f"| `{name}` | {'' if ok else 'FAILED: '}{summary} |" for name, (ok, summary) in tests.items())
    yield f"\n{sides}\n\n| Program | Ours (ms) | XLA (ms) | Ratio | Compile ratio | |\n|---|--:|--:|--:|--:|---|"
    for name, row in rows.items():
        if "failure" in row:
            yield f"| `{name}` | | | | | FAILED: {row['failure']} |"
        else:
            times = f"{row['ours'] * 1e3:.3g} | {row['xla'] * 1e3:.3g} | {row['xla'] / row['ours']:.2f}"
            yield f"| `{name}` | {times} | {row['compile_ratio']:.2f} | |"
    if timed := [(row["xla"] / row["ours"], row["compile_ratio"]) for row in rows.values() if "failure" not in row]:
        run, compiling = map(statistics.geometric_mean, zip(*timed, strict=True))
        yield f"| Geometric mean | | | {run:.2f} | {compiling:.2f} | of {len(timed)} in {len(rows)} |"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("only", nargs="*", help="the programs to time")
    parser.add_argument("--suite", type=Path, default=ROOT / "benchmarks/programs.py", help="another file of programs")
    parser.add_argument("--tests", type=Path, nargs="*", help="these files of tests, or none, in place of all")
    parser.add_argument("--backend", choices=["cuda", "cuda-sim"], default="cuda", help="cuda-sim tries this command")
    parser.add_argument("--minutes", type=float, default=9.5, help="what is unfinished by then counts as failed")
    parser.add_argument("--seconds", type=float, default=0.1, help="of timing, for each side and round")
    parser.add_argument("--work", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.suite.is_file():
        parser.error(f"there is no file {options.suite}")
    options.suite = options.suite.resolve()
    if options.work:
        work(options)
        return 0
    start, seconds = time.monotonic(), options.minutes * 60
    files = sorted(ROOT.glob("tests/backends/gpu/**/test_*.py")) if options.tests is None else options.tests
    tests = run_tests(files, options.backend, start + seconds * _SHARE_OF_TESTS)
    sides, rows = time_programs(options, start + seconds)
    print("\n".join(table(tests, sides, rows)))
    if options.backend != "cuda":
        print("\nThese are the times of a simulator. They say nothing about a GPU.")
    return int(not all(ok for ok, _ in tests.values()) or any("failure" in row for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
