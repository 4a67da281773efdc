"""How indicators vary with the scores, and how much besides, on responses simulated from the fit.

They are moments of one row at a time, so they hold under the null whatever the dependence between rows.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from misspec.core.arrays import Array, Seed
from misspec.core.blocks import Block
from misspec.core.matrices import pseudo_inverse
from misspec.core.quadratic_forms import Symmetric
from misspec.core.resampling import seed_sequence
from misspec.core.sampling import Sampling
from misspec.core.terms import weighted
from misspec.estimation.estimate import Estimate
from misspec.estimation.replicates import simulated
from misspec.inference import calibration
from misspec.inference.misspecification import simulation
from misspec.inference.misspecification.information import rows_per_block


class NullMoments(NamedTuple):
    pull: Array
    """An indicator's influence is its own term plus this times the score. Shape (m, k)."""
    excess: Array
    """The rows' squared influences, over their expectation under the model."""


def null_moments(estimate: Estimate, tested: Sequence[Symmetric], rng: Seed) -> NullMoments | None:
    """None if the model cannot simulate these rows, or they are too many to be worth it."""
    if simulation.work(estimate) > calibration.MULTIPLIER_DRAWS_WORK:
        return None
    rows = _as_separate_rows(estimate)
    if simulation.obstacle(rows):
        return None
    count = math.ceil(calibration.MULTIPLIER_DRAWS / rows.sample.n_rows)
    draws = simulated(rows, np.random.default_rng(seed_sequence(rng)), count)
    block_rows = rows_per_block(estimate.model, count, sum(map(len, tested)))

    def products(block: Block) -> tuple[Array, Array, Array]:
        """Sums of m^2, m g' and g g', where m is a row's tr(L (g g' - H))."""
        terms = estimate.model.evaluate(estimate.theta[None], block)
        own = np.concatenate([terms.contraction(matrices) for matrices in tested], axis=1)
        heavy = weighted(own, block.multiplier)
        each = np.vecdot(heavy, own), heavy @ terms.scores.swapaxes(1, 2), terms.outer(block.multiplier)
        return each[0].sum(axis=0), each[1].sum(axis=0), each[2].sum(axis=0)

    def squares(mm: Array, mg: Array, gg: Array) -> Array:
        return np.maximum(mm + np.vecdot(pull, 2 * mg + pull @ gg), 0)

    drawn, observed = draws.total(products, block_rows), rows.sample.total(products, block_rows)
    pull = -drawn[1] @ pseudo_inverse(drawn[2])
    # Under the null the data are one more draw. Counting them bounds the excess where large terms are rare.
    expected = (squares(*drawn) + squares(*observed)) / (count + 1)
    return NullMoments(pull, squares(*observed) / expected)


def _as_separate_rows(estimate: Estimate) -> Estimate:
    """With no clusters or order in time, and with repeats written out."""
    rows = estimate.sample.map(lambda block: replace(block, clusters=None).sorted_by_row())
    return simulation.written_out(replace(estimate, sample=replace(rows, sampling=Sampling())))
