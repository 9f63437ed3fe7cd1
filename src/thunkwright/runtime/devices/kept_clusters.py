"""Clusters that native code starts. They are kept for later runs, and Python only sees to long waits and failures."""

import functools
import os
import threading
from collections.abc import Callable

import numpy as np

from thunkwright.errors import DeviceError
from thunkwright.ir.groups import DeviceGrid
from thunkwright.runtime.devices import links
from thunkwright.runtime.devices.local import Cluster
from thunkwright.runtime.devices.routes import Placement
from thunkwright.runtime.devices.starting import ClusterState, DeviceState, Shelf
from thunkwright.runtime.devices.structs import OwnedStruct
from thunkwright.runtime.host import add_reference, address_of, aligned_zeros


@functools.cache
def shelf_for(grid: DeviceGrid, timeout: float, placement: Placement) -> int:
    """Its address. Programs with the same arrangement of devices share their threads."""
    shelf = OwnedStruct(Shelf)
    os.register_at_fork(after_in_child=functools.partial(shelf.set, mutex=0, first=0))  # a child has no threads
    add_reference(shelf)
    return shelf.address


class KeptCluster(Cluster):
    def __init__(self, grid: DeviceGrid, timeout: float, placement: Placement) -> None:
        super().__init__(grid, {}, timeout, placement)
        self.state = OwnedStruct(ClusterState, python_object=id(self), thread_key=links.thread_key.value)
        self._states = aligned_zeros(len(self.devices) * DeviceState.size).view(np.int64)
        self._states[:] = np.ravel(
            [DeviceState.pack(cluster=self.state.address, link=x.link.address) for x in self.devices]
        )
        self.state.set(
            devices=address_of(self._states), device_count=len(self.devices), mpi=self.routes.link_fields()["mpi"]
        )
        add_reference(self)  # its threads never end

    def serve(self, task: Callable[[], None]) -> None:
        """No Python lies below a device to catch an exception, so it is kept. That of a signal's handler goes on."""
        try:
            task()
        except BaseException as error:
            if threading.get_ident() == threading.main_thread().ident and not isinstance(error, DeviceError):
                raise
            self.fail(error)

    def recover(self) -> None:
        """Forget a run that was stopped."""
        for device in self.devices:
            device.abandon()
            device.link.set(stopped=0, fault=0)
        self.routes.pairs.fill(0)
        self.errors.clear()
        self.state.set(needs_recovery=0)
