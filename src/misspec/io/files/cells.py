"""The rows of a grid of text, and how far a cell stands out from its column."""

import contextlib
import functools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from misspec.core.arrays import Array
from misspec.io.columns import spelling
from misspec.io.columns.spelling import MISSING_CODES, is_number

Row = tuple[int, list[str]]  # the line or row number that the user sees, and the cells

_STANDS_OUT = 2.5  # the least surprise that marks a row
# A ruled line, or the fence of a Markdown block.
_RULE = re.compile(r"[-=_+:|\s]*[-=_]{3}[-=_+:|\s]*|```\w*")


def filled(cells: Iterable[str]) -> int:
    return sum(map(bool, map(str.strip, cells)))


def is_blank(cells: Sequence[str]) -> bool:
    """Whether a row is empty, or only a ruled line."""
    text = "".join(cells).strip()
    return not text or (text[0] in "-=_+:|`" and _RULE.fullmatch(text) is not None)


def is_word(cell: str) -> bool:
    return cell not in MISSING_CODES and not is_number(cell)


def mostly_numbers(cells: Iterable[str]) -> bool:
    present = [cell for cell in cells if cell not in MISSING_CODES]
    return 2 * sum(map(is_number, present)) > len(present)


def shape(cell: str) -> str:
    """The kinds of character in a cell: R_12x and R_3y have one shape, and 4 and 4.5 have two."""
    return "".join(sorted(set(map(_kind, cell.lstrip("-")))))


@functools.cache
def _kind(character: str) -> str:
    return "0" if character.isdigit() else "a" if character.isalpha() else character


class Column:
    """What is usual in a column: its labels if they recur, and the shapes of its cells."""

    def __init__(self, cells: Iterable[str]) -> None:
        self.counts = Counter(cells)
        self.shapes = Counter[str]()
        for cell, count in self.counts.items():
            self.shapes[shape(cell)] += count

    def surprise(self, cell: str) -> float:
        """Minus the log of the chance that a further cell is as new as this one."""
        as_label = _novelty(cell, self.counts) if is_word(cell) else 0.0
        return max(as_label, _novelty(shape(cell), self.shapes))


def stand_out(rows: Sequence[Row], usual: Sequence[Row]) -> list[bool]:
    """Which rows have a cell that is unlike its column. A new label that recurs names a group."""
    columns = [Column(map(str.strip, cells)) for cells in zip(*(row for _, row in usual), strict=True)]
    repeats = Counter(pair for _, cells in rows for pair in enumerate(cells) if is_word(pair[1].strip()))
    return [
        any(
            repeats[i, cells[i]] <= 1 and column.surprise(cells[i].strip()) >= _STANDS_OUT
            for i, column in enumerate(columns)
        )
        for _, cells in rows
    ]


def numbers_in(columns: Iterable[pa.Array | pa.ChunkedArray], mark: str) -> Array:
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


def _novelty(kind: str, counts: Counter[str]) -> float:
    """By Good and Turing's rule, a new kind is as likely as those that were seen once."""
    if kind in counts:
        return 0.0
    seen_once = list(counts.values()).count(1)
    return math.log((counts.total() + 1) / (seen_once + 1))
