"""Each row's g'Lg and tr(L H), for a few symmetric matrices L, with no k by k array per row.

Information matrix tests are sums of these. Regressions need only the forms x'Lx of their designs.
"""

import functools
import itertools
import operator
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from misspec.core.arrays import Array
from misspec.core.terms import Terms, weighted, weighted_sum
from misspec.models.index_terms import IndexTerms, Partials, copies


@dataclass(frozen=True, eq=False)
class Matrices:
    """Any m symmetric matrices."""

    values: Array
    """Shape (R, m, k, k), where R may be 1."""

    def __len__(self) -> int:
        return self.values.shape[1]

    def forms(self, terms: IndexTerms, j: int, m: int) -> Array:
        """x_j' L x_m for each row, shape (R, m, n)."""
        return terms.forms(self.values, j, m)

    def contract(self, terms: IndexTerms, values: Partials) -> Array:
        """The sum over j and m of values[j, m] x_j' L x_m."""
        return _sum(
            (v if j == m else 2 * v)[:, None] * self.forms(terms, j, m) for (j, m), v in values.items()
        )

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
        product = self.columns.T[self.left, :, None] * self.columns.T[self.right, None, :]
        return (product + product.swapaxes(1, 2))[None] / 2

    def forms(self, terms: IndexTerms, j: int, m: int) -> Array:
        first = self._along(terms, j)
        if j == m:
            return (first[self.left] * first[self.right])[None]
        second = self._along(terms, m)
        return (first[self.left] * second[self.right] + first[self.right] * second[self.left])[None] / 2

    def contract(self, terms: IndexTerms, values: Partials) -> Array:
        """The sum over j and m of values[j, m] x_j' L x_m, with the inner sum taken before pairing."""
        along = [self._along(terms, j) for j in range(len(terms.designs))]

        def part(j: int) -> Array:
            turned = _sum(values[min(j, m), max(j, m)][:, None] * each for m, each in enumerate(along))
            paired = turned.take(self.right, axis=1)
            paired *= along[j].take(self.left, axis=0)
            return paired

        return _sum(map(part, range(len(along))))

    def _along(self, terms: IndexTerms, j: int) -> Array:
        columns, design = self.columns[terms.slices[j]].T, terms.designs[j]
        return columns * design if len(design) == 1 else columns @ design


Probes = Matrices | Pairs


def contraction(terms: Terms, probes: Probes, outer: float = 1, hessian: float = -1) -> Array:
    """`outer` g'Lg + `hessian` tr(L H) for each row, shape (R, m, n). By default it is tr(L (g g' - H))."""
    if isinstance(terms, IndexTerms):
        return probes.contract(terms, discrepancies(terms, outer, hessian))
    total = hessian * terms.traces(probes.values) if hessian else 0.0
    if outer:
        total = total + outer * np.einsum(
            "rmjn,rjn->rmn", probes.values @ terms.scores[:, None], terms.scores
        )
    return np.asarray(total)


def contraction_gradient(
    terms: Terms, probes: Probes, weights: Array | None, outer: float = 1, hessian: float = -1
) -> Array:
    """The gradient in theta of the weighted sum of `contraction`, shape (R, m, k)."""
    if isinstance(terms, IndexTerms):
        return _index_gradient(terms, probes, weights, outer, hessian)
    total = hessian * terms.trace_gradient(probes.values, weights) if hessian else 0.0
    if outer:
        turned = (terms.hessian_times(each @ terms.scores) for each in probes.values.swapaxes(0, 1))
        total = total - 2 * outer * np.stack([weighted_sum(each, weights) for each in turned], axis=1)
    return np.asarray(total)


def discrepancies(terms: IndexTerms, outer: float = 1, hessian: float = -1) -> Partials:
    """`outer` g g' + `hessian` H in the linear predictors."""
    slopes, second = terms.slopes, terms.derivative(2)
    return {
        (j, m): outer * slopes[j] * slopes[m] - hessian * second.get((j, m), 0.0) for j, m in _pairs(terms)
    }


def _index_gradient(
    terms: IndexTerms, probes: Probes, weights: Array | None, outer: float, hessian: float
) -> Array:
    slopes, known = terms.slopes, terms.derivative(2) | (terms.derivative(3) if hessian else {})

    def partial(*key: int) -> Array | float:
        return known.get(tuple(sorted(key)), 0.0)

    pieces: list[Array | float] = [0.0] * len(slopes)
    for j, m in _pairs(terms):
        forms = probes.forms(terms, j, m)
        for c, x in enumerate(terms.designs):
            of_product = partial(j, c) * slopes[m] + slopes[j] * partial(m, c)
            rate = outer * of_product - hessian * partial(j, m, c)
            rate = weighted(rate, weights)[:, None] * copies(j, m)
            pieces[c] += (forms * rate) @ x.T if len(probes) < len(x) else forms @ (x * rate).swapaxes(1, 2)
    return np.concatenate(pieces, axis=-1)


def _sum(arrays: Iterable[Array]) -> Array:
    """Adds into the first array."""
    return functools.reduce(operator.iadd, arrays)


def _pairs(terms: IndexTerms) -> list[tuple[int, int]]:
    return list(itertools.combinations_with_replacement(range(len(terms.designs)), 2))
