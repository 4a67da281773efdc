"""Design matrices, with formulaic's columns and names, assembled straight into one column-major array."""

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.dummies import Coded
from misspec.core.threads import for_cells
from misspec.errors import LimitError
from misspec.formula.evaluation import State, evaluate
from misspec.formula.expression import Factor, Lookup, quoted
from misspec.formula.factors import Coding, factor_values, learn_coding, spans_intercept
from misspec.formula.parser import Term, factors_of, require_few_columns
from misspec.io.table import Columns
lazy from misspec.formula.slopes import Dual, product, slope_of

MOST_DESIGN_CELLS = 2_000_000_000
"""The limit on a design that is held in memory."""
CODED_FROM = 16
"""A term with this many dummies is quicker to work with as one column of codes."""

type Piece = dict[Factor, bool]
"""Factors to multiply, and for each whether its coding is reduced."""
type Product = tuple[Coding, ...]
"""Stands for every product of its codings' columns. The empty one is the intercept."""


@dataclass(frozen=True, eq=False)
class Recipe:
    """One column of a design: the product of one column from each coding."""

    term: Term
    codings: Product
    indices: tuple[int, ...]

    def name(self, in_backticks: Collection[Factor] = ()) -> str:
        names = (
            (quoted(coding.factor.expr) if coding.factor in in_backticks else coding.factor.expr)
            + coding.suffixes[i]
            for coding, i in zip(self.codings, self.indices, strict=True)
        )
        return ":".join(names) if self.codings else "Intercept"

    def columns(self, values: Mapping[Factor, Any]) -> list[Array]:
        """Those to multiply, from the values of each factor."""
        return [c.column(values[c.factor], i) for c, i in zip(self.codings, self.indices, strict=True)]


