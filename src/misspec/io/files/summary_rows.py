"""Find the rows that summarise a table. Arithmetic lets a row be skipped; a label only stops the read.

A summary's numbers are the totals, means, counts, standard deviations, variances, standard errors, quartiles
or extremes of the other rows, up to rounding. A blank line above it, or a cell unlike its column, adds to the
evidence. Up to 12 are looked for at each end, and a folder's last file may summarise all the files. These
stop the read:

- an inner row with a word or gap that is new to its column, and the totals or means of all the other rows, of
  a group, or of the rows just above;
- a first or last row with a cell that is exactly its column's total, or that starts with a word in a column
  of numbers;
- a last row labelled All or Overall, or one unlike the rest whose numbers are all extremes or medians;
- a label such as Total or Mean that does not recur nearby;
- subtotals in a long table.
"""

import functools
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
from misspec.io.files.summary_statistics import (
    USUAL_ROWS,
    Moments,
    chain_of_subtotals,
    ends_oddly,
    evidence_of_total,
    held_by_a_group,
    held_exactly,
    last_digit,
    look_computed,
    reach,
    repeated_across,
    spread,
    statistics_held,
    ties,
)

MOST_BLOCK_ROWS = 12  # in the block of summaries at either end of a table
_FEWEST_ROWS = 8  # in fewer, a word among numbers is no sign of a summary
_MOST_ODD_ROWS = 20  # rows within the table that are weighed as summaries
_DENSITY_ROWS = 2_000  # about this many rows show how densely a column's numbers lie

# Evidence, as minus the log of the chance that rows of data would show it.
_SURE = 10.0  # enough to skip rows
_SUSPECT = 7.0  # enough to stop and ask
_SURE_UNMARKED = {"totals": 15.0, "means": 25.0}  # enough for subtotals that look like any other row
_MARK = 4.5  # that of a blank line above, a summary's label, or a cell that is unlike its column

