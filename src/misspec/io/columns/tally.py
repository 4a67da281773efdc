"""Gather what a column holds, a table or a file at a time, so that one decision can cover all its rows."""

import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

from misspec.core.arrays import Array
from misspec.errors import DataError, listing
from misspec.io.columns import spelling, times
from misspec.io.columns.levels import LevelLists, categorical
from misspec.io.columns.spelling import CURRENCY, Habits, matches
from misspec.io.columns.stored import encode, is_text

MOST_VALUES_KEPT = 100_000  # distinct numbers and dates remembered, unless the column is wanted as labels
_SORTED_AT_ONCE = 1000  # spellings, so that patterns are not compiled again for each small table

# Numbers whose marks could mean two things, and those that show which mark groups thousands.
_NUMBER_KINDS = {f"1{mark}234": pattern for mark, pattern in spelling.TWO_WAYS.items()} | {
    "grouped": r"[.,][0-9]{3}[.,]"
}


def row_number(row: int) -> str:
    return f"row {row + 1}"


@dataclass(frozen=True)
class Heading:
    """What is known of a column before its cells are seen."""

    name: str
    as_labels: bool  # whether it is wanted as categories or ids
    origin: str = "The data"
    place: Callable[[int], str] = row_number  # where the user finds a row, given its position from 0
    stores_types: bool = True  # false for text and worksheets, where any cell may hold anything
    habits: Habits = field(default_factory=Habits)
    value_labels: Mapping[Any, str] = field(default_factory=dict)
    has_lost_order: bool = False  # whether it was a category, but its levels were not saved


class Tally:
    """Counts of each kind of cell: "number", "text" or "missing", and the finer kinds that `_kinds` finds."""

    def __init__(self, heading: Heading) -> None:
        self.name, self.as_labels, self.habits = heading.name, heading.as_labels, heading.habits
        self.parts, self.offsets = [heading], [0]
        self.rows = 0
        self.counts = Counter[str]()
        self.first: dict[str, str] = {}  # the first spelling of each kind
        self.texts: dict[str, int] = {}  # the row in which each spelling first appears
        self.values: dict[str, int] = {}  # the same for numbers and times, of which some may be left out
        self.levels = LevelLists()
        self.stores_text = self.stores_durations = False
        self.zone: str | None = None  # that of stored times
        self.currencies: set[str] = set()
        self.notes: list[str] = []
        self._unsorted: list[tuple[pa.Array, Array, Array]] = []  # spellings, their counts and first rows

    def add(self, cells: pa.ChunkedArray) -> None:
        heading = self.parts[0]
        start, self.rows = self.rows, self.rows + len(cells)
        if pa.types.is_nested(cells.type):
            raise DataError(
                f"{heading.origin}: column {self.name!r} holds {cells.type}. Save it as numbers or text."
            )
        if pa.types.is_dictionary(cells.type):
            for chunk in cells.chunks:
                self.levels.add(categorical(chunk[:0]).dtype)
            return
        self.stores_text |= heading.stores_types and is_text(cells.type) and cells.null_count < len(cells)
        self.stores_durations |= pa.types.is_duration(cells.type)
        self.zone = self.zone or getattr(cells.type, "tz", None)
        words, positions = encode(cells)
        counts = np.bincount(positions, minlength=len(words))
        # Words are numbered as they first appear, so each first appearance raises the running maximum.
        rows = start + np.searchsorted(np.maximum.accumulate(positions), np.arange(len(words)))
        self._unsorted.append((words, counts, rows))
        if sum(len(words) for words, _, _ in self._unsorted) > _SORTED_AT_ONCE:
            self.sort()

    def sort(self) -> None:
        """Sort the spellings added so far into kinds."""
        if not self._unsorted:
            return
        spellings, *numbers = zip(*self._unsorted, strict=True)
        words, (counts, rows) = pa.concat_arrays(spellings), map(np.concatenate, numbers)
        self._unsorted.clear()
        kinds = {kind: chosen for kind, chosen in _kinds(words).items() if chosen.any()}
        if "currency" in kinds:
            self.currencies |= set("".join(words.filter(kinds["currency"]).to_pylist())) & set(CURRENCY)
        for kind, chosen in kinds.items():
            self.counts[kind] += int(counts[chosen].sum())
            self.first.setdefault(kind, words[chosen.argmax()].as_py())
        is_value = np.zeros(len(words), bool)
        for kind in kinds.keys() & {"number", "date", "duration"}:
            is_value |= kinds[kind]
        kept = is_value & (np.cumsum(is_value) <= self._room(len(words)))
        for chosen in kinds.values():
            kept[chosen.argmax()] = is_value[chosen.argmax()]
        for known, chosen in (self.values, kept), (self.texts, ~is_value):
            _remember(known, zip(words.filter(chosen).to_pylist(), rows[chosen].tolist(), strict=True))

    def merge(self, later: Tally) -> None:
        """Take in the tally of the rows that follow."""
        self.sort()
        later.sort()
        firsts = [(word, later.values[word]) for word in later.first.values() if word in later.values]
        values = [*islice(later.values.items(), self._room(len(later.values))), *firsts]
        for known, new in (self.values, values), (self.texts, later.texts.items()):
            _remember(known, ((word, self.rows + row) for word, row in new))
        self.parts += later.parts
        self.offsets += [self.rows + offset for offset in later.offsets]
        self.rows += later.rows
        self.counts += later.counts
        self.first = later.first | self.first
        self.habits = self.habits.merged(later.habits)
        self.levels.merge(later.levels)
        self.stores_text |= later.stores_text
        self.stores_durations |= later.stores_durations
        self.zone = self.zone or later.zone
        self.currencies |= later.currencies

    def _room(self, wanted: int) -> int:
        return wanted if self.as_labels else max(MOST_VALUES_KEPT - len(self.values), 0)

    def words(self, missing: Iterable[str]) -> list[str]:
        """The spellings other than these missing codes, which are noted."""
        codes = self.texts.keys() & missing
        if shown := sorted(map(repr, codes - {""})):
            self.notes.append(f"In {self.name!r}, cells with {listing(shown)} were read as missing.")
        return [*(word for word in self.texts if word not in codes), *self.values]

    def where(self, word: str) -> tuple[str, str]:
        """The part in which a spelling first appears, and the place in it."""
        row = self.texts[word] if word in self.texts else self.values[word]
        index = bisect.bisect_right(self.offsets, row) - 1
        return self.parts[index].origin, self.parts[index].place(row - self.offsets[index])

    def refuse(self, word: str, problem: str) -> NoReturn:
        raise DataError(f"{', '.join(self.where(word))}, column {self.name!r}: {word[:60]!r} {problem}")

    def cite(self, word: str) -> str:
        origin, place = self.where(word)
        return f"{word[:60]!r} ({origin}, {place})" if len(self.parts) > 1 else f"{word[:60]!r} ({place})"

    @property
    def as_category(self) -> str:
        return as_category(self.name)


