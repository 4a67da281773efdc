"""Quantities that are a function of one linear contrast, as an odds ratio is of its coefficient.

The contrast is far nearer to normal than the quantity, so its interval and test are carried over. Such a
quantity is recognised by its values alone, so that text and Python functions are treated alike.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.tolerances import CURVE_AGREEMENT, CURVE_ROUNDING
from misspec.inference.estimates import Estimates
from misspec.inference.hypotheses.quantities import Quantities, classical_errors

SHARES = np.linspace(0, 1, 33)
"""The places along a stretch of a curve at which it is looked at."""
ZOOMS = 10
"""Each narrows a stretch sixteen-fold."""
APPROACH = 1 - np.array([1, 0.75, 0.5, 0.25, 0.1, 1e-3, 1e-5, 1e-7, 0])
"""The places at which it is looked at on the way to the contrast's zero, where a log or a ratio ends."""
DOUBLINGS = np.append(0, 2.0 ** np.arange(-60, 61))
"""The multiples of a first guess at which a value is sought."""


@dataclass(frozen=True, eq=False)
class Curve:
    """A quantity against the change in its contrast, which is scaled so that the slope is 1 at 0."""

    at: Callable[[Array], Array]
    place: int
    """Which of the values of `at` it is."""
    params: Array
    contrast: Array
    pivot: int
    """The parameter that is moved to change the contrast."""
    held_share: float = 0.0
    """What parameters on a bound add to the contrast."""

    def __call__(self, changes: Array) -> Array:
        return self.at(self._moved(changes))[:, self.place]

    def _moved(self, changes: Array) -> Array:
        params = np.tile(self.params, (len(changes), 1))
        params[:, self.pivot] += changes / self.contrast[self.pivot]
        return params

    @property
    def estimate(self) -> float:
        """Of the contrast."""
        used = self.contrast != 0
        return float(self.contrast[used] @ self.params[used]) + self.held_share

    @functools.cached_property
    def null(self) -> float | None:
        """The quantity where the contrast is zero, if it is monotone from the estimate to there."""
        values = self(-self.estimate * APPROACH)
        start, (near, nearer, nearest, end) = values[0], values[-4:]
        with np.errstate(invalid="ignore"):
            rises = np.diff(values[:-1]) * np.sign(-self.estimate)
        is_flat = near == nearest and abs(near - start) > CURVE_AGREEMENT * abs(
            start
        )  # as max(b, 1) is below 1
        if is_flat or not (rises >= -CURVE_ROUNDING * abs(start)).all():
            return None
        # Rounding can miss the zero itself, so a pole or a root there is told from the approach.
        if (last_step := abs(nearest - nearer)) > 0.5 * abs(nearer - near) + CURVE_ROUNDING * abs(near):
            return float(np.sign(nearest - nearer) * np.inf)
        limit = float(f"{end if np.isfinite(end) else nearest:.12g}")
        return 0.0 if abs(limit) < 0.2 * last_step else limit

    def image(self, low: float, high: float) -> tuple[float, float]:
        """The least and greatest values of the quantity for changes from `low` to `high`."""
        if not np.isfinite([low, high]).all():
            return np.nan, np.nan
        values = self(low + (high - low) * SHARES[::4])
        if np.isfinite(values).all() and (np.diff(values) >= 0).all():
            return values[0], values[-1]
        ends = [-self._highest(low, high, sign=-1), self._highest(low, high, sign=1)]
        if low <= -self.estimate <= high and self.null is not None:
            ends.append(self.null)  # which zooming comes near, but does not reach
        return min(ends), max(ends)

    def _highest(self, low: float, high: float, sign: int) -> float:
        """Zoom in on a peak, a pole or the end of the domain. A value that never settles is infinite."""
        found: list[float] = []
        for _ in range(ZOOMS):
            changes = low + (high - low) * SHARES
            values = sign * self(changes)
            best = int(np.argmax(np.where(np.isnan(values), -np.inf, values)))
            found.append(values[best])
            low, high = changes[max(best - 1, 0)], changes[min(best + 1, len(SHARES) - 1)]
        if np.isinf(found[0]):  # as a log is at the bound where an interval ends
            return float(found[0])
        early, late = found[ZOOMS // 2] - found[0], found[-1] - found[ZOOMS // 2]
        return np.inf if late > 0.1 * early + CURVE_AGREEMENT * abs(found[0]) else float(max(found))

    @np.errstate(all="ignore")
    def change_to(self, target: float) -> float | None:
        """The change that takes the quantity to a value: directly, or else past a pole behind it."""
        if (change := self._direct_change_to(target)) is not None:
            return change
        gap = self(np.zeros(1))[0] - target
        away = self(gap * DOUBLINGS) * np.sign(gap)
        falls = np.diff(away) < -CURVE_AGREEMENT * np.abs(away[1:])
        if not falls.any():
            return None
        past = gap * DOUBLINGS[1:][falls][:1]
        rest = replace(self, params=self._moved(past)[0])._direct_change_to(target)
        return None if rest is None else float(past[0] + rest)

    def _direct_change_to(self, target: float) -> float | None:
        gap = self(np.zeros(1))[0] - target
        if gap == 0:
            return 0.0
        changes = -gap * DOUBLINGS
        for zoom in range(ZOOMS + 3):
            left = (self(changes) - target) * np.sign(gap)
            # A step that seems to turn back may have passed the value, and then a pole or a peak.
            stops = ~(left > 0) | (
                np.diff(left, prepend=left[0]) > CURVE_ROUNDING * abs(target) + CURVE_AGREEMENT * left
            )
            stop = int(np.argmax(stops if stops.any() else -left))
            if zoom == 0 and not (stops & (left != 0)).any():
                return None  # never reached, or only as exp underflows to 0
            before, change = changes[max(stop - 2, 0)], changes[stop]
            changes = before + (change - before) * SHARES
        return float(change) if (left <= 10 * CURVE_AGREEMENT * abs(gap)).any() else None

    def is_straight(self, scale: float) -> bool:
        """Looked at from afar too, since exp(b) is nearly straight across the interval of a tiny b."""
        steps = np.outer([-1, 1], scale * 10.0 ** np.arange(0, 19, 6)).ravel()
        here, near, far = np.split(self(np.concatenate([[0], steps, 2 * steps])), [1, 1 + len(steps)])
        bend = np.abs(far - 2 * near + here)
        return bool((bend < CURVE_AGREEMENT * np.abs(near - here) + CURVE_ROUNDING * np.abs(here)).all())


def curves_of(fit: Estimates, found: Quantities) -> dict[int, Curve]:
    """By its place, each quantity that is a function of one contrast, but not a straight one."""
    if found.is_linear:
        return {}
    sizes = np.where(fit.is_held, 0.0, np.abs(fit.values) + classical_errors(fit))
    # Short moves stay in the domain. Long ones find the other parameters in such as max(a, b).
    reach = np.repeat([0.05, 1.0], 4)[:, None]
    moves = reach * sizes * np.random.default_rng(0).uniform(-1, 1, (len(reach), len(sizes)))
    moved_values = found.at(fit.values + moves)
    without_held = found.at(np.where(fit.is_held & np.isfinite(fit.values), 0.0, fit.values)[None])[0]
    curves = {}
    for place in np.flatnonzero(found.contrasts.any(axis=1)).tolist():
        contrast, value, moved = found.contrasts[place], found.values[place], moved_values[:, place]
        curve = Curve(found.at, place, fit.values, contrast, int(np.argmax(np.abs(contrast) * sizes)))
        on_curve, scale = curve(moves @ contrast), np.abs(contrast) @ sizes
        with np.errstate(all="ignore"):
            rounding = CURVE_ROUNDING * abs(value) * reach[:, 0] / reach.min()
            tolerance = CURVE_AGREEMENT * (scale + np.abs(moved - value)) + rounding
            agrees = np.abs(on_curve - moved) <= tolerance
            is_undefined = ~np.isfinite(on_curve) & ~np.isfinite(moved)
            if not (agrees.any() and (agrees | is_undefined).all()) or curve.is_straight(scale):
                continue
            if found.held:
                curve = replace(curve, held_share=-(curve.change_to(without_held[place]) or 0.0))
        curves[place] = curve
    return curves


def solved(fit: Estimates, tested: Quantities) -> Quantities:
    """Restrictions such as exp(b) = 1 as the linear ones that they amount to. `at` is left as it was."""
    values = tested.values.copy()
    for place, curve in curves_of(fit, tested).items():
        if (change := curve.change_to(0.0)) is not None:
            values[place] = -change
    return replace(tested, values=values)


def straightened(fit: Estimates, found: Quantities, curves: dict[int, Curve]) -> Quantities:
    """The quantities with each of the curves replaced by its tangent."""
    places, free = list(curves), ~fit.is_held

    def at(params: Array) -> Array:
        values = np.array(found.at(params))
        changes = (params[:, free] - fit.values[free]) @ found.contrasts[places][:, free].T
        values[:, places] = found.values[places] + changes
        return values

    return replace(found, at=at, is_linear=len(curves) == len(found.labels)) if curves else found
