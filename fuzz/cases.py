"""A program with its arguments, and how closely two runs of it must agree."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from thunkwright.interpreter.numbers import total_order_key, type_of, widest
from thunkwright.tools.reduce import case


class Tolerance(NamedTuple):
    """By default every bit counts, but for the sign and payload of a NaN."""

    any_zero: bool = False  # -0 may stand for +0
    ulps: int = 0  # each element may be this many representable values away
    spread: float = 0  # or this many epsilons of the largest element


@dataclass
class Case(case.Case):
    tolerances: dict[str, Tolerance]  # by the name of an instruction of the entry, whose root is a flat tuple
    stateful: bool = False

    def save(self, stem: Path, comments: list[str]) -> None:
        lines = [line for comment in [*comments, f"donate={self.donate}"] for line in comment.splitlines()]
        stem.with_suffix(".hlo").write_text("".join(f"// {line}\n" for line in lines) + self.text)
        np.savez(stem.with_suffix(".npz"), *self.arguments)


def difference(got: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> str:
    """Says where two arrays differ by more than `tolerance`, or nothing."""
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"got {got.dtype}{list(got.shape)}, expected {expected.dtype}{list(expected.shape)}"
    if got.tobytes() == expected.tobytes():
        return ""
    with np.errstate(all="ignore"):
        if got.dtype.kind == "c":
            largest = abs(expected[np.isfinite(expected)]).max(initial=1)
            agrees = _agrees(got.real, expected.real, tolerance, largest)
            agrees &= _agrees(got.imag, expected.imag, tolerance, largest)
        elif type_of(got).is_float:
            wide = widest(expected)
            agrees = _agrees(got, expected, tolerance, abs(wide[np.isfinite(wide)]).max(initial=1))
        else:
            agrees = widest(got) == widest(expected)
    wrong = np.argwhere(~np.asarray(agrees))
    if not len(wrong):
        return ""
    first = tuple(wrong[0].tolist())
    return f"{len(wrong)} of {got.size} differ; at {list(first)} got {got[first]}, expected {expected[first]}"


def _agrees(got: np.ndarray, expected: np.ndarray, tolerance: Tolerance, largest: float) -> np.ndarray:
    a, b = widest(got), widest(expected)
    keys = [total_order_key(x).astype(np.int64) for x in (got, expected)]
    steps = (np.maximum(*keys) - np.minimum(*keys)).astype(np.uint64)
    agrees = np.where(np.isnan(a) | np.isnan(b), np.isnan(a) & np.isnan(b), steps <= tolerance.ulps)
    if tolerance.any_zero or tolerance.spread:
        agrees |= (a == b) | (abs(a - b) <= tolerance.spread * float(ml_dtypes.finfo(got.dtype).eps) * largest)
    return agrees
