"""CSV, TSV and other delimited text.

Python's csv module defines what a file holds. Arrow parses the same cells many times faster, so it takes
every block in which nothing is irregular.
"""

import codecs
import contextlib
import csv
import io
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
lazy import chardet

from misspec.core.threads import in_parallel
from misspec.errors import DataError
from misspec.io.columns.conversion import are_exact
from misspec.io.columns.spelling import MISSING_AMONG_NUMBERS, MISSING_CODES, is_number, matches
from misspec.io.files.cells import Row, filled, is_blank
from misspec.io.files.layout import SAMPLE_ROWS, Grid
from misspec.io.files.source import Origin, Scan
from misspec.io.files.summary_rows import SUMMARY

ENCODING_BYTES = 4_000_000  # the encoding is judged from this much of the file
BLOCK_BYTES = 4_000_000  # Arrow parses this much at a time
_PIECES = 16  # an irregular block is cut into this many, so that Arrow can still take most of it

# Short text fits many code pages, so any other than Western Europe's must be named by the user.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "cp1252"]
_ENCODINGS += [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
# The bytes of plain ASCII text.
_PLAIN_BYTES = b"\t\n\r" + bytes(range(32, 127))
# The separators other than the comma, as the notes call them.
_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "vertical bars", " ": "spaces"}
_ONE_COLUMN = "\x1f"  # a separator that no text holds


class _Block(NamedTuple):
    text: bytes
    n_lines: int
    table: pa.Table | None  # None if anything in the block needs a look at each row


