"""The value of an expression in some rows, by rules that do not depend on where the columns came from."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from misspec.errors import MisspecError, SpecificationError, listing
from misspec.formula.dates import as_days, as_timestamps, labels_as_days
from misspec.formula.expression import Call, Constant, Factor, Lookup, Node, columns_in
from misspec.io.columns.levels import numbers_behind
from misspec.io.table import Columns

State = dict[Node, Any]
"""The function that each call of a transform, such as center(x), has become by learning from the data."""

EQUALITIES = ("np.equal", "np.not_equal")
"""The comparisons that any labels allow."""
COMPARISONS = (*EQUALITIES, "np.less", "np.less_equal", "np.greater", "np.greater_equal")
"""These take whole numbers as they are, since floats would merge long ids."""
RANGES = (".between", ".clip", "np.clip")
"""These compare a column with the two ends of a range."""
LOGICAL = ("np.bitwise_and", "np.bitwise_or", "np.bitwise_xor", "np.invert")
"""The operators on conditions."""
_KEEP_CONDITIONS = (*COMPARISONS, *LOGICAL, "np.multiply", "np.maximum", "np.minimum")
"""Given only conditions, these give one. For any other arithmetic, conditions are the numbers 0 and 1."""


@dataclass(frozen=True, eq=False)
class Category:
    """What C() gives: values to be taken as labels, and how to code them."""

    data: Any
    contrasts: Any = None
    levels: Sequence[Any] | None = None
    spans_intercept: bool = True


def evaluate(factor: Factor, columns: Columns, state: State) -> Any:
    """The raw value of a column or expression."""
    if isinstance(factor.node, Lookup):
        return columns[factor.node.name]
    with explained(factor, columns):
        return value_of(factor.node, columns, state)


@contextlib.contextmanager
def explained(
    factor: Factor, columns: Columns, kinds: tuple[type[Exception], ...] = (Exception,)
) -> Iterator[None]:
    """An expression is the user's code, so an error in it is a mistake in the formula."""
    try:
        with np.errstate(all="ignore"):
            yield
    except MisspecError, MemoryError:
        raise
    except kinds as error:
        labels = [repr(name) for name in factor.variables if isinstance(columns[name], pd.Categorical)]
        hint = f" There are labels, not numbers, in {listing(labels)}." if labels else ""
        raise SpecificationError(f"Cannot evaluate {factor.expr}: {str(error).rstrip('.')}.{hint}") from error


def value_of(node: Node, columns: Columns, state: State, is_label: bool = False) -> Any:
    """Whole numbers stay whole only on their way to being labels. Elsewhere x**3 could wrap round."""
    if isinstance(node, Lookup):
        return columns[node.name]
    if isinstance(node, Constant):
        return node.value
    if node in state:
        return state[node](as_numbers(value_of(node.args[0], columns, state)))
    is_label = is_label or node.function == "C"

    def argument(each: Node) -> Any:
        value = value_of(each, columns, state, is_label)
        is_exact = is_label or isinstance(each, Constant) or node.numpy_name in (*COMPARISONS, ".isin")
        return value.astype(float) if _kind(value) in ("i", "u") and not is_exact else _widened(value)

    return apply(node, [*map(argument, node.args)], {name: argument(each) for name, each in node.keywords})


