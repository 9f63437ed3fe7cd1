"""What a backend is asked to compile."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from thunkwright import text
from thunkwright.custom_calls.registry import python_function
from thunkwright.errors import ArgumentError, OptionError
from thunkwright.ir import Module, ops, verify
from thunkwright.options import Options

_DEVICE_CALLS = ("CollectiveMetadata", "xla.sdy.GlobalToLocalShape", "xla.sdy.LocalToGlobalShape")
# A word to look for, which is much quicker than a pattern, and then the pattern that confirms it.
_SIGNS_OF_DEVICES = {
    "replica_count": "",
    "num_replicas": r'num_replicas"?\s*=\s*+(?!1\b)',
    "num_partitions": r'num_partitions"?\s*=\s*+(?!1\b)',
    "feed": "(?:in|out)feed",
    "send": r'send[-("_ ]',
    "recv": r'recv[-("_ ]',
    "ragged-all-to-all": "",
} | dict.fromkeys(_DEVICE_CALLS, "")


@dataclass(frozen=True)
class Request:
    program: Module | str
    options: Options

    def __post_init__(self) -> None:
        if not isinstance(self.program, Module | str):
            raise ArgumentError(
                f"a {type(self.program).__name__} cannot be compiled",
                remedy="pass a module or its text; thunkwright.load reads a file",
            )

    @property
    def may_be_dynamic(self) -> bool:
        """Whether the entry may have dynamic dimensions. A text is only searched, since a cached one is not parsed."""
        if isinstance(self.program, str):
            return any(sign in self.program for sign in ("<=", "bounds<", "bounds ="))
        entry = self.program.entry
        return any(leaf.dynamic for x in (entry.root, *entry.parameters) for _, leaf in x.shape.leaves())

    @property
    def may_involve_devices(self) -> bool:
        """Whether the program may reach beyond one device, to others or to the host."""
        if self.options.devices not in (None, 1):
            return True
        if isinstance(self.program, str):
            return any(
                word in self.program and re.search(sign, self.program) for word, sign in _SIGNS_OF_DEVICES.items()
            )
        if any(self.program.attributes.get(count, "1") != "1" for count in ("replica_count", "num_partitions")):
            return True
        return any(
            isinstance(x.op, ops.DeviceOp) or getattr(x.op, "custom_call_target", "") in _DEVICE_CALLS
            for computation in self.program.computations()
            for x in (computation.instructions if computation.has_side_effect else computation.callers)
        )

    def verified_module(self) -> Module:
        """A module of its own, which passes may edit."""
        module = text.parse(self.program) if isinstance(self.program, str) else self.program
        verify(module)
        _check_donations(self.options.donate, len(module.entry.parameters))
        return module if isinstance(self.program, str) else module.clone()


def parameter_names(module: Module) -> list[str]:
    return [parameter.name for parameter in module.entry.parameters]


def custom_targets(module: Module) -> list[str]:
    """The custom-call targets that are fixed at compile time. Python functions are not: each load looks them up."""
    targets = {x.op.custom_call_target for x in module.instructions() if isinstance(x.op, ops.CustomCall)}
    return sorted(target for target in targets if not python_function(target))


def _check_donations(numbers: Sequence[int], count: int) -> None:
    if any(number >= count for number in numbers):
        raise OptionError(
            f"donate lists parameter {max(numbers)}, but the program has only {count}",
            remedy="list parameter numbers, counted from 0",
        )
