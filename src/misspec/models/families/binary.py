"""Families for an event that happens or does not, in one trial or several."""

import functools
import numbers
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import betainc, betaincc, expit, ndtr

from misspec.core.arrays import Array
from misspec.errors import LimitError, SpecificationError
from misspec.models.families import built_in
from misspec.models.families.columns import is_count
from misspec.models.families.counts import LARGE_COUNT, log_factorial, poisson_logpdf
from misspec.models.families.diagnostics import NullMoments
from misspec.models.families.family import Boundary, Family, Traits
from misspec.models.families.jets import Jet, where
from misspec.models.families.special import exp, log1p_exp, log_gumbel_cdf, log_normal_cdf
from misspec.models.index_terms import Partials

__all__ = ["BINOMIAL", "CLOGLOG", "LOGIT", "PROBIT"]
OPTIONS = {
    "success": "The value of a binary response that is the event.",
    "trials": "The column with the number of trials.",
}

MOST_TRIALS = 1e18
"""Simulation needs them as 64-bit integers."""


def logit_logpdf(y: Array, eta: Any) -> Any:
    return -log1p_exp((1 - 2 * y) * eta)


def logit_derivatives(y: Array, eta: Array) -> Iterator[Partials]:
    sign = 2 * y - 1
    miss = sign * eta  # becomes the probability of the other outcome, accurate however small
    np.exp(miss, out=miss)
    miss += 1
    np.reciprocal(miss, out=miss)
    yield {(0,): sign * miss}
    second = (miss - 1) * miss
    yield {(0, 0): second}
    yield {(0, 0, 0): second * sign * (2 * miss - 1)}


def probit_logpdf(y: Array, eta: Any) -> Any:
    return log_normal_cdf((2 * y - 1) * eta)


def cloglog_logpdf(y: Array, eta: Any) -> Any:
    return where(y > 0, log_gumbel_cdf(eta), -exp(eta))


def log_choose(trials: Array, y: Array) -> Array:
    return log_factorial(trials) - log_factorial(y) - log_factorial(trials - y)


def binomial_logpdf(y: Array, eta: Array, trials: Array) -> Array:
    if np.max(trials) >= LARGE_COUNT:  # two Poisson counts, given their sum
        log_trials = np.log(np.maximum(trials, 1))
        hits = poisson_logpdf(y, log_trials - log1p_exp(-eta))
        misses = poisson_logpdf(trials - y, log_trials - log1p_exp(eta))
        return hits + misses - poisson_logpdf(np.atleast_1d(trials), log_trials)
    return log_choose(trials, y) + eta * (y - trials * (eta > 0)) - trials * np.log1p(np.exp(-np.abs(eta)))


def binomial_derivatives(y: Array, eta: Array, trials: Array) -> Iterator[Partials]:
    hit, miss = 1 / (1 + np.exp(-eta)), 1 / (1 + np.exp(eta))
    yield {(0,): y * miss - (trials - y) * hit}
    second = -trials * hit * miss
    yield {(0, 0): second}
    yield {(0, 0, 0): second * (miss - hit)}


def _binomial_cdf(y: Array, eta: Array, trials: Array) -> Array:
    hits = np.floor(y)
    return np.select([hits < 0, hits < trials], [0.0, betaincc(hits + 1, trials - hits, expit(eta))], 1.0)


def _binomial_sf(y: Array, eta: Array, trials: Array) -> Array:
    hits = np.floor(y)
    return np.select([hits < 0, hits < trials], [1.0, betainc(hits + 1, trials - hits, expit(eta))], 0.0)


def _binomial_moments(eta: Array, trials: Array | float = 1.0) -> NullMoments:
    hit, miss = 1 / (1 + np.exp(-eta)), 1 / (1 + np.exp(eta))
    variance, skew = trials * hit * miss, miss - hit
    dd = variance * (skew**2 + 2 * (trials - 1) * hit * miss)
    return NullMoments.of_one_predictor(dd, variance * skew, variance)


def _binary_moments(logpdf: Any, eta: Array) -> NullMoments:
    """Two variables of mean zero that depend on one binary y have E[a b] = -a(1) b(0)."""
    hit, miss = (logpdf(np.full((1, 1), y), Jet.variable(eta, 0)) for y in (1.0, 0.0))
    s1, s0 = hit.partials(1)[0,], miss.partials(1)[0,]
    d1, d0 = s1**2 + hit.partials(2)[0, 0], s0**2 + miss.partials(2)[0, 0]
    products = -d1 * d0, -d1 * s0, -s1 * s0
    # Where y is certain, they are 0 * inf.
    return NullMoments.of_one_predictor(*(np.where(np.isfinite(each), each, 0.0) for each in products))


