"""Gather what a column holds, a table at a time, so that one decision can cover the whole file."""

from collections import Counter
from collections.abc import Iterable
from typing import NoReturn

import numpy as np
import pyarrow as pa

from misspec.arrays import Array
from misspec.data.files import spelling, times
from misspec.data.files.columns import encode
from misspec.data.files.source import Source
from misspec.data.files.spelling import CURRENCY, matches
from misspec.errors import DataError, listing

MOST_NUMBERS_KEPT = 100_000  # distinct spellings remembered, unless the column is wanted as labels
_SORTED_AT_ONCE = 1000

_DIGITS = r"[-+]?[\p{Nd}.,']*\p{Nd}[\p{Nd}.,' ]*"
_NUMBER_KINDS = {f"1{mark}234": pattern for mark, pattern in spelling.TWO_WAYS.items()} | {
    "grouped": r"[.,][0-9]{3}[.,]"
}
_TEXT_KINDS = {
    "amount": rf"^{_DIGITS}%?$",  # 12%, or digits of another script
    # <0.5, (3.2), 12 kg, R$ 5
    "measure": rf"^([(<>≤≥~{CURRENCY}]|[A-Z]{{1,3}}[ $])? ?{_DIGITS}([)*-]|[\pL°/²³{CURRENCY}]{{1,8}})?$",
    "datelike": r"^(\d{4}-\d\d-\d\d|\d\d?[-./]\d\d?[-./](\d\d){1,2}|\d\d?:\d\d)($|[ T:])",
    "undecoded": "\ufffd",
}


class Tally:
    """Counts of each kind of cell: "number", "text", "missing", the kinds above, and "." and "," for the
    numbers that can only be read with that decimal mark.
    """

    def __init__(self, source: Source, column: int, as_labels: bool) -> None:
        self.source, self.name, self.as_labels = source, source.header[column], as_labels
        self.value_labels = source.value_labels(column)
        self.stored_as_labels = False
        self.rows = 0
        self.counts = Counter[str]()
        self.first: dict[str, str] = {}  # the first spelling of each kind
        self.first_rows: dict[str, int] = {}  # where each spelling first appears
        self.currencies: set[str] = set()
        self.notes: list[str] = []
        self._unsorted: list[tuple[pa.Array, Array, Array]] = []  # spellings, their counts and first rows

    def add(self, cells: pa.ChunkedArray) -> None:
        if pa.types.is_nested(cells.type) or isinstance(cells.type, pa.BaseExtensionType):
            raise DataError(
                f"{self.source.origin.name}: column {self.name!r} holds {cells.type}. Save it as numbers or "
                "text."
            )
        if pa.types.is_dictionary(cells.type):
            self.as_labels = self.stored_as_labels = True
        words, positions = encode(cells)
        counts = np.bincount(positions, minlength=len(words))
        # Words are numbered as they first appear, so each first appearance raises the running maximum.
        rows = self.rows + np.searchsorted(np.maximum.accumulate(positions), np.arange(len(words)))
        self.rows += len(cells)
        self._unsorted.append((words, counts, rows))
        if sum(len(words) for words, _, _ in self._unsorted) > _SORTED_AT_ONCE:
            self.sort()

    def sort(self) -> None:
        """Sort the spellings added so far into kinds. Each call pays for compiling the patterns."""
        if not self._unsorted:
            return
        spellings, *numbers = zip(*self._unsorted, strict=True)
        words, (counts, rows) = pa.concat_arrays(spellings), map(np.concatenate, numbers)
        self._unsorted.clear()
        bare = spelling.bare(words)
        point, comma = (matches(bare, pattern) for pattern in spelling.WRITTEN_WITH.values())
        number, missing = point | comma, spelling.among(words, spelling.MISSING_CODES)
        text = ~number & ~missing
        kinds = {"number": number, "text": text, "missing": missing, ".": point & ~comma, ",": comma & ~point}
        for chosen, spelt, patterns in (number, bare, _NUMBER_KINDS), (text, words, _TEXT_KINDS):
            if chosen.any():
                kinds |= {kind: chosen & matches(spelt, pattern) for kind, pattern in patterns.items()}
        if (text & matches(words, "[0-9]{4}")).any():
            kinds |= _date_kinds(words)
        signed = words.filter(number & matches(words, f"[{CURRENCY}]")).to_pylist()
        self.currencies |= set("".join(signed)) & set(CURRENCY)

        room = len(words) if self.as_labels else MOST_NUMBERS_KEPT - len(self.first_rows)
        kept = ~number | (np.cumsum(number) <= room)
        for kind, chosen in kinds.items():
            if chosen.any():
                self.counts[kind] += int(counts[chosen].sum())
                if kind not in self.first:
                    kept[chosen.argmax()] = True
                    self.first[kind] = words[chosen.argmax()].as_py()
        for word, row in zip(words.filter(kept).to_pylist(), rows[kept].tolist(), strict=True):
            self.first_rows.setdefault(word, row)

    def words(self, missing: Iterable[str]) -> list[str]:
        """The spellings other than these missing codes, which are noted."""
        codes = self.first_rows.keys() & missing
        if shown := sorted(map(repr, codes - {""})):
            self.notes.append(f"In {self.name!r}, cells with {listing(shown)} were read as missing.")
        return [word for word in self.first_rows if word not in codes]

    def refuse(self, word: str, problem: str) -> NoReturn:
        place = self.source.place(self.first_rows[word])
        raise DataError(f"{self.source.origin.name}, {place}, column {self.name!r}: {word[:60]!r} {problem}")

    def cite(self, word: str) -> str:
        return f"{word[:60]!r} ({self.source.place(self.first_rows[word])})"

    @property
    def as_category(self) -> str:
        """How a formula asks for this column as labels."""
        return f"C({self.name})" if self.name.isidentifier() else f"C(`{self.name}`)"


def _date_kinds(words: pa.Array) -> dict[str, Array]:
    day_first, month_first = times.dates_in(words, True), times.dates_in(words, False)
    return {
        "date": day_first.found | month_first.found,
        "day first": day_first.found & ~month_first.found,
        "month first": month_first.found & ~day_first.found,
        "either": day_first.found & month_first.found & (day_first.seconds != month_first.seconds),
    }
