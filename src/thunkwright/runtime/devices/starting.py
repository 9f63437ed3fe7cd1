"""Native code that runs a program on all the devices of a cluster, with no Python on the way.

The caller runs the first device. Each other has a thread, which is kept for the next run. Once the caller is done, it
takes any device whose thread has not yet woken, so a short program with no collectives waits for nobody.
"""

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value
from thunkwright.runtime.core import driver, processor, system, threads
from thunkwright.runtime.core.driver import DriverState
from thunkwright.runtime.core.language import AtomicField, Field, Procedure, Struct, Word, call, leave_if, start_thread
from thunkwright.runtime.core.mutexes import holding
from thunkwright.runtime.devices.links import Link
from thunkwright.runtime.devices.mpi_calls import Mpi

_IDLE_NS = 300_000  # before a waiting thread sleeps. That is longer than JAX takes between two calls
_POLL_MILLISECONDS = 20


class Shelf(Struct):
    """The idle clusters for one arrangement of devices."""

    mutex = Field()
    first = Field()


class ClusterState(Struct, alignment=128):
    """It lasts as long as the process."""

    python_object = Field()
    next = Field()  # on its shelf
    needs_recovery = Field()  # its last run was stopped, so Python has to clear its links before the next
    devices = Field()
    device_count = Field()
    threads = Field()  # that have been started
    thread_key = Field()  # under which kernels find their link
    mpi = Field()
    commands = Field()
    runs = AtomicField(at=128)  # that have begun. Idle threads sleep on this
    sleepers = AtomicField()
    unfinished = AtomicField(at=256)  # devices. The caller sleeps on this
    caller_asleep = AtomicField()

    def device(self, position: Word) -> "DeviceState":
        return DeviceState.item(self.devices, position)


class DeviceState(Struct, alignment=128):
    """One device of a cluster."""

    cluster = Field()
    link = Field()
    run = Field()  # its `DriverState`
    is_offered = AtomicField()  # whoever clears this runs the device


@Procedure
def take_cluster(fn: Function, address: Value) -> Value:
    """Null if the shelf is empty."""
    shelf = Shelf(address)
    with holding(shelf.address_of("mutex")):
        cluster = ClusterState(shelf.first)
        with fn.when(cluster.address.ne(0)):
            shelf.first = cluster.next
    return cluster.address


@Procedure
def shelve_cluster(fn: Function, address: Value, cluster: Value) -> None:
    shelf = Shelf(address)
    with holding(shelf.address_of("mutex")):
        ClusterState(cluster).next, shelf.first = shelf.first, cluster


@Procedure
def stop_devices(fn: Function, address: Value) -> None:
    cluster = ClusterState(address)
    cluster.needs_recovery = 1
    with fn.loop(0, cluster.device_count) as position:
        DriverState(cluster.device(position).run).stopped = 1


@Procedure
def run_if_offered(fn: Function, address: Value, python_thread: Value) -> None:
    device = DeviceState(address)
    leave_if(~device.is_offered.swap_if(1, 0))
    cluster, run = ClusterState(device.cluster), DriverState(device.run)
    with fn.when(run.stopped.eq(0)):
        outer = call(fn, "pthread_getspecific", cluster.thread_key)
        call(fn, "pthread_setspecific", cluster.thread_key, device.link)
        run.python_thread = python_thread
        driver.drive(fn, run.address, cluster.commands)
        call(fn, "pthread_setspecific", cluster.thread_key, outer)
    has_stopped = run.stopped.ne(0)
    with fn.when(has_stopped, rare=True):
        stop_devices(fn, cluster.address)
    Link(device.link).has_finished = ~has_stopped
    with fn.when(cluster.unfinished.add(-1).eq(0)), fn.when(cluster.caller_asleep.add(0).ne(0)):
        system.wake(cluster.unfinished.address)


@Procedure
def await_offer(fn: Function, address: Value) -> None:
    device, cluster = DeviceState(address), ClusterState(DeviceState(address).cluster)
    threads.spin(fn, lambda: device.is_offered.load().ne(0), _IDLE_NS)
    runs = cluster.runs.load()
    cluster.sleepers.add(1)
    with fn.when(device.is_offered.load().eq(0)):
        system.sleep_while(cluster.runs.address, runs)
    cluster.sleepers.add(-1)


@Procedure
def device_thread(fn: Function, device: Value) -> None:
    with fn.repeat():
        await_offer(fn, device)
        run_if_offered(fn, device, 0)


@Procedure
def start_threads(fn: Function, address: Value) -> int:
    """Zero if the system refuses one."""
    cluster = ClusterState(address)
    with fn.loop(cluster.threads + 1, cluster.device_count) as position:
        leave_if(~start_thread(device_thread.address(fn), cluster.device(position).address))
        cluster.threads = position
    return 1


@Procedure
def await_devices(fn: Function, address: Value) -> None:
    """The first device's run goes on polling for signals."""
    cluster = ClusterState(address)
    first = DriverState(cluster.device(0).run)
    threads.spin(fn, lambda: cluster.unfinished.load().eq(0), _IDLE_NS)
    callers_mode = processor.swap_float_mode(first.float_mode)  # which `poll` leaves behind
    cluster.caller_asleep.add(1)
    with fn.repeat() as stop_if:
        unfinished = cluster.unfinished.load()
        stop_if(unfinished.eq(0))
        system.doze_while(cluster.unfinished.address, unfinished, _POLL_MILLISECONDS)
        with fn.when(driver.poll(fn, first.address).ne(0)):
            stop_devices(fn, address)
    cluster.caller_asleep.add(-1)
    processor.swap_float_mode(callers_mode)


@Procedure
def drive_together(fn: Function, address: Value, first_run: Value, stride: Value, commands: Value) -> Value:
    """`driver.drive` for runs that lie `stride` bytes apart. The first stands for all: it gets any other's failure."""
    cluster, first = ClusterState(address), DriverState(first_run)
    python_thread, cluster.commands = first.python_thread, commands
    cluster.unfinished.store(cluster.device_count)
    with fn.loop(0, cluster.device_count) as position:
        device = cluster.device(position)
        device.run, Link(device.link).has_finished = first_run + position * stride, 0
    with fn.loop(0, cluster.device_count) as position:
        cluster.device(position).is_offered.store(1)
    cluster.runs.add(1)
    with fn.when(cluster.sleepers.add(0).ne(0)):
        system.wake(cluster.runs.address)
    with fn.loop(0, cluster.device_count) as position:
        run_if_offered(fn, cluster.device(position).address, python_thread)
    await_devices(fn, address)
    with fn.when(cluster.needs_recovery.ne(0), rare=True):
        with fn.loop(1, cluster.device_count) as position:
            first.failure.swap_if(0, DriverState(cluster.device(position).run).failure.load())
        with fn.when(cluster.mpi.ne(0)):
            Mpi(cluster.mpi).is_out_of_step.store(1)
    return first.stopped
