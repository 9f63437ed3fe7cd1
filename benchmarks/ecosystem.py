"""Runs the unchanged programs of benchmarks/scripts on JAX's CPU backend and on ours, and compares results and times.

They need `pip install flax optax diffrax numpyro equinox`. Each side has a disk cache, empty in its cold run.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SCRIPTS = {path.stem: path for path in sorted(Path(__file__).with_name("scripts").glob("*.py"))}


def run(script: Path, platform: str, cache: str) -> dict:
    xla_cache = {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    environment = {"JAX_PLATFORMS": platform} | (xla_cache if platform == "cpu" else {"THUNKWRIGHT_CACHE": cache})
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, script], env=os.environ | environment)
    return json.loads(printed) | {"whole": time.perf_counter() - start}


def compare(script: Path) -> float:
    """Prints a row, and returns how many times as fast ours is in steady state."""
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        cold, warm = ([run(script, "thunkwright", ours), run(script, "cpu", theirs)] for _ in range(2))
    for got, expected in cold, warm:
        np.testing.assert_allclose(got["result"], expected["result"], rtol=got["tolerance"], atol=got["tolerance"])
    steady = [min(a["steady"], b["steady"]) for a, b in zip(cold, warm, strict=True)]
    cells = [" / ".join(f"{side['whole']:.1f}" for side in runs) for runs in (cold, warm)]
    cells += [" / ".join(f"{1e3 * seconds:.3g}" for seconds in steady), f"{steady[1] / steady[0]:.2f}"]
    print(f"| `{script.stem}` | {' | '.join(cells)} |", flush=True)
    return steady[1] / steady[0]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ecosystem", description=__doc__)
    parser.add_argument("only", nargs="*", help=f"some of {', '.join(SCRIPTS)}")
    names = parser.parse_args().only or SCRIPTS
    if unknown := set(names) - set(SCRIPTS):
        parser.error(f"no script {', '.join(sorted(unknown))}")
    print("| Ours / XLA | Cold script (s) | Warm script (s) | Steady step (ms) | Ratio |\n|---|--:|--:|--:|--:|")
    print(f"| Geometric mean | | | | {statistics.geometric_mean(compare(SCRIPTS[name]) for name in names):.2f} |")


if __name__ == "__main__":
    main()
