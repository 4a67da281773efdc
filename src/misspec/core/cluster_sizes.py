"""Count the rows with each id, a block at a time."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.errors import LimitError

MOST_CLUSTERS = 20_000_000
"""The most ids that are gathered from several blocks."""


class IdCounts:
    """Distinct combinations of ids in order of first appearance, with the number of rows that have each."""

    def __init__(self, pieces: list[tuple[list[Array], Array]], runs: int) -> None:
        self._pieces = pieces
        self.runs = runs
        """The number of runs of consecutive rows with the same first id."""

    @classmethod
    def of(cls, ids: Sequence[Array]) -> IdCounts:
        return cls([_distinct(ids, None)], 1 + int(np.count_nonzero(ids[0][1:] != ids[0][:-1])))

    def __add__(self, later: IdCounts) -> IdCounts:
        both = IdCounts(self._pieces + later._pieces, self.runs + later.runs)
        sizes = [len(counts) for _, counts in both._pieces]
        return IdCounts([both.merged()], both.runs) if sum(sizes) > 2 * sizes[0] else both

    def merged(self) -> tuple[list[Array], Array]:
        if len(self._pieces) == 1:
            return self._pieces[0]
        ids, counts = zip(*self._pieces, strict=True)
        merged = _distinct([np.concatenate(way) for way in zip(*ids, strict=True)], np.concatenate(counts))
        if len(merged[1]) > MOST_CLUSTERS:
            raise LimitError(
                f"The data have more than {MOST_CLUSTERS:,} clusters (or pairs of two-way clusters), which "
                "is the limit for streamed data. Cluster at a coarser level."
            )
        return merged


def _distinct(ids: Sequence[Array], counts: Array | None) -> tuple[list[Array], Array]:
    codes, first_ids = pd.factorize(ids[0])
    distinct = [first_ids]
    if len(ids) == 2:
        second, second_ids = pd.factorize(ids[1])
        codes, pairs = pd.factorize(codes * len(second_ids) + second)
        distinct = [first_ids[pairs // len(second_ids)], second_ids[pairs % len(second_ids)]]
    return distinct, np.bincount(codes, counts).astype(np.int64)
