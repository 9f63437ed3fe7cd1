import re

import pytest

from thunkwright import Error, passes, text
from thunkwright.errors import OptionError, PassError
from thunkwright.ir import Layout, Shape, dtypes, ops, verify
from thunkwright.options import Options
from thunkwright.passes import ComputationPass, Fixpoint, GroupPass, ModuleGroup, Pipeline


def constant(value=5):
    return text.parse(f"HloModule m\nENTRY main {{ ROOT c = s32[] constant({value}) }}")


def value_of(computation):
    return int(computation.root.op.literal.array)


@ComputationPass
def lower(computation):
    root = computation.root
    if not isinstance(root.op, ops.Constant) or value_of(computation) <= 0:
        return False
    computation.update(root, op=ops.Constant(ops.Literal(root.op.literal.array - dtypes.S32.numpy.type(1))))
    return True


def idle(module):
    return False


def break_shape(module):
    module.entry.update(module.entry.root, shape=Shape(dtypes.F32))
    return True


def two_constants(thread="main"):
    return text.parse(f"""
        one {{ ROOT c = s32[] constant(1) }}
        four {{ ROOT c = s32[] constant(4) }}, execution_thread="{thread}"
        ENTRY main {{
          a = s32[] call(), to_apply=one
          b = s32[] call(), to_apply=four
          ROOT c = s32[] add(a, b)
        }}""")


@pytest.mark.parametrize(("steps", "changed"), [([lower], True), ([idle], False), ([lower, idle], True), ([], False)])
def test_a_pipeline_reports_any_change(steps, changed):
    assert Pipeline("p", steps).run(constant()) is changed


@pytest.mark.parametrize(("threads", "values"), [(["side"], [1, 3]), ([], [0, 3])])
def test_execution_threads(threads, values):
    module = two_constants("side")
    Pipeline("p", [Pipeline("q", [lower])]).run(module, threads=threads)
    assert [value_of(c) for c in module.computations()[:2]] == values


def test_a_call_to_another_thread_is_not_inlined():
    module = two_constants("side")
    passes.inline_calls(module)
    assert [call.name for call in module.entry.callers] == ["b"]


def test_a_pass_must_report():
    with pytest.raises(PassError, match="returned None"):
        Pipeline("p", [lambda module: None]).run(constant())


def test_checkers():
    module = constant()
    assert not Pipeline("p", checkers=[verify]).run(module)
    with pytest.raises(Error, match=r"error\[shape\].*after break_shape in p"):
        Pipeline("p", [idle, break_shape], [verify]).run(module)
    with pytest.raises(Error, match="after pipeline-start"):
        Pipeline("p", checkers=[verify]).run(module, Options(disable_all_passes=True))
    with pytest.raises(PassError, match="checker lower changed"):
        Pipeline("p", checkers=[lower]).run(constant())


@pytest.mark.parametrize("debug", [False, True])
def test_checkers_run_after_a_change_and_are_not_inherited(debug):
    seen, seen_in_debug = [], []
    inner = Pipeline("q", [lower, lower])
    pipeline = Pipeline(
        "p",
        [idle, inner],
        [lambda m: seen.append(value_of(m.entry))],
        debug_checkers=[lambda m: seen_in_debug.append(m)],
    )
    pipeline.run(constant(), Options(verify_passes=debug))
    assert seen == [5, 3] and len(seen_in_debug) == 2 * debug


def test_records_and_metrics():
    def measure(module):
        passes.set_metric(module, "size", 1)
        passes.set_metric(module, "size", 2)
        return False

    module = constant()
    Pipeline("p", [idle, Pipeline("q", [measure, lower])]).run(module)
    assert [(r.id, r.pipeline, r.name, r.changed, r.metrics) for r in module.pass_records] == [
        (1, "p", "pipeline-start", False, {}),
        (2, "p", "idle", False, {}),
        (3, "p", "q", True, {}),
        (4, "q", "pipeline-start", False, {}),
        (5, "q", "measure", False, {"size": 2}),
        (6, "q", "lower", True, {}),
    ]
    assert all(r.start <= r.end and r.module_ids == (module.id,) for r in module.pass_records)
    with pytest.warns(match="no pipeline"):
        measure(module)


def test_an_observer_hears_of_a_failure_whose_record_stays_open():
    events = []

    class Observer:
        def __getattr__(self, event):
            return lambda name, *_: events.append(f"{event} {name}")

    def fail(module):
        raise Error("no")

    module = constant()
    with pytest.raises(Error, match="no"):
        Pipeline("p", [idle, Pipeline("q"), fail], observer=Observer()).run(module)
    assert events == ["started idle", "finished idle", "started fail", "failed fail"]
    assert module.pass_records[-1].end is None


def passes_that_run(**options):
    ran = []

    def step(label):
        def note(module):
            ran.append(label)
            return False

        note.__name__ = f"pass_{label[0]}"
        return note

    inner = Pipeline("inner", [step("a1"), step("c"), step("a2")])
    Pipeline("outer", [step("a0"), inner, step("b")]).run(constant(), Options(**options))
    return " ".join(ran)


@pytest.mark.parametrize(
    ("entry", "when_disabled", "when_enabled"),
    [
        ("pass_a", "c b", "a0"),
        ("pass-b", "a0 a1 c a2", "b"),
        ("outer", "", "a0 b"),
        ("inner", "a0 b", "a1 c a2"),
        ("outer/inner", "a0 b", "a1 c a2"),
        ("pass_a:1", "a0 c a2 b", "a1"),
        ("inner/pass_a", "a0 c b", "a1 a2"),
        ("inner/pass_a:1", "a0 a1 c b", "a2"),
        ("@6", "a0 a1 a2 b", "c"),
        ("cse", "a0 a1 c a2 b", ""),
    ],
)
def test_filters(entry, when_disabled, when_enabled):
    assert passes_that_run(disable_passes=[entry]) == when_disabled
    assert passes_that_run(enable_only_passes=[entry]) == when_enabled


