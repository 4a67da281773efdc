"""Symmetric arrays of derivatives, held as their distinct entries."""

import functools
import itertools
import math

import numpy as np
from scipy.special import comb

from misspec.core.arrays import Array


def n_entries(k: int, degree: int) -> int:
    return math.comb(k + degree - 1, degree) if degree else 1


@functools.lru_cache(maxsize=16)
def entries(k: int, degree: int) -> Array:
    """The distinct entries of a symmetric array, as rows of falling indices: 00, 10, 11, 20 and so on."""
    falling = list(itertools.combinations_with_replacement(range(k)[::-1], degree))[::-1]
    return np.array(falling, dtype=int).reshape(len(falling), degree)


@functools.lru_cache(maxsize=32)
def places(k: int, degree: int, apart: int | None) -> Array:
    """Where each cell of a whole symmetric array is among the distinct entries.

    A parameter that is `apart` meets no other. It takes two entries after the rest: its own, and a zero.
    """
    cells = np.sort(np.indices((k,) * degree), axis=0)
    others = cells if apart is None else cells - (cells > apart)
    found = sum(comb(index + j, j + 1) for j, index in enumerate(others))
    own = n_entries(k - 1, degree)
    return np.select(
        [(cells == apart).all(axis=0), (cells == apart).any(axis=0)],
        [own, own + 1],
        np.rint(found).astype(int),
    )
