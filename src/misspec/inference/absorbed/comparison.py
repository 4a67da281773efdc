"""Two fits with the same absorbed effects, made ready to compare.

With the effects profiled out, the gaussian and Poisson likelihoods are those of what the levels' totals leave
of the response. Two models can be compared if that is the same thing in both. In other families the effects
gain a different amount by chance in each model, which is taken off (Lee and Phillips 2015).
"""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.matrices import scaled_inverse
from misspec.core.products import gram
from misspec.core.tolerances import FULL_LEVERAGE
from misspec.errors import InferenceError
from misspec.estimation.estimate import Estimate, estimate
from misspec.estimation.restricted import restricted
from misspec.inference.absorbed.requirements import absorbed_model, corrected, in_independent_units, in_memory
from misspec.inference.comparison.rivals import CHANCE_GAIN
from misspec.inference.covariance.estimators import covariance
from misspec.inference.fit import Fit
from misspec.models.regression.incidental import has_unbiased_slopes

_REMEDY = "Fit one model with the terms of both, and use wald."


def require_same_effects(first: Fit, second: Fit) -> None:
    if not (first.estimate.absorbing and second.estimate.absorbing) or _kind(first) != _kind(second):
        raise InferenceError(
            "Absorbed effects gain much likelihood by chance, and that cancels only between models with the "
            f"same effects, family and response. {_REMEDY}"
        )


def comparable(fit: Fit) -> Fit:
    """Where slopes have no bias, the plain maximum, whose curvature is that of the compared likelihood."""
    found = in_memory(fit).estimate
    if is_biased(found):
        found = corrected(found)
    elif (model := absorbed_model(found)).corrects_bias and model.dispersions:
        found = estimate(replace(model, corrects_bias=False), found.sample)
    if fit.covariance.timeline is not None:
        raise InferenceError(f"With absorbed effects, a comparison cannot use HAC. {_REMEDY}")
    found = in_independent_units(found, "A comparison", _REMEDY)
    sample = absorbed_model(found).with_plain_residuals(found.sample)
    if is_biased(found):
        gains = {CHANCE_GAIN: _chance_gains(found)}
        sample = sample.map(lambda block: replace(block, columns={**block.columns, **gains}))
    found = replace(found, sample=sample)
    return replace(fit, estimate=found, covariance=covariance(found, "jackknife"))


def is_biased(found: Estimate) -> bool:
    return found.absorbing is not None and not has_unbiased_slopes(absorbed_model(found).family)


def _chance_gains(found: Estimate) -> Array:
    """How far each row's log-likelihood lies above the one that the true effects would give.

    That is the way down to the corrected estimate, and then half of the effects' Takeuchi penalty.
    """
    model, block = absorbed_model(found), found.sample.table
    density = model.point(block).density(model.family, block, 2)
    projection, weights = (
        model.panel(block).projection(density),
        1.0 if block.weights is None else block.weights,
    )
    inverse = np.sum([dummies.entries**2 for dummies in projection.dummies], axis=0)
    left = 1 - projection.leverages(block.counts)
    squares = density.slopes[0][0] ** 2 * weights / np.where(left > FULL_LEVERAGE, left, np.inf)
    return model.lift + inverse * squares / 2


def corrected_ratio(larger: Estimate, smaller: Estimate, restriction: Array) -> float:
    """Twice the gain of the larger model, with its own correction for bias applied to both."""
    model, block, other = absorbed_model(larger), larger.sample.table, smaller.sample.table
    point, gap = model.point(block), np.empty(len(block))
    gap[np.argsort(block.rows)] = absorbed_model(smaller).point(other).predictor[np.argsort(other.rows)]
    gap = point.predictor - gap
    weights = model.panel(block).projection(point.density(model.family, block, 2)).weights
    slopes = scaled_inverse(gram(point.within, weights)) @ (point.within @ (gap * weights))
    null = restricted(larger, restriction, restriction[:, : len(slopes)] @ slopes)
    return max(2 * (larger.loglik - null.loglik), 0.0)


def _kind(fit: Fit) -> Hashable:
    model = absorbed_model(fit.estimate)
    factors = frozenset((frozenset(each.ids), frozenset(each.slopes)) for each in model.factors)
    return factors, model.family.name, model.regression.encoder.formula.response.node
