"""Averages of the expected response, which the noise of the absorbed effects both spreads and biases.

If a row's effect is off by e, a quantity q of the row moves by q' e + q'' e^2 / 2, whose mean is of order 1/T
(Hahn and Newey 2004; Fernández-Val and Weidner 2016). In the gaussian and poisson that mean is zero.
"""

from dataclasses import dataclass, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import join
from misspec.core.sample import Sample
from misspec.core.tolerances import FULL_LEVERAGE, SAME_ENCODING
from misspec.errors import InferenceError
from misspec.estimation.estimate import Estimate
from misspec.inference.absorbed.requirements import absorbed_model
from misspec.inference.calibration import MOST_AVERAGE_BIAS_LEFT
from misspec.inference.covariance.long_run import Series
from misspec.inference.estimates import Fitted
from misspec.models.absorbed.bias import score_bias
from misspec.models.absorbed.profile import Panel
from misspec.models.absorbed.projection import Projection
from misspec.models.absorbed.separation import can_escape, escapes
from misspec.models.regression.incidental import has_unbiased_slopes

EFFECT_STEP = 1e-3
"""By how much the effects are moved to difference a quantity, in `_unit`s."""
INFINITE_EFFECT = 100.0
"""So many `_unit`s stand for infinity."""
NEGLIGIBLE_NOISE = 1e-6
"""A quantity does not depend on the effects if they add less than this share to its variance."""


def with_certain_rows(fit: Fitted) -> Fitted:
    """Put back the rows that were dropped because an infinite effect fits them, such as a level of zeros.

    Nothing moves their response. An average without them would choose its rows by their outcomes.
    """
    estimate, model = fit.estimate, absorbed_model(fit.estimate)
    if estimate.given is None:
        return fit
    given, kept, family = estimate.given.held().table, estimate.sample.table, model.family
    if not can_escape(family):
        return fit
    groupings = [model.grouping(given, j) for j in model.solved]
    sides = escapes(Panel(family, given, groupings))
    is_certain = (sides != 0) & ~np.isin(given.rows, kept.rows)
    for grouping in groupings:  # a singleton is dropped whatever its outcome
        is_certain &= grouping.tally(given.counts)[grouping.codes] > 1
    if not len(block := given.take(np.flatnonzero(is_certain))):
        return fit

    y, auxiliary, unit = block.columns["y"], model.point(kept).auxiliary, _unit(estimate)
    predictor = (0 if family.discrete else y) + sides[is_certain] * INFINITE_EFFECT * unit
    assert family.mean is not None
    with np.errstate(all="ignore"):
        mean = family.mean(predictor, *auxiliary, **{name: block.columns[name] for name in family.columns})
    if not np.allclose(mean, y, rtol=SAME_ENCODING, atol=SAME_ENCODING * unit):
        raise InferenceError(
            "In a level whose rows are all censored, the expected response has no finite estimate, so "
            "neither has its average. Report the slopes, or leave those levels out of the data."
        )
    columns = {name: np.zeros((len(block), *each.shape[1:])) for name, each in kept.columns.items()}
    block = replace(block, columns={**columns, **block.columns, "predictor": predictor})
    block = replace(block, columns={**block.columns, "effects": model.total_effects(block)})
    if block.weights is not None:
        scale = estimate.given.sampling.weight_scale / estimate.sample.sampling.weight_scale
        block = replace(block, weights=block.weights * scale)
    sample = estimate.sample.map(lambda _: join([kept, block]).sorted_by_cluster())
    return replace(fit, estimate=replace(estimate, sample=sample))


