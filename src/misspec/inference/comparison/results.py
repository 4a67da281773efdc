"""What a comparison of two models gives."""

import functools
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import pandas as pd

from misspec.core.arrays import Array
from misspec.inference.comparison.moments import unit_ratios
from misspec.inference.comparison.pair import Pair
from misspec.inference.comparison.responses import ORDINALS
from misspec.inference.fit import Fit
from misspec.result import Plottable, Result


@dataclass(frozen=True, eq=False, repr=False)
class RatioTest(Result):
    """One test based on the log-likelihood ratio of two models."""

    method: str
    statistic: float
    pvalue: float
    df: int | None = None
    """For nested models, the number of restrictions."""
    weights: Array | None = None
    """Those of the reference law, if it is a weighted chi-square."""
    _: KW_ONLY
    is_bound: bool = False
    """Whether `pvalue` is the least that the simulation can show, so that the true one may be lower."""

    view = "comparison"
    exported: ClassVar[tuple[str, ...]] = ("method", "statistic", "df", "pvalue", "is_bound", "weights")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ShiTest(RatioTest):
    c: float
    """The constant that pads the variance. It depends on `alpha`."""
    variance_df: float
    """The degrees of freedom that `pvalue` allows the variance, for few units or a tail against the lead."""
    asymptotic_pvalue: float
    """As Shi gives it: with infinite degrees of freedom, and no jackknife."""

    exported = (*RatioTest.exported, "c", "variance_df", "asymptotic_pvalue")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SimulatedTest(RatioTest):
    n_simulations: int
    n_rows: int
    """The size of each simulated data set."""

    exported = (*RatioTest.exported, "n_simulations", "n_rows")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(Plottable):
    """Which of two models is closer to the truth. Differences are the first model minus the second."""

    pair: Pair
    names: tuple[str, str]
    relation: str
    """One of "non-nested", "nested", "boundary" and "identical"."""
    test: RatioTest
    """The test that decides."""
    preferred: int | None
    """0 or 1 for the closer model, or None if the data cannot tell."""
    alpha: float
    lr: float
    """The difference in log-likelihood."""
    omega2: float
    """The variance of one unit's log-likelihood ratio."""
    weights: Array
    """If the best fits coincide, 2 `lr` is a chi-square with these weights."""
    criteria: pd.DataFrame
    """AIC, BIC and TIC of each model, with their difference and, unless nested, its interval and z."""
    larger: int | None = None
    """For nested models, the one that contains the other."""
    notes: tuple[str, ...] = ()
    variance_test: RatioTest | None = None
    vuong: RatioTest | None = None
    two_step: RatioTest | None = None
    shi: ShiTest | None = None
    robust_lr: RatioTest | None = None
    """The large-sample form, whose weights are the plain sandwich's."""
    wilks: RatioTest | None = None

    view = "comparison"
    exported: ClassVar[tuple[str, ...]] = (
        *("verdict", "names", "relation", "null", "method", "statistic", "df", "pvalue", "preferred"),
        *("alpha", "lr", "omega2", "nobs", "n_clusters", "lags", "criteria", "test", "variance_test"),
        *("vuong", "two_step", "shi", "robust_lr", "wilks", "notes"),
    )

    @property
    def fits(self) -> tuple[Fit, Fit]:
        """The fits compared, which with `common_rows` may be new ones."""
        return self.pair.fits

    @property
    def method(self) -> str:
        return self.test.method

    @property
    def statistic(self) -> float:
        return self.test.statistic

    @property
    def df(self) -> int | None:
        return self.test.df

    @property
    def pvalue(self) -> float:
        return self.test.pvalue

    @property
    def nobs(self) -> int:
        return self.fits[0].nobs

    @property
    def n_clusters(self) -> int | None:
        return self.fits[0].n_clusters

    @property
    def lags(self) -> int | None:
        timeline = self.pair.sample.sampling.timeline
        return None if timeline is None else timeline.lags

    @property
    def null(self) -> str:
        if self.larger is None:
            return "the two models are equally close to the truth"
        if self.relation == "boundary":
            return f"the {ORDINALS[1 - self.larger]} model is right"
        return f"the {ORDINALS[self.larger]} model's further parameters bring it no closer to the truth"

    @property
    def verdict(self) -> str:
        level = f"at the {100 * self.alpha:g}% level"
        both = " and ".join(f'"{name}"' for name in self.names)
        if self.relation == "identical":
            return f"The models {both} are indistinguishable: they fit every observation equally well."
        if self.preferred is None:
            return f"The data cannot tell which of {both} is closer to the truth, {level}."
        won, lost = self.preferred, 1 - self.preferred
        return (
            f'The {ORDINALS[won]} model, "{self.names[won]}", is closer to the truth than the '
            f'{ORDINALS[lost]}, "{self.names[lost]}", {level}.'
        )

    @functools.cached_property
    def contributions(self) -> pd.Series:
        """What each row or cluster adds to `lr`. A row of frequency weight m counts m times."""
        sample = self.pair.sample
        keys, ratios, counts = unit_ratios(self.pair)
        if sample.sampling.clusters:
            labels, name = sample.sampling.cluster_labels, sample.sampling.clusters[0]
        else:
            labels, name = sample.index, None
        index = pd.Index(keys if labels is None else labels.take(keys))
        return pd.Series(ratios * counts, index if name is None else index.rename(name), name="lr")
