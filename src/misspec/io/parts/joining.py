"""Join the parts of a table, which are files or partitions, into one stream of raw columns."""

import bisect
import functools
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from misspec.core.blocks import Block, join
from misspec.core.executors import Workers, run_tasks
from misspec.core.progress import progress
from misspec.core.stream import Stream
from misspec.core.threads import stop_if_abandoned
from misspec.errors import DataError, listing
from misspec.io.columns.decision import Decision, Evidence
from misspec.io.table import Columns, Notes

BATCH_CELLS = 2**21
"""About how many values are converted at a time."""
FEWEST_TASK_ROWS = 2**15
"""Smaller files share a task."""
MOST_TASK_ROWS = 2**20
"""Larger files are divided, where they can be."""


@dataclass(frozen=True, eq=False)
class Findings:
    """What a first look at a part finds."""

    evidence: Mapping[str, Evidence]
    notes: Sequence[str]
    memo: Any
    """Whatever the part needs in order to be opened."""


@dataclass(frozen=True, eq=False)
class Request:
    """The columns to read, and how."""

    decisions: Mapping[str, Decision]

    @property
    def batch_rows(self) -> int:
        return int(np.clip(BATCH_CELLS // len(self.decisions), 2**12, 2**17))


@dataclass(frozen=True, eq=False)
class Contents:
    starts: Sequence[int]
    """The rows at which reading can begin, and then the number of rows."""
    memo: Any = None
    """Whatever the part needs in order to be read."""


class Part(ABC):
    name: str
    stands_alone = False
    """Whether it lives on one worker, and so must not share a task with other parts."""

    @abstractmethod
    def examine(self, names: Sequence[str], as_labels: Collection[str], thorough: bool) -> Findings | None:
        """None if the part has no rows."""

    @abstractmethod
    def open(self, request: Request, memo: Any) -> Contents: ...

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
                rows = np.arange(position, position := position + len(next(iter(columns.values()))))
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

    def run[Outcome](self, function: Callable[..., Outcome], *arguments: Any) -> Outcome:
        """Rows are counted through all the parts, so an error that names one is told its part."""
        try:
            return function(*arguments)
        except DataError as error:
            if len(self.names) < 2 or not (row := re.search(r"data rows? ([0-9]+)", str(error))):
                raise
            index = bisect.bisect_right(self.offsets, int(row[1]) - 1) - 1
            name, offset = self.names[index], self.offsets[index]
            raise DataError(f"{error} Row {row[1]} is row {int(row[1]) - offset} of {name}.") from error


@dataclass(frozen=True, eq=False)
class Joined:
    """The blocks' columns are as `Table.read_masked` gives them, with missing values."""

    stream: Stream
    notes: Notes
    workers: Workers
    places: Places

    def whole(self) -> tuple[Mapping[str, Any], Notes]:
        return join(self.stream.total(lambda block: [block], self.workers) or []).columns, self.notes


def join_parts(
    parts: Sequence[Part], names: Sequence[str], as_labels: Collection[str], workers: Workers
) -> Joined:
    """Decide each column once, from the evidence of all the parts, and then learn their lengths."""
    evidence, memos, notes = _examined(parts, names, frozenset(as_labels), False, workers)
    if not memos:
        raise DataError(f"There are no rows of data in {listing((part.name for part in parts), most=3)}.")
    if unsettled := [name for name in names if not evidence[name].is_enough]:
        # Such as ids that are whole numbers in one file, and 007 and A12 in another.
        evidence |= _examined(list(memos), unsettled, frozenset(as_labels), True, workers)[0]
    request = Request({name: evidence[name].decision() for name in names})
    opened = run_tasks(lambda task: task[0].open(request, task[1]), list(memos.items()), workers.current())
    filled = list(zip(memos, progress(opened, len(memos), "Reading"), strict=True))

    offsets = list(itertools.accumulate((contents.starts[-1] for _, contents in filled), initial=0))
    stream = Stream(_cuts(filled, offsets), functools.partial(_span, request, filled, offsets))
    notes += [note for decision in request.decisions.values() for note in decision.notes]
    places = Places([part.name for part in memos], offsets)
    return Joined(stream, tuple(dict.fromkeys(notes)), workers, places)


def _examined(
    parts: Sequence[Part], names: Sequence[str], as_labels: Collection[str], thorough: bool, workers: Workers
) -> tuple[dict[str, Evidence], dict[Part, Any], list[str]]:
    """The evidence of all the parts together, the memo of each that has rows, and their notes."""
    evidence: dict[str, Evidence] = {}
    memos, notes = {}, list[str]()
    looks = run_tasks(lambda part: part.examine(names, as_labels, thorough), parts, workers.current())
    for part, found in zip(parts, progress(looks, len(parts), "Opening"), strict=True):
        if found is None:
            continue
        memos[part] = found.memo
        notes += found.notes
        for name, own in found.evidence.items():
            if evidence.setdefault(name, own) is not own:
                evidence[name].merge(own)
    return evidence, memos, notes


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


def between(batches: Iterable[Columns], at: int, start: int, stop: int) -> Iterator[Columns]:
    """The rows from `start` up to `stop`, of batches that begin at row `at`."""
    for columns in batches:
        length = len(next(iter(columns.values())))
        if length and at + length > start:
            yield {name: values[max(start - at, 0) : stop - at] for name, values in columns.items()}
        if (at := at + length) >= stop:
            return
