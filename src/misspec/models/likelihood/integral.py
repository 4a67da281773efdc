"""The integral of a user's likelihood over the parameters that vary between groups.

The nodes and the posterior moments are those of `hierarchical/nodes.py`. The effects F u are added to
the parameters on the scale of their link. N is the number of groups in all the members of a batch.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.link import Link, chained
from misspec.core.sample import GROUP_CODE
from misspec.core.tolerances import NEGLIGIBLE_NODE
from misspec.models.hierarchical.nodes import in_parameters, moments, normalised, placed_nodes
from misspec.models.hierarchical.structure import Factor
from misspec.models.likelihood.given_effects import GivenEffects
from misspec.models.likelihood.row import PRESENT

CELLS_PER_STACK = 2**19
"""Entries in the Hessians of some groups at all their nodes."""
SURVEY_POINTS = (1, 31, 9, 5)
"""For each number of effects, how many values of each are tried before the search for a mode."""


@dataclass(frozen=True, eq=False)
class UserIntegral:
    given: GivenEffects
    block: Block
    theta: Array
    """The user's own parameters, shape (R, k)."""
    link: Link
    random: Array
    """The places of those that vary."""
    factor: Factor
    n_nodes: int

    @functools.cached_property
    def _shape(self) -> tuple[int, int]:
        return max([len(self.theta), *map(len, self.block.draws.values())]), len(self.block)

    def _by_group(self, values: Array) -> Array:
        """From the shape (R or 1, G or 1, ...) to (N, ...)."""
        rest = values.shape[2:]
        return np.broadcast_to(values, (*self._shape, *rest)).reshape(np.prod(self._shape), *rest)

    @functools.cached_property
    def _columns(self) -> dict[str, Array]:
        names = (*self.given.program.columns, PRESENT)
        return {name: self._by_group(self.block.column(name)) for name in names}

    @functools.cached_property
    def _centres(self) -> Array:
        return self._by_group(self.link(self.theta)[:, None])

    @functools.cached_property
    def _factors(self) -> Array:
        return self._by_group(self.factor.value[:, None])

    def _at(self, groups: Array, u: Array, order: int) -> list[Array]:
        """The terms of U groups at nodes of shape (U, Q, r), with derivatives on the scale of the link."""
        points = np.repeat(self._centres[groups, None], u.shape[1], axis=1)
        points[..., self.random] += u @ self._factors[groups].mT
        points = points.reshape(-1, points.shape[2])
        found = self.given.at(self.link.inverse(points), self._columns, groups.repeat(u.shape[1]), order)
        if order == 1:
            found[1] = found[1] * self.link.slope(points)
        if order == 2:
            found[1:] = self.link.derivatives(points, *found[1:])
        return [each.reshape(*u.shape[:2], *each.shape[1:]) for each in found]

    def _log_posterior(self, u: Array) -> tuple[Array, Array, Array]:
        loglik, scores, hessians = (each[:, 0] for each in self._at(np.arange(len(u)), u[:, None], 2))
        slope = np.vecmat(scores[:, self.random], self._factors) - u
        curvature = self._factors.mT @ hessians[:, *np.ix_(self.random, self.random)] @ self._factors
        return loglik - np.vecdot(u, u) / 2, slope, curvature + np.eye(u.shape[1])

    def _highest(self) -> Array:
        """Each group's best u on a coarse grid, since a user's posterior may have several hills."""
        count, _, r = self._factors.shape
        points = np.array(list(itertools.product(*[np.linspace(-3, 3, SURVEY_POINTS[r])] * r)))
        loglik = self._at(np.arange(count), np.broadcast_to(points, (count, *points.shape)), 0)[0]
        heights = np.where(np.isfinite(loglik), loglik, -np.inf) - np.vecdot(points, points) / 2
        return points[heights.argmax(axis=1)]

    @functools.cached_property
    def _nodes(self) -> tuple[Array, Array]:
        return placed_nodes(self._log_posterior, self._highest(), self.n_nodes)

    @np.errstate(all="ignore")
    def missed(self) -> Array:
        """What each group's log-likelihood would gain from a hill beyond its nodes, by Laplace's method."""
        (count, _, r), gains = self._factors.shape, np.zeros(len(self._factors))
        nodes, _ = self._nodes
        least, most = nodes.min(axis=1), nodes.max(axis=1)
        logliks = np.concatenate([loglik for loglik, *_ in self._posteriors(0)])
        for start in np.vstack([distance * np.eye(r) for distance in (-3, -1.5, 1.5, 3)]):
            modes, log_weights = placed_nodes(self._log_posterior, np.tile(start, (count, 1)), 1)
            masses = (self._at(np.arange(count), modes, 0)[0] + log_weights)[:, 0]
            is_beyond = ((modes[:, 0] < least) | (modes[:, 0] > most)).any(axis=1)
            gains = np.fmax(gains, is_beyond * np.logaddexp(0, masses - logliks))
        return gains

    def _posteriors(self, order: int) -> Iterator[tuple[Array, Array, Array, list[Array]]]:
        """For some groups at a time: their log-likelihoods, nodes and weights, and the derivatives there."""
        count = len(self._factors)
        nodes, log_weights = self._nodes
        # Far out, a parameter rounds to its bound or overflows, and the function may fail.
        is_remote = log_weights < np.log(NEGLIGIBLE_NODE)
        size = max(CELLS_PER_STACK // (nodes.shape[1] * self.theta.shape[1] ** 2), 1)
        for groups in np.array_split(np.arange(count), -(-count // size)):
            (heights,) = self._at(groups, nodes[groups], 0)
            heights = np.where(is_remote[groups] & ~np.isfinite(heights), -np.inf, heights)
            loglik, weights = normalised(heights + log_weights[groups])
            is_needed = ~(weights < NEGLIGIBLE_NODE).all(axis=0)
            u, weights = nodes[groups][:, is_needed], weights[:, is_needed]
            derivatives = self._at(groups, u, order)[1:] if order else []
            for each in derivatives:
                each[weights < NEGLIGIBLE_NODE] = 0.0
            yield loglik, u, weights, derivatives

    def derivatives(self, order: int) -> tuple[Array, ...]:
        pieces = [
            (loglik, *self._moments(u, weights, derivatives))
            for loglik, u, weights, derivatives in self._posteriors(order)
        ]
        found = (np.concatenate(parts) for parts in zip(*pieces, strict=True))
        loglik, *rest = (each.reshape(*self._shape, *each.shape[1:]) for each in found)
        return (loglik, *in_parameters(self.factor, *self._in_theta(*rest))) if rest else (loglik,)

    def _moments(self, u: Array, weights: Array, derivatives: list[Array]) -> Iterator[Array]:
        """Scores and minus Hessians, in the parameters on their link and then in F, column by column.

        An entry of F acts as its row's parameter does, times its column's u.
        """
        if not derivatives:
            return
        (count, n_nodes, r), k = u.shape, self.theta.shape[1]
        parameter = np.append(np.arange(k), np.tile(self.random, r))
        multiplier = np.append(np.zeros(k, dtype=int), np.repeat(1 + np.arange(r), len(self.random)))
        with_one = np.concatenate([np.ones((count, n_nodes, 1)), u], axis=2)
        mean, variance = moments(derivatives[0][..., parameter] * with_one[..., multiplier], weights)
        yield mean
        for hessians in derivatives[1:]:
            products = np.einsum("uq,uqa,uqb->uabq", weights, with_one, with_one).reshape(count, -1, n_nodes)
            means = (products @ hessians.reshape(count, n_nodes, -1)).reshape(count, 1 + r, 1 + r, k, k)
            yield means[:, multiplier[:, None], multiplier, parameter[:, None], parameter] - variance

    def _in_theta(self, scores: Array, hessians: Array | None = None) -> tuple[Array, ...]:
        """From the scale of the link to the user's own."""
        centres, entries = self.link(self.theta)[:, None], [(0, 0), (0, 0), (0, self.factor.value[0].size)]
        inverse = 1 / self.link.slope(centres)
        slope = np.pad(inverse, entries, constant_values=1.0)
        bend = np.pad(-self.link.bend(centres) * inverse, entries)
        return (scores * slope,) if hessians is None else chained(scores, hessians, slope, bend)

    @np.errstate(all="ignore")
    def effects(self) -> list[tuple[Array, Array, Array]]:
        (factor,) = self.factor.value
        pieces = [moments(u @ factor.T, weights) for _, u, weights, _ in self._posteriors(0)]
        means, covariances = map(np.concatenate, zip(*pieces, strict=True))
        return [(self.block.columns[GROUP_CODE], means, covariances)]
