"""Calibration by simulation: draw responses from the fit, refit, and rank the data among the draws."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from misspec.core.arrays import Array, Seed
from misspec.core.capabilities import cannot_simulate, simulator_of
from misspec.core.sample import Sample
from misspec.core.tolerances import TIED_STATISTICS
from misspec.errors import InferenceError, SpecificationError, spelt
from misspec.estimation.estimate import Estimate
from misspec.estimation.refit import refit
from misspec.estimation.replicates import batch_size, expanded, simulated
from misspec.inference import calibration
from misspec.inference.monte_carlo import Replicates, children

Measure = Callable[[Sample, Array, np.random.Generator], Array]
"""Gives statistics of shape (R, m) from a batch of data sets and their estimates."""


@dataclass(frozen=True, eq=False)
class Simulations:
    statistics: Array
    """The first row is that of the data."""
    pvalue: float
    notes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.statistics) - 1

    @property
    def method(self) -> str:
        return f"ranked among {len(self):,} data sets simulated from the fit and refitted"


def obstacle(estimate: Estimate) -> str | None:
    """Why data simulated from the fit would not be like the fit's own, or None."""
    sample, rows = estimate.sample, estimate.model.observations
    if sample.sampling.clusters and not sample.sampling.is_serial:
        return f"The model would simulate independent {rows}, but these are clustered."
    if sample.sampling.is_serial:
        return f"The model would simulate independent {rows}, but these are serially dependent."
    if sample.sampling.weights:
        return "The model cannot simulate the sampling that the weights stand for."
    if reason := cannot_simulate(model := estimate.model):
        return reason
    if not (sample.fits_in_memory or simulator_of(model).simulates_rows_alone):
        return f"The model simulates from all the {rows} at once, but these are streamed."
    return None


def work(estimate: Estimate) -> float:
    """The cost of one refit, in rows of a model with few parameters."""
    return estimate.sample.nobs * (1 + len(estimate.theta) ** 2 * calibration.WORK_PER_SQUARED_PARAMETER)


def is_wide(estimate: Estimate) -> bool:
    """Whether there are so few observations per parameter that simulation is worth any work."""
    return estimate.sample.nobs < calibration.WIDE_ROWS_PER_PARAMETER * len(estimate.theta)


def written_out(estimate: Estimate) -> Estimate:
    """A row for each observation, and in memory if there are few, as they will be read many times."""
    return expanded(replace(estimate, sample=estimate.sample.held()))


def checked_count(n_simulations: int) -> int:
    if not isinstance(n_simulations, numbers.Integral) or n_simulations < calibration.FEWEST_SIMULATIONS:
        raise SpecificationError(
            f"{spelt('n_simulations')} must be a whole number of at least {calibration.FEWEST_SIMULATIONS}, "
            f"but it is {n_simulations!r}."
        )
    return int(n_simulations)


def calibrate(
    estimate: Estimate,
    observed: Array,
    measure: Measure,
    pvalue: Callable[[Array], float],
    *,
    count: int,
    may_stop: bool,
    rng: Seed,
    widest: int = 2**10,
) -> Simulations:
    """Simulate `count` data sets from a `written_out` estimate, or fewer once the p-value is plainly large.

    Stopping only ever withholds a rejection, and reports a p-value above the bar that it cleared, so the
    p-value stays valid at every level. A batch holds at most `widest` data sets.
    """

    def run(generator: np.random.Generator, size: int) -> Array:
        batch = simulated(estimate, generator, size)
        refits = refit(estimate, batch, size)
        if not len(kept := np.flatnonzero(refits.converged)):
            return observed[:0]
        batch = batch if len(kept) == size else batch.map(lambda block: block.members(kept))
        try:
            return measure(batch, refits.theta[kept], generator)
        except np.linalg.LinAlgError:  # rounding has left some A indefinite, so that is no maximum either
            return observed[:0]

    if not np.isfinite(observed).all():
        raise InferenceError("The test's statistic overflows on these data. Look for extreme values in them.")
    replicates = Replicates(run, children(rng), min(batch_size(estimate), widest), estimate.sample)
    looks = [look for look in calibration.EARLY_LOOKS if may_stop and 2 * look < count]
    bar = calibration.STOPPING_PVALUE
    for look in (*looks, count):
        statistics = replicates.below(observed, look)
        if (p := pvalue(statistics)) > bar + (1 - bar) / math.sqrt(len(statistics)):
            break
    return Simulations(statistics, p, replicates.notes())


def upper_shares(statistics: Array) -> Array:
    """For each entry, the share of its column that is at least as large."""
    ordered = np.sort(statistics, axis=0).T
    below = [
        np.searchsorted(column, own - TIED_STATISTICS * np.abs(own))
        for column, own in zip(ordered, statistics.T, strict=True)
    ]
    return 1 - np.column_stack(below) / len(statistics)


def combined(statistics: Array, weights: Array | float = 1.0) -> Array:
    """For each data set, the log of the sum over statistics of weight / p.

    The largest of each column take p from an exponential tail, which is less noisy than their ranks and lets
    one overwhelming statistic win. All data sets are treated alike, which keeps the ranking exact.
    """
    count = max(round(calibration.TAIL_SHARE * len(statistics)), calibration.FEWEST_TAIL_STATISTICS)
    top = np.sort(statistics, axis=0)[-count - 1 :]
    threshold = top[0]
    scale = (top[1:-1] - threshold).sum(axis=0) + top[-2] - threshold  # the largest is censored at the next
    scale = np.where(scale > TIED_STATISTICS * count * np.abs(threshold), scale / (count - 1), np.inf)
    ranked = -np.log(upper_shares(statistics))
    in_tail = np.log(len(statistics) / (count + 1)) + (statistics - threshold) / scale
    surprise = np.where((statistics > threshold) & np.isfinite(scale), in_tail, ranked)
    return np.logaddexp.reduce(surprise + np.log(weights), axis=1)
