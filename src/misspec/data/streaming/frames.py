"""The partitions of a Dask DataFrame as the parts of a table."""

import contextlib
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import pandas as pd

from misspec.data.streaming.parts import Contents, Part, Request, between
from misspec.data.table import Columns, as_table
from misspec.data.workers import Workers, is_dask
from misspec.errors import DataError, MisspecError, first_line

Converted = tuple[Columns, list[str]]
"""A partition's columns, and which of them hold labels."""


def client_for() -> Any:
    """The executor that was chosen, or else Dask's default client, if there is one."""
    if (chosen := Workers().current()) is None and "distributed" in sys.modules:
        with contextlib.suppress(ValueError):
            return sys.modules["distributed"].default_client()
    return chosen


def partitions(frame: Any, names: Sequence[str], as_labels: Collection[str], executor: Any) -> list[Part]:
    """On a Dask client, the wanted columns are computed once and stay on the workers."""
    import dask

    key_of = {str(key): key for key in frame.columns}
    convert = dask.delayed(_converted)
    pieces = [
        convert(piece, set(as_labels)) for piece in frame[[key_of[name] for name in names]].to_delayed()
    ]
    titles = [f"partition {number} of the Dask table" for number in range(len(pieces))]
    if is_dask(executor):
        pieces = executor.compute(pieces)
        for title, piece in zip(titles, pieces, strict=True):
            if error := piece.exception():
                raise _failure(title, error) from error
    return [FramePart(title, piece) for title, piece in zip(titles, pieces, strict=True)]


def _converted(frame: pd.DataFrame, as_labels: Collection[str]) -> Converted:
    table = as_table(frame)
    columns, _ = table.read(table.names, as_labels)
    numeric = {str(key) for key, dtype in frame.dtypes.items() if pd.api.types.is_numeric_dtype(dtype)}
    return columns, [
        n for n, values in columns.items() if isinstance(values, pd.Categorical) and n not in numeric
    ]


def _failure(title: str, error: BaseException) -> MisspecError:
    return DataError(f"In {title}: {first_line(error)}.")


@dataclass(frozen=True, eq=False)
class FramePart(Part):
    name: str
    source: Any
    """A future, a delayed value, or on a worker, the value itself."""

    stands_alone = True

    def inspect(self, request: Request) -> Contents:
        columns, labelled = self._value()
        return Contents((0, len(columns[request.names[0]])), {name: columns[name].dtype for name in labelled})

    def read(self, request: Request, memo: Any, start: int, stop: int) -> Iterator[Columns]:
        columns, rows = self._value()[0], request.batch_rows
        batches = (
            {n: values[at : at + rows] for n, values in columns.items()} for at in range(start, stop, rows)
        )
        return between(batches, start, start, stop)

    def head(self, stop: int) -> Self:
        client: Any = getattr(self.source, "client", None)
        if not is_dask(client) or client.status != "running":
            return self
        return replace(self, source=client.submit(_head, self.source, stop))

    def _value(self) -> Converted:
        source = self.source
        if isinstance(source, tuple):
            return source
        client: Any = getattr(source, "client", False)
        if is_dask(client) or client is None:
            if client is None or client.status != "running":
                raise DataError(
                    "The data were held by a Dask client that has been closed. Keep it open while the fit is "
                    "in use."
                )
            return source.result()
        try:
            return source.compute(scheduler="synchronous")
        except Exception as error:
            raise _failure(self.name, error) from error


def _head(value: Converted, stop: int) -> Converted:
    return {name: values[:stop].copy() for name, values in value[0].items()}, value[1]
