"""Counts that arithmetic has left a hair from whole, as a share times its number of trials can be."""

import numpy as np

from misspec.core.arrays import Array

RELATIVE, LEAST, MOST = 2e-7, 1e-9, 1e-3
"""A count may be off by this share of itself, as in single precision, but within these limits."""


def is_whole(values: Array) -> Array:
    """Up to rounding."""
    nearest = np.round(values)
    if (exact := values == nearest).all():
        return exact
    with np.errstate(invalid="ignore"):
        return np.abs(values - nearest) <= np.clip(RELATIVE * np.abs(nearest), LEAST, MOST)


def as_counts(values: Array) -> Array:
    """With those that are whole up to rounding made so."""
    return np.where(is_whole(values), np.round(values), values)
