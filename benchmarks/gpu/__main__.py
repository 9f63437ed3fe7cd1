"""Runs the tests on the card, times programs beside XLA's GPU back end, and measures how the CPU's scales."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu import ROOT, checks, races, tables, wheels

_ENDS = {"tests": 0.45, "programs": 0.82}  # how much of the time may have gone by when each part is over


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("only", nargs="*", help="the programs to time")
    parser.add_argument("--suite", type=Path, help="another file of programs")
    parser.add_argument("--tests", type=Path, nargs="*", help="these files of tests, or none, in place of all")
    parser.add_argument("--backend", choices=["cuda", "cuda-sim"], default="cuda", help="cuda-sim tries this command")
    parser.add_argument(
        "--stand-ins", action="store_true", help="try it on cuda, over stand-ins for NVIDIA's libraries"
    )
    parser.add_argument("--minutes", type=float, default=9.5, help="what is unfinished by then counts as failed")
    parser.add_argument("--seconds", type=float, default=0.1, help="of timing, for each side and round")
    parser.add_argument("--pack", metavar="3.12", help="only fetch gpu-wheels/, for a machine with this Python")
    parser.add_argument("--work", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.scaled = [] if options.suite else options.only
    options.suite = (options.suite or ROOT / "benchmarks/programs.py").resolve()
    if not options.suite.is_file():
        parser.error(f"there is no file {options.suite}")
    return options


def _environment(site: Path, options: argparse.Namespace) -> dict[str, str]:
    """JAX stays off the card, except where it is timed: tests lower for the CPU, whose custom calls we know."""
    folders = [ROOT / "tests/stand_ins/site"] * options.stand_ins + [ROOT / "src", site]
    path = os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])
    settings = {"JAX_PLATFORMS": "cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false", "THUNKWRIGHT_CACHE": "off"}
    return os.environ | settings | {"PYTHONPATH": path, "THUNKWRIGHT_TEST_GPU": options.backend}


def _run(options: argparse.Namespace, site: Path) -> bool:
    start, seconds = time.monotonic(), options.minutes * 60
    if options.backend == "cuda":
        wheels.unpack(site)
    environment, has_card = _environment(site, options), options.backend == "cuda" and not options.stand_ins
    files = checks.files_that_need_a_card() if options.tests is None else options.tests
    tests = checks.run_on_card(files, environment, start + seconds * _ENDS["tests"])
    beside_xla = environment | {"JAX_PLATFORMS": "cuda" if has_card else "cpu"}
    raced = races.time_programs(options, beside_xla, start + seconds * _ENDS["programs"])
    scaling = checks.measure_scaling(options.scaled, environment, start + seconds)
    if options.tests is None:
        tests["those that need no card"] = checks.run_the_rest(environment, start + seconds)
    print("\n".join(tables.report(tests, raced, scaling)))
    if not has_card:
        print("\nThe GPU's times are those of a simulator. They say nothing about a card.")
    return all(outcome.has_passed for outcome in (*tests.values(), scaling)) and raced.have_passed


def main() -> int:
    options = _options()
    if options.pack:
        wheels.pack(options.pack)
    elif options.work:
        races.work(options)
    else:
        with tempfile.TemporaryDirectory(prefix="thunkwright-") as site:
            return int(not _run(options, Path(site)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
