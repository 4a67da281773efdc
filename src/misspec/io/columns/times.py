"""How dates and durations are written, and the days that they stand for."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from misspec.core.arrays import Array
from misspec.io.columns.spelling import matches

DAY = 86_400  # seconds

# As they are abbreviated.
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
# A month's name, short or in full.
_MONTH = rf"(?:{'|'.join(_MONTHS)})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"  # may come before a date
# Hours and minutes, and perhaps seconds.
_CLOCK = r"(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d)(?P<fraction>\.\d+)?)?"
# UTC, or an offset from it.
_ZONE = r"(?:z|utc|gmt|(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)"
_TIME = rf"(?:(?:,? +|t|:){_CLOCK} ?(?P<half>[ap]m)? ?{_ZONE}?)?"  # may follow a date
# Spellings that leave no doubt about which number is the day.
_CLEAR_DATES = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    rf"(?P<year>\d{{4}})[-/. ](?P<month>{_MONTH})[-/. ](?P<day>\d\d?)",
    rf"(?P<day>\d\d?)(?:st|nd|rd|th)?[-/. ]*(?P<month>{_MONTH})[-/., ]*(?P<year>\d{{4}})",
    rf"(?P<month>{_MONTH})[-/. ]+(?P<day>\d\d?)(?:st|nd|rd|th)?[-/., ]+(?P<year>\d{{4}})",
)
_DAY_FIRST = r"(?P<day>\d\d?)[-/.](?P<month>\d\d?)[-/.](?P<year>\d{4})"  # 31/01/2024
_MONTH_FIRST = r"(?P<month>\d\d?)[-/.](?P<day>\d\d?)[-/.](?P<year>\d{4})"  # 01/31/2024
# As pandas and Python write a duration.
_DURATION = rf"^(?P<day>-?\d+) days?(?:,? \+?{_CLOCK})?$"

OFFSET = r":\d\d[^-+]*[-+][0:]*[1-9]"  # a time of day that is followed by a zone other than UTC
# A quick test, which all of those pass.
MAY_BE_TIME = rf"(?i)\d[-/.]\d\d?[-/.]\d|\d days?|{_MONTH}.*\d{{4}}|\d{{4}}.{_MONTH}"
# Dates and times that are recognised but not read, such as 1/2/24 and 10:30.
ANY_DATE = rf"(?i)^(\d{{4}}-\d\d-\d\d|\d\d?[-./](\d\d?|{_MONTH})[-./](\d\d){{1,2}}|\d\d?:\d\d)($|[ T:])"
# Those, and whatever holds a year, a month or a quarter, such as 2020-W05, Jan-20, 5 mai 2020 and 1Q20.
ANY_PERIOD = (
    rf"{ANY_DATE}|(^|\D)(1[89]|20)\d\d(\d{{4}}t\d*)?($|\D)|\b{_MONTH}\W*\d|\d\W*{_MONTH}(\b|\d)"
    r"|^\d\d?/\d\d?$|^(q[1-4]\W+|[1-4]q)\d\d$|^\d\d\W?q[1-4]$|^\d\d?[-. ]+\pL{3,9}[-. ]+\d\d$|\d:\d\d"
)


class Times(NamedTuple):
    """Durations, or times since 1970-01-01 in UTC. Whole seconds are kept apart, so that they stay exact."""

    seconds: Array  # NaN for a word that is no time
    fraction: Array

    @property
    def found(self) -> Array:
        return ~np.isnan(self.seconds)

    @property
    def days(self) -> Array:
        return (self.seconds + self.fraction) / DAY


def dates_in(words: pa.Array, day_first: bool) -> Times:
    """The date that each word spells. `day_first` settles those such as 01/02/2024."""
    times = Times(np.full(len(words), np.nan), np.zeros(len(words)))
    for date in (*_CLEAR_DATES, _DAY_FIRST if day_first else _MONTH_FIRST):
        places = np.flatnonzero(~times.found)
        matched, fields = _fields(words.take(places), f"(?i)^{_WEEKDAY}{date}{_TIME}$")
        if matched.any():
            times.seconds[places[matched]] = DAY * _day(fields) + _clock(fields) - _zone(fields)
            times.fraction[places[matched]] = _number(fields["fraction"])
        if times.found.all():
            break
    return times


def durations_in(words: pa.Array) -> Times:
    times = Times(np.full(len(words), np.nan), np.zeros(len(words)))
    matched, fields = _fields(words, _DURATION)
    times.seconds[matched] = DAY * _number(fields["day"]) + _clock(fields)
    times.fraction[matched] = _number(fields["fraction"])
    return times


def date_names(times: Times) -> list[str]:
    """As ISO 8601 has them, without a time at midnight."""
    names = np.datetime_as_string(times.seconds.astype(np.int64).astype("datetime64[s]"))
    return [
        (name.replace("T", " ") + _decimals(fraction)).removesuffix(" 00:00:00")
        for name, fraction in zip(names.tolist(), times.fraction.tolist(), strict=True)
    ]


def duration_names(times: Times) -> list[str]:
    names = []
    for seconds, fraction in zip(times.seconds.tolist(), times.fraction.tolist(), strict=True):
        days, rest = divmod(int(seconds), DAY)
        clock = f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}{_decimals(fraction)}"
        names.append(f"{days} days {clock}".removesuffix(" 00:00:00"))
    return names


def is_stored_time(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_duration(kind)


def stored_times(cells: pa.Array | pa.ChunkedArray) -> Times:
    """Arrow counts ticks from 1970-01-01 in UTC, whatever the time zone."""
    if pa.types.is_date(cells.type):
        cells = cells.cast(pa.timestamp("ms"))
    per_second = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[cells.type.unit]
    seconds, ticks = np.divmod(np.asarray(cells.cast(pa.int64()).fill_null(0)), per_second)
    return Times(np.where(np.asarray(cells.is_null()), np.nan, seconds), ticks / per_second)


def _decimals(fraction: float) -> str:
    return f"{fraction:.9f}"[1:].rstrip("0").rstrip(".")


def _fields(words: pa.Array, pattern: str) -> tuple[Array, dict[str, pa.Array]]:
    """Which words match, and the named groups of those that do."""
    groups = pc.extract_regex(pc.ascii_lower(words), pattern)
    fields = dict(zip([field.name for field in groups.type], groups.drop_null().flatten(), strict=True))
    return np.asarray(groups.is_valid()), fields


def _number(digits: pa.Array) -> Array:
    return np.asarray(pc.if_else(pc.equal(digits, ""), "0", digits).cast(pa.float64()))


def _day(fields: dict[str, pa.Array]) -> Array:
    """Days since 1970-01-01, or NaN where the calendar has no such date."""
    named = pc.index_in(pc.utf8_slice_codeunits(fields["month"], 0, 3), pa.array(_MONTHS))
    month = _number(fields["month"]) if named.null_count else np.asarray(named) + 1
    months = (12 * (_number(fields["year"]) - 1970) + month - 1).astype(np.int64).astype("datetime64[M]")
    first, next_first = (
        start.astype("datetime64[D]").astype(float) for start in (months, months + np.timedelta64(1, "M"))
    )
    day = first + _number(fields["day"]) - 1
    return np.where((month >= 1) & (month <= 12) & (day >= first) & (day < next_first), day, np.nan)


def _clock(fields: dict[str, pa.Array]) -> Array:
    """Seconds since midnight."""
    hour = _number(fields["hour"])
    hour = np.where(hour <= 24, hour, np.nan)
    if "half" in fields:
        hour = np.where(matches(fields["half"], "m"), hour % 12 + 12 * matches(fields["half"], "p"), hour)
    return 3600 * hour + 60 * _number(fields["minute"]) + _number(fields["second"])


def _zone(fields: dict[str, pa.Array]) -> Array:
    """Seconds ahead of UTC."""
    size = 3600 * _number(fields["zone_hour"]) + 60 * _number(fields["zone_minute"])
    return np.where(matches(fields["sign"], "-"), -size, size)
