"""Find the rows that summarise a table. Arithmetic lets a row be skipped; a label only stops the read."""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from misspec.core.arrays import Array
from misspec.errors import listing
from misspec.io.files.cells import Row, is_word, mostly_numbers, stand_out
from misspec.io.files.summary_statistics import Moments, agreement, last_digit, reach, spread, ties

USUAL_ROWS = 200  # this many rows show what is usual in a column
MOST_BLOCK_ROWS = 12  # in the block of summaries at either end of a table
_FEWEST_ROWS = 8  # in fewer, a word among numbers is no sign of a summary
_DENSITY_ROWS = 2_000  # about this many rows show how densely a column's numbers lie
_MOST_TRIES = 20  # rows that are weighed as the subtotal of one group

# Evidence, as minus the log of the chance that rows of data would show it.
_SURE = 10.0  # enough to skip rows
_SUSPECT = 7.0  # enough to stop and ask
_SURE_UNMARKED = {"totals": 15.0, "means": 25.0}  # enough for subtotals that look like any other row
_CLEAR = 3.0  # enough to take a subtotal without looking for a better one
_MARK = 4.5  # that of a blank line above, a summary's label, or a cell that is unlike its column

# Labels that stop the read, even if no arithmetic explains their row: anywhere, and near the table's ends.
_TOTAL = r"(grand |sub-? ?|overall )?total[es]?|totaal|sum|summe|somme|suma|(ins)?gesamt|合計|合计|总计|итого"
_AVERAGE = "mean|average|avg|median|mittelwert|moyenne|media|promedio"
_LABEL = re.compile(rf"({_TOTAL}|{_AVERAGE})( ?[:(].*)?", re.IGNORECASE)
_SAYS_TOTAL = re.compile(rf"\b({_TOTAL})\b", re.IGNORECASE)
# A word that makes a summary of a label that is new to its column, such as "Mean of controls" or "Max".
_STATISTIC = re.compile(rf"\b({_TOTAL}|{_AVERAGE}|min(imum)?|max(imum)?|sd|std)\b", re.IGNORECASE)


class Found(NamedTuple):
    rows: Sequence[int]
    is_sure: bool
    reason: str


