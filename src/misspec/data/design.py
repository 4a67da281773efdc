"""Design matrices, with formulaic's columns and names.

formulaic parses the formula and supplies transforms and contrasts. The columns are assembled here, straight
into one column-major array: its own assembly takes longer than a small fit, and copies a large design twice.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from formulaic.parser.types import Factor, Term

from misspec.arrays import Array
from misspec.data.factors import Coding, State, evaluate, factor_values, learn_coding, spans_intercept
from misspec.data.table import Columns
from misspec.data.threads import for_cells
from misspec.errors import LimitError, SpecificationError

MOST_COLUMNS = 5000
MOST_CELLS = 2_000_000_000
CODED_FROM = 16
"""A term with this many dummies is quicker to work with as one column of codes."""

Piece = dict[Factor, bool]
"""Factors to multiply, and for each whether its coding is reduced."""


@dataclass(frozen=True, eq=False)
class Design:
    """The recipe for one part of a formula: learnt from data, then applied to any rows."""

    products: tuple[tuple[Coding, ...], ...]
    """Each gives every product of its codings' columns. The empty one is the intercept."""
    state: State
    coded: tuple[tuple[Coding, ...], ...] = ()
    """The products that `codes` stands for, and that `plain` leaves out."""

    @classmethod
    def learn(
        cls, terms: Sequence[Term], columns: Columns, known: State | None = None, n_rows: int | None = None
    ) -> "Design":
        """Take levels from `columns`, which may stand for `n_rows`, and any state that is not `known`."""
        state = dict(known or {})
        raw = {f: evaluate(f, columns, state) for f in factors_of(terms)}
        codings: dict[tuple[Factor, bool], Coding] = {}
        products = []
        for piece in _full_rank_pieces(terms, {factor for factor in raw if spans_intercept(raw[factor])}):
            for factor, reduced in piece.items() - codings.keys():
                codings[factor, reduced] = learn_coding(factor, raw[factor], reduced, n_rows)
            products.append(tuple(codings[key] for key in piece.items()))
        width = sum(map(_width, products))
        if width > MOST_COLUMNS:
            raise LimitError(
                f"The formula makes {width:,} columns, and the limit is {MOST_COLUMNS:,}. "
                "Use fewer interactions or merge levels."
            )
        coded = [p for p in products if _width(p) >= CODED_FROM and all(coding.is_dummies for coding in p)]
        return cls(tuple(products), state, tuple(coded) if len(coded) < len(products) else ())

    @property
    def has_intercept(self) -> bool:
        """If so, it is the first column."""
        return () in self.products

    @property
    def codings(self) -> list[Coding]:
        """One coding of each factor."""
        return list({coding.factor: coding for product in self.products for coding in product}.values())

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(":".join(c.names[i] for c, i in recipe) or "Intercept" for recipe in self._recipes())

    @functools.cached_property
    def plain(self) -> "Design":
        return replace(self, products=tuple(p for p in self.products if p not in self.coded), coded=())

    @functools.cached_property
    def plain_places(self) -> Array:
        """Where the columns of `plain` are among all."""
        is_plain = [product not in self.coded for product in self.products]
        return np.flatnonzero(np.repeat(is_plain, list(map(_width, self.products))))

    def codes(self, columns: Columns, positions: Array) -> Array:
        """For each row and coded product, the column that is 1, or the number of columns if none is."""
        out = np.empty((len(self.coded), len(positions)), dtype=np.intp)
        for place, product in zip(out, self.coded, strict=True):
            place[:] = sum(map(_width, self.products[: self.products.index(product)]))
            is_reference, stride = np.zeros(len(positions), dtype=bool), 1
            for coding in product:
                dummy = coding.dummy(self._values(coding, columns, positions))
                is_reference |= dummy < 0
                place += stride * dummy
                stride *= len(coding.names)
            place[is_reference] = len(self.names)
        return out.T

    def matrix(self, columns: Columns, positions: Array) -> Array:
        """The matrix for these rows, whose `positions` are for error messages."""
        recipes = list(self._recipes())
        cells = len(recipes) * len(positions)
        if cells > MOST_CELLS:
            raise LimitError(
                f"The design has {len(positions):,} rows by {len(recipes):,} columns ({cells * 8e-9:.0f} "
                f"GB), and the limit in memory is {MOST_CELLS * 8e-9:.0f} GB. Save the data as files and "
                "pass their folder."
            )
        values = dict(
            for_cells(cells, lambda c: (c.factor, self._values(c, columns, positions)), self.codings)
        )
        out = np.empty((len(recipes), len(positions)))

        def fill(place: int) -> None:
            first, *others = [c.column(values[c.factor], i) for c, i in recipes[place]] or [np.ones(1)]
            out[place] = first
            for column in others:
                out[place] *= column

        for_cells(cells, fill, range(len(recipes)))
        return out.T

    def _values(self, coding: Coding, columns: Columns, positions: Array) -> Any:
        return factor_values(coding, evaluate(coding.factor, columns, self.state), positions)

    def _recipes(self) -> Iterator[list[tuple[Coding, int]]]:
        """For each column, the coded columns to multiply. The first factor varies fastest."""
        for product in self.products:
            for indices in itertools.product(*(range(len(coding.names)) for coding in reversed(product))):
                yield list(zip(product, reversed(indices), strict=True))


def _width(product: tuple[Coding, ...]) -> int:
    return math.prod(len(coding.names) for coding in product)


def factors_of(terms: Sequence[Term]) -> list[Factor]:
    return list(dict.fromkeys(factor for term in terms for factor in _factors(term)))


def _factors(term: Term) -> list[Factor]:
    factors = [factor for factor in term.factors if factor.eval_method is not Factor.EvalMethod.LITERAL]
    if factors and len(factors) < len(term.factors):
        raise SpecificationError(f"The term {term} has a bare number in it. Put arithmetic inside I().")
    return factors


def _full_rank_pieces(terms: Sequence[Term], spanning: set[Factor]) -> Iterator[Piece]:
    """Code each term so that it adds only what earlier terms do not span.

    A full coding spans the reduced one and the constant. So a term spans one piece for each subset of
    its spanning factors. Pieces already seen are dropped, and pairs that make a full coding are merged.
    """
    seen: set[frozenset[Factor]] = set()
    for term in terms:
        choices = [((f,), ()) if f in spanning else ((f,),) for f in _factors(term)]
        subsets = [sum(choice, ()) for choice in itertools.product(*choices)]
        new = [{f: f in spanning for f in subset} for subset in subsets if frozenset(subset) not in seen]
        seen.update(map(frozenset, subsets))
        yield from _merged(new)


def _merged(pieces: list[Piece]) -> list[Piece]:
    merged: list[Piece] = []
    for piece in sorted(pieces, key=len):
        for smaller in merged:
            extra = piece.items() - smaller.items()
            if len(piece) == len(smaller) + 1 and len(extra) == 1 and (only := extra.pop())[1]:
                merged = _merged([*(p for p in merged if p is not smaller), piece | {only[0]: False}])
                break
        else:
            merged.append(piece)
    return merged
