"""Rules for the ops that involve other devices or the host. Each device interprets the module for itself."""

import functools
import re
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np

from thunkwright.errors import UnsupportedError
from thunkwright.interpreter.machine import Step, Value, rule
from thunkwright.interpreter.numbers import Array, convert
from thunkwright.ir import Instr, Shape, dtypes, ops
from thunkwright.ir.groups import DeviceGrid
from thunkwright.ir.ops.collectives import transfer_pairs

_TOKEN = np.zeros(0, bool)
_ONE_DEVICE = re.compile(r"\{\s*maximal\s+device=(\d{1,9})")


class Device(Protocol):
    number: int
    grid: DeviceGrid

    def post(self, peer: int, key: Hashable, parcel: Any) -> None: ...
    def receive(self, peer: int, key: Hashable, label: str) -> Any: ...
    def failure(self, message: str, remedy: str = "") -> BaseException: ...
    def to_host(self, channel: str | int, value: Value, label: str) -> None: ...
    def from_host(self, channel: str | int, shape: Shape, label: str) -> Value: ...


current: ContextVar[Device] = ContextVar("device")


def current_number() -> int:
    """Of the device that this thread runs. A program that runs alone is on device 0."""
    return device.number if (device := current.get(None)) else 0


def label_of(instr: Instr) -> str:
    return f"{instr.op.opcode} {instr.name}"


def mismatch(number: int, label: str, peer: int, other: str) -> tuple[str, str]:
    """A message and a remedy."""
    return f"device {number} is in {label}, but device {peer} is in {other}", "have all devices take the same branches"


def _device(step: Step) -> Device:
    if (device := current.get(None)) is None:
        raise UnsupportedError(f"{label_of(step.instr)} needs a device", remedy="run it through thunkwright.compile")
    return device


def _copied(value: Value) -> Value:
    return tuple(map(_copied, value)) if isinstance(value, tuple) else np.array(value, order="C")


def _zeros(shape: Shape) -> Value:
    if shape.is_tuple:
        return tuple(map(_zeros, shape.elements))
    return np.zeros(shape.dims, shape.dtype.numpy) if shape.is_array else _TOKEN


def _exchange(step: Step, outgoing: dict[int, Value], sources: Sequence[int]) -> list[Value]:
    device, label, received = _device(step), label_of(step.instr), []
    for peer, value in outgoing.items():
        device.post(peer, "collective", (label, step.shape.bytes, _copied(value)))
    for peer in sources:
        other, size, value = device.receive(peer, "collective", label)
        if (other, size) != (label, step.shape.bytes):
            raise device.failure(*mismatch(device.number, label, peer, other))
        received.append(value)
    return received


def _group(op: ops.Collective, step: Step) -> tuple[int, ...]:
    device = _device(step)
    return next((group for group in op.device_groups(device.grid) if device.number in group), ())


def _gather(op: ops.Collective, step: Step, arrays: Sequence[Array]) -> list[tuple[Array, ...]]:
    """For each array, that of every member."""
    group = _group(op, step)
    return list(zip(*_exchange(step, dict.fromkeys(group, tuple(arrays)), group), strict=True))


def _scatter(op: ops.Collective, step: Step, pieces: Sequence[Value]) -> list[Value]:
    group = _group(op, step)
    return _exchange(step, dict(zip(group, pieces, strict=True)), group)


def _result(step: Step, arrays: Sequence[Array]) -> Value:
    return tuple(arrays) if step.shape.is_tuple else arrays[0]


@rule(ops.ReplicaId, ops.PartitionId)
def _device_number(op: ops.Op, step: Step) -> Array:
    device = _device(step)
    return np.array(divmod(device.number, device.grid.partitions)[isinstance(op, ops.PartitionId)], np.uint32)


@rule(ops.AllReduce, ops.ReduceScatter)
def _reduce(op: ops.AllReduce | ops.ReduceScatter, step: Step, *arrays: Array) -> Value:
    results = []
    for parts in _gather(op, step, arrays):
        widened = [convert(part, op.to_apply.root.shape.dtype) for part in parts]
        total = functools.reduce(lambda x, y: step.machine.map(op.to_apply, [x, y])[0], widened)
        if isinstance(op, ops.ReduceScatter):
            total = np.split(total, len(parts), op.dimensions[0])[_group(op, step).index(_device(step).number)]
        results.append(convert(total, dtypes.from_numpy(parts[0].dtype)))
    return _result(step, results)


@rule(ops.AllGather)
def _all_gather(op: ops.AllGather, step: Step, *arrays: Array) -> Value:
    return _result(step, [np.concatenate(parts, op.dimensions[0]) for parts in _gather(op, step, arrays)])


@rule(ops.AllToAll)
def _all_to_all(op: ops.AllToAll, step: Step, *arrays: Array) -> Value:
    if not op.dimensions:
        return tuple(_scatter(op, step, arrays))
    pieces = np.split(arrays[0], len(_group(op, step)), op.dimensions[0])
    return np.concatenate(_scatter(op, step, pieces), op.dimensions[0])


