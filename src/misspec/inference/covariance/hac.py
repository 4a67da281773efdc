"""`HAC`, and the timeline that it gives to the rows of a fit."""

import numbers
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.model import Model
from misspec.core.sample import Sample
from misspec.core.stream import rank
from misspec.core.timeline import Timeline
from misspec.errors import DataError, InferenceError, SpecificationError
from misspec.io.columns.periods import FEWEST_NEIGHBOURS, period_numbers
from misspec.io.data import as_table
from misspec.io.rows import GROUP, role_values
from misspec.io.table import Column, Table, unmasked

MOST_MARKS = 2**16
"""About how many periods of a long series are kept as places to cut it."""


@dataclass(frozen=True)
class HAC:
    """A covariance for time series and panels, to pass as `cov`.

    Parameters
    ----------
    lags
        By default, the series is cut into a few blocks of consecutive periods, fewer the more persistent
        the scores are, and the covariance is the jackknife of those blocks. A number gives Newey and West's
        covariance, in which lag j has weight 1 - j / (lags + 1).
    time
        The column of periods, or an array with one for each row: numbers, dates, or labels such as "2001Q1".
        The rows may then be in any order, and those of one period are summed (Driscoll and Kraay).
        By default each row is the next period, and a dropped row leaves a gap.

    References
    ----------
    Bester, C. A., Conley, T. G. and Hansen, C. B. (2011). Inference with dependent data using cluster
    covariance estimators. Journal of Econometrics, 165, 137-151.

    Newey, W. K. and West, K. D. (1987). A simple, positive semi-definite, heteroskedasticity and
    autocorrelation consistent covariance matrix. Econometrica, 55, 703-708.

    Driscoll, J. C. and Kraay, A. C. (1998). Consistent covariance matrix estimation with spatially dependent
    panel data. Review of Economics and Statistics, 80, 549-560.

    Examples
    --------
    >>> import misspec as ms
    >>> series = {"year": range(2001, 2017), "y": [1, 2, 4, 5, 4, 4, 6, 8, 9, 9, 9, 12, 11, 13, 15, 15]}
    >>> ms.fit("y ~ year", series, "gaussian", cov=ms.HAC(time="year")).covariance.description
    'HAC by the jackknife of 8 blocks of 2 periods'
    >>> ms.fit("y ~ year", series, "gaussian", cov=ms.HAC(2)).covariance.description
    'HAC with 2 Bartlett lags'
    """

    lags: int | None = None
    time: Any = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.lags is not None and (not isinstance(self.lags, numbers.Integral) or self.lags < 0):
            named = f" To name the periods, use time={self.lags!r}." if isinstance(self.lags, str) else ""
            raise SpecificationError(
                f"lags must be a whole number, zero or more, but it is {self.lags!r}.{named}"
            )


def with_periods(cov: str | HAC | Timeline, data: Any, model: Model, sample: Sample) -> str | Timeline:
    """A choice of covariance, with the periods of a HAC read from the data."""
    hac = HAC() if cov == "hac" else cov
    return timeline_of(hac, data, model, sample) if isinstance(hac, HAC) else hac


def timeline_of(cov: HAC, data: Any, model: Model, sample: Sample) -> Timeline:
    if model.observations != "rows":
        if cov.time is not None:
            raise SpecificationError(
                f"time gives each row a period, but this model's observations are {model.observations}. "
                "Put them in time order, and leave it out."
            )
        return Timeline(cov.lags, period_of_row=_one_after_another(sample))
    if cov.time is not None:
        name = repr(cov.time) if isinstance(cov.time, str) else "time"
        periods = period_numbers(_column(cov.time, data, sample), name, counts_gaps=cov.lags is not None)
        return Timeline(cov.lags, cov.time, periods)
    if (by := sample.sampling.by) is not None:
        return Timeline(cov.lags, period_of_row=_places_in_groups(_column(by, data, sample)))
    return Timeline(cov.lags)


def placed(sample: Sample, timeline: Timeline) -> Timeline:
    """The timeline, with the periods in which this sample has rows."""
    if sample.sampling.clusters:
        raise InferenceError(
            "HAC cannot go with clusters or strata. For a panel, leave them out and name the periods as "
            "time: all rows of nearby periods may then depend on each other."
        )
    if sample.has_counts and timeline.time is None:
        raise InferenceError(
            "HAC takes each row as one period, so it cannot go with frequency weights unless time names the "
            "periods. Add it, or leave out the weights."
        )
    is_by_position = timeline.period_of_row is None
    share = MOST_MARKS / sample.n_rows if is_by_position else 1.0

    def of_block(block: Block) -> list[Array]:
        periods = pd.unique(timeline.periods(block))
        return [periods[rank(periods // 4) <= share]]  # in fours, so that neighbours show

    marks = np.unique(np.concatenate(sample.total(of_block, 2**18)))
    n_periods = sample.n_rows if is_by_position else len(marks)
    if n_periods < 2:
        raise InferenceError("All rows are in one period, and HAC needs several. Use another covariance.")
    if timeline.lags is not None and timeline.lags >= n_periods:
        raise InferenceError(
            f"HAC has {timeline.lags:,} lags but there are only {n_periods:,} {timeline.period}s. Use fewer."
        )
    if timeline.lags and np.mean(np.diff(marks) == 1) < FEWEST_NEIGHBOURS:
        raise InferenceError(
            f"Most fitted rows are several {timeline.period}s apart, with others left out between them, so "
            "the length of a lag is unclear. Fit a table of these rows alone, or leave out the lags."
        )
    return replace(timeline, n_periods=n_periods, marks=marks[:: max(len(marks) // MOST_MARKS, 1)].copy())


def _column(source: Any, data: Any, sample: Sample) -> Column:
    """The values for all the rows of the user's table, fitted or not."""
    if isinstance(source, str):
        table = as_table(data)
        if sample.index is not None and table.index is not None and not table.index.equals(sample.index):
            raise DataError("The data have changed since the fit. Fit again.")
        return table.read([source], [source])[0][source]
    n_rows = sample.n_rows if data is None else _count_rows(as_table(data))
    return unmasked(role_values("time", source, {}, n_rows, sample.index), as_labels=True)


def _count_rows(table: Table) -> int:
    first = table.names[0]
    return len(table.fetch([first], [first])[0][first])


def _one_after_another(sample: Sample) -> Array:
    """Observations that are made of several rows are consecutive periods, wherever they begin."""

    def of_block(block: Block) -> list[Array]:
        return [np.stack([block.rows, block.columns.get(GROUP, 0 * block.rows)])]

    positions, groups = np.hstack(sample.total(of_block, 2**18))
    order, periods = np.argsort(positions), np.zeros(positions.max() + 1, int)
    periods[positions[order]] = _places_in_groups(groups[order])
    return periods


def _places_in_groups(groups: Column) -> Array:
    """Each group of `by` is a series of its own, whatever rows lie between its own."""
    codes = pd.Series(pd.factorize(groups)[0])
    return np.asarray(codes.groupby(codes).cumcount())
