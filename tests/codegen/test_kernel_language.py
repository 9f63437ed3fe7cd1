import ctypes
import dataclasses

import numpy as np
import pytest

from thunkwright.codegen.function import Function
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.native import jit
from thunkwright.codegen.values import ADDRESS, select
from thunkwright.ir import dtypes
from thunkwright.target import find_target


def run(body, *arrays):
    fn = Function("test", [ADDRESS] * len(arrays), find_target())
    body(fn, *(Pointer(p, dtypes.from_numpy(a.dtype)) for p, a in zip(fn.parameters, arrays, strict=True)))
    library = jit.load([fn])
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arrays))(library["test"])(*(a.ctypes.data for a in arrays))
    return fn


@pytest.mark.parametrize("dtype", [np.float32, np.complex128, np.bool_, np.int8])
def test_masked_copy_leaves_the_other_lanes(dtype):
    def body(fn, x, y):
        mask = fn.vector(dtypes.S32, range(8)) < 5
        y.store(x.load(8, mask), mask)

    x, y = np.arange(1, 6).astype(dtype), np.zeros(8, dtype)
    run(body, x, y)
    np.testing.assert_array_equal(y, [*x, 0, 0, 0])


def test_loops_carry_variables_and_gather_from_tables():
    def body(fn, x, y):
        total = fn.variable(fn.constant(dtypes.F32, 0, 4))
        order = fn.table(np.array([3, 2, 1, 0], np.int32)).load(4)
        with fn.loop(0, 12, 4) as i:
            row = (x + i)[order]
            total.set(total.get() + select(row > 2, row, 0))
        y.store(total.get())

    y = np.zeros(4, np.float32)
    run(body, np.arange(12, dtype=np.float32), y)
    np.testing.assert_array_equal(y, [21, 16, 14, 12])


def test_invariant_work_is_hoisted_and_shared():
    def body(fn, x, y):
        x = x.frozen()
        with fn.loop(0, 3) as i:
            y[i] = x[0] * 2 + x[0] * 2

    y = np.zeros(3)
    text = run(body, np.array([1.5]), y).text()
    assert y.tolist() == [6, 6, 6]
    assert text.count("fmul") == 1
    assert text.index("fmul") < text.index("phi")


def test_a_branch_that_saves_work_keeps_it():
    def body(fn, x, y):
        x = x.frozen()
        with fn.loop(0, 3) as i, fn.only_when(i > 0):
            y[i] = x[i] / (x[0] * 2)

    y = np.zeros(3)
    text = run(body, np.array([1.0, 4.0, 6.0]), y).text()
    assert y.tolist() == [0, 2, 3]
    assert text.index("fmul") < text.index("phi") < text.index("label %when") < text.index("fdiv")


def test_a_feature_that_the_machine_hides_is_not_implied_by_its_name():
    host = find_target()
    if "avx2" not in host.features:
        pytest.skip("this machine has no wide vectors to hide")
    text = "define <16 x float> @f(<16 x float> %x) {\n%y = fadd <16 x float> %x, %x\nret <16 x float> %y\n}"
    hiding = dataclasses.replace(host, features=find_target("x86-64-v2").features | {"64bit", "sse"})
    assert b"vaddps" in jit.compile_object(text, host, assembly=True)
    assert b"vaddps" not in jit.compile_object(text, hiding, assembly=True)
