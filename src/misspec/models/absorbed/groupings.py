"""The dummies of absorbed factors in a block of rows, which are held as codes.

Coefficients of the dummies lie in one line: factor by factor, the levels' intercepts and then each slope.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from misspec.core.arrays import Array
from misspec.core.terms import weighted
from misspec.core.tolerances import ABSORBED_PIVOT
from misspec.models.absorbed.tallies import GLANCED_ROWS, Lines, Tallies


@dataclass(frozen=True, eq=False)
class Grouping:
    """One absorbed factor. Each level has an intercept, and a coefficient for each of the `slopes`."""

    codes: Array
    n_levels: int
    slopes: Sequence[Array] = ()

    def take(self, rows: Array) -> Grouping:
        return Grouping(self.codes[rows], self.n_levels, [values[rows] for values in self.slopes])

    def tally(self, values: Array | None = None) -> Array:
        return np.bincount(self.codes, values, self.n_levels)

    def tallies(self, lines: Lines) -> Tallies:
        return Tallies.of(self.codes, self.n_levels, lines)

    def times(self, line: Array) -> list[Array]:
        """The line times the intercept's column and each slope's."""
        return [line, *(line * values for values in self.slopes)]

    def of_rows(self, of_levels: Array) -> Array:
        return of_levels.take(self.codes, mode="wrap")

    def spread(self, coefficients: Array) -> Array:
        """From the intercepts and the first slopes, shape (p, levels), to a value for each row."""
        values = self.of_rows(coefficients[0])
        for own, slope in zip(coefficients[1:], self.slopes, strict=False):
            values += self.of_rows(own) * slope
        return values

    def orthonormal(self, weights: Array) -> list[Dummies]:
        """Its columns, by Gram and Schmidt's method within each level. The rows must be all that it has."""
        found = [Dummies(self, None, inverse_sqrt(self.tally(weights), 0.0))]
        for values in self.slopes:
            before = self.tally(weights * values**2)
            for earlier in found * 2:  # the second sweep removes the first one's rounding
                values = values - earlier.spread(
                    self.tally(earlier.times(weights * values)) * earlier.scale**2
                )
            scale = inverse_sqrt(self.tally(weights * values**2), ABSORBED_PIVOT**2 * before)
            found.append(Dummies(self, values * self.of_rows(scale > 0), scale))
        return found

    def products(self, other: Grouping, weights: Array) -> Tallies:
        """The weighted products of its columns with another's, for each pair of their levels."""
        lines = [line for own in self.times(weights) for line in other.times(own)]
        if other is self:
            return self.tallies(lines)
        return Tallies.of_pairs(
            self.codes * other.n_levels + other.codes, self.n_levels * other.n_levels, lines
        )


@dataclass(frozen=True, eq=False)
class Dummies:
    """A column for each level: its dummy times `values`."""

    grouping: Grouping
    values: Array | None
    scale: Array
    """What gives each column length 1, or zero if it has no weight."""

    def times(self, line: Array) -> Array:
        return weighted(line, self.values)

    def spread(self, coefficients: Array) -> Array:
        """From a coefficient for each column to a value for each row."""
        return self.times(self.grouping.of_rows(coefficients))

    @property
    def entries(self) -> Array:
        """Each row's entry in its own level's column, once that has length 1."""
        return self.spread(self.scale)


class Products(NamedTuple):
    """D'WD, for the dummies D and weights W."""

    within: tuple[Tallies, ...]
    """Of each factor's columns among themselves."""
    between: tuple[Tallies, ...]
    """Of each pair of factors."""
    n_rows: int


class Sums(NamedTuple):
    """D'v for each of m lines v."""

    tallies: tuple[Tallies, ...]
    sizes: Array
    """The sum of each line's absolute values."""


def products(groupings: Sequence[Grouping], weights: Array) -> Products:
    between = tuple(left.products(right, weights) for left, right in itertools.combinations(groupings, 2))
    return Products(own_products(groupings, weights), between, len(weights))


def own_products(groupings: Sequence[Grouping], weights: Array) -> tuple[Tallies, ...]:
    return tuple(grouping.products(grouping, weights) for grouping in groupings)


