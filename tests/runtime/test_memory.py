import pickle
import signal

import numpy as np
import pytest
from support.programs import Sketch, in_new_process, increment, shape

import thunkwright as tw
from thunkwright.runtime import host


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


def test_the_pool_is_bounded_and_empties_when_an_executable_goes():
    exe, x = increment(1 << 18), np.zeros(1 << 18, np.float32)
    pool = host.start()
    results = [exe(x) for _ in range(100)]
    results.clear()
    assert 0 < pool.idle_bytes <= pool.limit_bytes
    del exe
    assert pool.idle_bytes == 0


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
