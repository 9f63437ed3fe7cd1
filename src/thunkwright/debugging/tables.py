"""Profiles as text."""

import re
from collections.abc import Iterable, Mapping, Sequence

from thunkwright.debugging.callers import Path, primitive
from thunkwright.debugging.profile import Ceilings, Profile, Share, ThunkTime, Work, grouped
from thunkwright.debugging.trees import branches, pruned
from thunkwright.debugging.wording import printable, shape_text
from thunkwright.text.sources import SourceLine
from thunkwright.thunks.tree import Copy, Launch

_WIDEST_CODE = 60
_OPS_NAMED = 3
_CALLERS_NAMED = 4  # on one row of a tree
_ROWS_IN_A_SUMMARY = 8
_ROWS_IN_A_FILE = 40
_LEAST_SHOWN = 0.005  # of the time of a process, for a program to get tables of its own
_NOTE = "The time of a kernel is measured. Its division among the ops and lines in it is an estimate."
_UNCOUNTED_NOTE = "?: a loop or a branch within a kernel ran as often as the data asked, and that is not counted."

Row = tuple[str, Work]


def duration(seconds: float) -> str:
    unit, scale = next((pair for pair in [("s", 1), ("ms", 1e3), ("us", 1e6)] if seconds * pair[1] >= 1), ("ns", 1e9))
    return f"{_number(seconds * scale)} {unit}"


def profile_table(profile: Profile, rows: int) -> str:
    shares = [share for thunk in profile.thunks for share in thunk.shares]
    between = profile.seconds - sum(thunk.work.seconds for thunk in profile.thunks)
    head = (
        f"{printable(profile.module.name)}: {duration(profile.seconds)} a call, the mean of {profile.calls:,}. "
        f"{abs(between) / (profile.seconds or 1):.0%} of that is between kernels.\n{_machine(profile.ceilings)}"
    )
    sections = {
        "line": _slowest(_line_rows(shares), rows),
        "call stack": _tree_rows(profile.by_stack, rows),
        "named scope": _tree_rows(profile.by_scope, rows),
        "op": _slowest(list(profile.by_op.items()), rows),
        "kernel": _slowest(_kernel_rows(profile.thunks), rows),
    }
    return "\n\n".join([head, *_tables(sections, profile.seconds, profile.ceilings), _NOTE])


def process_summary(profiles: Sequence[Profile], rows: int = _ROWS_IN_A_SUMMARY) -> str:
    """Totals over every call of several programs, which come the slowest first."""
    total, ceilings = sum(profile.total_seconds for profile in profiles), profiles[0].ceilings
    shares = [
        share._replace(work=share.work.times(profile.calls))
        for profile in profiles
        for thunk in profile.thunks
        for share in thunk.shares
    ]
    named: dict[str, list[Profile]] = {}  # JAX compiles a function again for each shape
    for profile in profiles:
        named.setdefault(profile.module.name, []).append(profile)
    programs = [
        (f"{name}  x{sum(profile.calls for profile in group):,}", Work.total(map(_all_calls, group)))
        for name, group in named.items()
    ]
    between = 1 - sum(share.work.seconds for share in shares) / (total or 1)
    head = f"thunkwright: {duration(total)} in compiled code, {abs(between):.0%} of it between kernels.\n"
    head += _machine(ceilings)
    sections = {
        "line": _slowest(_line_rows(shares), rows),
        "call stack": _tree_rows(grouped(shares, lambda share: share.stack), rows),
        "program": _slowest(programs, rows),
    }
    return "\n\n".join([head, *_tables(sections, total, ceilings)])


def process_tables(profiles: Sequence[Profile]) -> str:
    least = _LEAST_SHOWN * sum(profile.total_seconds for profile in profiles)
    tables = [profile_table(profile, _ROWS_IN_A_FILE) for profile in profiles if profile.total_seconds >= least]
    return f"\n\n{'-' * 100}\n".join([process_summary(profiles, _ROWS_IN_A_FILE), *tables])


def _machine(ceilings: Ceilings) -> str:
    return (
        f"Ceilings: {_number(ceilings.flops / 1e9)} GFLOP/s in f32, {_number(ceilings.bytes / 1e9)} GB/s from memory."
    )


