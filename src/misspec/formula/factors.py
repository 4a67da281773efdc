"""How the values of a factor become the columns of a design."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.counts import is_whole
from misspec.core.tolerances import SAME_LEVEL
from misspec.errors import DataError, LimitError, SpecificationError, listing, row_listing, suggestion
from misspec.formula.dates import as_days, labels_as_days
from misspec.formula.evaluation import EQUALITIES, Category, State, compared_values, evaluate
from misspec.formula.expression import Call, Factor, Lookup, columns_in
from misspec.formula.formulaic_api import contrast_coding
from misspec.io.columns.dates import DatesNote
from misspec.io.columns.levels import numbers_behind, places_in
from misspec.io.table import Column, Columns, as_column

MOST_LEVELS = 5000
"""The limit on the levels of a category."""
LARGEST = 1e50
"""Past this size, products of a few values overflow."""


@dataclass(frozen=True, eq=False)
class Coding:
    """The design columns of a factor."""

    factor: Factor
    suffixes: tuple[str, ...]
    """What follows the factor in the name of each column, such as "[T.b]"."""
    levels: pd.Index | None = None
    contrasts: Array | None = None
    """For labels, one row per design column and one column per level."""

    @property
    def is_dummies(self) -> bool:
        """Whether there is a column of 0 and 1 for each level, or for each after the first."""
        return self.contrasts is not None and self.contrasts.dtype == bool

    def dummy(self, values: pd.Categorical) -> Array:
        """Which of the dummies is 1 in each row, or -1 if none is."""
        return values.codes.astype(np.intp) - (len(values.categories) - len(self.suffixes))

    def column(self, values: Any, index: int) -> Array:
        """Design column `index`, from the result of `factor_values`."""
        if self.contrasts is None:
            return values[index - len(self.suffixes)]  # a reduced spline basis loses its first column
        return self.contrasts[index].take(values.codes)


def require_known_labels(factor: Factor, columns: Columns, dates: Mapping[str, DatesNote]) -> None:
    """A comparison with a misspelt label would be false in every row. `dates` are columns read as days."""

    def holds_dates(name: str) -> bool:
        values = columns[name]
        return name in dates or (isinstance(values, pd.Categorical) and labels_as_days(values) is not None)

    for call in factor.calls:
        if call.function == ".dt":
            name = call.args[0].name if isinstance(call.args[0], Lookup) else None
            if name is None or not holds_dates(name):
                raise DataError(
                    f"In {factor.expr}, .dt must follow a column of dates. A duration, or a difference of "
                    "dates, is already a number of days."
                )
        elif call.numpy_name in ("C", ".isin", *EQUALITIES) and any(map(holds_dates, columns_in(call))):
            _require_whole_days(Factor(factor.expr, call.args[0]), columns)
    for name, label, is_equality in compared_values(factor):
        values: Any = columns[name] if isinstance(label, str) else numbers_behind(columns[name])
        is_labels = isinstance(values, pd.Categorical)
        if holds_dates(name):
            if isinstance(label, str) and as_days(label) is None:
                raise DataError(f"In {factor.expr}, {name} holds dates. Write {label!r} as YYYY-MM-DD.")
        elif is_labels and is_equality and label not in values.categories:
            advice = suggestion(str(label), map(str, values.categories))
            raise DataError(f"In {factor.expr}, {label!r} is not one of the labels of {name}. {advice}")
        elif not is_labels and isinstance(label, str):
            raise DataError(f"In {factor.expr}, {name} holds numbers, so {label!r} must not be in quotes.")


def _require_whole_days(cycle: Factor, columns: Columns) -> None:
    """With times of day, day % 7 has a level for every hour of the week."""
    is_arithmetic = all(call.is_ufunc for call in cycle.calls)
    if cycle.calls and is_arithmetic and cycle.calls[-1].numpy_name == "np.remainder":
        days = np.asarray(evaluate(cycle, columns, {}))
        if days.max() > 1 and not is_whole(days).all():
            raise DataError(
                f"In {cycle.expr}, the dates have times of day, so the remainders are not whole days. For "
                f"the day of the week, write {cycle.variables[0]}.dt.day_of_week."
            )


def evaluate_column(factor: Factor, columns: Columns, positions: Array, state: State) -> Column:
    """An expression that must give one finite number, or one label, for each row."""
    values = as_column(_unwrapped(evaluate(factor, columns, state)), factor.expr, as_labels=True)
    _require_one_per_row(factor.expr, values, positions)
    if not isinstance(values, pd.Categorical):
        require_finite(factor.expr, values, positions)
    return values


def spans_intercept(factor: Factor, raw: Any, state: State) -> bool:
    """Whether a factor's full coding adds up to a constant."""
    if isinstance(raw, Category):
        return raw.spans_intercept
    return _is_labels(raw) or getattr(_outermost_transform(factor, state), "spans_intercept", False)


def _outermost_transform(factor: Factor, state: State) -> Any:
    node = factor.node
    while isinstance(node, Call) and node.function == "I":
        node = node.args[0]
    return state.get(node)


