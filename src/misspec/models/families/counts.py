"""Families for counts, with a log link."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.special import betainc, betaincc, expit, gammaln, pdtr, pdtrc

from misspec.core.arrays import Array
from misspec.models.families.columns import is_count
from misspec.models.families.diagnostics import NullMoments
from misspec.models.families.family import Boundary, Family, Traits
from misspec.models.families.jets import Jet, value_of, where
from misspec.models.families.special import LOG_ROOT_2PI, exp, exp_remainder, log1p_exp, stirling_error
from misspec.models.index_terms import Partials

__all__ = ["NEGBIN", "POISSON"]

LARGE_COUNT = 1e5
"""From here on the usual terms of a log-probability cancel, and Loader's saddle-point form takes over."""
NORMAL_FROM = 1e12
"""NumPy's Poisson draws lose their digits at larger means, and then fail. The normal law is as good there."""


def poisson_logpdf(y: Array, eta: Any) -> Any:
    if y.max() < LARGE_COUNT:
        return y * eta - exp(eta) - log_factorial(y)
    log_y = np.log(np.where(y > 0, y, 1.0))
    return where(y > 0, _log_peak(log_y) - y * exp_remainder(eta - log_y), -exp(eta))


def _log_peak(log_y: Array) -> Array:
    """The log of the Poisson probability of y at a mean of y."""
    return -0.5 * log_y - LOG_ROOT_2PI - stirling_error(log_y)


def poisson_derivatives(y: Array, eta: Array) -> Iterator[Partials]:
    minus_mean = -np.exp(eta)
    yield {(0,): y + minus_mean}
    yield {(0, 0): minus_mean}
    yield {(0, 0, 0): minus_mean}


def _poisson_moments(eta: Array) -> NullMoments:
    mean = np.exp(eta)
    return NullMoments.of_one_predictor(mean + 2 * mean**2, mean, mean)


def poisson_log_zero(eta: Any) -> Any:
    return -exp(eta)


def negbin_logpdf(y: Array, eta: Any, log_alpha: Any) -> Any:
    """NB2, with variance mu + alpha mu^2. This form tends smoothly to the Poisson as alpha goes to 0."""
    if y.max() >= LARGE_COUNT:
        return _negbin_saddle_point(y, eta, log_alpha)
    return by_count(_log_ways, y, log_alpha) + y * eta - (exp(-log_alpha) + y) * log1p_exp(eta + log_alpha)


def _negbin_saddle_point(y: Array, eta: Any, log_alpha: Any) -> Any:
    """The log-probability at a mean of y, less half the deviance."""
    log_y = np.log(np.where(y > 0, y, 1.0))
    growth = log1p_exp(log_alpha + log_y)
    peak = _log_peak(log_y) - 0.5 * growth + stirling_error(growth - log_alpha) - stirling_error(-log_alpha)
    shift = growth - log1p_exp(log_alpha + eta)
    misfit = exp(-log_alpha) * exp_remainder(shift) + y * exp_remainder(shift + (eta - log_y))
    return where(y > 0, peak - misfit, negbin_log_zero(eta, log_alpha))


def negbin_log_zero(eta: Any, log_alpha: Any) -> Any:
    return -exp(-log_alpha) * log1p_exp(eta + log_alpha)


def _log_ways(y: Array, log_alpha: Any) -> Any:
    """log of Gamma(size + y) / (Gamma(size) size^y y!) for size = 1 / alpha, which may be large."""
    with np.errstate(divide="ignore"):
        growth = log1p_exp(log_alpha + np.log(y))
    errors = stirling_error(growth - log_alpha) - stirling_error(-log_alpha)
    return (exp(-log_alpha) + (y - 0.5)) * growth + errors - (y + gammaln(y + 1))


def log_factorial(y: Array) -> Array:
    return by_count(lambda count: gammaln(count + 1), y)


def by_count(function: Callable[..., Any], y: Array, *shared: Any) -> Any:
    """`function(y, *shared)`, from a table if the counts are few and `shared` is alike in all rows."""
    if np.ndim(y) != 2 or any(np.shape(value_of(value))[1:] != (1,) for value in shared):
        return function(y, *shared)
    largest = y.max()
    if largest > y.shape[1] / 2 or ((counts := y.astype(np.intp)) != y).any():
        return function(y, *shared)
    table = function(np.arange(largest + 1)[None], *shared)
    n_tables, width = value_of(table).shape
    places = counts if n_tables == 1 else counts + width * np.arange(n_tables)[:, None]
    return table.mapped(lambda values: values.take(places)) if isinstance(table, Jet) else table.take(places)


