"""Shi's (2015) non-degenerate Vuong test, which holds its level whether or not the best fits coincide."""

import functools
import math

import numpy as np
from scipy.special import ndtri
lazy from scipy.stats.qmc import Sobol

from misspec.core.arrays import Array
from misspec.inference.calibration import (
    SHI_CRITICAL_MARGIN,
    SHI_DIMENSIONS,
    SHI_DRAWS,
    SHI_INFLATION_POWER,
    SHI_SIGMAS,
)
from misspec.inference.comparison.moments import Moments
from misspec.inference.comparison.results import ShiTest
from misspec.inference.covariance.degrees_of_freedom import shi_df
from misspec.inference.laws import critical_value, two_sided_pvalue


def shi_test(moments: Moments, overfitting: float, alpha: float) -> ShiTest:
    """`overfitting` is a small-sample estimate of the bias of `lr`, for the t test."""
    size = float(np.linalg.norm(moments.weights)) or 1.0
    numerators, denominators = _limit_law(moments.weights / size)
    place = min(math.ceil((1 - alpha) * SHI_DRAWS), SHI_DRAWS) - 1
    excess = numerators / (float(critical_value(1 - alpha)) + SHI_CRITICAL_MARGIN) ** 2 - denominators
    c = max(float(np.partition(excess, place)[:, place].max()), 0.0)

    lead = moments.lr - moments.weights.sum() / 2
    statistic = lead / math.sqrt(moments.variance + c * size**2)
    beyond = np.count_nonzero(numerators > statistic**2 * (denominators + c), axis=1).max()
    asymptotic = max(float(two_sided_pvalue(statistic)), max(int(beyond), 1) / SHI_DRAWS)

    # Shi's law covers fits that nearly coincide, and the t law few or skewed units. Both must reject.
    sign = math.copysign(1, lead)
    jackknifed_lead = max(sign * (moments.lr - overfitting), 0.0)
    inflation = moments.inflation**SHI_INFLATION_POWER
    t = jackknifed_lead / math.sqrt(moments.variance * inflation + c * size**2)
    adverse_skew = max(-sign * skew for skew in (0.0, *moments.skews))
    df = shi_df(moments.df, adverse_skew)
    pvalue = max(asymptotic, float(two_sided_pvalue(t, df)))
    return ShiTest(
        "Shi's test",
        float(statistic),
        pvalue,
        is_bound=pvalue == 1 / SHI_DRAWS,
        c=c,
        variance_df=df,
        asymptotic_pvalue=asymptotic,
    )


def _limit_law(weights: Array) -> tuple[Array, Array]:
    """Draws of the squared numerator and of the variance, for each sigma and weights of norm 1."""
    ordered = weights[np.argsort(-np.abs(weights), kind="stable")].astype(np.float32)
    ordered = ordered * math.copysign(1, ordered[0])  # so that swapping the models changes no draw
    large, small = ordered[: SHI_DIMENSIONS - 1], ordered[SHI_DIMENSIONS - 1 :]
    first, last, squares = _normal_draws()
    squares = squares[: len(large)]
    bias = (large @ squares - large.sum()) / 2 + math.sqrt(small @ small / 2) * last
    spread = large[1:] ** 2 @ squares[1:] + small @ small
    sigmas = np.array(SHI_SIGMAS, np.float32)[:, None]
    return (sigmas * first + bias) ** 2, (sigmas + large[0] * first) ** 2 + spread


@functools.cache
def _normal_draws() -> tuple[Array, Array, Array]:
    """The first and last coordinates of fixed quasi-random normal points, and the squares of them all.

    Single precision halves the time, and its rounding is far below the error of so many draws.
    """
    points = ndtri(Sobol(SHI_DIMENSIONS, rng=0).random(SHI_DRAWS).T.copy() + 2.0**-31).astype(np.float32)
    return points[0].copy(), points[-1].copy(), points**2