@dataclass
class Search:
    """Each rule takes the indexes of the rows still taken for data, and finds summaries among them."""

    rows: list[Row]  # the whole table, or its two ends
    values: Array  # their numbers
    n_first: int  # how many of them are from the start of the table
    scan: Callable[[], Iterable[Array]]  # the numbers of the whole table
    earlier: Callable[[], Iterable[Array]] | None  # those of the files before it, if it ends a folder
    is_large: bool  # whether a scan would be felt

    def run(self) -> list[Found]:
        """What to skip, or else the first row that is in doubt."""
        kept = np.arange(len(self.rows))
        found: list[Found] = []

        def apply(rule: Callable[[Array], Found | None], step: int = 1) -> Found | None:
            nonlocal kept
            if new := len(kept) and rule(kept[::step]):
                found.append(new)
                kept = np.setdiff1d(kept, new.rows) if new.is_sure else kept
            return new or None

        with np.errstate(all="ignore"):
            apply(self._block)
            if below_groups := apply(self._subtotals):
                apply(self._block)
                if (kept > max(below_groups.rows)).any():  # some group has none
                    return [below_groups._replace(is_sure=False)]
            apply(self._block, step=-1)
            if self._is_whole and (above_groups := apply(self._subtotals, step=-1)):  # noqa: SIM102
                if (kept < min(above_groups.rows)).any():
                    return [above_groups._replace(is_sure=False)]
            apply(self._group_summary)
            apply(self._labelled)
        doubts = [each for each in found if not each.is_sure and np.isin(each.rows, kept).all()]
        return doubts[:1] or [each for each in found if each.is_sure]

    def position(self, index: int) -> int:
        """The place in the table of one of `rows`."""
        if index < self.n_first:
            return index
        return self._middle.rows + 2 * MOST_BLOCK_ROWS - (len(self.rows) - index)

    @property
    def _is_whole(self) -> bool:
        return self.n_first == len(self.rows)

    @functools.cached_property
    def _middle(self) -> Moments:
        """Those of a long table, without the rows at either end that could be summaries."""
        with np.errstate(all="ignore"):
            return functools.reduce(Moments.plus, _without_ends(self.scan()), Moments.of(self.values[:0]))

    def _moments(self, kept: Array) -> Moments:
        if self._is_whole:
            return Moments.of(self.values[kept])
        at_ends = (kept < MOST_BLOCK_ROWS) | (kept >= len(self.rows) - MOST_BLOCK_ROWS)
        return self._middle.plus(self.values[kept[at_ends]])

    def _block(self, kept: Array) -> Found | None:
        """The last of these rows, if they hold statistics of the others."""
        is_bottom = kept[0] <= kept[-1]
        n_taken = len(self.rows) - 1 - kept[-1] if is_bottom else kept[-1]
        most = min(MOST_BLOCK_ROWS - n_taken * (not self._is_whole), max(2 * len(kept) // 3, 1))
        if most < 1 or len(kept) < (1 if self.earlier else 4):
            return None
        most = min(most, max(len(kept) - 3, 1))
        cells, others = self.values[kept[-most:]], self.values[kept[:-most]]
        rows = [self.rows[i] for i in kept[-USUAL_ROWS:]]
        is_odd = np.array(stand_out(rows[-most:], rows[:-most]))
        is_marked = is_odd | [self._label(i, rows[:-most]) is not None for i in kept[-most:]]
        n_apart = _rows_below_blank_line(rows) if is_bottom else 0

        # A first look, which most tables pass, since their ends are like their other rows.
        is_rare = np.isfinite(cells) & (ties(cells, self.values[kept]) <= 1)
        has_cause = is_marked[-1] or 0 < n_apart <= most or _look_computed(cells, is_rare, others)
        may_be_new = (2 * is_rare.sum(axis=1) >= np.isfinite(cells).sum(axis=1)).any()
        if not has_cause and (self.is_large or not is_bottom or not may_be_new):
            return None

        above = [self._moments(kept[:-most])]
        if self.earlier and is_bottom and has_cause:
            above.append(functools.reduce(Moments.plus, self.earlier(), above[0]))
        sample = above[-1].sample
        width = spread(cells, np.vstack([sample[:: 1 + len(sample) // _DENSITY_ROWS], cells]))
        best, found = _SUSPECT, None
        for size in range(most, 0, -1):
            is_apart = size == n_apart
            marked = is_marked[-size:] | is_apart
            previous = self.values[kept[-size - 1]] if size < len(kept) else np.zeros(1)
            narrower = np.fmin(width[-size:], reach(cells[-size:], previous))
            # Rows of data often equal a median or an extreme, so common numbers need another sign.
            telling = is_rare[-size:] | marked[:, None]
            evidence, agrees, names = _statistics_held(cells[-size:], narrower, telling, above)
            holds = evidence > 0
            belongs = holds | agrees | marked
            total = evidence[holds].sum() + _MARK * is_marked[-size:].all() + _MARK * is_apart
            total += 0.01 * size - _MARK * np.sum(~belongs)  # a row that might belong is not left as data
            if total >= best:
                starts_clearly = is_apart or holds[0] or (marked[0] and agrees[0])
                is_sure = total >= _SURE and holds.any() and starts_clearly and belongs.all()
                side = "above" if is_bottom else "below"
                reason = f"with {listing(names)} of the rows {side}" if names else f"unlike the rows {side}"
                best, found = total, Found(sorted(kept[-size:]), bool(is_sure), reason)
            above = [moments.plus(cells[-size:][:1]) for moments in above]
        return found

    def _subtotals(self, kept: Array) -> Found | None:
        """Sums or means that follow their groups."""
        kept = kept[kept < self.n_first]
        if len(kept) < 4:
            return None
        values = self.values[kept]
        units = last_digit(values)
        for name, enough in _SURE_UNMARKED.items():
            chain = _chain_of_subtotals(values, units, are_means=name == "means")
            evidence = sum(chain.values())
            if evidence + _MARK < _SURE:
                continue
            found = kept[list(chain)]
            usual = [self.rows[i] for i in np.delete(kept, list(chain))[:USUAL_ROWS]]
            if evidence >= enough or all(stand_out([self.rows[i]], usual)[0] for i in found):
                side = "above" if kept[0] == kept.min() else "below"
                return Found(sorted(found), self._is_whole, f"with {name} of the rows {side}")
        return None

    def _group_summary(self, kept: Array) -> Found | None:
        """The last row, if it holds the totals or means of the rows that share one of its labels."""
        if not self._is_whole or len(kept) < _FEWEST_ROWS:
            return None
        last, others = self.values[kept[-1:]], self.values[kept[:-1]]
        units, is_rare = last_digit(last), ties(last, self.values) <= 1
        width = np.fmin(spread(last, self.values), reach(last, others[-1]))
        for column, label in enumerate(self.rows[kept[-1]][1]):
            group = others[[self.rows[i][1][column] == label for i in kept[:-1]]]
            expected = np.nansum(group, axis=0) / [np.ones(group.shape[1]), np.isfinite(group).sum(axis=0)]
            evidence = agreement(last, units, expected, width) * is_rare
            if len(group) > 2 and evidence.sum(axis=1).max() >= _SURE + _MARK:
                return Found(kept[-1:], False, f"with totals or means of the rows that have {label!r}")
        return None

    def _labelled(self, kept: Array) -> Found | None:
        """The first row that has the label of a summary. A label that recurs among others names a group."""
        rows = [self.rows[i] for i in kept]
        for place, (index, (_, cells)) in enumerate(zip(kept, rows, strict=True)):
            is_near_top, is_near_end = place < MOST_BLOCK_ROWS, place >= len(kept) - MOST_BLOCK_ROWS
            label = cells[0].strip() or "".join(cells[1:2]).strip()
            if is_near_top or is_near_end or _SAYS_TOTAL.search(label):
                usual = (
                    rows[-USUAL_ROWS:]
                    if is_near_end
                    else rows[max(place - USUAL_ROWS, 0) :][: 2 * USUAL_ROWS]
                )
                if word := self._label(index, usual, is_outermost=place in (0, len(kept) - 1)):
                    return Found([index], False, f"since it is labelled {word!r}")
        return None

    def _label(self, index: int, usual: list[Row], is_outermost: bool = True) -> str | None:
        """A row's first word, if that marks it as a summary."""
        cells = [cell.strip() for cell in self.rows[index][1]]
        column = next((i for i, cell in enumerate(cells) if is_word(cell)), None)
        if column is None or np.isnan(self.values[index]).all():
            return None
        word = cells[column]
        others = Counter(row[1][column].strip() for row in usual if row is not self.rows[index])
        if len(usual) >= _FEWEST_ROWS and mostly_numbers(others.elements()):
            is_first_cell = not any(cells[:column])
            is_lone_word = sum(map(is_word, others)) < MOST_BLOCK_ROWS and not re.search(r"\d", word)
            is_new = is_outermost and is_first_cell and is_lone_word and word not in others
            return word if is_new or _STATISTIC.search(word) else None
        if word in others and not word.lower().startswith("sub"):
            return None
        is_last = index == len(self.rows) - 1
        if _LABEL.fullmatch(word) or (is_last and word.lower().endswith(" total")):
            return word
        labels_recur = 2 * len(others) < others.total()
        return word if labels_recur and _STATISTIC.search(word) else None


def _look_computed(cells: Array, is_rare: Array, others: Array) -> bool:
    """Whether some row's numbers are new, and either close to the means or beyond the rows just above."""
    moments, nearby = Moments.of(others), Moments.of(others[-USUAL_ROWS:])
    tolerance = np.sqrt(moments.squares / moments.n) * np.maximum(0.1, 4 / np.sqrt(moments.n))
    is_central = abs(cells - moments.sum / moments.n) <= tolerance
    is_inside = (cells > nearby.low) & (cells < nearby.high)
    signs = is_rare & (is_central | ~is_inside)
    return bool((3 * signs.sum(axis=1) > 2 * np.isfinite(cells).sum(axis=1)).any())


def _statistics_held(
    cells: Array, width: Array, telling: Array, above: list[Moments]
) -> tuple[Array, Array, list[str]]:
    """Each row's evidence for its best statistic, whether all its cells agree with any, and those found."""
    names, expected = zip(*(pair for moments in above for pair in moments.statistics().items()), strict=True)
    by_cell = agreement(cells, last_digit(cells), np.stack(expected)[:, None], width)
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
    agrees = (by_cell >= 0).all(axis=2).any(axis=0) & np.isfinite(cells).any(axis=1)
    return evidence, agrees, list(dict.fromkeys(names[i] for i in best[evidence > 0]))


def _chain_of_subtotals(values: Array, units: Array, are_means: bool) -> dict[int, float]:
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
        others = np.stack(list(Moments.of(values[start:row]).statistics().values()))
        start = row + 1
        while are_means and start < len(values) and (further := evidence(start, others).max() - _CLEAR) > 0:
            found[start] = further
            start += 1
    return found


def _without_ends(parts: Iterable[Array]) -> Iterator[Array]:
    held, to_skip = None, MOST_BLOCK_ROWS
    for part in parts:
        part, to_skip = part[to_skip:], max(to_skip - len(part), 0)
        held = part if held is None else np.vstack([held[-MOST_BLOCK_ROWS:], part])
        yield held[:-MOST_BLOCK_ROWS]


def _rows_below_blank_line(rows: list[Row]) -> int:
    """How many rows follow the first blank line."""
    for i, ((line, cells), (next_line, _)) in enumerate(pairwise(rows)):
        if next_line > line + 1 + "".join(cells).count("\n"):
            return len(rows) - 1 - i
    return 0
