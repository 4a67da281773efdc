"""The log-density of a user's family, differentiated by JAX in its linear predictors."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import jax

from misspec.core.arrays import Array
from misspec.core.frozen import Frozen
from misspec.errors import SpecificationError
from misspec.models.autodiff.compiling import Traced, padded
from misspec.models.index_terms import Partials

ENTRIES_PER_CALL = 2**15
"""The most entries in one call of the compiled code."""


@dataclass(frozen=True, eq=False)
class LogDensity(Traced):
    subject = "The log-density"
    signature = "y, each linear predictor, and each auxiliary parameter"

    frozen: Frozen
    n_predictors: int
    columns: tuple[str, ...]

    def __post_init__(self) -> None:
        if self.recording.shapes != [()]:
            raise SpecificationError("The log-density must return one number for one observation.")

    def __call__(self, y: Array, *predictors: Array, **columns: Array) -> Any:
        return next(self.expansion(y, predictors, columns, order=0))

    @property
    def examples(self) -> tuple[Array, ...]:
        return (np.zeros(()),) * (1 + self.n_predictors + len(self.columns))

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        count = 1 + self.n_predictors
        return function(*arguments[:count], **dict(zip(self.columns, arguments[count:], strict=True)))

    def expansion(
        self, y: Array, predictors: Sequence[Array], extras: Mapping[str, Array], order: int
    ) -> Iterator[Any]:
        """Yield the log-density and then its `Partials` in the predictors, order by order.

        Those up to `order` are computed together. Arguments broadcast against each other.
        """
        arguments = np.broadcast_arrays(y, *predictors, *(extras[name] for name in self.columns))
        values = self._derivatives(arguments, max(order, 2))  # one compile serves the whole fit
        yield values[0]
        for wanted in (1, 2, 3):
            keys = _keys(self.n_predictors, wanted)
            if len(values) < len(keys):
                values = self._derivatives(arguments, wanted)
            partials: Partials = {
                key: value for key, value in zip(keys, values, strict=False) if len(key) == wanted
            }
            yield partials

    def _derivatives(self, arguments: Sequence[Array], highest: int) -> Array:
        shape, size = arguments[0].shape, arguments[0].size
        flat = [each.ravel() for each in arguments]
        length = min(ENTRIES_PER_CALL, max(1024, 1 << (size - 1).bit_length()))
        kernel = functools.partial(self.compiled, _all_derivatives, self.n_predictors, highest, order=highest)
        chunks = []
        for start in range(0, size, length):
            stacked = np.stack([padded(each[start : start + length], length) for each in flat], dtype=float)
            values = kernel()(stacked)
            if _lacks_derivatives(values):
                values = kernel(is_guarded=True)(stacked)
            chunks.append(values)
        whole = chunks[0] if len(chunks) == 1 else np.concatenate(chunks, axis=1)
        return whole[:, :size].reshape(-1, *shape)


def _lacks_derivatives(values: Array) -> bool:
    """Whether any entry has a finite log-density, in the first row, but a derivative that is not finite."""
    is_finite = np.isfinite(values)
    return not is_finite.all() and bool((is_finite[0] & ~is_finite).any())


def _keys(n_predictors: int, highest: int) -> list[tuple[int, ...]]:
    choose = functools.partial(itertools.combinations_with_replacement, range(n_predictors))
    return [key for order in range(highest + 1) for key in choose(order)]


def _all_derivatives(logpdf: Callable[..., Any], is_reverse: bool, n_predictors: int, highest: int) -> Any:
    """A function of the stacked arguments of many entries, which gives a row for each of `_keys`."""

    def derivative(key: tuple[int, ...], at: list[Any]) -> Any:
        if not key:
            return logpdf(*at)
        j = 1 + key[0]

        def along(value: Any) -> Any:
            return derivative(key[1:], [*at[:j], value, *at[j + 1 :]])

        return jax.grad(along)(at[j]) if is_reverse else jax.jvp(along, (at[j],), (1.0,))[1]

    def of_entry(stacked: Any) -> Any:
        arguments = list(stacked)
        return jax.numpy.stack([derivative(key, arguments) for key in _keys(n_predictors, highest)])

    return jax.vmap(of_entry, in_axes=1, out_axes=1)
