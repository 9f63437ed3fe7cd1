"""A GPU's programs in the disk cache.

An entry is a pickle. Its key covers our source, so no other release reads it, and like the CPU's machine code it is
only read from a file that this user alone could have written.
"""

import functools
import io
import pickle
from collections.abc import Sequence
from typing import Any, NoReturn

from thunkwright.backends.gpu.kernels.device import DeviceKernel
from thunkwright.backends.gpu.operations.custom import Handler
from thunkwright.backends.gpu.runtime.executor import Built
from thunkwright.compiler import cache
from thunkwright.custom_calls import LapackPlan, PythonCall, registry
from thunkwright.ir import Computation, Instr
from thunkwright.thunks.tree import HostCall, StreamCall


def write(key: str, built: Built, parameter_names: Sequence[str], custom_targets: Sequence[str]) -> None:
    """Unless the program holds the user's code, or calls Python other than by name."""
    thunks = list(built.program.root.walk())
    host_calls = [thunk for thunk in thunks if isinstance(thunk, HostCall)]
    has_handler = any(isinstance(thunk, StreamCall) and isinstance(thunk.operation, Handler) for thunk in thunks)
    can_find_functions = all(cache.can_store(call) or isinstance(call.function, LapackPlan) for call in host_calls)
    if has_handler or not can_find_functions or any(map(_is_users, custom_targets)):
        return
    _Pickler(data := io.BytesIO()).dump(built)
    by_name = [call.function.name for call in host_calls if isinstance(call.function, PythonCall)]
    cache.write(key, [parameter_names, custom_targets, by_name], [data.getvalue()])


def read(key: str) -> tuple[Built, list[str]] | None:
    """With the names of its parameters. None too if one of its custom calls has come to mean something else."""
    if (entry := cache.read(key)) is None:
        return None
    (parameter_names, custom_targets, by_name), [data] = entry
    if any(map(_is_users, custom_targets)) or any(map(registry.is_registered_on_stream, by_name)):
        return None
    return (pickle.loads(data), parameter_names) if all(map(registry.python_function, by_name)) else None


def _is_users(target: str) -> bool:
    return registry.is_registered(target) or registry.is_registered_on_stream(target)


class _Pickler(pickle.Pickler):
    """It leaves out the module, the bodies of kernels, and Python functions."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, Instr | Computation):
            return type(None), ()
        if isinstance(thing, DeviceKernel):
            fields: dict[str, Any] = {**vars(thing), "body": _already_built}
            return functools.partial(DeviceKernel, **fields), ()
        if isinstance(thing, PythonCall):
            return _python_call, (thing.name, thing.operands, thing.results, thing.attributes)
        return NotImplemented


def _already_built(frame: object) -> NoReturn:
    raise AssertionError("a kernel from the cache has no body")


def _python_call(name: str, operands: Any, results: Any, attributes: dict[str, Any]) -> PythonCall:
    function = registry.python_function(name)
    assert function
    return PythonCall(name, operands, results, function, attributes)
