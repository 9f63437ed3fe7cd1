import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from support.native import agrees, as_hlo, launches, whole_numbers

import thunkwright as tw


def two_layers(x, first, second):
    return (x @ first.T) % 3 @ second.T


def arguments(dtype=np.float32):
    return [whole_numbers(*dims, dtype=dtype) for dims in ((50, 72), (150, 72), (70, 150))]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16, np.int8, np.complex64])
def test_bound_arguments_give_what_passed_ones_do(dtype):
    x, first, second = arguments(dtype)
    text = as_hlo(lambda x, first, second: (x @ first.T)[:, ::-1] @ second.T, x, first, second)
    np.testing.assert_array_equal(tw.compile(text, bind={1: first, 2: second})(x), tw.compile(text)(x, first, second))


def test_bound_weights_are_packed_outside_the_call_and_counted():
    x, first, second = arguments()
    executable = tw.compile(as_hlo(two_layers, x, first, second), bind={1: first, 2: second})
    assert not [x for x in executable.module.instructions() if x.op.opcode == "copy"]
    assert executable.temp_bytes >= first.nbytes + second.nbytes


@pytest.mark.parametrize("backend", ["cpu", "interpreter", "cuda-sim"])
def test_a_bound_argument_is_a_copy(backend):
    x, first, second = arguments()
    expected = two_layers(x, first, second)
    executable = tw.compile(as_hlo(two_layers, x, first, second), backend, bind={1: first})
    first[:] = 0
    np.testing.assert_array_equal(executable(x, second), expected)


def test_bound_weights_come_back_from_the_disk_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("THUNKWRIGHT_CACHE", str(tmp_path))
    x, first, second = arguments()
    text = as_hlo(two_layers, x, first, second)
    for scale in 1, -1:
        executable = tw.compile(text, bind={1: first, 2: scale * second})
        np.testing.assert_array_equal(executable(x), two_layers(x, first, scale * second))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bind": [1]}, "dict from parameter numbers"),
        ({"bind": {3: 0}}, "has only 3"),
        ({"bind": {1: np.zeros(3)}}, r"parameter 1 .* is f32\[150,72\]"),
        ({"bind": {1: arguments()[1]}, "donate": (1,)}, "both bound and donated"),
    ],
)
def test_wrong_bindings_are_named(options, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(as_hlo(two_layers, *arguments()), **options)


def test_a_call_must_leave_out_what_is_bound():
    x, first, second = arguments()
    with pytest.raises(tw.Error, match="takes 2 arguments, but was given 3"):
        tw.compile(as_hlo(two_layers, x, first, second), bind={1: first})(x, first, second)


def test_weights_that_are_not_bound_are_read_in_every_call():
    x, first, second = arguments()
    executable = tw.compile(as_hlo(two_layers, x, first, second), weights=(1, 2))
    for _ in range(2):
        np.testing.assert_array_equal(executable(x, first, second), two_layers(x, first, second))
        second *= -1


def test_constant_weights_are_packed_while_compiling():
    kernel = whole_numbers(70, 24, 3, 3)
    executable = agrees(lambda x: lax.conv(x, jnp.asarray(kernel), (2, 2), "VALID"), whole_numbers(2, 24, 9, 9))
    assert not [x for x in executable.module.instructions() if x.op.opcode == "copy"]
    assert len(launches(executable)) == 1
