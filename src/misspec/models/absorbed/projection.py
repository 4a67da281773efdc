"""Weighted least squares on the dummies of several factors, for rows that are all in memory."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from misspec.core.arrays import Array
from misspec.models.absorbed.equations import Equations
from misspec.models.absorbed.groupings import (
    Dummies,
    Grouping,
    by_factor,
    less_fitted,
    leverages,
    products,
    spread,
    sums,
)
from misspec.models.absorbed.tallies import Lines


class Projection:
    """Regressions on the dummies D with weights W. The grouping with most levels should come first."""

    def __init__(self, groupings: Sequence[Grouping], weights: Array) -> None:
        self.weights = weights
        self.factors = [grouping.orthonormal(weights) for grouping in groupings]
        self.dummies = list(itertools.chain(*self.factors))
        self.groupings = [
            replace(grouping, slopes=[each.times(np.ones(1)) for each in factor[1:]])
            for grouping, factor in zip(groupings, self.factors, strict=True)
        ]
        self.equations = Equations(products(self.groupings, weights))

    def coefficients(self, pulls: Lines) -> Array:
        """For v = W x, those of x's regression."""
        return self.equations.solved(sums(self.groupings, pulls))[0]

    def split(self, coefficients: Array) -> Iterator[tuple[Dummies, Array]]:
        return zip(self.dummies, itertools.chain(*by_factor(self.groupings, coefficients)), strict=True)

    def spread(self, coefficients: Array) -> Array:
        """D times one line of coefficients."""
        return spread(self.groupings, coefficients)

    def fitted(self, pulls: Lines) -> Array:
        """D (D'WD)^-1 D'v for each line v: shape (m, n)."""
        return np.array([self.spread(own) for own in self.coefficients(pulls)])

    def residuals(self, columns: Lines) -> Array:
        """What the dummies leave of each column."""
        return less_fitted(self.groupings, columns, self.coefficients([x * self.weights for x in columns]))

    def leverages(self, counts: Array | None) -> Array:
        """That of one repeat of each row. Factors are taken as orthogonal, as in a balanced panel."""
        weights = self.weights if counts is None else self.weights / counts
        return leverages(self.groupings, self.equations.roots, weights)
