"""Exact derivatives of an expression in one column, by the chain rule on its tree.

The derivative is taken from each side. At a kink the slope is the mean of the two, and at a jump it is NaN.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import xlogy

from misspec.core.arrays import Array
from misspec.core.tolerances import LEAST_JUMP
from misspec.formula.dates import as_days
from misspec.formula.evaluation import (
    COMPARISONS,
    LOGICAL,
    Category,
    State,
    apply,
    as_numbers,
    explained,
    value_of,
)
from misspec.formula.expression import Call, Constant, Factor, Lookup, Node, columns_in
from misspec.io.table import Columns


class Dual(NamedTuple):
    """A value as the column moves off to one side, and its rate of change."""

    value: Any
    slope: Any = 0.0

    @property
    def nudged(self) -> Any:
        """The next number on that side, which settles ties."""
        if np.ndim(self.slope) == 0 or not np.any(self.slope):
            return self.value
        towards = np.where(self.slope == 0, self.value, np.copysign(np.inf, self.slope))
        return np.nextafter(self.value, towards)


def product(u: Dual, v: Dual) -> Dual:
    """Where one factor passes smoothly through zero, the other's slope does not matter, even if infinite."""

    def share(moving: Dual, held: Dual) -> Any:
        return np.where((held.value == 0) & np.isfinite(held.slope), 0.0, moving.slope * held.value)

    with np.errstate(all="ignore"):
        return Dual(u.value * v.value, share(u, v) + share(v, u))


def _smooth(*partials: Callable[..., Any]) -> Callable[..., Any]:
    """The rule for a function with these partial derivatives, one for each argument."""

    def rule(*args: Dual) -> Any:
        values = [np.asarray(arg.value, dtype=float) for arg in args]
        moving = [
            (partial, arg.slope) for partial, arg in zip(partials, args, strict=True) if np.any(arg.slope)
        ]
        return sum(np.where(slope == 0, 0.0, partial(*values) * slope) for partial, slope in moving)

    return rule


def _larger(u: Dual, v: Dual) -> Dual:
    chosen = np.where(u.value > v.value, u.slope, v.slope)
    return Dual(
        np.maximum(u.value, v.value), np.where(u.value == v.value, np.maximum(u.slope, v.slope), chosen)
    )


def _negative(u: Dual) -> Dual:
    return Dual(-1.0 * u.value, -u.slope)


def _smaller(u: Dual, v: Dual) -> Dual:
    return _negative(_larger(_negative(u), _negative(v)))


def _clip(u: Dual, *bounds: Dual, **named: Dual) -> Any:
    given = dict(zip(("lower", "upper"), bounds, strict=False)) | named
    for name, bound in given.items():
        if bound.value is not None:
            u = _larger(u, bound) if name in ("lower", "min", "a_min") else _smaller(u, bound)
    return u.slope


def _interpolated(u: Dual, xp: Dual, fp: Dual) -> Any:
    gradients = np.pad(np.diff(fp.value) / np.diff(xp.value), 1)
    return gradients[np.searchsorted(xp.value, u.nudged)] * u.slope


def _selected(conditions: Dual, choices: Dual, default: Dual | None = None) -> Any:
    slopes = choices.slope if isinstance(choices.slope, list) else [0.0] * len(choices.value)
    return np.select(conditions.value, slopes, 0.0 if default is None else default.slope)


_DERIVATIVES: dict[str, Callable[[Array], Any]] = {
    "np.negative": lambda x: -1.0,
    "np.square": lambda x: 2 * x,
    "np.reciprocal": lambda x: -1 / x**2,
    "np.sqrt": lambda x: 0.5 / np.sqrt(x),
    "np.cbrt": lambda x: 1 / (3 * np.cbrt(x) ** 2),
    **dict.fromkeys(("np.exp", "np.expm1"), np.exp),
    "np.exp2": lambda x: np.log(2) * np.exp2(x),
    "np.log": lambda x: 1 / x,
    "np.log1p": lambda x: 1 / (1 + x),
    "np.log2": lambda x: 1 / (x * np.log(2)),
    "np.log10": lambda x: 1 / (x * np.log(10)),
    "np.sin": np.cos,
    "np.cos": lambda x: -np.sin(x),
    "np.tan": lambda x: 1 / np.cos(x) ** 2,
    "np.arcsin": lambda x: 1 / np.sqrt(1 - x**2),
    "np.arccos": lambda x: -1 / np.sqrt(1 - x**2),
    "np.arctan": lambda x: 1 / (1 + x**2),
    "np.sinh": np.cosh,
    "np.cosh": np.sinh,
    "np.tanh": lambda x: 1 / np.cosh(x) ** 2,
    "np.arcsinh": lambda x: 1 / np.hypot(x, 1),
    "np.arccosh": lambda x: 1 / np.sqrt(x**2 - 1),
    "np.arctanh": lambda x: 1 / (1 - x**2),
    **dict.fromkeys(("np.radians", "np.deg2rad"), lambda x: np.pi / 180),
    **dict.fromkeys(("np.degrees", "np.rad2deg"), lambda x: 180 / np.pi),
}
"""Of the smooth functions of one number."""

