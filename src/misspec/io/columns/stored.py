"""A column's cells as Arrow holds them, whatever their source, before anyone decides what they are.

Cells of a dictionary type are a category that the source declares, with its levels in order.
"""

import contextlib
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from misspec.core.arrays import Array
from misspec.io.columns import spelling, times
from misspec.io.columns.floats import widened

# What pandas calls the Python objects that Arrow stores unchanged. Any others are taken as they print.
_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal")
_STORABLE = (*_NUMBERS, "string", "bytes", "boolean", "timedelta", "empty")  # those that are not numbers too


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind)


def cells_of(values: Any) -> pa.ChunkedArray:
    """The cells of a NumPy, pandas or Arrow array of one dimension."""
    if isinstance(values, pd.arrays.NumpyExtensionArray) and not isinstance(values.dtype, pd.StringDtype):
        values = values.to_numpy()
    if isinstance(values, pa.ChunkedArray):
        cells = values
    elif isinstance(values, pd.Categorical):
        levels = cells_of(values.categories.array).combine_chunks()
        codes = pa.array(values.codes, mask=values.codes < 0)
        cells = pa.DictionaryArray.from_arrays(codes, levels, ordered=values.ordered)
    elif isinstance(values, pd.arrays.PeriodArray | pd.arrays.IntervalArray) or values.dtype.kind in "SUT":
        cells = _from_objects(np.asarray(values, dtype=object))
    elif isinstance(values, np.ndarray) and values.dtype.kind in "mM":
        cells = pa.array(pd.Series(values))  # which knows units that Arrow does not, such as months
    elif pd.api.types.is_object_dtype(values.dtype):
        cells = _from_objects(np.asarray(values))
    else:
        cells = pa.array(values, from_pandas=True)
    return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])


def _from_objects(values: Array) -> pa.Array:
    missing = pd.isna(values)
    values = np.where(missing, np.array(None), values)
    kind = pd.api.types.infer_dtype(values)
    if kind in _STORABLE:
        with contextlib.suppress(pa.ArrowException, OverflowError):
            return pa.array(values)
    if kind in _NUMBERS:  # with integers too long for 64 bits, or for the floats among them
        with contextlib.suppress(pa.ArrowException):
            return pa.array([None if value is None else Decimal(str(value)) for value in values])
    codes, distinct = pd.factorize(values)
    return pa.array(map(str, distinct), pa.string()).take(pa.array(codes, mask=missing))


def categories_in(schema: pa.Schema) -> set[str]:
    """The columns that pandas or R wrote as categories, with the levels in the order that the user chose."""
    if b"r" in (schema.metadata or ()):
        return {field.name for field in schema if pa.types.is_dictionary(field.type)}
    written = (schema.pandas_metadata or {}).get("columns", ())
    return {about.get("field_name") for about in written if about.get("pandas_type") == "categorical"}


def declared(cells: pa.ChunkedArray, is_category: bool = False) -> pa.ChunkedArray:
    """Arrow's cells, with any levels in an order that does not depend on the rows.

    Unless a category is ordered, or is among `categories_in` its table, its levels are listed as they
    were met. Parquet stores a category of numbers as plain numbers.
    """
    if pa.types.is_dictionary(cells.type):
        if is_category or cells.type.ordered:
            return cells
        cells = cells.cast(cells.type.value_type)
    elif not is_category or pa.types.is_null(cells.type):
        return cells
    levels = cells.unique().drop_null().sort()
    codes = pc.index_in(cells, levels).combine_chunks()
    return pa.chunked_array([pa.DictionaryArray.from_arrays(codes, levels)])


def stored_floats(cells: pa.Array | pa.ChunkedArray) -> Array:
    return widened(cells.to_numpy(zero_copy_only=False))


def encode(cells: pa.ChunkedArray) -> tuple[pa.Array, Array]:
    """The distinct cells as tidy text, and each row's position among them. A null is an empty cell."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if isinstance(cells.type, pa.BaseExtensionType):
        cells = as_text(cells)
    if pa.types.is_null(cells.type) or cells.type == pa.string_view():
        cells = cells.cast(pa.string())
    if pa.types.is_floating(cells.type):
        cells = pa.array(stored_floats(cells), from_pandas=True)
    whole = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    encoded = whole.dictionary_encode(null_encoding="encode")
    return spelling.tidy_all(as_text(encoded.dictionary).fill_null("")), encoded.indices.to_numpy()


def as_text(cells: pa.Array) -> pa.Array:
    """Stored values as a text file would hold them."""
    if isinstance(cells.type, pa.BaseExtensionType):  # such as pandas' intervals and periods
        cells = _from_objects(np.asarray(pa.table([cells], ["v"]).to_pandas()["v"], dtype=object))
    if pa.types.is_boolean(cells.type):
        return pc.if_else(cells, "True", "False")
    if times.is_stored_time(cells.type):
        names = times.duration_names if pa.types.is_duration(cells.type) else times.date_names
        text = np.full(len(cells), None)
        text[np.asarray(cells.is_valid())] = names(times.stored_times(cells.drop_null()))
        return pa.array(text, pa.string())
    if pa.types.is_decimal(cells.type):  # Arrow writes some with an exponent
        return pa.array([None if value is None else f"{value:f}" for value in cells.to_pylist()], pa.string())
    if "binary" in str(cells.type):
        return pa.array(
            [None if value is None else _spelt(value) for value in cells.to_pylist()], pa.string()
        )
    return cells.cast(pa.string())


def _spelt(content: bytes) -> str:
    """Bytes may be text, or an id that is no text at all."""
    text = content.decode(errors="surrogateescape")
    return text if text.isprintable() else f"#{content.hex()}"
