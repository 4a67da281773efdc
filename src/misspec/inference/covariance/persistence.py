"""How long series stay correlated, and what blocks of consecutive periods miss of their variance.

The series are summed in short spans of time and turned into uncorrelated directions. Each direction is taken
as a first-order autoregression. That model only chooses the blocks, and corrects for their finite length.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from misspec.core.arrays import Array
from misspec.core.products import gram
from misspec.core.tolerances import RANK_TOLERANCE
from misspec.inference import calibration


def most_blocks(n_periods: int) -> int:
    """Blocks lengthen with the series, since persistence that is too faint to see may still be there."""
    count = int(calibration.BLOCK_COUNT_FACTOR * n_periods ** (2 / 3))
    return min(max(count, calibration.FEWEST_BLOCKS), calibration.MOST_BLOCKS, n_periods)


def count_spans(n_periods: int) -> int:
    """Persistence is measured on the scale of the blocks, where a slow part shows through the noise."""
    return n_periods // max(n_periods // (calibration.SPANS_PER_BLOCK * most_blocks(n_periods)), 1)


@dataclass(frozen=True, eq=False)
class Persistence:
    n_spans: int
    autocorrelations: Array
    """Of each direction, from one span to the next. A negative one counts as zero."""
    to_directions: Array
    from_directions: Array

    @classmethod
    def of(cls, sums: Array) -> Self:
        """From the centred sums of m series of like size in consecutive spans, shape (m, spans)."""
        variances, axes = np.linalg.eigh(gram(sums))
        varies = variances > RANK_TOLERANCE * variances[-1]
        sizes, axes = np.sqrt(variances[varies]), axes[:, varies]
        whitened = (axes / sizes).T @ sums
        rank, n_spans = whitened.shape
        lagged = whitened[:, 1:] @ whitened[:, :-1].T
        rho, turn = np.linalg.eigh((lagged + lagged.T) / 2)
        # Kendall's (1954) bias is (1 + 4 rho) / n, and each persistent regressor adds about rho / n.
        rho += (1 + (3 + rank) * rho) / n_spans
        # With nearly as many directions as spans, some look persistent by chance.
        most = min(calibration.MOST_AUTOCORRELATION, 1 - rank / n_spans)
        return cls(n_spans, np.clip(rho, 0, most), turn.T @ (axes / sizes).T, (axes * sizes) @ turn)

    @property
    def n_independent(self) -> float:
        """How many blocks there can be, if each is to miss only a small share of any direction's variance."""
        rho = self.autocorrelations.max(initial=0.0)
        missed_spans = 2 * rho / (1 - rho**2)
        return self.n_spans * calibration.MISSED_VARIANCE_SHARE / missed_spans if rho else math.inf

    def count_blocks(self, n_periods: int) -> int:
        return int(min(max(self.n_independent, calibration.FEWEST_BLOCKS), most_blocks(n_periods)))

    def correction(self, n_blocks: int) -> Array:
        """C such that C V C' is unbiased, where V is the variance of a total as so many blocks give it."""
        whole, within = (self._share_seen(length) for length in (self.n_spans, self.n_spans / n_blocks))
        expected = (n_blocks * within - whole) / (n_blocks - 1)
        gains = np.sqrt(np.maximum(whole / expected, 1)) - 1
        return np.eye(len(self.from_directions)) + (self.from_directions * gains) @ self.to_directions

    def _share_seen(self, length: float) -> Array:
        """The variance of a sum of so many spans, as a share of what the long-run variance would give."""
        rho, length = self.autocorrelations, max(length, 1)
        return 1 - 2 * rho * (1 - rho**length) / (length * (1 - rho**2))
