"""The report, in Markdown."""

import statistics
from collections.abc import Iterator

from benchmarks.gpu.checks import Outcome
from benchmarks.gpu.races import Races


def report(tests: dict[str, Outcome], races: Races, scaling: Outcome) -> Iterator[str]:
    if tests:
        yield "| Tests | Outcome |\n|---|---|"
        yield from (f"| `{name}` | {'' if ok else 'FAILED: '}{summary} |" for name, (ok, summary) in tests.items())
    yield f"\n{races.sides}\n\n| Loaded | From |\n|---|---|"
    yield from (f"| {name} | {origin} |" for name, origin in sorted(races.loaded.items()))
    yield from _programs(races)
    yield f"\nThe CPU back end. {'' if scaling.has_passed else 'FAILED: '}{scaling.text}"


def _programs(races: Races) -> Iterator[str]:
    yield "\n| Program | Ours (ms) | XLA (ms) | Ratio | Compile ratio | Our libraries | |"
    yield "|---|--:|--:|--:|--:|---|---|"
    for name, row in races.rows.items():
        figures = "| | | |"
        if "ours" in row:
            times = f"{row['ours'] * 1e3:.3g} | {row['xla'] * 1e3:.3g} | {row['xla'] / row['ours']:.2f}"
            figures = f"{times} | {row['compile_ratio']:.2f} | {', '.join(row['libraries'])}"
        problem = row.get("failure") or row.get("warning")
        yield f"| `{name}` | {figures} | {f'FAILED: {problem}' if problem else ''} |"
    if timed := [(row["xla"] / row["ours"], row["compile_ratio"]) for row in races.rows.values() if "ours" in row]:
        run, compiling = map(statistics.geometric_mean, zip(*timed, strict=True))
        yield f"| Geometric mean | | | {run:.2f} | {compiling:.2f} | | of {len(timed)} in {len(races.rows)} |"
