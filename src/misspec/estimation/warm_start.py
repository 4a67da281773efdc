"""Get near the maximum cheaply, so that Newton's method needs few passes over all the rows."""

from collections.abc import Sequence

import numpy as np

from misspec.core.arrays import Array
from misspec.core.matrices import scaled_inverse
from misspec.core.model import Model
from misspec.core.sample import Sample
from misspec.core.tolerances import BFGS_START_DECREMENT, FINAL_DECREMENT, PILOT_DECREMENT
from misspec.estimation.bounds import inside_bounds
from misspec.estimation.gradient_steps import MOST_BFGS_STEPS, gradient_steps
from misspec.estimation.newton import Status, maximise
from misspec.estimation.quasi_newton import quasi_newton
from misspec.estimation.sums import total_gradient

PILOT_FROM_ROWS = 40_000
"""From this many rows, the early steps are taken on a subsample."""
PILOT_SHARE = 0.02
"""The usual share of the rows in that subsample."""
BFGS_FROM_COST = 10**7
"""Rows times squared parameters: the cost of a Hessian from which it pays to avoid one."""


def warm_start(model: Model, sample: Sample, start: Array, others: Sequence[Array]) -> Array:
    """Take the early steps from each start, and keep the best. On a large sample, use a small part of it."""
    if model.hints.has_exact_start:
        return start
    size = model.hints.pilot_rows or max(
        int(min(PILOT_SHARE * sample.n_rows, 100_000)), 200 * len(start), 5000
    )
    is_large = sample.n_rows >= max(0 if model.hints.pilot_rows else PILOT_FROM_ROWS, 5 * size)
    saving = sample.n_rows * len(start) ** 2 - MOST_BFGS_STEPS * sample.reading_cost(len(start))
    is_costly = model.hints.has_costly_hessian and sample.fits_in_memory
    by_bfgs = is_costly or (saving >= BFGS_FROM_COST and model.hints.has_cheap_gradient)
    starts = np.vstack([start, *others])
    if len(starts) == 1 and not is_large and not by_bfgs:
        return start
    pilot = sample.thinned(size) if is_large else sample
    near_enough = PILOT_DECREMENT if is_large or len(starts) > 1 else BFGS_START_DECREMENT
    if is_costly:
        starts, near_enough = quasi_newton(model, pilot, start)[None], PILOT_DECREMENT
    ascent = maximise(model, pilot, starts, tolerance=near_enough)
    converged = ascent.status == Status.CONVERGED
    if not converged.any():
        return start
    best = np.argmax(np.where(converged, ascent.sums.loglik, -np.inf))
    if not converged[0] and ascent.sums.loglik[0] > ascent.sums.loglik[best]:
        return start  # which may be on its way to a bound that is higher still
    if not by_bfgs:
        return ascent.theta[best]
    inverse = scaled_inverse(ascent.sums.hessian[best] * (sample.nobs / pilot.nobs))
    tolerance = FINAL_DECREMENT * sample.n_rows * ascent.unit[best]
    theta = ascent.theta[[best]]
    gradient = total_gradient(model, sample, theta)
    (closer,), _ = gradient_steps(model, sample, theta, gradient, inverse[None], tolerance, bfgs=True)
    return closer if inside_bounds(model, closer) else theta[0]
