"""Executables whose weights are packed apart from their calls, and the binding of arguments."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from thunkwright.errors import OptionError
from thunkwright.runtime.arguments import Signature, checked_value
from thunkwright.runtime.executable import Executable


class Preparation(NamedTuple):
    source: int  # the number of a parameter
    text: str  # of a program that takes that parameter, and gives its packed form
    executable: Executable


class WithPreparations(Executable):
    """`core` takes the packed forms after the arguments. A plain call makes them anew; `bind` and JAX keep them."""

    __slots__ = ("core", "preparations")

    def __init__(self, core: Executable, preparations: Sequence[Preparation]) -> None:
        whole, count = core._signature, len(core._signature.shapes) - len(preparations)
        signature = Signature(whole.names[:count], whole.shapes[:count], whole.donated, whole.result)
        prepared_bytes = sum(shape.bytes for shape in whole.shapes[count:])
        call = functools.partial(_prepare_and_call, core, signature, preparations)
        super().__init__(call, signature, core.temp_bytes + prepared_bytes, lambda: (core.module, core.thunks))
        self.core, self.preparations = core, preparations


def _prepare_and_call(
    core: Executable, signature: Signature, preparations: Sequence[Preparation], *arguments: Any
) -> Any:
    signature.check(*arguments)
    return core(*arguments, *(each.executable(arguments[each.source]) for each in preparations))


def bound_numbers(values: Any) -> tuple[int, ...]:
    if not isinstance(values, Mapping) or not all(type(number) is int and number >= 0 for number in values):
        raise OptionError("bind takes a dict from parameter numbers to arrays", remedy="write bind={0: weights}")
    return tuple(sorted(values))


def bind(executable: Executable, values: Mapping[int, Any]) -> Executable:
    """An executable that takes only the other arguments. It keeps a copy of each value."""
    whole = executable._signature
    for number in values:
        if number >= len(whole.shapes):
            message = f"bind lists parameter {number}, but the program has only {len(whole.shapes)}"
            raise OptionError(message, remedy="list parameter numbers, counted from 0")
        if number in whole.donated:
            raise OptionError(f"parameter {number} is both bound and donated", remedy="take it out of one of them")
    if executable.devices > 1:
        raise OptionError("bind is for programs on one device", remedy="pass these arguments in each call")
    template = [_copied(values[n], whole, n) if n in values else None for n in range(len(whole.shapes))]
    free = [number for number in range(len(whole.shapes)) if number not in values]
    signature = Signature([whole.names[n] for n in free], [whole.shapes[n] for n in free], (), whole.result)
    core = executable
    if isinstance(executable, WithPreparations):
        template += [each.executable(template[each.source]) for each in executable.preparations]
        core = executable.core

    def call(*arguments: Any) -> Any:
        if len(arguments) != len(free):
            signature.check(*arguments)  # which says what is missing
        filled = template.copy()
        for number, argument in zip(free, arguments, strict=True):
            filled[number] = argument
        return core(*filled)

    bound = Executable(call, signature, executable.temp_bytes, lambda: (executable.module, executable.thunks))
    bound.handlers = executable.handlers
    return bound


def _copied(value: Any, signature: Signature, number: int) -> Any:
    def copy(part: Any) -> Any:
        return tuple(map(copy, part)) if isinstance(part, tuple) else np.array(part)

    return copy(checked_value(value, signature.shapes[number], f"parameter {number} ({signature.names[number]})"))
