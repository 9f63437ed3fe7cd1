"""Passes of ours, inside XLA's own pipeline."""

from collections.abc import Callable, Sequence

from thunkwright import text
from thunkwright.errors import ArgumentError
from thunkwright.ir import verify
from thunkwright.jax import internals, programs
from thunkwright.jax.activity import is_active
from thunkwright.options import Options, PassOrName


def register_xla_pass(
    *passes: PassOrName, after_scheduling: bool = False, platforms: str | Sequence[str] = "cpu"
) -> Callable[[], None]:
    """Run passes or pipelines on all that XLA compiles from now on, after its fusion. The result undoes that.

    While thunkwright is the `cpu` platform, they run in its pipeline, as those of the option `passes` do.
    """
    from jax.extend import xla  # these are slow to import, and a cached program does not need them

    from thunkwright.passes import Pipeline, lookup

    names = [platforms] if isinstance(platforms, str) else list(platforms)
    if "thunkwright" in names:
        raise ArgumentError("thunkwright is not the name of a platform", remedy='use "cpu"')
    is_ours = "cpu" in names and is_active()
    platforms = [name for name in names if not (is_ours and name == "cpu")]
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
        if pipeline in programs.users_passes:
            programs.users_passes.remove(pipeline)

    xla.register_hlo_module_transformation(transform, name=name, stage=stage, platforms=platforms)
    if is_ours:
        programs.users_passes.append(pipeline)
    return undo
