"""Grow random modules, and compare the interpreter with each pass, with native code and with XLA."""

import argparse
import os
import sys
import time
from pathlib import Path

from fuzz import campaign
from fuzz.checks import Settings

_COVERING_COUNT = 2000  # this many modules reach every op and type
_MID_SIZE_COUNT = 300


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument(
        "--count", type=int, help=f"how many modules (default: {_COVERING_COUNT}, or {_MID_SIZE_COUNT} of mid size)"
    )
    parser.add_argument("--seed", type=int, default=0, help="the first module's seed; the rest follow it")
    parser.add_argument("--mutants", type=int, help="how many damaged texts (default: a quarter of --count)")
    parser.add_argument("--backend", default="cpu", choices=["cpu", "cuda-sim", "cuda"], help="for the native stage")
    parser.add_argument("--cpu", default="host", help="such as x86-64-v3")
    parser.add_argument("--guard-pages", action="store_true", help="make a stray access fault")
    parser.add_argument("--arbitrary-plans", action="store_true", help="fuse, tile and unroll by chance")
    parser.add_argument("--xla", action="store_true", help="keep to what XLA computes exactly, and compare with it")
    parser.add_argument("--mid-size", action="store_true", help="large programs on 1 to 64 threads, against f64")
    parser.add_argument("--skip", action="append", default=[], choices=["passes", "native"])
    parser.add_argument("--out", type=Path, default=Path("fuzz-failures"), help="where shrunk failures go")
    args = parser.parse_args()
    os.environ.update(THUNKWRIGHT_CACHE="off", OPENBLAS_NUM_THREADS="1", JAX_PLATFORMS="cpu")
    stages = "passes" not in args.skip, "native" not in args.skip, args.xla
    settings = Settings(*stages, args.cpu, args.guard_pages, args.arbitrary_plans, args.backend)
    if args.count is None:
        args.count = _MID_SIZE_COUNT if args.mid_size else _COVERING_COUNT
    seeds, start = range(args.seed, args.seed + args.count), time.monotonic()
    if args.mid_size:
        from fuzz.midsize import judge  # JAX is optional and slow to import

        report = judge.run(seeds, settings, args.out)
        return _conclude(report, f"{report.modules} programs", start)

    mutants = range(args.seed, args.seed + (args.count // 4 if args.mutants is None else args.mutants))
    report = campaign.run(seeds, mutants, settings, args.out)
    print("reached:", ", ".join(f"{name} {count}" for name, count in sorted(report.reached.items())))
    print("missed:", ", ".join(report.missed) or "nothing")
    refusals = f" ({report.refused_by_xla} that XLA could not run)" if args.xla else ""
    status = _conclude(report, f"{report.modules} modules{refusals}, {len(mutants)} mutants", start)
    return status or int(bool(report.missed) and args.count >= _COVERING_COUNT and not args.xla)


def _conclude(report: campaign.Report, tried: str, start: float) -> int:
    """Prints the failures and a last line, and gives the exit status."""
    for (stage, kind), seeds in report.failures.items():
        print(f"FAILED {stage}: {kind}: {len(seeds)} times, at seeds {', '.join(map(str, seeds[:8]))}")
    failed = sum(map(len, report.failures.values()))
    print(f"{tried}, {failed} failures, {time.monotonic() - start:.0f} s")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
