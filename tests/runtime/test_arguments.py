import pickle
import sys

import ml_dtypes
import numpy as np
import pytest
from support.programs import Sketch, elementwise, increment, shape

import thunkwright as tw
from thunkwright.ir import Shape
from thunkwright.thunks.tree import Copy

X = np.arange(8, dtype=np.float32)


@pytest.fixture(scope="module", params=["native", "stepping", "interpreter"])
def add_one(request):
    if request.param != "interpreter":
        return increment(guard_pages=request.param == "stepping")
    text = "ENTRY e { p0 = f32[8] parameter(0) c = f32[8] constant({1,1,1,1,1,1,1,1}) ROOT y = f32[8] add(p0, c) }"
    return tw.compile(text, "interpreter")


class OnlyDLPack:
    __dlpack__, __dlpack_device__ = X.__dlpack__, X.__dlpack_device__


@pytest.mark.parametrize(
    "argument",
    [
        X,
        np.repeat(X, 2)[::2],
        X[::-1].copy()[::-1],
        X.astype(">f4"),
        np.frombuffer(b"." + X.tobytes(), np.float32, offset=1),
        X.view(np.recarray),
        pickle.loads(pickle.dumps(X)),
        OnlyDLPack(),
    ],
    ids=["plain", "strided", "reversed", "swapped", "unaligned", "subclass", "unpickled", "dlpack"],
)
def test_any_form_of_the_right_values_will_do(add_one, argument):
    result = add_one(argument)
    assert type(result) is np.ndarray and result.flags.writeable
    np.testing.assert_array_equal(result, X + 1, strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), r"takes 1 argument, but was given 0: parameter 0 \(p0\), f32\[8\], is missing"),
        ((X, X), "takes 1 argument, but was given 2"),
        ((X[:7],), r"parameter 0 \(p0\) is f32\[8\], but was given f32\[7\]"),
        ((X.reshape(8, 1),), r"was given f32\[8,1\]"),
        ((X.astype(np.int32),), r"was given s32\[8\]"),
        ((np.float32(1),), r"was given f32\[\]"),
        ((np.array(["a"] * 8),), "was given <U1"),
        ((None,), "was given a NoneType"),
    ],
)
def test_wrong_arguments_name_the_parameter(add_one, arguments, message):
    with pytest.raises(tw.Error, match=message):
        add_one(*arguments)


def identity(of, **options):
    s = Sketch()
    x, y = s.parameter(of), s.buffer("result", of)
    return s.load([Copy(x, y)], y, **options)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("f32", 1.5), ("f32", 2), ("f32", np.float32(1.5)), ("f64", np.float64(0.1)), ("s8", -128), ("pred", True),
        ("pred", np.True_), ("c128", np.complex128(1 + 2j)), ("c64", 1j), ("bf16", ml_dtypes.bfloat16(3)),
        ("s4", -8), ("s64", np.longlong(7)), ("u64", 2**64 - 1),
    ],
)  # fmt: skip
def test_scalars(dtype, value):
    result = identity(shape(dtype))(value)
    assert (result.shape, result.dtype, result.item()) == ((), shape(dtype).dtype.numpy, value)


@pytest.mark.parametrize(
    ("dtype", "value"), [("s8", 128), ("s4", 8), ("s32", 1.0), ("f32", np.float64(1)), ("pred", 1)]
)
def test_scalars_are_never_narrowed_silently(dtype, value):
    with pytest.raises(tw.Error, match="parameter 0"):
        identity(shape(dtype))(value)


@pytest.mark.parametrize("guard_pages", [False, True])
def test_tuples_and_tokens(guard_pages):
    s, of, token = Sketch(), shape("f32", 8), shape("token")
    x, _, y = s.parameter(of), s.parameter(token), s.parameter(of)
    results = [s.buffer("result", leaf) for leaf in (of, token, of)]
    nested = Shape.tuple_of([of, Shape.tuple_of([token, of]), Shape.tuple_of([])])
    exe = s.load([Copy(y, results[0]), Copy(x, results[2])], results, [nested], nested, guard_pages=guard_pages)
    first, (returned_token, last), empty = exe((X, (None, -X), ()))
    np.testing.assert_array_equal([first, last], [-X, X])
    assert (returned_token.shape, empty) == ((0,), ())
    with pytest.raises(tw.Error, match=r"element 1 of element 1 of parameter 0 \(p0\) is f32\[8\]"):
        exe((X, (None, X[1:]), ()))
    with pytest.raises(tw.Error, match="was given a tuple of 1"):
        exe((X,))


@pytest.fixture(scope="module", params=[(), ("convert_to_command_buffers",)], ids=["native", "stepping"])
def scale_then_add(request):
    """x = 2 * x, and then x += y, in the memory of x."""
    s = Sketch()
    x, y = s.parameter(shape("f32", 8)), s.parameter(shape("f32", 8))
    thunks = [elementwise(lambda a: a * 2, [x], x), elementwise(lambda a, b: a + b, [x, y], x)]
    return s.load(thunks, x, donate=[0], disable_passes=request.param)


def test_a_donated_array_becomes_the_result(scale_then_add):
    both = np.concatenate([X, X])
    for x, y in ((both[:8], both[8:]), (both[8:], both[:8])):
        expected = 2 * x + y
        result = scale_then_add(x, y)
        assert np.shares_memory(result, x)
        np.testing.assert_array_equal(result, expected)


def test_donating_results_again_builds_no_chain_of_views(scale_then_add):
    first = x = np.zeros(8, np.float32)
    for _ in range(100):
        x = scale_then_add(x, X * 0)
    assert x.base is first or x.base.base is first


@pytest.mark.parametrize("trouble", ["same", "behind", "ahead", "read-only", "strided"])
def test_a_donated_array_that_cannot_be_written_is_copied(scale_then_add, trouble):
    store = np.arange(16, dtype=np.float32)
    x, y = {
        "same": (store[:8], store[:8]),
        "behind": (store[:8], store[7:15]),
        "ahead": (store[7:15], store[:8]),
        "read-only": (np.broadcast_to(store[:8], 8), X),
        "strided": (store[::2], X),
    }[trouble]
    np.testing.assert_array_equal(scale_then_add(x, y), 2 * x + y)
    np.testing.assert_array_equal(store, np.arange(16))


def test_calls_keep_no_references():
    exe, strided = increment(), np.repeat(X, 2)[::2]
    watched = X, strided, X.dtype
    before = list(map(sys.getrefcount, watched))
    for _ in range(100):
        exe(X), exe(strided)
    assert list(map(sys.getrefcount, watched)) == before


def test_run_replicated_takes_one_device(add_one):
    np.testing.assert_array_equal(add_one.run_replicated([(X,)]), [X + 1])
    with pytest.raises(tw.Error, match="1 device"):
        add_one.run_replicated([(X,), (X,)])
