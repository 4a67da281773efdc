"""Predictions, average marginal effects and contrasts, with the fit's own robust errors."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.tolerances import FULL_LEVERAGE
from misspec.errors import InferenceError, MisspecError, SpecificationError, listing
from misspec.inference.covariance.estimators import lone_shares
from misspec.inference.effects.averages import Averages, RowQuantities, averages, errors_and_dfs, mean_of_rows
from misspec.inference.effects.contrasts import Effect, chosen_effects
from misspec.inference.effects.population import Population, broadcast
from misspec.inference.effects.smearing import smeared
from misspec.inference.estimates import Fitted
from misspec.inference.hypotheses.delta import Delta
from misspec.inference.laws import critical_value, probability
from misspec.io.table import Columns
from misspec.models.regression.means import Change, Mean, MeanOfRows
from misspec.models.regression.variables import Variables
from misspec.result import Plottable
lazy from misspec.inference.absorbed.averages import with_certain_rows
lazy from misspec.inference.absorbed.means import with_effects
lazy from misspec.inference.absorbed.predictions import errors_of_rows, placed, with_spread
lazy from misspec.inference.absorbed.variables import estimable_choice, require_not_held
lazy from misspec.inference.hierarchical.by_row import as_rows, averaged
lazy from misspec.inference.hierarchical.in_groups import InGroups, OverPosteriors

STATISTICS = ("estimate", "se", "lower", "upper")
"""The columns of a table of predictions."""


@dataclass(frozen=True, eq=False, repr=False)
class Effects(Delta, Plottable):
    """Effects on the expected response, averaged over rows.

    A slope has its variable's name, a contrast is "g[b - a]", and a rise of 10 is "x[+10]". For a response of
    levels there is one of each for every level's probability, named "LEVEL:x".
    """

    model: str
    averaged_over: str
    fixed_rows: bool
    """Whether the errors leave out the chance that other rows might have been sampled."""
    notes: tuple[str, ...] = ()
    is_ratio: bool = False
    """Whether they are ratios, named as "g[b / a]". Tests and intervals then go by their logs."""

    view = "effects"
    exported = ("model", *Delta.exported, "averaged_over", "fixed_rows", "is_ratio", "notes")

    @property
    def null(self) -> pd.Series:
        return super().null + self.is_ratio

    @property
    def pvalues(self) -> pd.Series:
        return self._logs.pvalues if self.is_ratio else super().pvalues

    def conf_int(self, confidence_level: float = 0.95) -> pd.DataFrame:
        if self.is_ratio:
            return self._logs.conf_int(confidence_level).map(np.exp)
        return super().conf_int(confidence_level)

    @property
    def _logs(self) -> Effects:
        return replace(self, params=self.params.map(np.log), se=self.se / self.params, is_ratio=False)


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
    (fit, mean), level = _mean_of(fit, conditional, data), probability("confidence_level", confidence_level)
    mean = smeared(fit, mean) if original_scale else mean
    _ = fit.dfs  # they need a pass over the fitted rows, which must not start inside another
    is_as_fitted = data is None and weights is None and subset is None and not at
    is_as_fitted &= not (average and fit.estimate.given is not None)
    population = None if is_as_fitted else _population(fit, mean, data, at, weights, subset, average)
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
        quantities = RowQuantities(totals, values, _stays_in_row(fit, mean, at or ()), mean.block_rows)
        found = _averages(fit, mean, quantities, population, fixed_rows)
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
    if isinstance(rows, OverPosteriors) and rows.is_averaged and not rows.mean.levels:
        error, _ = _errors_and_margins(fit, rows, slopes, level)
        limits = _intervals(fit, replace(rows, is_averaged=False), level)[2:]  # the posterior's quantiles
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


def marginal_effects(
    fit: Fitted,
    variables: str | Sequence[str] | Mapping[str, Any] | None = None,
    *,
    data: Any = None,
    at: Mapping[str, Any] | None = None,
    weights: Any = None,
    subset: str | None = None,
    fixed_rows: bool = False,
    conditional: bool = False,
    ratio: bool = False,
    original_scale: bool = False,
) -> Effects:
    """The average effect of each original variable on the expected response, through every term it enters.

    Parameters
    ----------
    fit
        A fit of a formula.
    variables
        Which ones, by default all in the formula. A number gets its slope, and a category or a 0/1 variable
        gets contrasts with its reference. A dict chooses for each: "slope", a rise such as 10, or a list of
        values whose first is the reference.
    data
        The rows to average over, by default those of the fit, with its weights.
    at
        Values to give some variables in every row.
    weights
        For the rows of `data`. By default they are in the column that weighted the fit, if there is one.
    subset
        Average over the fitted rows that meet this condition on the formula's variables, such as "age > 65".
    fixed_rows
        By default the errors include the sampling of the fitted rows, so they are for the population's
        average. True makes them for the average in these very rows. Rows given as `data` are always fixed.
    conditional
        With random effects, give the effect on `predict(conditional=True)`, for these very rows and groups.
        For one group, pass its rows as `data`.
    ratio
        Give ratios of average responses, such as risk ratios, in place of differences. A number then gets the
        ratio for a rise of 1, unless `variables` gives another.
    original_scale
        For a gaussian model of log(y), give effects on the expected y, as in `predict`.

    Returns
    -------
    Effects
        The effects as `params`, with their `se`, intervals and p-values.

    Examples
    --------
    >>> import misspec as ms
    >>> fit = ms.fit("mdvis ~ idp + disea", "examples/randhie.csv", "poisson")
    >>> ms.marginal_effects(fit).params.round(2).to_dict()
    {'idp[1 - 0]': -0.53, 'disea': 0.12}
    """
    fit, mean = _mean_of(fit, conditional, data)
    mean = smeared(fit, mean) if original_scale else mean
    population = _population(fit, mean, data, at, weights, subset, is_averaged=True)
    if fit.estimate.absorbing:
        population, variables = estimable_choice(fit, population, variables)
        if ratio or not mean.model.family.traits.least_squares:  # otherwise the effects cancel
            require_not_held(fit, population)
    effects = chosen_effects(population, _typical(fit, population), variables, mean.block_rows)
    effects = [_as_ratio(fit, mean, population, effect) for effect in effects] if ratio else effects
    prefixes = [f"{level}:" for level in mean.levels] or [""]
    labels = [prefix + label for prefix in prefixes for effect in effects for label in effect.labels]

    def of_effects(function: Callable[[Effect, MeanOfRows, Columns], Array], block: Block) -> Array:
        columns, encoded = population.read(block)
        rows = mean.on(encoded)
        found = np.concatenate([function(effect, rows, columns) for effect in effects])
        return found.swapaxes(0, 1).reshape(len(labels), -1)

    stays = [_stays_in_row(fit, mean, [effect.variable.name, *population.at]) for effect in effects]
    quantities = RowQuantities(
        functools.partial(of_effects, Effect.totals),
        functools.partial(of_effects, Effect.in_rows),
        np.tile(np.repeat(stays, [len(effect.labels) for effect in effects]), len(prefixes)),
        mean.block_rows,
    )
    found = _averages(fit, mean, quantities, population, fixed_rows)
    if ratio:
        means = [effect.means for effect in effects if effect.means is not None]
        ratios = np.concatenate([each[1:] / each[0] for each in means]).T.ravel()
        if fit.estimate.absorbing:  # a linearised log is zero, less the bias
            ratios *= np.exp(found.values)
        found = Averages(ratios, ratios * found.errors, found.dfs, found.matrix * np.outer(ratios, ratios))
    notes = [effect.note for effect in effects]
    if original_scale:
        notes.append("These are effects on the response itself, not on its log, by Duan's smearing.")
    return Effects(
        pd.Series(found.values, labels, name="estimate"),
        pd.Series(found.errors, labels, name="se"),
        pd.Series(found.dfs, labels, name="df", dtype=float),
        pd.DataFrame(found.matrix, labels, labels),
        fit.covariance.description,
        fit.model,
        _description(population) + ", in their own groups" * conditional,
        fixed_rows or conditional or data is not None,
        (*filter(None, notes), *population.notes),
        ratio,
        long_tailed=fit.long_tailed_in(_parameters_of(fit, mean)),
    )


def _averages(
    fit: Fitted, mean: Mean, quantities: RowQuantities, population: Population | None, fixed_rows: bool
) -> Averages:
    if isinstance(mean, InGroups):
        return mean.averages(fit, quantities, population)
    return averages(fit, quantities, population, fixed_rows)


def _as_ratio(fit: Fitted, mean: Mean, population: Population, effect: Effect) -> Effect:
    effect = effect if effect.values or effect.rise is not None else replace(effect, rise=1)

    def totals(block: Block) -> Array:
        columns, encoded = population.read(block)
        rows = mean.on(encoded)
        found = effect.at_each(encoded, columns, lambda to: rows.total(to, encoded.row_weights))
        return found.reshape(-1, found.shape[-1])

    means = mean_of_rows(fit, totals, population, mean.block_rows)[0][:, 0]
    if not (means > 0).all():
        raise InferenceError(
            f"The average response is not positive at every value of {effect.variable.name}, so a ratio "
            "means nothing. Remove ratio."
        )
    return replace(effect, means=means.reshape(-1, max(len(mean.levels), 1)))


def _stays_in_row(fit: Fitted, mean: Mean, changed: Iterable[str]) -> bool:
    """Whether changing these variables keeps each parameter that rests on one unit to that unit's rows."""
    if (alone := fit.covariance.alone) is None:
        return True
    if mean.jacobian is not None:
        return False
    variables, model = Variables(mean.model), mean.model
    for variable in map(variables.variable, changed):
        for place, (_, part) in zip(model.slices, model.family.parts, strict=True):
            if (rows := variable.bases.get(part)) is not None:
                shares = lone_shares(rows, alone[place, place], fit.estimate.inverse_hessian[place, place])
                if (shares > FULL_LEVERAGE).any():
                    return False
    return True