def _guess_log_odds(y: Array, trials: Array) -> list[Array]:
    """However many trials, a row with only one outcome starts near the others, and not as if separated."""
    log_odds = np.log((y + 0.5) / (trials - y + 0.5))
    mixed = log_odds[(y > 0) & (y < trials)]
    return [np.clip(log_odds, mixed.min(initial=0) - 3, mixed.max(initial=0) + 3)]


def draw_binomial(rng: np.random.Generator, chance: Array, trials: Array) -> Array:
    if np.max(trials) > MOST_TRIALS:
        raise LimitError(f"At most {MOST_TRIALS:g} trials can be simulated. Resample the rows instead.")
    return rng.binomial(trials.astype(np.int64), chance)


def _binary(name: str, logpdf: Any, chance: Any, failure: float, success: float, **traits: Any) -> Family:
    """`failure` and `success` are the predictors to guess for each outcome."""
    traits["neighbours"] = {link: "a wrong link" for link in ("logit", "probit", "cloglog") if link != name}
    traits.setdefault("null_moments", functools.partial(_binary_moments, logpdf))
    return Family(
        name,
        logpdf,
        response="binary",
        simulate=lambda rng, eta: rng.random(eta.shape) < chance(eta),
        mean=chance,
        cdf=lambda y, eta: np.select([y < 0, y < 1], [0.0, np.exp(logpdf(np.zeros(1), eta))], 1.0),
        sf=lambda y, eta: np.select([y < 0, y < 1], [1.0, chance(eta)], 0.0),
        guess=lambda y: [failure + (success - failure) * y],
        discrete=True,
        traits=Traits(summary=f"The {name} of the chance of the event is eta", **traits),
    )


def for_shares(family: Family) -> Family:
    """The quasi-likelihood of Papke and Wooldridge (1996): each row is an event for its share of the time."""

    def logpdf(y: Array, eta: Any) -> Any:
        return y * family.logpdf(np.ones((1, 1)), eta) + (1 - y) * family.logpdf(np.zeros((1, 1)), eta)

    return replace(family, logpdf=logpdf, traits=Traits(ratios=family.traits.ratios))


LOGIT = _binary(
    "logit",
    logit_logpdf,
    expit,
    -2,
    2,
    derivatives=logit_derivatives,
    null_moments=_binomial_moments,
    ratios=("odds ratio",),
)
PROBIT = _binary("probit", probit_logpdf, ndtr, -1.3, 1.3)
CLOGLOG = _binary(
    "cloglog", cloglog_logpdf, lambda eta: -np.expm1(-np.exp(eta)), -1.8, 1, ratios=("hazard ratio",)
)


def with_trials(name: str, trials: Any = None) -> Family:
    """`trials` is a column or expression, or the number in every row."""
    if trials is None:
        raise SpecificationError(
            f"The {name} family needs trials, the column with each row's number of trials. "
            "For one trial per row, use the logit family."
        )
    family: Family = built_in(name)
    if not isinstance(trials, numbers.Real):
        return family
    if not (float(trials) >= 1 and float(trials).is_integer()):
        raise SpecificationError(f"trials must be a column, or a whole number from 1 up, not {trials:g}.")

    def fixed(owner: Any, *roles: str) -> dict[str, Any]:
        functions = {role: function for role in roles if (function := getattr(owner, role))}
        return {role: functools.partial(each, trials=np.float64(trials)) for role, each in functions.items()}

    limits = {
        parameter: Boundary(with_trials(limit.name, trials), at)
        for parameter, (limit, at) in family.traits.limits.items()
    }
    traits = replace(family.traits, limits=limits, **fixed(family.traits, "derivatives", "null_moments"))
    functions = fixed(family, "logpdf", "simulate", "mean", "cdf", "sf", "guess", "guess_auxiliary", "valid")
    return replace(family, columns=(), traits=traits, **functions)


BINOMIAL = Family(
    "binomial",
    binomial_logpdf,
    columns=("trials",),
    simulate=lambda rng, eta, trials: draw_binomial(rng, expit(eta), trials),
    mean=lambda eta, trials: trials * expit(eta),
    cdf=_binomial_cdf,
    sf=_binomial_sf,
    guess=_guess_log_odds,
    valid=lambda y, trials: is_count(y) & (y <= trials),
    support="a whole number of successes, from 0 to the number of trials",
    discrete=True,
    traits=Traits(
        summary="Log-odds eta in each trial",
        ratios=("odds ratio",),
        build=functools.partial(with_trials, "binomial"),
        derivatives=binomial_derivatives,
        null_moments=_binomial_moments,
        neighbours={"betabinomial": "overdispersion"},
    ),
)
