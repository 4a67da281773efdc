"""The rows of a grid of text, and how far a cell stands out from its column."""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from misspec.io.columns.spelling import MISSING_CODES, is_number

Row = tuple[int, list[str]]  # the line or row number that the user sees, and the cells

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


def _novelty(kind: str, counts: Counter[str]) -> float:
    """By Good and Turing's rule, a new kind is as likely as those that were seen once."""
    if kind in counts:
        return 0.0
    seen_once = list(counts.values()).count(1)
    return math.log((counts.total() + 1) / (seen_once + 1))
