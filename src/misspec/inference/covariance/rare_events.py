"""Degrees of freedom where few units have an event. Their scores dwarf the rest, yet they have no leverage.

Satterthwaite's rule takes the scores as normal. An event of chance p = 1 - q has excess kurtosis
(1 - 6pq) / pq. For the slope of a normal covariate, that adds 3 / 2n times as much to one over the degrees of
freedom. So m rare events leave about m - 1 of them, and events in a fifth of the units cost none.
"""

import math

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import HasResponse
from misspec.core.sample import Sample
from misspec.core.terms import weighted
from misspec.core.units import Units, total_over_units
from misspec.estimation.estimate import Estimate
from misspec.inference.calibration import FEWEST_DF, NEGLIGIBLE_DF_NOISE, SATTERTHWAITE_DF_FACTOR

SCREENED_ROWS = 5000
"""So many rows usually hold enough events to spare a pass over the rest."""


def rare_event_df(estimate: Estimate, nominal: float) -> float:
    """An event is a response other than 0 or, if that is rarer, other than 1."""
    sample = estimate.sample
    for rows in (sample.thinned(SCREENED_ROWS), sample):
        noise = _added_noise(_count_eventful(estimate, rows), sample.n_units)
        if noise <= NEGLIGIBLE_DF_NOISE:
            return nominal
    return max(1 / (1 / nominal + noise), FEWEST_DF)


def _added_noise(n_eventful: float, n_units: int) -> float:
    p = min(n_eventful / n_units, 0.5)
    kurtosis_over_n = (1 - 6 * p * (1 - p)) / ((1 - p) * max(n_eventful - 1, 1))
    return 1.5 * kurtosis_over_n / SATTERTHWAITE_DF_FACTOR


def _count_eventful(estimate: Estimate, sample: Sample) -> float:
    """The units that hold an event. All do, if the response is unnamed or is more than a number."""
    model = estimate.model
    if not isinstance(model, HasResponse):
        return math.inf

    def events(block: Block, units: Units) -> tuple[Array]:
        if (response := model.response(block)) is None or response.values.ndim > 1:
            return (units.sum(np.ones((2, len(block)))),)
        return (units.sum(1.0 * (response.values != np.array([[0], [1]]))),)

    def count(events: Array, counts: Array | None) -> Array:
        return weighted(events > 0, counts).sum(axis=-1)

    return float(total_over_units(sample, events, count, model.hints.block_rows).min())
