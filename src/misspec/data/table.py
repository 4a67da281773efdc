"""Whatever the user passes as data, as named columns of numbers or labels."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from misspec.arrays import Array
from misspec.data.files import times
from misspec.data.files.dates import days_note
from misspec.data.read_options import Files, ReadOptions, names_files
from misspec.errors import DataError, listing, row_listing, suggestion

if TYPE_CHECKING:
    from misspec.data.streaming.tables import DividedTable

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
        for name in names:
            if name not in self.names:
                raise DataError(f"The data have no column {name!r}. {suggestion(name, self.names)}")
            if self.names.count(name) > 1:
                raise DataError(f"The data have more than one column named {name!r}. Rename or drop one.")

    def read(self, names: Sequence[str], as_labels: Collection[str] = ()) -> tuple[Columns, Notes]:
        """The named columns. Only those in `as_labels` may be text that looks like numbers."""
        self.require(names)
        raw, notes = self.fetch(names, as_labels)
        indexes = [raw[name].index for name in names if isinstance(raw[name], pd.Series)]
        if not all(index.equals(indexes[0]) for index in indexes if len(index) == len(indexes[0])):
            raise DataError(
                "The columns are Series with different indexes. Align them with pd.DataFrame(data)."
            )
        columns = {name: as_column(raw[name], name, name in as_labels) for name in names}
        for name in names:
            if (days := _dated(columns[name], name in as_labels)) is not None:
                columns[name] = days
                notes += (days_note(name, False),) * (name not in as_labels)
        if len({len(values) for values in columns.values()}) > 1:
            lengths = listing(f"{name!r} has {len(values):,}" for name, values in columns.items())
            raise DataError(f"The columns must have the same number of rows, but {lengths}.")
        return columns, notes


def as_table(data: Any) -> Table:
    """Accept a pandas, polars, Arrow or Dask table, a dict of arrays, or a file, folder, pattern or list."""
    if isinstance(data, Table):
        return data
    library = type(data).__module__.partition(".")[0]
    data = Files(data, ReadOptions()) if names_files(data) else data
    if isinstance(data, Files) or (library == "dask" and hasattr(data, "columns")):
        from misspec.data.streaming.tables import divided_table

        return divided_table(data)
    if library == "polars" and hasattr(data, "collect_schema"):
        return Table(
            tuple(data.collect_schema().names()),
            lambda names, _: (data.lazy().select(_polars_columns(data, names)).collect().to_dict(), ()),
        )
    if library == "pyarrow" and hasattr(data, "column_names"):
        return _keyed_table(data, data.column_names)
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
    """Numbers become a NumPy array, and anything else becomes labels."""
    if hasattr(values, "to_pandas"):
        values = values.to_pandas()
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, pd.CategoricalDtype):
        return pd.Categorical(values)
    if isinstance(dtype, pd.api.extensions.ExtensionDtype):
        if not pd.api.types.is_numeric_dtype(dtype):
            return _labels(values, name, as_labels)
        if not pd.isna(values).any():
            return as_column(values.to_numpy(), name, as_labels)
        exact = as_labels and pd.api.types.is_integer_dtype(dtype)  # floats would merge long ids
        return pd.Categorical(values) if exact else values.to_numpy(dtype=float, na_value=np.nan)
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(float), np.nan)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise _ragged(name) from error
    if array.ndim == 0:
        raise DataError(f"Column {name!r} is a single value. Give one value for each row.")
    if array.dtype.kind in "biu":
        return array
    if array.dtype.kind == "f":
        return array.astype(float, copy=False)
    if array.ndim > 1 or array.dtype.kind == "c":
        raise DataError(f"Column {name!r} must hold real numbers, or one label for each row.")
    if array.dtype.kind == "O" or dtype is None:
        return _from_objects(np.asarray(values, dtype=object), name, as_labels)
    return _labels(array, name, as_labels)


def _from_objects(values: Array, name: str, as_labels: bool) -> Column:
    if len(values) and isinstance(values[0], list | tuple | np.ndarray):
        try:
            return np.array(values.tolist(), dtype=float)
        except (TypeError, ValueError) as error:
            raise _ragged(name) from error
    kind = pd.api.types.infer_dtype(values, skipna=True)
    numeric = kind in ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")
    if numeric and not (as_labels and kind == "integer"):
        return np.where(pd.isna(values), np.nan, values).astype(float)
    return _labels(values, name, as_labels)


def _labels(values: Any, name: str, as_labels: bool) -> pd.Categorical:
    labels = pd.Categorical(values)
    if as_labels:
        return labels
    is_number = pd.to_numeric(labels.categories.astype(str), errors="coerce").notna()
    present = labels.codes >= 0
    if is_number.any() and is_number[labels.codes[present]].mean() > 0.5:
        text = np.flatnonzero(present & ~is_number[labels.codes])
        where = f", with {labels[text[0]]!r} in {row_listing(text[:1])}" if len(text) else ""
        raise DataError(
            f"Column {name!r} holds numbers stored as text{where}. "
            f"Convert it to numbers, or write C({name}) if its values are categories."
        )
    return labels


def _ragged(name: str) -> DataError:
    return DataError(
        f"The rows of column {name!r} are not arrays of numbers of one shape. "
        "Pad them to one shape, and add a column of 0 and 1 that marks the real entries."
    )


def _dated(values: Column, as_labels: bool) -> Column | None:
    if not isinstance(values, pd.Categorical) or not len(values.categories):
        return None
    if values.categories.dtype.kind == "m":
        return None if as_labels else np.asarray(values) / np.timedelta64(1, "D")
    if not any(map(str.isdigit, str(values.categories[0]))):
        return None
    words = pa.array(list(map(str, values.categories)))
    found = times.dates_in(words, False)
    if not (found.seconds == times.dates_in(words, True).seconds).all():
        return None
    if as_labels:
        return pd.Categorical(np.array([*times.date_names(found), None])[values.codes])
    return np.append(found.days, np.nan)[values.codes]
