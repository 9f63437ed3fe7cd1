"""Arrays that are not row-major."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support.plugin import on_plugin

CUBE = np.arange(4 * 3 * 2, dtype=np.float32).reshape(4, 3, 2)


def laid_out(*major_to_minor):
    return Format(Layout(major_to_minor), jnp.ones(1).sharding)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
@on_plugin
def test_an_array_lies_in_memory_as_its_format_says(order):
    x = jax.device_put(CUBE, laid_out(*order))
    assert x.format.layout.major_to_minor == order
    assert np.from_dlpack(x).transpose(order).flags.c_contiguous
    np.testing.assert_array_equal(x, CUBE)
    np.testing.assert_array_equal(jax.device_put(x, jax.devices()[1]) * 2, CUBE * 2)
    np.testing.assert_array_equal(jax.jit(lambda x: x[1:] + 1, out_shardings=laid_out(2, 0, 1))(x), CUBE[1:] + 1)


@on_plugin
def test_an_automatic_layout_makes_a_transpose_free():
    function = jax.jit(lambda x: (x.transpose(1, 2, 0), x + 1), out_shardings=Format(Layout.AUTO))
    turned, plain = function(CUBE)
    assert (turned.format.layout.major_to_minor, plain.format.layout.major_to_minor) == ((2, 0, 1), (0, 1, 2))
    np.testing.assert_array_equal(turned, CUBE.transpose(1, 2, 0))


@on_plugin
def test_shards_have_layouts_and_can_be_donated():
    wanted = Format(Layout((2, 0, 1)), NamedSharding(Mesh(jax.devices(), ["i"]), PartitionSpec("i")))
    x = jax.device_put(CUBE, wanted)
    y = jax.jit(lambda x: x + x.sum(0), in_shardings=wanted, out_shardings=wanted, donate_argnums=0)(x)
    assert x.is_deleted() and y.format.layout.major_to_minor == (2, 0, 1)
    np.testing.assert_array_equal(y, CUBE + CUBE.sum(0))
