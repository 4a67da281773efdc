"""The likelihood of a group whose response is normal, in closed form for any nested levels.

All that is needed are the cross-products of the columns [X, residual, Z]. Let A be those of a group's own Z,
B those of that Z with the other columns, and C those of the others. If its effects have the covariance
sigma^2 D, integrating them out leaves C - B' M B, where M = (I + D A)^-1 D. That is done for the innermost
groups, whose results are added up within the next level, and so on outwards.

Of the p columns that are left, the last s are the residual and the outer levels' Z. The v parameters are log
sigma and those of the effects. Arrays have the batch as their first axis and the groups as their last.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from misspec.core.arrays import Array
from misspec.models.hierarchical.cross_products import CrossProducts
from misspec.models.hierarchical.structure import Factor


class Products(NamedTuple):
    """Of each of U groups, with the effects integrated out so far. None stands for zero."""

    value: Array
    """Shape (R, p, p, U)."""
    log_det: Array
    """Of the rows' covariance over sigma^2, shape (R, U)."""
    first: Array | None = None
    """The derivatives of the last columns, shape (R, v, p, s, U)."""
    log_det_first: Array | None = None
    second: Array | None = None
    """Those of the last rows and columns, shape (R, v, v, s, s, U)."""
    log_det_second: Array | None = None


@dataclass(frozen=True, eq=False)
class ClosedForm:
    """The likelihood of some G groups, for a batch of R parameter vectors or data sets."""

    products: CrossProducts
    sizes: Array
    theta: Array
    """The coefficients and log sigma."""
    factor: Factor
    levels: Array
    """That of each column of Z."""

    @property
    def _k(self) -> int:
        """The number of coefficients, and so the residual's column."""
        return self.theta.shape[1] - 1

    def _ratio(self, level: int) -> tuple[Array, Array, Array]:
        """A root of the level's D, and D's derivatives. Each has an axis for the groups."""
        scale: Array = np.exp(-self.theta[:, -1, None, None])
        f, slopes, bends = (each[..., self.levels == level, :] for each in self.factor)
        f, v = f * scale, 1 + slopes.shape[1]
        first, second = (np.empty((len(f), *[v] * order, *f.shape[1:])) for order in (1, 2))
        first[:, 0], first[:, 1:] = -f, slopes * scale[:, None]
        second[:, 1:, 1:] = bends * scale[:, None, None]
        second[:, 0] = second[:, :, 0] = -first
        half = first @ f.mT[:, None]
        half_second = second @ f.mT[:, None, None] + first[:, :, None] @ first.mT[:, None]
        return f[..., None], (half + half.mT)[..., None], (half_second + half_second.mT)[..., None]

    def _outwards(self, order: int) -> Iterator[tuple[Products, Array, Array]]:
        """For each level from the innermost, what `_integrated` gives."""
        value, starts, _ = self.products
        products = Products(value, np.zeros((len(value), value.shape[-1])))
        for level in reversed(range(len(starts))):
            products, m, slopes = _integrated(products, *self._ratio(level), self._k, order)
            yield products, m, slopes
            if level:
                firsts = np.searchsorted(starts[level], starts[level - 1])
                products = Products._make(
                    x if x is None else np.add.reduceat(x, firsts, -1) for x in products
                )

    def derivatives(self, order: int) -> tuple[Array, ...]:
        """As `DenseTerms` holds them."""
        *_, (found, _, _) = self._outwards(order)
        k, log_sigma = self._k, self.theta[:, -1:]
        precision = np.exp(-2 * log_sigma)[..., None]
        squares = precision[:, 0] * found.value[:, k, k]
        squares[squares < 0] = np.nan  # all rounding, as on the way to an exact fit
        loglik = -(found.log_det + squares + self.sizes * (math.log(2 * math.pi) + 2 * log_sigma)) / 2
        if found.first is None or found.log_det_first is None:
            return (loglik,)

        pull = precision * found.value[:, :k, k]
        of_squares = precision * found.first[:, :, k, 0]
        of_spread = -(found.log_det_first + of_squares) / 2
        of_spread[:, 0] += squares - self.sizes
        scores = np.concatenate([pull, of_spread], axis=1)
        if found.second is None or found.log_det_second is None:
            return loglik, scores

        precision = precision[..., None]
        hessians = np.empty((len(scores), scores.shape[1], *scores.shape[1:]))
        np.multiply(precision, found.value[:, :k, :k], out=hessians[:, :k, :k])
        np.multiply(-precision, found.first[:, :, :k, 0], out=hessians[:, k:, :k])
        hessians[:, k, :k] += 2 * pull
        hessians[:, :k, k:] = hessians[:, k:, :k].swapaxes(1, 2)
        hessians[:, k:, k:] = (found.log_det_second + precision * found.second[..., 0, 0, :]) / 2
        hessians[:, k, k:] -= of_squares
        hessians[:, k:, k] -= of_squares
        hessians[:, k, k] += 2 * squares
        return loglik, scores, hessians

    def effects(self) -> list[tuple[Array, Array, Array]]:
        """For each level, its groups' codes, posterior means (U, q) and covariances (U, q, q).

        Those of a level hold its own effects and those of the levels outside it.
        """
        q, variance = len(self.levels), np.exp(2 * self.theta[0, -1])
        means, covariances = np.zeros((1, q)), np.zeros((1, q, q))
        found, outer = list[tuple[Array, Array, Array]](), np.zeros(1)
        for level, (_, *step) in enumerate(reversed(list(self._outwards(0)))):
            m, slopes = (np.moveaxis(each[0], -1, 0) for each in step)
            starts, end = self.products.starts[level], np.count_nonzero(self.levels <= level)
            parents, outer = np.searchsorted(outer, starts, side="right") - 1, starts
            # A group's own effects fit what is left of the residuals, given the outer ones.
            own, given = slice(end - m.shape[1], end), np.tile(np.eye(q), (len(starts), 1, 1))
            given[:, own, : own.start] = -slopes[..., 1:]
            means, covariances = np.matvec(given, means[parents]), given @ covariances[parents] @ given.mT
            means[:, own] += slopes[..., 0]
            covariances[:, own, own] += variance * m
            found.append((self.products.codes[level], means, covariances))
        return found


