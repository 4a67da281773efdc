"""The expected response in each row, or on average, with the fit's own robust errors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.inference.effects.averages import RowQuantities, errors_and_dfs
from misspec.inference.effects.expected import averages_of, mean_of, population_of, stays_in_row
from misspec.inference.estimates import Fitted
from misspec.inference.laws import critical_value, probability
from misspec.models.regression.means import Change, Mean, MeanOfRows
lazy from misspec.inference.absorbed.predictions import errors_of_rows, with_spread
lazy from misspec.inference.absorbed.variables import require_not_held

STATISTICS = ("estimate", "se", "lower", "upper")
"""The columns of a table of predictions."""


def predict(
    fit: Fitted,
    data: Any = None,
    *,
    at: Mapping[str, Any] | None = None,
    average: bool = False,
    weights: Any = None,
    subset: str | None = None,
    fixed_rows: bool = False,
    conditional: bool = False,
    original_scale: bool = False,
    confidence_level: float = 0.95,
) -> pd.DataFrame:
    """The expected response in each row: its `estimate`, `se`, and an interval from `lower` to `upper`.

    For a multinomial or ordered response, each of the four has a column for every level's probability.
    With absorbed effects, each row must be of levels that the fit has seen. Its error is NaN if one of its
    effects rests on a single cluster, and all is NaN if the fit dropped its level.

    Parameters
    ----------
    fit
        A fit of a formula.
    data
        The rows to predict, by default those of the fit. A row with a missing value gets NaN.
    at
        Values to give some variables in every row.
    average
        Give the average over the rows, as one row.
    weights, subset, fixed_rows
        For the average, as in `marginal_effects`.
    conditional
        With random effects, average over the posterior of each row's own group, which for a new group is the
        prior. The interval is then for that one group. By default, average over all groups.
    original_scale
        For a gaussian model of log(y), give the expected y, by Duan's smearing.
    confidence_level
        Of the intervals.

    Returns
    -------
    pandas.DataFrame
        With the index of the rows.

    Examples
    --------
    >>> import misspec as ms
    >>> fit = ms.fit("mdvis ~ idp + disea", "examples/randhie.csv", "poisson")
    >>> ms.predict(fit, {"idp": [0, 1], "disea": 10}).round(2)
       estimate    se  lower  upper
    0      2.73  0.03   2.66   2.80
    1      2.24  0.05   2.14   2.35
    """
    fit, mean = mean_of(fit, data, conditional, original_scale)
    level = probability("confidence_level", confidence_level)
    _ = fit.dfs  # they need a pass over the fitted rows, which must not start inside another
    is_as_fitted = data is None and weights is None and subset is None and not at
    is_as_fitted &= not (average and fit.estimate.given is not None)
    population = None if is_as_fitted else population_of(fit, mean, data, at, weights, subset, average)
    if population is not None and fit.estimate.absorbing:
        require_not_held(fit, population)
    sample = fit.estimate.sample if population is None else population.sample

    def rows_of(block: Block) -> MeanOfRows:
        return mean.on(block if population is None else population.read(block)[1])

    def totals(block: Block) -> Array:
        return rows_of(block).total(Change(), block.row_weights)

    def values(block: Block) -> Array:
        rows = rows_of(block)
        return rows.value(rows.predictors)

    def each_row(block: Block) -> tuple[list[Array], list[Array]]:
        return [block.rows], [_intervals(fit, rows_of(block), level)]

    if average:
        quantities = RowQuantities(totals, values, stays_in_row(fit, mean, at or ()), mean.block_rows)
        found = averages_of(fit, mean, quantities, population, fixed_rows)
        value, error = found.values[:, None], found.errors[:, None]
        margin = error * critical_value(level, found.dfs)[:, None]
        limits = _limits(mean, value, margin, logs=mean.model.family.discrete)
        return _frame(mean, np.stack([value, error, *limits]), pd.Index(["average"]))
    if fit.estimate.absorbing:
        sample = with_spread(fit, sample, is_fitted=data is None)
    positions, pieces = sample.total(each_row, mean.block_rows)
    frame = _frame(mean, np.concatenate(pieces, axis=-1), pd.Index(np.concatenate(positions))).sort_index()
    if population is not None and population.n_given is not None:
        frame = frame.reindex(range(population.n_given))
    return frame if sample.index is None else frame.set_axis(sample.index[frame.index])


def _frame(mean: Mean, values: Array, index: pd.Index) -> pd.DataFrame:
    columns = pd.MultiIndex.from_product([STATISTICS, mean.levels]) if mean.levels else STATISTICS
    return pd.DataFrame(values.reshape(-1, len(index)).T, index, columns)


def _intervals(fit: Fitted, rows: MeanOfRows, level: float) -> Array:
    """Shape (4, L, n). Intervals are made on a scale on which they cannot leave the mean's range."""
    value, slopes = rows.value(rows.predictors), rows.slopes(rows.predictors)
    if not rows.mean.levels and (central := rows.at_centre()):
        error, _ = _errors_and_margins(fit, rows, slopes, level)
        limits = _intervals(fit, central, level)[2:]  # the posterior's quantiles
        return np.stack([value, error, *limits])
    if rows.mean.levels or any(0 < j < len(rows.mean.model.slices) for j in rows.mean.steps):
        error, margin = _errors_and_margins(fit, rows, slopes, level)
        return np.stack([value, error, *_limits(rows.mean, value, margin, logs=True)])
    own = slopes.get(0, np.zeros_like(value))
    relative = {j: np.where(own == 0, 0.0, slope / own) for j, slope in slopes.items()}
    error, margin = _errors_and_margins(fit, rows, relative | {0: np.ones_like(value)}, level)
    first, *others = rows.predictors
    ends = [rows.value([first + sign * margin, *others]) for sign in (-1, 1)]
    return np.stack([value, error * np.abs(own), np.minimum(*ends), np.maximum(*ends)])


def _limits(mean: Mean, value: Array, margin: Array, logs: bool) -> list[Array]:
    """Symmetric in the log-odds of a probability, the log of a positive mean if `logs`, or else the mean."""
    plain = [value - margin, value + margin]
    with np.errstate(all="ignore"):
        if mean.levels or mean.model.family.response == "binary":
            limits = [expit(logit(value) + sign * margin / (value * (1 - value))) for sign in (-1, 1)]
        else:
            limits = [
                value * np.exp(sign * margin / np.where(logs & (value > 0), value, np.nan))
                for sign in (-1, 1)
            ]
    return list(np.where(np.isnan(limits), plain, limits))


def _errors_and_margins(
    fit: Fitted, rows: MeanOfRows, slopes: Mapping[int, Array], level: float
) -> tuple[Array, Array]:
    gradients = rows.gradients(slopes)
    if fit.estimate.absorbing:
        errors, dfs = errors_of_rows(fit, rows.block, gradients)
    else:
        errors, dfs = errors_and_dfs(fit, gradients)
    errors = np.hypot(errors, np.sqrt(rows.other_variance(slopes)))
    distinct, places = np.unique(dfs, return_inverse=True)  # most are the same, and a quantile is slow
    return errors, errors * critical_value(level, distinct)[places].reshape(dfs.shape)
