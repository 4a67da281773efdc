"""The one place where rows become independent units: weights are applied, and clusters are summed."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block, product
from misspec.core.sample import Sample, Sum, add_up
from misspec.core.terms import weighted


@dataclass(frozen=True, eq=False)
class Units:
    """How the rows of one block make up units."""

    block: Block

    @property
    def weights(self) -> Array | None:
        """What each row is multiplied by within its unit. In a cluster, that includes its repeats."""
        return (
            self.block.weights
            if self.block.clusters is None
            else product(self.block.weights, self.block.counts)
        )

    @property
    def counts(self) -> Array | None:
        """How many times each unit occurs."""
        if self.block.clusters is None:
            return self.block.counts
        return None if self.block.cluster_counts is None else self.block.cluster_counts[:, self.starts]

    @functools.cached_property
    def starts(self) -> Array:
        """The first row of each unit."""
        if self.block.clusters is None:
            return np.arange(len(self.block))
        return np.flatnonzero(np.diff(self.block.clusters[:, 0], prepend=-1))

    @property
    def ends(self) -> Array:
        return np.append(self.starts[1:], len(self.block))

    def sum(self, values: Array) -> Array:
        """From values with the rows on their last axis to values with the units there."""
        values = weighted(values, self.weights)
        return values if self.block.clusters is None else np.add.reduceat(values, self.starts, axis=-1)


def total_over_units(
    sample: Sample,
    measure: Callable[[Block, Units], tuple[Array, ...]],
    summarise: Callable[..., Sum],
    block_rows: int,
) -> Sum:
    """Add up a function of whole units, even where a cluster spans blocks.

    `measure(block, units)` gives sums within each unit, as arrays whose last axis is the unit.
    `summarise(*arrays, counts)` reduces those of some whole units, where `counts` is as in `Units`.
    """
    sizes = sample.cluster_sizes

    def of_block(block: Block) -> tuple[_Whole, _Partial]:
        units = Units(block)
        arrays = measure(block, units)
        if sizes is None or block.clusters is None:
            return _Whole(summarise(*arrays, units.counts)), _Partial()
        codes = block.clusters[units.starts, 0]
        share = (units.ends - units.starts) / sizes[codes]
        arrays = (*arrays, weighted(share, units.counts))  # the parts of a cluster add up to its count
        if (whole := share == 1).all():
            return _Whole(summarise(*arrays)), _Partial()
        done = summarise(*(_pick(values, whole) for values in arrays)) if whole.any() else None
        return _Whole(done), _Partial([(codes[~whole], *(_pick(values, ~whole) for values in arrays))])

    def cells(block: Block) -> int:
        return sum(values[..., 0].size for values in measure(block, Units(block)))

    def of_share(share: Sample) -> _Whole:
        whole, partial = share.total(of_block, block_rows)
        with np.errstate(all="ignore"):
            return whole + _Whole(summarise(*partial.merged()[1:])) if partial.pieces else whole

    return add_up(map(of_share, sample.by_whole_clusters(cells))).total


@dataclass(frozen=True)
class _Whole:
    """A running total over whole units, which is None until there has been one."""

    total: Any

    def __add__(self, other: "_Whole") -> "_Whole":
        totals = [total for total in (self.total, other.total) if total is not None]
        return _Whole(add_up(totals) if totals else None)


class _Partial:
    """Sums over parts of clusters: for each piece, the clusters' codes and then their arrays."""

    def __init__(self, pieces: list[tuple[Array, ...]] | None = None) -> None:
        self.pieces = pieces or []

    def __add__(self, other: "_Partial") -> "_Partial":
        joined = _Partial(self.pieces + other.pieces)
        sizes = [len(piece[0]) for piece in joined.pieces]
        return _Partial([joined.merged()]) if sizes and sum(sizes) > 2 * sizes[0] + 256 else joined

    def merged(self) -> tuple[Array, ...]:
        codes = np.unique(np.concatenate([piece[0] for piece in self.pieces]))
        sums = [np.zeros((len(codes), *values.shape[:-1])) for values in self.pieces[0][1:]]
        for own_codes, *arrays in self.pieces:
            for total, values in zip(sums, arrays, strict=True):
                total[np.searchsorted(codes, own_codes)] += np.moveaxis(values, -1, 0)
        return codes, *(np.moveaxis(total, 0, -1) for total in sums)


def _pick(values: Array, units: Array) -> Array:
    """`values[..., units]`, keeping each unit's entries together in memory if they were."""
    return np.moveaxis(np.moveaxis(values, -1, 0)[units], 0, -1)
