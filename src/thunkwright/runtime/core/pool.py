"""The state of the thread pool, and how callers share its workers.

A call that launches anything holds a team until it ends. Each launch takes the team's equal share of the workers, which
is a range of their numbers, so a worker stays with one caller for as long as the same calls are under way.
"""

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value, intrinsic
from thunkwright.runtime.core import system
from thunkwright.runtime.core.language import (
    WORD,
    Atomic,
    AtomicField,
    Field,
    Procedure,
    Struct,
    Word,
    call,
    leave_if,
    symbol,
)

MAX_THREADS = 1024
POOL_SYMBOL = "thunkwright_pool"
NOT_STARTED, ASLEEP = 0, 1  # in place of the team that a worker serves

_LINE = 128  # cores fetch cache lines in pairs
_MAX_TEAMS = 63  # a bit of one word for each. Further callers work alone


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
    """A participant's place in a team."""

    next_ticket = AtomicField()
    finished = AtomicField(at=_LINE)  # tasks, of the group of seats that counts them here


class Team(Struct, alignment=_LINE):
    """One cache line carries all that a worker needs: a `Job`, and the next two. The seats follow the team."""

    end = AtomicField(at=Job.size)  # the ticket after the last of the launch. Zero while the line is being rewritten
    deal = AtomicField()  # from the low bits up: the number of tasks and of participants, and the first worker
    finished = AtomicField(at=_LINE)  # tasks, in all its launches. The caller sleeps on this
    caller_asleep = AtomicField()
    first_task = Field(at=2 * _LINE)  # the caller did those before it alone
    bit = Field()  # its own, of `Pool.teams_in_use`

    def seat(self, participant: Word) -> Seat:
        return Seat.item(self.address + Team.size, participant)


class Pool(Struct, alignment=_LINE):
    """Two tables follow it. All zeros is a pool with no workers, which is what a forked child needs."""

    cores = Field()  # that all callers share, unless one of them asks for more threads
    teams_in_use = AtomicField()
    launches = AtomicField(at=_LINE)  # that are under way. Negative while BLAS has every worker to itself
    blas_slots = Field()  # a mutex

    def team_address(self, number: Value) -> Atomic:
        return Atomic(self.address + Pool.size + number * WORD)

    def serving(self, worker: Value) -> Atomic:
        """The team whose launches a worker watches for. It is rarely written, so reading it costs nothing."""
        return Atomic(self.address + Pool.size + (_MAX_TEAMS + 1 + worker) * WORD)


POOL_BYTES = Pool.size + (_MAX_TEAMS + 1 + MAX_THREADS) * WORD


def pool_of(fn: Function) -> Pool:
    return Pool(symbol(fn, POOL_SYMBOL))


@Procedure
def take_team(fn: Function) -> Value:
    """The first that is free, or null. Its memory is kept for good, since a worker may still be looking at it."""
    pool, taken = pool_of(fn), fn.variable(fn.index(0))
    with fn.repeat() as stop_if:
        in_use = pool.teams_in_use.load()
        leave_if(in_use.eq((1 << _MAX_TEAMS) - 1))
        taken.set(~in_use & (in_use + 1))
        stop_if(pool.teams_in_use.swap_if(in_use, in_use | taken.get()))
    address = pool.team_address(intrinsic("ctpop", taken.get() - 1))
    with fn.when(address.load().eq(0), rare=True):
        address.store(system.map_pages(fn.index(Team.size + MAX_THREADS * Seat.size)))
        with fn.when(address.load().eq(0)):
            _free(taken.get())
            fn.leave(fn.index(0))
        Team(address.load()).bit = taken.get()
    return address.load()


def _free(bit: Value) -> None:
    teams_in_use = pool_of(bit.fn).teams_in_use
    with bit.fn.repeat() as stop_if:
        in_use = teams_in_use.load()
        stop_if(teams_in_use.swap_if(in_use, in_use & ~bit))


@Procedure
def release_team(fn: Function, team: Value) -> None:
    _free(Team(team).bit)


def share_of(team: Team, threads: Value) -> tuple[Value, Value]:
    """The first number and the length of a team's range of workers. The caller stands in for the first."""
    pool = pool_of(threads.fn)
    others, cores = pool.teams_in_use.load() & ~team.bit, intrinsic("smax", pool.cores, threads)
    callers, before = intrinsic("ctpop", others) + 1, intrinsic("ctpop", others & (team.bit - 1))
    first = cores * before / callers
    return first, cores * (before + 1) / callers - first
