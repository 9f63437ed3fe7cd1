"""The thread pool.

A launch deals its tasks out in contiguous ranges, one to each participant's seat, and the caller is participant 0.
Each takes tasks one at a time from the front of its own range, then from the back of the others'. So the caller only
ever waits for a task that has begun, never for a worker to wake.

A seat's job is only read after one of its tasks has been claimed. The launch cannot end before that task is counted,
so a worker that was descheduled for many launches still never sees a stale job.
"""

from collections.abc import Callable

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value, intrinsic, select
from thunkwright.runtime.core import processor, system
from thunkwright.runtime.core.language import (
    AtomicField,
    Field,
    Procedure,
    Struct,
    Word,
    call,
    fence,
    leave_if,
    start_thread,
    symbol,
)

MAX_THREADS = 1024
POOL_SYMBOL = "thunkwright_pool"

_LINE = 128  # cores fetch cache lines in pairs
_TASK_BITS = 24
MAX_TASKS = (1 << _TASK_BITS) - 1
_SPIN_NS = 30_000  # before a waiting thread lets others have its core
_IDLE_NS = 1_000_000  # before it sleeps
_SPINS_PER_LOOK_AT_THE_CLOCK = 16


class Job(Struct):
    """What the tasks of a launch have in common."""

    kernel = Field()
    arguments = Field()
    local = Field()  # of participant 0
    local_stride = Field()
    float_mode = Field()
    run = Field()

    def run_task(self, task: Value, participant: Word) -> None:
        local = self.local + self.local_stride * participant
        call(task.fn, self.kernel, self.arguments, task, local, self.run)


class Seat(Struct, alignment=_LINE):
    """One cache line carries all that a worker needs: a `Job`, and then these."""

    tasks = AtomicField(at=Job.size)  # from the low bits up: the first task, the end, the number of participants
    asleep = AtomicField()


class Pool(Struct, alignment=_LINE):
    """The seats follow it. All zeros is a pool with no workers, which is what a forked child needs."""

    taken = AtomicField()
    workers = Field()
    wakings = AtomicField()  # workers sleep on this
    unfinished = AtomicField(at=_LINE)  # the caller sleeps on this
    caller_asleep = AtomicField()
    blas_slots = Field(at=2 * _LINE)  # a mutex

    def seat(self, participant: Word) -> Seat:
        return Seat.item(self.address + Pool.size, participant)


POOL_BYTES = Pool.size + MAX_THREADS * Seat.size


def pool_of(fn: Function) -> Pool:
    return Pool(symbol(fn, POOL_SYMBOL))


def _unpack(tasks: Value) -> tuple[Value, Value, Value]:
    return tasks & MAX_TASKS, (tasks >> _TASK_BITS) & MAX_TASKS, tasks >> 2 * _TASK_BITS


def _has_work(seat: Seat) -> Value:
    first, end, _ = _unpack(seat.tasks.load())
    return first < end


def _wake_group(participant: Value) -> Value:
    return participant.like(1) << (participant & 31)


def _spin(fn: Function, ready: Callable[[], Value], patience: Word) -> None:
    """Return from the procedure if `ready()` comes true within `patience` nanoseconds."""
    start = fn.variable(fn.index(0))
    with fn.repeat() as give_up_if:
        with fn.loop(0, _SPINS_PER_LOOK_AT_THE_CLOCK):
            leave_if(ready())
            processor.relax(fn)
        now = system.nanoseconds(fn)
        start.set(select(start.get().eq(0), now, start.get()))
        give_up_if(now - start.get() > patience)
        with fn.when(now - start.get() > _SPIN_NS):
            system.yield_core(fn)


@Procedure
def empty_seat(fn: Function, owner: Value, me: Value) -> None:
    pool = pool_of(fn)
    seat, mine, finished = pool.seat(owner), owner.eq(me), fn.variable(fn.index(0))
    with fn.repeat() as stop_if:
        tasks = seat.tasks.load()
        first, end, participants = _unpack(tasks)
        stop_if((first >= end) | (me >= participants))
        with fn.when(seat.tasks.swap_if(tasks, select(mine, tasks + 1, tasks - (1 << _TASK_BITS)))):
            job = Job(seat.address)
            with fn.when(me.ne(0) & finished.get().eq(0)):
                processor.swap_float_mode(job.float_mode)
            job.run_task(select(mine, first, end - 1), me)
            finished.set(finished.get() + 1)
    leave_if(finished.get().eq(0))
    leave_if(pool.unfinished.add(-finished.get()).ne(0))
    with fn.when(pool.caller_asleep.add(0).ne(0), rare=True):
        system.wake(pool.unfinished.address)


