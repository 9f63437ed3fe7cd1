"""What the plugin is given for each program that its client asks it to compile."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from thunkwright.runtime.executable import Executable

MEMORY_KINDS = ("device", "pinned_host", "unpinned_host")  # each device has all three, and they are the same memory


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
    donated: Sequence[int] = ()  # parameters whose buffers a call deletes: all that the executable may write, or more
    replicas: int = 1  # the rest of `devices` are partitions
    result_memory_kinds: Sequence[str] = ()  # one of `MEMORY_KINDS` for each result, unless all are the first


Compiler = Callable[[bytes, bytes], Program]  # from a StableHLO portable artifact and a CompileOptionsProto
