"""Power against exponential forgetting: nonlinear regressions, clustered by subject, and their comparison.

The data are simulated. Each subject forgets exponentially at a rate of their own, so both models are wrong.
"""

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.stats import bernoulli

import misspec as ms

rng = np.random.default_rng(0)
trials = pd.DataFrame({"subject": np.repeat(np.arange(80), 60), "lag": np.tile([0, 1, 3, 7, 15, 40], 800)})
rate = rng.gamma(0.7, 0.3, 80)[trials.subject]
trials["correct"] = rng.random(len(trials)) < 0.9 * np.exp(-rate * trials.lag)


def power(p, row):
    return bernoulli.logpmf(row["correct"], p["a"] * (1 + row["lag"]) ** -p["b"])


def exponential(p, row):
    return bernoulli.logpmf(row["correct"], p["a"] * jnp.exp(-p["b"] * row["lag"]))


params = {"a": ms.between(0, 1, start=0.8), "b": ms.positive(0.3)}
fits = [ms.fit(ms.Likelihood(curve, params), trials, cluster="subject") for curve in (power, exponential)]
comparison = ms.compare(*fits)
half_life = ms.delta(fits[0], {"half-life": "2 ** (1 / b) - 1"})
print(*fits, comparison, half_life, sep="\n\n")
