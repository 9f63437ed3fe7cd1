"""Concatenations of many pieces, and stacks along the last dimension, against the interpreter."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from support.native import agrees, as_hlo, launches, whole_numbers

from thunkwright import compiler
from thunkwright.target import find_target, runs_here

CPUS = [cpu for cpu in ("host", "x86-64-v3") if runs_here(find_target(cpu))]


def pieces(dims, dtype=np.float32):
    return [whole_numbers(*own, dtype=dtype, seed=seed) for seed, own in enumerate(dims)]


def is_copied(executable):
    return any("concatenate" in launch.kernel.name for launch in launches(executable))


@pytest.mark.parametrize("dtype", [np.bool_, np.float32, np.complex128])
@pytest.mark.parametrize("rows", [1, 45])
def test_pieces_of_every_width(rows, dtype):
    operands = pieces([(rows, width) for width in (*range(20), 31, 32, 64, 127, 128, 5000)], dtype)
    assert is_copied(agrees(lambda *xs: jnp.concatenate(xs, 1), *operands, threads=3, guard_pages=True))


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.bfloat16, np.float32, np.complex64])
def test_columns_are_transposed(dtype, cpu):
    operands = pieces([(3, 1001)] * 21, dtype)
    assert is_copied(agrees(lambda *xs: jnp.stack(xs, -1), *operands, threads=3, cpu=cpu, guard_pages=True))


def test_small_computed_pieces_share_their_kernels():
    executable = agrees(lambda x: jnp.concatenate([x[k : k + 2] * x[k] for k in range(260)]), whole_numbers(300))
    assert is_copied(executable)
    assert len(launches(executable)) < 20


def test_the_code_does_not_grow_with_the_pieces():
    def lines(count):
        text = as_hlo(lambda *xs: jnp.stack(xs), *pieces([(200,)] * count))
        return compiler.emit(text, "llvm", threads=1).count("\n")

    assert lines(20) == lines(300)


@pytest.mark.parametrize("reduce", [jnp.sum, jnp.max])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_reduction_of_a_stack_copies_nothing(reduce, axis):
    operands = pieces([(150,)] * 19, np.float32)
    assert not is_copied(agrees(lambda *xs: reduce(jnp.stack(xs, axis), axis, initial=2), *operands))


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("columns", [2, 3, 7, 16])
def test_a_few_computed_columns_are_one_loop(columns, cpu):
    def stack(x, y):
        return jnp.stack([x * (k + 2) + y for k in range(columns)], -1)

    operands = pieces([(5, 203)] * 2)
    agrees(stack, *operands, threads=3, cpu=cpu, guard_pages=True)
    assert compiler.emit(as_hlo(stack, *operands), "loops", threads=1).count("for i0") == 1


def test_another_back_end_can_take_the_optimised_module():
    operands = pieces([(130,)] * 17)
    executable = agrees(lambda *xs: jnp.stack(xs), *operands)
    assert is_copied(executable)
    agrees(str(executable.module), *operands, backend="cuda-sim")
