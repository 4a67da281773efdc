"""An expression as a postfix program, which gives its value and gradient without recursion."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from misspec.core.arrays import Array


class _Operation(NamedTuple):
    function: np.ufunc
    partials: Callable[..., tuple[Any, ...]]  # of the result, then the arguments


FUNCTIONS = {
    "exp": _Operation(np.exp, lambda y, x: (y,)),
    "log": _Operation(np.log, lambda y, x: (1 / x,)),
    "sqrt": _Operation(np.sqrt, lambda y, x: (0.5 / y,)),
    "expit": _Operation(special.expit, lambda y, x: (y * special.expit(-x),)),
    "logit": _Operation(special.logit, lambda y, x: (1 / (x * (1 - x)),)),
}
"""Those that a hypothesis can call."""
OPERATIONS = FUNCTIONS | {
    "negate": _Operation(np.negative, lambda y, x: (-1,)),
    "+": _Operation(np.add, lambda y, a, b: (1, 1)),
    "-": _Operation(np.subtract, lambda y, a, b: (1, -1)),
    "*": _Operation(np.multiply, lambda y, a, b: (b, a)),
    "/": _Operation(np.divide, lambda y, a, b: (1 / b, -y / b)),
    "^": _Operation(np.power, lambda y, a, b: (b * a ** (b - 1), special.xlogy(y, a))),
}
"""The functions and the operators."""

# A step of a program: a parameter's position, a constant, or a key of OPERATIONS.
Step = int | np.float64 | str


@dataclass(frozen=True)
class Expression:
    """A smooth function of the parameters. As a restriction, it says that the function is 0.

    Outside the function's domain, as for the log of a negative estimate, results are NaN or infinite.
    """

    text: str
    is_linear: bool
    _program: tuple[Step, ...] = field(repr=False)

    def value(self, params: ArrayLike) -> Array:
        """The value at parameters of shape (..., k), with shape (...)."""
        return self._run(np.asarray(params, float))

    @np.errstate(all="ignore")
    def gradient(self, params: ArrayLike) -> Array:
        """The exact gradient, by the chain rule from the result back, in the shape of `params`."""
        params = np.asarray(params, float)
        partials: list[tuple[Any, ...]] = []
        self._run(params, partials)
        gradient, pending = np.zeros(params.shape), [1.0]
        for step in reversed(self._program):
            derivative = pending.pop()
            if isinstance(step, str):
                pending += [derivative * partial for partial in partials.pop()]
            elif isinstance(step, int):
                gradient[..., step] += derivative
        return gradient

    @np.errstate(all="ignore")
    def _run(self, params: Array, partials: list[tuple[Any, ...]] | None = None) -> Array:
        stack: list[Any] = []
        for step in self._program:
            if isinstance(step, str):
                operation = OPERATIONS[step]
                arguments = [stack.pop() for _ in range(operation.function.nin)][::-1]
                stack.append(operation.function(*arguments))
                if partials is not None:
                    partials.append(operation.partials(stack[-1], *arguments))
            else:
                stack.append(params[..., step].copy()[()] if isinstance(step, int) else step)
        return stack.pop()
