"""Files as the parts of a table: a folder, a pattern, a list of paths, or one file too large for memory."""

import bisect
import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd

from misspec.data.files import NoRows, open_file
from misspec.data.read_options import ReadOptions
from misspec.data.streaming.parts import Contents, Part, Request, between, changed
from misspec.data.streaming.spool import Spool
from misspec.data.table import Columns, Notes, as_column
from misspec.data.threads import stop_if_abandoned
from misspec.errors import DataError, listing

MOST_CELLS = 30_000_000
"""A single file is streamed if the columns that a model uses hold more values than this."""
_NOT_DATA = re.compile(r"readme.*|licen[cs]e.*|.*\.(md|json|ya?ml|pdf|log|crc)", re.IGNORECASE)
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True, eq=False)
class Folder:
    """Files that all have the same columns."""

    parts: Sequence["FilePart"]
    names: tuple[str, ...]
    notes: Notes

    @classmethod
    def of(cls, sources: Sequence[str | os.PathLike[str]], options: ReadOptions) -> "Folder":
        found = [entry for source in sources for entry in _files_in(os.fspath(source))]
        others = [name for name, _, is_data in found if not is_data]
        files = {Path(name).expanduser().resolve(): (name, keys) for name, keys, is_data in found if is_data}
        if not files:
            raise DataError(f"There are no data files in {listing(map(os.fspath, sources))}. Check the path.")
        if len(files) + len(others) < len(found):
            raise DataError("The list of files names one more than once, so its rows would count twice.")
        constants = _constant_columns(*zip(*files.values(), strict=True))
        parts = [
            FilePart(name, path, _stamp(name, path), own, options)
            for (path, (name, _)), own in zip(files.items(), constants, strict=True)
        ]
        model, header = _first_header(parts)
        notes = (f"Left out {listing(others)}, as not data.",) if others else ()
        names = tuple(dict.fromkeys([*header, *constants[0]]))
        return cls([replace(part, like=(model, header)) for part in parts], names, notes)

    def spooled(self) -> list["FilePart"]:
        spool = Spool()
        return [replace(part, spool=spool) for part in self.parts]


def names_several_files(path: str | os.PathLike[str]) -> bool:
    location = Path(path).expanduser()
    return os.fspath(path) != "" and (
        location.is_dir() or (glob.has_magic(str(location)) and not location.exists())
    )


def is_too_large(path: str | os.PathLike[str], file: Any, n_columns: int) -> bool:
    """Text is taken to have 8 bytes for each value, or 2 if it is compressed."""
    location = Path(path).expanduser()
    if not location.is_file():
        return False
    if file.starts is not None:
        return bool(file.starts[-1] * n_columns > MOST_CELLS)
    cell_bytes = 2 if location.suffix.lower() in (".gz", ".bz2", ".zst") else 8
    return location.stat().st_size / cell_bytes * n_columns / max(len(file.names), 1) > MOST_CELLS


def _files_in(source: str) -> Iterator[tuple[str, dict[str, str], bool]]:
    """Each file's path, the `column=value` folders that it is in, and whether it is data."""
    location = Path(source).expanduser()
    if not names_several_files(source):
        yield source, {}, True
        return
    matches = [str(location)] if location.is_dir() else glob.glob(str(location), recursive=True)  # noqa: PTH207
    root = Path(*next((location.parts[:i] for i, p in enumerate(location.parts) if glob.has_magic(p)), ()))
    root = location if location.is_dir() else root
    for path in sorted({file for match in matches for file in _walk(Path(match))}, key=_natural_order):
        *folders, name = (path.relative_to(root) if path.is_relative_to(root) else path).parts
        pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
        keys = {unquote(column): unquote(value) for column, value in pairs}
        if not any(part.startswith((".", "_")) and "=" not in part for part in [*folders, name]):
            yield str(path), keys, not _NOT_DATA.fullmatch(name) or path.suffix in (".csv", ".parquet")


