"""The expected response of rows that each carry the sum of their absorbed effects."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.products import Stored
from misspec.estimation.estimate import Estimate
from misspec.inference.absorbed.requirements import absorbed_model, in_memory
from misspec.inference.estimates import Fitted
from misspec.models.absorbed.model import Absorbed
from misspec.models.regression.means import Mean
from misspec.models.regression.model import Regression


@dataclass(frozen=True, eq=False, repr=False)
class WithEffects(Regression):
    """It takes the effects as known. Its theta has an intercept of zero, if the formula has one."""

    def _predictors(self, theta: Array, block: Block, designs: Sequence[Stored]) -> list[Array]:
        linear, *others = super()._predictors(theta, block, designs)
        return [linear + block.columns["effects"], *others]


def effect_columns(estimate: Estimate) -> dict[str, Array]:
    """Each fitted row's sum of "effects", and its gradient as they are "following" theta."""
    model, block = absorbed_model(estimate), estimate.sample.table
    return {"effects": model.total_effects(block), "following": following(model, block).T}


def following(model: Absorbed, block: Block) -> Array:
    point, rates = model.point(block), np.zeros((len(model.theta), len(block)))
    k = len(point.within)
    rates[:k] = point.within - model.regression.designs(block)[0][-k:]
    if point.drift is not None:
        rates[k:] = point.drift
    return rates


def as_regression(estimate: Estimate) -> Estimate:
    """Only its model, sample and theta are of use."""
    model, added = absorbed_model(estimate), effect_columns(estimate)
    regression = WithEffects(model.family, model.regression.encoder, model.regression.is_quasi)
    sample = estimate.sample.map(lambda block: replace(block, columns={**block.columns, **added}))
    theta = np.append(np.zeros(int(model.has_intercept)), model.theta)
    return replace(estimate, model=regression, sample=sample, theta=theta)


def with_effects(fit: Fitted) -> tuple[Fitted, Mean]:
    fit = in_memory(fit)
    rows = as_regression(fit.estimate)
    jacobian = np.eye(len(rows.theta))[:, -len(fit.estimate.theta) :]
    mean = replace(Mean.of(rows.model, rows.theta, rows.sample), jacobian=jacobian)
    return replace(fit, estimate=replace(fit.estimate, sample=rows.sample)), mean
