"""How a team of threads runs a launch.

A launch deals its tasks out in contiguous ranges, one to each participant's seat, and the caller is participant 0.
Each takes tasks one at a time from its own range, then from the others'. So the caller only ever waits for a task that
has begun, never for a worker to wake.

To start a launch, the caller writes one cache line, which all its workers watch. Workers that are asleep or with
another team are summoned down a tree, and finished tasks are counted up one, so both take logarithmic time.

Each task has a ticket, and a team's tickets only go up. A worker that was descheduled for many launches therefore finds
every ticket that it knows of taken. It reads the job only once it holds one, and the launch cannot end before that
task is counted.
"""

from collections.abc import Callable

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value, intrinsic, select
from thunkwright.runtime.core import processor, system
from thunkwright.runtime.core.language import Atomic, Procedure, Word, call, fence, leave_if, start_thread
from thunkwright.runtime.core.pool import ASLEEP, NOT_STARTED, Job, Team, pool_of, share_of, take_team

_TASK_BITS, _THREAD_BITS = 24, 16
MAX_TASKS = (1 << _TASK_BITS) - 1
_BRANCHES = 4  # of both trees
_SPIN_NS = 30_000  # before a waiting thread lets others have its core
_IDLE_NS = 1_000_000  # before it sleeps
_DOZE_MILLISECONDS = 100
_SPINS_PER_LOOK_AT_THE_CLOCK = 16


class _Launch:
    """A launch as a participant read it. It may have ended since."""

    def __init__(self, team: Value, end: Value, deal: Value) -> None:
        self.words = team, end, deal
        self.team, self.end = Team(team), end
        self.tasks = deal & MAX_TASKS
        self.participants = (deal >> _TASK_BITS) & ((1 << _THREAD_BITS) - 1)
        self.first_worker = deal >> _TASK_BITS + _THREAD_BITS

    @classmethod
    def latest(cls, team: Value) -> "_Launch":
        """Its two words only belong together if `is_latest` holds afterwards."""
        return cls(team, Team(team).end.load(), Team(team).deal.load())

    def is_latest(self) -> Value:
        return self.team.end.load().eq(self.end)

    def first_ticket(self, participant: Word) -> Value:
        """Of a seat's range, which ends where the next begins."""
        seats_before = intrinsic("smin", self.participants, participant)
        return self.end - self.tasks + self.tasks * seats_before / self.participants


def spin(fn: Function, ready: Callable[[], Value], patience: Word) -> None:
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


def _summon_below(launch: _Launch, participant: Value) -> None:
    """Make the workers that are next down the tree serve this team."""
    fn, first = participant.fn, _BRANCHES * participant + 1
    fence(fn)  # a worker that is falling asleep either sees the launch or is seen here
    with fn.loop(first, intrinsic("smin", first + _BRANCHES, launch.participants)) as below:
        number = launch.first_worker + below
        serving = pool_of(fn).serving(number)
        with fn.when(serving.load().ne(launch.team.address), rare=True):
            before = serving.swap(launch.team.address)
            with fn.when(before.eq(ASLEEP)):
                system.wake_one(serving.address)
            with fn.when(before.eq(NOT_STARTED)):
                start_thread(worker.address(fn), number)  # if the system refuses, the others take its tasks


def _count_finished(launch: _Launch, owner: Value, count: Value) -> None:
    """Add tasks of one seat to its group's count. Whoever completes a group adds that to the group above."""
    fn, team = owner.fn, launch.team
    seats, finished = fn.variable(fn.index(_BRANCHES)), fn.variable(count)
    with fn.repeat() as stop_if:
        stop_if(seats.get() >= launch.participants)
        first = owner & -seats.get()
        counter = team.seat(first + seats.get() / _BRANCHES).finished  # a seat that no other group picks
        whole = launch.first_ticket(first + seats.get()) - launch.first_ticket(first)
        leave_if(counter.add(finished.get()).ne(whole))
        counter.store(0)
        finished.set(whole)
        seats.set(seats.get() * _BRANCHES)
    leave_if(team.finished.add(finished.get()).ne(launch.end))
    with fn.when(team.caller_asleep.add(0).ne(0), rare=True):
        system.wake(team.finished.address)


@Procedure
def empty_seat(fn: Function, team: Value, end: Value, deal: Value, owner: Value, me: Value) -> None:
    launch, job, finished = _Launch(team, end, deal), Job(team), fn.variable(fn.index(0))
    next_ticket, serving = launch.team.seat(owner).next_ticket, pool_of(fn).serving(launch.first_worker + me)
    first, stop = launch.first_ticket(owner), launch.first_ticket(owner + 1)
    with fn.repeat() as stop_if:
        seen = next_ticket.load()
        ticket = intrinsic("smax", seen, first)
        is_wanted_elsewhere = me.ne(0) & serving.load().ne(team)
        stop_if((ticket >= stop) | is_wanted_elsewhere)
        with fn.when(next_ticket.swap_if(seen, ticket + 1)):
            with fn.when(ticket.eq(first) & (_BRANCHES * owner + 1 < launch.participants)):
                _summon_below(launch, owner)
            with fn.when(me.ne(0) & finished.get().eq(0)):
                processor.swap_float_mode(job.float_mode)
            job.run_task(launch.team.first_task + ticket - (end - launch.tasks), me)
            finished.set(finished.get() + 1)
    leave_if(finished.get().eq(0))
    _count_finished(launch, owner, finished.get())


