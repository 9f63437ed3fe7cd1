"""The driver, which walks a table of commands without the GIL.

Commands name memory by slot. A call fills in each slot's address once, so a launch only has to point at its first.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value, intrinsic, select
from thunkwright.ir.dtypes import PRED, S32, S64, U8, U32
from thunkwright.runtime.core import pool, processor, system, threads
from thunkwright.runtime.core.language import (
    WORD,
    AtomicField,
    Field,
    Procedure,
    Struct,
    as_int,
    call,
    leave_if,
    memory,
    symbol,
)

HOOKS_SYMBOL = "thunkwright_hooks"
# The message of a failure that has a status starts with two bytes: this mark, and the mark plus the code.
STATUS_MARK, STATUS_BYTES = 1, 2

NO_MEMBER = -1  # for a task of a SIDE_BY_SIDE that does nothing

_STATUS_CODE_MASK = 0x7F
_POLL_NS = 100_000_000  # taking the GIL can cost 5 ms beside a busy Python thread


class Opcode(IntEnum):
    END = 0
    CALL = 1  # a kernel of one task
    LAUNCH = 2  # a kernel of `count` tasks
    COPY = 3  # `count` bytes, from the slot to the next one
    JUMP = 4
    JUMP_UNLESS = 5  # the pred at the slot
    SWITCH = 6  # skip as many commands as the s32 at the slot says, or `count` if it is out of range
    SET_COUNTER = 7  # the slot itself is the counter
    COUNT_DOWN = 8  # jump if turns are left
    HOST_CALL = 9  # leave, with `count` in `resume_at`. Python makes the call, and starts the driver again there
    HAND_OVER = 10  # `kernel(run, slot, count)` does the whole run. The profiler takes over in this way
    # The launches up to the jump, as one of `count` tasks. For each task, two slots give the member and its own task.
    SIDE_BY_SIDE = 11
    # `count` walks of the commands that follow. The slot says how many slots each has, and the next is for its number.
    PARTS = 12


class Command(Struct):
    opcode = Field()
    slot = Field()
    count = Field()
    kernel = Field()
    local_bytes = Field()
    jump = Field()  # in commands, from this one


class DriverState(Struct, alignment=64):
    """The state of one call. Whoever makes it fills in the first five fields, and clears `stopped` and `failure`."""

    slots = Field()
    local_end = Field()  # of participant 0. A kernel's scratch lies against it, where a guard page may follow
    local_stride = Field()
    threads = Field()
    float_mode = Field()
    callers_float_mode = Field()
    caller = Field()
    python_thread = Field()  # null if the caller is not Python, which is then never polled
    next_poll = Field()
    stopped = Field()  # the call has to end: it failed, it was cancelled, or Python has an exception set
    failure = AtomicField()  # null, or the message of the first kernel that failed
    resume_at = Field()  # after a HOST_CALL, the number of the next command
    number = AtomicField()  # zero until a foreign function asks which run this is
    team = Field()  # of the thread pool. Null until the first launch
    whole = Field()  # if this is the state of one of some PARTS, that of the call


class Hooks(Struct):
    """Python's functions, which the driver calls with the GIL."""

    check_cancelled = Field()  # it raises if the work of this thread is no longer wanted
    raise_failure = Field()  # it is given the message, as bytes


@Procedure
def is_interrupted(fn: Function) -> Value:
    """With the GIL. Not zero if an exception is now set."""
    leave_if(as_int(call(fn, "PyErr_CheckSignals")).ne(0), 1)
    result = call(fn, "PyObject_CallNoArgs", Hooks(symbol(fn, HOOKS_SYMBOL)).check_cancelled)
    call(fn, "Py_DecRef", result)
    return result.eq(0)


def fail(run: Value, message: Value) -> None:
    """From any task of a kernel: end the run after this launch, with an error. The C string has to outlast the call."""
    DriverState(run).failure.swap_if(0, message)
    DriverState(run).stopped = 1


