"""CSV, TSV and other delimited text.

Python's csv module defines what a file holds. Arrow parses the same cells many times faster, so it takes
every block in which nothing is irregular.
"""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from misspec.data.files.columns import are_exact
from misspec.data.files.layout import SAMPLE_ROWS, SUMMARY, Grid, Row, filled, is_blank
from misspec.data.files.source import Origin, Scan
from misspec.data.files.spelling import MISSING_CODES, is_number
from misspec.data.threads import in_parallel
from misspec.errors import DataError

ENCODING_BYTES = 4_000_000
BLOCK_BYTES = 4_000_000

_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "vertical bars", " ": "spaces"}
_ONE_COLUMN = "\x1f"  # a separator that no text holds


class Delimited(Grid):
    unit = "line"

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        with origin.stream() as stream:
            start = stream.read(ENCODING_BYTES)
        encoding = _encoding(start, origin.name)
        if start and encoding != "ascii":
            self.note(f"The text was decoded as {encoding}.")
        self.encoding = "utf-8" if encoding == "ascii" else encoding  # only the start is known to be ASCII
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
            points_are_decimal=decimal == "." or (decimal is None and self.separator not in "\t;"),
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

    def tables(self, scan: Scan) -> Iterator[pa.Table]:
        done = 0
        for table in self._parsed_blocks(scan):
            if table is None:
                yield from self.tables_from(done, scan.columns)
                return
            yield table
            done += len(table)

    def _parsed_blocks(self, scan: Scan) -> Iterator[pa.Table | None]:
        has_one_mark = self.habits.points_are_decimal or self.habits.decimal == ","

        def parse(block: bytes) -> pa.Table | None:
            table = self._parse(block, scan.columns, scan.floats) if has_one_mark and scan.floats else None
            return self._parse(block, scan.columns, ()) if table is None else table

        return in_parallel(parse, self._blocks())

    def _blocks(self) -> Iterator[bytes]:
        """Whole lines from the first data row on, as UTF-8."""
        first, _ = next(self.body(), (0, []))
        if not first:
            return
        if not self.encoding.startswith("utf-8"):
            with self._text() as text:
                lines = islice(text, first - 1, None)
                while block := (next(lines, "") + text.read(BLOCK_BYTES) + text.readline()).encode():
                    yield block
            return
        with io.BufferedReader(self.origin.stream()) as stream:
            stream.read(self._bytes_above(first))
            while block := stream.read(BLOCK_BYTES) + stream.readline():
                yield block

    def _bytes_above(self, line: int) -> int:
        with io.TextIOWrapper(self.origin.stream(), "latin-1", newline="") as text:  # a character a byte
            return sum(map(len, islice(text, line - 1)))

    def _parse(self, block: bytes, columns: Sequence[int], floats: Collection[int]) -> pa.Table | None:
        """The block's columns, or None if anything in it needs a look at each row."""
        if self.separator == " ":
            return None
        names = list(map(str, range(len(self.header))))
        types = {str(i): pa.float64() if i in floats else pa.string() for i in (0, self.witness, *columns)}
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(block),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block) + 1),
                pyarrow.csv.ParseOptions(delimiter=self.separator),
                pyarrow.csv.ConvertOptions(
                    include_columns=list(types),
                    column_types=types,
                    null_values=list(MISSING_CODES),
                    decimal_point=self.habits.decimal or ".",
                ),
            )
        except pa.ArrowInvalid:
            return None
        if (
            self._has_odd_quotes(block, len(table))
            or self._may_have_summary(block, table["0"])
            or _may_have_blank_row(table.drop_columns("0") if self.witness else table)
            or not all(are_exact(table[str(i)]) for i in floats)
        ):
            return None
        return table.select(list(map(str, columns)))

    def _has_odd_quotes(self, block: bytes, rows: int) -> bool:
        """Whether quotes span lines, or follow a space, which Arrow would take for part of the cell."""
        if b'"' not in block:
            return False
        text = block.rstrip()
        codes = np.frombuffer(text, np.uint8)
        ends_open = text.count(b'"', text.rfind(b"\n") + 1) % 2 == 1
        before = np.flatnonzero((codes[:-1] == ord(" ")) & (codes[1:] == ord('"'))) - 1
        cell_starts = list(f"{self.separator} \r\n".encode())
        spaced = np.isin(codes[before], cell_starts).any() or text.startswith(b' "')
        return ends_open or bool(spaced) or np.count_nonzero(codes == ord("\n")) + 1 != rows

    def _may_have_summary(self, block: bytes, first: pa.ChunkedArray) -> bool:
        """Whether a row's first value may be a word that a total or a repeated header starts with."""
        if first.type == pa.string():
            first = pc.utf8_trim_whitespace(first)
            summary = pc.match_substring_regex(first, f"^({SUMMARY})$", ignore_case=True)
            if pc.any(pc.or_(summary, pc.equal(first, self.header[0] or "\n"))).as_py():
                return True
        if not pc.any(_is_empty(first)).as_py():
            return False
        lines = re.findall(rf'[\r\n]([ "]*[{self.separator}][^\r\n]*)', "\n" + block.decode(errors="replace"))
        return any(self.suspect(cells) is not None for cells in _split(lines, self.separator))


def _is_empty(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Which cells hold nothing, or part of a ruled line."""
    return (
        pc.equal(pc.utf8_trim(cells, " \t\xa0-=_+:|"), "") if cells.type == pa.string() else cells.is_null()
    )


def _may_have_blank_row(table: pa.Table) -> bool:
    if any(cells.type != pa.string() and not cells.null_count for cells in table.columns):
        return False
    for name in table.column_names:
        table = table.filter(_is_empty(table[name]))
    return len(table) > 0


def _encoding(start: bytes, name: str) -> str:
    found = chardet.detect(start, max_bytes=ENCODING_BYTES, encoding_era=chardet.EncodingEra.MODERN_WEB)
    if found["encoding"] is None:
        raise DataError(
            f"{name} is not a CSV, Excel, Parquet, Stata, SPSS or SAS file. Save it as one of these."
        )
    return codecs.lookup(found["encoding"]).name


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
