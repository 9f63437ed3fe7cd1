import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.programs import in_new_process

import thunkwright as tw
from thunkwright.compiler import cache, identity, lowering
from thunkwright.custom_calls import registry
from thunkwright.ir import ops
from thunkwright.runtime import host

TEXT = """
ENTRY main {
  x = f32[4] parameter(0)
  c = f32[4] constant({1, 2, 3, 5})
  y = f32[4] multiply(x, c)
  inner = (f32[4]) tuple(y)
  ROOT all = ((f32[4]), f32[4]) tuple(inner, c)
}
"""
NEGATIONS = "ENTRY e { x = s32[] parameter(0) c = s32[] constant(5) a = s32[] negate(x) b = s32[] negate(c) "
NEGATIONS += "ROOT y = s32[] add(a, b) }"
X = np.full(4, 2, np.float32)


@pytest.fixture
def misses(cache_folder, monkeypatch):
    """A list that grows whenever the passes run."""
    host.start()  # so that the folder holds only programs
    runs, lower = [], lowering.lower
    monkeypatch.setattr(lowering, "lower", lambda *arguments: runs.append(1) or lower(*arguments))
    return runs


def check(exe):
    (product,), constant = exe(X)
    assert (product.tolist(), constant.tolist()) == ([2, 4, 6, 10], [1, 2, 3, 5])


@pytest.mark.parametrize("form", [str, tw.parse])
def test_a_hit_runs_no_pass_until_the_module_is_asked_for(misses, cache_folder, form):
    cold, warm = tw.compile(form(TEXT)), tw.compile(form(TEXT))
    check(warm)
    with pytest.raises(tw.Error, match=r"parameter 0 \(x\) is f32\[4\]"):
        warm(X[1:])
    assert len(misses) == 1
    assert (str(warm.module), str(warm.thunks), warm.temp_bytes) == (
        str(cold.module),
        str(cold.thunks),
        cold.temp_bytes,
    )
    [entry] = cache_folder.iterdir()
    assert (cache_folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)


def test_whatever_changes_the_code_changes_the_key(misses, monkeypatch):
    for options in ({}, {"threads": 7}, {"donate": [0]}, {"flush_subnormals": True}, {"cpu": "neoverse-n1"}):
        tw.compile(TEXT, **options)
    tw.compile(TEXT.replace("5})", "6})"))
    monkeypatch.setattr(identity, "_compiler_identity", lambda: "edited")
    tw.compile(TEXT)
    assert len(misses) == 7


def test_modules_that_differ_in_one_bit_of_a_constant_are_told_apart(misses):
    for bits in (0x7FC00001, 0x7FC00002):
        module = tw.parse("ENTRY e { ROOT c = f32[] constant(0) }")
        module.entry.update(module.entry.root, op=ops.Constant(ops.Literal(np.uint32(bits).view(np.float32))))
        assert tw.compile(module)().view(np.uint32) == bits


def test_users_passes_and_dumps_bypass_it(misses, cache_folder, tmp_path):
    for options in ({"passes": [lambda m: False]}, {"thunk_passes": [lambda p, c: False]}, {"dump_to": tmp_path}):
        check(tw.compile(TEXT, **options))
    assert not cache_folder.exists()


def test_a_stored_program_calls_the_python_function_that_is_registered_now(misses, monkeypatch):
    monkeypatch.setattr(registry, "_targets", {})
    text = 'ENTRY e { x = f32[4] parameter(0) ROOT y = f32[4] custom-call(x), custom_call_target="mine" }'
    for function in (np.negative, np.square):
        tw.register_custom_call("mine", function)
        np.testing.assert_array_equal(tw.compile(text)(X), function(X))
    assert len(misses) == 1
    registry.forget("mine")
    with pytest.raises(tw.Error, match="unknown target"):
        tw.compile(text)


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry.write_bytes(b""),
        lambda entry: entry.write_bytes(entry.read_bytes()[:-1]),
        lambda entry: entry.write_bytes(entry.read_bytes().replace(np.float32(5).tobytes(), bytes(4))),
        lambda entry: entry.write_bytes(entry.read_bytes().replace(b"cache 1", b"cache 2")),
        lambda entry: entry.chmod(0o666),
    ],
    ids=["empty", "cut", "altered", "other version", "writable by others"],
)
def test_a_bad_entry_costs_one_recompile(misses, cache_folder, damage):
    tw.compile(TEXT)
    damage(*cache_folder.iterdir())
    check(tw.compile(TEXT)), check(tw.compile(TEXT))
    assert len(misses) == 2


def test_a_folder_that_cannot_be_made_is_ignored(misses, cache_folder):
    cache_folder.write_text("a file is in the way")
    check(tw.compile(TEXT))
    assert cache_folder.read_text() == "a file is in the way"


