"""Long-run variances of serially dependent rows, with Bartlett weights and no prewhitening."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.matrices import unit_scale
from misspec.core.products import gram
from misspec.core.sample import Sample
from misspec.errors import InferenceError, SpecificationError
from misspec.inference.calibration import (
    BARTLETT_BANDWIDTH_FACTOR,
    MOST_AUTOCORRELATION,
    ROWS_PER_AUTOMATIC_LAG,
)

Series = Callable[[Block], Array]
"""Gives m series of mean zero for a block's rows, shape (m, n)."""


@dataclass(frozen=True)
class HAC:
    """A covariance for rows in time order, to pass as `cov`.

    Parameters
    ----------
    lags
        Lag j has weight 1 - j / (lags + 1). By default, Andrews' rule chooses the number from the scores'
        first autocorrelations.

    References
    ----------
    Newey, W. K. and West, K. D. (1987). A simple, positive semi-definite, heteroskedasticity and
    autocorrelation consistent covariance matrix. Econometrica, 55, 703-708.

    Andrews, D. W. K. (1991). Heteroskedasticity and autocorrelation consistent covariance matrix estimation.
    Econometrica, 59, 817-858.

    Examples
    --------
    >>> import misspec as ms
    >>> series = {"t": range(12), "y": [1, 2, 4, 5, 4, 4, 6, 8, 9, 9, 9, 12]}
    >>> ms.fit("y ~ t", series, "gaussian", cov=ms.HAC(2)).covariance.description
    'HAC with 2 Bartlett lags'
    """

    lags: int | None = None

    def __post_init__(self) -> None:
        if self.lags is not None and (not isinstance(self.lags, numbers.Integral) or self.lags < 0):
            raise SpecificationError(f"lags must be a whole number, zero or more, but it is {self.lags!r}.")


def long_run_sum(sample: Sample, series: Series, lags: int | None, block_rows: int) -> tuple[Array, int]:
    """The weighted sum of products of the series at all lags, and the number of lags."""
    if sample.sampling.clusters or sample.has_counts:
        raise InferenceError(
            "HAC needs one row per period, in time order, so it cannot go with clusters or frequency "
            "weights. Use one or the other."
        )
    if lags is None:
        lags = _automatic_lags(sample, series, block_rows)
    if lags >= sample.n_rows:
        raise InferenceError(f"HAC has {lags:,} lags but there are only {sample.n_rows:,} rows. Use fewer.")
    return sample.total(lambda block: _Segment.of(series(block), lags), block_rows).total, lags


def _automatic_lags(sample: Sample, series: Series, block_rows: int) -> int:
    plain, with_one = (long_run_sum(sample, series, lags, block_rows)[0] for lags in (0, 1))
    both = np.outer(unit_scale(plain), unit_scale(plain))
    ratios = np.linalg.pinv(plain * both, hermitian=True) @ ((with_one - plain) * both)
    autocorrelations = np.linalg.eigvals(ratios).real  # these do not depend on the basis
    rho = np.clip(autocorrelations, -MOST_AUTOCORRELATION, MOST_AUTOCORRELATION)
    bandwidth = BARTLETT_BANDWIDTH_FACTOR * (np.mean((2 * rho / (1 - rho**2)) ** 2) * sample.n_rows) ** (
        1 / 3
    )
    return int(min(bandwidth, sample.n_rows // ROWS_PER_AUTOMATIC_LAG))


@dataclass(frozen=True, eq=False)
class _Segment:
    """The sum within consecutive rows, with their first and last few so that segments can be joined."""

    total: Array
    head: Array
    tail: Array
    lags: int

    @classmethod
    def of(cls, values: Array, lags: int) -> _Segment:
        return cls(_bartlett(values, lags), values[:, :lags].copy(), _last(values, lags).copy(), lags)

    def __add__(self, later: _Segment) -> _Segment:
        lags = self.lags
        joint = _bartlett(np.hstack([self.tail, later.head]), lags)
        across = joint - _bartlett(self.tail, lags) - _bartlett(later.head, lags)
        head, tail = (
            np.hstack([self.head, later.head])[:, :lags],
            _last(np.hstack([self.tail, later.tail]), lags),
        )
        return _Segment(self.total + later.total + across, head, tail, lags)


def _bartlett(values: Array, lags: int) -> Array:
    """Two rows j apart share lags + 1 - j windows of length lags + 1, so one product does every lag."""
    running = np.cumsum(np.pad(values, ((0, 0), (lags + 1, lags))), axis=1)
    return gram(running[:, lags + 1 :] - running[:, : -lags - 1]) / (lags + 1)


def _last(values: Array, count: int) -> Array:
    return values[:, max(values.shape[1] - count, 0) :]
