"""The one place that decides what a column holds, from evidence that any source or part can give."""

from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from misspec.io.columns.conversion import Category, Days, Lookup, Numbers
from misspec.io.columns.dates import as_dates, days_note, zone_notes
from misspec.io.columns.floats import check_narrow_ids
from misspec.io.columns.labels import as_text, check_levels
from misspec.io.columns.numbers import DECIMAL_COMMAS, as_numbers
from misspec.io.columns.plain import (
    Plain,
    PlainConditions,
    PlainDates,
    PlainDurations,
    PlainIds,
    PlainNumbers,
)
from misspec.io.columns.spelling import MISSING
from misspec.io.columns.tally import Heading, Tally
from misspec.io.columns.value_labels import by_value_labels

Reader = Plain | Numbers | Days | Lookup | Category


class Decision(NamedTuple):
    reader: Reader
    notes: tuple[str, ...] = ()

    @property
    def levels(self) -> pd.CategoricalDtype | None:
        """Those of the whole column, if it is read as labels."""
        if isinstance(self.reader, Lookup) and isinstance(self.reader.values, pd.Categorical):
            return self.reader.values.dtype
        return self.reader.dtype if isinstance(self.reader, Category) else None


class Evidence:
    """What a pass over some cells shows: the plain readers that suit them all, or if `thorough`, their tally.

    If no plain reader is left, the evidence is not enough, and a thorough pass must follow.
    """

    def __init__(self, heading: Heading, thorough: bool = False) -> None:
        self.heading = heading
        self.tally = Tally(heading) if thorough or heading.value_labels else None
        self.plain = [] if self.tally else _plain_readers(heading)
        self.zone: str | None = None  # of a category of times, whose levels are named in UTC

    @property
    def is_enough(self) -> bool:
        return bool(self.plain or self.tally)

    def add(self, cells: pa.ChunkedArray) -> None:
        if self.heading.as_labels and pa.types.is_floating(cells.type):
            check_narrow_ids(cells.to_numpy(), self.heading.name)
        if pa.types.is_dictionary(cells.type):
            self.zone = getattr(cells.type.value_type, "tz", self.zone)
        if self.tally:
            self.tally.add(cells)
        self.plain = [reader for reader in self.plain if reader.accepts(cells)]

    def merge(self, later: Evidence) -> None:
        """Take in the evidence of the rows that follow."""
        if self.tally and later.tally:
            self.tally.merge(later.tally)
        else:
            self.tally = None
        self.zone = self.zone or later.zone
        others: dict[type, Any] = {type(reader): reader for reader in later.plain}
        self.plain = [reader for reader in self.plain if type(reader) in others]
        for reader in self.plain:
            reader.merge(others[type(reader)])

    def decision(self) -> Decision:
        if self.tally:
            return Decision(
                _reader_for(self.tally), (*self.tally.notes, *zone_notes(self.heading.name, self.zone))
            )
        reader = self.plain[0]
        if isinstance(reader, PlainDates):
            note = days_note(self.heading.name, isinstance(reader, PlainDurations))
            return Decision(reader, (*zone_notes(self.heading.name, reader.zone), note))
        return Decision(reader, (DECIMAL_COMMAS,) * (isinstance(reader, PlainNumbers) and reader.mark == ","))


def evidence_of(heading: Heading, cells: pa.ChunkedArray, thorough: bool = False) -> Evidence:
    """Enough evidence about cells that are at hand."""
    evidence = Evidence(heading, thorough)
    evidence.add(cells)
    return evidence if evidence.is_enough else evidence_of(heading, cells, thorough=True)


def _plain_readers(heading: Heading) -> list[Plain]:
    """In order of preference. Text that is wanted as labels, or stored as text, is not plain numbers."""
    if heading.as_labels:
        return [PlainIds(from_text=not heading.stores_types), PlainNumbers(None), PlainConditions()]
    mark = None if heading.stores_types else heading.habits.decimal or "."
    numbers = PlainNumbers(mark, heading.habits.points_are_decimal)
    return [numbers, PlainDates(), PlainDurations(), PlainConditions()]


def _reader_for(tally: Tally) -> Reader:
    tally.sort()
    if tally.levels.every:
        dtype = tally.levels.dtype(tally.name, tally.words(MISSING))
        if not tally.as_labels:
            check_levels(dtype.categories, tally.name)
        return Category(dtype)
    if reader := by_value_labels(tally) or as_dates(tally):
        return reader
    stays_text = (
        tally.as_labels and tally.counts["number"] and (tally.stores_text or tally.counts["percentage"])
    )
    return as_text(tally) if tally.counts["text"] or stays_text else as_numbers(tally)
