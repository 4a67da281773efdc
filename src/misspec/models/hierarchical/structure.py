"""The covariance of the random effects, as a function of its v parameters.

A group's q effects are F u, where u is r standard normals. Results are given as standard deviations and
correlations. The search is in the entries of a triangular F, where a variance of zero is an ordinary point.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag

from misspec.core.arrays import Array
from misspec.core.tolerances import DEPENDENT_EFFECT
from misspec.models.families.jets import Jet, smooth


class Rank(Enum):
    """What an effect adds to those before it in its term."""

    FREE = "a direction of its own"
    ZERO = "nothing, as it does not vary"
    ALONG = "nothing: it is a combination of them, with a positive weight on the last"
    AGAINST = "the same with a negative weight"


class Factor(NamedTuple):
    """F in the designs' working basis, and its derivatives, for a batch of R."""

    value: Array
    """Shape (R, q, r)."""
    first: Array
    """Shape (R, v, q, r)."""
    second: Array
    """Shape (R, v, v, q, r)."""


@dataclass(frozen=True, eq=False)
class Term:
    """The effects of one bracket of the formula. They are independent of other brackets'."""

    group: str
    level: int
    """0 for the outermost groups."""
    part: int
    """Which of the encoder's designs is theirs."""
    effects: tuple[str, ...]
    basis: Array
    """Takes coefficients of the working design to the user's effects."""
    is_correlated: bool
    ranks: tuple[Rank, ...]
    centred_basis: Array | None = None
    """Like `basis`, with the intercept at the variables' means, if it is correlated with their slopes."""

    @functools.cached_property
    def entries(self) -> list[tuple[int, int]]:
        """Every parameter: (a, a) for a standard deviation, (a, b) for a correlation with an earlier b."""
        places = range(len(self.effects))
        pairs = itertools.combinations(places, 2) if self.is_correlated else ()
        return [*((a, a) for a in places), *((a, b) for b, a in pairs)]

    def pivots(self, a: int) -> list[int]:
        """The earlier effects of which this one is in part a combination."""
        return [b for b in range(a) if self.is_correlated and self.ranks[b] is Rank.FREE]

    @functools.cached_property
    def free(self) -> list[tuple[int, int]]:
        """The `entries` that the ranks leave to be estimated."""

        def is_free(a: int, b: int) -> bool:
            earlier = self.pivots(a) if self.ranks[a] is Rank.FREE else self.pivots(a)[:-1]
            return self.ranks[a] is not Rank.ZERO and (a == b or b in earlier)

        return [entry for entry in self.entries if is_free(*entry)]

    def name(self, a: int, b: int) -> str:
        if a == b:
            return f"sd({self.group}:{self.effects[a]})"
        return f"cor({self.group}:{self.effects[b]},{self.effects[a]})"

    def factor(self, values: Array) -> Factor:
        """From the free standard deviations and correlations, by Cholesky's method."""
        given = {entry: Jet.variable(values[:, [j]], j) for j, entry in enumerate(self.free)}
        root: dict[tuple[int, int], Any] = {}
        for a, rank in enumerate(self.ranks):
            if rank is Rank.ZERO:
                continue
            *earlier, last = [*self.pivots(a), a] if rank is Rank.FREE else self.pivots(a)
            rest: Any = np.ones((1, 1))
            for b in earlier:
                shared = sum(root[a, c] * root[b, c] for c in self.pivots(b))
                root[a, b] = (given[a, b] - shared) * _power(root[b, b], -1.0)
                rest = rest - root[a, b] * root[a, b]
            root[a, last] = _power(rest, 0.5) * (-1.0 if rank is Rank.AGAINST else 1.0)

        columns = [a for a, rank in enumerate(self.ranks) if rank is Rank.FREE]
        shape = len(self.effects), len(columns)
        found = Factor(*(np.zeros((len(values), *[len(given)] * order, *shape)) for order in range(3)))
        for (a, b), entry in root.items():
            jet = given[a, a] * entry
            for order, out in enumerate(found):
                for key, value in jet.partials(order).items():
                    out[:, *key, a, columns.index(b)] = out[:, *key[::-1], a, columns.index(b)] = value[:, 0]
        return Factor(*(self._to_working @ each for each in found))

    def linear_factor(self, values: Array) -> Factor:
        """From the coordinates of the search."""
        first = np.repeat(self._directions[None], len(values), axis=0)
        second = np.zeros((len(values), len(self.entries), *self._directions.shape))
        return Factor(np.einsum("rv,vab->rab", values, self._directions), first, second)

    @functools.cached_property
    def _directions(self) -> Array:
        """What each of those adds to F."""
        first = np.zeros((len(self.entries), len(self.effects), len(self.effects)))
        for j, entry in enumerate(self.entries):
            first[j, *entry] = 1.0
        return first if self.is_correlated else self._to_working @ first

    @functools.cached_property
    def _to_working(self) -> Array:
        return np.linalg.inv(self.basis)

    def coordinates(self, factor: Array) -> Array:
        """Those of the search that give the same covariance as this F."""
        if not self.is_correlated:
            return np.linalg.norm(self.basis @ factor, axis=1)
        triangle = np.linalg.qr(np.vstack([factor.T, np.zeros_like(self.basis)]), mode="r").T
        return np.array([triangle[entry] for entry in self.entries])

    def reported(self, factor: Factor) -> Iterator[tuple[Array, Array]]:
        """For a batch, each free parameter (R,) and its gradient (R, v), which is zero on a bound.

        An effect that does not vary is taken to be uncorrelated with the others.
        """
        rows, changes = self.basis @ factor.value, self.basis @ factor.first
        sds = np.linalg.norm(rows, axis=2)
        inverse = 1 / np.where(sds > 0, sds, np.inf)
        directions = rows * inverse[..., None]
        of_sds = np.vecdot(changes, directions[:, None])
        of_directions = (changes - of_sds[..., None] * directions[:, None]) * inverse[:, None, :, None]
        for a, b in self.free:
            if a == b:
                yield sds[:, a], of_sds[..., a]
                continue
            value = np.vecdot(directions[:, a], directions[:, b])
            gradient = np.matvec(of_directions[:, :, a], directions[:, b])
            gradient += np.matvec(of_directions[:, :, b], directions[:, a])
            is_inside = np.abs(value) < 1 - DEPENDENT_EFFECT**2
            yield np.where(is_inside, value, np.sign(value)), gradient * is_inside[:, None]

    def described(self, factor: Array) -> tuple[Term, dict[str, float]]:
        """The term with the ranks that this F has, and every standard deviation and correlation."""
        rows = self.basis @ factor
        sds = np.linalg.norm(rows, axis=1)
        sds[sds <= DEPENDENT_EFFECT * np.linalg.norm(np.abs(self.basis) @ np.abs(factor), axis=1)] = 0.0
        directions = rows / np.where(sds > 0, sds, np.nan)[:, None]
        ranks, axes = list[Rank](), np.empty((0, factor.shape[1]))
        for direction, sd in zip(directions, sds, strict=True):
            rest = direction - axes @ direction @ axes
            if not sd:
                ranks.append(Rank.ZERO)
            elif (size := np.linalg.norm(rest)) > DEPENDENT_EFFECT:
                ranks.append(Rank.FREE)
                axes = np.vstack([axes, rest / size])
            else:
                ranks.append(Rank.ALONG if axes[-1] @ direction > 0 else Rank.AGAINST)
        values = directions @ directions.T
        values = np.where(np.abs(values) > 1 - DEPENDENT_EFFECT**2, np.sign(values), values)
        np.fill_diagonal(values, sds)
        return replace(self, ranks=tuple(ranks)), {self.name(*at): float(values[at]) for at in self.entries}


