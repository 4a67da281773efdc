"""The score test, for which the effects are found again where the hypothesis holds."""

from dataclasses import replace

from misspec.core.arrays import Array
from misspec.errors import ConvergenceError
from misspec.estimation.estimate import Estimate
from misspec.inference.absorbed.requirements import absorbed_model, in_independent_units
from misspec.inference.fit import Fit


def for_score_test(fit: Fit) -> Fit:
    """The sandwich of rows would be too small in short levels, so those are the units."""
    found = in_independent_units(replace(fit.estimate, sample=fit.sample), "The score test", "Use wald.")
    return replace(fit, estimate=replace(found, sample=found.sample.with_sampling(timeline=None)))


def moved(estimate: Estimate, theta: Array) -> Estimate:
    if (found := absorbed_model(estimate).moved(theta, estimate.sample)) is None:
        raise ConvergenceError("The absorbed effects were not found under the hypothesis. Use wald.")
    return replace(estimate, model=found.model, sample=found.sample, theta=theta)
