"""The likelihood of a group whose response is normal, in closed form for any nested levels.

All that is needed are the cross-products of the columns [Z, residual, X]. If a group's effects have the
covariance sigma^2 D, integrating them out takes its products C to C (I + D C)^-1. That is done for the
innermost groups, whose results are added up within the next level, and so on outwards.

Z and the residual are the s leading columns, and p counts them all. The v parameters are log sigma and those
of the effects. Arrays have the batch as their first axis and the groups as their last.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.models.hierarchical.groups import LEVELS, run_starts, stacks
from misspec.models.hierarchical.structure import Factor
from misspec.models.regression.model import Regression

ROWS_PER_STACK = 2**13
"""Few enough for the cache."""


class Products(NamedTuple):
    """Of each of U groups, with the effects integrated out so far. None stands for zero."""

    value: Array
    """Shape (R, p, p, U)."""
    log_det: Array
    """Of the rows' covariance over sigma^2, shape (R, U)."""
    first: Array | None = None
    """The derivatives of the leading columns, shape (R, v, p, s, U)."""
    log_det_first: Array | None = None
    second: Array | None = None
    """Those of the leading rows and columns, shape (R, v, v, s, s, U)."""
    log_det_second: Array | None = None


@dataclass(frozen=True, eq=False)
class ClosedForm:
    """The likelihood of some G groups, for a batch of R parameter vectors or data sets."""

    regression: Regression
    rows: Block
    sizes: Array
    z: Array
    """The design of the random effects, shape (n, q)."""
    theta: Array
    """The coefficients and log sigma."""
    factor: Factor
    levels: Array
    """That of each column of z."""

    @functools.cached_property
    def _order(self) -> Array:
        """That of the rows which puts each inner group's together."""
        if (codes := self.rows.columns[LEVELS]).shape[1] == 1:
            return np.arange(len(codes))
        return np.lexsort([*codes.T[:0:-1], np.repeat(np.arange(len(self.sizes)), self.sizes)])

    @functools.cached_property
    def _starts(self) -> list[Array]:
        """For each level from the outermost, the first row of each group. A resample may repeat a group."""
        outermost = np.cumsum(self.sizes) - self.sizes
        inner = self.rows.columns[LEVELS][self._order].T[1:]
        return [outermost, *(np.union1d(outermost, run_starts(codes)) for codes in inner)]

    def _innermost(self) -> Products:
        residuals = self.rows.column("y") - self.regression.predictors(self.theta, self.rows)[0]
        starts, x = self._starts[-1], self.regression.designs(self.rows)[0].T
        known, q = np.column_stack([self.z, np.zeros(len(x)), x]), self.z.shape[1]
        products = np.empty((len(residuals), known.shape[1], known.shape[1], len(starts)))
        for chosen, places, is_real in stacks(np.diff(starts, append=len(x)), ROWS_PER_STACK):
            rows = self._order[starts[chosen, None] + places]
            columns, own = known.take(rows, axis=0) * is_real[..., None], residuals[:, rows] * is_real
            found = np.repeat((columns.mT @ columns)[None], len(own), axis=0)
            found[..., q] = found[..., q, :] = np.vecmat(own, columns)
            found[..., q, q] = np.vecdot(own, own)
            products[..., chosen] = np.moveaxis(found, 1, -1)
        return Products(products, np.zeros((len(products), len(starts))))

    def _ratio(self, level: int) -> tuple[Array, Array, Array]:
        """D and its derivatives. It is zero but for this level's effects, and has an axis for the groups."""
        batch, v, q, r = self.factor.first.shape
        scale: Array = np.exp(-self.theta[:, -1, None, None]) * (self.levels == level)[:, None]
        f, first, second = (np.zeros((batch, *[1 + v] * order, q + 1, r)) for order in range(3))
        f[:, :q] = self.factor.value * scale
        slopes: Array = self.factor.first * scale[:, None]
        bends: Array = self.factor.second * scale[:, None, None]
        first[:, 1:, :q], second[:, 1:, 1:, :q] = slopes, bends
        first[:, 0] = -f
        second[:, 0] = second[:, :, 0] = -first
        half = first @ f.mT[:, None]
        half_second = second @ f.mT[:, None, None] + first[:, :, None] @ first.mT[:, None]
        return (f @ f.mT)[..., None], (half + half.mT)[..., None], (half_second + half_second.mT)[..., None]

    def _outwards(self, order: int) -> Iterator[tuple[Products, Array, Array]]:
        """For each level from the innermost, what `_integrated` gives."""
        products = self._innermost()
        for level in reversed(range(len(self._starts))):
            products, shrinkage, posterior = _integrated(products, *self._ratio(level), order)
            yield products, shrinkage, posterior
            if level:
                firsts = np.searchsorted(self._starts[level], self._starts[level - 1])
                products = Products._make(
                    x if x is None else np.add.reduceat(x, firsts, -1) for x in products
                )

    def derivatives(self, order: int) -> tuple[Array, ...]:
        """As `DenseTerms` holds them."""
        *_, (found, _, _) = self._outwards(order)
        q, log_sigma = self.z.shape[1], self.theta[:, -1:]
        precision = np.exp(-2 * log_sigma)[..., None]
        squares = precision[:, 0] * found.value[:, q, q]
        loglik = -(found.log_det + squares + self.sizes * (math.log(2 * math.pi) + 2 * log_sigma)) / 2
        if found.first is None or found.log_det_first is None:
            return (loglik,)

        pull = precision * found.value[:, q + 1 :, q]
        of_squares = precision * found.first[:, :, q, q]
        of_spread = -(found.log_det_first + of_squares) / 2
        of_spread[:, 0] += squares - self.sizes
        scores = np.concatenate([pull, of_spread], axis=1)
        if found.second is None or found.log_det_second is None:
            return loglik, scores

        precision, k = precision[..., None], pull.shape[1]
        hessians = np.empty((len(scores), scores.shape[1], *scores.shape[1:]))
        hessians[:, :k, :k] = precision * found.value[:, q + 1 :, q + 1 :]
        hessians[:, k:, :k] = -precision * found.first[:, :, q + 1 :, q]
        hessians[:, k, :k] += 2 * pull
        hessians[:, :k, k:] = hessians[:, k:, :k].swapaxes(1, 2)
        hessians[:, k:, k:] = (found.log_det_second + precision * found.second[..., q, q, :]) / 2
        hessians[:, k, k:] -= of_squares
        hessians[:, k:, k] -= of_squares
        hessians[:, k, k] += 2 * squares
        return loglik, scores, hessians

    def effects(self) -> list[tuple[Array, Array, Array]]:
        """For each level, its groups' codes, posterior means (U, q) and covariances (U, q, q).

        Those of a level hold its own effects and those of the levels outside it.
        """
        q, variance = self.z.shape[1], np.exp(2 * self.theta[0, -1])
        # A row's residual, less its effects, is the product of its leading columns and these weights.
        weights, covariances = np.eye(q + 1)[[q]], np.zeros((1, q + 1, q + 1))
        found, outer = list[tuple[Array, Array, Array]](), np.zeros(1)
        for starts, (_, *step) in zip(self._starts, reversed(list(self._outwards(0))), strict=True):
            shrinkage, posterior = (np.moveaxis(each[0], -1, 0) for each in step)
            parents, outer = np.searchsorted(outer, starts, side="right") - 1, starts
            weights = np.matvec(shrinkage, weights[parents])
            covariances = shrinkage @ covariances[parents] @ shrinkage.mT + variance * posterior
            codes = self.rows.columns[LEVELS][self._order[starts], len(found)]
            found.append((codes, -weights[:, :q], covariances[:, :q, :q]))
        return found


