"""The cluster of each row of a statsmodels fit."""

from typing import Any

import numpy as np
import pandas as pd

from misspec.errors import DataError, SpecificationError, suggestion
from misspec.models.statsmodels.rows import FittedRows, by_label, column_holding

Ids = list[pd.Series]
"""One or two ways of clustering, each with a value for every fitted row, in the fit's order."""

_PASS_AN_ARRAY = "Pass cluster as an array in the order of the fitted rows, or fit the model again."


def kept_clusters(groups: Any, rows: FittedRows) -> Ids:
    """The groups of a result's covariance, which statsmodels took by position."""
    ways = [pd.Series(way) for way in _ways(groups)]
    if isinstance(groups, pd.Series) and rows.labels is not None:
        places = by_label(groups.index, rows.labels, rows.was_fitted)
        is_shuffled = places is not None and not np.array_equal(groups.iloc[places], groups)
        if is_shuffled and column_holding(rows.frame, groups) is None:
            raise DataError(
                "The result's groups have the labels of its rows in another order, and statsmodels ignored "
                "the labels. Pass cluster: a Series to match rows by label, or an array to match by position."
            )
    return ways


def given_clusters(cluster: Any, rows: FittedRows) -> Ids:
    """From one or two names, Series or arrays."""
    ways = _ways(cluster)
    if len(ways) not in (1, 2):
        raise SpecificationError(f"cluster takes one or two columns, not {len(ways):,}.")
    return [_named(way, rows) if isinstance(way, str) else _aligned(way, rows) for way in ways]


def _ways(cluster: Any) -> list[Any]:
    if isinstance(cluster, pd.DataFrame):
        return [column for _, column in cluster.items()]
    if isinstance(cluster, list | tuple):
        return list(cluster) if len(cluster) <= 2 else _ways(np.array(cluster, dtype=object))
    return list(np.asarray(cluster).T) if np.ndim(cluster) == 2 else [cluster]


def _named(name: str, rows: FittedRows) -> pd.Series:
    if rows.source is None or name not in rows.source:
        hint = "Pass its values." if rows.source is None else suggestion(name, map(str, rows.source))
        raise SpecificationError(f"The fit's data have no column {name!r}. {hint}")
    if rows.frame is None:
        raise DataError(
            f"The data have changed since the fit, so the {name} of each fitted row cannot be told. "
            f"{_PASS_AN_ARRAY}"
        )
    return rows.frame[name]


def _aligned(values: Any, rows: FittedRows) -> pd.Series:
    has_labels = isinstance(values, pd.Series) and rows.labels is not None
    if np.ndim(values) != 1:
        raise _wrong_shape(values, rows)
    values = values if isinstance(values, pd.Series | pd.Categorical) else np.asarray(values)

    # A column of data that have moved since the fit is in their new order, whatever its labels say.
    if has_labels and rows.source is not None:
        if isinstance(values.name, str) and values.equals(rows.source.get(values.name)):
            return _named(values.name, rows)
    elif rows.frame is not None:
        name = column_holding(rows.source, values)
        if name is not None and column_holding(rows.frame, values) is None:
            return rows.frame[name]

    if has_labels:
        if (places := by_label(values.index, rows.labels, rows.was_fitted)) is None:
            raise DataError(
                f"cluster is a Series whose index does not match the fitted rows one to one. {_PASS_AN_ARRAY}"
            )
        return values.iloc[places]
    if len(values) == len(rows):
        return pd.Series(values)
    if len(values) == len(rows.was_fitted):
        return pd.Series(values)[rows.was_fitted]
    raise _wrong_shape(values, rows)


def _wrong_shape(values: Any, rows: FittedRows) -> SpecificationError:
    return SpecificationError(
        f"cluster must have a value for each of the {len(rows):,} rows that were fitted, but it has shape "
        f"{np.shape(values)}."
    )
