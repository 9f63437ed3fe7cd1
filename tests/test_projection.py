"""The projection of `python -m benchmarks.cores`."""

import numpy as np
import pytest

from benchmarks.cores import replay
from benchmarks.cores.tasks import OnOneCore
from thunkwright.thunks.tree import Launch

TWO_MAPS = """ENTRY main {
  x = f32[200000] parameter(0)
  y = f32[150000] parameter(1)
  a = f32[200000] sine(x)
  b = f32[150000] cosine(y)
  ROOT both = (f32[200000], f32[150000]) tuple(a, b)
}"""


@pytest.mark.parametrize(
    ("cores", "tasks", "seconds"),
    [(1, [1, 2, 3], 6), (8, [5], 5), (2, [1, 1, 1, 1], 2), (2, [3, 1, 1, 1], 3), (4, [1] * 5, 2)],
)
def test_a_launch_lasts_until_its_last_task_ends(cores, tasks, seconds):
    assert replay.Machine(cores).launch_seconds(tasks) == pytest.approx(seconds, abs=1e-5)


def test_every_task_of_kernels_that_run_side_by_side_is_replayed_in_one_launch():
    trace = OnOneCore(TWO_MAPS, 8).trace([np.ones(200_000, np.float32), np.ones(150_000, np.float32)])
    [(thunks, tasks)] = replay.launches(trace)
    assert [type(thunk) for thunk in thunks] == [Launch, Launch]
    assert np.count_nonzero(tasks) == sum(thunk.kernel.tasks for thunk in thunks)
