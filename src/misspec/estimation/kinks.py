"""What the errors are worth at a maximum on a kink, where the slope of the log-likelihood jumps."""

import numpy as np

from misspec.core.arrays import Array
from misspec.core.model import Model
from misspec.core.sample import Sample
from misspec.core.tolerances import KINK_PROBE, MOST_KINK, NEGLIGIBLE_KINK
from misspec.errors import ConvergenceError
from misspec.estimation.bounds import inside_bounds
from misspec.estimation.sums import total_gradient


def kink_notes(model: Model, sample: Sample, theta: Array, root: Array, unit: float) -> tuple[str, ...]:
    """The columns of `root` are a classical standard error long, so that the Hessian along them is 1."""
    moves = KINK_PROBE * np.sqrt(unit) * root.T
    jumps = [0.0]
    for move in moves[inside_bounds(model, theta + moves) & inside_bounds(model, theta - moves)]:
        behind, ahead = total_gradient(model, sample, theta + np.outer([-1, 1], move))
        unforeseen = (behind - ahead) @ root - 2 * np.linalg.solve(root, move)
        jumps.append(float(np.linalg.norm(unforeseen) / np.sqrt(unit)))
    if (jump := max(jumps)) > MOST_KINK:
        raise ConvergenceError(
            "The maximum is on a kink so sharp that the curvature beside it gives no standard errors. Smooth "
            "the step that switches, as with a logistic function in place of a condition."
        )
    if jump < NEGLIGIBLE_KINK:
        return ()
    return (
        f"The maximum is on a kink of the likelihood, which holds the estimate back by up to {jump:.2f} "
        "standard errors. The errors use the curvature beside it, and may be too large by up to that share. "
        "The bootstrap's percentile intervals do not rest on the curvature.",
    )
