"""Counts that arithmetic has left a hair from whole, as a share times its number of trials can be."""

import numpy as np

from misspec.core.arrays import Array
from misspec.core.tolerances import COUNT_ROUNDING, COUNT_ROUNDING_LIMITS


def is_whole(values: Array) -> Array:
    """Up to rounding."""
    nearest = np.round(values)
    if (exact := values == nearest).all():
        return exact
    with np.errstate(invalid="ignore"):
        return np.abs(values - nearest) <= np.clip(COUNT_ROUNDING * np.abs(nearest), *COUNT_ROUNDING_LIMITS)


def as_counts(values: Array) -> Array:
    """With those that are whole up to rounding made so."""
    return np.where(is_whole(values), np.round(values), values)
