"""What the plugin is given for each program that its client asks it to compile."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from thunkwright.runtime.executable import Executable

MEMORY_KINDS = ("device", "pinned_host", "unpinned_host")  # each device has all three, and they are the same memory

Order = Sequence[int]  # an array's dimensions, from the most minor in memory to the most major


@dataclass(frozen=True)
class Program:
    """The plugin holds it until the client drops the executable. The functions are only called if the client asks."""

    # One device's program. Its parameters are arrays or tokens, and it returns one, or a flat tuple of them.
    executable: Executable
    name: str
    devices: Sequence[int]  # the id of the device that runs each of `executable.devices`, replica by replica
    # An HloModuleProto, from which the client reads the text and the shardings of parameters and results.
    module_proto: Callable[[], bytes]
    costs: Callable[[], Mapping[str, float]]
    serialize: Callable[[], bytes]
    donated: Sequence[int] = ()  # parameters whose buffers a call deletes: all that the executable may write, or more
    replicas: int = 1  # the rest of `devices` are partitions
    result_memory_kinds: Sequence[str] = ()  # one of `MEMORY_KINDS` for each result, unless all are the first
    is_pure: bool = True  # it only gives results, so it may run late, on another thread, or not at all
    take_callbacks: Callable[[Sequence[Any]], None] | None = None  # it is given the client's before each run
    # Unless all are row-major. The executable sees each array as it lies in memory, and this proto has the layouts.
    parameter_orders: Sequence[Order] = ()
    result_orders: Sequence[Order] = ()
    signature_proto: Callable[[], bytes] | None = None


class Compiler(Protocol):
    """`options` is a CompileOptionsProto."""

    def compile(self, code: bytes, options: bytes) -> Program:
        """From a StableHLO portable artifact."""

    def deserialize(self, data: bytes, options: bytes) -> Program:
        """From what `Program.serialize` gave. Without options, it has those that it was compiled with."""
