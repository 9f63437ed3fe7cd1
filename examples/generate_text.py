"""Generates text with the published DistilGPT2, through thunkwright and through XLA, and compares the two.

pip install '.[examples]'. The first run downloads 350 MB of weights from the Hugging Face Hub.
"""

import argparse
import functools
import json
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import thunkwright.jax


def layer_norm(weights, name, x, epsilon):
    centred = x - x.mean(-1, keepdims=True)
    scale = jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + epsilon)
    return centred * scale * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def linear(weights, name, x):
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def attend(weights, name, x, cache, position):
    """`cache` holds keys and values as [heads, length, size]. Those of `x` go in at `position`."""
    heads, length, size = cache[0].shape
    q, k, v = linear(weights, f"{name}.c_attn", x).reshape(len(x), 3, heads, size).transpose(1, 2, 0, 3)
    keys = jax.lax.dynamic_update_slice_in_dim(cache[0], k, position, axis=1)
    values = jax.lax.dynamic_update_slice_in_dim(cache[1], v, position, axis=1)
    visible = jnp.arange(length) <= position + jnp.arange(len(x))[:, None]
    scores = jnp.where(visible, jnp.einsum("hqd,hkd->hqk", q, keys) * size**-0.5, -jnp.inf)
    mixed = jnp.einsum("hqk,hkd->qhd", jax.nn.softmax(scores), values)
    return linear(weights, f"{name}.c_proj", mixed.reshape(x.shape)), (keys, values)


def step(weights, caches, tokens, position, *, epsilon):
    """Reads `tokens`, which start at `position`. Returns the likeliest next token, and the new caches."""
    x = weights["wte.weight"][tokens] + jax.lax.dynamic_slice_in_dim(weights["wpe.weight"], position, len(tokens))
    new_caches = []
    for layer, cache in enumerate(caches):
        name = f"h.{layer}"
        mixed, cache = attend(weights, f"{name}.attn", layer_norm(weights, f"{name}.ln_1", x, epsilon), cache, position)
        x += mixed
        hidden = linear(weights, f"{name}.mlp.c_fc", layer_norm(weights, f"{name}.ln_2", x, epsilon))
        x += linear(weights, f"{name}.mlp.c_proj", jax.nn.gelu(hidden))
        new_caches.append(cache)
    logits = weights["wte.weight"] @ layer_norm(weights, "ln_f", x[-1], epsilon)
    return logits.argmax(keepdims=True), new_caches


def generate(jitted_step, weights, config, prompt, count):
    shape = config["n_head"], len(prompt) + count, config["n_embd"] // config["n_head"]
    caches = [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(config["n_layer"])]
    tokens, position = list(prompt), 0
    for _ in range(count):
        token, caches = jitted_step(weights, caches, np.int32(tokens[position:]), position)
        position = len(tokens)
        tokens.append(token.item())
    return tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn how a compiler works is to")
    parser.add_argument("--tokens", type=int, default=64, help="how many tokens to generate")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the Hub, or a folder")
    args = parser.parse_args()

    def fetch(name):
        return str(Path(args.model, name)) if Path(args.model).is_dir() else hf_hub_download(args.model, name)

    config = json.loads(Path(fetch("config.json")).read_text())
    tokenizer = Tokenizer.from_file(fetch("tokenizer.json")).compile()
    prompt = [int(token) for token in tokenizer.encode(args.prompt).ids]
    if not prompt or not 0 < args.tokens <= config["n_positions"] - len(prompt):
        parser.error(f"give a prompt and at least one token to generate, {config['n_positions']} tokens at most in all")
    stored = load_file(fetch("model.safetensors"))
    weights = {name.removeprefix("transformer."): jnp.asarray(stored.pop(name)) for name in list(stored)}

    outputs = []
    for name, jit in (("thunkwright", thunkwright.jax.jit), ("jax.jit", jax.jit)):
        jitted_step = jit(functools.partial(step, epsilon=config["layer_norm_epsilon"]), donate_argnums=1)
        times = []
        for _ in range(2):  # the first time compiles
            start = time.perf_counter()
            tokens = generate(jitted_step, weights, config, prompt, args.tokens)
            times.append(time.perf_counter() - start)
        outputs.append(tokens)
        print(f"{name:12}{args.tokens / times[1]:7.1f} tokens a second ({times[0]:.2f} s with the compiles)")
    print(f"\n{tokenizer.decode(outputs[0])}\n")
    if outputs[0] != outputs[1]:
        sys.exit(f"jax.jit gave other tokens:\n{tokenizer.decode(outputs[1])}")
    print("Both gave the same tokens.")


if __name__ == "__main__":
    main()