def fail_with_status(run: Value, message: Value, code: Value) -> None:
    """`fail`, for a foreign function. The text starts `STATUS_BYTES` into the message."""
    header = memory(message, U8)
    header[0], header[1] = STATUS_MARK, (STATUS_MARK + (code & _STATUS_CODE_MASK)).to(U8)
    fail(run, message)


def has_failed(run: Value) -> Value:
    return DriverState(run).failure.load().ne(0)


@Procedure
def poll(fn: Function, address: Value) -> Value:
    """Now and then, ask Python whether to go on. Not zero once the call has to end."""
    run, now = DriverState(address), system.nanoseconds(fn, coarse=True)
    with fn.when(run.whole.ne(0)):
        run.stopped = poll(fn, run.whole)
        fn.leave(run.stopped)
    due = run.next_poll
    with fn.when((now >= due) & run.stopped.eq(0), rare=True), fn.when(call(fn, "pthread_self").eq(run.caller)):
        run.next_poll = now + _POLL_NS
        with fn.when(due.ne(0)):
            processor.swap_float_mode(run.callers_float_mode)
            call(fn, "PyEval_RestoreThread", run.python_thread)
            with fn.when(is_interrupted(fn).ne(0)):
                run.stopped = 1
            run.python_thread = call(fn, "PyEval_SaveThread")
            processor.swap_float_mode(run.float_mode)
    return run.stopped


@Procedure
def copy_part(fn: Function, arguments: Value, task: Value) -> None:
    """The kernel of a large copy. Its slots are the source, the destination, the size, and the size of a part."""
    source, destination, size, part = (memory(arguments)[number] for number in range(4))
    start = task * part
    call(fn, "memcpy", destination + start, source + start, intrinsic("smin", part, size - start))


@Procedure
def run_member(fn: Function, group: Value, task: Value, local_end: Value, run: Value) -> None:
    """The kernel of a SIDE_BY_SIDE."""
    slots = DriverState(run).slots
    number, own_task = (memory(slots)[Command(group).slot + 2 * task + word] for word in range(2))
    leave_if(number.eq(NO_MEMBER))
    member = Command.item(group, number + 1)
    call(fn, member.kernel, slots + member.slot * WORD, own_task, local_end - member.local_bytes, run)


@Procedure
def run_part(fn: Function, address: Value, number: Value, local_end: Value, run: Value) -> None:
    """The kernel of a PARTS."""
    command, whole, part = Command(address), DriverState(run), DriverState.on_stack(fn)
    leave_if(whole.stopped.ne(0))
    memory(part.address, U8).clear(DriverState.size)
    part.slots = whole.slots + number * memory(whole.slots)[command.slot] * WORD
    part.local_end, part.threads, part.whole = local_end, 1, run
    memory(memory(part.slots)[command.slot + 1], S32)[0] = number.to(S32)
    walk(fn, part.address, address + Command.size)


# Emits the work of a command, with whatever it puts round it. For a launch, it is also given the job.
Watch = Callable[[Command, pool.Job | None, Callable[[], object]], object]


