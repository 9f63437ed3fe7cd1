"""The simulator's native half: a fiber per thread of a block, and what a kernel calls in place of the device.

Each warp runs as far ahead as barriers allow before the next one moves, and each lane as far as shuffles allow. A fiber
is made once with `makecontext`, and entered with `_longjmp`, which needs no system call.
"""

from collections.abc import Callable

from thunkwright.backends.gpu.kernels.device import MOST_THREADS, WARP
from thunkwright.codegen.function import Function, Routine
from thunkwright.codegen.maths import conversions, floats
from thunkwright.codegen.values import ADDRESS, Value, select
from thunkwright.ir.dtypes import BF16, F32, S32, S64, U16, U64
from thunkwright.runtime.core.language import Field, Procedure, Struct, Word, as_int, call, leave_if, memory, symbol

STATE = "simulator_state"
STACK_BYTES = (256 << 10) + 320  # uneven, so that the stacks do not share cache sets
FINISHED = 1  # a site is where a thread waits. At an odd one it waits for its block, at an even one for its warp
DIVERGED, OUT_OF_RANGE, MISALIGNED = 1, 2, 3
_JUMP_BYTES = 512


class Launch(Struct):
    """It is followed by the scheduler's jump buffer, then by the threads."""

    entry = Field()
    arguments = Field()  # the addresses, after that of the shared memory
    sizes = Field()
    blocks = Field()
    threads = Field()
    backwards = Field()
    block = Field()
    thread = Field()
    fault = Field()
    buffer = Field()
    offset = Field()


class Thread(Struct):
    """It is followed by two jump buffers: to start the kernel, and to go on."""

    site = Field()
    offered = Field()  # at a barrier: how many threads it is for, or zero for all
    shown = Field()  # what it offered at the shuffle that its warp has just passed


_THREAD_BYTES = Thread.size + 2 * _JUMP_BYTES
STATE_BYTES = Launch.size + _JUMP_BYTES + MOST_THREADS * _THREAD_BYTES


def _launch(fn: Function) -> Launch:
    return Launch(symbol(fn, STATE))


def _scheduler(fn: Function) -> Value:
    return symbol(fn, STATE) + Launch.size


def _thread(number: Value) -> Thread:
    return Thread(_scheduler(number.fn) + _JUMP_BYTES + number * _THREAD_BYTES)


def _mark(place: Value, then: Callable[[], object]) -> None:
    """Do `then`, which does not return. A jump to `place` goes on from here."""
    fn = place.fn
    fn.declare("_setjmp", "declare i64 @_setjmp(i64) returns_twice")
    with fn.when(as_int(call(fn, "_setjmp", place)).eq(0)):
        then()


@Procedure
def _switch(fn: Function, here: Value, there: Value) -> None:
    _mark(here, lambda: call(fn, "_longjmp", there, 1))


@Procedure
def wait(fn: Function, site: Value) -> None:
    thread = _thread(_launch(fn).thread)
    thread.site = site
    _mark(thread.address + (Thread.size + _JUMP_BYTES), lambda: call(fn, "_longjmp", _scheduler(fn), 1))


@Procedure
def barrier(fn: Function, site: Value, threads: Value) -> None:
    _thread(_launch(fn).thread).offered = threads
    wait(fn, site)


@Procedure
def _fiber(fn: Function) -> None:
    _mark(_thread(_launch(fn).thread).address + Thread.size, lambda: call(fn, "_longjmp", _scheduler(fn), 1))
    call(fn, _launch(fn).entry, _launch(fn).arguments)
    barrier(fn, FINISHED, 0)


@Procedure
def make_fiber(fn: Function, number: Value, stack: Value) -> None:
    context = fn.stack(S64, 1024)
    address = context.address.to(S64)
    _launch(fn).thread = number
    call(fn, "getcontext", address)
    start_word, size_word = fn.target.system.context_stack_words
    context[start_word], context[size_word] = stack, STACK_BYTES
    call(fn, "makecontext", address, _fiber.address(fn), 0)
    _mark(_scheduler(fn), lambda: call(fn, "setcontext", address))


def _in_order(launch: Launch, step: Value, count: Word) -> Value:
    return select(launch.backwards.ne(0), count - 1 - step, step)


def _must_agree(launch: Launch, first: Value, count: Word, stride: int) -> Value:
    """The site at which these threads all wait."""
    fn, site = first.fn, _thread(first).site
    with fn.loop(1, count) as other, fn.when(_thread(first + other * stride).site.ne(site)):
        launch.fault = DIVERGED
        fn.leave(fn.index(0))
    return site