def test_other_filters():
    assert passes_that_run(disable_all_passes=True) == ""
    assert passes_that_run(start_from_pass="pass_c") == "c a2 b"
    assert passes_that_run(start_from_pass="inner") == "a1 c a2 b"
    for options in ({"disable_passes": ["iner"]}, {"enable_only_passes": ["iner/pass_a"]}, {"start_from_pass": "iner"}):
        with pytest.raises(OptionError, match="did you mean inner"):
            passes_that_run(**options)
    with pytest.raises(OptionError, match="NAME:N"):
        passes_that_run(disable_passes=["pass_a:x"])


def test_honesty():
    both = Options(check_silent_change=True, check_noop_change=True)
    assert Pipeline("p", [idle, lower]).run(constant(), both)
    with pytest.raises(PassError, match="reported no change"):
        Pipeline("p", [lambda module: not lower(module)]).run(constant(), both)
    with pytest.raises(PassError, match="made none"):
        Pipeline("p", [lambda module: True]).run(constant(), both)


@pytest.mark.parametrize(("start", "limit"), [(5, 25), (24, 25), (0, 25)])
def test_a_fixed_point_converges(start, limit, recwarn):
    module = constant(start)
    assert Fixpoint(lower, limit=limit).run(module) is (start > 0)
    assert value_of(module.entry) == 0 and not recwarn


@pytest.mark.parametrize(("limit", "left"), [(25, 5), (10, 20)])
def test_a_fixed_point_at_its_limit_warns_and_tells_the_truth(limit, left):
    module = constant(30)
    with pytest.warns(match=f"lower still changes m after {limit}"):
        assert Fixpoint(lower, limit=limit).run(module)
    assert value_of(module.entry) == left
    with pytest.raises(PassError, match="still changes"):
        Fixpoint(lower, limit=limit).run(constant(30), Options(fail_at_iteration_limit=True))


def test_a_cycle_is_reported():
    with pytest.warns() as caught:
        Fixpoint(lambda module: True, limit=4).run(constant(), Options(detect_cycles=True))
    assert ["earlier state" in str(warning.message) for warning in caught] == [True, False]


@pytest.mark.parametrize("nested", [False, True])
def test_a_fixed_point_revisits_only_what_changed_and_its_callers(nested):
    visits = []

    @ComputationPass
    def note(computation):
        visits.append(computation.name)
        return False

    fixpoint = Fixpoint(note, lower)
    assert (Fixpoint(fixpoint) if nested else fixpoint).run(two_constants())
    assert [visits.count(name) - nested for name in ("one", "four", "main")] == [2, 5, 5]


def test_groups():
    @GroupPass
    def total(group):
        totals.append(sum(value_of(module.entry) for module in group.modules))
        return False

    totals, group = [], ModuleGroup("g", [constant(0), constant(5), constant(7)])
    pipeline = Pipeline("p", [total, lower, total])
    assert pipeline.run_on_group(group) and totals == [12, 10]
    record = group.modules[0].pass_records[2]
    assert record.changed and record.module_ids == tuple(module.id for module in group.modules)
    assert not pipeline.run_on_group(ModuleGroup("empty", [])) and len(totals) == 2
    assert Fixpoint(lower, total).run_on_group(group) and totals[-1] == 0
    with pytest.raises(PassError, match="single module"):
        pipeline.run(constant())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["0000.p.after_pipeline-start.before_idle", "0001.p.after_lower.before_pipeline-end"]),
        ({"dump_passes": "ow"}, ["0000.p.after_idle.before_lower", "0001.p.after_lower.before_pipeline-end"]),
        ({"dump_modules": "other"}, []),
        ({"dump_pipelines": "other"}, []),
    ],
)
def test_dumps(tmp_path, options, expected):
    module = constant()
    Pipeline("p", [idle, lower]).run(module, Options(dump_to=tmp_path, **options))
    files = sorted(tmp_path.iterdir())
    assert [re.fullmatch(r"module_\d{4,}\.m\.(.*)\.txt", file.name)[1] for file in files] == expected
    assert [name for record in module.pass_records for name in record.dumps] == [file.name for file in files]
    assert not files or files[-1].read_text() == str(module)


def test_a_dump_stays_in_its_folder(tmp_path):
    module = constant()
    module.name = "../" + "x" * 400
    Pipeline("p").run(module, Options(dump_to=tmp_path / "dumps"))
    (dump,) = (tmp_path / "dumps").iterdir()
    with pytest.raises(OptionError, match="cannot write"):
        Pipeline("p").run(module, Options(dump_to=dump))


def test_the_layout_hook_packs_types_below_a_byte():
    shapes = [Shape(dtypes.S4, (8,), Layout((0,))), Shape(dtypes.S8, (8,), Layout((0,), element_bits=4))]
    updated = lower.update_layout(Shape.tuple_of([*shapes, Shape(dtypes.U2, (8,))]))
    assert str(updated) == "(s4[8]{0:E(4)}, s8[8]{0}, u2[8])"


def test_users_passes_see_an_inlined_and_simplified_module():
    seen = []
    options = Options(passes=[lambda module: bool(seen.append(value_of(module.entry))), "cse"])
    Pipeline("p", passes.standard.optimisations(options)).run(two_constants(), options)
    assert seen == [5]
