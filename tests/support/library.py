"""Running the library's kernels on their own, with a guard page after every buffer."""

import ctypes
import mmap

import numpy as np
import pytest

from thunkwright import interpreter
from thunkwright.backends.cpu import algorithms
from thunkwright.codegen.native import jit
from thunkwright.ir import Module, Shape, define, dtypes, verify
from thunkwright.target import find_target, runs_here

X86 = ["x86-64-v4", "x86-64-v3"]
_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


def target_for(cpu="host", threads=1):
    target = find_target(cpu, threads)
    if not runs_here(target):
        pytest.skip(f"this machine cannot run {cpu} code")
    return target


def guarded(shape):
    """An array of junk that ends where its memory does."""
    size = -(-(shape.bytes + 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    memory[:size] = 0xFF
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    return memory[size - shape.bytes : size].view(shape.dtype.numpy).reshape(shape.dims)


def shape_of(array):
    return Shape(dtypes.from_numpy(array.dtype), array.shape)


def module_of(body, *arrays):
    """The module whose root is `body(builder, *parameters)`."""
    return Module("test", define("main", [shape_of(x) for x in arrays], body))


def launcher(implementation, target, buffers):
    """A function that runs the kernels on `buffers`. Tasks run backwards, since no order is promised."""
    frames = [kernel.define(f"kernel{n}", target) for n, kernel in enumerate(implementation.kernels)]
    code = jit.load([frame.fn for frame in frames])
    workspace = guarded(Shape(dtypes.U8, (-(-implementation.workspace_bytes // 64) * 64,)))
    local = guarded(Shape(dtypes.U8, (max(frame.local_bytes for frame in frames),)))
    addresses = np.array([x.ctypes.data for x in (*buffers, workspace)], np.uint64)

    def launch(_keep=(buffers, workspace)):
        for n, kernel in enumerate(implementation.kernels):
            function, arguments = _KERNEL(code[f"kernel{n}"]), addresses.ctypes.data
            for task in reversed(range(kernel.tasks)):
                function(arguments, task, local.ctypes.data, None)

    return launch


def run(module, arrays, target):
    """Prepare `module`, then run the library's ops natively and all others in the interpreter."""
    module = module.clone()
    algorithms.prepare_algorithms.rewrite(module.entry)
    verify(module)
    values = dict(zip(module.entry.parameters, arrays, strict=True))
    for instr in module.entry.instructions:
        operands = [values[x] for x in instr.operands]
        if isinstance(instr.op, algorithms.HANDLES):
            inputs = [guarded(x.shape) for x in instr.operands]
            for copy, operand in zip(inputs, operands, strict=True):
                copy[...] = operand
            results = [guarded(shape) for _, shape in instr.shape.leaves()]
            launcher(algorithms.implement(instr, target), target, inputs + results)()
            values[instr] = tuple(results) if instr.shape.is_tuple else results[0]
        elif instr not in values:
            values[instr] = interpreter.evaluate_instr(instr, operands)
    return values[module.entry.root]
