"""Shi's (2015) non-degenerate Vuong test, which holds its level whether or not the best fits coincide."""

import functools
import math

import numpy as np
from scipy.special import ndtri

from misspec.core.arrays import Array
from misspec.inference.comparison.moments import Moments
from misspec.inference.comparison.results import ShiTest
from misspec.inference.laws import critical_value, two_sided_pvalue

DRAWS = 2**14
DIMENSIONS = 48
"""The largest weights get a normal draw each. The rest share the last one."""
SIGMAS = np.array([0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 2.5, 3, 4, 5], np.float32)[:, None]
"""How far apart the best fits may be. The test is calibrated for the worst of these."""
MARGIN = 0.1
"""How far the critical value may be above the normal one."""
ABSORBED = 0.02
"""That margin covers a variance with 50 degrees of freedom, so only noise beyond 1 / 50 counts."""


def shi_test(moments: Moments, alpha: float) -> ShiTest:
    size = float(np.linalg.norm(moments.weights)) or 1.0
    numerators, denominators = _limit_law(moments.weights / size)
    place = min(math.ceil((1 - alpha) * DRAWS), DRAWS) - 1
    excess = numerators / (float(critical_value(1 - alpha)) + MARGIN) ** 2 - denominators
    c = max(float(np.partition(excess, place)[:, place].max()), 0.0)

    lead = moments.lr - moments.weights.sum() / 2
    statistic, guarded = (
        lead / math.sqrt(moments.variance * by + c * size**2) for by in (1, moments.inflation)
    )
    squares = numerators / (denominators + c)

    def pvalue_of(statistic: float, df: float) -> float:
        """With few units the statistic is like t, so it is put on the normal scale by its tail area."""
        tail = float(two_sided_pvalue(statistic, df))
        beyond = np.count_nonzero(squares > float(ndtri(tail / 2)) ** 2, axis=1).max()
        return max(tail, max(int(beyond), 1) / DRAWS)

    df = min(moments.df, 1 / (moments.noise - ABSORBED) if moments.noise > ABSORBED else math.inf)
    asymptotic = pvalue_of(statistic, math.inf)
    pvalue = asymptotic if math.isinf(df) else pvalue_of(guarded, df)
    return ShiTest(
        "Shi's test",
        float(statistic),
        pvalue,
        is_bound=pvalue == 1 / DRAWS,
        c=c,
        variance_df=df,
        asymptotic_pvalue=asymptotic,
    )


def _limit_law(weights: Array) -> tuple[Array, Array]:
    """Draws of the squared numerator and of the variance, for each sigma and weights of norm 1."""
    ordered = weights[np.argsort(-np.abs(weights), kind="stable")].astype(np.float32)
    ordered = ordered * math.copysign(1, ordered[0])  # so that swapping the models changes no draw
    large, small = ordered[: DIMENSIONS - 1], ordered[DIMENSIONS - 1 :]
    first, last, squares = _normal_draws()
    squares = squares[: len(large)]
    bias = (large @ squares - large.sum()) / 2 + math.sqrt(small @ small / 2) * last
    spread = large[1:] ** 2 @ squares[1:] + small @ small
    return (SIGMAS * first + bias) ** 2, (SIGMAS + large[0] * first) ** 2 + spread


@functools.cache
def _normal_draws() -> tuple[Array, Array, Array]:
    """The first and last coordinates of fixed quasi-random normal points, and the squares of them all.

    Single precision halves the time, and its rounding is far below the error of so many draws.
    """
    from scipy.stats.qmc import Sobol

    points = ndtri(Sobol(DIMENSIONS, rng=0).random(DRAWS).T.copy() + 2.0**-31).astype(np.float32)
    return points[0].copy(), points[-1].copy(), points**2
