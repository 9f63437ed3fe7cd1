"""Checksums, `thunkwright compare`, saved buffers and the filters."""

import json

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner
from support import devices
from support.debugging import LEVELS, dense, draining, entry

import thunkwright as tw
from thunkwright.cli import main

TWO_KERNELS = entry(
    "x = f32[4] parameter(0)",
    "first = f32[4] negate(x)",
    'second = f32[4] custom-call(first), custom_call_target="drift"',
    "ROOT third = f32[4] exponential(second)",
)


def compare(*paths):
    result = CliRunner().invoke(main, ["compare", *map(str, paths)])
    return result.exit_code, result.output


def entries(log):
    return list(map(json.loads, log.read_text().splitlines()))


@pytest.fixture
def drifting(tmp_path):
    """Three calls, of which the last has a custom call that swaps two elements."""
    orders = iter([[0, 1, 2, 3], [0, 1, 2, 3], [1, 0, 2, 3]])
    tw.register_custom_call("drift", lambda x: x[next(orders)])
    executable = tw.compile(TWO_KERNELS, checksums_to=tmp_path)
    for _ in range(3):
        executable(np.float32([1, 2, 3, 4]))
    return [tmp_path / f"call.{number}.jsonl" for number in range(3)]


def test_the_first_thunk_that_differs_is_found(drifting):
    assert compare(drifting[0], drifting[1]) == (0, "the runs agree, over 3 thunk runs\n")
    status, output = compare(drifting[0], drifting[2])
    assert status == 1
    assert "first differ in output 0 (f32[4]) of thunk 1 (second)" in output


def test_folders_are_compared_call_by_call(tmp_path):
    for name, last in ("a", LEVELS), ("b", LEVELS + 1):
        executable = tw.compile(draining(turns=10), checksums_to=tmp_path / name)
        for levels in [LEVELS] * 10 + [last]:
            executable(levels)
    status, output = compare(tmp_path / "a", tmp_path / "b")
    assert status == 1
    assert "differ in input 0 (f32[3])" in output
    assert "call.10.jsonl" in output
    (tmp_path / "b" / "call.10.jsonl").unlink()
    assert "no call to match" in compare(tmp_path / "a", tmp_path / "b")[1]
    assert "there is no" in compare(tmp_path / "a", tmp_path / "c")[1]


def test_what_is_undefined_is_not_summed(tmp_path):
    arguments = np.ones((64, 48), np.float32), np.ones((48, 70), np.float32)
    for guard_pages in False, True:  # which fills padding with 0xFF
        tw.compile(dense(), checksums_to=tmp_path, guard_pages=guard_pages)(*arguments)
    assert compare(tmp_path / "call.0.jsonl", tmp_path / "call.1.jsonl")[0] == 0


def test_the_device_on_which_a_difference_starts_is_found(tmp_path):
    text = devices.program(
        "x = f32[4] parameter(0)", "n = f32[4] negate(x)", "ROOT r = f32[4] all-reduce(n), to_apply=combine", replicas=2
    )
    for name, value in ("a", 1), ("b", 1), ("c", 2):
        tw.compile(text, checksums_to=tmp_path / name).run_replicated([(np.ones(4, "f"),), (np.full(4, value, "f"),)])
    assert compare(tmp_path / "a", tmp_path / "b")[0] == 0
    assert "device1.0.jsonl" in compare(tmp_path / "a", tmp_path / "c")[1]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"), "the runs agree"),
        (lambda data: data.replace(b'"version": 1', b'"version": 2'), "has version 2"),
        (lambda data: data[:-20], "cut short at line 7"),
        (lambda data: b"".join(data.splitlines(True)[:3]), "ends before thunk 1 (second)"),
        (lambda data: data.replace(b'"thunk": 1', b'"thunk": 5'), "compiled differently"),
        (lambda data: data.decode().encode("utf-16"), "not a log of checksums in UTF-8"),
        (lambda data: b"[]", "not a log of checksums"),
        (lambda data: b"", "not a log of checksums"),
    ],
)
def test_an_edited_log(drifting, edit, message):
    drifting[1].write_bytes(edit(drifting[1].read_bytes()))
    assert message in compare(drifting[0], drifting[1])[1]


@pytest.mark.parametrize(
    ("filters", "chosen"),
    [
        ({"debug_thunk_ids": ["0", "2:"]}, ["first", "third"]),
        ({"debug_thunk_ids": [":1"]}, ["first", "second"]),
        ({"debug_thunk_names": ["ir", "^none"]}, ["first", "third"]),
        ({"debug_thunk_ids": ["1:2"], "debug_thunk_names": ["ir"]}, ["third"]),
    ],
)
def test_both_filters_must_agree(filters, chosen, tmp_path):
    tw.register_custom_call("drift", lambda x: x)
    tw.compile(TWO_KERNELS, checksums_to=tmp_path, save_buffers_to=tmp_path, **filters)(np.ones(4, np.float32))
    assert [x["name"] for x in entries(tmp_path / "call.0.jsonl")[1::2]] == chosen
    assert [path.name.split(".")[1] for path in sorted((tmp_path / "call.0").iterdir())] == chosen


@pytest.mark.parametrize("text", ["x", "3:1", "-1", "", "1:2:3"])
def test_a_bad_range_is_refused(text):
    with pytest.raises(tw.Error, match="FIRST:LAST"):
        tw.compile(draining(), check_nan="fail", debug_thunk_ids=[text])


def test_each_turn_is_saved_up_to_a_failure(tmp_path):
    with pytest.raises(FloatingPointError):
        tw.compile(draining(), save_buffers_to=tmp_path, check_nan="fail")(LEVELS)
    with np.load(max((tmp_path / "call.0").iterdir())) as last:
        about = json.loads(last["about"].item())
        stack = next(last[name] for name in last if last[name].shape == (100, 3))
    assert (about["version"], about["turns"]) == (1, [37])
    np.testing.assert_array_equal(stack[:38], tw.compile(draining())(LEVELS)[:38])


def test_packed_and_narrow_buffers_are_saved_as_their_values(tmp_path):
    x, w = np.ones((64, 48), ml_dtypes.bfloat16), np.arange(48 * 70).reshape(48, 70).astype(ml_dtypes.bfloat16)
    result = tw.compile(dense(dtype="bf16"), save_buffers_to=tmp_path)(x, w)
    saved = [np.load(path)["arr_0"] for path in sorted((tmp_path / "call.0").iterdir())]
    assert saved[-1].tobytes() == result.tobytes()
    assert any(array.tobytes() in (w.tobytes(), w.astype(np.float32).tobytes()) for array in saved)


def test_files_are_never_replaced_and_names_stay_inside_the_folder(tmp_path):
    (tmp_path / "call.0.jsonl").write_text("mine")
    module = tw.parse(entry("x = f32[4] parameter(0)", "ROOT y = f32[4] negate(x)"))
    module.entry.root.name = "../../up"
    tw.compile(module, checksums_to=tmp_path, save_buffers_to=tmp_path)(np.ones(4, np.float32))
    assert (tmp_path / "call.0.jsonl").read_text() == "mine"
    assert [path.name for path in (tmp_path / "call.0").iterdir()] == ["000000._.._up.npz"]
    with pytest.raises(tw.Error, match="a file has that name"):
        tw.compile(module, checksums_to=tmp_path / "call.0.jsonl")
