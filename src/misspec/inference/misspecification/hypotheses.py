"""The functions s(A, B) that define the tests, with their derivatives.

Each takes A and B of shape (R, k, k), and returns m components for each data set.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from misspec.core.arrays import Array
from misspec.core.frozen import Frozen
from misspec.core.matrices import scaled_inverse
from misspec.core.optional_jax import load_jax
from misspec.errors import SpecificationError
from misspec.models.autodiff.compiling import Traced


class Expansion(NamedTuple):
    """s of shape (R, m), and its symmetric derivatives in A and B, of shape (R, m, k, k) or (1, m, k, k)."""

    value: Array
    in_a: Array
    in_b: Array

    def __sub__(self, other: "Expansion") -> "Expansion":
        return Expansion(*map(np.subtract, self, other))

    def times(self, factor: Array) -> "Expansion":
        """Each component times a factor of shape (R, m)."""
        return Expansion(self.value * factor, *(slope * factor[..., None, None] for slope in self[1:]))

    def log(self) -> "Expansion":
        return self.times(1 / self.value)._replace(value=np.log(self.value))

    def swapped(self) -> "Expansion":
        """For a function that was given B in place of A, and A in place of B."""
        return Expansion(self.value, self.in_b, self.in_a)


Function = Callable[[Array, Array], Expansion]


@dataclass(frozen=True)
class Test:
    function: Function
    is_invariant: bool = False
    """Whether the statistic is the same for any parameters, so that well-conditioned ones can be used."""
    components: Callable[[int], int] = lambda k: 2
    """At most how many components it has, for k parameters."""


def _joined(*parts: Expansion) -> Expansion:
    return Expansion(*(np.concatenate(each, axis=1) for each in zip(*parts, strict=True)))


def _scalar(value: Array, in_a: Array, in_b: Array) -> Expansion:
    return Expansion(value[:, None], in_a[:, None], in_b[:, None])


def _less(expansion: Expansion, constant: float) -> Expansion:
    return expansion._replace(value=expansion.value - constant)


def _outer(left: Array, right: Array) -> Array:
    """The symmetric products of matching rows: from shape (..., m, k) to (..., m, k, k)."""
    product = left[..., :, None] * right[..., None, :]
    return (product + product.swapaxes(-1, -2)) / 2


def _inverse(matrices: Array) -> Array:
    """NaN for any that is singular, as B is when all the rows behind a parameter are fitted exactly."""
    try:
        return scaled_inverse(matrices)
    except np.linalg.LinAlgError:
        return matrices * np.nan if len(matrices) == 1 else np.vstack([*map(_inverse, matrices[:, None])])


def linear(matrices: Array, a: Array, b: Array) -> Expansion:
    """tr(L (B - A)) for each of some symmetric matrices L."""
    return Expansion(np.tensordot(b - a, matrices, ([1, 2], [1, 2])), -matrices[None], matrices[None])


def entries(k: int) -> Array:
    """The matrices that pick out the lower triangle, by rows."""
    return _outer(*(np.eye(k)[index] for index in np.tril_indices(k)))


def _penalty(a: Array, b: Array) -> Expansion:
    p = _inverse(a)
    return _scalar(np.sum(p * b, axis=(1, 2)), -p @ b @ p, p)


def _gaic(a: Array, b: Array) -> Expansion:
    return _less(_penalty(a, b), a.shape[1])


def _log_gaic(a: Array, b: Array) -> Expansion:
    return _less(_penalty(a, b).log(), np.log(a.shape[1]))


def _log_det(a: Array, b: Array) -> Expansion:
    k = a.shape[1]
    value = np.linalg.slogdet(b)[1] - np.linalg.slogdet(a)[1]
    return _scalar(value / k, -_inverse(a) / k, _inverse(b) / k)


def _fisher_spectra(a: Array, b: Array) -> Expansion:
    p = _inverse(a)
    ratio = p @ b
    return Expansion(
        ratio.diagonal(axis1=1, axis2=2) - 1,
        -_outer(p, ratio.swapaxes(1, 2)),
        _outer(p, np.eye(a.shape[1])),
    )


def _log_trace(a: Array, b: Array) -> Expansion:
    p, q = _inverse(a), _inverse(b)
    return _scalar(np.linalg.trace(p), -p @ p, 0 * p).log() - _scalar(np.linalg.trace(q), 0 * q, -q @ q).log()


def _log_eigenspectrum(a: Array, b: Array) -> Expansion:
    def of_second(matrix: Array) -> Expansion:
        values, vectors = np.linalg.eigh(matrix)
        slope = _outer(vectors.swapaxes(1, 2), vectors.swapaxes(1, 2))
        return Expansion(values, 0 * slope, slope).log()

    return of_second(b) - of_second(a).swapped()


TESTS = {
    "classical": Test(lambda a, b: linear(entries(a.shape[1]), a, b), True, lambda k: k * (k + 1) // 2),
    "fisher_spectra": Test(_fisher_spectra, components=lambda k: k),
    "gaic": Test(_gaic, True),
    "log_gaic": Test(_log_gaic, True),
    "log_gaic_ratio": Test(lambda a, b: _log_gaic(a, b) - _log_gaic(b, a).swapped(), True),
    "composite_gaic": Test(lambda a, b: _joined(_gaic(a, b), _gaic(b, a).swapped()), True),
    "composite_log_gaic": Test(lambda a, b: _joined(_log_gaic(a, b), _log_gaic(b, a).swapped()), True),
    "log_det": Test(_log_det, True),
    "trace": Test(lambda a, b: linear(np.eye(a.shape[1])[None], a, b)),
    "log_trace": Test(_log_trace),
    "log_eigenspectrum": Test(_log_eigenspectrum, components=lambda k: k),
    "generalized_variance": Test(lambda a, b: _joined(_log_det(a, b), _log_trace(a, b))),
}


def selection_test(selection: Any, k: int) -> Test:
    """The test of some combinations of the lower triangle of B - A."""
    size = k * (k + 1) // 2
    try:
        rows = np.atleast_2d(np.asarray(selection, dtype=float))
    except (TypeError, ValueError):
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

    return Test(selected, components=lambda _: len(rows))


def user_test(function: Callable[[Any, Any], Any], k: int) -> Test:
    """The test of a function of two matrices, written in jax.numpy."""
    traced = _UserTest(Frozen(function), k)
    ((size,),) = traced.recording.shapes

    def expanded(a: Array, b: Array) -> Expansion:
        compiled = traced.compiled(_with_slopes, order=1)
        value, *slopes = map(np.stack, zip(*map(compiled, a, b), strict=True))
        return Expansion(value, *((slope + slope.swapaxes(2, 3)) / 2 for slope in slopes))

    return Test(expanded, components=lambda _: size)


@dataclass(frozen=True, eq=False)
class _UserTest(Traced):
    subject = "The test, which must be a function s(A, B) written in jax.numpy,"
    signature = "two matrices"

    frozen: Frozen
    k: int

    @property
    def examples(self) -> tuple[Array, Array]:
        return np.eye(self.k), np.eye(self.k)

    def apply(self, *arguments: Any) -> Any:
        return load_jax().numpy.asarray(self.frozen.function(*arguments), dtype=float).ravel()


def _with_slopes(function: Callable[..., Any], is_reverse: bool) -> Callable[..., Any]:
    slopes = load_jax().jacrev(function, argnums=(0, 1))
    return lambda a, b: (function(a, b), *slopes(a, b))