def _line_rows(shares: Sequence[Share]) -> list[Row]:
    on_line: dict[SourceLine | None, list[Share]] = {}
    for share in shares:
        on_line.setdefault(share.source, []).append(share)
    lines = grouped(shares, lambda share: share.source)
    return [
        (f"{_brief(line) or 'no line'}  {_cut(line and line.code) or main_ops(on_line[line])}", x)
        for line, x in lines.items()
    ]


def _tree_rows(by_path: Mapping[Path, Work], paths: int) -> list[Row]:
    rows = []
    for depth, names, work, _ in pruned(branches(by_path), paths):
        shown = names if len(names) <= _CALLERS_NAMED + 1 else ("...", *names[-_CALLERS_NAMED:])
        rows.append(("  " * depth + " > ".join(shown), work))
    return rows


def _all_calls(profile: Profile) -> Work:
    return Work.total(thunk.work for thunk in profile.thunks)._replace(seconds=profile.seconds).times(profile.calls)


def _kernel_rows(thunks: Sequence[ThunkTime]) -> list[Row]:
    """The launches of one instruction, such as a partial sum and its join, share a row."""
    groups: dict[object, list[ThunkTime]] = {}
    for time in thunks:
        groups.setdefault(time.thunk.instr if isinstance(time.thunk, Launch) else time.thunk, []).append(time)
    return [(_kernel_label(group[0]), Work.total(time.work for time in group)) for group in groups.values()]


def _kernel_label(time: ThunkTime) -> str:
    runs = "" if time.runs == 1 else f" x{time.runs:,.1f}".removesuffix(".0")
    thunk = time.thunk
    shape = thunk.source.shape if isinstance(thunk, Copy) else thunk.instr.shape if thunk.instr else None
    words = [thunk.annotation + runs, shape and shape_text(shape), main_ops(time.shares), _brief(time.shares[0].source)]
    return "  ".join(filter(None, words))


def _brief(line: SourceLine | None) -> str:
    """A library's file is named from its package on. Any other outside the current folder keeps two parts."""
    return re.sub(r"^/.+?(?=(/[^/]*){2}$)", "...", str(line or "").rpartition("-packages/")[2])


def main_ops(shares: Iterable[Share]) -> str:
    """As the front end names them, since one `digamma` is dozens of ours."""
    names = list(
        grouped(shares, lambda share: primitive(share.instr) if share.instr and share.op != "copy" else share.op)
    )
    return ", ".join(names[:_OPS_NAMED] + ["..."] * (len(names) > _OPS_NAMED))


def _slowest(items: Sequence[Row], rows: int) -> list[Row]:
    shown = sorted(items, key=lambda item: -item[1].seconds)
    if len(items) > rows + 1:
        shown[rows:] = [(f"{len(items) - rows:,} others", Work.total(work for _, work in shown[rows:]))]
    return shown


def _tables(sections: Mapping[str, Sequence[Row]], whole: float, ceilings: Ceilings) -> list[str]:
    tables = [_table(title, rows, whole, ceilings) for title, rows in sections.items() if rows]
    is_counted = all(work.is_counted for rows in sections.values() for _, work in rows)
    return tables if is_counted else [*tables, _UNCOUNTED_NOTE]


def _table(title: str, rows: Sequence[Row], whole: float, ceilings: Ceilings) -> str:
    lines = [f"{'share':>6}{'time':>10} {'GFLOP/s':>8}{'':8}{'GB/s':>8}{'':8}  {title}"]
    for label, work in rows:
        rates = map(_rate, [work] * 2, (work.flops, work.bytes), work.of_ceilings(ceilings))
        lines.append(
            f"{work.seconds / (whole or 1):6.1%}{duration(work.seconds):>10} {''.join(rates)}  {printable(label)}"
        )
    return "\n".join(lines)


def _rate(work: Work, amount: float, fraction: float) -> str:
    if work.is_counted and (rate := work.per_second(amount)):
        return f"{_number(rate / 1e9):>8} {f'({fraction:.0%})':>7}"
    return f"{'-' if work.is_counted else '?':>8}{'':8}"


def _number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _cut(code: str | None) -> str | None:
    return code[: _WIDEST_CODE - 3] + "..." if code and len(code) > _WIDEST_CODE else code
