"""Get near the maximum cheaply, so that Newton's method needs few passes over all the rows."""

import numpy as np

from misspec.core.arrays import Array
from misspec.core.matrices import scaled_inverse
from misspec.core.model import Model
from misspec.core.sample import Sample
from misspec.estimation.bounds import inside_bounds
from misspec.estimation.newton import TOLERANCE, Status, maximise
from misspec.estimation.sums import total_gradient

PILOT_FROM = 40_000
PILOT_SHARE = 0.02
SECANT_FROM = 10**7
"""Rows times squared parameters: the cost of a Hessian from which it pays to avoid one."""
SECANT_PASSES = 12


def approach(model: Model, sample: Sample, start: Array) -> Array:
    """Take the early steps from each start, and keep the best. On a large sample, use a small part of it."""
    if model.hints.has_exact_start:
        return start
    size = model.hints.pilot_rows or max(
        int(min(PILOT_SHARE * sample.n_rows, 100_000)), 200 * len(start), 5000
    )
    is_large = sample.n_rows >= max(0 if model.hints.pilot_rows else PILOT_FROM, 5 * size)
    saving = sample.n_rows * len(start) ** 2 - SECANT_PASSES * sample.reading_cost(len(start))
    by_secant = saving >= SECANT_FROM and model.hints.has_cheap_gradient
    starts = np.vstack([start, *model.hints.other_starts(start)])
    if len(starts) == 1 and not is_large and not by_secant:
        return start
    pilot = sample.thinned(size) if is_large else sample
    ascent = maximise(model, pilot, starts, tolerance=1e-7 if is_large or len(starts) > 1 else 1e-3)
    converged = ascent.status == Status.CONVERGED
    if not converged.any():
        return start
    best = np.argmax(np.where(converged, ascent.sums.loglik, -np.inf))
    if not by_secant:
        return ascent.theta[best]
    inverse = scaled_inverse(ascent.sums.hessian[best] * (sample.nobs / pilot.nobs))
    tolerance = TOLERANCE * sample.n_rows * ascent.unit[best]
    return _secant_steps(model, sample, ascent.theta[best], inverse, tolerance)


def _secant_steps(model: Model, sample: Sample, theta: Array, inverse: Array, tolerance: float) -> Array:
    """BFGS steps, which need only gradients, for as long as they close in fast."""
    slope, previous = total_gradient(model, sample, theta[None])[0], 0.0
    for _ in range(SECANT_PASSES):
        step = inverse @ slope
        if not (decrement := step @ slope) > 0 or not inside_bounds(model, theta + step):
            break
        if decrement**2 < 0.3 * tolerance * previous:  # at this rate, the next is small enough
            return theta + step
        new_slope = total_gradient(model, sample, (theta + step)[None])[0]
        if not new_slope @ inverse @ new_slope < 0.1 * decrement:
            break
        change = slope - new_slope
        keep = np.eye(len(theta)) - np.outer(step, change) / (step @ change)
        inverse = keep @ inverse @ keep.T + np.outer(step, step) / (step @ change)
        theta, slope, previous = theta + step, new_slope, decrement
    return theta