@Procedure
def work(fn: Function, team: Value, end: Value, deal: Value, me: Value) -> None:
    launch = _Launch(team, end, deal)
    empty_seat(fn, *launch.words, me, me)
    with fn.loop(me + 1, me + launch.participants) as other:
        leave_if(launch.team.finished.load() >= end)
        empty_seat(fn, *launch.words, select(other < launch.participants, other, other - launch.participants), me)


@Procedure
def has_work(fn: Function, team: Value, number: Value) -> Value:
    """Not zero if tasks seem to be waiting at a worker's seat."""
    launch = _Launch.latest(team)
    me = number - launch.first_worker
    leave_if((me <= 0) | (me >= launch.participants))
    return launch.team.seat(me).next_ticket.load() < launch.first_ticket(me + 1)


@Procedure
def await_work(fn: Function, number: Value) -> None:
    serving = pool_of(fn).serving(number)
    spin(fn, lambda: has_work(fn, serving.load(), number).ne(0), _IDLE_NS)
    team = serving.load()
    leave_if(~serving.swap_if(team, ASLEEP))
    fence(fn)
    with fn.when(has_work(fn, team, number).ne(0)):
        serving.swap_if(ASLEEP, team)
    with fn.repeat() as stop_if:
        stop_if(serving.load().ne(ASLEEP))
        system.sleep_while(serving.address, fn.index(ASLEEP))


@Procedure
def worker(fn: Function, number: Value) -> None:
    with fn.repeat():
        await_work(fn, number)
        launch = _Launch.latest(pool_of(fn).serving(number).load())
        me = number - launch.first_worker
        with fn.when(launch.end.ne(0) & launch.is_latest() & (me > 0) & (me < launch.participants)):
            work(fn, *launch.words, me)


@Procedure
def await_tasks(fn: Function, address: Value, end: Value, started: Value, poll: Value) -> None:
    """A task that is running takes no longer than the caller's share did. After that, its worker has lost its core."""
    team = Team(address)
    leave_if(team.finished.load().eq(end))
    patience = intrinsic("smin", system.nanoseconds(fn) - started + _SPIN_NS, _IDLE_NS)
    spin(fn, lambda: team.finished.load().eq(end), patience)
    team.caller_asleep.store(1)
    fence(fn)
    with fn.repeat() as stop_if:
        finished = team.finished.load()
        stop_if(finished.eq(end))
        system.doze_while(team.finished.address, finished, _DOZE_MILLISECONDS)
        with fn.when(poll.ne(0)):
            call(fn, poll, Job(address).run)
    team.caller_asleep.store(0)


def pack_deal(tasks: Value, participants: Value, first_worker: Word) -> Value:
    return tasks | participants << _TASK_BITS | tasks.like(first_worker) << _TASK_BITS + _THREAD_BITS


@Procedure
def share_out(fn: Function, address: Value, job: Value, first_task: Value, deal: Value, poll: Value) -> None:
    """`poll` is null, or a function that is given the job's run now and then during a long wait."""
    team = Team(address)
    with fn.when(team.first_task.ne(first_task), rare=True):
        team.first_task = first_task
    end = team.end.load() + (deal & MAX_TASKS)
    team.end.store(0)
    for name in Job.words:
        setattr(Job(address), name, getattr(Job(job), name))
    team.deal.store(deal)
    team.end.store(end)

    started = system.nanoseconds(fn)
    work(fn, address, end, deal, 0)
    await_tasks(fn, address, end, started, poll)


@Procedure
def launch(fn: Function, job: Value, tasks: Value, threads: Value, held: Value, poll: Value) -> None:
    """Run every task of a job. `held` is the address of the caller's team, which is null until it first needs one.

    While no worker is its to use, the caller works alone.
    """
    team, launches = Atomic(held), pool_of(fn).launches
    with fn.when((threads > 1) & team.load().eq(0)):
        team.store(take_team(fn))
    with fn.loop(0, tasks) as task:
        with fn.when(team.load().ne(0)):
            first_worker, share = share_of(Team(team.load()), threads)
            participants = intrinsic("smin", intrinsic("smin", share, threads), tasks - task)
            with fn.when(participants > 1):
                with fn.when(launches.add(1) > 0):
                    share_out(fn, team.load(), job, task, pack_deal(tasks - task, participants, first_worker), poll)
                    launches.add(-1)
                    fn.leave(fn.index(0))
                launches.add(-1)
        Job(job).run_task(task, 0)
