"""Average marginal effects and contrasts, with the fit's own robust errors."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.errors import InferenceError, MisspecError, listing
from misspec.inference.effects.averages import Averages, RowQuantities, mean_of_rows
from misspec.inference.effects.contrasts import Effect, chosen_effects
from misspec.inference.effects.expected import averages_of, mean_of, population_of, stays_in_row
from misspec.inference.effects.population import Population
from misspec.inference.estimates import Fitted
from misspec.inference.hypotheses.delta import Delta
from misspec.io.table import Columns
from misspec.models.regression.means import Mean, MeanOfRows
from misspec.result import Plottable
lazy from misspec.inference.absorbed.variables import estimable_choice, require_not_held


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
    fit, mean = mean_of(fit, data, conditional, original_scale)
    population = population_of(fit, mean, data, at, weights, subset, is_averaged=True)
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

    stays = [stays_in_row(fit, mean, [effect.variable.name, *population.at]) for effect in effects]
    quantities = RowQuantities(
        functools.partial(of_effects, Effect.totals),
        functools.partial(of_effects, Effect.in_rows),
        np.tile(np.repeat(stays, [len(effect.labels) for effect in effects]), len(prefixes)),
        mean.block_rows,
    )
    found = averages_of(fit, mean, quantities, population, fixed_rows)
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


def _parameters_of(fit: Fitted, mean: Mean) -> Array:
    """Contrasts that involve just the parameters on which the mean depends."""
    used = np.zeros(len(mean.theta), dtype=bool)
    slices = mean.model.slices
    for j in mean.steps:
        used[slices[j] if j < len(slices) else slices[-1].stop + j - len(slices)] = True
    return fit.estimate.basis[:, mean.chained(np.eye(len(used))[used]).any(axis=0)].T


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
