"""Weighted least squares on the dummies of several factors, which are held as codes.

The factor with most levels has a diagonal block, and is eliminated exactly with tallies. What is left is its
Schur complement, which is factorised if it is small, and otherwise solved by conjugate gradients.
"""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from scipy import sparse
lazy from scipy.linalg import lapack
lazy from scipy.sparse.csgraph import connected_components

from misspec.core.arrays import Array
from misspec.core.threads import for_cells
from misspec.core.tolerances import ABSORBED_PIVOT, ABSORBED_RESIDUAL, LEAST_DIVISOR
from misspec.errors import ConvergenceError

MOST_FACTORISED_LEVELS = 600
"""A Schur complement of more levels is solved by conjugate gradients."""
CELLS_PER_ROW = 8
"""A table of two factors is written out if it takes no more cells, or multiplications, for each row."""
FEW_CELLS = 2**16
"""A table of so few cells always is."""


@dataclass(frozen=True, eq=False)
class Grouping:
    """One absorbed factor. Each level has an intercept, and a coefficient for each of the `slopes`."""

    codes: Array
    n_levels: int
    slopes: Sequence[Array] = ()

    def tally(self, values: Array | None = None) -> Array:
        return np.bincount(self.codes, values, self.n_levels)

    def orthonormal(self, weights: Array) -> list[Dummies]:
        """Its columns, by Gram and Schmidt's method within each level."""
        found = [Dummies(self, None, _inverse_root(self.tally(weights), 0.0))]
        for values in self.slopes:
            before = self.tally(weights * values**2)
            for earlier in found * 2:  # the second sweep removes the first one's rounding
                values = values - earlier.spread(earlier.sums(weights * values))
            scale = _inverse_root(self.tally(weights * values**2), ABSORBED_PIVOT**2 * before)
            found.append(Dummies(self, values, scale))
        return found


@dataclass(frozen=True, eq=False)
class Dummies:
    """A column for each level: its dummy times `values`, and times the `scale` that gives it length 1."""

    grouping: Grouping
    values: Array | None
    scale: Array
    """Zero for a level that has no weight."""

    def times(self, line: Array) -> Array:
        return line if self.values is None else line * self.values

    def sums(self, line: Array) -> Array:
        """From a value for each row to each column's sum of products with them."""
        return self.grouping.tally(self.times(line)) * self.scale

    def spread(self, coefficients: Array) -> Array:
        """From a coefficient for each column to a value for each row."""
        return self.times((coefficients * self.scale).take(self.grouping.codes, mode="wrap"))

    @property
    def entries(self) -> Array:
        """Each row's entry in its own level's column."""
        return self.spread(np.ones(1))


