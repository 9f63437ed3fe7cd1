"""The real libraries, forced."""

import ctypes
import gc
import os
import random
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.handover import (
    EACH_LIBRARY,
    MATRIX,
    YNNPACK_PATH,
    check,
    contents,
    custom_fusions,
    dense_layer,
    needs,
    program,
    recurrence,
    whole_numbers,
)

import thunkwright as tw
from fuzz.cases import Tolerance, difference
from thunkwright.ir import Builder, Computation, Module, Shape, dtypes, ops
from thunkwright.libraries import graphs, onednn, xnnpack, ynnpack
from thunkwright.target import find_target

each_library = pytest.mark.parametrize("library", EACH_LIBRARY)
SEEDS = [*range(int(os.environ.get("LIBRARY_SEEDS", "40"))), 381, 652]  # the last two found faults in oneDNN
NORMAL = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.5, -2.5, 3e38, -3e38, 88.5, -100])
SUBNORMAL = np.float32([1e-45, -1e-40, 2e-38])
BINARY = ("add", "subtract", "multiply", "divide")


@pytest.fixture(autouse=True)
def path_to_ynnpack(monkeypatch):
    monkeypatch.setenv("THUNKWRIGHT_OPTIONS", f"libraries=none ynnpack_path={shlex.quote(YNNPACK_PATH)}")


@each_library
@pytest.mark.parametrize("sizes", [(67, 40, 24), (257, 130, 99)])
def test_a_dense_layer(library, sizes):
    executable = check(dense_layer(*sizes), libraries=library, threads=3, guard_pages=True, verify_passes=True)
    assert contents(executable.module) == [("broadcast dot add", 3)]


@each_library
def test_the_command_line_shows_the_fusion(library):
    command = [sys.executable, "-m", "thunkwright", "compile", "-", "--emit", "hlo", "--set", f"libraries={library}"]
    shown = subprocess.run(command, input=dense_layer(), capture_output=True, text=True, check=True).stdout
    assert f'"kind":"__{"onednn" if library == "onednn" else "ynn"}_fusion"' in shown


