"""One object file with a program's kernels and constants, the driver, the thread pool and a C entry point."""

import re
from collections.abc import Iterable, Sequence

import llvmlite.binding as llvm
import numpy as np

from thunkwright.codegen.function import Function, module_text
from thunkwright.codegen.native import jit
from thunkwright.codegen.native.linker import Code
from thunkwright.codegen.values import ADDRESS, Value, intrinsic
from thunkwright.errors import UnsupportedError
from thunkwright.ir import Module
from thunkwright.ir.dtypes import S32, S64
from thunkwright.options import Options
from thunkwright.runtime.core import blocks, driver, entry, parking, pool, processor, system
from thunkwright.runtime.core.driver import Command, DriverState, Opcode
from thunkwright.runtime.core.entry import CallPlan
from thunkwright.runtime.core.language import WORD, Field, Procedure, Struct, call, leave_if, memory
from thunkwright.runtime.direct import lay_out_call
from thunkwright.runtime.image import Image, build_image
from thunkwright.runtime.linked import lay_out
from thunkwright.systems import this_architecture
from thunkwright.target import Target
from thunkwright.thunks.tree import Program
from thunkwright.tools.export import features, refusals
from thunkwright.tools.export.header import Status

_SPARE_BLOCKS = 4  # of scratch, which stay for later calls
_DEFINITION = re.compile(r"^define (?P<signature>.*? @(?P<name>[^(]+)\(.*\) #0)", re.MULTILINE)


class _Machine(Struct):
    """What the first call finds out."""

    once = Field()  # a pthread_once_t
    is_supported = Field(at=2 * WORD)
    cores = Field()


def _global(fn: Function, name: str) -> Value:
    return Value(fn, ADDRESS, 1, f"@{name}").to(S64)


@Procedure
def forget_threads(fn: Function) -> None:
    call(fn, "memset", _global(fn, pool.POOL_SYMBOL), 0, pool.POOL_BYTES)
    call(fn, "memset", _global(fn, parking.TABLE_SYMBOL), 0, parking.TABLE_BYTES)
    blocks.recover_from_fork(fn)


@Procedure
def start_up(fn: Function) -> None:
    machine = _Machine(_global(fn, "export.machine"))
    machine.is_supported, machine.cores = features.is_supported(fn), system.allowed_cores(fn)
    heap = blocks.Heap(_global(fn, blocks.HEAP_SYMBOL))
    heap.most_idle = (CallPlan(_global(fn, "export.plan")).scratch_bytes + system.PAGE) * _SPARE_BLOCKS
    call(fn, "pthread_atfork", 0, 0, forget_threads.address(fn))


@Procedure
def run_exported(fn: Function, arguments: Value, results: Value) -> int:
    plan = CallPlan(_global(fn, "export.plan"))
    scratch = blocks.acquire(fn, plan.scratch_bytes)
    leave_if(scratch.eq(0), Status.OUT_OF_MEMORY.value)
    call(fn, "memset", scratch, 0, DriverState.size)
    run, leaves = DriverState(scratch), memory(scratch + entry.LEAVES_OFFSET)
    with fn.loop(0, plan.parameter_count) as number:
        leaves[number] = memory(arguments)[number]
    with fn.loop(0, plan.result_count) as number:
        leaves[plan.parameter_count + number] = memory(results)[number]
    entry.prepare_run(fn, plan.address, scratch)
    run.threads = intrinsic("smin", plan.threads, _Machine(_global(fn, "export.machine")).cores)
    driver.drive(fn, scratch, plan.commands)
    blocks.release(fn, scratch)
    return Status.OK.value


_never_stop = Procedure(lambda fn, run: 0, "poll")  # in place of the driver's, which asks Python about signals


def _entry_point(name: str, target: Target) -> Function:
    fn = Function(name, [S64, S64], target, S32)
    machine = _Machine(_global(fn, "export.machine"))
    call(fn, "pthread_once", machine.address, start_up.address(fn))
    with fn.when(machine.is_supported.eq(0)):
        fn.leave(fn.constant(S32, Status.UNSUPPORTED_CPU.value))
    fn.leave(run_exported(fn, *fn.parameters).to(S32))
    return fn


