"""The partitions of a Dask DataFrame as the parts of a table."""

import contextlib
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
lazy import dask

from misspec.core.executors import Workers, is_dask
from misspec.errors import DataError, MisspecError, first_line
from misspec.io.columns.decision import evidence_of
from misspec.io.columns.stored import cells_of
from misspec.io.columns.tally import Heading
from misspec.io.memory import column_cells, unwrapped
from misspec.io.parts.joining import Contents, Findings, Joined, Part, Request, changed, join_parts
from misspec.io.table import Columns

Cells = dict[str, Any]
"""A partition's columns as Arrow's cells, or as NumPy arrays if each row holds an array."""


def _client() -> Any:
    """The executor that was chosen, or else Dask's default client, if there is one."""
    if (chosen := Workers().current()) is None and "distributed" in sys.modules:
        with contextlib.suppress(ValueError):
            return sys.modules["distributed"].default_client()
    return chosen


def join_partitions(frame: Any, names: Sequence[str], as_labels: Collection[str]) -> Joined:
    """On a Dask client, the wanted columns are computed once and stay on the workers."""
    executor = _client()
    key_of = {str(key): key for key in frame.columns}
    pieces = list(map(dask.delayed(_converted), frame[[key_of[name] for name in names]].to_delayed()))
    titles = [f"partition {number} of the Dask table" for number in range(len(pieces))]
    if is_dask(executor):
        pieces = executor.compute(pieces)
        for title, piece in zip(titles, pieces, strict=True):
            if error := piece.exception():
                raise _failure(title, error) from error
    return join_parts(list(map(FramePart, titles, pieces, strict=True)), names, as_labels, Workers(executor))


def _converted(frame: pd.DataFrame) -> Cells:
    arrays = {str(key): unwrapped(values, str(key), as_labels=False) for key, values in frame.items()}
    return {
        name: values if _holds_arrays(values) else column_cells(values, name)
        for name, values in arrays.items()
    }


def _holds_arrays(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.ndim > 1


def _failure(title: str, error: BaseException) -> MisspecError:
    return DataError(f"In {title}: {first_line(error)}.")


@dataclass(frozen=True, eq=False)
class FramePart(Part):
    name: str
    source: Any
    """A future, a delayed value, or on a worker, the value itself."""

    stands_alone = True

    def examine(self, names: Sequence[str], as_labels: Collection[str], thorough: bool) -> Findings | None:
        columns, evidence = self._value(), {}
        for name in names:
            cells = cells_of(np.zeros(0)) if _holds_arrays(columns[name]) else columns[name]
            evidence[name] = evidence_of(Heading(name, name in as_labels, self.name), cells, thorough)
        n_rows = len(columns[names[0]])
        return Findings(evidence, (), n_rows) if n_rows else None

    def open(self, request: Request, memo: int) -> Contents:
        return Contents((0, memo))

    def read(self, request: Request, memo: Any, start: int, stop: int) -> Iterator[Columns]:
        columns = self._value()
        for at in range(start, stop, request.batch_rows):
            batch = {
                name: values[at : min(at + request.batch_rows, stop)] for name, values in columns.items()
            }
            for name, cells in batch.items():
                batch[name] = cells if _holds_arrays(cells) else request.decisions[name].reader.convert(cells)
            if any(values is None for values in batch.values()):
                raise changed(self.name)
            yield batch

    def head(self, stop: int) -> Self:
        client: Any = getattr(self.source, "client", None)
        if not is_dask(client) or client.status != "running":
            return self
        return replace(self, source=client.submit(_head, self.source, stop))

    def _value(self) -> Cells:
        source = self.source
        if isinstance(source, dict):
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


def _head(columns: Cells, stop: int) -> Cells:
    """A copy, since a slice of Arrow's cells is sent with all that it was cut from."""
    return {
        name: values[:stop] if _holds_arrays(values) else values.take(np.arange(stop))
        for name, values in columns.items()
    }
