"""DLPack imports. jaxlib asks for a copy in a way that it cannot pass on to a plugin, so it only asks us for views."""

from collections.abc import Callable
from typing import Any

import jax

from thunkwright.jax.activity import is_ours
from thunkwright.jax.pjrt.core.transfers import LEAST_ALIGNMENT
from thunkwright.jax.pjrt.records import words_at
from thunkwright.support import capsules

_TENSOR_AT = {b"dltensor": 0, b"dltensor_versioned": 4}  # words into what each kind of capsule holds
_DATA, _BYTE_OFFSET = 0, 5  # words into a DLTensor


def imported(jaxlibs: Callable[..., Any], capsule: Any, device: Any, stream: Any, copy: bool | None, *rest: Any) -> Any:
    if not is_ours(device):
        return jaxlibs(capsule, device, stream, copy, *rest)
    if copy is False and _address(capsule) % LEAST_ALIGNMENT:  # JAX knows this message
        raise jax.errors.JaxRuntimeError(f"INVALID_ARGUMENT: the array is not aligned to {LEAST_ALIGNMENT} bytes.")
    view = jaxlibs(capsule, device, stream, None, *rest)
    return jax.block_until_ready(jax.numpy.array(view, copy=True)) if copy else view


def _address(capsule: Any) -> int:
    """Zero for a capsule that jaxlib will refuse."""
    if (name := capsules.name(capsule)) not in _TENSOR_AT:
        return 0
    words, start = words_at(capsules.address(capsule)), _TENSOR_AT[name]
    return int(words[start + _DATA] + words[start + _BYTE_OFFSET])
