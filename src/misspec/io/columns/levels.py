"""The levels of a category: their order over the parts of a table, and the numbers behind value labels."""

import graphlib
import itertools
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from misspec.core.arrays import Array
from misspec.errors import DataError
from misspec.io.columns.stored import as_text, is_number, stored_floats

_LOOKING_UP = threading.Lock()  # held by `places_in`


class ValueLabel(str):
    """The name that a Stata, SPSS or SAS file gives to a number."""

    number: float

    @classmethod
    def of(cls, name: str, number: float) -> ValueLabel:
        label = cls(name)
        label.number = number
        return label


class UnplacedLabel(str):
    """A level of a category whose declared order was lost, as when its values become the names of folders."""


def numbers_behind(values: Any) -> Any:
    """The codes of a column of value labels, for where only numbers can serve. Others are unchanged."""
    if not isinstance(values, pd.Categorical) or not isinstance(
        next(iter(values.categories), ""), ValueLabel
    ):
        return values
    return np.array([*(label.number for label in values.categories), np.nan])[values.codes]


def in_order(labels: Iterable[Any]) -> list[Any]:
    """Sorted, and by value if all are numbers written as text, so that "2" comes before "10"."""
    ordered = sorted(labels)
    if ordered and isinstance(ordered[0], str):
        try:
            return sorted(ordered, key=float)
        except ValueError:
            pass
    return ordered


def categorical(cells: pa.DictionaryArray) -> pd.Categorical:
    """A declared category. Its levels are numbers, conditions or text, which is how dates are named."""
    levels = cells.dictionary
    if pa.types.is_floating(levels.type):
        values = stored_floats(levels)
    elif is_number(levels.type) or pa.types.is_boolean(levels.type):
        values = levels.to_numpy(zero_copy_only=False)
    else:
        values = as_text(levels).to_numpy(zero_copy_only=False)
    places, distinct = pd.factorize(values)  # Arrow allows a level to be null, or to be listed twice
    codes = np.append(places, -1)[np.asarray(cells.indices.cast(pa.int64()).fill_null(-1))]
    return pd.Categorical.from_codes(codes, pd.Index(distinct), ordered=cells.type.ordered, validate=False)


@dataclass
class LevelLists:
    """The levels that the parts of a table declare. They are sorted, unless they have their own order."""

    every: dict[Any, None] = field(default_factory=dict)
    listed: list[list[Any]] = field(default_factory=list)
    is_ordered: bool = False

    def add(self, dtype: pd.CategoricalDtype) -> None:
        has_own_order = dtype.ordered or not dtype.categories.is_monotonic_increasing
        levels = dtype.categories.tolist()
        self.merge(LevelLists(dict.fromkeys(levels), [levels] * has_own_order, bool(dtype.ordered)))

    def merge(self, other: LevelLists) -> None:
        self.every |= other.every
        self.listed += [levels for levels in other.listed if levels not in self.listed]
        self.is_ordered |= other.is_ordered

    def dtype(self, name: str, words: Sequence[str]) -> pd.CategoricalDtype:
        """`words` come from parts that declare no levels. Beside any text, numbers count as text."""
        every, listed = list(self.every), self.listed
        if words or len({isinstance(level, str) for level in every}) > 1:
            every = list(dict.fromkeys([*map(str, every), *words]))
            listed = [list(map(str, levels)) for levels in listed]
        order = _only_order(listed, every)
        if order is None and self.is_ordered:
            raise DataError(
                f"The parts of the data do not agree on the order of the levels of {name!r}. "
                "Give every part the same list of levels."
            )
        return pd.CategoricalDtype(sorted(every) if order is None else order, self.is_ordered)


def _only_order(lists: Sequence[Sequence[Any]], every: list[Any]) -> list[Any] | None:
    """The one order of `every` that agrees with all the lists, if there is exactly one."""
    steps = {pair for levels in lists for pair in itertools.pairwise(levels)}
    sorter: graphlib.TopologicalSorter[Any] = graphlib.TopologicalSorter()
    for earlier, later in steps:
        sorter.add(later, earlier)
    try:
        order = list(sorter.static_order()) if len(every) > 1 else every
    except graphlib.CycleError:
        return None
    return order if len(order) == len(every) and steps >= set(itertools.pairwise(order)) else None


def places_in(index: pd.Index, values: Any) -> Array:
    """Where each value is in the index, or -1. pandas fills an index's hash table unsafely for threads."""
    with _LOOKING_UP:
        return np.asarray(index.get_indexer(values))


def ids_of(values: Any) -> Array:
    """Labels as their codes, which are the same in every part. Numbers are unchanged."""
    return values.codes.astype(np.int64) if isinstance(values, pd.Categorical) else values


def labels_of(values: Any, ids: pd.Index) -> Array:
    """What the `ids_of` this column stand for."""
    return np.asarray(values.categories.take(ids) if isinstance(values, pd.Categorical) else ids)


def recoded(labels: pd.Categorical, dtype: pd.CategoricalDtype) -> pd.Categorical:
    """The labels with other levels, looking up no more levels than there are rows."""
    if labels.dtype is dtype:
        return labels
    codes, levels = labels.codes, labels.categories
    if len(levels) > len(codes):
        codes, used = pd.factorize(codes)
        new = np.where(used < 0, -1, places_in(dtype.categories, levels.take(used)))
    else:
        new = np.append(places_in(dtype.categories, levels), -1)
    return pd.Categorical.from_codes(new[codes], dtype=dtype, validate=False)
