"""The statistics that people put under a table, and the evidence that a row holds them.

Evidence is minus the log of the chance that a row of data would agree as well. Arrays have a row for each
row of the table, and NaN where a cell is not a number.
"""

import math
from typing import NamedTuple

import numpy as np

from misspec.core.arrays import Array
from misspec.core.tolerances import RECOMPUTED_ROUNDING

_DISAGREES = -1.6  # the evidence of a cell that holds something else, as about one in five does
_MOST_CELL_EVIDENCE = 12.0  # so that no one cell decides against all the others
_ROUNDING = 0.55  # the most that rounding, even done twice, moves a number, in units of its last digit
_NEAR_MISS = 0.001  # a miss that is this unlikely to be so small counts as agreement
_MOST_SORTED_CELLS = 200_000  # the quartiles of a larger table come from evenly spaced rows
_MOST_CANDIDATES = 20  # rows that are weighed as the subtotal of one group
_CLEAR = 3.0  # evidence enough to take a subtotal without looking for a better one
USUAL_ROWS = 200  # this many rows show what is usual in a column


class Moments(NamedTuple):
    """What is needed for the statistics of each column, in bounded memory."""

    rows: int
    n: Array
    sum: Array
    squares: Array  # about the mean
    low: Array
    high: Array
    sample: Array  # every `step`th row
    step: int = 1

    @classmethod
    def of(cls, values: Array) -> Moments:
        n = np.isfinite(values).sum(axis=0)
        total = np.nansum(values, axis=0)
        squares = np.nansum((values - total / n) ** 2, axis=0)
        low, high = (end.reduce(values, initial=np.nan) for end in (np.fmin, np.fmax))
        return cls(len(values), n, total, squares, low, high, values)

    def plus(self, values: Array) -> Moments:
        more = Moments.of(values)
        n = self.n + more.n
        between = (self.sum / self.n - more.sum / more.n) ** 2 * self.n * more.n / n
        squares = self.squares + more.squares + np.nan_to_num(between)
        low, high = np.fmin(self.low, more.low), np.fmax(self.high, more.high)
        sample, step = np.vstack([self.sample, values[:: self.step]]), self.step
        if sample.size > _MOST_SORTED_CELLS:
            sample, step = sample[::2], 2 * step
        return Moments(self.rows + more.rows, n, self.sum + more.sum, squares, low, high, sample, step)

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


def _quartiles(values: Array) -> Array:
    """As np.nanquantile gives them, but for all columns at once."""
    ordered = np.sort(values, axis=0) if len(values) else np.full((1, values.shape[1]), np.nan)
    places = np.outer([0.25, 0.5, 0.75], np.isfinite(ordered).sum(axis=0) - 1).clip(0)
    below, above = (np.take_along_axis(ordered, end(places).astype(int), 0) for end in (np.floor, np.ceil))
    return below + (above - below) * (places % 1)


def last_digit(values: Array) -> Array:
    """The unit to which each number may have been rounded."""
    scales = 10.0 ** np.arange(13)
    decimals = np.sum([np.rint(values * scale) / scale != values for scale in scales], axis=0)
    return 10.0**-decimals


def ties(cells: Array, values: Array) -> Array:
    """How many other rows have the same number in each column. `cells` are among `values`."""
    return ((values == cells[:, None]).sum(axis=1) - 1).clip(0)


