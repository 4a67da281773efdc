"""Simulated data for every family, from the model that is fitted or from a wrong one.

    formula, data, options = simulate("zinb", rng, 300, wrong="mean")
    fit = ms.fit(formula, data, **options)

The draws are written apart from the families' own simulators, so that a fault in one cannot hide in both.
A family with no design here is drawn by its own simulator.
The covariates are x1 (normal), x2 (uniform) and x3 (binary). x2 has no effect in any design, right or wrong,
and is independent of the rest, so the best-fitting value of its coefficients is 0.
"""

import numpy as np
from scipy.special import expit, ndtr

from misspec.models.families import FAMILIES as REGISTRY
from misspec.models.families import built_in

WRONG = ("mean", "spread")
"""The square of x1 is left out, or the predictor has noise whose spread depends on x1 and x3."""
CLUSTER_SD = 0.5
"""Of the random effect that a cluster's rows share."""


def simulate(family, rng, n, wrong=None, clusters=None):
    """The formula, a dict of columns, and the options of `fit`, among them the family.

    `wrong` is None or one of WRONG; True means "mean". `clusters` is an id for each row, or a number of equal
    clusters. Their rows share part of x1 and a random effect, which makes most families slightly wrong.
    """
    wrong = "mean" if wrong is True else wrong
    if wrong and wrong not in WRONG:
        raise ValueError(f"wrong must be None or one of {WRONG}, not {wrong!r}")
    data = {
        "x1": rng.standard_normal(n),
        "x2": rng.uniform(-1.7, 1.7, n),
        "x3": rng.integers(2, size=n) * 1.0,
    }
    options, error = {"family": family}, np.zeros(n)
    if clusters is not None:
        data["id"] = np.arange(n) * clusters // n if np.isscalar(clusters) else np.asarray(clusters)
        codes = np.unique(data["id"], return_inverse=True)[1]
        shared, effect = rng.standard_normal((2, codes.max() + 1))[:, codes]
        data["x1"] = (data["x1"] + shared) / np.sqrt(2)
        error += CLUSTER_SD * effect
        options["cluster"] = "id"
    if wrong == "mean":
        error += 0.6 - 0.6 * np.minimum(data["x1"] ** 2, 4)
    elif wrong == "spread":
        error += (0.2 + 0.8 * (data["x1"] > 0) + 0.3 * data["x3"]) * rng.uniform(-1.7, 1.7, n)

    eta = 0.5 * data["x1"] - 0.4 * data["x3"] + error
    declared = built_in(family)
    data["y"] = RESPONSES.get(family, _own_simulator(declared))(rng, eta, data)
    formula = "y ~ x1 + x2 + x3" + " | x1" * any(part for _, part in declared.parts)
    options |= {name: name for name in declared.options if name in data}
    return formula, data, options | OPTIONS.get(family, {})


def _own_simulator(family):
    def draw(rng, eta, data):
        for name, rule in family.rules.items():
            whole = rng.integers(1, 11, len(eta)) * 1.0
            data[name] = whole if rule.valid(whole).all() else np.ones(len(eta))
        later = [-0.7 + 0.5 * data["x1"]] * (len(family.parts) - 1)
        rising = [np.full(len(eta), -0.7 + 1.3 * j) for j in range(len(family.auxiliary))]
        y = family.simulate(rng, eta, *later, *rising, **{name: data[name] for name in family.columns})
        return _followed_up(rng, y, data) if "event" in family.options else y

    return draw


def _binary(chance):
    return lambda rng, eta, data: (rng.random(len(eta)) < chance(eta)) * 1.0


def _binomial(rng, eta, data):
    data["trials"] = rng.integers(1, 11, len(eta))
    return rng.binomial(data["trials"], expit(eta))


def _betabinomial(rng, eta, data):
    data["trials"] = rng.integers(5, 31, len(eta))
    return rng.binomial(data["trials"], rng.beta(8 * expit(eta), 8 * expit(-eta)))


def _poisson(rng, eta, data=None):
    return rng.poisson(np.exp(1.2 + eta))


def _negbin(rng, eta, data=None):
    return rng.negative_binomial(2, 2 / (2 + np.exp(1.5 + eta)))


def _is_zero(rng, data):
    return rng.random(len(data["x1"])) < expit(-0.7 + 0.5 * data["x1"])


def _inflated(count):
    return lambda rng, eta, data: count(rng, eta) * ~_is_zero(rng, data)


def _hurdle(count):
    def draw(rng, eta, data):
        y = count(rng, eta)
        while (y == 0).any():
            y[y == 0] = count(rng, eta[y == 0])
        return y * ~_is_zero(rng, data)

    return draw


def _multinomial(rng, eta, data):
    utilities = np.stack([0 * eta, 0.3 + eta, 0.4 * data["x3"] - 0.7 * eta])
    return np.argmax(utilities + rng.gumbel(size=utilities.shape), axis=0)


def _weibull(rng, eta, data):
    return _followed_up(rng, np.exp(eta) * rng.weibull(1.5, len(eta)), data)


def _followed_up(rng, failure, data):
    """About 30% are censored, and follow-up is shorter where x1 is high, as with staggered entry."""
    end = rng.uniform(0.2, 4, len(failure)) * np.exp(-0.4 * data["x1"])
    data["event"] = (failure <= end) * 1.0
    return np.minimum(failure, end)


RESPONSES = {
    "gaussian": lambda rng, eta, data: rng.normal(1 + eta),
    "gamma": lambda rng, eta, data: rng.gamma(3, np.exp(eta) / 3),
    "beta": lambda rng, eta, data: np.clip(rng.beta(12 * expit(eta), 12 * expit(-eta)), 1e-12, 1 - 1e-12),
    "logit": _binary(lambda eta: expit(1.6 * eta)),
    "probit": _binary(ndtr),
    "cloglog": _binary(lambda eta: -np.expm1(-np.exp(eta - 0.3))),
    "binomial": _binomial,
    "poisson": _poisson,
    "negbin": _negbin,
    "zip": _inflated(_poisson),
    "zinb": _inflated(_negbin),
    "hurdle_poisson": _hurdle(_poisson),
    "hurdle_negbin": _hurdle(_negbin),
    "multinomial": _multinomial,
    "ordered_logit": lambda rng, eta, data: np.digitize(rng.logistic(1.6 * eta), [-1.5, -0.3, 1]),
    "tobit": lambda rng, eta, data: np.maximum(rng.normal(0.7 + eta), 0),
    "weibull": _weibull,
    "ordered_probit": lambda rng, eta, data: np.digitize(rng.normal(eta), [-0.9, -0.2, 0.6]),
    "lognormal": lambda rng, eta, data: _followed_up(rng, rng.lognormal(eta - 0.3, 0.7), data),
    "loglogistic": lambda rng, eta, data: _followed_up(rng, np.exp(rng.logistic(eta - 0.3, 0.4)), data),
    "student_t": lambda rng, eta, data: 1 + eta + 0.7 * rng.standard_t(3, len(eta)),
    "betabinomial": _betabinomial,
}
FAMILIES = (*RESPONSES, *(name for name in REGISTRY if name not in RESPONSES))
OPTIONS = {"tobit": {"left": 0.0}}
