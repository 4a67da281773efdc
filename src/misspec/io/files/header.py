"""Find the rows of names above a table's data, and make one name for each column."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise, zip_longest

from misspec.io.columns.spelling import MISSING_CODES, PLAIN_NUMBER, is_number
from misspec.io.files.cells import Column, filled, mostly_numbers, shape

_MOST_TITLE_ROWS = 50  # the names are looked for this far down
_MOST_EXTRA_ROWS = 4  # of questions, units or codes, between the names and the data
_FEWEST_NUMBERED_ROWS = 10  # above fewer, a row such as 1, 2, 3 is taken for data
_STANDS_OUT = math.log(8)  # the surprise of a cell that does not belong in its column


def count_titles(rows: list[list[str]]) -> int:
    """The header is the first row that names every column, or failing that, most of them."""
    usual = Counter(map(len, rows)).most_common(1)[0][0]
    # An index column has no name.
    named = [filled(row) + (not row[0]) for row in rows]
    fullest = max(filled(row) for row in rows if len(row) == usual)
    wide = [i for i, count in enumerate(named) if 2 * count > fullest]
    wide = [i for i in wide if len(rows[i]) == usual or not rows[i][0].startswith("#")]
    full = next((i for i in wide[:_MOST_TITLE_ROWS] if named[i] >= fullest), wide[0])
    is_data = any(is_number(cell) or (cell and cell in MISSING_CODES) for cell in rows[full])
    numbers_follow = any(is_number(cell) for row in rows[full + 1 : full + 6] for cell in row)
    return full if numbers_follow and not is_data else wide[0]


def extra_rows(header: list[str], below: list[list[str]]) -> list[bool]:
    """For each further header row at the top of `below`, whether it is sure not to be data."""
    sure: list[bool] = []
    top = min(_MOST_EXTRA_ROWS, len(below) // 2)
    columns = list(zip_longest(*below[top:], fillvalue=""))
    for row in below[:top]:
        if n_unlike := _count_column_numbers(row, columns):
            sure.append(n_unlike > 2)
            continue
        if any(is_number(cell) and mostly_numbers(cells) for cell, cells in zip(row, columns, strict=False)):
            break
        usual = strange = 0
        words = []  # above numbers
        for name, cell, cells in zip(header, row, columns, strict=False):
            if cell in MISSING_CODES:
                continue
            if cell in cells:
                # A column of ticked boxes repeats its option, so that says nothing against a header.
                usual += len(set(cells) - {""}) > 1 and cell != name
            elif not mostly_numbers(cells):
                strange += Column(cells).surprise(cell) >= _STANDS_OUT
            elif shape(cell) not in Column(cells).shapes:
                words.append(cell)
        is_comment = len(row) < len(header) and row[0].startswith("#")
        is_only_cell = len(words) == filled(row) == 1 and len(header) > 1
        has_unit = any(word[0] + word[-1] in ("()", "[]") and not is_number(word[1:-1]) for word in words)
        signs = strange + len(words)
        if usual or is_comment or not (signs > 1 or is_only_cell or has_unit):
            break
        sure.append(signs + len(words) > 2 or has_unit or any(sure))
    # A row that is sure to be a header settles those above it.
    return [any(sure[index:]) for index in range(len(sure))]


def _count_column_numbers(row: list[str], columns: list[tuple[str, ...]]) -> int:
    """If a row counts 1, 2, 3 across the table, how many of its cells are far from their columns' numbers."""
    counting = [cell.strip("()") for cell in row[1:]]
    runs = [[str(start + i) for i in range(len(counting))] for start in (1, 2)]
    if len(counting) < 2 or counting not in runs or len(columns[0]) < _FEWEST_NUMBERED_ROWS:
        return 0
    n_unlike = 0
    for number, cells in zip(map(int, counting), columns[1:], strict=False):
        values = [float(cell) for cell in cells if re.match(PLAIN_NUMBER, cell) and is_number(cell)]
        if values:
            n_unlike += max(min(values) - number, number - max(values)) > (max(values) - min(values)) / 4
        else:
            n_unlike += any(cells) and not mostly_numbers(cells)
    return n_unlike


def names_below_headings(upper: Sequence[str], lower: Sequence[str]) -> list[str]:
    """The lower row's names, unless only the upper row names the first column and most others."""
    if upper[0] and not lower[0] and len(upper) == len(lower) < 2 * filled(upper):
        return names_within_groups(upper, lower)
    return _joined_names(upper, lower)


def _joined_names(upper: Sequence[str], lower: Sequence[str]) -> list[str]:
    """Names from two rows. A lower name that recurs is put after its group's heading, as in `Pre score`."""
    counts = Counter(lower)
    names = []
    heading = ""
    for own, name in zip_longest(upper[: len(lower)], lower, fillvalue=""):
        heading = own or heading
        names.append(f"{heading} {name}".strip() if name and counts[name] > 1 else name or own)
    return names


def names_within_groups(upper: Sequence[str], lower: Sequence[str]) -> list[str]:
    """The upper row's names, except in the columns of a heading that spans several."""
    joined = _joined_names(upper, lower)
    if 2 * sum(name != "" and upper.count(name) > 1 for name in upper) > filled(upper):  # all are headings
        return joined + list(upper[len(joined) :])
    names = list(upper)
    for i, (name, after) in enumerate(pairwise(upper[: len(lower)])):
        if after in ("", name) and lower[i + 1]:
            names[i : i + 2] = joined[i : i + 2]
    return names
