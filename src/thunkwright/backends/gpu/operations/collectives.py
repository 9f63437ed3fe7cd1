"""Collectives on NCCL and NVSHMEM."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from thunkwright.backends.gpu.operations.base import Communication, Regions
from thunkwright.backends.gpu.operations.reductions import (
    NCCL_BYTE,
    NCCL_OPERATORS,
    NCCL_TYPES,
    NVSHMEM_TYPES,
    NVSHMEM_WORLD,
    Reduction,
)
from thunkwright.backends.gpu.runtime.driver import Region
from thunkwright.backends.gpu.runtime.network import Network, Team
from thunkwright.interpreter.devices import ragged_updates
from thunkwright.ir import Shape, ops
from thunkwright.ir.groups import Groups


@contextlib.contextmanager
def grouped(network: Network) -> Iterator[None]:
    """NCCL starts the calls made meanwhile together, so none waits for another."""
    network.nccl.group_start()
    try:
        yield
    finally:
        network.nccl.group_end()


@dataclass(frozen=True, eq=False)
class DeviceNumber(Communication):
    of_partition: bool

    def enqueue(self, network: Network, stream: int, inputs: Regions, outputs: Regions) -> None:
        device = network.device
        network.gpu.driver.fill(outputs[0], divmod(device.number, device.grid.partitions)[self.of_partition], stream)

    def __str__(self) -> str:
        return "partition-id" if self.of_partition else "replica-id"


@dataclass(frozen=True, eq=False)
class InGroups(Communication):
    """A device that is in no group gets zeros."""

    op: ops.Collective
    groups: Groups
    overlaps = True

    def connect(self, network: Network) -> None:
        for group in self.groups:
            network.join(Team(group))

    def group_of(self, network: Network) -> tuple[int, ...]:
        return next((group for group in self.groups if network.device.number in group), ())

    def __str__(self) -> str:
        return f"nccl {self.op.opcode}"


@dataclass(frozen=True, eq=False)
class Collective(InGroups):
    """A reduction, a gather, an all-to-all or a broadcast. Those that only move data move bytes."""

    reduction: Reduction | None = None

    def enqueue(self, network: Network, stream: int, inputs: Regions, outputs: Regions) -> None:
        if not (group := self.group_of(network)):
            for y in outputs:
                network.gpu.driver.fill(y, 0, stream)
            return
        nccl, where = network.nccl, (network.communicators[Team(group)], stream)
        with grouped(network):
            for x, y in (pair for pair in zip(inputs, outputs, strict=True) if pair[0].size):
                if self.reduction:
                    operator, dtype = self.reduction
                    reduce = nccl.all_reduce if isinstance(self.op, ops.AllReduce) else nccl.reduce_scatter
                    how = NCCL_TYPES.index(dtype), NCCL_OPERATORS.index(operator)
                    reduce(x.address, y.address, y.size // dtype.size, *how, *where)
                elif isinstance(self.op, ops.AllGather):
                    nccl.all_gather(x.address, y.address, x.size, NCCL_BYTE, *where)
                elif isinstance(self.op, ops.CollectiveBroadcast):
                    nccl.broadcast(x.address, y.address, x.size, NCCL_BYTE, 0, *where)
                else:
                    piece = x.size // len(group)
                    for rank in range(len(group)):
                        nccl.send(x.address + rank * piece, piece, NCCL_BYTE, rank, *where)
                        nccl.recv(y.address + rank * piece, piece, NCCL_BYTE, rank, *where)

    def __str__(self) -> str:
        return super().__str__() + (f" {self.reduction.operator}" if self.reduction else "")


@dataclass(frozen=True, eq=False)
class Permute(InGroups):
    """Its one group is all devices."""

    pairs: Groups

    def peers(self, network: Network) -> tuple[list[int], list[int]]:
        """The device's target and its source, each if it has one."""
        me = network.device.number
        return [pair[1] for pair in self.pairs if pair[0] == me], [pair[0] for pair in self.pairs if pair[1] == me]

    def enqueue(self, network: Network, stream: int, inputs: Regions, outputs: Regions) -> None:
        (targets, sources), where = self.peers(network), (network.communicators[Team(self.groups[0])], stream)
        with grouped(network):
            for x, y in (pair for pair in zip(inputs, outputs, strict=True) if pair[0].size):
                for target in targets:
                    network.nccl.send(x.address, x.size, NCCL_BYTE, target, *where)
                for source in sources:
                    network.nccl.recv(y.address, y.size, NCCL_BYTE, source, *where)
                if not sources:
                    network.gpu.driver.fill(y, 0, stream)


