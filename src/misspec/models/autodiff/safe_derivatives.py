"""Steps whose derivatives stay finite where the chain rule would multiply zero by infinity.

At a dose of zero, `(dose / k) ** h`, `sqrt(b * dose)` and `exp(h * log(dose))` are constant, yet the chain
rule gives NaN. A guarded step has the same value, and is taken as flat where it or its slope is infinite.
So it is at a missing value, whose term the function must leave out.
"""

import functools
from collections.abc import Callable
from typing import Any

from misspec.core.optional_jax import load_jax

Step = Callable[..., Any]

ELEMENTWISE = frozenset(
    ("mul", "div", "exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh", "atan", "erf", "erfc")
) | {"integer_pow", "square", "rsqrt"}
"""The steps that are flat wherever an input or the result is infinite."""
ROOTS = ("sqrt", "cbrt")
"""The steps that are also flat at zero."""
LOG_PRODUCTS = {"xlogy": 0.0, "xlog1py": -1.0}
"""The functions x log(y) and x log(1 + y), each with the y at which its logarithm is infinite."""


def guarded(name: str, step: Step) -> Step | None:
    """The guarded form of an elementary step, or None if it has none."""
    if name == "pow":
        return _flat_where(_is_not_finite, lambda x, y: _power()(x, y * 1.0))
    if name in ROOTS:
        return _flat_where(lambda value, x: (x == 0) | _is_not_finite(value), step)
    return _flat_where(_is_not_finite, step) if name in ELEMENTWISE else None


def guarded_special(name: str, n_inputs: int) -> Step | None:
    """The same for a function of jax.scipy.special that has its own rule for derivatives."""
    special = load_jax().scipy.special
    if name in LOG_PRODUCTS:
        return _flat_where(lambda value, x, y: y == LOG_PRODUCTS[name], getattr(special, name))
    if name in ("log_ndtr", "logit") and n_inputs == 1:
        return _flat_where(_is_not_finite, getattr(special, name))
    return None


def _is_not_finite(*values: Any) -> Any:
    jnp = load_jax().numpy
    return ~functools.reduce(jnp.logical_and, map(jnp.isfinite, values))


def _flat_where(is_flat: Step, step: Step) -> Step:
    """`is_flat(value, *inputs)` marks the entries at which the step is to have no slope."""
    jax = load_jax()
    jnp = jax.numpy

    def flattened(*inputs: Any) -> Any:
        value = step(*map(jax.lax.stop_gradient, inputs))
        flat = is_flat(value, *inputs)
        harmless = (jnp.where(flat, jnp.asarray(0.5, each.dtype), each) for each in inputs)
        return jnp.where(flat, value, step(*harmless))

    return flattened


@functools.cache
def _power() -> Step:
    """x ** y. At x = 0 its finite derivatives are kept, as the second of x ** 2.0 must be."""
    jax = load_jax()
    jnp = jax.numpy
    power = jax.custom_jvp(jnp.power)

    @power.defjvp
    def slope(at: tuple[Any, Any], along: tuple[Any, Any]) -> tuple[Any, Any]:
        (x, y), (dx, dy) = at, along
        value, is_steep = power(x, y), (x == 0) & (y < 1)
        in_x = jnp.where(is_steep, 0.0, y * power(jnp.where(is_steep, 1.0, x), y - 1))
        in_y = value * jnp.log(jnp.where(x > 0, x, 1.0))
        return value, in_x * dx + in_y * dy

    return power
