"""Run a user's log-likelihood without numbers, to learn its columns and record its arithmetic."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.frozen import Frozen
from misspec.core.optional_jax import float64, load_jax
from misspec.errors import DataError, SpecificationError, listing
from misspec.models.autodiff.compiling import Traced
from misspec.models.autodiff.jaxprs import Recording
from misspec.models.autodiff.user_errors import explaining
from misspec.models.likelihood.columns import ColumnType, ColumnTypes, as_row, columns_read
from misspec.models.likelihood.parameters import Parameters
from misspec.models.likelihood.row import NamedParameters, Row


@dataclass(frozen=True, eq=False)
class Program(Traced):
    """One observation's log-likelihood, as a function of the flat parameters and a dict of its columns."""

    subject = "The log-likelihood"
    signature = "(p, row)"

    frozen: Frozen
    parameters: Parameters
    table_names: tuple[str, ...]
    columns: ColumnTypes
    is_series: bool = False
    """Whether it returns a term for each row that it is given."""

    def __post_init__(self) -> None:
        if self.columns or not self.is_series:
            _check_output(
                self.recording, next(iter(self.columns.values())).shape[:1] if self.is_series else ()
            )
        _check_precision(self.recording)

    @property
    def examples(self) -> tuple[Array, dict[str, Array]]:
        blank_row: dict[str, Array] = {
            name: np.zeros(kind.shape, kind.dtype) for name, kind in self.columns.items()
        }
        return self.parameters.start, blank_row

    def is_plain_at(self, order: int) -> bool:
        """Whether to spare derivatives that were not asked for. Far from the estimate, odeint's never end."""
        return order == 0 and self.recording.has_reverse_rule

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        flat, values = arguments
        row = as_row(self.table_names, self.columns, values.get)
        return function(NamedParameters(self.parameters.unpack(flat)), row)


class Tracer:
    """It tries the columns of its last trace first, since finding them takes several runs of the function."""

    def __init__(self) -> None:
        self._last: tuple[ColumnTypes, ColumnTypes, list[str]] | None = None
        """The columns' narrowest types, the types that were chosen, and the digests of the arithmetic."""

    def __call__(
        self,
        function: Callable[..., Any],
        parameters: Parameters,
        table_names: tuple[str, ...],
        type_of: Callable[[str], ColumnType],
        is_series: bool,
    ) -> Program:
        def program(columns: ColumnTypes) -> Program:
            return Program(Frozen(function), parameters, table_names, columns, is_series)

        if self._last is not None:
            narrowest, columns, digests = self._last
            with contextlib.suppress(SpecificationError, DataError):
                is_like = all(type_of(name) == kind for name, kind in narrowest.items())
                if is_like and (again := program(columns)).recording.digests == digests:
                    return again

        def run(choose: Callable[[str], ColumnType]) -> None:
            def placeholder(name: str) -> Any:
                kind = choose(name)
                return kind.shown(jax.numpy.zeros(kind.shape, kind.dtype))

            def one_row(flat: Any) -> Any:
                return function(NamedParameters(parameters.unpack(flat)), Row(table_names, placeholder))

            with float64():
                jax.eval_shape(one_row, parameters.start)

        jax = load_jax()
        with explaining(function, Program.subject, Program.signature):
            columns = columns_read(run, type_of)
        traced = program(columns)
        self._last = {name: type_of(name) for name in columns}, columns, traced.recording.digests
        return traced


def _check_output(recording: Recording, shape: tuple[int, ...]) -> None:
    if recording.shapes == [shape]:
        return
    shapes = listing(f"shape {each}" for each in recording.shapes) or "nothing"
    if shape:
        raise SpecificationError(
            f"The log-likelihood of a series must return a term for each of its {shape[0]:,} rows, but it "
            f"returned {shapes}. Return the terms, and not their sum."
        )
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
