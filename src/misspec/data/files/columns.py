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


def are_exact(numbers: pa.ChunkedArray) -> bool:
    """Whether floats that were made from integers or text are too small to have merged two ids."""
    return all(
        np.fmax.reduce(abs(chunk.to_numpy(zero_copy_only=False)), initial=0) < EXACT_INTEGERS
        for chunk in numbers.chunks
    )


def _cast(cells: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray | None:
    try:
        cells[:100].cast(kind)  # a failing cast is slow, so fail on a few cells
        return cells.cast(kind)
    except pa.ArrowInvalid:
        return None


def _parse(cells: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray | None:
    if (numbers := _cast(cells, kind)) is not None:
        return numbers
    cells = pc.ascii_trim_whitespace(cells)
    return _cast(pc.if_else(pc.is_in(cells, pa.array(MISSING_CODES, cells.type)), None, cells), kind)


def _is_stored_number(cells: pa.ChunkedArray) -> bool:
    return pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type)


@dataclass(frozen=True)
class PlainNumbers:
    """Numbers as programs write them, about which there is nothing to decide."""

    habits: Habits

    def accepts(self, cells: pa.ChunkedArray) -> bool:
        if pa.types.is_floating(cells.type):
            return True
        numbers = self._floats(cells)
        return numbers is not None and are_exact(numbers)

    def convert(self, cells: pa.ChunkedArray) -> NDArray[np.float64] | None:
        numbers = self._floats(cells)
        return None if numbers is None else numbers.to_numpy()

    def _floats(self, cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
        if _is_stored_number(cells):
            return _cast(cells, pa.float64())
        if cells.type != pa.string():
            return None
        if (
            not self.habits.points_are_decimal
            and pc.any(pc.match_substring_regex(cells, r"\d\.|\.\d")).as_py()
        ):
            return None
        return _parse(
            pc.replace_substring(cells, ",", ".") if self.habits.decimal == "," else cells, pa.float64()
        )


@dataclass
class PlainIds:
    """Whole numbers that are wanted as labels, and that have only one spelling each."""

    has_missing: bool = False

    def accepts(self, cells: pa.ChunkedArray) -> bool:
        ids = self._integers(cells)
        if ids is None:
            return False
        self.has_missing |= ids.null_count > 0
        if _is_stored_number(cells):
            return True
        return pc.all(pc.equal(ids.cast(pa.string()), cells), min_count=0).as_py()

    def convert(self, cells: pa.ChunkedArray) -> NDArray[np.int64] | pd.arrays.IntegerArray | None:
        ids = self._integers(cells)
        if ids is None:
            return None
        if self.has_missing:
            return pd.arrays.IntegerArray(ids.fill_null(0).to_numpy(), ids.is_null().to_numpy())
        return ids.to_numpy()

    def _integers(self, cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
        if _is_stored_number(cells):
            return _cast(cells, pa.int64())
        return _parse(cells, pa.int64()) if cells.type == pa.string() else None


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

    words: pd.Index
    values: pd.api.extensions.ExtensionArray

    @classmethod
    def of_labels(cls, labels: dict[str, str], ordered: bool = False) -> "Lookup":
        """Categories in the order given, from each spelling's label."""
        names = list(labels.values())
        return cls(pd.Index(labels, dtype=object), pd.Categorical(names, names, ordered=ordered))

    def convert(self, cells: pa.ChunkedArray) -> pd.api.extensions.ExtensionArray:
        words, positions = encode(cells)
        found = self.words.get_indexer(pd.Index(words.to_numpy(zero_copy_only=False), dtype=object))
        return self.values.take(found, allow_fill=True).take(positions)
