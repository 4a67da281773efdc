"""From a sample of rows to a sample of groups, which is streamed if each group's rows come together."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block, join
from misspec.core.sample import Sample
from misspec.core.stream import Stream
from misspec.errors import LimitError
from misspec.models.hierarchical.groups import LEVELS
from misspec.models.hierarchical.levels import Levels

MOST_GATHERED_CELLS = 2**27
"""The most values of a stream that are read into memory, to bring scattered groups together."""


def gathered(rows: Sample, levels: Levels, groups: Callable[[Block], Block]) -> Sample:
    """`groups` takes rows that make up whole groups to a block of those."""
    if rows.is_streamed and (rows.fits_in_memory or levels.starts is None):
        _require_room(rows, str(levels.labels[0].name))
        rows = replace(rows, stream=rows.thinned(rows.n_rows).stream)
    if rows.is_streamed:
        assert levels.starts is not None
        starts, stream = levels.starts, rows.stream
        edges = np.append(starts, stream.cuts[-1])
        cuts = np.unique(edges[np.searchsorted(edges, stream.cuts)]).tolist()
        locate = functools.partial(_beginning_between, stream.locate, edges)
        rows = replace(rows, stream=Stream([0, *cuts[1:]], locate, (*stream.steps, _whole_groups)))
    return rows.subset(groups)


def _require_room(rows: Sample, name: str) -> None:
    width = sum(np.size(values[:1]) for values in rows.probe.columns.values())
    if rows.n_rows * width > MOST_GATHERED_CELLS:
        raise LimitError(
            f"The rows of each group of {name} are scattered through the data, and {rows.n_rows:,} rows are "
            f"too many to gather. Sort the data by {name}, so that they can be streamed, or read them into "
            "a table and fit that."
        )


def _beginning_between(locate: Callable[[int, int], Any], edges: Array, start: int, stop: int) -> Any:
    """The task that reads the groups which begin between two positions, wherever they end."""
    return locate(*edges[np.searchsorted(edges, [start, stop])].tolist())


def _whole_groups(blocks: Iterable[Block]) -> Iterator[Block]:
    """Each block's last group waits for the next, in which it may go on."""
    waiting: list[Block] = []
    for block in map(Block.sorted_by_row, blocks):
        codes = block.columns[LEVELS][:, 0]
        if start := int(np.argmax(codes == codes[-1])):
            yield join([*waiting, block.take(slice(start))])
            waiting = []
        waiting.append(block.take(slice(start, None)))
    if waiting:
        yield join(waiting)
