"""JAX's callbacks into Python, as custom calls of ours."""

import functools
import hashlib
import itertools
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from thunkwright.custom_calls import registry
from thunkwright.errors import UnsupportedError
from thunkwright.ir import Module
from thunkwright.support import forking

Callback = Callable[..., Any]

_TARGET = re.compile(r'custom_call_target="(xla_ffi_(?:partitioned_)?python_[cg]pu_callback)"')
_BUFFER_CALLBACK = 'custom_call_target="xla_buffer_python_cpu_callback"'
_ANY_TARGET = re.compile(r'custom_call_target="([^"]*)"')
_TAKES_TOKEN = re.compile(r"[^=]*= \(?token\[\]")  # it gives one first if it takes one

_naming = forking.Lock()


class Targets:
    """The custom calls that are defined for one program, for as long as this lives."""

    def __init__(self) -> None:
        self._callbacks: list[Callback] = []

    def take_callbacks(self, callbacks: Sequence[Callback]) -> None:
        """JAX only sends them with each call."""
        self._callbacks[:] = callbacks

    def bind(self, text: str) -> str | Module:
        """Callbacks are bound by editing the text, since a program that is in the cache is never parsed."""
        if "custom_call_target=" not in text:
            return text
        # The names are the same in the next run of a script, so that the cache knows the program again.
        digest = hashlib.sha256(text.encode()).hexdigest()[:8]
        define = functools.partial(self._define, (f"{digest}.{number}" for number in itertools.count()))

        def bound(match: re.Match[str]) -> str:
            line = text[text.rfind("\n", 0, match.start()) + 1 : text.find("\n", match.end())]
            callback = self._callback(int(re.findall(r"\{index = (\d+)", line)[-1]))
            return f'custom_call_target="{define(match[1], _adapted(callback, bool(_TAKES_TOKEN.match(line))))}"'

        text = _TARGET.sub(bound, text)
        if _BUFFER_CALLBACK not in text:
            return text
        from thunkwright.jax import buffer_callbacks  # only a program that uses it pays for the import

        return buffer_callbacks.bind(text, define, self._callback)

    def _define(self, suffixes: Iterator[str], target: str, function: Callback) -> str:
        with _naming.held():
            name = next(itertools.filterfalse(registry.is_registered, (f"{target}.{x}" for x in suffixes)))
            registry.register_custom_call(name, function)
        weakref.finalize(self, registry.forget, name).atexit = False
        return name

    def _callback(self, index: int) -> Callback:
        return functools.partial(_call_back, self._callbacks, index)


def calls_users_code(text: str) -> bool:
    """Whether a program has callbacks, functions of `register_custom_call`, or other calls with side effects."""
    targets = _ANY_TARGET.findall(text)
    has_effects = "custom_call_has_side_effect=true" in text
    return has_effects or any("callback" in target or registry.is_registered(target) for target in targets)


def _call_back(callbacks: Sequence[Callback], index: int, *arguments: Any) -> Any:
    if index >= len(callbacks):
        raise UnsupportedError("the program calls back into Python, but was loaded without its callbacks")
    return callbacks[index](*arguments)


def _adapted(callback: Callback, takes_token: bool) -> Callback:
    if takes_token:
        return lambda *operands, index: callback(None, *operands)[1:]
    return lambda *operands, index: callback(*operands)