def _integrated(
    own: Products, f: Array, d1: Array, d2: Array, k: int, order: int
) -> tuple[Products, Array, Array]:
    """The products without one level's effects, M, and the last columns of M B."""
    p = own.value.shape[1] - f.shape[1]
    a, b = own.value[:, p:, p:], own.value[:, p:, :p]
    inverse, log_det = _inverse(_identity(f.shape[2]) + _times(_turned(f), a, f))
    m = _times(f, inverse, _turned(f))
    mb = _times(m, b)
    value, slopes = _times(_turned(b), mb), mb[:, :, k:]
    np.subtract(own.value[:, :p, :p], value, out=value)
    found = Products(value, own.log_det + log_det)
    if order == 0:
        return found, m, slopes

    def left_over(products: Array) -> Array:
        """From products with the last columns and Z, those with what the fitted effects leave of them."""
        each = np.expand_dims(slopes, tuple(range(1, products.ndim - 3)))
        return products[..., : p - k, :] - _times(products[..., p - k :, :], each)

    t = (_identity(f.shape[1]) - _times(a, m))[:, None]
    w, g, each_m = _times(t, a[:, None]), _times(t, b[:, None]), m[:, None]
    pulls, turns = _times(d1, g[..., k:, :]), _times(w, d1)
    first, log_det_first = _times(_turned(g), -pulls), np.einsum("...aau->...u", turns)
    if own.first is not None and own.log_det_first is not None:
        inner, a1 = left_over(own.first), own.first[:, :, p:, p - k :]
        first += inner[:, :, :p] - _times(_turned(mb)[:, None], inner[:, :, p:])
        log_det_first = log_det_first + own.log_det_first + _trace(each_m, a1)
    found = found._replace(first=first, log_det_first=log_det_first)
    if order == 1:
        return found, m, slopes

    last = g[:, None, ..., k:, :]
    half = _times(_turned(_times(w, pulls))[:, None], pulls[:, :, None])
    half -= _times(_turned(last), _times(d2 / 2, last))
    log_det_second = _trace(d2, w[:, None]) - _trace(turns[:, None], turns[:, :, None])
    if own.second is not None and own.log_det_second is not None:
        h = inner[:, :, p:]
        crossed = _times(_turned(_times(t, h))[:, None], pulls[:, :, None])
        half -= crossed + crossed.swapaxes(1, 2) + _times(_turned(h)[:, None], _times(each_m, h)[:, :, None])
        half += left_over(_turned(left_over(own.second))) / 2
        mixed, spread = _trace(_times(t, a1, _turned(t))[:, None], d1[:, :, None]), _times(each_m, a1)
        log_det_second += mixed + mixed.swapaxes(1, 2) - _trace(spread[:, None], spread[:, :, None])
        log_det_second += own.log_det_second + _trace(each_m[:, None], own.second[..., p - k :, p - k :, :])
    return found._replace(second=half + _turned(half), log_det_second=log_det_second), m, slopes


def _inverse(matrices: Array) -> tuple[Array, Array]:
    """With the log of each determinant, by sweeping positive definite matrices on all groups at once."""
    swept, log_det = matrices, np.zeros((len(matrices), matrices.shape[-1]))
    for j in range(matrices.shape[1]):
        pivot, row = swept[:, j, j, None], swept[:, j]
        scaled = row / pivot
        swept = swept - row[:, :, None] * scaled[:, None]
        swept[:, j] = swept[:, :, j] = scaled
        swept[:, j, j] = -1 / pivot[:, 0]
        log_det += np.log(pivot[:, 0])
    return -swept, log_det


def _identity(size: int) -> Array:
    return np.eye(size)[..., None]


def _times(*matrices: Array) -> Array:
    return functools.reduce(functools.partial(np.einsum, "...abu,...bcu->...acu"), matrices)


def _trace(first: Array, second: Array) -> Array:
    """Of their product."""
    return np.einsum("...abu,...bau->...u", first, second)


def _turned(matrices: Array) -> Array:
    return matrices.swapaxes(-2, -3)
