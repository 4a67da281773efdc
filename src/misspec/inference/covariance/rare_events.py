"""Degrees of freedom where few units have an event. Their scores dwarf the rest, yet they have no leverage.

Satterthwaite's rule takes the scores as normal. An event of chance p = 1 - q has excess kurtosis
(1 - 6pq) / pq. For the slope of a normal covariate, that adds 3 / 2n times as much to one over the degrees of
freedom. So m rare events leave about m - 1 of them, and events in a fifth of the units cost none.
"""

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import HasResponse
from misspec.core.model import Model
from misspec.core.units import count_units
from misspec.estimation.estimate import Estimate
from misspec.inference.calibration import FEWEST_DF, NEGLIGIBLE_DF_NOISE, SATTERTHWAITE_DF_FACTOR

SCREENED_ROWS = 5000
"""So many rows usually hold enough events to spare a pass over the rest."""


def rare_event_df(estimate: Estimate, nominal: float) -> float:
    """An event is any outcome but the commonest, so labels and units do not matter."""
    model, sample = estimate.model, estimate.sample
    screened = sample.thinned(SCREENED_ROWS)
    if (outcomes := _outcomes(model, screened.table)) is None:
        return nominal
    values, places = np.unique(outcomes, return_inverse=True)
    commonest = values[np.bincount(places, screened.table.counts).argmax()]

    def is_event(block: Block) -> Array:
        return np.asarray(_outcomes(model, block) != commonest)

    for rows in (screened, sample):
        noise = _added_noise(count_units(rows, is_event, model.hints.block_rows), sample.n_units)
        if noise <= NEGLIGIBLE_DF_NOISE:
            return nominal
    return max(1 / (1 / nominal + noise), FEWEST_DF)


def _added_noise(n_eventful: float, n_units: int) -> float:
    p = min(n_eventful / n_units, 0.5)
    kurtosis_over_n = (1 - 6 * p * (1 - p)) / ((1 - p) * max(n_eventful - 1, 1))
    return 1.5 * kurtosis_over_n / SATTERTHWAITE_DF_FACTOR


def _outcomes(model: Model, block: Block) -> Array | None:
    """Rows censored on one side are alike, and so are rows whose trials all succeed."""
    response = model.response(block) if isinstance(model, HasResponse) else None
    if response is None or response.values.ndim > 1:
        return None
    outcomes = response.values
    if response.trials is not None:
        outcomes = np.where(outcomes == response.trials, np.inf, outcomes)
    if response.censoring is not None:
        outcomes = np.where(response.censoring, np.copysign(np.inf, response.censoring), outcomes)
    return outcomes
