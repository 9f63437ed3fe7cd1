import gc
import io
import sys
import time

import numpy as np
import pytest

import thunkwright as tw
from thunkwright import compiler
from thunkwright.compiler import progress

TEXT = """
square { a = f32[4] parameter(0)  ROOT b = f32[4] multiply(a, a) }
ENTRY main {
  x = f32[4] parameter(0)
  y = f32[4] call(x), to_apply=square
  c = f32[2] constant({1, 2})
  ROOT all = (f32[4], f32[4], f32[4], f32[2]) tuple(y, y, x, c)
}
"""
X = np.arange(4, dtype=np.float32)
backends = pytest.mark.parametrize("backend", ["cpu", "interpreter", "cuda-sim"])


@backends
def test_the_module_is_left_as_it_was(backend):
    module = tw.parse(TEXT)
    before = str(module)
    exe = tw.compile(module, backend)
    assert str(module) == before and "call(" not in str(exe.module)
    np.testing.assert_array_equal(exe(X)[0], X * X)


@backends
def test_results_belong_to_the_caller(backend):
    exe, x = tw.compile(TEXT, backend), X.copy()
    for _ in range(2):
        for result, expected in zip(exe(x), [X * X, X * X, X, [1, 2]], strict=True):
            np.testing.assert_array_equal(result, expected)
            result.fill(-1)


@pytest.mark.parametrize(
    ("program", "options", "message"),
    [
        (TEXT, {"backend": "cpo"}, "did you mean cpu"),
        (TEXT, {"donate": [1]}, "donate lists parameter 1"),
        (TEXT, {"thread": 1}, "did you mean threads"),
        (TEXT.replace("b = f32[4]", "b = f32[5]"), {}, "declared as f32"),
        (None, {}, "a NoneType cannot be compiled"),
    ],
)
def test_bad_requests(program, options, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(program, **options)
    assert gc.isenabled()


@pytest.mark.parametrize("backend", ["cpu", "interpreter"])  # a GPU refuses it at the call
def test_a_program_too_large_for_memory_is_refused_when_it_is_compiled(backend):
    with pytest.raises(tw.Error, match=rf"needs .*\({4 << 44} bytes\) of memory, and there is only"):
        tw.compile(f"ENTRY e {{ ROOT x = f32[{1 << 22},{1 << 22}] iota(), iota_dimension=0 }}", backend)


def test_the_environment_gives_defaults(monkeypatch):
    monkeypatch.setenv("THUNKWRIGHT_OPTIONS", "backend=interpreter")
    assert not tw.compile(TEXT).thunks.thunks
    assert tw.compile(TEXT, backend="cpu").thunks.thunks


@pytest.mark.parametrize(
    ("stage", "sign"),
    [("hlo", "multiply("), ("buffers", "result, 16 bytes"), ("thunks", "Launch"), ("llvm", "fmul"), ("asm", "fmul\t")],
)
def test_every_stage_prints_even_for_another_machine(stage, sign):
    assert sign in compiler.emit(TEXT, stage, cpu="neoverse-n1")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compile_shows_progress_only_on_a_terminal(monkeypatch, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)

    def slow_pass(module):
        for _ in range(1000 * is_terminal):
            if "slow_pass" not in screen.getvalue():
                time.sleep(0.01)
        return False

    tw.compile(TEXT, passes=[slow_pass])
    shown = screen.getvalue()
    assert ("slow_pass" in shown, shown[-4:]) == ((True, "\r\x1b[K") if is_terminal else (False, ""))
