"""A response that is sometimes known only to lie beyond a limit."""

import math
import numbers
from typing import Any

import numpy as np
from scipy.special import ndtr

from misspec.core.arrays import Array
from misspec.errors import SpecificationError
from misspec.models.families.continuous import GAUSSIAN, NORMAL_FAULTS, gaussian_cdf
from misspec.models.families.family import Family, Traits
from misspec.models.families.jets import where
from misspec.models.families.special import LOG_ROOT_2PI, exp, log_normal_cdf

__all__ = ["TOBIT"]

ALL_CENSORED = "Look for a group whose rows are all censored, and remove its term or merge it with another."
"""The advice where there is no maximum."""


def _limits(left: float | None, right: float | None) -> tuple[float, float]:
    """If neither is given, left is 0."""
    for name, limit in (("left", left), ("right", right)):
        if limit is not None and not isinstance(limit, numbers.Real):
            raise SpecificationError(f"{name} must be one number, the same for all rows.")
    low = (0.0 if right is None else -math.inf) if left is None else left
    high = math.inf if right is None else right
    return float(str(low)), float(str(high))  # in single precision, a limit is the decimal that was typed


def tobit(left: float | None = None, right: float | None = None) -> Family:
    """A gaussian response, recorded as the limit whenever it passes one."""
    low, high = _limits(left, right)
    if not low < high:
        raise SpecificationError(f"left must be below right, but they are {low:g} and {high:g}.")

    def censoring(y: Array) -> Array:
        return (y >= high) * 1.0 - (y <= low)

    def logpdf(y: Array, mean: Any, log_sigma: Any) -> Any:
        side, z = censoring(y), (y - mean) * exp(-log_sigma)
        return where(side == 0, -0.5 * z * z - LOG_ROOT_2PI - log_sigma, log_normal_cdf(-side * z))

    def simulate(rng: np.random.Generator, mean: Array, log_sigma: Array) -> Array:
        return np.clip(rng.normal(mean, np.exp(log_sigma)), low, high)

    def expected(mean: Array, log_sigma: Array) -> Array:
        sigma = np.exp(log_sigma)
        return np.clip(mean, low, high) + sigma * (
            _overshoot(low, mean, sigma) - _overshoot(high, mean, sigma)
        )

    def cdf(y: Array, mean: Array, log_sigma: Array) -> Array:
        return np.select([y < low, y < high], [0.0, gaussian_cdf(y, mean, log_sigma)], 1.0)

    limits = {side: at for side, at in (("left", low), ("right", high)) if math.isfinite(at)}
    places = " and ".join(f"{side} at {at:.15g}" for side, at in limits.items()) or "nowhere"
    return Family(
        "tobit",
        logpdf,
        auxiliary=GAUSSIAN.auxiliary,
        simulate=simulate,
        mean=expected,
        cdf=cdf,
        guess=GAUSSIAN.guess,
        guess_auxiliary=GAUSSIAN.guess_auxiliary,
        censoring=censoring,
        valid=lambda y: (y >= low) & (y <= high),
        support=f"from left = {low:.15g} to right = {high:.15g}, with censored values recorded as the limit",
        traits=Traits(
            summary="Mean eta before censoring at fixed limits",
            note=f"Censored {places}. Coefficients are for the uncensored response.",
            advice=ALL_CENSORED,
            build=tobit,
            faults=NORMAL_FAULTS,
            censored_at=limits,
        ),
    )


def _overshoot(limit: float, mean: Array, sigma: Array) -> Array:
    """How far a normal variable is expected to pass a limit, going away from its mean, in units of sigma."""
    distance = np.minimum(np.abs(limit - mean) / sigma, 40)
    return np.exp(-0.5 * distance**2 - LOG_ROOT_2PI) - distance * ndtr(-distance)


TOBIT = tobit()
