"""StableHLO's interpreter tests for several devices, from ../shared. Their `run_parallel` becomes `run_replicated`."""

import queue
import re
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.devices import backends

import thunkwright as tw
from thunkwright.tools.values import flatten

ARCHIVE = Path(__file__).parents[4] / "shared/corpus/stablehlo-interpret.tar.xz"
TENSOR = r"tensor<[^<>]*>"
TOKEN = np.zeros(0, bool)


def read_cases():
    if not ARCHIVE.exists():
        return {}
    with tarfile.open(ARCHIVE) as archive:
        files = {Path(m.name).stem: archive.extractfile(m).read().decode() for m in archive if m.name.endswith(".mlir")}
    del files["printing"]  # it tests their tool's output
    cases = {f"{name}-{n}": case for name in sorted(files) for n, case in enumerate(files[name].split("// -----"))}
    return {name: case for name, case in cases.items() if "run_parallel" in case}


CASES = read_cases()


def constant(literal, kind):
    text = f"func.func @main() -> {kind} {{\n%c = stablehlo.constant {literal} : {kind}\nreturn %c : {kind}\n}}"
    return tw.compile(text, "interpreter")()


def compiled(functions, name, backend, replicas=1, partitions=1):
    module = tw.parse(functions.replace(f"@{name}(", "@main(") + "}")
    module.attributes |= {"replica_count": str(replicas), "num_partitions": str(partitions)}
    return tw.compile(module, backend)


@pytest.mark.skipif(not CASES, reason=f"{ARCHIVE.name} is not in ../shared/corpus")
@backends
@pytest.mark.parametrize("name", CASES or ["none"])
def test_case(name, backend):
    functions, main = CASES[name].split("func.func @main")
    defined = re.findall(rf"(%\w+) = stablehlo.constant (dense<[^>]*>)\s*: ({TENSOR})", main)
    values = {value: constant(literal, kind) for value, literal, kind in defined}
    operands = re.findall(r"%\w+", re.search(r'run_parallel"\(([^)]*)', main)[1])
    given = (values.get(operand, TOKEN) for operand in operands)
    grid = [re.findall(r"@(\w+)", row) for row in re.findall(r"\[(@[^]]*)\]", main.split("programs")[1])]
    programs = [program for row in grid for program in row]

    channels = {key: queue.SimpleQueue() for key in ("infeed", "outfeed", 1, 2)}
    for source in re.findall(r"@(infeed_\w+)", main):
        channels["infeed"].put(compiled(functions, source, backend)())

    def run(program, arguments):
        executable = compiled(functions, program, backend, *(np.shape(grid) if len(arguments) > 1 else ()))
        for key in channels:
            executable.handlers[key] = lambda _, *sent, q=channels[key]: q.put(*sent) if sent else q.get(timeout=60)
        return executable.run_replicated(arguments)

    counts = [len(tw.parse(functions.replace(f"@{p}(", "@main(") + "}").entry.parameters) for p in programs]
    arguments = [[next(given) for _ in range(count)] for count in counts]
    if len(set(programs)) == 1:
        results = run(programs[0], arguments)
    else:  # different programs, which talk through the host
        with ThreadPoolExecutor(len(programs)) as pool:
            results = [result for [result] in pool.map(run, programs, ([x] for x in arguments))]

    checks = re.findall(rf"check.expect_eq_const %\w+(?:#(\d+))?,\s*(dense<[^>]*>)\s*: ({TENSOR})", main)
    assert len(checks) == main.count("check.")
    for number, literal, kind in checks:
        np.testing.assert_array_equal(flatten(tuple(results))[int(number or 0)], constant(literal, kind), strict=True)
    assert checks or channels["outfeed"].get_nowait().tolist() == arguments[0][0].tolist()
