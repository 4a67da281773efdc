"""Satterthwaite's rule on the units' own pulls, whose long tails leverages do not show.

The noise is one over the degrees of freedom. Functions take contrasts on theta.
"""

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.terms import weighted
from misspec.core.tolerances import LEAST_DIVISOR, RANK_TOLERANCE
from misspec.core.units import Units, total_over_deviations
from misspec.estimation.estimate import Estimate
from misspec.inference.calibration import FEWEST_DF, NEGLIGIBLE_DF_NOISE
from misspec.inference.covariance.dispersions import dispersions_of


def df_of_noise(noise: Array, restrictions: int, nominal: float, fewest: float = FEWEST_DF) -> Array:
    """The nominal degrees of freedom stand, unless the noise is enough to matter to the test."""
    matters = restrictions * (noise - 1 / nominal) > NEGLIGIBLE_DF_NOISE
    return np.where(matters, 1 / np.clip(noise, LEAST_DIVISOR, 1 / fewest), nominal)


def dispersion_noise(estimate: Estimate, rows: Array) -> Array:
    """That of each contrast of dispersions alone, which are means of squares. It is 0 for the others."""
    noise = np.zeros(len(rows))
    is_dispersion = rows.any(axis=1) & ~rows[:, ~dispersions_of(estimate)].any(axis=1)
    if is_dispersion.any():
        pulls = rows[is_dispersion] @ estimate.inverse_hessian
        squares: Array = np.vecdot(pulls @ estimate.outer, pulls)
        pulls /= squares.clip(LEAST_DIVISOR)[:, None] ** 0.5
        noise[is_dispersion] = _noise(estimate, pulls[:, None])
    return noise


def joint_noise(estimate: Estimate, rows: Array) -> tuple[Array, int]:
    """That of several contrasts together, and their rank."""
    pull = rows @ estimate.inverse_hessian
    values, vectors = np.linalg.eigh(pull @ estimate.outer @ pull.T)
    kept = values > RANK_TOLERANCE * values[-1]
    if (q := int(kept.sum())) < 2:
        return np.zeros(1), 1
    whitened = (vectors[:, kept] / np.sqrt(values[kept])).T @ pull
    return _noise(estimate, whitened[None]), q


def _noise(estimate: Estimate, whitened: Array) -> Array:
    """For m sets of q whitened weights on the scores: shape (m, q, k)."""
    model, sample, q = estimate.model, estimate.sample, whitened.shape[1]

    def pulls(block: Block, units: Units) -> tuple[Array]:
        return (units.sum(whitened @ model.evaluate(estimate.theta[None], block, 1).scores[0]),)

    def fourth_powers(pulls: Array, counts: Array | None) -> Array:
        return weighted(np.sum(pulls**2, axis=1) ** 2, counts).sum(axis=-1)

    total = total_over_deviations(sample, pulls, fourth_powers, model.hints.block_rows)
    n = n_free = sample.n_units
    if (strata := sample.sampling.strata) is not None:  # the two deviations of a pair tell no more than one
        n = strata.sizes.sum()
        n_free = n - len(strata.sizes)
    return (n * total - q) / (n_free * q * (q + 1))
