"""The covariance of weighted totals over the rows, under any design."""

from misspec.core.arrays import Array
from misspec.core.products import gram
from misspec.core.sample import Sample
from misspec.core.units import total_over_deviations
from misspec.inference.covariance.long_run import Series, long_run_sum


def covariance_of_totals(sample: Sample, series: Series, block_rows: int) -> Array:
    """For m values of each row whose weighted totals are zero: shape (m, m).

    There is no small-sample factor, but for the n / (n - 1) that makes up for centring a survey's strata.
    """
    sampling = sample.sampling
    if sampling.timeline is not None:
        return long_run_sum(sample, sampling.timeline, series, block_rows)
    if sampling.is_two_way:
        first, second, both = (
            covariance_of_totals(sample.clustered_by(way), series, block_rows) for way in range(3)
        )
        return first + second - both
    return total_over_deviations(sample, lambda block, units: (units.sum(series(block)),), gram, block_rows)
