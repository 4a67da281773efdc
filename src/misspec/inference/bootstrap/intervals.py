"""Confidence intervals from draws of shape (R, m). Each returns the lower and upper ends, shape (2, m)."""

import numpy as np
from scipy.special import ndtr, ndtri

from misspec.core.arrays import Array


def percentile(draws: Array, tail: float) -> Array:
    return _quantiles(draws, np.outer([tail, 1 - tail], np.ones(draws.shape[1])))


def bca(draws: Array, values: Array, acceleration: Array, tail: float) -> Array:
    """Efron's (1987) percentile interval, corrected for bias and for an error that changes with the value."""
    below = ((draws < values).sum(axis=0) + 0.5 * (draws == values).sum(axis=0) + 0.5) / (len(draws) + 1)
    bias = ndtri(below)
    shifted = bias + ndtri([[tail], [1 - tail]])
    return _quantiles(draws, ndtr(bias + shifted / np.maximum(1 - acceleration * shifted, 1e-9)))


def studentized(draws: Array, values: Array, draw_errors: Array, errors: Array, tail: float) -> Array:
    """The symmetric bootstrap-t interval: the resamples supply the critical value of |t|."""
    with np.errstate(divide="ignore", invalid="ignore"):
        distances = np.nan_to_num(np.abs(draws - values) / draw_errors, nan=0.0)
    margin = errors * _quantiles(distances, np.full((1, len(values)), 1 - 2 * tail))[0]
    return np.stack([values - margin, values + margin])


def _quantiles(draws: Array, levels: Array) -> Array:
    """At position (R + 1) p among the sorted draws, which covers exactly when they are exchangeable."""
    columns = zip(draws.T, levels.T, strict=True)
    return np.column_stack([np.quantile(column, own, method="weibull") for column, own in columns])
