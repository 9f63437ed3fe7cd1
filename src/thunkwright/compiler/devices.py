"""Programs that involve several devices or the host. A backend compiles one device's program, and each runs it."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from thunkwright.compiler.request import Request
from thunkwright.errors import ArgumentError, OptionError
from thunkwright.ir import Module, ops
from thunkwright.ir.groups import DeviceGrid
from thunkwright.options import Options
from thunkwright.passes.expand.collectives import is_metadata_call
from thunkwright.passes.expand.shards import mesh_size
from thunkwright.runtime.devices import local, mpi
from thunkwright.runtime.devices.routes import Placement
from thunkwright.runtime.executable import Executable
from thunkwright.target import find_target


def with_device_count(request: Request) -> Request:
    """The request with the devices counted in its module, the cores shared out among them, and their kind settled."""
    module, options = request.verified_module(), request.options
    if DeviceGrid.of(module.attributes).devices == 1:
        if (partitions := mesh_size(module)) > 1:
            module.attributes["num_partitions"] = str(partitions)
        elif options.devices:
            module.attributes["replica_count"] = str(options.devices)
    count = DeviceGrid.of(module.attributes).devices
    if options.devices not in (None, count):
        raise OptionError(f"the program is for {count} devices, not {options.devices}", remedy="leave out `devices`")
    if options.threads is None and _needs_peers(module):
        threads = max(1, find_target().threads // (mpi.devices_on_these_cores() or count))
        options = dataclasses.replace(options, threads=threads)
    if options.shared_memory is None:
        options = dataclasses.replace(options, shared_memory=count > 1 and not mpi.may_be_launched())
    return Request(module, options)


def _needs_peers(module: Module) -> bool:
    """Whether a run of device 0 alone would leave something out."""
    if DeviceGrid.of(module.attributes).devices == 1:
        return False
    return mesh_size(module) > 1 or any(_is_for_peers(x.op) for x in module.instructions())


def _is_for_peers(op: ops.Op) -> bool:
    if isinstance(op, ops.Transfer):
        return not op.is_host_transfer
    return _is_one_of(op, ops.Collective, ops.ReplicaId, ops.PartitionId)


def _communicates(op: ops.Op) -> bool:
    return _is_for_peers(op) and not isinstance(op, ops.ReplicaId | ops.PartitionId)


def _needs_python(op: ops.Op) -> bool:
    return _is_one_of(op, ops.Transfer, ops.Infeed, ops.Outfeed, ops.RaggedAllToAll)


def _is_one_of(op: ops.Op, *kinds: type[ops.Op]) -> bool:
    plain = op.wrapped if isinstance(op, ops.Start) else op
    return isinstance(plain, kinds) or is_metadata_call(plain)


class OnDevices(Executable):
    """`one` is a device's program. It `communicates` if it waits for other devices, for at most `timeout` seconds."""

    __slots__ = ("_runner", "communicates", "grid", "one", "timeout")

    def __init__(self, one: Executable, request: Request) -> None:
        assert isinstance(request.program, Module)
        self._runner = runner = _Runner(one, request.program, request.options)
        is_plain = not runner.needs_peers and not any(_needs_python(x.op) for x in request.program.instructions())
        super().__init__(
            one.__call__ if is_plain else runner.call, one._signature, one.temp_bytes, lambda: (one.module, one.thunks)
        )
        self.devices, self.handlers = runner.grid.devices, runner.handlers
        self.one, self.grid, self.timeout = one, runner.grid, request.options.collective_timeout
        self.communicates = any(_communicates(x.op) for x in request.program.instructions())

    def run_placed(self, placement: Placement, arguments: Sequence[Sequence[Any]]) -> list[Any]:
        """Run the devices that this process has. No two may be given the same array to overwrite."""
        return local.Cluster(self.grid, self.handlers, self.timeout, placement).run(self.one, arguments)

    def _run_each(self, arguments: Sequence[Sequence[Any]]) -> list[Any]:
        return self._runner.run_each(arguments)


class _Runner:
    def __init__(self, one: Callable[..., Any], module: Module, options: Options) -> None:
        self.grid = DeviceGrid.of(module.attributes)
        self.handlers: dict[str | int, Callable[..., Any]] = {}
        self._one, self._donated, self.needs_peers = one, options.donate, _needs_peers(module)
        self._backend = options.backend
        self._settings = self.grid, self.handlers, options.collective_timeout

    def call(self, *arguments: Any) -> Any:
        count = self.grid.devices
        if not self.needs_peers:
            return local.Cluster(DeviceGrid(), *self._settings[1:]).run_alone(self._one, arguments)
        if rank := mpi.world():
            return rank.run(self._one, arguments, *self._settings)
        raise ArgumentError(
            f"the program runs on {count} devices",
            remedy=f"call run_replicated with {count} tuples of arguments, or start Python with mpiexec -n {count}",
        )

    def run_each(self, arguments: Sequence[Sequence[Any]]) -> list[Any]:
        if self.grid.devices == 1:
            return [self.call(*arguments[0])]
        if self._backend.startswith("cuda"):
            from thunkwright.backends.gpu.runtime.calls import run_together  # only a user of GPUs pays for the import

            return run_together(
                self._backend, lambda own: local.Cluster(*self._settings).run(self._one, own), arguments
            )
        # Devices may have been given the same array, which none of them may then overwrite.
        owned = [[copy.deepcopy(x) if n in self._donated else x for n, x in enumerate(given)] for given in arguments]
        return local.Cluster(*self._settings).run(self._one, owned)
