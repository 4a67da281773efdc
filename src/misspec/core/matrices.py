"""Small matrices, handled so that the units of the parameters cost no precision."""

from dataclasses import dataclass

import numpy as np
lazy from scipy import linalg

from misspec.core.arrays import Array
from misspec.core.threads import serial_blas
from misspec.core.tolerances import CANCELLED_SUM, FLAT_EIGENVALUE, LEAST_DIVISOR, NULL_EIGENVALUE

LARGE_ORDER = 200
"""From this size, it pays to load the routines for definite and triangular matrices."""


def unit_scale(matrices: Array) -> Array:
    """The factors that give symmetric matrices a diagonal of 1, -1 or 0."""
    diagonal = np.abs(matrices.diagonal(axis1=-2, axis2=-1))
    return 1 / np.sqrt(np.where(diagonal > LEAST_DIVISOR, diagonal, 1.0))


def scaled_inverse(matrices: Array) -> Array:
    """The inverse of positive definite matrices, as accurate whatever the units of each parameter."""
    scale = unit_scale(matrices)
    both = scale[..., :, None] * scale[..., None, :]
    scaled = matrices * both
    if matrices.ndim == 2 and len(matrices) >= LARGE_ORDER:
        with serial_blas:  # SciPy has its own BLAS, whose threads would spin against NumPy's
            triangle, failure = linalg.lapack.dpotrf(scaled.T)
            if not failure:
                upper = linalg.lapack.dpotri(triangle, overwrite_c=True)[0]
                return (upper + np.triu(upper, 1).T) * both
    return np.linalg.inv(scaled) * both


def scaled_solve(matrix: Array, right: Array) -> Array:
    """The same inverse times a vector or a matrix, without forming it."""
    scale = unit_scale(matrix)
    solved = np.linalg.solve(matrix * np.outer(scale, scale), (right.T * scale).T)
    return (solved.T * scale).T


def triangular_inverse(lower: Array) -> Array:
    if len(lower) < LARGE_ORDER:
        return np.linalg.inv(lower)
    with serial_blas:
        return linalg.lapack.dtrtri(lower.T)[0].T


def pseudo_inverse(matrices: Array) -> Array:
    """The same for matrices that may be singular, as B is if a parameter rests on one row."""
    scale = unit_scale(matrices)
    both = scale[..., :, None] * scale[..., None, :]
    return np.linalg.pinv(matrices * both, NULL_EIGENVALUE, hermitian=True) * both


def is_definite(matrices: Array) -> bool:
    """Whether symmetric matrices are all positive definite. It takes far less work than their eigenvalues."""
    try:
        return bool(np.isfinite(np.linalg.cholesky(matrices)).all())
    except np.linalg.LinAlgError:
        return False


def is_invertible(matrices: Array) -> Array:
    """Which symmetric matrices are finite, and positive definite by more than rounding."""
    scale = unit_scale(matrices)
    margins = matrices * scale[..., :, None] * scale[..., None, :] - FLAT_EIGENVALUE * np.eye(
        matrices.shape[-1]
    )
    if is_definite(margins):
        return np.ones(matrices.shape[:-2], dtype=bool)
    is_finite = np.isfinite(margins).all(axis=(-2, -1), keepdims=True)
    return np.linalg.eigvalsh(np.where(is_finite, margins, 0.0))[..., 0] > 0


def has_cancelled(sandwich: Array, bread: Array, meat: Array) -> bool:
    """Whether bread @ meat @ bread' lost a variance to rounding.

    It does when some rows count a millionth as much as others, and only they inform a sum of parameters,
    as with a small base level in a Poisson regression.
    """
    spread = np.sqrt(np.abs(meat.diagonal(axis1=-2, axis2=-1)))
    terms = (np.abs(bread) @ spread[..., None])[..., 0] ** 2
    return bool((sandwich.diagonal(axis1=-2, axis2=-1) < CANCELLED_SUM * terms).any())


@dataclass(frozen=True)
class Triangle:
    """The R of a QR factorisation. Unlike X'X, it keeps full precision."""

    r: Array

    @classmethod
    def of(cls, matrix: Array) -> Triangle:
        return cls(np.asarray(np.linalg.qr(matrix, mode="r")))

    def __add__(self, other: Triangle) -> Triangle:
        return Triangle.of(np.vstack([self.r, other.r]))
