"""How people write numbers, missing values and names."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

# Missing in any column.
MISSING = frozenset(["", ".", "N/A", "n/a", "#N/A", "#NULL!", "<NA>", "NaN", "nan", "NaT", "NULL", "\\N"])
# Missing among numbers, but perhaps labels among labels. "None" and "-" are in neither set: they can mean 0.
MISSING_AMONG_NUMBERS = frozenset(["NA", "na", "N.A.", "n.a.", "null", "?", "..", "missing", "Missing"])
MISSING_CODES = MISSING | MISSING_AMONG_NUMBERS  # all that are missing among numbers

CURRENCY = "$€£¥₹"  # the signs that are dropped from amounts
PERCENT = "%\uff05"  # narrow and full-width
MOST_NUMERIC_LABELS = 12  # more labels such as "5 mg" or "2020Q1" than this are measurements or dates
_APOSTROPHE = "\u2019"  # a Swiss thousands mark


def _number(mark: str, grouping: str) -> str:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{grouping} '{_APOSTROPHE}][0-9]{{3}})+)"
    unsigned = rf"(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    return rf"^[-+]?(?:{unsigned}|(?i:inf|infinity))$"


# Each pattern means the same to Python's re and to Arrow's RE2.
WRITTEN_WITH = {".": _number(".", ","), ",": _number(",", ".")}
# 1.234 and 1,234 are numbers under both marks, but not the same numbers.
TWO_WAYS = {mark: rf"^[-+]?[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}$" for mark in ".,"}
NUMBER = "|".join(WRITTEN_WITH.values())  # with either mark
PLAIN_NUMBER = r"^[-+]?(?:[0-9.]+(?:[eE][-+]?[0-9]+)?|(?i:inf|infinity))$"  # as a program writes one
_NUMBER = re.compile(NUMBER)  # the same, for single cells
_INVISIBLE = re.compile("[\0\u00ad\u200b\u200e\u200f\u2060\ufeff]")  # characters with no width


@dataclass(frozen=True)
class Habits:
    """What the file as a whole shows about how it was written."""

    decimal: str | None = None  # the mark that its unambiguous numbers use
    points_are_decimal: bool = True  # false where 1.234 could well be 1234
    missing: frozenset[str] = frozenset()  # codes that its numeric columns use
    na_is_text: bool = True  # where the format has its own way to store a missing label
    quotes_all_but_na: bool = False  # as R writes text and missing values

    def merged(self, other: Habits) -> Habits:
        """The habits of the one file that two would make."""
        marks = {self.decimal, other.decimal} - {None}
        return Habits(
            decimal=(self.decimal or other.decimal) if len(marks) == 1 else None,
            points_are_decimal=marks == {"."} or (self.points_are_decimal and other.points_are_decimal),
            missing=self.missing | other.missing,
            na_is_text=self.na_is_text and other.na_is_text,
            quotes_all_but_na=self.quotes_all_but_na or other.quotes_all_but_na,
        )


def tidy(text: str) -> str:
    """A name or label without the differences that nobody can see."""
    return " ".join(tidy_cell(text).split())


def tidy_cell(text: str) -> str:
    """The same, but with each run of spaces inside it as long as it was."""
    if text.isascii() and text.isprintable():
        return text.strip()
    return unicodedata.normalize("NFC", re.sub(r"\s", " ", _INVISIBLE.sub("", text)).strip())


def tidy_all(cells: pa.Array) -> pa.Array:
    cells = pc.ascii_trim_whitespace(cells)
    untidy = pc.match_substring_regex(cells, "[^ -~]")
    if not untidy.true_count:
        return cells
    tidied = pa.array(map(tidy_cell, cells.filter(untidy).to_pylist()), cells.type)
    return pc.replace_with_mask(cells, untidy, tidied)


def is_number(cell: str) -> bool:
    return _NUMBER.match(cell) is not None


def matches(cells: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


def among(cells: pa.Array, words: Iterable[str]) -> NDArray[np.bool_]:
    return pc.is_in(cells, pa.array(list(words), cells.type)).to_numpy(zero_copy_only=False)


def bare(cells: pa.Array) -> pa.Array:
    """Drop currency and percent signs and spreadsheet quoting ('12, ="12"), and spell minus as a hyphen."""
    cells = pc.replace_substring(cells, "\u2212", "-")
    return pc.replace_substring_regex(
        cells, rf"""^'|^="|"$| ?[{CURRENCY}] ?|^[{PERCENT}] ?| ?[{PERCENT}]$""", ""
    )


def plain(numbers: pa.Array, mark: str) -> pa.Array:
    """Respell numbers with no grouping and with a decimal point."""
    ungrouped = pc.replace_substring_regex(bare(numbers), rf"^\+|[^-+0-9A-Za-z{mark}]", "")
    return pc.replace_substring(ungrouped, mark, ".")


def decimal_mark(cells: pa.Array) -> str | None:
    """The only decimal mark under which all the numbers among these cells can be read, if there is one."""
    point, comma = (matches(cells, pattern) for pattern in WRITTEN_WITH.values())
    needs_point, needs_comma = (point & ~comma).any(), (comma & ~point).any()
    return None if needs_point == needs_comma else "." if needs_point else ","
