"""The arguments and results of some calls on XLA, which the run on thunkwright compares its own with."""

import math
import os
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from thunkwright.runtime.arguments import Array
from thunkwright.tools import values
from thunkwright.tools.trial.records import Tally

_MOST_BYTES = 2 << 30

Values = Sequence[Array | None]  # None stands for what has no elements to read, such as a token


class Sample(NamedTuple):
    arguments: Values
    results: Values


def is_sampled(call: int) -> bool:
    """Counting from 1. The first call often starts from zeros, and later ones meet the values of a long run."""
    return call == 2 or str(call).rstrip("0") == "1"


class Samples:
    def __init__(self, folder: Path) -> None:
        self._folder, self._room = folder, _MOST_BYTES

    def reserve(self, size: int) -> bool:
        if fits := size <= self._room:
            self._room -= size
        return fits

    def save(self, key: str, sample: Sample) -> None:
        draft = self._folder / f"{key}.{os.getpid()}.partial"
        try:
            with draft.open("wb") as file:
                pickle.dump(sample, file, pickle.HIGHEST_PROTOCOL)
            draft.replace(self._folder / key)
        except OSError:  # a full disk costs the comparison, and not the script's run
            draft.unlink(missing_ok=True)

    def load(self, key: str) -> Sample | None:
        path = self._folder / key
        return pickle.loads(path.read_bytes()) if path.exists() else None


def are_identical(first: Values, second: Values) -> bool:
    pairs = zip(first, second, strict=True)
    return all(x is y if x is None or y is None else x.tobytes() == y.tobytes() for x, y in pairs)


def compare(results: Values, expected: Values) -> Tally:
    pairs = [(x, y) for x, y in zip(results, expected, strict=True) if x is not None and y is not None]
    return Tally(
        compared=1,
        disagreed=int(not all(values.agrees(x, y).all() for x, y in pairs)),
        difference=max((_difference(x, y) for x, y in pairs), default=0),
    )


def _difference(got: Array, wanted: Array) -> float:
    """The largest gap, over the largest wanted element. It is infinite if the two have other NaNs or infinities."""
    with np.errstate(all="ignore"):
        got, wanted = values.widened(got), values.widened(wanted)
        is_finite = np.isfinite(got) & np.isfinite(wanted)
        if not np.array_equal(got[~is_finite], wanted[~is_finite], equal_nan=True):
            return math.inf
        got, wanted = got[is_finite], wanted[is_finite]
        gap, size = (float(np.abs(x).max(initial=0)) for x in (got - wanted, wanted))
    return gap / (size or 1)
