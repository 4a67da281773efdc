"""Formats that store each column's type: Parquet, Stata, SPSS and SAS."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import pyarrow as pa
lazy import pyarrow.parquet

from misspec.errors import listing
from misspec.io.columns.spelling import tidy
from misspec.io.columns.stored import categories_in, cells_of, declared
from misspec.io.columns.times import is_stored_time
from misspec.io.files.source import NoRows, Origin, Scan, Source, missing_extra

PARQUET_BATCH_ROWS = 250_000  # read at a time, unless the caller chooses
_PREVIEW_ROWS = 100  # enough to show that a column is not plain
_TEXT = pa.array(["text"])  # a preview that no plain reader accepts


class Parquet(Source):
    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self.metadata: Any = None
        with self._open() as file:
            self.schema = file.schema_arrow
            self.metadata = file.metadata
        self.categories = categories_in(self.schema)
        self.starts = tuple(accumulate((group.num_rows for group in self._groups()), initial=0))
        self.header = ["" if name.startswith("__index_level_") else tidy(name) for name in self.schema.names]
        if not self.starts[-1]:
            raise NoRows(f"{origin.name} has column names but no rows of data.")

    def _groups(self) -> Iterator[Any]:
        return map(self.metadata.row_group, range(self.metadata.num_row_groups))

    def _open(self) -> Any:
        return pyarrow.parquet.ParquetFile(
            self.origin.handle(), metadata=self.metadata, buffer_size=1 << 20, pre_buffer=False
        )

    def tables(self, scan: Scan) -> Iterator[pa.Table]:
        names = [self.schema.names[i] for i in scan.columns]
        size = scan.rows or PARQUET_BATCH_ROWS
        assert self.starts is not None
        groups = range(self.starts.index(scan.start), self.metadata.num_row_groups)
        with self._open() as file:
            # Whoever sets the size of batches also runs the threads.
            for batch in file.iter_batches(size, groups, names, use_threads=not scan.rows):
                table = pa.table(batch)
                yield pa.table([declared(table[name], name in self.categories) for name in names], names)

    def preview(self, column: int) -> tuple[pa.Array, bool]:
        """No cells stand for any floats or times. For integers, the file's statistics give the extremes."""
        name, kind = self.schema.names[column], self.schema.types[column]
        if name in self.categories or pa.types.is_dictionary(kind):
            return _TEXT, False
        if pa.types.is_floating(kind) or is_stored_time(kind):
            return pa.nulls(0, kind), True
        if not pa.types.is_integer(kind):
            return next(self.tables(Scan([column], rows=_PREVIEW_ROWS)))[0].combine_chunks(), False
        leaf = [leaf.path for leaf in self.metadata.schema].index(name)
        extremes = []
        for group in self._groups():
            known = group.column(leaf).statistics
            if known is None or not known.has_null_count or (known.num_values and not known.has_min_max):
                return pa.array([0]), False
            extremes += [known.min, known.max, None if known.null_count else 0]
        return pa.array(extremes, kind), True

    def column_notes(self, column: int) -> list[str]:
        name, kind = self.schema.names[column], self.schema.types[column]
        if name not in self.categories or pa.types.is_dictionary(kind) or pa.types.is_null(kind):
            return []
        return [
            f"The levels of {name!r} were sorted, since Parquet keeps the order only of levels that are text."
        ]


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
        singles = [name for name in names if self.types[name] == "float" and frame[name].dtype == float]
        frame = frame.astype(dict.fromkeys(singles, "float32"))
        yield pa.table({name: cells_of(frame[name].array) for name in names})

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
