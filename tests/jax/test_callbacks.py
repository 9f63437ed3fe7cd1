import contextlib
import gc
import io
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, io_callback
from jax.experimental.buffer_callback import buffer_callback
from support.plugin import on_plugin

VECTOR = np.float32([1, 2, 3])


@on_plugin
def test_ordered_prints_come_in_order():
    @jax.jit
    def count(x):
        jax.lax.fori_loop(0, 3, lambda i, _: jax.debug.print("turn {}", i, ordered=True), None)
        jax.debug.print("end {}", x, ordered=True)

    with contextlib.redirect_stdout(io.StringIO()) as output:
        count(7)
        jax.effects_barrier()
    assert output.getvalue() == "turn 0\nturn 1\nturn 2\nend 7\n"


@on_plugin
def test_programs_with_the_same_text_keep_their_own_callbacks():
    def calling(function):
        return jax.jit(lambda x: jax.pure_callback(function, jax.typeof(x), x))

    doubled, squared = calling(lambda x: x * 2), calling(np.square)
    assert [f(VECTOR).tolist() for f in (doubled, squared, doubled)] == [[2, 4, 6], [1, 4, 9], [2, 4, 6]]


@on_plugin
def test_an_io_callback_runs_on_every_call():
    seen = []

    def record(x):
        seen.append(int(x))
        return np.int32(len(seen))

    function = jax.jit(lambda x: io_callback(record, jax.ShapeDtypeStruct((), np.int32), x, ordered=True))
    assert [int(function(5)), int(function(5))] == [1, 2] and seen == [5, 5]


@on_plugin
def test_an_exception_in_a_callback_is_a_jax_error():
    def refuse(x):
        raise ValueError("not today")

    with pytest.raises(jax.errors.JaxRuntimeError, match="(?s)in refuse.*not today"):
        jax.jit(lambda x: jax.pure_callback(refuse, jax.typeof(x), x))(1.0).block_until_ready()
    assert jnp.float32(1) + 1 == 2


@on_plugin
def test_callbacks_are_dropped_with_their_program():
    def identity(x):
        return x

    alive = weakref.ref(identity)
    jax.jit(lambda x, f=identity: jax.pure_callback(f, jax.typeof(x), x))(1.0)
    del identity
    jax.clear_caches()
    jax.jit(lambda: 1)()  # the plugin frees what was dropped when it next enters Python
    gc.collect()
    assert alive() is None


@on_plugin
def test_a_buffer_callback_writes_in_place():
    def add_one(context, out, x):
        np.asarray(out)[...] += 1

    x = jnp.asarray(VECTOR)
    assert buffer_callback(add_one, jax.typeof(x), input_output_aliases={0: 0})(x).tolist() == [2, 3, 4]
    assert x.tolist() == [1, 2, 3]


@on_plugin
def test_checkify():
    checked = jax.jit(checkify.checkify(lambda x, i: x[i], errors=checkify.index_checks))
    assert checked(VECTOR, 1)[0].get() is None
    assert "out-of-bounds" in checked(VECTOR, 5)[0].get()
