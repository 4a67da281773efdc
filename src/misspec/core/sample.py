"""The observations of one fit. Procedures reach them through `total`, and never ask how they are stored."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block, join, source_key
from misspec.core.cluster_sizes import IdCounts
from misspec.core.executors import Workers
from misspec.core.pairing import Combine, different_rows, paired
from misspec.core.sampling import Sampling
from misspec.core.stream import STRETCH, Stream, ranked_below, read
from misspec.core.threads import in_parallel
from misspec.errors import InferenceError, MisspecError

GROUP_CODE = "(code)"
"""Where the observations are groups, the block column of their codes."""
MOST_OPEN_CELLS = 2**22
"""How many numbers to hold, in one pass, for clusters whose rows are in several blocks."""
FEW_OPEN_CLUSTERS = 20
"""Fewer such clusters are held whatever their size."""
PROBE_ROWS = 128
"""How many rows a function is tried on, to see what it changes or how much it returns."""
MOST_HELD_ROWS = 20_000
"""A stream of no more rows may be read into memory."""
WIDE_BATCHES_FROM = 2**19
"""With more rows, reading a stream once for each narrow batch would cost more than the refits."""
DRAWN_ROWS = 2**12
"""For how many rows of a stream a batch's draws are made at a time."""
READING_COST = 200
"""Reading and encoding one value takes about as long as so many of the multiplications in a Hessian."""


@dataclass(frozen=True, eq=False)
class Census:
    """What is known of a sample without reading it again."""

    n_rows: int
    nobs: int
    has_counts: bool
    cluster_sizes: Array | None = None
    n_spanning: int = 0
    """At most how many clusters have rows in more than one block."""


@dataclass(frozen=True, eq=False)
class Encoding:
    """The step from the user's columns, each under its `source_key`, to the arrays that a model reads."""

    encode: Callable[[Any, Array], Mapping[str, Array]]
    names: Sequence[str]
    retained: Sequence[str] = ()
    """Those of the user's columns that stay in the blocks."""

    def __call__(self, blocks: Iterable[Block]) -> Iterator[Block]:
        spent = {source_key(name) for name in self.names if name not in self.retained}
        for block in blocks:
            arrays = self.encode(block.sources(self.names), block.rows)
            others = {key: values for key, values in block.columns.items() if key not in spent}
            yield replace(block, columns={**others, **arrays}).sorted_by_cluster()


