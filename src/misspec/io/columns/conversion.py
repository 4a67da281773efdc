"""Convert a column's cells, once a tally of them has shown what they are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from misspec.core.arrays import Array
from misspec.io.columns import spelling, times
from misspec.io.columns.levels import categorical, places_in, recoded
from misspec.io.columns.spelling import MISSING_CODES
from misspec.io.columns.stored import encode, stored_floats

EXACT_INTEGERS = 2**53  # float64 holds every integer below this


def are_exact(numbers: pa.ChunkedArray) -> bool:
    """Whether floats that were made from integers or text are too small to have merged two ids."""
    return all(
        np.fmax.reduce(abs(chunk.to_numpy(zero_copy_only=False)), initial=0) < EXACT_INTEGERS
        for chunk in numbers.chunks
    )


@dataclass(frozen=True)
class Numbers:
    """Numbers as people write them, with this decimal mark."""

    mark: str

    def convert(self, cells: pa.ChunkedArray) -> Array:
        if pa.types.is_floating(cells.type):
            return stored_floats(cells)
        words, positions = encode(cells)
        present = pc.if_else(spelling.among(words, MISSING_CODES), None, words)
        mark = "." if pa.types.is_decimal(cells.type) else self.mark
        return stored_floats(spelling.plain(present, mark).cast(pa.float64()))[positions]


@dataclass(frozen=True)
class Days:
    """Dates as days since 1970-01-01, or durations as days."""

    is_duration: bool
    day_first: bool = False

    def times_of(self, words: pa.Array) -> times.Times:
        return times.durations_in(words) if self.is_duration else times.dates_in(words, self.day_first)

    def convert(self, cells: pa.ChunkedArray) -> Array:
        words, positions = encode(cells)
        return self.times_of(words).days[positions]


@dataclass(frozen=True)
class Lookup:
    """The value of each spelling. Any other cell is missing."""

    words: pd.Index
    values: pd.api.extensions.ExtensionArray

    @classmethod
    def of(cls, words: Sequence[str], values: Any) -> Lookup:
        return cls(pd.Index(words, dtype=object), values)

    @classmethod
    def of_labels(cls, words: Sequence[str], names: Any = None, ordered: bool = False) -> Lookup:
        """A level for each word, in their order, and with their own names unless others are given."""
        levels = pd.Index(words) if names is None else names
        return cls.of(words, pd.Categorical.from_codes(np.arange(len(words)), levels, ordered=ordered))

    def convert(self, cells: pa.ChunkedArray) -> Any:
        words, positions = encode(cells)
        found = places_in(self.words, pd.Index(words.to_numpy(zero_copy_only=False), dtype=object))
        values = self.values.take(found, allow_fill=True).take(positions)
        return values.to_numpy() if isinstance(values, pd.arrays.NumpyExtensionArray) else values


@dataclass(frozen=True)
class Category:
    """A category that the source declares, or some of its parts do."""

    dtype: pd.CategoricalDtype

    def convert(self, cells: pa.ChunkedArray) -> pd.Categorical:
        if pa.types.is_dictionary(cells.type):
            pieces = [categorical(chunk) for chunk in cells.chunks]
        else:
            words, positions = encode(cells)
            pieces = [categorical(pa.DictionaryArray.from_arrays(positions, words))]
        if self.dtype.categories.inferred_type == "string":
            pieces = [piece.rename_categories(piece.categories.astype(str)) for piece in pieces]
        codes = np.concatenate([np.zeros(0, int), *(recoded(piece, self.dtype).codes for piece in pieces)])
        return pd.Categorical.from_codes(codes, dtype=self.dtype, validate=False)
