"""Learn which columns a user's function reads, and in what types."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.errors import SpecificationError, listing
from misspec.io.table import Column
from misspec.models.likelihood.row import Label, Row


@dataclass(frozen=True)
class ColumnType:
    """How one observation's value of a column reaches the function."""

    shape: tuple[int, ...]
    dtype: type
    levels: tuple[Any, ...] | None = None
    is_fixed: bool = False
    """Whether it keeps its type even where the function would take a float."""

    @classmethod
    def narrowest(cls, values: Column, leading: tuple[int, ...], keeps_missing: bool) -> ColumnType:
        """Labels, booleans, whole numbers or floats. `leading` axes come before the column's own."""
        if isinstance(values, pd.Categorical):
            return cls(leading, np.int64, tuple(values.categories), is_fixed=True)
        shape = (*leading, *values.shape[1:])
        if values.dtype.kind == "f":
            is_whole = (values == np.round(values)) & (np.abs(values) < 2**53)
            is_dropped = np.isnan(values) & (not keeps_missing)
            return cls(shape, np.int64 if (is_whole | is_dropped).all() else np.float64)
        return cls(shape, bool if values.dtype == bool else np.int64)

    @property
    def widened(self) -> ColumnType:
        return self if self.is_fixed else replace(self, dtype=np.float64)

    def shown(self, values: Any) -> Any:
        return values if self.levels is None else Label(values, self.levels)


type ColumnTypes = Mapping[str, ColumnType]


def as_row(table_names: tuple[str, ...], columns: ColumnTypes, read: Callable[[str], Any]) -> Row:
    """What the user's functions see, given the raw values of each column."""

    def shown(name: str) -> Any:
        if name not in columns:
            raise SpecificationError(
                f"Only the columns that the log-likelihood reads are available, and {name!r} is not one: "
                f"{listing(map(repr, columns))}."
            )
        return columns[name].shown(read(name))

    return Row(table_names, shown)


def columns_read(
    run: Callable[[Callable[[str], ColumnType]], object], type_of: Callable[[str], ColumnType]
) -> dict[str, ColumnType]:
    """Numbers reach the function as floats, except those that it needs whole, as an index or a mask.

    `run(choose)` calls the function once, and asks `choose` for the type of each column that it reads.
    """
    type_of = functools.cache(type_of)

    def read(is_narrow: Callable[[str], bool]) -> dict[str, ColumnType]:
        columns = dict[str, ColumnType]()
        run(
            lambda name: columns.setdefault(name, type_of(name) if is_narrow(name) else type_of(name).widened)
        )
        return columns

    def attempt(narrow: set[str]) -> dict[str, ColumnType] | None:
        try:
            return read(narrow.__contains__)
        except TypeError, ValueError, IndexError:
            return None

    if (columns := attempt(set())) is None:
        columns = read(lambda name: True)
        for name in [name for name, kind in columns.items() if kind != kind.widened]:
            narrow = {other for other, kind in columns.items() if kind != kind.widened} - {name}
            columns = attempt(narrow) or columns
    return columns
