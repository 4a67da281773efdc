"""Transforms that learn from the fitted rows, such as center(x), and then mean the same on any others.

Each is written over a sum across rows, which may be in memory, repeated by frequency weights, or streamed.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.tolerances import EXHAUSTED_POLYNOMIAL, RECOMPUTED_ROUNDING
from misspec.formula.dates import as_days
from misspec.formula.evaluation import State, as_numbers, evaluate, explained, value_of
from misspec.formula.expression import Call, Factor, Node, columns_in
from misspec.formula.quantiles import Total
from misspec.formula.splines import bs, cr, ns
from misspec.io.table import Columns

TableTotal = Callable[[Callable[[Columns, Array | None], Any]], Any]
"""Adds up, over all the rows, a function of some rows' columns and of their frequency weights, if any."""

TRIAL_ROWS = 1000
"""How many rows to evaluate apart from the rest, to see whether an expression depends on the rest."""


@dataclass(frozen=True, eq=False)
class Scale:
    centre: Array | float
    spread: Array | float

    first_field = 0
    spans_intercept = has_jumps = False

    def __call__(self, x: Array, order: int = 0) -> Array:
        """The values at x, or with order 1 their derivative."""
        return (np.ones_like(x) if order else x - self.centre) / self.spread


@dataclass(frozen=True, eq=False)
class Polynomials:
    """By the recurrence p[k + 1] = (x - shifts[k]) p[k] - ratios[k] p[k - 1], from p[0] = 1."""

    shifts: tuple[float, ...]
    ratios: tuple[float, ...]
    norms: Array | float = 1.0
    first_field: int = 1

    spans_intercept = has_jumps = False

    def __call__(self, x: Array, order: int = 0) -> Array:
        values: list[Any] = [0.0, 1.0]
        slopes: list[Any] = [0.0, 0.0]
        for shift, ratio in zip(self.shifts, self.ratios, strict=True):
            if order:
                slopes.append(values[-1] + (x - shift) * slopes[-1] - ratio * slopes[-2])
            values.append((x - shift) * values[-1] - ratio * values[-2])
        return np.stack((slopes if order else values)[2:]).T / self.norms


def scale(total: Total, center: Any = True, scale: Any = True, ddof: float = 1) -> Scale:
    if center is True:
        count, whole = total(lambda x, counts: (counts.sum(), np.sum(counts * x.T, axis=-1)))
        center = whole / count
    if scale is True:
        count, squares = total(
            lambda x, counts: (counts.sum(), np.sum(counts * (x - center).T ** 2, axis=-1))
        )
        scale = np.sqrt(squares / (count - ddof))
    return Scale(np.asarray(center, dtype=float), 1.0 if scale is False else np.asarray(scale, dtype=float))


def center(total: Total) -> Scale:
    return scale(total, scale=False)


def standardize(total: Total, center: Any = True, rescale: Any = True, ddof: float = 0) -> Scale:
    return scale(total, center, rescale, ddof)


def poly(total: Total, degree: int = 1, raw: bool = False) -> Polynomials:
    """Orthonormal over the fitted rows, as in R. Each pass finds one more degree."""
    if degree < 1:
        raise ValueError("the degree must be 1 or more")
    if raw:
        return Polynomials((0.0,) * degree, (0.0,) * degree, first_field=0)
    shifts, ratios, squares = list[float](), list[float](), list[float]()

    def sums(x: Array, counts: Array) -> tuple[float, float]:
        weights = counts * Polynomials(tuple(shifts), tuple(ratios))(x)[:, -1] ** 2 if shifts else counts
        return np.sum(weights * x), np.sum(weights)

    for k in range(degree + 1):
        moment, square = total(sums)
        shifts.append(moment / square)
        ratios.append(square / squares[-1] if k else 0.0)
        squares.append(square)
        if k and ratios[k] <= EXHAUSTED_POLYNOMIAL * ratios[1]:
            raise ValueError(f"it has only {k} different value{'s' * (k > 1)}, so the degree must be lower")
    return Polynomials(tuple(shifts[:-1]), tuple(ratios[:-1]), np.sqrt(squares[1:]))


TRANSFORMS: dict[str, Callable[..., Any]] = {
    **{"center": center, "scale": scale, "standardize": standardize, "poly": poly},
    **{"bs": bs, "ns": ns, "cr": cr, "cs": cr, "cc": functools.partial(cr, cyclic=True)},
}
"""Each takes a `Total` over its first argument, and then the user's other arguments."""


def is_stateful(factor: Factor) -> bool:
    return any(call.function in TRANSFORMS for call in factor.calls)


