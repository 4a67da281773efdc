"""Any family's likelihood of a group, by adaptive Gauss-Hermite quadrature (Liu and Pierce 1994).

Its derivatives are posterior moments (Louis 1982). If s is the score and H minus the Hessian of the group's
rows given u, then the group's score is E[s], and minus its Hessian is E[H] - Var[s].

In shapes, U is the number of groups in a stack, m the rows of each, and Q the number of nodes.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import roots_hermitenorm

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.tolerances import MODE_DECREMENT, SHORTEST_STEP
from misspec.models.families.family import ZERO, Family
from misspec.models.hierarchical.groups import LEVELS, stacks
from misspec.models.hierarchical.structure import Factor
from misspec.models.index_terms import IndexTerms
from misspec.models.regression.model import Regression

CELLS_PER_STACK = 2**16
"""Rows times nodes: few enough for the cache."""
MOST_MODE_STEPS = 100
"""Far above the mode of a count, each step comes down by only 1."""
LEAST_CURVATURE = 0.25
"""What stands in where a log-density is not concave, so that the posterior is flatter than the prior."""

type LogPosterior = Callable[[Array], tuple[Array, Array, Array]]
"""From u, each group's height, slope and curvature."""


@functools.cache
def grid(n_nodes: int, n_dimensions: int) -> tuple[Array, Array]:
    """The nodes (Q, r), and the log of each one's weight over its normal density."""
    points, weights = roots_hermitenorm(n_nodes)
    log_weights = np.log(weights / weights.sum())
    places = np.array(list(itertools.product(range(n_nodes), repeat=n_dimensions)), dtype=int)
    nodes, log_products = points[places], log_weights[places].sum(axis=1)
    return nodes, log_products + np.vecdot(nodes, nodes) / 2


def _modes(log_posterior: LogPosterior, shape: tuple[int, int]) -> tuple[Array, Array]:
    """Each posterior's mode, and a root of its inverse curvature. Each group steps on its own."""
    mode = np.zeros(shape)
    height, slope, curvature = log_posterior(mode)
    root, length = _inverse_root(curvature), np.ones(len(mode))
    for _ in range(MOST_MODE_STEPS):
        step = np.matvec(root, np.vecmat(slope, root))
        decrement = np.vecdot(step, slope)
        if not (is_moving := (decrement > MODE_DECREMENT) & (length > SHORTEST_STEP)).any():
            break
        trial = mode + length[:, None] * step
        new_height, new_slope, curvature = log_posterior(trial)
        onward = np.vecdot(new_slope, step)
        is_taken = is_moving & (onward > -0.5 * decrement) & (new_height >= height)
        shrink = np.clip(np.nan_to_num(decrement / (decrement - onward)), 0.1, 0.5)
        length = np.where(is_taken, 1.0, length * shrink)
        for kept, new in (mode, trial), (height, new_height), (slope, new_slope):
            kept[is_taken] = new[is_taken]
        root[is_taken] = _inverse_root(curvature[is_taken])
    return mode + step * (decrement <= MODE_DECREMENT)[:, None], root


def placed_nodes(log_posterior: LogPosterior, shape: tuple[int, int], n_nodes: int) -> tuple[Array, Array]:
    """For u of this shape, each group's nodes (U, Q, r) and the logs of their weights under the prior."""
    nodes, log_weights = grid(n_nodes, shape[1])
    mode, root = _modes(log_posterior, shape)
    u = mode[:, None] + nodes @ root.mT
    log_volumes = np.log(root.diagonal(axis1=1, axis2=2)).sum(axis=1, keepdims=True)
    return u, log_weights + log_volumes - np.einsum("uqr,uqr->uq", u, u) / 2


def normalised(heights: Array) -> tuple[Array, Array]:
    """From the logs of the nodes' contributions, each group's log-likelihood and its posterior weights."""
    top = heights.max(axis=1, keepdims=True)
    weights = np.exp(heights - top)
    total = weights.sum(axis=1, keepdims=True)
    return (top + np.log(total))[:, 0], weights / total


def moments(values: Array, weights: Array) -> tuple[Array, Array]:
    """The posterior means and covariances of values of shape (U, Q, k)."""
    means = np.vecmat(weights, values)
    deviations = values - means[:, None]
    return means, (deviations.mT * weights[:, None]) @ deviations


