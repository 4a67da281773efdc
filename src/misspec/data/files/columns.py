"""Convert a column's cells, once it is known whether they are numbers or labels."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from misspec.data.files import spelling
from misspec.data.files.spelling import MISSING_CODES, Habits

EXACT_INTEGERS = 2**53  # float64 holds every integer below this


def plain_numbers(cells: pa.ChunkedArray, habits: Habits) -> tuple[NDArray[np.float64], set[str]] | None:
    """The cells as floats, and the missing codes among them, if nothing about them needs a decision."""
    kind, codes = cells.type, set[str]()
    if pa.types.is_floating(kind):
        return _writable(cells.cast(pa.float64())), codes
    if pa.types.is_integer(kind):
        numbers = _floats(cells)
    elif kind in (pa.string(), pa.large_string()):
        numbers = _spelt_floats(cells, habits)
        if numbers is None:
            cells = pc.ascii_trim_whitespace(cells)
            missing = pc.is_in(cells, pa.array(MISSING_CODES, kind))
            codes = set(cells.filter(missing).unique().to_pylist())
            numbers = _spelt_floats(pc.if_else(missing, None, cells), habits)
    else:
        return None
    if numbers is None or max(np.fmax.reduce(numbers), -np.fmin.reduce(numbers)) >= EXACT_INTEGERS:
        return None
    return numbers, codes


def _spelt_floats(cells: pa.ChunkedArray, habits: Habits) -> NDArray[np.float64] | None:
    if not habits.points_are_decimal and pc.any(pc.match_substring(cells, ".")).as_py():
        return None
    return _floats(pc.replace_substring(cells, ",", ".") if habits.decimal == "," else cells)


def _floats(cells: pa.ChunkedArray) -> NDArray[np.float64] | None:
    try:
        cells[:100].cast(pa.float64())  # a failing cast is slow, so fail on a few cells
        return _writable(cells.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None


def _writable(numbers: pa.ChunkedArray) -> NDArray[np.float64]:
    return np.require(numbers.to_numpy(), requirements="W")


def encode(cells: pa.ChunkedArray) -> tuple[pa.Array, NDArray[np.integer]]:
    """The distinct cells as tidy text, and each row's position among them. A null is an empty cell."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if pa.types.is_null(cells.type):
        cells = cells.cast(pa.string())
    encoded = cells.combine_chunks().dictionary_encode(null_encoding="encode")
    words = encoded.dictionary
    if pa.types.is_boolean(words.type):
        words = pc.if_else(words, "True", "False")
    text = words.cast(pa.string()).fill_null("")
    if pa.types.is_timestamp(words.type):
        text = pc.replace_substring_regex(text, r"( 00:00:00)?(\.0+)?$", "")
    return spelling.tidy_all(text), encoded.indices.to_numpy()


@dataclass(frozen=True)
class Numbers:
    """Numbers as people write them, with this decimal mark."""

    mark: str

    def convert(self, cells: pa.ChunkedArray) -> NDArray[np.float64]:
        words, positions = encode(cells)
        present = pc.if_else(spelling.among(words, MISSING_CODES), None, words)
        numbers = spelling.plain(present, self.mark).cast(pa.float64())
        return numbers.to_numpy(zero_copy_only=False)[positions]


@dataclass(frozen=True)
class Lookup:
    """The value of each spelling. Any other cell is missing."""

    words: pa.Array
    values: pd.api.extensions.ExtensionArray

    @classmethod
    def of_labels(cls, labels: dict[str, str]) -> "Lookup":
        """Categories in the order given, from each spelling's label."""
        names = list(labels.values())
        return cls(pa.array(list(labels), pa.string()), pd.Categorical(names, categories=names))

    def convert(self, cells: pa.ChunkedArray) -> pd.api.extensions.ExtensionArray:
        words, positions = encode(cells)
        found = pc.index_in(words, self.words).fill_null(-1).to_numpy()
        return self.values.take(found[positions], allow_fill=True)
