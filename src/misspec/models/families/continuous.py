"""Families for a response on a continuous scale."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import betainc, betaincc, expit, gammainc, gammaincc, logit, ndtr

from misspec.core.arrays import Array
from misspec.models.families.diagnostics import NullMoments
from misspec.models.families.family import Family, Traits
from misspec.models.families.special import LOG_ROOT_2PI, exp, exp_remainder, log1p_exp, stirling_error
from misspec.models.index_terms import Partials

__all__ = ["BETA", "GAMMA", "GAUSSIAN"]

TINY = np.finfo(float).tiny
"""Stands in for a draw that underflows to zero."""


def gaussian_logpdf(y: Array, mean: Any, log_sigma: Any) -> Any:
    z = (mean - y) * exp(-log_sigma)
    return -0.5 * (z * z) - (log_sigma + LOG_ROOT_2PI)


def gaussian_derivatives(y: Array, mean: Array, log_sigma: Array) -> Iterator[Partials]:
    precision = np.exp(-2 * log_sigma)
    residual = y - mean
    slope = residual * precision
    square = residual * slope
    yield {(0,): slope, (1,): square - 1}
    yield {(0, 0): -precision, (0, 1): -2 * slope, (1, 1): -2 * square}
    yield {(0, 0, 1): 2 * precision, (0, 1, 1): 4 * slope, (1, 1, 1): 4 * square}


def _gaussian_moments(mean: Array, log_sigma: Array) -> NullMoments:
    """In Hermite polynomials of the residual, d is He2 / sigma^2, He3 / sigma and He4 + 2 He2."""
    precision = np.exp(-2 * log_sigma)
    one, variance, skew, tails = np.ones_like(precision), (0, 0), (0, 1), (1, 1)
    dd = {
        (variance, variance): 2 * precision**2,
        (variance, tails): 4 * precision,
        (skew, skew): 6 * precision,
        (tails, tails): 32 * one,
    }
    return NullMoments(dd, {(variance, 1): 2 * precision, (tails, 1): 4 * one}, [precision, 2 * one])


def gamma_logpdf(y: Array, eta: Any, log_shape: Any) -> Any:
    log_y = np.log(y)
    constant = 0.5 * log_shape - stirling_error(log_shape) - LOG_ROOT_2PI
    return constant - log_y + -exp(log_shape) * exp_remainder(log_y - eta)


def beta_logpdf(y: Array, eta: Any, log_precision: Any) -> Any:
    """The mean is expit(eta), and the two shapes add up to the precision."""
    log_y, log_rest = np.log(y), np.log1p(-y)

    def side(log_share: Any, log_observed: Array) -> Any:
        log_shape = log_share + log_precision
        misfit = exp(log_shape) * (log_share - log_observed)
        return 0.5 * log_share - misfit - stirling_error(log_shape)

    constant = 0.5 * log_precision + stirling_error(log_precision) - LOG_ROOT_2PI
    return side(-log1p_exp(-eta), log_y) + side(-log1p_exp(eta), log_rest) + constant - (log_y + log_rest)


def gaussian_cdf(y: Array, mean: Array, log_sigma: Array) -> Array:
    return ndtr((y - mean) * np.exp(-log_sigma))


def gaussian_sf(y: Array, mean: Array, log_sigma: Array) -> Array:
    return gaussian_cdf(-y, -mean, log_sigma)


def _gamma_sf(y: Array, eta: Array, log_shape: Array) -> Array:
    return gammaincc(np.exp(log_shape), np.maximum(y, 0) * np.exp(log_shape - eta))


def _gamma_cdf(y: Array, eta: Array, log_shape: Array) -> Array:
    return gammainc(np.exp(log_shape), np.maximum(y, 0) * np.exp(log_shape - eta))


def _beta_cdf(y: Array, eta: Array, log_precision: Array) -> Array:
    return betainc(*beta_shapes(eta, log_precision), np.clip(y, 0, 1))


def _beta_sf(y: Array, eta: Array, log_precision: Array) -> Array:
    return betaincc(*beta_shapes(eta, log_precision), np.clip(y, 0, 1))


def beta_shapes(eta: Array, log_precision: Array) -> tuple[Array, Array]:
    precision = np.exp(log_precision)
    return np.maximum(expit(eta) * precision, TINY), np.maximum(expit(-eta) * precision, TINY)


def _simulate_gamma(rng: np.random.Generator, eta: Array, log_shape: Array) -> Array:
    return np.maximum(rng.gamma(np.exp(log_shape), np.exp(eta - log_shape)), TINY)


def _simulate_beta(rng: np.random.Generator, eta: Array, log_precision: Array) -> Array:
    """Draws that would round to 0 or 1 are kept just inside."""
    return np.clip(rng.beta(*beta_shapes(eta, log_precision)), TINY, np.nextafter(1, 0))


def guess_log_sigma(y: Array, mean: Array) -> list[float]:
    return [0.5 * np.log(np.mean((y - mean) ** 2) or 1.0)]


def _guess_log_precision(y: Array, eta: Array) -> list[float]:
    mean = expit(eta)
    return [np.log(max(np.mean(mean * (1 - mean)) / (np.mean((y - mean) ** 2) or 1.0) - 1, 0.5))]


GAUSSIAN = Family(
    "gaussian",
    gaussian_logpdf,
    auxiliary=("log_sigma",),
    simulate=lambda rng, mean, log_sigma: mean + np.exp(log_sigma) * rng.standard_normal(mean.shape),
    mean=lambda mean, log_sigma: mean,
    cdf=gaussian_cdf,
    sf=gaussian_sf,
    guess=lambda y: [y],
    guess_auxiliary=guess_log_sigma,
    traits=Traits(
        summary="Mean eta",
        derivatives=gaussian_derivatives,
        null_moments=_gaussian_moments,
        neighbours={
            "student_t": "heavy tails or outliers",
            **dict.fromkeys(("lognormal", "gamma"), "skewness, with a spread that grows with the mean"),
            "beta": "a response that is held between 0 and 1",
            "negbin": "a response that is a count",
        },
        least_squares=True,
    ),
)

GAMMA = Family(
    "gamma",
    gamma_logpdf,
    auxiliary=("log_shape",),
    simulate=_simulate_gamma,
    mean=lambda eta, log_shape: np.exp(eta),
    cdf=_gamma_cdf,
    sf=_gamma_sf,
    guess=lambda y: [np.log(y) + min(np.var(np.log(y)) / 4, np.log(y.mean()) - np.log(y).mean())],
    guess_auxiliary=lambda y, eta: [-np.log(2 * np.mean(exp_remainder(np.log(y) - eta)) or 1.0)],
    valid=lambda y: y > 0,
    support="above zero (the poisson family also fits a log link, and allows zeros)",
    traits=Traits(
        summary="Mean exp(eta), variance mean² / shape",
        ratios=("ratio of means",),
        neighbours=dict.fromkeys(
            ("lognormal", "weibull", "loglogistic", "gaussian"), "the shape of the distribution"
        ),
    ),
)

BETA = Family(
    "beta",
    beta_logpdf,
    auxiliary=("log_precision",),
    simulate=_simulate_beta,
    mean=lambda eta, log_precision: expit(eta),
    cdf=_beta_cdf,
    sf=_beta_sf,
    guess=lambda y: [logit(y + 0.1 * (y.mean() - y))],
    guess_auxiliary=_guess_log_precision,
    valid=lambda y: (y > 0) & (y < 1),
    support="strictly between 0 and 1",
    traits=Traits(
        summary="Mean expit(eta), variance mean (1 - mean) / (1 + precision)", ratios=("odds ratio",)
    ),
)
