"""Undo a transformed response such as log(y + 1), and give the Jacobian that makes its density one of y."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from misspec.core.arrays import Array
from misspec.errors import SpecificationError
from misspec.formula.expression import Call, Constant, Lookup, Node
from misspec.formula.parser import parse_expression

Step = Callable[[Array], tuple[Array, Array | float]]
"""From z = f(x), gives x and log |f'(x)|."""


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
    try:
        return Transform(_steps(parse_expression("response", expression, [variable]).node))
    except SpecificationError, ValueError, TypeError, KeyError, ArithmeticError:
        return None


def _steps(node: Node) -> tuple[Step, ...]:
    if isinstance(node, Lookup):
        return ()
    if isinstance(node, Call) and not node.keywords:
        match node.numpy_name, node.args:
            case function, [inner]:
                return (*_FUNCTIONS[function], *_steps(inner))
            case "np.divide", [inner, Call("np.subtract", (Constant("1" | "1.0"), again))] if again == inner:
                return (_odds, *_steps(inner))
            case function, [inner, Constant() as constant]:
                return (*_THEN_CONSTANT[function](float(constant.value)), *_steps(inner))
            case function, [Constant() as constant, inner]:
                return (*_CONSTANT_FIRST[function](float(constant.value)), *_steps(inner))
    raise ValueError(node)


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


# The steps that undo each function of the response alone.
_FUNCTIONS: dict[str, tuple[Step, ...]] = {
    "I": (),
    "np.negative": (_affine(-1),),
    "np.log": (_log,),
    "np.log2": (_affine(1 / math.log(2)), _log),
    "np.log10": (_affine(1 / math.log(10)), _log),
    "np.log1p": (lambda z: (np.expm1(z), -z),),
    "np.exp": (_exp,),
    "np.sqrt": (_power(1 / 2),),
    "np.cbrt": (_power(1 / 3),),
    "np.arcsinh": (lambda z: (np.sinh(z), -np.log(np.cosh(z))),),
}
# Those for the response and then a constant, as in y - 1.
_THEN_CONSTANT: dict[str, Callable[[float], tuple[Step, ...]]] = {
    "np.add": lambda c: (_affine(1, c),),
    "np.subtract": lambda c: (_affine(1, -c),),
    "np.multiply": lambda c: (_affine(c),),
    "np.divide": lambda c: (_affine(1 / c),),
    "np.power": lambda c: (_power(c),),
}
# Those for a constant and then the response, as in 1 - y.
_CONSTANT_FIRST: dict[str, Callable[[float], tuple[Step, ...]]] = {
    "np.add": _THEN_CONSTANT["np.add"],
    "np.subtract": lambda c: (_affine(-1, c),),
    "np.multiply": _THEN_CONSTANT["np.multiply"],
    "np.divide": lambda c: (_affine(c), _power(-1)),
}