@dataclass(frozen=True, eq=False)
class RaggedAllToAll(InGroups):
    """The host reads the offsets and the sizes, since NCCL takes those as numbers."""

    operands: tuple[Shape, ...]
    label: str

    def enqueue(self, network: Network, stream: int, inputs: Regions, outputs: Regions) -> None:
        driver, group, (x, base, *_), [y] = network.gpu.driver, self.group_of(network), inputs, outputs
        network.settle(stream)
        lists = [np.empty(shape.dims, shape.dtype.numpy) for shape in self.operands[2:5]]
        for numbers, region in zip(lists, inputs[2:], strict=False):
            driver.download(numbers, region.address, stream)
        updates = ragged_updates(network.device, self.label, lists, self.operands[0].dims[0], self.operands[1].dims[0])
        each, row = len(updates) // len(group), x.size // max(self.operands[0].dims[0], 1)
        outgoing = [updates[rank * each :][:each] for rank in range(len(group))]
        incoming = network.exchange(group, outgoing, self.label)
        driver.copy(y.address, base, stream)
        where = network.communicators[Team(group)], stream
        with grouped(network):
            for rank, (sent, received) in enumerate(zip(outgoing, incoming, strict=True)):
                for start, size, _ in (update for update in sent if update[1] * row):
                    network.nccl.send(x.address + start * row, size * row, NCCL_BYTE, rank, *where)
                for _, size, place in (update for update in received if update[1] * row):
                    network.nccl.recv(y.address + place * row, size * row, NCCL_BYTE, rank, *where)


class Metadata(InGroups):
    """A table of the device's rank, the address of the rest, no multicast address, and all members' addresses."""

    overlaps = False

    def connect(self, network: Network) -> None:
        """It needs no library."""

    def enqueue(self, network: Network, stream: int, inputs: Regions, outputs: Regions) -> None:
        group, [table] = self.group_of(network), outputs
        addresses = network.exchange(group, [[x.address for x in inputs]] * len(group), self.op.opcode)
        header = [group.index(network.device.number), table.address + 3 * 8, 0]
        words = np.array(header + np.transpose(addresses).ravel().tolist(), np.uint64)
        network.gpu.driver.upload(table.address, words, stream)

    def __str__(self) -> str:
        return self.op.opcode


@dataclass(frozen=True, eq=False)
class OnNvshmem(Communication):
    """A permute, or a reduction over all devices, by way of two halves of symmetric memory."""

    plain: Collective | Permute
    largest: int  # operand, in bytes
    overlaps = True

    @property
    def _half(self) -> int:
        return (self.largest // 256 + 1) * 256

    def connect(self, network: Network) -> None:
        network.reserve_symmetric(2 * self._half)
        if not network.symmetric[0]:
            self.plain.connect(network)

    def enqueue(self, network: Network, stream: int, inputs: Regions, outputs: Regions) -> None:
        if not (sent := network.symmetric[0]):
            self.plain.enqueue(network, stream, inputs, outputs)
            return
        driver, nvshmem, received = network.gpu.driver, network.nvshmem, sent + self._half
        for x, y in (pair for pair in zip(inputs, outputs, strict=True) if pair[0].size):
            driver.copy(sent, x, stream)
            nvshmem.barrier_all_on_stream(stream)  # after which no device still reads what it received before
            if isinstance(self.plain, Permute):
                targets, sources = self.plain.peers(network)
                if not sources:
                    driver.fill(Region(received, y.size), 0, stream)
                for target in targets:
                    nvshmem.putmem_on_stream(received, sent, x.size, target, stream)
            else:
                assert self.plain.reduction
                operator, dtype = self.plain.reduction
                reduce = getattr(nvshmem, f"{NVSHMEM_TYPES[dtype]}_{operator}_reduce_on_stream")
                reduce(NVSHMEM_WORLD, received, sent, x.size // dtype.size, stream)
            nvshmem.barrier_all_on_stream(stream)
            driver.copy(y.address, Region(received, y.size), stream)
        nvshmem.barrier_all_on_stream(stream)  # the next may divide the memory otherwise

    def __str__(self) -> str:
        return str(self.plain).replace("nccl", "nvshmem")