def _parameters_of(fit: Fitted, mean: Mean) -> Array:
    """Contrasts that involve just the parameters on which the mean depends."""
    used = np.zeros(len(mean.theta), dtype=bool)
    slices = mean.model.slices
    for j in mean.steps:
        used[slices[j] if j < len(slices) else slices[-1].stop + j - len(slices)] = True
    return fit.estimate.basis[:, mean.chained(np.eye(len(used))[used]).any(axis=0)].T


def _mean_of(fit: Fitted, conditional: bool, data: Any) -> tuple[Fitted, Mean]:
    """With the fit whose observations are the rows."""
    if not isinstance(fit, Fitted):
        raise SpecificationError(
            f"The first argument must be one fit, not a {type(fit).__name__}. Of a stack, pass one of its "
            "fits."
        )
    if conditional:
        return as_rows(fit), InGroups.of_fit(fit, broadcast(data))
    if fit.estimate.absorbing:
        return with_effects(fit)
    if fit.sampling.group:
        return averaged(fit)
    return fit, Mean.of(fit.estimate.model, fit.estimate.theta, fit.estimate.sample)


def _population(
    fit: Fitted, mean: Mean, data: Any, at: Any, weights: Any, subset: Any, is_averaged: bool
) -> Population:
    variables, at = Variables(mean.model), {} if at is None else at
    if weights is not None and (data is None or not is_averaged):
        raise SpecificationError("weights are for averages over the rows of data. Remove them.")
    if subset is not None and not is_averaged:
        raise SpecificationError("subset is for averages. Add average=True, or pass the rows as data.")
    if data is None:
        rows = with_certain_rows(fit) if is_averaged and fit.estimate.absorbing else fit
        population = Population.fitted(rows, variables, at)
        if (count := rows.sample.nobs - fit.sample.nobs) > 0:
            note = f"The average counts {count:,} rows that the fit dropped as certain. Nothing changes them."
            population = replace(population, notes=(note,))
    else:
        fitted_weights = fit.estimate.sample.sampling.weights if is_averaged else None
        population = Population.given(data, variables, at, weights, fitted_weights)
        population = mean.with_ids(population) if isinstance(mean, InGroups) else population
        if fit.estimate.absorbing:
            population = placed(fit.estimate, population, data)
    return population if subset is None else population.among(subset)


def _typical(fit: Fitted, population: Population) -> Population:
    """What kind a variable is, and its scale, are best judged on the fitted rows."""
    if population.n_given is None:
        return population
    try:
        fitted = Population.fitted(fit, population.variables, {})
        return replace(fitted, sample=fitted.sample.held()) if fitted.sample.fits_in_memory else fitted
    except MisspecError, OSError:
        return population


def _description(population: Population) -> str:
    sample = population.sample
    text = f"the {sample.nobs:,} rows {'of the fit' if population.n_given is None else 'given'}"
    if population.subset is not None:
        text = f"the rows of the fit where {population.subset.expr}"
    weighted = f", weighted by {sample.sampling.weights}" if sample.sampling.weights else ""
    held = listing(f"{name} = {value}" for name, value in population.at.items())
    return text.replace("the 1 rows", "the one row") + weighted + (held and f", with {held}")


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
