"""An image, linked into this process: what the native entry and the plain executor both need."""

import weakref
from collections.abc import Callable, Iterable

import numpy as np

from thunkwright.codegen.kernel import ALIGNMENT, POLL_SYMBOL
from thunkwright.codegen.native.linker import Library
from thunkwright.options import Options
from thunkwright.runtime.arguments import Signature
from thunkwright.runtime.core import driver, processor
from thunkwright.runtime.core.driver import Command
from thunkwright.runtime.host import Host, address_of, aligned_zeros
from thunkwright.runtime.image import Image
from thunkwright.target import Target


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def lay_out(image: Image, kinds: Iterable[str], start: int = 0) -> tuple[dict[int, int], int]:
    """Offsets for the allocations of some kinds, one after another from `start`, and where they end."""
    offsets, end = {}, aligned(start)
    for index, kind in enumerate(image.kinds):
        if kind in kinds:
            offsets[index], end = end, end + aligned(image.sizes[index])
    return offsets, end


class Linked:
    """It owns the code and the constants until it is dropped."""

    def __init__(self, image: Image, host: Host, target: Target, options: Options) -> None:
        self.host = host
        self.name, self.labels, self.devices = image.name, image.labels, image.devices
        self.walks = [0, *image.host_calls]  # the commands at which the driver may start
        # Each is told the number of a host call's command, and when the call started and ended.
        self.host_call_watchers: dict[object, Callable[[int, int, int], None]] = {}
        self.signature = Signature(image.parameter_names, image.parameter_shapes, options.donate, image.result_shape)
        self.donated = [
            number in options.donate for number, shape in enumerate(image.parameter_shapes) for _ in shape.leaves()
        ]
        self.float_mode = processor.float_mode(target, options.flush_subnormals)

        addresses = []
        if image.symbols:
            self._library = Library(image.code, image.symbols, {POLL_SYMBOL: host.address(driver.poll)})
            addresses = [self._library[symbol] for symbol in image.symbols]
        self.commands = image.commands.copy()
        kernels = self.commands[:, Command.words["kernel"]]
        kernels[:] = np.array([*addresses, host.address(driver.copy_part)])[kernels]  # COPY_KERNEL picks the last
        # One word, from which each call takes the address of its commands. A trace swaps it while others run.
        self.table = np.array([address_of(self.commands)], np.int64)

        self.constant_offsets, size = lay_out(image, ("constant", "state"))
        self.constants = aligned_zeros(size)
        for index, contents in image.contents.items():
            self.constants[self.constant_offsets[index] :][: contents.size] = contents


_loaded: weakref.WeakValueDictionary[int, Linked] = weakref.WeakValueDictionary()
load_watchers: list[Callable[[Linked], None]] = []


def announce(linked: Linked) -> None:
    """Once it is ready to run."""
    _loaded[id(linked)] = linked
    for watcher in load_watchers.copy():
        watcher(linked)


def all_loaded() -> list[Linked]:
    return [linked for reference in _loaded.valuerefs() if (linked := reference())]