class Projection:
    """Regressions on the dummies D with weights W. The grouping with most levels should come first."""

    def __init__(self, groupings: Sequence[Grouping], weights: Array) -> None:
        self.weights = weights
        self.factors = [grouping.orthonormal(weights) for grouping in groupings]
        self.first, self.others = self.factors[0], list(itertools.chain(*self.factors[1:]))
        self.dummies = [*self.first, *self.others]
        self._starts = np.cumsum([len(each.scale) for each in self.dummies[:-1]], dtype=int)

    def sums(self, pulls: Sequence[Array]) -> Array:
        """D'v for each of m lines v: shape (m, levels)."""

        def of_line(line: Array) -> Array:
            return np.concatenate([each.sums(line) for each in self.dummies])

        return np.array(for_cells(len(pulls) * len(self.weights), of_line, pulls))

    def solved(self, sums: Array, pulls: Sequence[Array]) -> Array:
        """(D'WD)^-1 times the `sums` of these lines. Redundant levels make it one solution of many."""
        if not self.others:
            return sums
        first, others = np.split(sums.T, [self._joint.shape[0]])
        others = self._solve(others - self._joint.T @ first, pulls)
        return np.hstack([(first - self._joint @ others).T, others.T])

    def coefficients(self, pulls: Sequence[Array]) -> Array:
        """For v = W x, those of x's regression."""
        return self.solved(self.sums(pulls), pulls)

    def split(self, coefficients: Array) -> Iterator[tuple[Dummies, Array]]:
        return zip(self.dummies, np.split(coefficients, self._starts), strict=True)

    def spread(self, coefficients: Array) -> Array:
        """D times one line of coefficients."""
        return functools.reduce(operator.iadd, itertools.starmap(Dummies.spread, self.split(coefficients)))

    def farthest(self, coefficients: Array) -> float:
        """The largest size of those values."""
        values = self.spread(coefficients)
        return float(max(values.max(), -values.min()))

    def fitted(self, pulls: Sequence[Array]) -> Array:
        """D (D'WD)^-1 D'v for each line v: shape (m, n)."""
        return np.array([self.spread(own) for own in self.coefficients(pulls)])

    def residuals(self, columns: Sequence[Array] | Array) -> Array:
        """What the dummies leave of each column."""
        pulls = [column * self.weights if self._has_weights else column for column in columns]
        return self.less_fitted(list(columns), self.coefficients(pulls))

    def less_fitted(self, columns: Sequence[Array], coefficients: Array) -> Array:
        """Each column less D times its line of coefficients."""
        out = np.empty((len(columns), len(self.weights)))

        def fill(j: int) -> None:
            np.subtract(columns[j], self.spread(coefficients[j]), out=out[j])

        for_cells(out.size, fill, range(len(out)))
        return out

    @functools.cached_property
    def _has_weights(self) -> bool:
        return bool((self.weights != 1).any())

    def leverages(self, counts: Array | None) -> Array:
        """That of one repeat of each row. Factors are taken as orthogonal, as in a balanced panel."""
        weights, left = self.weights if counts is None else self.weights / counts, np.ones(1)
        for factor in self.factors:
            left = left * (1 - weights * functools.reduce(np.add, (each.entries**2 for each in factor)))
        return 1 - left

    @property
    def has_exact_leverages(self) -> bool:
        return self._is_small

    def exact_leverages(self, counts: Array | None) -> Array:
        """The same for any design. It takes a pass over the rows for each level of the later factors."""
        total: Array = np.sum([dummies.entries**2 for dummies in self.first], axis=0)
        if self.others and len(kept := self._cholesky[1]):
            others = np.zeros((self._joint.shape[1], len(kept)))
            others[kept] = np.linalg.inv(np.triu(self._cholesky[0]))
            for column in others.T:  # of an orthonormal basis for what the first factor leaves
                total += self.spread(np.append(-(self._joint @ column), column)) ** 2
        return total * (self.weights if counts is None else self.weights / counts)

    @property
    def rank(self) -> int:
        """The number of free effects. With many levels, only redundancies of two factors are counted."""
        if self.others and self._is_small:
            return _count_levels(self.first) + len(self._cholesky[1])
        intercepts = [factor[0] for factor in self.factors]
        redundant = (
            max(_count_components(earlier, later) for earlier in intercepts[:place])
            for place, later in enumerate(intercepts[1:], 1)
        )
        return _count_levels(self.dummies) - sum(redundant)

    @functools.cached_property
    def _is_small(self) -> bool:
        return sum(len(each.scale) for each in self.others) <= MOST_FACTORISED_LEVELS

    def _table(self, left: Sequence[Dummies], right: Sequence[Dummies]) -> Any:
        """The weighted products of their columns, as a dense matrix or else a sparse one."""
        cells = sum(len(each.scale) for each in left) * sum(len(each.scale) for each in right)
        if self._is_small and cells <= max(CELLS_PER_ROW * len(self.weights), FEW_CELLS):
            return np.block([[_dense_table(a, b, self.weights) for b in right] for a in left])
        return sparse.block_array(
            [[_sparse_table(a, b, self.weights) for b in right] for a in left], format="csr"
        )

    @functools.cached_property
    def _joint(self) -> Any:
        return self._table(self.first, self.others)

    @functools.cached_property
    def _among_others(self) -> Any:
        if len(self.factors) > 2:
            return self._table(self.others, self.others)
        diagonal = np.concatenate([each.scale > 0 for each in self.others]).astype(float)
        return np.diag(diagonal) if self._is_small else sparse.diags_array(diagonal, format="csr")

    @functools.cached_property
    def _cholesky(self) -> tuple[Array, Array]:
        """The Schur complement's factor, for the columns that are not redundant, and their places."""
        complement = _written_out(self._among_others) - _written_out(self._joint.T @ self._joint)
        triangle, order, rank, _ = lapack.dpstrf(complement, tol=ABSORBED_PIVOT)
        rank *= bool(complement.diagonal().max() > ABSORBED_PIVOT)  # LAPACK always takes the first pivot
        return triangle[:rank, :rank], order[:rank] - 1

    def _solve(self, right: Array, pulls: Sequence[Array]) -> Array:
        if not self._is_small:
            sizes = np.array([np.abs(line).sum() for line in pulls]) / np.sqrt(self.weights.sum())
            return self._conjugate_gradients(right, (ABSORBED_RESIDUAL * sizes) ** 2)
        solution, (triangle, kept) = np.zeros_like(right), self._cholesky
        if len(kept):
            solution[kept] = lapack.dpotrs(triangle, right[kept])[0]
        return solution

    @functools.cached_property
    def _complement(self) -> Any:
        """Written out if that is cheap, as it is where few workers change firms, and steps are many."""
        work = np.sum(np.diff(self._joint.indptr).astype(float) ** 2)
        if work > CELLS_PER_ROW * len(self.weights):
            return None
        return sparse.csr_array(self._among_others - self._joint.T @ self._joint)

    def _complement_times(self, vectors: Array) -> Array:
        if self._complement is not None:
            return self._complement @ vectors
        return self._among_others @ vectors - self._joint.T @ (self._joint @ vectors)

    def _conjugate_gradients(self, right: Array, enough: Array) -> Array:
        """For all the columns of `right` at once. Each stops when its squared residual is small `enough`."""
        diagonal = self._among_others.diagonal() - (self._joint**2).sum(axis=0)
        inverse = _inverse_root(diagonal, ABSORBED_PIVOT)[:, None] ** 2
        solution, residual = np.zeros_like(right), right.copy()
        direction, last = np.zeros_like(right), np.ones(len(enough))
        for _ in range(10 * len(right)):
            scaled = residual * inverse
            size = np.einsum("lm,lm->m", residual, scaled)
            if not (is_open := size > enough).any():
                return solution
            direction = scaled + direction * (is_open * size / last)
            image = self._complement_times(direction)
            curvature = np.einsum("lm,lm->m", direction, image)
            length = is_open * size / np.where(curvature > 0, curvature, np.inf)
            solution += length * direction
            residual -= length * image
            last = np.maximum(size, LEAST_DIVISOR)
        raise ConvergenceError(
            "The absorbed effects could not be solved for, as too few rows link their levels. Absorb fewer "
            "factors, or merge levels."
        )


