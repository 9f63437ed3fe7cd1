import jax.numpy as jnp
import pytest
from jax import lax
from support.native import agrees, launches, whole_numbers

from thunkwright.fusion.loops.plan import has_plan, plan_of

_CHANNELS_LAST = "NHWC", "HWIO", "NHWC"


def has_halos(executable):
    return any(stage.halos for x in executable.module.instructions() if has_plan(x) for stage in plan_of(x).stages)


def bottleneck(stride, padding):
    def layers(x, widen, depthwise, narrow):
        x = jnp.maximum(x @ widen, 0)
        x = lax.conv_general_dilated(
            x, depthwise, (stride, stride), padding, dimension_numbers=_CHANNELS_LAST, feature_group_count=96
        )
        return jnp.maximum(x, 0) @ narrow

    return layers


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("stride", "padding"), [(1, "SAME"), (2, "SAME"), (1, "VALID"), (3, [(7, 9), (0, 1)])])
def test_layers_round_a_window_run_by_blocks_of_rows(stride, padding, threads):
    x, weights = whole_numbers(1, 101, 90, 8), (whole_numbers(8, 96), whole_numbers(3, 3, 1, 96), whole_numbers(96, 16))
    executable = agrees(bottleneck(stride, padding), x, *weights, threads=threads)
    assert has_halos(executable)
    assert executable.temp_bytes < threads * 101 * 90 * 96 * 4 / 2


def test_a_result_does_not_overwrite_rows_that_a_neighbouring_block_reads():
    def residual(x, *weights):
        return x + bottleneck(1, "SAME")(x, *weights)

    x, weights = whole_numbers(1, 120, 90, 16), (whole_numbers(16, 96), whole_numbers(3, 3, 1, 96))
    executable = agrees(residual, x, *weights, whole_numbers(96, 16), donate=(0,), threads=4)
    assert has_halos(executable) and launches(executable)
