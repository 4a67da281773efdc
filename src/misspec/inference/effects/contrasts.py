"""Which change in each variable to report: a slope, a rise, or contrasts of some values."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block, source_key
from misspec.errors import SpecificationError, listing
from misspec.inference.effects.population import Population, require_variable
from misspec.models.regression.means import Change, MeanOfRows
from misspec.models.regression.outcomes import as_typed
from misspec.models.regression.variables import Variable


@dataclass(frozen=True, eq=False)
class Effect:
    """Contrasts of `values` with the first, or else the effect of a `rise`, or else the slope."""

    variable: Variable
    rise: float | None = None
    values: Sequence[Any] = ()
    note: str = ""
    means: Array | None = None
    """For a ratio, the average response at each value, (values, L). The effect linearises its log."""

    @property
    def labels(self) -> list[str]:
        name, sign = self.variable.name, "-" if self.means is None else "/"
        if self.values:
            first, *others = map(as_typed, self.values)
            return [f"{name}[{other} {sign} {first}]" for other in others]
        return [name if self.rise is None else f"{name}[{self.rise:+g}]"]

    def totals(self, rows: MeanOfRows, columns: Mapping[str, Any]) -> Array:
        """Shape (number of labels, L, 1 + k)."""
        weights = rows.block.row_weights
        return self._of(
            rows.block,
            columns,
            lambda rate: rows.total_rate(rate, weights),
            lambda to: rows.total(to, weights),
        )

    def in_rows(self, rows: MeanOfRows, columns: Mapping[str, Any]) -> Array:
        """Shape (number of labels, L, n)."""
        return self._of(rows.block, columns, rows.rate, lambda to: rows.value(rows.changed(to)))

    def _of(
        self,
        block: Block,
        columns: Mapping[str, Any],
        slope: Callable[[Change], Array],
        level: Callable[[Change], Array],
    ) -> Array:
        if not self.values and self.rise is None:
            return slope(self.variable.rate(dict(columns), block.rows))[None]
        levels = self.at_each(block, columns, level) / (1 if self.means is None else self.means[..., None])
        return levels[1:] - levels[0]

    def at_each(self, block: Block, columns: Mapping[str, Any], level: Callable[[Change], Array]) -> Array:
        """`level` at each of the values, or else before and after the rise."""
        own = columns[self.variable.name]
        change = self.variable.changes(dict(columns), block.rows)
        constants = [self.variable.among.constant(self.variable.name, v, len(own)) for v in self.values]
        return np.stack([level(change(values)) for values in constants or [own, own * 1.0 + self.rise]])


def chosen_effects(population: Population, typical: Population, choice: Any, block_rows: int) -> list[Effect]:
    variables = population.variables
    names = variables.in_terms if choice is None else [choice] if isinstance(choice, str) else choice
    for name in names:
        require_variable(variables, name)

    def extent(block: Block) -> list[dict[str, Any]]:
        columns = {name: block.columns.get(source_key(name)) for name in names}
        return [{name: _extent(values) for name, values in columns.items() if values is not None}]

    extents = typical.sample.total(extent, block_rows)
    effects = []
    for name in dict.fromkeys(names):
        seen = [value for each in extents for value in each.get(name, [population.at.get(name)])]
        how = choice[name] if isinstance(choice, Mapping) else None
        is_constant = len(set(seen)) == 1 and typical.n_given is None
        if choice is not None or not is_constant:
            effects.append(_effect(variables.variable(name), list(dict.fromkeys(seen)), how))
    if not effects:
        raise SpecificationError("There are no variables to give effects for.")
    return effects


def _extent(values: Any) -> list[Any]:
    """The labels that occur. Of numbers, the least, the greatest, and one that is neither 0 nor 1."""
    if isinstance(values, pd.Categorical):
        return sorted(values.unique().tolist(), key=values.categories.get_loc)
    return [values.min().item(), values.max().item(), *values[(values != 0) & (values != 1)][:1].tolist()]


def _effect(variable: Variable, seen: list[Any], how: Any) -> Effect:
    name, is_numeric = variable.name, all(isinstance(value, numbers.Real) for value in seen)
    levels = variable.levels or (None if is_numeric else seen)
    if isinstance(how, list | tuple | range | np.ndarray) and len(set(how)) == len(how) > 1:
        return Effect(variable, values=list(how))
    if how is None and (levels or set(seen) == {0, 1}):
        return Effect(variable, values=levels or sorted(seen))
    if levels:
        raise SpecificationError(
            f"{name} is a category, so give a list of two or more of its levels: "
            f"{listing(map(repr, levels))}."
        )
    if how is None and variable.has_jumps:
        note = f"A term may jump as {name} changes, so its effect is that of a rise of 1, not a slope."
        return Effect(variable, rise=1, note=note)
    if how is None or (isinstance(how, str) and how == "slope"):
        return Effect(variable)
    if isinstance(how, numbers.Real) and how != 0:
        return Effect(variable, rise=float(how))
    raise SpecificationError(
        f"For {name}, give 'slope', a rise such as 10, or a list of different values, not {how!r}."
    )
