"""A response with long tails on both sides, whose outliers have little pull on the fit."""

from typing import Any

import numpy as np
from scipy.special import stdtr

from misspec.core.arrays import Array
from misspec.errors import InferenceError
from misspec.models.families.continuous import GAUSSIAN, TINY
from misspec.models.families.family import Boundary, Family, Traits
from misspec.models.families.special import LOG_ROOT_2PI, exp, log1p, log1p_exp, stirling_error

__all__ = ["STUDENT_T"]

START_DF = 5.0
"""Where the search for the degrees of freedom begins."""
FENCE = 3.0
"""For the start, responses are drawn in to this many interquartile ranges beyond the quartiles."""


def student_logpdf(y: Array, centre: Any, log_sigma: Any, log_df: Any) -> Any:
    """This form tends smoothly to the gaussian as the degrees of freedom grow."""
    log_half, growth = log_df - np.log(2), log1p_exp(-log_df)
    errors = stirling_error(log_half + growth) - stirling_error(log_half)
    constant = exp(log_half) * growth - 0.5 + errors - LOG_ROOT_2PI
    scaled = (centre - y) * exp(-0.5 * log_df - log_sigma)
    return (constant - log_sigma) - (exp(log_half) + 0.5) * log1p(scaled * scaled)


def _simulate(rng: np.random.Generator, centre: Array, log_sigma: Array, log_df: Array) -> Array:
    half = np.exp(log_df) / 2
    precision = np.maximum(rng.standard_gamma(half) / half, TINY)
    return centre + np.exp(log_sigma) * rng.standard_normal(centre.shape) / np.sqrt(precision)


def _guess_centre(y: Array) -> list[Array]:
    low, high = np.quantile(y, [0.25, 0.75])
    reach = FENCE * (high - low) or np.inf
    return [np.clip(y, low - reach, high + reach)]


def _guess_spread(y: Array, centre: Array) -> list[float]:
    distance = np.abs(y - centre)
    return [np.log(1.4 * np.median(distance) or distance.mean() or 1.0), np.log(START_DF)]


def _require_mean(centre: Array, log_sigma: Array, log_df: Array) -> None:
    if (log_df <= 0).any():
        raise InferenceError(
            "A student_t response has no mean where its degrees of freedom are 1 or less, and here they fall "
            f"to {np.exp(log_df.min()):.3g}. Read the coefficients as effects on the median."
        )


STUDENT_T = Family(
    "student_t",
    student_logpdf,
    auxiliary=("log_sigma", "log_df"),
    simulate=_simulate,
    mean=lambda centre, log_sigma, log_df: np.where(log_df > 0, centre, np.nan),
    cdf=lambda y, centre, log_sigma, log_df: stdtr(np.exp(log_df), (y - centre) * np.exp(-log_sigma)),
    sf=lambda y, centre, log_sigma, log_df: stdtr(np.exp(log_df), (centre - y) * np.exp(-log_sigma)),
    guess=_guess_centre,
    guess_auxiliary=_guess_spread,
    traits=Traits(
        summary="Eta plus sigma times a t variable",
        note="Sigma is the scale of the t law, and is less than the standard deviation.",
        advice="Sigma goes to 0 if many responses are tied, as at zero. Choose a family that allows for "
        "the ties, such as tobit or one for counts.",
        limits={"log_df": Boundary(GAUSSIAN, at=np.inf)},
        require_mean=_require_mean,
        resists_outliers=True,
        neighbours=dict.fromkeys(("lognormal", "loglogistic"), "skewness"),
    ),
)
