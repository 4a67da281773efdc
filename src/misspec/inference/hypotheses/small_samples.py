"""Why a joint Wald test of a few independent rows is too cautious, and by how much."""

import numpy as np

from misspec.core.arrays import Array
from misspec.core.tolerances import TRUSTED_DECREMENT
from misspec.errors import ConvergenceError
from misspec.estimation.restricted import restricted
from misspec.inference.calibration import SMALL_SAMPLE_ROWS_PER_PARAMETER
from misspec.inference.covariance.estimators import plain_sandwich
from misspec.inference.estimates import Estimates, Fitted


def small_sample_factor(fit: Estimates, contrasts: Array, distances: Array) -> float:
    """What the statistic is multiplied by, for restrictions whose classical covariance is the identity."""
    involved = list(fit.on_theta(contrasts))
    if len(contrasts) < 2 or not all(_is_small(part) for part, _ in involved):
        return 1.0
    if len(fit.independent(contrasts)) < len(involved):  # the fits share rows
        return 1.0
    # The jackknife errs high by as much as the sandwich errs low, and the F law assumes neither.
    jackknife = np.sum(fit.covariances(contrasts), axis=0)
    sandwich = sum(rows @ plain_sandwich(part.estimate) @ rows.T for part, rows in involved)
    factor = 2 / (1 + np.trace(np.linalg.solve(jackknife, sandwich)) / len(contrasts))
    if len(involved) == 1:
        factor *= _fall_over_quadratic(*involved[0], distances)
    # Both steps trust the likelihood's curvature up to a constant, so they fade as the design effects spread.
    design_effects = np.linalg.eigvalsh(np.asarray(sandwich))
    trust = design_effects[0] / design_effects[-1]
    return float(factor**trust)


def _is_small(fit: Fitted) -> bool:
    most = SMALL_SAMPLE_ROWS_PER_PARAMETER * len(fit.estimate.theta)
    if fit.estimate.n_absorbed:  # they shrink the sandwich however many rows there are
        return False
    return fit.cov == "jackknife" and not fit.sampling.clusters and fit.sample.nobs <= most


def _fall_over_quadratic(fit: Fitted, rows: Array, distances: Array) -> float:
    """The likelihood ratio over the classical Wald statistic, which undoes Hauck and Donner's (1977) effect.

    Scales are held as they are, since the other estimates do not depend on them.
    """
    estimate, quadratic = fit.estimate, float(distances @ distances)
    held = [j for j in estimate.scales if not rows[:, j].any()]
    rows = np.vstack([rows, np.eye(rows.shape[1])[held]])
    try:
        null = restricted(estimate, rows, np.append(distances, np.zeros(len(held))))
    except ConvergenceError:
        return 1.0
    fall = 2 * (estimate.loglik - null.loglik)
    return fall / quadratic if min(fall, quadratic) > TRUSTED_DECREMENT * estimate.unit else 1.0
