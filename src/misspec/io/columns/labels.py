"""Decide how to read a column that holds text."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator

import pandas as pd
import pyarrow as pa

from misspec.errors import DataError, listing
from misspec.io.columns import spelling, times
from misspec.io.columns.conversion import Lookup
from misspec.io.columns.levels import UnplacedLabel, in_order
from misspec.io.columns.spelling import (
    CURRENCY,
    MISSING,
    MISSING_AMONG_NUMBERS,
    MISSING_CODES,
    MOST_NUMERIC_LABELS,
    matches,
)
from misspec.io.columns.tally import Tally, as_category

_MOST_COMPARED = 10_000  # more stored labels than this are ids, whose spellings are not compared
_DIGITS = r"[-+]?[\p{Nd}.,']*\p{Nd}[\p{Nd}.,' ]*"  # a number, however it is grouped
_AMOUNT = rf"^{_DIGITS}%?$"  # in digits of any script
_PERCENTAGE = rf"^\(?{_DIGITS}[{spelling.PERCENT}]\)?$"  # 12%, or (12%)
# <0.5, (3.2), (12%), 12 kg, R$ 5
_MEASURE = rf"^([(<>≤≥~{CURRENCY}]|[A-Z]{{1,3}}[ $])? ?{_DIGITS}([)*-]|[\pL°/²³%‰{CURRENCY}]{{1,8}}\)?)?$"
# Labels that come in pairs, beside which NA can only mean a missing answer.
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
        _refuse_disguised_values(tally)
    words = tally.words(MISSING | _clearly_missing(tally))
    if not tally.as_labels and words and all(word.casefold() in ("true", "false") for word in words):
        return Lookup.of(words, pd.array([word.casefold() == "true" for word in words], "boolean"))
    if kept := sorted((MISSING_AMONG_NUMBERS | {"None"}).intersection(words)):
        tally.notes.append(
            f"In {tally.name!r}, cells with {listing(map(repr, kept))} were read as labels; "
            "empty them if they are missing."
        )
    # A run of spaces is one space, unless a program stored it so.
    names = words if tally.stores_text else [" ".join(word.split()) for word in words]
    _refuse_two_spellings(tally, dict(zip(names, words, strict=True)).values())
    levels = pd.Index(in_order(dict.fromkeys(names)))
    if tally.parts[0].has_lost_order:
        tally.notes.append(f"The levels of {tally.name!r} were sorted, since folders keep no order.")
        levels = pd.Index(map(UnplacedLabel, levels), dtype=object)
    return Lookup.of(words, pd.Categorical.from_codes(levels.get_indexer(names), levels))


def check_levels(levels: pd.Index, name: str) -> None:
    """A category of many dates or percentages is usually text that was stored compactly."""
    if len(levels) <= MOST_NUMERIC_LABELS or levels.inferred_type != "string":
        return
    words = pa.array(list(levels[:_MOST_COMPARED]), pa.string())
    is_date = matches(words, times.ANY_DATE) | times.dates_in(words, day_first=True).found
    if (is_date | matches(words, _PERCENTAGE)).mean() > 0.5:
        raise DataError(
            f"Column {name!r} is a category of {len(levels):,} dates or percentages, such as {levels[0]!r}. "
            f"Convert it to text, dates or numbers. For one term per value, use {as_category(name)}."
        )


def _refuse_disguised_values(tally: Tally) -> None:
    """Refuse a column in which most cells, or most distinct values, are dates or numbers of some sort."""
    spellings = [word for word in (*tally.texts, *tally.values) if word not in MISSING_CODES]
    if not any(character.isdecimal() for word in spellings for character in word):
        return
    words, is_long = pa.array(spellings), len(spellings) > MOST_NUMERIC_LABELS
    is_number = matches(spelling.bare(words), spelling.NUMBER)
    dated = matches(words, times.ANY_PERIOD if is_long else times.ANY_DATE) & ~is_number
    measured = matches(words, _MEASURE if is_long else _AMOUNT) | is_number
    if 2 * dated.sum() > len(words):
        tally.refuse(
            spellings[dated.argmax()],
            "is a date or time, in a spelling that is not read. For a trend, write dates as YYYY-MM-DD or "
            f"convert them to numbers. For one term per value, use {tally.as_category}.",
        )
    if tally.counts["number"] >= tally.counts["text"] or 2 * measured.sum() > len(words):
        text = tally.first["text"]
        origins = [tally.where(word)[0] for word in (tally.first.get("number", text), text)]
        parts = f" {tally.name!r} holds numbers in {origins[0]}, but labels in {origins[1]}."
        tally.refuse(
            text,
            f"is not a plain number, in a column that is mostly numbers.{parts * (origins[0] != origins[1])} "
            "Correct such cells, or empty them if they are missing. If the column holds categories, use "
            f"{tally.as_category}.",
        )


def _clearly_missing(tally: Tally) -> frozenset[str]:
    """Which of the codes that can also be labels, such as NA, cannot be labels here."""
    habits = tally.habits
    if tally.texts.keys().isdisjoint(MISSING_AMONG_NUMBERS):
        return frozenset()
    others = {*tally.texts, *tally.values} - MISSING_CODES
    if not tally.counts["text"] or {word.casefold() for word in others} in _ANSWERS:
        return MISSING_AMONG_NUMBERS
    if "NA" not in tally.texts or habits.na_is_text:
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
        folded = _DRESSING.sub("", " ".join(unicodedata.normalize("NFKC", word).casefold().split()))
        if (earlier := seen.setdefault(folded, word)) != word:
            yield earlier, word, _CASE_CAN_MATTER.fullmatch(folded) is not None


def _refuse_two_spellings(tally: Tally, words: Collection[str]) -> None:
    """Text that a program stored is trusted more than text that someone may have typed."""
    if tally.stores_text and tally.as_labels and len(words) > _MOST_COMPARED:
        return
    for earlier, word, can_differ in _look_alikes(words):
        can_differ |= tally.stores_text
        if not (can_differ and tally.as_labels):
            remedy = (
                f"use {tally.as_category} to keep them apart" if can_differ else "give them distinct names"
            )
            tally.refuse(
                word, f"looks like another spelling of {tally.cite(earlier)}. Spell them alike, or {remedy}."
            )
        tally.notes.append(
            f"In {tally.name!r}, labels that differ only in case, spaces or punctuation were kept apart."
        )
