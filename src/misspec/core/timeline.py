"""The order of rows in time, and its division into blocks of consecutive periods."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.errors import DataError, row_listing


@dataclass(frozen=True, eq=False)
class Timeline:
    """Rows that are near in time may depend on each other. Those of one period are summed."""

    lags: int | None = None
    """How many periods apart they may be. With None, the series is cut into `n_blocks` blocks."""
    time: Any = None
    """The name of the column of periods, or its values, as the user gave them."""
    period_of_row: Array | None = field(default=None, repr=False)
    """For each row of the user's table, a whole number, or -1 if it has none. By default, its position."""
    n_periods: int = 0
    """How many periods have rows in the sample."""
    marks: Array = field(default_factory=lambda: np.empty((2, 0)), repr=False)
    """Those periods in order, above their ranks. Of a long series only some, with the first and last."""
    n_blocks: int = 0

    @property
    def period(self) -> str:
        """What to call one."""
        return "row" if self.period_of_row is None else "period"

    def periods(self, block: Block) -> Array:
        if self.period_of_row is None:
            return block.rows
        if block.rows.max() >= len(self.period_of_row):
            raise DataError("The data have changed since the fit. Fit again.")
        periods = self.period_of_row[block.rows].astype(np.int64)
        if len(missing := block.rows[periods < 0]):
            raise DataError(f"There is no time in {row_listing(missing)}. Fill it in, or drop such rows.")
        return periods

    def codes(self, block: Block, count: int) -> Array:
        """Which of `count` blocks of equally many periods each row is in."""
        periods, ranks = self.marks
        starts = np.interp(np.arange(1, count) * self.n_periods // count, ranks, periods)
        return np.searchsorted(starts, self.periods(block), side="right")

    def describe_blocks(self, count: int) -> str:
        length = round(self.n_periods / count)
        about = "about " if self.n_periods % count else ""
        return f"{count:,} blocks of {about}{length:,} {self.period}{'s' * (length != 1)}"
