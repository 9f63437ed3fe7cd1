"""Products of bytes and of bf16 with Arm's dot instructions. They run on an Arm machine, and in `make arm`."""

import re

import ml_dtypes
import numpy as np
import pytest
from support.native import agrees

from thunkwright import compiler
from thunkwright.target import find_target, runs_here

TYPES = {"s8": np.int8, "u8": np.uint8, "bf16": ml_dtypes.bfloat16}
INSTRUCTIONS = [
    ("cortex-a72", "s8", set()),
    ("neoverse-n1", "s8", {"sdot"}),
    ("neoverse-n1", "u8", {"sdot"}),
    ("neoverse-n1", "bf16", set()),
    ("neoverse-v1", "u8", {"usdot"}),
    ("neoverse-v1", "bf16", {"bfdot"}),
]
PRODUCTS = {  # the left operand, the right, the result and the op. Each leaves part of a tile and of a vector.
    "dot": ([37, 35], [35, 41], [37, 41], "dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}"),
    "convolution": (
        [2, 9, 8],
        [3, 8, 22],
        [2, 9, 22],
        "convolution(x, w), window={size=3 pad=1_1}, dim_labels=b0f_0io->b0f",
    ),
}


def program(product, left_type):
    left, right, result, op = PRODUCTS[product]
    right_type, total = ("bf16", "f32") if left_type == "bf16" else ("s8", "s32")
    text = f"""ENTRY e {{ x = {left_type}{left} parameter(0)  w = {right_type}{right} parameter(1)
      ROOT y = {total}{result} {op} }}"""
    random = np.random.default_rng(0)  # small enough for every sum to be exact in f32
    operands = (left, left_type), (right, right_type)
    return text, *(random.integers(-128, 128, dims).astype(TYPES[name]) for dims, name in operands)


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize(("cpu", "left_type", "expected"), INSTRUCTIONS)
def test_each_processor_gets_the_instructions_that_it_has(product, cpu, left_type, expected):
    assembly = compiler.emit(program(product, left_type)[0], "asm", cpu=cpu)
    assert set(re.findall(r"^\s+(\w+dot)\s", assembly, re.MULTILINE)) == expected


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize(("cpu", "left_type"), [case[:2] for case in INSTRUCTIONS])
def test_results_are_exact(product, cpu, left_type):
    if not runs_here(find_target(cpu)):
        pytest.skip(f"this machine cannot run code for {cpu}")
    agrees(*program(product, left_type), cpu=cpu, threads=2, guard_pages=True)
