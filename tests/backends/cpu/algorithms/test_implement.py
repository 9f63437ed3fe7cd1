import numpy as np
import pytest
from support.library import launcher, module_of, target_for

from thunkwright.backends.cpu import algorithms
from thunkwright.backends.cpu.algorithms.rng import implement_rng_state
from thunkwright.codegen.function import module_text
from thunkwright.codegen.native import jit
from thunkwright.ir import Shape, define, dtypes, ops
from thunkwright.target import find_target

LESS = define("less", [Shape(dtypes.F32)] * 2, lambda b, x, y: b.add(ops.Compare("LT"), x, y))


def implement(op, length, target):
    return algorithms.implement(module_of(lambda b, x: b.add(op, x), np.zeros(length, np.float32)).entry.root, target)


def test_random_counter_carries_into_its_high_word():
    result, counter = np.zeros(2, np.uint64), np.array([2**64 - 6, 3], np.uint64)
    launcher(implement_rng_state(16, lambda frame: frame.fn.index(0)), target_for(), [result, counter])()
    assert (result.tolist(), counter.tolist()) == ([2**64 - 6, 3], [10, 4])


@pytest.mark.parametrize("op", [ops.Sort((0,), LESS), ops.TopK(3), ops.Fft("RFFT", (1000,))], ids=lambda op: op.opcode)
def test_small_work_wakes_no_thread(op):
    assert [kernel.tasks for kernel in implement(op, 1000, find_target(threads=64)).kernels] == [1]


@pytest.mark.parametrize("op", [ops.Sort((0,), LESS), ops.TopK(3), ops.Fft("RFFT", (10**6,))], ids=lambda op: op.opcode)
def test_one_long_row_compiles_for_many_arm_cores(op):
    target = find_target("neoverse-n1", threads=4)
    kernels = implement(op, 10**6, target).kernels
    assert kernels[0].tasks >= 4
    functions = [kernel.define(f"kernel{n}", target).fn for n, kernel in enumerate(kernels)]
    routines = {name: routine for fn in functions for name, routine in fn.routines.items()}
    functions += [routine.define(target) for routine in routines.values()]
    assert jit.compile_object(module_text(functions), target)
