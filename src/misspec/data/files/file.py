"""Open a file of any format, and read the columns that a model needs."""

import os
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import pandas as pd
import pyarrow as pa

from misspec.data.files.columns import Lookup, Numbers, plain_numbers
from misspec.data.files.labels import as_text, by_value_labels
from misspec.data.files.numbers import DECIMAL_COMMAS, as_numbers
from misspec.data.files.source import Origin, Source, reading
from misspec.data.files.sums import refuse_last_row_of_sums
from misspec.data.files.tally import Tally, missing_note
from misspec.errors import DataError, listing, suggestion

_SIGNATURES = {
    b"PAR1": "parquet",
    b"PK\x03\x04": "excel",
    b"\xd0\xcf\x11\xe0": "excel",
    b"<stata_dta>": "dta",
    b"$FL2": "sav",
    b"$FL3": "sav",
    b"HEADER RECORD*******": "xport",
    bytes(12) + b"\xc2\xea\x81\x60": "sas7bdat",
}
# For formats with no signature, and so that a damaged file is not taken for text.
_SUFFIXES = {
    ".parquet": "parquet",
    ".xlsx": "excel",
    ".dta": "dta",
    ".sav": "sav",
    ".por": "por",
    ".xpt": "xport",
    ".sas7bdat": "sas7bdat",
}


def open_file(path: str | os.PathLike[str]) -> "DataFile":
    """Open delimited text, or an Excel, Parquet, Stata, SPSS or SAS file. "-" is standard input."""
    origin = Origin.of(path)
    with reading(origin.name):
        return DataFile(_source(origin))


def _source(origin: Origin) -> Source:
    with origin.stream() as stream:
        start = stream.read(32)
    by_name = _SUFFIXES.get(PurePath(origin.name).suffix.lower())
    kind = next((kind for signature, kind in _SIGNATURES.items() if start.startswith(signature)), by_name)
    if kind is None:
        from misspec.data.files.delimited import Delimited

        return Delimited(origin)
    if kind == "excel":
        from misspec.data.files.excel import Workbook

        return Workbook(origin)
    from misspec.data.files.typed import Parquet, StatisticsFile

    return Parquet(origin) if kind == "parquet" else StatisticsFile(origin, kind)


@dataclass(frozen=True)
class _Decision:
    reader: Numbers | Lookup | None  # None for plain numbers
    notes: list[str]


def _decision(tally: Tally) -> _Decision:
    if tally.value_labels and (labelled := by_value_labels(tally)):
        return _Decision(labelled, tally.notes)
    decide = as_text if tally.counts["text"] or tally.stored_as_labels else as_numbers
    return _Decision(decide(tally), tally.notes)


_Request = tuple[int, bool]  # a column's position, and whether it is wanted as labels


