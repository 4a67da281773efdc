"""Functions of the parameters, given as text, a matrix or a callable, with their gradients."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.arrays import Array
from misspec.errors import SpecificationError, listing, suggestion
from misspec.inference.estimates import Estimates, require_estimates
from misspec.inference.expressions.parsing import parse_expression, parse_hypothesis
from misspec.inference.expressions.program import Expression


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


def restrictions(fit: Estimates, hypothesis: Any, values: Any = None) -> Quantities:
    """Quantities that are all zero under the hypothesis."""
    require_estimates(fit)
    if texts := _texts(hypothesis):
        if values is not None:
            raise SpecificationError("Write the values into the text of the hypothesis, as in 'a = 1'.")
        return _checked(
            _from_expressions(fit, [e for text in texts for e in parse_hypothesis(text, fit.names)])
        )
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
    return _checked(
        replace(found, labels=labels, values=found.values - target, at=lambda p: found.at(p) - target)
    )


def quantities(fit: Estimates, given: Any) -> Quantities:
    """From text such as "a / b", a list or dict of such texts, a matrix, or a function of `params`."""
    require_estimates(fit)
    if isinstance(given, Mapping) and _texts(list(given.values())):
        return replace(quantities(fit, list(given.values())), labels=tuple(map(str, given)))
    if texts := _texts(given):
        return _checked(_from_expressions(fit, [parse_expression(text, fit.names) for text in texts]))
    return _checked(_from_function(fit, given) if callable(given) else _from_matrix(fit, given))


def parameters(fit: Estimates) -> Quantities:
    """The parameters themselves."""
    return Quantities(fit.names, fit.values, np.eye(len(fit.names)), np.asarray, is_linear=True)


def gradients(fit: Estimates, found: Quantities, params: Array) -> Array:
    """The gradients at each row of `params`: shape (R, m, k), or (1, m, k) if they are all the same."""
    if found.is_linear:
        return found.contrasts[None]
    return np.array([_jacobian(fit, found.at, point) for point in params])


def _texts(given: Any) -> list[str]:
    if isinstance(given, str):
        return [given]
    return (
        list(given)
        if isinstance(given, list | tuple) and all(isinstance(text, str) for text in given)
        else []
    )


def _from_expressions(fit: Estimates, expressions: list[Expression]) -> Quantities:
    def at(params: Array) -> Array:
        return np.stack([expression.value(params) for expression in expressions], axis=-1)

    contrasts = np.array([expression.gradient(fit.values) for expression in expressions])
    labels = tuple(expression.text for expression in expressions)
    return Quantities(labels, at(fit.values), contrasts, at, all(e.is_linear for e in expressions))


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
    return Quantities(labels, matrix @ fit.values, matrix, lambda params: params @ matrix.T, True)


def _linear_label(row: Array, names: tuple[str, ...]) -> str:
    terms = [
        f"{'-' if c < 0 else '+'} {f'{abs(c):g}*' * (abs(c) != 1)}{n}"
        for c, n in zip(row.tolist(), names, strict=True)
        if c
    ]
    return " ".join(terms).removeprefix("+ ") or "0"


def _from_function(fit: Estimates, function: Callable[[pd.Series], Any]) -> Quantities:
    index = pd.Index(fit.names)

    def call(params: Array) -> pd.Series:
        try:
            with np.errstate(all="ignore"):
                value = function(pd.Series(params, index=index))
        except KeyError as error:
            raise SpecificationError(
                f"There is no parameter {error}. {suggestion(str(error), fit.names)}"
            ) from error
        return pd.Series(value if isinstance(value, pd.Series | Mapping) else np.ravel(value), dtype=float)

    def at(params: Array) -> Array:
        return np.array([call(row).to_numpy() for row in params])

    centre = call(fit.values)
    name = getattr(function, "__name__", "f").replace("<lambda>", "f")
    unnamed = [name] if len(centre) == 1 else [f"{name}[{i}]" for i in range(len(centre))]
    labels = unnamed if isinstance(centre.index, pd.RangeIndex) else map(str, centre.index)
    return Quantities(tuple(labels), centre.to_numpy(), _jacobian(fit, at, fit.values), at)


def _jacobian(fit: Estimates, at: Callable[[Array], Array], point: Array) -> Array:
    """Fourth-order central differences, in steps of a small part of each standard error."""
    steps = 1e-3 * np.concatenate([part.classical_se.to_numpy() for part in fit.parts])
    near, far = (at(point + np.diag(m * steps)) - at(point - np.diag(m * steps)) for m in (1, 2))
    return ((8 * near - far) / (12 * steps[:, None])).T


def _checked(found: Quantities) -> Quantities:
    for label, value, row in zip(found.labels, found.values, found.contrasts, strict=True):
        if not np.isfinite([value, *row]).all():
            raise SpecificationError(f"{label} is undefined at or beside the estimate. Write it another way.")
        if not row.any():
            raise SpecificationError(
                f"{label} does not change with the parameters at the estimate. Remove it."
            )
    return found
