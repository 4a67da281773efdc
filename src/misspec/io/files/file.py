"""Read the columns that a model needs from a file of any format."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import pandas as pd
import pyarrow as pa

from misspec.core.threads import in_parallel
from misspec.errors import DataError, listing, suggestion
from misspec.io.columns.decision import Decision, Evidence
from misspec.io.columns.plain import PlainNumbers
from misspec.io.columns.tally import Heading
from misspec.io.files.source import NoRows, Scan, Source, reading

Decisions = Mapping[str, Decision]


class DataFile:
    """A table in a file. Only the columns that are asked for are checked and converted.

    A column comes as float64 with NaN for missing, as conditions, or as a Categorical. `as_labels` names the
    columns that the user wants as categories or ids: these may mix numbers with text, and come as integers if
    whole. Conditions and integers with gaps come as pandas' masked arrays.
    """

    def __init__(self, source: Source) -> None:
        self.name = source.origin.name
        self.names = tuple(dict.fromkeys(filter(None, source.header)))
        self.starts = source.starts
        self.categories = source.categories
        self._source = source

    def read(
        self, names: Iterable[str], as_labels: Collection[str] = ()
    ) -> tuple[pd.DataFrame, tuple[str, ...]]:
        """The named columns, and notes on anything not obvious about how they were read."""
        evidence, unseen = self._previewed(names, as_labels)
        while True:
            tables = list(self._tables(evidence, _plain_numbers(evidence)))
            if not (unseen := self._weigh(tables, list(evidence), evidence, unseen)):
                break
        decisions = {name: found.decision() for name, found in evidence.items()}
        # A column's tables differ in type if only some of its blocks could be parsed as floats.
        if all(table.schema == tables[0].schema for table in tables):
            frame = pd.DataFrame(self._columns(decisions, pa.concat_tables(tables), in_parallel), copy=False)
        else:
            frame = pd.concat([pd.DataFrame(self._columns(decisions, t)) for t in tables], ignore_index=True)
        del tables
        pa.default_memory_pool().release_unused()  # for the design, which is about as large
        decided = [note for decision in decisions.values() for note in decision.notes]
        return frame, tuple(dict.fromkeys([*self.source_notes(decisions), *decided]))

    def evidence(
        self, names: Iterable[str], as_labels: Collection[str], thorough: bool = False
    ) -> dict[str, Evidence]:
        """Enough to decide each column, alone or with the same column of other files."""
        evidence, unseen = self._previewed(names, as_labels, thorough)
        while unseen:
            unseen = self._weigh(self._tables(unseen, _plain_numbers(evidence)), unseen, evidence, unseen)
        return evidence

    def converted(self, decisions: Decisions, rows: int, start: int = 0) -> Iterator[dict[str, Any]]:
        """The decided columns in batches. `start` is 0 or one of `starts`, which only Parquet files have."""
        floats = [name for name, decision in decisions.items() if isinstance(decision.reader, PlainNumbers)]
        return (
            self._columns(decisions, table.slice(first, rows))
            for table in self._tables(decisions, floats, rows, start)
            for first in range(0, len(table), rows)
        )

    def source_notes(self, names: Iterable[str]) -> list[str]:
        """What was not obvious about the file, and what it declares of these columns."""
        declared = [note for name in names for note in self._source.column_notes(self._position(name))]
        return [*self._source.notes, *declared]

    def _position(self, name: str) -> int:
        if name not in self.names:
            raise DataError(f"{self.name} has no column {name!r}. {suggestion(name, self.names)}")
        positions = [i for i, heading in enumerate(self._source.header) if heading == name]
        if len(positions) > 1:
            raise DataError(
                f"{self.name}: columns {listing(i + 1 for i in positions)} are each named {name!r}. "
                "Give them different names."
            )
        return positions[0]

    def _tables(
        self, names: Iterable[str], floats: Collection[str], rows: int | None = None, start: int = 0
    ) -> Iterator[pa.Table]:
        positions = {name: self._position(name) for name in names}
        scan = Scan(
            list(positions.values()), [i for name, i in positions.items() if name in floats], rows, start
        )
        seen = start
        with reading(self.name):
            for table in self._source.tables(scan):
                seen += len(table)
                yield table
        if not seen:
            raise NoRows(f"{self.name} has column names but no rows of data.")

    def _previewed(
        self, names: Iterable[str], as_labels: Collection[str], thorough: bool = False
    ) -> tuple[dict[str, Evidence], list[str]]:
        """Expect a column to be plain if its preview is. Also name those whose rows must still be seen."""
        source, evidence, unseen = self._source, {}, []
        for name in dict.fromkeys(names):
            position = self._position(name)
            with reading(self.name):
                cells, is_sure = source.preview(position)
                labels = source.value_labels(position)
            is_typed = source.habits.na_is_text
            heading = Heading(
                name, name in as_labels, self.name, source.place, is_typed, source.habits, labels
            )
            found = Evidence(heading, thorough)
            if found.plain:
                found.add(pa.chunked_array([cells]))
            evidence[name] = found if found.is_enough else Evidence(heading, thorough=True)
            # Floats that are wanted as labels may all be whole.
            if not (found.plain and is_sure) or (heading.as_labels and pa.types.is_floating(cells.type)):
                unseen.append(name)
        if not evidence:
            raise DataError(f"No column of {self.name} was asked for.")
        return evidence, unseen

    def _weigh(
        self, tables: Iterable[pa.Table], names: list[str], evidence: dict[str, Evidence], unseen: list[str]
    ) -> list[str]:
        """Show `evidence` the unseen columns. Any that prove not to be plain are left for a second pass."""
        with reading(self.name):
            for table in tables:
                for name, cells in zip(names, table.columns, strict=True):
                    if name in unseen:
                        evidence[name].add(cells)
        left = [name for name in unseen if not evidence[name].is_enough]
        evidence |= {name: Evidence(evidence[name].heading, thorough=True) for name in left}
        return left

    def _columns(
        self, decisions: Decisions, table: pa.Table, apply: Callable[..., Any] = map
    ) -> dict[str, Any]:
        readers = [decision.reader for decision in decisions.values()]
        converted = apply(lambda i: readers[i].convert(table[i]), range(len(readers)))
        columns = dict(zip(decisions, converted, strict=True))
        if any(values is None for values in columns.values()):
            raise DataError(f"{self.name} changed while it was being read. Try again.")
        return columns


def _plain_numbers(evidence: Mapping[str, Evidence]) -> list[str]:
    """The columns that the source may parse as floats."""
    return [
        name for name, found in evidence.items() if found.plain and isinstance(found.plain[0], PlainNumbers)
    ]
