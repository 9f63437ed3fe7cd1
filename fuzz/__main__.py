"""Grow random modules, and compare the interpreter with each pass, with native code and with XLA."""

import argparse
import os
import sys
import time
from pathlib import Path

from fuzz import campaign
from fuzz.checks import Settings

_COVERING_COUNT = 2000  # this many modules reach every op and type


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--count", type=int, default=_COVERING_COUNT, help="how many modules")
    parser.add_argument("--seed", type=int, default=0, help="the first module's seed; the rest follow it")
    parser.add_argument("--mutants", type=int, help="how many damaged texts (default: a quarter of --count)")
    parser.add_argument("--backend", default="cpu", choices=["cpu", "cuda-sim", "cuda"], help="for the native stage")
    parser.add_argument("--cpu", default="host", help="such as x86-64-v3")
    parser.add_argument("--guard-pages", action="store_true", help="make a stray access fault")
    parser.add_argument("--arbitrary-plans", action="store_true", help="fuse, tile and unroll by chance")
    parser.add_argument("--xla", action="store_true", help="keep to what XLA computes exactly, and compare with it")
    parser.add_argument("--skip", action="append", default=[], choices=["passes", "native"])
    parser.add_argument("--out", type=Path, default=Path("fuzz-failures"), help="where shrunk failures go")
    args = parser.parse_args()
    os.environ.update(THUNKWRIGHT_CACHE="off", OPENBLAS_NUM_THREADS="1")
    stages = "passes" not in args.skip, "native" not in args.skip, args.xla
    settings = Settings(*stages, args.cpu, args.guard_pages, args.arbitrary_plans, args.backend)
    mutants = range(args.seed, args.seed + (args.count // 4 if args.mutants is None else args.mutants))

    start = time.monotonic()
    report = campaign.run(range(args.seed, args.seed + args.count), mutants, settings, args.out)
    print("reached:", ", ".join(f"{name} {count}" for name, count in sorted(report.reached.items())))
    print("missed:", ", ".join(report.missed) or "nothing")
    for (stage, kind), seeds in report.failures.items():
        print(f"FAILED {stage}: {kind}: {len(seeds)} times, at seeds {', '.join(map(str, seeds[:8]))}")
    refusals = f" ({report.refused_by_xla} that XLA could not run)" if args.xla else ""
    failed = sum(map(len, report.failures.values()))
    seconds = time.monotonic() - start
    print(f"{report.modules} modules{refusals}, {len(mutants)} mutants, {failed} failures, {seconds:.0f} s")
    return int(bool(failed or report.missed and args.count >= _COVERING_COUNT and not args.xla))


if __name__ == "__main__":
    sys.exit(main())
