"""A multinomial processing tree: the pair-clustering model of free recall.

A pair of related words is stored as a cluster with chance c, and a cluster is retrieved with chance r.
Each word of an unclustered pair is recalled with chance u. The data are simulated: the subjects differ in c.
"""

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.stats import multinomial

import misspec as ms

OUTCOMES = ("adjacent", "apart", "one", "neither")
PAIRS = 20


def tree(c, r, u):
    return [c * r, (1 - c) * u**2, (1 - c) * 2 * u * (1 - u), c * (1 - r) + (1 - c) * (1 - u) ** 2]


def pair_clustering(p, row):
    return multinomial.logpmf(row[OUTCOMES], PAIRS, jnp.array(tree(**p)))


def simulate(p, data, rng):
    return {OUTCOMES: rng.multinomial(PAIRS, tree(**p), size=len(data["one"]))}


rng = np.random.default_rng(0)
counts = [rng.multinomial(PAIRS, tree(c, 0.6, 0.4)) for c in rng.beta(2, 2, 100)]
subjects = pd.DataFrame(counts, columns=OUTCOMES)

fit = ms.fit(ms.Likelihood(pair_clustering, dict.fromkeys("cru", ms.between(0, 1)), simulate), subjects)
check = ms.check(fit)
print(fit, check, sep="\n\n")