@Procedure
def _run_warp(fn: Function, first: Value) -> None:
    launch = _launch(fn)
    with fn.repeat() as stop_if:
        with fn.loop(0, WARP) as step:
            launch.thread = number = first + _in_order(launch, step, WARP)
            thread = _thread(number)
            _switch(fn, _scheduler(fn), thread.address + Thread.size + thread.site.ne(0).to(S64) * _JUMP_BYTES)
            leave_if(launch.fault.ne(0))
        stop_if((_must_agree(launch, first, WARP, 1) & 1).ne(0))
        with fn.loop(first, first + WARP) as number:
            _thread(number).shown = _thread(number).offered


@Procedure
def run_grid(fn: Function) -> None:
    """It holds the GIL, so that it can look for Ctrl-C."""
    launch = _launch(fn)
    with fn.loop(0, launch.blocks) as step:
        launch.block = _in_order(launch, step, launch.blocks)
        call(fn, "memset", memory(launch.arguments)[-1], 0xFF, memory(launch.sizes)[-1])
        with fn.loop(0, launch.threads) as number:
            _thread(number).site = 0
        warps = fn.variable(launch.threads / WARP)  # those that the last barrier let go
        with fn.repeat() as stop_if:
            with fn.loop(0, warps.get()) as warp:
                _run_warp(fn, _in_order(launch, warp, warps.get()) * WARP)
                leave_if(launch.fault.ne(0))
            leave_if(as_int(call(fn, "PyErr_CheckSignals")).ne(0))
            meeting = _thread(fn.index(0)).offered
            warps.set(select(meeting.eq(0), launch.threads, meeting) / WARP)
            stop_if(_must_agree(launch, fn.index(0), warps.get(), WARP).eq(FINISHED))


def _check(fn: Function) -> None:
    address, buffer, size = fn.parameters
    launch = _launch(fn)
    offset, room = address.to(S64) - memory(launch.arguments)[buffer], memory(launch.sizes)[buffer]
    strays = (offset.to(U64) >= room.to(U64)) | (offset + size > room)
    with fn.when(strays | (address.to(S64) & (size - 1)).ne(0), rare=True):
        launch.fault, launch.buffer, launch.offset = select(strays, fn.index(OUT_OF_RANGE), MISALIGNED), buffer, offset
        wait(fn, FINISHED)


def _shuffle(name: str, source: Callable[[Value, Value], Value]) -> Routine:
    def build(fn: Function) -> None:
        site, _, value, lane, _ = fn.parameters
        number = _launch(fn).thread
        _thread(number).offered = value
        wait(fn, site)
        fn.leave(_thread((number & -WARP) | (source(number, lane.to(S64)) & (WARP - 1))).shown.to(S32))

    return Routine(name, (S64, S32, S32, S32, S32), build, S32)


def _round_to_bf16(fn: Function) -> None:
    [x] = fn.parameters
    fn.leave(select(floats.is_nan(x), 0x7FFF, conversions.narrow(x, BF16).bitcast(U16)))


def _add_flushing(fn: Function) -> None:
    """The device's atomic addition of f32s takes subnormals for zeros."""

    def flushed(x: Value) -> Value:
        return select(abs(x) < 2.0**-126, x * 0, x)

    total = memory(fn.parameters[0], F32)
    before = total.load()
    total.store(flushed(flushed(before) + flushed(fn.parameters[1])))
    fn.leave(before)


ROUTINES = [
    *(procedure.routine for procedure in (_switch, wait, barrier, _fiber, make_fiber, _run_warp, run_grid)),
    Routine("simulated_thread", (), lambda fn: fn.leave(_launch(fn).thread.to(S32)), S32),
    Routine("simulated_block", (), lambda fn: fn.leave(_launch(fn).block.to(S32)), S32),
    Routine("simulated_shared", (), lambda fn: fn.leave(memory(_launch(fn).arguments, ADDRESS)[-1]), ADDRESS),
    Routine("simulated_check", (ADDRESS, S64, S64), _check),
    _shuffle("simulated_shuffle", lambda own, lane: lane),
    _shuffle("simulated_butterfly", lambda own, distance: own ^ distance),
    Routine("simulated_round", (F32,), _round_to_bf16, U16),
    Routine("simulated_add", (ADDRESS, F32), _add_flushing, F32),
]
