"""Passes that take whatever a module holds down to the few ops that backends implement."""

import functools
from collections.abc import Callable, Sequence

from thunkwright.ir import Instr, Module, ops
from thunkwright.options import Options
from thunkwright.passes.base import Context, PassLike
from thunkwright.passes.calls import inline_calls
from thunkwright.passes.expand import composite, linalg, random
from thunkwright.passes.expand.asynchronous import expand_asynchronous_ops, expand_fusions
from thunkwright.passes.expand.collectives import expand_collectives
from thunkwright.passes.expand.constants import FillElidedConstants
from thunkwright.passes.expand.data_movement import expand_to_data_movement, is_large_and_suits_shared_memory
from thunkwright.passes.expand.derived_ops import expand_derived_ops
from thunkwright.passes.expand.dynamic import is_dynamic, pad_dynamic_shapes, pin_result_shape
from thunkwright.passes.expand.foreign import expand_foreign_layouts
from thunkwright.passes.expand.layouts import drop_buffer_types, drop_layouts, expand_bitcasts
from thunkwright.passes.expand.precision import RoundOperands
from thunkwright.passes.expand.ragged import expand_ragged_dots
from thunkwright.passes.expand.regions import expand_regions
from thunkwright.passes.expand.shards import expand_shard_maps
from thunkwright.passes.expand.special import expand_special_functions
from thunkwright.passes.expand.sums import expose_sums
from thunkwright.passes.expand.vendor_calls import expand_library_calls
from thunkwright.passes.pipeline import Pipeline
from thunkwright.passes.registry import register
from thunkwright.passes.rewrite import Rules

__all__ = ["for_interpreter", "for_native"]

expand_rng = Rules("expand_rng")
expand_rng.rule(ops.Rng)(random.expand_rng)

expand_composite_ops = Rules("expand_composite_ops")
expand_composite_ops.rule(ops.BatchNormInference, ops.BatchNormTraining, ops.BatchNormGrad)(composite.expand_batch_norm)
expand_composite_ops.rule(ops.StochasticConvert)(composite.expand_stochastic_convert)
expand_composite_ops.rule(ops.BitcastConvert)(composite.expand_bitcast_convert)
expand_composite_ops.rule(ops.Concatenate)(composite.drop_backend_config)
expand_composite_ops.rule(ops.RngBitGenerator)(random.expand_bit_generator)
expand_composite_ops.rule(ops.Cholesky)(linalg.expand_cholesky)
expand_composite_ops.rule(ops.TriangularSolve)(linalg.expand_triangular_solve)


_UNUSUAL_OPS = frozenset((
    ops.Bitcast, ops.CustomCall, ops.DynamicReshape, ops.ElidedConstant, ops.Fusion, ops.GetDimensionSize, ops.Rng,
    ops.SetDimensionSize, ops.Uninterpreted, ops.Start, ops.Update, ops.Done,
    *(cls for cls in ops.OPS.values() if issubclass(cls, ops.DeviceOp)),
))  # fmt: skip


class _IfUnusual(Pipeline):
    """Passes that have no work in most modules, which one look then spares them all."""

    def apply(self, module: Module, context: Context) -> bool:
        usual = _UNUSUAL_OPS.isdisjoint(type(instr.op) for instr in module.instructions())
        if usual and not any(is_dynamic(x.shape) for x in (module.entry.root, *module.entry.parameters)):
            return False
        return super().apply(module, context)


def for_interpreter(options: Options, kept: Callable[[Instr], object] | None = None) -> list[PassLike]:
    """What every backend needs. It leaves a static, row-major module, with no calls but the `kept` library calls."""
    unusual: list[PassLike] = [
        FillElidedConstants(options.random_constants),
        pin_result_shape,
        expand_bitcasts,  # while every operand still has its layout
        drop_buffer_types,
        expand_shard_maps,
        expand_asynchronous_ops,
        expand_collectives,
        functools.partial(expand_library_calls, kept=kept),
        expand_special_functions,
        expand_foreign_layouts,  # after those two, which take the calls that we expand ourselves
        expand_fusions,
        drop_layouts,
        inline_calls,  # so that sizes need not be followed through calls
        pad_dynamic_shapes,
        expand_rng,
    ]
    rounding = RoundOperands(options.matmul_precision)
    return [_IfUnusual("expand_unusual_ops", unusual), drop_layouts, inline_calls, expose_sums, rounding]


def for_native(
    options: Options, kept: Callable[[Instr], object] | None = None, to_libraries: Sequence[PassLike] = ()
) -> list[PassLike]:
    """Also expands the ops that only the interpreter has rules for, once `to_libraries` has given some away."""
    reductions: PassLike = expand_to_data_movement
    if options.shared_memory and options.backend == "cpu":
        reductions = functools.partial(expand_to_data_movement, kept=is_large_and_suits_shared_memory)
    rest: list[PassLike] = [reductions, expand_derived_ops, expand_composite_ops, expand_regions]
    return [*for_interpreter(options, kept), *to_libraries, expand_ragged_dots, *rest]


for _pass in (
    FillElidedConstants, expand_bitcasts, expand_library_calls, expand_special_functions,
    expand_fusions, drop_layouts, pad_dynamic_shapes, expand_rng, expand_derived_ops, expand_composite_ops,
    expand_regions, expand_asynchronous_ops, expand_collectives, expand_shard_maps, expand_to_data_movement,
    expose_sums, expand_ragged_dots, RoundOperands,
):  # fmt: skip
    register(_pass)
