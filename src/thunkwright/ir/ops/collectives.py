"""Ops that involve other devices or the host, and the start and done of any op.

The parser keeps the text's spelling: `X-start` is `Start(X)`, `async-start` is `Start(Async(calls))`, and `X-update`
and `X-done` are `Update("X")` and `Done("X")`. Their `opcode` is the one in the text.

The expansions leave ONE CANONICAL FORM, which is all that the scheduler, the interpreter and the emitter see:

- A collective is a plain `Collective` on arrays. It has the attributes of the start that it came from, such as
  `frontend_attributes`. No other `Start`, and no `Update`, is left: async computations and copies run in place.
- `make_asynchronous` may then split a collective into `Start(collective)` and a `Done`, the start's only user, in the
  same computation. The done has the collective's shape. Between the two, the operands stay live and untouched and the
  results unread. Any number may be in flight, and they may be finished in any order.
- A `Send` or a `Recv` is a start too: its only user is its `Done`, in the same computation. A send never waits for
  its receiver. Control edges keep these, and feeds, in the order of the text.
- On native backends, `expand.data_movement` has also turned each reduction into a gather or an all-to-all and
  ordinary arithmetic.
- All devices run one schedule, so any order of independent collectives is safe.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar, Self

from thunkwright.ir.dtypes import TOKEN, U32, U64
from thunkwright.ir.groups import DeviceGrid, Groups, IdGroups
from thunkwright.ir.ops.base import Dims, Op, one_or_tuple, op
from thunkwright.ir.shapes import Shape

if TYPE_CHECKING:
    from thunkwright.ir.graph import Computation, Instr

NO_CHANNEL = -1
_EXPANDED_FROM = re.compile(r'\{"expanded_from":"([a-z-]+)"')
_TRANSFER_PAIRS = re.compile(r'_xla_send_recv_source_target_pairs="?(\{(?:\{[^{}]*\}|[,\s])*\})')


class DeviceOp(Op):
    """It reaches beyond its own device, so it is never folded, merged, moved into a branch or dropped."""

    @property
    def has_side_effect(self) -> bool:
        return True


class _DeviceNumber(DeviceOp):
    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        return Shape(U32)


@op("replica-id", 0)
class ReplicaId(_DeviceNumber): ...


@op("partition-id", 0)
class PartitionId(_DeviceNumber): ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Collective(DeviceOp):
    """Result i comes from operand i of the devices in a group."""

    channel_id: int = NO_CHANNEL

    def device_groups(self, grid: DeviceGrid) -> Groups:
        """The devices that take part together, whatever the ids in the text count. For a permute, its pairs."""
        raise NotImplementedError

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require(operands, "needs an operand")
        self.require_arrays(operands)
        return one_or_tuple(operands)


@op("collective-permute")
class CollectivePermute(Collective):
    """A device that is no pair's target gets zeros."""

    source_target_pairs: IdGroups

    def device_groups(self, grid: DeviceGrid) -> Groups:
        return _device_pairs(self, self.source_target_pairs, self.channel_id, grid)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupCollective(Collective):
    replica_groups: IdGroups = IdGroups()  # noqa: RUF009
    names_every_device: ClassVar[bool] = True

    def device_groups(self, grid: DeviceGrid) -> Groups:
        global_ids = getattr(self, "use_global_device_ids", None)
        if global_ids:
            self.require(self.channel_id != NO_CHANNEL, "has use_global_device_ids but no channel_id")
            self.require(self.replica_groups.ids, "has use_global_device_ids but no replica_groups")
            return self._checked(grid.devices, "devices")
        if self.channel_id == NO_CHANNEL:
            return grid.within_partitions(self._checked(grid.replicas, "replicas"))
        if global_ids is None or isinstance(self, AllToAll):
            return grid.within_replicas(self._checked(grid.partitions, "partitions"))
        return grid.across_partitions(self._checked(grid.replicas, "replicas"))

    def _checked(self, count: int, noun: str) -> Groups:
        groups = self.replica_groups.ids or (tuple(range(count)),)
        ids = [member for group in groups for member in group]
        fits = all(groups) and len(set(ids)) == len(ids) and max(ids) < count
        self.require(
            fits and (len(ids) == count or not self.names_every_device),
            f"has groups {self.replica_groups.text}, but the module has {count} {noun}",
            "replica_groups",
            f"list each of 0..{count - 1} once, or set replica_count or num_partitions on the HloModule line",
        )
        return groups

    def _rescaled(self, operands: Sequence[Shape], declared: Shape | None, dimensions: Dims) -> Shape:
        """The declared shape, if it differs from the operands' in that one dimension only."""
        self.require_arrays(operands)
        results = [leaf for _, leaf in self.needs(declared).leaves()]
        self.require(operands and len(results) == len(operands), "needs one result for each operand")
        self.require(len(dimensions) == 1, "needs one dimension", "dimensions")
        shapes = []
        for x, y in zip(operands, results, strict=True):
            if x.rank:  # PyTorch passes a scalar along in place of a token
                self.require_dims(dimensions, min(x.rank, y.rank), "dimensions")
            shapes.append(x.with_dims(y.dims[d] if d in dimensions else size for d, size in enumerate(x.dims)))
        return one_or_tuple(shapes)

    def _require_reducer(self, reducer: Computation) -> None:
        scalar = Shape(reducer.root.shape.dtype)
        self.require_signature("to_apply", reducer, [scalar, scalar], scalar)


