"""The normal equations of a weighted regression on the dummies of several factors. They hold no rows.

The factor with most levels has a diagonal block, and is eliminated exactly. What is left is its Schur
complement, which is factorised if it is small, and otherwise solved by conjugate gradients.
"""

import functools
import itertools
import math
from typing import Any

import numpy as np
lazy from scipy import sparse
lazy from scipy.linalg import lapack
lazy from scipy.sparse.csgraph import connected_components

from misspec.core.arrays import Array
from misspec.core.threads import PARALLEL_CELLS, in_parallel, thread_count
from misspec.core.tolerances import ABSORBED_PIVOT, ABSORBED_RESIDUAL, LEAST_DIVISOR
from misspec.errors import ConvergenceError
from misspec.models.absorbed.groupings import Products, Sums, inverse_sqrt
from misspec.models.absorbed.tallies import Tallies, is_sorted

MOST_FACTORISED_LEVELS = 600
"""A Schur complement of more levels is solved by conjugate gradients."""
CELLS_PER_ROW = 8
"""A table of two factors is written out if it takes no more cells, or multiplications, for each row."""
FEW_CELLS = 2**16
"""A table of so few cells always is."""


def inverse_root(products: Tallies) -> Array:
    """Line m combines a level's first m + 1 columns into one of length 1, orthogonal to those before it.

    The shape is (p, p, levels). A column that is redundant, or has no weight, gets zeros.
    """
    dense = products.dense()
    gram = dense.reshape(math.isqrt(len(dense)), -1, products.size)
    root = np.zeros_like(gram)
    for m, line in enumerate(root):
        line[m] = 1
        for earlier in root[:m]:
            line -= earlier * np.einsum("il,il->l", earlier, gram[m])
        squares = np.einsum("il,il->l", line, gram[m])
        line *= inverse_sqrt(squares, ABSORBED_PIVOT * gram[m, m])
    return root


