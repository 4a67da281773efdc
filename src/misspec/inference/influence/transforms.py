"""Transforms of a regression's variables that would shorten the tails of its influence."""

from collections.abc import Collection, Iterator

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import HasResponse, Response
from misspec.estimation.estimate import Estimate
from misspec.formula.expression import Factor, Lookup, quoted
from misspec.models.regression.means import HasMean

TYPICAL_ROWS = 20_000
"""On how many rows to judge a variable's shape."""
SKEWED = 0.75
"""A variable of less skewness gains little from a log."""


def suggested_transforms(estimate: Estimate, names: Collection[str]) -> list[str]:
    """For these parameters: logs of their own variables, and then a log of the response."""
    model = estimate.model
    if not (isinstance(model, HasMean) and isinstance(model, HasResponse)):
        return []
    size = min(TYPICAL_ROWS, 2**22 // len(model.names))
    rows = estimate.sample.thinned(size).table
    return [*_of_covariates(model, rows, names), *_of_response(model, model.response(rows))]


def _of_covariates(model: HasMean, rows: Block, names: Collection[str]) -> Iterator[str]:
    prefix, part = model.family.parts[0]
    design, basis = model.encoder.designs[part], model.encoder.standardisers[part].basis
    x = model.encoder.stored(rows.columns, part)
    for place, (name, recipe) in enumerate(zip(design.names, design.recipes, strict=True)):
        if prefix + name not in names or len(recipe.codings) != 1 or recipe.codings[0].levels is not None:
            continue
        if column := _column_name(recipe.codings[0].factor):
            unit = np.eye(1, len(basis), place)[0]
            values = (np.linalg.solve(basis, unit)[None] @ x)[0]
            values = np.round(values / np.abs(values).max(), 10)  # undoing the basis blurs zeros
            if len(np.unique(values)) > 2 and _skewness(values) > SKEWED:
                yield f"{_log(column, values)} in place of {column}"


def _of_response(model: HasMean, response: Response | None) -> Iterator[str]:
    family = model.family
    if response is None or family.response != "numbers" or family.columns or response.censoring is not None:
        return
    column = _column_name(model.encoder.formula.response)
    if column and _skewness(response.values) > SKEWED:
        of_model = "" if family.name == "gaussian" else " of a gaussian model"
        yield f"{_log(column, response.values)} as the response{of_model}"


def _column_name(factor: Factor) -> str | None:
    """As a formula takes it. None for an expression, which is a transform already."""
    if not isinstance(factor.node, Lookup):
        return None
    return factor.node.name if factor.node.name.isidentifier() else quoted(factor.node.name)


def _log(column: str, values: Array) -> str:
    function = "log" if values.min() > 0 else "log1p" if values.min() == 0 else "np.arcsinh"
    return f"{function}({column})"


def _skewness(values: Array) -> float:
    deviations = values - values.mean()
    deviations /= np.abs(deviations).max() or 1.0
    return float(np.mean(deviations**3) / (np.mean(deviations**2) ** 1.5 or 1.0))
