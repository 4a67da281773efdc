"""Recognise rows that summarise a table, in any language or with no label, by their arithmetic and place.

Each sign is weighed as evidence: minus the log of the chance that a row of data would show it.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from misspec.errors import listing
from misspec.io.columns import spelling
from misspec.io.files import summary_statistics
from misspec.io.files.cells import Column, Row, is_word, mostly_numbers, shape
from misspec.io.files.summary_statistics import Totals

Array = NDArray[Any]

_MOST_ROWS = 12  # in the block of summaries under a table
_MOST_COLUMNS = 30  # no more are needed to tell
_FEWEST_ROWS = 8  # in fewer, a word among numbers is no sign of a summary
_USUAL_ROWS = 200  # this many rows show what is usual in a column

# Evidence, as minus the log of a chance.
_SURE = 10.0  # enough to skip rows
_UNMARKED = {"totals": 15.0, "means": 25.0}  # enough for subtotals that look like any other row
_SUSPECT = 7.0  # enough to stop and ask
_WORTH_A_PASS = 2.0  # enough, from the end of a long table, to work out the statistics of all of it
_BLANK_LINE = 4.5  # for the only blank line among the last rows
_ODD_LABEL = 5.0  # for a word among numbers beside statistics, or a new label beside outsized numbers
_STANDS_OUT = 2.5  # the least surprise that marks a row

# A number agrees with a statistic if it is the same but for rounding, or if so near a miss has this chance.
_EXACT = 0.001
_ROUGH = 0.1  # for a row with a label of its own, which may be out of date, and for a sample's statistics

# Rows of data often equal these, so in a row with no other sign they count for little or nothing.
_EXTREMES = "minima", "maxima"
_QUARTILES = "lower quartiles", "upper quartiles"


class Found(NamedTuple):
    positions: list[int]
    is_sure: bool = False
    reason: str = ""


class _Block(NamedTuple):
    """The last rows of a table, taken as summaries of the rest."""

    evidence: float = 0.0
    size: int = 0
    is_clear: bool = False  # whether no row of it might still be data
    reason: str = ""

    def found(self, positions: Sequence[int]) -> Found:
        if self.evidence < _SUSPECT:
            return Found([])
        return Found(list(positions[-self.size :]), self.is_clear and self.evidence >= _SURE, self.reason)


class Table(NamedTuple):
    """What can be had cheaply of a table, and a way to get the rest."""

    first: list[Row]
    last: list[Row]  # the same list as `first`, if that is the whole table
    scan: Callable[[list[int]], Iterable[pa.Table]]  # all the rows of some columns
    is_large: bool  # whether to scan only if the ends give cause
    decimal: str


def find(table: Table) -> Found:
    if min(len(table.first), len(table.last)) < 4:
        return Found([])
    ending = [cells for _, cells in table.last[-_MOST_ROWS:]]
    n_numbers = [sum(map(_may_be_number, cells)) for cells in zip(*ending, strict=True)]
    fullest = sorted(np.flatnonzero(n_numbers).tolist(), key=lambda i: -n_numbers[i])
    columns = fullest[:_MOST_COLUMNS] or [0]

    def numbers(rows: list[Row]) -> Array:
        return _matrix([pa.array([cells[i] for _, cells in rows]) for i in columns], table.decimal)

    with np.errstate(all="ignore"):
        if table.last is table.first:
            return _in_short_table(table.first, numbers(table.first))
        parts = (_matrix(part.columns, table.decimal) for part in table.scan(columns))
        return _in_long_table(table, numbers(table.first), numbers(table.last), parts)


def _in_long_table(table: Table, first: Array, last: Array, parts: Iterable[Array]) -> Found:
    if (inside := _subtotals(table.first, first, is_whole=False)).positions:
        return inside
    most = _most_rows(table.last)
    if table.is_large and not (
        summary_statistics.are_outsized(
            np.vstack([first[:1], last[-most:]]), np.vstack([first[1:], last[:-most]])
        ).any()
        or _best_block(table.last, last, tolerance=_ROUGH).evidence >= _WORTH_A_PASS
    ):
        return Found([])
    above = Totals.of_all_but(most, parts)
    top = first[0]
    rest = above.sum + np.nansum(last[-most:], axis=0) - top
    width = np.fmin(summary_statistics.room(top, first[1]), summary_statistics.sparseness(first[:1], first))
    if (
        summary_statistics.agreement(top, summary_statistics.last_digit(first[:1]), rest, width, _EXACT).sum()
        >= _SURE
    ):
        return Found([0], True, "with totals of the rows below")
    return _best_block(table.last, last, above).found(range(above.rows + most))


def _in_short_table(rows: list[Row], values: Array) -> Found:
    below = _best_block(rows, values).found(range(len(rows)))
    inside = _subtotals(rows, values, is_whole=True)
    if set(inside.positions) <= set(below.positions):
        return below
    kept = sorted(set(range(len(rows))) - set(inside.positions))
    below = _best_block([rows[i] for i in kept], values[kept]).found(kept)
    # Subtotals are sure only if each group has one: no data are left at the end that they do not cover.
    skipped = sorted(inside.positions + below.positions * below.is_sure)
    is_covered = inside.is_sure or set(range(inside.positions[-1], len(rows))) <= set(skipped)
    if not is_covered or (below.positions and not below.is_sure):
        return below if is_covered else inside
    return Found(skipped, True, ", and ".join(filter(None, [inside.reason, below.reason])))


def _subtotals(rows: list[Row], values: Array, is_whole: bool) -> Found:
    """Sums or means below their groups, or else above them. Those above are sure if they reach the top."""
    for step in (1, -1) if is_whole else (1,):
        for name in "totals", "means":
            chain = summary_statistics.subtotals(values[::step], name == "means", _EXACT)
            evidence = sum(chain.values())
            positions = sorted(row if step == 1 else len(rows) - 1 - row for row in chain)
            if evidence < _SURE / 2:
                continue
            near = rows[max(positions[0] - _USUAL_ROWS, 0) : positions[0] + _USUAL_ROWS]
            summaries = {rows[i][0] for i in positions}
            usual = _columns([row for row in near if row[0] not in summaries])
            surprise = min(max(map(Column.surprise, usual, _tidy(rows[i]))) for i in positions)
            is_marked = surprise >= _STANDS_OUT
            if evidence + surprise * is_marked >= (_SURE if is_marked else _UNMARKED[name]):
                side = "above" if step == 1 else "below"
                return Found(positions, step == -1 and positions[0] == 0, f"with {name} of the rows {side}")
    return Found([])


def _most_rows(rows: list[Row]) -> int:
    return min(_MOST_ROWS, len(rows) - 3, 2 * len(rows) // 3)


def _best_block(
    rows: list[Row], values: Array, above: Totals | None = None, tolerance: float = _EXACT
) -> _Block:
    """The last rows that are likeliest to be summaries. `above` covers all but the rows that could be."""
    most = _most_rows(rows)
    if most < 1:
        return _Block()
    above = above or Totals.of(values[:-most])
    ending = _Ending.of(rows[-_USUAL_ROWS:], values, most)
    gaps = _blank_lines(rows[-_USUAL_ROWS:])
    best = _Block()
    for size in range(most, 0, -1):
        block = _Ending(*(each[-size:] for each in ending))
        is_set_apart = gaps[:1] == [size]
        best = max(best, _weigh(block, above, values[-size - 1], is_set_apart, tolerance))
        above = above.plus(block.cells[:1])
    return best


class _Ending(NamedTuple):
    """The last rows' numbers, and how each row differs from those above."""

    cells: Array
    units: Array
    sparseness: Array
    is_common: Array
    surprise: Array
    has_label: Array  # a word of its own
    has_word_for_number: Array

    @classmethod
    def of(cls, rows: list[Row], values: Array, size: int) -> "_Ending":
        usual = _columns(rows[:-size])
        ending = list(map(_tidy, rows[-size:]))
        repeats = [Counter(cells) for cells in zip(*ending, strict=True)]
        is_numeric = [mostly_numbers(column.counts) for column in usual]
        surprises = np.array([list(map(Column.surprise, usual, cells)) for cells in ending])
        words = np.array([list(map(is_word, cells)) for cells in ending])
        once = np.array(
            [[each[cell] == 1 for each, cell in zip(repeats, row, strict=True)] for row in ending]
        )
        no_digits = np.array([["0" not in shape(cell) for cell in cells] for cells in ending])
        for_numbers = once & words & no_digits & is_numeric & (surprises > 0) & (len(rows) >= _FEWEST_ROWS)
        surprises = np.maximum(surprises, _STANDS_OUT * for_numbers)
        labels = once & words & (surprises >= _STANDS_OUT)
        cells = values[-size:]
        return cls(
            cells,
            summary_statistics.last_digit(cells),
            summary_statistics.sparseness(cells, values),
            summary_statistics.ties(cells, values) > 1,
            (surprises * (once | ~words)).max(axis=1),
            labels.any(axis=1),
            for_numbers.any(axis=1),
        )


