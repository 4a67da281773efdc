"""What predictions and effects share: a fit's expected response, and the rows to take it in."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from misspec.core.tolerances import FULL_LEVERAGE
from misspec.errors import SpecificationError
from misspec.inference.covariance.estimators import lone_shares
from misspec.inference.effects.averages import Averages, RowQuantities, averages
from misspec.inference.effects.population import Population, broadcast
from misspec.inference.effects.smearing import smeared
from misspec.inference.estimates import Fitted
from misspec.models.regression.means import Mean
from misspec.models.regression.variables import Variables
lazy from misspec.inference.absorbed.averages import with_certain_rows
lazy from misspec.inference.absorbed.means import with_effects
lazy from misspec.inference.absorbed.predictions import placed
lazy from misspec.inference.hierarchical.by_row import as_rows, averaged
lazy from misspec.inference.hierarchical.in_groups import InGroups


def mean_of(fit: Fitted, data: Any, conditional: bool, original_scale: bool) -> tuple[Fitted, Mean]:
    """With the fit whose observations are the rows."""
    if not isinstance(fit, Fitted):
        raise SpecificationError(
            f"The first argument must be one fit, not a {type(fit).__name__}. Of a stack, pass one of its "
            "fits."
        )
    mean: Mean
    if conditional:
        fit, mean = as_rows(fit), InGroups.of_fit(fit, broadcast(data))
    elif fit.estimate.absorbing:
        fit, mean = with_effects(fit)
    elif fit.sampling.group:
        fit, mean = averaged(fit)
    else:
        mean = Mean.of(fit.estimate.model, fit.estimate.theta, fit.estimate.sample)
    return fit, smeared(fit, mean) if original_scale else mean


def population_of(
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
        if mean.is_conditional:
            assert isinstance(mean, InGroups)
            population = mean.with_ids(population)
        if fit.estimate.absorbing:
            population = placed(fit.estimate, population, data)
    return population if subset is None else population.among(subset)


def averages_of(
    fit: Fitted, mean: Mean, quantities: RowQuantities, population: Population | None, fixed_rows: bool
) -> Averages:
    if mean.is_conditional:
        assert isinstance(mean, InGroups)
        return mean.averages(fit, quantities, population)
    return averages(fit, quantities, population, fixed_rows)


def stays_in_row(fit: Fitted, mean: Mean, changed: Iterable[str]) -> bool:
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
