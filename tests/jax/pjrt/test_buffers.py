import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.plugin import DEVICES, on_plugin, xla_device

from thunkwright.ir import dtypes
from thunkwright.jax.pjrt import MEMORY_KINDS

CUBE = np.arange(4 * 5 * 6).reshape(4, 5, 6)
VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "rotated": lambda x: x.transpose(1, 0, 2),
    "reversed": lambda x: x[::-1, :, ::-1],
    "sliced": lambda x: x[1:, 1:4, 2:],
    "stepped": lambda x: x[::2, ::2, ::3],
    "broadcast": lambda x: np.broadcast_to(x[:, :1], (2, *x.shape)),
    "thin": lambda x: x[:, 2:3, None, 1:2],
    "empty": lambda x: x.T[:, :0],
    "scalar": lambda x: x[1, 2, 3, ...],
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1),
}

increment = jax.jit(lambda x: x + 1)
increment_in_place = jax.jit(lambda x: x + 1, donate_argnums=0)


def ramp():
    return jax.device_put(np.arange(8, dtype=np.float32))


def assert_ramp(x, plus=0):
    np.testing.assert_array_equal(x, np.arange(8) + plus)


@on_plugin
def test_every_type_crosses_both_ways_and_through_a_program():
    known = [x.numpy for x in dtypes.BY_NAME.values() if x.bits and x.kind != "opaque" and x.bits != 6]
    arrays = [np.array([[1, 0.5, -1], [-2, 0, 1]]).astype(np.int8 if "int" in x.name else float) for x in known]
    arrays = [array.astype(dtype) for array, dtype in zip(arrays, known, strict=True)]
    with jax.enable_x64():
        placed = jax.device_put(arrays)
        moved = jax.jit(lambda xs: [x.T for x in xs])(placed)
    for array, same, transposed in zip(arrays, placed, moved, strict=True):
        assert same.dtype == transposed.dtype == array.dtype
        np.testing.assert_array_equal(np.asarray(same).astype(complex), array.astype(complex))
        np.testing.assert_array_equal(np.asarray(transposed).astype(complex), array.T.astype(complex))


@on_plugin
def test_one_bit_integers_are_stored_but_never_taken_for_bools():
    x = jax.device_put(np.array([0, -1, -1]).astype(jnp.int1))
    assert np.asarray(x).astype(int).tolist() == [0, -1, -1]
    with pytest.raises((RuntimeError, ValueError), match="int1"):
        x.astype(np.int32)


@pytest.mark.parametrize("view", VIEWS)
@on_plugin
def test_any_strides_are_taken(view):
    for dtype in np.int8, np.float16, np.int32, np.float64, np.complex128:
        with jax.enable_x64():
            array = VIEWS[view](CUBE.astype(dtype))
            np.testing.assert_array_equal(jax.device_put(array), array, strict=True)


@on_plugin
def test_random_views_are_copied_exactly():
    chance = np.random.default_rng(0)
    for _ in range(400):
        dims = chance.choice([1, 2, 3, 4, 5, 16, 17, 37, 300], chance.integers(1, 5))
        dtype = chance.choice(["u1", "u2", "u4", "u8", "c16"])
        if dims.prod() < 200_000:
            array = chance.integers(0, 255, dims).astype(dtype)
            steps = [slice(None, None, chance.choice([1, 1, 1, 1, -1, 2])) for _ in dims]
            view = array[tuple(steps)].transpose(chance.permutation(len(dims)))
            with jax.enable_x64():
                np.testing.assert_array_equal(jax.device_put(view), view, strict=True)


@on_plugin
def test_an_array_keeps_the_values_that_it_was_made_from():
    source = np.arange(8, dtype=np.float32)
    x = jax.device_put(source)
    source[:] = 0
    assert_ramp(x)


@on_plugin
def test_numpy_views_an_array_without_a_copy_and_cannot_write_it():
    x = increment(ramp())
    view = np.asarray(x)
    assert view.ctypes.data == x.unsafe_buffer_pointer() and not view.flags.writeable
    assert np.frombuffer(x, np.float32).ctypes.data == view.ctypes.data
    assert x.on_device_size_in_bytes() == 32 and x.is_ready()


@pytest.mark.parametrize("ending", ["drop", "delete", "donate"])
@on_plugin
def test_a_view_outlasts_its_array(ending):
    x = increment(ramp())
    view = np.asarray(x)
    if ending == "delete":
        x.delete()
    elif ending == "donate":
        assert_ramp(increment_in_place(x), 2)
    del x
    gc.collect()
    others = [jax.device_put(np.zeros(8, np.float32)) for _ in range(20)]
    assert view.ctypes.data not in [other.unsafe_buffer_pointer() for other in others]
    assert_ramp(view, 1)


@on_plugin
def test_memory_is_used_again_after_every_kind_of_use():
    def address():
        x = increment(ramp())
        np.asarray(x), memoryview(x), jax.device_put(x, jax.devices()[1])
        increment_in_place(ramp()).delete()
        return increment_in_place(x).unsafe_buffer_pointer()

    assert len({address() for _ in range(300)}) < 50


