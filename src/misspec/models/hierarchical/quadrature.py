"""Any family's likelihood of a group, by adaptive quadrature.

Its derivatives are posterior moments (Louis 1982). If s is the score and H minus the Hessian of the group's
rows given u, then the group's score is E[s], and minus its Hessian is E[H] - Var[s].

In shapes, U is the number of groups in a stack, m the rows of each, and Q the number of nodes.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.models.families.family import ZERO, Family
from misspec.models.hierarchical.groups import LEVELS, stacks
from misspec.models.hierarchical.nodes import grid, in_parameters, moments, normalised, placed_nodes
from misspec.models.hierarchical.structure import Factor
from misspec.models.index_terms import IndexTerms
from misspec.models.regression.model import Regression

ROWS_PER_STACK, CELLS_PER_STACK = 2**14, 2**21
"""The most rows, and rows times nodes, whose nodes are placed at once."""
CELLS_PER_PART = 2**15
"""Rows times nodes: few enough for the cache."""


@dataclass(frozen=True, eq=False)
class Stack:
    """Some groups of like size. The family's arguments have the shape (1, U m), or (1, 1) if constant."""

    family: Family
    y: Array
    others: Sequence[Array]
    """The predictors after the first."""
    extras: Mapping[str, Array]
    is_real: Array
    """Shape (U, m): 0 for padding."""
    lines: Array
    """Shape (1 + r, U, m): the first predictor where u is zero, and what each entry of u adds to it."""
    n_nodes: int

    def _terms(self, eta: Array, order: int, rows: slice = slice(None)) -> IndexTerms:
        others = [each if each.size == 1 else each[:, rows] for each in self.others]
        extras = {name: each[:, rows] for name, each in self.extras.items()}
        return self.family.terms([], self.y[:, rows], [eta, *others], extras, order)

    @functools.cached_property
    def _loading_products(self) -> Array:
        return self.lines[1:, None] * self.lines[1:]

    def _log_posterior(self, u: Array) -> tuple[Array, Array, Array]:
        """Each group's height, slope and curvature. A family with a shortcut is concave: no height."""
        loadings, shape = self.lines[1:], (1, *self.is_real.shape)
        terms = self._terms((self.lines[0] + np.einsum("ua,aum->um", u, loadings)).reshape(1, -1), 2)
        first, second = (_by_group(terms.derivative(n)[(0,) * n], shape)[:, 0] for n in (1, 2))
        height = np.zeros(len(u))
        if self.family.traits.derivatives is None:
            height = np.vecdot(_by_group(terms.loglik, shape)[:, 0], self.is_real) - np.vecdot(u, u) / 2
            is_convex = np.vecdot(second, self.is_real)[:, None] > 0  # as in the far tail of a t law
            second = np.where(is_convex, -np.abs(second), second)
        curvature = np.eye(u.shape[1]) - np.einsum("abum,um->uab", self._loading_products, second)
        return height, np.einsum("aum,um->ua", loadings, first) - u, curvature

    def posteriors(self, order: int = 0) -> Iterator[Posterior]:
        """Those of a few groups at a time."""
        (count, m), r = self.is_real.shape, len(self.lines) - 1
        u, log_weights = placed_nodes(self._log_posterior, np.zeros((count, r)), self.n_nodes)
        with_one = np.concatenate([np.ones((count, 1, u.shape[1])), u.mT], axis=1)
        size = max(CELLS_PER_PART // (m * u.shape[1]), 1)
        for start in range(0, count, size):
            own = slice(start, start + size)
            eta = np.empty((u.shape[1], *self.is_real[own].shape))
            np.matmul(with_one[own].mT, self.lines[:, own].swapaxes(0, 1), out=eta.swapaxes(0, 1))
            terms = self._terms(eta.reshape(len(eta), -1), order, slice(own.start * m, own.stop * m))
            heights = np.matvec(_by_group(terms.loglik, eta.shape), self.is_real[own])
            yield Posterior(own, *normalised(heights + log_weights[own]), with_one[own], terms, eta.shape)

    def derivatives(self, designs: Sequence[Array], z: Array, order: int) -> list[Array]:
        """The log-likelihoods, scores (U, K) and minus the Hessians (U, K, K).

        They are in the coefficients of each predictor's design, of shape (k, U, m), and then in the entries
        of F, column by column. An entry is a coefficient of the design z, times its column's u.
        """
        logliks, scores, pieces = [], [], []
        for posterior in self.posteriors(order):
            logliks.append(posterior.loglik)
            if order >= 1:
                scores.append(posterior.score_moments(designs, z))
            if order == 2:
                pieces.append(posterior.curvatures())
        found = [np.concatenate(each) for each in (logliks, *zip(*scores, strict=True))]
        if order == 2:
            slots = [Slot(x, j, 0) for j, x in enumerate(designs)]
            slots += [Slot(z, 0, a) for a in range(1, len(self.lines))]
            curvatures = {key: np.concatenate([each[key] for each in pieces]) for key in pieces[0]}
            found[2] = -_with_curvatures(found[2], slots, curvatures)
        return found[: order + 1]


class Slot(NamedTuple):
    """Coefficients that multiply a design, and an entry of [1, u], to add to a predictor."""

    design: Array
    predictor: int
    entry: int


class Posterior(NamedTuple):
    groups: slice
    """Which of a stack's they are."""
    loglik: Array
    weights: Array
    nodes: Array
    """The values of [1, u], shape (U, 1 + r, Q)."""
    terms: IndexTerms
    """Of each row at each node."""
    shape: tuple[int, ...]
    """(Q, U, m)."""

    def _partial(self, *key: int) -> Array:
        values = _by_group(self.terms.derivative(len(key))[key], self.shape)
        if self.weights.all():
            return values
        return np.where(self.weights[..., None] == 0, 0.0, values)  # they may have overflowed

    def score_moments(self, designs: Sequence[Array], z: Array) -> tuple[Array, Array]:
        slopes = [self._partial(j).mT for j in range(len(designs))]
        pieces = [x[:, self.groups].swapaxes(0, 1) @ each for x, each in zip(designs, slopes, strict=True)]
        of_z = z[:, self.groups].swapaxes(0, 1) @ slopes[0]
        pieces += [of_z * self.nodes[:, a, None] for a in range(1, self.nodes.shape[1])]
        return moments(np.concatenate(pieces, axis=1).mT, self.weights)

    def curvatures(self) -> dict[tuple[int, ...], Array]:
        """For each pair of predictors, the means of the rows' second derivatives times [1, u] [1, u]'."""
        products = (self.nodes * self.weights[:, None])[:, None] * self.nodes[:, :, None]
        flat, found = products.reshape(len(products), -1, products.shape[-1]), {}
        for key, values in self.terms.derivative(2).items():
            if values is not ZERO:
                found[key] = (flat @ self._partial(*key)).reshape(*products.shape[:3], -1)
        return found


def _with_curvatures(
    sums: Array, slots: Sequence[Slot], curvatures: Mapping[tuple[int, ...], Array]
) -> Array:
    """Add the mean of the rows' second derivatives in the slots' coefficients."""
    ends = [0, *itertools.accumulate(len(slot.design) for slot in slots)]
    for (a, left), (b, right) in itertools.combinations_with_replacement(enumerate(slots), 2):
        if (key := tuple(sorted([left.predictor, right.predictor]))) in curvatures:
            weighted = right.design * np.ascontiguousarray(curvatures[key][:, left.entry, right.entry])
            rows, columns = slice(*ends[a : a + 2]), slice(*ends[b : b + 2])
            sums[:, rows, columns] += left.design.swapaxes(0, 1) @ weighted.transpose(1, 2, 0)
            if a != b:
                sums[:, columns, rows] = sums[:, rows, columns].mT
    return sums


def _by_group(values: Array, shape: tuple[int, ...]) -> Array:
    """From the family's shape, by way of (Q, U, m), to (U, Q, m)."""
    flat = shape[0], shape[1] * shape[2]
    whole = values if values.shape == flat else np.broadcast_to(values, flat)
    return whole.reshape(shape).swapaxes(0, 1)


@dataclass(frozen=True, eq=False)
class Quadrature:
    """The likelihood of some G groups, for a batch of R parameter vectors or data sets."""

    regression: Regression
    rows: Block
    sizes: Array
    z: Array
    """The design of the random effects, shape (n, q)."""
    theta: Array
    """The regression's own parameters."""
    factor: Factor
    n_nodes: int

    @property
    def _batch(self) -> int:
        return max([len(self.theta), *map(len, self.rows.draws.values())])

    def _stacks(self) -> Iterator[tuple[Array, Array, Array, Stack]]:
        """With each, its groups' places among all R G, their rows, and those rows of z."""
        family, count = self.regression.family, len(self.sizes)
        predictors, extras = (
            self.regression.predictors(self.theta, self.rows),
            self.regression.extras(self.rows),
        )
        starts = np.cumsum(self.sizes) - self.sizes
        n_nodes, design = len(grid(self.n_nodes, self.factor.value.shape[2])[0]), self.z.T
        most_rows = min(ROWS_PER_STACK, CELLS_PER_STACK // n_nodes)
        for chosen, places, is_real in stacks(np.tile(self.sizes, self._batch), most_rows):
            members, groups = np.divmod(chosen, count)
            rows = starts[groups, None] + places
            pick = functools.partial(_picked, members, rows)
            z = design.take(rows, axis=1) * is_real
            factors = self.factor.value[members if len(self.theta) > 1 else [0]]
            fixed = pick(predictors[0]).reshape(1, *rows.shape)
            lines = np.concatenate([fixed, np.einsum("uqr,qum->rum", factors, z)])
            others = [each if each.size == 1 else pick(each) for each in predictors[1:]]
            y, columns = pick(self.rows.column("y")), {name: pick(each) for name, each in extras.items()}
            yield chosen, rows, z, Stack(family, y, others, columns, is_real, lines, self.n_nodes)

    def derivatives(self, order: int) -> tuple[Array, ...]:
        """As `DenseTerms` holds them."""
        designs = [np.ascontiguousarray(x) for x in self.regression.designs(self.rows) if order]
        k, n_entries = self.theta.shape[1], self.factor.value[0].size
        shape = self._batch, len(self.sizes)
        found = [np.empty((np.prod(shape), *[k + n_entries] * n)) for n in range(order + 1)]
        for chosen, rows, z, stack in self._stacks():
            own = [x.take(rows, axis=1) * stack.is_real for x in designs]
            own += [stack.is_real[None]] * len(self.regression.family.auxiliary)
            for out, values in zip(found, stack.derivatives(own, z, order), strict=True):
                out[chosen] = values
        loglik, *rest = (values.reshape(*shape, *values.shape[1:]) for values in found)
        return (loglik, *in_parameters(self.factor, *rest)) if rest else (loglik,)

    def nodes(self) -> Iterator[tuple[Array, Array, Array]]:
        """Some groups at a time: their places, effects at the nodes (U, Q, q), and posterior weights."""
        (factor,) = self.factor.value
        for chosen, _, _, stack in self._stacks():
            for posterior in stack.posteriors():
                yield chosen[posterior.groups], (factor @ posterior.nodes[:, 1:]).mT, posterior.weights

    def effects(self) -> list[tuple[Array, Array, Array]]:
        """For the one level, each group's code, posterior mean (G, q) and covariance (G, q, q)."""
        (factor,), count = self.factor.value, len(self.sizes)
        means, covariances = np.empty((count, len(factor))), np.empty((count, len(factor), len(factor)))
        for own, effects, weights in self.nodes():
            means[own], covariances[own] = moments(effects, weights)
        return [(self.rows.columns[LEVELS][np.cumsum(self.sizes) - 1, 0], means, covariances)]


def _picked(members: Array, rows: Array, values: Array) -> Array:
    """From shape (R or 1, n or 1) to (1, U m)."""
    if values.shape[1] == 1:
        rows = np.zeros_like(rows)
    picked = values[0][rows] if len(values) == 1 else values[members[:, None], rows]
    return picked.reshape(1, -1)
