"""CSV, TSV and other delimited text.

Python's csv module defines what a file holds. Arrow parses the same cells many times faster, so it takes
every block in which nothing is irregular.
"""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from misspec.data.files.layout import SAMPLE_ROWS, Grid, Row, filled, is_blank
from misspec.data.files.source import Origin
from misspec.data.files.spelling import is_number
from misspec.errors import DataError

ENCODING_BYTES = 4_000_000
BLOCK_BYTES = 32_000_000
SMALL_BYTES = 1_000_000  # up to here, every row is screened for totals
_EDGE_BYTES = 20_000  # beyond, the rows at each end of a block are

_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "vertical bars", " ": "spaces"}
_ONE_COLUMN = "\x1f"  # a separator that no text holds


class Delimited(Grid):
    unit = "line"

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        with origin.stream() as stream:
            start = stream.read(ENCODING_BYTES + 1)
        self.small = len(start) < SMALL_BYTES
        self.encoding = _encoding(start, origin.name)
        if not self.encoding.startswith("utf-8"):
            self.note(f"The text was decoded as {self.encoding}.")
        with self._text() as text:
            lines = list(islice(filter(str.strip, text), SAMPLE_ROWS))
        self.separator = _separator(lines)
        if self.separator in _SEPARATORS:
            self.note(f"Columns are separated by {_SEPARATORS[self.separator]}.")
        self.quoted_names = any(line.startswith('"') and line.rstrip().endswith('"') for line in lines[:1])
        sample = self.survey()

        decimal = self.habits.decimal
        self.habits = replace(
            self.habits,
            # Between commas, "1,2" may as well be a list, so it settles nothing for other columns.
            decimal=None if decimal == self.separator else decimal,
            points_are_decimal=decimal == "." or (decimal is None and self.separator != ";"),
            quotes_all_but_na=self.quoted_names and '"' in "".join(lines[1:]) and _only_bare_na(start),
        )
        # A row in which this column has a value is neither blank nor a remark.
        later_columns = range(1, len(self.header))
        self.witness = max(later_columns, key=lambda i: filled(row[i] for row in sample), default=0)

    def _text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self.origin.stream(), self.encoding, errors="replace")

    def rows(self) -> Iterator[Row]:
        record: list[str] = []

        def remembered(lines: Iterable[str]) -> Iterator[str]:
            for line in lines:
                record.append(line)
                yield line

        with self._text() as text:
            number = 1
            try:
                for cells in _split(remembered(text), self.separator):
                    if len(record) > 1:
                        self._check_quotes(record, len(cells))
                    if not is_blank(cells) and cells != ["\x1a"]:
                        yield number, cells
                    number += len(record)
                    record.clear()
            except csv.Error:
                raise DataError(
                    f"{self.at(number)} has a cell that does not end. Look for a quote that is not closed."
                ) from None

    def _check_quotes(self, lines: list[str], width: int) -> None:
        """A cell may hold line breaks, but a stray quote must not swallow the rows below it."""
        list(csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True))
        if width > 2 and all(line.count(self.separator) == width - 1 for line in lines):
            raise csv.Error

    def fit_header(self, sample: list[list[str]]) -> None:
        width = Counter(map(len, sample)).most_common(1)[0][0] if sample else 0
        if not any(self.header[width:]):
            del self.header[width:]
        if width == len(self.header) + 1:
            if not any(filled(row[width - 1 :]) for row in sample):
                self.header.append("")
            elif self.quoted_names and all(len(row) == width for row in sample):
                self.header.insert(0, "")  # R's write.table gives its row names no heading

    def tables(self, columns: Sequence[int]) -> Iterator[pa.Table]:
        done = 0
        if not self.small and self.separator != " ":
            for block in self._blocks():
                table = self._parse(block, columns)
                if table is None:
                    break
                yield table
                done += len(table)
            else:
                return
        yield from self.tables_from(done, columns)

    def _blocks(self) -> Iterator[bytes]:
        """Whole lines from the first data row on, as UTF-8."""
        first, _ = next(self.body())
        if not self.encoding.startswith("utf-8"):
            with self._text() as text:
                lines = islice(text, first - 1, None)
                while block := (next(lines, "") + text.read(BLOCK_BYTES) + text.readline()).encode():
                    yield block
            return
        with io.BufferedReader(self.origin.stream(), ENCODING_BYTES) as stream:
            above = stream.peek().splitlines(keepends=True)[: first - 1]
            stream.read(sum(map(len, above)))
            while block := stream.read(BLOCK_BYTES) + stream.readline():
                yield block

    def _parse(self, block: bytes, columns: Sequence[int]) -> pa.Table | None:
        """The block's columns, or None if anything in it needs a look at each row."""
        wanted = list(map(str, columns))
        included = list(dict.fromkeys([*wanted, str(self.witness)]))
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(block),
                pyarrow.csv.ReadOptions(column_names=list(map(str, range(len(self.header))))),
                pyarrow.csv.ParseOptions(delimiter=self.separator),
                pyarrow.csv.ConvertOptions(
                    include_columns=included,
                    column_types=dict.fromkeys(included, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid:
            return None
        if self._has_odd_quotes(block, len(table)) or self._has_suspect_edge(block):
            return None
        blank = table
        for name in reversed(included):
            if name != "0" or len(self.header) == 1:  # a remark fills the first column
                text = pc.ascii_trim(blank[name], " \t-=_")
                blank = blank.filter(pc.fill_null(pc.equal(text, ""), True))
        return None if len(blank) else table.select(wanted)

    def _has_odd_quotes(self, block: bytes, rows: int) -> bool:
        """Whether quotes span lines, or follow a space, which Arrow would take for part of the cell."""
        if b'"' not in block:
            return False
        end = block[-_EDGE_BYTES:]
        lines = np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1
        lines -= end.count(b"\n", len(end.rstrip()))
        return lines != rows or f'{self.separator} "'.encode() in block[:_EDGE_BYTES]

    def _has_suspect_edge(self, block: bytes) -> bool:
        edges = block[:_EDGE_BYTES].splitlines() + block[-_EDGE_BYTES:].splitlines()[1:]
        rows = _split((line.decode(errors="replace") for line in edges), self.separator)
        return any(self.suspect(cells) is not None for cells in rows)


def _encoding(start: bytes, name: str) -> str:
    found = chardet.detect(start, max_bytes=ENCODING_BYTES, encoding_era=chardet.EncodingEra.MODERN_WEB)
    if found["encoding"] is None:
        raise DataError(
            f"{name} is not a CSV, Excel, Parquet, Stata, SPSS or SAS file. Save it as one of these."
        )
    return codecs.lookup(found["encoding"]).name.replace("ascii", "utf-8")


def _split(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    if separator == " ":
        lines = (line.strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _separator(lines: list[str]) -> str:
    """The separator that cuts the most lines, a header among them, into the same number of cells."""

    def score(separator: str) -> int:
        rows = [next(_split([line[:100_000]], separator)) for line in lines]
        width, count = Counter(map(len, rows)).most_common(1)[0]
        header = next(row for row in rows if len(row) == width)
        if width < 2 or (len(rows[0]) == 1 and (separator == " " or all(map(is_number, header)))):
            return 0
        return count + 3 * (not any(re.search(r"(?<!\w)\d", name) for name in header))

    if not lines:
        return ","
    best = max("\t;|,", key=score)
    if score(best):
        return best
    return " " if score(" ") else _ONE_COLUMN


def _only_bare_na(text: bytes) -> bool:
    return re.search(rb"NA(?<=[,;\s]NA)[,;\s]", text) is not None and b'"NA"' not in text
