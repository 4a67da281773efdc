"""Functions of the parameters, given as text, a matrix or a callable, with their gradients."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.differences import central_difference
from misspec.core.frozen import Frozen, probe_at
from misspec.core.matrices import unit_scale
from misspec.errors import SpecificationError, listing, suggestion
from misspec.inference.estimates import Estimates, require_estimates
from misspec.inference.hypotheses.parsing import parse_expression, parse_hypothesis
from misspec.inference.hypotheses.program import Expression


@dataclass(frozen=True, eq=False)
class Quantities:
    labels: tuple[str, ...]
    values: Array
    """At the estimate."""
    contrasts: Array
    """Their gradients in the user's parameters, one row each."""
    at: Callable[[Array], Array]
    """From parameter vectors, shape (R, k), to values, shape (R, m)."""
    is_linear: bool = False
    held: tuple[str, ...] = ()
    """The parameters on a bound that they involve. The gradients take those as given."""
    on_bound: Array | bool = False
    """Which quantities rest on those so much that they have no error."""


def restrictions(fit: Estimates, hypothesis: Any, values: Any = None) -> Quantities:
    """Quantities that are all zero under the hypothesis."""
    require_estimates(fit)
    if texts := _texts(hypothesis):
        if values is not None:
            raise SpecificationError("Write the values into the text of the hypothesis, as in 'a = 1'.")
        expressions = [each for text in texts for each in parse_hypothesis(text, fit.names)]
        return _checked(fit, _from_expressions(fit, expressions))
    found = quantities(fit, hypothesis)
    try:
        target = np.broadcast_to(
            np.asarray(0.0 if values is None else values, dtype=float), found.values.shape
        )
    except (TypeError, ValueError) as error:
        raise SpecificationError(
            f"values must be {len(found.values)} numbers, one for each restriction."
        ) from error
    labels = tuple(f"{label} = {value:g}" for label, value in zip(found.labels, target, strict=True))
    if not np.isfinite(target).all():
        raise SpecificationError(f"values must be finite, but they are {listing(target)}.")
    return replace(found, labels=labels, values=found.values - target, at=lambda p: found.at(p) - target)


def quantities(fit: Estimates, given: Any) -> Quantities:
    """From text such as "a / b", a list or dict of such texts, a matrix, or a function of `params`."""
    require_estimates(fit)
    if isinstance(given, Mapping) and _texts(list(given.values())):
        return replace(quantities(fit, list(given.values())), labels=tuple(map(str, given)))
    if texts := _texts(given):
        return _checked(fit, _from_expressions(fit, [parse_expression(text, fit.names) for text in texts]))
    return _checked(fit, _from_function(fit, given) if callable(given) else _from_matrix(fit, given))


def parameters(fit: Estimates) -> Quantities:
    """The parameters themselves."""
    contrasts = np.diag(~fit.is_held * 1.0)
    return Quantities(fit.names, fit.values, contrasts, np.asarray, is_linear=True, on_bound=fit.is_held)


def gradients(fit: Estimates, found: Quantities, params: Array) -> Array:
    """The gradients at each row of `params`: shape (R, m, k), or (1, m, k) if they are all the same."""
    if found.is_linear:
        return found.contrasts[None]
    steps = _steps(fit)
    return np.array([_jacobian(fit, found.at, point, steps) for point in params])


def _texts(given: Any) -> list[str]:
    if isinstance(given, str):
        return [given]
    return (
        list(given)
        if isinstance(given, list | tuple) and all(isinstance(text, str) for text in given)
        else []
    )


def _from_expressions(fit: Estimates, expressions: list[Expression]) -> Quantities:
    at = functools.partial(_expression_values, expressions)
    contrasts = np.array([expression.gradient(fit.values) for expression in expressions])
    labels = tuple(expression.text for expression in expressions)
    return Quantities(labels, at(fit.values), contrasts, at, all(e.is_linear for e in expressions))


def _expression_values(expressions: list[Expression], params: Array) -> Array:
    return np.stack([expression.value(params) for expression in expressions], axis=-1)


def _from_matrix(fit: Estimates, given: Any) -> Quantities:
    if isinstance(given, pd.Series | Mapping):
        given = pd.DataFrame([dict(given)])
    if isinstance(given, pd.DataFrame):
        for name in given.columns.difference(fit.names):
            raise SpecificationError(f"There is no parameter {name!r}. {suggestion(str(name), fit.names)}")
        given = given.reindex(columns=fit.names).fillna(0)
    shape_error = SpecificationError(
        f"A matrix of restrictions needs one column for each of the {len(fit.names)} parameters: "
        f"{listing(fit.names)}. Text such as 'a = b' works too."
    )
    try:
        matrix = np.atleast_2d(np.asarray(given, dtype=float))
    except (TypeError, ValueError) as error:
        raise shape_error from error
    if matrix.ndim != 2 or matrix.shape[1] != len(fit.names) or not len(matrix):
        raise shape_error
    labels = tuple(_linear_label(row, fit.names) for row in matrix)
    at = functools.partial(_linear_values, matrix)
    return Quantities(labels, at(fit.values[None])[0], matrix, at, is_linear=True)


def _linear_values(matrix: Array, params: Array) -> Array:
    """A parameter at minus infinity leaves no trace where its weight is zero."""
    is_finite = np.isfinite(params).all(axis=0)
    values = params[:, is_finite] @ matrix[:, is_finite].T
    for j in np.flatnonzero(~is_finite):
        rows = matrix[:, j] != 0
        values[:, rows] += np.outer(params[:, j], matrix[rows, j])
    return values