def as_category(name: str) -> str:
    """How a formula asks for a column as labels."""
    return f"C({name})" if name.isidentifier() else f"C(`{name}`)"


def _remember(known: dict[str, int], first_rows: Iterable[tuple[str, int]]) -> None:
    for word, row in first_rows:
        known.setdefault(word, row)


def _kinds(words: pa.Array) -> dict[str, Array]:
    """Which words are of each kind. "." and "," are the numbers that can only have that decimal mark."""
    missing = spelling.among(words, spelling.MISSING_CODES)
    kinds = {"missing": missing, "text": ~missing, "undecoded": matches(words, "\ufffd")}
    if not matches(words, "(?i)[0-9]|inf").any():
        return kinds
    bare = spelling.bare(words)
    point, comma = (matches(bare, pattern) for pattern in spelling.WRITTEN_WITH.values())
    number = point | comma
    text = ~number & ~missing
    kinds |= {"number": number, "text": text, ".": point & ~comma, ",": comma & ~point}
    if number.any():
        kinds |= {kind: number & matches(bare, pattern) for kind, pattern in _NUMBER_KINDS.items()}
        kinds["currency"] = number & matches(words, f"[{CURRENCY}]")
        kinds["percentage"] = number & matches(words, f"[{spelling.PERCENT}]")
        kinds["no percentage"] = number & ~kinds["percentage"] & matches(words, "[1-9]")
        kinds["dressed"] = number & ~matches(words, spelling.PLAIN_NUMBER)
    if (text & matches(words, times.MAY_BE_TIME)).any():
        kinds |= _time_kinds(words)
    return kinds


def _time_kinds(words: pa.Array) -> dict[str, Array]:
    day_first = times.dates_in(words, day_first=True)
    month_first = (
        times.dates_in(words, day_first=False) if matches(words, r"\d[-/.]\d{4}").any() else day_first
    )
    date = day_first.found | month_first.found
    return {
        "date": date,
        "day first": day_first.found & ~month_first.found,
        "month first": month_first.found & ~day_first.found,
        "either first": day_first.found & month_first.found & (day_first.seconds != month_first.seconds),
        "offset": date & matches(words, times.OFFSET),
        "duration": times.durations_in(words).found,
    }
