"""Trains a small convolutional classifier with Flax and Optax."""

import json
import statistics
import time

import jax
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        for features in (32, 64):
            x = nn.avg_pool(nn.relu(nn.Conv(features, (3, 3))(x)), (2, 2), strides=(2, 2))
        x = nn.relu(nn.Dense(256)(x.reshape(len(x), -1)))
        return nn.Dense(10)(nn.Dropout(0.1, deterministic=not train)(x))


@jax.jit
def train_step(state, images, labels, key):
    def loss_of(params):
        logits = state.apply_fn(params, images, train=True, rngs={"dropout": jax.random.fold_in(key, state.step)})
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


random = np.random.default_rng(0)
patterns = random.standard_normal((10, 28, 28, 1), np.float32)
model, key = Classifier(), jax.random.key(0)
state = TrainState.create(apply_fn=model.apply, params=model.init(key, patterns, train=False), tx=optax.adamw(1e-4))
losses, times = [], []
for _ in range(40):
    labels = random.integers(10, size=64)
    images = patterns[labels] + random.standard_normal((64, 28, 28, 1), np.float32)
    start = time.perf_counter()
    state, loss = train_step(state, images, labels, key)
    losses.append(float(loss))
    times.append(time.perf_counter() - start)

print(json.dumps({"result": losses, "tolerance": 2e-3, "steady": statistics.median(times[5:])}))
