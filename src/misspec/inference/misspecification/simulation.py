"""Calibration by simulation: draw responses from the fit, refit, and rank the data among the draws."""

import math
import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from misspec.core.arrays import Array, Seed
from misspec.core.capabilities import cannot_simulate, simulator_of
from misspec.core.progress import progress
from misspec.core.resampling import over_batches, seed_sequence
from misspec.core.sample import Sample
from misspec.errors import InferenceError, SpecificationError
from misspec.estimation.estimate import Estimate
from misspec.estimation.refit import refit
from misspec.estimation.replicates import batch_size, expanded, simulated
from misspec.inference.fit import Fit

SIMULATIONS = 199
FEWEST = 19
"""With fewer, no p-value can be as low as 0.05."""
FIRST_LOOK = 39
MOST_ATTEMPTS = 5
"""Per simulation asked for, where refits fail."""
TAIL = 8
HELD_ROWS = 20_000
ROWS_PER_PARAMETER = 25

Measure = Callable[[Sample, Array, np.random.Generator], Array]
"""Gives statistics of shape (R, m) from a batch of data sets and their estimates."""


@dataclass(frozen=True, eq=False)
class Simulations:
    statistics: Array
    """The first row is that of the data."""
    pvalue: float
    n_failed: int

    def __len__(self) -> int:
        return len(self.statistics) - 1

    @property
    def method(self) -> str:
        return f"ranked among {len(self):,} data sets simulated from the fit and refitted"

    @property
    def notes(self) -> tuple[str, ...]:
        if not self.n_failed:
            return ()
        return (f"Simulated data sets with no interior maximum were left out ({self.n_failed:,} of them).",)


def obstacle(fit: Fit) -> str | None:
    """Why data simulated from the fit would not be like the fit's own, or None."""
    sample = fit.estimate.sample
    if sample.sampling.clusters:
        return "The model would simulate independent rows, but these are clustered."
    if fit.covariance.lags is not None:
        return "The model would simulate independent rows, but these are serially dependent."
    if sample.sampling.weights:
        return "The model cannot simulate the sampling that the weights stand for."
    if reason := cannot_simulate(model := fit.estimate.model):
        return reason
    if sample.is_streamed and sample.n_rows > HELD_ROWS and not simulator_of(model).simulates_rows_alone:
        return "The model simulates from all the rows at once, but these are streamed."
    return None


def work(fit: Fit) -> float:
    """The cost of one refit, in rows of a model with few parameters."""
    return fit.nobs * (1 + len(fit.estimate.theta) ** 2 / 1000)


def is_wide(fit: Fit) -> bool:
    """Whether there are so few observations per parameter that simulation is worth any work."""
    return fit.nobs < ROWS_PER_PARAMETER * len(fit.estimate.theta)


def written_out(estimate: Estimate) -> Estimate:
    """A row for each observation, and in memory if there are few, as they will be read many times."""
    sample = estimate.sample
    if sample.is_streamed and sample.n_rows <= HELD_ROWS:
        estimate = replace(estimate, sample=sample.thinned(HELD_ROWS))
    return expanded(estimate)


def checked_count(n_simulations: int) -> int:
    if not isinstance(n_simulations, numbers.Integral) or n_simulations < FEWEST:
        raise SpecificationError(
            f"n_simulations must be a whole number of at least {FEWEST}, but it is {n_simulations!r}."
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
    p-value stays valid at every level. Failed refits are replaced, since the data's own did not fail.
    A batch holds at most `widest` data sets.
    """

    def run(generator: np.random.Generator, size: int) -> tuple[Array, int]:
        batch = simulated(estimate, generator, size)
        refits = refit(estimate, batch, size)
        if not len(kept := np.flatnonzero(refits.converged)):
            return observed[:0], size
        batch = batch if len(kept) == size else batch.map(lambda block: block.members(kept))
        try:
            values = measure(batch, refits.theta[kept], generator)
        except np.linalg.LinAlgError:  # rounding has left some A indefinite, so that is no maximum either
            return observed[:0], size
        return values[~np.isnan(values).any(axis=1)], size

    if not np.isfinite(observed).all():
        raise InferenceError("The test's statistic overflows on these data. Look for extreme values in them.")
    seeds, found, attempts = seed_sequence(rng), observed, 0
    for goal in _looks(count) if may_stop else [count]:
        while (wanted := goal + 1 - len(found)) > 0 and attempts < MOST_ATTEMPTS * goal:
            wanted = math.ceil(wanted * min((attempts + 1) / len(found), MOST_ATTEMPTS))
            most = min(batch_size(estimate), widest)
            batches = over_batches(run, wanted, most, seeds.spawn(1)[0], estimate.sample)
            for values, size in progress(batches, -(-wanted // most), "Simulating"):
                found, attempts = np.vstack([found, values]), attempts + size
        statistics = found[: goal + 1]
        if len(statistics) <= FEWEST:
            raise InferenceError(
                f"Only {len(found) - 1} of {attempts:,} data sets simulated from the fit had a maximum, too "
                "few to calibrate the test. The sample is too small for this many parameters: simplify the "
                "model or merge rare levels."
            )
        if (p := pvalue(statistics)) > 0.1 + 0.9 / math.sqrt(len(statistics)):
            break
    return Simulations(statistics, p, attempts + 1 - len(found))


def _looks(count: int) -> Iterator[int]:
    goal = FIRST_LOOK
    while 2 * goal < count:
        yield goal
        goal = 5 * (goal + 1) // 2 - 1
    yield count


def rank_pvalue(statistics: Array) -> float:
    """The share of all the data sets whose statistic is at least the first one's."""
    return float(np.mean(statistics >= statistics[0] - 1e-7 * abs(statistics[0])))


def upper_shares(statistics: Array) -> Array:
    """For each entry, the share of its column that is at least as large."""
    ordered = np.sort(statistics, axis=0).T
    below = [
        np.searchsorted(column, own - 1e-7 * np.abs(own))
        for column, own in zip(ordered, statistics.T, strict=True)
    ]
    return 1 - np.column_stack(below) / len(statistics)


def combined(statistics: Array) -> Array:
    """For each data set, the sum over statistics of 1 / p.

    The largest of a column counts for more the further it leads, as if the tail were exponential, so that one
    overwhelming statistic wins. All data sets are treated alike, which keeps the ranking exact.
    """
    top = np.sort(statistics, axis=0)[-TAIL - 2 :]
    spacing = top[1:-1].mean(axis=0) - top[0]
    lead = np.maximum(statistics - top[-2], 0) / np.where(spacing > 0, spacing, np.inf)
    return np.sum(np.maximum(lead, 1) / upper_shares(statistics), axis=1)
