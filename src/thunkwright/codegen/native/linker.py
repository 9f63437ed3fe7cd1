"""Loading objects into this process."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from thunkwright.codegen.native import symbols

_names = itertools.count()


class Code(NamedTuple):
    """Objects that link together. They hold no address, so they can be stored."""

    objects: list[bytes]
    provided: dict[str, str]  # each symbol that `symbols.provide` covers, and the module that provides it


@functools.cache
def _session() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


class Library:
    """Loaded code, which is freed with this object."""

    def __init__(self, code: Code, exports: Iterable[str], imports: Mapping[str, int] | None = None) -> None:
        # They are kept, since an address may own what it points to.
        self._addresses = {name: symbols.resolve(name, provider) for name, provider in code.provided.items()}
        builder = llvm.JITLibraryBuilder().add_current_process()
        for image in code.objects:
            builder.add_object_img(image)
        for name, address in {**self._addresses, **(imports or {})}.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        self._tracker = builder.link(_session(), f"library{next(_names)}")

    def __getitem__(self, name: str) -> int:
        return int(self._tracker[name])