class DataFile:
    """A table in a file. Only the columns that are asked for are checked and converted.

    A column comes as float64 with NaN for missing, or as a Categorical. `as_labels` names the columns that
    the user wants as categories or ids: these may mix numbers with text, and come as integers if whole.
    """

    def __init__(self, source: Source) -> None:
        self.name = source.origin.name
        self.names = tuple(dict.fromkeys(filter(None, source.header)))
        self._source = source
        self._decisions: dict[_Request, _Decision] = {}

    def read(
        self, names: Iterable[str], as_labels: Collection[str] = ()
    ) -> tuple[pd.DataFrame, tuple[str, ...]]:
        """The named columns, and notes on anything not obvious about how they were read."""
        requests = self._requests(names, as_labels)
        table = pa.concat_tables(self._tables(requests.values()))

        def column(request: _Request, cells: pa.ChunkedArray) -> Any:
            if self._may_be_plain(request) and (plain := plain_numbers(cells, self._source.habits)):
                self._accept_plain(request, plain[1])
                return plain[0]
            tally = Tally(self._source, *request)
            tally.add(cells)
            self._decisions[request] = _decision(tally)
            return self._convert(request, cells)

        with reading(self.name), ThreadPoolExecutor(pa.cpu_count()) as pool:
            columns = dict(zip(requests, pool.map(column, requests.values(), table.columns), strict=True))
        (frame,) = refuse_last_row_of_sums([pd.DataFrame(columns, copy=False)], self._source)
        return frame, self.notes(requests, as_labels)

    def batches(
        self, names: Iterable[str], as_labels: Collection[str] = (), rows: int = 250_000
    ) -> Iterator[pd.DataFrame]:
        """What `read` gives, at most `rows` rows at a time. Every batch has the whole file's categories."""
        requests = self._requests(names, as_labels)
        self._decide(requests.values())
        pieces = (
            table.slice(start, rows)
            for table in self._tables(requests.values())
            for start in range(0, len(table), rows)
        )
        frames = (
            pd.DataFrame(
                dict(zip(requests, map(self._convert, requests.values(), piece.columns), strict=True)),
                copy=False,
            )
            for piece in pieces
        )
        return refuse_last_row_of_sums(frames, self._source)

    def notes(self, names: Iterable[str], as_labels: Collection[str] = ()) -> tuple[str, ...]:
        """The notes that `read` gives, in bounded memory."""
        requests = self._requests(names, as_labels).values()
        self._decide(requests)
        notes = list(self._source.notes)
        for request in requests:
            notes += self._source.column_notes(request[0]) + self._decisions[request].notes
        return tuple(dict.fromkeys(notes))

    def _requests(self, names: Iterable[str], as_labels: Collection[str]) -> dict[str, _Request]:
        requests = {}
        for name in names:
            if name not in self.names:
                raise DataError(f"{self.name} has no column {name!r}. {suggestion(name, self.names)}")
            positions = [i for i, heading in enumerate(self._source.header) if heading == name]
            if len(positions) > 1:
                raise DataError(
                    f"{self.name}: columns {listing(i + 1 for i in positions)} are each named {name!r}. "
                    "Give them different names."
                )
            requests[name] = positions[0], name in as_labels
        if not requests:
            raise DataError(f"No column of {self.name} was asked for.")
        return requests

    def _tables(self, requests: Iterable[_Request]) -> Iterator[pa.Table]:
        rows = 0
        with reading(self.name):
            for table in self._source.tables([column for column, _ in requests]):
                rows += len(table)
                yield table
        if not rows:
            raise DataError(f"{self.name} has column names but no rows of data.")

    def _may_be_plain(self, request: _Request) -> bool:
        column, as_labels = request
        return not as_labels and not self._source.value_labels(column)

    def _accept_plain(self, request: _Request, codes: set[str]) -> None:
        notes = missing_note(self._source.header[request[0]], codes)
        if self._source.habits.decimal == ",":
            notes.append(DECIMAL_COMMAS)
        self._decisions[request] = _Decision(None, notes)

    def _decide(self, requests: Iterable[_Request]) -> None:
        """Go through the file once for the columns of plain numbers, and once more for any others."""
        undecided = [request for request in requests if request not in self._decisions]
        candidates = list(filter(self._may_be_plain, undecided))
        codes: dict[_Request, set[str]] = {request: set() for request in candidates}
        for table in self._tables(candidates) if candidates else ():
            for request, cells in zip(candidates, table.columns, strict=True):
                if request in codes and (plain := plain_numbers(cells, self._source.habits)):
                    codes[request] |= plain[1]
                else:
                    codes.pop(request, None)
            if not codes:
                break
        for request, found in codes.items():
            self._accept_plain(request, found)

        tallies = {request: Tally(self._source, *request) for request in undecided if request not in codes}
        with reading(self.name):
            for table in self._tables(tallies) if tallies else ():
                for tally, cells in zip(tallies.values(), table.columns, strict=True):
                    tally.add(cells)
        for request, tally in tallies.items():
            self._decisions[request] = _decision(tally)

    def _convert(self, request: _Request, cells: pa.ChunkedArray) -> Any:
        if reader := self._decisions[request].reader:
            return reader.convert(cells)
        if plain := plain_numbers(cells, self._source.habits):
            return plain[0]
        raise DataError(f"{self.name} changed while it was being read. Try again.")
