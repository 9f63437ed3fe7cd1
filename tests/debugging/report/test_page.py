"""What the page says, read back from its data."""

import random
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from support.debugging import halving, tall_product
from support.pages import HOSTILE, check, data_of, edges, explained, hostile_module, texts

import thunkwright as tw
from fuzz.generate import generate
from thunkwright import compiler
from thunkwright.cli import main
from thunkwright.debugging.report.history import diff
from thunkwright.fusion import reasons
from thunkwright.passes import set_metric
from thunkwright.scheduling import predicted_waits
from thunkwright.tools.explain import explain, page_of

SORTED = """HloModule sorted
less {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT lt = pred[] compare(a, b), direction=LT
}
ENTRY main {
  x = f32[64,64] parameter(0)
  one = f32[] constant(1)
  ones = f32[64,64] broadcast(one), dimensions={}
  same = f32[64,64] multiply(x, ones)
  grown = f32[64,64] exponential(same), metadata={op_name="f/exp" source_file="model.py" source_line=7}
  ranked = f32[64,64] sort(grown), dimensions={1}, to_apply=less
  ROOT both = f32[64,64] add(grown, ranked)
}"""
LOOP = """
body {
  state = (s32[], f32[128,128], f32[128,128]) parameter(0)
  i = s32[] get-tuple-element(state), index=0
  u = f32[128,128] get-tuple-element(state), index=1
  kept = f32[128,128] get-tuple-element(state), index=2
  turned = f32[128,128] reverse(u), dimensions={0}
  mixed = f32[128,128] add(turned, kept)
  one = s32[] constant(1)
  next = s32[] add(i, one)
  ROOT out = (s32[], f32[128,128], f32[128,128]) tuple(next, mixed, kept)
}
test {
  state = (s32[], f32[128,128], f32[128,128]) parameter(0)
  i = s32[] get-tuple-element(state), index=0
  end = s32[] constant(40)
  ROOT more = pred[] compare(i, end), direction=LT
}
ENTRY main {
  x = f32[128,128] parameter(0)
  zero = s32[] constant(0)
  table = f32[128,128] sine(x)
  start = (s32[], f32[128,128], f32[128,128]) tuple(zero, x, table)
  loop = (s32[], f32[128,128], f32[128,128]) while(start), condition=test, body=body
  ROOT result = f32[128,128] get-tuple-element(loop), index=1
}"""
COMMUNICATING = """HloModule m, replica_count=2
ENTRY main {
  x = f32[128,128] parameter(0)
  all = f32[256,128] all-gather(x), dimensions={0}, replica_groups={}
  half = f32[128,128] slice(all), slice={[0:256:2], [0:128]}
  first = f32[128,128] negate(half)
  square = f32[128,128] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  ROOT out = (f32[128,128], f32[128,128]) tuple(first, square)
}"""


def ones(*dims):
    return np.ones(dims, np.float32)


@pytest.fixture(scope="module")
def sorting():
    return explained(SORTED, lambda executable: executable(ones(64, 64)))


@pytest.fixture(scope="module")
def transformer():
    """Its text, and its page."""
    example = runpy.run_path(Path(__file__).parents[3] / "examples/transformer.py")
    text = str(example["Transformer"]().module)
    return text, explained(text, threads=2)


@pytest.mark.parametrize("backend", ["cpu", "cuda-sim"])
@pytest.mark.parametrize("seed", [3, 5, 51, 59, 85, 104])
def test_the_pages_of_random_programs_are_consistent(seed, backend):
    check(explained(generate(seed)[1], backend=backend))


@pytest.mark.parametrize("program", [SORTED, LOOP, COMMUNICATING])
def test_watching_does_not_change_the_compile(program, tmp_path):
    plain, watched = tw.compile(program), tw.compile(program, dump_to=tmp_path)
    assert (str(watched.module), str(watched.thunks)) == (str(plain.module), str(plain.thunks))
    assert not any(record.remarks for record in plain.module.pass_records)


