"""Run a user's log-likelihood without numbers, to learn its columns and record its arithmetic."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.arrays import Array
from misspec.data.table import Column
from misspec.errors import SpecificationError, listing
from misspec.models.likelihood.parameters import Parameters
from misspec.models.likelihood.row import Label, NamedParameters, Row
from misspec.models.mistakes import explaining


@dataclass(frozen=True)
class ColumnType:
    """How one observation's value of a column reaches the function."""

    shape: tuple[int, ...]
    dtype: type
    levels: tuple[Any, ...] | None = None
    is_fixed: bool = False
    """Whether it keeps its type even where the function would take a float."""

    @classmethod
    def narrowest(cls, values: Column, leading: tuple[int, ...]) -> "ColumnType":
        """Labels, booleans, whole numbers or floats. `leading` axes come before the column's own."""
        if isinstance(values, pd.Categorical):
            return cls(leading, np.int64, tuple(values.categories), is_fixed=True)
        shape = (*leading, *values.shape[1:])
        if values.dtype.kind == "f":
            is_whole = ((values == np.round(values)) & (np.abs(values) < 2**53)) | np.isnan(values)
            return cls(shape, np.int64 if is_whole.all() else np.float64)
        return cls(shape, bool if values.dtype == bool else np.int64)

    @property
    def widened(self) -> "ColumnType":
        return self if self.is_fixed else replace(self, dtype=np.float64)

    def shown(self, values: Any) -> Any:
        return values if self.levels is None else Label(values, self.levels)


@dataclass(frozen=True, eq=False)
class Program:
    """A log-likelihood as it was when first traced, so that later edits to its globals cannot reach a fit.

    Programs that do the same arithmetic are equal, and share their compiled code.
    """

    function: Callable[..., Any]
    parameters: Parameters
    table_names: tuple[str, ...]
    columns: Mapping[str, ColumnType]

    def __call__(self, flat: Any, row: Mapping[str, Any]) -> Any:
        """One observation's log-likelihood, from the flat vector of parameters."""
        import jax

        jaxpr, constants = self._jaxpr
        return jax.core.eval_jaxpr(jaxpr, constants, flat, *(row[name] for name in self.columns))[0] * 1.0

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

    @functools.cached_property
    def _jaxpr(self) -> tuple[Any, list[Array]]:
        def of_arrays(flat: Any, *values: Any) -> Any:
            row = self.row(dict(zip(self.columns, values, strict=True)).__getitem__)
            return self.function(NamedParameters(self.parameters.unpack(flat)), row)

        closed = _make_jaxpr(of_arrays, self.parameters.start, *self._blank_row.values())
        _check_output(closed)
        _check_precision(closed)
        return closed.jaxpr, [np.array(constant) for constant in closed.consts]

    @property
    def _blank_row(self) -> dict[str, Array]:
        return {name: np.zeros(kind.shape, kind.dtype) for name, kind in self.columns.items()}

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the arithmetic. Where a loop or the user's own rule can affect derivatives, of theirs too."""
        import jax

        jaxpr, constants = self._jaxpr
        if any(map(_has_unusual_derivative, _equations(jaxpr))):
            jaxpr = _make_jaxpr(jax.value_and_grad(self), self.parameters.start, self._blank_row)
        digest = hashlib.sha256(f"{list(self.columns)}{jaxpr}".encode())
        for constant in (*constants, *_constants(jaxpr)):
            digest.update(constant.tobytes())
        return digest.hexdigest()

    @property
    def has_lookups(self) -> bool:
        lookups = ("gather", "scatter", "dynamic_slice", "dynamic_update_slice")
        return any(equation.primitive.name.startswith(lookups) for equation in _equations(self._jaxpr[0]))

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.fingerprint == other.fingerprint

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_jaxpr"}


def trace(
    function: Callable[..., Any],
    parameters: Parameters,
    table_names: tuple[str, ...],
    type_of: Callable[[str], ColumnType],
) -> Program:
    """Numbers reach the function as floats, except those that it needs whole, as an index or a mask."""
    import jax.numpy as jnp

    type_of = functools.cache(type_of)

    def columns_read(is_narrow: Callable[[str], bool]) -> dict[str, ColumnType]:
        columns = {}

        def placeholder(name: str) -> Any:
            kind = columns[name] = type_of(name) if is_narrow(name) else type_of(name).widened
            return kind.shown(jnp.zeros(kind.shape, kind.dtype))

        def one_row(flat: Any) -> Any:
            return function(NamedParameters(parameters.unpack(flat)), Row(table_names, placeholder))

        _make_jaxpr(one_row, parameters.start)
        return columns

    def attempt(narrow: set[str]) -> dict[str, ColumnType] | None:
        try:
            return columns_read(narrow.__contains__)
        except (TypeError, ValueError, IndexError):
            return None

    with explaining(function, "The log-likelihood", "(p, row)"):
        if (columns := attempt(set())) is None:
            columns = columns_read(lambda name: True)
            for name in [name for name, kind in columns.items() if kind != kind.widened]:
                narrow = {other for other, kind in columns.items() if kind != kind.widened} - {name}
                columns = attempt(narrow) or columns
        program = Program(function, parameters, table_names, columns)
        hash(program)
    return program


def _make_jaxpr(function: Callable[..., Any], *arguments: Any) -> Any:
    import jax

    with jax.enable_x64(True):
        return jax.make_jaxpr(function)(*arguments)


def _parts(jaxpr: Any) -> Iterator[Any]:
    """A jaxpr and all those nested in it."""
    yield jaxpr
    for equation in jaxpr.eqns:
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else [value]:
                if hasattr(inner, "eqns"):
                    yield from _parts(inner)


def _equations(jaxpr: Any) -> Iterator[Any]:
    return (equation for part in _parts(jaxpr) for equation in part.eqns)


def _has_unusual_derivative(equation: Any) -> bool:
    import jax

    if equation.primitive.name != "custom_jvp_call":
        return equation.primitive.name in ("while", "custom_vjp_call")
    return jax.__path__[0] not in equation.params["call_jaxpr"].jaxpr.debug_info.func_src_info


def _constants(jaxpr: Any) -> Iterator[Array]:
    for part in _parts(jaxpr):
        yield from map(np.asarray, getattr(part, "consts", ()))
        for equation in part.eqns:
            yield from (np.asarray(each.val) for each in equation.invars if hasattr(each, "val"))


def _check_output(closed: Any) -> None:
    if [value.shape for value in closed.out_avals] != [()]:
        shapes = listing(f"shape {value.shape}" for value in closed.out_avals) or "nothing"
        raise SpecificationError(
            f"The log-likelihood must return one number for one observation, but it returned {shapes}. "
            "Add up the parts with jnp.sum, and return the total."
        )


def _check_precision(closed: Any) -> None:
    for constant in _constants(closed):
        if constant.dtype == np.float32:
            for value in constant.flat[:100]:
                if float(str(value)) != float(value) and np.isfinite(value):
                    raise SpecificationError(
                        f"The log-likelihood uses the constant {value!s}, which was rounded to float32, as "
                        "happens when it is made with jax.numpy outside the function. Make it with "
                        "np.array, or inside the function."
                    )
    for equation in _equations(closed):
        if equation.params.get("new_dtype") == np.float32 and equation.invars[0].aval.dtype == np.float64:
            raise SpecificationError(
                "The log-likelihood converts a value to float32, which is too coarse for standard errors. "
                "Remove the conversion."
            )
