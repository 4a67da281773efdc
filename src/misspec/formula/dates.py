"""Dates in formulas and predictions. A column of dates is held as days since 1970-01-01."""

import datetime
import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pandas as pd

from misspec.errors import DataError
from misspec.formula.expression import Factor, columns_in
from misspec.io.columns.dates import DatesNote, ZoneNote
from misspec.io.columns.times import OFFSET
from misspec.io.table import Columns

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:.*)?")
"""The one spelling of a date that a formula takes, with or without a time."""


def as_days(value: Any) -> float | None:
    """Days since 1970-01-01 in UTC. None unless the value is a date, or text such as "2020-01-31"."""
    is_text = isinstance(value, str) and _ISO_DATE.fullmatch(value)
    if not (is_text or isinstance(value, datetime.date | np.datetime64)):
        return None
    try:
        return float(pd.Timestamp(str(value)).timestamp() / 86_400)
    except ValueError:
        return None


def read_as_days(names: Collection[str], notes: Iterable[str]) -> dict[str, DatesNote]:
    """Those of the columns that held dates, each with the record of how it was read."""
    return {note.column: note for note in notes if isinstance(note, DatesNote) and note.column in names}


def require_local_times(factors: Iterable[Factor], columns: Columns, notes: Iterable[str]) -> None:
    """Days are counted in UTC, so they do not give the hour or the date of another zone."""
    zoned = {note.column for note in notes if isinstance(note, ZoneNote)}
    for factor in factors:
        for name in (name for call in factor.calls if call.function == ".dt" for name in columns_in(call)):
            levels = getattr(columns.get(name), "categories", ())
            if name in zoned or any(re.search(OFFSET, str(level)) for level in levels):
                raise DataError(
                    f"{factor.expr} would be in UTC, but {name} has another time zone. For local times, "
                    "replace the column by its .dt.tz_localize(None), or cut the offsets from its text."
                )


def as_timestamps(days: Any) -> pd.Series:
    """To the millisecond, which a number of days holds exactly."""
    return pd.Series(np.round(np.asarray(days) * 86_400_000).astype("datetime64[ms]"))


def labels_as_days(labels: pd.Categorical) -> Any:
    """The days that the labels stand for, or None unless they are all dates."""
    days = []
    for level in labels.categories:
        if (day := as_days(level)) is None:
            return None
        days.append(day)
    return np.array([*days, np.nan])[labels.codes]