def learn_state(factors: Iterable[Factor], total: TableTotal, columns: Columns, is_every_row: bool) -> State:
    """`columns` holds every observation or only some. Inner calls are learnt before those that read them."""
    state: State = {}

    def option(factor: Factor, node: Node) -> Any:
        if columns_in(node) and not is_every_row:
            raise ValueError("with streamed data or frequency weights, write its settings as numbers")
        return _dates_as_days(evaluate(Factor(factor.expr, node), columns, state))

    for factor in factors:
        for call in factor.calls:
            if call.function in TRANSFORMS and call not in state:
                # A pass over a stream can fail for reasons that are not the formula's.
                with explained(factor, columns, (TypeError, ValueError)):
                    if not call.args:
                        raise ValueError(f"the column comes first in {call.function}(), without a keyword")
                    argument = Factor(factor.expr, call.args[0])
                    over_argument = functools.partial(_total_over, argument, total, dict(state))
                    settings = [option(factor, node) for node in call.args[1:]]
                    keywords = {name: option(factor, node) for name, node in call.keywords}
                    learn = TRANSFORMS[call.function]
                    state[call] = learn(over_argument, *settings, **keywords)
    return state


def _dates_as_days(option: Any) -> Any:
    if isinstance(option, list | tuple):
        return [*map(_dates_as_days, option)]
    return option if (days := as_days(option)) is None else days


def _total_over(
    argument: Factor, total: TableTotal, state: State, function: Callable[[Array, Array], Any]
) -> Any:
    """Rows with no finite value are left out here, so that the design's error can name just those."""

    def of_rows(columns: Columns, counts: Array | None) -> Any:
        x = as_numbers(evaluate(argument, columns, state))
        counts = np.ones(len(x)) if counts is None else counts
        is_finite = np.isfinite(x).reshape(len(x), -1).all(axis=1)
        return function(x, counts) if is_finite.all() else function(x[is_finite], counts[is_finite])

    return total(of_rows)


def depends_on_other_rows(factor: Factor, columns: Columns, state: State) -> bool:
    """Whether some step, such as x.mean() or x.rank(), gives other values when it is given other rows."""
    if not factor.variables:
        return True
    own = {name: columns[name] for name in factor.variables}
    with explained(factor, columns):
        return any(_differs_on_some_rows(call, own, state) for call in _steps_to_try(factor.node, state))


def _steps_to_try(node: Node, state: State) -> list[Call]:
    """All but those that work row by row on any data. A transform's settings are read only once."""
    if not isinstance(node, Call):
        return []
    if node in state:
        return _steps_to_try(node.args[0], state)
    inner = [call for argument in node.arguments for call in _steps_to_try(argument, state)]
    return inner if node.function in ("C", "I", "[]") or _is_arithmetic(node) else [*inner, node]


def _is_arithmetic(call: Call) -> bool:
    """A constant with a value for each row, such as np.arange(100), would tie it to these rows."""
    constants = [argument for argument in call.args if not columns_in(argument)]
    return call.is_ufunc and all(np.ndim(value_of(constant, {}, {})) == 0 for constant in constants)


def _differs_on_some_rows(call: Call, columns: Columns, state: State) -> bool:
    whole, n_rows = value_of(call, columns, state), len(next(iter(columns.values())))
    if not (np.isscalar(whole) or isinstance(whole, np.ndarray | pd.Series | pd.DataFrame | pd.Index)):
        return False  # a step on the way to values, such as x.str
    if getattr(whole, "shape", ())[:1] != (n_rows,):
        return True
    whole = np.asarray(whole)
    some = np.random.default_rng(0).choice(n_rows, min(n_rows // 2 + 1, TRIAL_ROWS), replace=False)
    ranks = pd.factorize(whole.reshape(n_rows, -1)[:, 0])[0] if whole.dtype.kind in "OUT" else whole
    extremes = np.array([ranks.argmin(), ranks.argmax()]) // (ranks.size // n_rows)
    for rows in (some, some[:1], extremes[:1], extremes[1:]):
        try:
            part = value_of(call, {name: values[rows] for name, values in columns.items()}, state)
        except ValueError, LookupError:
            return True
        if not _agree(np.asarray(part), whole[rows]):
            return True
    return False


def _agree(part: Array, whole: Array) -> bool:
    if part.shape != whole.shape:
        return False
    if part.dtype.kind == whole.dtype.kind == "f":
        return bool(np.allclose(part, whole, rtol=RECOMPUTED_ROUNDING, atol=0, equal_nan=True))
    return bool(((part == whole) | pd.isna(whole)).all())