def _poisson_cdf(y: Array, eta: Array) -> Array:
    return np.where(y < 0, 0.0, pdtr(y, np.exp(eta)))


def _poisson_sf(y: Array, eta: Array) -> Array:
    return np.where(y < 0, 1.0, pdtrc(y, np.exp(eta)))


def _negbin_sf(y: Array, eta: Array, log_alpha: Array) -> Array:
    return np.where(y < 0, 1.0, betainc(np.floor(y) + 1, np.exp(-log_alpha), expit(eta + log_alpha)))


def _negbin_cdf(y: Array, eta: Array, log_alpha: Array) -> Array:
    """As an upper tail, it keeps its digits while alpha goes to 0."""
    return np.where(y < 0, 0.0, betaincc(np.floor(y) + 1, np.exp(-log_alpha), expit(eta + log_alpha)))


def _guess_log_mean(y: Array) -> list[Array]:
    return [np.log((y + (y.mean() or 1.0)) / 2)]


def _guess_log_alpha(y: Array, eta: Array) -> list[float]:
    mean = np.exp(eta)
    return [np.log(np.clip(np.mean((y - mean) ** 2 - y) / np.mean(mean**2), 0.05, 5))]


def draw_poisson(rng: np.random.Generator, mean: Array) -> Array:
    if (is_small := mean < NORMAL_FROM).all():
        return rng.poisson(mean)
    normal = np.round(mean + np.sqrt(mean) * rng.standard_normal(mean.shape))
    return np.where(is_small, rng.poisson(np.where(is_small, mean, 0.0)), normal)


def simulate_negbin(rng: np.random.Generator, eta: Array, log_alpha: Array) -> Array:
    return draw_poisson(rng, rng.gamma(np.exp(-log_alpha), np.exp(eta + log_alpha)))


def positive_poisson(rng: np.random.Generator, eta: Array) -> Array:
    """Counts of at least 1: a first arrival within the interval, and then the arrivals in what is left."""
    mean = np.exp(eta)
    used = -np.log1p(rng.random(eta.shape) * np.expm1(-mean))
    return 1 + draw_poisson(rng, np.maximum(mean - used, 0))


def positive_negbin(rng: np.random.Generator, eta: Array, log_alpha: Array) -> Array:
    """As `positive_poisson`, with the gamma law of the rate updated by the first arrival."""
    alpha, scale = np.exp(log_alpha), np.exp(eta + log_alpha)
    used = np.expm1(-alpha * np.log1p(rng.random(eta.shape) * np.expm1(negbin_log_zero(eta, log_alpha))))
    return 1 + draw_poisson(rng, rng.gamma(1 / alpha + 1, np.maximum(scale - used, 0) / (1 + used)))


POISSON = Family(
    "poisson",
    poisson_logpdf,
    simulate=lambda rng, eta: draw_poisson(rng, np.exp(eta)),
    mean=np.exp,
    cdf=_poisson_cdf,
    sf=_poisson_sf,
    guess=_guess_log_mean,
    valid=lambda y: y >= 0,
    support="zero or more",
    discrete=True,
    traits=Traits(
        summary="Mean exp(eta)",
        ratios=("rate ratio",),
        derivatives=poisson_derivatives,
        null_moments=_poisson_moments,
        neighbours={
            "negbin": "overdispersion",
            "zip": "extra zeros",
            "hurdle_poisson": "too many or too few zeros",
            "binomial": "underdispersion",
        },
    ),
)

NEGBIN = Family(
    "negbin",
    negbin_logpdf,
    auxiliary=("log_alpha",),
    simulate=simulate_negbin,
    mean=lambda eta, log_alpha: np.exp(eta),
    cdf=_negbin_cdf,
    sf=_negbin_sf,
    guess=_guess_log_mean,
    guess_auxiliary=_guess_log_alpha,
    valid=is_count,
    support="a whole number, zero or more (the poisson family also fits other amounts)",
    discrete=True,
    traits=Traits(
        summary="Mean exp(eta), variance mean + alpha mean²",
        ratios=("rate ratio",),
        limits={"log_alpha": Boundary(POISSON)},
        neighbours={"zinb": "extra zeros", "hurdle_negbin": "too many or too few zeros"},
    ),
)
