"""The default covariance: the sum of d d', where d = (nA - H)^-1 g is one Newton step of leaving a unit out.

The eigenvalues of (nA)^-1 H are the unit's leverages h, and the step inflates its score by 1 / (1 - h).
"""

from typing import NamedTuple

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.matrices import has_cancelled
from misspec.core.products import gram
from misspec.core.terms import inflate, leverages_of
from misspec.core.tolerances import FULL_LEVERAGE
from misspec.core.units import Units, total_over_units
from misspec.estimation.estimate import Estimate
from misspec.inference.calibration import HIGH_LEVERAGE, MOST_NONCONCAVE_LEVERAGE

UNIT_HESSIAN_CELLS = 2**21
"""How many entries of the units' own Hessians to hold at once, so that they fit in the cache."""


class Jackknife(NamedTuple):
    matrix: Array
    """The sum of d d'."""
    alone: Array | None
    """The part of (nA)^-1 that lies in directions resting on a single unit, if there are any."""
    has_high_leverage: bool


def jackknife(estimate: Estimate, one_by_one: bool = False) -> Jackknife:
    """Units of low leverage are summed before the Hessian is undone, unless that loses their digits."""
    model, sample, inverse = estimate.model, estimate.sample, estimate.inverse_hessian
    root, k = estimate.inverse_root, len(estimate.theta)
    _ = estimate.scales  # found here, since a worker is not sent the rows

    def of_rows(block: Block) -> tuple[Array, Array | float, int]:
        terms = estimate.leave_out_terms(block)
        light, leverage = terms.inflated_outer(inverse, block.weights, block.counts)
        exact: Array | float = 0.0
        if len(rows := np.flatnonzero(np.isinf(leverage) | one_by_one)):
            scores = terms.scores[0][:, rows] * (1 if block.weights is None else block.weights[rows])
            counts = None if block.counts is None else block.counts[rows]
            exact = _exact_steps(scores.T @ root, *terms.leverages(root, block.weights, rows), counts)
        return light, exact, int(np.count_nonzero(leverage > HIGH_LEVERAGE))

    def measure(block: Block, units: Units) -> tuple[Array, Array]:
        terms = estimate.leave_out_terms(block)
        hessians = terms.hessians(units.weights, units.starts, units.ends)
        return units.sum(terms.scores[0]), np.moveaxis(hessians, 0, -1)

    def of_clusters(scores: Array, hessians: Array, counts: Array | None) -> tuple[Array, Array | float, int]:
        hessians = np.moveaxis(hessians, -1, 0)
        light, leverage = inflate(scores, hessians, inverse, None)
        exact: Array | float = 0.0
        if len(units := np.flatnonzero(np.isinf(leverage) | one_by_one)):
            exact = _exact_steps(scores[:, units].T @ root, *leverages_of(hessians[units], root), None)
        return light, exact, int(np.count_nonzero(leverage > HIGH_LEVERAGE))

    if sample.sampling.clusters:
        light, exact, n_heavy = total_over_units(sample, measure, of_clusters, cluster_block_rows(estimate))
    else:
        light, exact, n_heavy = sample.total(of_rows, model.hints.block_rows)
    steps, alone = np.broadcast_to(exact, (2, k, k))
    matrix = root @ steps @ root.T
    if not one_by_one:
        matrix += inverse @ light @ inverse
        if has_cancelled(matrix, inverse, light):
            return jackknife(estimate, one_by_one=True)
    return Jackknife(matrix, root @ alone @ root.T if alone.any() else None, n_heavy > 0)


def cluster_block_rows(estimate: Estimate) -> int:
    """Few enough rows that a Hessian for each cluster of a block fits in the cache."""
    sizes = estimate.sample.cluster_sizes
    assert sizes is not None
    most_units = max(UNIT_HESSIAN_CELLS // len(estimate.theta) ** 2, 1)
    return min(estimate.model.hints.block_rows, int(most_units * np.quantile(sizes[sizes > 0], 0.1)))


def gains(leverages: Array) -> Array:
    """How much leaving a unit out adds to its pull in each direction."""
    return leverages / (1 - leverages)


def _exact_steps(scores: Array, leverages: Array, vectors: Array, counts: Array | None) -> Array:
    """In the basis where nA is the identity, the sums of d d' and of the projections on lone directions."""
    alone = np.abs(1 - leverages) < FULL_LEVERAGE
    concave = (leverages[:, :1] > -FULL_LEVERAGE) & (leverages[:, -1:] < 1 + FULL_LEVERAGE)
    capped = np.where(concave, leverages, np.minimum(leverages, MOST_NONCONCAVE_LEVERAGE))
    along = np.where(alone, -1.0, gains(capped)) * (scores[:, None] @ vectors)[:, 0]
    steps = scores + (vectors @ along[..., None])[..., 0]
    return np.stack([gram(steps.T, counts), gram(vectors.swapaxes(1, 2)[alone].T)])
