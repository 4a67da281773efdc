"""A regression's original variables, and what changing one does to the designs and the offset."""

import functools
import numbers
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.errors import DataError, InferenceError, SpecificationError, row_listing
from misspec.formula.dates import as_days, require_local_times
from misspec.formula.design import Design, Recipe
from misspec.formula.expression import Call, Factor, Lookup
from misspec.formula.factors import Coding
from misspec.formula.slopes import may_jump
from misspec.io.columns.levels import recoded
from misspec.io.table import Column, Columns
from misspec.models.regression.aliasing import Redundancy
from misspec.models.regression.encoder import Encoder
from misspec.models.regression.means import Change, HasMean

OFFSET = -1
"""The number that stands for the offset among the parts of a formula."""


@dataclass(frozen=True, eq=False)
class Variables:
    model: HasMean

    @functools.cached_property
    def encoder(self) -> Encoder:
        """Reads all that the mean needs, and not the response."""
        whole = self.model.encoder
        unread = ["y", *(name for name, rule in self.model.family.rules.items() if not rule.moves_mean)]
        needed = {role: factor for role, factor in whole.expressions.items() if role not in unread}
        return replace(whole, expressions=needed)

    @functools.cached_property
    def factors(self) -> list[Factor]:
        designs = [coding.factor for design in self.encoder.designs for coding in design.codings]
        return [*designs, *self.encoder.expressions.values()]

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """Every column that a prediction reads."""
        return tuple(dict.fromkeys(name for factor in self.factors for name in factor.variables))

    @property
    def in_terms(self) -> tuple[str, ...]:
        """Those in the formula's own terms, in the order in which it names them."""
        used = {part for _, part in self.model.family.parts}
        factors = [coding.factor for part in used for coding in self.encoder.designs[part].codings]
        read = {name for factor in factors for name in factor.variables}
        return tuple(name for name in self.encoder.formula.variables if name in read)

    @functools.cached_property
    def _designs(self) -> dict[int, Design]:
        """The offset is taken as a design of one column."""
        designs = dict(enumerate(self.encoder.designs))
        if offset := self.encoder.expressions.get("offset"):
            column = Recipe((offset,), (Coding(offset, ("",)),), (0,))
            designs[OFFSET] = Design((column,), self.encoder.state)
        return designs

    @functools.cached_property
    def _places(self) -> dict[str, dict[int, list[int]]]:
        """For each variable, the columns that it enters in each design."""
        places: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for part, design in self._designs.items():
            for place, recipe in enumerate(design.recipes):
                for name in {name for coding in recipe.codings for name in coding.factor.variables}:
                    places[name][part].append(place)
        return dict(places)

    def require_row_by_row(self) -> None:
        """An expression such as x - x.mean() would mean something else on other rows."""
        for factor in self.encoder.row_dependent:
            if factor in self.factors:
                raise InferenceError(
                    f"{factor.expr} may depend on other rows, so it cannot be applied to changed data. "
                    "Use center(), scale(), poly() or bs(), or add it as a column."
                )

    def as_fitted(self, name: str, values: Column) -> Column:
        """Values of the type that the variable had in the fit, so that expressions mean the same."""
        fitted = self.encoder.dtypes[name]
        if isinstance(values, pd.Categorical):
            return _with_fitted_levels(values, fitted) if isinstance(fitted, pd.CategoricalDtype) else values
        if fitted.kind == "b" and np.isin(values, (0, 1)).all():
            return values.astype(bool, copy=False)
        return values.astype(fitted) if values.dtype == bool and fitted.kind in "iuf" else values

    def columns(self, block: Block) -> Columns:
        """All of them, from a block that holds them as sources."""
        return {name: self.as_fitted(name, values) for name, values in block.sources(self.names).items()}

    def constant(self, name: str, value: Any, length: int) -> Column:
        """A column in which the variable has one value."""
        if not pd.api.types.is_scalar(value) or pd.isna(value):
            raise SpecificationError(f"A variable can be set to one number or one label, not to {value!r}.")
        fitted, days = self.encoder.dtypes[name], as_days(value)
        if days is not None:
            require_local_times(self.encoder.formula.factors, {name: pd.Categorical([str(value)])}, ())
        if isinstance(fitted, pd.CategoricalDtype):
            same_day = (level for level in fitted.categories if days is not None and as_days(level) == days)
            labels = pd.Categorical.from_codes(np.zeros(length, dtype=int), [next(same_day, value)])
            return self.as_fitted(name, labels)
        if name in self.encoder.dates and days is not None:
            return np.full(length, days)
        if not isinstance(value, numbers.Real | np.bool_):
            held = "dates, written as YYYY-MM-DD," if name in self.encoder.dates else "numbers"
            raise DataError(f"{name} held {held} when the model was fitted, so it cannot be {value!r}.")
        return self.as_fitted(name, np.full(length, value))

    def variable(self, name: str) -> Variable:
        places, standardisers = self._places.get(name, {}), self.encoder.standardisers
        designs = {part: self._designs[part].only(own) for part, own in places.items()}
        bases = {part: standardisers[part].basis[own] for part, own in places.items() if part != OFFSET}
        return Variable(self, name, designs, bases)


