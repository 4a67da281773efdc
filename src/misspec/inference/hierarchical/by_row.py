"""A fit with random effects as residuals, predictions and marginal effects see it: row by row."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.sample import Sample
from misspec.core.stream import STRETCH
from misspec.core.terms import DenseTerms
from misspec.errors import DataError, InferenceError, listing
from misspec.estimation.estimate import Estimate
from misspec.estimation.sums import loglik_sums
from misspec.inference.estimates import Fitted
from misspec.inference.hierarchical.drawn_effects import drawn_effects
from misspec.inference.hierarchical.group_effects import hierarchical_model, with_gradients
from misspec.inference.influence.long_tails import LongTails
from misspec.io.data import as_table
from misspec.models.hierarchical.groups import LEVELS, SIZE, labelled
from misspec.models.hierarchical.marginal import marginal_mean
from misspec.models.hierarchical.model import SHIFT, Conditional, Hierarchical
from misspec.models.regression.means import Mean, MeanOfRows

SCORES = "(scores)"
"""The column that holds each row's equal share of its group's score."""


@dataclass(frozen=True, eq=False, repr=False)
class _Shares(Hierarchical):
    """Reads rows, and has only the scores at the estimate."""

    def evaluate(self, theta: Array, block: Block, order: int = 2) -> DenseTerms:
        return DenseTerms((np.empty(0), block.columns[SCORES].T[None]), np.asarray)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _ByRow(Fitted):
    whole: Fitted

    @functools.cached_property
    def long_tails(self) -> LongTails:
        return self.whole.long_tails


def averaged(fit: Fitted) -> tuple[Fitted, Mean]:
    """The fit on its rows, clustered by group, and their expected response over all groups that might be."""
    model, estimate = hierarchical_model(fit), fit.estimate
    if fit.sampling.is_serial:
        raise InferenceError("Predictions need independent groups or clusters. Use the default covariance.")

    def shares(groups: Block, rows: Block) -> dict[str, Array]:
        scores, sizes = model.evaluate(estimate.theta[None], groups, 1).scores[0], groups.columns[SIZE]
        return {SCORES: np.repeat((scores / sizes).T, sizes, axis=0)}

    sample = _sample_of_rows(fit, shares)
    shared = _Shares(
        model.regression, model.packing, model.ids, 1.0, structure=model.structure, labels=model.labels
    )
    rows = replace(estimate, model=shared, sample=sample)
    return _ByRow(rows, fit.covariance, data=fit.data, whole=fit), marginal_mean(
        model, estimate.theta, sample
    )


def given_drawn_effects[F: Fitted](fit: F, rng: np.random.Generator) -> F:
    """The regression of the rows, given `drawn_effects`. Its residuals are independent and normal."""
    model, estimate = hierarchical_model(fit), fit.estimate
    *_, (codes, effects) = drawn_effects(fit, rng)

    def shifts(groups: Block, rows: Block) -> dict[str, Array]:
        places = np.searchsorted(codes, rows.columns[LEVELS][:, -1])
        return {SHIFT: np.vecdot(model.z(rows), effects[places])}

    sample = _sample_of_rows(fit, shifts)
    regression, theta = Conditional.of(model.regression), estimate.theta[: model.n_fixed]
    sums = loglik_sums(regression, sample, theta[None])
    return replace(fit, estimate=Estimate(regression, sample, theta, float(sums.loglik[0]), sums.hessian[0]))


def _sample_of_rows(fit: Fitted, added: Callable[[Block, Block], dict[str, Array]]) -> Sample:
    """`added` gives more columns, from some groups and their rows."""
    model, sample = hierarchical_model(fit), fit.estimate.sample

    def rows_of(groups: Block) -> Block:
        rows = model.rows(groups)
        rows = replace(rows, columns={**rows.columns, **added(groups, rows)})
        if rows.clusters is not None:
            return rows
        return replace(rows, clusters=rows.columns[LEVELS][:, :1]).sorted_by_cluster()

    sampling = replace(sample.sampling, group_labels=None)
    if not sampling.clusters:
        sampling = replace(sampling, clusters=(str(model.labels[0].name),), cluster_labels=model.labels[0])
    return Sample(sample.stream.map(rows_of), sampling, sample.index, sample.workers)


@dataclass(frozen=True, eq=False)
class InGroups:
    """The expected response of rows of known groups, at the posterior means of those groups' effects."""

    model: Hierarchical
    mean: Mean
    places: Array
    """For each position in the table, its group's place in the next three, or -1."""
    labels: pd.Index
    """For each position, its group's id."""
    means: Array
    covariances: Array
    gradients: Array

    @classmethod
    def of(cls, fit: Fitted, data: object) -> InGroups:
        model, theta = hierarchical_model(fit), fit.estimate.theta
        *_, (found, gradients) = with_gradients(fit.estimate)
        rows = model.ungrouped(fit.estimate.sample)
        if data is None:
            pieces = rows.total(lambda block: ([block.rows], [block.columns[LEVELS][:, -1]]), STRETCH)
            positions, codes = map(np.concatenate, pieces)
            labels, places = pd.Index([]), np.zeros(positions.max() + 1, dtype=int)
            places[positions] = np.searchsorted(found.codes, codes)
        else:
            columns = as_table(data).read(model.ids, model.ids)[0]
            labels = labelled([np.asarray(columns[name]) for name in model.ids])
            places = model.labels[-1][found.codes].get_indexer(labels)
        mean = Mean.of(model.regression, theta[: model.n_fixed], rows)
        mean = replace(mean, jacobian=np.eye(model.n_fixed, len(theta)))
        return cls(model, mean, places, labels, found.means, found.covariances, gradients)

    def on(self, block: Block) -> MeanOfRows:
        if ((places := self.places[block.rows]) < 0).any():
            raise DataError(
                f"The fit has no group {listing(map(repr, self.labels[block.rows[places < 0]].unique()))} of "
                f"{self.model.labels[-1].name}. For a new group, predict without conditional."
            )
        z = self.model.z(block)
        variances = np.vecdot(z, np.matvec(self.covariances[places], z))
        shifts = np.vecdot(z, self.means[places]), np.vecmat(z, self.gradients[places])
        return _Shifted(self.mean, block, *shifts, variances)


@dataclass(frozen=True, eq=False)
class _Shifted(MeanOfRows):
    shifts: Array
    shift_gradients: Array
    shift_variances: Array

    @functools.cached_property
    def predictors(self) -> list[Array]:
        first, *others = self.mean.model.predictors(self.mean.theta[None], self.block)
        return self._with_a_mean([first + self.shifts, *others])

    def gradients(self, slopes: Mapping[int, Array]) -> Array:
        return super().gradients(slopes) + slopes[0][..., None] * self.shift_gradients

    def other_variance(self, slopes: Mapping[int, Array]) -> Array | float:
        return slopes[0] ** 2 * self.shift_variances
