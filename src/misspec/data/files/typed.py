"""Formats that store each column's type: Parquet, Stata, SPSS and SAS."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import pyarrow as pa

from misspec.data.files.source import NoRows, Origin, Scan, Source, missing_extra
from misspec.data.files.spelling import tidy
from misspec.errors import listing

TABLE_ROWS = 250_000
_TEXT = pa.array(["text"])


class Parquet(Source):
    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self.metadata: Any = None
        with self._open() as file:
            self.schema = file.schema_arrow
            self.metadata = file.metadata
        self.starts = tuple(accumulate((group.num_rows for group in self._groups()), initial=0))
        self._orders: dict[int, dict[Any, str]] = {}
        self.header = ["" if name.startswith("__index_level_") else tidy(name) for name in self.schema.names]
        if not self.starts[-1]:
            raise NoRows(f"{origin.name} has column names but no rows of data.")

    def _groups(self) -> Iterator[Any]:
        return map(self.metadata.row_group, range(self.metadata.num_row_groups))

    def _open(self) -> Any:
        import pyarrow.parquet

        return pyarrow.parquet.ParquetFile(
            self.origin.handle(), metadata=self.metadata, buffer_size=1 << 20, pre_buffer=False
        )

    def tables(self, scan: Scan) -> Iterator[pa.Table]:
        names = [self.schema.names[i] for i in scan.columns]
        assert self.starts is not None
        groups = range(self.starts.index(scan.start), self.metadata.num_row_groups)
        with self._open() as file:
            # Whoever sets the size of batches also runs the threads.
            for batch in file.iter_batches(scan.rows or TABLE_ROWS, groups, names, use_threads=not scan.rows):
                yield pa.table(batch).select(names)

    def preview(self, column: int) -> tuple[pa.Array, bool]:
        """Zero stands for any floats. For integers, the file's statistics give the extremes."""
        name, kind = self.schema.names[column], self.schema.types[column]
        if not pa.types.is_integer(kind):
            return pa.array([0.0]) if pa.types.is_floating(kind) else _TEXT, True
        leaf = [leaf.path for leaf in self.metadata.schema].index(name)
        extremes = []
        for group in self._groups():
            known = group.column(leaf).statistics
            if known is None or not known.has_null_count or (known.num_values and not known.has_min_max):
                return pa.array([0]), False
            extremes += [known.min, known.max, None if known.null_count else 0]
        return pa.array(extremes, kind), True

    def value_labels(self, column: int) -> Mapping[Any, str]:
        """An ordered categorical keeps its order."""
        kind = self.schema.types[column]
        if not (pa.types.is_dictionary(kind) and kind.ordered):
            return {}
        if column not in self._orders:
            chunks = (chunk for table in self.tables(Scan([column])) for chunk in table[0].chunks)
            self._orders[column] = {level: str(level) for c in chunks for level in c.dictionary.to_pylist()}
        return self._orders[column]


class StatisticsFile(Source):
    """A Stata, SPSS or SAS file. The values that it declares missing are missing."""

    def __init__(self, origin: Origin, kind: str) -> None:
        super().__init__(origin)
        self.kind = kind
        _, about = self._read(metadataonly=True, **({"user_missing": True} if kind == "sav" else {}))
        self.stored_names = about.column_names
        self.header = list(map(tidy, self.stored_names))
        self.types = about.readstat_variable_types
        self.labels = about.variable_value_labels
        self.missing_ranges = about.missing_ranges

    def _read(self, **options: Any) -> Any:
        try:
            import pyreadstat
        except ImportError:
            raise missing_extra(self.origin.name, "stats-files") from None
        return getattr(pyreadstat, f"read_{self.kind}")(self.origin.handle(), **options)

    def preview(self, column: int) -> tuple[pa.Array, bool]:
        return _TEXT if self.types[self.stored_names[column]] == "string" else pa.array([0]), False

    def tables(self, scan: Scan) -> Iterator[pa.Table]:
        names = [self.stored_names[i] for i in scan.columns]
        frame, _ = self._read(usecols=names)
        yield pa.table({name: pa.array(frame[name], from_pandas=True) for name in names})

    def value_labels(self, column: int) -> Mapping[Any, str]:
        labels = self.labels.get(self.stored_names[column], {})
        # Stata's labelled missing values, .a to .z, come as letters among the numeric codes.
        codes = [code for code in labels if not isinstance(code, str)] or list(labels)
        return {code: labels[code] for code in sorted(codes) if labels[code].strip()}

    def column_notes(self, column: int) -> list[str]:
        codes = [
            " to ".join(dict.fromkeys(str(span[end]).removesuffix(".0") for end in ("lo", "hi")))
            for span in self.missing_ranges.get(self.stored_names[column], [])
        ]
        return [f"In {self.header[column]!r}, the file declares {listing(codes)} missing."] if codes else []
