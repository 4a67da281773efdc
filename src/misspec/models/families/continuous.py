"""Families for a response on a continuous scale."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from misspec.arrays import Array
from misspec.models.families.family import Family, libraries
from misspec.models.index import Partials


def gaussian_logpdf(y: Any, mean: Any, log_sigma: Any) -> Any:
    xp, _ = libraries(mean)
    return -0.5 * ((y - mean) * xp.exp(-log_sigma)) ** 2 - (log_sigma + 0.5 * math.log(2 * math.pi))


def gaussian_derivatives(y: Array, mean: Array, log_sigma: Array) -> Iterator[Partials]:
    precision = np.exp(-2 * log_sigma)
    residual = y - mean
    slope = residual * precision
    square = residual * slope
    yield {(0,): slope, (1,): square - 1}
    yield {(0, 0): -precision, (0, 1): -2 * slope, (1, 1): -2 * square}
    yield {(0, 0, 1): 2 * precision, (0, 1, 1): 4 * slope, (1, 1, 1): 4 * square}


GAUSSIAN = Family(
    "gaussian",
    gaussian_logpdf,
    auxiliary=("log_sigma",),
    derivatives=gaussian_derivatives,
    orthogonal=True,
    simulate=lambda rng, mean, log_sigma: mean + np.exp(log_sigma) * rng.standard_normal(mean.shape),
    mean=lambda mean, log_sigma: mean,
    guess=lambda y: [y],
    guess_auxiliary=lambda y, mean: [0.5 * np.log(np.mean((y - mean) ** 2) or 1.0)],
)
