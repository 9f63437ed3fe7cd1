"""What the JAX plugin costs: a call, eager ops with a cold and a warm cache, and whole programs beside `tw.compile`."""

import argparse
import functools
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

os.environ.setdefault("JAX_PLATFORMS", "thunkwright")
os.environ.setdefault("THUNKWRIGHT_CACHE", "off")

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib import xla_client

UNARY = """
abs negative sign floor ceil rint trunc square sqrt cbrt reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan
arcsin arccos arctan sinh cosh tanh arcsinh arctanh isnan isinf isfinite signbit nan_to_num deg2rad sinc sum prod mean
std var min max argmin argmax any all cumsum cumprod count_nonzero ptp median sort argsort transpose ravel flip diff
tril diagonal trace zeros_like
""".split()  # noqa: SIM905
BINARY = """
add subtract multiply divide floor_divide remainder power maximum minimum arctan2 hypot logaddexp copysign heaviside
equal not_equal less greater_equal logical_and logical_xor isclose inner vdot outer kron append
""".split()  # noqa: SIM905
OTHERS = [
    lambda x, y: x @ y.T,
    lambda x, y: x[1:3],
    lambda x, y: x[np.array([2, 0])],
    lambda x, y: x.at[0, 1].set(1),
    lambda x, y: x.astype(jnp.int32),
    lambda x, y: x.sum(0),
    lambda x, y: jnp.clip(x, 0.2, 0.8),
    lambda x, y: jnp.stack([x, y]),
    lambda x, y: jnp.pad(x, 1),
    lambda x, y: jnp.roll(x, 1, 0),
    lambda x, y: jax.nn.softmax(x),
    lambda x, y: jax.random.normal(jax.random.key(0), x.shape),
]
_CALLS_IN_A_BATCH = 200


def eager_seconds() -> float:
    """A hundred functions on each of two shapes, in a process that has yet to start its backend."""
    start = time.perf_counter()
    for shape in (4, 8), (33, 100):
        x, y = jax.device_put(list(np.random.default_rng(0).random((2, *shape), np.float32)))
        results = [getattr(jnp, name)(x) for name in UNARY] + [getattr(jnp, name)(x, y) for name in BINARY]
        jax.block_until_ready(results + [function(x, y) for function in OTHERS])
    return time.perf_counter() - start


def eager() -> None:
    def run(**environment: str) -> float:
        command = [sys.executable, "-c", "from benchmarks import plugin; print(plugin.eager_seconds())"]
        return float(subprocess.check_output(command, env=os.environ | environment))

    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (run(JAX_PLATFORMS="thunkwright", THUNKWRIGHT_CACHE=cache) for _ in range(2))
    xla = run(JAX_PLATFORMS="cpu")
    print("| 200 eager ops | Ours (s) | JAX's CPU backend (s) | Ours / CPU |\n|---|--:|--:|--:|")
    for name, ours in ("Cold cache", cold), ("Warm cache", warm):
        print(f"| {name} | {ours:.2f} | {xla:.2f} | {ours / xla:.2f} |")


def calls() -> None:
    from benchmarks.timing import median_times  # not at the top, since eager ops have to pay for this import

    one, many = jax.jit(lambda x: x + 1), jax.jit(lambda xs: [x + 1 for x in xs])
    devices = jax.devices()[0], xla_client.make_cpu_client().devices()[0]
    on_host = np.ones(8, np.float32)
    actions = {
        "`f(x)`": lambda x: one(x),
        "`f(x).block_until_ready()`": lambda x: one(x).block_until_ready(),
        "`np.asarray(f(x))`": lambda x: np.asarray(one(x)),
        "`f` of a NumPy array": lambda x: one(on_host),
        "`x + x`": lambda x: x + x,
        "50 arguments and results": lambda x: many([x] * 50),
    }

    def repeated(action, device) -> Callable[[], None]:
        x = jax.device_put(on_host, device)

        def batch() -> None:
            with jax.default_device(device):
                for _ in range(_CALLS_IN_A_BATCH):
                    action(x)

        return batch

    print("| Call | Ours (µs) | JAX's CPU backend (µs) | Ours / CPU |\n|---|--:|--:|--:|")
    for name, action in actions.items():
        times = median_times([repeated(action, device) for device in devices], rounds=9, seconds=0.02)
        ours, xla = (seconds / _CALLS_IN_A_BATCH * 1e6 for seconds in times)
        print(f"| {name} | {ours:.1f} | {xla:.1f} | {ours / xla:.2f} |")


def overhead(function, arguments) -> tuple[float, float]:
    """The seconds of a call through the plugin, and of a call of what `tw.compile` makes of the same program."""
    import thunkwright as tw  # not at the top, since eager ops have to pay for this import
    from benchmarks.timing import median_times

    leaves, tree = jax.tree.flatten(arguments)
    flat = jax.jit(lambda *xs: jax.tree.leaves(function(*tree.unflatten(xs))), keep_unused=True)
    direct = tw.compile(flat.lower(*leaves).compiler_ir("hlo").as_hlo_text(print_large_constants=True))
    placed = jax.device_put(leaves)
    views = [np.asarray(leaf) for leaf in placed]  # so that both read the same memory
    both = [lambda: jax.block_until_ready(flat(*placed)), functools.partial(direct, *views)]
    through, alone = median_times(both, rounds=9, seconds=0.05)
    return through, alone


def suite(names: list[str], workloads: Path | None) -> None:
    if workloads:
        sys.path.append(str(workloads.parent))
        programs = {x.name: (x.build, x.x64) for x in importlib.import_module(workloads.stem).WORKLOADS.values()}
    else:
        from benchmarks.programs import NEED_X64, PROGRAMS

        programs = {name: (build, name in NEED_X64) for name, build in PROGRAMS.items()}
    print("| Program | Plugin (ms) | `tw.compile` (ms) | Plugin / direct |\n|---|--:|--:|--:|")
    long_ratios = []
    for name in names or programs:
        build, x64 = programs[name]
        with jax.enable_x64(x64):
            through, alone = overhead(*build())
        long_ratios += [through / alone] * (alone > 1e-3)
        print(f"| `{name}` | {through * 1e3:.3g} | {alone * 1e3:.3g} | {through / alone:.2f} |", flush=True)
    if long_ratios:
        print(f"| Geometric mean of those over 1 ms | | | {statistics.geometric_mean(long_ratios):.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plugin", description=__doc__)
    parser.add_argument("table", nargs="?", choices=["calls", "eager", "suite"], help="the default is all three")
    parser.add_argument("only", nargs="*", help="the programs of the suite to time")
    parser.add_argument("--workloads", type=Path, help="a file whose WORKLOADS replace benchmarks/programs.py")
    options = parser.parse_intermixed_args()
    tables = {"calls": calls, "eager": eager, "suite": lambda: suite(options.only, options.workloads)}
    for name in [options.table] if options.table else tables:
        tables[name]()
        print()


if __name__ == "__main__":
    main()
