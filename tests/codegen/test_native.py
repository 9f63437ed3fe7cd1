import ctypes

import numpy as np
import pytest
from support.programs import Sketch, elementwise, in_new_process, increment, shape

import thunkwright as tw
from thunkwright.codegen.function import Function, Routine
from thunkwright.codegen.native import jit, symbols
from thunkwright.ir.dtypes import S64
from thunkwright.runtime import host
from thunkwright.runtime.core.language import Procedure
from thunkwright.target import find_target, runs_here

WORD = shape("s64")


def apply(formula):
    s = Sketch()
    x, y = s.parameter(WORD), s.buffer("result", WORD)
    return s.load([elementwise(formula, [x], y)], y)


def test_kernels_with_equal_text_are_compiled_once():
    s = Sketch()
    x = s.parameter(WORD)
    launches = [elementwise(lambda a, n=n: a + n, [x], x) for n in (1, 2, 1, 2, 3)]
    kernels = jit.KernelSet([launch.kernel for launch in launches], find_target())
    assert len(list(kernels.define())) == 3
    assert [kernels.symbols.index(symbol) for symbol in kernels.symbols] == [0, 1, 0, 1, 4]


def test_many_kernels_are_split_over_objects_and_all_found():
    s = Sketch()
    x, y = s.parameter(WORD), s.buffer("result", WORD)
    thunks = [elementwise(lambda a, n=n: a + n, [y if n else x], y) for n in range(100)]
    assert s.load(thunks, y)(7) == 7 + sum(range(100))


def test_compiling_works_while_the_interpreter_shuts_down():
    process = in_new_process("""
        import atexit
        atexit.register(lambda: print(increment()(np.ones(8, np.float32)).sum()))
    """)
    assert process.stdout == "16.0\n", process.stderr


def test_routines_are_built_once_and_may_call_each_other():
    built = []

    def routine(name, formula):
        def build(fn):
            built.append(name)
            fn.leave(formula(fn.parameters[0]))

        return lambda x: x.fn.call(x.fn.use(Routine(name, (S64,), build, S64)), S64, x)

    square = routine("test_square", lambda x: x * x)
    fourth = routine("test_fourth", lambda x: square(square(x)))
    eighth = routine("test_eighth", lambda x: fourth(square(x)))
    assert [apply(formula)(2) for formula in (fourth, eighth, square, eighth)] == [16, 256, 4, 256]
    assert sorted(built) == ["test_eighth", "test_fourth", "test_square"]


def test_provided_symbols_are_resolved_by_name():
    negate = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(lambda x: -x)
    symbols.provide("test_provided_", {"test_provided_negate": ctypes.cast(negate, ctypes.c_void_p).value}.get)
    assert apply(lambda x: x.fn.call("test_provided_negate", S64, x))(5) == -5


def test_code_for_another_machine_compiles_but_does_not_run():
    cpu = "x86-64-v2" if runs_here(find_target("neoverse-n1")) else "neoverse-n1"
    with pytest.raises(tw.Error, match=f"compiled for {cpu}"):
        increment(cpu=cpu)(np.zeros(8, np.float32))


@pytest.mark.parametrize(("cpu", "machine"), [("neoverse-n1", 183), ("x86-64-v2", 62)])
def test_the_runtime_compiles_for_each_architecture(cpu, machine):
    user = Function("user", [], find_target(cpu))
    for procedure in host.EXPORTS:
        user.use(procedure.routine)
    assert {image[18] for image in jit.build([user], user.target).objects} == {machine}  # ELF's e_machine


def test_code_does_not_depend_on_what_was_built_before():
    first, second = (Procedure(lambda fn: 1, "first_of_two"), Procedure(lambda fn: 2, "second_of_two"))
    users = [Function(name, [], find_target()) for name in ("uses_both", "uses_one")]
    first(users[0]), second(users[0]), second(users[1])
    jit.build(users[:1], users[0].target)
    assert not any(b"first_of_two" in image for image in jit.build(users[1:], users[1].target).objects)
