"""What JAX asks of a program's arguments and results. It says so in the attributes of the main function."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from thunkwright.jax import internals

DEFAULT_LAYOUT, AUTO_LAYOUT = "default", "auto"

_DONATIONS = "tf.aliasing_output", "jax.buffer_donor"
_LAYOUT, _MEMORY_KIND = "mhlo.layout_mode", "mhlo.memory_kind"


class Boundary(NamedTuple):
    """Each sequence of strings has one for every parameter or result, or is empty if all are the default."""

    donated: Sequence[int] = ()
    result_memory_kinds: Sequence[str] = ()
    parameter_layouts: Sequence[str] = ()  # as HLO writes them, or one of the two names above
    result_layouts: Sequence[str] = ()


def of_module(module: Any) -> Boundary:
    parameters, results = internals.main_attributes(module)
    return Boundary(
        [number for number, given in enumerate(parameters) if any(name in given for name in _DONATIONS)],
        _values(results, _MEMORY_KIND, "device"),
        _values(parameters, _LAYOUT, DEFAULT_LAYOUT),
        _values(results, _LAYOUT, DEFAULT_LAYOUT),
    )


def of_artifact(code: bytes) -> Boundary:
    """Reading it takes as long as compiling an eager op does, so only one that holds these names is read."""
    has_any = any(name.encode() in code for name in (*_DONATIONS, _LAYOUT, _MEMORY_KIND))
    return of_module(internals.read_artifact(code)) if has_any else Boundary()


def _values(attributes: Sequence[Mapping[str, Any]], name: str, default: str) -> Sequence[str]:
    values = [given.get(name, default) for given in attributes]
    return values if set(values) - {default} else ()
