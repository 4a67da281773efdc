"""Tests that are linear in B - A, as White's (1982) is."""

import numpy as np

from misspec.core.arrays import Array
from misspec.inference.misspecification.expansions import Expansion, Test, linear, outer


def lower_triangle(a: Array, b: Array) -> Expansion:
    identity = np.eye(a.shape[1])
    rows, columns = np.tril_indices(len(identity))
    return linear(outer(identity[rows], identity[columns]), a, b)


TESTS = (
    Test(
        "classical",
        lower_triangle,
        "The lower triangle of B - A",
        components=lambda k: k * (k + 1) // 2,
        is_invariant=True,
        has_units=True,
    ),
    Test("trace", lambda a, b: linear(np.eye(a.shape[1])[None], a, b), "tr B - tr A"),
)
