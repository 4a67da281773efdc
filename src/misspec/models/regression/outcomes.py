"""Give numbers to a response of labels: which value is the event, or in what order the levels come."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.counts import as_counts
from misspec.core.sample import Sample
from misspec.errors import DataError, SpecificationError, listing
from misspec.io.columns.levels import UnplacedLabel
from misspec.io.table import Column

PLAIN_PAIRS = (("0", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("failure", "success"))
"""Binary labels, each with the event second."""
LEVEL_DIGITS = 12
"""Fractions that agree to this many digits are one level."""
STRAY_RATIO = 20
"""Values between 0 and 1 are strays if the zeros and the ones each outnumber them so many times."""

Outcomes = tuple[pd.Index, Array]
"""The levels of a response, and the number that stands for each."""


def read_outcomes(
    kind: str, name: str, values: Column, options: Mapping[str, Any]
) -> tuple[Outcomes | None, list[str]]:
    """The outcomes of a "binary", "nominal" or "ordinal" response, and notes on how they were read."""
    if kind == "binary":
        outcomes, note = binary_outcomes(name, values, options.get("success"))
        return outcomes, [note]
    labels = values if isinstance(values, pd.Categorical) else pd.Categorical(pd.unique(values))
    meant = _without_rounding(labels.categories)
    found = meant.unique()
    if len(found) < 2:
        raise DataError(f"{name} is {found.tolist()[0]!r} in every row used, so there is nothing to explain.")
    if "levels" in options:
        found = _in_order(name, found, options["levels"])
    elif kind == "ordinal" and not labels.ordered:
        found = _by_value(name, found)
    return (labels.categories, found.get_indexer(meant).astype(float)), []


def are_shares(values: Column) -> bool:
    """Numbers from 0 to 1. Any two values are the two outcomes, however they are coded."""
    if isinstance(values, pd.Categorical) or values.dtype.kind != "f":
        return False
    numbers = values if np.abs(values).max() < 0.5 else as_counts(values)  # small shares are not zeros
    low, high = numbers.min(), numbers.max()
    return bool(low >= 0 and high <= 1 and ((low < numbers) & (numbers < high)).any())


def refuse_stray_shares(name: str, sample: Sample) -> None:
    """Beside 0 and 1, one other value or a few rows of them are codes, imputed means or slips."""

    def tally(block: Block) -> tuple[Array, list[float]]:
        y = block.columns["y"]
        kinds = (y > 0).astype(int) + (y >= 1)
        between = y[kinds == 1]
        ends = [between.min(), between.max()] if len(between) else []
        return np.bincount(kinds, block.counts, minlength=3), ends

    (zeros, others, ones), ends = sample.total(tally, 2**16)
    if min(ends) == max(ends) or STRAY_RATIO * others <= min(zeros, ones):
        raise DataError(
            f"{name} is 0 or 1 in all but {others:,.0f} of the rows, where it has a value such as "
            f"{ends[0]:.6g}. That looks like a miscoded or imputed outcome, and not a share. Correct or "
            "remove those rows. For successes out of a known number, use the binomial family with trials."
        )


def level_names(outcomes: Outcomes) -> tuple[str, ...]:
    """In the order of their numbers."""
    levels, numbers = outcomes
    return tuple(map(as_typed, _without_rounding(levels)[np.unique(numbers, return_index=True)[1]]))


def _without_rounding(levels: pd.Index) -> pd.Index:
    """Arithmetic can leave 1 and 1.0000000000000002, or 0.3 and 0.30000000000000004, for one level."""
    if levels.dtype.kind != "f":
        return levels
    numbers = levels.to_numpy(float)
    if np.abs(numbers).max() > 0.5:  # or else they are in small units, and not zeros
        numbers = as_counts(numbers)
    return pd.Index([x if x.is_integer() else float(f"{x:.{LEVEL_DIGITS}g}") for x in numbers])


def _in_order(name: str, found: pd.Index, levels: Any) -> pd.Index:
    if isinstance(levels, str | set) or not np.iterable(levels):
        raise SpecificationError(f"levels must be a list of the values of {name}, in order.")
    words, wanted = [as_typed(level) for level in found], [as_typed(level) for level in levels]
    if len(set(wanted)) < len(wanted):
        raise SpecificationError(f"levels repeats a value: {listing(wanted, most=20)}. List each once.")
    if empty := [repr(word) for word in wanted if word not in words]:
        raise DataError(
            f"levels has {listing(empty)}, but in the rows used {name} is only "
            f"{listing(map(repr, words), most=20)}. An empty level has no estimate, so remove it from levels."
        )
    if unlisted := [repr(word) for word in words if word not in wanted]:
        raise DataError(f"{name} is also {listing(unlisted)}, which levels leaves out. List every value.")
    return found[[words.index(word) for word in wanted]]


def _by_value(name: str, found: pd.Index) -> pd.Index:
    """Only numbers have an order of their own. The alphabet's would put "high" before "low"."""
    numbers = pd.to_numeric(found, errors="coerce")
    if numbers.isna().any():
        raise DataError(
            f"The order of {name} is not known: its values are "
            f"{listing(map(repr, found.tolist()), most=20)}. List them from lowest to highest in levels."
        )
    return found[numbers.argsort()]


def binary_outcomes(name: str, values: Column, success: Any) -> tuple[Outcomes | None, str]:
    """The levels of a binary response with 1 for the event, or None if it is already so coded, and a note."""
    if success is None and not isinstance(values, pd.Categorical) and ((values == 0) | (values == 1)).all():
        return None, f"The event is {name} = {True if values.dtype == bool else 1}."
    levels = pd.Categorical(values).categories
    shown = listing(map(repr, levels.tolist()))
    if len(levels) != 2:
        if len(levels) < 2:
            problem = f"only {shown}. There is nothing to explain unless both outcomes occur."
        else:
            problem = (
                f"more, such as {shown}. Choose another family, or name the event as in "
                f"I({name} == {levels.tolist()[-1]!r})."
            )
            if levels.dtype.kind in "iuf":
                problem += " A share must be from 0 to 1, and takes no success."
        raise DataError(f"A binary response has two values, but {name} has {problem}")
    words = [as_typed(level) for level in levels]
    if success is None:
        plain = [pair for pair in PLAIN_PAIRS if set(pair) == {word.casefold() for word in words}]
        if not plain and isinstance(levels[0], UnplacedLabel):
            raise DataError(
                f"Folders do not keep the order of {shown} in {name}. Name the event with success=."
            )
        event = [word.casefold() for word in words].index(plain[0][1]) if plain else 1
    elif as_typed(success) in words:
        event = words.index(as_typed(success))
    else:
        raise DataError(f"success is {success!r}, but the values of {name} are {shown}. Give one of those.")
    remedy = " Set success to choose the other." if success is None else ""
    note = f"The event is {name} = {levels.tolist()[event]!r}.{remedy}"
    return (levels, (np.arange(2) == event).astype(float)), note


def as_typed(value: Any) -> str:
    """A value as it would be typed, so that 2, 2.0 and "2" match."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", str(value))
