"""Whatever the user passes as data, as named columns of numbers or labels."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.errors import DataError, listing, suggestion
from misspec.io.columns.conversion import EXACT_INTEGERS
from misspec.io.memory import arrow_columns, arrow_names, typed, unwrapped
from misspec.io.read_options import Files, ReadOptions, names_files

if TYPE_CHECKING:
    from misspec.io.parts.tables import DividedTable

Column: TypeAlias = Array | pd.Categorical
"""Numbers, with the row on the first axis and NaN for missing, or labels."""

Columns = dict[str, Column]
Notes = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Table:
    """Columns are converted only when asked for, so an unused one can hold anything."""

    names: tuple[str, ...]
    fetch: Callable[[Sequence[str], Collection[str]], tuple[Mapping[str, Any], Notes]]
    index: pd.Index | None = None

    def to_stream(self, n_columns: int) -> "DividedTable | None":
        """The table in its parts, if so many columns should be streamed and not held in memory."""
        return None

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


def as_table(data: Any) -> Table:
    """Accept a pandas, polars, Arrow or Dask table, a dict of arrays, or a file, folder, pattern or list."""
    if isinstance(data, Table):
        return data
    library = type(data).__module__.partition(".")[0]
    data = Files(data, ReadOptions()) if names_files(data) else data
    if isinstance(data, Files) or (library == "dask" and hasattr(data, "columns")):
        from misspec.io.parts.tables import divided_table

        return divided_table(data)
    if library == "polars" and hasattr(data, "collect_schema"):
        return Table(
            tuple(data.collect_schema().names()),
            lambda names, _: (data.lazy().select(_polars_columns(data, names)).collect().to_dict(), ()),
        )
    if library == "pyarrow" and hasattr(data, "column_names"):
        return Table(arrow_names(data), lambda names, _: (arrow_columns(data, names), ()))
    if isinstance(data, pd.DataFrame):
        return _keyed_table(data, list(data.columns), data.index)
    if isinstance(data, Mapping):
        return _keyed_table(data, list(data))
    if isinstance(data, np.ndarray) and data.dtype.names:
        return _keyed_table(data, data.dtype.names)
    raise DataError(
        f"Cannot use a {type(data).__name__} as data. "
        "Pass a pandas, polars, Arrow or Dask table, a dict of arrays, or the path of a file or folder."
    )


def _polars_columns(data: Any, names: Sequence[str]) -> Any:
    """Select by position, because polars reads a name such as ^a$ as a pattern."""
    import polars

    return polars.nth([data.collect_schema().names().index(name) for name in names])


def _keyed_table(data: Any, keys: Sequence[Any], index: pd.Index | None = None) -> Table:
    key_of = {str(key): key for key in keys}
    return Table(tuple(map(str, keys)), lambda names, _: ({n: data[key_of[n]] for n in names}, ()), index)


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
