"""`thunkwright.jax.jit` gives what `jax.jit` gives."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import thunkwright as tw
from thunkwright.jax import jit

X = np.arange(6, dtype=np.float32).reshape(2, 3)
LARGE = np.linspace(0, 1, 3000)
LARGE_ON_DEVICE = jnp.arange(3000)


def assert_same(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert isinstance(b, type(a)) and jax.typeof(a) == jax.typeof(b)
        if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        if a.dtype != jax.dtypes.float0:
            np.testing.assert_allclose(np.asarray(a).astype(complex), np.asarray(b).astype(complex), rtol=1e-6)


CASES = {
    "pytrees": (lambda p, *, k: {"y": (p["a"] + k, None), "z": [p["b"][0]]}, [{"a": X, "b": [X.T]}], {"k": 2.0}),
    "weak types": (lambda a, b, c, d: (a * 2, b + 1, ~c, d * d, a * jnp.ones(2, jnp.bfloat16)), [1.5, 3, True, 1j], {}),
    "wide arguments": (lambda a, b, c: (a + 1, b + 1, c), [np.ones(3), np.arange(3), np.float64(2)], {}),
    "constants": (lambda x: (x * LARGE + LARGE_ON_DEVICE, X + x, LARGE), [2.0], {}),
    "keys": (lambda key: (jax.random.split(key), jax.random.uniform(key, (3,))), [jax.random.key(0)], {}),
    "raw keys": (lambda key: jax.random.bits(key, (3,)), [jax.random.PRNGKey(1)], {}),
    "unused and repeated": (lambda a, b: (a, a, 7), [jnp.asarray(X), X], {}),
    "nothing": (lambda: None, [], {}),
    "one in a tuple": (lambda x: (x,), [X[:0]], {}),
    "narrow": (lambda a, b: (a * a, b), [jnp.ones(3, jnp.bfloat16), jnp.array([-3, 2, 1], jnp.int4)], {}),
    "integer tangents": (jax.grad(lambda x, n: (x * n).sum(), (0, 1), allow_int=True), [X, 3], {}),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_jax(case):
    fun, args, kwargs = CASES[case]
    assert_same(jit(fun)(*args, **kwargs), jax.jit(fun)(*args, **kwargs))


def test_closed_over_keys():
    keys = jax.random.split(jax.random.key(0), 300)
    assert_same(jit(lambda i: keys[i])(7), keys[7])


@pytest.fixture
def compiles(monkeypatch):
    modules, real = [], tw.compile
    monkeypatch.setattr("thunkwright.compiler.compile", lambda m, **options: modules.append(m) or real(m, **options))
    return modules


def test_one_compile_for_each_signature(compiles):
    double = jit(lambda x: x * 2)
    for _ in range(2):
        for same in [(X, X + 1, jnp.asarray(X), X.astype(np.float64)), (X.T,), (1.0, 2.0), (1,), (np.float32(1),)]:
            for x in same:
                assert_same(double(x), jnp.asarray(x) * 2)
    assert len(compiles) == 5


def test_threads_share_one_compile(compiles):
    double = jit(lambda x: x * 2)
    with ThreadPoolExecutor(4) as pool:
        assert list(map(int, pool.map(double, range(20)))) == list(range(0, 40, 2))
    assert len(compiles) == 1


def test_x64_is_part_of_the_signature():
    third = jit(lambda x: x / 3)
    assert third(np.ones(1)).dtype == np.float32
    with jax.enable_x64(True):
        assert third(np.ones(1)).item() == 1 / 3


@pytest.mark.parametrize(
    "roles", [{"static_argnums": 1}, {"static_argnames": "n"}, {"static_argnums": [1], "static_argnames": ["n"]}]
)
def test_static_arguments(roles):
    @jit(**roles)
    def repeat(x, n=1):
        return jnp.tile(x, int(n)) * n

    assert (repeat(1, 2).tolist(), repeat(1, n=3).tolist(), repeat(1).tolist()) == ([2, 2], [3, 3, 3], [1])
    assert repeat(1, 2.0).dtype == np.float32 and repeat.__name__ == "repeat"
    with pytest.raises(ValueError, match="hashable"):
        repeat(1, [2])


def test_methods():
    class Scaler:
        factor = 3

        @jit(static_argnums=0)
        def scale(self, x):
            return x * self.factor

    assert Scaler().scale(2) == 6


def test_other_transformations_trace_through():
    square = jit(lambda x: x * x)
    assert jax.grad(square)(3.0) == 6 and jax.jit(square)(3.0) == 9 and jit(lambda x: square(x) + 1)(3.0) == 10
    assert jax.vmap(square)(jnp.arange(3)).tolist() == [0, 1, 4]
    assert jax.grad(lambda x: jit(lambda: x * x)())(4.0) == 8


def test_donation_deletes_the_argument_and_harms_no_view_of_it():
    step = jit(lambda x, y: x.at[0].add(y[0]), donate_argnums=0)
    ones = np.ones(100_000, np.float32)
    first = step(ones, ones)
    view = np.asarray(first)
    second = step(first, ones)
    third = step(second, second)
    assert first.is_deleted() and (ones[0], view[0], third[0]) == (1, 2, 6)
    with pytest.raises(RuntimeError, match="deleted"):
        step(first, ones)


def test_a_donated_result_is_updated_in_place():
    step = jit(lambda x: x.at[0].add(1), donate_argnums=0, backend="cpu")
    state = step(jnp.zeros(100_000))
    address = state.unsafe_buffer_pointer()
    state = step(state)
    assert (state.unsafe_buffer_pointer(), state[0]) == (address, 2)


def test_errors():
    with pytest.raises(tw.Error, match="threads"):
        jit(lambda x: x, thread=1)
    with pytest.raises(TypeError):
        jit(lambda x: x)("text")
    with pytest.raises(tw.Error, match="callback"):
        jit(lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x))(X)
    counter = jax.new_ref(jnp.zeros(2))
    for fun, args in ((lambda: counter.__setitem__(0, 1.0), ()), (lambda ref: ref[...], (counter,))):
        with pytest.raises(tw.Error, match="mutable"):
            jit(fun)(*args)
