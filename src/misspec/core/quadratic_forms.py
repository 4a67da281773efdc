"""A few symmetric matrices L, and each row's x'Lx for the designs of a regression.

Information matrix tests are sums of g'Lg and tr(L H), which these give with no k by k array per row.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from misspec.core.arrays import Array
from misspec.core.products import Stored, bilinear_forms


@dataclass(frozen=True, eq=False)
class Designs:
    stored: Sequence[Stored]
    """The transposed design of each linear predictor."""

    @functools.cached_property
    def designs(self) -> list[Array]:
        """The same, written out."""
        return [np.asarray(design) for design in self.stored]

    @functools.cached_property
    def slices(self) -> list[slice]:
        """The entries of theta that belong to each predictor."""
        ends = list(itertools.accumulate((len(design) for design in self.stored), initial=0))
        return list(itertools.starmap(slice, itertools.pairwise(ends)))

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """Of predictors, each pair once."""
        return list(itertools.combinations_with_replacement(range(len(self.stored)), 2))

    def forms(self, matrices: Array, j: int, m: int) -> Array:
        """x_j' S x_m for each row, shape (R, number of matrices, n)."""
        return bilinear_forms(self.stored[j], matrices[..., self.slices[j], self.slices[m]], self.stored[m])


@dataclass(frozen=True, eq=False)
class Matrices:
    """Any m symmetric matrices."""

    values: Array
    """Shape (R, m, k, k), where R may be 1."""

    def __len__(self) -> int:
        return self.values.shape[1]

    def entries(self, rows: slice, columns: slice) -> Array:
        return self.values[..., rows, columns]

    def forms(self, x: Designs, j: int, m: int) -> Array:
        """x_j' L x_m for each row, shape (R, m, n)."""
        return x.forms(self.values, j, m)

    def contract(self, x: Designs, values: Mapping[tuple[int, ...], Array]) -> Array:
        """The sum over j and m of values[j, m] x_j' L x_m."""
        return _sum((v if j == m else 2 * v)[:, None] * self.forms(x, j, m) for (j, m), v in values.items())

    def of(self, matrices: Array) -> Array:
        """tr(L M) for matrices M of shape (R, k, k). The result has shape (R, m)."""
        flat = self.values.reshape(*self.values.shape[:2], -1)
        return (flat @ matrices.reshape(len(matrices), -1, 1))[..., 0]


@dataclass(frozen=True, eq=False)
class Pairs:
    """The matrices (u v' + v u') / 2 for pairs of columns u and v, which cost k per row in place of k^2."""

    columns: Array
    left: Array
    right: Array

    def __len__(self) -> int:
        return len(self.left)

    @functools.cached_property
    def values(self) -> Array:
        return self.entries(slice(None), slice(None))

    def entries(self, rows: slice, columns: slice) -> Array:
        u, v = self.columns.T[self.left], self.columns.T[self.right]
        one_way: Array = u[:, rows, None] * v[:, None, columns]
        other_way: Array = v[:, rows, None] * u[:, None, columns]
        return (one_way + other_way)[None] / 2

    def forms(self, x: Designs, j: int, m: int) -> Array:
        first = self._along(x, j)
        if j == m:
            return (first[self.left] * first[self.right])[None]
        second = self._along(x, m)
        return (first[self.left] * second[self.right] + first[self.right] * second[self.left])[None] / 2

    def contract(self, x: Designs, values: Mapping[tuple[int, ...], Array]) -> Array:
        """The sum over j and m of values[j, m] x_j' L x_m, with the inner sum taken before pairing."""
        along = [self._along(x, j) for j in range(len(x.designs))]

        def part(j: int) -> Array:
            turned = _sum(values[min(j, m), max(j, m)][:, None] * each for m, each in enumerate(along))
            paired = turned.take(self.right, axis=1)
            paired *= along[j].take(self.left, axis=0)
            return paired

        return _sum(map(part, range(len(along))))

    def _along(self, x: Designs, j: int) -> Array:
        columns, design = self.columns[x.slices[j]].T, x.designs[j]
        return columns * design if len(design) == 1 else columns @ design


Symmetric = Matrices | Pairs


def weighted_forms(matrices: Symmetric, x: Designs, j: int, m: int, weights: Array) -> Array:
    """The sums over rows of x_j' L x_m, for each of several lines of weights: shape (R, matrices, lines)."""
    left, right = x.designs[j], x.designs[m]
    if len(matrices) <= len(left) * len(right):
        return matrices.forms(x, j, m) @ weights.mT
    # With few columns and many matrices, it is less work to add up the rows first.
    products = (left[:, None] * right).reshape(len(left) * len(right), -1)
    entries = matrices.entries(x.slices[j], x.slices[m])
    return entries.reshape(*entries.shape[:2], -1) @ (products @ weights.mT)


def copies(j: int, m: int) -> int:
    """How often an entry occurs in a symmetric matrix."""
    return 1 if j == m else 2


def _sum(arrays: Iterable[Array]) -> Array:
    """Adds into the first array."""
    return functools.reduce(operator.iadd, arrays)
