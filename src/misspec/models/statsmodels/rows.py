"""Find the rows of a statsmodels fit in the user's data, which may have changed since.

A model keeps copies of its response, design and row labels, but only a reference to a formula's data.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
lazy import patsy

from misspec.core.arrays import Array
from misspec.core.tolerances import RECOMPUTED_ROUNDING


@dataclass(frozen=True, eq=False)
class FittedRows:
    labels: pd.Index | None
    """None for a model of plain arrays."""
    was_fitted: Array
    """For each row that the model was given, whether it kept it."""
    own: dict[str, Array]
    """The model's copies of its response and design, by name."""
    source: pd.DataFrame | None
    """A formula's data, as they are today."""
    places: Array | None
    """Where the fitted rows are in `source`, if they can be told."""

    @classmethod
    def of(cls, model: Any) -> Self:
        data = model.data
        is_kept = np.ones(len(data.endog), dtype=bool)
        if len(model.endog) < len(data.endog):  # a truncated count model leaves out the low counts
            is_kept = data.endog > model.trunc
        missing = list(getattr(data, "missing_row_idx", ()))
        was_fitted = np.ones(len(is_kept) + len(missing), dtype=bool)
        was_fitted[missing] = False
        was_fitted[was_fitted] = is_kept
        labels = None if data.row_labels is None else data.row_labels[is_kept]

        if (source := getattr(data, "frame", None)) is None or labels is None:
            return cls(labels, was_fitted, {}, None, None)
        source = source.to_pandas() if hasattr(source, "to_pandas") else pd.DataFrame(source)
        source = source.loc[:, ~source.columns.duplicated()]
        kept = slice(None) if is_kept.all() else is_kept
        copies = (pd.DataFrame(copy) for copy in (data.orig_endog, data.orig_exog))
        own = {name: column.to_numpy()[kept] for copy in copies for name, column in copy.items()}
        placings = _placings(source, labels, was_fitted, own)
        places = next((each for each in placings if _are_fitted_rows(source.iloc[each], own, data)), None)
        return cls(labels, was_fitted, own, source, places)

    @functools.cached_property
    def frame(self) -> pd.DataFrame | None:
        """The fitted rows of `source`, in the fit's order."""
        if self.source is None or self.places is None:
            return None
        return self.source.iloc[self.places].set_axis(self.labels)

    def __len__(self) -> int:
        return int(self.was_fitted.sum())

    def variables(self) -> pd.DataFrame:
        """The formula's data at the time of the fit, as far as the model's copies can undo later edits."""
        frame = pd.DataFrame(index=self.labels) if self.frame is None else self.frame.copy()
        for name, values in self.own.items():
            is_variable = name in frame or (name.isidentifier() and name != "Intercept")
            if is_variable and not is_same(frame.get(name), values):
                frame[name] = values
        return frame


def by_label(index: pd.Index, labels: pd.Index, was_fitted: Array) -> Array | None:
    """Where the fitted rows are in an index. Repeated labels say so only while they keep their order."""
    if index.equals(labels):
        return np.arange(len(labels))
    if len(index) >= len(was_fitted) and index[(places := np.flatnonzero(was_fitted))].equals(labels):
        return places
    return look_up(index, labels)


def is_same(first: Any, second: Any, tolerance: float = 0.0) -> bool:
    """Whether two columns hold the same values in the same order."""
    first, second = np.asarray(first), np.asarray(second)
    if first.shape != second.shape:
        return False
    if tolerance and first.dtype.kind in "biuf" and second.dtype.kind in "biuf":
        return np.allclose(first, second, rtol=tolerance, atol=0)
    return not (pd.isna(first).any() or pd.isna(second).any()) and np.array_equal(first, second)


def column_holding(frame: pd.DataFrame | None, values: Any, tolerance: float = 0.0) -> Any:
    """The name of a column with these values, or None. Constant ones could agree by chance."""
    values = np.asarray(values)
    if frame is None or len(values) != len(frame) or len(pd.unique(values)) == 1:
        return None
    for name, column in frame.items():
        if is_same(column.iloc[:1], values[:1], tolerance) and is_same(column, values, tolerance):
            return name
    return None


def look_up(index: pd.Index, keys: pd.Index) -> Array | None:
    """None unless each key is there exactly once."""
    single = np.flatnonzero(~index.duplicated(keep=False))
    places = index[single].get_indexer(keys)
    return single[places] if (places >= 0).all() else None


def _placings(
    source: pd.DataFrame, labels: pd.Index, was_fitted: Array, own: dict[str, Array]
) -> Iterator[Array]:
    """Where the fitted rows may be: by label, and then by value, for labels that repeat or were reset."""
    if (places := by_label(source.index, labels, was_fitted)) is not None:
        yield places
    if shared := [name for name in own if name in source]:
        today = [source.index.to_flat_index(), *(source[name] for name in shared)]
        fitted = [labels.to_flat_index(), *(own[name] for name in shared)]
        for first in (0, 1):
            index, keys = (pd.MultiIndex.from_arrays(columns[first:]) for columns in (today, fitted))
            if keys.is_unique and (places := look_up(index, keys)) is not None:
                yield places


def _are_fitted_rows(rows: pd.DataFrame, own: dict[str, Array], data: Any) -> bool:
    """A column may have been edited, but its values must not have moved to other rows."""
    today = {name: rows[name] for name in own if name in rows}
    if any(is_same(column, own[name]) and column.is_unique for name, column in today.items()):
        return True  # the usual case, which needs no design
    today |= _design(rows, data)
    varying = [name for name in today if name in own and (own[name] != own[name][0]).any()]
    intact = [name for name in varying if is_same(today[name], own[name], RECOMPUTED_ROUNDING)]
    if not intact or intact == varying:
        return intact == varying
    if not pd.DataFrame({name: own[name] for name in intact}).duplicated().any():
        return True
    changed = {name: pd.to_numeric(today[name], errors="coerce") for name in varying if name not in intact}
    return not any(
        is_same(np.sort(values), np.sort(own[name]), RECOMPUTED_ROUNDING) for name, values in changed.items()
    )


def _design(rows: pd.DataFrame, data: Any) -> dict[str, Any]:
    """The design that the model's formula makes of these rows, or nothing if it cannot be made."""
    try:
        recipe = data.model_spec
        if hasattr(recipe, "get_model_matrix"):
            return dict(recipe.get_model_matrix(rows, na_action="ignore").items())
        return dict(patsy.dmatrix(recipe, rows, 0, patsy.NAAction(NA_types=[]), "dataframe").items())
    except Exception:  # a formula is the user's code, and can raise anything
        return {}
