"""What JAX emits, in each of its spellings, gives JAX's results."""

import numpy as np
import pytest

import thunkwright as tw

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax


def control_flow(x):
    looped = lax.fori_loop(0, x.argmax(), lambda i, total: total * 0.5 + x, x)
    return lax.cond(x.sum() > 0, lambda: looped, lambda: x), lax.scan(lambda c, row: (c + row, c), x[0], x)


def indexing(x):
    order = jnp.argsort(x[0])
    taken = jnp.take_along_axis(x, jnp.argsort(x), 1)
    return x[order], x.at[order].add(x), taken, lax.top_k(x, 2), jnp.pad(x, 1)[::2, ::-1], lax.approx_max_k(x, 2)


def windows(x):
    image = x[None, None]
    pool = jax.grad(lambda y: lax.reduce_window(y, -jnp.inf, lax.max, (2, 2), (1, 1), "SAME").sum())
    convolved = lax.conv_general_dilated(image, image[..., :2, :2], (2, 1), [(1, 0), (2, 1)], (1, 2), (2, 1))
    return convolved, pool(x), jnp.cumsum(x, 1), jnp.fft.rfft(x), lax.optimization_barrier((x, x.T))


def functions(x):
    y = abs(x) + 1
    special = lax.erf(x), lax.erfc(x), lax.lgamma(x), lax.digamma(y), lax.zeta(y + 1, y), lax.polygamma(y.round(), y)
    return (
        special,
        lax.atan(x),
        lax.atan(lax.complex(x, x.T)),
        jnp.square(x),
        jnp.sinh(x),
        lax.reduce_precision(x, 5, 4),
    )


def dots(x):
    return lax.dot(x, x, precision=lax.DotAlgorithmPreset.F32_F32_F32), jnp.dot(x, x, precision="highest")


def factorisations(x):
    return jnp.linalg.cholesky(x @ x.T + jnp.eye(4)), jnp.linalg.solve(x + 4 * jnp.eye(4), x)


def random_bits(x):
    return jax.random.bits(jax.random.fold_in(jax.random.key(1), x.argmax()), (3,))


def sharded(x):
    mesh, spec = jax.sharding.Mesh(jax.devices("cpu")[:1], ("x",)), jax.sharding.PartitionSpec
    x = lax.with_sharding_constraint(x, jax.sharding.NamedSharding(mesh, spec("x")))
    return jax.shard_map(lambda shard: lax.psum(shard, "x"), mesh=mesh, in_specs=spec("x"), out_specs=spec())(x)


@pytest.mark.parametrize(
    "function", [control_flow, indexing, windows, functions, dots, factorisations, random_bits, sharded]
)
def test_program(function):
    x = np.random.default_rng(0).standard_normal((4, 4), np.float32)
    lowered = jax.jit(function).lower(x)
    expected = jax.tree.leaves(lowered.compile()(x))
    generic = lowered.compiler_ir().operation.get_asm(print_generic_op_form=True, enable_debug_info=True)
    for text in (lowered.as_text(), lowered.as_text(debug_info=True), generic):
        module = tw.parse(text)
        pytest.importorskip("jaxlib._hlo").hlo_module_from_text(str(module))
        results = jax.tree.leaves(tw.compile(module, backend="interpreter")(x))
        for result, wanted in zip(results, expected, strict=True):
            assert result.dtype == wanted.dtype
            np.testing.assert_allclose(result, wanted, rtol=2e-5 * (result.dtype.kind in "fc"), atol=1e-6)
