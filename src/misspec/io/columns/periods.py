"""Number the periods that a column of times names: numbers, dates, or labels such as 2001Q1."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa

from misspec.core.arrays import Array
from misspec.errors import DataError
from misspec.io.columns.times import DAY, dates_in, durations_in

HOUR = 3600  # seconds
ROUNDED_STEP = 0.15
"""By what share a step between decimal times may be off, as months are when years have two decimals."""
FEWEST_NEIGHBOURS = 0.25
"""Unless this share of the periods are followed by the very next one, the length of a lag is in doubt."""

# The year in the name of a period.
_YEAR = r"(?P<year>\d{4})"
_PARTS_OF_YEARS = (
    (4, rf"{_YEAR}\W*q(?P<part>[1-4])"),
    (4, rf"q(?P<part>[1-4])\W*{_YEAR}"),
    (4, rf"(?P<part>[1-4])q\W*{_YEAR}"),
    (2, rf"{_YEAR}\W*[hs](?P<part>[12])"),
    (12, rf"{_YEAR}(?:\W*m|[-/])(?P<part>0?[1-9]|1[0-2])"),
    (12, rf"(?P<part>0?[1-9]|1[0-2])[-/]{_YEAR}"),
)
"""Spellings of quarters, halves and months, each with how many a year has."""
_AS_DATES = (
    (r"^(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d$", r"\1"),  # a pandas week
    (r"^([a-z]{3,9})\W*(\d{4})$", r"1 \1 \2"),  # Jan 2001
    (r"^(\d{4})\W*([a-z]{3,9})$", r"1 \2 \1"),  # 2001 Jan
)
"""Other labels, and how to write their first day."""


def period_numbers(values: Array | pd.Categorical, name: str, counts_gaps: bool) -> Array:
    """Each row's period, from 0 up, or -1 for none. Unless gaps count, only the order is kept."""
    codes, distinct = pd.factorize(values)
    if len(distinct) < 2:
        raise DataError(f"All rows have the same time in {name}. Name the column that holds the periods.")
    if isinstance(distinct, pd.Categorical):
        times, are_dates = _from_labels(distinct, name)
    else:
        times, are_dates = _from_numbers(distinct, name)
    times, places = np.unique(times, return_inverse=True)
    periods = np.arange(len(times))
    if counts_gaps and len(times) > 1:
        periods = _evenly_spaced(_on_calendar(times) if are_dates else times, name)
    return np.append(periods[places], -1).astype(np.min_scalar_type(-periods[-1] - 1))[codes]


def _from_numbers(numbers: Array, name: str) -> tuple[Array, bool]:
    """The times, and whether they are dates in seconds. Digits may spell a quarter, a month or a day."""
    if not np.isfinite(numbers).all():
        raise DataError(f"Some times in {name} are infinite. Correct them.")
    if (numbers % 1 != 0).any():
        return numbers, False
    numbers = numbers.astype(np.int64)
    for base, per_year in (10, 4), (100, 12):  # 20011 and 200101
        year, part = np.divmod(numbers, base)
        if ((year >= 1000) & (year < 3000) & (part >= 1) & (part <= per_year)).all():
            return year * per_year + part, False
    if ((numbers >= 10**7) & (numbers < 3 * 10**7)).all():  # 20010131
        dates = dates_in(pa.array([f"{n // 10**4}-{n // 100 % 100}-{n % 100}" for n in numbers]), False)
        if dates.found.all():
            return dates.seconds, True
    return numbers, False


def _from_labels(labels: pd.Categorical, name: str) -> tuple[Array, bool]:
    words = pd.Series(labels.astype(str)).str.strip().str.lower()
    if (numbers := pd.to_numeric(words, errors="coerce")).notna().all():
        return _from_numbers(numbers.to_numpy(), name)
    for per_year, pattern in _PARTS_OF_YEARS:
        if words.str.fullmatch(pattern).all():
            fields = words.str.extract(f"^{pattern}$").astype(int)
            return (fields["year"] * per_year + fields["part"]).to_numpy(), False
    if words.str.fullmatch(r"\d{4}-?w\d\d").all():
        mondays = pd.to_datetime(words.str.replace("-", "") + "1", format="%Gw%V%u", errors="coerce")
        words = mondays.dt.strftime("%Y-%m-%d").fillna(words)
    for pattern, first_day in _AS_DATES:
        words = words.str.replace(re.compile(pattern), first_day, regex=True)

    text = pa.array(words.tolist())
    day_first, month_first = dates_in(text, True), dates_in(text, False)
    readings = [times for times in (day_first, month_first, durations_in(text)) if times.found.all()]
    if readings and np.array_equal(readings[0].seconds, readings[-1].seconds):
        return readings[0].seconds + readings[0].fraction, True
    if labels.ordered:
        return labels.codes.astype(np.int64), False
    why = "could have the day or the month first" if readings else "do not all spell times in one known way"
    label = labels[np.argmin(day_first.seconds == month_first.seconds)]
    raise DataError(
        f"The labels in {name}, such as {label!r}, {why}, so their order is unknown. Write them as whole "
        "numbers, or like 2001-03-31, 2001-03 or 2001Q1."
    )


def _on_calendar(seconds: Array) -> Array:
    """Count increasing dates in months, weeks or working days: the longest that no two of them share."""
    since = seconds - seconds[0]
    if np.abs(since - DAY * np.round(since / DAY)).max() <= HOUR:  # one time of day, but for summer time
        days = ((seconds[0] + HOUR) // DAY + np.round(since / DAY)).astype(np.int64)
    else:
        days = (seconds // DAY).astype(np.int64)
    if not (steps := np.diff(days)).all():
        return since
    if np.gcd.reduce(steps) % 7 == 0 and steps.min() <= 28:
        return days
    # Midnight on the first of a month falls a day earlier in UTC, if it is east of Greenwich.
    for shift in 0, 1:
        months = (days + shift).astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)
        if np.diff(months).all():
            return months
    weeks, weekdays = np.divmod(days + 3, 7)  # from a Monday
    if np.diff(weeks).all():
        return weeks
    worked, places = np.unique(weekdays, return_inverse=True)
    return weeks * len(worked) + places


def _evenly_spaced(times: Array, name: str) -> Array:
    """Increasing times, in steps of the least distance between neighbours."""
    distances = np.diff(times)
    step, allowed = distances.min(), 0.0
    if (times % 1 != 0).any():
        step, allowed = distances[distances < 1.5 * step].mean(), ROUNDED_STEP
    steps = np.round(distances / step)
    if np.abs(distances / step - steps).max() > allowed or np.mean(steps == 1) < FEWEST_NEIGHBOURS:
        raise DataError(
            f"The times in {name} are not evenly spaced, so the length of a lag is unclear. Number the "
            "periods 1, 2, 3 and so on, or leave out the lags, since then only the order matters."
        )
    return np.append(0, np.cumsum(steps)).astype(np.int64)
