"""Runs a PyTorch image classifier on thunkwright, through torchax, and compares it with PyTorch.

pip install '.[jax]' torch==2.10.0 torchax==0.0.13 transformers
The first run downloads 100 MB of weights from the Hugging Face Hub.
"""

import argparse
import timeit

import jax
import numpy as np
import torch
import torchax
from transformers import AutoModelForImageClassification


class Logits(torch.nn.Module):
    """torchax wants a model that returns tensors."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.classifier = AutoModelForImageClassification.from_pretrained(name)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.classifier(images).logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="microsoft/resnet-50", help="its name on the Hub, or a folder")
    jax.config.update("jax_platforms", "thunkwright")
    model = Logits(parser.parse_args().model).eval().requires_grad_(False)
    images = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))

    weights, apply = torchax.extract_jax(model)
    classify = jax.jit(lambda weights, images: apply(weights, (images,)))
    engines = {
        "PyTorch": lambda: model(images).numpy(),
        "thunkwright": lambda: np.asarray(classify(weights, images.numpy())),
    }
    np.testing.assert_allclose(engines["thunkwright"](), engines["PyTorch"](), atol=1e-3)
    print("Both gave the same logits.")
    for name, run in engines.items():
        print(f"{name:12}{1e3 * min(timeit.repeat(run, number=1, repeat=10)):7.1f} ms")


if __name__ == "__main__":
    main()