@dataclass(frozen=True, eq=False)
class Variable:
    among: Variables
    name: str
    designs: dict[int, Design]
    """Of each design, the columns that it enters."""
    bases: dict[int, Array]
    """What takes those columns to the working basis."""

    @functools.cached_property
    def _codings(self) -> list[Coding]:
        """Of the factors that read it."""
        codings = (coding for design in self.designs.values() for coding in design.codings)
        return [coding for coding in codings if self.name in coding.factor.variables]

    @property
    def levels(self) -> list[Any] | None:
        """If the formula treats it as a category, its levels, with the reference first."""
        for coding in self._codings:
            node = coding.factor.node
            labelled = node.args[0] if isinstance(node, Call) and node.function == "C" else node
            if labelled == Lookup(self.name) and coding.levels is not None and coding.contrasts is not None:
                return coding.levels[np.argsort(coding.contrasts.any(axis=0), kind="stable")].tolist()
        return None

    @property
    def has_jumps(self) -> bool:
        """Whether a term may be a step function of it, whose slope would miss the steps."""
        return any(may_jump(c.factor.node, self.name, self.among.encoder.state) for c in self._codings)

    def changes(self, columns: Columns, positions: Array) -> Callable[[Column], Change]:
        """A function from new values of the variable to the change that they make."""

        def terms(values: Column) -> dict[int, Array]:
            changed = {**columns, self.name: values}
            for redundancy in self._redundancies:
                redundancy.require_estimable(changed, positions, f"The effect of {self.name}")
            return {part: design.matrix(changed, positions) for part, design in self.designs.items()}

        before = terms(columns[self.name])
        return lambda values: self._change({part: x - before[part] for part, x in terms(values).items()})

    def rate(self, columns: Columns, positions: Array) -> Change:
        """The derivative of the terms in the variable."""
        slopes = {part: design.slopes(self.name, columns, positions) for part, design in self.designs.items()}
        for own in slopes.values():
            if len(rows := positions[~np.isfinite(own).all(axis=1)]):
                terms = " and ".join(dict.fromkeys(coding.factor.expr for coding in self._codings))
                raise SpecificationError(
                    f"{terms} has no slope at some values of {self.name}, as in {row_listing(rows[:1])}. "
                    f"Ask for a change instead, as in variables={{{self.name!r}: 1}}."
                )
        for redundancy in self._redundancies:
            redundancy.require_estimable_slope(self.name, columns, positions)
        return self._change(slopes)

    @functools.cached_property
    def _redundancies(self) -> list[Redundancy]:
        return [each for each in self.among.encoder.redundancies if self.name in each.variables]

    def _change(self, columns: dict[int, Array]) -> Change:
        offset = columns.pop(OFFSET)[:, 0] if OFFSET in columns else 0.0
        return Change(columns, self.bases, offset)


def _with_fitted_levels(values: pd.Categorical, fitted: pd.CategoricalDtype) -> pd.Categorical:
    """Any new labels come last, and have no place in an order."""
    known = recoded(values, fitted)
    is_new = (known.codes < 0) & (values.codes >= 0)
    if not is_new.any():
        return known
    labels = np.asarray(values, dtype=object)
    return pd.Categorical(labels, [*fitted.categories, *pd.unique(labels[is_new])])
