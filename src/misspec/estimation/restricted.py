"""The maximum of the likelihood under linear restrictions."""

from dataclasses import dataclass

import numpy as np

from misspec.core.arrays import Array
from misspec.errors import ConvergenceError
from misspec.estimation.bounds import Subspace, inside_bounds
from misspec.estimation.estimate import Estimate
from misspec.estimation.newton import Status, maximise


@dataclass(frozen=True, eq=False)
class Restricted:
    theta: Array
    loglik: float
    gradient: Array
    hessian: Array
    free: Array
    """Its columns span the directions that keep to the restrictions."""


def restricted(estimate: Estimate, rows: Array, distances: Array) -> Restricted:
    """Maximise where `rows @ (estimate.theta - theta) = distances`, for rows of full rank."""
    model, root = estimate.model, estimate.inverse_root
    free = root @ np.linalg.qr((rows @ root).T, mode="complete").Q[:, len(rows) :]

    # Start from the nearest restricted point by the Hessian, or failing that by plain distance.
    for metric in (root, np.eye(len(root))):
        start = estimate.theta - metric @ np.linalg.lstsq(rows @ metric, distances)[0]
        if not inside_bounds(model, start):
            continue
        ascent = maximise(model, estimate.sample, start[None], coordinates=Subspace(None, model, start, free))
        if ascent.status[0] == Status.CONVERGED:
            loglik, gradient, hessian, _ = (values[0] for values in ascent.sums)
            return Restricted(ascent.theta[0], float(loglik), gradient, hessian, free)
    raise ConvergenceError(
        "No maximum was found under the hypothesis, which may lie on or past a parameter's bound. "
        "Use a Wald test, or compare with the smaller model."
    )
