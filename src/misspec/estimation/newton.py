"""Safeguarded Newton ascent, for one fit or many at once.

Steps and stopping rules use the Newton decrement g' H^-1 g, which does not depend on the parameters' units.
Near a true maximum it falls quadratically. Where the supremum is at infinity or on a bound, it falls only by
a steady factor while the steps keep their direction. That is how the search tells the two apart.

Thresholds on the decrement are in the log-likelihood's own units: see loglik_scale.py.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from misspec.core.arrays import Array
from misspec.core.matrices import unit_scale
from misspec.core.model import Model
from misspec.core.sample import Sample
from misspec.core.tolerances import (
    FINAL_DECREMENT,
    FLAT_EIGENVALUE,
    KINK_DISTANCE,
    LOGLIK_SUM_ROUNDING,
    NEGLIGIBLE_DECREMENT,
    NOISE_DECREMENT,
    SADDLE_EIGENVALUE,
    SAFE_PIVOT,
    SETTLED_LOG_DETERMINANT,
    SHORTEST_STEP,
    TRUSTED_DECREMENT,
    USER_LOGLIK_ERROR,
    VANISHED_LOGLIK,
)
from misspec.estimation.bounds import Coordinates, coordinates_of, is_bounded
from misspec.estimation.loglik_scale import LoglikUnits
from misspec.estimation.sums import Sums, loglik_sums

MOST_PASSES = 400
"""The most passes over the rows in one search."""
DRIFTING_STEPS = 4
"""This many steady steps in a row are a drift."""
MOST_RESTARTS = 4
"""Each allows for units a billion times smaller."""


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
    point: Array
    """The last point evaluated, in the search's coordinates. It is finite even if theta rounds to a bound."""
    step: Array
    """The step that would have come next, in those coordinates."""
    unit: Array
    """The typical unit of the log-likelihood."""
    is_on_kink: Array
    """Whether it ended where the slope jumps, and so is zero on neither side."""


def maximise(
    model: Model,
    sample: Sample,
    start: Array,
    members: Array | None = None,
    tolerance: float = FINAL_DECREMENT,
    enough: float = 0.0,
    coordinates: Coordinates | None = None,
    most_passes: int = MOST_PASSES,
) -> Ascent:
    """Climb from each row of `start`. In a batch of data sets, `members` says whose each row is.

    A climb also ends where the decrement falls below `enough`, for callers who need only the height.
    """
    with np.errstate(all="ignore"):
        search = _Search(model, sample, start, members, tolerance, coordinates or coordinates_of(model))
        for _ in range(most_passes):
            if enough:
                is_near = (search.status == Status.SEARCHING) & (search.decrement < enough)
                search.status[is_near] = Status.CONVERGED
            if not len(active := np.flatnonzero(search.status == Status.SEARCHING)):
                break
            search.advance(active)
        is_noise = (search.decrement < NOISE_DECREMENT * sample.n_rows * search.unit) & ~search.has_moved
        worth_taking = (search.status == Status.CONVERGED) & ~is_noise & ~search.is_on_kink
        theta = search.coordinates.to_theta(search.point + np.where(worth_taking[:, None], search.step, 0.0))
    return Ascent(
        theta, search.sums, search.status, search.point, search.step, search.unit, search.is_on_kink
    )


def search_from(model: Model, sample: Sample, start: Array) -> Ascent:
    """The climb of a fit. If the log-likelihood all but vanishes on the way, go on in its new units.

    That is either complete separation, or a start in far larger units than the data's. Only the second ends.
    """
    first = latest = maximise(model, sample, start[None])
    for _ in range(MOST_RESTARTS):
        if not latest.sums.magnitude[0] < VANISHED_LOGLIK * sample.n_rows * latest.unit[0]:
            break
        latest = maximise(model, sample, latest.theta)
    return latest if latest.status[0] == Status.CONVERGED else first