def _integrated(own: Products, d: Array, d1: Array, d2: Array, order: int) -> tuple[Products, Array, Array]:
    """The products without one level's effects, T = (I + D A)^-1 for the leading products A, and M = T D."""
    s = d.shape[1]
    t, log_det = _inverse(np.eye(s)[..., None] + _times(d, own.value[:, :s, :s]))
    m, columns = _times(t, d), own.value[:, :, :s]
    value = own.value - _times(columns, m, _turned(columns))
    value[:, :, :s] = _times(columns, t)  # the same, without the cancellation
    value[:, :s] = _turned(value[:, :, :s]).copy()
    found = Products(value, own.log_det + log_det)
    if order == 0:
        return found, t, m

    each_t, each_m, a = t[:, None], m[:, None], value[:, None, :s, :s]
    turn = _times(d1, a)
    t1, log_det_first = -_times(each_t, turn), _trace(turn)
    first: Array | float = 0.0
    if own.first is not None and own.log_det_first is not None:
        first, inner = _times(own.first, each_t), own.first[:, :, :s]
        t1 -= _times(each_m, inner, each_t)
        log_det_first += own.log_det_first + _trace(each_m, inner)
    first = first + _times(columns[:, None], t1)
    found = found._replace(first=first, log_det_first=log_det_first)
    if order == 1:
        return found, t, m

    pair_t, pair_a, a1 = each_t[:, None], a[:, None], first[:, None, :, :s]
    half = -_times(a1, turn[:, :, None]) - _times(pair_a, d2, pair_a) / 2
    log_det_second = _trace(d2, pair_a) + _trace(d1[:, :, None], a1)
    if own.first is not None and own.second is not None and own.log_det_second is not None:
        inner = own.first[:, :, None, :s]
        half += _times(_turned(pair_t), _times(inner, t1[:, None]) + _times(own.second, pair_t) / 2)
        m1 = _times(t1, d[:, None]) + _times(each_t, d1)
        log_det_second += (
            own.log_det_second + _trace(m1[:, None], inner) + _trace(each_m[:, None], own.second)
        )
    return found._replace(second=half + _turned(half), log_det_second=log_det_second), t, m


def _inverse(matrices: Array) -> tuple[Array, Array]:
    """With the log of each determinant. NaN where a matrix is not finite."""
    stacked = np.moveaxis(matrices, -1, 1)
    sign, log_det = np.linalg.slogdet(stacked)
    is_valid = (sign > 0) & np.isfinite(log_det)
    inverse = np.linalg.inv(np.where(is_valid[..., None, None], stacked, np.eye(stacked.shape[-1])))
    return np.moveaxis(inverse, 1, -1).copy(), np.where(is_valid, log_det, np.nan)


def _times(*matrices: Array) -> Array:
    return functools.reduce(functools.partial(np.einsum, "...abu,...bcu->...acu"), matrices)


def _trace(first: Array, second: Array | None = None) -> Array:
    """Of one matrix, or of the product of two."""
    return (
        np.einsum("...aau->...u", first)
        if second is None
        else np.einsum("...abu,...bau->...u", first, second)
    )


def _turned(matrices: Array) -> Array:
    return matrices.swapaxes(-2, -3)
