"""Safeguarded Newton ascent, for one fit or many at once.

Steps and stopping rules use the Newton decrement g' H^-1 g, which does not depend on units. Near a true
maximum it falls quadratically. Where the supremum is at infinity or on a bound, it falls only by a steady
factor while the steps keep their direction. That is how the search tells the two apart.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from misspec.arrays import Array
from misspec.data.sample import Sample
from misspec.estimation.bounds import coordinates_of
from misspec.estimation.sums import Sums, loglik_sums
from misspec.models.base import Model
from misspec.models.matrices import unit_scale

MOST_PASSES = 400
TOLERANCE = 1e-21
"""The decrement per observation at which to stop. The last Hessian is then right to about 1e-11."""
ROUNDING = 1e-24
"""A last step with a smaller one is noise, and is left out so that an exact start stays exact."""
NEGLIGIBLE = 1e-9
"""A decrement below this is no gain worth having."""
TRUSTED = 1e-5
"""Below this decrement the quadratic model is more exact than a difference of log-likelihoods."""
FLAT = 1e-13
"""The least eigenvalue of the Hessian, scaled to unit diagonal, that is more than rounding."""
DRIFTING_STEPS = 4


class Status(IntEnum):
    SEARCHING = 0
    CONVERGED = 1
    DRIFTING = 2
    """The likelihood creeps up as the parameters run off."""
    FLAT = 3
    """Nothing more to gain, and no curvature in some direction."""
    STUCK = 4
    """No step uphill was found."""
    NON_FINITE = 5
    """The likelihood or a derivative is not finite at the start."""


@dataclass(frozen=True, eq=False)
class Ascent:
    """Where the search ended. Each array has a leading batch axis."""

    theta: Array
    sums: Sums
    status: Array
    step: Array
    """The step that would have come next, in the search's coordinates."""


def maximise(
    model: Model,
    sample: Sample,
    start: Array,
    members: Array | None = None,
    tolerance: float = TOLERANCE,
    enough: float = 0.0,
) -> Ascent:
    """Climb from each row of `start`. In a batch of data sets, `members` says whose each row is.

    A climb also ends where the decrement falls below `enough`, for callers who need only the height.
    """
    with np.errstate(all="ignore"):
        search = _Search(model, sample, start, members, tolerance * sample.nobs)
        for _ in range(MOST_PASSES):
            if enough:
                is_near = (search.status == Status.SEARCHING) & (search.decrement < enough)
                search.status[is_near] = Status.CONVERGED
            if not len(active := np.flatnonzero(search.status == Status.SEARCHING)):
                break
            search.advance(active)
        worth_taking = (search.status == Status.CONVERGED) & (search.decrement > ROUNDING * sample.nobs)
        theta = search.coordinates.to_theta(search.point + np.where(worth_taking[:, None], search.step, 0.0))
    return Ascent(theta, search.sums, search.status, search.step)


class _Search:
    """The state of each member of a batch. A pass tries one step for all that are still searching."""

    def __init__(
        self, model: Model, sample: Sample, start: Array, members: Array | None, tolerance: float
    ) -> None:
        self.model, self.sample, self.members, self.tolerance = model, sample, members, tolerance
        self.coordinates = coordinates_of(model)
        self.point = self.coordinates.from_theta(start).copy()
        self.sums = loglik_sums(model, sample, start, members)
        self.step = np.zeros_like(self.point)
        self.length = np.ones(len(start))
        self.decrement = np.full(len(start), np.inf)
        self.steady_steps = np.zeros(len(start), dtype=int)
        self.status = np.where(_finite(self.sums), Status.SEARCHING, Status.NON_FINITE)
        self._aim(np.flatnonzero(self.status == Status.SEARCHING))

    def advance(self, active: Array) -> None:
        length, decrement = self.length[active], self.decrement[active]
        trial = self.point[active] + length[:, None] * self.step[active]
        members = None if self.members is None else self.members[active]
        sums = loglik_sums(self.model, self.sample, self.coordinates.to_theta(trial), members)
        before = self.sums.loglik[active]
        gain, expected = sums.loglik - before, length * decrement
        slack = 1e-13 * np.abs(before) + TRUSTED * (decrement < TRUSTED)
        accepted = _finite(sums) & (gain >= 0.2 * expected - slack)

        if not accepted.all():
            failed = active[~accepted]
            vertex = np.nan_to_num(0.5 * expected / (expected - gain), nan=0.0)
            self.length[failed] *= np.clip(vertex[~accepted], 0.1, 0.5)
            unmoved = (trial == self.point[active]).all(axis=1) | (length < 1e-40)
            self.status[active[~accepted & unmoved]] = Status.STUCK
        moved = active[accepted]
        self.point[moved] = trial[accepted]
        for kept, new in zip(self.sums, sums, strict=True):
            kept[moved] = new[accepted]
        self._aim(moved)

    def _aim(self, which: Array) -> None:
        """Choose the next step from newly accepted points, or stop there."""
        point = self.point[which]
        gradient, hessian = self.coordinates.derivatives(point, Sums(*(value[which] for value in self.sums)))
        step, curvature = ascent_step(gradient, hessian)
        decrement = np.vecdot(step, gradient)
        ratio = decrement / self.decrement[which]
        steady = (ratio > 0.1) & (ratio < 0.95) & (np.vecdot(step, self.step[which]) > 0)
        steady_steps = (self.steady_steps[which] + 1) * steady

        self.step[which], self.decrement[which], self.steady_steps[which] = step, decrement, steady_steps
        limits = self.coordinates.step_limits
        self.length[which] = 1.0 if limits is None else np.minimum((limits / np.abs(step)).min(axis=1), 1.0)

        negligible = decrement < NEGLIGIBLE
        if (negligible | (curvature <= FLAT) | (decrement < self.tolerance)).any():
            at_rounding = negligible & (ratio >= 0.95)
            finished = ((decrement < self.tolerance) & ~steady) | at_rounding
            self.status[which[finished & (curvature > FLAT)]] = Status.CONVERGED
            self.status[which[(np.abs(curvature) <= FLAT) & (decrement < TRUSTED)]] = Status.FLAT
            self.status[which[negligible & (steady_steps >= DRIFTING_STEPS)]] = Status.DRIFTING


def ascent_step(gradient: Array, hessian: Array) -> tuple[Array, Array]:
    """Newton's step, turned uphill wherever the surface is not concave, and the least scaled curvature."""
    scale = unit_scale(hessian)
    scaled = hessian * scale[:, :, None] * scale[:, None]
    pull = (gradient * scale)[..., None]
    try:
        pivots = np.linalg.cholesky(scaled).diagonal(axis1=1, axis2=2).min(axis=1, initial=1.0) ** 2
        if (pivots > 1e-7).all():
            return np.linalg.solve(scaled, pull)[..., 0] * scale, pivots
    except np.linalg.LinAlgError:
        pass
    values, vectors = np.linalg.eigh(np.clip(np.nan_to_num(scaled), -1e100, 1e100))
    along = (vectors.swapaxes(1, 2) @ pull)[..., 0]
    moves = along / np.maximum(np.abs(values), FLAT)
    at_saddle = (values[:, 0] < -1e-6) & (np.vecdot(moves, along) < NEGLIGIBLE)
    moves[at_saddle, 0] = np.copysign(0.1, along[at_saddle, 0])
    return (vectors @ moves[..., None])[..., 0] * scale, values[:, 0]


def _finite(sums: Sums) -> Array:
    return np.isfinite(sums.loglik + sums.gradient.sum(axis=1) + sums.hessian.sum(axis=(1, 2)))
