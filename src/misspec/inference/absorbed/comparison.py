"""Two fits with the same absorbed effects, made ready to compare.

With the effects profiled out, the gaussian and Poisson likelihoods are those of what the levels' totals leave
of the response. Two models can be compared if that is the same thing in both.
"""

from collections.abc import Hashable
from dataclasses import replace

from misspec.errors import InferenceError
from misspec.estimation.estimate import estimate
from misspec.inference.absorbed.requirements import absorbed_model, in_independent_units, require_unbiased
from misspec.inference.covariance.estimators import covariance
from misspec.inference.fit import Fit

_REMEDY = "Fit one model with the terms of both, and use wald."


def require_same_effects(first: Fit, second: Fit) -> None:
    if not (first.estimate.absorbing and second.estimate.absorbing) or _kind(first) != _kind(second):
        raise InferenceError(
            "Absorbed effects gain much likelihood by chance, and that cancels only between models with the "
            f"same effects, family and response. {_REMEDY}"
        )
    require_unbiased(first.estimate, "a likelihood ratio", _REMEDY)


def comparable(fit: Fit) -> Fit:
    """The plain maximum, whose curvature is that of the likelihood that is compared."""
    found = fit.estimate
    if (model := absorbed_model(found)).corrects_bias and model.dispersions:
        found = estimate(replace(model, corrects_bias=False), found.sample)
    if fit.covariance.timeline is not None:
        raise InferenceError(f"With absorbed effects, a comparison cannot use HAC. {_REMEDY}")
    found = in_independent_units(found, "A comparison", _REMEDY)
    found = replace(found, sample=absorbed_model(found).with_plain_residuals(found.sample))
    return replace(fit, estimate=found, covariance=covariance(found, "jackknife"))


def _kind(fit: Fit) -> Hashable:
    model = absorbed_model(fit.estimate)
    factors = frozenset((frozenset(each.ids), frozenset(each.slopes)) for each in model.factors)
    return factors, model.family.name, model.regression.encoder.formula.response.node
