"""Running JAX: in float64 without touching its global flags, and on a few padded shapes."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from misspec.arrays import Array
from misspec.errors import SpecificationError
from misspec.models.index import Partials
from misspec.models.mistakes import explaining

CHUNK = 2**15


def run_jax(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a JAX function in float64, which is a setting of each thread, and return NumPy arrays."""
    import jax

    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, function(*arguments))


def jit(function: Callable[..., Any]) -> Any:
    import jax

    return jax.jit(function, compiler_options=_compiler_options())


@functools.cache
def _compiler_options() -> dict[str, bool]:
    """XLA's older code generator compiles these kernels in half the time, where it is still on offer."""
    import jax

    options = {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda: (), compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return options


def padded_length(length: int) -> int:
    """Each new shape costs a compile, so lengths are rounded up to one of two sizes per doubling."""
    step = max(1 << max(length.bit_length() - 2, 0), 64)
    return -(-length // step) * step


def padded(values: Array, length: int) -> Array:
    """`values` lengthened by repeating its last row, which is sure to be valid input."""
    if len(values) == length:
        return values
    out = np.empty((length, *values.shape[1:]), values.dtype)
    out[: len(values)], out[len(values) :] = values, values[-1]
    return out


def elementwise_derivatives(
    logpdf: Callable[..., Any], y: Array, predictors: Sequence[Array], extras: Mapping[str, Array], order: int
) -> Iterator[Any]:
    """Yield `logpdf(y, *predictors, **extras)` and then its `Partials` in the predictors, order by order.

    Those up to `order` are computed together. Arguments broadcast against each other.
    """
    shape = np.broadcast_shapes(y.shape, *(values.shape for values in (*predictors, *extras.values())))
    arguments = [np.broadcast_to(values, shape).ravel() for values in (y, *predictors, *extras.values())]
    size = arguments[0].size
    length = min(CHUNK, max(1024, 1 << (size - 1).bit_length()))

    def compute(highest: int) -> Array:
        compiled = _compiled(logpdf, len(predictors), tuple(extras), highest)
        chunks = []
        for start in range(0, size, length):
            stacked = np.stack(
                [padded(each[start : start + length], length) for each in arguments], dtype=float
            )
            with explaining(
                logpdf, "The log-density", "y, each linear predictor, and each auxiliary parameter"
            ):
                chunks.append(run_jax(compiled, stacked))
        if chunks[0].ndim != 2:
            raise SpecificationError("The log-density must return one number for one observation.")
        whole = chunks[0] if len(chunks) == 1 else np.concatenate(chunks, axis=1)
        return whole[:, :size].reshape(-1, *shape)

    values = compute(max(order, 2))  # one compile serves the whole fit
    yield values[0]
    for wanted in (1, 2, 3):
        keys = _keys(len(predictors), wanted)
        if len(values) < len(keys):
            values = compute(wanted)
        partials: Partials = {
            key: value for key, value in zip(keys, values, strict=False) if len(key) == wanted
        }
        yield partials


def _keys(n_predictors: int, highest: int) -> list[tuple[int, ...]]:
    choose = functools.partial(itertools.combinations_with_replacement, range(n_predictors))
    return [key for order in range(highest + 1) for key in choose(order)]


@functools.lru_cache(maxsize=64)
def _compiled(
    logpdf: Callable[..., Any], n_predictors: int, extra_names: tuple[str, ...], highest: int
) -> Any:
    import jax
    import jax.numpy as jnp

    def all_derivatives(stacked: Any) -> Any:
        y, predictors, extras = stacked[0], list(stacked[1 : 1 + n_predictors]), stacked[1 + n_predictors :]

        def derivative(key: tuple[int, ...], at: list[Any]) -> Any:
            if not key:
                return logpdf(y, *at, **dict(zip(extra_names, extras, strict=True)))
            j = key[0]
            along = lambda value: derivative(key[1:], [*at[:j], value, *at[j + 1 :]])  # noqa: E731
            return jax.jvp(along, (at[j],), (jnp.ones_like(y),))[1]

        return jnp.stack([derivative(key, predictors) for key in _keys(n_predictors, highest)])

    return jit(jax.vmap(all_derivatives, in_axes=1, out_axes=1))