def _linear_label(row: Array, names: tuple[str, ...]) -> str:
    terms = [
        f"{'-' if c < 0 else '+'} {f'{abs(c):g}*' * (abs(c) != 1)}{n}"
        for c, n in zip(row.tolist(), names, strict=True)
        if c
    ]
    return " ".join(terms).removeprefix("+ ") or "0"


def _from_function(fit: Estimates, function: Callable[[pd.Series], Any]) -> Quantities:
    name = getattr(function, "__name__", "f").replace("<lambda>", "f")
    names = pd.Index(fit.names)
    frozen = Frozen(function, probe_at(pd.Series(fit.values, names)))  # intervals call it later
    centre = _called(frozen, names, fit.values)
    at = functools.partial(_function_values, frozen, names, len(centre))
    unnamed = [name] if len(centre) == 1 else [f"{name}[{i}]" for i in range(len(centre))]
    labels = unnamed if isinstance(centre.index, pd.RangeIndex) else map(str, centre.index)
    return Quantities(tuple(labels), centre.to_numpy(), _jacobian(fit, at, fit.values, _steps(fit)), at)


def _called(function: Callable[[pd.Series], Any], names: pd.Index, params: Array) -> pd.Series:
    try:
        with np.errstate(all="ignore"):
            value = function(pd.Series(params, index=names))
    except KeyError as error:
        raise SpecificationError(f"There is no parameter {error}. {suggestion(str(error), names)}") from error
    return pd.Series(value if isinstance(value, pd.Series | Mapping) else np.ravel(value), dtype=float)


def _function_values(frozen: Frozen, names: pd.Index, size: int, params: Array) -> Array:
    """Outside its domain a function is NaN, also where Python's own arithmetic would raise."""
    function, values = frozen.current(), np.full((len(params), size), np.nan)
    for own, row in zip(values, params, strict=True):
        with contextlib.suppress(ArithmeticError, ValueError, TypeError):
            own[:] = _called(function, names, row)
    return values


def _steps(fit: Estimates) -> Array:
    """A small part of each free parameter's error, and less if collinearity inflates that, as years do."""
    inflation = []
    for part in fit.parts:
        basis = part.estimate.basis[~part.is_held]
        matrix = basis @ part.estimate.inverse_hessian @ basis.T
        scale = unit_scale(matrix)
        inflation.append(np.diag(np.linalg.pinv(matrix * np.outer(scale, scale), hermitian=True)))
    return 1e-2 * classical_errors(fit)[~fit.is_held] / np.sqrt(np.concatenate(inflation).clip(100))


def _jacobian(fit: Estimates, at: Callable[[Array], Array], point: Array, steps: Array) -> Array:
    """By fourth-order central differences."""
    free = ~fit.is_held
    moves = np.eye(len(free))[free] * steps[:, None]
    with np.errstate(invalid="ignore"):
        slopes = central_difference(lambda n: at(point + n * moves), steps[:, None])
    jacobian = np.zeros((slopes.shape[1], len(free)))
    jacobian[:, free] = slopes.T
    return jacobian


def classical_errors(fit: Estimates) -> Array:
    return np.concatenate([part.classical_se.to_numpy() for part in fit.parts])


def _checked(fit: Estimates, found: Quantities) -> Quantities:
    if fit.is_held.any():
        found = _with_bounds_given(fit, found)
    on_bound = np.broadcast_to(found.on_bound, found.values.shape)
    for j in np.flatnonzero(~on_bound):
        if not np.isfinite([found.values[j], *found.contrasts[j]]).all():
            raise SpecificationError(
                f"{found.labels[j]} is undefined at or beside the estimate. Write it another way."
            )
        if not found.contrasts[j].any():
            raise SpecificationError(
                f"{found.labels[j]} does not change with the parameters at the estimate. Remove it."
            )
    return replace(found, on_bound=on_bound)


def _with_bounds_given(fit: Estimates, found: Quantities) -> Quantities:
    """A fit adds nothing to the error of a quantity that uses only its parameters on a bound.

    A mean over many fits can spare a few. A difference of two cannot, so most of them must add something.
    """
    moved = np.where(np.isfinite(fit.values), fit.values + 0.5, -0.5)
    one_moved = np.where(np.eye(len(moved), dtype=bool)[fit.is_held], moved, fit.values)
    uses_held = np.zeros(found.contrasts.shape, dtype=bool)
    uses_held[:, fit.is_held] = (found.at(one_moved) != found.values).T

    is_defined = np.isfinite(found.values) | ~uses_held.any(axis=1)
    contrasts = np.where(is_defined[:, None] & ~fit.is_held, found.contrasts, 0.0)
    starts = np.cumsum([0, *(len(part.names) for part in fit.parts[:-1])])
    adds_error = np.logical_or.reduceat(contrasts != 0, starts, axis=1)
    adds_none = np.logical_or.reduceat(uses_held, starts, axis=1) & ~adds_error
    on_bound = uses_held.any(axis=1) & (adds_none.sum(axis=1) >= adds_error.sum(axis=1))
    held = tuple(fit.names[j] for j in np.flatnonzero(uses_held.any(axis=0)))
    return replace(found, contrasts=contrasts, held=held, on_bound=on_bound)
