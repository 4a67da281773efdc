"""The incidental-parameter bias: each effect's noise gives the other parameters' scores a mean of order 1/T.

If a row's effect is off by e, its score g moves by g' e + g'' e^2 / 2, where primes are derivatives in the
linear predictor. The error e covaries with the row's own slope s. So the mean is

    Cov(g', s) w v + E(g'') Var(e) / 2,

where w is the row's sampling weight and v is one over its level's summed curvature. Several factors add up.
See Hahn and Newey (2004), and Fernández-Val and Weidner (2016).
"""

from dataclasses import replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.terms import weighted
from misspec.core.tolerances import FULL_LEVERAGE
from misspec.models.absorbed.profile import Panel, Point
from misspec.models.absorbed.projection import Projection


def score_bias(panel: Panel, point: Point, is_binary: bool) -> Array:
    """The mean of each row's derivative in the linear predictor and each auxiliary one: shape (1 + a, n)."""
    family, block = panel.family, panel.block
    density = point.density(family, block, 3)
    projection, weights = panel.projection(density), 1.0 if block.weights is None else block.weights
    if is_binary:
        squares, covariances, thirds = _expected(panel, point)
    else:
        terms = point.following(density)
        slope, second, third = terms.slopes[0][0], terms.derivative(2), terms.derivative(3)
        # A fitted effect shrinks the slopes of its own rows.
        left = 1 - projection.leverages(block.counts)
        unshrunk = slope / np.where(left > FULL_LEVERAGE, left, np.inf)
        keys = range(len(terms.stored))
        squares, covariances = slope * unshrunk, np.array([unshrunk * second[0, j][0] for j in keys])
        thirds = np.array([np.broadcast_to(third.get((0, 0, j), 0.0), (1, len(block)))[0] for j in keys])
    inverse, variance = np.zeros((2, len(block)))
    for dummies in projection.dummies:
        own = dummies.entries**2
        inverse += own
        variance += (
            own * dummies.grouping.tally(own * squares * weights * panel.weights)[dummies.grouping.codes]
        )
    return covariances * (weights * inverse) + thirds * variance / 2


def least_squares_bias(panel: Panel, projection: Projection, n_effects: int) -> Array:
    """The same for a normal regression, where it is exact: each effect takes one row from sigma."""
    leverages = projection.leverages(counts := panel.block.counts)
    leverages *= -n_effects / weighted(leverages, counts).sum()
    return np.stack([np.zeros(len(leverages)), leverages])


def _expected(panel: Panel, point: Point) -> tuple[Array, Array, Array]:
    """E(s s), E(s s') and E(s''), over the two outcomes. They are far less noisy than the rows' own."""
    moments = np.zeros((3, len(panel.block)))
    for outcome in (0.0, 1.0):
        columns = {**panel.block.columns, "y": np.full(len(panel.block), outcome)}
        density = point.density(panel.family, replace(panel.block, columns=columns), 3)
        slope, chance = density.slopes[0], np.exp(density.loglik)
        each = np.vstack([slope * slope, slope * density.derivative(2)[0, 0], density.derivative(3)[0, 0, 0]])
        moments += np.where(chance > 0, chance * each, 0.0)
    return moments[0], moments[1:2], moments[2:]
