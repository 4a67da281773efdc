"""Simulated regressions for the benchmarks."""

import numpy as np
import pandas as pd


def regression(family, n, k, clusters=None, levels=None):
    """A formula and its data, with k coefficients and a little more noise than the family allows."""
    rng = np.random.default_rng([n, k])
    x = rng.standard_normal((k - 1, n))
    data = pd.DataFrame({f"x{j}": column for j, column in enumerate(x)})
    terms = list(data)
    eta = 0.2 + rng.uniform(-1, 1, k - 1) / np.sqrt(k) @ x + 0.3 * rng.standard_normal(n)
    if clusters:
        data["site"] = rng.permutation(n) % clusters
        eta += 0.3 * rng.standard_normal(clusters)[data["site"]]
    if levels:
        data["level"] = pd.Categorical(rng.integers(levels, size=n))
        terms.append("C(level)")
    if family == "logit":
        data["y"] = 1.0 * (rng.logistic(size=n) < eta)
    else:
        data["y"] = 1.0 * rng.poisson(np.exp(eta)) if family == "poisson" else eta + rng.standard_normal(n)
    return "y ~ " + " + ".join(terms), data