# Labels that stop the read even if no arithmetic explains their row.
_TOTAL = "total[es]?|subtotal|totaal|sum|summe|somme|suma|(ins)?gesamt|合計|合计|总计|итого"
# Those, and the labels of averages.
SUMMARY = f"{_TOTAL}|mean|average|avg|median|mittelwert|moyenne|media|promedio"
# A cell that is nothing but such a label.
_LABEL = re.compile(rf"(grand |sub[- ]|overall )?({SUMMARY})( ?[:(].*)?", re.IGNORECASE)
_SAYS_TOTAL = re.compile(rf"\b({_TOTAL})\b", re.IGNORECASE)  # a cell that holds a total's label
# A cell that holds either kind.
_SAYS_SUMMARY = re.compile(rf"\b({SUMMARY})\b", re.IGNORECASE)
# The label of a group's total, such as "North subtotal" or "Total 2020".
_GROUP_TOTAL = re.compile(rf".* ({_TOTAL})|({_TOTAL}) \d+", re.IGNORECASE)
_MARGINS = "All", "Overall"  # the last row of a pivot table, whose means are weighted by counts not shown
# A word that makes a summary of a label that is new to its column, such as "Mean of controls" or "Max".
_STATISTIC = re.compile(rf"\b({SUMMARY}|min(imum)?|max(imum)?|sd|std)\b", re.IGNORECASE)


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
        skipped, doubts = [], []
        down, up = 1, -1
        # Each rule looks at the last rows that it is given, so for the top of the table they are reversed.
        for rule, step in [
            (self._block, down),
            (self._subtotals, down),
            (self._block, up),
            (self._subtotals, up),
            (self._lone_summary, down),
            (self._partial_total, down),
            (self._partial_total, up),
            (self._labelled, down),
        ]:
            found = rule(kept[::step]) if len(kept) else None
            if found and found.is_sure:
                skipped.append(found)
                kept = np.setdiff1d(kept, found.rows)
            elif found:
                doubts.append(found)
        return [doubt for doubt in doubts if np.isin(doubt.rows, kept).all()][:1] or skipped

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
        room = MOST_BLOCK_ROWS if self._is_whole else MOST_BLOCK_ROWS - n_taken
        most = min(room, 2 * len(kept) // 3, len(kept) - 3)
        most = max(most, 1) if self.earlier and is_bottom and room else most
        if most < 1:
            return None
        cells, others = self.values[kept[-most:]], self.values[kept[:-most]]
        rows = [self.rows[i] for i in kept[-USUAL_ROWS:]]
        is_labelled = np.array([self._label(i, rows[:-most]) is not None for i in kept[-most:]])
        is_marked = is_labelled | stand_out(rows[-most:], rows[:-most])
        n_apart = _rows_below_blank_line(rows) if is_bottom else 0

        # A first look, which most tables pass, since their ends are like their other rows.
        is_rare = np.isfinite(cells) & (ties(cells, self.values[kept]) <= 1)
        has_cause = is_marked[-1] or 0 < n_apart <= most or look_computed(cells, is_rare, others)
        may_be_new = (2 * is_rare.sum(axis=1) >= np.isfinite(cells).sum(axis=1)).any()
        if not has_cause and (self.is_large or not may_be_new):
            return None

        above = [self._moments(kept[:-most])]
        if self.earlier and is_bottom and has_cause:
            above.append(functools.reduce(Moments.plus, self.earlier(), above[0]))
        sample = above[-1].sample
        width = spread(cells, np.vstack([sample[:: 1 + len(sample) // _DENSITY_ROWS], cells]))
        is_new = ~repeated_across(cells, others)
        best, found = _SUSPECT if is_bottom or is_marked[-1] else _SURE, None  # summaries are rare at the top
        for size in range(most, 0, -1):
            is_apart = size == n_apart
            marked = is_marked[-size:] | is_apart
            previous = self.values[kept[-size - 1]] if size < len(kept) else np.zeros(1)
            narrower = np.fmin(width[-size:], reach(cells[-size:], previous))
            # Rows of data often equal a median or an extreme, so common numbers need another sign.
            telling = (is_rare[-size:] | marked[:, None]) & is_new[-size:]
            evidence, agrees, names = statistics_held(cells[-size:], narrower, telling, above)
            holds = evidence > 0
            belongs = holds | agrees | marked
            marks = [is_marked[-size:].all(), is_apart, is_labelled[-size] and agrees[0]]
            total = evidence[holds].sum() + _MARK * sum(map(bool, marks))
            total += 0.01 * size - _MARK * np.sum(~belongs)  # a row that might belong is not left as data
            is_lone_quartile = len(names) == 1 and "quartiles" in names[0] and not marked.any()
            if total >= best and not is_lone_quartile:
                starts_clearly = is_apart or holds[0] or (marked[0] and agrees[0])
                is_sure = total >= _SURE and holds.any() and starts_clearly and belongs.all()
                side = "above" if is_bottom else "below"
                reason = f"with {listing(names)} of the rows {side}" if names else f"unlike the rows {side}"
                best, found = total, Found(sorted(kept[-size:]), bool(is_sure), reason)
            above = [moments.plus(cells[-size:][:1]) for moments in above]
        return found

    def _subtotals(self, kept: Array) -> Found | None:
        """Sums or means that follow their groups. They are sure only if every group has one."""
        is_downward = kept[0] == kept.min()
        kept = kept[kept < self.n_first]
        if len(kept) < 4 or not (is_downward or self._is_whole):
            return None
        values = self.values[kept]
        units = last_digit(values)
        for name, enough in _SURE_UNMARKED.items():
            chain = chain_of_subtotals(values, units, are_means=name == "means")
            evidence = sum(chain.values())
            if evidence + _MARK < _SURE:
                continue
            found = kept[list(chain)]
            usual = [self.rows[i] for i in np.delete(kept, list(chain))[:USUAL_ROWS]]
            if evidence < enough and not all(stand_out([self.rows[i]], usual)[0] for i in found):
                continue
            reason = f"with {name} of the rows {'above' if is_downward else 'below'}"
            # A grand total shows only once the subtotals are gone.
            grand = self._block(np.delete(kept, list(chain))) if self._is_whole else None
            if grand and grand.is_sure:
                found, reason = np.union1d(found, grand.rows), f"{reason}, and {grand.reason}"
            is_covered = np.isin(kept[max(chain) :], found).all()
            return Found(sorted(found), self._is_whole and bool(is_covered), reason)
        return None

    @functools.cached_property
    def _lone_words(self) -> list[dict[str, int]]:
        """For each column, the row of each word that occurs just once, or of a lone gap below the top."""
        found = []
        for cells in zip(*(cells for _, cells in self.rows), strict=True):
            lone = {cell for cell, count in Counter(cells).items() if count == 1 and not cell[-1:].isdigit()}
            found.append({cell: i for i, cell in enumerate(cells) if cell in lone and (is_word(cell) or i)})
        return found

    @functools.cached_property
    def _odd_rows(self) -> list[int]:
        """Those with such a word in a column that has few, the fewest first."""
        most = min(MOST_BLOCK_ROWS, len(self.rows) // _FEWEST_ROWS)
        columns = sorted((lone for lone in self._lone_words if len(lone) <= most), key=len)
        return list(dict.fromkeys(index for lone in columns for index in lone.values()))[:_MOST_ODD_ROWS]

    def _lone_summary(self, kept: Array) -> Found | None:
        """A row that holds the totals or means of some others. The odder it is, the less it has to show."""
        if len(kept) < _FEWEST_ROWS:
            return None
        named = [i for lone in self._lone_words for word, i in lone.items() if _LABEL.fullmatch(word)]
        needed = {kept[0]: _SURE, kept[-1]: _SURE + _MARK}
        needed |= {each[-1]: _SUSPECT for each in (kept, kept[::-1]) if ends_oddly(self.values[each])}
        needed |= dict.fromkeys(self._odd_rows, _SUSPECT) | dict.fromkeys(named[:_MOST_ODD_ROWS], _MARK)
        labels = np.array([cells for _, cells in self.rows], object)
        for index in filter(kept.__contains__, needed):
            others = kept[kept != index]
            groups = [others, *(others[same] for same in (labels[others] == labels[index]).T)]
            if held_by_a_group(self.values, index, others[others < index], groups) >= needed[index]:
                return Found([index], False, "with totals or means of other rows")
        name, evidence = held_exactly(self.values[kept[-1]], self.values[kept[:-1]])
        if self._is_whole and evidence + _MARK * (needed[kept[-1]] <= _SUSPECT) >= _SUSPECT:
            return Found([kept[-1]], False, f"with {name} of the rows above")
        return None

    def _partial_total(self, kept: Array) -> Found | None:
        """The last row, if it adds up one column. Its other cells may be rates or weighted means."""
        row, others = self.values[kept[-1]], kept[:-1]
        # Only a number that outweighs the searched rows is worth a scan of all.
        sizes = np.nan_to_num(abs(self.values[others]))
        is_large = row > 0.99 * sizes.sum(axis=0)
        is_large &= row > sizes.max(axis=0, initial=0)  # else it may repeat a lone amount among zeros
        if len(kept) < _FEWEST_ROWS or not is_large.any():
            return None
        evidence = evidence_of_total(np.where(is_large, row, np.nan), self._moments(others))
        return Found([kept[-1]], False, "with the total of a column") if evidence >= _SUSPECT else None

    def _labelled(self, kept: Array) -> Found | None:
        """The first row that has the label of a summary. A label that recurs among others names a group."""
        rows = [self.rows[i] for i in kept]
        for place, (index, (_, cells)) in enumerate(zip(kept, rows, strict=True)):
            is_near_end = min(place, len(kept) - 1 - place) < MOST_BLOCK_ROWS
            is_odd = index in self._odd_rows and _SAYS_SUMMARY.search(" ".join(cells))
            if is_near_end or is_odd or _SAYS_TOTAL.search(_first_value(cells)):
                start = max(min(place - USUAL_ROWS // 2, len(kept) - USUAL_ROWS), 0)
                usual = rows[start : start + USUAL_ROWS]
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
        if _LABEL.fullmatch(word) or (is_last and (word in _MARGINS or _GROUP_TOTAL.fullmatch(word))):
            return word
        # Among names that occur once, Max may be a person, so its numbers must be extremes.
        own = self.values[index]
        is_extreme = not (self.values < own).any() or not (self.values > own).any()
        if is_extreme and _STATISTIC.fullmatch(word):
            return word
        labels_recur = 2 * len(others) < others.total()
        if not (labels_recur and _STATISTIC.search(word)):
            return None
        # A rare label such as "Total knee replacement" recurs only further off.
        return word if sum(row[column].strip() == word for _, row in self.rows) == 1 else None


class TotalLabels:
    """Rows that start with the label of a summary. In the middle of a long table there is no other sign."""

    def __init__(self, searched: list[Row], numeric: list[bool]) -> None:
        self.searched = [cells for _, cells in searched if _STATISTIC.search(_first_value(cells))]
        self.numeric = numeric  # which columns hold numbers
        self.seen: dict[tuple[int, str], dict[int, list[str]]] = {}  # the first two rows with each label

    def watch(self, rows: Iterable[Row]) -> Iterator[Row]:
        above = [""] * len(self.numeric)
        for line, cells in rows:
            if _SAYS_SUMMARY.search(word := _first_value(cells)):
                column = [cell.strip() for cell in cells].index(word)
                group = above[column].strip()
                ends_group = (
                    group not in ("", word) and f" {group} " in f" {word} " and _SAYS_TOTAL.search(word)
                )
                if (
                    _LABEL.fullmatch(word)
                    or _GROUP_TOTAL.fullmatch(word)
                    or ends_group
                    or self.numeric[column]
                ):
                    earlier = self.seen.setdefault((column, word), {})
                    if len(earlier) < 2:
                        earlier[line] = cells
            above = cells
            yield line, cells

    def doubts(self) -> Iterator[tuple[int, str]]:
        """Lines and labels that the search has not judged. A label that soon recurs names a group."""
        for (column, word), rows in self.seen.items():
            recurs = 0 < max(rows) - min(rows) <= USUAL_ROWS
            if self.numeric[column] or word.lower().startswith("sub") or not recurs:
                for line, cells in rows.items():
                    if cells not in self.searched and any(map(str.isdigit, "".join(cells[column + 1 :]))):
                        yield line, word


def _first_value(cells: list[str]) -> str:
    return cells[0].strip() or next(filter(None, map(str.strip, cells)), "")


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
