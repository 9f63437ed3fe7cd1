import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.checkers import check_buffers, check_schedule
from support.native import agrees, as_hlo, copies, whole_numbers

import thunkwright as tw
from thunkwright.thunks.tree import While

SIDE = 200  # large enough that loops stay in the driver


def planned(function, *arguments, donate=()):
    programs = []

    def keep(program, context):
        programs.append(program)
        return False

    executable = agrees(function, *arguments, donate=donate, thunk_passes=[keep], threads=2)
    check_schedule(executable.module)
    check_buffers(executable.module, programs[0], donate)
    return executable, programs[0]


def loop_copies(executable):
    loops = [thunk for thunk in executable.thunks.walk() if isinstance(thunk, While)]
    assert loops
    return [copy for loop in loops for copy in copies(loop) if copy.source.size >= SIDE * SIDE]


def swapping(x, y):
    return lax.fori_loop(0, 11, lambda i, s: (s[1], s[0], s[2] + s[0].T), (x, y, x))


def read_after_update(x, y):
    return x.at[3].set(y[0]), x.sum(0), x


def same_state_twice(x, y):
    return lax.while_loop(lambda s: s[0] < 10, lambda s: (s[0] + 1, s[1] + s[2], s[2] - y), (0, x, x))


def branching(x, y):
    return lax.cond(x[0, 0] != 99, lambda: (x.at[0].add(1), y, y), lambda: (y, x @ y, x))


def update_from_itself(x, y):
    z = x + y
    return lax.dynamic_update_slice(z, z[::-1][:60] * 2, (y[0, 0].astype(int) + 70, 0))


def gradient(x, y):
    return jax.grad(lambda w: (jnp.clip(jnp.clip(x @ w, -1, 1) @ w, -1, 1) * y).sum())(y)


@pytest.mark.parametrize("donate", [(), (0,), (0, 1)])
@pytest.mark.parametrize(
    "function", [swapping, read_after_update, same_state_twice, branching, update_from_itself, gradient]
)
def test_no_value_is_overwritten_while_it_is_needed(function, donate):
    planned(function, whole_numbers(SIDE, SIDE), whole_numbers(SIDE, SIDE, seed=1), donate=donate)


def test_the_checker_notices_buffers_that_overlap():
    x = whole_numbers(SIDE, SIDE)
    executable, program = planned(lambda x: (lambda a, b: a @ b)(*lax.optimization_barrier((x + 1, x.T * 2))), x)
    for thunk in program.root.walk():
        for where in (*thunk.reads, *thunk.writes):
            object.__setattr__(where, "offset", 0)
    with pytest.raises(AssertionError):
        check_buffers(executable.module, program)


def test_a_stencil_alternates_between_two_buffers():
    def smooth(u):
        return lax.fori_loop(0, 21, lambda _, u: jnp.maximum(jnp.roll(u, 1, 0), jnp.roll(u, -1, 1)) - 1, u)

    assert not loop_copies(planned(smooth, whole_numbers(SIDE, SIDE))[0])


def test_a_read_goes_before_the_update_that_would_force_a_copy():
    def run(x):
        def step(i, state):
            x, total = state
            return x.at[i].set(1.0), total + x.T

        return lax.fori_loop(0, 12, step, (x, jnp.zeros_like(x)))

    assert not loop_copies(planned(run, whole_numbers(SIDE, SIDE))[0])


def test_a_donated_argument_becomes_the_result():
    x = whole_numbers(SIDE, SIDE)
    expected = x.copy()
    expected[5] += 1
    executable = tw.compile(as_hlo(lambda x: x.at[5].add(1), x), donate=[0])
    result = executable(x)
    assert np.shares_memory(result, x) and not copies(executable.thunks)
    np.testing.assert_array_equal(result, expected)


def test_a_chain_reuses_its_scratch():
    def chain(x):
        for _ in range(20):
            x = lax.optimization_barrier(x.T + 1)
        return x

    x = whole_numbers(SIDE, SIDE)
    assert planned(chain, x)[0].temp_bytes <= 2 * x.nbytes


def test_a_conditional_updates_in_place():
    def run(x):
        def step(i, state):
            x, total = state
            x = lax.cond(i % 3 == 0, lambda x: x.at[i].add(1.0), lambda x: x, x)
            return x, total + x.T

        return lax.fori_loop(0, 12, step, (x, jnp.zeros_like(x)))

    assert not loop_copies(planned(run, whole_numbers(SIDE, SIDE))[0])
