"""The expected response in the fitted rows, where each has its absorbed effect."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.sample import Sample
from misspec.errors import InferenceError
from misspec.inference.absorbed.requirements import absorbed_model, require_unbiased
from misspec.inference.covariance.long_run import Series
from misspec.inference.estimates import Fitted
from misspec.models.regression.means import Mean, MeanOfRows
from misspec.models.regression.model import Regression

EFFECT_STEP = 1e-3
"""By how much the effects are moved to difference a quantity: in logs, or else in units of sigma."""
NEGLIGIBLE_NOISE = 1e-6
"""A quantity does not depend on the effects if they add less than this share to its variance."""


@dataclass(frozen=True, eq=False, repr=False)
class _WithEffects(Regression):
    """Its designs are the predictor's total derivatives, in which the effects follow theta."""

    def predictors(self, theta: Array, block: Block) -> list[Array]:
        linear, *others = super().predictors(theta, block)
        return [linear + block.columns["effects"], *others]

    def designs(self, block: Block) -> list[Array]:
        return [super().designs(block)[0] - block.columns["absorbed"].T]


class _RowsWithoutErrors(MeanOfRows):
    def other_variance(self, slopes: Mapping[int, Array]) -> float:
        """A row's effect rests on the few rows of its level, from which no robust error can be had."""
        return np.nan


class _Mean(Mean):
    def on(self, block: Block) -> MeanOfRows:
        return _RowsWithoutErrors(self, block)


def with_effects(fit: Fitted) -> tuple[Fitted, Mean]:
    """The mean's theta has an intercept of zero, if the formula has one."""
    model, block = absorbed_model(fit.estimate), fit.estimate.sample.table
    regression, point = model.regression, model.point(block)
    jacobian = np.eye(len(regression.names))[:, -len(model.names) :]
    theta, absorbed = jacobian @ model.theta, regression.designs(block)[0].copy()
    absorbed[-len(point.within) :] -= point.within
    added = {"effects": model.total_effects(block), "absorbed": absorbed.T}
    sample = fit.estimate.sample.map(lambda block: replace(block, columns={**block.columns, **added}))
    mean = _Mean.of(_WithEffects(regression.family, regression.encoder, regression.is_quasi), theta, sample)
    return replace(fit, estimate=replace(fit.estimate, sample=sample)), replace(mean, jacobian=jacobian)


def with_noise_of_effects(
    fit: Fitted, sample: Sample, deviations: Series, variances: Array, is_sampled: bool
) -> tuple[Sample, Series]:
    """Add to each row's deviation from some averages its pull on them through the effects."""
    require_unbiased(fit.estimate, "averages of the expected response", "Report the slopes themselves.")
    model, block = absorbed_model(fit.estimate), sample.table
    point, panel = model.point(block), model.panel(block)
    step = EFFECT_STEP * np.exp(point.auxiliary.sum())

    def moved(by: float) -> Array:
        return deviations(replace(block, columns={**block.columns, "effects": block.columns["effects"] + by}))

    rates = (moved(step) - moved(-step)) / (2 * step)
    density = point.density(model.family, block, 2)
    pulls = panel.projection(density).fitted(list(rates * panel.weights)) * density.slopes[0]
    if not is_sampled and (np.sum(pulls**2, axis=1) > NEGLIGIBLE_NOISE * variances).any():
        raise InferenceError(
            "This average depends on the absorbed effects, whose noise cannot be told from the sampling of "
            "the rows. Remove fixed_rows."
        )
    sample = sample.map(lambda block: replace(block, columns={**block.columns, "pulls": pulls.T}))
    return sample, lambda block: deviations(block) + block.columns["pulls"].T
