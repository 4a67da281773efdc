"""Families for an event that happens or does not."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import expit

from misspec.arrays import Array
from misspec.models.families.family import Family, log_expit
from misspec.models.index import Partials


def logit_logpdf(y: Any, eta: Any) -> Any:
    return log_expit((2 * y - 1) * eta)


def logit_derivatives(y: Array, eta: Array) -> Iterator[Partials]:
    sign = 2 * y - 1
    miss = sign * eta  # becomes the probability of the other outcome, accurate however small
    np.exp(miss, out=miss)
    miss += 1
    np.reciprocal(miss, out=miss)
    yield {(0,): sign * miss}
    second = (miss - 1) * miss
    yield {(0, 0): second}
    yield {(0, 0, 0): second * sign * (2 * miss - 1)}


LOGIT = Family(
    "logit",
    logit_logpdf,
    derivatives=logit_derivatives,
    simulate=lambda rng, eta: (rng.random(eta.shape) < expit(eta)).astype(float),
    mean=expit,
    guess=lambda y: [4 * y - 2],
    discrete=True,
)
