"""A sample whose rows are read anew for each sum, from files or from Dask partitions."""

import functools
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, NoReturn, Self, cast

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block, join, source_key
from misspec.core.cluster_sizes import IdCounts
from misspec.core.executors import Workers, run_tasks
from misspec.core.progress import progress
from misspec.core.sample import Sample, Sum, add_up, without_rows
from misspec.errors import InferenceError

STRETCH = 2**14
"""Random draws that depend on a whole block are made for stretches of this many rows of the user's table."""
MOST_OPEN_CELLS = 2**22
"""How many numbers to hold, in one pass, for clusters whose rows are in several blocks."""
FEW_OPEN_CLUSTERS = 20
PROBE_ROWS = 128

Step = Callable[[Iterable[Any]], Iterable[Any]]


@dataclass(frozen=True, eq=False)
class Stream:
    """Blocks in the order of the user's table, for any range of its positions."""

    cuts: Sequence[int]
    """Where tasks begin, and then the length of the table."""
    locate: Callable[[int, int], Any]
    """Gives the task that reads from one position up to another."""
    steps: tuple[Step, ...] = ()
    """What turns a task into blocks. They run where the task does."""
    pool: Block | None = None
    """The rows with a `rank` below `pool_share`, held in memory as they were before the steps."""
    pool_share: float = 0.0

    def __getstate__(self) -> dict[str, Any]:
        """Steps are often local functions, which plain pickle cannot save."""
        import cloudpickle

        return vars(self) | {"steps": cloudpickle.dumps(self.steps)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, steps=pickle.loads(state["steps"]))

    def through(self, *steps: Step) -> Self:
        return replace(self, steps=(*self.steps, *steps))

    def map(self, function: Callable[[Any], Any]) -> Self:
        return self.through(functools.partial(map, function))

    def total(self, function: Callable[[Any], Sum], workers: Workers) -> Sum | None:
        """Add up `function` over the blocks, in order. It is None if there are none."""
        tasks = list(itertools.starmap(self.locate, itertools.pairwise(self.cuts)))
        of_task = functools.partial(_total, self.map(function).steps)
        totals = progress(run_tasks(of_task, tasks, workers.current(), without_rows), len(tasks), "Reading")
        return _total((), (total for total in totals if total is not None))


@dataclass(frozen=True, eq=False)
class Encoding:
    """The step from the user's columns to the arrays that a model reads."""

    encode: Callable[[Any, Array], Mapping[str, Array]]
    names: Sequence[str]
    kept: Sequence[str] = ()
    sources: Sequence[str] = ()

    def __call__(self, blocks: Iterable[Block]) -> Iterator[Block]:
        for block in blocks:
            given = block.columns
            arrays = self.encode({name: given[name] for name in self.names}, block.rows)
            others = {name: given[name] for name in self.kept} | {
                source_key(n): given[n] for n in self.sources
            }
            yield replace(block, columns={**others, **arrays}).sorted_by_cluster()


def read(steps: Sequence[Step], task: Any) -> Iterator[Any]:
    """The blocks of a task. No step ever sees an empty one."""
    for step in steps[:-1]:
        task = filter(len, step(task))
    return iter(steps[-1](task) if steps else task)


def _total(steps: Sequence[Step], task: Any) -> Any:
    with np.errstate(all="ignore"):
        values = read(steps, task)
        first = next(values, None)
        return None if first is None else add_up(itertools.chain([first], values))


def rank(positions: Array) -> Array:
    """A fixed number from 0 to 1 for each position. Those below any share are evenly spread."""
    return (positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) * 2.0**-64


@dataclass(frozen=True, eq=False)
class Census:
    """What is known of a streamed sample without reading it again."""

    n_rows: int
    nobs: int
    has_counts: bool
    cluster_sizes: Array | None = None
    n_spanning: int = 0
    """At most how many clusters have rows in more than one block."""


class _Absent:
    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        _not_in_memory()


def _not_in_memory(*_: object) -> NoReturn:
    raise InferenceError(
        "This needs all the rows in memory, but these data are streamed. Read them into a table, and fit "
        "that."
    )