def apply(call: Call, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """The result of a call, from the values of its arguments."""
    if call.function == "C":
        return Category(*args, **keywords)
    if call.function == "I":
        return _as_quantity(*args, **keywords)
    if call.function == "[]":
        return list(args)
    if call.is_ufunc:
        return Constant(call.function).value(*_operands(call.numpy_name, args), **keywords)
    if call.function == ".dt":
        return as_timestamps(as_numbers(args[0])).dt
    if call.numpy_name in RANGES and not any(map(_is_text, args[:3])):
        args = [*map(_as_quantity, args)]
        keywords = {name: _as_quantity(value) for name, value in keywords.items()}
    args = [*map(_as_series, args)]
    if call.function == ".isin":
        wanted = list[Any](*args[1:], *keywords.values())
        values = args[0] if any(map(_is_text, wanted)) else pd.Series(_as_quantity(args[0].values))
        return values.isin(wanted if _are_labels(values) else [*map(_as_quantity, wanted)])
    if call.function.startswith("."):
        return getattr(args[0], call.function[1:])(*args[1:], **keywords)
    return Constant(call.function).value(*args, **keywords)


def as_numbers(values: Any) -> Any:
    if _are_labels(values := _as_quantity(values)):
        raise TypeError("it needs numbers")
    return np.asarray(values, dtype=float)


def _operands(function: str, args: Sequence[Any]) -> list[Any]:
    if function in LOGICAL:
        return [*map(_as_condition, args)]
    if function in EQUALITIES and all(map(_are_labels, args)):
        return [np.asarray(values, dtype=object) for values in args]  # their levels may differ
    if not any(map(_is_text, args)):
        args = [*map(_as_quantity, args)]
    if function not in _KEEP_CONDITIONS and all(_kind(values) == "b" for values in args):
        return [values.astype(float) for values in args]
    return [_as_series(values) if _are_labels(values) else values for values in args]


def _as_condition(values: Any) -> Any:
    if _kind(values) == "b":
        return values
    if _are_labels(values := numbers_behind(values)) or not np.isin(values, (0, 1)).all():
        raise ValueError(
            "&, | and ~ need conditions, or columns of 0 and 1. Put each comparison in brackets, as in "
            "(a > 1) & (b > 2)"
        )
    return np.not_equal(values, 0)


def _as_quantity(values: Any) -> Any:
    """Dates as days, and value labels as their codes. Anything else is unchanged."""
    if isinstance(values, pd.Series) and _kind(values) in ("M", "O"):  # such as day.dt.date
        days = labels_as_days(pd.Categorical(values))
    else:
        days = labels_as_days(values) if isinstance(values, pd.Categorical) else as_days(values)
    return numbers_behind(values) if days is None else days


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and as_days(value) is None


def _widened(values: Any) -> Any:
    return values.astype(np.int64) if _kind(values) in ("i", "u") and values.dtype.itemsize < 8 else values


def _as_series(values: Any) -> Any:
    """A column with the methods that pandas gives it."""
    is_column = isinstance(values, np.ndarray | pd.Categorical) and values.ndim == 1
    return pd.Series(values, copy=False) if is_column else values


def _kind(values: Any) -> str:
    return getattr(getattr(values, "dtype", None), "kind", "")


def _are_labels(values: Any) -> bool:
    return _kind(values) in ("O", "U", "T")


def compared_values(factor: Factor) -> Iterator[tuple[str, Any, bool]]:
    """Each column and constant that an expression compares, and whether it asks if they are equal."""
    for call in factor.calls:
        if call.numpy_name in (*COMPARISONS, ".isin"):
            match call.args:
                case (Lookup(name), Constant() as constant) | (Constant() as constant, Lookup(name)):
                    with explained(Factor(factor.expr, constant), {}):
                        values = list(constant.value) if call.function == ".isin" else [constant.value]
                    yield from ((name, value, call.numpy_name in EQUALITIES) for value in values)
        elif call.numpy_name in RANGES and isinstance(column := call.args[0], Lookup):
            for end in call.args[1:3]:
                if isinstance(end, Constant):
                    yield column.name, evaluate(Factor(factor.expr, end), {}, {}), False


def wanted_as_labels(factor: Factor) -> Iterator[str]:
    """The columns whose values become levels, or are treated as text."""
    for name, value, _ in compared_values(factor):
        if _is_text(value):
            yield name
    for call in factor.calls:
        if call.function == "C":
            yield from _level_sources(call)
        elif call.function in ("lambda *args: args[0].str", "lambda *args: args[0].cat"):
            yield from columns_in(call)


def _level_sources(node: Node) -> Iterator[str]:
    if isinstance(node, Lookup):
        yield node.name
    elif isinstance(node, Call) and node.numpy_name not in (*COMPARISONS, ".between", ".dt"):
        for argument in node.arguments:
            yield from _level_sources(argument)
