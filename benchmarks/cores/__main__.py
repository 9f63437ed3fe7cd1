"""Projects each program's speed on many cores from its tasks' times on one, or measures it on the cores at hand."""

import argparse
import multiprocessing
import os
import statistics
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.update(JAX_PLATFORMS="cpu", THUNKWRIGHT_CACHE="off")

import jax

from benchmarks import timing
from benchmarks.cores import replay, sources
from benchmarks.cores.tasks import OnOneCore
from thunkwright.systems import this_system

Row = tuple[str, list[float]]


def project(options: argparse.Namespace, chosen: dict[str, sources.Source]) -> Iterator[Row]:
    for name, source in chosen.items():
        with jax.enable_x64(source.x64):
            _, text, arguments = timing.lower(*source.build())
        alone = OnOneCore(text, 1).seconds(arguments)
        if alone * 1e3 < options.least_ms:
            continue
        figures = [alone * 1e3]
        for cores in options.cores:
            trace = OnOneCore(text, cores, options.deterministic).trace(arguments)
            bandwidth = options.bandwidth * 1e9 if options.bandwidth else replay.usual_bandwidth(cores)
            machines = replay.Machine(cores), replay.Machine(cores, bandwidth)
            figures += [alone / seconds for seconds in replay.projected_seconds(trace, machines)]
        yield name, figures


def measure(options: argparse.Namespace, names: Sequence[str]) -> Iterator[Row]:
    """Each number of cores gets a new process, since XLA sizes its pool once, by the affinity that it inherits."""
    allowed, columns = sorted(os.sched_getaffinity(0)), []
    for cores in [1, *options.cores]:
        os.sched_setaffinity(0, allowed[:cores])
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            columns.append(process.submit(sources.time_beside_xla, options.workloads, names).result())
    for name, ((alone, xla_alone), *others) in zip(names, zip(*columns, strict=True), strict=True):
        if alone * 1e3 >= options.least_ms:
            ratios = [ratio for ours, xla in others for ratio in (alone / ours, xla_alone / xla, xla / ours)]
            yield name, [alone * 1e3, *ratios]


def print_table(headings: Sequence[str], rows: Iterable[Row]) -> None:
    print(f"| Program | One core (ms) | {' | '.join(headings)} |\n|---|--:|{'--:|' * len(headings)}")
    seen = []
    for name, (milliseconds, *ratios) in rows:
        print(f"| `{name}` | {milliseconds:.3g} | {' | '.join(f'{x:.2f}' for x in ratios)} |", flush=True)
        seen.append(ratios)
    if seen:
        means = map(statistics.geometric_mean, zip(*seen, strict=True))
        print(f"| Geometric mean | | {' | '.join(f'{x:.2f}' for x in means)} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cores", description=__doc__)
    parser.add_argument("only", nargs="*", help="the programs to time")
    parser.add_argument("--workloads", type=Path, help="a file whose WORKLOADS replace the usual programs")
    parser.add_argument("--measure", action="store_true", help="run on real cores, beside XLA")
    parser.add_argument("--cores", type=int, nargs="+", help="by default 16 and 64, or with --measure all there are")
    parser.add_argument("--least-ms", type=float, default=0, help="leave out programs that take less on one core")
    parser.add_argument("--bandwidth", type=float, help="of the projected machine's memory, in GB/s")
    parser.add_argument("--deterministic", action="store_true", help="project with deterministic=True")
    options = parser.parse_args()
    at_hand = this_system().usable_cores()
    options.cores = options.cores or ([at_hand] if options.measure else [16, 64])
    if min(options.cores) < 1 or (options.measure and max(options.cores) > at_hand):
        parser.error(f"--cores takes numbers from 1, and with --measure up to {at_hand}")
    if options.workloads and not options.workloads.is_file():
        parser.error(f"there is no file {options.workloads}")
    found = sources.load(options.workloads)
    if unknown := set(options.only) - set(found):
        parser.error(f"no program {', '.join(sorted(unknown))}; choose from {', '.join(found)}")
    names = options.only or list(found)
    if options.measure:
        print(f"Measured, with JAX {jax.__version__}: times as fast as on one core, and as XLA on the same cores\n")
        columns = "Ours on {}", "XLA on {}", "Ratio on {}"
        rows = measure(options, names)
    else:
        print("Projected: times as fast as on one core\n")
        columns = "{} cores, bandwidth aside", "{} cores"
        rows = project(options, {name: found[name] for name in names})
    print_table([column.format(cores) for cores in options.cores for column in columns], rows)


if __name__ == "__main__":
    main()
