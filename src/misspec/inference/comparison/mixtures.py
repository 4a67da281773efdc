"""Find a model that lies where a larger one is not identified, as K classes lie among K + 1.

Names and shapes cannot show that, since a mixture can be written in many ways. So the larger model is fitted,
by least squares, to the smaller one's log-likelihood in each row. If it can match them, it contains the
smaller. If its scores then lose a dimension, the likelihood ratio has no chi-square law.
"""

import numpy as np
lazy from scipy.optimize import OptimizeResult, least_squares

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.tolerances import IMITATED_LOGLIK, LOST_SCORE, RANK_TOLERANCE
from misspec.inference.comparison.rivals import Rival

MOST_EVALUATIONS = 300
"""Of the larger model, in one search."""


def imitation(large: Rival, small: Rival, theta: Array, rows: Block) -> Array | None:
    """Where the larger model is the smaller one at `theta`, if that is anywhere."""
    target = small.model.evaluate(theta[None], small.own(rows), 0).loglik[0]
    target = target + small.log_jacobian(rows) - large.log_jacobian(rows)
    own, enough = large.own(rows), IMITATED_LOGLIK * np.linalg.norm(target - target.mean())
    if not np.isfinite(enough) or len(rows) <= len(large.theta):
        return None

    def residuals(point: Array) -> Array:
        return large.model.evaluate(point[None], own, 1).loglik[0] - target

    def jacobian(point: Array) -> Array:
        return np.nan_to_num(_scores(large, point, rows), posinf=0.0, neginf=0.0)

    def stop_if_matched(intermediate_result: OptimizeResult) -> None:
        if np.linalg.norm(intermediate_result.fun) < enough and is_unidentified(
            large, intermediate_result.x, rows
        ):
            raise StopIteration

    bounds = large.model.bounds or (-np.inf, np.inf)
    found = least_squares(
        residuals,
        large.theta,
        jacobian,
        bounds,
        x_scale="jac",
        ftol=1e-4,
        xtol=1e-12,
        gtol=None,
        max_nfev=MOST_EVALUATIONS,
        callback=stop_if_matched,
    )
    return np.asarray(found.x) if np.linalg.norm(found.fun) < enough else None


def is_unidentified(large: Rival, point: Array, rows: Block) -> bool:
    """Whether some direction that has scores at the model's estimate has next to none at this point."""
    usual, there = _scores(large, large.theta, rows), _scores(large, point, rows)
    if not np.isfinite(there).all():
        return False
    sizes = np.linalg.norm(usual, axis=0)
    scale = 1 / np.where(sizes > 0, sizes, 1.0)
    _, spreads, directions = np.linalg.svd(usual * scale, full_matrices=False)
    kept = spreads > RANK_TOLERANCE * spreads[0]
    relative = (there * scale) @ (directions[kept].T / spreads[kept])
    return bool(np.linalg.svdvals(relative)[-1] < LOST_SCORE)


def _scores(rival: Rival, point: Array, rows: Block) -> Array:
    return rival.model.evaluate(point[None], rival.own(rows), 1).scores[0].T
