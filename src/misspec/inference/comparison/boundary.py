"""A model on the boundary of another, where the likelihood ratio has no chi-square law (Wilson 2015).

Data sets are simulated from the smaller model, and both models are fitted to each.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from misspec.core.arrays import Array, Seed
from misspec.core.capabilities import cannot_simulate, simulator_of
from misspec.core.progress import progress
from misspec.core.resampling import over_batches
from misspec.core.sample import Sample
from misspec.core.units import Units
from misspec.errors import InferenceError
from misspec.estimation.newton import maximise
from misspec.inference.comparison.moments import Moments
from misspec.inference.comparison.nested import ratio_statistic
from misspec.inference.comparison.pair import Pair
from misspec.inference.comparison.results import SimulatedTest
from misspec.inference.comparison.rivals import Side

MOST_ROWS = 25_000
"""The law of the statistic has long settled at this size, so larger samples are thinned to it."""
PRECISION = 1e-3
"""Each refit's log-likelihood is found to within this share of the observed ratio."""


def boundary_test(
    pair: Pair, moments: Moments, larger: int, n_simulations: int, rng: Seed, executor: Any
) -> SimulatedTest:
    large, small = pair.sides[larger], pair.sides[1 - larger]
    if reason := "Its response is transformed." if pair.has_jacobian else cannot_simulate(small.model):
        raise InferenceError(
            f"{small.model.description} is on the boundary of {large.model.description}, so the test must "
            f"simulate from it. {reason}"
        )
    observed = ratio_statistic(pair, moments, larger)
    enough = PRECISION * max(observed / 2, 0.01)
    # Simulated responses depend neither on each other nor on the weights, as real ones may. Dividing the
    # ratio by its standard error gives a statistic whose law is the same either way.
    is_studentised = (
        bool(pair.sample.sampling.clusters or pair.sample.sampling.weights) or moments.lags is not None
    )
    if is_studentised:
        observed, enough = observed / 2 / math.sqrt(moments.variance), 0.1 * PRECISION
    sample = _rows_to_simulate(pair.sample)
    responses = [side.response(sample.table) for side in (small, large)]
    renamed = {responses[0].column: responses[1].column} if responses[0] and responses[1] else {}

    def statistics(generator: np.random.Generator, size: int) -> Array:
        draws = simulator_of(small.model).simulate(small.theta, small.own(sample.table), generator, size)
        inner = _batch(sample, small, draws)
        outer = _batch(sample, large, {renamed.get(name, name): values for name, values in draws.items()})
        members = np.arange(size)
        low = maximise(small.model, inner, np.tile(small.theta, (size, 1)), members, enough=0.01 * enough)
        high = maximise(large.model, outer, np.tile(_start(large, outer), (size, 1)), members, enough=enough)
        gain = np.maximum(high.sums.loglik - low.sums.loglik, 0)
        if not is_studentised:
            return 2 * gain
        variance = _variances(
            outer, large, high.theta, small.model.evaluate(low.theta, inner.table, 0).loglik
        )
        return np.where(gain == 0, 0, gain / np.sqrt(variance))

    most = min(side.model.hints.batch_size(sample.n_rows) for side in pair.sides)
    batches = over_batches(statistics, n_simulations, most, rng, sample, executor)
    simulated = np.concatenate(list(progress(batches, -(-n_simulations // most), "Simulating")))
    beyond = int(np.count_nonzero(~(simulated < observed)))  # a refit that failed counts against rejection
    return SimulatedTest(
        f"Simulated {'studentised ' * is_studentised}likelihood ratio",
        observed,
        (beyond + 1) / (n_simulations + 1),
        is_bound=beyond == 0,
        n_simulations=n_simulations,
        n_rows=sample.n_rows,
    )


def _rows_to_simulate(sample: Sample) -> Sample:
    """At most `MOST_ROWS` observations in memory, with each repeat of a row written out."""
    thinned = sample.thinned(MOST_ROWS)
    if len(sample.sampling.clusters) == 2:
        thinned = min((thinned.clustered_by(way) for way in range(2)), key=lambda way: way.n_units)
    if (counts := thinned.table.counts) is None:
        return thinned
    size = min(thinned.nobs, MOST_ROWS)
    rows = np.searchsorted(np.cumsum(counts), (np.arange(size) + 0.5) * thinned.nobs / size)
    return thinned.map(lambda block: replace(block.take(rows), counts=None))


def _batch(sample: Sample, side: Side, draws: dict[str, Array]) -> Sample:
    return sample.map(lambda block: replace(side.own(block), draws=draws))


def _start(side: Side, batch: Sample) -> Array:
    """Where a fit to the first simulated data set would begin."""

    return side.model.start(batch.map(lambda block: block.as_drawn(0)))


def _variances(batch: Sample, side: Side, theta: Array, rival_loglik: Array) -> Array:
    """For each data set, the variance of the log-likelihood ratio."""
    units = Units(batch.table)
    ratios = units.sum(side.model.evaluate(theta, batch.table, 0).loglik - rival_loglik)
    return ratios.var(axis=1) * ratios.shape[1]
