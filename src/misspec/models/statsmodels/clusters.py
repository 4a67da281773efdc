"""The cluster of each row of a statsmodels fit."""

from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.errors import DataError, SpecificationError, suggestion
from misspec.models.statsmodels.rows import FittedRows, by_label, look_up

Ids = list[pd.Series]
"""One or two ways of clustering, each with a value for every fitted row, in the fit's order."""

_PASS_AN_ARRAY = "Pass cluster as an array in the order of the fitted rows, or fit the model again."
"""The remedy when labels cannot place the rows."""


def kept_clusters(groups: Any, rows: FittedRows) -> Ids:
    """The groups of a result's covariance, which statsmodels took by position."""
    if any(_is_misplaced(way, rows) for way in _ways(groups)):
        raise DataError(
            "The result's groups are those of its rows in another order, and statsmodels ignored the "
            "labels. Pass cluster: a Series to match rows by label, or an array to match by position."
        )
    return [pd.Series(way) for way in _ways(groups)]


def _is_misplaced(groups: Any, rows: FittedRows) -> bool:
    """An array is suspect if it matches a column in the order that the rows had before they were sorted."""
    if rows.labels is None:
        return False
    if isinstance(groups, pd.Series):
        places = by_label(groups.index, rows.labels, rows.was_fitted)
        is_suspect = places is not None and not _group_alike(groups.iloc[places], groups)
    elif rows.labels.dtype.kind == "i" and not rows.labels.is_monotonic_increasing:
        is_suspect = rows.frame is not None and _is_column(groups, rows.frame.sort_index())
    else:
        return False
    return is_suspect and not _is_column(groups, rows.frame)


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
        raise _changed(name, _PASS_AN_ARRAY)
    return rows.frame[name]


def _aligned(values: Any, rows: FittedRows) -> pd.Series:
    """If the data have moved since the fit, the values could follow their old order or their new one."""
    if np.ndim(values) != 1:
        raise _wrong_shape(values, rows)
    has_labels = isinstance(values, pd.Series) and rows.labels is not None
    ids = pd.Series(values if isinstance(values, pd.Series | pd.Categorical) else np.asarray(values))
    readings = _places_by_label(ids.index, rows) if has_labels else _places_by_position(ids, rows)
    found = [ids.iloc[places] for places in readings if places is not None]
    if not found and has_labels:
        raise DataError(
            f"cluster is a Series whose index does not match the fitted rows one to one. {_PASS_AN_ARRAY}"
        )
    if not found:
        raise _wrong_shape(values, rows)
    if len(found) == 2 and not _group_alike(*found):
        found = [each for each in found if _is_column(each, rows.frame)]
        if len(found) != 1:
            raise _changed("cluster", "Add it to the data as a column and pass its name, or fit again.")
    if has_labels and _may_follow_position(ids, found[0], rows):
        raise DataError(
            "cluster is a Series that may be in the order of the fitted rows, but its index puts it in "
            "another order. Pass its .to_numpy() to match by position, or .loc[data.index] to match by label."
        )
    return found[0]


def _may_follow_position(ids: pd.Series, labelled: pd.Series, rows: FittedRows) -> bool:
    """An index of 0, 1, 2 may have been reset, so only a column of the data can show that it holds labels."""
    readings = (ids.iloc[places] for places in _places_by_position(ids, rows) if places is not None)
    reordered = [each for each in readings if not _group_alike(each, labelled)]
    if any(_is_column(each, rows.frame) for each in reordered):
        return True
    return (
        bool(reordered) and ids.index.equals(pd.RangeIndex(len(ids))) and not _is_column(labelled, rows.frame)
    )


def _places_by_label(index: pd.Index, rows: FittedRows) -> list[Array | None]:
    """Of the fitted rows in an index: by the labels that they had at the fit, and by those of today."""
    at_fit = by_label(index, rows.labels, rows.was_fitted)
    if rows.source is None:
        return [at_fit]
    if index.equals(rows.source.index):
        if rows.places is None:
            raise _changed("cluster", _PASS_AN_ARRAY)
        return [at_fit, rows.places]
    return [at_fit, None if rows.places is None else look_up(index, rows.source.index[rows.places])]


def _places_by_position(ids: pd.Series, rows: FittedRows) -> list[Array | None]:
    """The same in an array, which at the fit had a value for each row that was given, or that was kept."""
    by_length = {len(rows.was_fitted): np.flatnonzero(rows.was_fitted), len(rows): np.arange(len(rows))}
    is_as_long_as_data = rows.source is not None and len(ids) == len(rows.source)
    if is_as_long_as_data and rows.places is None and _is_column(ids, rows.source):
        raise _changed("cluster", _PASS_AN_ARRAY)
    return [by_length.get(len(ids)), rows.places if is_as_long_as_data else None]


def _group_alike(first: Any, second: Any) -> bool:
    """Whether two columns make the same clusters, whatever they call them."""
    return np.array_equal(pd.factorize(first)[0], pd.factorize(second)[0])


def _is_column(ids: Any, frame: pd.DataFrame | None) -> bool:
    return frame is not None and any(_group_alike(ids, column.astype(str)) for _, column in frame.items())


def _changed(name: str, remedy: str) -> DataError:
    return DataError(
        f"The data have changed since the fit, so the {name} of each fitted row cannot be told. {remedy}"
    )


def _wrong_shape(values: Any, rows: FittedRows) -> SpecificationError:
    return SpecificationError(
        f"cluster must have a value for each of the {len(rows):,} rows that were fitted, but it has shape "
        f"{np.shape(values)}."
    )
