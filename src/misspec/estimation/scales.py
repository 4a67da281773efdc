"""Find the parameters that only scale the others' scores, as sigma does in a normal regression.

The others' estimates are the same at every value of such a parameter, in the sample and with any unit left
out. That is a fact about the density, so it is found from the derivatives, however the model was written.
"""

import numpy as np

from misspec.core.arrays import Array
from misspec.core.matrices import unit_scale
from misspec.core.model import Model
from misspec.core.sample import Sample
from misspec.core.tolerances import PROPORTIONAL_DERIVATIVES

PROBED_ROWS = 32
"""The summed Hessian has screened all the rows, so a few confirm the proportion."""


def scale_parameters(model: Model, sample: Sample, theta: Array, hessian: Array) -> list[int]:
    """The entries j of theta for which each row has H_i[s, j] = c g_i[s], for all other s and one c."""
    scale = unit_scale(hessian)
    coupling = np.abs(hessian * np.outer(scale, scale))
    np.fill_diagonal(coupling, 0.0)
    # The scores sum to zero, so a scale's entries of the Hessian do too.
    candidates = np.flatnonzero(coupling.max(axis=0, initial=0.0) < PROPORTIONAL_DERIVATIVES)
    if len(theta) < 2 or not len(candidates):
        return []
    terms = model.evaluate(theta[None], sample.thinned(PROBED_ROWS).table)
    scores = terms.scores[0] * scale[:, None]

    def is_scale(j: int) -> bool:
        direction = np.zeros_like(scores)
        direction[j] = 1.0
        cross, others = terms.hessian_times(direction[None])[0] * scale[:, None], scores.copy()
        cross[j] = others[j] = 0.0
        fitted = np.vdot(cross, others) ** 2
        return bool(
            fitted > (1 - PROPORTIONAL_DERIVATIVES**2) * np.vdot(cross, cross) * np.vdot(others, others)
        )

    return list(filter(is_scale, candidates.tolist()))
