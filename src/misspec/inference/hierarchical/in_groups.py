"""The expected response of rows, at the posterior means of their own groups' effects.

A group that the fit has not seen has no rows, so its posterior is the prior.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.stream import STRETCH
from misspec.errors import DataError, listing
from misspec.inference.effects.averages import Averages, RowQuantities, errors_and_dfs, mean_of_rows
from misspec.inference.effects.population import Population
from misspec.inference.estimates import Fitted, with_errors
from misspec.inference.hierarchical.group_effects import (
    hierarchical_model,
    on_outer_effects,
    parents_of,
    with_gradients,
)
from misspec.io.data import as_table
from misspec.io.table import Table
from misspec.models.hierarchical.groups import LEVELS, labelled
from misspec.models.hierarchical.model import Hierarchical
from misspec.models.regression.means import Change, Mean, MeanOfRows


class _Level(NamedTuple):
    """Its groups' posteriors, the gradients of their means in theta, and their places in the level above."""

    means: Array
    covariances: Array
    gradients: Array
    parents: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class InGroups(Mean):
    whole: Hierarchical
    hierarchy: Sequence[_Level]
    """From the outermost level."""
    places: Array
    """For each position in the table, its group's place in the innermost level, or -1 if it has no id."""

    @classmethod
    def of_fit(cls, fit: Fitted, data: Any) -> InGroups:
        model, theta = hierarchical_model(fit), fit.estimate.theta
        found, rows = list(with_gradients(fit.estimate)), model.ungrouped(fit.estimate.sample)
        codes = [posteriors.codes for posteriors, _ in found]
        hierarchy = [
            _Level(posteriors.means, posteriors.covariances, gradients, parents)
            for (posteriors, gradients), parents in zip(found, parents_of(fit.estimate), strict=True)
        ]
        if data is None:
            pieces = rows.total(lambda block: ([block.rows], [block.columns[LEVELS][:, -1]]), STRETCH)
            positions, own = map(np.concatenate, pieces)
            places = np.zeros(positions.max() + 1, dtype=int)
            places[positions] = np.searchsorted(codes[-1], own)
        else:
            known = [labels[own] for labels, own in zip(model.labels, codes, strict=True)]
            hierarchy, places = _with_new_groups(model, theta, hierarchy, known, as_table(data))
        plain = Mean.of(model.regression, theta[: model.n_fixed], rows)
        jacobian = np.eye(model.n_fixed, len(theta))
        return cls(
            plain.model, plain.theta, plain.steps, jacobian, whole=model, hierarchy=hierarchy, places=places
        )

    def on(self, block: Block) -> MeanOfRows:
        return _Shifted(self, block, self)

    def with_ids(self, population: Population) -> Population:
        """Without the rows that lack one."""
        if not (count := np.count_nonzero(self.places < 0)):
            return population
        if count == len(self.places):
            raise DataError(f"No row has a value of {listing(self.whole.ids)}. Remove conditional.")
        sample = population.sample.subset(
            lambda block: block.take(np.flatnonzero(self.places[block.rows] >= 0))
        )
        note = f"Rows that lack {listing(self.whole.ids)} were left out: {count:,}."
        return replace(population, sample=sample, notes=(*population.notes, note))

    def averages(self, fit: Fitted, quantities: RowQuantities, population: Population | None) -> Averages:
        """For these very rows and groups, whose effects would be uncertain even if theta were known."""
        means, _ = mean_of_rows(fit, quantities.totals, population, quantities.block_rows)
        values, gradients, loadings = np.split(means, [1, 1 + len(fit.estimate.theta)], axis=1)
        inner = self.hierarchy[-1]
        gradients = gradients + loadings @ inner.gradients.reshape(loadings.shape[1], -1)
        of_effects = self._covariance(loadings.T.reshape(*inner.means.shape, len(values)))
        errors, dfs = errors_and_dfs(fit, gradients)
        matrix = with_errors(fit.covariance.of(gradients), errors) + of_effects
        return Averages(values[:, 0], np.sqrt(errors**2 + of_effects.diagonal()), dfs, matrix)

    def _covariance(self, loadings: Array) -> Array:
        """Of m sums of the groups' effects, (U, q, m). Groups are independent given their outer effects."""
        total = np.zeros((loadings.shape[2],) * 2)
        for depth, level in reversed(list(enumerate(self.hierarchy))):
            slopes = on_outer_effects(level.covariances, self.whole.structure.levels < depth)
            rest = level.covariances - slopes @ level.covariances
            total += np.tensordot(loadings, rest @ loadings, ([0, 1], [0, 1]))
            above = np.zeros((len(self.hierarchy[depth - 1].means) if depth else 1, *loadings.shape[1:]))
            np.add.at(above, level.parents, slopes.mT @ loadings)
            loadings = above
        return total


