"""CUB. Its C interface passes structs whose size is not published, so the class that wraps that is what is replaced."""

import importlib.util
import re
from pathlib import Path

import numpy as np

from stand_ins import device
from stand_ins.shared_objects import SharedObject

STORAGE_BYTES = 1024
TYPES = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]

builds = []


def install():
    [folder] = importlib.util.find_spec("cuda.compute").submodule_search_locations
    [extension] = Path(folder, "cu13").glob("_bindings_impl*.so")
    library = SharedObject("libcccl.c.parallel.so")
    library.export(lambda: 1, *{name.decode() for name in re.findall(rb"\0(cccl_\w+)(?=\0)", extension.read_bytes())})
    for each in SharedObject("libnvrtc.so.13"), library:
        each.load()
    from cuda.compute import _bindings

    _bindings.DeviceRadixSortBuildResult = RadixSortBuild


class RadixSortBuild:
    def __init__(self, order, keys, values, decomposer, returned, common):
        builds.append(self)
        self._is_descending = order.name == "DESCENDING"

    def compute(
        self, storage, room, keys, sorted_keys, values, moved, decomposer, count, low, high, _, selector, stream
    ):
        if storage:
            assert room >= STORAGE_BYTES and low == 0
            device.span(storage, room)
            device.outside_capture(stream)
            order = np.argsort(_array(keys, count)[:: -1 if self._is_descending else 1], kind="stable")
            order = count - 1 - order[::-1] if self._is_descending else order
            for source, result in (keys, sorted_keys), (values, moved):
                if _address(source):
                    _array(result, count)[...] = _array(source, count)[order]
        return STORAGE_BYTES, selector


def _address(iterator):
    return int(iterator.state or 0)


def _array(iterator, count):
    return device.array(_address(iterator), TYPES[iterator.value_type.typenum], (count,))
