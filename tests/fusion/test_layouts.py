import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support.native import agrees, as_hlo, whole_numbers

from thunkwright.compiler import emit

NHWC = ("NHWC", "HWIO", "NHWC")


def last_dimensions(executable, dims):
    """Of the arrays of this shape that kernels store."""
    stored = (x.shape for thunk in executable.thunks.walk() for x in thunk.writes)
    fused = (x.shape for x in executable.module.instructions())
    return {shape.layout.minor_to_major[0] for shape in (*stored, *fused) if shape.dims == dims and shape.layout}


def turned(v, axis):
    for _ in range(3):
        v = jnp.clip(jnp.cross(v, axis) + v * (v * axis).sum(-1, keepdims=True), -5, 5)
    return v


def test_a_batch_of_short_vectors_lies_batch_last():
    v, axis = whole_numbers(200, 3), whole_numbers(200, 3, seed=1)
    assert last_dimensions(agrees(turned, v, axis), (200, 3)) == {0}


@pytest.mark.parametrize("threads", [1, 3])
def test_a_loop_carries_its_state_batch_last(threads):
    def orbit(v, axis):
        return lax.fori_loop(0, 40, lambda _, v: jnp.clip(jnp.cross(v, axis), -5, 5), v)

    executable = agrees(orbit, whole_numbers(333, 3), whole_numbers(333, 3, seed=1), threads=threads)
    [loop] = [x for x in executable.module.instructions() if x.op.opcode == "while"]
    assert {x.layout.minor_to_major for x in loop.shape.elements if x.rank == 2} == {(0, 1)}


def test_updates_in_place_keep_the_layout_of_the_state():
    def fill(m, v):
        def step(i, m):
            return (
                m.at[:, i % 3].set(jnp.sign(jnp.cross(m[:, (i + 1) % 3], v))).at[:, jnp.array([2, 0]), 1].add(v[:, :2])
            )

        return lax.fori_loop(0, 20, step, m)

    agrees(fill, whole_numbers(100, 3, 3), whole_numbers(100, 3))


def test_long_rows_stay_as_they_are():
    assert not last_dimensions(agrees(jax.nn.softmax, whole_numbers(64, 128), tolerance=1e-6), (64, 128))


def test_channels_first_layers_pass_their_images_channels_last():
    def network(x, *kernels):
        x = lax.conv(x, kernels[0], (1, 1), "SAME") % 3
        for kernel in kernels[1:]:
            x = jnp.maximum(x + lax.conv(x, kernel, (1, 1), "SAME"), 0) % 3
        return x.sum((2, 3))

    kernels = whole_numbers(32, 3, 3, 3), *(whole_numbers(32, 32, 1, 1, seed=seed) for seed in range(3))
    assert last_dimensions(agrees(network, whole_numbers(2, 3, 9, 9), *kernels), (2, 32, 9, 9)) == {1}


def test_rows_that_are_split_and_woven_together_again_stay_as_they_are():
    gradient = jax.grad(lambda x: (jnp.cumprod(2 * x - 1, 1) ** 2).sum())
    assert not last_dimensions(agrees(gradient, whole_numbers(4096, 64) % 2), (4096, 32))


def test_the_image_of_two_convolutions_keeps_its_channels_last():
    def loss(image, filters):
        return (lax.conv_general_dilated(image, filters, (1, 1), "SAME", None, None, NHWC) ** 2).sum()

    executable = agrees(jax.grad(loss, 1), jnp.sign(whole_numbers(1, 24, 24, 8)), jnp.sign(whole_numbers(3, 3, 8, 16)))
    assert not last_dimensions(executable, (1, 26, 26, 8))


def test_a_scatter_runs_along_the_batch_that_lies_last():
    def step(v, labels):
        mixed = jax.nn.dot_product_attention(*[v.reshape(100, 8, 1, 8)] * 3).reshape(100, 64)
        return jnp.tanh(mixed + jax.ops.segment_sum(mixed, labels, 3)[labels] / 100)

    def run(v, labels):
        return lax.fori_loop(0, 8, lambda _, v: jax.vmap(step, (0, None))(v, labels), v)

    arguments = whole_numbers(16, 100, 64) / 9, jnp.arange(100) % 3
    agrees(run, *arguments, tolerance=1e-4, threads=1)
    loops = emit(as_hlo(run, *arguments), "loops", threads=1, cpu="x86-64-v4").splitlines()
    store = next(number for number, line in enumerate(loops) if " if %" in line)
    assert next(line for line in reversed(loops[:store]) if " for " in line).split()[1] == "i1"


def test_a_sum_of_everything_runs_along_the_batch_that_lies_last():
    def centred(v, axis):
        v = turned(v, axis)
        return (v - v.sum()).max(1)

    arguments = whole_numbers(5000, 3), whole_numbers(5000, 3, seed=1)
    assert last_dimensions(agrees(centred, *arguments, threads=1), (5000, 3)) == {0}
    assert "alloca <8 x float>" in emit(as_hlo(centred, *arguments), "llvm", threads=1, cpu="x86-64-v3")


def test_an_image_that_is_normalised_by_groups_keeps_its_channels_last():
    def loss(x, scale):
        groups = x.reshape(*x.shape[:3], 8, -1)
        return jnp.sum(jax.nn.standardize(groups, (1, 2, 4)).reshape(x.shape) ** 3 * scale)

    text = as_hlo(jax.grad(loss, (0, 1)), whole_numbers(10, 40, 40, 96), whole_numbers(96))
    assert "f32[10,40,40,96]{" not in emit(text, "thunks", cpu="x86-64-v4")


def test_nested_loops_lay_out_what_they_only_read_once():
    def orbits(v, axis):
        def orbit(_, v):
            return -lax.fori_loop(0, 40, lambda _, v: jnp.clip(jnp.cross(v, axis), -5, 5), v)

        return lax.fori_loop(0, 30, lambda i, v: turned(orbit(i, v), axis), v)

    executable = agrees(orbits, whole_numbers(333, 3), whole_numbers(333, 3, seed=1), threads=1)
    bodies = [x.op.body for x in executable.module.instructions() if x.op.opcode == "while"]
    kernels = [x for body in bodies for x in body.instructions if x.op.opcode == "fusion"]
    assert not [x for x in kernels if x.name.startswith("copy") and x.shape == x.operands[0].shape]