class Delimited(Grid):
    unit = "line"

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        start = origin.read(ENCODING_BYTES)
        self.is_large = len(start) == ENCODING_BYTES
        encoding = codecs.lookup(origin.options.encoding or _detected_encoding(start, origin.name)).name
        if origin.options.encoding:
            self._check_encoding(start, encoding)
        elif start and encoding != "ascii":
            remedy = " If labels are garbled, give the file's encoding." * (encoding == "cp1252")
            self.note(f"The text was decoded as {encoding}.{remedy}")
        # Only the start is known to be ASCII, and UTF-8 may have a byte-order mark.
        self.encoding = "utf-8-sig" if encoding in ("ascii", "utf-8") else encoding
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

    def _check_encoding(self, start: bytes, encoding: str) -> None:
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(start)
        except UnicodeError as error:
            line = start.count(b"\n", 0, getattr(error, "start", 0)) + 1
        else:
            line = int(4 * text.count("\0") > len(text))  # as when UTF-16 is taken a byte at a time
        if line:
            raise DataError(
                f"{self.at(line)} is not {encoding} text. Give another encoding, or leave it out."
            )

    def _text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self.origin.stream(), self.encoding, errors="replace")

    def may_have_missing_codes(self, n_rows: int) -> bool:
        with self._text() as text:
            lines = "".join(islice(text, self.first_line - 1, self.first_line + n_rows))
        codes = "|".join(map(re.escape, MISSING_AMONG_NUMBERS))
        return _has_match(lines.encode(), rf"(^|\W)({codes})(\W|$)")

    def rows(self) -> Iterator[Row]:
        with self._text() as text:
            yield from self._rows(text, 1)

    def _rows(self, lines: Iterable[str], number: int) -> Iterator[Row]:
        """The rows in these lines, of which the first has this number."""
        record: list[str] = []

        def remembered() -> Iterator[str]:
            for line in lines:
                record.append(line)
                yield line

        try:
            for cells in _split(remembered(), self.separator):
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

    def last_rows(self, count: int) -> list[Row]:
        text = self._ending()
        lines = text.rstrip(b",;\t\r\n").rsplit(b"\n", count)
        start = len(lines[0]) + 1 if len(lines) > count else 0
        # The first lines may be the end of a cell. What is truly wrong is reported when the file is scanned.
        reader = _split(_lines(text[start:]), self.separator)
        rows: list[Row] = []
        line = 1
        with contextlib.suppress(csv.Error):
            for cells in reader:
                if not is_blank(cells):
                    rows.append((line, cells))
                line = reader.line_num + 1
        return rows

    def _ending(self) -> bytes:
        """The last lines as UTF-8, without reading the rest of a large file if that can be helped."""
        with self.origin.stream() as stream:
            if (
                self.is_large
                and self.encoding.startswith("utf-8")
                and stream.seekable()
                and not self.origin.member
            ):
                stream.seek(-ENCODING_BYTES // 8, io.SEEK_END)
                if (text := stream.read()).count(b"\n") > SAMPLE_ROWS:
                    return text.partition(b"\n")[2]
        return b"".join(deque(self._blocks(), maxlen=2))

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

    def all_tables(self, scan: Scan) -> Iterator[pa.Table]:
        line = self.first_line
        blocks = chain.from_iterable(in_parallel(lambda text: self._parsed(text, scan), self._blocks()))

        def irregular_lines(first: _Block) -> Iterator[str]:
            """Up to the end of the next regular block, in which any open cell or remark has ended."""
            nonlocal line
            for block in chain([first], blocks):
                yield from _lines(block.text)
                line += block.n_lines
                if block.table is not None:
                    return

        for block in blocks:
            if block.table is None:
                yield from self.tables_of(self._rows(irregular_lines(block), line), scan.columns)
            else:
                yield block.table
                line += block.n_lines

    def _parsed(self, text: bytes, scan: Scan) -> list[_Block]:
        has_one_mark = self.habits.points_are_decimal or self.habits.decimal == ","

        def parse(text: bytes) -> _Block:
            table = self._parse(text, scan.columns, scan.floats) if has_one_mark and scan.floats else None
            table = self._parse(text, scan.columns, ()) if table is None else table
            return _Block(text, _count_lines(text), table)

        whole = parse(text)
        if whole.table is not None:
            return [whole]
        return list(map(parse, _whole_lines(io.BytesIO(text), BLOCK_BYTES // _PIECES)))

    def _blocks(self) -> Iterator[bytes]:
        """Whole lines from the first data row on, as UTF-8."""
        if self.encoding.startswith("utf-8"):
            with io.BufferedReader(self.origin.stream()) as stream:
                stream.read(self._bytes_above(self.first_line))
                yield from _whole_lines(stream, BLOCK_BYTES)
        else:
            with self._text() as text:
                deque(islice(text, self.first_line - 1), maxlen=0)
                yield from (block.encode() for block in _whole_lines(text, BLOCK_BYTES))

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
            or any(_holds(table[str(i)], self.header[i]) for i in (0, self.witness))
            or self._may_have_total(block, table["0"])
            or _may_have_blank_row(table.drop_columns("0") if self.witness else table)
            or not all(are_exact(table[str(i)]) for i in floats)
        ):
            return None
        return table.select(list(map(str, columns)))

    def _may_have_total(self, block: bytes, first: pa.ChunkedArray) -> bool:
        """Whether a row's first value may be the label of a summary, other than one of the first rows."""
        cells = first.combine_chunks()
        is_text = cells.type == pa.string()
        # One search of all the column's text is much faster than one of each cell.
        if is_text and _has_match(cells.buffers()[2].to_pybytes(), f"(?i){SUMMARY}"):
            labels = cells.unique()
            totals = labels.filter(matches(labels, rf"(?i)(^|\PL)({SUMMARY})(\PL|$)"))
            if not self.first_labels.issuperset(totals.to_pylist()):
                return True
        has_gaps = pc.any(pc.equal(cells, "")).as_py() if is_text else cells.null_count > 0
        mark = re.escape(self.separator)
        return has_gaps and _has_match(block, rf'(?i)(^|[\r\n])[ "]*{mark}[ "{mark}]*[^{mark}\n]*({SUMMARY})')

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


def _whole_lines(stream: Any, size: int) -> Iterator[Any]:
    while block := stream.read(size) + stream.readline():
        yield block


def _lines(text: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(text), "utf-8", errors="replace")


def _count_lines(text: bytes) -> int:
    codes = np.frombuffer(text, np.uint8)
    ends = codes == ord("\n")
    if b"\r" in text:
        ends[:-1] |= (codes[:-1] == ord("\r")) & ~ends[1:]
    return int(np.count_nonzero(ends))


def _has_match(text: bytes, pattern: str) -> bool:
    """By Arrow's engine, which is many times faster than Python's on long text."""
    return bool(matches(pa.array([text], pa.binary()).view(pa.string()), pattern)[0])


def _holds(cells: pa.ChunkedArray, name: str) -> bool:
    """Whether a column repeats its own name."""
    if not name or cells.type != pa.string():
        return False
    return pc.any(pc.equal(pc.utf8_trim_whitespace(cells), name)).as_py()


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


def _detected_encoding(start: bytes, name: str) -> str:
    if not start.translate(None, _PLAIN_BYTES):  # the usual case, for which chardet need not load
        return "ascii"
    found = chardet.detect(start, max_bytes=ENCODING_BYTES, include_encodings=_ENCODINGS)
    if found["encoding"] is None:
        raise DataError(
            f"{name} is not a CSV, Excel, Parquet, Stata, SPSS or SAS file. Save it as one of these, or if "
            "it is text, give its encoding."
        )
    return found["encoding"]


def _split(lines: Iterable[str], separator: str) -> Any:
    if separator == " ":
        lines = (line.strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _separator(lines: list[str]) -> str:
    """The separator that cuts the most lines, a header among them, into the same number of cells."""

    def score(separator: str) -> int:
        rows: list[list[str]] = []
        with contextlib.suppress(csv.Error):
            rows.extend(_split(lines, separator))
        if not rows:
            return 0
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
