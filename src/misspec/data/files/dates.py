"""Decide how to read a column of dates or durations."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from misspec.arrays import Array
from misspec.data.files import times
from misspec.data.files.columns import Lookup, encode
from misspec.data.files.spelling import MISSING_CODES
from misspec.data.files.tally import Tally


@dataclass(frozen=True)
class Days:
    """Dates as days since 1970-01-01, or durations as days."""

    is_duration: bool
    day_first: bool = False

    def times_of(self, words: pa.Array) -> times.Times:
        return times.durations_in(words) if self.is_duration else times.dates_in(words, self.day_first)

    def convert(self, cells: pa.ChunkedArray) -> Array:
        if times.is_stored_time(cells.type):
            return times.stored_times(cells).days
        words, positions = encode(cells)
        return self.times_of(words).days[positions]


def days_note(name: str, is_duration: bool) -> str:
    if is_duration:
        return f"{name!r} holds durations, and was read as a number of days."
    return f"{name!r} holds dates, and was read as a trend in days since 1970-01-01."


def as_dates(tally: Tally) -> Days | Lookup | None:
    """None unless every cell is a date or missing."""
    counts = tally.counts
    if counts["number"] or not 0 < counts["text"] == counts["date"]:
        return None
    days = Days(False, "day first" in tally.first)
    if not tally.as_labels:
        if ("day first" in tally.first) == ("month first" in tally.first) and "either" in tally.first:
            tally.refuse(
                tally.first["either"], "could have the day or the month first. Write it as YYYY-MM-DD."
            )
        tally.notes.append(days_note(tally.name, False))
        return days
    words = tally.words(MISSING_CODES)
    names = times.date_names(days.times_of(pa.array(words)))
    return Lookup(pd.Index(words, dtype=object), pd.Categorical(np.array(names, object)))
