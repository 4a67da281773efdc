"""When absorbed effects leave a procedure valid."""

from dataclasses import replace

import numpy as np

from misspec.errors import InferenceError
from misspec.estimation.estimate import Estimate
from misspec.inference.calibration import MOST_CROSSING_LEVERAGE
from misspec.models.absorbed.factors import is_spanned
from misspec.models.absorbed.model import Absorbed
from misspec.models.absorbed.projection import Grouping
from misspec.models.regression.incidental import has_unbiased_slopes


def absorbed_model(estimate: Estimate) -> Absorbed:
    assert isinstance(estimate.model, Absorbed)
    return estimate.model


def require_unbiased(estimate: Estimate, procedure: str, remedy: str) -> None:
    if not has_unbiased_slopes(family := absorbed_model(estimate).family):
        raise InferenceError(
            f"The noise of absorbed effects biases {procedure} in the {family.name} family, and only the "
            f"estimates are corrected for it. {remedy}"
        )


def in_independent_units(estimate: Estimate, procedure: str, remedy: str) -> Estimate:
    """Rows that share a fitted effect depend on each other. Its level must lie in one unit, or be long."""
    model = absorbed_model(estimate)
    sample = model.in_groups(estimate.sample)
    block = sample.table
    units = [] if block.clusters is None else [Grouping(way, int(way.max()) + 1) for way in block.clusters.T]
    for j in model.solved:
        name, grouping = model.factors[j].name, model.grouping(block, j)
        rows_each = sample.nobs / np.count_nonzero(grouping.tally()) / (1 + len(grouping.slopes))
        if rows_each * MOST_CROSSING_LEVERAGE < 1 and not any(is_spanned(way, grouping) for way in units):
            raise InferenceError(
                f"{procedure} needs independent units, but each effect of {name} rests on about "
                f"{rows_each:.0f} rows, which are in different {sample.sampling.unit}s. {remedy}"
            )
    return replace(estimate, sample=sample)
