"""Run a user's log-likelihood once without numbers, to learn its columns and explain its mistakes."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from misspec.arrays import Array
from misspec.errors import MisspecError, SpecificationError, listing, suggestion
from misspec.models.parameters import Layout, unpack

Levels = tuple[tuple[str, tuple[Any, ...]], ...]
"""The levels of each column of labels."""


@dataclass(frozen=True, eq=False)
class Label:
    """A label as a likelihood sees it: compare it with a level, or index an array with its `code`."""

    code: Any
    levels: tuple[Any, ...]

    def __eq__(self, level: object) -> Any:
        if level not in self.levels:
            raise SpecificationError(f"{level!r} is not one of the levels {listing(map(repr, self.levels))}.")
        return self.code == self.levels.index(level)

    def __ne__(self, level: object) -> Any:
        return ~(self == level)


def with_labels(row: Mapping[str, Any], levels: Levels) -> dict[str, Any]:
    return {**row, **{name: Label(row[name], known) for name, known in levels}}


class _OnDemand(dict[str, Any]):
    def __init__(self, known: Mapping[str, Any], missing: Callable[[str], Any]) -> None:
        super().__init__(known)
        self.missing = missing

    def __missing__(self, name: str) -> Any:
        return self.missing(name)


def trace(function: Callable[..., Any], layout: Layout, start: Array, read: Callable[[str], Any]) -> Any:
    """The function's jaxpr. `read` is asked for each column that it uses, and returns one row's value."""
    import jax
    import jax.numpy as jnp

    def no_parameter(name: str) -> Any:
        raise SpecificationError(
            f"There is no parameter {name!r} in params. {suggestion(str(name), dict(layout))}"
        )

    def placeholder(name: str) -> Any:
        value = read(name)
        if isinstance(value, Label):
            return Label(jnp.zeros((), int), value.levels)
        return jnp.zeros(value.shape, value.dtype)

    def one_row(flat: Any) -> Any:
        return function(_OnDemand(unpack(layout, flat), no_parameter), _OnDemand({}, placeholder))

    with jax.enable_x64(True):
        jaxpr = jax.make_jaxpr(one_row)(start)
    if [value.shape for value in jaxpr.out_avals] != [()]:
        shapes = listing(value.shape for value in jaxpr.out_avals) or "nothing"
        raise SpecificationError(
            f"The log-likelihood must return one number for one observation, but it returned {shapes}. "
            "Add up the parts with jnp.sum."
        )
    if rounded := next(_rounded_constants(jaxpr), None):
        raise SpecificationError(
            f"The log-likelihood uses the constant {rounded}, which was rounded to float32 when it was made "
            "with jax.numpy outside the function. Make it with np.array, or inside the function."
        )
    return jaxpr


def _rounded_constants(jaxpr: Any) -> Iterator[str]:
    literals = [getattr(variable, "val", None) for equation in jaxpr.eqns for variable in equation.invars]
    for constant in (*jaxpr.consts, *literals):
        if getattr(constant, "dtype", None) == np.float32:
            yield from (
                str(value) for value in np.asarray(constant).flat[:100] if float(str(value)) != float(value)
            )


def explained(error: Exception, function: Callable[..., Any]) -> MisspecError:
    """An error inside the user's function, with the line that raised it and what to write instead."""
    if isinstance(error, MisspecError):
        return error
    filename = getattr(getattr(function, "__code__", None), "co_filename", None)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename]
    where = f" at line {frames[-1].lineno} ({frames[-1].line})" if frames and frames[-1].line else ""
    first_line = str(error).partition("\n")[0].rstrip(".")
    advice = _ADVICE.get(type(error).__name__, f"{type(error).__name__}: {first_line}.")
    if "Label" in str(error):
        advice = (
            'A column of labels can be compared, as in row["g"] == "b", or index an array by row["g"].code.'
        )
    return SpecificationError(f"The log-likelihood failed{where}. {advice}")


_ADVICE = {
    "TracerArrayConversionError": (
        "It calls NumPy or SciPy, which JAX cannot differentiate. Write jnp.exp for np.exp and so on "
        "(import jax.numpy as jnp), jax.scipy for scipy, and jnp.asarray(table)[i] to index a NumPy array."
    ),
    "TracerBoolConversionError": (
        "It uses a Python if, and, or, min or max on a value. Write jnp.where(condition, a, b) for if, "
        "& and | for and and or, and jnp.minimum and jnp.maximum."
    ),
    "ConcretizationTypeError": (
        "It needs a plain Python number, as float() and the math module do. "
        "Write jnp.exp for math.exp and so on (import jax.numpy as jnp)."
    ),
    "TracerIntegerConversionError": (
        "It uses a value as a list index or a loop's length. Index a jnp array, and loop with jax.lax.scan."
    ),
}
