"""Simulated data sets for the studies of the misspecification tests."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import designs
import numpy as np
from scipy.special import expit

import misspec as ms


@dataclass(frozen=True)
class Design:
    """`respond(x, rng)` draws the response from the columns that `covariates(n, rng)` drew."""

    family: str
    respond: Callable
    n: int
    formula: str = "y ~ x1 + x2 + x3"
    covariates: Callable | None = None

    def data(self, rng):
        x = (self.covariates or usual)(self.n, rng)
        return x | {"y": self.respond(x, rng) * 1.0}

    def fit(self, rng):
        return ms.fit(self.formula, self.data(rng), self.family, cov="sandwich")

    def at(self, n):
        return replace(self, n=n)


def family_fit(family, n, rng):
    formula, data, settings = designs.simulate(family, rng, n)
    return ms.fit(formula, data, cov="sandwich", **settings)


def usual(n, rng):
    x = {f"x{j}": rng.standard_normal(n) for j in (1, 2, 4, 5, 6)}
    return x | {"x3": (rng.random(n) < 0.4) * 1.0, "x7": rng.lognormal(size=n)}


def uniform(n, rng):
    return {"x": rng.uniform(-1, 1, n), "x2": rng.uniform(-1, 1, n)}


def coin(probability, rng):
    return rng.random(len(probability)) < probability


def cubic(x, rng):
    return coin(expit(np.polyval([1.2, 1.7, 4, -2], x["x"])), rng)


def odds(x):
    return -0.5 + x["x1"] - 0.7 * x["x2"] + 0.5 * x["x3"]


def rate(x):
    return np.exp(0.3 + 0.4 * x["x1"] - 0.3 * x["x2"] + 0.3 * x["x3"])


def logit(probability, n=1000):
    return Design("logit", lambda x, rng: coin(probability(x), rng), n)


def poisson(respond, n=500):
    return Design("poisson", lambda x, rng: respond(x, rate(x), rng), n)


def gaussian(error, n=500):
    return Design("gaussian", lambda x, rng: odds(x) + error(x, len(x["x1"]), rng), n)


def underdispersed(x, mean, rng):
    trials = np.ceil(5 * mean)
    return rng.binomial(trials.astype(int), mean / trials)


def rare_counts(n):
    """Overdispersed, with an event in about 7% of rows."""
    return poisson(lambda x, mean, rng: rng.poisson(rng.gamma(1.5, mean / 25 / 1.5)), n)


# The simulation design of Golden, Henley, White and Kashner (2016).
CUBIC = Design("logit", cubic, 200, "y ~ x + I(x**2) + I(x**3)", uniform)
LOGIT = logit(lambda x: expit(odds(x)), 200)
POISSON = poisson(lambda x, mean, rng: rng.poisson(mean), 200)
GAUSSIAN = gaussian(lambda x, n, rng: rng.standard_normal(n), 200)

CORRECT = {
    "cubic logit": CUBIC,
    "logit": LOGIT,
    "logit, k = 8": replace(LOGIT, formula="y ~ x1 + x2 + x3 + x4 + x5 + x6 + x7"),
    "poisson": POISSON,
    "gaussian": GAUSSIAN,
}

# The default's components and their weights were chosen on these.
ALTERNATIVES = {
    "cubic logit, wrong terms": replace(CUBIC, n=1000, formula="y ~ x + I(abs(x)**0.5) + x2"),
    "logit, square omitted": logit(lambda x: expit(odds(x) + 0.25 * x["x1"] ** 2)),
    "logit, interaction omitted": logit(lambda x: expit(odds(x) + 0.5 * x["x1"] * x["x2"])),
    "logit, flipped labels": logit(lambda x: 0.05 + 0.9 * expit(2 * odds(x))),
    "logit, cloglog link": logit(lambda x: -np.expm1(-np.exp(odds(x)))),
    "poisson, overdispersed": poisson(lambda x, mean, rng: rng.poisson(rng.gamma(12, mean / 12))),
    "poisson, underdispersed": poisson(underdispersed),
    "poisson, extra zeros": poisson(lambda x, mean, rng: rng.poisson(mean) * coin(0 * mean + 0.92, rng)),
    "poisson, square omitted": poisson(lambda x, mean, rng: rng.poisson(mean * np.exp(-0.12 * x["x1"] ** 2))),
    "gaussian, heteroskedastic": gaussian(lambda x, n, rng: rng.normal(0, np.exp(0.12 * x["x1"]))),
    "gaussian, t(12)": gaussian(lambda x, n, rng: rng.standard_t(12, n)),
    "gaussian, skewed": gaussian(lambda x, n, rng: rng.gamma(30, 30**-0.5, n)),
}

# These played no part in choosing the default or its weights.
HELD_OUT = {
    "logit, kink in x2": logit(lambda x: expit(odds(x) + 0.6 * np.abs(x["x2"]))),
    "logit, slope differs by group": logit(lambda x: expit(odds(x) - 0.8 * x["x2"] * x["x3"])),
    "logit, ceiling of 85%": logit(lambda x: 0.85 * expit(1.5 * odds(x) + 1)),
    "poisson, a few doubled counts": poisson(
        lambda x, mean, rng: rng.poisson(mean) * (1 + coin(0 * mean + 0.08, rng))
    ),
    "poisson, interaction omitted": poisson(
        lambda x, mean, rng: rng.poisson(mean * np.exp(0.25 * x["x1"] * x["x2"]))
    ),
    "gaussian, variance by group": gaussian(lambda x, n, rng: rng.normal(0, 1 - 0.18 * x["x3"])),
    "gaussian, wave in x2": gaussian(lambda x, n, rng: rng.normal(0.7 * np.cos(x["x2"]))),
    "gaussian, 2% outliers": gaussian(
        lambda x, n, rng: rng.normal(0, np.where(rng.random(n) < 0.02, 2.5, 1))
    ),
}
