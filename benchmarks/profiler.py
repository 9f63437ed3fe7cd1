"""What the profiler adds to the time of a call: python benchmarks/profiler.py"""

import statistics
import timeit

import numpy as np

import thunkwright as tw
from thunkwright.compiler.profiling import Measurement

ROUNDS = 31
SECONDS_A_ROUND = 0.004


def layers(count: int, rows: int, width: int) -> str:
    x, w = f"f32[{rows},{width}]", f"f32[{width},{width}]"
    lines = [f"x0 = {x} parameter(0)", f"w = {w} parameter(1)"]
    for n in range(count):
        lines += [
            f"d{n} = {x} dot(x{n}, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}",
            f"t{n} = {x} tanh(d{n})",
            f"x{n + 1} = {x} opt-barrier(t{n})",
        ]
    return "ENTRY main {\n" + "\n".join(lines) + "\n}"


def loop(turns: int, kernels: int) -> str:
    """Of kernels that take a few nanoseconds, and too many to become one."""
    steps = "\n".join(f"a{n} = f32[8] add(x{n}, x{n})\nx{n + 1} = f32[8] opt-barrier(a{n})" for n in range(kernels))
    return f"""
    body {{
      s = (s32[], f32[8]) parameter(0)  i = s32[] get-tuple-element(s), index=0
      x0 = f32[8] get-tuple-element(s), index=1
      {steps}
      one = s32[] constant(1)  next = s32[] add(i, one)  ROOT t = (s32[], f32[8]) tuple(next, x{kernels})
    }}
    test {{
      s = (s32[], f32[8]) parameter(0)  i = s32[] get-tuple-element(s), index=0  n = s32[] constant({turns})
      ROOT more = pred[] compare(i, n), direction=LT
    }}
    ENTRY main {{
      x = f32[8] parameter(0)  zero = s32[] constant(0)  s = (s32[], f32[8]) tuple(zero, x)
      w = (s32[], f32[8]) while(s), condition=test, body=body  ROOT y = f32[8] get-tuple-element(w), index=1
    }}"""


PROGRAMS = {
    "one tiny kernel": layers(1, 1, 8),
    "200 tiny kernels": layers(200, 1, 16),
    "a loop of 70 kernels of one add each": loop(500, 70),
    "100 small layers": layers(100, 16, 64),
    "20 medium layers": layers(20, 128, 128),
    "4 large layers": layers(4, 512, 512),
}


def main() -> None:
    print("| Program | A call | Overhead |\n|---|---|---|")
    for name, text in PROGRAMS.items():
        arguments = [np.full(x.shape.dims, 0.01, np.float32) for x in tw.parse(text).entry.parameters]
        plain = tw.compile(text)
        with Measurement(0, {}):
            profiled = tw.compile(text)
        timers = [timeit.Timer(lambda side=side, given=arguments: side(*given)) for side in (plain, profiled)]
        calls = max(1, int(SECONDS_A_ROUND / min(timers[0].repeat(5, 1))))
        rounds = [[timer.timeit(calls) / calls for timer in timers] for _ in range(ROUNDS)]
        ratio = statistics.median(after / before for before, after in rounds)
        print(f"| {name} | {min(before for before, _ in rounds) * 1e6:,.1f} µs | {ratio - 1:.1%} |")


if __name__ == "__main__":
    main()