def _with_new_groups(
    model: Hierarchical, theta: Array, hierarchy: Sequence[_Level], known: Sequence[pd.Index], table: Table
) -> tuple[list[_Level], Array]:
    """The levels with any further groups that the table has, and each of its rows' place in the last."""
    innermost, is_missing = _ids(table, model.ids)
    (factor,) = model.structure.factor(theta[None, model.n_fixed :]).value
    above = _Level(*(np.zeros_like(each[:1]) for each in hierarchy[0]))
    extended, places = [], np.zeros(len(innermost), dtype=int)
    for depth, (level, labels) in enumerate(zip(hierarchy, known, strict=True)):
        names = model.ids if depth == len(known) - 1 else str(labels.name).split(":")
        if set(names) <= set(table.names):
            ids, _ = _ids(table, names)
            own = labels.get_indexer(ids)
            own[own < 0] = labels.map(str).to_flat_index().get_indexer_for(ids[own < 0].map(str))
        else:
            ids, own = innermost, np.full(len(places), -1)
        codes, new = ids[own < 0].factorize(use_na_sentinel=False)
        parents = np.zeros(len(new), dtype=int)
        parents[codes] = places[own < 0]
        own[own < 0] = len(labels) + codes

        is_outer, root = model.structure.levels < depth, factor * (model.structure.levels == depth)[:, None]
        added = _Level(
            above.means[parents] * is_outer,
            above.covariances[parents] * np.outer(is_outer, is_outer) + root @ root.T,
            above.gradients[parents] * is_outer[:, None],
            parents,
        )
        above, places = _Level(*map(np.concatenate, zip(level, added, strict=True))), own
        extended.append(above)
    return extended, np.where(is_missing, -1, places)


def _ids(table: Table, names: Sequence[str]) -> tuple[pd.Index, Array]:
    """Each row's, and whether it is missing."""
    columns = table.read(names, names)[0]
    values = [np.asarray(columns[name]) for name in names]
    return labelled(values), np.any([pd.isna(each) for each in values], axis=0)


@dataclass(frozen=True, eq=False)
class _Shifted(MeanOfRows):
    """Its sums end with their gradients in the effects of all U innermost groups, which are U q more."""

    groups: InGroups

    @functools.cached_property
    def _places(self) -> Array:
        return self.groups.places[self.block.rows]

    @property
    def _level(self) -> _Level:
        return self.groups.hierarchy[-1]

    @functools.cached_property
    def _z(self) -> Array:
        return self.groups.whole.z(self.block)

    @functools.cached_property
    def predictors(self) -> list[Array]:
        first, *others = self.mean.model.predictors(self.mean.theta[None], self.block)
        return self._with_a_mean([first + np.vecdot(self._z, self._level.means[self._places]), *others])

    def gradients(self, slopes: Mapping[int, Array]) -> Array:
        of_shifts = np.vecmat(self._z, self._level.gradients[self._places])
        return super().gradients(slopes) + slopes[0][..., None] * of_shifts

    def other_variance(self, slopes: Mapping[int, Array]) -> Array | float:
        variances = np.vecdot(self._z, np.matvec(self._level.covariances[self._places], self._z))
        return slopes[0] ** 2 * variances

    def _change_in_z(self, change: Change) -> Array:
        pieces = [
            change.columns[term.part] @ change.bases[term.part]
            if term.part in change.columns
            else np.zeros((len(self.block), len(term.effects)))
            for term in self.groups.whole.structure.terms
        ]
        return np.hstack(pieces)

    def _moves(self, change: Change) -> dict[int, Array | float]:
        moves = super()._moves(change)
        moves[0] = moves[0] + np.vecdot(self._change_in_z(change), self._level.means[self._places])
        return moves

    def _summed(
        self,
        values: Array,
        on_designs: Mapping[int, Array],
        on_change: Mapping[int, Array],
        change: Change,
        weights: Array,
    ) -> Array:
        each = on_designs[0][..., None] * self._z + on_change[0][..., None] * self._change_in_z(change)
        of_effects = np.zeros((len(values), *self._level.means.shape))
        np.add.at(of_effects, (slice(None), self._places), each * weights[:, None])
        own = super()._summed(values, on_designs, on_change, change, weights)
        return np.hstack([own, of_effects.reshape(len(values), -1)])
