import ctypes
import math

import numpy as np
import pytest

import thunkwright as tw

pytestmark = pytest.mark.parametrize("backend", ["interpreter", "cpu"])

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def program(target, result="f32[2,3]", config="{}"):
    return f"""ENTRY main {{
      x = f32[2,3] parameter(0)
      ROOT y = {result} custom-call(x), custom_call_target="{target}", backend_config={config}
    }}"""


def test_a_python_function_may_write_its_operands(backend):
    def scale(x, factor):
        x *= factor
        return x, np.int32(x.size)

    tw.register_custom_call("scale", scale)
    x = X.copy()
    scaled, size = tw.compile(program("scale", "(f32[2,3], s32[])", "{factor = 2.5 : f32}"), backend=backend)(x)
    np.testing.assert_array_equal(scaled, X * 2.5)
    np.testing.assert_array_equal(x, X)
    assert size == 6


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ('{a = -3 : i64, b = true, "c d" = "caf\\C3\\A9"}', {"a": -3, "b": True, "c d": "café"}),
        ("{a = 0x7F800000 : f32, b = 1.5e-03 : f64}", {"a": math.inf, "b": 0.0015}),
        ("{a = array<i64: 1, 2>, b = array<f32>, c = {d = [1, 2]}}", {"a": [1, 2], "b": [], "c": {"d": [1, 2]}}),
        ("{a = dense<[1, 2]> : tensor<2xui8>, b = dense<7> : tensor<2xi32>}", {"a": [1, 2], "b": [7, 7]}),
        ('"{a = \\"x\\"}"', {"a": "x"}),
        ('"\\001raw"', {"backend_config": b"\x01raw"}),
    ],
)
def test_attributes_arrive_as_keywords(config, expected, backend):
    seen = {}
    tw.register_custom_call("record", lambda x, **attributes: seen.update(attributes) or x)
    tw.compile(program("record", config=config), backend=backend)(X)
    np.testing.assert_equal(seen, expected)


def test_tokens_and_tuples_are_flattened_away(backend):
    tw.register_custom_call("sum", lambda a, b: a + b)
    text = """ENTRY main {
      x = f32[2,3] parameter(0)
      t = token[] after-all()
      pair = (f32[2,3], f32[2,3]) tuple(x, x)
      y = (token[], f32[2,3]) custom-call(t, pair), custom_call_target="sum", custom_call_has_side_effect=true
      ROOT z = f32[2,3] get-tuple-element(y), index=1
    }"""
    np.testing.assert_array_equal(tw.compile(text, backend=backend)(X), X + X)


def test_a_native_function_gets_buffers_shapes_and_config(backend):
    floats = ctypes.POINTER(ctypes.POINTER(ctypes.c_float))

    @ctypes.CFUNCTYPE(None, floats, floats, ctypes.POINTER(ctypes.c_int64), ctypes.c_char_p)
    def row_sums(operands, results, shapes, config):
        _, rows, columns = shapes[:3]
        for row in range(rows):
            results[0][row] = sum(operands[0][row * columns : (row + 1) * columns]) + float(config)

    tw.register_custom_call("row sums @%", row_sums)
    assert tw.compile(program("row sums @%", "f32[2]", '"0.5"'), backend=backend)(X).tolist() == [3.5, 12.5]


def test_an_unknown_target_fails_to_compile(backend):
    with pytest.raises(tw.Error, match=r"(?s):3:.*unknown target 'nobody_home'"):
        tw.compile(program("nobody_home"), backend=backend)


def test_a_wrong_result_is_an_error(backend):
    tw.register_custom_call("widen", lambda x: x.astype(np.float64))
    with pytest.raises(tw.Error, match=r"returned \(float64\[2, 3\]\), not \(float32\[2, 3\]\)"):
        tw.compile(program("widen"), backend=backend)(X)


def test_an_exception_reaches_the_caller(backend):
    tw.register_custom_call("fail", lambda x: 1 // 0)
    with pytest.raises(ZeroDivisionError):
        tw.compile(program("fail"), backend=backend)(X)


@pytest.mark.parametrize("function", [0, None, "sin", True, ctypes.CFUNCTYPE(None)()])
def test_only_functions_can_be_registered(function, backend):
    with pytest.raises(tw.Error, match="cannot be"):
        tw.register_custom_call("bad", function)
