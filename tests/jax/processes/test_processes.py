"""Several processes under `jax.distributed`, on this machine's loopback."""

import ast
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.devices import mpiexec, needs_mpi

import thunkwright as tw
import thunkwright_jax_plugin
from thunkwright.jax import processes
from thunkwright.jax.processes import Member

PROCESS = Path(__file__).with_name("process.py")


def job(function, ranks=2, devices=1):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = "{}:{}".format(*unused.getsockname())
    return mpiexec(ranks, PROCESS, address, function, JAX_PLATFORMS="thunkwright", THUNKWRIGHT_DEVICES=str(devices))


def losses(**shape):
    ended = job("train", **shape)
    assert ended.returncode == 0, ended.stderr
    return ast.literal_eval(ended.stdout)


@needs_mpi
def test_two_processes_give_the_losses_of_one():
    on_two = losses(ranks=2)
    assert on_two[-1] < on_two[0] / 2
    assert on_two == losses(ranks=1, devices=2)  # the same sums in the same order
    np.testing.assert_allclose(on_two, losses(ranks=1), rtol=1e-4)


@needs_mpi
def test_one_mesh_over_processes_with_several_devices():
    ended = job("one_mesh", devices=2)
    assert (ended.returncode, ended.stdout.count("agreed")) == (0, 2), ended.stderr


@needs_mpi
@pytest.mark.parametrize(
    ("death", "message"),
    [("killed", "BAD TERMINATION"), ("raises", "ZeroDivisionError"), ("exits", "is exiting, but rank 1 waits for it")],
)
def test_a_process_that_dies_ends_the_job(death, message):
    ended = job(death)
    assert ended.returncode
    assert message in ended.stdout + ended.stderr
    assert "finished" not in ended.stdout


def test_ids_follow_the_order_of_jax():
    topology = processes.topology_of([Member(2, 1), Member(0, 2), Member(1, 1)], own_process=0)
    assert (topology.processes, topology.ranks) == ((0, 0, 1, 2), (1, 2, 0))
    assert topology.own_among([3, 1, 2, 0]) == [1, 3]


def test_processes_that_mpi_did_not_start(monkeypatch):
    monkeypatch.setattr(processes.mpi, "may_be_launched", lambda: False)
    with pytest.raises(tw.Error, match="has 4 processes, but MPI has 1 rank\n.*mpiexec -n 4"):
        processes.join(0, 4, 1)


@pytest.mark.parametrize(("platforms", "is_present"), [("thunkwright", True), ("cuda,cpu", False), (None, False)])
def test_jax_asks_mpi_first_only_for_this_backend(platforms, is_present, monkeypatch):
    """On stand-ins for JAX's classes, since its own would look at the network."""

    class ClusterEnv:
        _cluster_types = ["slurm"]

        def __init_subclass__(cls):
            cls._cluster_types.append(cls)

    class Mpi4pyCluster(ClusterEnv):
        opt_in_only_method = True
        is_env_present = classmethod(lambda cls: True)

    thunkwright_jax_plugin.ask_mpi_first(SimpleNamespace(ClusterEnv=ClusterEnv, Mpi4pyCluster=Mpi4pyCluster))
    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(config=SimpleNamespace(jax_platforms=platforms)))
    first, *others = ClusterEnv._cluster_types
    assert others == ["slurm", Mpi4pyCluster]
    assert (first.opt_in_only_method, first.is_env_present()) == (False, is_present)