@dataclass(frozen=True, eq=False)
class Structure:
    """All the terms, from the outermost level inwards."""

    terms: tuple[Term, ...] = ()
    is_linear: bool = False
    """Whether the parameters are the coordinates of the search."""

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(term.name(*entry) for term in self.terms for entry in term.free)

    @functools.cached_property
    def is_sd(self) -> Array:
        return np.array([a == b for term in self.terms for a, b in term.free], dtype=bool)

    @functools.cached_property
    def effects(self) -> tuple[str, ...]:
        return tuple(f"{term.group}:{effect}" for term in self.terms for effect in term.effects)

    @functools.cached_property
    def levels(self) -> Array:
        """That of each effect."""
        return np.array([term.level for term in self.terms for _ in term.effects], dtype=int)

    @property
    def basis(self) -> Array:
        """Takes coefficients of the working designs to the user's effects."""
        return block_diag(*(term.basis for term in self.terms))

    @property
    def linear(self) -> Structure:
        """The form to search in, with no effect held at a bound."""
        terms = (replace(term, ranks=(Rank.FREE,) * len(term.ranks)) for term in self.terms)
        return Structure(tuple(terms), is_linear=True)

    def factors(self, values: Array) -> list[Factor]:
        """Each term's own, from parameters of shape (R, v)."""
        factor = Term.linear_factor if self.is_linear else Term.factor
        places = _slices([len(term.free) for term in self.terms])
        return [factor(term, values[:, own]) for term, own in zip(self.terms, places, strict=True)]

    def factor(self, values: Array) -> Factor:
        """Those as the diagonal blocks of one."""
        if len(factors := self.factors(values)) == 1:
            return factors[0]
        sizes = np.array([each.first.shape[1:] for each in factors], dtype=int).reshape(-1, 3)
        v, q, r = sizes.sum(axis=0).tolist()
        whole = Factor(*(np.zeros((len(values), *[v] * order, q, r)) for order in range(3)))
        for factor, own, rows, columns in zip(factors, *map(_slices, sizes.T.tolist()), strict=True):
            for order in range(3):
                whole[order][:, *[own] * order, rows, columns] = factor[order]
        return whole


def _slices(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@smooth
def _power(x: Array, exponent: float) -> Iterator[Array]:
    weight = 1.0
    for order in range(4):
        yield weight * x ** (exponent - order)
        weight *= exponent - order
