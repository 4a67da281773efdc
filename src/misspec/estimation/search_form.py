"""Find the maximum of a model that is searched in other parameters than it reports, as random effects are.

Its likelihood may be an approximation, which is refined until that makes no difference.
"""

import numpy as np

from misspec.core.arrays import Array
from misspec.core.capabilities import HasSearchForm, Reduced
from misspec.core.matrices import scaled_inverse
from misspec.core.model import Model
from misspec.core.sample import Sample
from misspec.core.tolerances import (
    HASTY_DECREMENT,
    LAST_STEP_DECREMENT,
    ROUGH_DECREMENT,
    SAME_HILL_DECREMENT,
    SAME_NODES_DECREMENT,
)
from misspec.estimation.bounds import Subspace
from misspec.estimation.existence import diagnose
from misspec.estimation.newton import Ascent, Status, maximise
from misspec.estimation.sums import Sums

ROUGH_PASSES, MOST_PASSES = 20, 60
"""The most in the first steps, and with any one approximation. A rough likelihood can keep a search going."""
_ENDED = (Status.CONVERGED, Status.STUCK, Status.SEARCHING)
"""A search may stick because its likelihood is too rough. Any other end is for `diagnose` to explain."""


@np.errstate(all="ignore")
def located(
    model: HasSearchForm, sample: Sample, start: Array | None, is_hasty: bool
) -> tuple[Model, Reduced | None, Array | None]:
    """The model to report, what remains of it at any bound, and the maximum of that if it is known.

    A hasty search, for a large sample, takes its last step sooner. The caller must confirm its maximum.
    """
    rough = model.search_form
    first = rough.start(sample) if start is None else model.to_search(start)
    pilot = sample.thinned(rough.hints.pilot_rows)
    early, near = _approach(rough, pilot, first)
    theta, near = (early, near) if pilot is sample else _approach(rough, sample, early)
    hessian = near.sums.hessian[0] / sample.nobs
    if (second := rough.second_start(first, theta, hessian, pilot)) is not None:
        rival = _rival(rough, pilot, *second)
        move = (rival - early) @ second[1] @ second[1].T
        if not 0 <= pilot.nobs * (move @ hessian @ move) < SAME_HILL_DECREMENT:
            theta = _higher(
                rough, sample, theta, rival if pilot is sample else _approach(rough, sample, rival)[0]
            )
    form, chosen_at = rough.refined(theta, pilot, sample.n_rows), theta
    last = min(LAST_STEP_DECREMENT * sample.n_rows, HASTY_DECREMENT) if is_hasty else LAST_STEP_DECREMENT
    while True:
        ascent = _climb(form, sample, theta, last)
        if ascent.status[0] not in _ENDED:
            break
        theta, is_converged = ascent.theta[0], ascent.status[0] == Status.CONVERGED
        move = theta - chosen_at
        if is_converged and pilot is sample and move @ ascent.sums.hessian[0] @ move < SAME_NODES_DECREMENT:
            break
        if is_converged and form.is_exact(
            theta, sample, float(ascent.sums.loglik[0]) + decrement(ascent.sums) / 2
        ):
            break
        if (finer := form.refined(theta, sample, sample.n_rows)) is form:
            break
        form, chosen_at = finer, theta
    whole, at_bound, theta = form.settled(ascent.theta[0], ascent.sums.hessian[0])
    if at_limit := diagnose(form, sample, first, ascent):
        return whole, at_limit, None
    return whole, at_bound, theta


def decrement(sums: Sums) -> float:
    """Twice what a Newton step would gain."""
    return float(sums.gradient[0] @ scaled_inverse(sums.hessian[0]) @ sums.gradient[0])


def _approach(form: Model, sample: Sample, theta: Array) -> tuple[Array, Ascent]:
    """A point near a maximum, and the search for it."""
    near = maximise(form, sample, theta[None], enough=ROUGH_DECREMENT, most_passes=ROUGH_PASSES)
    return near.theta[0] if near.status[0] in _ENDED else theta, near


def _rival(form: Model, sample: Sample, start: Array, free: Array) -> Array:
    """A point near the maximum beyond `start`, which first moves only along `free`."""
    subspace = Subspace(None, form, start, free)
    held = maximise(
        form, sample, start[None], enough=ROUGH_DECREMENT, coordinates=subspace, most_passes=ROUGH_PASSES
    )
    return _approach(form, sample, held.theta[0])[0]


def _higher(form: Model, sample: Sample, theta: Array, other: Array) -> Array:
    """Of the maxima near two points."""
    own, rival = (_climb(form, sample, point) for point in (theta, other))
    is_higher = rival.status[0] in _ENDED and rival.sums.loglik[0] > own.sums.loglik[0]
    return rival.theta[0] if is_higher else theta


def _climb(form: Model, sample: Sample, start: Array, last: float = LAST_STEP_DECREMENT) -> Ascent:
    """One pass is spared by a looser stop, which still tells a drift from a maximum."""
    return maximise(form, sample, start[None], tolerance=last / sample.n_rows, most_passes=MOST_PASSES)
