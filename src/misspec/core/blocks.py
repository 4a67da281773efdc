"""A block of rows: the only form in which a model sees data."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.threads import for_cells

SOURCE, DERIVED = "source of ", "derived "
"""How the names begin of the user's own columns, and of those that were worked out from the response."""


@dataclass(frozen=True, eq=False)
class Block:
    """Some observations, with what makes them into units.

    A block can stand for a batch of R data sets that share most of their values: resamples differ
    in `counts` or `cluster_counts`, and simulated data sets in `draws`.
    """

    columns: Mapping[str, Array]
    """What the model reads. The first axis of each is the row."""
    rows: Array
    """Each row's position in the user's table."""
    weights: Array | None = None
    """Sampling weights, with mean 1 over the sample."""
    counts: Array | None = None
    """How often each row occurs: shape (n,), or (R, n) for resamples."""
    clusters: Array | None = None
    """Cluster codes, shape (n, ways). Rows are sorted by the first, which defines the units."""
    cluster_counts: Array | None = None
    """For resampled clusters, how often each row's cluster was drawn: shape (R, n)."""
    draws: Mapping[str, Array] = field(default_factory=dict)
    """Simulated values of shape (R, n, ...) that replace the columns of the same names."""

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, name: str) -> Array:
        """A column with a leading batch axis, of length 1 unless it is simulated."""
        return self.draws[name] if name in self.draws else self.columns[name][np.newaxis]

    def sources(self, names: Sequence[str]) -> dict[str, Any]:
        """Columns of the user's table, which the block holds under their `source_key`."""
        return {name: self.columns[source_key(name)] for name in names}

    @functools.cached_property
    def multiplier(self) -> Array | None:
        """What each row's log-likelihood is multiplied by in the total, or None for 1."""
        return product(self.weights, self.counts, self.cluster_counts)

    @property
    def row_weights(self) -> Array:
        """The `multiplier`, written out even where it is 1."""
        return np.ones(len(self)) if self.multiplier is None else self.multiplier

    def take(self, rows: slice | Array) -> Self:
        """The block of the rows at these positions within this one."""
        return replace(
            self,
            columns={name: _take(values, rows) for name, values in self.columns.items()},
            rows=self.rows[rows],
            weights=None if self.weights is None else self.weights[rows],
            counts=None if self.counts is None else self.counts[..., rows],
            clusters=None if self.clusters is None else self.clusters[rows],
            cluster_counts=None if self.cluster_counts is None else self.cluster_counts[:, rows],
            draws={name: values[:, rows] for name, values in self.draws.items()},
        )

    def members(self, which: Array) -> Self:
        """Some of the data sets of a batch."""
        resampled = self.counts is not None and self.counts.ndim == 2
        return replace(
            self,
            counts=self.counts[which] if self.counts is not None and resampled else self.counts,
            cluster_counts=None if self.cluster_counts is None else self.cluster_counts[which],
            draws={name: values[which] for name, values in self.draws.items()},
        )

    def as_drawn(self, member: int) -> Self:
        """One simulated data set of a batch, with its draws as its columns."""
        kept = {name: values for name, values in self.columns.items() if not name.startswith(DERIVED)}
        drawn = {name: values[member] for name, values in self.draws.items()}
        return replace(self, columns=kept | drawn, draws={})

    def sorted_by_cluster(self) -> Self:
        """The same rows with each cluster's together, in their original order."""
        if self.clusters is None or (np.diff(self.clusters[:, 0]) >= 0).all():
            return self
        n = len(self)  # sorting the code and position as one number is several times quicker than argsort
        return self.take(np.sort(self.clusters[:, 0].astype(np.int64) * n + np.arange(n)) % n)

    def places_of(self, rows: Array) -> Array:
        """Where these positions, which must all be among its `rows`, are in the block."""
        order = np.argsort(self.rows)
        return order[np.searchsorted(self.rows, rows, sorter=order)]

    def sorted_by_row(self) -> Self:
        """The same rows in the order of the user's table."""
        return self if (np.diff(self.rows) >= 0).all() else self.take(np.argsort(self.rows, kind="stable"))

    def stretches(self, length: int) -> list[Self]:
        """Views of the rows that lie in each stretch of `length` rows of the user's table."""
        starts = np.flatnonzero(np.diff(self.rows // length)) + 1
        if not len(starts):
            return [self]
        return [self.take(slice(*ends)) for ends in itertools.pairwise([0, *starts, len(self)])]

    def split(self, most: int) -> list[Self]:
        """Views of nearly equal length, of at most `most` rows."""
        if len(self) <= most:
            return [self]
        pieces = -(-len(self) // most)
        size = -(-len(self) // pieces)
        return [self.take(slice(start, start + size)) for start in range(0, len(self), size)]


def join(blocks: Sequence[Block]) -> Block:
    """The rows of all the blocks, one after another."""
    first = blocks[0]
    if len(blocks) == 1:
        return first

    def joined(name: str, axis: int) -> Any:
        if getattr(first, name) is None:
            return None
        return np.concatenate([getattr(block, name) for block in blocks], axis)

    return Block(
        {name: concatenated([block.columns[name] for block in blocks]) for name in first.columns},
        joined("rows", 0),
        joined("weights", 0),
        joined("counts", -1),
        joined("clusters", 0),
        joined("cluster_counts", -1),
        {name: np.concatenate([block.draws[name] for block in blocks], axis=1) for name in first.draws},
    )


def source_key(name: str) -> str:
    """The block column for a column of the user's table, when it is kept beside those that a model reads."""
    return SOURCE + name


def product(*factors: Array | None) -> Array | None:
    """The product of optional weights, where None stands for 1."""
    given = [factor for factor in factors if factor is not None]
    return functools.reduce(np.multiply, given) if given else None


def _take(values: Array, rows: slice | Array) -> Array:
    if isinstance(rows, slice) or values.ndim != 2 or values.flags.c_contiguous:
        return values[rows]
    out = np.empty((len(rows), values.shape[1]), values.dtype, order="F")  # a design stays column-major
    for_cells(out.size, lambda j: values[:, j].take(rows, out=out[:, j], mode="wrap"), range(out.shape[1]))
    return out


def concatenated(pieces: Sequence[Any]) -> Any:
    """Columns that are not yet encoded may be labels."""
    if all(isinstance(piece, np.ndarray) for piece in pieces):
        return np.concatenate(pieces)
    first = pieces[0]
    if all(isinstance(p, pd.Categorical) and p.categories.equals(first.categories) for p in pieces):
        return pd.Categorical.from_codes(np.concatenate([piece.codes for piece in pieces]), dtype=first.dtype)
    return np.concatenate([piece.astype(object) for piece in pieces])
