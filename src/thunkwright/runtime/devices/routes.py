"""Where the devices of a program are, and how those of this process reach the others."""

import queue
from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from thunkwright.errors import LimitError
from thunkwright.runtime.devices.connection import Connection
from thunkwright.runtime.devices.links import MOST_DEVICES, THIS_PROCESS, Place
from thunkwright.runtime.devices.rings import Pair
from thunkwright.runtime.host import address_of, aligned_zeros


class Placement(NamedTuple):
    ranks: tuple[int, ...]  # of the process that has each device
    own_rank: int = 0
    connection: Connection | None = None  # unless no device of this process talks to one of another

    @staticmethod
    def in_one_process(count: int) -> "Placement":
        return Placement((0,) * count)

    @property
    def own_devices(self) -> list[int]:
        return [number for number, rank in enumerate(self.ranks) if rank == self.own_rank]


class Routes:
    """What the devices of this process share, for one run at a time."""

    def __init__(self, placement: Placement) -> None:
        self.ranks, self.own_rank, self.connection = placement
        self.slots, counts = list[int](), Counter[int]()
        for rank in self.ranks:
            self.slots.append(counts[rank])
            counts[rank] += 1
        self._slot_count = max(counts.values())
        if self._slot_count > MOST_DEVICES:
            raise LimitError(f"one process can run {MOST_DEVICES} devices, not {self._slot_count}", remedy="use MPI")
        if self.connection and self._slot_count**2 > self.connection.state["tag_count"]:
            raise LimitError(f"MPI has too few tags for {self._slot_count} devices in one process", remedy="use fewer")
        places = (
            Place.pack(rank=THIS_PROCESS if rank == self.own_rank else rank, slot=slot)
            for rank, slot in zip(self.ranks, self.slots, strict=True)
        )
        self._places = np.array(list(places), np.int64)
        self.pairs = aligned_zeros(self._slot_count**2 * Pair.size)
        self._mail: dict[Hashable, queue.SimpleQueue[Any]] = {}

    def link_fields(self) -> dict[str, int]:
        return {
            "places": address_of(self._places),
            "slot_count": self._slot_count,
            "pairs": address_of(self.pairs),
            "mpi": self.connection.state.address if self.connection else 0,
        }

    def connection_to(self, device: int) -> Connection | None:
        """None if it is in this process."""
        return None if self.ranks[device] == self.own_rank else self.connection

    def mailbox(self, key: Hashable) -> "queue.SimpleQueue[Any]":
        return self._mail.setdefault(key, queue.SimpleQueue())
