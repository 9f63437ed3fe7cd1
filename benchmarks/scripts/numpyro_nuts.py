"""Samples a hierarchical logistic regression with NumPyro's NUTS."""

import json
import statistics
import time

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS


def model(features, groups, outcomes):
    slopes = numpyro.sample("slopes", dist.Normal().expand([features.shape[1]]).to_event())
    spread = numpyro.sample("spread", dist.HalfNormal())
    with numpyro.plate("groups", 20):
        offsets = numpyro.sample("offsets", dist.Normal(0.0, spread))
    with numpyro.plate("rows", len(features)):
        numpyro.sample("outcomes", dist.Bernoulli(logits=features @ slopes + offsets[groups]), obs=outcomes)


random = np.random.default_rng(0)
features, groups = random.standard_normal((2000, 10), np.float32), random.integers(20, size=2000)
logits = features @ random.standard_normal(10) + random.standard_normal(20)[groups]
outcomes = (random.logistic(size=2000) < logits).astype(np.float32)


@jax.jit
def sample(key, features, groups, outcomes):
    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=700, progress_bar=False)
    mcmc.run(key, features, groups, outcomes)
    return mcmc.get_samples()


times = []
for key in jax.random.split(jax.random.key(0), 6):
    start = time.perf_counter()
    samples = jax.block_until_ready(sample(key, features, groups, outcomes))
    times.append(time.perf_counter() - start)

# Chains part ways at the first difference in rounding, so only their statistics agree.
means = samples["slopes"].mean(0).tolist()
print(json.dumps({"result": means, "tolerance": 2e-2, "steady": statistics.median(times[1:])}))
