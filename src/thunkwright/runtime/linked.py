"""An image, linked into this process: what the native entry and the plain executor both need."""

from collections.abc import Iterable

import numpy as np

from thunkwright.codegen.kernel import ALIGNMENT, POLL_SYMBOL
from thunkwright.native.linker import Library
from thunkwright.options import Options
from thunkwright.runtime.arguments import Signature
from thunkwright.runtime.core import driver, processor
from thunkwright.runtime.core.driver import Command
from thunkwright.runtime.host import Host, aligned_zeros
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
        self.kept_alive: list[object] = []  # whatever else the commands have been made to point at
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

        self.constant_offsets, size = lay_out(image, ("constant", "state"))
        self.constants = aligned_zeros(size)
        for index, contents in image.contents.items():
            self.constants[self.constant_offsets[index] :][: contents.size] = contents
