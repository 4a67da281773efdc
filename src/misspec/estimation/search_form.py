"""Find the maximum of a model that is searched in other parameters than it reports, as random effects are.

Its likelihood may be an approximation, which is refined until that makes no difference.
"""

import numpy as np

from misspec.core.arrays import Array
from misspec.core.capabilities import HasSearchForm, Reduced
from misspec.core.model import Model
from misspec.core.sample import Sample
from misspec.core.tolerances import ROUGH_DECREMENT
from misspec.estimation.existence import diagnose
from misspec.estimation.newton import Status, maximise, search_from


@np.errstate(all="ignore")
def located(
    model: HasSearchForm, sample: Sample, start: Array | None
) -> tuple[Model, Reduced | None, Array | None]:
    """The model to report, what remains of it at any bound, and the maximum of that if it is known."""
    form = model.search_form
    theta = first = form.start(sample) if start is None else model.to_search(start)
    pilot = sample.thinned(form.hints.pilot_rows or sample.n_rows)
    while True:
        rough = maximise(form, pilot, theta[None], enough=ROUGH_DECREMENT)
        if rough.status[0] not in (Status.CONVERGED, Status.STUCK):
            break
        theta = rough.theta[0]
        if (finer := form.refined(theta, pilot, sample.n_rows)) is form:
            break
        form = finer
    while True:
        ascent = search_from(form, sample, theta)
        if ascent.status[0] not in (Status.CONVERGED, Status.STUCK):
            break
        if (finer := form.refined(ascent.theta[0], sample, sample.n_rows)) is form:
            break
        form, theta = finer, ascent.theta[0]
    if reduced := diagnose(form, sample, first, ascent):
        return form.settled(ascent.theta[0], ascent.sums.hessian[0])[0], reduced, None
    return form.settled(ascent.theta[0], ascent.sums.hessian[0])
