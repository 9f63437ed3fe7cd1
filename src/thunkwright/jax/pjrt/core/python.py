"""The only ways from the plugin into Python.

The client calls us while exceptions unwind, under locks that the GIL's holder waits for, and while the interpreter
shuts down. So whatever may be called then leaves its Python work to a pending call, which runs at a safe point.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from thunkwright.codegen.function import Function
from thunkwright.codegen.values import Value
from thunkwright.ir.dtypes import S64
from thunkwright.jax.pjrt.core.handles import Loaded, cancellation, out_of_memory, plugin
from thunkwright.runtime.core import driver
from thunkwright.runtime.core.language import Procedure, Word, as_int, c_string, call, leave_if
from thunkwright.runtime.core.mutexes import holding


@Procedure
def raise_again(fn: Function, exception: Value) -> int:
    kind, traceback = call(fn, "PyObject_Type", exception), call(fn, "PyException_GetTraceback", exception)
    call(fn, "PyErr_Restore", kind, exception, traceback)
    return -1


@Procedure
def take_exception(fn: Function) -> Value:
    """The one that is set, which then no longer is."""
    parts = fn.stack(S64, 3)
    places = [(parts + number).address for number in range(3)]
    call(fn, "PyErr_Fetch", *places)
    call(fn, "PyErr_NormalizeException", *places)
    with fn.when(parts[2].ne(0)):
        call(fn, "PyException_SetTraceback", parts[1], parts[2])
    call(fn, "Py_DecRef", parts[0])
    call(fn, "Py_DecRef", parts[2])
    return parts[1]


@Procedure
def interruption(fn: Function) -> Value:
    """With the GIL: put off the exception that is set until the client has returned to Python, and give an error.

    It is Ctrl-C or its like, which has to reach the user as itself.
    """
    call(fn, "Py_AddPendingCall", raise_again.address(fn), take_exception(fn))
    return cancellation(fn)


@contextmanager
def without_gil(fn: Function) -> Iterator[None]:
    """For a thread that may or may not hold it."""
    thread = fn.variable(fn.index(0))
    with fn.when(call(fn, "PyGILState_GetThisThreadState").ne(0)), fn.when(as_int(call(fn, "PyGILState_Check")).ne(0)):
        thread.set(call(fn, "PyEval_SaveThread"))
    yield
    with fn.when(thread.get().ne(0)):
        call(fn, "PyEval_RestoreThread", thread.get())


@Procedure
def check_signals(fn: Function) -> Value:
    """Let Python run its signal handlers. Gives an error if one raised."""
    leave_if(call(fn, "PyGILState_GetThisThreadState").eq(0))
    gil, error = call(fn, "PyGILState_Ensure"), fn.variable(fn.index(0))
    with fn.when(as_int(call(fn, "PyErr_CheckSignals")).ne(0)):
        error.set(interruption(fn))
    call(fn, "PyGILState_Release", gil)
    return error.get()


@Procedure
def free_dropped(fn: Function, unused: Value) -> None:
    state = plugin(fn)
    with holding(state.address):
        waiting = fn.variable(state.dropped)
        state.dropped = 0
    with fn.repeat() as stop_if:
        loaded = Loaded(waiting.get())
        stop_if(loaded.address.eq(0))
        waiting.set(loaded.next_dropped)
        call(fn, "Py_DecRef", loaded.python_object)


@Procedure
def release_executable(fn: Function, address: Value) -> None:
    state, loaded = plugin(fn), Loaded(address)
    leave_if(loaded.address.eq(0))
    leave_if(loaded.owners.add(-1).ne(0))
    with holding(state.address):
        loaded.next_dropped = others = state.dropped
        state.dropped = loaded.address
    with fn.when(others.eq(0) & as_int(call(fn, "Py_IsInitialized")).ne(0)):
        call(fn, "Py_AddPendingCall", free_dropped.address(fn), 0)


@Procedure
def copy_outcome(fn: Function, packed: Value) -> Value:
    size = call(fn, "PyBytes_Size", packed)
    leave_if(size.eq(0))
    copy = call(fn, "malloc", size)
    leave_if(copy.eq(0), out_of_memory(fn))
    return call(fn, "memcpy", copy, call(fn, "PyBytes_AsString", packed), size)


@Procedure
def enter_python(fn: Function, name: Value, first: Value, second: Value) -> Value:
    gil, error = call(fn, "PyGILState_Ensure"), fn.variable(fn.index(0))
    free_dropped(fn, 0)  # only the main thread makes pending calls, and it may be asleep
    arguments = fn.stack(S64, 3)
    arguments[0] = call(fn, "PyUnicode_FromString", name)
    arguments[1], arguments[2] = call(fn, "PyLong_FromLong", first), call(fn, "PyLong_FromLong", second)
    with fn.when(arguments[0].ne(0) & arguments[1].ne(0) & arguments[2].ne(0)):
        answer = call(fn, "PyObject_Vectorcall", plugin(fn).serve, arguments.address, 3, 0)
        with fn.when(answer.ne(0)):
            error.set(copy_outcome(fn, answer))
            call(fn, "Py_DecRef", answer)
    with fn.when(call(fn, "PyErr_Occurred").ne(0)):
        error.set(interruption(fn))
    for number in range(3):
        call(fn, "Py_DecRef", arguments[number])
    call(fn, "PyGILState_Release", gil)
    return error.get()


def serve(fn: Function, name: str, first: Word, second: Word = 0) -> Value:
    """Have Python do something with two words. Gives an error, or null."""
    return enter_python(fn, c_string(fn, name), first, second)


@Procedure
def report_stop(fn: Function, run: Value, cluster: Value) -> Value:
    """With the GIL: the error for a run that a signal's handler or a failure has stopped."""
    with fn.when(~driver.has_failed(run)):
        fn.leave(interruption(fn))
    call(fn, "PyErr_Clear")
    return serve(fn, "fail", driver.DriverState(run).failure.load(), cluster)
