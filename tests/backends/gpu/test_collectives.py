"""Collectives and transfers among GPUs, against the interpreter."""

import os
from unittest import mock

import numpy as np
import pytest
from support.devices import branching, program, reducer
from support.gpu import loop, run_loop

import thunkwright as tw
from thunkwright.backends.gpu.runtime.network import own_gpu
from thunkwright.runtime.devices import mpi

X = np.random.default_rng(0).integers(1, 9, (3, 3, 6)).astype(np.float32)
RING = "frontend_attributes={_xla_send_recv_source_target_pairs={{0,1},{1,2},{2,0}}}"
NVSHMEM = 'backend_config={"collective_backend_config":{"backend":"NVSHMEM"}}'


def check(lines, backend, before=None, replicas=3, x=X, **options):
    """Twice, since communicators are kept. Returns the thunks."""
    text = program("x = f32[3,6] parameter(0)", *lines, replicas=replicas, before=before)
    executable, given = tw.compile(text, backend, **options), [(each,) for each in x[:replicas]]
    for _ in range(2):
        np.testing.assert_equal(executable.run_replicated(given), tw.compile(text, "interpreter").run_replicated(given))
    return str(executable.thunks)


@pytest.mark.parametrize("options", [{}, {"latency_hiding": False}, {"deterministic": True}], ids=str)
def test_every_kind(options, gpu_backend, needs_gpus):
    needs_gpus(3)
    lines = (
        "a = f32[3,6] all-reduce(x), to_apply=combine",
        "b = (f32[3,6], f32[3,6]) all-reduce(x, a), replica_groups={{2,0},{1}}, to_apply=combine",
        "c = f32[1,6] reduce-scatter(a), dimensions={0}, replica_groups={{1,2,0}}, to_apply=combine",
        "c2 = f32[3,2] reduce-scatter(x), dimensions={1}, to_apply=combine",
        "d = f32[3,6] all-gather(c), dimensions={0}, replica_groups={{2,0,1}}",
        "e = f32[3,6] all-to-all(x), dimensions={1}",
        "f = f32[3,6] collective-permute(e), source_target_pairs={{0,2},{1,1}}",
        "g = f32[3,6] collective-broadcast(x), replica_groups={{2,1}}",
        "i = u32[] replica-id()",
        "ROOT all = tuple(b, c2, d, f, g, i)",
    )
    assert ("nccl all-reduce" in check(lines, gpu_backend, **options)) != ("deterministic" in options)


def test_a_maximum_keeps_its_nan(gpu_backend, needs_gpus):
    needs_gpus(2)
    lines, before = ["ROOT a = all-reduce(x), to_apply=combine"], reducer("f32", "ROOT r = f32[] maximum(a, b)")
    check(lines, gpu_backend, before, replicas=2, x=np.where(X == 3, np.float32(np.nan), X))


def test_nvshmem_with_buffers_of_several_sizes(gpu_backend, needs_gpus):
    needs_gpus(3)
    lines = (
        f"a = f32[3,6] all-reduce(x), to_apply=combine, {NVSHMEM}",
        "wide = f32[50,3,6] broadcast(a), dimensions={1,2}",
        f"b = f32[50,3,6] collective-permute(wide), source_target_pairs={{{{0,1}},{{1,2}}}}, {NVSHMEM}",
        f"c = f32[50,3,6] all-reduce(b), replica_groups={{{{0,2}},{{1}}}}, to_apply=combine, {NVSHMEM}",
    )
    thunks = check(lines, gpu_backend)
    assert (thunks.count("nvshmem"), thunks.count("nccl")) == (2, 1)


@pytest.mark.parametrize("pairs", [RING, RING.replace("{0,1},{1,2},{2,0}", "{0,0},{1,2}")], ids=["ring", "itself"])
def test_sends_that_end_before_their_receives_begin(pairs, gpu_backend, needs_gpus):
    needs_gpus(3)
    body = (
        "tok = token[] after-all()",
        f"sent = (f32[3,6], u32[], token[]) send(value, tok), {pairs}",
        "gone = token[] send-done(sent)",
        f"r = (f32[3,6], u32[], token[]) recv(gone), {pairs}",
        "got = (f32[3,6], token[]) recv-done(r)",
        "y = f32[3,6] get-tuple-element(got), index=0",
        "next = f32[3,6] add(y, value)",
    )
    lines = "n = s32[] constant(0)", *run_loop("turns", "n", "x", "z", "f32[3,6]")
    check(lines, gpu_backend, loop("turns", *body, limit="constant(9)", state="f32[3,6]"))


def test_nccl_with_one_rank(gpu_backend):
    """The only collective that stays when a device is alone, and so the only one that a single card can check."""
    lists = "from = s32[1] constant({1})", "size = s32[1] constant({2})", "to = s32[1] constant({0})"
    lines = *lists, "base = f32[3,6] negate(x)", "ROOT y = f32[3,6] ragged-all-to-all(x, base, from, size, to, size)"
    assert "nccl ragged" in check(lines, gpu_backend, replicas=1)


def test_arrays_stay_on_their_devices(gpu_backend, needs_gpus):
    needs_gpus(2)
    text = program("x = f32[3,6] parameter(0)", "ROOT y = all-reduce(x), to_apply=combine", replicas=2)
    executable, shared = tw.compile(text, gpu_backend, donate=[0]), tw.to_device(X[0], gpu_backend)
    results = executable.run_replicated([(shared,), (shared,)])
    assert [x.__dlpack_device__()[1] for x in results] == [0, 1]
    np.testing.assert_array_equal(executable.run_replicated([(x,) for x in results]), [4 * X[0]] * 2)


def test_devices_that_fall_out_of_step_can_run_again(gpu_backend, needs_gpus, no_stand_ins):
    needs_gpus(2)
    total, x = "total = f32[4] all-reduce(v), to_apply=combine", X[0, 0, :4]
    executable = tw.compile(branching(total, "n = f32[4] negate(v)"), gpu_backend, collective_timeout=5)
    for wrong, message in ((False, x), "device 0 wait"), ((True, x[1:]), r"given f32\[3\] \(on device 1\)"):
        np.testing.assert_array_equal(executable.run_replicated([(True, x)] * 2), [2 * x] * 2)
        with pytest.raises(tw.Error, match=message):
            executable.run_replicated([(True, x), wrong])
    np.testing.assert_array_equal(executable.run_replicated([(True, x)] * 2), [2 * x] * 2)


@pytest.mark.parametrize(("environment", "expected"), [({"OMPI_COMM_WORLD_LOCAL_RANK": "1"}, 1), ({}, 4)])
def test_a_rank_takes_the_gpu_of_its_place_on_the_machine(environment, expected):
    rank = mock.Mock(mpi.Rank, number=4)
    with mock.patch.dict(os.environ, environment, clear=True):
        assert own_gpu("cuda-sim", rank).number == expected