def sums(groupings: Sequence[Grouping], lines: Lines) -> Sums:
    tallies = (each.tallies([own for line in lines for own in each.times(line)]) for each in groupings)
    return Sums(tuple(tallies), np.array([np.abs(line).sum() for line in lines]))


def by_factor(groupings: Sequence[Grouping], coefficients: Array) -> Iterator[Array]:
    """Each one's part of a line of coefficients, shape (p, levels)."""
    start = 0
    for grouping in groupings:
        stop = start + (1 + len(grouping.slopes)) * grouping.n_levels
        yield coefficients[start:stop].reshape(-1, grouping.n_levels)
        start = stop


def spread(groupings: Sequence[Grouping], coefficients: Array) -> Array:
    """D times one line of coefficients."""
    shares = map(Grouping.spread, groupings, by_factor(groupings, coefficients), strict=True)
    return functools.reduce(operator.iadd, shares)


def less_fitted(groupings: Sequence[Grouping], columns: Lines, coefficients: Array) -> Array:
    """Each column less D times its line of coefficients."""
    out = np.empty((len(columns), len(groupings[0].codes)))
    for column, own, line in zip(columns, coefficients, out, strict=True):
        np.subtract(column, spread(groupings, own), out=line)
    return out


def leverages(groupings: Sequence[Grouping], roots: Sequence[Array], weights: Array) -> Array:
    """Factors are taken as orthogonal, as in a balanced panel. The `roots` make each one's orthonormal."""
    left = np.ones(1)
    for grouping, root in zip(groupings, roots, strict=True):
        squares = functools.reduce(np.add, (grouping.spread(line) ** 2 for line in root))
        left = left * (1 - weights * squares)
    return 1 - left


def inverse_sqrt(squares: Array, least: Array | float) -> Array:
    return 1 / np.sqrt(np.where(squares > least, squares, np.inf))


def is_spanned(coarse: Grouping, fine: Grouping, rows: slice = slice(None)) -> bool:
    """Whether each level of `fine` lies within one of `coarse`, in these rows."""
    level_of = np.empty(fine.n_levels, dtype=np.intp)
    level_of[fine.codes[rows]] = coarse.codes[rows]
    return np.array_equal(level_of.take(fine.codes[rows]), coarse.codes[rows])


def are_spanned[Rows](
    total: Callable[[Callable[[Rows], Any]], Any],
    pairs: Callable[[Rows], Sequence[tuple[Grouping, Grouping]]],
) -> list[bool]:
    """The same for some pairs, in all the rows that `total` adds over. Most are settled by a few rows."""

    def glance(coarse: Grouping, fine: Grouping) -> tuple[int, int]:
        """Whether it shows that they are not spanned, and whether they differ."""
        is_same = np.array_equal(coarse.codes, fine.codes)
        return int(not (is_same or is_spanned(coarse, fine, slice(GLANCED_ROWS)))), int(not is_same)

    n_strays, n_unlike = np.transpose(total(lambda rows: tuple(itertools.starmap(glance, pairs(rows)))))
    if len(unsettled := np.flatnonzero((n_strays == 0) & (n_unlike > 0))):

        def open_pairs(rows: Rows) -> list[tuple[Grouping, Grouping]]:
            return [pair for j, pair in enumerate(pairs(rows)) if j in unsettled]

        def of_levels(rows: Rows) -> tuple[Tallies, ...]:
            each = open_pairs(rows)
            return tuple(
                fine.tallies([np.ones(len(fine.codes)), 1.0 * coarse.codes]) for coarse, fine in each
            )

        def strays(rows: Rows) -> Array:
            each = zip(open_pairs(rows), means, strict=True)
            return np.array(
                [np.count_nonzero(fine.of_rows(mean) != coarse.codes) for (coarse, fine), mean in each]
            )

        means = [codes / np.maximum(counts, 1) for counts, codes in map(Tallies.dense, total(of_levels))]
        n_strays[unsettled] = total(strays)
    return [not count for count in n_strays]
