"""The one place where rows become independent units: weights are applied, and clusters are summed."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block, product
from misspec.core.sample import Sample
from misspec.core.stream import add_up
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


type Measure = Callable[[Block, Units], tuple[Array, ...]]


def total_over_units[Sum](
    sample: Sample, measure: Measure, summarise: Callable[..., Sum], block_rows: int
) -> Sum:
    """Add up a function of whole units, even where a cluster spans blocks.

    `measure(block, units)` gives sums within each unit, as arrays whose last axis is the unit.
    `summarise(*arrays, counts)` reduces those of some whole units, where `counts` is as in `Units`.
    """
    return total_over_coded_units(sample, measure, lambda _, *arrays: summarise(*arrays), block_rows)


def total_over_coded_units[Sum](
    sample: Sample, measure: Measure, summarise: Callable[..., Sum], block_rows: int
) -> Sum:
    """The same with `summarise(codes, *arrays, counts)`: the clusters' codes, or else the rows' positions."""
    sizes = sample.cluster_sizes

    def of_block(block: Block) -> tuple[Sum | None, PartialSums | None]:
        units = Units(block)
        arrays = measure(block, units)
        if sizes is None or block.clusters is None:
            return summarise(block.rows, *arrays, units.counts), None
        codes = block.clusters[units.starts, 0]
        share = (units.ends - units.starts) / sizes[codes]
        arrays = (*arrays, weighted(share, units.counts))  # the parts of a cluster add up to its count
        if (whole := share == 1).all():
            return summarise(codes, *arrays), None
        chosen = _as_slice(np.flatnonzero(whole))
        done = summarise(*(_pick(values, chosen) for values in (codes, *arrays))) if whole.any() else None
        return done, PartialSums([(codes[~whole], *(_pick(values, ~whole) for values in arrays))])

    def cells(block: Block) -> int:
        return sum(values[..., 0].size for values in measure(block, Units(block)))

    def of_share(share: Sample) -> Any:
        whole, partial = share.total(of_block, block_rows)
        with np.errstate(all="ignore"):
            return whole if partial is None else add_up([whole, summarise(*partial.merged())])

    total: Sum = add_up(map(of_share, sample.by_whole_clusters(cells)))
    return total


def count_units(sample: Sample, is_marked: Callable[[Block], Array], block_rows: int) -> float:
    """How many units hold a row that `is_marked`."""

    def marks(block: Block, units: Units) -> tuple[Array]:
        return (units.sum(is_marked(block).astype(float)),)

    def count(marks: Array, counts: Array | None) -> float:
        return float(weighted(marks > 0, counts).sum())

    return total_over_units(sample, marks, count, block_rows)


def total_over_deviations[Sum](
    sample: Sample, measure: Measure, summarise: Callable[..., Sum], block_rows: int
) -> Sum:
    """Like `total_over_units`, for sums of squares that are to be the variance of a total.

    In a survey, each PSU's arrays are centred in its stratum, and scaled by sqrt((1 - f) n / (n - 1)).
    """
    if (strata := sample.sampling.strata) is None:
        return total_over_units(sample, measure, summarise, block_rows)
    scales = np.sqrt(strata.variance_factors)

    def scaled(_: Array, stratum: Array, deviations: list[Array], counts: Array | None) -> Sum:
        return summarise(*(values * scales[stratum] for values in deviations), counts)

    return total_within_strata(sample, measure, scaled, block_rows)


def total_within_strata[Sum](
    sample: Sample,
    measure: Measure,
    summarise: Callable[[Array, Array, list[Array], Array | None], Sum],
    block_rows: int,
) -> Sum:
    """Add up `summarise(codes, strata, deviations, counts)` over all the PSUs of a survey, in two passes.

    A deviation is a PSU's array less its stratum's mean. The PSUs of a stratum that have no rows are all
    alike, so they come as one, with the code -1 - stratum and their number as its count.
    """
    strata, sizes = sample.sampling.strata, sample.cluster_sizes
    assert strata is not None
    assert sizes is not None

    def stratum_sums(block: Block) -> PartialSums:
        assert block.clusters is not None
        units = Units(block)
        stratum = strata.of_psu[block.clusters[units.starts, 0]]
        starts = np.flatnonzero(np.diff(stratum, prepend=-1))
        sums = (np.add.reduceat(values, starts, axis=-1) for values in measure(block, units))
        return PartialSums([(stratum[starts], *sums)])

    present, *sums = sample.total(stratum_sums, block_rows).merged()
    means = [values / strata.sizes[present] for values in sums]

    def centred(codes: Array, *arrays: Array) -> Sum:
        stratum = strata.of_psu[codes]
        places = np.searchsorted(present, stratum)
        deviations = [values - _pick(mean, places) for values, mean in zip(arrays[:-1], means, strict=True)]
        return summarise(codes, stratum, deviations, None)

    total = total_over_coded_units(sample, measure, centred, block_rows)
    n_empty = (strata.sizes - strata.occupied(sizes))[present]
    if not len(places := np.flatnonzero(n_empty)):
        return total
    deviations = [-_pick(mean, places) for mean in means]
    empty = summarise(-1 - present[places], present[places], deviations, n_empty[places].astype(float))
    return add_up([total, empty])


@dataclass(frozen=True, eq=False)
class PartialSums:
    """Sums over parts of clusters or strata: for each piece, their codes and then their arrays."""

    pieces: list[tuple[Array, ...]]

    def __add__(self, other: PartialSums) -> PartialSums:
        joined = PartialSums(self.pieces + other.pieces)
        sizes = [len(piece[0]) for piece in joined.pieces]
        return PartialSums([joined.merged()]) if sum(sizes) > 2 * sizes[0] + 256 else joined

    def merged(self) -> tuple[Array, ...]:
        codes = np.unique(np.concatenate([piece[0] for piece in self.pieces]))
        sums = [np.zeros((len(codes), *values.shape[:-1])) for values in self.pieces[0][1:]]
        for own_codes, *arrays in self.pieces:
            for total, values in zip(sums, arrays, strict=True):
                total[np.searchsorted(codes, own_codes)] += np.moveaxis(values, -1, 0)
        return codes, *(np.moveaxis(total, 0, -1) for total in sums)


def _as_slice(places: Array) -> Array | slice:
    """Mostly only a block's first and last clusters are cut, and a slice of the rest needs no copy."""
    is_run = len(places) and places[-1] - places[0] + 1 == len(places)
    return slice(places[0], places[-1] + 1) if is_run else places


def _pick(values: Array, units: Array | slice) -> Array:
    """`values[..., units]`, keeping each unit's entries together in memory if they were."""
    return np.moveaxis(np.moveaxis(values, -1, 0)[units], 0, -1)
