"""The expected response of rows, averaged over the posteriors of their own groups' effects.

A group's q effects are m + R t, where m is their posterior mean, R a root of their covariance, and t runs
over the quadrature's nodes. The errors allow for m and R to move with theta. A closed form has a linear mean,
so its R has no columns. A group that the fit has not seen has no rows, so its posterior is the prior.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.sample import GROUP_CODE
from misspec.core.stream import STRETCH
from misspec.core.tolerances import NEGLIGIBLE_NODE
from misspec.errors import DataError, listing
from misspec.estimation.estimate import Estimate
from misspec.inference.effects.averages import Averages, RowQuantities, errors_and_dfs, mean_of_rows
from misspec.inference.effects.population import Population
from misspec.inference.estimates import Fitted, with_errors
from misspec.inference.hierarchical.group_effects import (
    Posteriors,
    hierarchical_model,
    on_outer_effects,
    parents_of,
    with_gradients,
)
from misspec.io.data import as_table
from misspec.io.table import Table
from misspec.models.hierarchical.groups import LEVELS, labelled
from misspec.models.hierarchical.marginal import normal_rule
from misspec.models.hierarchical.model import Hierarchical
from misspec.models.hierarchical.quadrature import Quadrature
from misspec.models.regression.means import Change, Mean, MeanOfRows

PRIOR_NODES = 128
"""For a new group, whose effects add one normal variable to each row's predictor."""


class _Level(NamedTuple):
    """The posteriors of its U groups."""

    coefficients: Array
    """[m, R], of shape (U, q, 1 + r)."""
    covariances: Array
    gradients: Array
    """Of the coefficients, in theta."""
    parents: Array
    """The groups' places in the level above."""


