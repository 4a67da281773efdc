"""Count a regression's censored rows, and refuse a limit that the censored values narrowly miss."""

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.sample import Sample
from misspec.core.tolerances import LIMIT_ROUNDING
from misspec.errors import DataError
from misspec.models.families.censored import Limits
from misspec.models.families.family import Family

HEAP_SEARCH_ROWS = 100_000
"""A heap is sought among this many rows, spread over the sample."""
NEAR = 0.02
"""Values within this share of the response's spread from the limit may crowd it."""
FURTHER = 10
"""A crowd within some distance is compared with the rows out to this many times as far."""
FEWEST_IN_HEAP = 5
"""Fewer values in one place can be chance."""
HEAP_RATIO = 4
"""A heap has at least this many times the rows that come next."""


def censoring_notes(family: Family, response: str, sample: Sample) -> list[str]:
    if (censoring := family.censoring) is None:
        return []
    if isinstance(censoring, Limits):
        block = sample.thinned(HEAP_SEARCH_ROWS).table
        for side, limit in censoring.sides.items():
            _refuse_missed_limit(response, block, side, limit)

    def count(block: Block) -> Array:
        sides = censoring(block.columns["y"], **{name: block.columns[name] for name in family.columns})
        return np.bincount(np.sign(sides).astype(int) + 1, block.counts, minlength=3)

    left, _, right = sample.total(count, HEAP_SEARCH_ROWS)
    sides = [f"{rows:,.0f} on the {side}" for side, rows in (("left", left), ("right", right)) if rows]
    return [f"Censored rows: {' and '.join(sides) or 'none'}, of {sample.nobs:,}."]


def _refuse_missed_limit(response: str, block: Block, side: str, limit: float | str) -> None:
    """A heap of values beside the limit, or at the end of the data with none at the limit, was censored."""
    y = block.columns["y"]
    limits = block.columns[side] if isinstance(limit, str) else np.full(len(y), limit)
    is_inside = y != limits
    gaps = np.abs(y - limits)[is_inside]
    distances, places = np.unique(gaps, return_inverse=True)
    if len(distances) < 2:
        return
    counts = np.bincount(places, None if block.counts is None else block.counts[is_inside])
    within = np.cumsum(counts)
    following = within[np.searchsorted(distances, FURTHER * distances, "right") - 1] - within
    is_near = distances <= NEAR * np.abs(y - np.median(y)).mean()
    is_heap = is_near & (within >= np.maximum(HEAP_RATIO * following, FEWEST_IN_HEAP))
    is_heap[places[gaps <= LIMIT_ROUNDING * np.abs(limits[is_inside])]] = True
    is_heap[0] |= is_inside.all() and counts[0] >= max(HEAP_RATIO * counts[1], FEWEST_IN_HEAP)
    if is_heap.any():
        value = float(y[is_inside][places.argmin()])
        where = (
            f"very near its limit, as {value!r} is,"
            if isinstance(limit, str)
            else f"{value!r} or very near it"
        )
        raise DataError(
            f"{response} is {where} in {within[is_heap][-1]:,.0f} of the rows, which do "
            f"not meet the limit {side} = {limit!r}, and so would not count as censored. Set {side} to the "
            "value at which rows are censored, and record them all as exactly that. If none are, use "
            "another family."
        )
