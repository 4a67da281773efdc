"""Decide how to read a column that holds text, or codes with value labels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa

from misspec.data.files import spelling
from misspec.data.files.columns import Lookup
from misspec.data.files.spelling import MISSING, MISSING_AMONG_NUMBERS, MISSING_CODES
from misspec.data.files.tally import Tally
from misspec.errors import listing

_MOST_DOSES = 12  # more labels such as "5 mg" than this are measurements
_ANSWERS = [{"yes", "no"}, {"y", "n"}, {"true", "false"}, {"t", "f"}, {"male", "female"}, {"m", "f"}]
_CASE_CAN_MATTER = re.compile(r"(.)\1|(?=.*\d)[\w-]{8,}")  # genotypes such as Aa, and generated ids
# Markup, terminal colours, a final stop, and what joins two words.
_DRESSING = re.compile(
    r"</?[a-z]+>|&nbsp;|\x1b\[[\d;]*m|^\*\*(?=\w)|(?<=[a-z]{2})(\*\*$|\.$|[-_ ](?=[a-z]{2}))"
)


def as_text(tally: Tally) -> Lookup:
    if "undecoded" in tally.first:
        tally.refuse(
            tally.first["undecoded"], "has a character that cannot be decoded. Save the file as UTF-8."
        )
    if not tally.as_labels:
        _refuse_disguised_numbers(tally)
    words = tally.words(MISSING | _clearly_missing(tally))
    truths = [word.casefold() for word in words]
    if not tally.as_labels and truths and set(truths) <= {"true", "false"}:
        return Lookup(pd.Index(words, dtype=object), pd.array(np.equal(truths, "true"), "boolean"))
    if kept := sorted((MISSING_AMONG_NUMBERS | {"None"}).intersection(words)):
        tally.notes.append(
            f"In {tally.name!r}, cells with {listing(map(repr, kept))} were read as labels; "
            "empty them if they are missing."
        )
    _refuse_two_spellings(tally, words)
    return Lookup.of_labels({word: word for word in sorted(words)})


def _refuse_disguised_numbers(tally: Tally) -> None:
    """Refuse a column in which most cells, or most distinct values, are numbers of some sort."""
    counts = tally.counts
    if 2 * counts["datelike"] > counts["number"] + counts["text"]:
        tally.refuse(
            tally.first["datelike"],
            "is a date or time. Convert the column to a number, such as days since the start, "
            f"or use {tally.as_category} for one term per value.",
        )
    words = pa.array(tally.first_rows.keys() - MISSING_CODES, pa.string())
    numbers = spelling.matches(spelling.bare(words), spelling.NUMBER).sum()
    numeric = counts["number"] + counts["measure" if len(words) > _MOST_DOSES else "amount"]
    if 2 * numeric >= counts["number"] + counts["text"] or 2 * numbers > len(words):
        tally.refuse(
            tally.first["text"],
            "is not a plain number, in a column that is mostly numbers. Correct such cells, or empty them "
            f"if they are missing. If the column holds categories, use {tally.as_category}.",
        )


def _clearly_missing(tally: Tally) -> frozenset[str]:
    """Which of the codes that can also be labels, such as NA, cannot be labels here."""
    habits = tally.source.habits
    others = tally.first_rows.keys() - MISSING_CODES
    if {word.casefold() for word in others} in _ANSWERS:
        return MISSING_AMONG_NUMBERS
    if "NA" not in tally.first_rows or habits.na_is_text:
        return habits.missing
    if habits.quotes_all_but_na or not all(re.fullmatch("[A-Z]{2,5}", word) for word in others):
        return habits.missing | {"NA"}
    if "NA" in habits.missing:  # but among such codes it is also Namibia and North America
        tally.refuse(
            "NA",
            "could be a code like the column's others, or a missing value as in the numeric columns. "
            "Empty these cells if they are missing, or else give the code another name.",
        )
    return habits.missing


def _look_alikes(words: Iterable[str]) -> Iterator[tuple[str, str, bool]]:
    """Each word that resembles an earlier one, after that one, and whether the two may really differ."""
    seen: dict[str, str] = {}
    for word in words:
        folded = _DRESSING.sub("", unicodedata.normalize("NFKC", word).casefold())
        if (earlier := seen.setdefault(folded, word)) != word:
            yield earlier, word, _CASE_CAN_MATTER.fullmatch(folded) is not None


def _refuse_two_spellings(tally: Tally, words: list[str]) -> None:
    for earlier, word, can_differ in _look_alikes(words):
        if not (can_differ and tally.as_labels):
            remedy = (
                f"use {tally.as_category} to keep them apart" if can_differ else "give them distinct names"
            )
            tally.refuse(
                word, f"looks like another spelling of {tally.cite(earlier)}. Spell them alike, or {remedy}."
            )
        tally.notes.append(f"In {tally.name!r}, labels that differ only in case were kept apart.")


def by_value_labels(tally: Tally) -> Lookup | None:
    """Value labels make categories if they cover every value, or if categories were asked for."""
    textual = any(isinstance(code, str) for code in tally.value_labels)
    labels = {spelling.tidy(code) if textual else code: label for code, label in tally.value_labels.items()}
    words = {word if textual else float(word): word for word in tally.first_rows if word not in ("", "nan")}
    labelled = [code for code in labels if code in words]
    if not labelled:
        return None
    if len(labelled) < len(words) and not (tally.as_labels or tally.counts["text"]):
        shown = listing((f"{words[code]} = {labels[code]!r}" for code in labelled), most=3)
        tally.notes.append(
            f"{tally.name!r} was read as numbers, since only some values have labels: {shown}."
        )
        return None
    spellings = {code: str(code).removesuffix(".0") if not textual else code for code in labels} | words
    codes = labels if len(labelled) == len(words) else sorted(spellings)
    names = {spellings[code]: spelling.tidy(labels.get(code, spellings[code])) for code in codes}
    repeats = Counter(names.values())
    tally.notes.append(f"{tally.name!r} was read as the file's value labels, in the order of their codes.")
    return Lookup.of_labels(
        {word: f"{name} ({word})" if repeats[name] > 1 else name for word, name in names.items()},
        ordered=True,
    )
