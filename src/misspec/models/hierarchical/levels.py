"""Learn in one pass which groups there are and how they nest, and then give any rows their codes."""

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block, join, source_key
from misspec.core.sample import Sample
from misspec.core.stream import STRETCH
from misspec.errors import DataError, IdentificationError, SpecificationError, spelt
from misspec.formula.random_terms import RandomTerm
from misspec.io.columns.levels import ids_of, places_in
from misspec.io.memory import check_ids
from misspec.io.parts.joining import changed
from misspec.models.hierarchical.groups import LEVELS, labelled

LAST = "(last row)"
"""A cell's column. Its position in the table is that of its first row."""


@dataclass(frozen=True, eq=False)
class Levels:
    """A cell is a combination of ids that occurs: one of the innermost groups."""

    names: Sequence[str]
    cells: pd.Index
    codes: Array
    """For each cell, those of its groups from the outermost. They are in the order of the labels."""
    labels: list[pd.Index]
    of_terms: list[int]
    """The level of each random term."""
    starts: Array | None
    """If each outermost group's rows are together in the table, the positions where they begin."""

    @classmethod
    def learn(cls, sample: Sample, names: Sequence[str], random: Sequence[RandomTerm]) -> Self:
        """The sample's blocks must hold the columns with these `names`."""

        def of_block(block: Block) -> list[Block]:
            ids = block.sources(names)
            for name, values in ids.items():
                if values.ndim != 1:
                    raise DataError(f"The group {name!r} must have one value for each row.")
                check_ids(values, name)
            return [_cells(Block({**ids, LAST: block.rows}, block.rows), names)]

        cells = _cells(join(sample.total(of_block, 16 * STRETCH)), names)
        found = {term.columns: _groups(cells.columns, term.columns) for term in random}
        order = sorted(found, key=lambda columns: len(found[columns][1]))
        for outer, inner in itertools.pairwise(order):
            _require_nested(*found[outer], *found[inner])
        codes = np.column_stack([found[columns][0] for columns in order])
        firsts, lasts = _extents(codes[:, 0], cells)
        firsts, lasts = np.sort(firsts), np.sort(lasts)
        return cls(
            names,
            _index([cells.columns[name] for name in names]),
            codes,
            [found[columns][1] for columns in order],
            [order.index(term.columns) for term in random],
            firsts if (lasts[:-1] < firsts[1:]).all() else None,
        )

    def coded(self, variables: Collection[str], block: Block) -> Block:
        """The rows with their `LEVELS` in place of their ids, unless those are among the `variables`."""
        places = places_in(self.cells, _index([block.columns[source_key(name)] for name in self.names]))
        if (places < 0).any():
            raise changed("The table")
        spent = {source_key(name) for name in self.names if name not in variables}
        others = {key: values for key, values in block.columns.items() if key not in spent}
        return replace(block, columns={**others, LEVELS: self.codes.take(places, axis=0)})


def _index(ids: Sequence[Any]) -> pd.Index:
    return pd.Index(ids_of(ids[0])) if len(ids) == 1 else pd.MultiIndex.from_arrays(list(map(ids_of, ids)))


def _codes(columns: Mapping[str, Any], names: Sequence[str]) -> Array:
    """Of the combinations of ids, in their order."""

    def within(outer: Array, inner: Array) -> Array:
        return pd.factorize(outer * (inner.max() + 1) + inner, sort=True)[0]

    return functools.reduce(within, (pd.factorize(ids_of(columns[name]), sort=True)[0] for name in names))


def _examples(codes: Array) -> Array:
    """A place where each code occurs."""
    places = np.empty(codes.max() + 1, dtype=int)
    places[codes] = np.arange(len(codes))
    return places


def _extents(codes: Array, cells: Block) -> tuple[Array, Array]:
    """The first and last position with each code."""
    firsts, lasts = np.full(codes.max() + 1, cells.rows.max()), np.zeros(codes.max() + 1, dtype=int)
    np.minimum.at(firsts, codes, cells.rows)
    np.maximum.at(lasts, codes, cells.columns[LAST])
    return firsts, lasts


def _cells(pieces: Block, names: Sequence[str]) -> Block:
    """The pieces with the same ids, merged."""
    codes = _codes(pieces.columns, names)
    firsts, lasts = _extents(codes, pieces)
    return Block({**pieces.take(_examples(codes)).columns, LAST: lasts}, firsts)


def _groups(cells: Mapping[str, Any], names: Sequence[str]) -> tuple[Array, pd.Index]:
    codes = _codes(cells, names)
    return codes, labelled([cells[name][_examples(codes)] for name in names]).rename(":".join(names))


def _require_nested(outer_codes: Array, outer: pd.Index, codes: Array, inner: pd.Index) -> None:
    first, second = outer.name, inner.name
    if (outer_codes[_examples(codes)][codes] != outer_codes).any():
        raise SpecificationError(
            f"The groups of {first} and {second} are crossed, so no part of the data is independent of "
            f"the rest, and robust errors have nothing to rest on. Leave the random effects out and "
            f"cluster both ways, with {spelt('cluster', [first, second])}, or keep one and make the "
            f"other a term, as C({first}). If ids are only reused within groups, write "
            f"(1 | {first}/{second})."
        )
    if len(inner) == len(outer):
        raise IdentificationError(f"{first} and {second} make the same groups. Use only one of them.")
