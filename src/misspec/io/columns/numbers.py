"""Decide how to read a column in which every cell is a number or missing."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from misspec.errors import listing
from misspec.io.columns import spelling
from misspec.io.columns.conversion import EXACT_INTEGERS, Lookup, Numbers
from misspec.io.columns.levels import in_order
from misspec.io.columns.spelling import matches
from misspec.io.columns.tally import Tally

DECIMAL_COMMAS = "Numbers were read with decimal commas."  # a note


def as_numbers(tally: Tally) -> Numbers | Lookup:
    if tally.stores_text and tally.counts["number"] and not tally.counts["dressed"]:
        tally.refuse(
            tally.first["number"],
            f"is among numbers stored as text. Convert them to numbers, or write {tally.as_category} if they "
            "are categories.",
        )
    _check_signs(tally)
    words = pa.array(list(tally.values), pa.string())
    mark = _decimal_mark(tally)
    digits = pc.replace_substring_regex(spelling.plain(words, mark), r"([0-9])\.0*$", r"\1")
    if tally.as_labels:
        return _levels(tally, words, digits)
    long = matches(digits, r"^-?[1-9][0-9]{15,}$")
    if _would_merge(digits.filter(long)):
        tally.refuse(
            words[long.argmax()].as_py(),
            f"has too many digits for a number. If these are ids, use {tally.as_category} or cluster=.",
        )
    return Numbers(mark)


def _check_signs(tally: Tally) -> None:
    """A currency or percent sign can be dropped only if all the numbers are on one scale."""
    if len(tally.currencies) > 1:
        signs = listing(sorted(tally.currencies))
        tally.refuse(tally.first["number"], f"is among amounts in {signs}. Convert them to one currency.")
    if tally.currencies:
        tally.notes.append(f"In {tally.name!r}, the sign {min(tally.currencies)} was dropped.")
    if "percentage" in tally.first:
        if other := tally.first.get("no percentage"):
            tally.refuse(
                other,
                f"has no percent sign, but {tally.cite(tally.first['percentage'])} has. Write all the "
                "column's numbers on one scale.",
            )
        tally.notes.append(f"{tally.name!r} was read in percentage points, so that 12% is 12.")


def _would_merge(digits: pa.Array, kind: str = "float64") -> bool:
    return len(np.unique(digits.cast(kind).to_numpy())) < len(digits.unique())


def _levels(tally: Tally, words: pa.Array, digits: pa.Array) -> Lookup:
    """Numbers that are wanted as categories or ids stay numbers, unless that would blur them."""
    is_long = abs(digits.cast(pa.float64()).to_numpy()) >= EXACT_INTEGERS
    rounded = matches(words, r"^[1-9][.,][0-9]{1,5}E\+[1-9][0-9]$") | (
        is_long & matches(words, "[0-9][eE]\\+")
    )
    if rounded.any():
        tally.refuse(
            words[rounded.argmax()].as_py(),
            "looks like an id that has been rounded to a float. Export the ids again as text.",
        )
    fits_integer = matches(digits, r"^-?([0-9]{1,18}|[1-8][0-9]{18})$").all()
    kind = "int64" if fits_integer else "float64"
    values = digits.cast(kind).to_numpy()
    if _would_merge(digits, kind) or not (fits_integer or (abs(values) < EXACT_INTEGERS).all()):
        tally.notes.append(f"{tally.name!r} was read as text, to keep its ids apart.")
        return Lookup.of_labels(in_order(words.to_pylist()))
    spellings = words.to_pylist()
    if (values == values.round()).all():
        values = values.astype(np.int64)
        if tally.counts["missing"]:
            return Lookup.of(spellings, pd.array(values, dtype="Int64"))
    return Lookup.of(spellings, pd.arrays.NumpyExtensionArray(values))


def _decimal_mark(tally: Tally) -> str:
    """The mark that the column's own numbers settle, or failing that, the rest of the file."""
    first, habits = tally.first, tally.habits
    clashes = [(".", ","), ("1.234", "1,234")]
    if "grouped" not in first:  # nothing like 1,234.5 shows that the other mark groups thousands
        clashes += [(".", "1,234"), (",", "1.234")]
    for clash in clashes:
        if all(kind in first for kind in clash):
            rare, usual = sorted(clash, key=tally.counts.__getitem__)
            tally.refuse(
                first[rare],
                f"and {tally.cite(first[usual])} use different marks. "
                "Write the column with one decimal mark and no thousands marks.",
            )
    mark = next((mark for mark in ".," if mark in first), habits.decimal)
    if mark is None:
        if unclear := first.get("1,234") or (not habits.points_are_decimal and first.get("1.234")):
            tally.refuse(
                unclear,
                "could have a decimal mark or a thousands mark. Remove the column's thousands marks, "
                "or if they are decimal marks, write a fourth decimal.",
            )
        return "."
    if mark == ",":
        tally.notes.append(DECIMAL_COMMAS)
    if grouped := first.get("1,234" if mark == "." else "1.234"):
        tally.notes.append(f"In {tally.name!r}, {grouped!r} was read as {re.sub('[.,]', '', grouped)}.")
    return mark
