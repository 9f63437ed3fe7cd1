"""A device for each MPI rank."""

import re
from pathlib import Path

import numpy as np
from support.devices import mpiexec, needs_mpi, program

pytestmark = needs_mpi
RANKS = Path(__file__).with_name("ranks.py")


def test_ranks_agree_with_threads():
    ended = mpiexec(3, RANKS, "agree")
    assert (ended.returncode, ended.stdout.count("agreed")) == (0, 3), ended.stderr


def test_ranks_in_different_collectives_time_out():
    ended = mpiexec(2, RANKS, "mismatch")
    assert ended.returncode
    assert re.search(r"device \d waited 2 s for device \d in (all-reduce total|collective-permute swap)", ended.stderr)


def test_ranks_in_collectives_of_one_size_do_not_take_each_others_data():
    ended = mpiexec(2, RANKS, "lookalikes")
    assert ended.returncode and "finished" not in ended.stdout
    assert re.search(r"device \d waited 2 s for device \d in all-reduce (total|other)", ended.stderr)


def test_a_program_for_shared_memory_is_refused():
    assert "compiled for devices in one process" in mpiexec(2, RANKS, "not_shared").stderr


def test_a_rank_that_raises_ends_the_job():
    ended = mpiexec(2, RANKS, "crash")
    assert ended.returncode
    assert "but was given f32[3]" in ended.stderr


def test_the_command_line(tmp_path):
    (tmp_path / "sum.hlo").write_text(program("x = f32[2] parameter(0)", "ROOT y = all-reduce(x), to_apply=combine"))
    for rank in range(2):
        np.save(tmp_path / f"x{rank}.npy", np.float32([rank, 5]))
    flags = "--devices", "2", "--check", "--input", tmp_path / "x{}.npy", "--output", tmp_path / "y.npz"
    ended = mpiexec(2, "-m", "thunkwright", "run", tmp_path / "sum.hlo", *flags)
    assert ended.returncode == 0, ended.stderr
    assert [np.load(tmp_path / f"y.{rank}.npz")["arr_0"].tolist() for rank in range(2)] == [[1, 10]] * 2
