"""Join the parts of a table, which are files or partitions, into one stream of raw columns."""

import bisect
import functools
import graphlib
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from misspec.data.blocks import Block, join
from misspec.data.factors import places_in
from misspec.data.progress import progress
from misspec.data.streaming.stream import Stream
from misspec.data.table import Column, Columns, Notes
from misspec.data.threads import Outcome, stop_if_abandoned
from misspec.data.workers import Workers, run_tasks
from misspec.errors import DataError, listing

BATCH_CELLS = 2**21
FEWEST_TASK_ROWS = 2**15
MOST_TASK_ROWS = 2**20

Levels = Mapping[str, pd.CategoricalDtype]


@dataclass(frozen=True)
class Request:
    """The columns to read, and which of them are wanted as categories or ids, or as text."""

    names: tuple[str, ...]
    as_labels: frozenset[str]
    as_text: frozenset[str] = frozenset()

    @property
    def batch_rows(self) -> int:
        return int(np.clip(BATCH_CELLS // len(self.names), 2**12, 2**17))


@dataclass(frozen=True, eq=False)
class Contents:
    """What a first look at a part finds."""

    starts: Sequence[int] = (0,)
    """The rows at which reading can begin, and then the number of rows."""
    levels: Levels = field(default_factory=dict)
    notes: Notes = ()
    memo: Any = None
    """Whatever the part needs in order to be read again."""


class Part(ABC):
    name: str
    stands_alone = False
    """Whether it lives on one worker, and so must not share a task with other parts."""

    @abstractmethod
    def inspect(self, request: Request) -> Contents: ...

    @abstractmethod
    def read(self, request: Request, memo: Any, start: int, stop: int) -> Iterator[Columns]:
        """The rows from `start` up to `stop`, a batch at a time."""

    def head(self, stop: int) -> Self:
        """A part that is cheaper to send, if only the rows before `stop` will be read."""
        return self


@dataclass(frozen=True, eq=False)
class Span:
    """A task: consecutive rows, from one part or several."""

    request: Request
    first: int
    pieces: Sequence[tuple[Part, Any, int, int]]

    def __iter__(self) -> Iterator[Block]:
        position = self.first
        for part, memo, start, stop in self.pieces:
            end = position + stop - start
            for columns in part.read(self.request, memo, start, stop):
                stop_if_abandoned()
                rows = np.arange(position, position := position + len(columns[self.request.names[0]]))
                yield Block(columns, rows)
            if position != end:
                raise changed(part.name)


def changed(name: str) -> DataError:
    return DataError(f"{name} has changed since it was first read. Fit the model again.")


@dataclass(frozen=True, eq=False)
class Places:
    """Each part's name, and the position of its first row."""

    names: Sequence[str]
    offsets: Sequence[int]

    def of(self, position: int) -> tuple[str, int]:
        index = bisect.bisect_right(self.offsets, position) - 1
        return self.names[index], self.offsets[index]

    def run(self, function: Callable[..., Outcome], *arguments: Any) -> Outcome:
        """Rows are counted through all the parts, so an error that names one is told its part."""
        try:
            return function(*arguments)
        except DataError as error:
            if len(self.names) < 2 or not (row := re.search(r"data rows? ([0-9]+)", str(error))):
                raise
            name, offset = self.of(int(row[1]) - 1)
            raise DataError(f"{error} Row {row[1]} is row {int(row[1]) - offset} of {name}.") from error


@dataclass(frozen=True, eq=False)
class Joined:
    """The blocks' columns are `Column`s as they were read, with missing values."""

    stream: Stream
    levels: Levels
    notes: Notes
    workers: Workers
    places: Places

    def whole(self) -> tuple[Mapping[str, Any], Notes]:
        return join(self.stream.total(lambda block: [block], self.workers) or []).columns, self.notes


def join_parts(
    parts: Sequence[Part], names: Sequence[str], as_labels: Collection[str], workers: Workers
) -> Joined:
    """Look at every part, to learn its length and the levels of its labels."""
    request = Request(tuple(names), frozenset(as_labels))
    found, levels = _inspected(parts, request, workers)
    filled = [(part, contents) for part, contents in zip(parts, found, strict=True) if contents.starts[-1]]
    if not filled:
        raise DataError(f"There are no rows of data in {listing((part.name for part in parts), most=3)}.")
    if mixed := {
        name for name in request.as_labels & set(levels) if any(name not in c.levels for _, c in filled)
    }:
        # Ids such as 007 and A12 are all text, though some file may hold only the first kind.
        request = replace(request, as_text=frozenset(mixed))
        parts = [part for part, _ in filled]
        found, levels = _inspected(parts, request, workers)
        filled = list(zip(parts, found, strict=True))
    offsets = list(itertools.accumulate((contents.starts[-1] for _, contents in filled), initial=0))
    stream = Stream(_cuts(filled, offsets), functools.partial(_span, request, filled, offsets))
    places = Places([part.name for part, _ in filled], offsets)
    labelled = {name: next(part.name for part, c in filled if name in c.levels) for name in levels}
    harmonise = functools.partial(_with_levels, levels, labelled, places)
    notes = dict.fromkeys(note for contents in found for note in contents.notes)
    return Joined(stream.map(harmonise), levels, tuple(notes), workers, places)


def _inspected(parts: Sequence[Part], request: Request, workers: Workers) -> tuple[list[Contents], Levels]:
    orders: dict[str, _Order] = {}
    found = []
    looks = run_tasks(lambda part: part.inspect(request), parts, workers.current())
    for contents in progress(looks, len(parts), "Opening"):
        for name, dtype in contents.levels.items():
            orders.setdefault(name, _Order(name)).add(dtype)
        found.append(replace(contents, levels=dict.fromkeys(contents.levels, pd.CategoricalDtype())))
    return found, {name: order.dtype() for name, order in orders.items()}


class _Order:
    """The levels of a column over all parts: sorted, unless the parts list them in an order of their own."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.sorted_levels: pd.Index | None = None
        self.listed: list[pd.Index] = []
        self.is_ordered = False

    def add(self, dtype: pd.CategoricalDtype) -> None:
        levels = dtype.categories
        self.is_ordered |= bool(dtype.ordered)
        if dtype.ordered or not levels.is_monotonic_increasing:
            self.listed += [] if any(levels.equals(known) for known in self.listed) else [levels]
        elif len(levels):
            self.sorted_levels = levels if self.sorted_levels is None else self.sorted_levels.union(levels)

    def dtype(self) -> pd.CategoricalDtype:
        lists = self.listed + ([] if self.sorted_levels is None else [self.sorted_levels])
        every = functools.reduce(pd.Index.union, lists) if lists else pd.Index([])
        if (order := _only_order(self.listed, every)) is None and self.is_ordered:
            raise DataError(
                f"The parts of the data do not agree on the order of the levels of {self.name!r}. "
                "Give every part the same list of levels."
            )
        return pd.CategoricalDtype(every.sort_values() if order is None else order, self.is_ordered)


def _only_order(lists: Sequence[pd.Index], every: pd.Index) -> pd.Index | None:
    """The one order of `every` that agrees with all the lists, if there is exactly one."""
    steps = {pair for levels in lists for pair in itertools.pairwise(levels)}
    sorter: graphlib.TopologicalSorter[Any] = graphlib.TopologicalSorter()
    for earlier, later in steps:
        sorter.add(later, earlier)
    try:
        order = list(sorter.static_order()) if len(every) > 1 else list(every)
    except graphlib.CycleError:
        return None
    return pd.Index(order) if len(order) == len(every) and steps >= set(itertools.pairwise(order)) else None


def _cuts(parts: Sequence[tuple[Part, Contents]], offsets: Sequence[int]) -> list[int]:
    """Small files share a task, and large ones are divided where they can be."""
    least = np.clip(offsets[-1] // 32, FEWEST_TASK_ROWS, MOST_TASK_ROWS // 2)
    cuts = [0]
    for (part, contents), offset in zip(parts, offsets, strict=False):
        for start in contents.starts[1:]:
            if part.stands_alone or offset + start - cuts[-1] >= least:
                cuts.append(offset + start)
    return sorted({*cuts, offsets[-1]})


def _span(
    request: Request, parts: Sequence[tuple[Part, Contents]], offsets: Sequence[int], start: int, stop: int
) -> Span:
    pieces = []
    for index in range(
        bisect.bisect_right(offsets, start) - 1, min(bisect.bisect_left(offsets, stop), len(parts))
    ):
        (part, contents), offset = parts[index], offsets[index]
        end = min(stop, offsets[index + 1]) - offset
        needed = part.head(end) if end < contents.starts[-1] else part
        pieces.append((needed, contents.memo, max(start - offset, 0), end))
    return Span(request, start, pieces)


def _with_levels(levels: Levels, labelled: Mapping[str, str], places: Places, block: Block) -> Block:
    """Give every block the levels of the whole table. A part may have no value at all in a column."""
    columns: dict[str, Any] = dict(block.columns)
    for name, dtype in levels.items():
        if isinstance(columns[name], pd.Categorical):
            columns[name] = recoded(columns[name], dtype)
        elif pd.isna(columns[name]).all():
            columns[name] = pd.Categorical.from_codes(np.full(len(block), -1), dtype=dtype)
        else:
            place, _ = places.of(block.rows[0])
            raise DataError(
                f"Column {name!r} holds numbers in {place}, but labels in {labelled[name]}. Correct one of "
                f"them, or write C({name}) if its values are categories."
            )
    return replace(block, columns=columns)


def recoded(labels: pd.Categorical, dtype: pd.CategoricalDtype) -> Column:
    """The labels with other levels, looking up no more levels than there are rows."""
    if labels.dtype is dtype:
        return labels
    codes, levels = labels.codes, labels.categories
    if len(levels) > len(codes):
        codes, used = pd.factorize(codes)
        new = np.where(used < 0, -1, places_in(dtype.categories, levels.take(used)))
    else:
        new = np.append(places_in(dtype.categories, levels), -1)
    return pd.Categorical.from_codes(new[codes], dtype=dtype, validate=False)


def between(batches: Iterable[Columns], at: int, start: int, stop: int) -> Iterator[Columns]:
    """The rows from `start` up to `stop`, of batches that begin at row `at`."""
    for columns in batches:
        length = len(next(iter(columns.values())))
        if length and at + length > start:
            yield {name: values[max(start - at, 0) : stop - at] for name, values in columns.items()}
        if (at := at + length) >= stop:
            return