@dataclass(frozen=True, eq=False, kw_only=True)
class InGroups(Mean):
    whole: Hierarchical
    hierarchy: Sequence[_Level]
    """From the outermost level."""
    places: Array
    """For each position in the table, its group's place in the innermost level, or -1 if it has no id."""
    nodes: Array
    """The values of t for each fitted group, shape (U, Q, r)."""
    node_weights: Array

    is_conditional = True

    @classmethod
    def of_fit(cls, fit: Fitted, data: Any) -> InGroups:
        model, theta = hierarchical_model(fit), fit.estimate.theta

        def coefficients(posteriors: Posteriors) -> Array:
            return _coefficients(model, posteriors.means, posteriors.covariances)

        found, rows = list(with_gradients(fit.estimate, coefficients)), model.ungrouped(fit.estimate.sample)
        codes = [posteriors.codes for posteriors, _ in found]
        hierarchy = [
            _Level(coefficients(posteriors), posteriors.covariances, gradients, parents)
            for (posteriors, gradients), parents in zip(found, parents_of(fit.estimate), strict=True)
        ]
        nodes, weights = _standard_nodes(model, fit.estimate, hierarchy[-1].coefficients)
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
            plain.model,
            plain.theta,
            plain.steps,
            jacobian,
            whole=model,
            hierarchy=hierarchy,
            places=places,
            nodes=nodes,
            node_weights=weights,
        )

    @property
    def block_rows(self) -> int:
        if not self.nodes.size:
            return super().block_rows
        n_nodes = self.nodes.shape[1] + PRIOR_NODES * (self.places.max() >= len(self.nodes))
        return int(max(16 * super().block_rows // max(n_nodes, 16), 16))

    def on(self, block: Block) -> MeanOfRows:
        return OverPosteriors(self, block, self, is_averaged=self.nodes.size > 0)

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
        """For these very rows and groups, whose effects would be uncertain even if theta were known.

        That variance is to second order in t, as an effect can be flat at the mean and fall on both sides.
        """
        means, _ = mean_of_rows(fit, quantities.totals, population, quantities.block_rows)
        values, gradients, loadings = np.split(means, [1, 1 + len(fit.estimate.theta)], axis=1)
        inner = self.hierarchy[-1]
        gradients = gradients + loadings @ inner.gradients.reshape(loadings.shape[1], -1)
        loadings = loadings.T.reshape(*inner.coefficients.shape, len(values))
        bends = np.einsum("uqa,uqbm->uabm", inner.coefficients[..., 1:], loadings[:, :, 1:])
        of_effects = self._covariance(loadings[:, :, 0]) + np.einsum("uabm,uabn->mn", bends, bends) / 2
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
            above = np.zeros((len(self.hierarchy[depth - 1].parents) if depth else 1, *loadings.shape[1:]))
            np.add.at(above, level.parents, slopes.mT @ loadings)
            loadings = above
        return total


def _coefficients(model: Hierarchical, means: Array, covariances: Array) -> Array:
    if model.has_closed_form:
        return means[..., None]
    values, vectors = np.linalg.eigh(covariances)
    roots = (vectors * np.sqrt(np.maximum(values, 0))[:, None]) @ vectors.mT
    return np.concatenate([means[..., None], roots], axis=-1)


def _standard_nodes(model: Hierarchical, estimate: Estimate, coefficients: Array) -> tuple[Array, Array]:
    """Each group's values of t and their weights, in the order of the codes."""
    if model.has_closed_form:
        return np.empty((0, 1, 0)), np.empty((0, 1))

    def of_block(block: Block) -> tuple[list[Array], ...]:
        integral = model.integral(estimate.theta[None], block)
        assert isinstance(integral, Quadrature)
        places, effects, weights = zip(*integral.nodes(), strict=True)
        return [block.columns[GROUP_CODE][each] for each in places], list(effects), list(weights)

    codes, effects, weights = map(np.concatenate, estimate.sample.total(of_block, model.hints.block_rows))
    order, is_needed = np.argsort(codes), (weights > NEGLIGIBLE_NODE).any(axis=0)
    deviations = effects[np.ix_(order, is_needed)] - coefficients[:, None, :, 0]
    inverses = np.linalg.pinv(coefficients[..., 1:], hermitian=True)
    return deviations @ inverses, weights[np.ix_(order, is_needed)]


def _with_new_groups(
    model: Hierarchical, theta: Array, hierarchy: Sequence[_Level], known: Sequence[pd.Index], table: Table
) -> tuple[list[_Level], Array]:
    """The levels with any further groups that the table has, and each of its rows' place in the last."""
    innermost, is_missing = _ids(table, model.ids)
    (factor,), (first,), _ = model.structure.factor(theta[None, model.n_fixed :])
    above = _Level(*(np.zeros_like(each[:1]) for each in hierarchy[0]))
    of_prior = np.zeros_like(above.gradients)
    if not model.has_closed_form:  # only R R' matters, so R may move as F does, turned alike
        left, _, right = np.linalg.svd(factor, full_matrices=False)
        of_prior[0, :, 1:, model.n_fixed :] = np.moveaxis(first @ (left @ right).T, 0, -1)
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
        covariances = above.covariances[parents] * np.outer(is_outer, is_outer) + root @ root.T
        added = _Level(
            _coefficients(model, above.coefficients[parents, :, 0] * is_outer, covariances),
            covariances,
            above.gradients[parents] * is_outer[:, None, None] + of_prior,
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
class OverPosteriors(MeanOfRows):
    """The family's predictors are followed by the r entries of z' R.

    Sums end with their gradients in the coefficients of all U innermost groups, which are U q (1 + r) more.
    """

    groups: InGroups
    is_averaged: bool
    """If not, the mean is at m."""

    @functools.cached_property
    def _places(self) -> Array:
        return self.groups.places[self.block.rows]

    @property
    def _level(self) -> _Level:
        return self.groups.hierarchy[-1]

    @functools.cached_property
    def _z(self) -> Array:
        return self.groups.whole.z(self.block)

    @property
    def _spreads(self) -> range:
        """Their places among the predictors."""
        return range(len(self.designs), len(self.designs) + self.groups.nodes.shape[2])

    @property
    def _steps(self) -> Mapping[int, float]:
        return {**self.mean.steps, **dict.fromkeys(self._spreads, self.mean.steps[0])}

    def _shifts(self, z: Array) -> Array:
        """z' [m, R], of shape (1 + r, n)."""
        return np.vecmat(z, self._level.coefficients[self._places]).T

    @functools.cached_property
    def predictors(self) -> list[Array]:
        first, *others = self.mean.model.predictors(self.mean.theta[None], self.block)
        shift, *spreads = self._shifts(self._z)[:, None]
        return self._with_a_mean([first + shift, *others, *spreads])

    def _with_a_mean(self, predictors: list[Array]) -> list[Array]:
        super()._with_a_mean(predictors[: self._spreads.start])
        return predictors

    @functools.cached_property
    def _posteriors(self) -> tuple[Array, Array, Array]:
        """Whether each row's group is new, and if not, its nodes (r, Q, n) and their weights (Q, n)."""
        is_new = self._places >= len(self.groups.nodes)
        places = np.where(is_new, 0, self._places)
        return is_new, self.groups.nodes[places].T.copy(), self.groups.node_weights[places].T * ~is_new

    def value(self, predictors: Sequence[Array]) -> Array:
        (first, *others), spreads = predictors[: self._spreads.start], predictors[self._spreads.start :]
        if not self.is_averaged:
            return super().value([first, *others])
        is_new, nodes, weights = self._posteriors
        shifts = np.einsum("an,aqn->qn", np.concatenate(spreads), nodes)
        if is_new.any():
            points, masses = normal_rule(PRIOR_NODES)
            shifts = np.vstack([shifts, np.outer(points, np.linalg.norm(spreads, axis=0))])
            weights = np.vstack([weights, np.outer(masses, is_new)])
        values = super().value([first + np.where(weights > 0, shifts, 0.0), *others])
        return np.einsum("lqn,qn->ln", values.reshape(-1, *weights.shape), weights)

    def _of_shifts(self, slopes: Mapping[int, Array]) -> Array:
        """Shape (L, n, 1 + r)."""
        return np.stack([slopes[j] for j in (0, *self._spreads)], axis=-1)

    def gradients(self, slopes: Mapping[int, Array]) -> Array:
        moves = np.einsum("nq,nqak->nak", self._z, self._level.gradients[self._places])
        return super().gradients(slopes) + np.vecmat(self._of_shifts(slopes), moves)

    def at_centre(self) -> MeanOfRows | None:
        return replace(self, is_averaged=False) if self.is_averaged else None

    def other_variance(self, slopes: Mapping[int, Array]) -> Array | float:
        variances = np.vecdot(self._z, np.matvec(self._level.covariances[self._places], self._z))
        squares = self._of_shifts(slopes) ** 2
        return (squares[..., 0] + squares[..., 1:].sum(axis=-1) / 2) * variances

    def _change_in_z(self, change: Change) -> Array:
        pieces = [
            change.columns[term.part] @ change.bases[term.part]
            if term.part in change.columns
            else np.zeros((len(self.block), len(term.effects)))
            for term in self.groups.whole.structure.terms
        ]
        return np.hstack(pieces)

    def _moves(self, change: Change) -> dict[int, Array | float]:
        moves, (shift, *spreads) = super()._moves(change), self._shifts(self._change_in_z(change))
        moves[0] = moves[0] + shift
        moves.update(zip(self._spreads, spreads, strict=True))
        return moves

    def _summed(
        self,
        values: Array,
        on_designs: Mapping[int, Array],
        on_change: Mapping[int, Array],
        change: Change,
        weights: Array,
    ) -> Array:
        each = self._of_shifts(on_designs)[:, :, None] * self._z[..., None]
        each += self._of_shifts(on_change)[:, :, None] * self._change_in_z(change)[..., None]
        of_effects = np.zeros((len(values), *self._level.coefficients.shape))
        np.add.at(of_effects, (slice(None), self._places), each * weights[:, None, None])
        own = super()._summed(values, on_designs, on_change, change, weights)
        return np.hstack([own, of_effects.reshape(len(values), -1)])
