"""Symbols that generated code calls but does not define. They are found by name at load, so code can be stored."""

import importlib
from collections.abc import Callable

Resolver = Callable[[str], int]  # from the whole name of a symbol to its address

_providers: dict[str, tuple[Resolver, str]] = {}


def provide(prefix: str, resolver: Resolver) -> None:
    """Resolve every symbol that starts with `prefix`. Call this on import of the module that defines `resolver`."""
    _providers[prefix] = resolver, getattr(resolver, "__module__", None) or "?"


def provider_of(name: str) -> str:
    """The module that provides a symbol, or "" if it is left to the libraries of the process."""
    return next((module for prefix, (_, module) in _providers.items() if name.startswith(prefix)), "")


def resolve(name: str, provider: str) -> int:
    """The address of a provided symbol. With stored code, its provider may not have been imported yet."""
    if not provider_of(name):
        importlib.import_module(provider)
    return next(resolver(name) for prefix, (resolver, _) in _providers.items() if name.startswith(prefix))
