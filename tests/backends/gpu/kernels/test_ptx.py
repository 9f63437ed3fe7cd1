"""What NVIDIA's assembler makes of our PTX, and what that PTX must and must not hold."""

import re

import pytest
from support.skeletons import PROGRAMS, program

from benchmarks.ptxas import assemble
from thunkwright.compiler import emit

SAMPLE = "vectors, transpose, columns, total, reducer in order, softmax, running rows, dot, convolution, atomic add"
SAMPLE += ", atomic bytes, updates in order, long sort, top k, small loop"


def ptx(text, gpu="sm_90"):
    return emit(text, "ptx", "cuda", gpu=gpu, gpu_libraries="none")


@pytest.mark.parametrize("gpu", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", SAMPLE.split(", "))
def test_ptxas_accepts_it_without_spilling(name, gpu):
    usage = assemble(ptx(PROGRAMS[name][0], gpu), gpu)
    assert usage and not any(spilled for _, spilled in usage)


@pytest.mark.parametrize(("dtype", "gpu"), [("f64", "sm_75"), ("bf16", "sm_75"), ("f16", "sm_120")])
def test_element_maths_links_to_nothing(dtype, gpu):
    lines = "a = tan(p0)", "b = remainder(a, p0)", "c = power(b, p0)", "d = round-nearest-afz(c)"
    text = ptx(program("T[99]", *lines, "ROOT r = maximum(d, p0)", dtype=dtype), gpu)
    assert ".extern" not in text and assemble(text, gpu)


def test_more_parameters_than_four_kilobytes():
    line = f"ROOT r = concatenate({', '.join(f'p{n}' for n in range(520))}), dimensions={{0}}"
    assert ".version 8.1" in ptx(program(*["T[1]"] * 520, line))


def test_each_op_rounds_by_itself():
    """ptxas may fuse a multiplication and an addition, unless each names its rounding."""
    text = ptx(program("T[99]", "a = multiply(p0, p0)", "b = add(a, p0)", "c = sqrt(b)", "ROOT r = divide(c, p0)"))
    assert re.findall(r"\s(\S+)\.f32\s", text) == ["mul.rn", "add.rn", "sqrt.rn", "div.rn"]


def test_softmax_reads_its_row_once_in_vectors_and_keeps_it_in_registers():
    text = ptx(PROGRAMS["softmax"][0])
    assert re.findall(r"(?:ld|st)\.global\S*", text) == ["ld.global.v4.b32", "st.global.v4.b32"]
    assert "shfl.sync.bfly" in text and int(re.search(r"\.b8 shared\[(\d+)\]", text)[1]) < 1000
