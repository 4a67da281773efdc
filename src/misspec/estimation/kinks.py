"""What the errors are worth at a maximum on a kink, where the slope of the log-likelihood jumps."""

import numpy as np

from misspec.core.arrays import Array
from misspec.core.matrices import is_definite, unit_scale
from misspec.core.model import Model
from misspec.core.sample import Sample
from misspec.core.tolerances import KINK_PROBE, MOST_KINK, NEGLIGIBLE_KINK
from misspec.errors import ConvergenceError
from misspec.estimation.bounds import inside_bounds
from misspec.estimation.sums import total_gradient


def kink_notes(model: Model, sample: Sample, theta: Array, hessian: Array, unit: float) -> tuple[str, ...]:
    if (jump := _jump(model, sample, theta, hessian, unit)) > MOST_KINK:
        raise ConvergenceError(
            "The maximum is on a kink so sharp that the curvature beside it gives no standard errors. Smooth "
            "the step that switches, as with a logistic function in place of a condition."
        )
    if jump < NEGLIGIBLE_KINK:
        return ()
    return (
        f"The maximum is on a kink of the likelihood, which holds the estimate back by up to {jump:.2f} "
        "standard errors. The errors use the curvature beside it, and are rough where that is over a half. "
        "The bootstrap's percentile intervals do not rest on the curvature.",
    )


def _jump(model: Model, sample: Sample, theta: Array, hessian: Array, unit: float) -> float:
    """The largest change of slope that the Hessian does not foresee, per classical standard error."""
    scale = unit_scale(hessian)
    if not is_definite(scaled := hessian * np.outer(scale, scale)):
        return np.inf
    triangle: Array = np.linalg.cholesky(scaled)
    axes = np.linalg.inv(triangle) * scale
    moves, jumps = KINK_PROBE * np.sqrt(unit) * axes, [0.0]
    for move in moves[inside_bounds(model, theta + moves) & inside_bounds(model, theta - moves)]:
        behind, ahead = total_gradient(model, sample, theta + np.outer([-1, 1], move))
        unforeseen = axes @ (behind - ahead - 2 * hessian @ move)
        jumps.append(float(np.linalg.norm(unforeseen) / np.sqrt(unit)))
    return max(jumps)
