"""The units that a test takes as independent, by a sample's `Sampling`: rows, clusters, or blocks of time."""

from collections.abc import Callable
from dataclasses import replace

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.sample import Sample
from misspec.core.stream import add_up
from misspec.core.units import Units, total_over_units
from misspec.estimation.estimate import Estimate
from misspec.inference import calibration
from misspec.inference.covariance.long_run import in_blocks, score_persistence


def with_independent_units(estimate: Estimate) -> Estimate:
    """A time series gets blocks as its clusters: as many as its persistence allows, since more give power.

    A survey's PSUs become plain clusters. That a model is right is a claim about what made the population,
    which neither strata nor a finite population make any surer.
    """
    if estimate.sample.sampling.strata is not None:
        return replace(estimate, sample=estimate.sample.with_sampling(strata=None))
    if (timeline := estimate.sample.sampling.timeline) is None:
        return estimate
    allowed = max(score_persistence(estimate, timeline).n_independent, calibration.FEWEST_MULTIPLIER_UNITS)
    shortest = calibration.TEST_BLOCK_PERIODS_PER_LAG * ((timeline.lags or 0) + 1)
    count = min(allowed, timeline.n_periods // shortest, calibration.MOST_TEST_BLOCKS)
    return in_blocks(estimate, timeline, max(int(count), 1))


def missed_variance(estimate: Estimate) -> float:
    """The share of a variance that lies between blocks of time, which may be more than persistence allows."""
    if (timeline := estimate.sample.sampling.timeline) is None:
        return 0.0
    allowed = score_persistence(estimate, timeline).n_independent
    return calibration.MISSED_VARIANCE_SHARE * estimate.sample.n_units / allowed


def each_way(sample: Sample) -> list[Sample]:
    """Two-way clusters are grouped each way. Adding both variances errs on the safe side."""
    return [sample.clustered_by(0), sample.clustered_by(1)] if sample.sampling.is_two_way else [sample]


def count_units(estimate: Estimate) -> tuple[int, str]:
    """How many there are, and what to call them."""
    sample = estimate.sample
    if (timeline := sample.sampling.timeline) is not None:
        return sample.n_units, timeline.describe_blocks(sample.n_units).partition(" ")[2]
    name = "clusters" if sample.sampling.clusters else estimate.model.observations
    return min(way.n_units for way in each_way(sample)), name


def unit_total[Sum](
    sample: Sample, each_row: Callable[[Block], Array], summarise: Callable[..., Sum], rows: int
) -> Sum:
    """Add up `summarise(sums, counts)`, where `sums` has the sum of `each_row` within each unit."""

    def of_units(block: Block, units: Units) -> tuple[Array]:
        return (units.sum(each_row(block)),)

    return add_up(total_over_units(way, of_units, summarise, rows) for way in each_way(sample))
