"""The value of one column or expression of a formula, and how labels become numbers."""

import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec
from formulaic.materializers.types import FactorValues
from formulaic.parser.types import Factor
from formulaic.transforms import TRANSFORMS
from formulaic.utils.cast import as_columns
from formulaic.utils.stateful_transforms import stateful_eval

from misspec.arrays import Array
from misspec.data.formula import FUNCTIONS, PARSING, compared_values, variables_of
from misspec.data.table import Column, Columns, as_column
from misspec.errors import DataError, LimitError, SpecificationError, listing, row_listing, suggestion

MOST_LEVELS = 5000
MOST_REPEATS = 200_000_000
LARGEST = 1e50
"""Past this size, products of a few values overflow."""

State = dict[str, Any]
"""What transforms such as center() and bs() have learnt from the data."""

STATEFUL = ("center", "scale", "standardize", "poly", "bs", "cr", "cs", "cc")
_LOOKING_UP = threading.Lock()


@dataclass(frozen=True, eq=False)
class Coding:
    """The design columns of a factor."""

    factor: Factor
    names: tuple[str, ...]
    levels: pd.Index | None = None
    contrasts: Array | None = None
    """For labels, one row per design column and one column per level."""

    @property
    def is_dummies(self) -> bool:
        """Whether there is a column of 0 and 1 for each level, or for each after the first."""
        return self.contrasts is not None and self.contrasts.dtype == bool

    def dummy(self, values: pd.Categorical) -> Array:
        """Which of the dummies is 1 in each row, or -1 if none is."""
        return values.codes.astype(np.intp) - (len(values.categories) - len(self.names))

    def column(self, values: Any, index: int) -> Array:
        """Design column `index`, from the result of `factor_values`."""
        if self.contrasts is None:
            return values[index - len(self.names)]  # a reduced spline basis loses its first column
        return self.contrasts[index].take(values.codes)


def evaluate(factor: Factor, columns: Columns, state: State, instead: Mapping[str, Any] | None = None) -> Any:
    """The raw value of a column or expression. `instead` replaces some of the functions that it may call."""
    if factor.eval_method is Factor.EvalMethod.LOOKUP:
        return columns[factor.expr]
    used = {name: _operand(columns[name], factor.expr) for name in variables_of(factor, tuple(columns))}
    try:
        with np.errstate(all="ignore"), PARSING:
            return stateful_eval(
                factor.expr,
                {**TRANSFORMS, **FUNCTIONS, **(instead or {}), "Q": used.get, **used},
                None,
                state,
                None,
            )
    except Exception as error:
        labels = [repr(name) for name in used if isinstance(columns[name], pd.Categorical)]
        hint = f" There are labels, not numbers, in {listing(labels)}." if labels else ""
        raise SpecificationError(f"Cannot evaluate {factor.expr}: {error}.{hint}") from error


class _Operand(pd.Series):
    """A column in an expression. In pandas, the sum of two conditions would mean "or"."""

    @property
    def _constructor(self) -> type:
        return _Operand

    def __add__(self, other: Any) -> Any:
        return self.astype(float) + other if self.dtype == bool else super().__add__(other)


def _operand(values: Column, expression: str) -> _Operand:
    """Integers become floats, or x**3 could wrap round. Those that name levels or may be masks stay whole."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "iu":
        is_whole = re.search(r"\bC\(", expression) or ((values == 0) | (values == 1)).all()
        values = values.astype(np.int64 if is_whole else float)
    return _Operand(values, copy=False)


def require_known_labels(factor: Factor, columns: Columns) -> None:
    """A comparison with a misspelt label would be false in every row."""
    for name, label in compared_values(factor):
        values = columns.get(name)
        if isinstance(values, pd.Categorical) and label not in values.categories:
            advice = suggestion(str(label), map(str, values.categories))
            raise DataError(f"In {factor.expr}, {label!r} is not one of the labels of {name}. {advice}")
        if isinstance(values, np.ndarray) and isinstance(label, str):
            raise DataError(f"In {factor.expr}, {name} holds numbers, so {label!r} must not be in quotes.")


def is_stateful(factor: Factor) -> bool:
    calls = rf"\b({'|'.join(STATEFUL)})\s*\("
    return factor.eval_method is Factor.EvalMethod.PYTHON and re.search(calls, factor.expr) is not None


def repeats(counts: Array) -> Array:
    """Each row's position as often as the row occurs, for transforms to learn from."""
    if counts.sum() > MOST_REPEATS:
        raise LimitError(
            f"Transforms such as center() and bs() can learn from {MOST_REPEATS:,} observations, and the "
            "frequency weights stand for more. Add the transformed column to the data."
        )
    return np.repeat(np.arange(len(counts)), counts.astype(int))