class _Search:
    """The state of each member of a batch. A pass tries one step for all that are still searching."""

    def __init__(
        self,
        model: Model,
        sample: Sample,
        start: Array,
        members: Array | None,
        tolerance: float,
        coordinates: Coordinates,
    ) -> None:
        self.model, self.sample, self.members, self.tolerance = model, sample, members, tolerance
        self.coordinates, self.units = coordinates, LoglikUnits(model, sample)
        self.point = coordinates.from_theta(start).copy()
        self.sums = loglik_sums(model, sample, start, members)
        self.first_magnitude = self.sums.magnitude.copy()
        self.unit = self.units.typical(self.sums.magnitude, self.first_magnitude)
        self.step = np.zeros_like(self.point)
        self.gradient = np.zeros_like(self.point)
        """That from which the step was found. Beside a kink, it mixes those of both sides."""
        self.is_on_kink = np.zeros(len(start), dtype=bool)
        self.length = np.ones(len(start))
        self.decrement = np.full(len(start), np.inf)
        self.log_determinant = np.full(len(start), np.nan)
        self.steady_steps = np.zeros(len(start), dtype=int)
        self.has_moved = np.zeros(len(start), dtype=bool)
        self.status = np.where(_finite(self.sums), Status.SEARCHING, Status.NON_FINITE)
        self._choose_step(np.flatnonzero(self.status == Status.SEARCHING))

    def advance(self, active: Array) -> None:
        length = self.length[active]
        trial = self.point[active] + length[:, None] * self.step[active]
        members = None if self.members is None else self.members[active]
        sums = loglik_sums(self.model, self.sample, self.coordinates.to_theta(trial), members)
        gain, expected = sums.loglik - self.sums.loglik[active], length * self.decrement[active]
        accepted = gain >= 0.2 * expected
        if not accepted.all():
            accepted |= self._rises_by_derivatives(active, trial, sums)
        accepted &= _finite(sums)

        if not accepted.all():
            failed = active[~accepted]
            vertex = np.nan_to_num(0.5 * expected / (expected - gain), nan=0.0)
            self.length[failed] *= np.clip(vertex[~accepted], 0.1, 0.5)
            unmoved = (trial == self.point[active]).all(axis=1) | (length < SHORTEST_STEP)
            self.status[active[~accepted & unmoved]] = Status.STUCK
            is_near = (length < 0.1) & (length * expected < KINK_DISTANCE**2 * self.unit[active])
            if (short := ~accepted & ~unmoved & is_near & _finite(sums)).any():
                self._follow_kink(active[short], self.coordinates.derivatives(trial, sums)[0][short])
        moved = active[accepted]
        self.point[moved], self.has_moved[moved] = trial[accepted], True
        for kept, new in zip(self.sums, sums, strict=True):
            kept[moved] = new[accepted]
        self.unit = self.units.typical(self.sums.magnitude, self.first_magnitude)
        self._choose_step(moved)

    def _rises_by_derivatives(self, active: Array, trial: Array, sums: Sums) -> Array:
        """Where rounding may hide a step's gain, judge it by the slope and curvature at its end."""
        step, length, decrement = self.step[active], self.length[active], self.decrement[active]
        gradient, hessian = self.coordinates.derivatives(trial, sums)
        slope = np.vecdot(gradient, step) / decrement  # both are 1 where the step began
        curvature = np.vecdot(step, (hessian @ step[..., None])[..., 0]) / decrement
        is_bowl = np.abs(curvature - 1) < 0.01

        shortfall = 0.2 * length * decrement - (sums.loglik - self.sums.loglik[active])
        magnitude, trusted = self.sums.magnitude[active], TRUSTED_DECREMENT * self.unit[active]
        is_close = shortfall <= LOGLIK_SUM_ROUNDING * magnitude + trusted * (decrement < trusted)
        has_overshot = (slope < -0.6) & ~is_bowl
        # A user's log-density may lose many digits to cancellation, and its derivatives far fewer.
        is_as_foreseen = (
            is_bowl & (np.abs(slope - (1 - length)) < 0.01) & (shortfall < USER_LOGLIK_ERROR * magnitude)
        )
        return (is_close & ~has_overshot) | is_as_foreseen

    def _follow_kink(self, which: Array, beyond: Array) -> None:
        """Where the gradient jumps just ahead, step along the ridge, by the shortest mix of the two sides'.

        If that mix is zero, the maximum is on the ridge (Kiwiel 1983).
        """
        gradient, unit = self.gradient[which], self.unit[which]
        sums = Sums(*(value[which] for value in self.sums))
        hessian = self.coordinates.derivatives(self.point[which], sums)[1]
        jump = beyond - gradient
        turn, curvature, _ = _newton_step(jump, hessian, unit)
        share = np.clip(-np.vecdot(gradient, turn) / np.vecdot(jump, turn), 0, 1)[:, None]
        is_kink = (np.vecdot(beyond, self.step[which]) < self.decrement[which] / 2) & (curvature > SAFE_PIVOT)

        which, unit = which[is_kink], unit[is_kink]
        self.gradient[which] += (share * jump)[is_kink]
        self.step[which] += (share * turn)[is_kink]
        mixed, step = self.gradient[which], self.step[which]
        self.decrement[which] = np.vecdot(mixed, step)
        self._limit_length(which)
        ended = which[self.decrement[which] < TRUSTED_DECREMENT * unit]
        self.step[ended] *= is_bounded(self.model) & (np.abs(self.step[ended]) > 0.5)  # on its way to a bound
        self.status[ended] = np.where(self.step[ended].any(axis=1), Status.DRIFTING, Status.CONVERGED)
        self.is_on_kink[ended] = True

    def _limit_length(self, which: Array) -> None:
        limits = self.coordinates.step_limits
        reach = 1.0 if limits is None else (limits / np.abs(self.step[which])).min(axis=1)
        self.length[which] = np.minimum(reach, 1.0)

    def _choose_step(self, which: Array) -> None:
        """Choose the next step from newly accepted points, or stop there."""
        point, unit = self.point[which], self.unit[which]
        gradient, hessian = self.coordinates.derivatives(point, Sums(*(value[which] for value in self.sums)))
        step, curvature, log_determinant = _newton_step(gradient, hessian, unit)
        decrement = np.vecdot(step, gradient)
        ratio = decrement / self.decrement[which]
        steady = (ratio > 0.1) & (ratio < 0.95) & (np.vecdot(step, self.step[which]) > 0)
        unsettled = np.abs(log_determinant - self.log_determinant[which]) > SETTLED_LOG_DETERMINANT

        self.gradient[which], self.step[which], self.decrement[which] = gradient, step, decrement
        self.log_determinant[which] = log_determinant
        self.steady_steps[which] = (self.steady_steps[which] + 1) * steady
        self._limit_length(which)

        enough = self.tolerance * self.sample.n_rows
        if ((decrement > max(enough, TRUSTED_DECREMENT) * unit) & (ratio < 0.95)).all():
            return  # all are far from any stop
        negligible = decrement < NEGLIGIBLE_DECREMENT * unit
        within_tolerance = (decrement < enough * unit) & ~steady
        is_unmoved = decrement <= np.vecdot(np.spacing(point) ** 2, hessian.diagonal(axis1=1, axis2=2))
        at_rounding = (negligible | is_unmoved) & ~(ratio < 0.95)
        finished = (within_tolerance | at_rounding) & ~(unsettled & (self.tolerance <= FINAL_DECREMENT))
        self.status[which[finished & (curvature > FLAT_EIGENVALUE)]] = Status.CONVERGED
        is_flat = (np.abs(curvature) <= FLAT_EIGENVALUE) & (decrement < TRUSTED_DECREMENT * unit)
        self.status[which[is_flat]] = Status.FLAT
        if (suspect := negligible & (self.steady_steps[which] >= DRIFTING_STEPS)).any():
            is_drifting = suspect & (decrement < NEGLIGIBLE_DECREMENT * self.units.finest(unit))
            self.status[which[is_drifting]] = Status.DRIFTING