def _weigh(block: _Ending, above: Totals, previous: Array, is_set_apart: bool, tolerance: float) -> _Block:
    """The evidence that all these rows are summaries of those above, of which `previous` is the last."""
    names, by_cell = _agreement(block, above, previous, is_set_apart, tolerance)
    by_statistic = by_cell.sum(axis=2)
    choice = math.log(len(names))  # the cost of picking the best of several statistics
    evidence = by_statistic.max(axis=0) - choice
    # A table gives each statistic once, so rows that are all near one are just rows that are alike.
    chosen = by_statistic.argmax(axis=0)
    ranked = np.argsort(-evidence)
    _, firsts = np.unique(chosen[ranked], return_index=True)
    repeats = np.delete(ranked, firsts)
    evidence[repeats] = evidence[repeats].clip(max=0)
    agrees = np.any((by_cell >= 0).all(axis=2), axis=0) & np.isfinite(block.cells).any(axis=1)
    is_marked = block.surprise >= _STANDS_OUT
    belongs = (evidence > 0) | agrees | is_marked | is_set_apart

    # A row that might belong is taken in, to be asked about, rather than left among the data.
    total = np.maximum(evidence, np.where(belongs, 0.01, -choice)).sum()
    total += block.surprise[0] * is_marked.all()
    total += _BLANK_LINE * is_set_apart
    largest = np.fmax(abs(above.low), abs(above.high))
    is_outsized = 2 * (abs(block.cells[0]) > 2 * largest).sum() > np.isfinite(block.cells[0]).sum()
    total += _ODD_LABEL * (
        (block.has_word_for_number[0] and agrees[0]) or (block.has_label[0] and is_outsized)
    )
    held = dict.fromkeys(names[i] for i in chosen[evidence > 0])
    if not held:
        return _Block(float(total), len(evidence), False, "unlike the rows above")
    starts_clearly = is_set_apart or evidence[0] > 0 or (is_marked[0] and agrees[0])
    is_clear = bool(starts_clearly and belongs.all())
    return _Block(float(total), len(evidence), is_clear, f"with {listing(held)} of the rows above")


