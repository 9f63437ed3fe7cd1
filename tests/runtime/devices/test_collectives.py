"""Collectives in one process, against NumPy."""

import functools

import ml_dtypes
import numpy as np
import pytest
from support.devices import backends, program, reducer

import thunkwright as tw
from thunkwright.ir import dtypes
from thunkwright.ir.groups import IdGroups
from thunkwright.runtime.devices import messages

# For 2 replicas of 2 partitions: attributes, and the groups of devices that they mean.
CROSS_REPLICA = [("replica_groups={}", [[0, 2], [1, 3]]), ("replica_groups={{1,0}}", [[2, 0], [3, 1]])]
WITH_GLOBAL_IDS = [
    *CROSS_REPLICA,
    ("channel_id=1, replica_groups={{0},{1}}", [[0, 1], [2, 3]]),
    ("channel_id=1, replica_groups={{0,1}}", [[0, 2, 1, 3]]),
    ("channel_id=1, use_global_device_ids=true, replica_groups={{3,0},{1,2}}", [[3, 0], [1, 2]]),
]
WITHOUT_GLOBAL_IDS = [*CROSS_REPLICA, ("channel_id=1, replica_groups={{1,0}}", [[1, 0], [3, 2]])]


def data(count, *dims, dtype=np.float32):
    return np.random.default_rng(0).integers(1, 9, (count, *dims)).astype(dtype)


def run(text, backend, *arrays, **options):
    return tw.compile(text, backend, **options).run_replicated(list(zip(*arrays, strict=True)))


def check_groups(line, groups, backend, expect):
    x = data(4, 3, 4, 2)
    results = run(program("x = f32[3,4,2] parameter(0)", f"ROOT y = {line}", replicas=2, partitions=2), backend, x)
    for group in groups:
        for j, device in enumerate(group):
            np.testing.assert_array_equal(results[device], expect(x[group], j), strict=True)


@backends
@pytest.mark.parametrize(("attributes", "groups"), WITH_GLOBAL_IDS)
def test_reductions_and_gathers_in_every_mode(attributes, groups, backend):
    n = len(groups[0])
    check_groups(f"f32[3,4,2] all-reduce(x), to_apply=combine, {attributes}", groups, backend, lambda x, j: x.sum(0))
    gather = f"f32[3,{4 * n},2] all-gather(x), dimensions={{1}}, {attributes}"
    check_groups(gather, groups, backend, lambda x, j: np.concatenate(x, 1))
    scatter = f"f32[3,{4 // n},2] reduce-scatter(x), dimensions={{1}}, to_apply=combine, {attributes}"
    check_groups(scatter, groups, backend, lambda x, j: np.split(x.sum(0), n, 1)[j])


@backends
@pytest.mark.parametrize(("attributes", "groups"), WITHOUT_GLOBAL_IDS)
def test_exchanges_in_every_mode(attributes, groups, backend):
    swap = f"f32[3,4,2] all-to-all(x), dimensions={{1}}, {attributes}"
    check_groups(swap, groups, backend, lambda x, j: np.concatenate(np.split(x, 2, 2)[j], 1))
    check_groups(f"f32[3,4,2] collective-broadcast(x), {attributes}", groups, backend, lambda x, j: x[0])


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("{ {0, 1}, {2} }", [[0, 1], [2]]),
        ("[2,3]<=[6]", [[0, 1, 2], [3, 4, 5]]),
        ("[3,2]<=[2,3]T(1,0)", [[0, 3], [1, 4], [2, 5]]),
        ("mesh['x'=2,'y'=3] {'x'}", [[0, 3], [1, 4], [2, 5]]),
        ("mesh['x'=2,'y'=2] {'y','x'}", [[0, 2, 1, 3]]),
        ("mesh['x'=4] {'x':(1)2}", [[0, 2], [1, 3]]),
        ("mesh['x'=2,'y'=2], device_ids=([2,2]T(1,0)) {'y'}", [[0, 2], [1, 3]]),
    ],
)
def test_spellings_of_groups(text, ids):
    line = f"ROOT y = f32[] all-reduce(x), replica_groups={text}, to_apply=combine"
    groups = tw.parse(str(tw.parse(program("x = f32[] parameter(0)", line)))).entry.root.op.replica_groups
    assert groups.ids == IdGroups.of(ids).ids == tuple(map(tuple, ids))


