"""Whatever the user passes as data, as a table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
lazy import polars

from misspec.errors import DataError
from misspec.io.memory import arrow_columns, arrow_names
from misspec.io.parts.tables import divided_table
from misspec.io.read_options import Files, ReadOptions, names_files
from misspec.io.table import Table


def as_table(data: Any) -> Table:
    """Accept a pandas, polars, Arrow or Dask table, a dict of arrays, or a file, folder, pattern or list."""
    if isinstance(data, Table):
        return data
    library = type(data).__module__.partition(".")[0]
    data = Files(data, ReadOptions()) if names_files(data) else data
    if isinstance(data, Files) or (library == "dask" and hasattr(data, "columns")):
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
    return polars.nth([data.collect_schema().names().index(name) for name in names])


def _keyed_table(data: Any, keys: Sequence[Any], index: pd.Index | None = None) -> Table:
    key_of = {str(key): key for key in keys}
    return Table(tuple(map(str, keys)), lambda names, _: ({n: data[key_of[n]] for n in names}, ()), index)
