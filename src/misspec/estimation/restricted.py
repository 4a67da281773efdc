"""The maximum of the likelihood under linear restrictions."""

from dataclasses import dataclass

import numpy as np

from misspec.arrays import Array
from misspec.errors import ConvergenceError
from misspec.estimation.bounds import inside_bounds
from misspec.estimation.estimate import Estimate
from misspec.estimation.newton import MOST_PASSES, NEGLIGIBLE, TRUSTED, ascent_step
from misspec.estimation.sums import Sums, loglik_sums


@dataclass(frozen=True, eq=False)
class Restricted:
    theta: Array
    gradient: Array
    hessian: Array
    free: Array
    """Its columns span the directions that keep to the restrictions."""


def restricted(estimate: Estimate, rows: Array, distances: Array) -> Restricted:
    """Maximise where `rows @ (estimate.theta - theta) = distances`, for rows of full rank."""
    model, root = estimate.model, estimate.inverse_root
    free = root @ np.linalg.qr((rows @ root).T, mode="complete").Q[:, len(rows) :]

    def sums_at(theta: Array) -> Sums | None:
        if not inside_bounds(model, theta):
            return None
        sums = loglik_sums(model, estimate.sample, theta[None])
        return sums if all(np.isfinite(value).all() for value in sums) else None

    # Start from the nearest restricted point by the Hessian, or failing that by plain distance.
    for metric in (root, np.eye(len(root))):
        theta = estimate.theta - metric @ np.linalg.lstsq(rows @ metric, distances)[0]
        if sums := sums_at(theta):
            break
    length = 1.0
    for _ in range(MOST_PASSES if sums else 0):
        assert sums is not None
        gradient = sums.gradient @ free
        hessian = free.T @ sums.hessian @ free
        step = ascent_step(gradient, hessian)[0][0] if free.size else np.empty(0)
        if (decrement := gradient[0] @ step) < 1e-16 * estimate.sample.nobs:
            if np.linalg.eigvalsh(hessian).min(initial=1.0) < NEGLIGIBLE:  # it is 1 at the full fit
                break
            return Restricted(theta, sums.gradient[0], sums.hessian[0], free)
        trial = sums_at(moved := theta + length * free @ step)
        if trial and (trial.loglik >= sums.loglik or decrement < TRUSTED):
            theta, sums, length = moved, trial, 1.0
        else:
            length /= 4
    raise ConvergenceError(
        "No maximum was found under the hypothesis, which may lie on or past a parameter's bound. "
        "Use a Wald test, or compare with the smaller model."
    )
