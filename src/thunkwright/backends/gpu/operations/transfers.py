"""Sends and receives between devices.

A send never waits for its receiver, but NCCL's does. So each channel from one device to another has a communicator
and a stream of its own, which sends a copy.
"""

from dataclasses import dataclass

from thunkwright.backends.gpu.operations.base import Communication, Regions
from thunkwright.backends.gpu.operations.collectives import grouped
from thunkwright.backends.gpu.operations.reductions import NCCL_BYTE
from thunkwright.backends.gpu.runtime.network import Network, Team
from thunkwright.ir.groups import Groups

_SENDER, _RECEIVER = 0, 1  # ranks


@dataclass(frozen=True, eq=False)
class _Transfer(Communication):
    pairs: Groups
    channel: int

    def connect(self, network: Network) -> None:
        for pair in self.pairs:
            if pair[0] != pair[1] and network.join(team := Team(pair, self.channel)):
                # NCCL's first transfer blocks the host until the peer makes its call, so that is got over with here.
                byte, sends = network.gpu.pool.allocate(1), network.device.number == pair[_SENDER]
                move, peer = (network.nccl.send, _RECEIVER) if sends else (network.nccl.recv, _SENDER)
                move(byte.address, 1, NCCL_BYTE, peer, network.communicators[team], network.gpu.main)

    def _team(self, network: Network, rank: int) -> Team | None:
        return next((Team(pair, self.channel) for pair in self.pairs if pair[rank] == network.device.number), None)

    def __str__(self) -> str:
        return f"nccl {type(self).__name__.lower()}"


class Send(_Transfer):
    def enqueue(self, network: Network, stream: int, inputs: Regions, outputs: Regions) -> None:
        if not (team := self._team(network, _SENDER)):
            return
        gpu, driver = network.gpu, network.gpu.driver
        own = gpu.stream(team)
        if driver.is_idle(own):
            network.sending.pop(own, None)
        copies = [gpu.pool.allocate(x.size) for x in inputs if x.size]
        for copy, x in zip(copies, (x for x in inputs if x.size), strict=True):
            driver.copy(copy.address, x, stream)
        if team not in network.communicators:
            network.own_mail.setdefault(self.channel, []).append(copies)
            return
        network.sending.setdefault(own, []).extend(copies)
        driver.wait(own, driver.record(stream))
        with grouped(network):
            for copy in copies:
                network.nccl.send(copy.address, copy.size, NCCL_BYTE, _RECEIVER, network.communicators[team], own)


class Recv(_Transfer):
    def enqueue(self, network: Network, stream: int, inputs: Regions, outputs: Regions) -> None:
        driver, arrays = network.gpu.driver, [y for y in outputs if y.size]
        if not (team := self._team(network, _RECEIVER)):
            for y in arrays:
                driver.fill(y, 0, stream)
        elif team in network.communicators:
            with grouped(network):
                for y in arrays:
                    network.nccl.recv(y.address, y.size, NCCL_BYTE, _SENDER, network.communicators[team], stream)
        else:
            mail = network.own_mail.get(self.channel)
            if not mail or [x.size for x in mail[0]] != [y.size for y in arrays]:
                raise network.device.failure(
                    f"device {network.device.number} has not sent itself what it takes on channel {self.channel}"
                )
            for copy, y in zip(mail.pop(0), arrays, strict=True):
                driver.copy(y.address, copy.region, stream)
