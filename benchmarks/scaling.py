"""How compile time grows with the number of instructions."""

import argparse
import os
import time
from collections.abc import Iterator

os.environ["THUNKWRIGHT_CACHE"] = "off"

import thunkwright as tw


def chain(count: int) -> Iterator[str]:
    """Elementwise ops, each on the one before. No stretch repeats, so no kernel is shared."""
    yield "v0 = f32[100] parameter(0)"
    for n in range(1, count):
        opcode = ("add", "multiply", "subtract", "maximum")[n * n // 7 % 1009 % 4]
        yield f"v{n} = f32[100] {opcode}(v{n - 1}, v{max(0, n - 2 - n * n % 1013 % 3)})"


def there_and_back(count: int) -> Iterator[str]:
    """Scalars that are all needed again in reverse order, as by a gradient."""
    yield "v0 = f32[] parameter(0)"
    for n in range(1, count):
        opcode = ("add", "multiply", "subtract")[n * n // 7 % 1009 % 3]
        yield f"v{n} = f32[] {opcode}(v{n - 1}, v{n // 2 if 2 * n < count else count - n - 1})"


def layers(count: int) -> Iterator[str]:
    yield "v0 = f32[32,32] parameter(0)"
    for n in range(1, count):
        dot = f"dot(v{n - 1}, v0), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"
        yield f"v{n} = f32[32,32] " + (dot, f"add(v{n - 1}, v0)", f"tanh(v{n - 1})")[n % 3]


def compile_seconds(lines: Iterator[str]) -> float:
    text = "ENTRY main {\n" + "\n".join(lines) + "\n}"
    start = time.perf_counter()
    tw.compile(text)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[1000, 10_000, 100_000], help="numbers of instructions")
    counts = parser.parse_args().counts
    compile_seconds(layers(10))
    for graph in (chain, there_and_back, layers):
        print(f"{graph.__name__:16}", *(f"{n}: {compile_seconds(graph(n)):.2f} s " for n in counts), flush=True)


if __name__ == "__main__":
    main()
