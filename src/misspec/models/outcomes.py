"""Decide which value of a binary response is the event."""

from typing import Any

import numpy as np
import pandas as pd

from misspec.arrays import Array
from misspec.data.table import Column
from misspec.errors import DataError, listing

PLAIN_PAIRS = (("0", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("failure", "success"))


def binary_outcomes(name: str, values: Column, success: Any) -> tuple[tuple[pd.Index, Array] | None, str]:
    """The levels of a binary response with 1 for the event, or None if it is already so coded, and a note."""
    if success is None and not isinstance(values, pd.Categorical) and ((values == 0) | (values == 1)).all():
        return None, f"The event is {name} = {True if values.dtype == bool else 1}."
    levels = pd.Categorical(values).categories
    shown = listing(map(repr, levels.tolist()))
    if len(levels) != 2:
        remedy = (
            f"Choose another family, or name the event as in I({name} == {levels.tolist()[-1]!r})."
            if len(levels) > 2
            else "There is nothing to explain unless both outcomes occur."
        )
        raise DataError(
            f"A binary response has two values, but {name} has {len(levels):,}: {shown}. {remedy}"
        )
    words = [_word(level) for level in levels]
    if success is None:
        plain = [pair for pair in PLAIN_PAIRS if set(pair) == {word.casefold() for word in words}]
        event = [word.casefold() for word in words].index(plain[0][1]) if plain else 1
    elif _word(success) in words:
        event = words.index(_word(success))
    else:
        raise DataError(f"success is {success!r}, but the values of {name} are {shown}. Give one of those.")
    remedy = " Set success to choose the other." if success is None else ""
    note = f"The event is {name} = {levels.tolist()[event]!r}.{remedy}"
    return (levels, (np.arange(2) == event).astype(float)), note


def _word(value: Any) -> str:
    """A value as it would be typed, so that 2, 2.0 and "2" match."""
    return str(value).removesuffix(".0")
