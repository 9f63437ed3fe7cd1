"""The simulator runs a right kernel, and refuses each kind of wrong one."""

import signal

import numpy as np
import pytest

from thunkwright.backends.gpu.kernels.device import DeviceKernel
from thunkwright.backends.gpu.sim import blocks
from thunkwright.backends.gpu.sim.blocks import KernelFault
from thunkwright.ir.dtypes import F32, S64
from thunkwright.target import gpu_target


def aligned(count):
    room = np.zeros(count + 4, np.float32)
    return room[-room.ctypes.data % 16 // 4 :][:count]


def run(body, count=64, tasks=1, threads=64):
    """The kernel reads 0, 1, 2... and fills an array of the same size."""
    x, y = aligned(count), aligned(count)
    x[:] = np.arange(count)
    [simulated] = blocks.load(blocks.build([DeviceKernel("trial", body, tasks, threads)], gpu_target(90)))
    simulated.launch([(array.ctypes.data, array.nbytes) for array in (x, y)])
    return y


def through_shared(wait, source):
    def body(frame):
        cells, first = frame.shared(F32, 64), frame.block * 64
        cells[frame.thread] = frame.argument(0, F32)[first + frame.thread]
        wait(frame)
        frame.argument(1, F32)[first + frame.thread] = cells[source(frame.thread)]

    return body


def test_blocks_have_their_own_shared_memory():
    result = run(through_shared(lambda frame: frame.barrier(), lambda thread: 63 - thread), 192, tasks=3)
    np.testing.assert_array_equal(result.reshape(3, 64), np.arange(192).reshape(3, 64)[:, ::-1])


@pytest.mark.parametrize("source", [lambda t: t & 0, lambda t: t | 63], ids=["right forwards", "right backwards"])
@pytest.mark.parametrize("wait", [lambda f: None, lambda f: f.warp_barrier()], ids=["none", "only the warp's"])
def test_a_missing_barrier_fails(wait, source):
    with pytest.raises(KernelFault, match="has a race"):
        run(through_shared(wait, source))


def test_a_warp_needs_its_barrier_too():
    swapped = run(through_shared(lambda frame: frame.warp_barrier(), lambda thread: thread ^ 1))
    np.testing.assert_array_equal(swapped, np.arange(64) ^ 1)
    with pytest.raises(KernelFault, match="has a race"):
        run(through_shared(lambda frame: None, lambda thread: thread ^ 1))


def test_blocks_that_write_one_place_fail():
    def body(frame):
        frame.argument(1, F32)[frame.thread] = frame.block.to(F32)

    with pytest.raises(KernelFault, match="has a race: what it leaves in argument 1"):
        run(body, tasks=2)


def test_shared_memory_is_poisoned_for_each_block():
    def body(frame):
        cells = frame.shared(F32, 64)
        frame.argument(1, F32)[frame.block * 64 + frame.thread] = cells[frame.thread]
        cells[frame.thread] = 1

    assert np.isnan(run(body, 128, tasks=2)).all()


def test_shuffles_stay_within_a_warp():
    def body(frame):
        x = frame.argument(0, F32)[frame.thread]
        wide = frame.shuffle(x.to(S64) << 40, 3) >> 40
        frame.argument(1, F32)[frame.thread] = frame.butterfly(x, 5) + 100 * wide.to(F32)

    threads = np.arange(64)
    np.testing.assert_array_equal(run(body), (threads ^ 5) + 100 * (threads // 32 * 32 + 3))


@pytest.mark.parametrize(
    ("takers", "wait"),
    [(32, lambda f: f.barrier()), (5, lambda f: f.barrier()), (5, lambda f: f.butterfly(f.thread, 1))],
)
def test_waiting_in_a_divergent_branch_fails(takers, wait):
    def body(frame):
        with frame.fn.when(frame.thread < takers):
            wait(frame)

    with pytest.raises(KernelFault, match="deadlocks"):
        run(body)


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda f: f.argument(0, F32)[f.thread + 1], "out of range at byte 256 of argument 0, in thread 63"),
        (lambda f: f.argument(0, F32)[f.thread - 1], "out of range at byte -4 of argument 0, in thread 0"),
        (lambda f: f.shared(F32, 60)[f.thread], "out of range at byte 252 of shared memory"),
        (lambda f: (f.argument(0, F32) + 2).load_run(4)[0], "misaligned at byte 8 of argument 0"),
        (lambda f: f.argument(2, F32)[0], "takes 3 arguments"),
    ],
)
def test_a_stray_access_fails_and_harms_no_later_launch(read, message):
    def body(frame):
        frame.argument(1, F32)[frame.thread] = read(frame)

    with pytest.raises(KernelFault, match=message):
        run(body)
    assert run(through_shared(lambda frame: frame.barrier(), lambda thread: thread))[-1] == 63


def test_a_signal_ends_an_endless_kernel():
    def body(frame):
        with frame.fn.repeat():
            frame.barrier()

    [simulated] = blocks.load(blocks.build([DeviceKernel("endless", body)], gpu_target(90)))
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            simulated.launch([])
    finally:
        signal.signal(signal.SIGVTALRM, before)
