"""Getting the threads and links on which a call runs several devices. Python makes them once, and they are kept."""

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value
from thunkwright.jax.pjrt.api import Status
from thunkwright.jax.pjrt.core import python
from thunkwright.jax.pjrt.core.handles import Loaded, outcome
from thunkwright.runtime.core.language import Procedure, leave_if, memory
from thunkwright.runtime.devices import mpi_calls, starting
from thunkwright.runtime.devices.mpi_calls import Mpi
from thunkwright.runtime.devices.starting import ClusterState


@Procedure
def make_ready(fn: Function, address: Value) -> Value:
    """Gives an error, or null."""
    cluster = ClusterState(address)
    with fn.when(cluster.needs_recovery.ne(0), rare=True):
        error = python.serve(fn, "recover_cluster", address)
        leave_if(error.ne(0), error)
    no_thread = outcome(fn, Status.RESOURCE_EXHAUSTED, "the system refuses a thread for each device")
    leave_if(starting.start_threads(fn, address).eq(0), no_thread)
    with fn.when(cluster.mpi.ne(0)), fn.when(mpi_calls.claim(fn, cluster.mpi).eq(0), rare=True):
        fn.leave(python.serve(fn, "refuse_cluster", address))
    return fn.index(0)


@Procedure
def borrow_cluster(fn: Function, loaded: Value, found: Value) -> Value:
    """Store one that is ready to run the executable, or else give an error."""
    cluster, shelf = memory(found), Loaded(loaded).shelf
    cluster[0] = starting.take_cluster(fn, shelf)
    with fn.when(cluster[0].eq(0), rare=True):
        error = python.serve(fn, "make_cluster", loaded, found)
        leave_if(error.ne(0), error)
    refusal = make_ready(fn, cluster[0])
    with fn.when(refusal.ne(0), rare=True):
        starting.shelve_cluster(fn, shelf, cluster[0])
    return refusal


@Procedure
def return_cluster(fn: Function, loaded: Value, cluster: Value) -> None:
    with fn.when(ClusterState(cluster).mpi.ne(0)):
        Mpi(ClusterState(cluster).mpi).is_claimed.store(0)
    starting.shelve_cluster(fn, Loaded(loaded).shelf, cluster)
