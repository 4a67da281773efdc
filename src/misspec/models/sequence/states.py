"""The states of a sequence model, and how users' labels are matched to them."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.errors import LimitError, SpecificationError, listing

MOST_STATES = 30_000
"""The limit on the states of a model, so that their codes are small integers."""
CODE = np.int16
"""The type of a state's code."""


class Labels:
    """Distinct labels in order. They match as they would be typed, so 3, 3.0 and "3" are one label."""

    def __init__(self, labels: Iterable[Any]) -> None:
        self.labels = tuple(label.item() if isinstance(label, np.generic) else label for label in labels)
        self._code_of = {typed(label): code for code, label in enumerate(self.labels)}

    def __len__(self) -> int:
        return len(self.labels)

    def __contains__(self, value: Any) -> bool:
        return typed(value) in self._code_of

    def codes(self, values: Any) -> Array:
        """Each value's place among the labels, or -1."""
        places, distinct = distinct_values(values)
        return np.array([*(self._code_of.get(typed(value), -1) for value in distinct), -1])[places]

    def require(self, values: Iterable[Any], owner: str) -> Array:
        """The codes of values that must all be known."""
        codes = self.codes(given := list(values))
        if unknown := [value for value, code in zip(given, codes, strict=True) if code < 0]:
            raise SpecificationError(
                f"{owner} names {quoted(unknown)}, but the states are {quoted(self.labels)}. "
                "Correct the name, or add it to the states."
            )
        return codes

    def index(self, name: str) -> pd.Index:
        return pd.Index(self.labels, name=name, tupleize_cols=False)


def as_states(labels: Any) -> Labels:
    if isinstance(labels, set | frozenset) or not isinstance(labels, Iterable):
        raise SpecificationError(
            f'states must list the labels in order, as in ["a", "b", "c"] or range(1, 25), but it is a '
            f"{type(labels).__name__}."
        )
    states = Labels(labels)
    if len(states) > MOST_STATES:
        raise LimitError(f"There are {len(states):,} states, and the limit is {MOST_STATES:,}.")
    if twice := [word for word, count in Counter(map(typed, states.labels)).items() if count > 1]:
        raise SpecificationError(f"The states list {quoted(twice)} more than once. Give each state once.")
    if len(states) < 2 or (states.codes(states.labels) < 0).any():
        raise SpecificationError("A sequence model needs at least two states, and none can be None or NaN.")
    return states


def distinct_values(values: Any) -> tuple[Array, list[Any]]:
    """Each value's place among the distinct values, with -1 for a missing one, and those values."""
    if not hasattr(values, "dtype"):
        values = np.fromiter(values, dtype=object)
    places, distinct = pd.factorize(values)
    return places, distinct.tolist()


def lengths_of(y: Array) -> Array:
    """From state codes padded with -1 on the last axis, the length of each sequence."""
    return np.count_nonzero(y >= 0, axis=-1)


def typed(label: Any) -> str:
    return str(label).removesuffix(".0") if isinstance(label, float | np.floating) else str(label)


def quoted(labels: Iterable[Any]) -> str:
    return listing(repr(label) for label in Labels(labels).labels)
