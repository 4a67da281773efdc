"""Columns as programs write them, about which there is nothing to decide.

Each reader here says whether it `accepts` some cells, and can `merge` with one that accepted others.
Its `convert` gives None for cells that it would not have accepted.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from misspec.core.arrays import Array
from misspec.io.columns import times
from misspec.io.columns.conversion import EXACT_INTEGERS, are_exact
from misspec.io.columns.spelling import MISSING_CODES
from misspec.io.columns.stored import is_number, is_text, stored_floats


def _cast(cells: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray | None:
    try:
        cells[:100].cast(kind)  # a failing cast is slow, so fail on a few cells
        return cells.cast(kind)
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        return None


def _parse(cells: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray | None:
    if (parsed := _cast(cells, kind)) is not None:
        return parsed
    for some in cells[:100], cells:
        text = pc.ascii_trim_whitespace(some.cast(pa.large_string()))
        parsed = _cast(pc.if_else(pc.is_in(text, pa.array(MISSING_CODES, text.type)), None, text), kind)
        if parsed is None:
            break
    return parsed


@dataclass
class PlainNumbers:
    """Stored numbers, and text with the decimal `mark` if there is one."""

    mark: str | None
    points_are_decimal: bool = True

    def accepts(self, cells: pa.ChunkedArray) -> bool:
        if pa.types.is_floating(cells.type):
            return True
        numbers = self._floats(cells)
        return numbers is not None and are_exact(numbers)

    def merge(self, other: Self) -> None:
        self.mark = "," if other.mark == "," else self.mark or other.mark
        self.points_are_decimal |= other.points_are_decimal

    def convert(self, cells: pa.ChunkedArray) -> Array | None:
        numbers = cells if pa.types.is_floating(cells.type) else self._floats(cells)
        return None if numbers is None else stored_floats(numbers)

    def _floats(self, cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
        if is_number(cells.type) or pa.types.is_null(cells.type):
            return _cast(cells, pa.float64())
        if self.mark is None or cells.type != pa.string():
            return None
        if not self.points_are_decimal and pc.any(pc.match_substring_regex(cells, r"\d\.|\.\d")).as_py():
            return None
        return _parse(pc.replace_substring(cells, ",", ".") if self.mark == "," else cells, pa.float64())


@dataclass
class PlainIds:
    """Whole numbers that are wanted as labels, and that have only one spelling each."""

    from_text: bool
    has_missing: bool = False

    def accepts(self, cells: pa.ChunkedArray) -> bool:
        ids = self._integers(cells)
        if ids is None:
            return False
        self.has_missing |= ids.null_count > 0
        return is_number(cells.type) or pc.all(pc.equal(ids.cast(pa.string()), cells), min_count=0).as_py()

    def merge(self, other: Self) -> None:
        self.from_text |= other.from_text
        self.has_missing |= other.has_missing

    def convert(self, cells: pa.ChunkedArray) -> Any:
        ids = self._integers(cells)
        if ids is None:
            return None
        if self.has_missing:
            return pd.arrays.IntegerArray(ids.fill_null(0).to_numpy(), ids.is_null().to_numpy())
        return ids.to_numpy()

    def _integers(self, cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
        if pa.types.is_floating(cells.type):
            return _whole(cells)
        if is_number(cells.type):
            return _cast(cells, pa.int64())
        return _parse(cells, pa.int64()) if self.from_text and cells.type == pa.string() else None


def _whole(cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Floats as integers, if all are whole and none is too large to be exact."""
    numbers = stored_floats(cells)
    missing = np.isnan(numbers) if np.isnan(numbers.max(initial=0)) else None
    if missing is not None:
        numbers = np.where(missing, 0, numbers)
    if max(numbers.max(initial=0), -numbers.min(initial=0)) >= EXACT_INTEGERS:
        return None
    integers = numbers.astype(np.int64)
    return pa.chunked_array([pa.array(integers, mask=missing)]) if (integers == numbers).all() else None


@dataclass
class PlainConditions:
    """Stored values of true and false."""

    has_missing: bool = False

    def accepts(self, cells: pa.ChunkedArray) -> bool:
        self.has_missing |= cells.null_count > 0
        return cells.type in (pa.bool_(), pa.null())

    def merge(self, other: Self) -> None:
        self.has_missing |= other.has_missing

    def convert(self, cells: pa.ChunkedArray) -> Any:
        truths = cells.cast(pa.bool_()).fill_null(False).to_numpy()
        return pd.arrays.BooleanArray(truths, cells.is_null().to_numpy()) if self.has_missing else truths


@dataclass
class PlainDates:
    """Stored dates, and those written as ISO 8601 has them with no time zone."""

    zone: str | None = None

    def accepts(self, cells: pa.ChunkedArray) -> bool:
        self.zone = getattr(cells.type, "tz", self.zone)
        return self._stored(cells) is not None

    def merge(self, other: Self) -> None:
        self.zone = self.zone or other.zone

    def convert(self, cells: pa.ChunkedArray) -> Array | None:
        stored = self._stored(cells)
        return None if stored is None else times.stored_times(stored).days

    def _stored(self, cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
        if is_text(cells.type):
            return _parse(cells, pa.timestamp("us"))
        return cells if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type) else None


class PlainDurations(PlainDates):
    def _stored(self, cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
        return cells if pa.types.is_duration(cells.type) else None


Plain = PlainNumbers | PlainIds | PlainConditions | PlainDates
