"""How a fusion runs. The fusion pass decides it and keeps it, as JSON, in the instruction's `backend_config`."""

import functools
import json
from typing import Any, Literal, NamedTuple

from thunkwright.fusion.halos import Halo, Reach
from thunkwright.ir import Instr, ops

UNFUSED = '{"fused":false}'
StageKind = Literal["map", "reduce", "matmul", "prefix", "update", "scatter"]


class StagePlan(NamedTuple):
    """One loop nest. Instructions that are no stage's root are computed where they are read."""

    kind: StageKind
    roots: tuple[int, ...]  # positions among the fused instructions
    axes: tuple[int, ...]  # per axis of the grid, which of the stage's loops it cuts: result dimensions come first
    partial: bool  # an axis cuts a reduction, so each task keeps a partial result
    halos: tuple[Halo, ...] = ()  # per axis, unless all are empty


class FusionPlan(NamedTuple):
    tiles: tuple[int, ...]  # a block's size along each axis
    tasks: int
    cycles: int  # the estimated time
    stages: tuple[StagePlan, ...]
    updates: tuple[tuple[int, int], ...]  # (result, operand): the result is written into that operand's memory
    reuses: tuple[tuple[int, int], ...]  # (result, operand): the two may share memory

    def encode(self) -> str:
        fields = self._asdict() | {"stages": [_encode_stage(stage) for stage in self.stages]}
        return json.dumps(fields, separators=(",", ":"))


def _encode_stage(stage: StagePlan) -> dict[str, Any]:
    return {name: value for name, value in stage._asdict().items() if name != "halos" or value}


def _decode_stage(fields: dict[str, Any]) -> StagePlan:
    halos = tuple(tuple(Reach(*reach) for reach in halo) for halo in fields.get("halos", ()))
    return StagePlan(fields["kind"], tuple(fields["roots"]), tuple(fields["axes"]), fields["partial"], halos)


@functools.lru_cache(maxsize=256)
def _decode(text: str) -> FusionPlan:
    fields = json.loads(text)
    stages = tuple(map(_decode_stage, fields["stages"]))
    updates, reuses = (tuple((a, b) for a, b in fields[key]) for key in ("updates", "reuses"))
    return FusionPlan(tuple(fields["tiles"]), fields["tasks"], fields["cycles"], stages, updates, reuses)


def has_plan(instr: Instr) -> bool:
    """Whether it is a fusion of ours. A library's is as opaque as a custom call."""
    return isinstance(instr.op, ops.Fusion) and instr.op.kind != "kCustom"


def is_unfused(instr: Instr) -> bool:
    """Whether a back end has kept an op that could be fused for a kernel of its own."""
    return instr.attributes.get("backend_config") == UNFUSED


def plan_of(fusion: Instr) -> FusionPlan:
    return _decode(fusion.attributes["backend_config"])
