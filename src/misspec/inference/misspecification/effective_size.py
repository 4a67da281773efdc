"""A sample with very unequal weights holds less than its rows suggest, and a test can need more."""

import numpy as np

from misspec.core.blocks import Block
from misspec.errors import InferenceError
from misspec.estimation.estimate import Estimate
from misspec.estimation.sums import score_weights
from misspec.inference.calibration import FEWEST_MULTIPLIER_ROWS_PER_PARAMETER


def effective_size(estimate: Estimate) -> float:
    """Kish's effective number of rows. The weights have mean 1."""
    sample = estimate.sample
    if sample.sampling.weights is None:
        return sample.nobs

    def squares(block: Block) -> float:
        return float(np.sum(np.asarray(score_weights(block))))

    return sample.nobs**2 / sample.total(squares, estimate.model.hints.block_rows)


def require_effective_size(estimate: Estimate) -> None:
    """A survey is held to the multiplier test's rule on the rows for each parameter by its effective size."""
    sample, k = estimate.sample, len(estimate.theta)
    if sample.sampling.strata is None or sample.sampling.weights is None:
        return
    if (size := effective_size(estimate)) < (each := FEWEST_MULTIPLIER_ROWS_PER_PARAMETER) * k:
        raise InferenceError(
            f"With their weights, the {sample.nobs:,} {estimate.model.observations} count as {size:,.0f}. "
            f"A test needs {each} for each of the {k:,} parameters. Simplify the model or widen the subset."
        )