def build_object(module: Module, program: Program, target: Target, options: Options, name: str) -> tuple[bytes, int]:
    """An object whose only global symbol is the function `name`, and the scratch that a call of it takes."""
    if target.architecture == "x86_64":
        if this_architecture() != "x86_64":  # llvmlite only has the assembler of its own machine
            raise UnsupportedError(f"a library for {target.cpu} can only be exported on an x86-64 machine")
        llvm.initialize_native_asmparser()
    kernels: list[Function] = []

    def gather(functions: Iterable[Function], *_: object) -> Code:
        kernels.extend(functions)
        return Code([], {})

    image = build_image(program, target, build=gather)
    refusals.check_thunks(module, program, kernels, target)

    front, poll = _entry_point(name, target), _never_stop.routine
    front.use(driver.copy_part.routine)
    functions = [fn for fn, _ in jit.with_routines([front, poll.define(target), *kernels], lambda x: x == poll.name)]
    data, scratch_bytes = _data(image, target, processor.float_mode(target, options.flush_subnormals))
    functions[-1].globals |= data  # the last word on a symbol counts
    unchecked = (name, start_up.routine.name, forget_threads.routine.name)  # these run on any processor

    def declared(found: re.Match[str]) -> str:
        attributes = features.BASELINE[target.architecture] if found["name"] in unchecked else ""
        return f"define {'internal ' * (found['name'] != name)}{found['signature']} {attributes}"

    return jit.compile_object(_DEFINITION.sub(declared, module_text(functions)), target), scratch_bytes


def _data(image: Image, target: Target, float_mode: int) -> tuple[dict[str, str], int]:
    """The definition of each global, and the size of a call's scratch block."""
    offsets, size = lay_out(image, ("constant", "state"))
    constants = np.zeros(size, np.uint8)
    for index, contents in image.contents.items():
        constants[offsets[index] :][: contents.size] = contents
    slots, layout = lay_out_call(image, offsets)

    commands = image.commands.tolist()
    kernels, column = [*image.symbols, driver.copy_part.routine.name], Command.words["kernel"]
    for command in commands:
        if command[Command.words["opcode"]] in (Opcode.CALL, Opcode.LAUNCH):
            command[column] = kernels[command[column]]  # COPY_KERNEL picks the last
    counts = {"parameter_count": len(image.parameters), "result_count": len(image.results)}
    plan: list[int | str] = [*CallPlan.pack(float_mode=float_mode, **counts, **layout)]
    for field in "commands", "slots", "constants":
        plan[CallPlan.words[field]] = f"export.{field}"

    escaped = "\\" * bool(size) + constants.tobytes().hex("\\")
    values = {
        "export.plan": _words(plan),
        "export.commands": _words([word for command in commands for word in command]),
        "export.slots": _words(slots.ravel().tolist()),
        "export.constants": f'{"global" if "state" in image.kinds else "constant"} [{size} x i8] c"{escaped}"',
        "export.machine": _words(_Machine.pack(once=target.system.once_signature), "global"),
        parking.TABLE_SYMBOL: _zeros(parking.TABLE_BYTES),
        pool.POOL_SYMBOL: _zeros(pool.POOL_BYTES),
        blocks.HEAP_SYMBOL: _zeros(blocks.HEAP_BYTES),
    }
    return {name: f"@{name} = internal {value}, align 128" for name, value in values.items()}, layout["scratch_bytes"]


def _words(words: Sequence[int | str], kind: str = "constant") -> str:
    """A name stands for its address."""
    items = (f"i64 ptrtoint (ptr @{word} to i64)" if isinstance(word, str) else f"i64 {word}" for word in words)
    return f"{kind} [{len(words)} x i64] [{', '.join(items)}]"


def _zeros(size: int) -> str:
    return f"global [{-(-size // WORD)} x i64] zeroinitializer"
