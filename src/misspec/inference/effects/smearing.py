"""The expected response of a regression of its log, by Duan's (1983) smearing.

That is exp(eta) times the mean of exp(residual). It needs no normal errors, but ones whose law is the same in
every row.
"""

from dataclasses import replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.matrices import pseudo_inverse
from misspec.errors import InferenceError
from misspec.inference.covariance.totals import covariance_of_totals
from misspec.inference.effects.averages import mean_of_rows
from misspec.inference.estimates import Fitted
from misspec.models.regression.means import Mean
from misspec.models.regression.model import Regression


def smeared(fit: Fitted, mean: Mean) -> Mean:
    """The log of the smearing factor takes the place of log_sigma."""
    model, theta = _regression_of_log(fit), fit.estimate.theta

    def factors(block: Block) -> Array:
        return np.exp(model.response(block).values - model.predictors(theta[None], block)[0][0])

    def totals(block: Block) -> Array:
        each = factors(block) * block.row_weights
        return np.append(each.sum(), -model.designs(block)[0] @ each)

    means, weight = mean_of_rows(fit, totals, None, mean.block_rows)
    factor, slopes = means[0], means[1:] / means[0]

    def pulls(block: Block) -> Array:
        scores = model.evaluate(theta[None], block, 1).scores[0]
        return np.vstack([fit.estimate.inverse_hessian @ scores, (factors(block) / factor - 1) / weight])

    sample = replace(fit.estimate.sample, sampling=fit.sampling)
    jacobian = np.eye(len(theta))
    jacobian[-1] = np.append(slopes, 0) + _stand_in(covariance_of_totals(sample, pulls, mean.block_rows))
    original = replace(model, family=replace(model.family, mean=_mean))
    return replace(Mean.of(original, np.append(theta[:-1], np.log(factor)), sample), jacobian=jacobian)


def _regression_of_log(fit: Fitted) -> Regression:
    model = fit.estimate.model
    if not (isinstance(model, Regression) and model.is_of_log):
        raise InferenceError(
            "original_scale is for a gaussian model of log(y) with one spread and no random or absorbed "
            "effects. For any other, remove it, and fit y itself in the lognormal or gamma family."
        )
    return model


def _mean(eta: Array, log_factor: Array) -> Array:
    return np.exp(eta + log_factor)


def _stand_in(covariance: Array) -> Array:
    """From that of the coefficients, log_sigma and one more estimate: a contrast in theta to stand for it.

    The two have the same variance, and the same covariance with each coefficient.
    """
    cross = covariance[:-2, -2:]
    on_coefficients = pseudo_inverse(covariance[:-2, :-2]) @ cross
    of_sigma, of_other = np.maximum(covariance.diagonal()[-2:] - np.vecdot(cross.T, on_coefficients.T), 0)
    scale = np.sqrt(of_other / of_sigma) if of_sigma else 0.0
    return np.append(on_coefficients @ [-scale, 1], scale)
