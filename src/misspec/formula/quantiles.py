"""Exact quantiles of values that are reached only through sums over their rows."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from misspec.core.arrays import Array

Total = Callable[[Callable[[Array, Array], Any]], Any]
"""Adds up, over all the rows, a function of some values and of how often each occurs."""

MOST_TALLIED = 500_000
"""How many different values to hold while adding up the parts of a stream."""
_DIGIT_BITS = 16
"""How many bits of a quantile one pass finds, where the values are too many to hold."""


def quantiles(total: Total, intervals: int) -> Array:
    """The least value, the greatest, and those between that make equal shares. They are NumPy's, and R's."""
    tally = total(_Tally.of).merged()
    count = round(tally.count)
    if not count:
        raise ValueError("it has no finite values within the bounds")
    below, remainders = np.divmod(np.arange(intervals + 1) * (count - 1), intervals)
    ranks = np.concatenate([below, below + (remainders > 0)])
    if tally.pieces is None:
        found = _by_digits(total, ranks)
    else:
        values, counts = tally.pieces[0]
        found = values[np.searchsorted(np.cumsum(counts), ranks, side="right")]
    lower, upper = found.reshape(2, -1)
    return np.asarray(lower + (upper - lower) * remainders / intervals)


def distinct_values(total: Total) -> Array:
    if (pieces := total(_Tally.of).merged().pieces) is None:
        raise ValueError(
            f"its knots need all the different values, and streamed data may have {MOST_TALLIED:,}. "
            "Use ns() or bs(), or give the knots"
        )
    return pieces[0][0]


@dataclass(frozen=True, eq=False)
class _Tally:
    count: float
    pieces: list[tuple[Array, Array]] | None
    """Sorted values with their counts, or None once they are too many."""

    @classmethod
    def of(cls, x: Array, counts: Array) -> _Tally:
        if (counts == 1).all():  # several times quicker
            return cls(len(x), [np.unique(x, return_counts=True)])
        values, places = np.unique(x, return_inverse=True)
        return cls(counts.sum(), [(values, np.bincount(places, counts))])

    def merged(self) -> _Tally:
        if self.pieces is None or len(self.pieces) == 1:
            return self
        whole = _Tally.of(*map(np.concatenate, zip(*self.pieces, strict=True)))
        return whole if whole._size <= MOST_TALLIED else _Tally(self.count, None)

    @property
    def _size(self) -> int:
        return sum(len(values) for values, _ in self.pieces or ())

    def __add__(self, other: _Tally) -> _Tally:
        pieces = None if self.pieces is None or other.pieces is None else self.pieces + other.pieces
        both = _Tally(self.count + other.count, pieces)
        return both.merged() if both._size > 2 * MOST_TALLIED else both


def _by_digits(total: Total, ranks: Array) -> Array:
    """The values of these ranks. Each pass counts the next digit among those that begin as they do."""
    ranks, found = ranks.astype(float), [0] * len(ranks)
    for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        prefixes = sorted(set(found))
        histograms = total(functools.partial(_digit_counts, prefixes=prefixes, shift=shift))
        for i, prefix in enumerate(found):
            running = np.cumsum(histograms[prefixes.index(prefix)])
            digit = int(np.searchsorted(running, ranks[i], side="right"))
            ranks[i] -= running[digit - 1] if digit else 0
            found[i] = prefix << _DIGIT_BITS | digit
    keys = np.array(found, dtype=np.uint64)
    return np.where(keys >> 63, keys ^ (1 << 63), ~keys).view(float)


def _digit_counts(x: Array, counts: Array, prefixes: Sequence[int], shift: int) -> Array:
    bits = x.view(np.uint64)
    keys = np.where(bits >> 63, ~bits, bits | (1 << 63)) >> shift  # in the order of the numbers
    digits, above = (keys & (2**_DIGIT_BITS - 1)).astype(int), keys >> _DIGIT_BITS
    chosen = (above == prefix for prefix in prefixes)
    return np.stack([np.bincount(digits[rows], counts[rows], 2**_DIGIT_BITS) for rows in chosen])
