"""Undo a transformed response such as log(y + 1), and give the Jacobian that makes its density one of y."""

import ast
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from misspec.arrays import Array
from misspec.data.formula import PARSING

Step = Callable[[Array], tuple[Array, Array | float]]
"""From z = f(x), gives x and log |f'(x)|."""

_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
}


@dataclass(frozen=True, eq=False)
class Transform:
    steps: tuple[Step, ...] = ()
    """The outermost function first."""

    def undo(self, values: Array) -> tuple[Array, Array]:
        """The original values, and the logarithm of the transform's slope at each."""
        log_slope = np.zeros(len(values))
        for step in self.steps:
            values, own = step(values)
            log_slope += own
        return values, log_slope


def parse_transform(expression: str, variable: str) -> Transform | None:
    """None unless the expression is a chain of logarithms, powers and arithmetic with constants."""
    if expression == variable:
        return Transform()
    try:
        with PARSING:
            return Transform(_steps(ast.parse(expression.replace(f"`{variable}`", "y"), mode="eval").body))
    except (SyntaxError, ValueError, KeyError, ArithmeticError):
        return None


def _steps(node: ast.expr) -> tuple[Step, ...]:
    match node:
        case ast.Name():
            return ()
        case ast.Call(func=ast.Name("I"), args=[inner], keywords=[]):
            return _steps(inner)
        case ast.Call(func=ast.Name(name) | ast.Attribute(ast.Name("np"), name), args=[inner], keywords=[]):
            return (*_FUNCTIONS[name], *_steps(inner))
        case ast.UnaryOp(ast.USub(), inner):
            return (_affine(-1), *_steps(inner))
        case ast.BinOp(inner, ast.Div(), ast.BinOp(ast.Constant(1), ast.Sub(), again)) if _same(inner, again):
            return (_odds, *_steps(inner))
        case ast.BinOp(inner, op, right) if (c := _constant(right)) is not None:
            return (*_THEN_CONSTANT[type(op)](c), *_steps(inner))
        case ast.BinOp(left, op, inner) if (c := _constant(left)) is not None:
            return (*_CONSTANT_FIRST[type(op)](c), *_steps(inner))
    raise ValueError(node)


def _same(one: ast.expr, other: ast.expr) -> bool:
    return ast.dump(one) == ast.dump(other)


def _constant(node: ast.expr) -> float | None:
    match node:
        case ast.Constant(int(value) | float(value)):
            return float(value)
        case ast.UnaryOp(ast.USub(), inner) if (c := _constant(inner)) is not None:
            return -c
        case ast.BinOp(left, op, right) if None not in (both := (_constant(left), _constant(right))):
            return float(_ARITHMETIC[type(op)](*both))
    return None


def _affine(slope: float, shift: float = 0.0) -> Step:
    log_slope = math.log(abs(slope))
    return lambda z: ((z - shift) / slope, log_slope)


def _power(exponent: float) -> Step:
    log_exponent = math.log(abs(exponent))

    def step(z: Array) -> tuple[Array, Array]:
        size = np.abs(z) ** (1 / exponent)
        return np.copysign(size, z), log_exponent + (exponent - 1) * np.log(size)

    return step


def _log(z: Array) -> tuple[Array, Array]:
    return np.exp(z), -z


def _odds(z: Array) -> tuple[Array, Array]:
    return z / (1 + z), 2 * np.log(np.abs(1 + z))


def _exp(z: Array) -> tuple[Array, Array]:
    return (x := np.log(z)), x


_FUNCTIONS: dict[str, tuple[Step, ...]] = {
    "log": (_log,),
    "log2": (_affine(1 / math.log(2)), _log),
    "log10": (_affine(1 / math.log(10)), _log),
    "log1p": (lambda z: (np.expm1(z), -z),),
    "exp": (_exp,),
    "sqrt": (_power(1 / 2),),
    "cbrt": (_power(1 / 3),),
    "arcsinh": (lambda z: (np.sinh(z), -np.log(np.cosh(z))),),
}
_THEN_CONSTANT: dict[type, Callable[[float], tuple[Step, ...]]] = {
    ast.Add: lambda c: (_affine(1, c),),
    ast.Sub: lambda c: (_affine(1, -c),),
    ast.Mult: lambda c: (_affine(c),),
    ast.Div: lambda c: (_affine(1 / c),),
    ast.Pow: lambda c: (_power(c),),
}
_CONSTANT_FIRST: dict[type, Callable[[float], tuple[Step, ...]]] = {
    ast.Add: _THEN_CONSTANT[ast.Add],
    ast.Sub: lambda c: (_affine(-1, c),),
    ast.Mult: _THEN_CONSTANT[ast.Mult],
    ast.Div: lambda c: (_affine(c), _power(-1)),
}
