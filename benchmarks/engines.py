"""Published networks in f32, at a batch of one, beside the CPU's inference engines. It prints a Markdown table.

It needs torch 2.10, torchax 0.0.13, transformers, onnx, onnxscript, onnxruntime and openvino, and it downloads about
900 MB of weights from the Hugging Face Hub. Each engine runs in a process of its own, and they take turns.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

IMAGE = 0
NETWORKS = {  # with the number of tokens that each is given
    "microsoft/resnet-50": IMAGE,
    "facebook/dinov2-small": IMAGE,
    "distilbert/distilbert-base-uncased": 96,
    "sentence-transformers/all-MiniLM-L6-v2": 24,
    "distilbert/distilgpt2": 48,
}
ROUNDS, CALLS = 5, 7

Call = Callable[[], np.ndarray]
_ready: list[Call] = []  # in an engine's process


def _load(name: str):
    import torch
    import transformers

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")
            self.network.config.use_cache = False

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.network(x)[0]

    draw, tokens = np.random.default_rng(0), NETWORKS[name]
    x = draw.integers(1000, 2000, (1, tokens)) if tokens else draw.standard_normal((1, 3, 224, 224), np.float32)
    return Encoder().eval().requires_grad_(False), torch.from_numpy(x)


def _export(name: str, path: str) -> None:
    import torch

    model, x = _load(name)
    torch.onnx.export(model, (x,), path, verbose=False)
    np.save(f"{path}.npy", x.numpy())


def _pytorch(name: str, path: str) -> Call:
    model, x = _load(name)
    return lambda: model(x).numpy()


def _onnx_runtime(name: str, path: str) -> Call:
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    feed = {session.get_inputs()[0].name: np.load(f"{path}.npy")}
    return lambda: session.run(None, feed)[0]


def _openvino(name: str, path: str) -> Call:
    os.environ["CI"] = "true"  # or it reports its use
    import openvino

    compiled, x = openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}), np.load(f"{path}.npy")
    request = compiled.create_infer_request()
    return lambda: request.infer([x])[0]


def _through_jax(name: str, platform: str) -> Call:
    os.environ["JAX_PLATFORMS"] = platform
    import jax
    import torchax

    model, x = _load(name)
    weights, apply = torchax.extract_jax(model)
    forward, placed = jax.jit(lambda weights, x: apply(weights, (x,))), jax.device_put(x.numpy())
    return lambda: np.asarray(forward(weights, placed))


ENGINES: dict[str, Callable[[str, str], Call]] = {
    "PyTorch": _pytorch,
    "ONNX Runtime": _onnx_runtime,
    "OpenVINO": _openvino,
    "XLA": lambda name, path: _through_jax(name, "cpu"),
    "Ours": lambda name, path: _through_jax(name, "thunkwright"),
}


def _start(engine: str, name: str, path: str) -> np.ndarray:
    _ready.append(ENGINES[engine](name, path))
    return np.array(_ready[0]())


def _time() -> float:
    time.sleep(0.3)  # the last engine's threads stop spinning
    return statistics.median(timeit.repeat(_ready[0], number=1, repeat=CALLS))


def measure(name: str) -> list[float]:
    """The seconds of a call on each engine, whose results must agree."""
    with contextlib.ExitStack() as stack:
        path = str(Path(stack.enter_context(tempfile.TemporaryDirectory()), "network.onnx"))
        spawn = multiprocessing.get_context("spawn")
        processes = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in ENGINES]
        processes[0].submit(_export, name, path).result()
        starting = [each.submit(_start, engine, name, path) for each, engine in zip(processes, ENGINES, strict=True)]
        expected, *others = (future.result() for future in starting)
        for result in others:
            np.testing.assert_allclose(result, expected, atol=1e-3 * np.abs(expected).max())
        rounds = [[each.submit(_time).result() for each in processes] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engines", description=__doc__)
    parser.add_argument("only", nargs="*", help=f"some of {', '.join(NETWORKS)}")
    names = parser.parse_args().only or NETWORKS
    if unknown := set(names) - set(NETWORKS):
        parser.error(f"no network {', '.join(sorted(unknown))}")
    print(f"| Milliseconds | {' | '.join(ENGINES)} | Best other / ours |\n|---|{'--:|' * (len(ENGINES) + 1)}")
    ratios = []
    for name in names:
        *others, ours = times = measure(name)
        ratios.append(min(others) / ours)
        cells = " | ".join(f"{1e3 * seconds:.3g}" for seconds in times)
        print(f"| `{name.partition('/')[2]}` | {cells} | {ratios[-1]:.2f} |", flush=True)
    for label, middle in ("Geometric mean", statistics.geometric_mean), ("Median", statistics.median):
        print(f"| {label} |{' |' * len(ENGINES)} {middle(ratios):.2f} |")


if __name__ == "__main__":
    main()
