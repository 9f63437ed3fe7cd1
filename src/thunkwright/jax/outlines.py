"""Stand-ins for compiled modules.

JAX asks for the module of every program that it loads, only to read its signature, and a program from the cache has
none until it is optimised again. So JAX gets an outline, which `as_text()` then swaps for the real thing.
"""

import itertools
import re
import weakref
from collections.abc import Callable

from thunkwright.jax import internals

_SIGNATURE = re.compile(r"entry_computation_layout=\{\((.*?)\)->(.*?)\}(?:, \w+=|$)")
_NUMBER = re.compile(r'custom_call_target="thunkwright\.program\.(\d+)"')

_numbers = itertools.count()
_living: weakref.WeakValueDictionary[int, "Outline"] = weakref.WeakValueDictionary()


class Outline:
    def __init__(self, header: str, full_text: Callable[[], str]) -> None:
        self._header, self.full_text, self._number = header, full_text, next(_numbers)
        _living[self._number] = self

    def __call__(self) -> bytes:
        """An HloModuleProto with the program's signature, and one call for a body."""
        parameters, result = _SIGNATURE.findall(self._header)[0]
        lines = [f"p{n} = {shape} parameter({n})" for n, shape in enumerate(filter(None, parameters.split(", ")))]
        lines.append(f'ROOT result = {result} custom-call(), custom_call_target="thunkwright.program.{self._number}"')
        text = "\n".join([self._header, "ENTRY main {", *lines, "}"])
        return bytes(internals.module_from_text(text).as_serialized_hlo_module_proto())


def filled_in(text: str) -> str:
    found = _NUMBER.search(text)
    return _living[int(found[1])].full_text() if found else text
