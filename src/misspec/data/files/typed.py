"""Formats that store each column's type: Parquet, Stata, SPSS and SAS."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from misspec.data.files.source import Origin, Source, missing_extra
from misspec.data.files.spelling import tidy
from misspec.errors import listing

TABLE_ROWS = 250_000


class Parquet(Source):
    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        with self._open() as file:
            self.schema = file.schema_arrow
        self.header = ["" if name.startswith("__index_level_") else tidy(name) for name in self.schema.names]

    def _open(self) -> Any:
        import pyarrow.parquet

        return pyarrow.parquet.ParquetFile(self.origin.handle(), buffer_size=1 << 20, pre_buffer=False)

    def tables(self, columns: Sequence[int]) -> Iterator[pa.Table]:
        names = [self.schema.names[i] for i in columns]
        with self._open() as file:
            for batch in file.iter_batches(TABLE_ROWS, columns=names):
                yield pa.table(batch).select(names)

    def value_labels(self, column: int) -> Mapping[Any, str]:
        """An ordered categorical keeps its order."""
        kind = self.schema.types[column]
        if not (pa.types.is_dictionary(kind) and kind.ordered):
            return {}
        chunks = (chunk for table in self.tables([column]) for chunk in table[0].chunks)
        return {level: str(level) for chunk in chunks for level in chunk.dictionary.to_pylist()}


class StatisticsFile(Source):
    """A Stata, SPSS or SAS file. The values that it declares missing are missing."""

    def __init__(self, origin: Origin, kind: str) -> None:
        super().__init__(origin)
        self.kind = kind
        _, about = self._read(metadataonly=True, **({"user_missing": True} if kind == "sav" else {}))
        self.stored_names = about.column_names
        self.header = list(map(tidy, self.stored_names))
        self.labels = about.variable_value_labels
        self.missing_ranges = about.missing_ranges

    def _read(self, **options: Any) -> Any:
        try:
            import pyreadstat
        except ImportError:
            raise missing_extra(self.origin.name, "stats-files") from None
        return getattr(pyreadstat, f"read_{self.kind}")(self.origin.handle(), **options)

    def tables(self, columns: Sequence[int]) -> Iterator[pa.Table]:
        names = [self.stored_names[i] for i in columns]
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
