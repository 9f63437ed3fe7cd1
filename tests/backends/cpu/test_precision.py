"""The precision that a program asks for, and Winograd's convolution under `fast_math`."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from support.native import agrees, as_hlo, whole_numbers
from support.plugin import on_plugin

import thunkwright as tw
from thunkwright.target import find_target

X, Y = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
EXACT = X.astype(np.float64) @ Y


def rounded_product(dtype):
    return X.astype(dtype).astype(np.float64) @ Y.astype(dtype).astype(np.float64)


@pytest.mark.parametrize("backend", ["cpu", "interpreter"])
@pytest.mark.parametrize(
    ("asked", "option", "expected"),
    [
        ("", "float32", EXACT),
        ("", "bfloat16", rounded_product(ml_dtypes.bfloat16)),
        (", operand_precision={highest,highest}", "bfloat16", EXACT),
        (", algorithm=dot_bf16_bf16_f32", "float32", rounded_product(ml_dtypes.bfloat16)),
        (", algorithm=dot_f16_f16_f32", "float32", rounded_product(np.float16)),
        (", algorithm=dot_bf16_bf16_f32_x3", "bfloat16", EXACT),
    ],
)
def test_operands_are_rounded_only_as_asked(backend, asked, option, expected):
    text = f"""ENTRY main {{
      x = f32[64,64] parameter(0)
      y = f32[64,64] parameter(1)
      ROOT z = f32[64,64] dot(x, y), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}{asked}
    }}"""
    np.testing.assert_allclose(tw.compile(text, backend, matmul_precision=option)(X, Y), expected, atol=2e-5)


@on_plugin
def test_jax_s_default_precision_holds_only_while_it_is_set():
    allowed = rounded_product(ml_dtypes.bfloat16) if find_target().has_bf16_dots else EXACT
    for product in jnp.dot, jax.jit(lambda x, y: x @ y):
        np.testing.assert_allclose(product(X, Y), EXACT, atol=2e-5)
        jax.config.update("jax_default_matmul_precision", "bfloat16")
        try:
            np.testing.assert_allclose(product(X, Y), allowed, atol=2e-5)
            np.testing.assert_allclose(jnp.dot(X, Y, precision="highest"), EXACT, atol=2e-5)
        finally:
            jax.config.update("jax_default_matmul_precision", None)
        np.testing.assert_allclose(product(X, Y), EXACT, atol=2e-5)
        np.testing.assert_allclose(jnp.dot(X, Y, precision=lax.Precision.DEFAULT), EXACT, atol=2e-5)


@pytest.mark.parametrize("padding", ["SAME", "VALID", [(2, 0), (-1, 3)]])
def test_winograd_needs_fast_math(padding):
    convolve = functools.partial(lax.conv_general_dilated, window_strides=(1, 1), padding=padding)

    def with_gradient(x, kernel):
        y, back = jax.vjp(lambda x: convolve(x, kernel), x)
        return y, back(jnp.sign(y))

    def convolutions(executable):
        return sum(x.op.opcode == "convolution" for x in executable.module.instructions())

    x, kernel = whole_numbers(2, 48, 17, 14), whole_numbers(50, 48, 3, 3)
    assert convolutions(agrees(with_gradient, x, kernel, fast_math=True)) == 0
    assert convolutions(tw.compile(as_hlo(with_gradient, x, kernel))) == 2
