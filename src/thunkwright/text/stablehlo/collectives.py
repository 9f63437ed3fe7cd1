"""Rules for the ops that involve other devices or the host."""

import re
from collections.abc import Sequence
from typing import Any

from thunkwright.ir import Instr, Shape, dtypes, ops
from thunkwright.ir.builder import define
from thunkwright.ir.groups import IdGroups
from thunkwright.ir.ops.base import one_or_tuple
from thunkwright.ir.ops.collectives import NO_CHANNEL
from thunkwright.text.stablehlo.dense import Dense
from thunkwright.text.stablehlo.lowering import Site, passed_in, quoted, rule
from thunkwright.text.stablehlo.regions import inline_region, promoted, reducer_of
from thunkwright.text.stablehlo.tree import Attributes, Symbol

_TOKEN = Shape(dtypes.TOKEN)
_WITH_GLOBAL_IDS = ("all_gather", "all_reduce", "collective_reduce", "reduce_scatter")
_SHARDINGS = re.compile(r"in_shardings=(?P<in>.*?)out_shardings=(?P<out>.*?)manual_axes=(?P<axes>\{[^}]*\})", re.DOTALL)
_DIMENSIONS = {"all_gather": "all_gather_dim", "reduce_scatter": "scatter_dimension"}


def _channel(s: Site) -> int:
    handle = s.attributes.group("channel_handle").typed("handle", int, 0)
    return handle if handle > 0 else NO_CHANNEL


def _groups(s: Site, name: str = "replica_groups") -> IdGroups:
    """Short groups are padded with -1."""
    if isinstance(spanned := s.attributes.get(name), Attributes):
        return _mesh_groups(s, spanned)
    dense = s.attributes.typed(name, Dense)
    devices, width = dense.integers(), max((1, *dense.shape.dims[-1:]))
    return IdGroups.of([d for d in devices[i : i + width] if d >= 0] for i in range(0, len(devices), width))


def _mesh_groups(s: Site, spanned: Attributes) -> IdGroups:
    mesh = s.body.lowering.program.meshes.get(spanned.typed("mesh", Symbol).name, "")
    axes = spanned.listed("axes", Attributes)
    is_plain = mesh.endswith("]>") and "device_ids" not in mesh and all(len(axis) == 1 for axis in axes)
    s.require(is_plain, "needs whole axes of a mesh that is defined above, with no device_ids")
    sizes, names = mesh[1:-1].replace('"', "'"), ",".join(f"'{axis.typed('name', str)}'" for axis in axes)
    return IdGroups.of(IdGroups(f"mesh{sizes} {{{names}}}").ids)


def _participants(s: Site) -> dict[str, Any]:
    global_ids = {"use_global_device_ids": True} if s.attributes.flag("use_global_device_ids") else {}
    s.require(not global_ids or s.op.kind in _WITH_GLOBAL_IDS, "has no attribute use_global_device_ids")
    return {"channel_id": _channel(s), "replica_groups": _groups(s), **global_ids}


@rule("partition_id", "replica_id", operands=0)
def device_number(s: Site) -> Instr:
    return s.add(ops.ReplicaId() if s.op.kind == "replica_id" else ops.PartitionId(), shape=s.shape)


@rule("collective_permute", operands=None, results=None)
def collective_permute(s: Site) -> Instr:
    op = ops.CollectivePermute(_groups(s, "source_target_pairs"), channel_id=_channel(s))
    return s.add(op, *s.operands, shape=s.shape)


@rule("collective_broadcast", operands=None, results=None)
def collective_broadcast(s: Site) -> Instr | list[Instr]:
    """With `has_dynamic_root`, the last operand says from which place in its group each of the others comes."""
    fields = _participants(s)
    if not s.attributes.flag("has_dynamic_root"):
        return s.add(ops.CollectiveBroadcast(**fields), *s.operands, shape=s.shape)
    groups = fields.pop("replica_groups").ids
    s.require(groups and s.operands and s.operands[-1].shape.dims == (len(s.shapes),), "needs groups, and their roots")
    *arrays, roots = s.operands
    results = []
    for number, x in enumerate(arrays):
        root, result = s.reshape(s.slice(roots, 0, number, number + 1), ()), s.full(x.shape, 0)
        for place in range(max(map(len, groups))):
            turned = IdGroups.of(group[place:] + group[:place] for group in groups)
            is_root = s.add(ops.Compare("EQ"), root, s.constant(place, root.shape.dtype))
            sent = s.add(ops.CollectiveBroadcast(replica_groups=turned, **fields), x)
            result = s.add(ops.Select(), s.broadcast(is_root, x.shape.dims), sent, result)
        results.append(result)
    return results


@rule("all_gather", operands=None, results=None)
@rule("all_reduce", "reduce_scatter", operands=None, results=None, regions=1)
def collective(s: Site) -> Instr:
    fields, operands = _participants(s), s.operands
    if s.op.kind in _DIMENSIONS:
        fields["dimensions"] = (s.attributes.typed(_DIMENSIONS[s.op.kind], int),)
    for region in s.op.regions:
        fields["to_apply"] = reducer_of(s, region, 1)[0]
        operands = [promoted(s, [x], region)[0] for x in operands]
    return s.add(ops.OPS[s.op.kind.replace("_", "-")](**fields), *operands, shape=s.shape)


