"""Files as the parts of a table: a folder, a pattern, a list of paths, or one file too large for memory."""

import bisect
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from misspec.core.threads import stop_if_abandoned
from misspec.errors import DataError, listing
from misspec.io.columns.decision import evidence_of
from misspec.io.columns.tally import Heading
from misspec.io.files import DataFile, NoRows, open_file
from misspec.io.parts.disk_cache import Spool
from misspec.io.parts.joining import Contents, Findings, Part, Request, between, changed
from misspec.io.parts.paths import Found, data_files, left_out_note
from misspec.io.read_options import ReadOptions
from misspec.io.table import Columns, Notes

MOST_CELLS_IN_MEMORY = 30_000_000
"""A single file is streamed if the columns that a model uses hold more values than this."""
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
"""A missing value in the name of a folder."""


@dataclass(frozen=True, eq=False)
class Folder:
    """Files that all have the same columns."""

    parts: Sequence[FilePart]
    names: tuple[str, ...]
    notes: Notes

    @classmethod
    def of(cls, sources: Sequence[str | os.PathLike[str]], options: ReadOptions) -> Folder:
        files, skipped = data_files(sources)
        _require_same_keys(files)
        parts = [FilePart(name, path, _stamp(name, path), keys, options) for name, path, keys in files]
        parts[-1] = replace(parts[-1], after=[file.path for file in files[:-1]])
        model, header = _first_header(parts)
        names = tuple(dict.fromkeys([*header, *files[0].keys]))
        notes = (left_out_note(skipped),) if skipped else ()
        return cls([replace(part, like=(model, header)) for part in parts], names, notes)

    def spooled(self) -> list[FilePart]:
        spool = Spool()
        return [replace(part, spool=spool) for part in self.parts]


def is_too_large(path: str | os.PathLike[str], file: Any, n_columns: int) -> bool:
    """Text is taken to have 8 bytes for each value, or 2 if it is compressed."""
    location = Path(path).expanduser()
    if not location.is_file():
        return False
    if file.starts is not None:
        return bool(file.starts[-1] * n_columns > MOST_CELLS_IN_MEMORY)
    cell_bytes = 2 if location.suffix.lower() in (".gz", ".bz2", ".zst") else 8
    return location.stat().st_size / cell_bytes * n_columns / max(len(file.names), 1) > MOST_CELLS_IN_MEMORY


def _require_same_keys(files: Sequence[Found]) -> None:
    for file in files:
        if file.keys.keys() != files[0].keys.keys():
            raise DataError(
                f"The folders of {file.name} and {files[0].name} do not name the same columns, as "
                "column=value. Move one of them."
            )


def _first_header(parts: Sequence[FilePart]) -> tuple[str, tuple[str, ...]]:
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
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True, eq=False)
class FilePart(Part):
    name: str
    path: Path
    stamp: tuple[int, int]
    keys: Mapping[str, str]
    """The columns that the names of its folders give."""
    options: ReadOptions
    like: tuple[str, tuple[str, ...]] = ("", ())
    """The first file's name and columns."""
    spool: Spool | None = None
    after: Sequence[Path] = ()
    """For the last file, all the others, since it may end in their grand total."""

    def examine(self, names: Sequence[str], as_labels: Collection[str], thorough: bool) -> Findings | None:
        self._check_unchanged()
        try:
            file = open_file(self.path, self.options, self.after)
            self._check_columns(file.names)
            own = [name for name in names if name in file.names]
            evidence = file.evidence(own, as_labels, thorough) if own else {}
        except NoRows as empty:
            self._check_columns(empty.names or self.like[1])
            return None
        for name in set(names) - set(own):
            heading = Heading(name, name in as_labels, self.name, _in_folder_name, stores_types=False)
            heading = replace(heading, has_lost_order=name in file.categories)
            evidence[name] = evidence_of(heading, self._key(name), thorough)
        return Findings(evidence, file.source_notes(own), file)

    def open(self, request: Request, memo: DataFile) -> Contents:
        file = memo
        if file.starts is not None:
            return Contents(file.starts, (file, file.starts, None))
        starts, places = [0], []
        for columns in self._batches(request, file, 0):
            starts.append(starts[-1] + len(next(iter(columns.values()))))
            # Labels are stored as codes, since their levels are those of all the files.
            codes = {name: getattr(values, "codes", values) for name, values in columns.items()}
            places.append(self.spool and self.spool.write(codes))
        if not all(places):
            return Contents((0, starts[-1]), (file, (0,), None))
        return Contents(starts, (file, starts, places))

    def read(self, request: Request, memo: Any, start: int, stop: int) -> Iterator[Columns]:
        self._check_unchanged()
        file, starts, places = memo
        index = bisect.bisect_right(starts, start) - 1
        if places and self.spool:
            batches = (_with_levels(request, self.spool.read(place)) for place in places[index:])
            return between(batches, starts[index], start, stop)
        at = 0 if places else starts[index]
        return between(self._batches(request, file, at), at, start, stop)

    def _batches(self, request: Request, file: DataFile, start: int) -> Iterator[Columns]:
        own = {name: decision for name, decision in request.decisions.items() if name in file.names}
        constants: dict[str, Any] = {
            name: decision.reader.convert(self._key(name))
            for name, decision in request.decisions.items()
            if name not in own
        }
        # If all the columns are constant, any one of the file's serves to count its rows.
        if not (decisions := own):
            any_name = file.names[0]
            decisions = {any_name: file.evidence([any_name], [any_name])[any_name].decision()}
        for batch in file.converted(decisions, request.batch_rows, start):
            stop_if_abandoned()
            first = np.zeros(len(next(iter(batch.values()))), int)
            yield {
                name: batch[name] if name in own else constants[name].take(first)
                for name in request.decisions
            }

    def _key(self, name: str) -> pa.ChunkedArray:
        return pa.chunked_array([[None if self.keys[name] == _NO_VALUE else self.keys[name]]], pa.string())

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


def _in_folder_name(row: int) -> str:
    return "in the name of its folder"


def _with_levels(request: Request, columns: Columns) -> Columns:
    for name, decision in request.decisions.items():
        if decision.levels is not None:
            columns[name] = pd.Categorical.from_codes(columns[name], dtype=decision.levels, validate=False)
    return columns
