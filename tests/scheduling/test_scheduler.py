"""The order that the scheduler gives, and that it changes no result."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from support.overlap import DOT, REDUCE, RandomProgram, group, most_in_flight, program, steps, whole_numbers

import thunkwright as tw
from thunkwright import compiler, passes
from thunkwright.cli import main
from thunkwright.compiler.latencies import record_profile
from thunkwright.ir import ops, verify
from thunkwright.options import Options
from thunkwright.scheduling import predicted_waits
from thunkwright.scheduling.buffers.values import Values
from thunkwright.scheduling.collectives import combine_collectives, keep_groups_together, make_collectives_asynchronous
from thunkwright.scheduling.memory import Uses
from thunkwright.scheduling.profile import Profile
from thunkwright.scheduling.scheduler import LatencyHidingScheduler
from thunkwright.scheduling.units import group_ids

M = "f32[128,128]"
INPUTS = f"x = {M} parameter(0)\ny = {M} parameter(1)\n"
SWAP = "source_target_pairs={{0,1},{1,0}}"


def scheduled(text, **options):
    module = tw.parse(text)
    order = [keep_groups_together, make_collectives_asynchronous, LatencyHidingScheduler()]
    passes.Pipeline("test", order, [verify]).run(module, Options(**options))
    return module


def compiled(text, **options):
    return tw.parse(compiler.emit(text, "hlo", threads=1, libraries="none", **options))


def results(text, arguments, **options):
    return tw.compile(text, **options).run_replicated(arguments)


def layers(count):
    """Each layer sends its result away, and only the root waits for it."""
    lines = [f"h0 = {M} parameter(0)", f"w = {M} parameter(1)", "zero = f32[] constant(0)"]
    for n in range(1, count + 1):
        lines += [
            f"h{n} = {M} dot(h{n - 1}, w), {DOT}",
            f"sent{n} = {M} collective-permute(h{n}), {SWAP}",
            f"sum{n} = f32[] reduce(sent{n}, zero), dimensions={{0,1}}, to_apply=sum",
        ]
    sums = ", ".join(f"sum{n}" for n in range(1, count + 1))
    return program("\n".join([*lines, f"ROOT out = ({', '.join(['f32[]'] * count)}) tuple({sums})"]))


def with_product(mark=""):
    return program(
        f"{INPUTS}sent = {M} collective-permute(x), {SWAP}{mark}\nproduct = {M} dot(y, y), {DOT}{mark}\n"
        f"ROOT total = {M} add(sent, product)"
    )


def test_independent_work_goes_between_start_and_done():
    module = scheduled(with_product())
    assert steps(module.entry) == ["sent.start", "product", "sent", "total"]
    before, after = predicted_waits(module)
    assert after == 0 < before


@pytest.mark.parametrize("mark", ["", f", {group(1)}"])
def test_fusion_leaves_the_overlap(mark):
    entry = compiled(with_product(mark), **{"disable_passes": ["fence_collectives"] if mark else []}).entry
    order = entry.instructions
    start, done = (n for n, x in enumerate(order) if isinstance(x.op, ops.Start | ops.Done))
    [product] = (x for x in order[start:done] for y in x.op.called for z in y.instructions if z.op.opcode == "dot")
    assert group_ids(order).get(product) == (1 if mark else None)


def test_an_annotated_call_hands_its_group_down():
    callee = f"square {{\n p = {M} parameter(0)\n ROOT product = {M} dot(p, p), {DOT}\n}}\n"
    body = f"{INPUTS}a = {M} call(x), to_apply=square, {group(4)}\nb = {M} call(y), to_apply=square\n"
    entry = compiled(program(f"{body}ROOT out = ({M}, {M}) tuple(a, b)", 1, callee)).entry
    ids = group_ids(entry.instructions)
    assert [ids.get(result) for result in entry.root.operands] == [4, None]


def test_a_program_with_no_collective_or_annotation_gets_no_pass():
    module = tw.compile(program(f"{INPUTS}ROOT z = {M} add(x, y)", 1)).module
    assert predicted_waits(module) is None
    assert not any("collective" in record.name for record in module.pass_records)


@pytest.mark.parametrize(("limit", "order"), [(2, "a.start b.start p a b"), (1, "a.start p a b.start b")])
def test_a_group_is_starts_then_compute_then_dones(limit, order):
    lines = [
        f"a = {M} all-reduce(x), {REDUCE}, {group(1)}",
        f"other = {M} dot(x, x), {DOT}",
        f"p = {M} dot(y, y), {DOT}, {group('1:1')}",
        f"between = {M} all-reduce(other), {REDUCE}",
        f"b = {M} all-reduce(y), {REDUCE}, {group(1)}",
        f"ROOT out = ({M}, {M}, {M}, {M}) tuple(a, b, p, between)",
    ]
    assert order in " ".join(steps(scheduled(program(INPUTS + "\n".join(lines)), overlap_limit=limit).entry))


def test_limits():
    text = layers(6).replace("dot(", "add(").replace(f", {DOT}", "")
    assert most_in_flight(scheduled(text).entry) == 6
    assert most_in_flight(scheduled(text, overlap_limit=2).entry) == 2
    assert most_in_flight(scheduled(text, resource_limits=["collective-permute:3", "all-reduce:1"]).entry) == 3
    for bad in {"overlap_limit": 0}, {"resource_limits": ["all-reduce"]}, {"resource_limits": ["gather:1"]}:
        with pytest.raises(tw.Error, match="option"):
            scheduled(text, **bad)


@pytest.mark.parametrize(("limit", "order"), [(2, "sent.start loop sent"), (1, "sent.start sent loop")])
def test_a_loop_needs_what_its_body_holds(limit, order):
    others = f"test {{\n s = {M} parameter(0)\n ROOT c = pred[] constant(false)\n}}\n"
    others += f"body {{\n s = {M} parameter(0)\n ROOT t = {M} all-reduce(s), {REDUCE}\n}}\n"
    body = f"{INPUTS}sent = {M} all-reduce(x), {REDUCE}\nloop = {M} while(y), condition=test, body=body\n"
    module = scheduled(program(f"{body}ROOT out = ({M}, {M}) tuple(sent, loop)", 2, others), overlap_limit=limit)
    assert steps(module.entry) == order.split()


def test_memory_limit_holds_for_the_executable():
    def scratch(**options):
        return tw.compile(layers(8), threads=1, libraries="none", **options)

    least, array = scratch(latency_hiding=False).temp_bytes, 4 * 128 * 128
    assert scratch().temp_bytes > least + 3 * array
    some = scratch(memory_limit=least + 3 * array)
    assert some.temp_bytes <= least + 3 * array
    assert predicted_waits(some.module)[1] < predicted_waits(some.module)[0]
    assert scratch(memory_limit=0).temp_bytes <= least


def peak(computation):
    return Uses(Values(computation, {}), [[x] for x in computation.instructions]).live_bytes().max()


@pytest.mark.parametrize("seed", range(30))
def test_random_schedules_are_valid(seed):
    text = RandomProgram(seed, 80, annotated=seed % 2, loops=False).text.replace("all-reduce-start", "all-reduce")
    text = text.replace("all-reduce-done", "copy")
    given = tw.parse(text)
    make_collectives_asynchronous(given)
    limit = None if seed % 2 else int(peak(given.entry) * (1 + seed / 100))
    entry = scheduled(text, overlap_limit=1 + seed % 3, memory_limit=limit).entry
    place = {instr: n for n, instr in enumerate(entry.instructions)}
    assert all(place[before] < place[x] for x in place for before in x.operands + x.control_predecessors)
    assert most_in_flight(entry) <= 1 + seed % 3
    assert limit is None or peak(entry) <= limit
    places = {}
    for instr, number in group_ids(place).items():
        places.setdefault(number, []).append(place[instr])
    assert all(len(found) == found[-1] - found[0] + 1 for found in places.values())


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_give_the_same_results(seed):
    made = RandomProgram(seed, 16, devices=2 + seed % 2)
    arguments = whole_numbers(seed, made.devices, made.PARAMETERS, made.size)
    expected = results(made.text, arguments, latency_hiding=False)
    checks = {"verify_passes": True, "check_silent_change": True, "overlap_limit": 1 + seed % 4}
    np.testing.assert_array_equal(results(made.text, arguments, **checks), expected)


@pytest.mark.parametrize(
    ("opcode", "shapes", "attributes"),
    [
        ("all-reduce", ["4,4"] * 2, [REDUCE] * 2),
        ("collective-permute", ["4,4"] * 2, ["source_target_pairs={{0,1}}"] * 2),
        ("collective-broadcast", ["4,4"] * 2, ["replica_groups={{1,0}}"] * 2),
        ("all-gather", ["8,4", "4,8"], ["dimensions={0}", "dimensions={1}"]),
        ("all-to-all", ["4,4"] * 2, ["dimensions={1}", "dimensions={0}"]),
        ("reduce-scatter", ["4,2", "2,4"], [f"{REDUCE}, dimensions={{{d}}}" for d in (1, 0)]),
    ],
)
def test_small_collectives_are_combined(opcode, shapes, attributes):
    lines = ["x = f32[4,4] parameter(0)", "y = f32[4,4] parameter(1)"]
    lines += [
        f"{x}1 = f32[{dims}] {opcode}({x}), {rest}" for x, dims, rest in zip("xy", shapes, attributes, strict=True)
    ]
    text = program("\n".join([*lines, f"ROOT out = (f32[{shapes[0]}], f32[{shapes[1]}]) tuple(x1, y1)"]))
    module, arguments = tw.parse(text), whole_numbers(0, 2, 2, 4)
    assert not passes.lookup(combine_collectives).run(module, Options(combine_bytes=64))
    assert passes.lookup(combine_collectives).run(module)
    assert [x.op.opcode for x in module.entry.instructions].count(opcode) == 1
    np.testing.assert_equal(*(results(each, arguments, backend="interpreter") for each in (module, text)))


def test_dependent_collectives_stay_apart():
    text = program(f"x = f32[2] parameter(0)\na = f32[2] all-reduce(x), {REDUCE}\nb = f32[2] all-reduce(a), {REDUCE}")
    assert not passes.lookup(combine_collectives).run(tw.parse(text))


def test_a_recorded_profile_steers_the_prediction(tmp_path):
    arguments, path = whole_numbers(0, 2, 2, 128), tmp_path / "profile.json"
    recorded = record_profile(with_product(), lambda executable: executable.run_replicated(arguments))
    assert recorded.microseconds["main/product"] > 0
    path.write_text(Profile(recorded.microseconds | {"main/sent": 9000, "main/product": 4000}).text())
    before, after = predicted_waits(tw.compile(with_product(), latency_profile=path).module)
    assert before == pytest.approx(9e-3) and after == pytest.approx(5e-3, rel=0.1)
    with pytest.warns(UserWarning, match="lacks 2 of 2 collectives"):
        scheduled(layers(2), latency_profile=path)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"version": 2}, "version 2"), ({"format": ""}, "format"), ({"microseconds": {"a": -1}}, "a time of -1")],
)
def test_bad_profiles(tmp_path, change, complaint):
    (path := tmp_path / "profile.json").write_text(json.dumps(json.loads(Profile({}).text()) | change))
    with pytest.raises(tw.Error, match=complaint):
        scheduled(with_product(), latency_profile=path)


def test_bench_records_a_profile_and_prints_the_prediction(tmp_path):
    (file := tmp_path / "m.hlo").write_text(with_product())
    path = tmp_path / "profile.json"
    done = CliRunner().invoke(main, ["bench", str(file), "--seconds", "0", "--record-profile", str(path)])
    assert done.exit_code == 0 and "exposed communication, predicted" in done.output, done.output
    assert "main/sent" in Profile.load(path).microseconds