class _Step(NamedTuple):
    move: Array
    curvature: Array
    """The least, with the Hessian scaled to unit diagonal."""
    log_determinant: Array
    """Of the Hessian."""


def _newton_step(gradient: Array, hessian: Array, unit: Array) -> _Step:
    """Newton's step, turned uphill wherever the surface is not concave."""
    scale = unit_scale(hessian)
    scaled = hessian * scale[:, :, None] * scale[:, None]
    pull = (gradient * scale)[..., None]
    log_diagonal = -2 * np.log(scale).sum(axis=1)
    try:
        pivots = np.linalg.cholesky(scaled).diagonal(axis1=1, axis2=2) ** 2
        if (pivots > SAFE_PIVOT).all():
            move = np.linalg.solve(scaled, pull)[..., 0] * scale
            return _Step(move, pivots.min(axis=1, initial=1.0), log_diagonal + np.log(pivots).sum(axis=1))
    except np.linalg.LinAlgError:
        pass
    values, vectors = np.linalg.eigh(np.clip(np.nan_to_num(scaled), -1e100, 1e100))
    along, sizes = (vectors.mT @ pull)[..., 0], np.maximum(np.abs(values), FLAT_EIGENVALUE)
    moves = along / sizes
    at_saddle = (values[:, 0] < -SADDLE_EIGENVALUE) & (np.vecdot(moves, along) < NEGLIGIBLE_DECREMENT * unit)
    moves[at_saddle, 0] = np.copysign(0.1 * np.sqrt(unit[at_saddle]), along[at_saddle, 0])
    move = (vectors @ moves[..., None])[..., 0] * scale
    return _Step(move, values[:, 0], log_diagonal + np.log(sizes).sum(axis=1))


def _finite(sums: Sums) -> Array:
    return np.isfinite(sums.loglik + sums.gradient.sum(axis=1) + sums.hessian.sum(axis=(1, 2)))
