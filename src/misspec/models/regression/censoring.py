"""Count a regression's censored rows, and refuse a limit that the censored values narrowly miss."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from misspec.arrays import Array
from misspec.data.blocks import Block
from misspec.data.sample import Sample
from misspec.errors import DataError
from misspec.models.families import Family
from misspec.models.families.censored import censoring_limits

GLIMPSE_ROWS = 100_000
NARROW = 1e-4
"""Values within this share of the response's spread are one heap."""
NEAR, APART = 100, 10
"""A heap belongs at the limit if it is within so many widths, and the next value so many times further."""
ROUNDING = 1e-12
"""So was any value within this share of the limit."""
FEWEST_IN_HEAP = 4
"""Fewer equal values can be chance."""
HEAP_RATIO = 4
"""A heap has at least this many times the rows of the next values in."""


def censoring_notes(family: Family, response: str, sample: Sample, options: Mapping[str, Any]) -> list[str]:
    if (censoring := family.censoring) is None:
        return []
    if family.name == "tobit":
        block = sample.thinned(GLIMPSE_ROWS).table
        low, high = censoring_limits(options.get("left"), options.get("right"))
        _refuse_missed_limit(response, block, "left", low)
        _refuse_missed_limit(response, block, "right", high)

    def count(block: Block) -> Array:
        sides = censoring(block.columns["y"], **{name: block.columns[name] for name in family.columns})
        return np.bincount(np.sign(sides).astype(int) + 1, block.counts, minlength=3)

    left, _, right = sample.total(count, GLIMPSE_ROWS)
    sides = [f"{rows:,.0f} on the {side}" for side, rows in (("left", left), ("right", right)) if rows]
    return [f"Censored rows: {' and '.join(sides) or 'none'}, of {sample.nobs:,}."]


def _refuse_missed_limit(response: str, block: Block, side: str, limit: float) -> None:
    """A heap of values beside the limit, or at the end of the data with none at the limit, was censored."""
    y = block.columns["y"]
    if np.isinf(limit) or not (is_inside := y != limit).any():
        return
    distances = np.abs(y[is_inside] - limit)
    counts = np.ones(len(distances)) if block.counts is None else block.counts[is_inside]
    nearest, width = distances.min(), NARROW * np.abs(y - np.median(y)).mean()
    in_heap = distances <= nearest + width
    if in_heap.all():
        return
    is_next = ~in_heap & (distances <= distances[~in_heap].min() + width)
    heap, following = counts[in_heap].sum(), counts[is_next].sum()
    is_rounding = nearest <= ROUNDING * abs(limit)
    is_heap = heap >= FEWEST_IN_HEAP and heap >= HEAP_RATIO * following
    is_beside = nearest <= NEAR * width and APART * distances[in_heap].max() < distances[is_next].min()
    if is_rounding or (is_heap and (is_inside.all() or is_beside)):
        value = float(y[is_inside][distances.argmin()])
        raise DataError(
            f"{response} is {value!r} or very near it in {heap:,.0f} of the rows, which do not meet the "
            f"limit {side} = {limit!r}, and so would not count as censored. Set {side} to the value at "
            "which rows are censored, and record them all as exactly that. If none are, use another family."
        )
