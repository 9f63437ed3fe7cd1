"""StableHLO's own interpreter tests, from ../shared. Their check ops become results that are compared here."""

import re
import tarfile
from pathlib import Path

import numpy as np
import pytest

import thunkwright as tw
from thunkwright.ir import Builder, ops

ARCHIVE = Path(__file__).parents[4] / "shared/corpus/stablehlo-interpret.tar.xz"
TOOL_ONLY = ("api_input_arguments", "printing", "probe")
TENSOR = r"tensor<(?:[^<>]|<[^<>]*>)*>"
CHECK = re.compile(
    rf"check\.(?P<name>expect_\w+?)(?:_const)?\s+(?P<actual>%[\w#]+),\s*(?P<expected>%[\w#]+|dense<[^>]*>)"
    rf"(?P<before>[^:]*):\s*(?P<type>{TENSOR})(?:,\s*{TENSOR})?(?P<after> *\{{[^}}]*\}}|, tolerance = \S+)?"
)


def read_cases():
    """The single-device cases of each file."""
    if not ARCHIVE.exists():
        return {}
    with tarfile.open(ARCHIVE) as archive:
        files = {Path(m.name).stem: archive.extractfile(m).read().decode() for m in archive if m.name.endswith(".mlir")}
    cases = {
        name: [case for case in text.split("// -----") if "run_parallel" not in case and "!quant." not in case]
        for name, text in sorted(files.items())
        if name not in TOOL_ONLY
    }
    return {name: found for name, found in cases.items() if found}


CASES = read_cases()


def as_custom_call(check):
    constant, expected, kind = "", check["expected"], check["type"]
    if expected.startswith("dense"):
        constant, expected = f"%e{check.start()} = stablehlo.constant {expected} : {kind}\n", f"%e{check.start()}"
    options = " ".join(re.findall(r"\w+ = [\d.e-]+", check["before"] + (check["after"] or ""))).replace(" = ", "=")
    call = f'stablehlo.custom_call @"{check["name"]} {options}"({check["actual"]}, {expected})'
    return f"{constant}{call} : ({kind}, {kind}) -> ()"


def program(case):
    """A module that takes the case's constants, so that they are not folded, and returns both sides of each check."""
    module = tw.parse(CHECK.sub(as_custom_call, case))
    entry, arguments = module.entry, []
    checks = [instr for instr in entry.instructions if isinstance(instr.op, ops.CustomCall)]
    assert len(checks) == len(re.findall(r"^\s*check\.", case, re.MULTILINE))
    entry.root = Builder(entry).pack([side for check in checks for side in check.operands])
    for check in checks:
        entry.remove(check)
    for instr in entry.instructions:
        if isinstance(instr.op, ops.Constant):
            arguments.append(instr.op.literal.array)
            entry.update(instr, op=ops.Parameter(len(arguments) - 1))
    return module, arguments, [check.op.custom_call_target for check in checks]


def ulps_apart(a, b):
    def ordinal(x):
        bits, sign = x.view(f"u{x.itemsize}").astype(object), 1 << (8 * x.itemsize - 1)
        return np.where(bits >= sign, sign - bits, bits)

    return np.where(np.isnan(a) & np.isnan(b), 0, abs(ordinal(a) - ordinal(b)))


def verify(check, actual, expected):
    name, *options = check.split()
    options = {key: float(value) for key, value in (option.split("=") for option in options)}
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if name == "expect_eq":
        assert (actual == expected).all(), (actual, expected)
        return
    for part in (np.real, np.imag) if actual.dtype.kind == "c" else (np.asarray,):
        a, b = part(actual).flatten(), part(expected).flatten()
        if name == "expect_close":
            apart = ulps_apart(a, b)
            assert options.get("min_ulp_difference", 0) <= apart.min()
            assert apart.max() <= options.get("max_ulp_difference", 1)
        else:
            tolerance = options.get("tolerance", 1e-4)
            np.testing.assert_allclose(a.astype(float), b.astype(float), rtol=0, atol=tolerance, equal_nan=True)


@pytest.mark.skipif(not CASES, reason=f"{ARCHIVE.name} is not in ../shared/corpus")
@pytest.mark.parametrize("backend", ["interpreter", "cpu"])
@pytest.mark.parametrize("name", CASES or ["none"])
def test_cases_of_file(name, backend):
    for case in CASES[name]:
        module, arguments, checks = program(case)
        results = tw.compile(module, backend=backend)(*arguments)
        for check, actual, expected in zip(checks, results[::2], results[1::2], strict=True):
            try:
                verify(check, actual, expected)
            except AssertionError as failure:
                failure.add_note(case)
                raise
