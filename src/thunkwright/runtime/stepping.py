"""The plain executor, for programs that call Python and for `guard_pages`. All else still runs natively."""

import itertools
import time
from typing import Any

import numpy as np

from thunkwright.ir import Shape
from thunkwright.runtime import guards
from thunkwright.runtime.arguments import Array, dims_of, nest
from thunkwright.runtime.core.driver import Command, DriverState
from thunkwright.runtime.host import address_of
from thunkwright.runtime.image import Image
from thunkwright.runtime.limits import lack_of_memory
from thunkwright.runtime.linked import Linked, aligned
from thunkwright.thunks.tree import HostCall, Slice


def _view(buffer: Array, offset: int, shape: Shape) -> Array:
    return np.ndarray(dims_of(shape), shape.dtype.numpy, buffer, offset)


class Stepper:
    def __init__(self, image: Image, linked: Linked, guard_pages: bool) -> None:
        self._image = image
        self._host_calls = image.host_calls
        self._linked = linked
        self._guard_pages = guard_pages
        self._calls = itertools.count()
        self._constants = {i: linked.constants[at:][: image.sizes[i]] for i, at in linked.constant_offsets.items()}
        if guard_pages:
            for index, contents in self._constants.items():
                self._constants[index] = guards.guarded(contents.size, False, contents, image.kinds[index] == "state")

    def __call__(self, *arguments: Any) -> Any:
        image, linked = self._image, self._linked
        leaves = [leaf.reshape(-1).view(np.uint8) for leaf in linked.signature.check(*arguments)]
        try:
            buffers, local = self._guarded_memory(leaves) if self._guard_pages else self._pooled_memory(leaves)
        except (MemoryError, OSError):
            raise lack_of_memory(sum(image.sizes)) from None
        _Call(image, linked, buffers, local).run(self._host_calls)
        shapes = image.result_shape.leaves()
        results = (_view(buffers[index], 0, shape) for index, (_, shape) in zip(image.results, shapes, strict=True))
        return nest(image.result_shape, map(np.array, results) if self._guard_pages else results)

    def _pooled_memory(self, leaves: list[Array]) -> tuple[list[Array], Array]:
        """The bytes of each allocation, and a row of kernel-local scratch for each thread."""
        image, empty = self._image, self._linked.host.empty
        given = self._constants | dict(zip(image.parameters, leaves, strict=True))
        buffers = [given[index] if index in given else empty(size) for index, size in enumerate(image.sizes)]
        stride = aligned(image.local_bytes, 128)
        return buffers, empty(image.threads * stride).reshape(image.threads, stride)

    def _guarded_memory(self, leaves: list[Array]) -> tuple[list[Array], Array]:
        """A buffer can only touch one guard page exactly, so calls take turns: the end first, then the start."""
        image, at_start = self._image, next(self._calls) % 2 == 1
        given = dict(self._constants)
        for index, leaf, donated in zip(image.parameters, leaves, self._linked.donated, strict=True):
            given[index] = guards.guarded(leaf.size, at_start, leaf, writable=donated)
        buffers = [given[i] if i in given else guards.guarded(size, at_start) for i, size in enumerate(image.sizes)]
        return buffers, guards.guarded_rows(image.threads, image.local_bytes)


class _Call:
    def __init__(self, image: Image, linked: Linked, buffers: list[Array], local: Array) -> None:
        self._linked = linked
        self._buffers = buffers
        bases = np.array([*map(address_of, buffers), 0], np.int64)  # the last is for NO_ALLOCATION
        self._slots = bases[image.slots[:, 0]] + image.slots[:, 1]
        run = DriverState.pack(
            slots=address_of(self._slots),
            local_end=address_of(local) + local.shape[1],
            local_stride=local.strides[0],
            threads=image.threads,
            float_mode=linked.float_mode,
        )
        self._run = np.array(run, np.int64)
        self._addresses = address_of(self._run), int(linked.table[0])

    def run(self, host_calls: dict[int, HostCall]) -> None:
        """The driver leaves at each host call that it reaches. Loop counters are in the slots, so it can go on."""
        run, commands = self._addresses
        position, resume_at = 0, DriverState.words["resume_at"]
        while True:
            self._linked.host.execute(run, commands + position * Command.size)
            position, self._run[resume_at] = int(self._run[resume_at]), 0
            if not position:
                return
            thunk, watchers = host_calls[position], [*self._linked.host_call_watchers.values()]
            start = time.monotonic_ns() if watchers else 0
            thunk.function([self._array(x) for x in thunk.inputs], [self._array(x, True) for x in thunk.outputs])
            for watcher in watchers:
                watcher(position - 1, start, time.monotonic_ns())

    def _array(self, where: Slice, writable: bool = False) -> Array:
        array = _view(self._buffers[where.allocation.index], where.offset, where.shape)
        if not writable:
            array.flags.writeable = False
        return array
