"""Turn an error inside a user's function into its line and what to write instead."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from misspec.errors import MisspecError, SpecificationError, first_line

LABEL_ADVICE = (
    'A column of labels can be compared, as in row["g"] == "b", or index an array by row["g"].code.'
)


@contextlib.contextmanager
def explaining(function: Callable[..., Any], subject: str, arguments: str) -> Iterator[None]:
    """For a block that calls `function`, which should take these `arguments`."""
    try:
        yield
    except MisspecError:
        raise
    except Exception as error:
        filename = getattr(getattr(function, "__code__", None), "co_filename", None)
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename]
        where = f" at line {frames[-1].lineno} ({frames[-1].line})" if frames and frames[-1].line else ""
        problem = f"{type(error).__name__}: {first_line(error)}."
        known = _ADVICE | {"positional argument": f"Its arguments must be {arguments}."}
        advice = next((advice for sign, advice in known.items() if sign in problem), problem)
        raise SpecificationError(f"{subject} failed{where}. {advice}") from error


_ADVICE = {
    "Label": LABEL_ADVICE,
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
    "NonConcreteBooleanIndexError": (
        "It picks entries by a condition, so the length would vary. Write jnp.where(condition, values, 0)."
    ),
    "Slice entries must be static": (
        "It slices by a value, so the length would vary. Write jnp.where(jnp.arange(size) < n, values, 0)."
    ),
    "Indexer must have integer": "It indexes with a value that is not always whole. Correct the column.",
    "Reverse-mode differentiation does not work": (
        "It has a loop of unknown length, which JAX cannot differentiate. Use jax.lax.scan, with a fixed "
        "number of steps."
    ),
}
