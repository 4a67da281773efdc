"""Decide how to read codes to which a Stata, SPSS or SAS file attaches labels."""

from collections import Counter
from typing import Any

import pandas as pd

from misspec.errors import DataError, listing
from misspec.io.columns import spelling
from misspec.io.columns.conversion import Lookup
from misspec.io.columns.levels import ValueLabel
from misspec.io.columns.tally import Tally


def by_value_labels(tally: Tally) -> Lookup | None:
    """Value labels make categories if they cover every value, or if categories were asked for."""
    labels = _of_all_parts(tally)
    textual = any(isinstance(code, str) for code in labels)
    if not labels or (not textual and (tally.counts["text"] or tally.counts["dressed"])):
        return None
    spelt = [*tally.texts, *tally.values] if textual else tally.values
    words = {word if textual else float(word): word for word in spelt if word}
    labelled = [code for code in sorted(labels) if code in words]
    if not labelled:
        return None
    if len(labelled) < len(words) and not (tally.as_labels or textual):
        shown = listing((f"{words[code]} = {labels[code]!r}" for code in labelled), most=3)
        tally.notes.append(
            f"{tally.name!r} was read as numbers, since only some values have labels: {shown}."
        )
        return None
    spellings = {code: code if textual else str(code).removesuffix(".0") for code in labels} | words
    names = {code: spelling.tidy(labels.get(code, spellings[code])) for code in sorted(spellings)}
    repeats = Counter(names.values())
    names = {
        code: f"{name} ({spellings[code]})" if repeats[name] > 1 else name for code, name in names.items()
    }
    levels = [name if textual else ValueLabel.of(name, float(code)) for code, name in names.items()]
    as_codes = "" if textual else " Where only numbers can serve, the codes are used."
    tally.notes.append(
        f"{tally.name!r} was read as the file's value labels, in the order of their codes.{as_codes}"
    )
    return Lookup.of_labels([spellings[code] for code in names], pd.Index(levels, dtype=object), ordered=True)


def _of_all_parts(tally: Tally) -> dict[Any, str]:
    labels: dict[Any, tuple[str, str]] = {}
    for part in tally.parts:
        for code, label in part.value_labels.items():
            key = spelling.tidy_cell(code) if isinstance(code, str) else code
            earlier, origin = labels.setdefault(key, (label, part.origin))
            if spelling.tidy(earlier) != spelling.tidy(label):
                raise DataError(
                    f"In column {tally.name!r}, the code {code!r} means {earlier!r} in {origin}, but "
                    f"{label!r} in {part.origin}. Give all the files the same value labels."
                )
    return {code: label for code, (label, _) in labels.items()}
