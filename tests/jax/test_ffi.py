"""Handlers that are registered for the CPU with `jax.ffi`."""

import contextlib
import ctypes
import functools
import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from support import handlers
from support.handlers import INITIALIZE, INSTANTIATE, Failed, dims, elements, register
from support.plugin import DEVICES, on_plugin

import thunkwright as tw

CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
INTEGER = jax.ShapeDtypeStruct((), np.int32)
NOT_FOUND, ABORTED = 5, 10


def add_steps(frame):
    """Adds `step` times its place in memory to each element."""
    [operand], [result], step = frame.operands, frame.results, frame.scalar(0)
    if step < 0:
        frame.fail(b"the step is negative", ABORTED)
    if not dims(operand) == dims(result) == list(CUBE.shape):
        frame.fail(b"the dimensions are not the logical ones", ABORTED)
    elements(result)[:] = elements(operand) + step * np.arange(CUBE.size)


def _adding_steps(step=100, **form):
    return functools.partial(jax.ffi.ffi_call(register(add_steps), jax.typeof(CUBE), **form), step=np.float32(step))


@pytest.mark.parametrize("operand_order", [(0, 1, 2), (1, 2, 0)])
@pytest.mark.parametrize("result_order", [(0, 1, 2), (1, 2, 0), (2, 1, 0)])
@on_plugin
def test_a_handler_gets_its_layouts_and_attributes(operand_order, result_order):
    aliases = {0: 0} if operand_order == result_order else {}
    call = _adding_steps(input_layouts=[operand_order], output_layouts=result_order, input_output_aliases=aliases)
    memory = CUBE.transpose(operand_order).ravel() + 100 * np.arange(CUBE.size)
    np.testing.assert_array_equal(np.asarray(call(CUBE)).transpose(result_order).ravel(), memory)


@on_plugin
def test_buffers_are_not_copied_unless_an_alias_would_destroy_one():
    seen = []

    def double(frame):
        seen.append((frame.operands[0][3], frame.results[0][3]))
        elements(frame.results[0])[:] = 2 * elements(frame.operands[0])

    plain = jax.ffi.ffi_call(register(double), jax.typeof(CUBE))
    aliased = jax.ffi.ffi_call(register(double), jax.typeof(CUBE), input_output_aliases={0: 0})
    x = jnp.array(CUBE)
    address = x.unsafe_buffer_pointer()
    y = plain(x).block_until_ready()
    assert seen.pop() == (address, y.unsafe_buffer_pointer())
    y = aliased(x).block_until_ready()
    assert seen.pop() == (y.unsafe_buffer_pointer(),) * 2
    np.testing.assert_array_equal(y, 2 * CUBE)
    y = jax.jit(lambda x: jax.lax.fori_loop(0, 3, lambda _, y: aliased(y), x), donate_argnums=0)(x)
    np.testing.assert_array_equal(y, 8 * CUBE)
    assert seen == [(address, address)] * 3


@on_plugin
def test_an_error_keeps_its_message_and_code_and_ends_the_run():
    later = []
    note = jax.ffi.ffi_call(register(later.append), jax.typeof(CUBE))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"ABORTED: .*add_steps_\d+ failed: the step is negative"):
        jax.jit(lambda x: note(_adding_steps(-1)(x)))(CUBE).block_until_ready()
    assert not later


@on_plugin
def test_what_we_do_not_offer_is_an_error():
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"UNIMPLEMENTED: .*no streams"):
        jax.ffi.ffi_call(register(lambda frame: frame.ask("stream", frame.context, 0)), INTEGER)().block_until_ready()
    with pytest.raises(jax.errors.JaxRuntimeError, match="cannot be given an array of s4"):
        jax.ffi.ffi_call(register(add_steps), INTEGER)(jnp.zeros(2, jnp.int4))
    with pytest.raises(jax.errors.JaxRuntimeError, match="uses the other API"):
        jax.ffi.ffi_call(register(add_steps), INTEGER, custom_call_api_version=2)()


