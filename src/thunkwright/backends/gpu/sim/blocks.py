"""Runs a kernel's LLVM text on the host, with blocks, barriers, shuffles and shared memory.

A launch runs twice from the same memory, with blocks and threads in opposite orders, and must give the same bits.
Shared memory starts poisoned, and every access is checked against its buffer.
"""

import ctypes
import functools
import itertools
import mmap
import re
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from thunkwright.backends.gpu.kernels import device
from thunkwright.backends.gpu.kernels.device import DeviceKernel
from thunkwright.backends.gpu.sim import fibers
from thunkwright.codegen.function import Function, module_text
from thunkwright.codegen.maths.conversions import ROUND_TO_BF16
from thunkwright.codegen.native import jit
from thunkwright.codegen.native.linker import Code, Library
from thunkwright.errors import Error
from thunkwright.target import Target, find_target

_ACCESS = re.compile(r"^.* align (\d+) ; (?:reads|writes) buffer (-?\d+) at (%\w+)$", re.MULTILINE)
_WRITTEN = re.compile(r"; writes buffer (\d+)")
_ATOMIC_ADD = re.compile(r"atomicrmw fadd (ptr %\w+, float \S+)")
_WAITS = {  # what stands in for each, and whether it waits for the whole block
    device.BARRIER: (f"i64 @{fibers.barrier.routine.name}(i64 {{site}}, i64 0)", True),
    device.PARTIAL_BARRIER: (f"i64 @{fibers.barrier.routine.name}(i64 {{site}}, i64 {{last}})", True),
    device.WARP_BARRIER: (f"i64 @{fibers.wait.routine.name}(i64 {{site}})", False),
    device.SHUFFLE: ("i32 @simulated_shuffle(i64 {site}, {arguments})", False),
    device.BUTTERFLY: ("i32 @simulated_butterfly(i64 {site}, {arguments})", False),
}
_WAIT = re.compile(rf"call \w+ @({'|'.join(_WAITS)})\((.*)\)")
_STAND_INS = {
    f"@{device.THREAD}": "@simulated_thread",
    f"@{device.BLOCK}": "@simulated_block",
    f"@{ROUND_TO_BF16}": "@simulated_round",
    "addrspacecast ptr addrspace(3) @shared to ptr": "call ptr @simulated_shared()",
}
_lock = threading.Lock()  # there is one set of fibers


class KernelFault(Error):
    """A kernel did what would go wrong on a device."""

    cause = "kernel"


