"""`HAC`, and the timeline that it gives to the rows of a fit."""

import functools
import numbers
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import HasSeries
from misspec.core.model import Model
from misspec.core.sample import Sample
from misspec.core.timeline import Timeline
from misspec.errors import DataError, InferenceError, SpecificationError
from misspec.io.columns.periods import FEWEST_NEIGHBOURS, period_numbers
from misspec.io.data import as_table
from misspec.io.rows import GROUP, by_columns, role_values
from misspec.io.table import Column, Table, unmasked

MOST_MARKS = 2**16
"""About how many rows of a long series have their rank kept. The others' are interpolated."""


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
        The name of the column or index of periods, or an array with one for each row: numbers, dates, or
        labels such as "2001Q1". The rows may then be in any order, and those of one period are summed
        (Driscoll and Kraay). By default each row is the next period, and a dropped row leaves a gap.

    Notes
    -----
    Blocks are made so long that they miss at most 10% of the most persistent variance, and each direction is
    then scaled up by what they miss. For n periods there are at most 0.4 n^(2/3) blocks, up to 512, and at
    least 8. A note says if even 8 miss over 10%.

    Without lags, only the order of the times matters. With lags, periods that have no rows are gaps, and one
    lag is:

    - for numbers, times of day and durations, the least step between them;
    - for pandas periods and labels such as 2001Q1, Q1 2001, 2001H1, 2001-03, 2001m3, Mar 2001 or 2001-W05,
      the least step in those units, as it is for digits such as 19901, 199001 or 19900131;
    - for dates with at most one in a month or a week, the least step in months or weeks;
    - for other dates a day, skipping days of the week that never occur, so that a holiday is a gap;
    - for an ordered categorical, a level.

    Other labels, ambiguous dates and fitted rows with no time are refused. So are lags where the times are
    not whole steps apart, or where under a quarter of the periods are followed by the next.

    `score_test` uses the fit's lags or blocks. `compare` and `rank` use long-run variances (Rivers and Vuong
    2002), from blocks if any fit has them and else with the most lags. `check` and `gimt` take as many blocks
    as the persistence allows, and at least 10. `bootstrap` resamples blocks, and does not vouch for a series
    with room for under 20. `influence` leaves out single rows.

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


def with_periods(cov: str | HAC, data: Any, model: Model, sample: Sample) -> str | Timeline:
    """A choice of covariance, with the periods of a HAC read from the data. A fit's sample keeps its time."""
    hac = HAC() if cov == "hac" else cov
    if not isinstance(hac, HAC):
        return hac
    if hac.time is None and sample.sampling.timeline is not None:
        hac = replace(hac, time=sample.sampling.timeline.time)
    return timeline_of(hac, data, model, sample)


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
        timeline = Timeline(cov.lags, cov.time, periods)
        if isinstance(model, HasSeries):
            _require_series_in_order(model, sample.table.sorted_by_row(), timeline, name)
        return timeline
    _require_time_order(sample)
    if (by := sample.sampling.by) is not None:
        groups = [_column(source, data, sample) for source in by_columns(by)]
        return Timeline(cov.lags, period_of_row=_places_in_groups(*groups))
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
    find = _mark_rows if timeline.period_of_row is None else functools.partial(_mark_periods, timeline)
    marks, n_neighbours = find(sample)
    n_periods = int(marks[1, -1]) + 1
    if n_periods < 2:
        raise InferenceError("All rows are in one period, and HAC needs several. Use another covariance.")
    if timeline.lags is not None and timeline.lags >= n_periods:
        raise InferenceError(
            f"HAC has {timeline.lags:,} lags but there are only {n_periods:,} {timeline.period}s. Use fewer."
        )
    if timeline.lags and n_neighbours < FEWEST_NEIGHBOURS * (n_periods - 1):
        raise InferenceError(
            f"Most fitted rows are several {timeline.period}s apart, with others left out between them, so "
            "the length of a lag is unclear. Fit a table of these rows alone, or leave out the lags."
        )
    return replace(timeline, n_periods=n_periods, marks=marks.astype(float))


def _mark_periods(timeline: Timeline, sample: Sample) -> tuple[Array, int]:
    """The `marks` of a timeline, and how many of its periods are followed by the very next one."""
    periods = np.unique(np.concatenate(sample.total(lambda b: [pd.unique(timeline.periods(b))], 2**18)))
    return np.stack([periods, np.arange(len(periods))]), int(np.sum(np.diff(periods) == 1))


def _mark_rows(sample: Sample) -> tuple[Array, int]:
    """The same where rows are periods. A stream may be long, so each stretch has its first row marked."""
    stretch = -(-sample.n_rows // MOST_MARKS)

    def of_block(block: Block) -> tuple[list[Array], list[int], int]:
        starts = np.flatnonzero(np.diff(block.rows // stretch, prepend=-1))
        pieces = np.stack([block.rows[starts], np.diff(starts, append=len(block))])
        return [pieces], [block.rows[-1]], int(np.sum(np.diff(block.rows) == 1))

    pieces, ends, n_neighbours = sample.total(of_block, 2**18)
    firsts, counts = np.hstack(pieces)
    is_first = np.diff(firsts // stretch, prepend=-1) > 0  # a stretch may span blocks
    marks = np.stack([firsts, np.cumsum(counts) - counts])[:, is_first]
    return np.column_stack([marks, [ends[-1], sample.n_rows - 1]]), n_neighbours


def _require_time_order(sample: Sample) -> None:
    """Rows are taken as they come, which is surely a mistake if their index has dates in another order."""
    if (index := sample.index) is None:
        return
    for level in range(index.nlevels):
        if isinstance(dated := index.get_level_values(level), pd.DatetimeIndex | pd.PeriodIndex):
            break
    else:
        return
    table = sample.table.take(np.argsort(sample.table.rows))
    dates = pd.Series(dated[table.rows]).groupby(table.columns.get(GROUP, 0 * table.rows))
    if not (dates.is_monotonic_increasing | dates.is_monotonic_decreasing).all():
        time = "data.index" if index.nlevels == 1 else f"data.index.get_level_values({level})"
        raise DataError(
            "HAC takes each row as the next period, but the dates in the index are out of order. Pass "
            f"cov=ms.HAC(time={time}), or sort the rows by date."
        )


def _require_series_in_order(model: HasSeries, table: Block, timeline: Timeline, name: str) -> None:
    periods = pd.Series(timeline.periods(table)).groupby(model.series_of(table))
    if not periods.is_monotonic_increasing.all():
        raise DataError(
            f"The likelihood reads each series in the table's order, which is not that of {name}. Sort the "
            "rows by it."
        )


def _column(source: Any, data: Any, sample: Sample) -> Column:
    """The values for all the rows of the user's table, fitted or not. A name may be that of the index."""
    if isinstance(source, str):
        table = as_table(data)
        if sample.index is not None and table.index is not None and not table.index.equals(sample.index):
            raise DataError("The data have changed since the fit. Fit again.")
        if source in table.names or table.index is None or source not in table.index.names:
            return table.read([source], [source])[0][source]
        source = table.index.get_level_values(source)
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


def _places_in_groups(*groups: Column) -> Array:
    """Each group of `by` is a series of its own, whatever rows lie between its own."""
    codes = [pd.factorize(values)[0] for values in groups]
    return np.asarray(pd.Series(codes[0]).groupby(codes).cumcount())
