"""The observations of one fit, and the reducer that sums any function over their blocks."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.executors import Workers, capacity, run_tasks
from misspec.core.sampling import Sampling
from misspec.core.threads import in_parallel
from misspec.errors import InferenceError

Sum = TypeVar("Sum")

BLOCKS_PER_TASK = 2
FEW_BLOCKS, LONG_BLOCK = 7, 8192
"""Long blocks mean cheap rows, and so few of them are done before threads would get going."""


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows held in memory. Procedures reach them through `total`, so they never depend on that."""

    table: Block
    """All the rows as one block."""
    sampling: Sampling = field(default_factory=Sampling)
    index: pd.Index | None = None
    """The labels of the user's rows, where the data had any."""
    workers: Workers = field(default_factory=Workers)

    is_streamed: ClassVar[bool] = False
    """Whether the rows are read anew for each `total`. Resamples then have Poisson weights."""

    @property
    def n_rows(self) -> int:
        return len(self.table)

    @property
    def has_counts(self) -> bool:
        return self.table.counts is not None

    @functools.cached_property
    def nobs(self) -> int:
        """The number of observations, counting each repeat of a row."""
        return self.n_rows if self.table.counts is None else round(self.table.counts.sum(axis=-1).mean())

    @functools.cached_property
    def cluster_sizes(self) -> Array | None:
        """The number of rows with each cluster code."""
        return None if self.table.clusters is None else np.bincount(self.table.clusters[:, 0])

    @property
    def n_units(self) -> int:
        """The number of independent units: clusters if there are any, else observations."""
        return self.nobs if self.cluster_sizes is None else int(np.count_nonzero(self.cluster_sizes))

    def total(self, function: Callable[[Block], Sum], block_rows: int) -> Sum:
        """Add up `function` over blocks of at most `block_rows` rows, in a fixed order.

        Tuples are added entry by entry, and lists are joined.
        """
        blocks = self.table.split(block_rows)
        executor = self.workers.current() if len(blocks) > 1 else None
        if executor is not None:
            each = -(-len(blocks) // (2 * capacity(executor)))
        else:
            each = FEW_BLOCKS if len(blocks) <= FEW_BLOCKS and block_rows >= LONG_BLOCK else BLOCKS_PER_TASK
        tasks = [blocks[i : i + each] for i in range(0, len(blocks), each)]
        return add_up(run_tasks(functools.partial(total_of, function), tasks, executor, without_rows))

    def on(self, executor: Any) -> Self:
        """The sample with its work run on a Dask client or other executor. None changes nothing."""
        return self if executor is None else replace(self, workers=Workers(executor))

    def map(self, function: Callable[[Block], Block]) -> Self:
        """The sample with `function` applied to its rows."""
        return replace(self, table=function(self.table))

    def subset(self, choose: Callable[[Block], Block]) -> Self:
        """The rows that `choose` keeps, with their weights scaled to mean 1 again."""
        chosen = self.map(choose)
        if self.sampling.weights is None:
            return chosen
        mean = chosen.total(lambda block: np.sum(np.asarray(block.multiplier)), 2**16) / chosen.nobs
        rescaled = chosen.map(lambda block: replace(block, weights=block.weights / mean))
        return rescaled.with_sampling(weight_scale=self.sampling.weight_scale * mean)

    def edit(self, function: Callable[[Block], None], block_rows: int) -> Self:
        """Like `map`, for a function that overwrites a block's arrays and so needs no second copy."""
        for _ in in_parallel(function, self.table.split(block_rows)):
            pass
        return self

    def thinned(self, size: int) -> "Sample":
        """About `size` rows from all over the sample, always the same ones."""
        if self.n_rows <= size:
            return self
        stride = self.n_rows / size
        jitter = np.random.default_rng(0).random(size)  # a fixed stride could fall in step with the design
        rows = ((np.arange(size) + jitter) * stride).astype(int)
        return replace(self, table=self.table.take(rows[np.diff(rows, prepend=-1) > 0]), workers=Workers())

    def clustered_by(self, way: int) -> Self:
        """Of two-way clusters, only the first (0), the second (1) or their intersection (2)."""

        def regroup(block: Block) -> Block:
            assert block.clusters is not None
            return replace(block, clusters=block.clusters[:, way : way + 1]).sorted_by_cluster()

        name = (*self.sampling.clusters, " and ".join(self.sampling.clusters))[way]
        labels = None if way else self.sampling.cluster_labels
        return self.map(regroup).with_sampling(clusters=(name,), cluster_labels=labels)

    def with_sampling(self, **changes: Any) -> Self:
        return replace(self, sampling=replace(self.sampling, **changes))

    def beside(self, other: "Sample", combine: Callable[[Block, Block], Block]) -> "Sample":
        """The sample of `combine(own, others)` for blocks of the same rows, which both samples must have."""
        if self.is_streamed or other.is_streamed:
            from misspec.core.pairing import paired

            return paired(self, other, combine)
        return self.map(lambda block: combine(block, matched(other.table, block.rows)))

    def by_whole_clusters(self, cells: Callable[[Block], int]) -> "list[Sample]":
        """Shares of the clusters, few enough in each that those in several blocks can be held in memory.

        `cells(block)` is how many numbers are to be held for one cluster.
        """
        return [self]


def matched(block: Block, rows: Array) -> Block:
    """The block with its rows in the order of `rows`."""
    if np.array_equal(block.rows, rows):
        return block
    if len(block) == len(rows):
        order = np.empty(len(rows), dtype=int)
        order[np.argsort(rows, kind="stable")] = np.argsort(block.rows, kind="stable")
        if np.array_equal(block.rows[order], rows):
            return block.take(order)
    raise different_rows()


def different_rows() -> InferenceError:
    return InferenceError(
        "The fits use different rows of the data. Drop the rows that either model lacks a value for, and "
        "fit both again."
    )


def without_rows(value: Any) -> Any:
    """A function of blocks often holds its whole sample, which must not travel with every task."""
    if isinstance(value, Sample) and (value.is_streamed or value.workers.executor is not None):
        from misspec.core.stream import outline

        return outline(value)
    return value


def total_of(function: Callable[[Block], Sum], blocks: Iterable[Block]) -> Sum:
    """The serial reducer. Overflow shows as a non-finite sum, which callers handle, not as a warning."""
    with np.errstate(all="ignore"):
        return add_up(map(function, blocks))


def add_up(values: Iterable[Sum]) -> Sum:
    with np.errstate(all="ignore"):
        return functools.reduce(_add, values)


def _add(left: Any, right: Any) -> Any:
    if isinstance(left, tuple):
        return tuple(map(_add, left, right))
    return left + right