def learn_coding(factor: Factor, raw: Any, state: State, reduced: bool, n_rows: int) -> Coding:
    """The coding of a factor with these raw values. A reduced one leaves room for the intercept."""
    if not _is_labels(raw):
        if np.ndim(raw) != 2:
            return Coding(factor, ("",))
        first = getattr(_outermost_transform(factor, state), "first_field", 0)
        return Coding(factor, tuple(f"[{first + j}]" for j in range(reduced, np.shape(raw)[1])))
    (labels,) = plain_columns(raw)
    _check_levels(factor.expr, labels, reduced, n_rows)
    asked, levels = raw if isinstance(raw, Category) else Category(raw), labels.categories
    try:
        if asked.levels is not None:
            levels = pd.CategoricalDtype(list(asked.levels)).categories  # refuses a level given twice
            if len(levels) <= reduced:
                raise ValueError("levels must list every value, with the reference first")
        if asked.contrasts is not None:
            suffixes, contrasts = contrast_coding(asked.contrasts, levels.tolist(), reduced)
            return Coding(factor, tuple(suffixes), levels, contrasts)
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise SpecificationError(f"Cannot code {factor.expr}: {error}") from error
    suffixes = [f"[T.{level}]" if reduced else f"[{level}]" for level in levels[reduced:]]
    return Coding(factor, tuple(suffixes), levels, np.eye(len(levels), dtype=bool)[reduced:])


def factor_values(coding: Coding, raw: Any, positions: Array) -> pd.Categorical | list[Array]:
    """Raw values as labels with the coding's levels, or as checked columns of numbers."""
    name = coding.factor.expr
    if coding.levels is not None:
        return with_levels(name, _unwrapped(raw), coding.levels, positions)
    if _is_labels(raw):
        raise DataError(f"{name} held numbers when the model was fitted, but now holds labels. Convert it.")
    columns = plain_columns(raw)
    for column in columns:
        _require_one_per_row(name, column, positions)
        require_finite(name, column, positions)
    return columns


def plain_columns(raw: Any) -> list[Any]:
    """Raw values as one Categorical, or as arrays of numbers."""
    if _is_labels(raw):
        return [pd.Categorical(_unwrapped(raw))]
    values = np.asarray(raw)
    return list(values.T) if values.ndim == 2 else [values]


def _require_one_per_row(name: str, values: Column, positions: Array) -> None:
    if values.shape != positions.shape:
        raise SpecificationError(f"{name} must give one value for each row, but has shape {values.shape}.")


def require_finite(name: str, values: Array, positions: Array) -> None:
    if values.dtype.kind != "f" or np.vdot(values, values) <= LARGEST**2:  # one quick pass
        return
    sizes = np.abs(values).reshape(len(positions), -1).max(axis=1)
    if len(rows := positions[~np.isfinite(sizes)]):
        raise DataError(
            f"{name} is infinite or undefined in {row_listing(rows)}. "
            "Correct or remove those rows, or change the expression."
        )
    if len(rows := positions[sizes > LARGEST]):
        raise LimitError(
            f"{name} is larger than {LARGEST:g} in {row_listing(rows)}. "
            "Correct those rows, or measure it in larger units."
        )


def with_levels(name: str, values: Any, levels: pd.Index, positions: Array) -> pd.Categorical:
    """`values` coded by known levels. Any other value is an error, never the reference level."""
    labels = values if isinstance(values, pd.Categorical) else pd.Categorical(values)
    if not labels.categories.equals(levels):
        codes = np.append(places_in(levels, labels.categories), -1)[labels.codes]
        coded = pd.Categorical.from_codes(codes, levels, ordered=labels.ordered)
    else:
        coded = labels
    if len(unseen := np.flatnonzero(coded.codes < 0)):
        raise DataError(
            f"{name} is {labels[unseen[:1]].tolist()[0]!r} in {row_listing(positions[unseen[:1]])}, "
            f"which is not one of its levels: {listing(map(repr, levels.tolist()))}."
        )
    return coded


def _check_levels(name: str, labels: pd.Categorical, reduced: bool, n_rows: int) -> None:
    count = len(labels.categories)
    if count == 1 and reduced:
        only = labels.categories.tolist()[0]
        raise DataError(f"{name} is {only!r} in every row used, so it has no effect to estimate. Remove it.")
    if count > min(MOST_LEVELS, max(0.9 * n_rows, 50)):
        raise LimitError(
            f"{name} has {count:,} different values in {n_rows:,} rows, so it looks like an id, and "
            f"each value would get a parameter (the limit is {MOST_LEVELS:,}). Remove it, or pass it as the "
            "cluster."
        )


def _is_labels(raw: Any) -> bool:
    return isinstance(raw, Category) or (
        hasattr(raw, "dtype") and not pd.api.types.is_numeric_dtype(raw.dtype)
    )


def _unwrapped(values: Any) -> Any:
    """Numbers that are to be levels lose the rounding errors of arithmetic."""
    if not isinstance(values, Category):
        return values
    data = values.data
    if not pd.api.types.is_float_dtype(data) or np.ndim(data) != 1 or (data == np.round(data)).all():
        return data
    codes, found = pd.factorize(np.asarray(data), use_na_sentinel=False)
    decimals = np.array([float(f"{level:.12g}") for level in found])
    return np.where(np.isclose(found, decimals, rtol=SAME_LEVEL, atol=0), decimals, found)[codes]
