"""The rows that predictions and effects are made for, with their original columns."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block, source_key
from misspec.core.sample import Sample
from misspec.core.tolerances import SAME_ENCODING
from misspec.errors import DataError, InferenceError, SpecificationError, listing, suggestion
from misspec.formula.dates import read_as_days, require_local_times
from misspec.formula.expression import Factor
from misspec.formula.factors import evaluate_column
from misspec.formula.parser import parse_expression
from misspec.formula.transforms import depends_on_other_rows, is_stateful
from misspec.inference.estimates import Fitted
from misspec.io.data import as_table
from misspec.io.rows import SamplingColumns, select_rows
from misspec.io.table import Columns
from misspec.models.regression.variables import Variables

SUBSET_TRIAL_ROWS = 1000
"""On how many rows to see whether a condition depends on other rows."""


@dataclass(frozen=True, eq=False)
class Population:
    """The sample's blocks hold each variable under its `source_key`."""

    variables: Variables
    sample: Sample
    at: Mapping[str, Any]
    """The values at which some variables are held in every row."""
    n_given: int | None = None
    """How many rows the user gave, complete or not. None means that these are the fitted rows."""
    notes: tuple[str, ...] = ()
    subset: Factor | None = None
    """The condition that the fitted rows must meet to be averaged over."""

    @classmethod
    def fitted(cls, fit: Fitted, variables: Variables, at: Mapping[str, Any]) -> Self:
        """A fit keeps only its design, so the columns are read again from the user's data."""
        _check(variables, at)

        def read_again() -> Columns:
            if fit.data is None:
                raise InferenceError("The fitted rows are not in memory. Pass the rows to use as data.")
            return as_table(fit.data).read(variables.names, variables.encoder.formula.categories)[0]

        try:
            return cls(variables, fit.estimate.sample.with_sources(variables.names, read_again), at)
        except IndexError as error:
            raise _changed() from error

    @classmethod
    def given(
        cls, data: Any, variables: Variables, at: Mapping[str, Any], weights: Any, fitted_weights: str | None
    ) -> Self:
        """Without `weights`, the rows are weighted by the column `fitted_weights` if they have it."""
        _check(variables, at)
        table = as_table(broadcast(data))
        sampling = SamplingColumns(
            weights=fitted_weights if weights is None and fitted_weights in table.names else weights
        )
        names = [name for name in variables.names if name not in at]
        labels = [name for name in names if variables.encoder.dtypes[name].name == "category"]
        as_labels = variables.encoder.formula.categories.union(labels)
        columns, notes = table.read([*names, *sampling.names()], as_labels)
        for name in read_as_days(names, notes).keys() - variables.encoder.dates:
            raise DataError(f"{name} did not hold dates when the model was fitted, but now does. Convert it.")
        require_local_times(variables.encoder.formula.factors, columns, notes)
        any_column = columns or table.fetch(table.names[:1], table.names[:1])[0]
        count = len(next(iter(any_column.values()), [0]))
        position = max(columns, key=len, default="") + " "  # no column's name; it may be the only column
        numbered = replace(as_table({**columns, position: np.arange(count)}), index=table.index)
        rows = select_rows(numbered, [*names, position], sampling, names)
        return cls(variables, rows.sample, at, count, (*notes, *rows.notes))

    def among(self, subset: Any) -> Self:
        """Only the rows that meet a condition on the model's variables."""
        names = self.variables.names
        if self.n_given is not None or not isinstance(subset, str):
            raise SpecificationError(
                'subset is a condition on the fitted rows, such as "age >= 65". To choose rows in another '
                "way, pass only those as data."
            )
        factor = parse_expression("subset", subset, names)
        if others := [name for name in factor.variables if name not in names]:
            raise SpecificationError(
                f"subset can use {listing(names)}, the model's variables, and not {listing(others)}. To "
                "choose rows by another column, pass only those as data."
            )
        rows = self.sample.thinned(SUBSET_TRIAL_ROWS).table
        if is_stateful(factor) or depends_on_other_rows(factor, self._columns(rows), {}):
            raise SpecificationError(
                f"The subset {subset} must be a condition on each row's own values. Write any constant as a "
                "number."
            )
        return replace(self, subset=factor)

    def chosen(self, block: Block) -> Array:
        """The places of the block's rows that are in the subset."""
        assert self.subset is not None
        is_chosen = evaluate_column(self.subset, self._columns(block), block.rows, {})
        if isinstance(is_chosen, pd.Categorical) or not np.isin(is_chosen, (0, 1)).all():
            raise SpecificationError(f"The subset {self.subset.expr} must be true or false in each row.")
        return np.flatnonzero(is_chosen)

    def _columns(self, block: Block) -> Columns:
        names = [name for name in self.variables.names if source_key(name) in block.columns]
        return {name: self.variables.as_fitted(name, block.columns[source_key(name)]) for name in names}

    def read(self, block: Block) -> tuple[Columns, Block]:
        """A block's variables, and the block with the designs that they make."""
        variables, columns = self.variables, self._columns(block)
        if self.n_given is None:
            self._require_unchanged(columns, block)
            if not self.at:
                return columns, block
        columns |= {name: variables.constant(name, value, len(block)) for name, value in self.at.items()}
        for redundancy in variables.encoder.redundancies:
            redundancy.require_estimable(columns, block.rows, "The prediction")
        return columns, replace(
            block, columns={**block.columns, **variables.encoder.encode(columns, block.rows)}
        )

    def _require_unchanged(self, columns: Columns, block: Block) -> None:
        try:
            again = self.variables.encoder.encode(columns, block.rows)
        except DataError as error:
            raise _changed() from error
        for name, values in again.items():
            if not np.abs(values - block.columns[name]).max() <= SAME_ENCODING * np.abs(values).max():
                raise _changed()


def broadcast(data: Any) -> Any:
    """In a dict, a single value stands for every row."""
    if not isinstance(data, Mapping):
        return data
    length = max((len(values) for values in data.values() if not pd.api.types.is_scalar(values)), default=1)
    return {
        name: [values] * length if pd.api.types.is_scalar(values) else values for name, values in data.items()
    }


def _check(variables: Variables, at: Mapping[str, Any]) -> None:
    variables.require_row_by_row()
    if not isinstance(at, Mapping):
        raise SpecificationError('at must map variables to values, as in {"age": 40}.')
    for name in at:
        require_variable(variables, name)


def require_variable(variables: Variables, name: str) -> None:
    if name not in variables.names:
        raise SpecificationError(
            f"The model has no variable {name!r}. {suggestion(str(name), variables.names)}"
        )


def _changed() -> DataError:
    return DataError("The data have changed since the fit. Fit again, or pass the rows to use as data.")
