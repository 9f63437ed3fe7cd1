"""Reading `--input` files, and deciding which array is for which parameter."""

import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from thunkwright.errors import ArgumentError, Error
from thunkwright.ir import Module, Shape
from thunkwright.runtime.arguments import Array, is_numpy_type
from thunkwright.text.sources import op_name

_UNNAMED = re.compile(r"arr_(\d+)")  # what `numpy.savez` calls its positional arguments
_SERIAL_NUMBER = re.compile(r"\.\d+$")
_NOT_IN_AN_HLO_NAME = re.compile(r"[^\w.-]", re.ASCII)
_MOST_LISTED = 20


class _Slot(NamedTuple):
    """One array of a parameter, and its names, as in `p__w__.1`, `p['w']` and `p__w__`."""

    shape: Shape
    in_text: str
    in_source: str
    unnumbered: str

    def __str__(self) -> str:
        return f"{self.in_source or self.unnumbered}: {self.shape._replace(layout=None)}"


def read_inputs(module: Module, paths: Sequence[str]) -> list[Array]:
    """One array for each parameter, with tuples flattened. Names decide, and unnamed arrays fill the gaps in order."""
    slots, files = _Slots(module), [(path, _read(path)) for path in paths]
    if (count := sum(len(arrays) for _, arrays in files)) != len(slots.all):
        raise ArgumentError(
            f"the program takes {len(slots.all)} arrays, but the --input files hold {count}",
            remedy=f"give {_listed(slots.all) or 'no --input'}",
        )
    named: dict[int, Array] = {}
    in_order: list[Array] = []
    for path, arrays in files:
        places = {key: place for key in arrays if (place := slots.find(key)) is not None}
        others = {key: array for key, array in arrays.items() if key not in places}
        _require_plain_order(path, list(places), others, slots.all)
        for key, place in places.items():
            if place in named:
                raise ArgumentError(f"{key} in {path} is a second array for the parameter {slots.all[place]}")
            named[place] = arrays[key]
        in_order += others.values()
    rest = iter(in_order)
    return [_retyped(named[i] if i in named else next(rest), slot.shape) for i, slot in enumerate(slots.all)]


class _Slots:
    def __init__(self, module: Module) -> None:
        self.all: list[_Slot] = []
        for parameter in module.entry.parameters:
            names = parameter.name, op_name(parameter), _SERIAL_NUMBER.sub("", parameter.name)
            for path, shape in parameter.shape.leaves():
                index = "".join(f"[{i}]" for i in path)
                self.all.append(_Slot(shape, *(name and name + index for name in names)))
        self._in_text = _places_of(slot.in_text for slot in self.all)
        self._in_source = _places_of(slot.in_source for slot in self.all)
        self._unnumbered = _places_of(slot.unnumbered for slot in self.all)

    def find(self, key: str) -> int | None:
        """The place of the one slot that has this name."""
        places = (
            self._in_text.get(key)
            or self._in_source.get(key)
            or self._unnumbered.get(key)
            or self._unnumbered.get(_NOT_IN_AN_HLO_NAME.sub("_", key), [])
        )
        if len(places) > 1:
            full_names = _listed([self.all[place].in_text for place in places])
            raise ArgumentError(f"the name {key} fits {len(places)} parameters", remedy=f"use one of {full_names}")
        return places[0] if places else None


def _places_of(names: Iterable[str]) -> dict[str, list[int]]:
    places = defaultdict(list)
    for place, name in enumerate(names):
        if name:
            places[name].append(place)
    return places


def _require_plain_order(path: str, matched: list[str], others: dict[str, Array], slots: Sequence[_Slot]) -> None:
    """A file's order stands in for names that no parameter has only if no other order could run."""
    unknown = [key for key in others if key and not _UNNAMED.fullmatch(key)]
    remedy = f"use the parameters' names ({_listed(slots)}), or save the arrays in order with no names"
    if unknown and matched:
        problem = f"the names in {path} match only in part: no parameter is called {_listed(unknown)}"
        raise ArgumentError(problem, remedy=remedy)
    sizes_vary = any(slot.shape.dynamic for slot in slots)
    alike = defaultdict(list)
    for key, array in others.items():
        alike[array.dtype, array.ndim if sizes_vary else array.shape].append(key)
    for keys in alike.values():
        if len(keys) > 1 and not set(keys).isdisjoint(unknown):
            problem = f"{_listed(keys)} in {path} could be in another order, and no parameter has those names"
            raise ArgumentError(problem, remedy=remedy)


def _listed(things: Sequence[object]) -> str:
    return ", ".join(map(str, things[:_MOST_LISTED])) + ", ..." * (len(things) > _MOST_LISTED)


def _read(path: str) -> dict[str, Array]:
    """A file's arrays by name, in order. That of a `.npy` is called ""."""
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return {"": loaded}
            return {key: np.asarray(loaded[key]) for key in sorted(loaded, key=_position)}
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}", cause="file") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        remedy = "write it with numpy.save or numpy.savez"
        raise Error(f"{path} is not a whole .npy or .npz file of numbers", cause="file", remedy=remedy) from None


def _position(key: str) -> int:
    """Unnamed arrays go by their numbers, since a file that was saved again may list `arr_10` before `arr_2`."""
    unnamed = _UNNAMED.fullmatch(key)
    return int(unnamed[1]) if unnamed else -1


def _retyped(array: Array, shape: Shape) -> Array:
    """NumPy's files hold the types of `ml_dtypes` as raw bytes."""
    expected = shape.dtype.numpy
    is_raw = array.dtype.kind == "V" and array.dtype.itemsize == expected.itemsize and not is_numpy_type(expected)
    return array.view(expected) if is_raw else array
