"""What has been registered for the CPU. jaxlib lists most of it, and the rest is noted on its way there."""

import ctypes
from collections.abc import Mapping
from typing import Any, NamedTuple

from thunkwright.jax import internals
from thunkwright.support import capsules as pycapsules

_PYTHON_CALLBACK = "python_cpu_callback"  # the end of the names of jaxlib's handlers that only work inside XLA
_DELETER_OFFSET = 16  # in an XLA_FFI_TypeInfo


_instantiators: dict[str, int] = {}
deleters: dict[int, int] = {}  # of states, by the number of their type


class Handler(NamedTuple):
    is_typed: bool
    stages: Mapping[str, int]  # the address of each. An untyped handler only has "execute"


def watch() -> None:
    internals.watch_ffi_registrations(_note_handler, _note_type)


def find(target: str) -> Handler | None:
    if target.endswith(_PYTHON_CALLBACK) or (listed := internals.cpu_handlers().get(target)) is None:
        return None
    if not isinstance(listed, Mapping):
        return Handler(False, {"execute": pycapsules.address(listed)})
    stages = {stage: pycapsules.address(capsule) for stage, capsule in listed.items()}
    return Handler(True, {"instantiate": _instantiators.get(target, 0), **stages})


def _note_handler(target: str, capsules: Any) -> None:
    if isinstance(capsules, Mapping) and "instantiate" in capsules:
        _instantiators[target] = pycapsules.address(capsules["instantiate"])


def _note_type(capsules: Mapping[str, Any]) -> None:
    """After XLA has given the type its number."""
    if "type_info" in capsules:
        number = ctypes.c_int64.from_address(pycapsules.address(capsules["type_id"])).value
        deleters[number] = ctypes.c_int64.from_address(
            pycapsules.address(capsules["type_info"]) + _DELETER_OFFSET
        ).value
