"""The processes of `jax.distributed`, joined by MPI."""

import socket
import time
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from thunkwright.errors import DeviceError
from thunkwright.jax.pjrt import Topology
from thunkwright.options import Options
from thunkwright.runtime.devices import mpi
from thunkwright.runtime.devices.connection import NAP_SECONDS, connection
from thunkwright.systems import this_system


class Member(NamedTuple):
    """What a rank tells the others."""

    process: int
    device_count: int
    cores: Hashable = None  # the same for ranks that run on the same cores of one machine


def join(process: int, process_count: int, device_count: int) -> Topology:
    """All processes call it."""
    ranks = connection().size if mpi.may_be_launched() else 1
    if ranks != process_count:
        raise DeviceError(
            f"jax.distributed has {process_count} processes, but MPI has {ranks} rank{'s' * (ranks > 1)}",
            remedy=f"start the job with mpiexec -n {process_count}, since thunkwright's collectives go through MPI",
        )
    if not connection().serves_threads:
        raise DeviceError("MPI was started for use by one thread", remedy="start it with MPI_THREAD_MULTIPLE")
    connection().connect(_wait_for_all)
    own = Member(process, device_count, (socket.gethostname(), this_system().core_numbers()))
    members = connection().gather(own)
    mpi.share_cores_among(sum(member.device_count for member in members if member.cores == own.cores))
    return topology_of(members, process)._replace(connection=connection())


def topology_of(members: Sequence[Member], own_process: int) -> Topology:
    """From the member at each rank. Ids count up through the processes, in JAX's order of them."""
    ranks = sorted(range(len(members)), key=lambda rank: members[rank].process)
    processes = tuple(members[rank].process for rank in ranks for _ in range(members[rank].device_count))
    return Topology(processes, own_process, tuple(ranks))


def _wait_for_all(request: Any) -> None:
    timeout, since = Options.resolve().collective_timeout, time.monotonic()
    while not request.Test():
        time.sleep(NAP_SECONDS)
        if time.monotonic() - since > timeout:
            connection().give_up()
            raise DeviceError(
                f"rank {connection().rank} waited {timeout:g} s for the others to start their backend",
                remedy="have every process use JAX's devices, or raise collective_timeout",
            )
