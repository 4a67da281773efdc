"""The units that a test takes as independent, by a sample's `Sampling`: rows, clusters, or runs in time."""

from collections.abc import Callable

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.sample import Sample
from misspec.core.stream import add_up
from misspec.core.terms import weighted
from misspec.core.units import Units, total_over_units
from misspec.estimation.estimate import Estimate
from misspec.inference import calibration


def run_length(sample: Sample) -> int | None:
    """In a time series, how many consecutive rows make a unit."""
    if (lags := sample.sampling.lags) is None:
        return None
    return max(calibration.RUN_ROWS_PER_LAG * (lags + 1), sample.n_rows // calibration.MOST_RUNS)


def each_way(sample: Sample) -> list[Sample]:
    """Two-way clusters are grouped each way. Adding both variances errs on the safe side."""
    return [sample.clustered_by(0), sample.clustered_by(1)] if sample.sampling.is_two_way else [sample]


def count_units(estimate: Estimate) -> tuple[int, str]:
    """How many there are, and what to call them."""
    sample = estimate.sample
    if run := run_length(sample):
        return sample.n_rows // run, f"runs of {run:,} rows"
    name = "clusters" if sample.sampling.clusters else estimate.model.observations
    return min(way.n_units for way in each_way(sample)), name


def unit_total[Sum](
    sample: Sample, each_row: Callable[[Block], Array], summarise: Callable[..., Sum], rows: int
) -> Sum:
    """Add up `summarise(sums, counts)`, where `sums` has the sum of `each_row` within each unit."""
    run = run_length(sample)

    def of_units(block: Block, units: Units) -> tuple[Array]:
        return (units.sum(each_row(block)),)

    def of_runs(block: Block) -> list[tuple[Array, Array]]:
        return [_run_sums(block.rows // run, weighted(each_row(block), block.weights))]

    if run is None:
        return add_up(total_over_units(way, of_units, summarise, rows) for way in each_way(sample))
    labels, parts = zip(*sample.total(of_runs, rows), strict=True)  # a run may span blocks
    _, sums = _run_sums(np.concatenate(labels), np.concatenate(parts, axis=-1))
    return summarise(sums, None)


def _run_sums(labels: Array, values: Array) -> tuple[Array, Array]:
    starts = np.flatnonzero(np.diff(labels, prepend=-1))
    return labels[starts], np.add.reduceat(values, starts, axis=-1)
