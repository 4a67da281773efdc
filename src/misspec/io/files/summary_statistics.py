"""The statistics that people put under a table, and the evidence that a row holds them.

Evidence is minus the log of the chance that a row of data would agree as well. Arrays have a row for each
row of the table, and NaN where a cell is not a number.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_DISAGREES = -1.6  # the evidence of a cell that holds something else, as about one in five does
_MOST_EVIDENCE = 12.0  # from one cell
_CLEAR = 3.0  # the evidence of a subtotal that is taken without looking for a better one
_MOST_TRIES = 20  # rows that are weighed as the subtotal of one group
_MOST_CELLS = 500_000  # the quartiles of a larger table come from evenly spaced rows


class Totals(NamedTuple):
    """What is needed for the statistics of each column, in bounded memory."""

    rows: int
    n: Array
    sum: Array
    squares: Array  # about the mean
    low: Array
    high: Array
    sample: Array  # every `step`th value of each column, in order
    step: int = 1

    @classmethod
    def of(cls, values: Array) -> "Totals":
        n = np.isfinite(values).sum(axis=0)
        total = np.nansum(values, axis=0)
        squares = np.nansum((values - total / n) ** 2, axis=0)
        low, high = (end.reduce(values, initial=np.nan) for end in (np.fmin, np.fmax))
        return cls(len(values), n, total, squares, low, high, np.sort(values, axis=0))

    @classmethod
    def of_all_but(cls, n_last: int, parts: Iterable[Array]) -> "Totals":
        parts = iter(parts)
        held = next(parts)
        totals = cls.of(held[:-n_last])
        for part in parts:
            held = np.vstack([held[-n_last:], part])
            totals = totals.plus(held[:-n_last])
        return totals

    def plus(self, values: Array) -> "Totals":
        more = Totals.of(values)
        n = self.n + more.n
        between = (self.sum / self.n - more.sum / more.n) ** 2 * self.n * more.n / n
        squares = self.squares + more.squares + np.nan_to_num(between)
        low, high = np.fmin(self.low, more.low), np.fmax(self.high, more.high)
        step = self.step
        sample = np.sort(np.vstack([self.sample, more.sample[::step]]), axis=0, kind="stable")
        if sample.size > _MOST_CELLS:
            sample, step = sample[::2], 2 * step
        return Totals(self.rows + more.rows, n, self.sum + more.sum, squares, low, high, sample, step)

    def statistics(self) -> dict[str, Array]:
        variance = self.squares / (self.n - 1)
        lower, median, upper = _quartiles(self.sample)
        return {
            "totals": self.sum,
            "means": self.sum / self.n,
            "counts": self.n,
            "the number of rows": np.full(len(self.n), self.rows),
            "standard deviations": np.sqrt(variance),
            "population standard deviations": np.sqrt(self.squares / self.n),
            "variances": variance,
            "standard errors": np.sqrt(variance / self.n),
            "medians": median,
            "minima": self.low,
            "maxima": self.high,
            "lower quartiles": lower,
            "upper quartiles": upper,
        }


def _quartiles(ordered: Array) -> Array:
    """As np.nanquantile gives them, but for all columns at once."""
    places = np.outer([0.25, 0.5, 0.75], np.isfinite(ordered).sum(axis=0) - 1).clip(0)
    below, above = (np.take_along_axis(ordered, end(places).astype(int), 0) for end in (np.floor, np.ceil))
    return below + (above - below) * (places % 1)


def last_digit(values: Array) -> Array:
    """The unit to which each number may have been rounded."""
    scales = 10.0 ** np.arange(13)[:, None, None]
    is_rounded = np.round(values * scales) / scales == values
    return 10.0 ** -(~is_rounded).sum(axis=0)


def ties(cells: Array, values: Array) -> Array:
    """How many other rows have the same number in each column."""
    return ((values == cells[:, None]).sum(axis=1) - 1).clip(0)


def sparseness(cells: Array, values: Array) -> Array:
    """The reciprocal of each column's density at these cells, from its nearest tenth and from any ties."""
    n = np.isfinite(values).sum(axis=0)
    nearest = np.maximum(n // 10, 3)
    distances = np.sort(abs(values - cells[:, None]), axis=1)
    by_distance = distances[:, nearest, np.arange(len(n))] * n / nearest
    return np.fmin(by_distance, last_digit(cells) / 2 * n / ties(cells, values))


def room(cells: Array, previous: Array) -> Array:
    """How widely a number might have fallen. In a sorted column it stays near the one before it."""
    return 3 * abs(cells - np.nan_to_num(previous))


def agreement(cells: Array, units: Array, expected: Array, width: Array, tolerance: Array | float) -> Array:
    """Each cell's evidence. It agrees if it is right but for rounding, or misses by little of `width`."""
    miss = abs(cells - expected)
    agrees = (miss <= 0.55 * units) | (miss <= tolerance * width)
    evidence = np.log(width / np.maximum(miss, units / 2)).clip(0, _MOST_EVIDENCE)
    return np.where(np.isnan(cells), 0, np.where(agrees, evidence, _DISAGREES))


def are_outsized(cells: Array, others: Array) -> NDArray[np.bool_]:
    """Which rows have a number far beyond all others in its column, as totals of a long table do."""
    return np.any(abs(cells) > 5 * np.fmax.reduce(abs(others)), axis=1)


def subtotals(values: Array, are_means: bool, tolerance: float) -> dict[int, float]:
    """The rows that sum up each group in turn, for as long as the groups have any, with their evidence."""
    units = last_digit(values)
    width = room(values, np.roll(values, 1, axis=0))

    def evidence(row: int, expected: Array) -> Array:
        narrower = np.fmin(width[row], sparseness(values[row : row + 1], values))
        return agreement(values[row], units[row], expected, narrower, tolerance).sum(axis=-1)

    def next_summary(start: int) -> tuple[int, float] | None:
        rows = np.arange(start + 1, len(values))
        expected = np.nancumsum(values[start:-1], axis=0)
        if are_means:
            expected /= np.isfinite(values[start:-1]).cumsum(axis=0)
        # The further the search goes, the likelier is a chance agreement.
        cost = np.log(rows - start) + 1
        at_most = agreement(values[rows], units[rows], expected, width[rows], tolerance).sum(axis=1)
        weak = None
        for i in np.flatnonzero(at_most > cost)[:_MOST_TRIES]:
            found = int(rows[i]), evidence(rows[i], expected[i]).item() - cost[i]
            if found[1] > _CLEAR:
                return found
            weak = weak or (found if found[1] > 0 else None)
        return weak

    found: dict[int, float] = {}
    start = 0
    while start < len(values) - 1:
        summary = next_summary(start)
        # The summary of a group of one repeats it, which is no evidence.
        repeats = ((values[start] == values[start + 1]) | np.isnan(values[start + 1])).all()
        if not summary and not (repeats and len(found) <= sum(found.values())):
            break
        row, found[row] = summary or (start + 1, 0.0)
        others = np.stack(list(Totals.of(values[start:row]).statistics().values()))
        start = row + 1
        while are_means and start < len(values) and (further := evidence(start, others).max() - _CLEAR) > 0:
            found[start] = further
            start += 1
    return found