def spread(cells: Array, values: Array) -> Array:
    """The reciprocal of each column's density at these cells, from its nearest tenth and from any ties."""
    n = np.isfinite(values).sum(axis=0)
    nearest = np.maximum(n // 10, 3).clip(max=n - 1)
    distances = np.sort(abs(values - cells[:, None]), axis=1)
    by_distance = distances[:, nearest, np.arange(len(n))] * n / nearest
    return np.fmin(by_distance, last_digit(cells) / 2 * n / ties(cells, values))


def reach(cells: Array, previous: Array) -> Array:
    """How widely a number might have fallen. In a sorted column it stays near the one before it."""
    return 3 * abs(cells - np.nan_to_num(previous))


def agreement(cells: Array, units: Array, expected: Array, width: Array) -> Array:
    """Each cell's evidence. It agrees if it is right but for rounding, or misses by little of `width`."""
    miss = abs(cells - expected)
    agrees = (miss <= _ROUNDING * units) | (miss <= _NEAR_MISS * width)
    evidence = np.log(width / np.maximum(miss, units / 2)).clip(0, _MOST_CELL_EVIDENCE)
    return np.where(np.isnan(cells), 0, np.where(agrees, evidence, _DISAGREES))


def look_computed(cells: Array, is_rare: Array, others: Array) -> bool:
    """Whether some row's numbers are new, and either close to the means or beyond the rows just above."""
    moments, nearby = Moments.of(others), Moments.of(others[-USUAL_ROWS:])
    tolerance = np.sqrt(moments.squares / moments.n) * np.maximum(0.1, 4 / np.sqrt(moments.n))
    is_central = abs(cells - moments.sum / moments.n) <= tolerance
    is_inside = (cells > nearby.low) & (cells < nearby.high)
    steps = abs(np.diff(np.vstack([others[-3:], cells]), axis=0))
    is_serial = (steps == 1).all(axis=0)  # a row's number is always new, so it is no sign
    signs = (is_rare & (is_central | ~is_inside))[:, ~is_serial]
    return bool((3 * signs.sum(axis=1) > 2 * np.isfinite(cells[:, ~is_serial]).sum(axis=1)).any())


def statistics_held(
    cells: Array, width: Array, telling: Array, above: list[Moments]
) -> tuple[Array, Array, list[str]]:
    """Each row's evidence for its best statistic, whether all its cells agree with any, and those found."""
    names, expected = zip(*(pair for moments in above for pair in moments.statistics().items()), strict=True)
    units, stacked = last_digit(cells), np.stack(expected)[:, None]
    by_cell = agreement(cells, units, stacked, width)
    # An extreme is a copy of a cell. A number that is only near it is data, as at the end of a trend.
    is_extreme = np.isin(names, ["minima", "maxima"])[:, None, None]
    by_cell[is_extreme & (abs(cells - stacked) > _ROUNDING * units)] = _DISAGREES
    by_cell = np.where(telling, by_cell, by_cell.clip(max=0))
    # A row of totals may give means where sums would make no sense.
    names, by_cell = (*names, "totals and means"), np.vstack([by_cell, by_cell[:2].max(axis=0)[None]])
    by_statistic = by_cell.sum(axis=2)
    best = by_statistic.argmax(axis=0)
    evidence = by_statistic.max(axis=0) - math.log(len(names))  # the cost of picking the best
    # A table gives each statistic once, so rows that are all near one are just rows that are alike.
    ranked = np.argsort(-evidence)
    _, firsts = np.unique(best[ranked], return_index=True)
    repeats = np.delete(ranked, firsts)
    evidence[repeats] = 0
    agrees = np.any((by_cell >= 0).all(axis=2), axis=0) & np.isfinite(cells).any(axis=1)
    return evidence, agrees, list(dict.fromkeys(names[i] for i in best[evidence > 0]))


def repeated_across(cells: Array, others: Array) -> Array:
    """Which cells repeat an earlier one of their row, as most rows do. The two are then one sign."""
    usual = others[-USUAL_ROWS:]
    are_twins = 2 * (usual[:, :, None] == usual[:, None, :]).sum(axis=0) > len(usual)
    return np.tril(are_twins & (cells[:, :, None] == cells[:, None, :]), -1).any(axis=2)


def ends_oddly(values: Array) -> bool:
    """Whether the last row ends a column's steady rise or fall, or has more decimals than any above it."""
    signs, units = np.sign(np.diff(values, axis=0)), last_digit(np.nan_to_num(values[-USUAL_ROWS:]))
    breaks_order = (abs(signs[:-1].sum(axis=0)) == len(signs) - 1) & (signs[-1] != signs[0])
    return bool((breaks_order | (units[-1] < units[:-1].min(axis=0))).any())


def held_by_a_group(values: Array, index: int, above: Array, groups: list[Array]) -> float:
    """The evidence that a row sums or averages one of these groups, or a run of the rows just above it."""
    row, run = values[[index]], values[above[::-1]]
    members = [values[group] for group in groups if len(group) > 2]
    sums = np.vstack([np.nancumsum(run, axis=0)[2:], *(np.nansum(each, axis=0) for each in members)])
    counts = np.vstack(
        [np.isfinite(run).cumsum(axis=0)[2:], *(np.isfinite(each).sum(axis=0) for each in members)]
    )
    width = np.fmin(spread(row, values), reach(row, values[index - 1 if index else 1]))
    # The longer the search, the likelier is a chance agreement.
    costs = np.append(np.log(np.arange(3, len(run) + 1)) + 1, np.log1p(np.arange(len(members))))
    expected, units = np.where(counts > 0, [sums, sums / counts], np.nan), last_digit(row)
    # A small group may lie far from the other rows, so a near miss is no sign.
    is_right = np.isclose(row, expected, rtol=RECOMPUTED_ROUNDING, atol=_ROUNDING * units) | np.isnan(row)
    by_cell = np.where(is_right, agreement(row, units, expected, width), _DISAGREES)
    is_telling = (ties(row, values) <= 1) & ~repeated_across(row, values)
    return float((np.where(is_telling, by_cell, by_cell.clip(max=0)).sum(axis=2) - costs).max())


def held_exactly(row: Array, others: Array) -> tuple[str, float]:
    """The extreme or median that a new row equals in every cell, with the evidence."""
    row, others = row[np.isfinite(row)], others[:, np.isfinite(row)]
    is_same, statistics = others == row, Moments.of(others).statistics()
    if len(row) > 1 and not is_same.all(axis=1).any():
        n_same = is_same.sum(axis=0)
        # A common number that goes on from the row above, as in a sorted design, is no sign.
        evidence = np.log(len(others) / n_same.clip(1))[~(is_same[-1] & (n_same > 1))].sum()
        for name in ("minima", "maxima", "medians"):
            if np.allclose(row, statistics[name], rtol=RECOMPUTED_ROUNDING, atol=0):
                return name, evidence
    return "", 0.0


def evidence_of_total(row: Array, others: Moments) -> float:
    """For the likeliest cell that is exactly its column's total. By chance, a row must be the largest too."""
    is_total = np.isclose(row, others.sum, rtol=RECOMPUTED_ROUNDING, atol=0)
    return float(np.log(others.n * row / last_digit(row)).max(initial=0, where=is_total))


def chain_of_subtotals(values: Array, units: Array, are_means: bool) -> dict[int, float]:
    """The rows that sum up each group in turn, for as long as the groups have any, with their evidence."""
    width = reach(values, np.roll(values, 1, axis=0))

    def evidence(row: int, expected: Array) -> Array:
        narrower = np.fmin(width[row], spread(values[[row]], values))
        return agreement(values[row], units[row], expected, narrower).sum(axis=-1)

    def next_summary(start: int) -> tuple[int, float] | None:
        rows = np.arange(start + 1, len(values))
        expected = np.nancumsum(values[start:-1], axis=0)
        if are_means:
            expected /= np.isfinite(values[start:-1]).cumsum(axis=0)
        # The further the search goes, the likelier is a chance agreement.
        cost = np.log(rows - start) + 1
        at_most = agreement(values[rows], units[rows], expected, width[rows]).sum(axis=1)
        weak = None
        for i in np.flatnonzero(at_most > cost)[:_MOST_CANDIDATES]:
            found = int(rows[i]), evidence(int(rows[i]), expected[i]).item() - cost[i]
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
        others = np.stack(list(Moments.of(values[start:row]).statistics().values()))
        start = row + 1
        while are_means and start < len(values) and (further := evidence(start, others).max() - _CLEAR) > 0:
            found[start] = further
            start += 1
    return found
