"""Whether a likelihood that does not name its response adds up to 1 over some column, for a few rows."""

from dataclasses import dataclass, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.tolerances import TOTAL_TOLERANCE
from misspec.inference.comparison.rivals import Rival

CHECKED_ROWS = 5
"""How many rows' probabilities are added up."""
MOST_SUMMED_VALUES = 2000
"""The most whole values to sum over. A wider range is integrated."""


@dataclass(frozen=True, eq=False)
class Totals:
    """For each checked row, the probability of several ranges of the response.

    Outside its support a formula may give anything, and the support is not known.
    """

    seen: Array
    """Of the values seen in the data, which are surely in the support."""
    supports: Array
    """Of the whole line, the positive half and the unit interval: shape (3, rows)."""
    slack: float

    @property
    def is_one(self) -> bool:
        return bool((np.abs(np.vstack([self.seen, self.supports]) - 1) < self.slack).all(axis=1).any())

    @property
    def objection(self) -> float | None:
        """A total that no distribution could give, if there is one."""
        if self.seen.max() > 1 + self.slack:
            return float(self.seen.max())
        return most if (most := float(np.median(self.supports[0]))) < 1 - 2 * self.slack else None


def is_whole(values: Array) -> bool:
    return bool((values == np.round(values.astype(float))).all())


def total_probability(rival: Rival, subsample: Block, column: str, discrete: bool) -> Totals:
    block = rival.own(subsample)
    values = block.columns[column]
    low, high = float(values.min()), float(values.max())
    is_summed = values.dtype.kind != "f" or (discrete and is_whole(values))
    rows = np.linspace(0, len(block) - 1, CHECKED_ROWS).astype(int)
    if is_summed and high - min(low, 0) < MOST_SUMMED_VALUES / 4:
        counts = np.arange(low - 50 if low < 0 else 0, 2 if values.dtype == bool else 4 * high + 100)
        grid = np.tile(counts, (len(rows), 1))
        widths, is_seen, slack = np.ones(grid.shape), np.isin(grid, values), TOTAL_TOLERANCE[True]
    else:
        grid = np.array([_nodes(float(values[row]), low, high) for row in rows])
        grid = grid if values.dtype.kind == "f" else np.round(grid)
        widths, is_seen, slack = (
            np.gradient(grid, axis=1),
            (grid > low) & (grid < high),
            TOTAL_TOLERANCE[False],
        )

    repeated = block.take(np.repeat(rows, grid.shape[1]))
    moved = replace(repeated, columns={**repeated.columns, column: grid.ravel().astype(values.dtype)})
    pieces = moved.split(min(max(len(block), 512), rival.model.hints.block_rows))
    with np.errstate(all="ignore"):
        loglik = np.concatenate([rival.model.evaluate(rival.theta[None], b, 0).loglik[0] for b in pieces])
        mass = np.nan_to_num(np.exp(loglik).reshape(grid.shape) * widths, posinf=1e100)
        ranges = (is_seen, True, grid >= 0, (grid >= 0) & (grid <= 1))
        seen, *supports = (mass.sum(axis=1, where=inside) for inside in ranges)
    return Totals(seen, np.array(supports), slack)


def _nodes(value: float, low: float, high: float) -> Array:
    """Points that crowd round the observed value, and round 0 and 1, where a density may have a pole."""
    spread = (high - low or 1.0) * np.geomspace(1e-9, 1e4, 300)
    near_zero, near_one = np.geomspace(1e-30, 1, 250), np.geomspace(1e-12, 1, 100)
    around = [value - spread, value + spread, -near_zero[::10], max(abs(high), 1e-300) * near_zero]
    return np.sort(np.concatenate([*around, 1 - near_one, np.linspace(low, high, 200)]))