def evaluate_column(factor: Factor, columns: Columns, positions: Array, state: State) -> Column:
    """An expression that must give one finite number, or one label, for each row."""
    values = as_column(_unwrapped(evaluate(factor, columns, state)), factor.expr, as_labels=True)
    if values.shape != positions.shape:
        raise SpecificationError(
            f"{factor.expr} must give one value for each row, but has shape {values.shape}."
        )
    if not isinstance(values, pd.Categorical):
        require_finite(factor.expr, values, positions)
    return values


def spans_intercept(raw: Any) -> bool:
    """Whether a factor's full coding adds up to a constant."""
    return raw.__formulaic_metadata__.spans_intercept if isinstance(raw, FactorValues) else _is_labels(raw)


def learn_coding(factor: Factor, raw: Any, reduced: bool, n_rows: int | None = None) -> Coding:
    """The coding of a factor with these raw values. A reduced one leaves room for the intercept."""
    if not _is_labels(raw):
        fields = as_columns(raw)
        names = [f"{factor.expr}[{field}]" for field in fields] if isinstance(fields, dict) else [factor.expr]
        return Coding(factor, tuple(names[reduced:]))
    labels = pd.Categorical(_unwrapped(raw))
    _check_levels(factor.expr, labels, reduced, n_rows or len(labels))
    if isinstance(raw, FactorValues) and "," in factor.expr:
        return _custom_coding(factor, raw.__formulaic_metadata__.encoder, labels, reduced)
    levels = labels.categories
    names = [f"{factor.expr}[{'T.' * reduced}{level}]" for level in levels[reduced:]]
    return Coding(factor, tuple(names), levels, np.eye(len(levels), dtype=bool)[reduced:])


def _custom_coding(factor: Factor, encoder: Any, labels: pd.Categorical, reduced: bool) -> Coding:
    """Let formulaic code each level once, for C(g, levels=...) and named contrasts."""
    state: State = {}
    spec = ModelSpec(formula=[], output="numpy")
    try:
        encoder(labels[:0], reduced, [], state, spec)
        levels = pd.Index(state["categories"])
        coded = encoder(pd.Categorical(levels, categories=levels), reduced, [], state, spec)
    except (ValueError, KeyError, TypeError) as error:
        raise SpecificationError(f"Cannot code {factor.expr}: {error}") from error
    about = coded.__formulaic_metadata__
    names = tuple(about.get_format().format(name=factor.expr, field=field) for field in about.column_names)
    return Coding(factor, names, levels, np.asarray(coded, dtype=float).T)


def factor_values(coding: Coding, raw: Any, positions: Array) -> pd.Categorical | list[Array]:
    """Raw values as labels with the coding's levels, or as checked columns of numbers."""
    name = coding.factor.expr
    if coding.levels is not None:
        return with_levels(name, _unwrapped(raw), coding.levels, positions)
    if _is_labels(raw):
        raise DataError(f"{name} held numbers when the model was fitted, but now holds labels. Convert it.")
    columns = plain_columns(raw)
    for column in columns:
        if column.shape != positions.shape:
            raise SpecificationError(
                f"{name} must give one value for each row, but has shape {column.shape}."
            )
        require_finite(name, column, positions)
    return columns


def plain_columns(raw: Any) -> list[Any]:
    """Raw values as one Categorical, or as arrays of numbers."""
    if _is_labels(raw):
        return [pd.Categorical(_unwrapped(raw))]
    fields = as_columns(raw)
    return [np.asarray(_unwrapped(c)) for c in (fields.values() if isinstance(fields, dict) else [fields])]


def places_in(index: pd.Index, values: Any) -> Array:
    """Where each value is in the index, or -1. pandas fills an index's hash table unsafely for threads."""
    with _LOOKING_UP:
        return np.asarray(index.get_indexer(values))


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
    if isinstance(raw, FactorValues):
        return raw.__formulaic_metadata__.kind is Factor.Kind.CATEGORICAL
    return hasattr(raw, "dtype") and not pd.api.types.is_numeric_dtype(raw.dtype)


def _unwrapped(values: Any) -> Any:
    return values.__wrapped__ if isinstance(values, FactorValues) else values