def test_a_diff_is_right_and_keeps_the_most():
    chance = random.Random(0)
    for _ in range(200):
        before, after = ([("", str(n)) for n in chance.sample(range(12), chance.randrange(10))] for _ in range(2))
        edits = diff(before, after)
        replayed = {"passes": [{"edits": [(0, 0, [text for _, text in before])]}, {"edits": edits}]}
        assert list(texts(replayed))[-1][1] == [text for _, text in after]
        common = [0] * (len(after) + 1)
        for line in before:
            row = [0]
            for place, other in enumerate(after):
                row.append(common[place] + 1 if line == other else max(row[-1], common[place + 1]))
            common = row
        assert sum(edit.drop for edit in edits) == len(before) - common[-1]


def test_a_pass_shows_only_what_it_did(sorting):
    simplify = next(each for each in sorting["passes"] if each["name"] == "simplify")
    assert simplify["edits"] == [[7, 4, ["  grown = f32[64,64] exponential(x)"]]]
    assert sum(times for _, times in simplify["rules"]) >= 1
    assert simplify["instructions"] == sorting["passes"][0]["instructions"] - 3


def test_a_users_pass_and_its_metrics_are_listed():
    def count_things(module):
        set_metric(module, "things", 3)
        return False

    [own] = [x for x in explained(SORTED, passes=[count_things])["passes"] if x["name"] == "count_things"]
    assert (own["pipeline"], own["metrics"], own["edits"]) == ("user", [["things", 3]], [])


def test_edges_say_why_their_ends_were_not_fused(sorting):
    found = edges(sorting)
    assert "why" not in found["x", "grown"]
    assert "ranked is run by the sort kernel" in found["grown", "ranked"]["why"][0]
    [apart, stored] = found["grown", "both"]["why"]
    assert apart == "ranked has to run between them." and reasons.NEEDED_IN_MEMORY in stored


def test_the_reasons_in_a_transformer_are_true_of_its_graph(transformer):
    _, data = transformer
    check(data)
    assert any("has to run between them" in edge["why"][0] for edge in edges(data).values() if "why" in edge)


def test_a_constant_is_run_by_no_kernel():
    data = explained("ENTRY main { x = f32[3] parameter(0)  c = f32[3] constant({1,2,4})  ROOT y = f32[3] add(x, c) }")
    assert "why" not in edges(data)["c", "y"]
    assert [node["kind"] for node in data["nodes"] if node["label"] == "constant"] == ["input"]


def test_every_name_of_the_input_has_a_history(transformer):
    text, data = transformer
    written = {instr.name for instr in tw.parse(text).instructions()}
    assert len(written) > 250 and written == {name for name, _ in data["passes"][0]["changes"]}
    later = {name for each in data["passes"][1:] for name, _ in each["changes"]}
    assert written - {node["name"] for node in data["nodes"]} - later <= {"constant"}


def test_a_pass_changes_only_the_instructions_that_it_rewrites(sorting):
    changes = {each["name"]: dict(each["changes"]) for each in sorting["passes"][1:] if each["changes"]}
    assert changes["simplify"] == {"one": "removed", "ones": "removed", "same": "removed", "grown": "changed"}
    assert changes["fuse"]["both"] == "changed" and "x" not in changes["fuse"]


def test_a_loop_that_is_one_kernel_has_times_within_it_and_no_false_rates():
    data = explained(halving(), lambda executable: executable(ones(8)), threads=1)
    profile, nodes = data["profile"], data["nodes"]
    [loop] = [row for row in profile["thunks"] if row["name"] == "w"]
    assert "flops" not in loop and loop["uncounted"] == pytest.approx(loop["seconds"])
    assert sum(row["seconds"] for row in profile["estimates"]) == pytest.approx(loop["seconds"])
    [body] = [scope for scope in data["scopes"] if scope.get("role") == "loop body"]
    [line] = [row for row in profile["lines"] if data["sources"][row["source"]]["place"] == "model.py:2"]
    assert line["node"] in body["nodes"] and line["node"] in [row["node"] for row in profile["estimates"]]
    [kernel] = [kernel for kernel in data["kernels"] if loop["node"] in kernel["nodes"]]
    assert f"// {nodes[line['node']]['name']}\n" in kernel["loops"]


