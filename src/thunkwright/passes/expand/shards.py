"""The two ends of a `shard_map`. Outside one, every device holds whole arrays and computes the same."""

import math
import re
from collections.abc import Iterator

import numpy as np

from thunkwright.errors import ShapeError, UnsupportedError
from thunkwright.ir import Builder, Instr, Module, Shape, ops
from thunkwright.ir.dtypes import U32
from thunkwright.ir.groups import DeviceGrid, IdGroups

_ENTER, _LEAVE = "xla.sdy.GlobalToLocalShape", "xla.sdy.LocalToGlobalShape"
_AXES = r'\[((?:"[^"]*"=\d{1,9},?)*)\]'
_NAMED_MESH = re.compile(rf"([\w.$-]+)=\"?#sdy\.mesh<{_AXES}>")
_SHARDING = re.compile(
    rf"<(?:@([\w.$-]+)|mesh<{_AXES}>),\[((?:\{{(?:\"[^\"]*\"|[,?])*\}},?)*)\](?:,replicated=[^>]*)?>"
)
_MANUAL_AXES = re.compile(r"manual_axes\{([^}]*)\}")
_AXIS = re.compile(r'"([^"]*)"(?:=(\d+))?')

Mesh = dict[str, int]  # the size of each axis, major first


def _plain(text: str) -> str:
    return "".join(text.replace('\\"', '"').split())


def _markers(module: Module) -> list[Instr]:
    calls = (x for computation in module.computations() for x in computation.callers)
    return [x for x in calls if isinstance(x.op, ops.CustomCall) and x.op.custom_call_target in (_ENTER, _LEAVE)]


def _shardings(marker: Instr, module: Module) -> Iterator[tuple[Mesh, list[list[str]]]]:
    """For each array: its mesh, and the manual axes that split each of its dimensions."""
    meshes = dict(_NAMED_MESH.findall(_plain(module.attributes.get("frontend_attributes", ""))))
    text = _plain(marker.attributes.get("frontend_attributes", ""))
    manual = [name for axes in _MANUAL_AXES.findall(text) for name, _ in _AXIS.findall(axes)]
    for name, inline, dims in _SHARDING.findall(text):
        mesh = {axis: int(size) for axis, size in _AXIS.findall(meshes.get(name, inline))}
        splits = [[a for a, _ in _AXIS.findall(dim) if a in manual] for dim in re.findall(r"\{[^}]*\}", dims)]
        if all(axis in mesh for axes in splits for axis in axes):
            yield mesh, splits


def mesh_size(module: Module) -> int:
    """The number of devices that its `shard_map`s are for, or 1 if it has none."""
    return max((math.prod(mesh.values()) for x in _markers(module) for mesh, _ in _shardings(x, module)), default=1)


def expand_shard_maps(module: Module) -> bool:
    """A device enters by slicing out its shard, and leaves by gathering everyone's."""
    partitions = DeviceGrid.of(module.attributes).partitions
    markers = _markers(module) if partitions > 1 else []
    for marker in markers:
        assert isinstance(marker.op, ops.CustomCall)
        b, shardings = Builder(marker.parent, marker), list(_shardings(marker, module))
        if len(shardings) != len(marker.operands) or any(math.prod(m.values()) != partitions for m, _ in shardings):
            raise UnsupportedError(
                f"the shardings of {marker.name} are not over a plain mesh of {partitions} devices",
                location=marker.location,
                remedy="use one mesh with no device_ids, sub-axes or unreduced axes",
            )
        cross = _enter if marker.op.custom_call_target == _ENTER else _leave
        results = [cross(b, x, *sharding) for x, sharding in zip(marker.operands, shardings, strict=True)]
        if len(results) != 1 or marker.shape.is_tuple:
            results = [b.pack(results)]
        if not results[0].shape.compatible(marker.shape):
            raise ShapeError(f"the shardings of {marker.name} give {results[0].shape}", location=marker.location)
        marker.parent.replace(marker, results[0])
    return bool(markers)


def _groups(mesh: Mesh, axes: list[str]) -> np.ndarray:
    """A row for each set of partitions that differ only along `axes`."""
    order = [list(mesh).index(axis) for axis in (*(axis for axis in mesh if axis not in axes), *axes)]
    ids = np.arange(math.prod(mesh.values())).reshape(list(mesh.values())).transpose(order)
    return ids.reshape(-1, math.prod(mesh[axis] for axis in axes))


def _enter(b: Builder, x: Instr, mesh: Mesh, splits: list[list[str]]) -> Instr:
    if not any(splits):
        return x
    partition, sizes, starts = b.add(ops.PartitionId()), [], []
    for size, axes in zip(x.shape.dims, splits, strict=False):
        groups = _groups(mesh, axes)
        sizes.append(size // groups.shape[1])
        table = b.constant(np.argsort(groups, axis=None) % groups.shape[1] * sizes[-1], U32)
        starts.append(b.reshape(b.add(ops.DynamicSlice((1,)), table, partition), ()) if axes else b.constant(0, U32))
    return b.add(ops.DynamicSlice(tuple(sizes)), x, *starts)


def _leave(b: Builder, x: Instr, mesh: Mesh, splits: list[list[str]]) -> Instr:
    for d, axes in enumerate(splits):
        if axes:
            groups = _groups(mesh, axes)
            op = ops.AllGather((d,), True, replica_groups=IdGroups.of(groups.tolist()), channel_id=1)
            dims = tuple(size * groups.shape[1] if i == d else size for i, size in enumerate(x.shape.dims))
            x = b.add(op, x, shape=Shape(x.shape.dtype, dims))
    return x
