"""Blocks of rows, and the reducer that adds any function over them.

Files and Dask partitions are read anew in each pass. A table in memory is a stream of one part, which is
kept: it goes through each step at once, and only once.
"""

import functools
import itertools
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import cloudpickle
import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block, join
from misspec.core.executors import Workers, capacity, run_tasks
from misspec.core.progress import progress

Step = Callable[[Iterable[Any]], Iterable[Any]]

STRETCH = 2**14
"""Random draws that depend on a whole block are made for stretches of this many rows of the user's table."""
BLOCKS_PER_TASK = 2
"""How many kept blocks a thread takes at a time."""
FEW_BLOCKS, LONG_BLOCK = 7, 8192
"""Long blocks mean cheap rows, and so few of them are done before threads would get going."""


@dataclass(frozen=True, eq=False)
class Stream:
    cuts: Sequence[int]
    """The positions in the user's table where tasks begin, and then its length."""
    locate: Callable[[int, int], Any]
    """Gives the task that reads from one position up to another."""
    steps: tuple[Step, ...] = ()
    """What turns a task into blocks. They run where the task does."""
    kept: Block | None = None
    """The one part of a table in memory."""
    pool: Block | None = None
    """The rows with a `rank` below `pool_share`, held in memory as they were before the steps."""
    pool_share: float = 0.0

    @classmethod
    def of(cls, block: Block) -> Self:
        return cls((0, sys.maxsize), functools.partial(_rows_between, block), kept=block)

    def __getstate__(self) -> dict[str, Any]:
        """Steps are often local functions, which plain pickle cannot save."""
        return vars(self) | {"steps": cloudpickle.dumps(self.steps)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, steps=pickle.loads(state["steps"]))

    def through(self, step: Step) -> Self:
        if self.kept is not None:
            return self.of(join(list(step([self.kept]))))
        return replace(self, steps=(*self.steps, step))

    def map(self, function: Callable[[Any], Any]) -> Self:
        return self.through(functools.partial(map, function))

    def in_blocks_of(self, most: int) -> Self:
        """Later steps are given at most so many rows at a time. A kept part stays whole."""
        return self if self.kept is not None else self.through(functools.partial(_split, most))

    def in_stretches(self) -> Self:
        """Later steps are given whole stretches, and so the same rows together however they are stored."""
        if self.kept is not None:
            return self
        cuts = {min(-(-cut // STRETCH) * STRETCH, self.cuts[-1]) for cut in self.cuts}
        return replace(self, cuts=sorted(cuts)).through(_whole_stretches)

    def total(
        self,
        function: Callable[[Any], Any],
        workers: Workers,
        block_rows: int = sys.maxsize,
        lighten: Callable[[Any], Any] | None = None,
    ) -> Any:
        """Add up `function` over the blocks, in order. `lighten` is as in `run_tasks`."""
        of_task = functools.partial(_total, self.in_blocks_of(block_rows).steps, function)
        if self.kept is not None and len(self.kept) <= block_rows:
            return of_task([self.kept])
        if self.kept is not None:
            return add_up(run_tasks(of_task, *_shared_out(self.kept, block_rows, workers), lighten))
        tasks = list(itertools.starmap(self.locate, itertools.pairwise(self.cuts)))
        return add_up(progress(run_tasks(of_task, tasks, workers.current(), lighten), len(tasks), "Reading"))


def read(steps: Sequence[Step], task: Any) -> Iterator[Any]:
    """The blocks of a task. Those that a step leaves empty go no further."""
    for step in steps:
        task = filter(len, step(task))
    return iter(task)


def add_up[Sum](values: Iterable[Sum]) -> Sum:
    """Tuples are added entry by entry, and lists are joined. None is the sum of nothing.

    Overflow shows as a non-finite sum, which callers handle, not as a warning.
    """
    nothing: Any = None
    with np.errstate(all="ignore"):
        return functools.reduce(_add, values, nothing)


def rank(positions: Array) -> Array:
    """A fixed number from 0 to 1 for each position. Those below any share are evenly spread."""
    return (positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) * 2.0**-64


def ranked_below(share: float, block: Block) -> Block:
    return block.take(np.flatnonzero(rank(block.rows) < share))


def _add(left: Any, right: Any) -> Any:
    if left is None or right is None:
        return right if left is None else left
    if isinstance(left, tuple):
        return tuple(map(_add, left, right, strict=True))
    return left + right


def _total[Sum](steps: Sequence[Step], function: Callable[[Any], Sum], task: Any) -> Sum:
    return add_up(map(function, read(steps, task)))


def _shared_out(kept: Block, block_rows: int, workers: Workers) -> tuple[list[list[Block]], Any]:
    """The tasks of a pass over a kept part, and the executor to run them on."""
    blocks = kept.split(block_rows)
    if (executor := workers.current()) is not None:
        each = -(-len(blocks) // (2 * capacity(executor)))
    else:
        each = FEW_BLOCKS if len(blocks) <= FEW_BLOCKS and block_rows >= LONG_BLOCK else BLOCKS_PER_TASK
    return [blocks[i : i + each] for i in range(0, len(blocks), each)], executor


def _rows_between(block: Block, start: int, stop: int) -> list[Block]:
    """The block must be in the order of the user's table."""
    return [block.take(slice(*np.searchsorted(block.rows, [start, stop])))]


def _split(most: int, blocks: Iterable[Block]) -> Iterator[Block]:
    return (piece for block in blocks for piece in block.split(most))


def _whole_stretches(blocks: Iterable[Block]) -> Iterator[Block]:
    pieces = (piece for block in blocks for piece in block.stretches(STRETCH))
    for _, stretch in itertools.groupby(pieces, lambda piece: piece.rows[0] // STRETCH):
        yield join(list(stretch))
