"""Tests that compare the sizes of the two classical covariances, A^-1 and B^-1."""

import numpy as np

from misspec.core.arrays import Array
from misspec.inference.misspecification.expansions import Expansion, Test, inverse, joined, scalar


def log_det(a: Array, b: Array) -> Expansion:
    k = a.shape[1]
    value = np.linalg.slogdet(b).logabsdet - np.linalg.slogdet(a).logabsdet
    return scalar(value / k, -inverse(a) / k, inverse(b) / k)


def log_trace(a: Array, b: Array) -> Expansion:
    p, q = inverse(a), inverse(b)
    return scalar(np.linalg.trace(p), -p @ p, 0 * p).log() - scalar(np.linalg.trace(q), 0 * q, -q @ q).log()


TESTS = (
    Test("log_det", log_det, "log det(A^-1 B) / k", is_invariant=True),
    Test("log_trace", log_trace, "log(tr A^-1 / tr B^-1)"),
    Test(
        "generalized_variance",
        lambda a, b: joined(log_det(a, b), log_trace(a, b)),
        "Both of `log_det` and `log_trace`",
    ),
)
