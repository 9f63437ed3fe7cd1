"""The native side of the profiler: the driver's walk, with a clock round each command.

Reading the clock takes longer than a small kernel does. So a command that keeps proving short is only timed now and
then, and each such timing stands for the runs that went untimed before it. Every run is counted.
"""

from collections.abc import Callable

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value, intrinsic, select
from thunkwright.ir.dtypes import PRED, S64, U8
from thunkwright.runtime.core import pool, system
from thunkwright.runtime.core.driver import Command, emit_walk
from thunkwright.runtime.core.language import AtomicField, Field, Procedure, Struct, call, leave_if
from thunkwright.runtime.devices.links import Link, current_link

ALWAYS_TIMED_NS = 10_000  # shorter commands are timed once in this much of their own time
LONGEST_TYPICAL_NS = 10 * ALWAYS_TIMED_NS  # keeps a lost core from counting for all the untimed runs too
CALIBRATION_READS = 200
_SHORTEST_NS = 4
_RUNS_WITH_TASKS = 32  # timing its tasks slows a short launch, so only its first runs have them in the timeline


class Timer(Struct, alignment=Command.size):
    """As large as a command, so that each lies at the same distance from its own."""

    to_skip = Field()  # the runs that are left before the next timed one
    skipping = Field()  # how many that started as
    runs = Field()  # up to the last timed one
    measured = Field()  # nanoseconds, of the timed runs
    estimated = Field()  # of the others
    typical = Field()  # follows a longer run at once, and shorter ones slowly


class Entry(Struct):
    """A stretch of the timeline."""

    timer = Field()
    thread = Field()
    start = Field()
    end = Field()
    is_task = Field()


class Log(Struct):
    entries = Field()
    capacity = Field()
    task_limit = Field()  # once this many entries are used, the rest are kept for commands
    used = AtomicField(at=128)  # on a cache line of its own, since every thread writes it


class Sheet(Struct):
    """Each device has a row of timers: a first one, and then one for each command.

    A walk starts at the first command or after a host call, so the timer before its start is free to time it whole.
    """

    commands = Field()
    timers = Field()
    row_bytes = Field()
    devices = Field()
    clock_cost = Field()
    runs_in_full = Field()  # this many runs of each command are all timed, with their tasks, however short
    log = Field()


class _TimedJob(Struct):
    """What stands in for the arguments of a launch whose tasks are timed."""

    kernel = Field()
    arguments = Field()
    sheet = Field()
    timer = Field()


@Procedure
def log_entry(fn: Function, sheet_address: Value, timer: Value, start: Value, end: Value, is_task: Value) -> None:
    log = Log(Sheet(sheet_address).log)
    leave_if(log.used.load() >= log.capacity)
    number = log.used.add(1) - 1
    leave_if(number >= log.capacity)
    entry = Entry.item(log.entries, number)
    entry.thread, entry.start, entry.end, entry.is_task = call(fn, "pthread_self"), start, end, is_task
    entry.timer = timer


@Procedure
def timed_task(fn: Function, job_address: Value, task: Value, local: Value, run: Value) -> None:
    job, start = _TimedJob(job_address), system.nanoseconds(fn)
    call(fn, job.kernel, job.arguments, task, local, run)
    log_entry(fn, job.sheet, job.timer, start, system.nanoseconds(fn), 1)


@Procedure
def read_clock(fn: Function) -> Value:
    return system.nanoseconds(fn)


@Procedure
def stop_timer(fn: Function, sheet_address: Value, timer_address: Value, start: Value) -> None:
    end, timer = read_clock(fn), Timer(timer_address)
    clock_cost = Sheet(sheet_address).clock_cost
    elapsed = end - start - clock_cost
    bounded = intrinsic("smin", elapsed, LONGEST_TYPICAL_NS)
    timer.runs += timer.skipping + 1
    timer.measured += elapsed
    timer.estimated += timer.skipping * bounded
    timer.typical = intrinsic("smax", bounded, timer.typical - (timer.typical >> 2))
    at_least = intrinsic("smax", timer.typical - clock_cost, _SHORTEST_NS)  # the clock's jitter is about its cost
    is_sampled = timer.runs >= Sheet(sheet_address).runs_in_full
    timer.skipping = timer.to_skip = select(is_sampled, fn.index(ALWAYS_TIMED_NS) / at_least, 0)
    log_entry(fn, sheet_address, timer_address, start, end, 0)


@Procedure
def time_the_clock(fn: Function) -> Value:
    start = read_clock(fn)
    with fn.loop(1, CALIBRATION_READS):
        read_clock(fn)
    return read_clock(fn) - start


def _timed(sheet: Sheet, timer: Timer, job: pool.Job | None, work: Callable[[], object]) -> None:
    fn, to_skip = sheet.address.fn, timer.to_skip - 1
    timer.to_skip = to_skip
    with fn.repeat() as leave_once:  # an if and an else, so that an untimed run takes one branch and not two
        with fn.when(to_skip < 0, rare=True):
            if job:
                _time_tasks(sheet, timer, job)
            start = read_clock(fn)
            work()
            stop_timer(fn, sheet.address, timer.address, start)
            leave_once(fn.constant(PRED, True))
        work()
        leave_once(fn.constant(PRED, True))


def _time_tasks(sheet: Sheet, timer: Timer, job: pool.Job) -> None:
    fn = sheet.address.fn
    timed = _TimedJob(fn.stack(U8, _TimedJob.size).address.to(S64))
    log, is_early = Log(sheet.log), timer.runs < intrinsic("smax", sheet.runs_in_full, _RUNS_WITH_TASKS)
    with fn.when(is_early & (log.used.load() < log.task_limit)):
        timed.kernel, timed.arguments, timed.sheet, timed.timer = (
            job.kernel,
            job.arguments,
            sheet.address,
            timer.address,
        )
        job.kernel, job.arguments = timed_task.address(fn), timed.address


@Procedure
def timed_commands(fn: Function, run: Value, first: Value, sheet: Value, distance: Value) -> None:
    emit_walk(fn, run, first, lambda command, *rest: _timed(Sheet(sheet), Timer(command.address + distance), *rest))


@Procedure
def timed_walk(fn: Function, run: Value, first: Value, sheet_address: Value) -> None:
    """What the driver hands a run over to."""
    sheet, device = Sheet(sheet_address), fn.variable(fn.index(0))
    with fn.when(sheet.devices > 1):
        link = current_link(fn)
        with fn.when(link.ne(0)):
            device.set(Link(link).number % sheet.devices)
    distance = sheet.timers + device.get() * sheet.row_bytes + Timer.size - sheet.commands
    whole = Timer(first + distance - Timer.size)
    _timed(sheet, whole, None, lambda: timed_commands(fn, run, first, sheet_address, distance))
