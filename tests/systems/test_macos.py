"""What can be checked of the code for macOS on another system."""

import ctypes
import dataclasses
import re
import sys

import numpy as np
import pytest

from thunkwright.codegen.function import Function, module_text
from thunkwright.codegen.native import jit
from thunkwright.ir.dtypes import S64
from thunkwright.jax.ffi import sites
from thunkwright.jax.pjrt.core import table
from thunkwright.runtime import host
from thunkwright.runtime.core.language import call, call_variadic
from thunkwright.systems import this_architecture
from thunkwright.systems.macos import MacOS
from thunkwright.target import find_target, runs_here
from thunkwright.tools import export

APPLE_SILICON = dataclasses.replace(find_target("neoverse-v1", threads=4), system=MacOS())
MACH_O_FOR_ARM = bytes.fromhex("cffaedfe0c000001")
# Each is in macOS's C library, and none is variadic. Check both before adding another.
C_FUNCTIONS = re.compile(
    r"abort|(aligned_|c|m|re)alloc|free|mem(cmp|cpy|move|set)|str(cat|cpy|len)|m(un)?map|clock_gettime|u?sleep"
    r"|sched_yield|sysconf|sysctlbyname|pthread_(atfork|create|detach|join|once|self|[gs]etspecific)"
    r"|pthread_(attr|cond|mutex)_(init|destroy|setstacksize|(timed)?wait|signal|(un)?lock)"
)


def test_the_runtime_calls_nothing_that_macos_lacks():
    anchor = Function("anchor", [], APPLE_SILICON)
    for procedure in (*host.EXPORTS, *table.OTHER_EXPORTS, *table.ENTRIES.values(), *sites._EXPORTS):
        anchor.use(procedure.routine)
    text = module_text([fn for fn, _ in jit.with_routines([anchor])])
    called = re.findall(r"^declare .*?@(?!llvm\.|_?Py|thunkwright_)(\w+)", text, re.MULTILINE)
    assert "pthread_cond_wait" in called
    assert [name for name in called if not C_FUNCTIONS.fullmatch(name)] == []


def test_variadic_arguments_go_on_the_stack_only_for_apple():
    def assembly(target):
        fn = Function("caller", [], target)
        call_variadic(fn, "callee", [11], [22])
        return jit.compile_object(module_text([fn]), target, assembly=True).decode()

    in_second_register = re.compile(r"mov\s+w1, #22")
    on_apple = assembly(APPLE_SILICON)
    assert re.search(r"str\s+x\d+, \[sp", on_apple) and not in_second_register.search(on_apple)
    assert sys.platform == "darwin" or in_second_register.search(assembly(find_target("neoverse-v1")))


def test_export_makes_mach_o(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "find_target", lambda *_: APPLE_SILICON)
    text = "ENTRY main { x = f32[512,512] parameter(0)  ROOT y = f32[512,512] tanh(x) }"
    code = export.export(text, tmp_path / "model.o")[0].read_bytes()
    assert code.startswith(MACH_O_FOR_ARM)
    assert b"_model_run\0" in code and b"hw.optional.arm.FEAT_BF16\0" in code and b"getauxval" not in code
    with pytest.raises(export.Error, match="libNAME.dylib"):
        export.export(text, tmp_path / "libmodel.so")


@pytest.mark.skipif(sys.platform == "darwin" or this_architecture() != "x86_64", reason="it is for x86-64 Linux")
def test_the_loader_links_mach_o():
    """The two systems call functions alike there. Only the underscore that starts each symbol is added by hand."""
    target = dataclasses.replace(find_target(), system=MacOS())
    fn = Function("look_up", [S64], target, S64)
    fn.leave(call(fn, "labs", fn.table(np.int64([5, -7]))[fn.parameters[0]]))
    labs = ctypes.cast(ctypes.CDLL(None).labs, ctypes.c_void_p).value
    library = jit.Library(jit.build([fn], target), ["_look_up"], {"_labs": labs})
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library["_look_up"])(1) == 7
    assert not runs_here(target)
