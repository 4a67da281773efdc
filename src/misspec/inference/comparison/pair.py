"""Two fits that are known to be of the same observations."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.sample import Sample
from misspec.core.terms import weighted
from misspec.errors import InferenceError
from misspec.inference.comparison.alignment import ROWS_AT_ONCE, numberings, on_common_rows, side_by_side
from misspec.inference.comparison.responses import on_one_scale
from misspec.inference.comparison.rivals import PREFIXES, Rival, Rivals
from misspec.inference.fit import Fit
from misspec.io.table import Notes

TRIAL_ROWS = 1000
"""How many rows are tried before a check is made on them all."""


@dataclass(frozen=True, eq=False)
class Pair:
    fits: tuple[Fit, Fit]
    rivals: Rivals
    sample: Sample
    """Its blocks hold the columns of both models, and its sampling is that of the comparison."""
    subsample: Block
    """A few of its rows."""
    notes: Notes

    @property
    def has_jacobian(self) -> bool:
        return any(rival.transform for rival in self.rivals)

    def log_jacobians(self) -> Array:
        """What must be added to each fit's log-likelihood to put the two on one scale."""
        rivals = self.rivals

        def of_block(block: Block) -> Array:
            each = np.stack([rival.log_jacobian(block) for rival in rivals])
            return weighted(each, block.multiplier).sum(axis=1)

        return self.sample.total(of_block, ROWS_AT_ONCE) if self.has_jacobian else np.zeros(2)


def paired(first: Fit, second: Fit, common_rows: bool) -> Pair:
    errors = []
    for numbering in numberings(first.estimate.sample, second.estimate.sample):
        try:
            fits = on_common_rows(first, second, numbering) if common_rows else (first, second)
            is_refitted = fits[0] is not first or fits[1] is not second
            return _checked(fits, numbering, refit_notes(fits[0]) if is_refitted else ())
        except InferenceError as error:
            errors.append(error)
    raise errors[0]


def common_lags(fits: Sequence[Fit]) -> int | None:
    """Fits that are compared all allow for the longest serial dependence that any of them does."""
    return max((fit.sampling.lags for fit in fits if fit.sampling.lags is not None), default=None)


def refit_notes(fit: Fit) -> Notes:
    return (f"The models were refitted on the {fit.nobs:,} {fit.estimate.model.observations} they share.",)


def _checked(fits: tuple[Fit, Fit], numbering: Array | None, notes: Notes) -> Pair:
    first, second = (fit.estimate for fit in fits)
    sample = side_by_side(first.sample, second.sample, numbering)
    sample = sample.with_sampling(lags=common_lags(fits))
    subsample = sample.thinned(TRIAL_ROWS + 2 * (len(first.theta) + len(second.theta))).table
    rivals = Rival(first.model, first.theta, PREFIXES[0]), Rival(second.model, second.theta, PREFIXES[1])
    with np.errstate(all="ignore"):
        rivals, more = on_one_scale(rivals, sample, subsample)
    return Pair(fits, rivals, sample, subsample, (*notes, *more))
