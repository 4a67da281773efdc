"""Find the table in a grid of cells that a person laid out: its header, and the rows that are not data."""

import functools
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress, dropwhile, islice, zip_longest

import numpy as np
import pyarrow as pa

from misspec.core.arrays import Array
from misspec.errors import DataError, listing
from misspec.io.columns.spelling import MISSING_CODES, bare, decimal_mark, tidy
from misspec.io.files.cells import Row, filled, is_word, mostly_numbers, numbers_in
from misspec.io.files.header import count_titles, extra_rows, names_below_headings, names_within_groups
from misspec.io.files.source import NoRows, Scan, Source
from misspec.io.files.summary_rows import MOST_BLOCK_ROWS, Search, TotalLabels
from misspec.io.files.summary_statistics import USUAL_ROWS

SAMPLE_ROWS = 200  # enough to find the header and the file's habits
BATCH_ROWS = 50_000  # rows that are parsed one by one are passed on this many at a time
_MOST_SEARCHED_ROWS = 2_000  # of a longer table, only the two ends are searched for summaries
_MOST_SEARCHED_COLUMNS = 30  # no more are needed to tell a summary
_SAMPLE_CELLS = 50_000  # more rows are sampled from a narrow table than from a wide one


class Grid(Source):
    """Delimited text or a worksheet, where any row may be a title, a remark or a total."""

    unit: str  # what the user calls a row
    is_large = False  # whether one more pass over the rows would be felt

    @abstractmethod
    def rows(self) -> Iterator[Row]:
        """Every row that is not blank."""

    @abstractmethod
    def last_rows(self, count: int) -> list[Row]:
        """About this many of the last rows below the header. Their numbers may start anywhere."""

    def at(self, line: int) -> str:
        return f"{self.origin.name}, {self.unit} {line}"

    def place(self, row: int) -> str:
        for skipped in self._summary_rows:
            row += skipped <= row
        return f"{self.unit} {self._line_of(row)}"

    def _line_of(self, position: int) -> int:
        line, _ = next(islice(self._body(self._below_header()), position, None))
        return line

    def survey(self) -> list[list[str]]:
        """Find the header and the file's habits, and return the first data rows."""
        top = [(line, list(map(tidy, cells))) for line, cells in islice(self.rows(), SAMPLE_ROWS)]
        below = self._read_header(top)
        sample = [cells for _, cells in below if len(cells) == len(self.header)]
        columns = list(zip(*sample, strict=True))
        self.previews = columns or [()] * len(self.header)
        self.first_labels = {cells[0] for cells in sample if filled(cells[1:])}
        every_cell = bare(pa.array({cell for column in columns for cell in column}, pa.string()))
        self._numeric = list(map(mostly_numbers, self.previews))
        count = SAMPLE_ROWS + _SAMPLE_CELLS // len(self.header)
        further = islice(self._below_header(), count) if self.may_have_missing_codes(count) else ()
        by_column = zip_longest(*(cells for _, cells in further), fillvalue="")
        numbers = set[str]().union(*compress(by_column, self._numeric))
        missing = MISSING_CODES.intersection(map(str.strip, numbers))
        self.habits = replace(
            self.habits, decimal=decimal_mark(every_cell), missing=missing, na_is_text=False
        )
        return sample

    def may_have_missing_codes(self, n_rows: int) -> bool:
        """False if a quick look shows that the first rows have no code such as NA, which may be a label."""
        return True

    def _read_header(self, top: list[Row]) -> list[Row]:
        """Name the columns, and return the rows below the header."""
        titles = count_titles([cells for _, cells in top]) if top else 0
        if len(top) < titles + 2:
            message = f"{self.origin.name} has no data. It needs a row of names, and rows below it."
            raise NoRows(message, top[titles][1] if top else ())
        (line, self.header), *below = top[titles:]
        if not any(map(is_word, self.header)):
            raise DataError(
                f"{self.at(line)} holds numbers where the column names should be. Add a row of names."
            )
        if titles:
            self.note(f"The column names are in {self.unit} {line}; what is above was skipped.")
        self.fit_header([cells for _, cells in below])
        self._names_row = names = self.header

        extra = extra_rows(self.header, [cells for _, cells in below])
        if not all(extra):
            line, cells = below[extra.index(False)]
            raise DataError(
                f"{self.at(line)} looks like units or a second row of names: it has "
                f"{listing(map(repr, filter(None, cells)), most=3)}. Delete it, or move it down if it is an "
                "observation."
            )
        if titles and top[titles - 1][0] == line - 1 and filled(top[titles - 1][1][1:]):
            self.header = names_below_headings(top[titles - 1][1], names)
        elif extra and any(map(is_word, below[0][1])):
            self.header = names_within_groups(names, below[0][1])
        if extra:
            lines = listing(line for line, _ in below[: len(extra)])
            self.note(
                f"The header goes on in {self.unit}{'s' * (len(extra) > 1)} {lines}; the data are below."
            )
        if made := [new for new, old in zip(self.header, names, strict=True) if new != old]:
            self.note(f"Two rows of the header give the names {listing(map(repr, made))}.")
        self.first_line = below[len(extra)][0]
        return below[len(extra) :]

    def preview(self, column: int) -> tuple[pa.Array, bool]:
        return pa.array(self.previews[column], pa.string()), False

    def fit_header(self, sample: list[list[str]]) -> None:
        """Make the header as wide as the rows, where the format lets the two differ."""

    def _below_header(self) -> Iterator[Row]:
        return dropwhile(lambda row: row[0] < self.first_line, self.rows())

    def _body(self, rows: Iterable[Row]) -> Iterator[Row]:
        """The rows that are not remarks, each as wide as the header."""
        width = len(self.header)
        remarks: list[Row] = []  # data, unless they turn out to end the file
        for line, cells in rows:
            if (len(cells) < 2 or not cells[1].strip()) and self._is_remark(cells):
                if cells[0].startswith("#"):
                    self.note("Comment lines that start with # were skipped.")
                else:
                    remarks.append((line, cells))
                continue
            if width > 1 and self._repeats_names(cells):
                raise DataError(f"{self.at(line)} repeats the column names. Delete that {self.unit}.")
            if remarks:
                yield from (self._sized(*remark) for remark in remarks)
                remarks.clear()
            yield (line, cells) if len(cells) == width else self._sized(line, cells)
        if remarks:
            self.note(f"The text below the table, from {self.unit} {remarks[0][0]}, was skipped.")

    def _repeats_names(self, cells: list[str]) -> bool:
        names = self._names_row
        return cells[0].strip(" \ufeff") == names[0] and list(map(tidy, cells)) == names

    def _sized(self, line: int, cells: list[str]) -> Row:
        width = len(self.header)
        if filled(cells[width:]) or any(self.header[len(cells) :]):
            raise DataError(
                f"{self.at(line)} has {len(cells)} cell{'s' * (len(cells) > 1)}, but there are {width} "
                "columns. Give every row a cell for each column, and put quotes around cells that hold the "
                "separator."
            )
        return line, (cells + [""] * width)[:width]

    def tables(self, scan: Scan) -> Iterator[pa.Table]:
        skipped = np.array(self._summary_rows, int)
        start = 0
        for table in self.all_tables(scan):
            stop = start + len(table)
            if ((start <= skipped) & (skipped < stop)).any():
                table = table.filter(~np.isin(np.arange(start, stop), skipped))
            if len(table):
                yield table
            start = stop
        for line, word in self._totals.doubts():
            raise self._summary_error(line, f"since it is labelled {word!r}")

    def all_tables(self, scan: Scan) -> Iterator[pa.Table]:
        """The scan's columns, with any rows of summaries."""
        return self.tables_of(self._below_header(), scan.columns)

    def tables_of(self, rows: Iterable[Row], columns: Sequence[int]) -> Iterator[pa.Table]:
        body = self._totals.watch(self._body(rows))
        while picked := [[cells[i] or None for i in columns] for _, cells in islice(body, BATCH_ROWS)]:
            arrays = [pa.array(column, pa.string()) for column in zip(*picked, strict=True)]
            yield pa.table(arrays, names=list(map(str, columns)))

    @functools.cached_property
    def _summary_rows(self) -> list[int]:
        """The positions of the rows that summarise others. They do not depend on which columns are wanted."""
        search = self._search()
        self._totals = TotalLabels(search.rows, self._numeric)
        with np.errstate(all="ignore"):
            found = search.run()
            positions = sorted(search.position(index) for each in found for index in each.rows)
        reasons = ", and ".join(dict.fromkeys(each.reason for each in found))
        if not all(each.is_sure for each in found):
            raise self._summary_error(self._line_of(positions[0]), reasons)
        if n := len(positions):
            self.note(f"Skipped {n} {self.unit}{'s' * (n > 1)} of summaries, {reasons}.")
        return positions

    def _summary_error(self, line: int, reasons: str) -> DataError:
        return DataError(
            f"{self.at(line)} looks like a row of summaries, {reasons}. Delete all such {self.unit}s. "
            "If it is an observation, move it, reword it, or pass a DataFrame."
        )

    def _search(self) -> Search:
        count = min(_MOST_SEARCHED_ROWS, SAMPLE_ROWS + _SAMPLE_CELLS // len(self.header))
        n_last = USUAL_ROWS + MOST_BLOCK_ROWS
        rows = list(islice(self._body(self._below_header()), count + n_last))
        n_first = len(rows)
        if n_first == count + n_last:
            n_first = count
            rows[count:] = self._without_remarks(self.last_rows(n_last))
        n_numbers = Counter(
            i for _, cells in rows[-MOST_BLOCK_ROWS:] for i, cell in enumerate(cells) if _may_be_number(cell)
        )
        columns = [i for i, _ in n_numbers.most_common(_MOST_SEARCHED_COLUMNS)] or [0]
        mark = self.habits.decimal or "."
        values = numbers_in((pa.array([cells[i] for _, cells in rows], pa.string()) for i in columns), mark)

        def scan() -> Iterator[Array]:
            return (numbers_in(table.columns, mark) for table in self.all_tables(Scan(columns, columns)))

        def earlier() -> Iterator[Array]:
            names = [self.header[i] for i in columns]
            for source in (open_source() for open_source in self.earlier):
                if isinstance(source, Grid) and set(names) <= set(source.header):
                    same = [source.header.index(name) for name in names]
                    yield from (numbers_in(table.columns, mark) for table in source.tables(Scan(same, same)))

        return Search(rows, values, n_first, scan, earlier if self.earlier else None, self.is_large)

    def _without_remarks(self, rows: list[Row]) -> list[Row]:
        """The last rows as `_body` gives them, but with no complaint about any."""
        width = len(self.header)
        while rows and self._is_remark(rows[-1][1]):
            rows.pop()
        return [
            (line, (cells + [""] * width)[:width])
            for line, cells in rows
            if not (cells[0].startswith("#") and self._is_remark(cells))
        ]

    def _is_remark(self, cells: list[str]) -> bool:
        """Whether a row is a line of prose, such as a comment or a source, and not one of the labels."""
        if cells[0].startswith("#") and len(cells) < len(self.header):
            return True
        if len(self.header) == 1 or filled(cells[1:]) or tidy(cells[0]) in self.first_labels:
            return False
        return re.search(r"^#|[^\W\d]{2}\S* +\S", cells[0]) is not None


def _may_be_number(cell: str) -> bool:
    return any(map(str.isdigit, cell)) and not any(map(str.isalpha, cell.lower().replace("e", "")))