@on_plugin
def test_a_donated_array_is_deleted_and_its_memory_holds_the_result():
    x = ramp()
    address, y = x.unsafe_buffer_pointer(), increment_in_place(x)
    assert x.is_deleted() and y.unsafe_buffer_pointer() == address
    assert_ramp(y, 1)


@on_plugin
def test_a_donated_numpy_array_is_left_alone():
    source = np.arange(8, dtype=np.float32)
    for _ in range(2):
        assert_ramp(increment_in_place(source), 1)
    assert_ramp(source)


@pytest.mark.parametrize("donated", [0, (0, 1)])
@on_plugin
def test_an_array_that_is_given_twice_is_not_overwritten_while_it_is_read(donated):
    both = jax.jit(lambda x, y: (x + 1, y[::-1] * 2), donate_argnums=donated)
    x = ramp()
    first, second = both(x, x)
    assert_ramp(first, 1)
    assert_ramp(np.asarray(second)[::-1] / 2)


@on_plugin
def test_a_result_that_is_an_argument_or_another_result_can_be_donated_alone():
    x = ramp()
    first, second = jax.jit(lambda x: (x * 1, x * 1))(x)
    assert_ramp(increment_in_place(first), 1)
    assert_ramp(second), assert_ramp(x)


@pytest.mark.parametrize("ending", ["delete", "donate"])
@on_plugin
def test_a_deleted_array_is_refused(ending):
    x = ramp()
    x.delete() if ending == "delete" else increment_in_place(x)
    for use in increment, increment_in_place, np.asarray, jax.block_until_ready, lambda x: x.unsafe_buffer_pointer():
        with pytest.raises((RuntimeError, ValueError), match="deleted"):
            use(x)
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        jax.device_put(x, jax.devices()[1])


@on_plugin
def test_arrays_move_between_devices_and_programs_follow_them():
    assert [(device.id, device.platform) for device in jax.devices()] == [(n, "cpu") for n in range(DEVICES)]
    x = ramp()
    for device in [*jax.devices()[::-1], xla_device(), jax.devices()[2]]:
        x = increment(jax.device_put(x, device))
        assert x.devices() == {device}
    assert_ramp(x, DEVICES + 2)


@pytest.mark.parametrize("kind", MEMORY_KINDS)
@on_plugin
def test_arrays_move_between_memories(kind):
    sharding = jax.device_put(0, jax.devices()[1]).sharding.with_memory_kind(kind)
    for x in jax.device_put(ramp(), sharding), jax.device_put(np.arange(8), sharding):
        assert x.sharding == sharding
        assert_ramp(x)
        assert_ramp(increment(jax.device_put(x, sharding.with_memory_kind("device"))), 1)


@on_plugin
def test_a_copy_is_one():
    x = ramp()
    for copy in jax.device_put(x, may_alias=False), jnp.array(x, copy=True), pickle.loads(pickle.dumps(x)):
        assert copy.unsafe_buffer_pointer() != x.unsafe_buffer_pointer()
        assert_ramp(increment_in_place(copy), 1)
    assert_ramp(x)


@on_plugin
def test_an_array_that_does_not_fit_is_an_error():
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        jax.device_put(np.broadcast_to(np.float32(0), (1 << 30, 1 << 20)))
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        jnp.ones((1 << 30, 1 << 20))
    assert_ramp(increment(ramp()), 1)


@on_plugin
def test_dlpack_exports_without_a_copy():
    x = jax.device_put(increment(ramp()), jax.devices()[1])
    address, view = x.unsafe_buffer_pointer(), np.from_dlpack(x)
    assert view.ctypes.data == address != np.from_dlpack(x, copy=True).ctypes.data
    assert_ramp(increment_in_place(x), 2)
    assert_ramp(view, 1)


@on_plugin
def test_what_dlpack_imports_is_computed_on_by_us():
    for source in np.arange(8, dtype=np.float32), ramp():
        result = increment(jnp.from_dlpack(source))
        assert result.devices() == {jax.devices()[0]}
        assert_ramp(result, 1)


@on_plugin
def test_dlpack_imports_a_view_that_is_never_written_unless_a_copy_is_asked_for():
    source = np.arange(8, dtype=np.float32)
    alive = weakref.ref(source)
    view, copy = jnp.from_dlpack(source, copy=False), jnp.from_dlpack(source, copy=True)
    assert view.unsafe_buffer_pointer() == source.ctypes.data != copy.unsafe_buffer_pointer()
    assert_ramp(increment_in_place(view), 1), assert_ramp(source), assert_ramp(copy)
    del source, view
    jax.device_put(0), gc.collect()
    assert alive() is None
    askew = np.array([0, *range(8)], np.uint8)[1:]
    assert_ramp(jnp.from_dlpack(askew))
    with pytest.raises(ValueError, match="requires a copy"):
        jnp.from_dlpack(askew, copy=False)
    turned = CUBE.astype(np.float32).transpose(2, 0, 1)
    np.testing.assert_array_equal(increment(jnp.from_dlpack(turned)), turned + 1)