@backends
@pytest.mark.parametrize(
    ("dtype", "lines", "combine"),
    [
        ("bf16", [], np.add),
        ("s4", [], np.add),
        ("c64", ["ROOT r = c64[] multiply(a, b)"], np.multiply),
        ("pred", ["ROOT r = pred[] xor(a, b)"], np.logical_xor),
        ("s32", ["p = multiply(a, b)", "s = add(a, b)", "ROOT r = add(p, s)"], lambda a, b: a * b + a + b),
    ],
)
@pytest.mark.parametrize("size", [0, 5, 70001])
def test_any_type_and_reducer(dtype, lines, combine, size, backend):
    x = (data(3, size, dtype=np.int32) - 2).astype(dtypes.BY_NAME[dtype].numpy)
    lines_ = f"x = {dtype}[{size}] parameter(0)", f"ROOT y = {dtype}[{size}] all-reduce(x), to_apply=combine"
    for result in run(program(*lines_, replicas=3, before=reducer(dtype, *lines)), backend, x):
        np.testing.assert_array_equal(result, functools.reduce(combine, x), strict=True)


@backends
def test_several_operands_and_groups_of_unequal_size(backend):
    x, y = data(3, 4), data(3, dtype=ml_dtypes.bfloat16)
    line = "ROOT r = (f32[4], bf16[]) all-reduce(x, y), replica_groups={{2,0},{1}}, to_apply=combine"
    results = run(program("x = f32[4] parameter(0)", "y = bf16[] parameter(1)", line, replicas=3), backend, x, y)
    pair = (x[0] + x[2], y[0] + y[2])
    np.testing.assert_equal(results, [pair, (x[1], y[1]), pair])


@backends
def test_all_to_all_of_operands(backend):
    x = data(4, 3)
    lines = "x = f32[3] parameter(0)", "y = f32[3] parameter(1)", "ROOT r = (f32[3], f32[3]) all-to-all(x, y)"
    np.testing.assert_equal(run(program(*lines, replicas=2), backend, x[:2], x[2:]), [(x[0], x[1]), (x[2], x[3])])


def looping(*body, state="f32[4]", turns=3):
    """`body` makes `next` from `value`."""
    whole = f"(s32[], {state})"
    start = f"s = {whole} parameter(0)\ni = s32[] get-tuple-element(s), index=0\n"
    test = f"test {{\n{start}n = s32[] constant({turns})\nROOT go = pred[] compare(i, n), direction=LT\n}}\n"
    lines = [
        f"value = {state} get-tuple-element(s), index=1",
        *body,
        "one = s32[] constant(1)",
        "j = s32[] add(i, one)",
    ]
    helpers = reducer() + test + f"step {{\n{start}" + "\n".join(lines) + f"\nROOT t = {whole} tuple(j, next)\n}}\n"
    loop = (
        "zero = s32[] constant(0)",
        f"s = {whole} tuple(zero, first)",
        f"w = {whole} while(s), condition=test, body=step",
    )
    return helpers, (*loop, f"last = {state} get-tuple-element(w), index=1")


@pytest.mark.parametrize("options", [{}, {"latency_hiding": False}, {"guard_pages": True}, {"donate": [0]}])
def test_a_collective_in_flight_across_a_loop_of_others(options, monkeypatch):
    """The loop updates the operand in place, and each collective is more messages than a ring holds."""
    monkeypatch.setattr(messages, "LARGEST_MESSAGE", 3)
    helpers, loop = looping(
        "next = f32[100] collective-permute(value), source_target_pairs={{0,1},{1,2},{2,0}}", state="f32[100]", turns=4
    )
    lines = (
        "x = f32[100] parameter(0)",
        "first = f32[100] negate(x)",
        "begun = f32[100] all-reduce-start(first), to_apply=combine",
        *loop,
        "total = f32[100] all-reduce-done(begun)",
        "ROOT r = f32[100] subtract(total, last)",
    )
    x = data(3, 100)
    results = run(program(*lines, replicas=3, before=helpers), "cpu", x, **options)
    np.testing.assert_array_equal(results, np.roll(x, 1, 0) - x.sum(0))