@pytest.mark.parametrize("fails", [False, True])
@on_plugin
def test_a_future_is_awaited_while_tasks_run_on_other_threads(fails):
    threads, count = [], ctypes.c_int64()

    def in_background(frame):
        future, finished = frame.give_future(), threading.Semaphore(0)

        def task(number):
            threads.append(threading.get_ident())
            elements(frame.results[0])[number] = number + 1
            finished.release()
            return 0

        def finish():
            if not fails:
                return frame.ask("succeed", future)
            try:
                frame.fail(b"too late", NOT_FOUND)
            except Failed as failure:
                frame.ask("fail", future, *failure.args)

        frame.ask("count_threads", frame.context, ctypes.addressof(count))
        in_background.task = function = handlers.C_FUNCTION(task)
        for number in range(20):
            frame.ask("schedule", frame.context, ctypes.cast(function, ctypes.c_void_p).value, number)
        assert all(finished.acquire() for _ in range(20))  # a handler may wait for its tasks
        threads.append(threading.get_ident())
        threading.Timer(0.01, finish).start()

    call = jax.ffi.ffi_call(register(in_background), jax.ShapeDtypeStruct((20,), np.int32))
    with (
        pytest.raises(jax.errors.JaxRuntimeError, match=r"NOT_FOUND: .*too late") if fails else contextlib.nullcontext()
    ):
        assert call().tolist() == list(range(1, 21))
    assert threads[-1] not in threads[:-1]
    assert 1 <= len(set(threads[:-1])) <= count.value


@on_plugin
def test_the_calls_of_one_run_share_its_id():
    def run_id(frame):
        elements(frame.results[0])[0] = frame.ask("run_id", frame.context, 0)[1]

    first, second = (jax.ffi.ffi_call(register(run_id), INTEGER) for _ in range(2))
    both = jax.jit(lambda: jnp.stack([first(), second()]))
    (a, b), (c, d) = both().tolist(), both().tolist()
    assert a == b != c == d


@on_plugin
def test_each_device_knows_its_place():
    def place(frame):
        ordinal = np.int64(frame.ask("device_ordinal", frame.context, 0)[1:]).view(np.int32)[0]
        grid = np.int64(frame.ask("place_in_grid", frame.context, 0, 0)[1:]).view(np.int32)
        elements(frame.results[0])[:] = ordinal, *grid

    call = jax.ffi.ffi_call(register(place), jax.ShapeDtypeStruct((1, 5), np.int32))
    mesh, split = Mesh(jax.devices(), ["i"]), PartitionSpec("i")
    everywhere = jax.shard_map(call, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
    assert everywhere(jnp.zeros(DEVICES)).tolist() == [[n, 0, n, 1, DEVICES] for n in range(DEVICES)]
    assert call().tolist() == [[0, 0, 0, 1, 1]]


@on_plugin
def test_threads_share_a_call_site():
    call = jax.jit(_adding_steps(0))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: np.asarray(call(CUBE + n)), range(100)))
    np.testing.assert_array_equal(results, [CUBE + n for n in range(100)])


class Counter:
    """A handler whose state counts its calls. The state's address is a key of `live`."""

    def __init__(self, stage=(INSTANTIATE,), name=""):
        self.live, self._stage, self._made = {}, stage, 0
        self._type_id = handlers.register_type(self.live.pop)
        maker = "initialize" if stage == (INITIALIZE,) else "instantiate"
        self.call = jax.ffi.ffi_call(register(self.count, name, **{maker: self.make}), INTEGER, has_side_effect=True)

    def make(self, frame):
        self._made += 1
        self.live[self._made] = 0
        frame.ask("set_state", frame.context, *self._stage, self._type_id, self._made)

    def count(self, frame):
        state = frame.ask("get_state", frame.context, *self._stage, self._type_id, 0)[-1]
        self.live[state] += 1
        elements(frame.results[0])[0] = self.live[state]


@pytest.mark.parametrize("stage", [(INSTANTIATE,), ()], ids=["named stage", "older handler"])
@on_plugin
def test_each_call_has_a_state_that_lasts_as_long_as_its_program(stage):
    counter = Counter(stage)
    twice = jax.jit(lambda: jnp.stack([counter.call(), counter.call()]))
    assert [twice().tolist() for _ in range(3)] == [[1, 1], [2, 2], [3, 3]]
    assert list(counter.live.values()) == [3, 3]
    del twice
    jax.clear_caches()
    gc.collect()
    jnp.arange(3).block_until_ready()
    assert not counter.live


@on_plugin
def test_the_state_of_a_later_stage_lasts_for_one_call():
    counter = Counter((INITIALIZE,))
    assert [int(counter.call()) for _ in range(2)] == [1, 1]
    assert not counter.live


