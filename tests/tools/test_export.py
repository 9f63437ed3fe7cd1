"""Exported libraries, as C and C++ callers meet them."""

import ctypes
import dataclasses
import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import thunkwright as tw
from thunkwright.cli import main
from thunkwright.custom_calls import registry
from thunkwright.target import find_target
from thunkwright.tools import export as exporting
from thunkwright.tools import values
from thunkwright.tools.export import export

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")

CALLER = Path(__file__).parents[2] / "examples/call_from_c.c"
SMALL = "ENTRY main { x = f32[4] parameter(0)  ROOT y = f32[4] multiply(x, x) }"
# Several tasks, a loop, a branch, a sort, a constant, a large copy, tuples, a token and a result that is an argument.
LARGE = """
less { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = pred[] compare(a, b), direction=LT }
sorted { v = f32[256,256] parameter(0)  ROOT s = f32[256,256] sort(v), dimensions={1}, to_apply=less }
negated { v = f32[256,256] parameter(0)  ROOT n = f32[256,256] negate(v) }
more {
  state = (s32[], f32[256,256]) parameter(0)
  i = s32[] get-tuple-element(state), index=0
  ROOT c = pred[] compare(i, s32[] constant(12)), direction=LT
}
step {
  state = (s32[], f32[256,256]) parameter(0)
  i = s32[] get-tuple-element(state), index=0
  m = f32[256,256] get-tuple-element(state), index=1
  square = f32[256,256] dot(m, m), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  ROOT next = (s32[], f32[256,256]) tuple(s32[] add(i, s32[] constant(1)), f32[256,256] sine(square))
}
ENTRY main {
  start = (s32[], f32[256,256]) parameter(0)
  p = pred[] parameter(1)
  big = bf16[1048576] parameter(2)
  v = f64[3] parameter(3)
  end = (s32[], f32[256,256]) while(start), condition=more, body=step
  m = f32[256,256] get-tuple-element(end), index=1
  chosen = f32[256,256] conditional(p, m, m), true_computation=sorted, false_computation=negated
  rest = f64[3] remainder(f64[3] constant({1, 2, 3}), v)
  ROOT all = (f32[256,256], (bf16[1048576], f64[3]), token[]) tuple(chosen, tuple(big, rest), token[] after-all())
}"""
STRESS = r"""
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>
#include "model.h"

static int (*run)(const void *const[], void *const[]);
static const void *arguments[MODEL_ARGUMENT_COUNT];
static void *expected[MODEL_RESULT_COUNT];

static void allocate(void **results) {  /* aligned no better than the header asks */
    for (int i = 0; i < MODEL_RESULT_COUNT; i++) results[i] = (char *)malloc(model_result_bytes[i] + 8) + 8;
}
static void *again(void *unused) {
    void *results[MODEL_RESULT_COUNT];
    allocate(results);
    if (run(arguments, results) != MODEL_OK) exit(2);
    for (int i = 0; i < MODEL_RESULT_COUNT; i++) if (memcmp(results[i], expected[i], model_result_bytes[i])) exit(3);
    return unused;
}
static int count_threads(void) {
    char line[256];
    int count = 0;
    for (FILE *status = fopen("/proc/self/status", "r"); fgets(line, sizeof line, status);)
        sscanf(line, "Threads: %d", &count);
    return count;
}
int main(void) {
    void *library = dlopen("./libmodel.so", RTLD_NOW);
    *(void **)&run = dlsym(library, "model_run");
    for (int i = 0; i < MODEL_ARGUMENT_COUNT; i++)
        if (!fread((void *)(arguments[i] = malloc(model_argument_bytes[i])), model_argument_bytes[i], 1, stdin))
            exit(4);
    allocate(expected);

    struct rlimit before, none = {0, RLIM_INFINITY};
    getrlimit(RLIMIT_AS, &before);
    none.rlim_max = before.rlim_max;
    setrlimit(RLIMIT_AS, &none);
    int starved = run(arguments, expected);
    setrlimit(RLIMIT_AS, &before);
    if (starved != MODEL_OUT_OF_MEMORY || run(arguments, expected) != MODEL_OK) exit(5);

    int threads = count_threads(), status;
    pthread_t callers[3];
    for (int i = 0; i < 3; i++) pthread_create(&callers[i], NULL, again, NULL);
    if (!fork()) again(NULL), _exit(count_threads() != threads);
    for (int i = 0; i < 3; i++) pthread_join(callers[i], NULL);
    wait(&status);
    dlclose(library);
    usleep(3000);
    printf("%d", threads);
    return status != 0;
}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CC", raising=False)
    return tmp_path


def run_c(source, given, *flags):
    subprocess.run(["cc", "-Wall", "-Wextra", "-Werror", "-I.", source, *flags, "-o", "caller"], check=True)
    return subprocess.run(["./caller"], input=as_bytes(given), capture_output=True, env={"LD_LIBRARY_PATH": "."})


def as_bytes(value):
    return b"".join(array.tobytes() for array in values.flatten(value))


def call(path, name, arguments, results):
    tables = [(ctypes.c_void_p * len(group))(*(x.ctypes.data for x in group)) for group in (arguments, results)]
    return getattr(ctypes.CDLL(str(Path(path).absolute())), name)(*tables)


def test_c_gets_the_same_bits_from_any_thread_and_after_a_fork():
    export(LARGE, "libmodel.so", threads=2)
    start, _, big, v = values.arguments(tw.parse(LARGE), [], 0)
    executable = tw.compile(LARGE, threads=2)
    for flag in np.True_, np.False_:
        arguments = start, flag, big, v
        assert run_c(CALLER, arguments, "-L.", "-lmodel").stdout == as_bytes(executable(*arguments))
    Path("stress.c").write_text(STRESS)
    done = run_c("stress.c", arguments, "-pthread", "-ldl")
    assert (done.returncode, int(done.stdout)) == (0, min(2, len(os.sched_getaffinity(0))))


def test_without_a_linker_it_writes_objects_that_link_together(monkeypatch):
    Path("p.hlo").write_text(SMALL)
    monkeypatch.setenv("CC", "no-such-compiler")
    result = CliRunner().invoke(main, ["export", "p.hlo", "-o", "libmodel.so"])
    assert result.exit_code == 0
    assert "no linker" in result.output
    assert sorted(os.listdir()) == ["libmodel.o", "model.h", "p.hlo"]
    export(SMALL.replace("multiply", "add"), "other.o")
    done = run_c(CALLER, np.float32([1, 2, 3, 4]), "libmodel.o", "other.o", "-pthread", "-lm")
    assert np.frombuffer(done.stdout, np.float32).tolist() == [1, 4, 9, 16]


def test_a_cpu_that_lacks_a_feature_gets_an_error(monkeypatch):
    host = find_target()
    rare = {"x86_64": ["xop", "egpr"], "aarch64": ["sve2", "i8mm"]}[host.architecture]
    if not (lacking := set(rare) - host.features):
        pytest.skip("this machine has them all")
    monkeypatch.setattr(
        exporting, "find_target", lambda *_: dataclasses.replace(host, features=host.features | lacking)
    )
    export(SMALL, "libfuture.so")
    result = np.zeros(4, np.float32)
    assert call("libfuture.so", "future_run", [np.ones(4, np.float32)], [result]) == 1
    assert not result.any()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs x86 code")
def test_named_cpus():
    export(SMALL, "libold.so", cpu="x86-64-v2", flush_subnormals=True)
    result = np.zeros(4, np.float32)
    assert call("libold.so", "old_run", [np.float32([1, 2, 3, 1e-20])], [result]) == 0
    assert result.tolist() == [1, 4, 9, 0]
    assert np.float32(1e-20) * np.float32(1e-20) > 0  # the caller's mode is back
    library, _ = export(SMALL, "arm.o", cpu="neoverse-n1")
    assert library.read_bytes()[18] == 183  # ELF's number for AArch64


def test_random_state_moves_on_as_in_python():
    text = "ENTRY main { ROOT r = f32[8] rng(f32[] constant(0), f32[] constant(1)), distribution=rng_uniform }"
    export(text, "librandom.so")
    executable, result = tw.compile(text), np.zeros(8, np.float32)
    for _ in range(2):
        assert call("librandom.so", "random_run", [], [result]) == 0
        assert result.tobytes() == executable().tobytes()


def test_names_stay_text():
    name = r"größe */ #error no\n/* ??/\\"
    _, header = export(SMALL.replace("parameter(0)", f'parameter(0), metadata={{op_name="{name}"}}'), "2 my-model.o")
    assert "größe" in header.read_text(encoding="utf-8")
    Path("use.c").write_text(f'#include "{header}"\nint f(void) {{ return lib2_my_model_run(0, 0); }}\n')
    subprocess.run(["cc", "-std=c99", "-pedantic", "-Wall", "-Werror", "-fsyntax-only", "use.c"], check=True)


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        (
            'f32[8,8] custom-call(x), custom_call_target="in_python"',
            {},
            r"custom-call 'in_python' \(in y\) needs Python",
        ),
        ('f32[8,8] custom-call(x), custom_call_target="in_c"', {}, r"custom-call 'in_c' \(in y\) needs Python"),
        (
            '(f32[8,8], f32[7], s32[]) custom-call(x), custom_call_target="lapack_sgehrd_ffi", '
            "backend_config={low = 1 : i32, high = 8 : i32}",
            {},
            r"custom-call 'lapack_sgehrd' \(in y\) needs Python",
        ),
        ("token[] outfeed(x, token[] after-all()), outfeed_shape=f32[8,8]", {}, r"outfeed \(in y\) needs Python"),
        ("f32[<=8,8] set-dimension-size(x, s32[] constant(2)), dimensions={0}", {}, "arrays of fixed size"),
        ('f32[8,8] custom-call(x), custom_call_target="xla_ffi_python_cpu_callback"', {}, "needs Python"),
        ("f32[8,8] negate(x)", {"devices": 2}, "for 2 devices"),
        ("f32[8,8] negate(x)", {"donate": [0]}, "cannot have donate"),
    ],
)
def test_refusals_write_nothing(body, options, message, monkeypatch):
    monkeypatch.setattr(registry, "_targets", {"in_python": np.negative, "in_c": 1})
    with pytest.raises(tw.Error, match=message):
        export(f"ENTRY main {{ x = f32[8,8] parameter(0)  ROOT y = {body} }}", "libmodel.so", **options)
    assert os.listdir() == []


def test_the_users_files_survive(monkeypatch):
    Path("mine.h").write_text("int mine;")
    with pytest.raises(tw.Error, match="mine.h is not an exported header"):
        export(SMALL, "libmine.so")
    Path("libmodel.so").write_text("earlier")
    monkeypatch.setenv("CC", "false")
    with pytest.raises(tw.Error, match="could not link"):
        export(SMALL, "libmodel.so")
    assert {x.name: x.read_text() for x in Path().iterdir()} == {"mine.h": "int mine;", "libmodel.so": "earlier"}
