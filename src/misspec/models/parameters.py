"""A user's named parameters, with their shapes, starts and bounds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from misspec.arrays import Array
from misspec.errors import SpecificationError

Layout = tuple[tuple[str, tuple[int, ...]], ...]
"""Each parameter's name and shape, in order."""


@dataclass(frozen=True, eq=False)
class Parameter:
    """A scalar or array parameter that stays strictly between two bounds."""

    start: ArrayLike
    lower: ArrayLike = -math.inf
    upper: ArrayLike = math.inf


def positive(start: ArrayLike = 1.0) -> Parameter:
    """A parameter above zero. An array start makes an array parameter."""
    return Parameter(start, lower=0.0)


def between(lower: ArrayLike, upper: ArrayLike, start: ArrayLike | None = None) -> Parameter:
    """A parameter between two bounds, which starts at their middle by default."""
    return Parameter(np.add(lower, upper) / 2 if start is None else start, lower, upper)


@dataclass(frozen=True, eq=False)
class Parameters:
    """All the parameters as flat arrays, with a name such as "b[0]" for each entry."""

    layout: Layout
    names: tuple[str, ...]
    start: Array
    lower: Array
    upper: Array

    @classmethod
    def from_user(cls, params: Mapping[str, Any]) -> "Parameters":
        if not isinstance(params, Mapping) or not params:
            raise SpecificationError('params must map each name to a start value, as in {"mu": 0.0}.')
        arrays = {name: _checked(name, value) for name, value in params.items()}
        layout = tuple((name, values.shape[1:]) for name, values in arrays.items())
        names = tuple(
            f"{name}[{','.join(map(str, index))}]" if shape else str(name)
            for name, shape in layout
            for index in np.ndindex(shape)
        )
        return cls(
            layout, names, *np.concatenate([values.reshape(3, -1) for values in arrays.values()], axis=1)
        )


def unpack(layout: Layout, flat: Any) -> dict[str, Any]:
    """A flat NumPy or JAX vector as the dict that the user's function reads."""
    named, start = {}, 0
    for name, shape in layout:
        named[name] = flat[start : (start := start + math.prod(shape))].reshape(shape)
    return named


def _checked(name: str, value: Any) -> Array:
    given = value if isinstance(value, Parameter) else Parameter(value)
    try:
        start, lower, upper = stacked = np.array(
            np.broadcast_arrays(given.start, given.lower, given.upper), float
        )
    except (TypeError, ValueError) as error:
        raise SpecificationError(
            f"Parameter {name!r} must be a number, an array, ms.positive(...) or ms.between(...)."
        ) from error
    if not ((lower < start) & (start < upper)).all():
        raise SpecificationError(
            f"The start of parameter {name!r} must be finite and strictly inside its bounds."
        )
    return stacked