def in_parameters(factor: Factor, scores: Array, hessians: Array | None = None) -> Iterator[Array]:
    """The chain rule, from the entries of F to the parameters that give it."""
    (batch, v), n_entries = factor.first.shape[:2], factor.value[0].size
    k = scores.shape[-1] - n_entries
    jacobian = np.zeros((batch, k + v, k + n_entries))
    jacobian[:, :k, :k] = np.eye(k)
    jacobian[:, k:, k:] = factor.first.mT.reshape(batch, v, n_entries)
    yield jacobian @ scores.mT
    if hessians is not None:
        hessians = jacobian[:, None] @ hessians @ jacobian.mT[:, None]
        bend = scores[..., k:] @ factor.second.mT.reshape(batch, v * v, n_entries).mT
        hessians[..., k:, k:] -= bend.reshape(*bend.shape[:2], v, v)
        yield np.moveaxis(hessians, 1, -1)


@dataclass(frozen=True, eq=False)
class Stack:
    """Some groups of like size. The family's arguments have the shape (1, U m), or (1, 1) if constant."""

    family: Family
    y: Array
    predictors: Sequence[Array]
    """Without the random effects."""
    extras: Mapping[str, Array]
    is_real: Array
    """Shape (U, m): 0 for padding."""
    loadings: Array
    """Shape (U, m, r): what each entry of u adds to the first predictor."""
    n_nodes: int

    def _terms(self, eta: Array, order: int) -> IndexTerms:
        return self.family.terms([], self.y, [eta, *self.predictors[1:]], self.extras, order)

    def _by_group(self, values: Array, count: int) -> Array:
        """From the family's shape to (U, count, m)."""
        shape = count, self.is_real.size
        whole = values if values.shape == shape else np.broadcast_to(values, shape)
        return whole.reshape(count, *self.is_real.shape).swapaxes(0, 1)

    def _log_posterior(self, u: Array) -> tuple[Array, Array, Array]:
        """Each group's height, slope and curvature. A family with a shortcut is concave: no height."""
        terms = self._terms(self.predictors[0] + (u[:, None] @ self.loadings.mT).reshape(1, -1), 2)
        first, second = (self._by_group(terms.derivative(n)[(0,) * n], 1) for n in (1, 2))
        height = np.zeros(len(u))
        if self.family.traits.derivatives is None:
            height = np.vecdot(self._by_group(terms.loglik, 1)[:, 0], self.is_real) - np.vecdot(u, u) / 2
            is_convex = np.matvec(second, self.is_real)[..., None] > 0  # as in the far tail of a t law
            second = np.where(is_convex, -np.abs(second), second)
        curvature = np.eye(u.shape[1]) - (self.loadings.mT * second) @ self.loadings
        return height, (first @ self.loadings)[:, 0] - u, curvature

    def posterior(self, order: int = 0) -> Posterior:
        count, _, n_dimensions = self.loadings.shape
        u, log_weights = placed_nodes(self._log_posterior, (count, n_dimensions), self.n_nodes)
        eta = np.empty((u.shape[1], *self.is_real.shape))
        fixed = self.predictors[0].reshape(len(u), 1, -1)
        with_one = np.concatenate([u, np.ones((*u.shape[:2], 1))], axis=2)
        np.matmul(with_one, np.concatenate([self.loadings.mT, fixed], axis=1), out=eta.swapaxes(0, 1))
        terms = self._terms(eta.reshape(len(eta), -1), order)
        heights = np.matvec(self._by_group(terms.loglik, len(eta)), self.is_real)
        loglik, weights = normalised(heights + log_weights)
        return Posterior(loglik, u, weights, terms)

    def derivatives(self, designs: Sequence[Array], z: Array, order: int) -> Iterator[Array]:
        """The log-likelihoods, scores (U, K) and minus the Hessians (U, K, K).

        They are in the coefficients of each predictor's design, of shape (U, m, k), and then in the entries
        of F, column by column. An entry is a coefficient of the design z, times its column's u.
        """
        loglik, u, weights, terms = self.posterior(order)
        yield loglik
        is_lost = None if weights.all() else (weights == 0)[..., None]

        def partial(*key: int) -> Array:
            values = self._by_group(terms.derivative(len(key))[tuple(sorted(key))], weights.shape[1])
            return values if is_lost is None else np.where(is_lost, 0.0, values)  # they may have overflowed

        of_z = z.mT @ partial(0).mT
        pieces = [x.mT @ partial(j).mT for j, x in enumerate(designs)]
        scores = np.concatenate([*pieces, *(of_z * own[:, None] for own in np.moveaxis(u, 2, 0))], axis=1)
        mean = np.matvec(scores, weights)
        yield mean

        scores -= mean[..., None]
        hessians = (scores * -weights[:, None]) @ scores.mT
        slots = [
            *((j, x, 1.0) for j, x in enumerate(designs)),
            *((0, z, own) for own in np.moveaxis(u, 2, 0)),
        ]
        ends = [0, *itertools.accumulate(x.shape[2] for _, x, _ in slots)]
        for a, b in itertools.combinations_with_replacement(range(len(slots)), 2):
            (j, left, of_left), (m, right, of_right) = slots[a], slots[b]
            if terms.derivative(2)[min(j, m), max(j, m)] is not ZERO:
                curvature = (weights * of_left * of_right)[:, None] @ partial(j, m)
                rows, columns = slice(*ends[a : a + 2]), slice(*ends[b : b + 2])
                hessians[:, rows, columns] -= (left.mT * curvature) @ right
                hessians[:, columns, rows] = hessians[:, rows, columns].mT
        yield hessians


