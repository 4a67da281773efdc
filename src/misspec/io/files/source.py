"""Where a file's bytes come from, and what every file format offers."""

import functools
import io
import os
import sys
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from misspec.errors import DataError, MisspecError, first_line
from misspec.io.columns.spelling import Habits
from misspec.io.read_options import ReadOptions

# Arrow's name for the compression that each suffix stands for.
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}


class NoRows(DataError):
    """The file is empty, or holds only column names."""

    def __init__(self, message: str, only_row: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.names = tuple(filter(None, only_row))


@dataclass(frozen=True)
class Origin:
    """Bytes that can be read any number of times: a file on disk, or what came down a pipe."""

    name: str
    content: Path | bytes
    options: ReadOptions
    member: str | None = None  # the file meant, if the content is a zip archive

    @classmethod
    def of(cls, path: str | os.PathLike[str], options: ReadOptions) -> Origin:
        name = os.fspath(path)
        if name == "-":
            return cls("standard input", _drain(sys.stdin), options)
        file = Path(name).expanduser().absolute()
        if file.is_dir():
            raise DataError(f"{name} is a folder. Name a file in it.")
        if not file.exists():
            raise DataError(f"There is no file {name}. Check the name and the folder.")
        with reading(name):
            return cls(name, file if file.is_file() else file.read_bytes(), options)

    def stream(self) -> Any:
        """The bytes, decompressed if they are in an archive or the name ends in .gz, .bz2 or .zst."""
        if self.member:
            with zipfile.ZipFile(self._container()) as archive:
                return archive.open(self.member)
        if isinstance(self.content, bytes):
            return pa.BufferReader(self.content)
        return pa.input_stream(self.content, _COMPRESSIONS.get(self.content.suffix.lower()))

    def read(self, size: int | None = None) -> bytes:
        with self.stream() as stream:
            return stream.read(size)

    def handle(self) -> str | io.BytesIO:
        """A path or a seekable object, as other libraries take them."""
        return io.BytesIO(self.read()) if self.member else self._container()

    def _container(self) -> str | io.BytesIO:
        return io.BytesIO(self.content) if isinstance(self.content, bytes) else str(self.content)


@functools.lru_cache(maxsize=1)
def _drain(stdin: TextIO) -> bytes:
    if stdin.isatty():
        raise DataError("Nothing is piped to standard input. Pipe a table in, or name a file.")
    return stdin.buffer.read()


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn whatever a parser raises on a damaged file into an error that names the file."""
    try:
        yield
    except MisspecError, MemoryError:
        raise
    except OSError as error:
        raise DataError(f"{name} cannot be read: {error.strerror or error}") from error
    except Exception as error:
        raise DataError(
            f"{name} cannot be read: {first_line(error)}. If it is damaged, save it again."
        ) from error


def missing_extra(name: str, extra: str) -> DataError:
    return DataError(f'Reading {name} needs an extra. Install it with: pip install "misspec[{extra}]"')


@dataclass(frozen=True)
class Scan:
    """One pass over some columns, given by position."""

    columns: Sequence[int]
    floats: Collection[int] = ()  # may come as float64, in tables where all their cells are plain numbers
    rows: int | None = None  # the size of table wanted, where the format has a choice
    start: int = 0  # one of the source's `starts`


class Source(ABC):
    """One file's cells, before anyone decides whether they are numbers or labels."""

    header: list[str]  # cleaned; a name may be empty or repeated
    starts: tuple[int, ...] | None = None  # the rows at which a scan can start, then the number of rows
    categories: Collection[str] = ()  # the columns that its writer declared as categories
    earlier: Sequence[Callable[[], Source | None]] = ()  # opens the files before it, if it ends a folder

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.notes: list[str] = []
        self.habits = Habits()

    @abstractmethod
    def tables(self, scan: Scan) -> Iterator[pa.Table]:
        """The scan's columns, a bounded number of rows at a time."""

    @abstractmethod
    def preview(self, column: int) -> tuple[pa.Array, bool]:
        """A few cells like the column's, and whether what holds for them is sure to hold for all."""

    def place(self, row: int) -> str:
        """Where the user finds a data row, given its position from 0."""
        return f"row {row + 1}"

    def value_labels(self, column: int) -> Mapping[Any, str]:
        """The labels that the file attaches to a column's codes, in the codes' order."""
        return {}

    def column_notes(self, column: int) -> list[str]:
        return []

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)