@on_plugin
def test_faults_of_state():
    type_id = handlers.register_type(print)

    def reads_state(frame):
        frame.ask("get_state", frame.context, INSTANTIATE, type_id, 0)

    with pytest.raises(jax.errors.JaxRuntimeError, match=r"NOT_FOUND: .*the state is not set"):
        jax.ffi.ffi_call(register(reads_state), INTEGER)().block_until_ready()
    refusing = register(reads_state, instantiate=lambda frame: frame.fail(b"no thanks", ABORTED))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"ABORTED: .*no thanks"):
        jax.jit(jax.ffi.ffi_call(refusing, INTEGER)).lower().compile()


def test_a_handler_that_is_registered_before_jax_starts_also_runs_from_the_cache(tmp_path):
    script = "import test_ffi; c = test_ffi.Counter(name='early'); test_ffi.jax.devices(); print(c.call(), c.call())"
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = os.environ | {"JAX_PLATFORMS": "thunkwright", "THUNKWRIGHT_CACHE": str(tmp_path), "PYTHONPATH": path}
    report = "; import sys; print('thunkwright.compiler.lowering' in sys.modules)"
    for compiles in True, False:
        output = subprocess.check_output([sys.executable, "-c", script + report], env=environment, text=True)
        assert output.split() == ["1", "2", str(compiles)]


@pytest.mark.parametrize("options", [{"backend": "interpreter"}, {"guard_pages": True}])
@on_plugin
def test_other_ways_of_running(options):
    call = _adding_steps(input_layouts=[(2, 0, 1)], output_layouts=(2, 0, 1), input_output_aliases={0: 0})
    np.testing.assert_array_equal(tw.compile(jax.jit(call).lower(CUBE).as_text(), **options)(CUBE), call(CUBE))
    with pytest.raises(tw.Error, match=r"error\[ffi\]: .*the step is negative"):
        tw.compile(jax.jit(_adding_steps(-1)).lower(CUBE).as_text(), **options)(CUBE)


@pytest.mark.parametrize("aliases", ["{}: (1, {})", "{}: (2, {})", "{0}: (0, {})", "{}: (0, {}), {}: (0, {})"])
@on_plugin
def test_an_alias_that_does_not_fit_is_refused(aliases):
    jax.devices()  # JAX holds back handlers until its backend has started
    call = f'custom_call_target="{register(add_steps)}", output_to_operand_aliasing={{{aliases}}}'
    with pytest.raises(tw.Error, match="alias"):
        tw.compile(
            f"ENTRY e {{ x = f32[4] parameter(0) y = f32[2] parameter(1) z = f32[4] custom-call(x, y), {call} }}"
        )


def _untyped(function, arity):
    c_function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arity)(function)
    jax.ffi.register_ffi_target(name := f"untyped_{id(function)}", handlers.capsule(c_function), api_version=0)
    return name


@on_plugin
def test_the_untyped_api():
    integer_at, message = ctypes.c_int32.from_address, ctypes.create_string_buffer(b"a message that is not so short")

    def negate(result, operands):
        integer_at(result).value = -integer_at(handlers.words(operands)[0]).value

    def read_config(results, operands, config, size, status):
        for number, digits in enumerate(ctypes.string_at(config, size).split()):
            integer_at(handlers.words(results)[number]).value = int(digits)

    def refuse(result, operands, status):  # as libstdc++ fills an optional string
        handlers.words(status)[:5] = ctypes.addressof(message), len(message.value), len(message.value), 0, 1

    assert jax.ffi.ffi_call(_untyped(negate, 2), INTEGER, custom_call_api_version=1)(np.int32(7)) == -7
    form = {"custom_call_api_version": 3, "legacy_backend_config": "12 34"}
    assert list(map(int, jax.ffi.ffi_call(_untyped(read_config, 5), [INTEGER] * 2, **form)())) == [12, 34]
    with pytest.raises(jax.errors.JaxRuntimeError, match="failed: a message that is not so short"):
        jax.ffi.ffi_call(_untyped(refuse, 3), INTEGER, custom_call_api_version=2)().block_until_ready()


@on_plugin
def test_a_sparse_product_is_ours_although_jaxlib_has_a_handler():
    from jax.experimental import sparse

    matrix = sparse.BCSR((np.float32([2, 3]), np.int32([1, 0]), np.int32([0, 1, 2])), shape=(2, 2))
    product = jax.jit(lambda m, x: m @ x)
    np.testing.assert_array_equal(product(matrix, CUBE[:, 0]), [[0, 2], [3, 0]] @ CUBE[:, 0])
    assert "sparse_product" in str(tw.compile(product.lower(matrix, CUBE[:, 0]).as_text()).thunks)
