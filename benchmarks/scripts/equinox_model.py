"""Trains a small Equinox transformer to predict the next token."""

import json
import statistics
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

VOCABULARY, WIDTH, LENGTH = 256, 128, 64


class Block(eqx.Module):
    norms: list
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __init__(self, key):
        first, second = jax.random.split(key)
        self.norms = [eqx.nn.LayerNorm(WIDTH) for _ in range(2)]
        self.attention = eqx.nn.MultiheadAttention(4, WIDTH, key=first)
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, 4 * WIDTH, 1, jax.nn.gelu, key=second)

    def __call__(self, x):
        h = jax.vmap(self.norms[0])(x)
        x += self.attention(h, h, h, mask=jnp.tri(len(x), dtype=bool))
        return x + jax.vmap(self.mlp)(jax.vmap(self.norms[1])(x))


class Transformer(eqx.Module):
    embedding: eqx.nn.Embedding
    blocks: list
    head: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 4)
        self.embedding = eqx.nn.Embedding(VOCABULARY, WIDTH, key=keys[0])
        self.blocks = [Block(key) for key in keys[1:3]]
        self.head = eqx.nn.Linear(WIDTH, VOCABULARY, key=keys[3])

    def __call__(self, tokens):
        x = jax.vmap(self.embedding)(tokens)
        for block in self.blocks:
            x = block(x)
        return jax.vmap(self.head)(x)


optimiser = optax.adam(1e-3)


@eqx.filter_jit
def train_step(model, state, tokens):
    def loss_of(model):
        return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(model)(tokens[:, :-1]), tokens[:, 1:]).mean()

    loss, gradients = eqx.filter_value_and_grad(loss_of)(model)
    updates, state = optimiser.update(gradients, state)
    return eqx.apply_updates(model, updates), state, loss


model = Transformer(jax.random.key(0))
state = optimiser.init(eqx.filter(model, eqx.is_array))
losses, times = [], []
for key in jax.random.split(jax.random.key(1), 40):
    tokens = jax.random.randint(key, (16, LENGTH + 1), 1, 4).cumsum(1) % VOCABULARY
    start = time.perf_counter()
    model, state, loss = train_step(model, state, tokens)
    losses.append(float(loss))
    times.append(time.perf_counter() - start)

print(json.dumps({"result": losses, "tolerance": 2e-3, "steady": statistics.median(times[5:])}))
