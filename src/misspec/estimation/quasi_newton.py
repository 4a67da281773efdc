"""The early steps of a search, for a model whose Hessian costs as much as many gradients."""

import numpy as np
lazy from scipy import optimize

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.matrices import is_definite, unit_scale
from misspec.core.model import Model
from misspec.core.sample import Sample
from misspec.core.terms import Terms, weighted
from misspec.core.tolerances import QUASI_NEWTON_SLOPE, WEAK_EIGENVALUE
from misspec.estimation.bounds import coordinates_of
from misspec.estimation.sums import total_terms

MOST_ITERATIONS = 100
"""After so many, Newton's method takes over."""


def quasi_newton(model: Model, sample: Sample, start: Array) -> Array:
    """A point uphill of `start`, by BFGS. It is only a start, since nothing here shows it to be a maximum.

    The search is along axes in which the rows' scores have unit size, so it does not depend on units.
    """
    coordinates = coordinates_of(model)
    origin = coordinates.from_theta(start)
    outer = total_terms(model, sample, start[None], _outer, order=1) / sample.nobs
    scale = unit_scale(outer)
    scaled = outer * np.outer(scale, scale) + WEAK_EIGENVALUE**0.5 * np.eye(len(start))
    if not (np.isfinite(scaled).all() and outer.diagonal().all() and is_definite(scaled)):
        return start
    root: Array = np.linalg.cholesky(scaled)
    axes = np.linalg.inv(root) * scale / coordinates.slope(origin)

    def loss(move: Array) -> tuple[float, Array]:
        point = origin + move @ axes
        loglik, gradient = total_terms(model, sample, coordinates.to_theta(point)[None], _first, order=1)
        slope = axes @ (gradient * coordinates.slope(point))
        if not np.isfinite(loglik + slope.sum()):
            return np.inf, np.zeros_like(move)
        return -loglik / sample.nobs, -slope / sample.nobs

    options = {"gtol": QUASI_NEWTON_SLOPE, "maxiter": MOST_ITERATIONS}
    found = optimize.minimize(loss, np.zeros(len(start)), method="BFGS", jac=True, options=options)
    return coordinates.to_theta(origin + found.x @ axes) if np.isfinite(found.fun) else start


def _outer(terms: Terms, block: Block) -> Array:
    return terms.outer(block.multiplier)[0]


def _first(terms: Terms, block: Block) -> tuple[float, Array]:
    return weighted(terms.loglik, block.multiplier).sum(), terms.gradient(block.multiplier)[0]
