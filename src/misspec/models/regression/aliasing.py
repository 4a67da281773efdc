"""Drop the columns of a design that others span, and refuse whatever would need their coefficients."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.tolerances import (
    BROKEN_RELATION,
    LEAST_INVOLVEMENT,
    LEAST_NULL_WEIGHT,
    ZERO_RELATION_WEIGHT,
)
from misspec.errors import IdentificationError, InferenceError, listing, row_listing
from misspec.formula.design import Design
from misspec.formula.expression import Factor
from misspec.formula.parser import MOST_COLUMNS
from misspec.io.table import Columns
from misspec.models.regression.standardise import NullSpace


@dataclass(frozen=True, eq=False)
class Redundancy:
    """How the dropped columns follow from the others in the fitted rows. Only such rows are estimable."""

    part: int
    dropped: tuple[str, ...]
    design: Design
    """The columns that take part, dropped or not."""
    relations: Array
    """For each dropped column, the combination of those that is zero: shape (m, d)."""

    @property
    def note(self) -> str:
        where = f" from part {self.part + 1} of the formula" if self.part else ""
        return (
            f"Dropped {listing(self.dropped)}{where}, which the other columns make redundant in these rows, "
            "as an empty cell or tied knots do. Predictions and effects that need them are refused."
        )

    @property
    def variables(self) -> set[str]:
        return {name for coding in self.design.codings for name in coding.factor.variables}

    def require_estimable(self, columns: Columns, positions: Array, asked: str) -> None:
        self._require_related(self.design.matrix(columns, positions), 1.0, positions, asked)

    def require_estimable_slope(self, name: str, columns: Columns, positions: Array) -> None:
        self._require_related(
            self.design.slopes(name, columns, positions), 0.0, positions, f"The slope of {name}"
        )

    def _require_related(self, matrix: Array, least_size: float, positions: Array, asked: str) -> None:
        sizes = least_size + np.abs(matrix) @ np.abs(self.relations)
        is_broken = np.abs(matrix @ self.relations) > BROKEN_RELATION * sizes
        if is_broken.any():
            needed = [self.dropped[j] for j in np.flatnonzero(is_broken.any(axis=0))]
            rows = positions[is_broken.any(axis=1)]
            raise InferenceError(
                f"{asked} cannot be estimated in {row_listing(rows)}: it needs {listing(needed)}, which the "
                "fitted rows say nothing about. Ask for other rows, values or variables, or merge levels."
            )


def without_redundant_columns(design: Design, null: NullSpace, part: int) -> tuple[Design, Redundancy]:
    """Of collinear columns the last are dropped, as in R. A whole term is for the user to remove."""
    _refuse_spanned_terms(design, null.vectors)
    dropped = _last_independent_rows(null.vectors)
    scaled = np.linalg.solve(null.vectors[dropped].T, null.vectors.T).T
    relations = null.basis @ np.where(np.abs(scaled) < ZERO_RELATION_WEIGHT, 0.0, scaled)
    involved = np.flatnonzero(relations.any(axis=1))
    names = tuple(design.names[place] for place in dropped)
    kept = np.setdiff1d(np.arange(len(design.names)), dropped)
    return design.only(kept), Redundancy(part, names, design.only(involved), relations[involved])


def cells_moved(design: Design, basis: Array, directions: Array) -> list[str]:
    """The cells whose predictor changes as theta moves in some directions, if only categories take part.

    Where the likelihood is flat in those directions, these are the cells that it has no rows for.
    """
    changes = basis @ directions
    places = np.flatnonzero(np.abs(changes).max(axis=1) > LEAST_NULL_WEIGHT * np.linalg.norm(basis, axis=1))
    moved = design.only(places)
    factors = {coding.factor for coding in moved.codings}
    levels = {coding.factor: coding.levels for coding in design.codings if coding.factor in factors}
    sizes = [0 if each is None else len(each) for each in levels.values()]
    if not sizes or not 0 < math.prod(sizes) <= MOST_COLUMNS:
        return []
    grid = np.indices(sizes).reshape(len(sizes), -1)
    cells = {f: pd.Categorical.from_codes(codes, levels[f]) for f, codes in zip(levels, grid, strict=True)}
    shifts = np.zeros((grid.shape[1], directions.shape[1]))
    for recipe, change in zip(moved.recipes, changes[places], strict=True):
        shifts += np.outer(math.prod(recipe.columns(cells)), change)
    sizes_of_shifts = np.abs(shifts).max(axis=1)
    return [
        " with ".join(f"{factor.expr} = {labels[cell]}" for factor, labels in cells.items())
        for cell in np.flatnonzero(sizes_of_shifts > LEAST_INVOLVEMENT * sizes_of_shifts.max())
    ]


def _last_independent_rows(vectors: Array) -> list[int]:
    chosen: list[int] = []
    span = np.zeros((vectors.shape[1], vectors.shape[1]))
    for place in np.flatnonzero(np.linalg.norm(vectors, axis=1) > LEAST_NULL_WEIGHT)[::-1]:
        rest, found = vectors[place], span[: len(chosen)]
        for _ in range(2):  # once is not enough to keep the span orthogonal
            rest = rest - (found @ rest) @ found
        if (size := np.linalg.norm(rest)) > LEAST_NULL_WEIGHT:
            span[len(chosen)] = rest / size
            chosen.append(int(place))
    return chosen[::-1]


def _refuse_spanned_terms(design: Design, vectors: Array) -> None:
    """The interactions of a term do not count against it, since they would take its place if it went."""
    is_involved = np.linalg.norm(vectors, axis=1) > LEAST_NULL_WEIGHT
    places: dict[frozenset[Factor], list[int]] = defaultdict(list)
    for place, recipe in enumerate(design.recipes):
        places[frozenset(recipe.term)].append(place)

    def rank(rows: list[int]) -> int:
        return int(np.linalg.matrix_rank(vectors[rows], tol=LEAST_NULL_WEIGHT)) if rows else 0

    for term, own in reversed(places.items()):
        if term and is_involved[own].all():
            above = [
                place for other in places if term < other for place in places[other] if is_involved[place]
            ]
            if rank(own + above) - rank(above) == len(own):
                raise _spanned(design, vectors, own)


def _spanned(design: Design, vectors: Array, own: list[int]) -> IdentificationError:
    places = np.flatnonzero(np.linalg.norm(vectors @ vectors[own].T, axis=1) > LEAST_NULL_WEIGHT**1.5)
    culprits = [design.names[place] for place in places if design.recipes[place].codings]
    if set(places) <= set(own):
        how = "constant, and so collinear with the intercept" if design.has_intercept else "zero"
        return IdentificationError(
            f"In the rows used, {listing(culprits)} {'is' if len(culprits) == 1 else 'are'} {how}. "
            "Remove the term, or merge levels if it is a combination that never occurs."
        )
    term = ":".join(factor.expr for factor in design.recipes[own[0]].term)
    constant = " and a constant" if len(culprits) < len(places) else ""
    return IdentificationError(
        f"The terms {listing(culprits, most=12)} are collinear: one is a linear combination of the others"
        f"{constant}, so their effects cannot be told apart. "
        f"Remove {term}, which adds nothing to the rest."
    )
