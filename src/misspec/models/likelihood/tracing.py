"""Run a user's log-likelihood without numbers, to learn its columns and record its arithmetic."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.frozen import Frozen
from misspec.core.optional_jax import float64, load_jax
from misspec.errors import SpecificationError, listing
from misspec.io.table import Column
from misspec.models.autodiff.compiling import Traced
from misspec.models.autodiff.jaxprs import Recording
from misspec.models.autodiff.user_errors import explaining
from misspec.models.likelihood.parameters import Parameters
from misspec.models.likelihood.row import Label, NamedParameters, Row


@dataclass(frozen=True)
class ColumnType:
    """How one observation's value of a column reaches the function."""

    shape: tuple[int, ...]
    dtype: type
    levels: tuple[Any, ...] | None = None
    is_fixed: bool = False
    """Whether it keeps its type even where the function would take a float."""

    @classmethod
    def narrowest(cls, values: Column, leading: tuple[int, ...]) -> ColumnType:
        """Labels, booleans, whole numbers or floats. `leading` axes come before the column's own."""
        if isinstance(values, pd.Categorical):
            return cls(leading, np.int64, tuple(values.categories), is_fixed=True)
        shape = (*leading, *values.shape[1:])
        if values.dtype.kind == "f":
            is_whole = ((values == np.round(values)) & (np.abs(values) < 2**53)) | np.isnan(values)
            return cls(shape, np.int64 if is_whole.all() else np.float64)
        return cls(shape, bool if values.dtype == bool else np.int64)

    @property
    def widened(self) -> ColumnType:
        return self if self.is_fixed else replace(self, dtype=np.float64)

    def shown(self, values: Any) -> Any:
        return values if self.levels is None else Label(values, self.levels)


@dataclass(frozen=True, eq=False)
class Program(Traced):
    """One observation's log-likelihood, as a function of the flat parameters and a dict of its columns."""

    subject = "The log-likelihood"
    signature = "(p, row)"

    frozen: Frozen
    parameters: Parameters
    table_names: tuple[str, ...]
    columns: Mapping[str, ColumnType]

    def __post_init__(self) -> None:
        _check_output(self.recording)
        _check_precision(self.recording)

    @property
    def examples(self) -> tuple[Array, dict[str, Array]]:
        blank_row: dict[str, Array] = {
            name: np.zeros(kind.shape, kind.dtype) for name, kind in self.columns.items()
        }
        return self.parameters.start, blank_row

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        flat, values = arguments
        return function(NamedParameters(self.parameters.unpack(flat)), self.row(values.get))

    def row(self, read: Callable[[str], Any]) -> Row:
        """What the user's functions see, given the raw values of each column."""

        def shown(name: str) -> Any:
            if name not in self.columns:
                raise SpecificationError(
                    f"Only the columns that the log-likelihood reads are available, and {name!r} is not one: "
                    f"{listing(map(repr, self.columns))}."
                )
            return self.columns[name].shown(read(name))

        return Row(self.table_names, shown)


def trace(
    function: Callable[..., Any],
    parameters: Parameters,
    table_names: tuple[str, ...],
    type_of: Callable[[str], ColumnType],
) -> Program:
    """Numbers reach the function as floats, except those that it needs whole, as an index or a mask."""
    jax = load_jax()
    type_of = functools.cache(type_of)

    def columns_read(is_narrow: Callable[[str], bool]) -> dict[str, ColumnType]:
        columns = {}

        def placeholder(name: str) -> Any:
            kind = columns[name] = type_of(name) if is_narrow(name) else type_of(name).widened
            return kind.shown(jax.numpy.zeros(kind.shape, kind.dtype))

        def one_row(flat: Any) -> Any:
            return function(NamedParameters(parameters.unpack(flat)), Row(table_names, placeholder))

        with float64():
            jax.eval_shape(one_row, parameters.start)
        return columns

    def attempt(narrow: set[str]) -> dict[str, ColumnType] | None:
        try:
            return columns_read(narrow.__contains__)
        except TypeError, ValueError, IndexError:
            return None

    with explaining(function, Program.subject, Program.signature):
        if (columns := attempt(set())) is None:
            columns = columns_read(lambda name: True)
            for name in [name for name, kind in columns.items() if kind != kind.widened]:
                narrow = {other for other, kind in columns.items() if kind != kind.widened} - {name}
                columns = attempt(narrow) or columns
    return Program(Frozen(function), parameters, table_names, columns)


def _check_output(recording: Recording) -> None:
    if recording.shapes != [()]:
        shapes = listing(f"shape {shape}" for shape in recording.shapes) or "nothing"
        raise SpecificationError(
            f"The log-likelihood must return one number for one observation, but it returned {shapes}. "
            "Add up the parts with jnp.sum, and return the total."
        )


def _check_precision(recording: Recording) -> None:
    for constant in recording.constants():
        if constant.dtype == np.float32:
            for value in constant.flat[:100]:
                if float(str(value)) != float(value) and np.isfinite(value):
                    raise SpecificationError(
                        f"The log-likelihood uses the constant {value!s}, which was rounded to float32, as "
                        "happens when it is made with jax.numpy outside the function. Make it with "
                        "np.array, or inside the function."
                    )
    if recording.converts_to_float32:
        raise SpecificationError(
            "The log-likelihood converts a value to float32, which is too coarse for standard errors. "
            "Remove the conversion."
        )
