"""Which test the user asked for: one by name, a selection matrix, or a function of their own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.frozen import Frozen
from misspec.core.optional_jax import load_jax
from misspec.errors import LimitError, SpecificationError, require_choice, spelt
from misspec.inference.misspecification.expansions import Expansion, Test, linear
from misspec.inference.misspecification.named_tests import TESTS
from misspec.models.autodiff.compiling import Traced

MOST_COMPONENTS = 500
"""Of any one test."""
MOST_DERIVATIVE_CELLS = 2**23
"""In the derivatives of s for one data set."""


def chosen_test(test: Any, k: int) -> Test:
    if isinstance(test, str):
        require_choice("test", test, TESTS)
        chosen = TESTS[test]
    else:
        chosen = user_test(test, k) if callable(test) else selection_test(test, k)
    size, most = chosen.components(k), max(min(MOST_COMPONENTS, MOST_DERIVATIVE_CELLS // k**2), 2)
    if size > most:
        raise LimitError(
            f"With {k:,} parameters the {chosen.name} test has {size:,} components, and the limit is "
            f"{most:,}. Use {spelt('ms.check')}, or a test with one component such as 'log_gaic'."
        )
    return chosen


def selection_test(selection: Any, k: int) -> Test:
    """The test of some combinations of the lower triangle of B - A."""
    size = k * (k + 1) // 2
    try:
        rows = np.atleast_2d(np.asarray(selection, dtype=float))
    except TypeError, ValueError:
        raise SpecificationError(
            "The test must be a name, a selection matrix or a function, but it is a "
            f"{type(selection).__name__}."
        ) from None
    if rows.ndim != 2 or rows.shape[1] != size or not np.isfinite(rows).all() or not rows.any():
        raise SpecificationError(
            f"A selection matrix needs finite numbers, not all zero, in {size} columns: one for each entry "
            f"of the lower triangle of B - A, by rows. This one has shape {rows.shape}."
        )

    def selected(a: Array, b: Array) -> Expansion:
        halves = np.zeros((len(rows), k, k))
        halves[:, *np.tril_indices(k)] = rows / 2
        return linear(halves + halves.swapaxes(1, 2), a, b)

    return Test("selection", selected, components=lambda _: len(rows))


def user_test(function: Callable[[Any, Any], Any], k: int) -> Test:
    """The test of a function of two matrices, written in jax.numpy."""
    traced = _UserTest(Frozen(function), k)
    ((size,),) = traced.recording.shapes

    def expanded(a: Array, b: Array) -> Expansion:
        compiled = traced.compiled(_with_slopes, order=1)
        value, *slopes = map(np.stack, zip(*map(compiled, a, b, strict=True), strict=True))
        return Expansion(value, *((slope + slope.swapaxes(2, 3)) / 2 for slope in slopes))

    return Test(str(getattr(function, "__name__", "function")), expanded, components=lambda _: size)


@dataclass(frozen=True, eq=False)
class _UserTest(Traced):
    subject = "The test, which must be a function s(A, B) written in jax.numpy,"
    signature = "two matrices"

    frozen: Frozen
    k: int

    @property
    def examples(self) -> tuple[Array, Array]:
        return np.eye(self.k), np.eye(self.k)

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return load_jax().numpy.asarray(function(*arguments), dtype=float).ravel()


def _with_slopes(function: Callable[..., Any], is_reverse: bool) -> Callable[..., Any]:
    slopes = load_jax().jacrev(function, argnums=(0, 1))
    return lambda a, b: (function(a, b), *slopes(a, b))
