"""How indicators vary with the scores, and how much besides, on responses simulated from the fit.

They are moments of one row at a time, so they hold under the null whatever the dependence between rows.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from misspec.core.arrays import Array, Seed
from misspec.core.blocks import Block
from misspec.core.matrices import pseudo_inverse
from misspec.core.resampling import seed_sequence
from misspec.core.sample import Sample
from misspec.core.sampling import Sampling
from misspec.core.terms import Terms, weighted
from misspec.estimation.estimate import Estimate
from misspec.estimation.replicates import simulated
from misspec.inference import calibration
from misspec.inference.misspecification import simulation
from misspec.inference.misspecification.effective_size import effective_size
from misspec.inference.misspecification.information import rows_per_block


class NullMoments(NamedTuple):
    pull: Array
    """An indicator's influence is its own term plus this times the score. Shape (m, k)."""
    excess: Array
    """The rows' squared influences, over their expectation under the model."""


def null_moments(
    estimate: Estimate, of_rows: Callable[[Block, Terms], Array], width: int, rng: Seed
) -> NullMoments | None:
    """`of_rows` gives each row's part in the indicators, shape (R, `width`, n).

    None if the model cannot simulate these rows, if they are too many, or if a few have all the weight.
    """
    if simulation.work(estimate) > calibration.MULTIPLIER_DRAWS_WORK:
        return None
    if effective_size(estimate) < calibration.FEWEST_EFFECTIVE_ROWS_PER_PARAMETER * len(estimate.theta):
        return None
    rows = _as_separate_rows(estimate)
    if simulation.obstacle(rows):
        return None
    count = math.ceil(calibration.MULTIPLIER_DRAWS / rows.sample.n_rows)
    draws = simulated(rows, np.random.default_rng(seed_sequence(rng)), count)
    block_rows = rows_per_block(estimate.model, count, width)

    def products(power: int, block: Block) -> _Products:
        terms = estimate.model.evaluate(estimate.theta[None], block)
        own = of_rows(block, terms)
        weights = None if block.weights is None else block.weights**power
        heavy = weighted(own, weights)
        each = np.vecdot(heavy, own), heavy @ terms.scores.swapaxes(1, 2), terms.outer(weights)
        return _Products(*(values.sum(axis=0) for values in each))

    def total(sample: Sample, power: int) -> _Products:
        return _Products(*sample.total(functools.partial(products, power), block_rows))

    def excess(drawn: _Products, power: int) -> Array:
        """Under the null the data are one more draw. Counting them bounds this where large terms are rare."""
        observed = total(rows.sample, power).squares(pull)
        return observed * (count + 1) / (drawn.squares(pull) + observed)

    drawn = total(draws, 1)
    pull = -drawn.mg @ pseudo_inverse(drawn.gg)
    if not estimate.sample.sampling.weights:
        return NullMoments(pull, excess(drawn, 1))
    # A variance has the weights squared, but only their first power is fair if they depend on the response.
    return NullMoments(pull, np.minimum(excess(drawn, 1), excess(total(draws, 2), 2)))


class _Products(NamedTuple):
    """Sums of m^2, m g' and g g', where m is a row's part in an indicator."""

    mm: Array
    mg: Array
    gg: Array

    def squares(self, pull: Array) -> Array:
        """Of m + pull g."""
        return np.maximum(self.mm + np.vecdot(pull, 2 * self.mg + pull @ self.gg), 0)


def _as_separate_rows(estimate: Estimate) -> Estimate:
    """With no clusters or order in time, and with repeats written out."""
    rows = estimate.sample.map(lambda block: replace(block, clusters=None).sorted_by_row())
    return simulation.written_out(replace(estimate, sample=replace(rows, sampling=Sampling())))
