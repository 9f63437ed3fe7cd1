"""Compiling LLVM IR to objects, and loading those."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm

from thunkwright.codegen.function import Function, Routine, module_text
from thunkwright.target import Target

_names = itertools.count()
_routines: dict[tuple[str, str], "Library"] = {}


@functools.cache
def _machine(triple: str, cpu: str, features: frozenset[str]) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    listed = ",".join(f"+{feature}" for feature in sorted(features))
    return llvm.Target.from_triple(triple).create_target_machine(cpu, listed, opt=2, reloc="pic", codemodel="small")


@functools.cache
def _session() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


def compile_object(text: str, target: Target, assembly: bool = False) -> bytes:
    machine = _machine(target.triple, target.cpu, target.features)
    module = llvm.parse_assembly(text)
    module.data_layout = str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_assembly(module).encode() if assembly else bytes(machine.emit_object(module))


class Library:
    """Loaded code, which is freed with this object."""

    def __init__(self, objects: Sequence[bytes], exports: Sequence[str], imports: Mapping[str, int]) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for image in objects:
            builder.add_object_img(image)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        self._tracker = builder.link(_session(), f"library{next(_names)}")

    def __getitem__(self, name: str) -> int:
        return int(self._tracker[name])


def routine_address(routine: Routine, target: Target) -> int:
    key = (routine.name, target.cpu)
    if key not in _routines:
        _routines[key] = load([routine.define(target)])
    return _routines[key][routine.name]


def load(functions: Sequence[Function], imports: Mapping[str, int] | None = None) -> Library:
    """Compile and load functions, with the shared routines that they call."""
    target = functions[0].target
    shared = {name: routine_address(routine, target) for fn in functions for name, routine in fn.routines.items()}
    image = compile_object(module_text(functions), target)
    return Library([image], [fn.name for fn in functions], shared | dict(imports or {}))
