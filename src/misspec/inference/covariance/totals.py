"""The covariance of weighted totals over the rows, under any design."""

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.products import gram
from misspec.core.sample import Sample
from misspec.core.terms import weighted
from misspec.core.units import total_over_units
from misspec.inference.covariance.hac import Series, long_run_sum


def covariance_of_totals(sample: Sample, series: Series, block_rows: int) -> Array:
    """For m values of each row whose weighted totals are zero: shape (m, m), with no small-sample factor."""
    sampling = sample.sampling

    def weighted_series(block: Block) -> Array:
        return weighted(series(block), block.weights)

    if sampling.is_serial:
        return long_run_sum(sample, weighted_series, sampling.lags, block_rows)[0]
    if sampling.is_two_way:
        first, second, both = (
            covariance_of_totals(sample.clustered_by(way), series, block_rows) for way in range(3)
        )
        return first + second - both
    return total_over_units(sample, lambda block, units: (units.sum(series(block)),), gram, block_rows)
