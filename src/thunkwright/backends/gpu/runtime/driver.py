"""All that the host code asks of one device. CUDA's driver and the simulator both provide it.

Addresses and streams are integers, as libraries take them. Every failure is an `Error`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from thunkwright.backends.gpu.vendor.base import Descriptor
from thunkwright.runtime.arguments import Array
from thunkwright.target import Target

Handle = Any  # of a function, an event, a graph or a condition. What it names is freed when it is dropped


class Region(NamedTuple):
    address: int
    size: int
    is_written: bool = False

    def part(self, offset: int, size: int) -> "Region":
        return Region(self.address + offset, size, self.is_written)


@dataclass(frozen=True)
class Binary:
    """A kernel as the driver takes it. All its parameters are 64 bits wide."""

    image: bytes  # PTX or a cubin
    entry: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int = 0  # beyond those that it declares


class Test(NamedTuple):
    """Whether an unsigned integer of 1 or 4 bytes lies in `low..high`. With `counts_down`, it then loses one."""

    value: Region
    low: int
    high: int
    counts_down: bool = False


class Prepared(NamedTuple):
    """An operation, made ready for one device: `enqueue(stream, inputs, outputs, workspace)`."""

    enqueue: Callable[[int, Sequence[Region], Sequence[Region], Region], None]
    workspace_bytes: int = 0
    trial_bytes: tuple[int, ...] = ()  # as a library's own `Prepared` has them


class Driver(Protocol):
    name: str
    model: str  # the same for cards of one kind
    architecture: int  # 90 for sm_90
    dlpack_device: tuple[int, int]
    is_simulated: bool

    def current(self) -> AbstractContextManager[None]:
        """Makes it the calling thread's device. Every other method needs that."""

    def memory(self) -> tuple[int, int]:
        """The bytes that are free, and that there are."""

    def peak_rates(self) -> tuple[float, float]:
        """The f32 operations, without tensor cores, and the bytes of memory that it is rated for in a second."""

    def allocate(self, size: int) -> int | None:
        """An address that is a multiple of 256, or None if there is no room."""

    def free(self, addresses: Sequence[int]) -> None:
        """It first waits for all work on the device, whoever gave it."""

    def forget(self, region: Region, stream: int) -> None:
        """From here on in the stream, its contents are undefined."""

    def upload(self, address: int, source: Array, stream: int) -> None:
        """Of a contiguous array, which may change as soon as this returns."""

    def download(self, destination: Array, address: int, stream: int) -> None:
        """To a contiguous array. It waits for the stream."""

    def copy(self, destination: int, source: Region, stream: int) -> None: ...
    def fill(self, destination: Region, word: int, stream: int) -> None:
        """With a 32-bit word. Zero may fill any number of bytes."""

    def build(self, kernels: Sequence[Any], target: Target) -> Any:
        """The code of our own kernels, which can be pickled. It needs no current device."""

    def load(self, code: Any) -> list[Handle]:
        """A function for each of the kernels that were built."""

    def load_binary(self, binary: Binary, parameters: int) -> Handle:
        """A function for a user's kernel, which is refused unless it has that many parameters."""

    def launch(self, function: Handle, arguments: Sequence[Region], stream: int) -> None: ...
    def prepare(self, descriptor: Descriptor) -> Prepared:
        """For a call of cuBLAS, cuFFT, cuDNN or CUB."""

    def bindings(self, library: str) -> Any:
        """Those of `nccl` or `nvshmem`. It raises `MissingLibrary` if they cannot be loaded."""

    def call_with_stream(self, function: Callable[[], None], regions: Sequence[Region], stream: int) -> None:
        """For a user's function that puts work of its own on the stream."""

    def new_stream(self) -> int:
        """Only events order it with another."""

    def synchronize(self, stream: int) -> None: ...
    def is_idle(self, stream: int) -> bool: ...
    def record(self, stream: int) -> Handle:
        """An event for all that the stream has been given."""

    def wait(self, stream: int, event: Handle) -> None: ...
    def wait_on_host(self, event: Handle) -> None:
        """Any thread may call it at any time, with no current device."""

    def mark_time(self, stream: int) -> Handle:
        """An event that notes when the stream gets to it."""

    def seconds_between(self, earlier: Handle, later: Handle) -> float:
        """Of two marks. It waits for the later one."""

    def capture(self, stream: int, enqueue: Callable[[], None]) -> Handle:
        """A graph of what `enqueue` puts on the stream, and on those that it forks and joins. None of it runs yet."""

    def launch_graph(self, graph: Handle, stream: int) -> None: ...
    def new_condition(self, stream: int) -> Handle:
        """During a capture: a flag for one later `conditional` on the same stream."""

    def set_condition(self, condition: Handle, test: Test, stream: int) -> None: ...
    def conditional(
        self, condition: Handle, repeats: bool, stream: int, inner: int, enqueue: Callable[[], None]
    ) -> None:
        """What `enqueue` puts on the stream `inner` will run if the flag is set or, with `repeats`, while it is."""