@rule("collective_reduce", operands=None, results=None, regions=1)
def collective_reduce(s: Site) -> list[Instr]:
    """An all-reduce, of which all but the first of each group get zeros."""
    s.require(not s.attributes.flag("has_dynamic_root"), "with has_dynamic_root is not supported")
    is_root = s.constant(True)
    for number in s.add(ops.ReplicaId()), s.add(ops.PartitionId()):
        pick_first = define("first", [number.shape] * 2, lambda b, first, other: first)
        roots = s.add(ops.AllReduce(pick_first, **_participants(s)), number)
        is_root = s.add(ops.And(), is_root, s.add(ops.Compare("EQ"), roots, number))
    [region], reducer = s.op.regions, reducer_of(s, s.op.regions[0], 1)[0]
    totals = [s.add(ops.AllReduce(reducer, **_participants(s)), *promoted(s, [x], region)) for x in s.operands]
    return [s.add(ops.Select(), s.broadcast(is_root, x.shape.dims), x, s.full(x.shape, 0)) for x in totals]


@rule("all_to_all", operands=None, results=None)
def all_to_all(s: Site) -> list[Instr]:
    """HLO's op exchanges the pieces in place, so moving them to the other dimension is a second step."""
    split, joined, count = (s.attributes.typed(n, int) for n in ("split_dimension", "concat_dimension", "split_count"))
    results = []
    for x in s.operands:
        dims = x.shape.dims
        fits = 0 <= split < len(dims) and 0 <= joined < len(dims) and count > 0 and dims[split] % count == 0
        s.require(fits, f"cannot split dimension {split} of {x.shape} into {count}")
        x = s.add(ops.AllToAll((split,), **_participants(s)), x)
        piece = [size // count if d == split else size for d, size in enumerate(dims)]
        x = s.reshape(x, [*piece[:split], count, *piece[split:]])
        order = [d for d in range(len(dims) + 1) if d != split]
        x = s.transpose(x, [*order[:joined], split, *order[joined:]])
        results.append(s.reshape(x, [size * count if d == joined else size for d, size in enumerate(piece)]))
    return results


def _config(s: Site, name: str) -> dict[str, str]:
    text = s.attributes.typed(name, str, "")
    return {name: quoted(text)} if text else {}


def _transfer(s: Site, cls: type[ops.Transfer], operands: Sequence[Instr], data: Shape) -> Instr:
    op = cls(_channel(s), s.attributes.flag("is_host_transfer"))
    start = s.add(op, *operands, shape=Shape.tuple_of([data, Shape(dtypes.U32), _TOKEN]))
    if "source_target_pairs" in s.attributes and not op.is_host_transfer:
        pairs = quoted(_groups(s, "source_target_pairs").text)
        start.attributes = {"frontend_attributes": f"{{_xla_send_recv_source_target_pairs={pairs}}}"}
    done = s.add(ops.Done(op.opcode), start)
    done.attributes = op.as_attributes()
    return done


@rule("infeed", "recv", operands=1, results=None, only_arrays=False)
def receive(s: Site) -> list[Instr]:
    shapes = s.shapes[:-1]
    result = Shape.tuple_of([data := one_or_tuple(shapes), _TOKEN])
    if s.op.kind == "recv":
        instr = _transfer(s, ops.Recv, s.operands, data)
    else:
        instr = s.add(ops.Infeed(), *s.operands, shape=result)
        instr.attributes = _config(s, "infeed_config")
    return [*s.split(s.element(instr, 0), shapes), s.element(instr, 1)]


@rule("outfeed", "send", operands=None, only_arrays=False)
def send(s: Site) -> Instr:
    s.require(s.operands, "needs a token")
    data, token = s.bundle(s.operands[:-1]), s.operands[-1]
    if s.op.kind == "send":
        return _transfer(s, ops.Send, [data, token], data.shape)
    instr = s.add(ops.Outfeed(), data, token)
    instr.attributes = {"outfeed_shape": str(data.shape), **_config(s, "outfeed_config")}
    return instr


# Shardings say where a value lives, and never change it.


@rule("sdy.sharding_constraint", "sdy.reshard", "sdy.propagation_barrier", "sdy.data_flow_edge", operands=1)
def sharding_marker(s: Site) -> list[Instr]:
    return s.operands


@rule("sdy.sharding_group", operands=1, results=0)
def sharding_group(s: Site) -> list[Instr]:
    return []


@rule("sdy.manual_computation", "sdy.named_computation", operands=None, results=None, regions=1, only_arrays=False)
def sharded_region(s: Site) -> Instr | list[Instr]:
    """A body that sees whole arrays is inlined. One that sees shards stays a call between XLA's two markers."""
    region = s.op.regions[0]
    local = [value.shape for value in region.arguments]
    if local + [value.shape for value in region.returned] == [x.shape for x in s.operands] + s.shapes:
        return inline_region(s)
    s.require(not passed_in(region), "cannot use outer values")
    body = s.body.nested("manual_computation")
    body.parameters(region.arguments)
    shards = s.add(ops.CustomCall("xla.sdy.GlobalToLocalShape", True), *s.operands, shape=one_or_tuple(local))
    inward, outward = _sharding_attributes(s.attributes.typed("shardings", str, ""))
    shards.attributes = inward
    results = s.add(ops.Call(body.finish(body.run(region))), *s.split(shards, local))
    local = [value.shape for value in region.returned]
    return s.emit(ops.CustomCall("xla.sdy.LocalToGlobalShape", True), s.split(results, local), **outward)


def _sharding_attributes(text: str) -> list[dict[str, str]]:
    """For the two markers, as XLA spells them."""
    if not (found := _SHARDINGS.search(text)):
        return [{}, {}]
    manual = "xla.sdy.manual_axes=" + quoted(f"#sdy<manual_axes{found['axes']}>")
    listed = {side: quoted(f"#sdy.sharding_per_value<{found[side].strip()}>") for side in ("in", "out")}
    return [{"frontend_attributes": f"{{{manual},xla.sdy.{side}_shardings={x}}}"} for side, x in listed.items()]