@op("all-reduce")
class AllReduce(GroupCollective):
    to_apply: Computation
    use_global_device_ids: bool = False

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self._require_reducer(self.to_apply)
        return super().infer(operands, declared)


@op("all-gather")
class AllGather(GroupCollective):
    dimensions: Dims
    use_global_device_ids: bool = False

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        return self._rescaled(operands, declared, self.dimensions)


@op("reduce-scatter")
class ReduceScatter(GroupCollective):
    dimensions: Dims
    to_apply: Computation
    use_global_device_ids: bool = False

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self._require_reducer(self.to_apply)
        return self._rescaled(operands, declared, self.dimensions)


@op("all-to-all")
class AllToAll(GroupCollective):
    """Member j gets piece j of each member. The pieces are parts of one dimension or, with none, the operands."""

    dimensions: Dims = ()
    use_global_device_ids: bool = False  # XLA lacks it, but expansions need it for groups of both kinds of id

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        shape = super().infer(operands, declared)
        if not self.dimensions:
            self.require(all(x.compatible(operands[0]) for x in operands), "needs operands of one shape")
            return Shape.tuple_of(operands)
        self.require(len(self.dimensions) == len(operands) == 1, "splits one dimension of one operand", "dimensions")
        self.require_dims(self.dimensions, shape.rank, "dimensions")
        return shape


@op("ragged-all-to-all", 6)
class RaggedAllToAll(GroupCollective):
    """Takes (input, output, input offsets, send sizes, output offsets, receive sizes), all counted in rows."""

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require_arrays(operands)
        x, base, *lists = operands
        alike = x.rank and base.rank and x.dtype is base.dtype and x.dims[1:] == base.dims[1:]
        self.require(alike, f"cannot put rows of {x} into {base}")
        usable = all(y.dtype.is_integer and y.rank == 1 and y.dims == lists[0].dims for y in lists)
        self.require(usable, "needs offsets and sizes that are integer vectors of one length")
        return base


@op("collective-broadcast")
class CollectiveBroadcast(GroupCollective):
    """The first of a group is its root. A device that is in no group gets zeros."""

    names_every_device = False


@op("collective-metadata")
class CollectiveMetadata(GroupCollective):
    """What the custom call `CollectiveMetadata` gives: a header, and each member's address of each operand."""

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require_arrays(operands)
        return Shape(U64, (self.needs(declared).size,))


def transfer_pairs(transfer: Instr, grid: DeviceGrid) -> Groups:
    """The sources and targets, as devices, of a send or a receive that is not with the host."""
    assert isinstance(op := transfer.op, Transfer)
    found = _TRANSFER_PAIRS.search(transfer.attributes.get("frontend_attributes", ""))
    remedy = "add frontend_attributes={_xla_send_recv_source_target_pairs={{0,1}}}, or is_host_transfer=true"
    op.require(found, "names no peers", remedy=remedy)
    return _device_pairs(op, IdGroups(found[1] if found else ""), op.channel_id, grid)


def _device_pairs(user: Op, pairs: IdGroups, channel_id: int, grid: DeviceGrid) -> Groups:
    """Pairs name partitions if there is a channel, and otherwise replicas."""
    ids = pairs.ids
    count, noun = (grid.replicas, "replicas") if channel_id == NO_CHANNEL else (grid.partitions, "partitions")
    fits = all(len(pair) == 2 and max(pair) < count for pair in ids)
    user.require(
        fits and len({source for source, _ in ids}) == len({target for _, target in ids}) == len(ids),
        f"has pairs {pairs.text}, but the module has {count} {noun}",
        remedy=f"use each of 0..{count - 1} at most once as a source and once as a target",
    )
    return grid.within_partitions(ids) if channel_id == NO_CHANNEL else grid.within_replicas(ids)


