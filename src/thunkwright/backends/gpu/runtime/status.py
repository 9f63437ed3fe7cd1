"""Calls of CUDA's driver through `cuda-bindings`, each with its status checked."""

import functools
from typing import Any

from thunkwright.errors import DeviceError, LimitError

_OLDEST_DRIVER = 13000
_ELSEWHERE = "the cuda-sim backend checks a program, and `thunkwright compile --backend cuda` emits it, with no GPU"

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise DeviceError(
        f"the cuda backend needs NVIDIA's Python bindings: {error}",
        remedy=f"pip install '.[cuda]' in the checkout; {_ELSEWHERE}",
    ) from None

__all__ = ["call", "cu", "initialise", "unless"]


def unless(tolerated: Any, function: Any, *arguments: Any) -> list[Any] | None:
    """The results, or None if the status is the `tolerated` one."""
    status, *results = function(*arguments)
    if not status:
        return list(results)
    if status == tolerated:
        return None
    described = (cu.cuGetErrorString(status)[1] or b"it has no description").decode(errors="replace")
    kind = LimitError if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
    raise kind(f"{function.__name__} failed with {status.name}: {described}")


def call(function: Any, *arguments: Any) -> Any:
    """Its one result, or else a list."""
    results = unless(None, function, *arguments) or []
    return results[0] if len(results) == 1 else results


@functools.cache
def initialise() -> None:
    try:
        version = call(cu.cuDriverGetVersion)
    except (DeviceError, OSError, RuntimeError) as error:
        reason = str(getattr(error, "message", error)).strip().split("\n")[0]
        raise DeviceError(f"NVIDIA's driver cannot be loaded: {reason}", remedy=f"install it; {_ELSEWHERE}") from None
    if version < _OLDEST_DRIVER:
        raise DeviceError(
            f"NVIDIA's driver is for CUDA {version // 1000}.{version % 1000 // 10}, and 13.0 is needed",
            remedy="install release 580 or later",
        )
    if unless(cu.CUresult.CUDA_ERROR_NO_DEVICE, cu.cuInit, 0) is None or not call(cu.cuDeviceGetCount):
        raise DeviceError("there is no NVIDIA GPU", remedy=f"check nvidia-smi and CUDA_VISIBLE_DEVICES; {_ELSEWHERE}")
