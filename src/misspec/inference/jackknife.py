"""The default covariance: the sum of d d', where d = (nA - H)^-1 g is one Newton step of leaving a unit out.

The eigenvalues of (nA)^-1 H are the unit's leverages h, and the step inflates its score by 1 / (1 - h).
"""

import numpy as np

from misspec.arrays import Array
from misspec.data.blocks import Block
from misspec.estimation.estimate import Estimate
from misspec.estimation.units import Units, total_over_units
from misspec.models.products import gram
from misspec.models.terms import inflate

MOST_CELLS = 2**21
ALONE = 1e-8
"""Within this of leverage 1, the unit is all that informs a direction."""
MOST_NONCONCAVE_LEVERAGE = 0.8
"""Where the likelihood is not concave, one step can overshoot without limit. This caps the inflation at 5."""
LOW_RANK_FROM = 48


def jackknife(estimate: Estimate) -> tuple[Array, Array]:
    """The sum of d d', and the part of (nA)^-1 that lies in directions resting on a single unit."""
    model, sample, inverse = estimate.model, estimate.sample, estimate.inverse_hessian
    theta, k = estimate.theta[None], len(estimate.theta)
    root = estimate.inverse_root
    most_units = max(MOST_CELLS // k**2, 1)

    def light_sum(inflated: Array, settled: Array, counts: Array | None) -> Array:
        inflated[:, ~settled] = 0
        return gram(inflated, counts)

    def of_rows(block: Block) -> tuple[Array, Array | float]:
        terms = model.evaluate(theta, block)
        inflated, settled = terms.inflated_scores(inverse, block.weights)
        light, heavy = light_sum(inflated, settled, block.counts), np.zeros(1)
        unsettled = np.flatnonzero(~settled)
        for start in range(0, len(unsettled), most_units):
            rows = unsettled[start : start + most_units]
            scores = terms.scores[0][:, rows] * (1 if block.weights is None else block.weights[rows])
            counts = None if block.counts is None else block.counts[rows]
            heavy = heavy + _exact_steps(scores, terms.hessians(block.weights, rows, rows + 1), root, counts)
        return light, heavy

    def measure(block: Block, units: Units) -> tuple[Array, Array]:
        terms = model.evaluate(theta, block)
        hessians = terms.hessians(units.weights, units.starts, units.ends)
        return units.sum(terms.scores[0]), np.moveaxis(hessians, 0, -1)

    def of_clusters(scores: Array, hessians: Array, counts: Array | None) -> tuple[Array, Array | float]:
        hessians = np.moveaxis(hessians, -1, 0)
        inflated, settled = inflate(scores, hessians, inverse)
        heavy = 0.0 if settled.all() else _exact_steps(scores[:, ~settled], hessians[~settled], root, None)
        return light_sum(inflated.copy(), settled, None), heavy

    if sample.cluster_sizes is None:
        light, heavy = sample.total(of_rows, model.block_rows)
    else:
        small_cluster = np.quantile(sample.cluster_sizes[sample.cluster_sizes > 0], 0.1)
        block_rows = min(model.block_rows, int(most_units * small_cluster))
        light, heavy = total_over_units(sample, measure, of_clusters, block_rows)
    steps, alone = np.broadcast_to(heavy, (2, k, k))
    return inverse @ light @ inverse + root @ steps @ root.T, root @ alone @ root.T


def _exact_steps(scores: Array, hessians: Array, root: Array, counts: Array | None) -> Array:
    """In the basis where nA is the identity, the sums of d d' and of the projections on lone directions."""
    leverages, vectors = _leverages(hessians, root)
    alone = np.abs(1 - leverages) < ALONE
    concave = (leverages[:, :1] > -ALONE) & (leverages[:, -1:] < 1 + ALONE)
    capped = np.where(concave, leverages, np.minimum(leverages, MOST_NONCONCAVE_LEVERAGE))
    gain = np.where(alone, -1.0, capped / (1 - capped))
    whitened = scores.T @ root
    along = gain * (whitened[:, None] @ vectors)[:, 0]
    steps = whitened + (vectors @ along[..., None])[..., 0]
    return np.stack([gram(steps.T, counts), gram(vectors.swapaxes(1, 2)[alone].T)])


def _leverages(hessians: Array, root: Array) -> tuple[Array, Array]:
    """The eigenpairs of root' H root. In a wide model, only the few directions a unit touches."""
    k, rank = len(root), 8
    while k >= LOW_RANK_FROM and rank < k / 2:
        probes = root @ np.random.default_rng(0).standard_normal((k, rank))
        span = np.linalg.qr(root.T @ (hessians @ probes))[0]
        lifted = root @ span
        values, vectors = np.linalg.eigh(lifted.swapaxes(1, 2) @ hessians @ lifted)
        if (np.abs(values).min(axis=1) < 1e-13).all():
            return values, span @ vectors
        rank *= 2
    return np.linalg.eigh(root.T @ hessians @ root)
