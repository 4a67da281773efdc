"""A column that the user holds in memory, by the same route as a column of a file."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from misspec.core.arrays import Array
from misspec.errors import DataError, first_line
from misspec.io.columns.conversion import EXACT_INTEGERS
from misspec.io.columns.decision import evidence_of
from misspec.io.columns.floats import check_narrow_ids, widened
from misspec.io.columns.labels import check_levels
from misspec.io.columns.stored import categories_in, cells_of, declared
from misspec.io.columns.tally import Heading

# What pandas calls the levels that need no conversion.
_READY_LEVELS = ("string", "integer", "boolean")


def typed(values: Any, name: str, as_labels: bool) -> tuple[Any, tuple[str, ...]]:
    """The column as `DataFile.read` would give it, and notes. Integers and arrays stay as they are."""
    values = unwrapped(values, name, as_labels)
    if isinstance(values, np.ndarray) and (values.ndim > 1 or values.dtype.kind in "biu"):
        return values, ()
    if isinstance(values, np.ndarray) and values.dtype.kind == "f" and not as_labels:
        return values, ()
    if isinstance(values, pd.Categorical) and values.categories.inferred_type in _READY_LEVELS:
        if not as_labels:
            check_levels(values.categories, name)
        return values, ()
    cells = column_cells(values, name)
    reader, notes = evidence_of(Heading(name, as_labels), cells).decision()
    return reader.convert(cells), notes


def check_ids(ids: Any, name: str) -> None:
    if isinstance(ids, np.ndarray) and ids.dtype.kind == "f" and (abs(ids) >= EXACT_INTEGERS).any():
        raise DataError(
            f"The ids in {name!r} are floats with too many digits, so different ids may have become one. "
            "Read them again as integers or text, or pass the file's path as the data."
        )


def arrow_names(table: pa.Table) -> tuple[str, ...]:
    """An Arrow table's columns, without the one in which pandas keeps an index that has no name."""
    return tuple(name for name in table.column_names if not name.startswith("__index_level_"))


def arrow_columns(table: pa.Table, names: Sequence[str]) -> dict[str, Any]:
    """A category goes by way of pandas, where the order of its levels is the user's own."""
    columns = {name: table[name] for name in names}
    for name in categories_in(table.schema).intersection(names):
        columns[name] = pd.arrays.ArrowExtensionArray(declared(table[name], is_category=True))
    return columns


def column_cells(values: Any, name: str) -> pa.ChunkedArray:
    try:
        return cells_of(values)
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise DataError(
            f"Column {name!r} cannot be read: {first_line(error)}. Give a number or a label for each row."
        ) from error


def unwrapped(values: Any, name: str, as_labels: bool) -> Any:
    """Arrow's cells, or a NumPy or pandas array. Only numbers have more than one dimension."""
    if type(values).__module__.startswith("polars") and hasattr(values, "dtype"):
        is_foreign = str(values.dtype) in ("Object", "Int128", "UInt128")  # to Arrow
        values = np.fromiter(values, object) if is_foreign else values.to_arrow()
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _from_arrow(
            declared(values if isinstance(values, pa.ChunkedArray) else pa.chunked_array([values])), name
        )
    if isinstance(values, pd.Series | pd.Index):
        values = values.to_numpy() if isinstance(values.dtype, np.dtype) else values.array
    if isinstance(values, pd.arrays.ArrowExtensionArray):
        return _from_arrow(cells_of(values), name)
    if isinstance(values, pd.api.extensions.ExtensionArray) and not isinstance(values.dtype, pd.SparseDtype):
        return values
    if isinstance(values, np.ma.MaskedArray):
        values = _unmasked(values)
    return _from_numpy(values, name, as_labels)


def _from_arrow(cells: pa.ChunkedArray, name: str) -> Any:
    if pa.types.is_nested(cells.type):
        return _from_numpy(cells.to_numpy(), name, as_labels=False)
    is_complete = not cells.null_count and (
        pa.types.is_integer(cells.type) or pa.types.is_boolean(cells.type)
    )
    return cells.to_numpy() if is_complete else cells


def _unmasked(values: np.ma.MaskedArray) -> Array:
    if values.dtype.kind == "f":
        return values.filled(np.nan)
    if values.dtype.kind in "mM":
        return values.filled(values.dtype.type("NaT"))
    if values.ndim > 1:
        return np.ma.filled(values.astype(float), np.nan)
    return np.where(np.ma.getmaskarray(values), np.array(None), values.data.astype(object))


def _from_numpy(values: Any, name: str, as_labels: bool) -> Array:
    try:
        array = np.asarray(values)
        if array.ndim == 1 and array.dtype == object and len(array) and np.ndim(array[0]):
            array = np.array(array.tolist())
            array = array if array.dtype.kind == "f" else array.astype(float)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"The rows of column {name!r} are not arrays of numbers of one shape. "
            "Pad them to one shape, and add a column of 0 and 1 that marks the real entries."
        ) from error
    if array.ndim == 0:
        raise DataError(f"Column {name!r} is a single value. Give one value for each row.")
    if array.dtype.kind == "c" or (array.ndim > 1 and array.dtype.kind not in "biuf"):
        raise DataError(f"Column {name!r} must hold real numbers, or one label for each row.")
    # NumPy makes floats of a list of long ids with a gap, and text of a gap among labels.
    is_blurred = array.dtype.kind in "SU" or (array.dtype.kind == "f" and as_labels)
    if is_blurred and array.ndim == 1 and not hasattr(values, "dtype"):
        return np.asarray(values, dtype=object)
    if array.dtype.kind != "f":
        return array
    if as_labels:
        check_narrow_ids(array, name)
    return widened(array)
