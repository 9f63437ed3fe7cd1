"""Passes of ours, inside XLA's own pipeline."""

from collections.abc import Callable, Sequence

from jax.extend import xla

from thunkwright import text
from thunkwright.errors import ArgumentError
from thunkwright.ir import verify
from thunkwright.jax import internals
from thunkwright.options import Options, PassOrName


def register_xla_pass(
    *passes: PassOrName, after_scheduling: bool = False, platforms: str | Sequence[str] = "cpu"
) -> Callable[[], None]:
    """Run passes or pipelines on all that XLA compiles from now on, after its fusion. The result undoes that."""
    from thunkwright.passes import Pipeline, lookup  # slow to import, and a cached program does not need them

    if "thunkwright" in ([platforms] if isinstance(platforms, str) else platforms):
        raise ArgumentError("XLA compiles nothing for thunkwright", remedy="use the option `passes`")
    pipeline = Pipeline("xla", [lookup(each) for each in passes], [verify])
    name = f"thunkwright_{id(pipeline)}"
    stage = xla.PipelineStage.POST_SCHEDULER if after_scheduling else xla.PipelineStage.PRE_SCHEDULER

    def transform(proto: bytes) -> bytes | None:
        module = text.parse(internals.module_text(internals.module_from_proto(proto), with_metadata=True), "<xla>")
        if not pipeline.run(module, Options.resolve()):
            return None
        return bytes(internals.module_from_text(str(module)).as_serialized_hlo_module_proto())

    def undo() -> None:
        xla.clear_hlo_module_transformation(name, stage, platforms)

    xla.register_hlo_module_transformation(transform, name=name, stage=stage, platforms=platforms)
    return undo
