"""Programs that reach each of the GPU's skeletons, at sizes just off their tiles and vectors."""

import numpy as np
from support.gpu import COUNTED_AT_RUN_TIME, computation, entry, loop, run_loop

import thunkwright as tw
from thunkwright.thunks.tree import Launch


def reducer(name, dtype, line):
    return computation(name, f"a = {dtype}[] parameter(0)", f"b = {dtype}[] parameter(1)", line)


def program(*lines, dtype="f32", before=""):
    """`T` stands for the type. A line that is only a shape is the next parameter, named p0, p1 and so on."""
    helpers = [reducer(name, dtype, f"ROOT r = {dtype}[] {name}(a, b)") for name in ("add", "maximum")]
    helpers += [computation("second", "a = T[] parameter(0)", "ROOT b = T[] parameter(1)")]
    helpers += [reducer("fold", dtype, f"ROOT r = {dtype}[] subtract(b, a)")]
    keep = f"z = {dtype}[] subtract(b, b)\nc = pred[] compare(b, z), direction=EQ\nROOT r = {dtype}[] select(c, a, b)"
    helpers += [reducer("last_nonzero", dtype, keep)]
    lines = [line if "=" in line else f"p{n} = {line} parameter({n})" for n, line in enumerate(lines)]
    zero = "zero = T[] constant((0, 0))" if dtype[0] == "c" else "zero = T[] constant(0)"
    return entry(zero, *lines, before="".join(helpers) + before).replace("T[", f"{dtype}[")


def reduction(dims, dimensions, combine="add", dtype="f32"):
    return program(
        f"T{dims}", f"ROOT r = reduce(p0, zero), dimensions={{{dimensions}}}, to_apply={combine}", dtype=dtype
    )


def normalised(rows, columns, dimension=1, reread="y", dtype="f32"):
    """Like softmax, but exact."""
    shape, spread = f"T[{rows},{columns}]", f"dimensions={{{1 - dimension}}}"
    return program(
        shape,
        f"peak = reduce(p0, zero), dimensions={{{dimension}}}, to_apply=maximum",
        f"peaks = {shape} broadcast(peak), {spread}",
        "d = subtract(p0, peaks)",
        "e = multiply(d, p0)",
        "y = remainder(e, peaks)",
        f"flipped = reverse(y), dimensions={{{dimension}}}",
        f"total = reduce(y, zero), dimensions={{{dimension}}}, to_apply=add",
        f"totals = {shape} broadcast(total), {spread}",
        f"ROOT r = add({reread}, totals)",
        dtype=dtype,
    )


def running_sum(dims, dimension, dtype="f32"):
    sizes = "x".join(str(n if d == dimension else 1) for d, n in enumerate(dims))
    padding = "x".join(f"{(n - 1) * (d == dimension)}_0" for d, n in enumerate(dims))
    line = f"ROOT r = reduce-window(p0, zero), window={{size={sizes} pad={padding}}}, to_apply=add"
    return program(f"T{dims}", line, dtype=dtype)


def dot(left, right, depths=(1, 0), dtype="f32"):
    numbers = f"lhs_contracting_dims={{{depths[0]}}}, rhs_contracting_dims={{{depths[1]}}}"
    return program(f"T{left}", f"T{right}", f"d = dot(p0, p1), {numbers}", "ROOT r = add(d, d)", dtype=dtype)


def scatter(combine, count=300, span=1, dtype="f32"):
    numbers = "update_window_dims={1,2}, inserted_window_dims={}, scatter_dims_to_operand_dims={0}, index_vector_dim=1"
    line = f"ROOT r = scatter(p0, p1, p2), {numbers}, to_apply={combine}"
    return program("T[4,5]", f"s32[{count}]", f"T[{count},{span},5]", line, dtype=dtype)


def sort(dims, order="compare(a, b), direction=LT", dtype="f32"):
    """The comparator makes many ties."""
    lines = [f"{name} = T[] parameter({n})" for n, name in enumerate("abcd")]
    lines += "gap = T[] subtract(a, b)", "z = T[] constant(0)", f"ROOT r = pred[] {order}"
    line = f"ROOT r = sort(p0, p1), dimensions={{{len(dims) - 1}}}, is_stable=true, to_apply=less"
    return program(f"T{dims}", f"T{dims}", line, before=computation("less", *lines), dtype=dtype)