@dataclass(frozen=True, eq=False)
class Streamed(Sample):
    """Each `total` is one pass over the data, and `map` only adds a step to later passes."""

    table: Block = field(default_factory=lambda: cast(Block, _Absent()), repr=False)
    stream: Stream = field(default_factory=lambda: Stream((0, 1), _not_in_memory), repr=False)
    counted: list[Census] = field(default_factory=list, repr=False)
    """The census once it has been taken, shared with the samples that have the same rows."""

    is_streamed: ClassVar[bool] = True

    @property
    def census(self) -> Census:
        if not self.counted:
            self.counted.append(self._count())
        return self.counted[0]

    def _count(self) -> Census:
        def count(block: Block) -> tuple[int, float, int, IdCounts]:
            nobs = len(block) if block.counts is None else block.counts.sum(axis=-1).mean()
            codes = block.rows[:0] if block.clusters is None else block.clusters[:, 0]
            return len(block), nobs, block.counts is not None, IdCounts.of([codes])

        if (total := self.stream.total(count, self.workers)) is None:
            return Census(0, 0, False)
        n_rows, nobs, with_counts, clusters = total
        (codes,), rows = clusters.merged()
        sizes = np.bincount(codes, rows).astype(np.int64) if len(codes) else None
        return Census(n_rows, round(nobs), bool(with_counts), sizes, clusters.runs - len(codes))

    @property
    def n_rows(self) -> int:
        return self.census.n_rows

    @property
    def has_counts(self) -> bool:
        return self.census.has_counts

    @property
    def nobs(self) -> int:
        return self.census.nobs

    @property
    def cluster_sizes(self) -> Array | None:
        return self.census.cluster_sizes

    def total(self, function: Callable[[Block], Sum], block_rows: int) -> Sum:
        total = self.stream.through(in_blocks_of(block_rows)).total(function, self.workers)
        if total is None:
            raise InferenceError("No rows are left. Check the columns that choose them.")
        return total

    def map(self, function: Callable[[Block], Block]) -> Self:
        return replace(self, stream=self.stream.map(function), counted=self.census_after(function))

    def census_after(self, function: Callable[[Block], Block]) -> list[Census]:
        """A few rows show whether `function` leaves the rows, counts and clusters as they are."""
        if (before := self._probe) is None:
            return []
        after = function(before)
        same = all(getattr(after, name) is getattr(before, name) for name in ("rows", "counts", "clusters"))
        return self.counted if same else []

    @functools.cached_property
    def _probe(self) -> Block | None:
        if self.stream.pool is None:
            return None
        return next(read((*self.stream.steps, iter), [self.stream.pool.take(slice(PROBE_ROWS))]), None)

    def with_sources(self, names: Sequence[str]) -> Self:
        """The sample with these columns of the user's table in its blocks too, each by its `source_key`."""
        steps = (replace(s, sources=names) if isinstance(s, Encoding) else s for s in self.stream.steps)
        return replace(self, stream=replace(self.stream, steps=tuple(steps)))

    def edit(self, function: Callable[[Block], None], block_rows: int) -> Self:
        def edited(block: Block) -> Block:
            function(block)
            return block

        return replace(self, stream=self.stream.map(edited))

    def redrawn(self, draw: Callable[[Block], Block], aligned: bool = False) -> Self:
        """A batch of data sets of this sample's size. If `aligned`, `draw` is given whole stretches."""
        stream = self.stream
        if aligned:
            cuts = {min(-(-cut // STRETCH) * STRETCH, stream.cuts[-1]) for cut in stream.cuts}
            stream = replace(stream, cuts=sorted(cuts))
        stream = stream.through(_whole_stretches if aligned else in_blocks_of(STRETCH // 4)).map(draw)
        return replace(self, stream=replace(stream, pool_share=0.0), counted=[self.census])

    def thinned(self, size: int) -> Sample:
        """The rows of lowest `rank`, which do not depend on how the data are divided."""
        share, pool_share = min(size / self.n_rows, 1.0), self.stream.pool_share
        if self.stream.pool is not None and pool_share >= (share / 2 if share < 1 else 1):
            blocks = list(
                read((*self.stream.steps, iter), filter(len, [_ranked_below(share)(self.stream.pool)]))
            )
        else:
            blocks = self.stream.map(_ranked_below(share)).total(lambda block: [block], self.workers) or []
        if not blocks:
            return self.thinned(4 * size)
        table = join(blocks).sorted_by_row().sorted_by_cluster()
        return Sample(**description(self, table=table, workers=Workers()))

    def by_whole_clusters(self, cells: Callable[[Block], int]) -> list[Sample]:
        sizes, n_open = self.cluster_sizes, min(self.census.n_spanning + self.n_rows // STRETCH, self.n_units)
        if sizes is None or n_open < FEW_OPEN_CLUSTERS:
            return [self]
        count = min(
            -(-n_open * cells(self._probe or self.thinned(PROBE_ROWS).table) // MOST_OPEN_CELLS), n_open
        )
        share_of = (np.cumsum(sizes > 0) % count).astype(np.min_scalar_type(count))

        def share(which: int) -> Sample:
            def own_rows(block: Block) -> Block:
                assert block.clusters is not None
                return block.take(np.flatnonzero(share_of[block.clusters[:, 0]] == which))

            return replace(self, stream=self.stream.map(own_rows), counted=[])

        return [self] if count == 1 else [share(which) for which in range(count)]


def description(sample: Sample, **changes: Any) -> dict[str, Any]:
    """All that a sample says about its rows."""
    return {
        each.name: getattr(sample, each.name) for each in fields(Sample) if each.name != "table"
    } | changes


def census_of(sample: Sample) -> list[Census]:
    if isinstance(sample, Streamed):
        return sample.counted
    return [Census(sample.n_rows, sample.nobs, sample.has_counts, sample.cluster_sizes)]


def outline(sample: Sample) -> Sample:
    """The sample's description and size, with no rows."""
    if isinstance(sample, Streamed) and sample.stream.locate is _not_in_memory:
        return sample
    described = description(sample.with_sampling(cluster_labels=None), index=None)
    return Streamed(**described, counted=census_of(sample))


def in_blocks_of(most: int) -> Step:
    return lambda blocks: (piece for block in blocks for piece in block.split(most))


def _whole_stretches(blocks: Iterable[Block]) -> Iterator[Block]:
    pieces = (piece for block in blocks for piece in block.stretches(STRETCH))
    for _, stretch in itertools.groupby(pieces, lambda piece: piece.rows[0] // STRETCH):
        yield join(list(stretch))


def _ranked_below(share: float) -> Callable[[Any], Any]:
    return lambda block: block.take(np.flatnonzero(rank(block.rows) < share))
