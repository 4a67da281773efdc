"""Turn an error inside a user's function into its line and what to write instead."""

import contextlib
import inspect
import linecache
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from misspec.core.optional_jax import NO_JAX
from misspec.errors import MisspecError, SpecificationError, first_line

# What to write where a label was used as a number.
LABEL_ADVICE = (
    'A column of labels can be compared, as in row["g"] == "b", or index an array by row["g"].code.'
)


@contextlib.contextmanager
def explaining(function: Callable[..., Any], subject: str, arguments: str, order: int = 0) -> Iterator[None]:
    """For a block that calls `function`, which should take these `arguments`, or its `order` derivative."""
    try:
        yield
    except MisspecError, MemoryError:
        raise
    except Exception as error:
        problem = f"{type(error).__name__}: {first_line(error)}."
        known = _ADVICE | {"positional argument": f"Its arguments must be {arguments}."}
        otherwise = f"{problem} {_OTHER_FUNCTIONS}" if order and not _place(error, function) else problem
        advice = next((advice for sign, advice in known.items() if sign in problem), otherwise)
        if order == 3:
            raise SpecificationError(f"{subject} has no third derivatives. {advice} {_NO_THIRD}") from None
        raise SpecificationError(f"{subject} failed{_place(error, function)}. {advice}") from error


def _place(error: Exception, function: Any) -> str:
    """The last line that ran in the function's own file, if any did."""
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    file = getattr(code, "co_filename", "")
    own = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == file]
    text = linecache.getline(file, own[-1]).strip() if own else ""
    return f" at line {own[-1]} ({text})" if text else ""


_OTHER_FUNCTIONS = (
    "If JAX lacks that derivative, write the step in another way, or give it a rule with jax.custom_jvp."
)
"""For a failure in the derivatives that `_ADVICE` does not know."""
_NO_THIRD = (
    'The fit stands. If it is given simulate=, then ms.check(fit, method="simulation") and '
    'ms.gimt(fit, variance="bootstrap") need only second derivatives.'
)
"""What to do when only the third derivatives fail."""
_BY_QUADRATURE = (
    "Fix the shape, or write the probability as a weighted sum of the density at fixed nodes, such as those "
    "of np.polynomial.legendre.leggauss."
)
"""The way round an incomplete gamma or beta function."""
_OR_NUMPY = "A Likelihood can also stay in NumPy and SciPy, on whole columns, with numpy=True."
"""The other way out of an error in tracing."""

_ADVICE = {
    "operands could not be broadcast": (
        "Its arrays differ in shape. It gets whole columns, but not always all the rows, so read each from "
        "its second argument, and none from outside."
    ),
    "truth value of an array": "It uses a Python if, and, or, min or max on whole columns. Write np.where.",
    "Label": LABEL_ADVICE,
    "TracerArrayConversionError": (
        "It calls NumPy or SciPy, which JAX cannot differentiate. Write jnp.exp for np.exp and so on "
        "(import jax.numpy as jnp), jax.scipy for scipy, and jnp.asarray(table)[i] to index a NumPy array. "
        f"{_OR_NUMPY}"
    ),
    "TracerBoolConversionError": (
        "It uses a Python if, and, or, min or max on a value. Write jnp.where(condition, a, b) for if, "
        "& and | for and and or, and jnp.minimum and jnp.maximum."
    ),
    "ConcretizationTypeError": (
        "It needs a plain Python number, as float() and the math module do. "
        f"Write jnp.exp for math.exp and so on (import jax.numpy as jnp). {_OR_NUMPY}"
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
    "igamma_grad_a": (
        "JAX cannot differentiate gammainc or gammaincc twice in the shape, and so not the gamma, chi-square "
        f"or Poisson distribution function. {_BY_QUADRATURE}"
    ),
    "Betainc gradient": (
        "JAX cannot differentiate betainc in its shapes, and so not the beta, t or negative binomial "
        f"distribution function. {_BY_QUADRATURE}"
    ),
    "callbacks do not support": (
        "It has a callback with no rule for its derivative. Give it one with jax.custom_jvp, and do the same "
        "for any callback inside a rule, since standard errors need second derivatives."
    ),
    "vmap_method": (
        'Its callback must take many rows. Pass vmap_method="broadcast_all" to jax.pure_callback if it works '
        'entry by entry on arrays, and else vmap_method="sequential".'
    ),
    "forward-mode autodiff": "It needs forward-mode derivatives of a jax.custom_vjp. Use jax.custom_jvp.",
    "No module named 'jax": NO_JAX,
}
"""What to write instead, by a phrase of the error."""