def _walk(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    try:
        entries = list(path.iterdir())
    except OSError as error:
        raise DataError(f"The folder {path} cannot be read: {error.strerror}.") from error
    for entry in entries:
        if not entry.name.startswith(".") and not path.resolve().is_relative_to(entry.resolve()):
            yield from _walk(entry)


def _natural_order(path: Path) -> list[list[Any]]:
    """part-2 comes before part-10."""
    pieces = (re.split(r"([0-9]+)", part) for part in path.parts)
    return [
        [int(piece) if i % 2 else piece for i, piece in enumerate(each)] + [-1, part]
        for each, part in zip(pieces, path.parts, strict=True)
    ]


def _constant_columns(names: Sequence[str], keys: Sequence[Mapping[str, str]]) -> list[dict[str, Any]]:
    """For each file, the value of each column that the folders' names give, as an array of length 1."""
    for name, own in zip(names, keys, strict=True):
        if own.keys() != keys[0].keys():
            raise DataError(
                f"The folders of {name} and {names[0]} do not name the same columns, as column=value. "
                "Move one of them."
            )
    columns: dict[str, Any] = {}
    for column in keys[0]:
        text = [None if own[column] == _NO_VALUE else own[column] for own in keys]
        numbers = pd.to_numeric(pd.Series(text, dtype=object), errors="coerce")
        is_number = numbers.nunique() == len(set(text) - {None})
        columns[column] = numbers.to_numpy() if is_number else pd.Categorical(text)
    return [{column: values[i : i + 1] for column, values in columns.items()} for i in range(len(keys))]


def _first_header(parts: Sequence["FilePart"]) -> tuple[str, tuple[str, ...]]:
    for part in parts:
        try:
            return part.name, open_file(part.path, part.options).names
        except NoRows:
            continue
    raise DataError(f"There are no rows of data in {listing((part.name for part in parts), most=3)}.")


def _stamp(name: str, path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise DataError(
            f"{name} cannot be read: {error.strerror}. The files must stay in place while the fit is in use, "
            "and every worker must see them at the same path."
        ) from error
    return status.st_size, int(status.st_mtime)


@dataclass(frozen=True, eq=False)
class FilePart(Part):
    name: str
    path: Path
    stamp: tuple[int, int]
    constants: Mapping[str, Any]
    options: ReadOptions
    like: tuple[str, tuple[str, ...]] = ("", ())
    """The first file's name and columns."""
    spool: Spool | None = None

    def inspect(self, request: Request) -> Contents:
        self._check_unchanged()
        try:
            file = open_file(self.path, self.options)
            self._check_columns(file.names)
            notes = file.notes(self._own(request, file), request.as_labels, request.as_text)
            first = next(file.batches(self._own(request, file), request.as_labels, 1, 0, request.as_text))
        except NoRows as empty:
            self._check_columns(empty.names or self.like[1])
            return Contents()
        dtypes = {
            name: values.dtype
            for name, values in {**self.constants, **first}.items()
            if name in request.names
        }
        levels = {name: dtype for name, dtype in dtypes.items() if isinstance(dtype, pd.CategoricalDtype)}
        if file.starts is not None:
            return Contents(file.starts, levels, notes, (file, file.starts, None))
        starts, places = [0], []
        for columns in self._batches(request, file, 0):
            starts.append(starts[-1] + len(columns[request.names[0]]))
            places.append(self.spool and self.spool.write(columns))
        if not all(places):
            return Contents((0, starts[-1]), levels, notes, (file, (0,), None))
        return Contents(starts, levels, notes, (file, starts, places))

    def read(self, request: Request, memo: Any, start: int, stop: int) -> Iterator[Columns]:
        self._check_unchanged()
        file, starts, places = memo
        index = bisect.bisect_right(starts, start) - 1
        if places and self.spool:
            return between(map(self.spool.read, places[index:]), starts[index], start, stop)
        at = 0 if places else starts[index]
        return between(self._batches(request, file, at), at, start, stop)

    def _batches(self, request: Request, file: Any, start: int) -> Iterator[Columns]:
        own = self._own(request, file)
        for frame in file.batches(own, request.as_labels, request.batch_rows, start, request.as_text):
            stop_if_abandoned()
            yield {
                name: as_column(frame[name], name, as_labels=True)
                if name in own
                else self.constants[name].take(np.zeros(len(frame[own[0]]), int))
                for name in request.names
            }

    def _own(self, request: Request, file: Any) -> list[str]:
        """The wanted columns that are in the file, or any one, to count its rows."""
        return [name for name in request.names if name in file.names] or list(file.names[:1])

    def _check_unchanged(self) -> None:
        if _stamp(self.name, self.path) != self.stamp:
            raise changed(self.name)

    def _check_columns(self, names: Sequence[str]) -> None:
        model, expected = self.like
        differences = {"lacks": set(expected) - set(names), "also has": set(names) - set(expected)}
        if told := [
            f"{verb} {listing(map(repr, sorted(some)))}" for verb, some in differences.items() if some
        ]:
            raise DataError(
                f"The columns of {self.name} differ from those of {model}: it {' and '.join(told)}. "
                "Give all the files the same columns, or leave one out."
            )
