"""LLVM, through llvmlite: text to machine code, in three steps of which the slow one can run on any thread."""

import ctypes
import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from thunkwright.target import Target

always_verify = False  # the tests turn it on

_idle_machines: dict[tuple[str, str, frozenset[str], bool], list[Any]] = {}
# llvmlite puts one lock round all its calls. LLVM needs none while each thread has its own context and machine.
_emit_unlocked = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn


@functools.cache
def initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@contextmanager
def tuned_for(target: Target) -> Iterator[None]:
    """LLVM's options belong to the process, which may have other users of llvmlite, so they are put back.

    Loop strength reduction takes a third of LLVM's time, and x86's addressing modes leave it nothing to gain.
    """
    llvm.set_option("thunkwright", f"-disable-lsr={int(target.architecture == 'x86_64')}")
    try:
        yield
    finally:
        llvm.set_option("thunkwright", "-disable-lsr=0")


def _feature_flags(target: Target) -> str:
    """A CPU's name implies all of its features, and a virtual machine may hide some of them."""
    implied: Iterable[str] = ()
    if target.architecture == "aarch64":
        implied = target.system.arm_feature_names
    elif target.cpu == llvm.get_host_cpu_name():
        implied = llvm.get_host_cpu_features()
    hidden = set(implied) - target.features
    return ",".join([*(f"-{name}" for name in sorted(hidden)), *(f"+{name}" for name in sorted(target.features))])


@contextmanager
def _machine(target: Target, quickly: bool) -> Iterator[Any]:
    """A target machine that no other thread is using."""
    idle = _idle_machines.setdefault((target.triple, target.cpu, target.features, quickly), [])
    try:
        machine = idle.pop()
    except IndexError:
        initialise()
        machine = llvm.Target.from_triple(target.triple).create_target_machine(
            target.cpu, _feature_flags(target), opt=0 if quickly else 2, reloc="pic", codemodel="small"
        )
    try:
        yield machine
    finally:
        idle.append(machine)


class Translation:
    """One module on its way to an object or to assembly: construct it, call `generate`, then take the `result`.

    Each call into LLVM has to win the GIL back, which is slow beside a busy thread. So `generate` makes only one.
    """

    def __init__(
        self, text: str, target: Target, assembly: bool = False, verify: bool = False, quickly: bool = False
    ) -> None:
        """Translating `quickly` takes a third of the time, and gives slow code."""
        self._target, self._quickly = target, quickly
        self._assembly = assembly
        self._context = llvm.create_context()
        self._module = llvm.parse_assembly(text, self._context)
        if verify or always_verify:
            self._module.verify()
        # The kernel language has already hoisted, shared and vectorised. What is left is to put variables in registers.
        with _machine(target, quickly) as machine, llvm.create_new_module_pass_manager() as passes:
            self._module.data_layout = str(machine.target_data)
            passes.add_sroa_pass()
            passes.add_dead_code_elimination_pass()
            with llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()) as builder:
                passes.run(self._module, builder)

    def generate(self) -> None:
        with _machine(self._target, self._quickly) as machine, ffi.OutputString() as error:
            self._buffer = _emit_unlocked(machine, self._module, int(not self._assembly), error)
            if not self._buffer:
                raise RuntimeError(str(error))

    def result(self) -> bytes:
        start, size = ffi.lib.LLVMPY_GetBufferStart(self._buffer), ffi.lib.LLVMPY_GetBufferSize(self._buffer)
        output = ctypes.string_at(start, size)
        ffi.lib.LLVMPY_DisposeMemoryBuffer(self._buffer)
        self._module.close()
        self._context.close()
        return output
