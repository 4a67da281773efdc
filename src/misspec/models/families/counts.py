"""Families for counts, with a log link."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.special

from misspec.arrays import Array
from misspec.models.families.family import Family, libraries
from misspec.models.index import Partials

STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)
STIRLING_FROM = 12.0


def poisson_logpdf(y: Any, eta: Any) -> Any:
    xp, _ = libraries(eta)
    return y * eta - xp.exp(eta) - log_factorial(y)


def poisson_derivatives(y: Array, eta: Array) -> Iterator[Partials]:
    minus_mean = -np.exp(eta)
    yield {(0,): y + minus_mean}
    yield {(0, 0): minus_mean}
    yield {(0, 0, 0): minus_mean}


def negbin_logpdf(y: Any, eta: Any, log_alpha: Any) -> Any:
    """NB2, with variance mu + alpha mu^2. This form tends smoothly to the Poisson as alpha goes to 0."""
    xp, _ = libraries(eta)
    size = xp.exp(-log_alpha)
    return (
        by_count(_log_rising, y, size)
        + y * eta
        - (y + size) * xp.log1p(xp.exp(eta + log_alpha))
        - log_factorial(y)
    )


def negbin_derivatives(y: Array, eta: Array, log_alpha: Array) -> Iterator[Partials]:
    size = np.exp(-log_alpha)
    mean = np.exp(eta)
    excess = mean / size
    shrink = 1 / (1 + excess)
    slope = (y - mean) * shrink
    share = excess * shrink
    shared = size * (np.log1p(excess) - by_count(_log_rising_slope, y, size))
    yield {(0,): slope, (1,): shared - (y + size) * share}
    curvature = (y + size) * share * shrink
    bend = size**2 * by_count(_log_rising_bend, y, size)
    yield {(0, 0): -curvature, (0, 1): -slope * share, (1, 1): bend - shared + 2 * size * share - curvature}


def log_factorial(y: Any) -> Any:
    return by_count(lambda count: libraries(count)[1].gammaln(count + 1), y)


def by_count(function: Callable[..., Any], y: Any, *shared: Any) -> Any:
    """`function(y, *shared)`, from a table if the counts are few and `shared` is alike in all rows."""
    if not isinstance(y, np.ndarray) or y.ndim != 2 or any(np.shape(value)[1:] != (1,) for value in shared):
        return function(y, *shared)
    largest = y.max()
    if largest > y.shape[1] / 2 or ((counts := y.astype(np.intp)) != y).any():
        return function(y, *shared)
    table = function(np.arange(largest + 1)[None], *shared)
    return table[0].take(counts) if len(table) == 1 else np.take_along_axis(table, counts, axis=1)


def _log_rising(y: Any, size: Any) -> Any:
    """log of Gamma(size + y) / (Gamma(size) size^y), without the cancellation at large sizes."""
    xp, _ = libraries(size)
    return (y + size - 0.5) * xp.log1p(y / size) - y + stirling_error(y + size) - stirling_error(size)


def _log_rising_slope(y: Array, size: Array) -> Array:
    main = np.log1p(y / size) - y / size + 0.5 * y / (size * (size + y))
    return main + stirling_error(y + size, 1) - stirling_error(size, 1)


def _log_rising_bend(y: Array, size: Array) -> Array:
    main = (y**2 - 0.5 * y * (2 * size + y) / (size + y)) / (size**2 * (size + y))
    return main + stirling_error(y + size, 2) - stirling_error(size, 2)


def stirling_error(x: Any, derivative: int = 0) -> Any:
    """log Gamma(x) minus Stirling's approximation, or in NumPy its first or second derivative."""
    xp, special = libraries(x)
    small, inverse = xp.minimum(x, 2 * STIRLING_FROM), 1 / xp.maximum(x, STIRLING_FROM / 2)
    series = 0.0
    for j, coefficient in reversed(list(enumerate(STIRLING))):
        series = series * inverse**2 + coefficient * (1, -(2 * j + 1), (2 * j + 1) * (2 * j + 2))[derivative]
    if derivative == 0:
        exact = special.gammaln(small) - (small - 0.5) * xp.log(small) + small - 0.5 * np.log(2 * np.pi)
    elif derivative == 1:
        exact = scipy.special.digamma(small) - np.log(small) + 0.5 / small
    else:
        exact = scipy.special.zeta(2, small) - 1 / small - 0.5 / small**2
    return xp.where(x < STIRLING_FROM, exact, series * inverse ** (derivative + 1))


def is_count(y: Array) -> Array:
    return (y >= 0) & (y == np.round(y))


def guess_log_mean(y: Array) -> list[Array]:
    return [np.log((y + (y.mean() or 1.0)) / 2)]


def _guess_log_alpha(y: Array, eta: Array) -> list[float]:
    mean = np.exp(eta)
    return [np.log(np.clip(np.mean((y - mean) ** 2 - y) / np.mean(mean**2), 0.05, 5))]


def _simulate_negbin(rng: np.random.Generator, eta: Array, log_alpha: Array) -> Array:
    return rng.poisson(rng.gamma(np.exp(-log_alpha), np.exp(eta + log_alpha)))


POISSON = Family(
    "poisson",
    poisson_logpdf,
    derivatives=poisson_derivatives,
    simulate=lambda rng, eta: rng.poisson(np.exp(eta)),
    mean=np.exp,
    guess=guess_log_mean,
    valid=lambda y: y >= 0,
    support="zero or more",
    discrete=True,
)

NEGBIN = Family(
    "negbin",
    negbin_logpdf,
    auxiliary=("log_alpha",),
    derivatives=negbin_derivatives,
    simulate=_simulate_negbin,
    mean=lambda eta, log_alpha: np.exp(eta),
    guess=guess_log_mean,
    guess_auxiliary=_guess_log_alpha,
    valid=is_count,
    support="a whole number, zero or more (the poisson family also fits other amounts)",
    discrete=True,
    limits={"log_alpha": POISSON},
)
