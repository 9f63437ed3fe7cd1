"""The threads that run what handlers schedule.

They are not the runtime's workers: a handler may wait for its tasks before it returns, even while those are all busy.
Each starts when a task finds none idle, and sleeps between tasks.
"""

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value
from thunkwright.runtime.core import mutexes, processor, system
from thunkwright.runtime.core.language import (
    Field,
    Procedure,
    Struct,
    call,
    start_thread,
    symbol,
)
from thunkwright.runtime.core.mutexes import holding

QUEUE_SYMBOL = "thunkwright_ffi_queue"


class Task(Struct):
    function = Field()
    data = Field()
    next = Field()


class Queue(Struct):
    """All zeros is an empty one with no threads, which is what a forked child needs."""

    mutex = Field()
    arrivals = Field()  # how many tasks have been queued. Idle threads sleep on this
    first = Field()
    last = Field()
    threads = Field()
    unfinished = Field()


@Procedure
def ffi_serve_tasks(fn: Function, unused: Value) -> None:
    queue, taken = Queue(symbol(fn, QUEUE_SYMBOL)), fn.variable(fn.index(0))
    processor.swap_float_mode(fn.index(processor.float_mode(fn.target, flush_subnormals=False)))
    with fn.repeat():
        with holding(queue.address_of("mutex")):
            with fn.repeat() as stop_if:
                stop_if(queue.first.ne(0))
                seen = queue.arrivals
                mutexes.unlock(fn, queue.address_of("mutex"))
                system.sleep_while(queue.address_of("arrivals"), seen)
                mutexes.lock(fn, queue.address_of("mutex"))
            taken.set(queue.first)
            queue.first = Task(taken.get()).next
        task = Task(taken.get())
        call(fn, task.function, task.data)
        call(fn, "free", task.address)
        with holding(queue.address_of("mutex")):
            queue.unfinished = queue.unfinished - 1


@Procedure
def ffi_enqueue(fn: Function, function: Value, data: Value, most_threads: Value) -> Value:
    """Zero if the system has no memory or no thread for it."""
    queue, queued = Queue(symbol(fn, QUEUE_SYMBOL)), fn.variable(fn.index(0))
    with holding(queue.address_of("mutex")):
        is_wanted = (queue.threads <= queue.unfinished) & (queue.threads < most_threads)
        with fn.when(is_wanted), fn.when(start_thread(ffi_serve_tasks.address(fn), 0)):
            queue.threads = queue.threads + 1
        with fn.when(queue.threads > 0):
            queued.set(call(fn, "calloc", 1, Task.size))
        task = Task(queued.get())
        with fn.when(task.address.ne(0)):
            task.function, task.data = function, data
            with fn.when(queue.first.ne(0)):
                Task(queue.last).next = task.address
            with fn.when(queue.first.eq(0)):
                queue.first = task.address
            queue.last, queue.unfinished = task.address, queue.unfinished + 1
            queue.arrivals += 1
    system.wake_one(queue.address_of("arrivals"))
    return queued.get()
