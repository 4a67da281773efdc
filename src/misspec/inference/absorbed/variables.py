"""Variables that the absorbed effects span, such as `treated` in `treated:post`.

The effects hold such a variable's main effect, so nothing shows what changing it would do.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.tolerances import ABSORBED_COLUMN
from misspec.errors import InferenceError, listing
from misspec.inference.absorbed.requirements import absorbed_model
from misspec.inference.effects.population import Population
from misspec.inference.estimates import Fitted
from misspec.models.absorbed.projection import Projection

MOST_DUMMIES = 30
"""Each is as long as the data."""


def spanned_variables(fit: Fitted, population: Population) -> list[str]:
    block, names = (
        Population.fitted(fit, population.variables, {}).sample.table,
        population.variables.in_terms,
    )
    projection = Projection(absorbed_model(fit.estimate).panel(block).groupings, np.ones(len(block)))

    def is_spanned(columns: Array) -> bool:
        """Whether any combination of them is."""
        least = np.linalg.svdvals(projection.residuals(columns))[-1]
        return bool(least**2 <= ABSORBED_COLUMN * np.vecdot(columns, columns).max())

    return [name for name, values in block.sources(names).items() if is_spanned(_centred(values))]


def require_not_held(fit: Fitted, population: Population) -> None:
    if population.at:
        held = [name for name in spanned_variables(fit, population) if name in population.at]
        _refuse(held, "To average over the rows that have a value, use subset in place of at.")


def estimable_choice(fit: Fitted, population: Population, choice: Any) -> tuple[Population, Any]:
    """The variables to give effects for. By default the spanned ones are left out, with a note."""
    if not (spanned := spanned_variables(fit, population)):
        return population, choice
    remedy = "Ask for another variable, or give the term that holds it a column of its own."
    if choice is not None:
        asked = [choice] if isinstance(choice, str) else choice
        _refuse([name for name in spanned if name in asked], remedy)
        return population, choice
    if not (others := [name for name in population.variables.in_terms if name not in spanned]):
        _refuse(spanned, remedy)
    return replace(population, notes=(*population.notes, _reason(spanned))), others


def _centred(values: Any) -> Array:
    """A line for a number, or for each dummy of a category. One of many levels is judged by its codes."""
    lines = np.array([values.codes if isinstance(values, pd.Categorical) else values], float)
    if isinstance(values, pd.Categorical) and 2 < len(codes := np.unique(lines)) <= MOST_DUMMIES:
        lines = (lines == codes[1:, None]).astype(float)
    return lines - lines.mean(axis=1, keepdims=True)


def _reason(names: Collection[str]) -> str:
    return f"The effect of {listing(names)} cannot be told from the absorbed effects."


def _refuse(names: Collection[str], remedy: str) -> None:
    if names:
        raise InferenceError(f"{_reason(names)} {remedy}")
