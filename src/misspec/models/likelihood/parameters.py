"""A user's named parameters, with their shapes, starts and bounds."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from misspec.core.arrays import Array
from misspec.errors import LimitError, SpecificationError, listing, suggestion

MOST_PARAMETERS = 1000
"""The most that a user's likelihood may have. Each row's work grows with their square."""


@dataclass(frozen=True, eq=False)
class Parameter:
    """A scalar or array parameter that stays strictly between two bounds."""

    start: ArrayLike
    lower: ArrayLike = -math.inf
    upper: ArrayLike = math.inf


def positive(start: ArrayLike = 1.0) -> Parameter:
    """A parameter of a `Likelihood` that stays above zero.

    Parameters
    ----------
    start
        Where the search begins. An array makes an array parameter.

    Returns
    -------
    Parameter
        A value for the likelihood's `params`.

    Examples
    --------
    >>> import misspec as ms
    >>> from jax.scipy.stats import poisson
    >>> model = ms.Likelihood(lambda p, row: poisson.logpmf(row["mdvis"], p["rate"]), {"rate": ms.positive()})
    >>> print(round(ms.fit(model, "examples/randhie.csv").params["rate"], 2))
    2.86
    """
    return Parameter(start, lower=0.0)


def between(lower: ArrayLike, upper: ArrayLike, start: ArrayLike | None = None) -> Parameter:
    """A parameter of a `Likelihood` that stays between two bounds.

    Parameters
    ----------
    lower, upper
        The bounds, of which one may be infinite. Arrays make an array parameter.
    start
        Where the search begins, by default at the middle.

    Returns
    -------
    Parameter
        A value for the likelihood's `params`.

    Examples
    --------
    >>> import misspec as ms
    >>> from jax.scipy.stats import bernoulli
    >>> def loglik(p, row):
    ...     return bernoulli.logpmf(row["idp"], p["share"])
    >>> fit = ms.fit(ms.Likelihood(loglik, {"share": ms.between(0, 1)}), "examples/randhie.csv")
    >>> print(round(fit.params["share"], 2))
    0.26
    """
    return Parameter(np.add(lower, upper) / 2 if start is None else start, lower, upper)


@dataclass(frozen=True, eq=False)
class Parameters:
    """All the parameters as flat arrays, with a name such as "b[0]" for each entry."""

    shapes: Mapping[str, tuple[int, ...]]
    names: tuple[str, ...]
    start: Array
    lower: Array
    upper: Array

    @classmethod
    def from_user(cls, params: Mapping[str, Any]) -> Parameters:
        if not isinstance(params, Mapping) or not params:
            raise SpecificationError('params must map each name to a start value, as in {"mu": 0.0}.')
        given = {
            name: each if isinstance(each, Parameter) else Parameter(each) for name, each in params.items()
        }
        arrays = {name: _checked(name, parameter) for name, parameter in given.items()}
        shapes = {name: values.shape[1:] for name, values in arrays.items()}
        if (count := sum(map(math.prod, shapes.values()))) > MOST_PARAMETERS:
            raise LimitError(
                f"The likelihood has {count:,} parameters, and the limit is {MOST_PARAMETERS:,}."
            )
        names = tuple(
            entry for name in given for entry in _entry_names(name, shapes[name], given[name].start)
        )
        if repeated := [name for name, times in Counter(names).items() if times > 1]:
            raise SpecificationError(f"Two parameters would be named {listing(repeated)}. Rename one.")
        return cls(shapes, names, *np.concatenate([each.reshape(3, -1) for each in arrays.values()], axis=1))

    def entries(self, keys: Sequence[str]) -> tuple[str, ...]:
        """The names of these parameters, in their own order. An array stands for all its entries."""
        for key in keys:
            if key not in (*self.names, *self.shapes):
                raise SpecificationError(
                    f"There is no parameter {key!r} in params. {suggestion(str(key), self.names)}"
                )
        owners = (key for key, shape in self.shapes.items() for _ in range(math.prod(shape)))
        return tuple(
            name for name, key in zip(self.names, owners, strict=True) if name in keys or key in keys
        )

    def unpack(self, flat: Any) -> dict[str, Any]:
        """A flat NumPy or JAX vector as the dict that the user's function reads."""
        named, start = {}, 0
        for name, shape in self.shapes.items():
            named[name] = flat[start : (start := start + math.prod(shape))].reshape(shape)
        return named


def _entry_names(name: str, shape: tuple[int, ...], start: Any) -> list[str]:
    is_labelled = isinstance(start, pd.Series | pd.DataFrame) and start.shape == shape
    axes = start.axes if is_labelled else map(range, shape)
    return [f"{name}[{','.join(map(str, at))}]" if at else str(name) for at in itertools.product(*axes)]


def _checked(name: str, given: Parameter) -> Array:
    try:
        start, lower, upper = stacked = np.array(
            np.broadcast_arrays(given.start, given.lower, given.upper), float
        )
    except (TypeError, ValueError) as error:
        raise SpecificationError(
            f"Parameter {name!r} must be a number, an array, ms.positive(...) or ms.between(...)."
        ) from error
    if not start.size:
        raise SpecificationError(f"Parameter {name!r} is an empty array. Remove it.")
    if not (lower < upper).all():
        raise SpecificationError(f"The lower bound of parameter {name!r} must be below its upper bound.")
    if not ((lower < start) & (start < upper)).all():
        raise SpecificationError(
            f"The start of parameter {name!r} must be finite and strictly inside its bounds."
        )
    return stacked
