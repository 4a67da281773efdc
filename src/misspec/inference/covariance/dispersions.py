"""Fitted coefficients take up some of the spread, so an estimated dispersion is too small.

Its tests and intervals are centred on the maximum of l - log det(H) / 2, where H is the coefficients' Hessian
(Cox and Reid 1987). For a normal regression, that puts n - k in place of n.
"""

from collections.abc import Callable

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import HasDispersions
from misspec.core.matrices import is_invertible, scaled_inverse, scaled_solve
from misspec.core.sample import Sample
from misspec.core.tolerances import CURVATURE_STEP
from misspec.estimation.bounds import coordinates_of, is_bounded
from misspec.estimation.estimate import Estimate
from misspec.inference.calibration import MOST_BOUNDED_BIAS, MOST_DISPERSION_SLOPE, NEGLIGIBLE_DISPERSION_BIAS
from misspec.inference.covariance.totals import covariance_of_totals

MOST_STEPS = 8
"""Newton steps towards the adjusted maximum. They fall short, and four reach it with half the rows spent."""


def dispersions_of(estimate: Estimate) -> Array:
    """Which entries of theta only set the spread: those that the model declares, and any scale."""
    model = estimate.model
    is_dispersion = np.isin(model.names, model.dispersions if isinstance(model, HasDispersions) else ())
    is_dispersion[estimate.scales] = True
    return is_dispersion


@np.errstate(all="ignore")
def dispersion_bias(estimate: Estimate, sample: Sample) -> Array:
    """Theta less that adjusted maximum: zero for the coefficients. `sample` holds any order in time."""
    model, theta = estimate.model, estimate.theta
    is_dispersion = dispersions_of(estimate)
    if is_dispersion.all() or not is_dispersion.any():
        return np.zeros_like(theta)
    coefficients = np.ix_(~is_dispersion, ~is_dispersion)
    n_fitted, design_effect = np.sum(~is_dispersion), _design_effect(estimate, sample, ~is_dispersion)
    if n_fitted * design_effect < NEGLIGIBLE_DISPERSION_BIAS * np.sqrt(sample.nobs):
        return np.zeros_like(theta)

    coordinates = coordinates_of(model)  # so that sigma gets what log sigma would
    point = coordinates.from_theta(theta)
    slope = coordinates.slope(point)
    hessian = estimate.hessian * np.outer(slope, slope)

    def derivatives(point: Array) -> tuple[Array, Array]:
        found = coordinates.derivatives(point[None], estimate.sums_at(coordinates.to_theta(point[None])[0]))
        return found[0][0], found[1][0]

    # The slope of the adjustment, as each dispersion moves and the coefficients follow it.
    adjustment, here = np.zeros_like(theta), np.linalg.slogdet(hessian[coefficients])[1]
    following = -scaled_solve(hessian[coefficients], hessian[np.ix_(~is_dispersion, is_dispersion)])
    for j, along in zip(np.flatnonzero(is_dispersion), following.T, strict=True):
        move, length = np.zeros_like(theta), CURVATURE_STEP / np.sqrt(hessian[j, j])
        move[j], move[~is_dispersion] = length, length * along
        there = np.linalg.slogdet(derivatives(point + move)[1][coefficients])[1]
        most = np.inf if j in estimate.scales else MOST_DISPERSION_SLOPE * n_fitted  # a scale's is exact
        adjustment[j] = design_effect * np.clip((here - there) / (2 * length), -most, most)

    moved = _climb(derivatives, point, hessian, np.nan_to_num(adjustment, posinf=0, neginf=0), is_dispersion)
    # Near a bound the likelihood is flat in the log of the distance to it, so a step there can be endless.
    is_limited = is_bounded(model) & ~np.isin(np.arange(len(theta)), estimate.scales)
    reach = np.where(is_limited, MOST_BOUNDED_BIAS * np.sqrt(estimate.inverse_hessian.diagonal()), np.inf)
    return np.where(is_dispersion, np.clip(theta - coordinates.to_theta(moved), -reach, reach), 0.0)


def _climb(
    derivatives: Callable[[Array], tuple[Array, Array]],
    point: Array,
    hessian: Array,
    adjustment: Array,
    is_dispersion: Array,
) -> Array:
    """The adjusted maximum by Newton's method, or if there is none, just the first step.

    The adjustment's slope holds only nearby. So that step goes no further than one standard error,
    or 1 in a dispersion's log if that is more.
    """
    step = scaled_solve(hessian, adjustment)
    length = min(np.sqrt(step @ hessian @ step), np.abs(step[is_dispersion]).max())
    first = point + step / max(length, 1.0)
    for _ in range(MOST_STEPS):
        point = point + step
        # A dispersion is a log, so a step falls short by about its own size, in proportion.
        shortfall = np.sqrt(step @ hessian @ step) * min(2 * np.abs(step[is_dispersion]).max(), 1.0)
        if shortfall < NEGLIGIBLE_DISPERSION_BIAS / 2:
            return point
        gradient, hessian = derivatives(point)
        if not is_invertible(hessian):
            break
        step = scaled_solve(hessian, gradient + adjustment)
    return first


def _design_effect(estimate: Estimate, sample: Sample, is_coefficient: Array) -> float:
    """Coefficients that vary more than the model says take up more, to at most half the rows."""
    model, strata = estimate.model, sample.sampling.strata

    def scores(block: Block) -> Array:
        return model.evaluate(estimate.theta[None], block, 1).scores[0]

    if sample.sampling.is_two_way or sample.sampling.is_serial:
        outer = covariance_of_totals(sample, scores, model.hints.block_rows)
    else:
        outer = estimate.outer
    least = 1.0 if strata is None else 1 - float(strata.fractions.mean())
    coefficients = np.ix_(is_coefficient, is_coefficient)
    taken_up = np.sum(scaled_inverse(estimate.hessian[coefficients]) * outer[coefficients])
    return max(float(min(taken_up, sample.nobs / 2) / is_coefficient.sum()), least)