@dataclass(frozen=True, eq=False)
class Sample:
    stream: Stream = field(repr=False)
    sampling: Sampling = field(default_factory=Sampling)
    index: pd.Index | None = None
    """The labels of the user's rows, where the data had any."""
    workers: Workers = field(default_factory=Workers)
    counted: list[Census] = field(default_factory=list, repr=False)
    """The census once it has been taken, shared with the samples that have the same rows."""

    @property
    def census(self) -> Census:
        if not self.counted:
            self.counted.append(_census(self.stream, self.workers))
        return self.counted[0]

    @property
    def n_rows(self) -> int:
        return self.census.n_rows

    @property
    def has_counts(self) -> bool:
        return self.census.has_counts

    @property
    def nobs(self) -> int:
        """The number of observations, counting each repeat of a row."""
        return self.census.nobs

    @property
    def cluster_sizes(self) -> Array | None:
        """The number of rows with each cluster code."""
        return self.census.cluster_sizes

    @property
    def n_units(self) -> int:
        """The number of independent units: clusters if there are any, else observations."""
        return self.nobs if self.cluster_sizes is None else int(np.count_nonzero(self.cluster_sizes))

    def labels_of_groups(self, rows: Array) -> pd.Index:
        """Where the observations are groups, the ids of those that begin at these positions."""
        found = self.total(lambda block: ([block.rows], [block.columns[GROUP_CODE]]), STRETCH)
        starts, codes = map(np.concatenate, found)
        return pd.Index(self.sampling.group_labels[codes[pd.Index(starts).get_indexer(rows)]])

    def total[Sum](self, function: Callable[[Block], Sum | None], block_rows: int) -> Sum:
        """`add_up` a function over blocks of at most `block_rows` rows, in order. None adds nothing."""
        total: Sum | None = self.stream.total(function, self.workers, block_rows, _without_rows)
        if total is None:
            raise InferenceError("No rows are left. Check the columns that choose them.")
        return total

    def on(self, executor: Any) -> Self:
        """The sample with its work run on a Dask client or other executor. None changes nothing."""
        return self if executor is None else replace(self, workers=Workers(executor))

    def with_sampling(self, **changes: Any) -> Self:
        return replace(self, sampling=replace(self.sampling, **changes))

    def map(self, function: Callable[[Block], Block]) -> Self:
        """The sample with `function` applied to its rows. It is counted again if that changes them."""
        stream, counted = self.stream.map(function), []
        if (before := self._probe) is not None:
            after = function(before) if stream.kept is None else stream.kept
            if all(getattr(after, name) is getattr(before, name) for name in ("rows", "counts", "clusters")):
                counted = self.counted
        return replace(self, stream=stream, counted=counted)

    @functools.cached_property
    def _probe(self) -> Block | None:
        """Some of the rows, if any can be had without a pass."""
        if self.stream.pool is None:
            return self.stream.kept
        return next(read(self.stream.steps, [self.stream.pool.take(slice(PROBE_ROWS))]), None)

    @property
    def probe(self) -> Block:
        """Some of the rows, to show what all are like."""
        return self._probe or self.thinned(PROBE_ROWS).table

    def subset(self, choose: Callable[[Block], Block]) -> Self:
        """The rows that `choose` keeps, with their weights scaled to mean 1 again."""
        chosen = self.map(choose)
        if self.sampling.weights is None:
            return chosen
        mean = chosen.total(lambda block: np.sum(np.asarray(block.multiplier)), 2**16) / chosen.nobs
        rescaled = chosen.map(lambda block: replace(block, weights=block.weights / mean))
        return rescaled.with_sampling(weight_scale=self.sampling.weight_scale * mean)

    def clustered_by(self, way: int) -> Self:
        """Of two-way clusters, only the first (0), the second (1) or their intersection (2)."""

        def regroup(block: Block) -> Block:
            assert block.clusters is not None
            return replace(block, clusters=block.clusters[:, way : way + 1]).sorted_by_cluster()

        name = (*self.sampling.clusters, " and ".join(self.sampling.clusters))[way]
        labels = None if way else self.sampling.cluster_labels
        return self.map(regroup).with_sampling(clusters=(name,), cluster_labels=labels)

    def beside(self, other: Sample, combine: Combine) -> Self:
        """The sample of `combine(own, others)` for blocks of the same rows, which both samples must have."""
        if self.n_rows != other.n_rows:
            raise different_rows()
        workers = other.workers if other.is_streamed and not self.is_streamed else self.workers
        return replace(self, stream=paired(self.stream, other.stream, combine), workers=workers)

    def redrawn(self, draw: Callable[[Block], Block], aligned: bool = False) -> Self:
        """A batch of data sets of this sample's size. If `aligned`, `draw` is given whole stretches."""
        stream = self.stream.in_stretches() if aligned else self.stream.in_blocks_of(DRAWN_ROWS)
        return replace(self, stream=replace(stream.map(draw), pool_share=0.0), counted=[self.census])

    # What depends on whether the rows are kept

    @property
    def is_streamed(self) -> bool:
        """Only the layers that hold and read data ask this."""
        return self.stream.kept is None

    @property
    def table(self) -> Block:
        """All the rows as one block. A `thinned` sample always has it."""
        return _not_in_memory() if self.stream.kept is None else self.stream.kept

    def require_table(self, error: MisspecError) -> None:
        """Raise `error` unless functions of the rows can be given all of them at once."""
        if self.is_streamed:
            raise error

    @property
    def fits_in_memory(self) -> bool:
        return not self.is_streamed or self.n_rows <= MOST_HELD_ROWS

    def held(self) -> Sample:
        """The same rows, in memory if they fit, for work that takes many passes."""
        return self.thinned(self.n_rows) if self.fits_in_memory else self

    def reading_cost(self, n_columns: int) -> int:
        """What a pass costs before its arithmetic begins, in multiplications."""
        return READING_COST * self.n_rows * n_columns if self.is_streamed else 0

    @property
    def batch_rows(self) -> int:
        """The rows to allow for in choosing the width of a batch of data sets."""
        return DRAWN_ROWS if self.is_streamed and self.n_rows > WIDE_BATCHES_FROM else self.n_rows

    def split_by(self, column: str, count: int) -> list[Self]:
        """The rows with each code in a column. A table is sorted once, and a stream in each pass."""

        def own_rows(code: int, block: Block) -> Block:
            return block.take(np.flatnonzero(block.columns[column] == code))

        if self.is_streamed:
            return [self.subset(functools.partial(own_rows, code)) for code in range(count)]
        codes = self.table.columns[column]
        rows = np.split(np.argsort(codes, kind="stable"), np.bincount(codes, minlength=count).cumsum()[:-1])
        return [self.subset(functools.partial(Block.take, rows=own)) for own in rows]

    def while_readable(self, compute: Callable[[], object]) -> None:
        """Call `compute`, which caches results, now if the files or workers could be gone later."""
        if self.is_streamed:
            compute()

    def edit(self, function: Callable[[Block], None], block_rows: int) -> Self:
        """Like `map`, for a function that overwrites a block's arrays and so needs no second copy."""

        def edited(block: Block) -> Block:
            function(block)
            return block

        if self.is_streamed:
            return replace(self, stream=self.stream.map(edited))
        list(in_parallel(function, self.table.split(block_rows)))
        return self

    def with_sources(self, names: Sequence[str], read_again: Callable[[], Mapping[str, Any]]) -> Self:
        """The sample with these columns of the user's table in its blocks too, each by its `source_key`.

        A stream reads them in each pass. Kept blocks have let them go, and get them from `read_again`.
        """
        if self.is_streamed:
            steps = (
                replace(step, retained=(*step.retained, *names)) if isinstance(step, Encoding) else step
                for step in self.stream.steps
            )
            return replace(self, stream=replace(self.stream, steps=tuple(steps)))
        sources = {source_key(name): values[self.table.rows] for name, values in read_again().items()}
        return self.map(lambda block: replace(block, columns={**block.columns, **sources}))

    def thinned(self, size: int) -> Sample:
        """About `size` rows from all over the sample, in memory, and always the same ones."""
        if self.is_streamed:
            table = self._lowest_ranked(size)
        elif self.n_rows <= size:
            return self
        else:
            # A fixed stride could fall in step with the design.
            jitter = np.random.default_rng(0).random(size)
            rows = ((np.arange(size) + jitter) * (self.n_rows / size)).astype(int)
            table = self.table.take(rows[np.diff(rows, prepend=-1) > 0])
        return Sample(Stream.of(table), self.sampling, self.index)

    def _lowest_ranked(self, size: int) -> Block:
        """These rows do not depend on how the data are divided."""
        stream, share = self.stream, min(size / self.n_rows, 1.0)
        choose = functools.partial(ranked_below, share)
        if stream.pool is not None and stream.pool_share >= (share / 2 if share < 1 else 1):
            blocks = list(read(stream.steps, filter(len, [choose(stream.pool)])))
        else:
            blocks = stream.map(choose).total(lambda block: [block], self.workers, lighten=_without_rows)
        return join(blocks).sorted_by_row().sorted_by_cluster() if blocks else self._lowest_ranked(4 * size)

    def by_whole_clusters(self, cells: Callable[[Block], int]) -> list[Sample]:
        """Shares of the clusters, few enough in each that those in several blocks can be held in memory.

        `cells(block)` is how many numbers are to be held for one cluster.
        """
        n_open = min(self.census.n_spanning + self.n_rows // STRETCH, self.n_units)
        if not self.is_streamed or self.cluster_sizes is None or n_open < FEW_OPEN_CLUSTERS:
            return [self]
        open_cells = n_open * cells(self.probe)
        count = min(-(-open_cells // MOST_OPEN_CELLS), n_open)
        share_of = (np.cumsum(self.cluster_sizes > 0) % count).astype(np.min_scalar_type(count))

        def own_rows(share: int, block: Block) -> Block:
            assert block.clusters is not None
            return block.take(np.flatnonzero(share_of[block.clusters[:, 0]] == share))

        return [self] if count == 1 else [self.map(functools.partial(own_rows, i)) for i in range(count)]


def _census(stream: Stream, workers: Workers) -> Census:
    def count(block: Block) -> tuple[int, float, bool, IdCounts | None]:
        nobs = len(block) if block.counts is None else block.counts.sum(axis=-1).mean()
        clusters = None if block.clusters is None else IdCounts.of([block.clusters[:, 0]])
        return len(block), nobs, block.counts is not None, clusters

    if (total := stream.total(count, workers, lighten=_without_rows)) is None:
        return Census(0, 0, False)
    n_rows, nobs, has_counts, clusters = total
    if clusters is None:
        return Census(n_rows, round(nobs), bool(has_counts))
    (codes,), rows = clusters.merged()
    sizes = np.bincount(codes, rows).astype(np.int64)
    return Census(n_rows, round(nobs), bool(has_counts), sizes, clusters.runs - len(codes))


def _not_in_memory(*_: object) -> NoReturn:
    raise InferenceError(
        "This needs all the rows in memory, but these data are streamed. Read them into a table, and fit "
        "that."
    )


def _without_rows(value: Any) -> Any:
    """A function of blocks often holds its whole sample, of which only the size must travel with a task."""
    if not isinstance(value, Sample) or value.stream.locate is _not_in_memory:
        return value
    if not value.is_streamed and value.workers.executor is None:
        return value
    counted = value.counted if value.is_streamed else [value.census]
    sampling = replace(value.sampling, cluster_labels=None)
    return Sample(Stream((0, 1), _not_in_memory), sampling, counted=counted)