def top_k(dims, k, largest="true", dtype="f32"):
    return program(f"T{dims}", f"ROOT r = topk(p0), k={k}, largest={largest}", dtype=dtype)


def small_loop():
    step = "z = f32[] constant(0)", "top = f32[] reduce(value, z), dimensions={0}, to_apply=maximum"
    step += "tops = f32[300] broadcast(top), dimensions={}", "flipped = reverse(value), dimensions={0}"
    before = loop("turns", *step, "next = subtract(tops, flipped)", limit=COUNTED_AT_RUN_TIME, state="f32[300]")
    count = "five = s32[] constant(5)", "size = s32[] abs(p1)", "n = s32[] add(size, five)"
    return program("T[300]", "s32[]", *count, *run_loop("turns", "n", "p0", "y", "f32[300]"), before=before)


_CONVOLUTION = "ROOT r = convolution(p0, p1), window={size=3x3 pad=1_1x0_2 stride=1x2}, dim_labels=b01f_01io->b01f"
_BY_GAP = "compare(gap, z), direction=LT"

PROGRAMS = {  # the text, and the names of its kernels
    "vectors": (program("T[259,264]", "ROOT r = multiply(p0, p0)", dtype="bf16"), "map"),
    "odd loop": (program("T[70001]", "ROOT r = add(p0, p0)", dtype="s8"), "map"),
    "concatenation": (program("T[70,3]", "T[70,5]", "ROOT r = concatenate(p0, p1), dimensions={1}"), "map"),
    "transpose": (program("T[3,45,70]", "ROOT r = transpose(p0), dimensions={0,2,1}", dtype="c128"), "transpose"),
    "short rows": (reduction([999, 20], "1", dtype="s16"), "reduce"),
    "long rows": (reduction([5, 20004], "1", dtype="f64"), "reduce"),
    "columns": (reduction([250, 300], "0", "maximum", "bf16"), "reduce"),
    "few columns": (reduction([50001, 3], "0"), "reduce reduce"),
    "total": (reduction([70001], "0", dtype="c64"), "reduce reduce"),
    "reducer in order": (reduction([3, 2500], "1", "last_nonzero"), "reduce"),
    "columns in order": (reduction([300, 70], "0", "last_nonzero", "s64"), "reduce"),
    "softmax": (normalised(70, 1000), "reduce_map"),
    "softmax through shared memory": (normalised(9, 1500, reread="flipped"), "reduce_map"),
    "softmax of columns": (normalised(20, 4000, 0, dtype="s32"), "reduce_map"),
    "running rows": (running_sum([9, 301], 1), "prefix"),
    "running columns": (running_sum([40, 50], 0, "u8"), "prefix"),
    "dot": (dot([70, 37], [37, 90], dtype="s32"), "product"),
    "transposed dot": (dot([37, 70], [17, 37], (0, 1), "c64"), "product"),
    "large dot": (dot([1537, 18], [18, 1412], dtype="s8"), "product"),
    "deep dot": (dot([3, 4001], [4001]), "reduce"),
    "convolution": (program("T[2,9,11,5]", "T[3,3,5,18]", _CONVOLUTION), "product"),
    "atomic add": (scatter("add"), "scatter"),
    "atomic bytes": (scatter("add", dtype="s8"), "scatter"),
    "atomic maximum": (scatter("maximum", span=2, dtype="bf16"), "scatter"),
    "few updates": (scatter("fold", 7, 2), "scatter"),
    "updates in order": (scatter("fold", span=2), "sort_tiles scatter"),
    "sort": (sort([7, 100]), "sort_tiles"),
    "long sort": (sort([16500], _BY_GAP, "s32"), "sort_tiles merge merge_tiles"),
    "top k": (top_k([3, 5000], 7), "top_k"),
    "bottom k": (top_k([2, 2100], 100, "false", "f64"), "top_k"),
    "top 1": (top_k([200], 1, dtype="u8"), "top_k"),
    "small loop": (small_loop(), "loop"),
}


def small_integers(text):
    """Arguments on which every order of adding gives the same result."""
    random = np.random.default_rng(0)
    shapes = [parameter.shape for parameter in tw.parse(text).entry.parameters]
    return [random.integers(-2, 4, shape.dims).astype(shape.dtype.numpy) for shape in shapes]


def kernels(executable):
    return [thunk.kernel for thunk in executable.thunks.walk() if isinstance(thunk, Launch)]