class Equations:
    """The factor with most levels should come first. Inside, each factor's columns are orthonormal."""

    def __init__(self, products: Products) -> None:
        self.roots = [inverse_root(each) for each in products.within]
        self._widths = [root[0].size for root in self.roots]
        self._n_rows = products.n_rows
        self._weight = sum(sums[0].sum() for _, sums in products.within[0].pieces)
        self.is_small = sum(self._widths[1:]) <= MOST_FACTORISED_LEVELS
        cells = self._widths[0] * sum(self._widths[1:])
        is_dense = self.is_small and cells <= max(CELLS_PER_ROW * self._n_rows, FEW_CELLS)
        self._tables: dict[tuple[int, int], Any] = {}
        for (i, j), tallies in zip(
            itertools.combinations(range(len(self.roots)), 2), products.between, strict=True
        ):
            own = self.roots[i], tallies, self.roots[j]
            self._tables[i, j] = _dense_table(*own) if is_dense else _sparse_table(*own, is_by_rows=i == 0)

    def solved(self, sums: Sums, precision: float = 0.0) -> tuple[Array, Array]:
        """The coefficients (D'WD)^-1 D'v of each line v, and the products v'D (D'WD)^-1 D'v of the lines.

        Redundant levels make the coefficients one solution of many. Iterations may stop once a residual has
        fallen by the factor `precision`.
        """
        m = len(sums.sizes)
        raw = [each.dense().reshape(m, -1, each.size) for each in sums.tallies]
        turned = [np.einsum("ijl,mjl->ilm", *pair) for pair in zip(self.roots, raw, strict=True)]
        solution = right = np.concatenate([each.reshape(-1, m) for each in turned])
        if self._tables:
            first, others = np.split(right, self._widths[:1])
            others = self._solve(others - self._joint.T @ first, sums.sizes, precision)
            solution = np.concatenate([first - self._joint @ others, others])
        return self._coefficients(solution), right.T @ solution

    def _coefficients(self, solution: Array) -> Array:
        """From those of the orthonormal columns, shape (levels, m), to those of the dummies, (m, levels)."""
        m, parts = solution.shape[1], np.split(solution, np.cumsum(self._widths[:-1], dtype=int))
        each = [
            np.einsum("ijl,ilm->mjl", root, part.reshape(len(root), -1, m), order="C").reshape(m, -1)
            for root, part in zip(self.roots, parts, strict=True)
        ]
        return np.concatenate(each, axis=1)

    @property
    def rank(self) -> int:
        """The number of free effects. With many levels, it is too large by any redundancies that are missed.

        Those are of slopes, and of intercepts in some designs of three or more factors.
        """
        counts = [int(np.count_nonzero(each)) for each in self._diagonals]
        if self._tables and self.is_small:
            return counts[0] + len(self._cholesky[1])
        return sum(counts) - sum(map(self._count_redundant, range(1, len(counts))))

    @property
    def _diagonals(self) -> list[Array]:
        """1 for each column that its own factor needs, and else 0."""
        return [(np.einsum("iil->il", root) > 0).ravel().astype(float) for root in self.roots]

    def _count_redundant(self, j: int) -> int:
        """Of factor j's intercepts. Each earlier factor spans the dummies of the components that it makes."""
        each = [self._components(i, j)[self.roots[j][0, 0] > 0] for i in range(j)]
        counts = [len(np.unique(labels)) for labels in each]
        return max(counts + list(itertools.starmap(_rank_of_two, itertools.combinations(each, 2))))

    def _components(self, i: int, j: int) -> Array:
        """That of each level of j, in the graph whose edges are rows. A constant can move in each one."""
        height, width = (self.roots[each].shape[-1] for each in (i, j))
        table = self._tables[i, j].tocsr()
        return _linked(table if table.shape == (height, width) else table[:height, :width])

    @functools.cached_property
    def _joint(self) -> Any:
        """The products of the first factor's columns with the others'."""
        tables = [self._tables[0, j] for j in range(1, len(self.roots))]
        if len(tables) == 1:
            return tables[0]
        return np.hstack(tables) if isinstance(tables[0], np.ndarray) else sparse.hstack(tables, "csr")

    def _among_others_times(self, vectors: Array) -> Array:
        parts = [vectors[:0], *np.split(vectors, np.cumsum(self._widths[1:-1], dtype=int))]
        images = [part.copy() for part in parts]
        for (i, j), table in self._tables.items():
            if i:
                images[i] += table @ parts[j]
                images[j] += table.T @ parts[i]
        return np.concatenate(images)

    @functools.cached_property
    def _own(self) -> Array:
        return np.concatenate(self._diagonals[1:])

    @functools.cached_property
    def _cholesky(self) -> tuple[Array, Array]:
        """The Schur complement's factor, for the columns that are not redundant, and their places."""
        through_first = self._joint.T @ self._joint
        complement = self._among_others_times(np.diag(self._own))
        complement -= through_first if isinstance(through_first, np.ndarray) else through_first.toarray()
        triangle, order, rank, _ = lapack.dpstrf(complement, tol=ABSORBED_PIVOT)
        rank *= bool(complement.diagonal().max() > ABSORBED_PIVOT)  # LAPACK always takes the first pivot
        return triangle[:rank, :rank], order[:rank] - 1

    def _solve(self, right: Array, sizes: Array, precision: float) -> Array:
        if not self.is_small:
            starts = np.einsum("lm,lm->m", right, right * self._preconditioner)
            enough = np.maximum((ABSORBED_RESIDUAL * sizes) ** 2 / self._weight, precision**2 * starts)
            shares = np.array_split(np.arange(len(sizes)), min(thread_count(), len(sizes)))
            if self._through_first is not None or self._joint.nnz * len(sizes) <= PARALLEL_CELLS:
                return self._conjugate_gradients(right, enough)
            each = in_parallel(lambda own: self._conjugate_gradients(right[:, own], enough[own]), shares)
            return np.hstack(list(each))
        solution, (triangle, kept) = np.zeros_like(right), self._cholesky
        if len(kept):
            solution[kept] = lapack.dpotrs(triangle, right[kept])[0]
        return solution

    @functools.cached_property
    def _through_first(self) -> Any:
        """Written out if that is cheap, as it is where few workers change firms, and steps are many."""
        work = np.sum(np.diff(self._joint.indptr).astype(float) ** 2)
        if work > CELLS_PER_ROW * self._n_rows:
            return None
        return sparse.csr_array(self._joint.T @ self._joint)

    def _complement_times(self, vectors: Array) -> Array:
        if self._through_first is not None:
            return self._among_others_times(vectors) - self._through_first @ vectors
        return self._among_others_times(vectors) - self._joint.T @ (self._joint @ vectors)

    @functools.cached_property
    def _preconditioner(self) -> Array:
        """The inverse of the complement's diagonal."""
        squares = np.bincount(self._joint.indices, self._joint.data**2, len(self._own))
        return inverse_sqrt(self._own - squares, ABSORBED_PIVOT)[:, None] ** 2

    def _conjugate_gradients(self, right: Array, enough: Array) -> Array:
        """For all the columns of `right` at once. Each stops when its squared residual is small `enough`."""
        solution, residual = np.zeros_like(right), right.copy()
        direction, last = np.zeros_like(right), np.ones(len(enough))
        for _ in range(10 * len(right)):
            scaled = residual * self._preconditioner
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


