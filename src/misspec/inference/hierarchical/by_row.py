"""A fit with random effects as residuals, predictions and marginal effects see it: row by row."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.sample import Sample
from misspec.core.terms import DenseTerms
from misspec.errors import InferenceError
from misspec.estimation.estimate import Estimate
from misspec.estimation.sums import loglik_sums
from misspec.inference.estimates import Fitted
from misspec.inference.hierarchical.drawn_effects import drawn_effects
from misspec.inference.hierarchical.group_effects import hierarchical_model
from misspec.inference.influence.long_tails import LongTails
from misspec.models.hierarchical.groups import LEVELS, SIZE
from misspec.models.hierarchical.marginal import marginal_mean
from misspec.models.hierarchical.model import SHIFT, Conditional, Hierarchical
from misspec.models.regression.means import Mean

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
    """The fit `as_rows`, and their expected response over all groups that might be."""
    rows = as_rows(fit)
    return rows, marginal_mean(hierarchical_model(fit), fit.estimate.theta, rows.estimate.sample)


def as_rows(fit: Fitted) -> Fitted:
    """The fit on its rows, clustered by group."""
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
    return _ByRow(rows, fit.covariance, data=fit.data, whole=fit)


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