@backends
def test_a_ring_of_transfers_that_span_the_turns_of_a_loop(backend):
    pairs = 'channel_id=1, frontend_attributes={_xla_send_recv_source_target_pairs="{{0,1},{1,2},{2,0}}"}'
    open_ = "(f32[4], u32[], token[])"

    def begin(x, name):
        recv, send = f"r = {open_} recv(tok), {pairs}", f"sent = {open_} send({x}, tok), {pairs}"
        return "tok = token[] after-all()", recv, send, f"{name} = ({open_}, {open_}) tuple(r, sent)"

    def end(both):
        return (
            f"r0 = {open_} get-tuple-element({both}), index=0",
            f"s0 = {open_} get-tuple-element({both}), index=1",
            "got = (f32[4], token[]) recv-done(r0), channel_id=1",
            "gone = token[] send-done(s0), channel_id=1",
            "y = f32[4] get-tuple-element(got), index=0",
        )

    helpers, loop = looping(*end("value"), "z = f32[4] add(y, y)", *begin("z", "next"), state=f"({open_}, {open_})")
    x = data(3, 4)
    text = program("x = f32[4] parameter(0)", *begin("x", "first"), *loop, *end("last"), partitions=3, before=helpers)
    np.testing.assert_array_equal(run(text, backend, x), np.roll(x, 4, 0) * 8)


@backends
def test_transfers_keep_the_order_of_the_text_through_calls_and_branches(backend):
    """Nothing but that order puts the send, whose data takes a while, before the receive."""
    pairs = "frontend_attributes={_xla_send_recv_source_target_pairs={{0,1},{1,0}}}"
    start = "v = f32[4] parameter(0)\nt = token[] after-all()\n"
    give = f"give {{\n{start}s = send(v, t), {pairs}\nROOT d = token[] send-done(s)\n}}\n"
    take = f"take {{\n{start}r = (f32[4], u32[], token[]) recv(t), {pairs}\nROOT d = recv-done(r)\n}}\n"
    for how in "call(y), to_apply=give", "conditional(p, y, y), true_computation=give, false_computation=give":
        lines = (
            "x = f32[4] parameter(0)",
            "p = pred[] parameter(1)",
            "y = f32[4] all-reduce(x), to_apply=combine",
            f"sent = token[] {how}",
            "got = call(x), to_apply=take",
            "ROOT r = f32[4] get-tuple-element(got), index=0",
        )
        x = data(2, 4)
        results = run(program(*lines, replicas=2, before=reducer() + give + take), backend, x, [True, False])
        np.testing.assert_array_equal(results, [x.sum(0)] * 2)


def test_devices_may_share_a_donated_argument():
    x = data(1, 4)[0]
    text = program("x = f32[4] parameter(0)", "y = f32[4] add(x, x)", "ROOT r = f32[4] all-reduce(y), to_apply=combine")
    np.testing.assert_array_equal(run(text, "cpu", [x.copy()] * 4, devices=4, donate=[0]), [8 * x] * 4)


def test_an_annotation_reaches_the_start_and_the_done():
    lines = (
        "x = f32[4] parameter(0)",
        's = f32[4] all-reduce-start(x), to_apply=combine, frontend_attributes={_scheduling_group_id="7"}',
        'ROOT d = f32[4] all-reduce-done(s), frontend_attributes={_scheduling_group_id="7"}',
    )
    instrs = tw.compile(program(*lines, replicas=2)).module.entry.instructions
    moving = [x for x in instrs if x.op.opcode.startswith("all-gather")]
    assert moving
    assert all('_scheduling_group_id="7"' in x.attributes["frontend_attributes"] for x in moving)


def test_code_from_the_disk_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("THUNKWRIGHT_CACHE", str(tmp_path))
    x = data(2, 4)
    text = program("x = f32[4] parameter(0)", "ROOT r = f32[4] all-reduce(x), to_apply=combine", replicas=2)
    first = run(text, "cpu", x)
    monkeypatch.setattr("thunkwright.compiler.cpu.lower", None)
    np.testing.assert_array_equal([first, run(text, "cpu", x)], [[x.sum(0)] * 2] * 2)