def _agreement(
    block: _Ending, above: Totals, previous: Array, is_set_apart: bool, tolerance: float
) -> tuple[list[str], Array]:
    """The statistics' names, and the evidence for each of them, in each row, from each cell."""
    statistics = above.statistics()

    def among(*names: str) -> Array:
        return np.isin(list(statistics), names)[:, None, None]

    has_label = block.has_label[:, None]
    expected = np.stack(list(statistics.values()))[:, None]
    width = np.fmin(block.sparseness, summary_statistics.room(block.cells, previous))
    # Only these are worth taking roughly. The rest must be right but for rounding.
    tolerances = np.where(has_label, _ROUGH, tolerance)
    is_rough = among("standard deviations") & (tolerances == _ROUGH)
    tolerances = tolerances * (among("totals", "means", "medians") | is_rough)
    evidence = summary_statistics.agreement(block.cells, block.units, expected, width, tolerances)
    if not is_set_apart:
        is_weak = block.is_common | (evidence < 0).any(axis=2, keepdims=True)
        is_void = among(*_QUARTILES) | (among("medians", *_EXTREMES) & is_weak)
        evidence = np.where(is_void & ~has_label, evidence.clip(max=0), evidence)
    # A row of totals may give means where sums would make no sense.
    mixed = evidence[among("totals", "means").ravel()].max(axis=0, keepdims=True)
    return [*statistics, "totals and means"], np.vstack([evidence, mixed])


def _tidy(row: Row) -> list[str]:
    return [cell.strip() for cell in row[1][:_MOST_COLUMNS]]


def _columns(rows: list[Row]) -> list[Column]:
    return list(map(Column, zip(*map(_tidy, rows), strict=True)))


def _blank_lines(rows: list[Row]) -> list[int]:
    """How many rows follow each blank line."""
    return [
        len(rows) - 1 - i
        for i, ((line, cells), (next_line, _)) in enumerate(pairwise(rows))
        if next_line > line + 1 and next_line > line + 1 + "".join(cells).count("\n")
    ]


def _may_be_number(cell: str) -> bool:
    return any(map(str.isdigit, cell)) and not any(map(str.isalpha, cell.lower().replace("e", "")))


def _matrix(columns: Sequence[pa.Array | pa.ChunkedArray], mark: str) -> Array:
    """The finite numbers in some columns, with NaN for any other cell."""
    values = np.column_stack([_numbers(cells, mark) for cells in columns])
    return np.where(np.isfinite(values), values, np.nan)


def _numbers(cells: pa.Array | pa.ChunkedArray, mark: str) -> Array:
    if mark == ".":
        with contextlib.suppress(pa.ArrowInvalid):
            cells = cells.cast(pa.float64())
    if cells.type == pa.string():
        cells = spelling.bare(pc.utf8_trim(cells, " %\xa0"))
        numbers = pc.if_else(pc.match_substring_regex(cells, spelling.WRITTEN_WITH[mark]), cells, None)
        cells = spelling.plain(numbers, mark).cast(pa.float64())
    return cells.to_numpy(zero_copy_only=False)
