"""Our kernels, each library and the default choice, on dots and convolutions. Prints a Markdown table."""

import argparse
import functools
import os
import sys

import numpy as np

import thunkwright as tw
from benchmarks.timing import median_time


def dot(m, k, n, dtype="f32", batch=None, transposed=False, dense=False):
    lead, first = (f"{batch},", 1) if batch else ("", 0)
    result = f"{dtype}[{lead}{m},{n}]"
    numbers = f"lhs_contracting_dims={{{first + 1}}}, rhs_contracting_dims={{{first + transposed}}}"
    lines = [
        f"x = {dtype}[{lead}{m},{k}] parameter(0)",
        f"w = {dtype}[{lead}{n},{k}] parameter(1)" if transposed else f"w = {dtype}[{lead}{k},{n}] parameter(1)",
        f"d = {result} dot(x, w), {numbers}" + ", lhs_batch_dims={0}, rhs_batch_dims={0}" * first,
    ]
    if dense:
        lines += [
            f"b = {dtype}[{n}] parameter(2)",
            f"bias = {result} broadcast(b), dimensions={{1}}",
            f"sum = {result} add(d, bias)",
            f"zero = {dtype}[] constant(0)",
            f"zeros = {result} broadcast(zero), dimensions={{}}",
            f"y = {result} maximum(sum, zeros)",
        ]
    return "ENTRY main {\n" + "\n".join(lines) + "\n}"


def convolution(batch, side, inputs, outputs, taps, stride=1):
    pad, places = f"{taps // 2}_{taps // 2}", -(-side // stride)
    return f"""ENTRY main {{
      x = f32[{batch},{side},{side},{inputs}] parameter(0)
      w = f32[{taps},{taps},{inputs},{outputs}] parameter(1)
      y = f32[{batch},{places},{places},{outputs}] convolution(x, w), dim_labels=b01f_01io->b01f,
        window={{size={taps}x{taps} stride={stride}x{stride} pad={pad}x{pad}}}
    }}"""


PROGRAMS = {
    "dot 1024x1024x1024": dot(1024, 1024, 1024),
    "dot 256x256x256": dot(256, 256, 256),
    "dot 32x32x32": dot(32, 32, 32),
    "dot 128x768x3072, bias, relu": dot(128, 768, 3072, dense=True),
    "dot 1x768x3072": dot(1, 768, 3072),
    "dot 8x2048x2048, transposed": dot(8, 2048, 2048, transposed=True),
    "dot 48 of 128x64x128, transposed": dot(128, 64, 128, batch=48, transposed=True),
    "dot 1024x1024x1024, bf16": dot(1024, 1024, 1024, "bf16"),
    "conv 3x3, 8x56x56x64 to 64": convolution(8, 56, 64, 64, 3),
    "conv 3x3, 8x7x7x512 to 512": convolution(8, 7, 512, 512, 3),
    "conv 1x1, 8x28x28x128 to 512": convolution(8, 28, 128, 512, 1),
    "conv 7x7 by 2, 4x224x224x3 to 64": convolution(4, 224, 3, 64, 7, stride=2),
}


LIBRARIES = {"onednn": "oneDNN", "xnnpack": "XNNPACK", "ynnpack": "YNNPACK"}


def has_fusion(executable, kind=""):
    return f'{kind}_fusion"' in str(executable.module)


def row(text, names, options, rounds, seconds):
    random = np.random.default_rng(0)
    shapes = [parameter.shape for parameter in tw.parse(text).entry.parameters]
    arguments = [random.standard_normal(shape.dims).astype(shape.dtype.numpy) for shape in shapes]
    sides = {name: tw.compile(text, libraries=name, **options) for name in ("none", *names, "auto")}
    sides = {name: side for name, side in sides.items() if name not in names or has_fusion(side)}
    times = {name: np.empty(rounds) for name in sides}
    for turn in range(rounds):
        for name in random.permutation(list(sides)):
            times[name][turn] = median_time(functools.partial(sides[name], *arguments), seconds)
    medians = {name: np.median(each) for name, each in times.items()}
    best = min((name for name in sides if name not in ("xnnpack", "auto")), key=medians.get)
    behind = np.median(times["auto"] / times[best])  # within a round, so that drift cancels
    cells = [f"{1e6 * t:,.{int(t < 1e-4)}f}" if t else "-" for t in map(medians.get, ("none", *names, "auto"))]
    chosen = "oneDNN" if has_fusion(sides["auto"], "onednn") else "YNNPACK" if has_fusion(sides["auto"]) else "ours"
    return [*cells, chosen, f"{behind:.2f}"]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.libraries", description=__doc__)
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--seconds", type=float, default=0.01, help="for each side in each round")
    parser.add_argument("--ynnpack", metavar="FILE", default="", help="your shared build, which adds its column")
    args = parser.parse_args()
    os.environ["THUNKWRIGHT_CACHE"] = "off"
    names = [name for name in LIBRARIES if name != "ynnpack" or args.ynnpack]
    titles = " | ".join(LIBRARIES[name] for name in names)
    print(f"| Microseconds | Ours | {titles} | Default | It chose | Default / best allowed |")
    print(f"|---|--:|{'--:|' * len(names)}--:|---|--:|")
    for name, text in PROGRAMS.items():
        cells = row(text, names, {"ynnpack_path": args.ynnpack}, args.rounds, args.seconds)
        print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    try:
        main()
    except tw.Error as error:
        sys.exit(str(error))
