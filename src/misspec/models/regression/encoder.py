"""Turn a table's columns into the arrays that a regression reads, the same way for any rows."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from misspec.core.arrays import Array
from misspec.core.counts import as_counts
from misspec.core.dummies import Coded
from misspec.errors import DataError
from misspec.formula.design import Design, stored_design
from misspec.formula.evaluation import State
from misspec.formula.expression import Factor
from misspec.formula.factors import evaluate_column, with_levels
from misspec.formula.parser import Formula
from misspec.io.columns.levels import numbers_behind
from misspec.io.table import Columns
from misspec.models.regression.aliasing import Redundancy
from misspec.models.regression.standardise import Standardiser


@dataclass(frozen=True, eq=False)
class Encoder:
    """All that was learnt from the data about how to read them."""

    formula: Formula
    designs: tuple[Design, ...]
    expressions: Mapping[str, Factor]
    """The source of each other block column: "y", "offset", and the family's own."""
    outcomes: tuple[pd.Index, Array] | None = None
    """For a response of labels, its levels and the number that stands for each."""
    standardisers: tuple[Standardiser, ...] = ()
    """One per design, or none while the designs are still raw."""
    state: State = field(default_factory=dict)
    redundancies: tuple[Redundancy, ...] = ()
    """The columns that were dropped from the designs."""
    dtypes: Mapping[str, Any] = field(default_factory=dict)
    """The type of each column in the fitted rows, which for labels has their levels."""
    dates: Collection[str] = ()
    """The columns of dates that were read as days."""
    row_dependent: tuple[Factor, ...] = ()
    """The factors, such as x - x.mean(), whose value in one row depends on other rows."""
    counts: Collection[str] = ()
    """The block columns that hold counts."""

    @property
    def has_codes(self) -> bool:
        return any(design.coded for design in self.designs)

    def encode(self, columns: Columns, positions: Array) -> dict[str, Array]:
        arrays = {name: self._numbers(name, columns, positions) for name in self.expressions}
        for part, design in enumerate(self.designs):
            arrays[f"x{part}"] = design.plain.matrix(columns, positions)
            if design.coded:
                arrays[f"codes{part}"] = design.codes(columns, positions)
        self.standardise(arrays)
        return arrays

    def standardise(self, arrays: Mapping[str, Array]) -> None:
        for part, standardiser in enumerate(self.standardisers):
            standardiser.apply(arrays[f"x{part}"])

    def stored(self, arrays: Mapping[str, Array], part: int) -> Array | Coded:
        """One of the designs, transposed."""
        return stored_design(self.designs[part], arrays, part)

    def _numbers(self, name: str, columns: Columns, positions: Array) -> Array:
        factor = self.expressions[name]
        values = evaluate_column(factor, columns, positions, self.state)
        if name == "y" and self.outcomes is not None:
            levels, numbers = self.outcomes
            return numbers[with_levels(factor.expr, values, levels, positions).codes]
        if isinstance(values := numbers_behind(values), pd.Categorical):
            role = "response of this family" if name == "y" else name
            label = values[:1].tolist()[0]
            other = {
                "y": ", or choose a family for labels",
                "event": f", or write {factor.expr} == 'LABEL' with the label that marks a failure",
            }
            raise DataError(
                f"The {role} must be numbers, but {factor.expr} holds labels such as "
                f"{label!r}. Convert it to numbers{other.get(name, '')}."
            )
        numbers = values.astype(float)  # a copy, so that the user's later edits do not reach the fit
        return as_counts(numbers) if name in self.counts and values.dtype.kind == "f" else numbers
