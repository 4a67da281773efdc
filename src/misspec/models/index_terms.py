"""Terms of a model whose log-density depends on theta only through a few linear predictors.

The family is differentiated in those predictors alone. Everything else is a matrix product with the designs.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.products import column_sums, cross_product
from misspec.core.quadratic_forms import Designs, Matrices, Symmetric, copies, weighted_forms
from misspec.core.terms import LIGHT_LEVERAGE, MOST_SWEEPS, Terms, weighted
from misspec.core.tolerances import SETTLED_SWEEP

Partials = dict[tuple[int, ...], Array]
"""Derivatives of one order, keyed by sorted predictors such as (0, 0, 1). Third ones left out are zero."""

SHORT_RUN, FEW_PRODUCTS = 100, 50
"""Short runs of unequal length are not worth gathering, for so few products of columns."""


@dataclass(frozen=True, eq=False)
class IndexTerms(Designs, Terms):
    density: Callable[[], Array]
    partials: Iterator[Partials]
    """Yields the first, second and third derivatives of the log-density, each only when asked."""
    scales: frozenset[int] = frozenset()
    """The predictors that leave-one-out steps keep apart from the others."""
    known: list[Partials] = field(default_factory=list)

    def derivative(self, order: int) -> Partials:
        while len(self.known) < order:
            self.known.append(next(self.partials))
        return self.known[order - 1]

    @property
    def slopes(self) -> list[Array]:
        return [self.derivative(1)[j,] for j in range(len(self.stored))]

    @functools.cached_property
    def loglik(self) -> Array:
        return self.density()

    @functools.cached_property
    def scores(self) -> Array:
        return self._spread(self.slopes)

    def gradient(self, weights: Array | None = None) -> Array:
        sums = [column_sums(x, s, weights) for s, x in zip(self.slopes, self.stored, strict=True)]
        return sums[0] if len(sums) == 1 else np.concatenate(sums, axis=-1)

    def outer(self, weights: Array | None = None) -> Array:
        return self._outer(self.slopes, weights)

    def hessian(self, weights: Array | None = None) -> Array:
        return -self._cross_products(self.derivative(2), weights)

    def traces(self, matrices: Array) -> Array:
        second = self.derivative(2)
        parts = (-copies(j, m) * second[j, m][:, None] * self.forms(matrices, j, m) for j, m in second)
        return functools.reduce(np.add, parts)

    def hessian_times(self, vectors: Array) -> Array:
        along = [
            np.einsum("...jn,jn->...n", vectors[:, s], x)
            for s, x in zip(self.slices, self.designs, strict=True)
        ]
        return self._spread([-value for value in _symmetric_times(self.derivative(2), along)])

    def trace_gradient(self, matrices: Array, weights: Array | None = None) -> Array:
        return self.contraction_gradient(Matrices(matrices), weights, outer=0, hessian=1)

    def contraction(self, matrices: Symmetric, outer: float = 1, hessian: float = -1) -> Array:
        slopes, second = self.slopes, self.derivative(2)
        values: Partials = {
            (j, m): outer * slopes[j] * slopes[m] - hessian * second.get((j, m), 0.0) for j, m in self.pairs
        }
        return matrices.contract(self, values)

    def contraction_gradient(
        self, matrices: Symmetric, weights: Array | None, outer: float = 1, hessian: float = -1
    ) -> Array:
        slopes, known = self.slopes, self.derivative(2) | (self.derivative(3) if hessian else {})

        def partial(*key: int) -> Array | float:
            return known.get(tuple(sorted(key)), 0.0)

        def rate(j: int, m: int, c: int) -> Array:
            of_product = partial(j, c) * slopes[m] + slopes[j] * partial(m, c)
            return weighted(outer * of_product - hessian * partial(j, m, c), weights)

        def part(j: int, m: int) -> Array:
            gradients = self._spread([rate(j, m, c) for c in range(len(slopes))])
            return copies(j, m) * weighted_forms(matrices, self, j, m, gradients)

        return functools.reduce(np.add, itertools.starmap(part, self.pairs))

    def uncoupled(self, scales: Sequence[int]) -> IndexTerms:
        alone = (
            j for j, place in enumerate(self.slices) if len(self.stored[j]) == 1 and place.start in scales
        )
        return replace(self, scales=frozenset(alone))

    def hessians(self, weights: Array | None, starts: Array, ends: Array) -> Array:
        k, n = self.slices[-1].stop, self.designs[0].shape[1]
        second = {key: np.broadcast_to(value, (1, n))[0] for key, value in self._curvature(weights).items()}
        sums = np.zeros((len(starts), k, k))
        sizes = ends - starts
        lengths = np.unique(sizes)
        n_products = sum(len(self.stored[j]) * len(self.stored[m]) for j, m in second)
        is_ragged = len(lengths) > 1 and sizes.sum() == n < SHORT_RUN * len(sizes)
        if is_ragged and n_products <= FEW_PRODUCTS:
            return self._hessians_by_entry(second, starts)
        # Scattered rows are gathered quickest where each row's values lie together.
        designs = [x.T if len(lengths) == 1 else np.ascontiguousarray(x.T) for x in self.designs]
        for size in lengths:  # runs of one length are a single stacked matrix product
            runs = np.flatnonzero(sizes == size)
            rows = starts[runs, None] + np.arange(size)
            stacks = [_gather(x, rows) for x in designs]
            for (j, m), curvature in second.items():
                product = (stacks[j] * _gather(curvature, rows)[..., None]).mT @ stacks[m]
                sums[runs, self.slices[j], self.slices[m]] = product
                if j != m:
                    sums[runs, self.slices[m], self.slices[j]] = product.swapaxes(1, 2)
        return sums

    def _hessians_by_entry(self, second: Partials, starts: Array) -> Array:
        """For runs that cover the rows."""
        k = self.slices[-1].stop
        sums = np.zeros((len(starts), k, k))
        for (j, m), curvature in second.items():
            for a, left in enumerate(self.designs[j] * curvature, self.slices[j].start):
                for b, right in enumerate(self.designs[m], self.slices[m].start):
                    if a <= b:
                        sums[:, a, b] = sums[:, b, a] = np.add.reduceat(left * right, starts)
        return sums

    def inflated_outer(
        self, inverse: Array, weights: Array | None, counts: Array | None
    ) -> tuple[Array, Array]:
        """By Woodbury's identity, only a system in the predictors is solved for each row."""
        curvature = self._curvature(weights)
        spread: Partials = {(j, m): self.forms(inverse[None, None], j, m)[0] for j, m in curvature}
        hats = [copies(*key) * curvature[key] * spread[key] for key in curvature]
        leverage = functools.reduce(np.add, hats)
        light = np.abs(leverage) < LIGHT_LEVERAGE
        total = change = [weighted(slope, weights) for slope in self.slopes]
        if len(hats) == len(total):
            total = [slope / (1 - hat) for slope, hat in zip(total, hats, strict=True)]
        else:
            step = _symmetric_times(spread, change)
            negligible = SETTLED_SWEEP * sum(map(np.multiply, step, change, strict=True))
            for _ in range(MOST_SWEEPS):
                change = _symmetric_times(curvature, step)
                total = list(map(np.add, total, change, strict=True))
                step = _symmetric_times(spread, change)
                settled = sum(map(np.multiply, step, change, strict=True)) <= negligible
                if (settled | ~light).mean() > 0.998:  # the last few are quicker one by one
                    break
            light &= settled
        outer = self._outer([np.where(light, slope, 0.0) for slope in total], counts)
        return outer[0], np.where(light, leverage, np.inf)[0]

    def leverages(self, root: Array, weights: Array | None, rows: Array) -> tuple[Array, Array]:
        """H_i has the rank of the number of predictors, so it is never formed."""
        count, n = len(self.designs), self.designs[0].shape[1]
        curvature = np.zeros((len(rows), count, count))
        for (j, m), value in self._curvature(weights).items():
            curvature[:, j, m] = curvature[:, m, j] = np.broadcast_to(value, (1, n))[0, rows]
        whitened = [x[:, rows].T @ root[place] for place, x in zip(self.slices, self.designs, strict=True)]
        span, triangle = np.linalg.qr(np.stack(whitened, axis=-1))
        values, vectors = np.linalg.eigh(triangle @ curvature @ triangle.swapaxes(1, 2))
        return values, span @ vectors

    def leverage(self, hessian: Array, weights: Array | None) -> tuple[Array, int] | None:
        if any(len(design) > 1 for design in self.designs[1:]):
            return None
        x, coefficients = self.designs[0], self.slices[0]
        spread = np.einsum("jn,jn->n", np.linalg.inv(hessian[coefficients, coefficients]) @ x, x)
        return -weighted(self.derivative(2)[0, 0], weights)[0] * spread, len(x)

    def _curvature(self, weights: Array | None) -> Partials:
        second = self.derivative(2)
        return {
            key: -weighted(second[key], weights)
            for key in second
            if key[0] == key[1] or self.scales.isdisjoint(key)
        }

    def _spread(self, values: Sequence[Array]) -> Array:
        """From a value per predictor and row to a value per parameter and row."""
        out = np.empty((max(map(len, values)), self.slices[-1].stop, self.designs[0].shape[1]))
        for value, place, x in zip(values, self.slices, self.designs, strict=True):
            np.multiply(value[:, None], x, out=out[:, place])
        return out

    def _outer(self, slopes: Sequence[Array], weights: Array | None) -> Array:
        return self._cross_products({(j, m): slopes[j] * slopes[m] for j, m in self.pairs}, weights)

    def _cross_products(self, values: Partials, weights: Array | None) -> Array:
        """The symmetric matrices with blocks sum(w v_jm x_j x_m')."""
        pieces = {
            (j, m): cross_product(self.stored[j], self.stored[m], weighted(v, weights))
            for (j, m), v in values.items()
        }
        if len(self.stored) == 1:
            return pieces[0, 0]
        k = self.slices[-1].stop
        out = np.zeros((max(map(len, pieces.values())), k, k))
        for (j, m), piece in pieces.items():
            out[:, self.slices[m], self.slices[j]] = piece.swapaxes(1, 2)
            out[:, self.slices[j], self.slices[m]] = piece
        return out


def _symmetric_times(matrix: Partials, vector: Sequence[Array]) -> list[Array]:
    product = [np.zeros((1, 1))] * len(vector)
    for (j, m), value in matrix.items():
        product[j] = product[j] + value * vector[m]
        if j != m:
            product[m] = product[m] + value * vector[j]
    return product


def _gather(values: Array, rows: Array) -> Array:
    """values[rows], without a copy where the rows are consecutive."""
    if rows[-1, -1] - rows[0, 0] + 1 == rows.size:
        return values[rows[0, 0] : rows[-1, -1] + 1].reshape(*rows.shape, *values.shape[1:])
    return values.take(rows, axis=0)
