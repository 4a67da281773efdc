"""A table: named columns of numbers or labels."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.stream import ranked_below
from misspec.errors import DataError, listing, suggestion
from misspec.io.columns.conversion import EXACT_INTEGERS
from misspec.io.memory import typed, unwrapped

type Column = Array | pd.Categorical
"""Numbers, with the row on the first axis and NaN for missing, or labels."""

Columns = dict[str, Column]
Notes = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Table:
    """Columns are converted only when asked for, so an unused one can hold anything."""

    names: tuple[str, ...]
    fetch: Callable[[Sequence[str], Collection[str]], tuple[Mapping[str, Any], Notes]]
    index: pd.Index | None = None

    def require(self, names: Sequence[str]) -> None:
        counts = Counter(self.names)
        for name in names:
            if name not in counts:
                raise DataError(f"The data have no column {name!r}. {suggestion(name, self.names)}")
            if counts[name] > 1:
                raise DataError(f"The data have more than one column named {name!r}. Rename or drop one.")

    def read(self, names: Sequence[str], as_labels: Collection[str] = ()) -> tuple[Columns, Notes]:
        """The named columns. `as_labels` names those that are wanted as categories or ids."""
        columns, notes = self.read_masked(names, as_labels)
        return {name: unmasked(values, name in as_labels) for name, values in columns.items()}, notes

    def read_masked(self, names: Sequence[str], as_labels: Collection[str]) -> tuple[dict[str, Any], Notes]:
        """Like `read`, but integers and conditions with gaps keep their type, as masked arrays."""
        self.require(names)
        raw, notes = self.fetch(names, as_labels)
        indexes = [raw[name].index for name in names if isinstance(raw[name], pd.Series)]
        if not all(index.equals(indexes[0]) for index in indexes if len(index) == len(indexes[0])):
            raise DataError(
                "The columns are Series with different indexes. Align them with pd.DataFrame(data)."
            )
        columns = {}
        for name in names:
            columns[name], how = typed(raw[name], name, name in as_labels)
            notes += how
        if len({len(values) for values in columns.values()}) > 1:
            lengths = listing(f"{name!r} has {len(values):,}" for name, values in columns.items())
            raise DataError(f"The columns must have the same number of rows, but {lengths}.")
        return columns, tuple(dict.fromkeys(notes))

    def held(self, share: float = 1.0) -> Table:
        """About this share of the rows, for many fits. What they read is kept in memory, once converted."""
        known: dict[tuple[str, bool], Any] = {}
        notes: list[str] = []

        def fetch(names: Sequence[str], as_labels: Collection[str]) -> tuple[dict[str, Any], Notes]:
            if not all((name, name in as_labels) in known for name in names):
                columns, how = self._read_share(names, as_labels, share)
                known.update({(name, name in as_labels): values for name, values in columns.items()})
                notes.extend(how)
            return {name: known[name, name in as_labels] for name in names}, tuple(notes)

        return Table(self.names, fetch, self.index if share == 1 else None)

    def _read_share(
        self, names: Sequence[str], as_labels: Collection[str], share: float
    ) -> tuple[Mapping[str, Any], Notes]:
        columns, notes = self.read_masked(names, as_labels)
        every = Block(columns, np.arange(len(columns[names[0]])))
        return ranked_below(share, every).columns, notes


def as_column(values: Any, name: str, as_labels: bool = False) -> Column:
    """Values that belong to no table. Floats stay floats, even if they are whole."""
    values = unwrapped(values, name, as_labels)
    if isinstance(values, np.ndarray) and values.dtype.kind == "f":
        return values
    return unmasked(typed(values, name, as_labels)[0], as_labels)


def unmasked(values: Any, as_labels: bool) -> Column:
    """Integers or conditions with gaps become floats, or labels where floats would change them."""
    if isinstance(values, np.ndarray | pd.Categorical):
        return values
    if not values.isna().any():
        return values.to_numpy()
    numbers = values.to_numpy(float, na_value=np.nan)
    if as_labels and (values.dtype.kind == "b" or (abs(numbers) >= EXACT_INTEGERS).any()):
        codes, levels = pd.factorize(values, sort=True)
        return pd.Categorical.from_codes(codes, levels.to_numpy())
    return numbers
