"""Tests with one component for each parameter."""

import numpy as np

from misspec.core.arrays import Array
from misspec.inference.misspecification.expansions import Expansion, Test, inverse, outer

CLOSE_EIGENVALUES = 4.0
"""In standard errors of a log eigenvalue, taken as sqrt(2 / n)."""


def fisher_spectra(a: Array, b: Array) -> Expansion:
    p = inverse(a)
    ratio = p @ b
    return Expansion(ratio.diagonal(axis1=1, axis2=2) - 1, -outer(p, ratio.mT), outer(p, np.eye(a.shape[1])))


def log_eigenspectrum(a: Array, b: Array) -> Expansion:
    def of_second(matrix: Array) -> Expansion:
        values, vectors = np.linalg.eigh(matrix)
        slope = outer(vectors.mT, vectors.mT)
        return Expansion(values, 0 * slope, slope).log()

    return of_second(b) - of_second(a).swapped()


def close_eigenvalues(a: Array, nobs: int) -> tuple[str, ...]:
    gaps = np.diff(np.log(np.linalg.eigvalsh(a)))
    if (gaps < CLOSE_EIGENVALUES * np.sqrt(2 / nobs)).any():
        return ("A has eigenvalues that are close, which makes the asymptotic p-value unreliable.",)
    return ()


TESTS = (
    Test("fisher_spectra", fisher_spectra, "The diagonal of A^-1 B, less 1", components=lambda k: k),
    Test(
        "log_eigenspectrum",
        log_eigenspectrum,
        "The logs of B's sorted eigenvalues, less A's",
        components=lambda k: k,
        cautions=close_eigenvalues,
    ),
)
