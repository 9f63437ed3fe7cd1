"""The table and the verdict of a trial."""

import signal
from collections.abc import Iterable

from thunkwright.debugging.tables import duration
from thunkwright.debugging.wording import printable
from thunkwright.tools.trial.records import OURS, XLA, Tally
from thunkwright.tools.trial.runs import NAMES, Run

_CLEAR_GAIN = 1.1  # a smaller one may be noise
_HEADINGS = ("calls", "run: XLA", "ours", "speed-up", "compile: XLA", "ours", "difference", "function")


def table(xla: Run, ours: Run) -> str:
    """Functions that disagree come first, and then those that lose the most run time."""
    pairs = {
        name: (xla.tallies.get(name, Tally()), ours.tallies.get(name, Tally())) for name in xla.tallies | ours.tallies
    }

    def rank(name: str) -> tuple[bool, float]:
        theirs, own = pairs[name]
        return not own.disagreed, theirs.run_seconds - own.run_seconds

    rows = [_HEADINGS, *(_row(name, *pairs[name]) for name in sorted(pairs, key=rank))]
    rows.append(_row("total", _total(xla.tallies.values()), _total(ours.tallies.values())))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths[-1] = 0
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def _total(tallies: Iterable[Tally]) -> Tally:
    total = Tally()
    for tally in tallies:
        total.add(tally)
    return total


def _row(name: str, xla: Tally, ours: Tally) -> tuple[str, ...]:
    def time(seconds: float) -> str:
        return duration(seconds) if seconds else "-"

    calls = f"{xla.calls:,}" if xla.calls == ours.calls else f"{xla.calls:,}/{ours.calls:,}"
    speed_up = f"{xla.run_seconds / xla.calls / ours.run_seconds * ours.calls:.2f}x" if xla.calls * ours.calls else "-"
    difference = f"{ours.difference:.2g}{' !' * bool(ours.disagreed)}" if ours.compared else "-"
    runs = time(xla.run_seconds), time(ours.run_seconds)
    return calls, *runs, speed_up, time(xla.compile_seconds), time(ours.compile_seconds), difference, printable(name)


def verdict(xla: Run, ours: Run) -> tuple[str, bool]:
    """One line, and whether the script ran on both backends with results that agree."""
    if xla.status:
        other = f"and on thunkwright ({_ending(ours)})" if ours.status else "but not on thunkwright"
        return f"No verdict: the script fails on XLA ({_ending(xla)}), {other}.", False
    if ours.status:
        return f"Do not switch: the script fails on thunkwright ({_ending(ours)}), but not on XLA.", False
    theirs, own = _total(xla.tallies.values()), _total(ours.tallies.values())
    for platform, total in ((XLA, theirs), (OURS, own)):
        if not total.calls:
            return f"No verdict: the script recorded no call of JAX on {NAMES[platform]}.", False
    advice, speed = _speed(theirs, own)
    if own.disagreed:
        return f"Check before you switch: the results marked ! differ from XLA's. {speed}.", False
    unchecked = sum(bool(tally.calls and not tally.compared) for tally in ours.tallies.values())
    agreement = "Results agree" if own.compared else "No results were compared"
    if own.compared and unchecked:
        agreement += f", but those of {unchecked} function{'s' * (unchecked > 1)} were not compared"
    return f"{advice}: {speed[0].lower()}{speed[1:]}. {agreement}.", True


def _speed(xla: Tally, ours: Tally) -> tuple[str, str]:
    """The advice, and the figures behind it."""
    run = xla.run_seconds / ours.run_seconds
    whole = (xla.run_seconds + xla.compile_seconds) / (ours.run_seconds + ours.compile_seconds)
    if min(run, whole) >= _CLEAR_GAIN:
        advice = "Switch"
    elif run >= _CLEAR_GAIN:
        advice = "Switch for longer runs"
    elif whole >= _CLEAR_GAIN:
        advice = "Switch for short runs only"
    else:
        advice = "Stay with XLA" if min(run, whole) < 1 else "Little to gain"
    return advice, f"On thunkwright it runs {run:.2f}x as fast, and {whole:.2f}x with its compiles"


def _ending(run: Run) -> str:
    return f"exit status {run.status}" if run.status > 0 else str(signal.strsignal(-run.status))