def test_the_phases_and_stages_of_a_fusion_are_told_apart():
    data = explained(tall_product(), lambda executable: executable(ones(4096, 64), ones(64, 64)), threads=2)
    first, second = (kernel for kernel in data["kernels"] if kernel["phase"])
    assert (first["phase"], second["phase"]) == ([0, 2], [1, 2]) and first["nodes"] == second["nodes"]
    assert "matmul" in first["loops"] and "matmul" not in second["loops"]
    fusion = data["nodes"][first["nodes"][0]]
    spans = {span[3] for span in data["profile"]["lanes"][0]["spans"]}
    assert {f"{fusion['name']}, phase {n} of 2" for n in (1, 2)} <= spans
    members = [data["nodes"][n] for n in data["scopes"][fusion["calls"][0]]["nodes"]]
    stages = {x["label"]: fusion["stages"][x["stage"]] for x in members if "stage" in x}
    assert (stages["dot"], stages["reduce"]) == ("matmul", "reduce")


def test_a_fusion_has_its_ops_and_its_source_line(sorting):
    grown = next(node for node in sorting["nodes"] if node["name"] == "grown")
    [body] = grown["calls"]
    assert [sorting["nodes"][n]["label"] for n in sorting["scopes"][body]["nodes"]] == ["parameter", "exponential"]
    assert (sorting["sources"][grown["source"]]["place"], grown["origin"]) == ("model.py:7", "f/exp")


def test_the_profile_refers_to_nodes_and_kernels(sorting):
    profile, nodes = sorting["profile"], sorting["nodes"]
    assert {nodes[row["node"]]["name"] for row in profile["thunks"]} == {"grown", "ranked", "both"}
    assert sum(x["seconds"] for x in sorting["kernels"]) == pytest.approx(profile["total"]["seconds"])
    assert list(dict.fromkeys(span[3] for span in profile["lanes"][0]["spans"])) == ["grown", "ranked", "both"]


def test_the_assembly_is_what_compile_prints(sorting):
    printed = " ".join(re.sub(r"(?m)^\s*\.(cfi_|p2align).*", "", compiler.emit(SORTED, "asm")).split())
    assert len(sorting["kernels"]) >= 3
    for kernel in sorting["kernels"]:
        assert " ".join(kernel["assembly"].split()) in printed


def test_a_page_for_a_gpu_has_ptx_and_no_profile():
    data = explained(SORTED, lambda executable: 1 / 0, backend="cuda-sim")
    assert data["kernels"] and all(".entry" in kernel["assembly"] for kernel in data["kernels"])
    assert "cuda-sim" in data["unmeasured"]


def test_memory_adds_up_to_what_the_executable_reports(sorting):
    totals = sorting["memory"]["totals"]
    assert totals["temp"] + sorting["localBytes"] == tw.compile(SORTED).temp_bytes
    assert totals["parameter"] == totals["result"] == 64 * 64 * 4


def test_what_a_loop_reads_is_held_to_its_end():
    data = explained(LOOP)
    check(data)
    steps = data["memory"]["steps"]
    [table] = [x for x in data["memory"]["buffers"] if steps[x["values"][0][0]]["name"] == "table"]
    [body] = [scope for scope in data["scopes"] if scope.get("role") == "loop body"]
    assert table["last"] >= max(now for now, step in enumerate(steps) if step["node"] in body["nodes"])
    [turns] = [edge for (writer, reader), edge in edges(data).items() if writer == "mixed" != reader]
    assert reasons.JOINED_LATER in turns["why"][0]


def test_overlap_agrees_with_the_scheduler(tmp_path):
    explain(COMMUNICATING, tmp_path / "page.html", [ones(128, 128)], seconds=0)
    data = data_of((tmp_path / "page.html").read_text())
    [entry] = data["overlap"]
    before, after = predicted_waits(tw.compile(COMMUNICATING).module)
    assert after < before
    assert (entry["before"]["exposed"], entry["after"]["exposed"]) == pytest.approx((before, after), abs=1e-9)
    assert [row["waited"] for row in entry["collectives"]] == pytest.approx([after], abs=1e-9)
    assert {"device 0", "device 1"} <= {lane["name"] for lane in data["profile"]["lanes"]}


