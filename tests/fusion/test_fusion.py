import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.native import agrees, as_hlo, launches, whole_numbers

import thunkwright as tw
from thunkwright import compiler
from thunkwright.thunks.tree import While


def attention(q, k, v):
    return jax.nn.softmax(jnp.einsum("hqd,hkd->hqk", q, k) / 16) @ v


def all_pairs(x):
    gap = x[:, None] - x
    return (gap * (gap * gap).sum(-1, keepdims=True)).sum(1)


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_softmax_is_one_kernel_with_no_large_intermediate(threads):
    x = whole_numbers(1009, 523)
    executable = agrees(jax.nn.softmax, x, tolerance=1e-6, threads=threads)
    [launch] = launches(executable)
    assert launch.kernel.tasks >= threads
    assert executable.temp_bytes < threads * x.nbytes / 8


def test_attention_never_stores_its_scores():
    q = whole_numbers(3, 701, 24)
    assert agrees(attention, q, q, q, tolerance=1e-5, threads=2).temp_bytes < 3 * 701 * 701 * 4 / 4


def test_all_pairs_sums_never_store_the_pairs():
    assert agrees(all_pairs, whole_numbers(1201, 3), threads=2).temp_bytes < 1201 * 1201 * 4 / 4


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_column_sums_share_a_kernel_with_row_work(threads):
    def both(x):
        centred = x - x.max(1, keepdims=True)
        return centred, centred.sum(0), (centred * x).min(0)

    agrees(both, whole_numbers(3001, 130), threads=threads)


def test_siblings_are_one_loop():
    def step(p, g):
        m = p * 0.5 + g * g
        return m, p - jnp.sqrt(jnp.abs(m)), m * m

    assert len(launches(agrees(step, whole_numbers(70, 33), whole_numbers(70, 33, seed=1)))) == 1


def test_small_work_wakes_no_thread():
    x = whole_numbers(20, 20)
    assert {launch.kernel.tasks for launch in launches(agrees(lambda x: (x @ x).sum(0), x, threads=16))} == {1}


def test_a_loop_over_small_arrays_is_one_kernel():
    def run(a, xs):
        def step(state, x):
            state = lax.cond(x > 0, lambda s: jnp.clip(a @ s + x, -9, 9), lambda s: s[::-1], state)
            return state, state.sum()

        return lax.scan(step, a[0], xs)

    executable = agrees(run, whole_numbers(5, 5), whole_numbers(300))
    assert not any(isinstance(thunk, While) for thunk in executable.thunks.walk())


def test_equal_layers_share_their_kernels():
    def layers(x, w):
        for _ in range(6):
            x = lax.optimization_barrier(jnp.clip(x @ w, -2, 2))
        return x

    found = launches(agrees(layers, whole_numbers(40, 40), whole_numbers(40, 40, seed=1)))
    assert len(found) == 6 and len({launch.kernel for launch in found}) == 1


@pytest.mark.parametrize("threads", [1, 4])
def test_a_scatter_add_takes_its_updates_as_they_are_made(threads):
    def messages(x, w, senders, receivers):
        return jax.ops.segment_sum(jnp.maximum(x[senders] @ w, 0), receivers, 300)

    senders, receivers = np.random.default_rng(0).integers(-5, 305, (2, 40_000), np.int32)
    executable = agrees(messages, whole_numbers(300, 20), whole_numbers(20, 20), senders, receivers, threads=threads)
    assert executable.temp_bytes < 40_000 * 20 * 4 / 2


def test_a_fused_module_still_verifies_interprets_and_prints():
    q = whole_numbers(2, 300, 24)
    text = as_hlo(attention, q, q, q)
    executable = tw.compile(text)
    again = tw.compile(str(executable.module), backend="interpreter")
    np.testing.assert_allclose(again(q, q, q), executable(q, q, q), atol=1e-5)
    assert "matmul i" in compiler.emit(text, "loops")


def test_a_long_chain_of_choices_needs_no_deep_recursion():
    def shifts(x):
        for step in range(300):
            x = jnp.pad(x[1:], (0, 1), constant_values=step) + 1
        return x

    agrees(shifts, whole_numbers(400))


@pytest.mark.parametrize("chosen", [False, True])
def test_a_choice_for_all_elements_skips_a_costly_function(chosen):
    def maybe(x, flag):
        return jnp.where(flag, jnp.exp(x) * 2, x)

    arguments = whole_numbers(37, 50), np.array(chosen)
    agrees(maybe, *arguments, tolerance=1e-6)
    assert " if 0 <= " in compiler.emit(as_hlo(maybe, *arguments), "loops")
