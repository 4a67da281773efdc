"""The degrees of freedom of every t and F law that rests on an estimated variance. Infinity is the normal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from misspec.core.arrays import Array
from misspec.core.sample import Sample
from misspec.core.timeline import Timeline
from misspec.inference.calibration import (
    BARTLETT_DF_FACTOR,
    FEWEST_SKEW_DF,
    SHI_SKEW_FACTOR,
    WELCH_MANY_GROUPS_FACTOR,
)
from misspec.inference.covariance.design_df import DesignSatterthwaite
from misspec.inference.covariance.satterthwaite import Satterthwaite


@dataclass(frozen=True, eq=False)
class DegreesOfFreedom:
    """Those of one covariance. Methods take contrasts on theta."""

    nominal: float = math.inf
    corrections: Sequence[Satterthwaite | DesignSatterthwaite] = ()
    """For each way of clustering, what lowers them for an estimate that rests on few units."""
    most: float = math.inf
    """What rare events leave to any estimate."""

    def each(self, rows: Array) -> Array:
        """Of each contrast's t test."""
        lowered = [correction.each(rows) for correction in self.corrections]
        return np.min([np.full(len(rows), min(self.nominal, self.most)), *lowered], axis=0)

    def joint(self, rows: Array) -> float:
        """Of the covariance of all the contrasts."""
        return min([self.nominal, self.most, *(correction.joint(rows) for correction in self.corrections)])

    def wald(self, rows: Array) -> float:
        """A quadratic form inverts that covariance, so it also suffers from long tails in the scores."""
        if len(rows) == 1:
            return float(self.each(rows)[0])
        return min([self.joint(rows), *(correction.observed(rows) for correction in self.corrections)])

    def two_way(self, other: DegreesOfFreedom) -> DegreesOfFreedom:
        """With clusters of two kinds, the fewer count."""
        corrections = (*self.corrections, *other.corrections)
        return DegreesOfFreedom(min(self.nominal, other.nominal), corrections, min(self.most, other.most))


def residual_df(sample: Sample, n_coefficients: int) -> int:
    """The PSUs less the strata, the clusters or groups less one, or else the rows less the coefficients."""
    if sample.sampling.strata is not None:
        return sample.sampling.strata.df(np.asarray(sample.cluster_sizes))
    return sample.n_units - (1 if sample.sampling.clusters or sample.sampling.group else n_coefficients)


def long_run_df(timeline: Timeline) -> float:
    """The blocks less one, or their equivalent for Bartlett's weights."""
    if timeline.lags is None:
        return timeline.n_blocks - 1
    return BARTLETT_DF_FACTOR * timeline.n_periods / (timeline.lags + 1)


def shi_df(nominal: float, adverse_skew: float) -> float:
    """Of Shi's statistic, given the skewness of the likelihood ratio towards the model that is behind.

    A long tail on the leader's side swells the variance along with the lead, and needs no allowance. One on
    the other side is often missed. In Edgeworth's expansion, it acts like 1 / skewness^2 degrees of freedom.
    """
    noise = min((SHI_SKEW_FACTOR * adverse_skew) ** 2, 1 / FEWEST_SKEW_DF)
    return min(nominal, 1 / noise) if noise > 0 else nominal


def welch_df(shares: Sequence[Array], dfs: Sequence[Array]) -> Array:
    """For sums of independent variances, given each one's share of the sums (Welch 1947)."""
    noise = np.sum([share**2 / df for share, df in zip(shares, dfs, strict=True)], axis=0)
    with np.errstate(divide="ignore"):
        return np.where(noise > 0, 1 / noise, np.inf)


def joint_welch_df(covariances: Sequence[Array], dfs: Sequence[float]) -> float:
    """The same for a sum of independent covariance matrices (Krishnamoorthy and Yu 2004)."""
    if len(dfs) == 1:
        return dfs[0]
    total = np.sum(covariances, axis=0)
    noise = 0.0
    for covariance, df in zip(covariances, dfs, strict=True):
        share = np.linalg.solve(total, covariance)
        noise += (np.sum(share * share.T) + np.trace(share) ** 2) / df
    if len(dfs) > 2:
        noise *= WELCH_MANY_GROUPS_FACTOR
    return len(total) * (len(total) + 1) / noise if noise else math.inf


def hotelling_df(df: float, n_restrictions: int) -> float:
    """The denominator's, in the F law of Hotelling's T^2."""
    return df - n_restrictions + 1
