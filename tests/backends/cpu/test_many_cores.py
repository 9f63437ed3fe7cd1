"""What is only done for many threads: kernels side by side, loops in parts, and shared scatters and prefixes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.native import agrees, as_hlo, whole_numbers
from support.programs import in_new_process

import thunkwright as tw
from fuzz.overlaps import check_overlaps
from fuzz.plans import arbitrary_plans
from thunkwright.thunks.tree import Launch, Parts, SideBySide


def checked(function, *arguments, threads=16, **options):
    executable = agrees(function, *arguments, threads=threads, **options)
    check_overlaps(executable.module, executable.thunks, arguments)
    return executable


def all_of(kind, executable):
    return [thunk for thunk in executable.thunks.walk() if isinstance(thunk, kind)]


def integers(*dims, seed=0):
    return np.random.default_rng(seed).integers(-9, 9, dims, dtype=np.int32)


def two_chains(x, y):
    return (x @ x.T).sum(0)[:, None] * x, jnp.sort((y.T @ y).max(0)[None] + y)


@pytest.mark.parametrize("threads", [3, 16, 64])
def test_independent_kernels_share_launches(threads):
    arguments = whole_numbers(200, 200), whole_numbers(200, 200)
    assert all_of(SideBySide, checked(two_chains, *arguments, threads=threads, donate=(1,)))


def test_a_users_thunk_pass_sees_plain_thunks():
    arguments = whole_numbers(200, 200), whole_numbers(200, 200)
    assert not all_of(SideBySide, checked(two_chains, *arguments, thunk_passes=[lambda program, context: False]))


def test_the_checker_sees_members_that_share_memory():
    executable = checked(two_chains, whole_numbers(200, 200), whole_numbers(200, 200))
    first, second = [x for x in all_of(SideBySide, executable)[0].members.thunks if isinstance(x, Launch)][:2]
    second.inputs.append(dataclasses.replace(first.outputs[0], offset=first.outputs[0].offset + 4))
    with pytest.raises(AssertionError, match="beside"):
        check_overlaps(executable.module, executable.thunks, ())


# Loops on integers, which wrap, so that every result is exact. Each takes xs[turns, rows, width] and w[width, width].


def recurrence(xs, w):
    return lax.scan(lambda h, x: (y := (h @ w) // 7 + x, y), xs[0], xs)


def with_a_sum_across_rows(xs, w):
    def step(state, x):
        h, total, least = state
        h = (h @ w) // 7 + x
        return (h, total + x.T @ h, jnp.minimum(least, h.min(0))), None

    return lax.scan(step, (xs[0], w, w[0]), xs)[0]


def nested_with_positions_and_a_count(xs, w):
    def step(state):
        count, h = state
        h = lax.fori_loop(0, 6, lambda i, h: (h @ w) // 5 + jnp.arange(len(h))[:, None] * i, h)
        return count + w[0, 0] ** 2 + 1, jnp.sort(h, 1) + xs[count % len(xs)]

    return lax.while_loop(lambda state: state[0] < 300, step, (0, xs[0]))


def rows_last_with_lookups(xs, w):
    def step(h, x):
        looked_up = jax.vmap(lambda row, i: row.at[i].add(row[i // 2] + w[0, i]), (1, 0), 1)(h, abs(x[:, 0]))
        return w @ looked_up // 3 + jnp.roll(x.T, 1, 0), h[::-1][:3]

    return lax.scan(step, xs[0].T, xs)


def rows_that_meet(xs, w):
    return lax.scan(lambda h, x: ((h @ w) // 7 + x - h.sum(0), None), xs[0], xs)[0]


def rows_that_shift(xs, w):
    return lax.scan(lambda h, x: (jnp.roll(h @ w, 1, 0) // 7 + x, None), xs[0], xs)[0]


LOOPS = {
    recurrence: 1,
    with_a_sum_across_rows: 2,
    nested_with_positions_and_a_count: 1,
    rows_last_with_lookups: 1,
    rows_that_meet: 0,
    rows_that_shift: 0,
}


@pytest.mark.parametrize("function", LOOPS)
def test_each_core_takes_its_own_rows_where_those_are_independent(function):
    executable = checked(function, integers(40, 48, 64), integers(64, 64), donate=(0,))
    assert len(all_of(Parts, executable)) == LOOPS[function]


@pytest.mark.parametrize("seed", range(12))
def test_any_division_of_rows_is_right(seed):
    function, rows, threads = list(LOOPS)[seed % 4], (6, 7, 20)[seed % 3], (3, 5, 64)[seed // 4]
    with arbitrary_plans(seed):
        executable = checked(function, integers(9, rows, 12), integers(12, 12), threads=threads, guard_pages=True)
    assert all_of(Parts, executable)


def test_parts_do_not_each_keep_a_large_array_that_has_no_rows():
    def also_stacks_weights(xs, w):
        return lax.scan(lambda h, x: ((h @ w) // 7 + x, w.T), xs[0], xs)

    xs, w = integers(40, 48, 64), integers(64, 64)
    executable = checked(also_stacks_weights, xs, w)
    assert all_of(Parts, executable)
    assert executable.temp_bytes < len(xs) * w.nbytes


def test_one_thread_keeps_its_loops_whole():
    assert not all_of(Parts, checked(recurrence, integers(40, 48, 64), integers(64, 64), threads=1))


def test_a_module_with_parts_compiles_again():
    arguments = integers(40, 48, 64), integers(64, 64)
    first = checked(recurrence, *arguments)
    for threads in 2, 5:
        np.testing.assert_equal(tw.compile(str(first.module), threads=threads)(*arguments), first(*arguments))


def test_the_checker_sees_parts_that_depend_on_each_other():
    arguments = integers(40, 48, 64), integers(64, 64)
    executable = checked(recurrence, *arguments)
    [parts] = all_of(Parts, executable)
    parts.count += 1  # the last two are then clamped to the same rows
    parts.scratch.allocation.size *= 2
    with pytest.raises(AssertionError, match="write one element|another part's scratch"):
        check_overlaps(executable.module, executable.thunks, arguments)


def test_ctrl_c_stops_parts_that_never_end():
    def endless(h, w, turns):
        return lax.while_loop(lambda s: s[0] != turns, lambda s: (s[0] + 2, jnp.tanh(s[1] @ w)), (0, h))[1]

    text = as_hlo(endless, np.ones((64, 64), np.float32), np.ones((64, 64), np.float32), np.int32(0))
    process = in_new_process(f"""
        import os, signal, threading, thunkwright
        exe, x = thunkwright.compile({text!r}, threads=8), np.ones((64, 64), np.float32)
        try:
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
            exe(x, x, 1)
        except KeyboardInterrupt:
            print("Parts" in str(exe.thunks), np.sum(exe(x, x, 4)))
    """)
    assert process.stdout == "True 4096.0\n", process.stderr


@pytest.mark.parametrize("window", [(), (5,), (2, 16)])
@pytest.mark.parametrize("method", ["add", "set"])
def test_a_scatter_is_shared_by_destination_and_keeps_its_order(method, window):
    places = np.random.default_rng(0).integers(-30_000, 30_000, 20_011, dtype=np.int32)  # some meet, some miss
    arguments = whole_numbers(20_000, *window), places, whole_numbers(len(places), *window)
    executable = checked(
        lambda x, i, new: getattr(x.at[i], method)(new, mode="drop"), *arguments, threads=7, guard_pages=True
    )
    assert [launch.kernel.tasks for launch in all_of(Launch, executable) if launch.kernel.name == "scatter"] == [7]


@pytest.mark.parametrize("bins", [4096, 4099])
def test_partial_results_of_any_size_are_joined_by_many_threads(bins):
    places = np.random.default_rng(0).integers(0, bins, 1 << 20, dtype=np.int32)
    executable = checked(lambda i: jnp.zeros(bins, jnp.int32).at[i].add(1), places)
    assert all_of(Launch, executable)[-1].kernel.tasks >= 16


@pytest.mark.parametrize(("dims", "axis"), [((200_003,), 0), ((2, 1 << 17), 1), ((50_000, 3), 0)])
@pytest.mark.parametrize("prefix", [lax.cumsum, lax.cummax])
def test_a_long_prefix_is_shared(prefix, dims, axis):
    x = integers(*dims)
    executable = tw.compile(as_hlo(lambda x: prefix(x, axis), x), threads=16)
    expected = (np.add if prefix is lax.cumsum else np.maximum).accumulate(x, axis)
    np.testing.assert_array_equal(jax.tree.leaves(executable(x))[0], expected)
    assert max(launch.kernel.tasks for launch in all_of(Launch, executable) if "prefix" in launch.kernel.name) > 3


def test_a_brief_kernel_stays_on_the_core_that_keeps_writing_its_operand():
    def steps(stages, chain):
        def step(number, state):
            stages, chain = state
            total = (stages * stages - stages).max(0) % 5
            chain = lax.fori_loop(0, 5000, lambda _, x: (3 * x + 1) % 7, chain + total[0, 0])
            return stages.at[number % len(stages)].set(total + chain), chain

        return lax.fori_loop(0, 5, step, (stages, chain))

    arguments = whole_numbers(14, 64, 64), np.float32(1)
    executable = checked(steps, *arguments, threads=2)
    assert {launch.kernel.tasks for launch in all_of(Launch, executable)} == {1}
