"""Passes that take whatever a module holds down to the few ops that backends implement."""

from thunkwright.expand import composite, linalg, random
from thunkwright.expand.constants import FillElidedConstants
from thunkwright.expand.dynamic import pad_dynamic_shapes, pin_result_shape
from thunkwright.expand.layouts import drop_layouts, expand_bitcasts
from thunkwright.expand.library import expand_library_calls
from thunkwright.expand.newer_ops import expand_newer_ops
from thunkwright.expand.one_device import expand_device_ops, expand_fusions
from thunkwright.expand.regions import expand_regions
from thunkwright.expand.special import expand_special_functions
from thunkwright.ir import ops
from thunkwright.options import Options
from thunkwright.passes import PassLike, Rules, inline_calls

__all__ = ["for_interpreter", "for_native"]

expand_rng = Rules("expand_rng")
expand_rng.rule(ops.Rng)(random.expand_rng)

expand_composite_ops = Rules("expand_composite_ops")
expand_composite_ops.rule(ops.BatchNormInference, ops.BatchNormTraining, ops.BatchNormGrad)(composite.expand_batch_norm)
expand_composite_ops.rule(ops.StochasticConvert)(composite.expand_stochastic_convert)
expand_composite_ops.rule(ops.BitcastConvert)(composite.expand_bitcast_convert)
expand_composite_ops.rule(ops.RngBitGenerator)(random.expand_bit_generator)
expand_composite_ops.rule(ops.Cholesky)(linalg.expand_cholesky)
expand_composite_ops.rule(ops.TriangularSolve)(linalg.expand_triangular_solve)


def for_interpreter(options: Options) -> list[PassLike]:
    """What every backend needs. It leaves a static, row-major module for one device, with no calls."""
    return [
        FillElidedConstants(options.random_constants),
        pin_result_shape,
        expand_bitcasts,  # while every operand still has its layout
        expand_device_ops,
        expand_library_calls,
        drop_layouts,
        expand_fusions,
        expand_special_functions,
        inline_calls,
        pad_dynamic_shapes,
        expand_rng,
    ]


def for_native(options: Options) -> list[PassLike]:
    """Also expands the ops that only the interpreter has rules for."""
    return [*for_interpreter(options), expand_newer_ops, expand_composite_ops, expand_regions]