def test_a_full_disk_leaves_nothing_behind(misses, cache_folder, monkeypatch):
    def fail(*paths):
        raise OSError(errno.ENOSPC, "no space")

    monkeypatch.setattr(os, "replace", fail)
    check(tw.compile(TEXT))
    assert not list(cache_folder.iterdir())


def test_racing_writers_never_show_half_an_entry(cache_folder):
    def race(number):
        cache.write("a" * 64, number, [bytes([number]) * 100_000])
        header, [blob] = cache.read("a" * 64)
        return bytes(blob) == bytes([header]) * 100_000

    with ThreadPoolExecutor(4) as writers:
        assert all(writers.map(race, range(100)))


def test_the_least_recently_used_entries_go_and_other_files_stay(cache_folder, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 8 * cache.LEAST_CHARGE)
    cache_folder.mkdir()
    (cache_folder / "notes.twc").write_bytes(bytes(cache.LIMIT_BYTES))
    keys = [f"{number:064x}" for number in range(20)]
    for age, key in enumerate(keys):
        cache.write(key, None, [])
        os.utime(cache_folder / f"{key}.twc", (age, age))
        assert cache.read(keys[0])
    assert sorted(path.stem for path in cache_folder.iterdir()) == [keys[0], *keys[-5:], "notes"]


def test_a_new_process_neither_parses_nor_compiles(cache_folder):
    text = """ENTRY e { a = c64[40,40] parameter(0)
        ROOT r = (c64[40,40], s32[40], s32[]) custom-call(a), custom_call_target="lapack_cgetrf_ffi" }"""
    script = f"""
        import os, thunkwright
        from thunkwright.codegen.native import jit
        if os.environ["WARM"]:
            jit.build = thunkwright.compiler.request.text = None
        print(thunkwright.compile({text!r})(3 * np.eye(40, dtype=np.complex64))[0].real.sum())
    """
    for warm in ("", "yes"):
        process = in_new_process(script, WARM=warm)
        assert process.stdout == "120.0\n", process.stderr


@pytest.mark.parametrize("word", ["off", "0", "False", "no "])
def test_words_that_mean_off_name_no_folder(word, monkeypatch):
    monkeypatch.setenv("THUNKWRIGHT_CACHE", word)
    assert cache.folder() is None


@pytest.mark.parametrize(
    "addition",
    [
        "from thunkwright.passes.expand import expand_regions as t; t.rule(ops.Negate)(lambda b, x: x.operands[0])",
        "from thunkwright.passes import simplify as t; t.rule(ops.Negate)(lambda b, x: x.operands[0])",
        "from thunkwright.interpreter.machine import rule; rule(ops.Negate)(lambda op, step, x: x)",
    ],
    ids=["expansion", "simplify", "interpreter"],
)
def test_a_users_rule_in_any_table_bypasses_it(addition, cache_folder):
    script = f"""
        import os, thunkwright
        from thunkwright.ir import ops
        if os.environ["ADDS"]:
            {addition}
        print(thunkwright.compile('{NEGATIONS}')(3))
    """
    before, changed, after = (int(in_new_process(script, ADDS=adds).stdout) for adds in ("", "yes", ""))
    assert before == after == -8 != changed


def test_source_that_changes_under_a_process_is_never_stored(cache_folder, tmp_path):
    shutil.copytree(Path(tw.__file__).parent, tmp_path / "thunkwright")
    script = """
        import os, pathlib, thunkwright.codegen.elements as old
        if os.environ["EDITS"]:
            path = pathlib.Path(old.__file__)
            path.write_text(path.read_text().replace("ops.Negate: operator.neg", "ops.Negate: lambda x: x + x"))
        import thunkwright
        print(thunkwright.compile("ENTRY e { x = s32[] parameter(0)  ROOT y = s32[] negate(x) }")(5))
    """
    path = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[1])])
    assert [in_new_process(script, EDITS=edits, PYTHONPATH=path).stdout for edits in ("yes", "")] == ["-5\n", "10\n"]


def test_another_program_in_another_process_finds_the_micro_kernels(cache_folder):
    script = """
    import numpy as np, thunkwright as tw
    from thunkwright.backends.cpu.matmul import microkernel
    if {rows} > 60:
        microkernel._build = lambda *arguments, **sizes: 1 / 0
    text = "ENTRY e {{ x = f32[{rows},64] parameter(0) y = f32[64,64] parameter(1) "
    text += "ROOT z = f32[{rows},64] dot(x, y), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}} }}"
    product = tw.compile(text, threads=1, libraries="none")
    assert (product(np.ones(({rows}, 64), np.float32), np.ones((64, 64), np.float32)) == 64).all()
    """
    for rows in 48, 96:
        done = in_new_process(script.format(rows=rows))
        assert done.returncode == 0, done.stderr
