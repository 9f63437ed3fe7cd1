"""Calls that return before they have run."""

import gc
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support.plugin import on_plugin
from support.programs import in_new_process

SIZE = 64


def _dawdle(x, turns):
    """`x`, after about 20 ns for each turn."""
    return jnp.where(jax.lax.fori_loop(0, turns, lambda _, y: jnp.cos(y), x[0] * 0.0) < 2, x, 0)


def never_short(function, **options):
    """A program is queued until it has proved short, and this one always takes a millisecond."""
    return jax.jit(lambda x, *others: function(_dawdle(x, 100_000), *others), **options)


slow_increment = never_short(lambda x: x + 1)
slow_increment_in_place = never_short(lambda x: x + 1, donate_argnums=0)
increment_in_place = jax.jit(lambda x: x + 1, donate_argnums=0)
add = jax.jit(jnp.add)
through_python = jax.jit(lambda x: jax.pure_callback(lambda x: x + 1, jax.typeof(x), x))


def zeros():
    return jax.device_put(np.zeros(SIZE, np.int32))


def endless(x):
    """A new program each time, so that it has never proved short."""
    return jax.jit(lambda x: _dawdle(x, 2**31 - 1))(x)


def assert_all(x, expected):
    np.testing.assert_array_equal(x, np.full(SIZE, expected))


@contextmanager
def interrupted():
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        yield


def becomes_idle():
    for _ in range(100):
        start = time.process_time()
        time.sleep(0.1)
        if time.process_time() - start < 0.005:
            return True
    return False


@on_plugin
def test_a_call_returns_before_its_result_and_is_cancelled_once_a_wait_for_it_is_given_up():
    x = zeros()
    result = add(slow_increment(endless(x)), x)
    assert not result.is_ready()
    with interrupted():
        result.block_until_ready()
    assert_all(slow_increment(x), 1)  # it does not wait behind them
    del result
    gc.collect()
    assert becomes_idle()


@pytest.mark.parametrize("waits", ["for each step", "for room in the queue"])
@on_plugin
def test_donated_state_survives_ctrl_c(waits):
    step, survived = jax.jit(lambda x: _dawdle(x, 1_000_000) + 1, donate_argnums=0), 0
    for _ in range(4):
        state = step(zeros()).block_until_ready()
        with interrupted():
            while True:
                state = step(state)
                if waits == "for each step":
                    state.block_until_ready()
        survived += not state.is_deleted() and np.asarray(state)[0] > 0
    assert survived >= 3  # the signal may still fall between a call and the assignment of its result


def _random_story(seed):
    """Each live array is paired with the number that all its elements have to be."""
    chance, live = random.Random(seed), [(zeros(), 0)]
    for _ in range(150):
        x, value = live[place := chance.randrange(len(live))]
        match chance.choice(["read", "donate", "donate", "add", "delete", "move", "view", "callback", "check"]):
            case "read":
                live.append((slow_increment(x), value + 1))
            case "donate":
                live[place] = chance.choice([slow_increment_in_place, increment_in_place])(x), value + 1
            case "add":
                y, other = chance.choice(live)
                live.append((add(x, y) % 1000, (value + other) % 1000))
            case "delete" if len(live) > 1:
                live.pop(place)[0].delete()
            case "move":
                there = jax.device_put(x, jax.devices()[chance.randrange(1, 4)])
                live.append((jax.device_put(slow_increment_in_place(there), jax.devices()[0]), value + 1))
            case "view":
                view, live[place] = np.asarray(x), (slow_increment_in_place(x), value + 1)
                assert_all(live[place][0] + 0, value + 1), assert_all(view, value)
            case "callback":
                live.append((through_python(x), value + 1))
            case _:
                assert_all(x + 0, value)
    for x, value in live:
        assert_all(x, value)
    return len(live)


@on_plugin
def test_threads_donate_delete_move_and_call_back_while_calls_are_queued():
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(_random_story, range(8)))


@on_plugin
def test_one_thread_consumes_what_another_has_queued():
    state, lock = [zeros()], threading.Lock()

    def advance(_):
        with lock:
            state[0] = slow_increment_in_place(state[0])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(advance, range(100)))
    assert_all(state[0], 100)


@on_plugin
def test_programs_on_several_devices_are_queued_too():
    x = jax.device_put(np.zeros(SIZE, np.int32), NamedSharding(Mesh(jax.devices(), ["i"]), PartitionSpec("i")))
    for _ in range(40):
        x = slow_increment_in_place(x)
    assert x.addressable_shards[0].data.unsafe_buffer_pointer()
    assert_all(x, 40)


@on_plugin
def test_a_numpy_argument_may_change_as_soon_as_the_call_returns():
    source, results = np.zeros(SIZE, np.int32), []
    for value in range(20):
        source[:] = value
        results.append(slow_increment(source))
    for value, result in enumerate(results):
        assert_all(result, value + 1)


def _script(body):
    prelude = "import jax, os, resource, threading\nfrom tests.jax.pjrt.test_early_returns import *\n"
    process = in_new_process(f"{prelude}{body}", JAX_PLATFORMS="thunkwright", THUNKWRIGHT_DEVICES="2")
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_an_error_surfaces_where_a_result_that_depends_on_it_is_read():
    output = _script("""
large = jax.jit(lambda x: jnp.arange(1 << 28) + x[0]).lower(zeros()).compile()
first = jax.jit(lambda x: x[:64] + 1).lower(jax.ShapeDtypeStruct((1 << 28,), np.int32)).compile()
slow_increment(zeros()).block_until_ready()
resource.setrlimit(resource.RLIMIT_AS, (int(open("/proc/self/statm").read().split()[0]) * 4096 + (1 << 29), -1))
result = first(large(slow_increment(zeros())))
with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
    result.block_until_ready()
print(np.asarray(slow_increment(zeros()))[0])
""")
    assert output == "1\n"


def test_a_forked_child_has_the_queued_results_and_can_queue_more():
    output = _script("""
others = []
(thread := threading.Thread(target=lambda: others.append(endless(zeros())))).start(), thread.join()
others[0].is_ready()
x = zeros()
for _ in range(20):
    x = slow_increment_in_place(x)
if os.fork() == 0:
    with pytest.raises(jax.errors.JaxRuntimeError, match="forked"):
        others[0].block_until_ready()
    print(np.asarray(slow_increment_in_place(x))[0], flush=True)
    os._exit(0)
print(os.wait()[1], np.asarray(x)[0])
""")
    assert output == "21\n0 20\n"


@pytest.mark.parametrize("devices", [1, 2])
def test_python_exits_cleanly_with_calls_queued(devices):
    output = _script(f"""
x = jax.device_put(np.zeros(SIZE, np.int32), NamedSharding(Mesh(jax.devices()[:{devices}], ["i"]), PartitionSpec("i")))
results = slow_increment(endless(x))
print(results.is_ready())
""")
    assert output == "False\n"