class _Machine:
    def __init__(self) -> None:
        self.host = find_target()
        self._stacks = mmap.mmap(-1, device.MOST_THREADS * fibers.STACK_BYTES, mmap.MAP_PRIVATE)
        self.state = np.zeros(fibers.STATE_BYTES // 8, np.int64)
        self.shared = np.zeros(device.SHARED_BYTES, np.uint8)
        functions = [routine.define(self.host) for routine in fibers.ROUTINES]
        code = Code([jit.compile_object(module_text(functions), self.host)], {})
        self._library = Library(code, [fn.name for fn in functions], {fibers.STATE: self.state.ctypes.data})
        self.exports = {fn.name: self._library[fn.name] for fn in functions}
        self.declarations = [fn.text().partition(" #0")[0].replace("define", "declare") for fn in functions]
        self.run = ctypes.PYFUNCTYPE(None)(self.exports[fibers.run_grid.routine.name])
        make = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(self.exports[fibers.make_fiber.routine.name])
        start = np.frombuffer(self._stacks, np.uint8).ctypes.data
        for number in range(device.MOST_THREADS):
            make(number, start + number * fibers.STACK_BYTES)


_machine = functools.cache(_Machine)


class _Entry(NamedTuple):
    kernel: DeviceKernel
    symbol: str
    parameters: int
    shared_bytes: int
    written: frozenset[int]


class Image(NamedTuple):
    """Kernels, compiled for the host."""

    code: bytes
    entries: list[_Entry]


class Simulated:
    def __init__(self, entry: _Entry, library: Library) -> None:
        self.kernel, symbol, self.parameters, self.shared_bytes, self.written = entry
        self.library, self.entry = library, library[symbol]

    def launch(self, arguments: Sequence[tuple[int, int]]) -> None:
        """Each argument is a host address and a size."""
        if len(arguments) < self.parameters:
            raise self._fault(f"takes {self.parameters} arguments, but was given {len(arguments)}")
        if not self.kernel.repeatable:
            self._run(arguments, backwards=True)
            return
        outputs = {number: arguments[number] for number in sorted(self.written)}
        before = [ctypes.string_at(*output) for output in outputs.values()]
        self._run(arguments, backwards=True)
        after = {number: ctypes.string_at(*output) for number, output in outputs.items()}
        for (address, size), contents in zip(outputs.values(), before, strict=True):
            ctypes.memmove(address, contents, size)
        self._run(arguments, backwards=False)
        for number, output in outputs.items():
            if ctypes.string_at(*output) != after[number]:
                raise self._fault(f"has a race: what it leaves in argument {number} depends on the order of threads")

    def _run(self, arguments: Sequence[tuple[int, int]], backwards: bool) -> None:
        with _lock:
            machine, words = _machine(), fibers.Launch.words
            table = np.array([(machine.shared.ctypes.data, self.shared_bytes), *arguments], np.int64).T.copy()
            addresses, sizes = (row.ctypes.data + 8 for row in table)
            shape = {"blocks": self.kernel.tasks, "threads": self.kernel.threads, "backwards": backwards}
            machine.state[: len(words)] = fibers.Launch.pack(
                entry=self.entry, arguments=addresses, sizes=sizes, **shape
            )
            machine.run()
            if not machine.state[words["fault"]]:
                return
            state = {name: int(machine.state[word]) for name, word in words.items()}
        if state["fault"] == fibers.DIVERGED:
            raise self._fault(
                f"deadlocks: the threads of block {state['block']} wait at different barriers or shuffles"
            )
        buffer = "shared memory" if state["buffer"] == device.SHARED else f"argument {state['buffer']}"
        problem = "misaligned" if state["fault"] == fibers.MISALIGNED else "out of range"
        culprit = f"thread {state['thread']} of block {state['block']}"
        raise self._fault(f"is {problem} at byte {state['offset']} of {buffer}, in {culprit}")

    def _fault(self, problem: str) -> KernelFault:
        return KernelFault(f"kernel {self.kernel.name} {problem}")


def build(kernels: Sequence[DeviceKernel], target: Target) -> Image:
    with _lock:
        machine = _machine()
    frames = [kernel.define(f"kernel{number}", target) for number, kernel in enumerate(kernels)]
    bodies = [frame.fn.text().partition("(")[2] for frame in frames]
    distinct = {body: frame.fn for body, frame in zip(bodies, frames, strict=True)}
    declared, code = device.definitions(list(distinct.values()))
    kept = [text for name, text in declared.items() if not name.startswith(("llvm.nvvm.", "shared", ROUND_TO_BF16))]
    entries = map(_entry, distinct.values())
    text = "\n".join([*machine.declarations, *kept, _for_host(code), *entries, "attributes #0 = { nounwind }"])
    image = jit.compile_object(f'target triple = "{machine.host.triple}"\n{text}\n', machine.host)
    return Image(
        image,
        [
            _Entry(
                kernel,
                f"enter_{distinct[body].name}",
                len(frame.fn.parameters),
                frame.shared_bytes,
                frozenset(map(int, _WRITTEN.findall(body))),
            )
            for kernel, frame, body in zip(kernels, frames, bodies, strict=True)
        ],
    )


def load(image: Image) -> list[Simulated]:
    with _lock:
        machine = _machine()
    library = Library(Code([image.code], {}), dict.fromkeys(x.symbol for x in image.entries), machine.exports)
    return [Simulated(entry, library) for entry in image.entries]


def _for_host(code: str) -> str:
    sites = itertools.count(2, 2)

    def waiting(call: re.Match[str]) -> str:
        stand_in, for_block = _WAITS[call[1]]
        return "call " + stand_in.format(site=next(sites) + for_block, arguments=call[2], last=call[2].split()[-1])

    code = _ACCESS.sub(r"call void @simulated_check(ptr \3, i64 \2, i64 \1)\n\g<0>", code)
    code = _WAIT.sub(waiting, _ATOMIC_ADD.sub(r"call float @simulated_add(\1) ;", code))
    for original, stand_in in _STAND_INS.items():
        code = code.replace(original, stand_in)
    return code


def _entry(kernel: Function) -> str:
    """A function that calls the kernel with the addresses in a table."""
    loads = (
        f"%at{n} = getelementptr ptr, ptr %table, i64 {n}\n%p{n} = load ptr, ptr %at{n}"
        for n in range(len(kernel.parameters))
    )
    call = f"call void @{kernel.name}({', '.join(map(str, kernel.parameters))})"
    return "\n".join([f"define void @enter_{kernel.name}(ptr %table) #0 {{", *loads, call, "ret void", "}"])
