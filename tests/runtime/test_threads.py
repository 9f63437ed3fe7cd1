import ctypes
import ctypes.util
import platform
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.programs import Sketch, elementwise, in_new_process, increment, shape

from thunkwright.codegen.kernel import Kernel
from thunkwright.ir.dtypes import S64
from thunkwright.runtime.core.language import Atomic, call
from thunkwright.thunks.tree import Copy, Launch, Sequential, While


def counting(tasks, threads, turns):
    """Each task adds its own number to its element, by way of its thread's scratch."""

    def body(frame):
        counts, local = frame.argument(0, S64), frame.local(S64, 50)
        with frame.fn.loop(0, 50) as i:
            local[i] = frame.task + 1
        with frame.fn.loop(0, 50) as i:
            counts[frame.task] = counts[frame.task] + local[i]

    s = Sketch()
    y = s.buffer("result", shape("s64", tasks))
    loop = While(Sequential([]), Sequential([Launch(Kernel("count", body, tasks), [], [y])]), None, turns)
    exe = s.load([Copy(s.constant(np.zeros(tasks, np.int64)), y), loop], y, threads=threads)
    return exe, 50 * turns * np.arange(1, tasks + 1)


@pytest.mark.parametrize(("tasks", "threads"), [(1, 4), (2, 2), (3, 8), (7, 1), (64, 3), (4096, 40)])
def test_every_task_runs_once_with_scratch_of_its_own(tasks, threads):
    exe, expected = counting(tasks, threads, 20_000 // tasks)
    np.testing.assert_array_equal(exe(), expected)
    assert exe.temp_bytes == threads * 448


def test_callers_share_the_pool_and_each_others_executables():
    cases = [counting(16, 2, 50), counting(70, 24, 50), counting(5, 9, 50)]
    with ThreadPoolExecutor(4) as callers:
        right = callers.map(lambda n: (cases[n % 3][0]() == cases[n % 3][1]).all(), range(600))
        assert all(right)


def meeting(counter, expected, tasks, seen):
    """A launch whose tasks each wait, for up to half a minute, until `expected` have begun. They note how many had."""

    def body(frame):
        fn, arrivals = frame.fn, Atomic(frame.fn.index(counter.ctypes.data))
        arrivals.add(1)
        with fn.loop(0, 30_000), fn.when(arrivals.load() < expected):
            call(fn, "usleep", 1000)
        frame.argument(0, S64)[frame.task] = arrivals.load()

    return Launch(Kernel("meet", body, tasks), [], [seen])


@pytest.mark.parametrize(("callers", "share"), [(1, 40), (2, 4), (4, 6)])
def test_callers_each_get_an_equal_share_of_the_threads_at_once(callers, share):
    callers_ready, threads_at_work = np.zeros(1, np.int64), np.zeros(1, np.int64)
    s = Sketch()
    seen = s.buffer("result", shape("s64", share))
    thunks = [
        Launch(Kernel("take_a_team", lambda frame: None, 2), [], []),
        meeting(callers_ready, callers, 1, seen),
        meeting(threads_at_work, callers * share, share, seen),
    ]
    exe = s.load(thunks, seen, threads=callers * share)
    for _ in range(2):  # the second time, the workers are asleep or with another team
        callers_ready[0] = threads_at_work[0] = 0
        with ThreadPoolExecutor(callers) as pool:
            assert (np.array(list(pool.map(lambda _: exe(), range(callers)))) == callers * share).all()
        time.sleep(0.02)


def test_workers_start_late_and_again_after_a_fork():
    process = in_new_process("""
        import os, time
        def threads():
            return set(os.listdir("/proc/self/task"))
        x = np.zeros(64, np.float32)
        small, wide = increment(64, 1, threads=3), increment(64, 8, threads=3)
        before = threads()
        small(x)
        print(len(threads() - before))
        wide(x)
        print(len(threads() - before), flush=True)
        if os.fork() == 0:
            before = threads()
            print(wide(x).sum(), len(threads() - before), increment(2)(x[:2]).sum(), flush=True)
            os._exit(0)
        os.wait()
        time.sleep(0.05)
        print(wide(x).sum())
    """)
    assert (process.stdout.split(), process.returncode) == (["0", "2", "64.0", "2", "2.0", "64.0"], 0), process.stderr


def halve(**options):
    s = Sketch()
    x, y = s.parameter(shape("f32", 1 << 18)), s.buffer("result", shape("f32", 1 << 18))
    return s.load([elementwise(lambda a: a * 0.5, [x], y, 64)], y, threads=2, **options)


def test_subnormals_are_flushed_only_on_request():
    x = np.full(1 << 18, np.finfo(np.float32).tiny)
    flushing, exact = halve(flush_subnormals=True), halve()
    for _ in range(3):
        assert not flushing(x).any()
        assert (x * np.float32(0.5)).all(), "the caller's mode was not put back"
        assert exact(x).all()


def test_the_callers_rounding_mode_is_ignored_and_kept():
    libm, upward = (
        ctypes.CDLL(ctypes.util.find_library("m")),
        {"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()],
    )
    exe, x = increment(4096, 8, threads=2), np.full(4096, 1e-10, np.float32)
    libm.fesetround(upward)
    try:
        ours, callers = exe(x), x + 1
    finally:
        libm.fesetround(0)
    assert (ours == 1).all() and (callers > 1).all()


def test_ctrl_c_stops_endless_loops_and_exit_is_clean_with_one_still_running():
    process = in_new_process("""
        import os, signal, threading
        from thunkwright.ir.dtypes import PRED

        def spin(frame):
            with frame.fn.repeat() as stop_if:
                stop_if(~frame.argument(0, PRED)[0] | frame.interrupted())

        def endless(kind):
            s = Sketch()
            x, y = s.parameter(shape("pred")), s.buffer("result", shape("pred"))
            nothing, wide = Sequential([]), Sequential([Launch(Kernel("idle", lambda frame: None, 4), [], [])])
            loop = {
                "while": While(nothing, wide, x),
                "counted": Conditional(x, [Sequential([While(nothing, nothing, None, 2**62)]), nothing]),
                "kernel": Launch(Kernel("spin", spin), [x], []),
            }[kind]
            return s.load([loop, Copy(x, y)], y, threads=2)

        for kind in ("counted", "kernel", "while"):
            exe = endless(kind)
            try:
                threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
                exe(True)
            except KeyboardInterrupt:
                print(kind, exe(False))
        kept = exe(False)
        threading.Thread(target=exe, args=[True], daemon=True).start()
    """)
    assert (process.stdout, process.stderr, process.returncode) == ("counted False\nkernel False\nwhile False\n", "", 0)


@pytest.mark.parametrize("patience", [0, 30])
def test_a_child_that_is_forked_during_a_compile_collects_garbage_and_compiles(patience):
    process = in_new_process(f"""
        import gc, os, threading, thunkwright
        thunkwright.support.forking._PATIENCE_SECONDS = {patience}
        text = "ENTRY e {{ x = s32[] parameter(0)  ROOT y = s32[] negate(x) }}"
        inside, forked = threading.Event(), threading.Event()
        def pause(module):
            inside.set()
            forked.wait(0.5)
            return False
        threading.Thread(target=lambda: thunkwright.compile(text, passes=[pause])).start()
        inside.wait()
        if os.fork() == 0:
            print(gc.isenabled(), thunkwright.compile(text)(3), gc.isenabled(), flush=True)
            os._exit(0)
        forked.set(), os.wait()
    """)
    assert process.stdout == "True -3 True\n", process.stderr