def _linked(table: Any) -> Array:
    """The component of each column of a CSR table, whose entries join its rows to its columns."""
    height, width = table.shape
    ends = np.append(table.indptr, np.full(width, table.indptr[-1]))
    graph = sparse.csr_array((table.data, table.indices + height, ends), (height + width,) * 2)
    labels: Array = connected_components(graph, directed=False)[1]
    return labels[height:]


def _rank_of_two(left: Array, right: Array) -> int:
    """That of the dummies of two sets of labels."""
    components = _linked(sparse.csr_array((np.ones(len(left)), (left, right))))[right]
    return len(np.unique(left)) + len(np.unique(right)) - len(np.unique(components))


def _turned(left: Array, sums: Array, right: Array) -> list[list[Array]]:
    """From the products of two factors' columns to those of their orthonormal ones, for pairs of levels."""
    sums = sums.reshape(len(left), len(right), *sums.shape[1:])

    def entry(a: int, b: int) -> Array:
        terms = (left[a, i] * sums[i, j] * right[b, j] for i in range(a + 1) for j in range(b + 1))
        return functools.reduce(np.add, terms)

    return [[entry(a, b) for b in range(len(right))] for a in range(len(left))]


def _dense_table(left: Array, tallies: Tallies, right: Array) -> Array:
    sums = tallies.dense().reshape(-1, left.shape[-1], right.shape[-1])
    blocks = _turned(left[..., None], sums, right)
    return blocks[0][0] if len(sums) == 1 else np.block(blocks)


def _sparse_table(left: Array, tallies: Tallies, right: Array, is_by_rows: bool) -> Any:
    """Its entries may repeat."""
    (keys, sums), shape = tallies.listed(), (left.shape[-1], right.shape[-1])
    rows = keys // shape[1]
    if is_by_rows and not is_sorted(rows):
        del keys, sums, rows  # before as many more are made
        keys, sums = tallies.sparse()
        rows = keys // shape[1]
    columns = keys - rows * shape[1]
    turned = _turned(left.take(rows, axis=-1), sums, right.take(columns, axis=-1))
    if len(sums) > 1:
        blocks = [[sparse.coo_array((values, (rows, columns)), shape) for values in line] for line in turned]
        return sparse.block_array(blocks, format="csr")
    if not is_by_rows:
        return sparse.coo_array((turned[0][0], (rows, columns)), shape)
    return sparse.csr_array((turned[0][0], columns, np.searchsorted(rows, np.arange(shape[0] + 1))), shape)