def emit_walk(fn: Function, address: Value, first: Value, watch: Watch, side_by_side: bool = False) -> None:
    """Unless `side_by_side`, the members of such a command run in turn, so that each can be watched."""
    run, position = DriverState(address), fn.variable(first)
    slots, local_end, team = run.slots, run.local_end, run.address_of("team")
    job = pool.Job.on_stack(fn)
    with fn.repeat(), fn.repeat() as next_command_if:
        command = Command(position.get())
        opcode, slot = command.opcode, slots + command.slot * WORD
        position.set(command.address + Command.size)

        @contextmanager
        def case(wanted: Opcode) -> Iterator[None]:
            with fn.when(opcode.eq(wanted)):
                yield
                next_command_if(fn.constant(PRED, True))

        def jump_if(condition: Value) -> None:
            with fn.when(condition):
                position.set(Command.item(command.address, command.jump).address)

        def launch(kernel: Value, arguments: Value, local: Value, poll_while_waiting: Value | int) -> None:
            job.kernel, job.arguments, job.run = kernel, arguments, address
            job.local, job.local_stride, job.float_mode = local, run.local_stride, run.float_mode
            words = job.address, command.count, run.threads, team, poll_while_waiting
            watch(command, job, lambda: threads.launch(fn, *words))
            leave_if(poll(fn, address).ne(0))

        with case(Opcode.CALL):
            watch(command, None, lambda: call(fn, command.kernel, slot, 0, local_end - command.local_bytes, address))
            leave_if(run.stopped.ne(0))
        with case(Opcode.COPY):
            watch(command, None, lambda: call(fn, "memcpy", memory(slot)[1], memory(slot)[0], command.count))
        with case(Opcode.COUNT_DOWN):
            turns = memory(slot)[0] - 1
            memory(slot)[0] = turns
            jump_if(turns > 0)
            leave_if(poll(fn, address).ne(0))
        with case(Opcode.LAUNCH):
            launch(command.kernel, slot, local_end - command.local_bytes, 0)
        with case(Opcode.JUMP_UNLESS):
            jump_if(~memory(memory(slot)[0], PRED)[0])
        with case(Opcode.JUMP):
            jump_if(fn.constant(PRED, True))
            with fn.when(command.jump < 0):
                leave_if(poll(fn, address).ne(0))
        with case(Opcode.SWITCH):
            chosen = memory(memory(slot)[0], U32)[0].to(S64)
            position.set(Command.item(position.get(), select(chosen < command.count, chosen, command.count)).address)
        with case(Opcode.SET_COUNTER):
            memory(slot)[0] = command.count
        with case(Opcode.SIDE_BY_SIDE):
            if side_by_side:
                launch(run_member.address(fn), command.address, local_end, poll.address(fn))
                jump_if(fn.constant(PRED, True))
        with case(Opcode.PARTS):
            launch(run_part.address(fn), command.address, local_end, poll.address(fn))
            jump_if(fn.constant(PRED, True))
        with fn.when(opcode.eq(Opcode.HOST_CALL)):
            run.resume_at = command.count
        with fn.when(opcode.eq(Opcode.HAND_OVER), rare=True):
            call(fn, command.kernel, address, command.slot, command.count)
        fn.leave(fn.index(0))


@Procedure
def walk(fn: Function, address: Value, first: Value) -> None:
    emit_walk(fn, address, first, lambda command, job, work: work(), side_by_side=True)


@Procedure
def drive(fn: Function, address: Value, first: Value) -> Value:
    """Called without the GIL, once `python_thread` is set. Runs from `first` to an END. Not zero if it was stopped."""
    run = DriverState(address)
    run.next_poll, run.team, run.whole = 0, 0, 0
    run.caller = select(run.python_thread.ne(0), call(fn, "pthread_self"), 0)
    run.callers_float_mode = processor.swap_float_mode(run.float_mode)
    walk(fn, address, first)
    with fn.when(run.team.ne(0)):
        pool.release_team(fn, run.team)
    processor.swap_float_mode(run.callers_float_mode)
    return run.stopped


@Procedure
def raise_failure(fn: Function, message: Value) -> None:
    leave_if(call(fn, "PyErr_Occurred").ne(0))
    text = call(fn, "PyBytes_FromString", message)
    leave_if(text.eq(0))
    call(fn, "PyObject_CallOneArg", Hooks(symbol(fn, HOOKS_SYMBOL)).raise_failure, text)
    call(fn, "Py_DecRef", text)


@Procedure
def execute(fn: Function, address: Value, first: Value) -> Value:
    """`drive`, for a caller that has the GIL. Not zero if an exception is set."""
    run = DriverState(address)
    run.python_thread = call(fn, "PyEval_SaveThread")
    drive(fn, address, first)
    call(fn, "PyEval_RestoreThread", run.python_thread)
    with fn.when(has_failed(address), rare=True):
        raise_failure(fn, run.failure.load())
    return run.stopped