_CONTINUOUS: dict[str, Callable[..., Any]] = {
    **{name: _smooth(derivative) for name, derivative in _DERIVATIVES.items()},
    **dict.fromkeys(("I", "np.positive", "np.asarray", "np.array", "np.float64"), lambda u: u.slope),
    "[]": lambda *items: [item.slope for item in items],
    ".__getitem__": lambda u, index: u.slope[index.value],
    "np.add": lambda u, v: u.slope + v.slope,
    "np.subtract": lambda u, v: u.slope - v.slope,
    "np.multiply": lambda u, v: product(u, v).slope,
    "np.divide": _smooth(lambda a, b: 1 / b, lambda a, b: -a / b / b),
    **dict.fromkeys(
        ("np.power", "np.float_power", ".pow"),
        _smooth(lambda a, b: np.where(b == 0, 0.0, b * a ** (b - 1)), lambda a, b: xlogy(a**b, a)),
    ),
    "np.hypot": _smooth(lambda a, b: a / np.hypot(a, b), lambda a, b: b / np.hypot(a, b)),
    "np.arctan2": _smooth(lambda a, b: b / (a**2 + b**2), lambda a, b: -a / (a**2 + b**2)),
    "np.logaddexp": _smooth(lambda a, b: 1 / (1 + np.exp(b - a)), lambda a, b: 1 / (1 + np.exp(a - b))),
    **dict.fromkeys(("np.absolute", "np.fabs", ".abs"), lambda u: _larger(u, _negative(u)).slope),
    **dict.fromkeys(("np.maximum", "np.fmax"), lambda u, v: _larger(u, v).slope),
    **dict.fromkeys(("np.minimum", "np.fmin"), lambda u, v: _smaller(u, v).slope),
    **dict.fromkeys(("np.clip", ".clip"), _clip),
    "np.interp": _interpolated,
    "np.select": _selected,
    "np.where": lambda condition, u, v: np.where(condition.value, u.slope, v.slope),
    ".where": lambda u, cond, other: np.where(cond.value, u.slope, other.slope),
    ".mask": lambda u, cond, other: np.where(cond.value, other.slope, u.slope),
}
"""From the arguments of each function that adds no jump of its own, the slope of its result."""

_STEPS = (
    *(*COMPARISONS, *LOGICAL, "np.logical_and", "np.logical_or", "np.logical_not", "np.logical_xor"),
    *("np.floor", "np.ceil", "np.trunc", "np.rint", "np.round", "np.around", "np.sign", "np.floor_divide"),
    *("np.heaviside", "np.digitize", "np.isin", ".isin", ".between", ".round", ".astype", "C"),
)
"""The functions that are flat between their jumps."""

_WITH_JUMPS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_STEPS, lambda *args, **keywords: 0.0),
    "np.remainder": lambda u, v: u.slope - np.floor_divide(u.nudged, v.nudged) * v.slope,
}
"""The same for the functions that jump."""


def may_jump(node: Node, name: str, state: State) -> bool:
    """Whether the column passes through a step, or through a function whose slope is not known."""
    if not isinstance(node := _without_cast(node), Call) or name not in columns_in(node):
        return False
    if node in state:
        return state[node].has_jumps or may_jump(node.args[0], name, state)
    return node.numpy_name not in _CONTINUOUS or any(may_jump(each, name, state) for each in node.arguments)


def slope_of(factor: Factor, name: str, columns: Columns, state: State) -> Array:
    """The derivative in the column `name`, shaped like the factor's values. It is NaN where there is none."""
    if isinstance(factor.node, Lookup):
        return np.ones(columns[name].shape)
    x = as_numbers(columns[name])
    with explained(factor, columns):
        left, right = (
            _dual(factor.node, name, Dual(x, np.full(x.shape, side)), columns, state) for side in (-1.0, 1.0)
        )
        before, after = (
            np.asarray(d.value.data if isinstance(d.value, Category) else d.value) for d in (left, right)
        )
        if before.dtype.kind != "f":
            return np.where(before == after, (right.slope - left.slope) / 2, np.nan)
        # At the end of a term's domain there is only one side.
        slope = np.select(
            [np.isnan(before), np.isnan(after)], [right.slope, -left.slope], (right.slope - left.slope) / 2
        )
        if not may_jump(factor.node, name, state):
            return np.broadcast_to(slope, before.shape)
        rounding = LEAST_JUMP * (np.abs(before) + np.abs(after) + np.abs(slope.T * x.T).T)
        return np.where(np.abs(after - before) > rounding + LEAST_JUMP**2, np.nan, slope)


def _dual(node: Node, name: str, seed: Dual, columns: Columns, state: State) -> Dual:
    if name not in columns_in(node := _without_cast(node)):
        value = value_of(node, columns, state)
        if (days := as_days(value)) is not None:
            return Dual(days)
        return Dual(np.asarray(value) if hasattr(value, "to_numpy") and value.dtype.kind != "O" else value)
    if not isinstance(node, Call):
        return seed
    inner = functools.partial(_dual, name=name, seed=seed, columns=columns, state=state)
    if node in state:
        argument = inner(node.args[0])
        x = as_numbers(argument.nudged)
        return Dual(state[node](x), (state[node](x, 1).T * np.transpose(argument.slope)).T)

    args, keywords = [*map(inner, node.args)], {key: inner(each) for key, each in node.keywords}
    rule = _CONTINUOUS.get(node.numpy_name) or _WITH_JUMPS.get(node.numpy_name)

    def limit(argument: Dual) -> Any:
        return argument.nudged if node.numpy_name in _WITH_JUMPS else argument.value

    value = apply(node, [*map(limit, args)], {key: limit(each) for key, each in keywords.items()})
    value = np.asarray(value) if hasattr(value, "to_numpy") else value
    return Dual(value, np.full(len(seed.value), np.nan) if rule is None else rule(*args, **keywords))


def _without_cast(node: Node) -> Node:
    match node:
        case Call(".astype", (inner, Constant("float" | "np.float64" | "'float'" | "'float64'"))):
            return Call("np.float64", (inner,))
    return node