def _inverse_root(squares: Array, least: Array | float) -> Array:
    return 1 / np.sqrt(np.where(squares > least, squares, np.inf))


def _count_levels(dummies: Sequence[Dummies]) -> int:
    return sum(int(np.count_nonzero(each.scale)) for each in dummies)


def _written_out(matrix: Any) -> Array:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def _dense_table(left: Dummies, right: Dummies, weights: Array) -> Array:
    height, width = len(left.scale), len(right.scale)
    cells = left.grouping.codes * width + right.grouping.codes
    table = np.bincount(cells, left.times(right.times(weights)), height * width).reshape(height, width)
    table *= left.scale[:, None]
    table *= right.scale
    return table


def _sparse_table(left: Dummies, right: Dummies, weights: Array) -> Any:
    if left.grouping is right.grouping:
        return sparse.diags_array((left.scale > 0) * float(left is right), format="csr")
    cells = left.grouping.codes, right.grouping.codes
    shape = len(left.scale), len(right.scale)
    table = sparse.csr_array((left.times(right.times(weights)), cells), shape)
    table.data *= np.repeat(left.scale, np.diff(table.indptr)) * right.scale[table.indices]
    return table


def _count_components(left: Dummies, right: Dummies) -> int:
    """Of the graph whose edges are rows. In each, a constant can move from one factor to the other."""
    size = len(left.scale) + len(right.scale)
    ends = left.grouping.codes, len(left.scale) + right.grouping.codes
    graph = sparse.csr_array((np.ones(len(ends[0])), ends), (size, size))
    n_empty = size - _count_levels([left, right])
    return int(connected_components(graph, directed=False, return_labels=False)) - n_empty