class Posterior(NamedTuple):
    loglik: Array
    nodes: Array
    """The values of u, shape (U, Q, r)."""
    weights: Array
    terms: IndexTerms
    """Of each row at each node."""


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
        n_cells = len(grid(self.n_nodes, self.factor.value.shape[2])[0]) * (1 + len(predictors) ** 2 // 8)
        for chosen, places, is_real in stacks(np.tile(self.sizes, self._batch), CELLS_PER_STACK // n_cells):
            members, groups = np.divmod(chosen, count)
            rows = starts[groups, None] + places
            pick = functools.partial(_picked, members, rows)
            z = self.z.take(rows, axis=0) * is_real[..., None]
            factor = self.factor.value[members if len(self.theta) > 1 else 0]
            own = [pick(predictors[0]), *(each if each.size == 1 else pick(each) for each in predictors[1:])]
            y, columns = pick(self.rows.column("y")), {name: pick(each) for name, each in extras.items()}
            yield chosen, rows, z, Stack(family, y, own, columns, is_real, z @ factor, self.n_nodes)

    def derivatives(self, order: int) -> tuple[Array, ...]:
        """As `DenseTerms` holds them."""
        designs = [np.ascontiguousarray(x.T) for x in self.regression.designs(self.rows)]
        k, n_entries = self.theta.shape[1], self.factor.value[0].size
        shape = self._batch, len(self.sizes)
        found = [np.empty((np.prod(shape), *[k + n_entries] * n)) for n in range(order + 1)]
        for chosen, rows, z, stack in self._stacks():
            ones = stack.is_real[..., None]
            own = [x.take(rows, axis=0) * ones for x in designs if order] + [ones] * len(
                self.regression.family.auxiliary
            )
            for out, values in zip(found, stack.derivatives(own, z, order), strict=False):
                out[chosen] = values
        loglik, *rest = (values.reshape(*shape, *values.shape[1:]) for values in found)
        return (loglik, *in_parameters(self.factor, *rest)) if rest else (loglik,)

    def effects(self) -> list[tuple[Array, Array, Array]]:
        """For the one level, each group's code, posterior mean (G, q) and covariance (G, q, q)."""
        (factor,), count = self.factor.value, len(self.sizes)
        means, covariances = np.empty((count, len(factor))), np.empty((count, len(factor), len(factor)))
        for chosen, _, _, stack in self._stacks():
            posterior = stack.posterior()
            means[chosen], covariances[chosen] = moments(posterior.nodes @ factor.T, posterior.weights)
        return [(self.rows.columns[LEVELS][np.cumsum(self.sizes) - 1, 0], means, covariances)]


def _picked(members: Array, rows: Array, values: Array) -> Array:
    """From shape (R or 1, n or 1) to (1, U m)."""
    if values.shape[1] == 1:
        rows = np.zeros_like(rows)
    picked = values[0][rows] if len(values) == 1 else values[members[:, None], rows]
    return picked.reshape(1, -1)


def _inverse_root(curvature: Array) -> Array:
    """A triangular L for which L L' is the inverse, by Gram and Schmidt's method on all groups at once."""
    root = np.zeros_like(curvature) + np.eye(curvature.shape[1])
    for b in range(curvature.shape[1]):
        column = root[..., b]
        for a in range(b):
            column -= np.vecdot(root[..., a], curvature[:, b])[:, None] * root[..., a]
        size = np.vecdot(column, np.matvec(curvature, column))
        column /= np.sqrt(np.maximum(size, LEAST_CURVATURE * np.vecdot(column, column)))[:, None]
    return root
