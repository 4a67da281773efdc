"""Tables that come in parts. They can be streamed, or read whole like any other."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

from misspec.core.executors import Workers
from misspec.core.stream import ranked_below
from misspec.io.parts.dask import join_partitions
from misspec.io.parts.joining import Joined, join_parts
from misspec.io.read_options import Files, ReadOptions
from misspec.io.table import Notes, Table
lazy from misspec.io.files import open_file
lazy from misspec.io.parts.folder import Folder, is_too_large
lazy from misspec.io.parts.paths import names_several_files

Join = Callable[[Sequence[str], Collection[str]], Joined]


@dataclass(frozen=True, eq=False, kw_only=True)
class DividedTable(Table):
    join: Join
    is_large: Callable[[int], bool] = lambda n_columns: True
    """Whether so many of its columns should be streamed and not held in memory."""
    files: Files | None = None
    """Where it is read from, as the user named them."""

    def joined(self, names: Sequence[str], as_labels: Collection[str]) -> Joined:
        self.require(names)
        return self.join(names, as_labels)

    def _read_share(
        self, names: Sequence[str], as_labels: Collection[str], share: float
    ) -> tuple[Mapping[str, Any], Notes]:
        if not self.is_large(len(names)):
            return super()._read_share(names, as_labels, share)
        joined = self.joined(names, as_labels)
        return replace(joined, stream=joined.stream.map(functools.partial(ranked_below, share))).whole()


def divided_table(data: Any) -> Table:
    """Files, or a Dask DataFrame."""
    if isinstance(data, Files):
        return replace(_of_files(data.paths, data.options), files=data)
    join = functools.partial(join_partitions, data)
    return DividedTable(tuple(map(str, data.columns)), lambda *request: join(*request).whole(), join=join)


def _of_files(data: Any, options: ReadOptions) -> DividedTable:
    def join_files(files: Folder, names: Sequence[str], as_labels: Collection[str]) -> Joined:
        joined = join_parts(files.spooled(), names, as_labels, Workers(Workers().current()))
        return replace(joined, notes=(*files.notes, *joined.notes))

    if isinstance(data, list | tuple) or names_several_files(data):
        files = Folder.of(data if isinstance(data, list | tuple) else [data], options)
        join = functools.partial(join_files, files)
        return DividedTable(files.names, lambda *request: join(*request).whole(), join=join)
    file = open_file(data, options)
    return DividedTable(
        file.names,
        lambda names, as_labels: file.read(names, as_labels=as_labels),
        join=lambda *request: join_files(Folder.of([data], options), *request),
        is_large=lambda n_columns: is_too_large(data, file, n_columns),
    )


def is_streamed(table: Table, n_columns: int) -> TypeGuard[DividedTable]:
    return isinstance(table, DividedTable) and table.is_large(n_columns)
