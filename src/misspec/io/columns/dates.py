"""Decide how to read a column of dates or durations."""

import numpy as np
import pandas as pd
import pyarrow as pa

from misspec.io.columns import times
from misspec.io.columns.conversion import Days, Lookup
from misspec.io.columns.spelling import MISSING_CODES, MOST_NUMERIC_LABELS
from misspec.io.columns.tally import Tally


class DatesNote(str):
    """The note that a column of dates was read as days."""

    column: str


class ZoneNote(str):
    """The note that a column's times of day are not its own."""

    column: str


def zone_notes(name: str, zone: str | None) -> list[str]:
    note = ZoneNote(f"The times in {name!r} have a time zone, and were taken in UTC.")
    note.column = name
    return [] if zone in (None, "UTC", "Etc/UTC", "+00:00") else [note]


def days_note(name: str, is_duration: bool) -> str:
    if is_duration:
        return f"{name!r} holds durations, and was read as a number of days."
    note = DatesNote(f"{name!r} holds dates, and was read as a trend in days since 1970-01-01.")
    note.column = name
    return note


def as_dates(tally: Tally) -> Days | Lookup | None:
    """None unless the column holds dates or durations. As labels, those that are unclear stay as written."""
    counts = tally.counts
    is_duration = counts["duration"] > counts["date"]
    timed, present = counts["duration" if is_duration else "date"], counts["number"] + counts["text"]
    if 2 * timed <= present or (is_duration and _may_be_doses(tally)):
        return None
    is_settled = ("day first" in tally.first) != ("month first" in tally.first)
    is_unclear = not is_settled and bool(tally.first.keys() & {"day first", "either first"})
    days = Days(is_duration, "day first" in tally.first)
    tally.notes += zone_notes(tally.name, tally.zone or tally.first.get("offset"))
    if tally.as_labels:
        return None if is_unclear or timed < present else _levels(tally, days)
    if is_unclear:
        _refuse_order(tally)
    if timed < present:
        _refuse_other_cells(tally, days)
    if is_settled:
        tally.notes.append(f"In {tally.name!r}, the {'day' if days.day_first else 'month'} comes first.")
    tally.notes.append(days_note(tally.name, is_duration))
    return days


def _may_be_doses(tally: Tally) -> bool:
    """A few labels such as "7 days" and "14 days" name treatments."""
    has_clock = any(":" in word for word in tally.values)
    return len(tally.values) <= MOST_NUMERIC_LABELS and not has_clock and not tally.stores_durations


def _levels(tally: Tally, days: Days) -> Lookup:
    """One level for each time, however it is spelt, in the order of time."""
    words = tally.words(MISSING_CODES)
    found = days.times_of(pa.array(words))
    distinct, codes = np.unique(found.seconds + 1j * found.fraction, return_inverse=True)
    names = times.duration_names if days.is_duration else times.date_names
    return Lookup.of(
        words, pd.Categorical.from_codes(codes, names(times.Times(distinct.real, distinct.imag)))
    )


def _refuse_order(tally: Tally) -> None:
    remedy = f"Write the dates as YYYY-MM-DD, or use {tally.as_category} for one term per value."
    if "day first" in tally.first:
        other = tally.cite(tally.first["month first"])
        tally.refuse(
            tally.first["day first"], f"has the day first, but {other} has the month first. {remedy}"
        )
    tally.refuse(tally.first["either first"], f"could have the day or the month first. {remedy}")


def _refuse_other_cells(tally: Tally, days: Days) -> None:
    words = pa.array(tally.words(MISSING_CODES))
    kind = "duration" if days.is_duration else "date"
    tally.refuse(
        words[days.times_of(words).found.argmin()].as_py(),
        f"is not a {kind}, in a column that is mostly {kind}s. Correct such cells, or empty them if they "
        "are missing.",
    )
