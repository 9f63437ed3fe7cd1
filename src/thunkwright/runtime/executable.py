"""What `compile` returns."""

from collections.abc import Callable, Sequence
from typing import Any

from thunkwright.errors import ArgumentError
from thunkwright.ir import Module
from thunkwright.runtime.arguments import Signature
from thunkwright.thunks.tree import Sequential


class Executable:
    """A compiled program. Call it with one argument for each parameter of the entry computation.

    It returns an array, or nested tuples of them. `temp_bytes` is all the scratch that one call needs.
    `devices` is how many it runs on, and `handlers` holds the functions that serve its feeds and host channels.
    """

    # A slot and not a method, so that a call goes straight to native code with no Python frame.
    __slots__ = ("__call__", "__weakref__", "_explain", "_explained", "_signature", "devices", "handlers", "temp_bytes")
    __call__: Callable[..., Any]

    def __init__(
        self,
        call: Callable[..., Any],
        signature: Signature,
        temp_bytes: int,
        explain: Callable[[], tuple[Module, Sequential]],
    ) -> None:
        self.__call__ = call
        self._signature = signature
        self.temp_bytes = temp_bytes
        self.devices = 1
        self.handlers: dict[str | int, Callable[..., Any]] = {}
        self._explain = explain
        self._explained: tuple[Module, Sequential] | None = None

    @property
    def module(self) -> Module:
        """The module after all passes."""
        self._explained = self._explained or self._explain()
        return self._explained[0]

    @property
    def thunks(self) -> Sequential:
        """The thunk tree."""
        self._explained = self._explained or self._explain()
        return self._explained[1]

    def run_replicated(self, arguments: Sequence[Sequence[Any]]) -> list[Any]:
        """One tuple of arguments for each device in, one result for each device out."""
        if len(arguments) != self.devices or not all(isinstance(given, tuple | list) for given in arguments):
            count, plural = self.devices, "s" * (self.devices != 1)
            raise ArgumentError(
                f"the program runs on {count} device{plural}, so it takes a list of {count} tuple{plural} of arguments",
                remedy=f"call it as run_replicated([(x, y){', ...' * (count != 1)}])",
            )
        return self._run_each(arguments)

    def _run_each(self, arguments: Sequence[Sequence[Any]]) -> list[Any]:
        return [self(*arguments[0])]

    def __repr__(self) -> str:
        return f"<Executable({', '.join(map(str, self._signature.shapes))})>"
