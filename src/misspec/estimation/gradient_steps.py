"""Quasi-Newton steps, which need only gradients, for fits that are already near their maxima.

They have no line search. A fit that does not close in fast is left to the safeguarded search of newton.py.
"""

import numpy as np

from misspec.core.arrays import Array
from misspec.core.model import Model
from misspec.core.sample import Sample
from misspec.estimation.bounds import inside_bounds
from misspec.estimation.sums import total_gradient

MOST_CHORD_STEPS = 8
"""The most steps with a Hessian that stays as it is."""
MOST_BFGS_STEPS = 12
"""The most steps with a Hessian that is updated."""
CONTRACTION = 0.25
"""Each step must cut the Newton decrement to this share of the last."""


def gradient_steps(
    model: Model,
    sample: Sample,
    theta: Array,
    gradient: Array,
    inverse: Array,
    tolerance: float,
    *,
    members: Array | None = None,
    bfgs: bool = False,
) -> tuple[Array, Array]:
    """The last good point from each row of `theta`, and whether its decrement is within `tolerance`.

    `gradient` and `inverse`, of the Hessian, are those at theta. With `bfgs`, each step updates the inverse.
    In a batch of data sets, `members` says whose each row is.
    """
    best, converged = theta.copy(), np.zeros(len(theta), dtype=bool)
    active, previous = np.arange(len(theta)), np.full(len(theta), np.inf)
    for count in range(MOST_BFGS_STEPS if bfgs else MOST_CHORD_STEPS):
        step = (inverse @ gradient[..., None])[..., 0]
        decrement = np.vecdot(step, gradient)
        rate = decrement / previous
        # The next decrement would fall at about this rate, but recovering from a wild step is no such sign.
        done = (decrement * np.clip(4 * rate, 1e-6, 1) < tolerance) & (rate >= 0) & (count > 0)
        going = ~done & (rate >= 0) & (rate < CONTRACTION)
        best[active[going]] = theta[going]
        theta = theta + step
        best[active[done]], converged[active[done]] = theta[done], True
        if not going.any():
            break
        active, theta, inverse, previous = active[going], theta[going], inverse[going], decrement[going]
        if members is None and len(active) == len(best):
            chosen = None
        else:
            chosen = active if members is None else members[active]
        last_gradient, gradient = gradient[going], total_gradient(model, sample, theta, chosen)
        if bfgs:
            inverse = _bfgs_update(inverse, step[going], last_gradient - gradient)
    return best, converged & inside_bounds(model, best)


def _bfgs_update(inverse: Array, step: Array, change: Array) -> Array:
    """The inverse Hessian that would have foreseen this fall in the gradient along the step."""
    scaled = (step / np.vecdot(step, change)[:, None])[:, :, None]
    keep = np.eye(step.shape[1]) - scaled * change[:, None]
    return keep @ inverse @ keep.mT + scaled * step[:, None]