@dataclasses.dataclass(frozen=True)
class Transfer(DeviceOp):
    """Between devices, the peers are the frontend attribute `_xla_send_recv_source_target_pairs`."""

    channel_id: int = NO_CHANNEL
    is_host_transfer: bool = False

    def as_attributes(self) -> dict[str, str]:
        """The fields as text, for the done, on which XLA wants them repeated."""
        channel = {} if self.channel_id == NO_CHANNEL else {"channel_id": str(self.channel_id)}
        return channel | ({"is_host_transfer": "true"} if self.is_host_transfer else {})


@op("send", 2)
class Send(Transfer):
    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require(operands[1].dtype is TOKEN, "takes a token last")
        return Shape.tuple_of([operands[0], Shape(U32), Shape(TOKEN)])


@op("recv", 1)
class Recv(Transfer):
    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require(operands[0].dtype is TOKEN and self.needs(declared).elements, "takes a token and gives a tuple")
        return Shape.tuple_of([self.needs(declared).elements[0], Shape(U32), Shape(TOKEN)])


@op("infeed", 1)
class Infeed(DeviceOp):
    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require(operands[0].dtype is TOKEN and self.needs(declared).elements, "takes a token and gives a tuple")
        return Shape.tuple_of([self.needs(declared).elements[0], Shape(TOKEN)])


@op("outfeed", 2)
class Outfeed(DeviceOp):
    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        self.require(operands[1].dtype is TOKEN, "takes a token last")
        return Shape(TOKEN)


@op("async")
class Async(Op):
    """What an `async-start` starts. It only occurs inside a `Start`."""

    calls: Computation


@dataclasses.dataclass(frozen=True)
class Start(DeviceOp):
    """Begins `wrapped`, on the same operands."""

    wrapped: Op
    callee_fields = ("wrapped",)

    @property
    def opcode(self) -> str:  # type: ignore[override]
        return f"{self.wrapped.opcode}-start"

    @property
    def called(self) -> tuple[Computation, ...]:
        return self.wrapped.called

    def map_called(self, change: Callable[[Computation], Computation]) -> Self:
        return type(self)(self.wrapped.map_called(change))

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        shape = self.needs(declared)
        if isinstance(self.wrapped, Collective):
            self.require(self.wrapped.arity in (None, len(operands)), f"takes {self.wrapped.arity} operands")
            result = result_in(self.wrapped.opcode, shape)
            inferred = self.wrapped.infer(operands, result)
            self.require(inferred.compatible(result), f"gives {inferred}, but declares {result}")
        return shape


@dataclasses.dataclass(frozen=True)
class Update(DeviceOp):
    started: str  # the opcode that `-update` follows

    @property
    def opcode(self) -> str:  # type: ignore[override]
        return f"{self.started}-update"


@dataclasses.dataclass(frozen=True)
class Done(DeviceOp):
    started: str  # the opcode that `-done` follows
    arity = 1

    @property
    def opcode(self) -> str:  # type: ignore[override]
        return f"{self.started}-done"

    def infer(self, operands: Sequence[Shape], declared: Shape | None) -> Shape:
        if self.started == "send":
            return Shape(TOKEN)
        result = result_in(self.started, operands[0])
        return Shape.tuple_of([result, Shape(TOKEN)]) if self.started == "recv" else result


def result_index(started: str) -> int | None:
    """Which element of a start's shape is the result. An `all-reduce-start` has the result's own shape."""
    return {"all-reduce": None, "copy": 0, "recv": 0}.get(started, 1)


def result_in(started: str, shape: Shape) -> Shape:
    index = result_index(started)
    Done(started).require(index is None or len(shape.elements) >= 2, f"needs a start that gives a tuple, not {shape}")
    return shape if index is None else shape.elements[index]


def kind_of(instr: Instr) -> str:
    """The opcode of the plain op that the user wrote, for an instruction that starts it or stands in for it."""
    origin = _EXPANDED_FROM.match(instr.attributes.get("backend_config", ""))
    return origin[1] if origin else instr.op.opcode.removesuffix("-start")


def make_asynchronous(collective: Instr) -> tuple[Instr, Instr]:
    """Replace a collective by a start and a done, which both take its attributes. The done takes its name."""
    computation, wrapped, shape = collective.parent, collective.op, collective.shape
    inputs = [operand.shape for operand in collective.operands]
    if not isinstance(wrapped, AllReduce):
        bare = isinstance(wrapped, AllGather | CollectivePermute)
        shape = Shape.tuple_of([one_or_tuple(inputs) if bare else Shape.tuple_of(inputs), shape])
    start = computation.add(Start(wrapped), collective.operands, shape, f"{collective.name}.start", like=collective)
    for before in collective.control_predecessors:
        computation.remove_control_edge(before, collective)
        computation.add_control_edge(before, start)
    computation.update(collective, op=Done(wrapped.opcode), operands=[start])
    return start, collective
