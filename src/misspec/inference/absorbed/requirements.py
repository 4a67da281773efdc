"""When absorbed effects leave a procedure valid."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from misspec.core.arrays import Array
from misspec.errors import InferenceError
from misspec.estimation.estimate import Estimate, estimate
from misspec.inference.calibration import MOST_CROSSING_LEVERAGE
from misspec.inference.estimates import Fitted
from misspec.models.absorbed.groupings import Grouping, is_spanned
from misspec.models.absorbed.model import Absorbed


def absorbed_model(estimate: Estimate) -> Absorbed:
    assert isinstance(estimate.model, Absorbed)
    return estimate.model


def in_memory[F: Fitted](fit: F) -> F:
    """These procedures need whole columns, so a long stream is refused."""
    return replace(fit, estimate=replace(fit.estimate, sample=fit.estimate.sample.held()))


def corrected(found: Estimate) -> Estimate:
    """The estimate with its bias corrected, even if the fit kept it."""
    model = absorbed_model(found)
    return found if model.corrects_bias else estimate(replace(model, corrects_bias=True), found.sample)


def in_independent_units(estimate: Estimate, procedure: str, remedy: str) -> Estimate:
    """Rows that share a fitted effect depend on each other. Its level must lie in one unit, or be long."""
    model = absorbed_model(estimate)
    sample = estimate.sample.held()
    sample = sample if sample.sampling.is_serial else model.in_groups(sample)
    block = sample.table
    ways: Iterable[Array] = [] if block.clusters is None or sample.sampling.is_serial else block.clusters.T
    units = [Grouping(way, int(way.max()) + 1) for way in ways]
    for j in model.solved:
        name, grouping = model.factors[j].name, model.grouping(block, j)
        rows_each = sample.nobs / np.count_nonzero(grouping.tally()) / (1 + len(grouping.slopes))
        if rows_each * MOST_CROSSING_LEVERAGE < 1 and not any(is_spanned(way, grouping) for way in units):
            raise InferenceError(
                f"{procedure} needs independent units, but each effect of {name} rests on about "
                f"{rows_each:.0f} rows, which are in different {sample.sampling.unit}s. {remedy}"
            )
    return replace(estimate, sample=sample)
