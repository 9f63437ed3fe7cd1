"""Files as people save them, and the binary formats."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import thunkwright as tw
from thunkwright.text.reader import is_stablehlo

EVERYTHING = Path(__file__).with_name("everything.hlo").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "text",
    [
        EVERYTHING.replace("\n", "\r\n"),
        "\ufeff" + EVERYTHING,
        EVERYTHING.rstrip(),
        "\n\n// é {\n/* module { */\n" + EVERYTHING + "// the end",
        EVERYTHING.replace("\n  ", "\n\t").replace("\n", "  \n"),
        EVERYTHING.replace("\nFunctionNames", "// a note\nFunctionNames"),
    ],
    ids=["crlf", "bom", "no-final-newline", "comments", "tabs-and-trailing-spaces", "comment-in-tables"],
)
def test_each_way_of_saving_gives_the_same_module(text, tmp_path):
    (path := tmp_path / "dump é.mlir").write_bytes(text.encode())
    assert str(tw.load(path)) == str(tw.parse(text)) == EVERYTHING


def test_the_last_computation_and_instruction_are_entry_and_root():
    module = tw.parse("f { a = s32[] constant(1) }\nmodule { a = s32[] constant(2) b = s32[] negate(a) }")
    assert (module.entry.name, module.entry.root.name) == ("module", "b")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("// note\nmodule @m {", True),
        ("module {\n func.func", True),
        ('"builtin.module"() ({', True),
        ("#loc = loc(unknown)", True),
        ("func.func @main(", True),
        ("module {\n %a = f32[] parameter(0)", False),
        ("HloModule module", False),
    ],
)
def test_telling_the_formats_apart(text, expected):
    assert is_stablehlo(text) == expected


def test_unreadable_files(tmp_path):
    (tmp_path / "latin").write_bytes("HloModule m\n// é".encode("latin-1"))
    for name, words in (("missing", "No such file"), ("", "directory"), ("latin", r"latin:2:4: .*not UTF-8")):
        with pytest.raises(tw.Error, match=words):
            tw.load(tmp_path / name)


@pytest.fixture(params=["bytecode", "module proto", "dump proto"])
def binary_file(request, tmp_path):
    jax = pytest.importorskip("jax")
    jitted, x = jax.jit(lambda x: x * np.arange(40, dtype=np.float32)), np.ones(40, np.float32)
    data = jitted.lower(x).compiler_ir("hlo").as_serialized_hlo_module_proto()
    if request.param == "bytecode":
        data = jax.export.export(jitted)(x).mlir_module_serialized
    elif request.param == "dump proto":
        data = bytes([0x0A, len(data) % 128 + 128, len(data) // 128]) + data + b"\x1a\x00"  # and a buffer assignment
    (path := tmp_path / "program").write_bytes(data)
    return path


def test_binary_formats(binary_file):
    result = tw.compile(tw.load(binary_file), backend="interpreter")(np.full(40, 2, np.float32))
    assert result.tolist() == list(range(0, 80, 2))
    binary_file.write_bytes(binary_file.read_bytes()[:100])
    with pytest.raises(tw.Error, match="is whole"):
        tw.load(binary_file)


def test_without_jax_the_error_says_what_to_install(tmp_path):
    (path := tmp_path / "program").write_bytes(b"ML\xefR\x00")
    code = "import sys; sys.modules['jax'] = None; from thunkwright.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "run", path], capture_output=True, text=True)
    assert done.returncode == 1 and "pip install '.[jax]'" in done.stderr


@pytest.mark.parametrize("generic", [False, True])
def test_vhlo_text(generic):
    jax = pytest.importorskip("jax")
    from jax.interpreters import mlir
    from jaxlib.mlir import ir

    x = np.float32([1, 2, 3])
    with mlir.make_ir_context():
        module = ir.Module.parse(jax.export.export(jax.jit(lambda x: (x * x).sum()))(x).mlir_module_serialized)
        text = module.operation.get_asm(print_generic_op_form=generic)
    assert "vhlo.multiply_v1" in text and tw.compile(text)(x) == 14
    with pytest.raises(tw.Error, match="starts like VHLO text"):
        tw.parse(text[: text.index("vhlo.return")])
