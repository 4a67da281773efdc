"""The functions that densities are made of. Each stays accurate in its tails, with its three derivatives."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.special

from misspec.core.arrays import Array
from misspec.models.families.jets import smooth, value_of, where

LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)
"""Minus the log of the normal density at 0."""
NORMAL_TAIL = 6.0
"""Below minus this, the normal tail's derivatives come from a continued fraction."""
STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)
"""The coefficients of Stirling's series, in odd powers of 1 / x."""
STIRLING_FROM = 12
"""From this x on, that series is exact to rounding."""


@smooth
def exp(x: Array) -> Iterator[Array]:
    return itertools.repeat(np.exp(x))


@smooth
def log(x: Array) -> Iterator[Array]:
    yield np.log(x)
    yield (inverse := 1 / x)
    yield (second := -inverse * inverse)
    yield -2 * second * inverse


@smooth
def log1p(x: Array) -> Iterator[Array]:
    yield np.log1p(x)
    yield (inverse := 1 / (1 + x))
    yield (second := -inverse * inverse)
    yield -2 * second * inverse


@smooth
def exp_remainder(x: Array) -> Iterator[Array]:
    """exp(x) - 1 - x."""
    slope = np.expm1(x)
    yield slope - x
    yield slope
    yield from itertools.repeat(np.exp(x))


@smooth
def log1p_exp(x: Array) -> Iterator[Array]:
    """log(1 + exp(x)). Minus its value at -x is the log of the logistic function."""
    small = np.exp(-np.abs(x))
    yield np.maximum(x, 0) + np.log1p(small)
    larger = 1 / (1 + small)
    yield (share := np.maximum(small, x > 0) * larger)
    yield (second := small * larger * larger)
    yield second * (1 - 2 * share)


@smooth
def log1m_exp(x: Array) -> Iterator[Array]:
    """log(1 - exp(x)), for negative x."""
    rest, part = -np.expm1(x), np.exp(x)
    yield np.where(x < -1, np.log1p(-np.minimum(part, 0.5)), np.log(rest))
    yield (first := np.where(x < 0, -part / rest, np.nan))
    yield (second := first / rest)
    yield second * (1 - 2 * first)


def log_add_exp(a: Any, b: Any) -> Any:
    """log(exp(a) + exp(b)), expanded about the larger so that the smaller may be minus infinity."""
    is_larger = value_of(a) > value_of(b)
    return where(is_larger, a, b) + log1p_exp((a - b) * (1.0 - 2.0 * is_larger))


@smooth
def log_normal_cdf(z: Array) -> Iterator[Array]:
    tail = scipy.special.ndtr(-np.minimum(np.abs(z), 37))  # with its logs, under half the cost of log_ndtr
    value = np.where(z > 0, np.log1p(-tail), np.log(tail))
    far = z < -NORMAL_TAIL
    if is_any_far := far.any():
        value[far] = scipy.special.log_ndtr(z[far])
    yield value
    ratio = np.exp(-0.5 * z * z - LOG_ROOT_2PI - value)
    gap = ratio + z
    if is_any_far:  # there the gap cancels, but it has a continued fraction
        x = -z[far]
        tails = [np.zeros(1)]
        for depth in range(24, 0, -1):
            tails.append(depth / (x + tails[-1]))
        ratio[far], gap[far] = x + tails[-1], tails[-1]
    yield ratio
    yield (second := -ratio * gap)
    third = -second * (gap + ratio) - ratio
    if is_any_far:
        third[far] = -second[far] * tails[-1] * tails[-2] * (tails[-3] - tails[-2])
    yield third


@smooth
def log_gumbel_cdf(x: Array) -> Iterator[Array]:
    """log(1 - exp(-exp(x))). Outside the limits below it is x, or 0, to within rounding."""
    rate = np.exp(np.clip(x, -40, 6.5))
    yield log1m_exp(-rate) + np.minimum(x + 40, 0)
    yield (first := rate / np.expm1(rate))
    bend = 1 - rate - first
    yield (second := first * bend)
    yield second * (bend - first) - first * rate


@smooth
def stirling_error(log_x: Array) -> Iterator[Array]:
    """log Gamma(x) minus Stirling's approximation, as a function of log x.

    Densities written with it do not cancel when a shape is large.
    """
    x = np.exp(log_x)
    is_small = x < STIRLING_FROM
    if is_small.all():
        yield from _small_stirling_error(x, log_x)
        return
    inverse = 1 / np.maximum(x, STIRLING_FROM)
    square = inverse * inverse
    for order, exact in enumerate(_small_stirling_error(x[is_small], log_x[is_small])):
        terms = [c * (-2 * j - 1) ** order for j, c in enumerate(STIRLING)]
        series = inverse * _polynomial(terms, square)
        series[is_small] = exact
        yield series


def _small_stirling_error(x: Array, log_x: Array) -> Iterator[Array]:
    """Written for Gamma(x + 1) / x, so that nothing overflows as x goes to 0."""
    yield scipy.special.gammaln(x + 1) - (x + 0.5) * log_x + x - LOG_ROOT_2PI
    first = x * (scipy.special.digamma(x + 1) - log_x)
    yield first - 0.5
    second = x * x * _zeta(2, x + 1)
    yield first + second - x
    yield first + 3 * second - 2 * x**3 * _zeta(3, x + 1) - 2 * x


def _zeta(power: int, x: Array) -> Array:
    """The sum of (x + j)^-power over j from 0. On long arrays this is several times faster than SciPy's."""
    if x.size < 200:
        return scipy.special.zeta(power, x)
    total = np.zeros_like(x)
    for j in range(STIRLING_FROM):
        inverse = 1 / (x + j)
        total += inverse * inverse if power == 2 else inverse * inverse * inverse
    inverse = 1 / (x + STIRLING_FROM)
    terms = [c * (2 * j + 1) * math.comb(2 * j + power, power - 1) for j, c in enumerate(STIRLING)]
    series = 1 / (power - 1) + inverse * (0.5 + inverse * _polynomial(terms, inverse * inverse))
    return total + series * inverse ** (power - 1)


def _polynomial(coefficients: list[float], x: Array) -> Array:
    """Lowest power first."""
    total = coefficients[-1] * x
    for coefficient in coefficients[-2:0:-1]:
        total += coefficient
        total *= x
    return total + coefficients[0]
