import pickle
import signal

import numpy as np
import pytest
from support.programs import Sketch, in_new_process, increment, shape

import thunkwright as tw
from thunkwright.codegen.kernel import Kernel
from thunkwright.ir.dtypes import PRED, S64
from thunkwright.runtime import host
from thunkwright.runtime.core import blocks, driver
from thunkwright.runtime.core.language import c_string
from thunkwright.thunks.tree import Launch


@pytest.mark.parametrize("count", [0, 1, 17, 40_000, 600_000])
def test_results_are_aligned_and_a_dropped_one_is_reused(count):
    exe, x = increment(count), np.ones(count, np.float32)
    first, second = exe(x), exe(x + 1)
    assert first.ctypes.data % 64 == 0 and first.ctypes.data != second.ctypes.data
    assert (first == 2).all() and (second == 3).all()
    addresses = {exe(x).ctypes.data for _ in range(20)}
    assert len(addresses) <= 2


def test_a_result_is_an_ordinary_array_that_outlives_its_executable():
    result = increment(4)(np.array([3, 1, 2, 0], np.float32))
    assert result.flags.owndata and result.base is None
    result.resize(100_000, refcheck=False)
    result[::-1].sort()
    assert pickle.loads(pickle.dumps(result))[:5].tolist() == [4, 3, 2, 1, 0]


def test_the_pool_is_bounded_by_recent_use_and_empties_when_idle():
    process = in_new_process("""
        import time
        from thunkwright.runtime import host
        pool = host.start()
        sizes = [int(20e6 * 1.2**step) for step in range(12)]
        for size in sizes:
            pool.empty(size)
        print(pool.idle_bytes / sizes[-1])
        deadline = time.monotonic() + 60
        while pool.idle_bytes and time.monotonic() < deadline:
            time.sleep(0.1)
        print(pool.idle_bytes)
    """)
    kept, left = map(float, process.stdout.split())
    assert 1 <= kept < 1.6 and left == 0


def test_a_cycle_of_sizes_soon_maps_no_fresh_pages():
    pool = host.start()

    def mappings_after_a_cycle():
        for size in (50e6, 70e6, 100e6, 140e6):
            pool.empty(int(size))
        return int(pool._heap[blocks.Heap.words["mappings"]])

    counts = [mappings_after_a_cycle() for _ in range(8)]
    assert counts[-1] == counts[-2] or counts[-2] == counts[-3]  # a sweep may fall between two


def test_a_kernel_that_fails_ends_the_run_with_an_error():
    def give_up(frame):
        with frame.fn.when(frame.argument(0, PRED)[0] & frame.task.eq(2)):
            driver.fail(frame.run.to(S64), c_string(frame.fn, "no room"))
        frame.argument(1, PRED)[0] = True

    s = Sketch()
    fails, y = s.parameter(shape("pred")), s.buffer("result", shape("pred"))
    exe = s.load([Launch(Kernel("give_up", give_up, tasks=4), [fails], [y])], y)
    with pytest.raises(tw.Error, match=r"error\[limit\]: no room"):
        exe(True)
    assert exe(False)


def test_a_program_that_cannot_fit_is_refused_with_both_figures():
    s = Sketch()
    y = s.buffer("result", shape("f32", 1 << 40, 1 << 40))
    with pytest.raises(tw.Error, match=rf"needs .*\({4 << 80} bytes\) of memory, and there is only .* GiB"):
        s.load([], y)


def test_calls_and_compiles_leak_nothing_and_a_failed_allocation_is_an_error():
    process = in_new_process("""
        import gc, resource, thunkwright
        def statm(column):
            gc.collect()
            return int(open("/proc/self/statm").read().split()[column]) * resource.getpagesize()
        x = np.zeros(8, np.float32)
        for _ in range(10):
            exe = increment()
            exe(x)
        before = statm(1)
        for _ in range(100_000):
            exe(x)
        print(statm(1) - before)
        before = statm(1)
        for _ in range(40):
            increment()(x)
        print((statm(1) - before) // 40)

        s = Sketch()
        large = s.load([], s.buffer("result", shape("u8", 1 << 28)))
        resource.setrlimit(resource.RLIMIT_AS, (statm(0) + (1 << 27), -1))
        try:
            large()
        except thunkwright.Error as error:
            print(error.cause, exe(x).sum())
    """)
    by_calls, by_compile, *refusal = process.stdout.split()
    assert int(by_calls) < 200_000 and int(by_compile) < 100_000
    assert refusal == ["limit", "8.0"], process.stderr


def test_guard_pages_catch_stray_accesses():
    process = in_new_process("""
        import os, resource
        from thunkwright.ir.dtypes import S64, U8
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

        def poke(frame):
            which, offset = frame.argument(0, S64)[0], frame.argument(0, S64)[1]
            targets = [frame.argument(1, U8), frame.argument(2, U8), frame.local(U8, 64), frame.argument(0, U8)]
            for number, target in enumerate(targets):
                with frame.fn.when(which.eq(number)):
                    target[offset] = 1

        s = Sketch()
        x, t, y = s.parameter(shape("s64", 2)), s.buffer("temp", shape("u8", 5)), s.buffer("result", shape("u8", 5))
        exe = s.load([Launch(Kernel("poke", poke), [x], [t, y])], y, guard_pages=True)
        for case in [(0, 4), (2, 63), (0, 5), (1, 5), (1, -1), (2, 64), (3, 0)]:
            if os.fork() == 0:
                exe(np.array(case)), exe(np.array(case))
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    """)
    assert list(map(int, process.stdout.split())) == [0, 0, *[-signal.SIGSEGV] * 5], process.stderr