def test_without_latency_hiding_a_collective_is_all_waiting():
    [entry] = explained(COMMUNICATING, latency_hiding=False)["overlap"]
    [row] = entry["collectives"]
    assert entry["before"] is None and row["waited"] == row["flight"] > 0 == row["hidden"]


def test_only_time_under_compute_is_hidden():
    other = "other = f32[256,128] all-gather(y), dimensions={0}, replica_groups={}"
    text = COMMUNICATING.replace("  half =", f"y = f32[128,128] parameter(1)\n{other}\n  half =")
    text = text.replace("f32[128,128]) tuple(first, square)", "f32[128,128], f32[256,128]) tuple(first, square, other)")
    [entry] = explained(text)["overlap"]
    compute, *links = (lane["spans"] for lane in entry["after"]["lanes"])
    flights = {node: (start, end) for spans in links for start, end, node, _ in spans}
    for row in entry["collectives"]:
        start, end = flights[row["node"]]
        under = sum(max(min(end, b) - max(start, a), 0) for a, b, *_, kind in compute if kind != "idle")
        assert row["hidden"] == pytest.approx(under) and under > 0
    assert any(row["hidden"] < 0.9 * (row["flight"] - row["waited"]) for row in entry["collectives"])


def test_the_inputs_text_stays_text():
    html = page_of(hostile_module(), None, 0, {})
    data = data_of(html)
    assert data["name"] == HOSTILE and any(HOSTILE in node.get("origin", "") for node in data["nodes"])
    assert html.count("<script") == html.count("</script") == 2
    assert "<img" not in html and "<!--" not in html
    assert "default-src 'none'" in html and re.findall(r"https?://[^\"]*", html) == ["http://www.w3.org/2000/svg"]


def test_each_compile_dumps_one_page(tmp_path, monkeypatch):
    monkeypatch.setenv("THUNKWRIGHT_DUMP", str(tmp_path))
    tw.compile(SORTED)
    tw.compile(SORTED, dump_modules="another")
    tw.compile(SORTED, backend="interpreter")
    tw.compile(COMMUNICATING, memory_limit=1 << 20)  # which tries the passes on a copy first
    first, second = sorted(tmp_path.glob("*.html"))
    assert re.fullmatch(r"module_\d+\.sorted\.html", first.name)
    check(data_of(second.read_text()))


def test_a_compile_that_fails_dumps_the_passes_before(tmp_path):
    def broken(module):
        raise ValueError("on purpose")

    with pytest.raises(ValueError, match="on purpose"):
        tw.compile(SORTED, passes=[broken], dump_to=tmp_path)
    [page] = tmp_path.glob("*.html")
    data = data_of(page.read_text())
    assert "on purpose" in data["failure"] and "  grown = f32[64,64] exponential(x)" in list(texts(data))[-1][1]


def test_the_command(tmp_path, monkeypatch):
    def run(*words):
        return CliRunner().invoke(main, ["explain", *words])

    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.hlo").write_text(SORTED)
    (tmp_path / "bad.hlo").write_text(SORTED.replace("add(", "ad("))
    assert run("model.hlo", "--seconds", "0").output == "wrote model.html\n"
    page = (tmp_path / "model.html").read_text()
    assert data_of(page)["profile"]["calls"] == 1
    assert run("model.hlo", "--no-run", "-o", "quick.html").exit_code == 0
    assert "profile" not in data_of((tmp_path / "quick.html").read_text())
    for words, problem in [
        (["bad.hlo", "-o", "model.html"], "bad.hlo:14"),
        (["model.hlo", "-o", "model.hlo", "--no-run"], "would overwrite an input"),
        (["model.hlo", "-o", "nowhere/page.html", "--no-run"], "cannot write nowhere/page.html"),
        (["model.hlo", "--backend", "interpreter"], "compiles nothing"),
    ]:
        result = run(*words)
        assert result.exit_code == 1 and problem in result.output
    assert ((tmp_path / "model.hlo").read_text(), (tmp_path / "model.html").read_text()) == (SORTED, page)


def test_code_for_another_machine_is_not_run():
    data = explained(SORTED, lambda executable: 1 / 0, cpu="neoverse-n1")
    assert "neoverse-n1" in data["unmeasured"] and "ldr" in data["kernels"][0]["assembly"]
