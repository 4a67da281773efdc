"""Read the columns that a model needs from a file of any format."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from misspec.data.files.columns import Lookup, Numbers, PlainIds, PlainNumbers
from misspec.data.files.dates import Days, as_dates
from misspec.data.files.labels import as_text, by_value_labels
from misspec.data.files.numbers import DECIMAL_COMMAS, as_numbers
from misspec.data.files.source import NoRows, Scan, Source, reading
from misspec.data.files.sums import refuse_last_row_of_sums
from misspec.data.files.tally import Tally
from misspec.data.threads import in_parallel
from misspec.errors import DataError, listing, suggestion


class _Request(NamedTuple):
    name: str
    column: int
    as_labels: bool
    as_text: bool


class _Decision(NamedTuple):
    reader: PlainNumbers | PlainIds | Numbers | Days | Lookup
    notes: list[str]


_Pending = dict[_Request, PlainNumbers | PlainIds | Tally]
"""For each undecided column, the plain reader that has suited it so far, or a tally of its cells."""


class DataFile:
    """A table in a file. Only the columns that are asked for are checked and converted.

    A column comes as float64 with NaN for missing, or as a Categorical. `as_labels` names the columns that
    the user wants as categories or ids: these may mix numbers with text, and come as integers if whole.
    Those in `as_text` come as labels even if every cell is a number.
    """

    def __init__(self, source: Source) -> None:
        self.name = source.origin.name
        self.names = tuple(dict.fromkeys(filter(None, source.header)))
        self.starts = source.starts
        self._source = source
        self._decisions: dict[_Request, _Decision] = {}

    def read(
        self, names: Iterable[str], as_labels: Collection[str] = ()
    ) -> tuple[pd.DataFrame, tuple[str, ...]]:
        """The named columns, and notes on anything not obvious about how they were read."""
        requests = self._requests(names, as_labels)
        pending = self._pending(requests)
        while True:
            tables = list(self._tables(requests, pending))
            if self._decide_from(tables, requests, pending):
                break
        # A column's tables differ in type if only some of its blocks could be parsed as floats.
        if all(table.schema == tables[0].schema for table in tables):
            frame = pd.DataFrame(self._columns(requests, pa.concat_tables(tables), in_parallel), copy=False)
        else:
            frame = pd.concat([pd.DataFrame(self._columns(requests, t)) for t in tables], ignore_index=True)
        del tables
        pa.default_memory_pool().release_unused()  # for the design, which is about as large
        (frame,) = refuse_last_row_of_sums([frame], self._source)
        return frame, self.notes(frame, as_labels)

    def batches(
        self,
        names: Iterable[str],
        as_labels: Collection[str] = (),
        rows: int = 250_000,
        start: int = 0,
        as_text: Collection[str] = (),
    ) -> Iterator[dict[str, Any]]:
        """The arrays that `read` gives, at most `rows` rows at a time, with the whole file's categories.

        `start` is 0 or one of `starts`, which only Parquet files have.
        """
        requests = self._requests(names, as_labels, as_text)
        self._decide(requests)
        frames = (
            self._columns(requests, table.slice(first, rows))
            for table in self._tables(requests, {}, rows, start)
            for first in range(0, len(table), rows)
        )
        return refuse_last_row_of_sums(frames, self._source)

    def notes(
        self, names: Iterable[str], as_labels: Collection[str] = (), as_text: Collection[str] = ()
    ) -> tuple[str, ...]:
        """The notes that `read` gives, in bounded memory."""
        requests = self._requests(names, as_labels, as_text)
        self._decide(requests)
        notes = list(self._source.notes)
        for request in requests:
            notes += self._source.column_notes(request.column) + self._decisions[request].notes
        return tuple(dict.fromkeys(notes))

    def _requests(
        self, names: Iterable[str], as_labels: Collection[str], as_text: Collection[str] = ()
    ) -> list[_Request]:
        requests = []
        for name in dict.fromkeys(names):
            if name not in self.names:
                raise DataError(f"{self.name} has no column {name!r}. {suggestion(name, self.names)}")
            positions = [i for i, heading in enumerate(self._source.header) if heading == name]
            if len(positions) > 1:
                raise DataError(
                    f"{self.name}: columns {listing(i + 1 for i in positions)} are each named {name!r}. "
                    "Give them different names."
                )
            requests.append(
                _Request(name, positions[0], name in as_labels or name in as_text, name in as_text)
            )
        if not requests:
            raise DataError(f"No column of {self.name} was asked for.")
        return requests

    def _tables(
        self, requests: list[_Request], pending: _Pending, rows: int | None = None, start: int = 0
    ) -> Iterator[pa.Table]:
        floats = [
            request.column
            for request in requests
            if isinstance(pending.get(request) or self._decisions[request].reader, PlainNumbers)
        ]
        seen = start
        with reading(self.name):
            for table in self._source.tables(Scan([r.column for r in requests], floats, rows, start)):
                seen += len(table)
                yield table
        if not seen:
            raise NoRows(f"{self.name} has column names but no rows of data.")

    def _pending(self, requests: list[_Request]) -> _Pending:
        """Expect a column to be plain if its preview is, and decide at once if the preview is sure."""
        pending: _Pending = {}
        for request in requests:
            if request in self._decisions:
                continue
            plain = PlainIds() if request.as_labels else PlainNumbers(self._source.habits)
            with reading(self.name):
                cells, sure = self._source.preview(request.column)
                labelled = request.as_text or self._source.value_labels(request.column)
            if labelled or not plain.accepts(pa.chunked_array([cells])):
                pending[request] = Tally(self._source, request.column, request.as_labels)
            elif sure and not (request.as_labels and pa.types.is_floating(cells.type)):
                self._decisions[request] = self._decision(request, plain)
            else:
                pending[request] = plain
        return pending

    def _decide(self, requests: list[_Request]) -> None:
        pending = self._pending(requests)
        while undecided := list(pending):
            self._decide_from(self._tables(undecided, pending), undecided, pending)

    def _decide_from(self, tables: Iterable[pa.Table], requests: list[_Request], pending: _Pending) -> bool:
        """Decide what one pass can. A column that proves not to be plain stays pending, for a second pass."""
        not_plain = set()
        with reading(self.name):
            for table in tables:
                for request, cells in zip(requests, table.columns, strict=True):
                    if isinstance(judge := pending.get(request), Tally):
                        judge.add(cells)
                    elif judge and request not in not_plain and not judge.accepts(cells):
                        not_plain.add(request)
        for request in list(pending):
            if request in not_plain:
                pending[request] = Tally(self._source, request.column, request.as_labels)
            else:
                self._decisions[request] = self._decision(request, pending.pop(request))
        return not pending

    def _decision(self, request: _Request, judge: PlainNumbers | PlainIds | Tally) -> _Decision:
        if not isinstance(judge, Tally):
            commas = isinstance(judge, PlainNumbers) and judge.habits.decimal == ","
            return _Decision(judge, [DECIMAL_COMMAS] * commas)
        judge.sort()
        if judge.value_labels and (labelled := by_value_labels(judge)):
            return _Decision(labelled, judge.notes)
        if dates := as_dates(judge):
            return _Decision(dates, judge.notes)
        is_text = request.as_text or judge.counts["text"] or judge.stored_as_labels
        return _Decision(as_text(judge) if is_text else as_numbers(judge), judge.notes)

    def _columns(
        self, requests: list[_Request], table: pa.Table, apply: Callable[..., Any] = map
    ) -> dict[str, Any]:
        converted = apply(
            lambda i: self._decisions[requests[i]].reader.convert(table[i]), range(len(requests))
        )
        columns = {request.name: values for request, values in zip(requests, converted, strict=True)}
        if any(values is None for values in columns.values()):
            raise DataError(f"{self.name} changed while it was being read. Try again.")
        return columns
