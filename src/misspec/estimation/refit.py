"""Refit a batch of resampled or simulated data sets at once, starting from the full fit."""

from dataclasses import dataclass

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.matrices import is_invertible, scaled_inverse
from misspec.core.sample import Sample
from misspec.core.terms import Terms
from misspec.core.tolerances import LEAST_REFIT_CURVATURE, RECOMPUTED_ROUNDING, REFIT_PRECISION
from misspec.estimation.estimate import Estimate
from misspec.estimation.gradient_steps import gradient_steps
from misspec.estimation.newton import Status, maximise
from misspec.estimation.sums import total_gradient, total_terms


@dataclass(frozen=True, eq=False)
class Refits:
    theta: Array
    """Shape (R, k). Rows that failed hold the full fit's estimate, so that they are safe to evaluate."""
    converged: Array
    """Which data sets have an interior, identified maximum."""


def refit(estimate: Estimate, batch: Sample, size: int) -> Refits:
    """Maximise the likelihood on each of the `size` data sets in `batch`.

    Most need only gradients and one Hessian each. The few that do not close in fast get the full search.
    """
    with np.errstate(all="ignore"):
        theta, converged = _chord_steps(estimate, batch, size)
        if len(rest := np.flatnonzero(~converged)):
            start = np.tile(estimate.theta, (len(rest), 1))
            ascent = maximise(estimate.model, batch, start, rest)
            theta[rest] = ascent.theta
            is_curved = _well_curved(estimate, ascent.sums.hessian)
            converged[rest] = (ascent.status == Status.CONVERGED) & is_curved
    return Refits(np.where(converged[:, None], theta, estimate.theta), converged)


def _chord_steps(estimate: Estimate, batch: Sample, size: int) -> tuple[Array, Array]:
    """One step with the full fit's Hessian, and the rest with each data set's own Hessian at that point."""
    model = estimate.model

    def with_hessian(terms: Terms, block: Block) -> tuple[Array, Array]:
        return terms.gradient(block.multiplier), terms.hessian(block.multiplier)

    theta = estimate.theta + total_gradient(model, batch, estimate.theta[None]) @ estimate.inverse_hessian
    gradient, hessian = total_terms(model, batch, theta, with_hessian)
    curved = np.flatnonzero(_well_curved(estimate, hessian))
    start = theta[curved], gradient[curved], scaled_inverse(hessian[curved])
    members = None if len(curved) == size else curved
    converged = np.zeros(size, dtype=bool)
    theta[curved], converged[curved] = gradient_steps(
        model, batch, *start, _tolerance(estimate), members=members
    )
    return theta, converged


def _tolerance(estimate: Estimate) -> float:
    """The decrement counts classical standard errors, and the robust ones may be far smaller."""
    curvature = estimate.hessian.diagonal()
    dispersions = estimate.outer.diagonal() / curvature
    rounding = curvature * (RECOMPUTED_ROUNDING * np.abs(estimate.theta)) ** 2
    has_scores = dispersions > rounding  # a lone row's dummy has none
    least = dispersions.min(where=has_scores, initial=np.inf)
    typical = estimate.penalty / len(estimate.theta)
    return REFIT_PRECISION**2 * min(typical, 100 * least, 1.0)


def _well_curved(estimate: Estimate, hessians: Array) -> Array:
    return is_invertible(hessians - LEAST_REFIT_CURVATURE * estimate.hessian)
