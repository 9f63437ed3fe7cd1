"""Times every program beside XLA:CPU, and prints the table of docs/performance.md."""

import argparse
import math
import os
import statistics
from pathlib import Path
from typing import NamedTuple

os.environ.update(JAX_PLATFORMS="cpu", THUNKWRIGHT_CACHE="off")

import jax

from benchmarks import programs, timing


class Row(NamedTuple):
    name: str
    ours: float
    xla: float
    floor: float
    compile_ratio: float

    @property
    def ratio(self) -> float:
        return self.xla / self.ours


def measure(name: str) -> Row:
    with jax.enable_x64(name in programs.NEED_X64):
        contest = timing.prepare(*programs.PROGRAMS[name]())
        ours, xla = timing.median_times([contest.ours, contest.xla])
    return Row(name, ours, xla, timing.floor_seconds(contest), contest.xla_compile / contest.our_compile)


def chart(rows: list[Row]) -> str:
    """A bar per program from 1x, on a logarithmic scale, as SVG."""

    def x(ratio: float) -> float:
        return round(290 + 70 * math.log2(ratio), 1)

    height = 20 * len(rows) + 30
    parts = [f'<rect width="820" height="{height}" fill="white"/>']
    for tick in (0.5, 1, 2, 4, 8, 16, 32, 64):
        parts.append(f'<path d="M{x(tick)} 22V{height}" stroke="{"#444" if tick == 1 else "#ddd"}"/>')
        parts.append(f'<text x="{x(tick)}" y="15" text-anchor="middle">{tick:g}x</text>')
    for number, row in enumerate(sorted(rows, key=lambda row: -row.ratio)):
        y, (left, right) = 28 + 20 * number, sorted([x(1), x(row.ratio)])
        colour = "#2a6fb0" if row.ratio >= 1 else "#c0392b"
        parts.append(f'<text x="210" y="{y + 11}" text-anchor="end">{row.name}</text>')
        parts.append(f'<rect x="{left}" y="{y}" width="{right - left:.1f}" height="14" fill="{colour}"/>')
        parts.append(f'<text x="{right + 4:.1f}" y="{y + 11}">{row.ratio:.1f}</text>')
    style = 'font-family="sans-serif" font-size="12"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 820 {height}" {style}>'
    return "\n".join([head, *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", help="the programs to time")
    parser.add_argument("--chart", type=Path, help="write an SVG chart to this file")
    options = parser.parse_args()
    if unknown := set(options.only) - set(programs.PROGRAMS):
        parser.error(f"no program {', '.join(sorted(unknown))}; choose from {', '.join(programs.PROGRAMS)}")
    timing.prepare(*programs.small_call())  # each side's start-up stays out of its first compile
    print(f"JAX {jax.__version__}; peak {timing.peak_flops() / 1e9:.0f} GFLOP/s\n")
    print("| Program | Ours (ms) | XLA (ms) | Ratio | Share of floor | Compile ratio |\n|---|--:|--:|--:|--:|--:|")
    rows = []
    for name in options.only or programs.PROGRAMS:
        rows.append(row := measure(name))
        times = f"{row.ours * 1e3:.3g} | {row.xla * 1e3:.3g} | {row.ratio:.2f}"
        print(f"| `{name}` | {times} | {row.floor / row.ours:.0%} | {row.compile_ratio:.2f} |", flush=True)
    run, compiling = (
        statistics.geometric_mean(v) for v in zip(*((r.ratio, r.compile_ratio) for r in rows), strict=True)
    )
    print(f"| Geometric mean | | | {run:.2f} | | {compiling:.2f} |")
    if options.chart:
        options.chart.write_text(chart(rows))


if __name__ == "__main__":
    main()