@dataclass(frozen=True, eq=False)
class Dependence:
    """How m averages depend on the absorbed effects."""

    estimate: Estimate
    sample: Sample
    """The rows that are averaged over."""
    deviations: Series
    """Each row's part in the averages."""
    rates: Array
    """Their weighted derivatives in the rows' effects, shape (m, n)."""
    bends: Array
    """And their second derivatives."""

    @classmethod
    def of(cls, estimate: Estimate, sample: Sample, deviations: Series) -> Dependence:
        block, step = sample.table, EFFECT_STEP * _unit(estimate)
        down, level, up = (
            deviations(replace(block, columns={**block.columns, "effects": block.columns["effects"] + move}))
            * block.row_weights
            for move in (-step, 0, step)
        )
        return cls(estimate, sample, deviations, (up - down) / (2 * step), (up - 2 * level + down) / step**2)

    @property
    def gradients(self) -> Array:
        """What the effects add to the gradients as they follow theta."""
        return self.rates @ self.sample.table.columns["following"]

    def require_none(self, variances: Array) -> None:
        """For fixed rows. It is judged as if each row had an effect of its own, which overstates it."""
        if (np.sum(self.rates**2, axis=1) * _unit(self.estimate) ** 2 > NEGLIGIBLE_NOISE * variances).any():
            raise InferenceError(
                "This average depends on the absorbed effects, whose noise cannot be told from the sampling "
                "of the rows. Remove fixed_rows and data, and choose the rows with subset or at. To choose "
                "them by a column that is not in the formula, fit those rows alone."
            )

    @property
    def _places(self) -> Array:
        """Those of the fitted rows among the sample's."""
        return self.sample.table.places_of(self.estimate.sample.table.rows)

    def biases(self, errors: Array) -> Array | float:
        """Those of order 1/T. It is refused if what they leave could matter beside these errors."""
        model, fitted = absorbed_model(self.estimate), self.estimate.sample
        # A lognormal's mean is convex in the effects, so their noise biases it though not the slopes.
        is_unbiased = has_unbiased_slopes(model.family) and model.family.name != "lognormal"
        if is_unbiased or not model.corrects_bias:
            return 0.0
        (means, variances), places = _moments_of_effects(self.estimate), self._places
        biases: Array = self.rates[:, places] @ means + self.bends[:, places] @ variances / 2
        rows_each, certain = fitted.nobs / model.n_effects, 1 - fitted.nobs / self.sample.nobs
        if (np.abs(biases) * (1 / rows_each + certain) > MOST_AVERAGE_BIAS_LEFT * errors).any():
            raise InferenceError(
                f"With {rows_each:.1f} informative rows for each absorbed effect, their noise biases "
                f"averages in the {model.family.name} family by more than a correction can remove at this "
                "sample size. Report the slopes, or use the gaussian or poisson family, or a random effect, "
                "as in y ~ x + (1 | g)."
            )
        return biases

    def with_pulls(self) -> tuple[Sample, Series]:
        """Add to each row's deviation its pull on the averages through the effects."""
        model, block = absorbed_model(self.estimate), self.estimate.sample.table
        density, places = model.point(block).density(model.family, block, 2), self._places
        pulls = np.zeros_like(self.rates)
        through = model.panel(block).projection(density).fitted(list(self.rates[:, places]))
        pulls[:, places] = through * density.slopes[0]
        sample = self.sample.map(lambda block: replace(block, columns={**block.columns, "pulls": pulls.T}))
        return sample, lambda block: self.deviations(block) + block.columns["pulls"].T


def _moments_of_effects(estimate: Estimate) -> tuple[Array, Array]:
    """The mean and variance of the error in each row's effect, given theta."""
    model, block = absorbed_model(estimate), estimate.sample.table
    panel, point = model.panel(block), model.point(block)
    density = point.density(model.family, block, 3)
    projection, weights = panel.projection(density), 1.0 if block.weights is None else block.weights
    is_binary = model.family.response == "binary" and not model.regression.is_quasi

    # Leverages that depend on the responses would add a bias of their own, as large as the rest at T = 4.
    left = 1 - Projection(panel.groupings, panel.weights).leverages(block.counts)
    shrinkage: Array = np.where(left > FULL_LEVERAGE, left, np.inf)
    unshrunk: Array = panel.weighted(density.slopes[0]) * weights / shrinkage
    squares = projection.weights * weights if is_binary else unshrunk * density.slopes[0][0]
    inverse, variances = np.zeros((2, len(block)))
    for dummies in projection.dummies:
        own, grouping = dummies.entries**2, dummies.grouping
        inverse += own
        variances += own * grouping.tally(own * squares)[grouping.codes]
    if is_binary:
        pulls = score_bias(panel, point, is_binary)[0] * panel.weights
    else:
        third = panel.weighted(density.derivative(3).get((0, 0, 0), np.zeros((1, 1))))
        pulls = unshrunk * density.derivative(2)[0, 0][0] * inverse + third * variances / 2
    return projection.fitted([pulls])[0], variances


def _unit(estimate: Estimate) -> float:
    """Of the linear predictor: 1 in logs or log-odds, and otherwise a row's standard error."""
    model, block = absorbed_model(estimate), estimate.sample.table
    if model.family.discrete:
        return 1.0
    curvatures = model.point(block).density(model.family, block, 2).derivative(2)[0, 0]
    return float(np.mean(-curvatures) ** -0.5)
