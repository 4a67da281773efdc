"""Tests of the penalty of the generalized Akaike criterion, tr(A^-1 B), which is k in a correct model."""

import numpy as np

from misspec.core.arrays import Array
from misspec.inference.misspecification.expansions import Expansion, Test, inverse, joined, scalar


def penalty(a: Array, b: Array) -> Expansion:
    p = inverse(a)
    return scalar(np.sum(p * b, axis=(1, 2)), -p @ b @ p, p)


def gaic(a: Array, b: Array) -> Expansion:
    return penalty(a, b) - a.shape[1]


def log_gaic(a: Array, b: Array) -> Expansion:
    return penalty(a, b).log() - np.log(a.shape[1])


def log_gaic_ratio(a: Array, b: Array) -> Expansion:
    return log_gaic(a, b) - log_gaic(b, a).swapped()


def composite_gaic(a: Array, b: Array) -> Expansion:
    return joined(gaic(a, b), gaic(b, a).swapped())


def composite_log_gaic(a: Array, b: Array) -> Expansion:
    return joined(log_gaic(a, b), log_gaic(b, a).swapped())


TESTS = (
    Test("gaic", gaic, "tr(A^-1 B) - k", is_invariant=True),
    Test("log_gaic", log_gaic, "log(tr(A^-1 B) / k)", is_invariant=True),
    Test("log_gaic_ratio", log_gaic_ratio, "log(tr(A^-1 B) / tr(B^-1 A))", is_invariant=True),
    Test("composite_gaic", composite_gaic, "`gaic`, and the same with A and B swapped", is_invariant=True),
    Test("composite_log_gaic", composite_log_gaic, "`log_gaic`, and the same swapped", is_invariant=True),
)
