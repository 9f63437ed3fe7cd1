"""What each MPI rank of `test_mpi.py` runs. The argument names a function here."""

import sys

import numpy as np
import pytest
from mpi4py import MPI
from support.devices import branching, program

import thunkwright as tw
from thunkwright.runtime.devices import messages
from thunkwright.runtime.devices.connection import connection

RANK = MPI.COMM_WORLD.rank
X = np.arange(4, dtype=np.float32)
TOTAL = "total = f32[4] all-reduce(v), to_apply=combine"


def agree():
    """Three ranks get the bits that three threads of the interpreter get."""
    pairs = "frontend_attributes={_xla_send_recv_source_target_pairs={{0,1},{1,2},{2,0}}}"
    text = program(
        "x = f32[3,30000] parameter(0)",
        "n = s32[3] parameter(1)",
        "a = f32[3,30000] all-reduce(x), to_apply=combine",
        "b = f32[3,30000] all-reduce(x), replica_groups={{2,0},{1}}, to_apply=combine",
        "c = f32[3,10000] reduce-scatter(a), dimensions={1}, to_apply=combine",
        "d = f32[9,10000] all-gather(c), dimensions={0}",
        "e = f32[3,30000] all-to-all(x), dimensions={0}",
        "f = f32[3,30000] collective-permute(e), source_target_pairs={{0,2},{2,1}}",
        "g = f32[3,30000] collective-broadcast(x), replica_groups={{2,1}}",
        "h = f32[3,30000] ragged-all-to-all(x, a, n, n, n, n)",
        "i = u32[] replica-id()",
        "t = token[] after-all()",
        f"r = (f32[3,30000], u32[], token[]) recv(t), {pairs}",
        f"s = (f32[3,30000], u32[], token[]) send(x, t), {pairs}",
        "j = (f32[3,30000], token[]) recv-done(r)",
        "k = token[] send-done(s)",
        "ROOT all = tuple(a, b, d, f, g, h, i, j)",
        replicas=3,
    )
    arguments = [(x, np.int32([1, 0, 1])) for x in np.random.default_rng(0).standard_normal((3, 3, 30000), np.float32)]
    expected = tw.compile(text, "interpreter").run_replicated(arguments)[RANK]
    for executable in (tw.compile(text, backend) for backend in ("cpu", "interpreter")):
        with pytest.raises(tw.Error, match="takes 2 arguments"):
            executable()
        for messages.LARGEST_MESSAGE in 1 << 30, 50_000:  # the second is too small for MPI's collectives
            np.testing.assert_equal(executable(*arguments[RANK]), expected)
    groups = sorted(ranks for ranks, _ in connection()._groups)  # that have a communicator
    assert groups == [group for group in [(0, 1, 2), (2, 0), (2, 1)] if RANK in group]
    print("agreed")


def mismatch():
    swap = "swap = f32[4] collective-permute(v), source_target_pairs={{0,1},{1,0}}"
    executable = tw.compile(branching(TOTAL, swap), collective_timeout=2)
    MPI.COMM_WORLD.Barrier()
    executable(RANK == 0, X)


def lookalikes():
    """MPI itself would match the two."""
    executable = tw.compile(branching(TOTAL, TOTAL.replace("total", "other")), collective_timeout=2)
    MPI.COMM_WORLD.Barrier()
    print("finished", executable(RANK == 0, X))


def not_shared():
    text = program("x = f32[30000] parameter(0)", "ROOT y = all-reduce(x), to_apply=combine", replicas=2)
    tw.compile(text, shared_memory=True)(np.zeros(30000, np.float32))


def crash():
    executable = tw.compile(branching(TOTAL, TOTAL))
    executable(True, X)
    executable(True, X[RANK:])


if __name__ == "__main__":
    globals()[sys.argv[1]]()