@dataclass(frozen=True, eq=False)
class Design:
    """The columns of one part of a formula: learnt from data, then applied to any rows."""

    recipes: tuple[Recipe, ...]
    state: State
    coded: tuple[Product, ...] = ()
    """The products that `codes` stands for, and that `plain` leaves out."""
    in_backticks: frozenset[Factor] = frozenset()
    """The columns of the data whose names would otherwise be those of other parameters."""

    @classmethod
    def learn(cls, terms: Sequence[Term], columns: Columns, state: State, n_rows: int) -> Design:
        """Take levels from `columns`, which may stand for `n_rows`."""
        raw = {factor: evaluate(factor, columns, state) for factor in factors_of(terms)}
        spanning = {factor for factor in raw if spans_intercept(factor, raw[factor], state)}

        @functools.cache
        def coding(factor: Factor, reduced: bool) -> Coding:
            return learn_coding(factor, raw[factor], state, reduced, n_rows)

        products = {
            tuple(itertools.starmap(coding, piece.items())): term
            for term, piece in _full_rank_pieces(terms, spanning)
        }
        require_few_columns(sum(map(_width, products)))
        recipes = [
            Recipe(term, codings, indices)
            for codings, term in products.items()
            for indices in _cells(codings)
        ]
        coded = [p for p in products if _width(p) >= CODED_FROM and all(coding.is_dummies for coding in p)]
        return cls(tuple(recipes), state, tuple(coded) if len(coded) < len(products) else ())

    @property
    def has_intercept(self) -> bool:
        """If so, it is the first column."""
        return any(not recipe.codings for recipe in self.recipes[:1])

    @functools.cached_property
    def codings(self) -> list[Coding]:
        """One coding of each factor."""
        return list({coding.factor: coding for recipe in self.recipes for coding in recipe.codings}.values())

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(recipe.name(self.in_backticks) for recipe in self.recipes)

    def only(self, places: Sequence[int] | Array) -> Design:
        """The design of some of the columns."""
        return replace(self, recipes=tuple(self.recipes[place] for place in places))

    def quoting(self, names: Collection[str]) -> Design:
        """The same, with backticks round the columns of the data that are in any of these names."""
        clashing = [recipe for recipe, name in zip(self.recipes, self.names, strict=True) if name in names]
        factors = {
            c.factor for recipe in clashing for c in recipe.codings if isinstance(c.factor.node, Lookup)
        }
        return replace(self, in_backticks=self.in_backticks | factors)

    @functools.cached_property
    def plain(self) -> Design:
        return replace(self.only(self.plain_places), coded=()) if self.coded else self

    @functools.cached_property
    def plain_places(self) -> Array:
        """Where the columns of `plain` are among all."""
        return np.flatnonzero([recipe.codings not in self.coded for recipe in self.recipes])

    @functools.cached_property
    def _places_of_cells(self) -> list[Array]:
        """For each coded product, the column of each cell, after that of the reference levels."""
        places = {(recipe.codings, recipe.indices): place for place, recipe in enumerate(self.recipes)}
        none = len(self.recipes)
        return [np.array([none, *(places.get((p, cell), none) for cell in _cells(p))]) for p in self.coded]

    def codes(self, columns: Columns, positions: Array) -> Array:
        """For each row and coded product, the column that is 1, or the number of columns if none is."""
        out = np.empty((len(self.coded), len(positions)), dtype=np.intp)
        for codes, codings, places in zip(out, self.coded, self._places_of_cells, strict=True):
            cell, stride = np.ones(len(positions), dtype=np.intp), 1
            is_reference = np.zeros(len(positions), dtype=bool)
            for coding in codings:
                dummy = coding.dummy(self._values(coding, columns, positions))
                is_reference |= dummy < 0
                cell += stride * dummy
                stride *= len(coding.suffixes)
            cell[is_reference] = 0
            places.take(cell, out=codes, mode="clip")
        return out.T

    def matrix(self, columns: Columns, positions: Array) -> Array:
        """The matrix for these rows, whose `positions` are for error messages."""
        recipes = self.recipes
        cells = len(recipes) * len(positions)
        if cells > MOST_DESIGN_CELLS:
            raise LimitError(
                f"The design has {len(positions):,} rows by {len(recipes):,} columns ({cells * 8e-9:.0f} "
                f"GB), and the limit in memory is {MOST_DESIGN_CELLS * 8e-9:.0f} GB. Save the data as "
                "files and pass their folder."
            )
        values = dict(
            for_cells(cells, lambda c: (c.factor, self._values(c, columns, positions)), self.codings)
        )
        out = np.empty((len(recipes), len(positions)))

        def fill(place: int) -> None:
            first, *others = recipes[place].columns(values) or [np.ones(1)]
            out[place] = first
            for column in others:
                out[place] *= column

        for_cells(cells, fill, range(len(recipes)))
        return out.T

    def slopes(self, name: str, columns: Columns, positions: Array) -> Array:
        """The derivative of `matrix` in the column `name`. It is not finite where there is none."""
        values = {coding.factor: self._values(coding, columns, positions) for coding in self.codings}
        slopes = {f: slope_of(f, name, columns, self.state) for f in values if name in f.variables}

        def slope(coding: Coding, index: int) -> Array | float:
            found = slopes.get(coding.factor, 0.0)
            return coding.column(np.transpose(found), index) if np.ndim(found) == 2 else found

        out = np.empty((len(self.recipes), len(positions)))
        for column, recipe in zip(out, self.recipes, strict=True):
            duals = map(
                Dual,
                recipe.columns(values),
                map(slope, recipe.codings, recipe.indices, strict=True),
                strict=True,
            )
            column[:] = functools.reduce(product, duals).slope if recipe.codings else 0.0
        return out.T

    def _values(self, coding: Coding, columns: Columns, positions: Array) -> Any:
        return factor_values(coding, evaluate(coding.factor, columns, self.state), positions)


def _width(codings: Product) -> int:
    return math.prod(len(coding.suffixes) for coding in codings)


def _cells(codings: Product) -> Iterator[tuple[int, ...]]:
    """Each choice of a column from every coding. The first factor varies fastest."""
    for indices in itertools.product(*(range(len(coding.suffixes)) for coding in reversed(codings))):
        yield indices[::-1]


def _full_rank_pieces(terms: Sequence[Term], spanning: set[Factor]) -> Iterator[tuple[Term, Piece]]:
    """Code each term so that it adds only what earlier terms do not span.

    A full coding spans the reduced one and the constant. So a term spans one piece for each subset of
    its spanning factors. Pieces already seen are dropped, and pairs that make a full coding are merged.
    """
    seen: set[frozenset[Factor]] = set()
    for term in terms:
        choices = [((f,), ()) if f in spanning else ((f,),) for f in term]
        subsets = [sum(choice, ()) for choice in itertools.product(*choices)]
        new = [{f: f in spanning for f in subset} for subset in subsets if frozenset(subset) not in seen]
        seen.update(map(frozenset, subsets))
        yield from ((term, piece) for piece in _merged(new))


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


def stored_design(design: Design, arrays: Mapping[str, Array], part: int) -> Array | Coded:
    """The transposed design of a part of the formula, from the arrays that were encoded for it."""
    plain = arrays[f"x{part}"].T
    if not design.coded:
        return plain
    return Coded(plain, design.plain_places, arrays[f"codes{part}"].T, len(design.names))
