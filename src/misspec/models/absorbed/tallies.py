"""Sums of the rows that have each key, such as a level or a pair of levels, which add up over blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from misspec.core.arrays import Array

FEW_KEYS = 2**12
"""So few are all tallied, whichever of them a block has."""
KEYS_PER_ROW = 4
"""And so are those of a range that has no more. Rarer keys are sorted."""
GLANCED_ROWS = 2**10
"""So many rows of a block show what it is like."""
FEW_REPEATS = 0.1
"""A share of the rows."""
MOST_UNMERGED = 2**21
"""How many sums may pile up beyond twice those that are merged."""

type Lines = Sequence[Array] | Array
"""Each of m lines has a value for each row."""
type Piece = tuple[Array | slice, Array]
"""Keys, which may repeat, and their sums: shape (m, keys)."""


@dataclass(frozen=True, eq=False)
class Tallies:
    """The keys run from 0 up to `size`. A block costs what its rows do, however many keys there are."""

    size: int
    pieces: list[Piece]

    @classmethod
    def of(cls, keys: Array, size: int, lines: Lines) -> Tallies:
        return cls(size, [_piece(keys, size, lines)])

    @classmethod
    def of_pairs(cls, keys: Array, size: int, lines: Lines) -> Tallies:
        """The same, but keys that are far apart and seldom repeat are not worth sorting."""
        some = np.sort(keys[:GLANCED_ROWS])
        is_thin = size > FEW_KEYS and some[-1] - some[0] > KEYS_PER_ROW * len(some)
        if is_thin and np.mean(some[1:] == some[:-1]) < FEW_REPEATS:
            return cls(size, [(keys, np.asarray(lines))])
        return cls.of(keys, size, lines)

    def __add__(self, later: Tallies) -> Tallies:
        both = Tallies(self.size, self.pieces + later.pieces)
        sizes = [sums.size for _, sums in both.pieces]
        if sum(sizes) < 2 * sizes[0] + MOST_UNMERGED:
            return both
        is_dense = self.size * len(self.pieces[0][1]) <= sum(sizes)
        return Tallies(self.size, [(slice(0, self.size), both.dense()) if is_dense else both.sparse()])

    def dense(self) -> Array:
        """Shape (m, size)."""
        total = np.zeros((len(self.pieces[0][1]), self.size))
        for keys, sums in self.pieces:
            if isinstance(keys, slice):
                total[:, keys] += sums
            else:
                for line, own in zip(total, sums, strict=True):
                    np.add.at(line, keys, own)
        return total

    def listed(self) -> tuple[Array, Array]:
        """Keys that may repeat, and their sums. One whose first sum is zero may be left out."""
        keys, sums = zip(*map(_listed, self.pieces), strict=True)
        return np.concatenate(keys), np.concatenate(sums, axis=1)

    def sparse(self) -> tuple[Array, Array]:
        """The same with each key once, in order."""
        keys, sums = self.listed()
        return _of_runs(keys, sums) if is_sorted(keys) else _of_scattered(keys, self.size, sums)


def _piece(keys: Array, size: int, lines: Lines) -> Piece:
    low, high = 0, size
    if size > FEW_KEYS:
        if is_sorted(keys):
            return _of_runs(keys, lines)
        low, high = int(keys.min()), int(keys.max()) + 1
        if high - low > KEYS_PER_ROW * len(keys):
            return _of_scattered(keys, size, lines)
    shifted = keys - low if low else keys
    return slice(low, high), np.array([np.bincount(shifted, line, high - low) for line in lines])


def is_sorted(keys: Array) -> bool:
    return bool((keys[1:] >= keys[:-1]).all())


def _of_runs(keys: Array, lines: Lines) -> tuple[Array, Array]:
    is_first = np.ones(len(keys), dtype=bool)
    np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
    if is_first.all():
        return keys, np.asarray(lines)
    starts = np.flatnonzero(is_first)
    if KEYS_PER_ROW * len(starts) < len(keys):
        return keys[starts], np.array([np.add.reduceat(line, starts) for line in lines])
    runs = np.cumsum(is_first) - 1  # short runs are quicker tallied
    return keys[starts], np.array([np.bincount(runs, line) for line in lines])


def _of_scattered(keys: Array, size: int, lines: Lines) -> tuple[Array, Array]:
    bits = len(keys).bit_length()
    if size.bit_length() + bits < 64:  # sorting a key and its place as one number is quicker than argsort
        both = np.sort(keys << bits | np.arange(len(keys)))
        order = both & (2**bits - 1)
    else:
        order = np.argsort(keys, kind="stable")
    return _of_runs(keys.take(order), [line.take(order) for line in lines])


def _listed(piece: Piece) -> tuple[Array, Array]:
    keys, sums = piece
    if not isinstance(keys, slice):
        return keys, sums
    places = np.flatnonzero(sums[0])
    return keys.start + places, sums[:, places]
