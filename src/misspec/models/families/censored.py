"""A response that is sometimes known only to lie beyond a limit."""

import math
import numbers
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtr

from misspec.core.arrays import Array
from misspec.errors import SpecificationError
from misspec.models.families.columns import ColumnRule
from misspec.models.families.continuous import (
    GAUSSIAN,
    gaussian_cdf,
    gaussian_sf,
    guess_log_sigma,
)
from misspec.models.families.family import Family, Traits
from misspec.models.families.jets import where
from misspec.models.families.special import LOG_ROOT_2PI, exp, log_normal_cdf

__all__ = ["TOBIT"]
OPTIONS = {
    "left": "The limit at which the response is censored from below: a number, or a column.",
    "right": "The limit at which the response is censored from above: a number, or a column.",
}

ALL_CENSORED = "Look for a group whose rows are all censored, and remove its term or merge it with another."
"""The advice where there is no maximum."""
NO_LIMITS: dict[str, float | str] = {"left": -math.inf, "right": math.inf}

type Limit = float | str | None
"""One number for all rows, or a column or expression."""


@dataclass(frozen=True, eq=False)
class Limits:
    """The `censoring` of a response that is recorded as a known limit whenever it passes one."""

    sides: Mapping[str, float | str]
    """Each of "left" and "right" that has a limit, with its number or column."""

    def ends(self, by_row: Mapping[str, Array]) -> tuple[Any, Any]:
        ends = {**NO_LIMITS, **self.sides, **by_row}
        return ends["left"], ends["right"]

    def __call__(self, y: Array, **by_row: Array) -> Array:
        low, high = self.ends(by_row)
        return (y >= high) * 1.0 - (y <= low)


def _limits(left: Limit, right: Limit) -> dict[str, float | str]:
    """Each side that has one, with its number or column. If neither is given, left is 0."""
    limits: dict[str, float | str] = {}
    for side, limit in (("left", left), ("right", right)):
        if isinstance(limit, numbers.Real):
            limits[side] = float(str(limit))  # in single precision, a limit is the decimal that was typed
        elif isinstance(limit, str):
            limits[side] = limit
        elif limit is not None:
            raise SpecificationError(
                f"{side} must be one number or the name of a column. Add it to the data."
            )
    return limits or {"left": 0.0}


def tobit(left: Limit = None, right: Limit = None) -> Family:
    """A gaussian response, recorded as the limit whenever it passes one."""
    given = NO_LIMITS | _limits(left, right)
    limits = {side: at for side, at in given.items() if at != NO_LIMITS[side]}
    columns = tuple(side for side, at in limits.items() if isinstance(at, str))
    shown = {side: str(at) if side in columns else f"{at:.15g}" for side, at in given.items()}

    censoring = Limits(limits)
    ends = censoring.ends
    if not columns and not operator.lt(*ends({})):
        raise SpecificationError(f"left must be below right, but they are {' and '.join(shown.values())}.")

    def valid(y: Array, **by_row: Array) -> Array:
        low, high = ends(by_row)
        return (y >= low) & (y <= high) & (low < high)

    def logpdf(y: Array, mean: Any, log_sigma: Any, **by_row: Array) -> Any:
        side, z = censoring(y, **by_row), (y - mean) * exp(-log_sigma)
        return where(side == 0, -0.5 * z * z - LOG_ROOT_2PI - log_sigma, log_normal_cdf(-side * z))

    def simulate(rng: np.random.Generator, mean: Array, log_sigma: Array, **by_row: Array) -> Array:
        return np.clip(rng.normal(mean, np.exp(log_sigma)), *ends(by_row))

    def expected(mean: Array, log_sigma: Array, **by_row: Array) -> Array:
        (low, high), sigma = ends(by_row), np.exp(log_sigma)
        return np.clip(mean, low, high) + sigma * (
            _overshoot(low, mean, sigma) - _overshoot(high, mean, sigma)
        )

    def cdf(y: Array, mean: Array, log_sigma: Array, **by_row: Array) -> Array:
        low, high = ends(by_row)
        return np.select([y < low, y < high], [0.0, gaussian_cdf(y, mean, log_sigma)], 1.0)

    def sf(y: Array, mean: Array, log_sigma: Array, **by_row: Array) -> Array:
        low, high = ends(by_row)
        return np.select([y < low, y < high], [1.0, gaussian_sf(y, mean, log_sigma)], 0.0)

    places = " and ".join(f"{side} at {shown[side]}" for side in limits) or "nowhere"
    return Family(
        "tobit",
        logpdf,
        auxiliary=GAUSSIAN.auxiliary,
        columns=dict.fromkeys(columns, ColumnRule(label="limit is")),
        simulate=simulate,
        mean=expected,
        cdf=cdf,
        sf=sf,
        guess=lambda y, **by_row: [y],
        guess_auxiliary=lambda y, mean, **by_row: guess_log_sigma(y, mean),
        censoring=censoring,
        valid=valid,
        support=f"from left = {shown['left']} to right = {shown['right']}, with censored values recorded as "
        "the limit",
        traits=Traits(
            summary="Mean eta before censoring at known limits",
            note=f"Censored {places}. Coefficients are for the uncensored response.",
            advice=ALL_CENSORED,
            build=tobit,
        ),
    )


def _overshoot(limit: Array | float, mean: Array, sigma: Array) -> Array:
    """How far a normal variable is expected to pass a limit, going away from its mean, in units of sigma."""
    distance = np.minimum(np.abs(limit - mean) / sigma, 40)
    return np.exp(-0.5 * distance**2 - LOG_ROOT_2PI) - distance * ndtr(-distance)


TOBIT = tobit()