def ragged_updates(device: Device, label: str, lists: Sequence[Array], rows: int, room: int) -> list[tuple[int, ...]]:
    """The start, the size and the place of each run of rows that a ragged all-to-all sends, checked."""
    updates = list(zip(*(numbers.tolist() for numbers in lists), strict=True))
    for start, size, place in updates:
        if size and not (min(start, size, place) >= 0 and start + size <= rows and place + size <= room):
            raise device.failure(
                f"{label} on device {device.number} sends {size} rows from {start} of {rows} to {place} of {room}"
            )
    return updates


@rule(ops.RaggedAllToAll)
def _ragged_all_to_all(op: ops.RaggedAllToAll, step: Step, x: Array, base: Array, *lists: Array) -> Array:
    """A sender says where its rows go, so the receive sizes add nothing."""
    updates = ragged_updates(_device(step), label_of(step.instr), lists[:3], len(x), len(base))
    parcels = [(np.array(place), x[start : start + size]) for start, size, place in updates]
    members, result = len(_group(op, step)), base.copy()
    each = len(parcels) // members
    for received in _scatter(op, step, [tuple(parcels[j * each : (j + 1) * each]) for j in range(members)]):
        for place, rows in received:
            result[int(place) :][: len(rows)] = rows
    return result


@rule(ops.CollectivePermute, ops.CollectiveBroadcast)
def _pass_on(op: ops.Collective, step: Step, *arrays: Array) -> Value:
    device = _device(step)
    pairs = op.device_groups(device.grid)
    if isinstance(op, ops.CollectiveBroadcast):
        pairs = tuple((group[0], member) for group in pairs for member in group)
    outgoing = {target: arrays for source, target in pairs if source == device.number}
    received = _exchange(step, outgoing, [source for source, target in pairs if target == device.number])
    return _result(step, received[0]) if received else _zeros(step.shape)


@rule(ops.CollectiveMetadata)
def _metadata(op: ops.CollectiveMetadata, step: Step, *arrays: Array) -> Array:
    table = np.zeros(step.shape.dims, np.uint64)
    table[:2] = _group(op, step).index(_device(step).number), table[3:].ctypes.data
    table[3:] = np.ravel(_gather(op, step, [np.array(x.ctypes.data, np.uint64) for x in arrays]))
    return table


def _is_for(instr: Instr, device: Device) -> bool:
    """A sharding may give a transfer with the host to a single device."""
    only = _ONE_DEVICE.search(instr.attributes.get("sharding", ""))
    return not only or int(only[1]) == device.number


@rule(ops.Send)
def _send(op: ops.Send, step: Step, data: Value, token: Array) -> Value:
    device, instr = _device(step), step.instr
    if not op.is_host_transfer:
        for source, target in transfer_pairs(instr, device.grid):
            if source == device.number:
                device.post(target, op.channel_id, (_outline(instr.operands[0].shape), _copied(data)))
    elif _is_for(instr, device):
        device.to_host(op.channel_id, _copied(data), label_of(instr))
    return data, np.zeros((), np.uint32), _TOKEN


@rule(ops.Recv)
def _recv(op: ops.Recv, step: Step, token: Array) -> Value:
    return _zeros(step.shape)


@rule(ops.Done)
def _done(op: ops.Done, step: Step, started: Value) -> Value:
    [start] = step.instr.operands
    if not isinstance(start.op, ops.Transfer):
        raise UnsupportedError(f"{label_of(step.instr)} has not been expanded", location=step.instr.location)
    return _TOKEN if isinstance(start.op, ops.Send) else (_received(start, start.op, _device(step)), _TOKEN)


def _received(recv: Instr, op: ops.Transfer, device: Device) -> Value:
    shape, label = recv.shape.elements[0], label_of(recv)
    if op.is_host_transfer:
        return _copied(device.from_host(op.channel_id, shape, label)) if _is_for(recv, device) else _zeros(shape)
    for source, target in transfer_pairs(recv, device.grid):
        if target == device.number:
            sent, data = device.receive(source, op.channel_id, label)
            if sent != _outline(shape):
                raise device.failure(f"{label} on device {target} takes {shape}, but device {source} sent {sent}")
            return data
    return _zeros(shape)


def _outline(shape: Shape) -> str:
    return str(shape.map_leaves(lambda leaf: leaf.with_dims(leaf.dims)))


@rule(ops.Infeed)
def _infeed(op: ops.Infeed, step: Step, token: Array) -> Value:
    device, shape = _device(step), step.shape.elements[0]
    fed = device.from_host("infeed", shape, label_of(step.instr)) if _is_for(step.instr, device) else _zeros(shape)
    return _copied(fed), _TOKEN


@rule(ops.Outfeed)
def _outfeed(op: ops.Outfeed, step: Step, data: Value, token: Array) -> Array:
    if _is_for(step.instr, device := _device(step)):
        device.to_host("outfeed", _copied(data), label_of(step.instr))
    return _TOKEN