@Procedure
def work(fn: Function, me: Value, participants: Value) -> None:
    pool = pool_of(fn)
    empty_seat(fn, me, me)
    with fn.loop(me + 1, me + participants) as other:
        leave_if(pool.unfinished.load().eq(0) | _has_work(pool.seat(me)))
        empty_seat(fn, select(other < participants, other, other - participants), me)


@Procedure
def await_work(fn: Function, me: Value) -> None:
    pool = pool_of(fn)
    seat = pool.seat(me)
    _spin(fn, lambda: _has_work(seat), _IDLE_NS)
    wakings = pool.wakings.load()
    seat.asleep.store(1)
    fence(fn)
    with fn.when(~_has_work(seat)):
        system.sleep_while(pool.wakings.address, wakings, _wake_group(me))
    seat.asleep.store(0)


@Procedure
def worker(fn: Function, me: Value) -> None:
    seat = pool_of(fn).seat(me)
    with fn.repeat():
        await_work(fn, me)
        work(fn, me, _unpack(seat.tasks.load())[2])


@Procedure
def await_tasks(fn: Function, started: Value) -> None:
    """A task that is running takes no longer than the caller's share did. After that, its worker has lost its core."""
    pool = pool_of(fn)
    leave_if(pool.unfinished.load().eq(0))
    patience = intrinsic("smin", system.nanoseconds(fn) - started + _SPIN_NS, _IDLE_NS)
    _spin(fn, lambda: pool.unfinished.load().eq(0), patience)
    pool.caller_asleep.store(1)
    fence(fn)
    with fn.repeat() as stop_if:
        unfinished = pool.unfinished.load()
        stop_if(unfinished.eq(0))
        system.sleep_while(pool.unfinished.address, unfinished)
    pool.caller_asleep.store(0)


@Procedure
def share_out(fn: Function, job: Value, first: Value, count: Value, participants: Value) -> None:
    pool = pool_of(fn)
    with fn.loop(pool.workers + 1, participants) as newcomer:
        start_thread(worker.address(fn), newcomer)  # if the system refuses, the others take the tasks from its seat
        pool.workers = newcomer

    pool.unfinished.store(count)
    with fn.loop(0, participants) as turn:
        participant = participants - 1 - turn
        seat = pool.seat(participant)
        for name in Job.words:
            setattr(Job(seat.address), name, getattr(Job(job), name))
        start, end = (first + count * share / participants for share in (participant, participant + 1))
        seat.tasks.store(start | end << _TASK_BITS | participants << 2 * _TASK_BITS)
    fence(fn)

    sleepers = fn.variable(fn.index(0))
    with fn.loop(1, participants) as participant, fn.when(pool.seat(participant).asleep.load().ne(0)):
        pool.seat(participant).asleep.store(0)
        sleepers.set(sleepers.get() | _wake_group(participant))
    with fn.when(sleepers.get().ne(0)):
        pool.wakings.add(1)
        system.wake(pool.wakings.address, sleepers.get())

    started = system.nanoseconds(fn)
    work(fn, 0, participants)
    await_tasks(fn, started)


@Procedure
def launch(fn: Function, job: Value, tasks: Value, threads: Value) -> None:
    """Run every task of a job. While another caller has the pool, this one works alone."""
    pool = pool_of(fn)
    with fn.loop(0, tasks) as task:
        participants = intrinsic("smin", threads, tasks - task)
        with fn.when(participants > 1), fn.when(pool.taken.swap_if(0, 1)):
            share_out(fn, job, task, tasks - task, participants)
            pool.taken.store(0)
            fn.leave(fn.index(0))
        Job(job).run_task(task, 0)