@needs("onednn")
def test_onednn_says_that_it_ran_and_starts_no_threads():
    script = (
        "import os, sys, numpy as np, thunkwright as tw\n"
        "run = tw.compile(sys.stdin.read(), libraries='onednn', threads=1)\n"
        "before = set(os.listdir('/proc/self/task'))\n"
        "run(np.ones((300, 300), 'f4'), np.ones((300, 300), 'f4'), np.ones(300, 'f4'))\n"
        "assert set(os.listdir('/proc/self/task')) <= before"
    )
    env = os.environ | {"ONEDNN_VERBOSE": "1", "OMP_NUM_THREADS": "4"}
    done = subprocess.run(
        [sys.executable, "-c", script], input=dense_layer(300, 300, 300), env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert ",exec,cpu,matmul," in done.stdout


@needs("onednn")
def test_bf16_is_refused_when_onednn_is_limited_to_avx2():
    text = program({"x": "bf16[16,16]"}, f"d = bf16[16,16] dot(x, x), {MATRIX}")
    command = [sys.executable, "-m", "thunkwright", "compile", "-", "--set", "libraries=onednn"]
    env = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert "kCustom" not in subprocess.check_output(command, input=text, env=env, text=True)


@needs("xnnpack")
def test_xnnpack_shows_that_it_ran_by_flushing_subnormals():
    text, tiny = program({"x": "f32[64]"}, "y = f32[64] add(x, x)"), np.full(64, 1e-40, np.float32)
    assert not tw.compile(text, libraries="xnnpack")(tiny).any()
    assert tw.compile(text)(tiny).all()


@needs("ynnpack")
def test_ynnpacks_own_function_writes_the_result(monkeypatch):
    statuses, prototype = [], ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
    text, x = program({"x": "f32[77]"}, "y = f32[77] add(x, x)"), np.arange(77, dtype=np.float32)
    built = []
    monkeypatch.setattr(ynnpack, "GRAPH", lambda *given: built.append(ynnpack._Graph(*given)) or built[-1])
    executable = tw.compile(text, libraries="ynnpack")
    table, slot = built[-1].table, ynnpack._Graph.functions.index("ynn_invoke_runtime")
    own = ctypes.CDLL(YNNPACK_PATH).ynn_invoke_runtime
    assert table[slot] == ctypes.cast(own, ctypes.c_void_p).value
    watched = prototype(lambda runtime: statuses.append(own(ctypes.c_void_p(runtime))) or 0)
    idle = prototype(lambda runtime: 0)
    for stand_in, factor, is_right in (watched, 3, True), (idle, 5, False), (own, 7, True):
        table[slot] = ctypes.cast(stand_in, ctypes.c_void_p).value
        assert np.array_equal(executable(factor * x), 2 * factor * x) == is_right
    assert statuses == [0]


@needs("ynnpack")
def test_a_build_of_ynnpack_that_numbers_its_ops_otherwise_is_refused(monkeypatch):
    monkeypatch.setitem(ynnpack._UNARY, "floor", ynnpack._UNARY["ceil"])
    ynnpack._open.cache_clear()
    with pytest.raises(tw.Error, match="gives a wrong floor"):
        tw.compile(dense_layer(), libraries="ynnpack")


@needs("xnnpack", "ynnpack")
def test_xnnpack_and_ynnpack_each_run_their_own_fusions():
    text = program({"x": "f32[64]"}, "r = f32[64] sqrt(x)", "y = bf16[64] convert(r)")
    executable = check(text, [np.arange(64, dtype=np.float32)], libraries="xnnpack,ynnpack")
    assert [fusion.name for fusion in custom_fusions(executable.module)] == ["ynn_fusion", "xnn_fusion"]


def samples(special):
    """Two arrays with every pair of special values, then numbers of every size."""
    generator = np.random.default_rng(0)
    rest = (generator.standard_normal((2, 3000)) * 10.0 ** generator.integers(-6, 7, (2, 3000))).astype(np.float32)
    return np.concatenate([np.stack(np.meshgrid(special, special)).reshape(2, -1), rest], axis=1)


def agrees(text, arguments, library, tolerance):
    executable = tw.compile(text, libraries=library)
    assert executable.module.entry.root in custom_fusions(executable.module)
    got, expected = executable(*arguments), tw.compile(text, "interpreter")(*arguments)
    kept = ~((expected != 0) & (abs(expected) < np.finfo(np.float32).tiny)) | (library != "xnnpack")
    assert difference(got[kept], expected[kept], tolerance) == ""


@needs("onednn")
@pytest.mark.parametrize("opcode", onednn._ELEMENTWISE)
def test_each_op_of_onednn_keeps_the_numerical_rules(opcode):
    if opcode == "add" and "avx512f" not in find_target().features:
        pytest.skip("without AVX-512, oneDNN is only given the adding of a bias")
    x, y = samples(np.concatenate([NORMAL, SUBNORMAL]))
    shape = f"f32[{x.size},2]"
    arguments = [np.stack([x, np.zeros_like(x)], 1), np.ones((2, 2), np.float32), np.stack([y, y], 1)]
    for operands in ["d, c", "c, d"][: 1 + (opcode in ("add", "multiply"))] if opcode in BINARY else ["d"]:
        lines = f"d = {shape} dot(x, w), {MATRIX}", f"y = {shape} {opcode}({operands})"
        text = program({"x": shape, "w": "f32[2,2]", "c": shape}, *lines)
        agrees(text, arguments, "onednn", Tolerance(ulps=3 * (opcode == "tanh")))


@needs("xnnpack")
@pytest.mark.parametrize("opcode", [*xnnpack._UNARY, *xnnpack._BINARY])
def test_each_op_of_xnnpack_keeps_the_numerical_rules(opcode):
    x, y = samples(NORMAL)
    for source, result in [("f32", "bf16"), ("bf16", "f32")] if opcode == "convert" else [("f32", "f32")]:
        line = f"r = {result}[{x.size}] {opcode}({'x, y' if opcode in BINARY else 'x'})"
        text = program({"x": f"{source}[{x.size}]", "y": f"f32[{x.size}]"}, line)
        agrees(text, [x.astype(dtypes.BY_NAME[source].numpy), y], "xnnpack", Tolerance())


@needs("ynnpack")
@pytest.mark.parametrize("opcode", [*ynnpack._UNARY, *ynnpack._BINARY, "convert"])
def test_each_op_of_ynnpack_keeps_the_numerical_rules(opcode):
    x, y = samples(np.concatenate([NORMAL, SUBNORMAL]))
    source = dtypes.BF16 if opcode == "convert" else dtypes.F32
    line = f"r = f32[{x.size}] {opcode}({'x, y' if opcode in BINARY else 'x'})"
    text = program({"x": f"{source.name}[{x.size}]", "y": f"f32[{x.size}]"}, line)
    agrees(text, [x.astype(source.numpy), y], "ynnpack", Tolerance(ulps=int(opcode == "rsqrt")))


@needs("ynnpack")
def test_ynnpack_rounds_each_op_of_a_chain():
    x, y = samples(np.concatenate([NORMAL, SUBNORMAL]))
    shape = f"f32[{x.size}]"
    lines = [f"{name} = {shape} {op}" for name, op in [("m", "multiply(x, y)"), ("s", "add(m, x)"), ("r", "sqrt(y)")]]
    agrees(program({"x": shape, "y": shape}, *lines, f"q = {shape} divide(s, r)"), [x, y], "ynnpack", Tolerance())


@needs("ynnpack")
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("combine", ["add", "maximum"])
def test_ynnpack_keeps_special_values_in_sums_and_gets_no_maximum(combine, axis):
    reducer = f"f {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] {combine}(a, b) }}"
    line = f"r = f32[8] reduce(x, z), dimensions={{{axis}}}, to_apply=f"
    x = np.zeros((8, 5003), np.float32)
    x[:, 40], x[:, 3000] = [np.inf, -np.inf, np.nan, np.inf, 1e-45, 3e38, 1, 0], [1, 1, 1, -np.inf, 1e-45, 3e38, 2, 0]
    x = x if axis else x.T
    text = program({"x": f"f32[{x.shape[0]},{x.shape[1]}]"}, "z = f32[] constant(0)", line, before=reducer)
    assert bool(custom_fusions(check(text, [x], libraries="ynnpack").module)) == (combine == "add")


@each_library
@pytest.mark.parametrize("sizes", [(1, 300, 70), (70, 300, 1), (5, 9, 5), (130, 1100, 70)])
def test_a_dot_is_rounded_before_a_large_value_is_added(library, sizes):
    m, k, n = sizes
    for addend, lines in [(f"f32[{m},{n}]", []), (f"f32[{n}]", [f"e = f32[{m},{n}] broadcast(c), dimensions={{1}}"])]:
        lines += [f"d = f32[{m},{n}] dot(x, w), {MATRIX}", f"y = f32[{m},{n}] add(d, {'e' if lines else 'c'})"]
        text = program({"x": f"f32[{m},{k}]", "w": f"f32[{k},{n}]", "c": addend}, *lines)
        x, w, c = whole_numbers(text)
        check(text, [x, w, c * 2**26], libraries=library)


@needs("onednn")
@pytest.mark.parametrize("labels", ["b01f", "bf01"])
@pytest.mark.parametrize("whole", [False, True])
def test_a_convolution_is_rounded_before_a_large_value_is_added(labels, whole):
    x, y = (f"f32[2,{n},{n},48]" if labels == "b01f" else f"f32[2,48,{n},{n}]" for n in (9, 7))
    text = program(
        {"x": x, "w": "f32[3,3,48,48]", "c": y if whole else "f32[48]"},
        f"e = {y} " + ("copy(c)" if whole else f"broadcast(c), dimensions={{{labels.index('f')}}}"),
        f"d = {y} convolution(x, w), window={{size=3x3}}, dim_labels={labels}_01io->{labels}",
        f"y = {y} add(d, e)",
    )
    x, w, c = whole_numbers(text)
    assert contents(check(text, [x, w, c * 2**26], libraries="onednn").module)[0][0].endswith("convolution add")


def grown(seed):
    """A dot, convolution or sum of random form, and elementwise consumers."""
    chance, b = random.Random(seed), Builder(Computation("main"))
    dtype = chance.choice([dtypes.F32] * 3 + [dtypes.BF16])

    def size(most=90):
        return chance.choice([1, 2, *(chance.randint(3, most) for _ in range(5))])

    def shuffled(rank):
        return tuple(chance.sample(range(rank), rank))

    def parameter(dims, order=None, dtype=dtype):
        return b.parameter(
            Shape(dtype, tuple(dims[order.index(d)] for d in range(len(dims))) if order else tuple(dims))
        )

    kind = chance.choice(["dot"] * 3 + ["convolution"] * 2 + ["sum"])
    if kind == "sum":
        x = parameter(chance.sample([size(9), 190, 180], 3), dtype=dtypes.F32)
        x = b.reduce(b.add(ops.Abs(), x), ops.Add(), 0, chance.sample(range(3), chance.randint(1, 3)))
    else:
        if kind == "dot":
            batch, (m, k, n) = [size(5) for _ in range(chance.choice([0, 0, 1, 2]))], (size(200) for _ in range(3))
            rows = [size(4)] * (not batch and chance.random() < 0.4)
            left, right = not rows and chance.random() < 0.25, chance.random() < 0.5
            operands = [parameter([*batch, *rows, *((k, m) if left else (m, k))])]
            operands += [parameter([*batch, *((n, k) if right else (k, n))])]
            leading = tuple(range(len(batch)))
            op = ops.Dot((len(batch + rows) + (not left),), (len(batch) + right,), leading, leading)
        else:
            rank, groups = chance.randint(1, 3), chance.choice([1, 1, 2, 5])
            window = tuple(
                ops.WindowDim(*(chance.randint(*span) for span in [(1, 3), (1, 2), (-1, 2), (0, 2), (1, 2), (1, 2)]))
                for _ in range(rank)
            )
            usual = (0, rank + 1, *range(1, rank + 1))
            labels = ops.ConvLabels(*(chance.choice([usual, shuffled(rank + 2)]) for _ in range(3)))
            inputs, outputs = size(12), size(20)
            operands = [parameter([size(5), inputs * groups, *(chance.randint(6, 9) for _ in window)], labels.input)]
            operands += [parameter([outputs * groups, inputs, *(w.size for w in window)], labels.kernel)]
            op = ops.Convolution(labels, window, groups)
        result = Shape(chance.choice([dtype, dtypes.F32]))
        x = b.add(op, *operands, shape=op.infer([x.shape for x in operands], result))
    for _ in range(chance.randint(0, 4)):
        every = list(range(x.shape.rank))
        kept = chance.choice([[], every, every[-1:], every[1:2], [d for d in every if chance.random() < 0.6]])
        other = b.broadcast(parameter([x.shape.dims[d] for d in kept], dtype=x.shape.dtype), x.shape.dims, kept)
        op = chance.choice([ops.Add(), ops.Subtract(), ops.Multiply(), ops.Divide(), ops.Maximum()])
        orders = [(x, other), (x, other), (x, x), (other, x)]
        x = b.add(op, *chance.choice(orders[:3] if op == ops.Divide() else orders))  # a sum's zero has either sign
    b.computation.root = x
    return str(Module("grown", b.computation))


@each_library
def test_random_products(library):
    taken = 0
    for seed in SEEDS:
        arguments = whole_numbers(text := grown(seed), seed)
        for x in arguments[: 1 if "lhs_dilate" in text else 2] * (seed % 2):  # dilation's zeros may be skipped
            x.flat[seed % x.size] = [np.nan, np.inf, -np.inf][seed % 3]
        options = {"libraries": library, "threads": 1 + seed % 3, "guard_pages": True}
        taken += bool(custom_fusions(check(text, arguments, **options).module))
    assert taken > len(SEEDS) // 3


@each_library
@pytest.mark.parametrize("depth", [3, 33, 65])
@pytest.mark.parametrize("contracted", [0, 1])
def test_a_nan_stays_in_its_row_and_column_in_bf16(library, depth, contracted):
    line = f"d = bf16[9,20] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{{contracted}}}"
    text = program({"x": f"bf16[9,{depth}]", "w": f"bf16[20,{depth}]" if contracted else f"bf16[{depth},20]"}, line)
    x, w = whole_numbers(text)
    x[4, 0] = w[2, 0] = np.nan
    check(text, [x, w], libraries=library, guard_pages=True)


@each_library
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(("depth", "columns"), [(2, 20), (7, 20), (8, 20), (33, 2), (66, 3)])
@pytest.mark.parametrize("contracted", [0, 1])
def test_zero_times_infinity_is_nan_at_every_depth(library, dtype, depth, columns, contracted):
    rows, weights = max(depth, 9), f"{columns},{depth}" if contracted else f"{depth},{columns}"
    line = f"d = {dtype}[{rows},{columns}] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{{contracted}}}"
    text = program({"x": f"{dtype}[{rows},{depth}]", "w": f"{dtype}[{weights}]"}, line)
    x, w = whole_numbers(text)
    np.fill_diagonal(x, np.inf)
    executable = check(text, [x, np.zeros_like(w)], libraries=library, guard_pages=True)
    assert dtype == "bf16" or custom_fusions(executable.module)


@each_library
def test_a_bias_for_each_row_of_a_batch(library):
    text = program(
        {"x": "f32[4,29,77]", "w": "f32[143,77]", "b": "f32[29]", "c": "f32[29,143]"},
        "d = f32[4,29,143] dot(x, w), lhs_contracting_dims={2}, rhs_contracting_dims={1}",
        "bias = f32[4,29,143] broadcast(b), dimensions={1}",
        "shift = f32[4,29,143] broadcast(c), dimensions={1,2}",
        "s = f32[4,29,143] add(bias, d)",
        "y = f32[4,29,143] subtract(s, shift)",
    )
    for threads in (1, 2, 3):
        assert custom_fusions(check(text, libraries=library, threads=threads).module)


@needs("onednn")
def test_padding_times_infinity_is_nan_and_subnormals_survive():
    line = "y = f32[2,6,8] convolution(x, w), window={size=3 pad=1_1}, dim_labels=b0f_0io->b0f"
    text = program({"x": "f32[2,6,4]", "w": "f32[3,4,8]"}, line)
    x, w = np.full((2, 6, 4), 2.0**-140, np.float32), np.ones((3, 4, 8), np.float32)
    w[0, 0, 0] = np.inf
    assert contents(check(text, [x, w], libraries="onednn").module) == [("convolution", 2)]


@each_library
def test_a_loop_with_donated_state(library):
    text = recurrence(32)
    x, w = map(np.sign, whole_numbers(text))
    executable = tw.compile(text, libraries=library, donate=[0])
    assert custom_fusions(executable.module)
    np.testing.assert_array_equal(executable(x.copy(), w), tw.compile(text, "interpreter")(x, w))


@each_library
def test_callers_on_several_threads_get_the_same_bits(library):
    text = dense_layer(150, 120, 90)
    executable, generator = tw.compile(text, libraries=library, threads=2), np.random.default_rng(0)
    graphs._graph.cache_clear()  # now only the executable keeps its graphs
    gc.collect()
    calls = [[generator.standard_normal(x.shape, np.float32) for x in whole_numbers(text)] for _ in range(4)]
    expected = [executable(*arguments).tobytes() for arguments in calls]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda arguments: executable(*arguments).tobytes(), calls * 25)) == expected * 25


@pytest.mark.parametrize("kind", ["__ynn_fusion", "__onednn_fusion"])
@pytest.mark.parametrize("library", ["none", *EACH_LIBRARY])
def test_xlas_fusions_run(kind, library):
    body = f"body {{ p = f32[16,16] parameter(0)  ROOT d = f32[16,16] dot(p, p), {MATRIX} }}"
    config = f'{{"outer_dimension_partitions":[],"fusion_config":{{"kind":"{kind}"}}}}'
    line = f"y = f32[16,16] fusion(x), kind=kCustom, calls=body, backend_config={config}"
    executable = check(program({"x": "f32[16,16]"}, line, before=body), libraries=library)
    assert len(custom_fusions(executable.module)) == (library != "none")
