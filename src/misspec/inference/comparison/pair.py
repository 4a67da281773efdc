"""Two fits that are known to be of the same observations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import HasGroups
from misspec.core.sample import Sample
from misspec.core.terms import weighted
from misspec.errors import InferenceError
from misspec.inference.comparison.alignment import ROWS_AT_ONCE, numberings, on_common_rows, side_by_side
from misspec.inference.comparison.responses import on_one_scale
from misspec.inference.comparison.rivals import PREFIXES, Rival, Rivals
from misspec.inference.covariance.hac import HAC
from misspec.inference.fit import Fit
from misspec.io.table import Notes
lazy from misspec.inference.absorbed.comparison import comparable, require_same_effects
lazy from misspec.inference.comparison.grouped import in_same_groups, on_one_scale_by_row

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
    originals: tuple[Fit, Fit] | None = None
    """The fits whose criteria are reported, where `fits` had to be changed for the test."""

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
    if first.estimate.absorbing or second.estimate.absorbing:
        require_same_effects(first, second)
    if first.sampling.group or second.sampling.group:
        (first, second), notes = in_same_groups([first, second], common_rows)
        if isinstance(first.estimate.model, HasGroups):
            return _checked((first, second), None, notes)
    errors = []
    for numbering in numberings(first.estimate.sample, second.estimate.sample):
        try:
            fits = on_common_rows(first, second, numbering) if common_rows else (first, second)
            is_refitted = fits[0] is not first or fits[1] is not second
            notes = refit_notes(fits[0]) if is_refitted else ()
            if not first.estimate.absorbing:
                return _checked(fits, numbering, notes)
            pair = _checked((comparable(fits[0]), comparable(fits[1])), numbering, notes)
            return replace(pair, originals=fits)
        except InferenceError as error:
            errors.append(error)
    raise errors[0]


def common_hac(fits: Sequence[Fit]) -> HAC | None:
    """Fits that are compared all allow for the longest serial dependence that any of them does."""
    timelines = [fit.sampling.timeline for fit in fits if fit.sampling.timeline is not None]
    if not timelines:
        return None
    times = [each.time for each in timelines if each.time is not None]
    time = times[0] if times else None
    if not all(np.array_equal(each, times[0]) for each in times):
        raise InferenceError("The fits have different columns as their time. Give both the same HAC.")
    lags = [each.lags for each in timelines if each.lags is not None]
    return HAC(max(lags) if len(lags) == len(timelines) else None, time=time)


def with_hac(fit: Fit, hac: HAC | None) -> Fit:
    """The fit with that covariance, which it may have already."""
    own = fit.sampling.timeline
    if hac is None or (own is not None and own.lags == hac.lags and (own.time is None) == (hac.time is None)):
        return fit
    return fit.with_cov(hac)


def refit_notes(fit: Fit) -> Notes:
    return (f"The models were refitted on the {fit.nobs:,} {fit.estimate.model.observations} they share.",)


def _checked(fits: tuple[Fit, Fit], numbering: Array | None, notes: Notes) -> Pair:
    first, second = (fit.estimate for fit in fits)
    sample = side_by_side(first.sample, second.sample, numbering)
    hac = common_hac(fits)
    if (alike := (with_hac(fits[0], hac), with_hac(fits[1], hac))) != fits:
        both = "blocks of time" if hac is None or hac.lags is None else f"{hac.lags} lags"
        notes += (f"The fits allow for serial dependence differently. Both get {both} here.",)
        fits = alike
    if timelines := [fit.sampling.timeline for fit in fits if fit.sampling.timeline is not None]:
        n_blocks = min(timeline.n_blocks for timeline in timelines)
        sample = sample.with_sampling(timeline=replace(timelines[0], n_blocks=n_blocks))
    subsample = sample.thinned(TRIAL_ROWS + 2 * (len(first.theta) + len(second.theta))).table
    rivals = Rival(first.model, first.theta, PREFIXES[0]), Rival(second.model, second.theta, PREFIXES[1])
    with np.errstate(all="ignore"):
        if isinstance(first.model, HasGroups):
            rivals, more = on_one_scale_by_row(rivals, sample)
        else:
            rivals, more = on_one_scale(rivals, sample, subsample)
    return Pair(fits, rivals, sample, subsample, (*notes, *more))
