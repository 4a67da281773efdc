"""Find the table in a grid of cells that a person laid out: its header, and the rows that are not data."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import pyarrow as pa

from misspec.data.files.source import NoRows, Scan, Source
from misspec.data.files.spelling import MISSING_CODES, bare, decimal_mark, is_number, tidy
from misspec.errors import DataError

Row = tuple[int, list[str]]  # the line or row number that the user sees, and the cells

SAMPLE_ROWS = 200  # enough to find the header and the file's habits
TABLE_ROWS = 50_000
_MOST_TITLE_ROWS = 50
_CELLS_FOR_MISSING_CODES = 50_000
_SUMMARY_ROWS = 8  # an average is looked for this near the end

_TOTAL = re.compile(
    r"(grand |sub-? ?|overall )?(total[es]?|totaal|sum|summe|somme|suma|(ins)?gesamt|合計|合计|总计|итого)"
    r"( ?[:(].*)?|.+ total",
    re.IGNORECASE,
)
_AVERAGE = re.compile(
    r"(mean|average|avg|median|mittelwert|moyenne|media|promedio)( ?[:(].*)?", re.IGNORECASE
)
SUMMARY = f"{_TOTAL.pattern}|{_AVERAGE.pattern}"
_UNIT = re.compile(r"[(\[].*[)\]]|units?:?", re.IGNORECASE)
_RULE = re.compile(r"[-=_+:|\s]*[-=_]{3}[-=_+:|\s]*|```\w*")


def filled(cells: Iterable[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def is_blank(cells: Sequence[str]) -> bool:
    """Whether a row is empty, or only a ruled line."""
    text = "".join(cells).strip()
    return not text or (text[0] in "-=_+:|`" and _RULE.fullmatch(text) is not None)


class Grid(Source):
    """Delimited text or a worksheet, where any row may be a title, a remark or a total."""

    unit: str  # what the user calls a row

    @abstractmethod
    def rows(self) -> Iterator[Row]:
        """Every row that is not blank."""

    def at(self, line: int) -> str:
        return f"{self.origin.name}, {self.unit} {line}"

    def place(self, row: int) -> str:
        line, _ = next(islice(self.body(), row, None))
        return f"{self.unit} {line}"

    def survey(self) -> list[list[str]]:
        """Find the header and the file's habits, and return the first data rows."""
        top = [(line, list(map(tidy, cells))) for line, cells in islice(self.rows(), SAMPLE_ROWS)]
        if len(top) < 2:
            message = f"{self.origin.name} has no data. It needs a row of names, and rows below it."
            raise NoRows(message, top[0][1] if top else ())
        self.titles = _count_titles([cells for _, cells in top])
        (line, self.header), *below = top[self.titles :]
        if all(is_number(name) or name in MISSING_CODES for name in self.header):
            raise DataError(
                f"{self.at(line)} holds numbers where the column names should be. Add a row of names."
            )
        if self.titles:
            self.note(f"The column names are in {self.unit} {line}; what is above was skipped.")
        self.fit_header([cells for _, cells in below])

        sample = [cells for _, cells in below if len(cells) == len(self.header)]
        columns = list(zip(*sample, strict=True))
        self.previews = columns or [()] * len(self.header)
        self.numeric = [i for i, column in enumerate(columns) if _mostly_numbers(column)]
        every_cell = bare(pa.array({cell for column in columns for cell in column}, pa.string()))
        further = islice(
            self.rows(), self.titles + 1, SAMPLE_ROWS + _CELLS_FOR_MISSING_CODES // len(self.header)
        )
        numbers = {cells[i] for _, cells in further for i in self.numeric if i < len(cells)}
        missing = MISSING_CODES.intersection(map(str.strip, numbers))
        self.habits = replace(
            self.habits, decimal=decimal_mark(every_cell), missing=missing, na_is_text=False
        )
        if sample and sample[0] is below[0][1]:
            self._refuse_units(below[0][0], columns)
        return sample

    def preview(self, column: int) -> tuple[pa.Array, bool]:
        return pa.array(self.previews[column], pa.string()), False

    def fit_header(self, sample: list[list[str]]) -> None:
        """Make the header as wide as the rows, where the format lets the two differ."""

    def body(self) -> Iterator[Row]:
        """The data rows, each as wide as the header."""
        width = len(self.header)
        remarks: list[Row] = []  # data, unless they turn out to end the file
        for line, cells in islice(self.rows(), self.titles + 1, None):
            if width > 1 and not filled(cells[1:2]) and _is_remark(cells, width):
                if cells[0].startswith("#"):
                    self.note("Comment lines that start with # were skipped.")
                else:
                    remarks.append((line, cells))
                continue
            if remarks:
                yield from (self._sized(*remark) for remark in remarks)
                remarks.clear()
            yield (line, cells) if len(cells) == width else self._sized(line, cells)
        if remarks:
            self.note(f"The text below the table, from {self.unit} {remarks[0][0]}, was skipped.")

    def tables(self, scan: Scan) -> Iterator[pa.Table]:
        return self.tables_from(0, scan.columns)

    def tables_from(self, start: int, columns: Sequence[int]) -> Iterator[pa.Table]:
        rows = islice(self._screened(self.body()), start, None)
        while picked := [[cells[i] or None for i in columns] for cells in islice(rows, TABLE_ROWS)]:
            arrays = [pa.array(column, pa.string()) for column in zip(*picked, strict=True)]
            yield pa.table(arrays, names=list(map(str, columns)))

    def _sized(self, line: int, cells: list[str]) -> Row:
        width = len(self.header)
        if filled(cells[width:]) or any(self.header[len(cells) :]):
            raise DataError(
                f"{self.at(line)} has {len(cells)} cell{'s' * (len(cells) > 1)}, but there are {width} "
                "columns. Give every row a cell for each column, and put quotes around cells that hold the "
                "separator."
            )
        return line, (cells + [""] * width)[:width]

    def _screened(self, rows: Iterator[Row]) -> Iterator[list[str]]:
        """Refuse totals and repeated headers, whichever columns are wanted."""
        counts = Counter[str]()
        latest: dict[str, tuple[int, int]] = {}  # each summary word's line and column
        line = 0
        for line, cells in rows:
            if (column := self.suspect(cells)) is not None:
                word = cells[column].strip()
                if word != self.header[column]:
                    counts[word] += 1
                    latest[word] = line, column
                elif len(cells) > 1 and list(map(tidy, cells)) == self.header:
                    raise DataError(f"{self.at(line)} repeats the column names. Delete that {self.unit}.")
            yield cells
        for word, (where, column) in latest.items():
            is_label = counts[word] > 1 and column not in self.numeric and not word.lower().startswith("sub")
            if not is_label and (_TOTAL.fullmatch(word) or line - where < _SUMMARY_ROWS):
                raise DataError(
                    f"{self.at(where)} looks like a summary of other rows: column {self.header[column]!r} "
                    f"says {word!r}. Delete that {self.unit}, or reword the cell if it is an observation."
                )
            if _TOTAL.fullmatch(word):
                self.note(f"Rows labelled {word!r} were kept as data; delete them if they add up other rows.")

    def suspect(self, cells: Sequence[str]) -> int | None:
        """The column of a row's first value, if that is a word that a summary or a header starts with."""
        for column, (cell, name) in enumerate(zip(cells, self.header, strict=False)):
            if word := cell.strip():
                return column if word == name or _TOTAL.fullmatch(word) or _AVERAGE.fullmatch(word) else None
        return None

    def _refuse_units(self, line: int, columns: list[tuple[str, ...]]) -> None:
        """Refuse a first row that has words, and no numbers, above the numeric columns."""
        cells = [column[0] for column in columns]
        present = [i for i in self.numeric if cells[i] not in MISSING_CODES]
        if not present or any(re.match(r"\W*\d", cells[i]) or cells[i] in columns[i][1:] for i in present):
            return
        # One word might be a stray entry, so look for a second sign.
        labels = [column for i, column in enumerate(columns) if i not in self.numeric]
        strange_label = any(
            column[0] not in column[1:] and 2 * len(set(column)) < len(column) for column in labels
        )
        if len(present) > 1 or strange_label or filled(cells) == 1 or any(map(_UNIT.fullmatch, cells)):
            raise DataError(
                f"{self.at(line)} looks like units or a second row of names: column "
                f"{self.header[present[0]]!r} has {cells[present[0]]!r} above its numbers. "
                "Keep one row of names, with the data right below it."
            )


def _mostly_numbers(cells: Sequence[str]) -> bool:
    present = [cell for cell in cells if cell not in MISSING_CODES]
    return 2 * sum(map(is_number, present)) > len(present)


def _is_remark(cells: list[str], width: int) -> bool:
    """Whether a row is a line of prose, such as a comment or a source."""
    if cells[0].startswith("#") and len(cells) < width:
        return True
    return not filled(cells[1:]) and re.search(r"^#|[^\W\d]{2}\S* +\S", cells[0]) is not None


def _count_titles(rows: list[list[str]]) -> int:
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
