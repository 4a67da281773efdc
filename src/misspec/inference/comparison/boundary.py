"""A model on the boundary of another, where the likelihood ratio has no chi-square law (Wilson 2015).

Data sets are simulated from the smaller model, and both models are fitted to each.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from misspec.core.arrays import Array, Seed
from misspec.core.capabilities import HasSearchForm, cannot_simulate, simulator_of
from misspec.core.model import Model
from misspec.core.sample import Sample
from misspec.core.tolerances import CHANCE_GAIN, CLEAR_LEAD_PRECISION, RATIO_PRECISION
from misspec.core.units import Units
from misspec.errors import InferenceError
from misspec.estimation.multistart import start_points
from misspec.estimation.newton import Status, maximise
from misspec.inference import calibration
from misspec.inference.comparison.moments import Moments, moments_of
from misspec.inference.comparison.nested import ratio_statistic
from misspec.inference.comparison.nesting import Nesting
from misspec.inference.comparison.pair import Pair
from misspec.inference.comparison.results import SimulatedTest
from misspec.inference.comparison.rivals import Rival
from misspec.inference.monte_carlo import Replicates, rank_pvalue, seed_and_children


def boundary_test(
    pair: Pair, moments: Moments, nesting: Nesting, n_simulations: int, rng: Seed, executor: Any
) -> tuple[SimulatedTest, tuple[str, ...]]:
    """The test, and notes on its simulations."""
    larger = nesting.larger
    large, small = pair.rivals[larger], pair.rivals[1 - larger]
    if reason := "Its response is transformed." if pair.has_jacobian else cannot_simulate(small.model):
        is_mixture = nesting.is_unidentified and not isinstance(large.model, HasSearchForm)
        why = ", where that is not identified, as with mixtures of K and K + 1 classes" * is_mixture
        raise InferenceError(
            f"{small.model.description} is on the boundary of {large.model.description}{why}, so the test "
            f"must simulate from it. {reason}"
        )
    observed = ratio_statistic(pair, moments, larger)
    chance_gain = CHANCE_GAIN * (len(large.theta) + 5)
    lead = observed / 2 - chance_gain
    enough = max(RATIO_PRECISION * max(observed / 2, 0.01), CLEAR_LEAD_PRECISION * lead)
    # Simulated responses depend neither on each other nor on the weights, as real ones may. Dividing the
    # ratio by its standard error gives a statistic whose law is the same either way.
    is_studentised = not pair.sample.sampling.is_simple
    if pair.sample.sampling.strata is not None:  # the simulated ratios take the PSUs as plain clusters too
        moments = moments_of(replace(pair, sample=pair.sample.with_sampling(strata=None)), moments.lr)
    if is_studentised:
        observed, enough = observed / 2 / math.sqrt(moments.variance), 0.1 * RATIO_PRECISION
    # A shared start lies where a mixture's classes all but coincide, and some searches would stall there.
    may_share_start = not nesting.is_unidentified or (lead > 0 and not is_studentised)
    sample = _rows_to_simulate(pair.sample)
    responses = [rival.response(sample.table) for rival in (small, large)]
    renamed = {responses[0].column: responses[1].column} if responses[0] and responses[1] else {}
    inside, beginning, around = small.model, small.theta, large.model
    if isinstance(inside, HasSearchForm):
        inside, beginning = inside.search_form, inside.to_search(beginning)
    if isinstance(around, HasSearchForm):
        around = around.search_form

    fit = pair.fits[larger]
    n_starts = 1 if fit.maxima is None else int(fit.maxima["starts"].sum())

    def statistics(generator: np.random.Generator, size: int) -> Array:
        draws = simulator_of(small.model).simulate(small.theta, small.own(sample.table), generator, size)
        inner = _batch(sample, small, draws)
        outer = _batch(sample, large, {renamed.get(name, name): values for name, values in draws.items()})
        members = np.arange(size)
        low = maximise(inside, inner, np.tile(beginning, (size, 1)), members, enough=0.01 * enough)
        starts = start_points(around, outer.map(lambda block: block.as_drawn(0)), n_starts, generator)
        if may_share_start and len(starts) == 1:  # until chance parts them, all would take the same steps
            starts = list(maximise(around, outer, starts[0][None], members[:1], enough=chance_gain).theta)
        theta, loglik = _highest(around, outer, starts, size, enough)
        difference = loglik - low.sums.loglik
        gain = np.where(np.isfinite(difference), np.maximum(difference, 0), np.nan)[:, None]
        if not is_studentised:
            return 2 * gain
        rows = outer.table
        ratios = around.evaluate(theta, rows, 0).loglik
        ratios = Units(rows).sum(ratios - inside.evaluate(low.theta, inner.table, 0).loglik)
        error = np.sqrt(ratios.var(axis=1, keepdims=True) * ratios.shape[1])
        return np.where(gain < enough, 0, gain / error)  # on the boundary, both are the searches' noise

    batch_size = min(rival.model.hints.batch_size(sample.n_rows) for rival in pair.rivals)
    replicates = Replicates(statistics, seed_and_children(rng), batch_size, sample, executor)
    found = replicates.below(np.array([observed]), n_simulations)[:, 0]
    pvalue = rank_pvalue(found)
    test = SimulatedTest(
        "Simulated studentised likelihood ratio" if is_studentised else "Simulated likelihood ratio",
        observed,
        pvalue,
        is_bound=pvalue == 1 / len(found),
        n_simulations=len(found) - 1,
        n_rows=sample.n_rows,
    )
    return test, replicates.notes()


def _highest(
    model: Model, batch: Sample, starts: list[Array], size: int, enough: float
) -> tuple[Array, Array]:
    """Each data set's highest maximum, searched for as hard as the sample's own, and its log-likelihood.

    Where no start reaches one, it is where the first start's search ended.
    """
    members = np.arange(size)
    ends = [maximise(model, batch, np.tile(start, (size, 1)), members, enough=enough) for start in starts]
    logliks, thetas = np.array([end.sums.loglik for end in ends]), np.array([end.theta for end in ends])
    is_maximum = np.array([end.status == Status.CONVERGED for end in ends])
    best = np.where(is_maximum, logliks, -np.inf).argmax(axis=0)
    return thetas[best, members], logliks[best, members]


def _rows_to_simulate(sample: Sample) -> Sample:
    """A limited number of observations in memory, with each repeat of a row written out."""
    thinned = sample.thinned(calibration.MOST_BOUNDARY_ROWS)
    if sample.sampling.is_two_way:
        thinned = min((thinned.clustered_by(way) for way in range(2)), key=lambda way: way.n_units)
    if (counts := thinned.table.counts) is None:
        return thinned
    size = min(thinned.nobs, calibration.MOST_BOUNDARY_ROWS)
    rows = np.searchsorted(np.cumsum(counts), (np.arange(size) + 0.5) * thinned.nobs / size)
    return thinned.map(lambda block: replace(block.take(rows), counts=None))


def _batch(sample: Sample, rival: Rival, draws: dict[str, Array]) -> Sample:
    return sample.map(lambda block: replace(rival.own(block), draws=draws))
