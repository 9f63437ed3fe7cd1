"""The client calls the plugin at awkward times: as exceptions unwind, under its locks, and as Python exits."""

import gc
import itertools
import random
import signal
import sys
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.plugin import on_plugin
from support.programs import in_new_process

from thunkwright.jax.pjrt.loaded import LoadedProgram

increment = jax.jit(lambda x: x + 1)
_fresh_numbers = itertools.count(2)


def ones():
    return jax.device_put(np.ones(8, np.float32))


@contextmanager
def interrupted_after(seconds):
    """Python drops an exception in a finalizer, and JAX one while it inspects an executable. So it is sent again."""

    def send_again(*_):
        signal.setitimer(signal.ITIMER_REAL, 0.05)

    def interrupt(_, frame):
        if any(each.f_code.co_name.endswith("_from_executable") for each, _ in traceback.walk_stack(frame)):
            return send_again()
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    with mock.patch("sys.unraisablehook", send_again), pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield


@on_plugin
def test_arrays_and_executables_are_destroyed_while_an_exception_unwinds():
    x, zero = ones(), 0
    with pytest.raises(ZeroDivisionError):
        (increment(x), np.asarray(increment(x)), jax.jit(lambda x: x * 3).lower(x).compile(), 1 / zero)  # noqa: B018
    assert increment(x)[0] == 2


@on_plugin
def test_a_dropped_executable_frees_its_program():
    def programs():
        return weakref.WeakSet(x for x in gc.get_objects() if type(x) is LoadedProgram)

    x, before = ones(), programs()
    function = jax.jit(lambda x: x * 5)
    result, added = function(x), programs() - before
    assert len(added) == 1
    del function
    jax.clear_caches()
    gc.collect()
    assert not added and np.asarray(result)[0] == 5


@on_plugin
def test_threads_share_one_array():
    def use(x):
        return x.is_ready(), x.block_until_ready().shape, np.asarray(x)[0], np.asarray(increment(x))[0]

    arrays, interval = [increment(ones()) for _ in range(500)], sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            seen = list(pool.map(lambda _: {use(x) for x in arrays}, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert seen == [{(True, (8,), 2, 3)}] * 4


@on_plugin
def test_threads_compile_at_once():
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: jax.jit(lambda x: x * n)(ones()), range(2, 10))
        assert [np.asarray(result)[0] for result in results] == list(range(2, 10))


@on_plugin
def test_an_array_that_is_donated_during_a_call_that_reads_it_keeps_its_values():
    started, donated = threading.Event(), threading.Event()

    def pause():
        started.set()
        donated.wait()
        return np.float32(0)

    x, reader = ones(), jax.jit(lambda x: x + jax.pure_callback(pause, jax.ShapeDtypeStruct((), np.float32)))
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(reader, x)
        started.wait()
        written = jax.jit(lambda x: x + 7, donate_argnums=0)(x)
        donated.set()
        assert (np.asarray(reading.result())[0], np.asarray(written)[0]) == (1, 8)


@pytest.mark.parametrize("place", ["one device", "several devices", "between callbacks"])
@on_plugin
def test_ctrl_c_ends_an_endless_loop(place):
    def turn(x):
        if place == "between callbacks":
            jax.debug.callback(lambda: None)
        return jax.lax.pmean(x, "i") if place == "several devices" else x * x

    def spin(x):
        return jax.lax.while_loop(lambda x: x[0] > 0, lambda x: x * turn(x), x)

    function = jax.pmap(spin, "i") if place == "several devices" else jax.jit(spin)
    zeros = np.zeros((2, 8) if place == "several devices" else 8, np.float32)
    function(zeros).block_until_ready()
    with interrupted_after(0.05):
        function(zeros + 1).block_until_ready()
        pytest.fail("the interrupt was lost")
    assert not np.asarray(function(zeros)).any()
    jax.effects_barrier()


@pytest.mark.parametrize("devices", [1, 2])
@on_plugin
def test_the_exception_of_a_signals_handler_keeps_its_type(devices):
    def time_out(*_):
        raise TimeoutError

    spin = jax.pmap(lambda x: jax.lax.while_loop(lambda x: x > 0, jnp.cos, x))
    spin(np.zeros(devices)).block_until_ready()
    signal.signal(signal.SIGALRM, time_out)
    with pytest.raises(TimeoutError):
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        spin(np.ones(devices)).block_until_ready()


@on_plugin
def test_ctrl_c_at_any_moment_arrives_as_itself():
    """JAX's own Python is not safe against it, so this only aims at calls and compiles."""
    chance, x = random.Random(0), ones()
    increment(x)
    for _ in range(20):
        waiting = [jax.jit(lambda x: x * next(_fresh_numbers)).lower(x) for _ in range(2)]
        with interrupted_after(chance.uniform(0.001, 0.02)):
            while True:
                np.asarray(increment(jax.device_put(np.asarray(x))))
                if waiting:
                    waiting.pop().compile()
    assert np.asarray(jnp.sin(x * 0))[0] == 0


def test_python_exits_cleanly_with_all_kinds_of_things_alive():
    process = in_new_process(
        """
        import atexit, builtins
        atexit.register(lambda: print(np.asarray(f(x))[0]))
        import jax

        class Late:
            def __del__(self):
                self.x.delete()

        f, x = jax.jit(lambda x: x + 1), jax.device_put(np.ones(8, np.float32))
        builtins.kept = late = Late()
        late.x, late.view, late.itself = f(x), np.asarray(f(x)), late
        late.compiled = jax.jit(lambda x: x * 2).lower(x).compile()
        f(x), 1 / 0
        """,
        JAX_PLATFORMS="thunkwright",
    )
    assert (process.returncode, process.stdout) == (1, "2.0\n")
    assert process.stderr.endswith("ZeroDivisionError: division by zero\n"), process.stderr
