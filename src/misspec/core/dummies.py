"""A transposed design whose dummies are held as codes, so that a category costs as much as one column."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from misspec.core.arrays import Array


@dataclass(frozen=True, eq=False)
class Coded:
    """Stands for a matrix of shape (k, n). `np.asarray` writes it out, for work that has no shortcut here."""

    dense: Array
    """The columns that are not dummies, shape (d, n)."""
    places: Array
    """Where each of those is among the k."""
    codes: Array
    """For each of m categories, which of the k is 1 in each row, or k itself if none is: shape (m, n)."""
    k: int

    __array_ufunc__ = None  # so that NumPy leaves `array @ coded` to `__rmatmul__`

    @classmethod
    def of(cls, design: Array | Coded) -> Coded:
        if isinstance(design, Coded):
            return design
        return cls(design, np.arange(len(design)), np.empty((0, design.shape[1]), dtype=int), len(design))

    def __len__(self) -> int:
        return self.k

    @property
    def shape(self) -> tuple[int, int]:
        return self.k, self.dense.shape[1]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        matrix = np.zeros((self.k + 1, self.shape[1]))
        matrix[self.places] = self.dense
        np.put_along_axis(matrix, self.codes, 1.0, axis=0)
        return matrix[:-1]

    def __rmatmul__(self, coefficients: Array) -> Array:
        """From shape (R, k) to (R, n)."""
        total, padded = coefficients[:, self.places] @ self.dense, _padded(coefficients, 1)
        for codes in self.codes:
            total += padded.take(codes, axis=1)
        return total

    def sums(self, values: Array) -> Array:
        """Each column's sum of products with each line of `values`: from shape (R, n) to (R, k)."""
        sums = np.zeros((len(values), self.k + 1))
        sums[:, self.places] = values @ self.dense.T
        for codes in self.codes:
            sums += [np.bincount(codes, line, self.k + 1) for line in values]
        return sums[:, :-1]

    def cross(self, other: Coded, weights: Array) -> Array:
        """sum(w x z') for weights of shape (n,) or (1,)."""
        total = np.zeros((self.k + 1, other.k + 1))
        total[:-1, other.places] = self.sums(other.dense * weights).T
        if other is self:
            total[self.places] = total[:, self.places].T
        else:
            total[self.places, :-1] = other.sums(self.dense * weights)
        for own in self.codes:
            for others in other.codes:
                np.add.at(total.ravel(), own * (other.k + 1) + others, weights)
        return total[:-1, :-1]

    def forms(self, matrix: Array, other: Coded) -> Array:
        """x' S z for each row."""
        total = np.einsum("jn,jn->n", matrix[:, other.places].T @ self, other.dense)
        padded = _padded(_padded(matrix, 0), 1)
        for others in other.codes:
            total += np.einsum("jn,jn->n", padded[self.places].take(others, axis=1), self.dense)
            for own in self.codes:
                total += padded.take(own * (other.k + 1) + others)
        return total


def _padded(matrix: Array, axis: int) -> Array:
    """With a zero for the code k."""
    return np.insert(matrix, matrix.shape[axis], 0.0, axis)
