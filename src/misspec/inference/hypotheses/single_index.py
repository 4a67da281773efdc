"""Quantities that are a function of one linear contrast, as an odds ratio is of its coefficient.

The contrast is far nearer to normal than the quantity, so its interval and test are carried over. Such a
quantity is recognised by its values alone, so that text and Python functions are treated alike.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.inference.estimates import Estimates
from misspec.inference.hypotheses.quantities import Quantities, classical_errors

SHARES = np.linspace(0, 1, 33)
"""The places along a stretch of a curve at which it is looked at."""
ZOOMS = 10
"""Each narrows a stretch sixteen-fold."""
AGREEMENT = 1e-7
"""Values that differ by this share of a move are the same, up to the error of a numerical gradient."""
ROUNDING = 1e-13
"""So are values that differ by this share of themselves."""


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
        params = np.tile(self.params, (len(changes), 1))
        params[:, self.pivot] += changes / self.contrast[self.pivot]
        # Rounding must not miss the zero of a lone coefficient, where a log or a ratio ends.
        if np.count_nonzero(self.contrast) == 1:
            params[changes == self.held_share - self.estimate, self.pivot] = 0.0 * self.params[self.pivot]
        return self.at(params)[:, self.place]

    @property
    def estimate(self) -> float:
        """Of the contrast."""
        used = self.contrast != 0
        return float(self.contrast[used] @ self.params[used]) + self.held_share

    @functools.cached_property
    def null(self) -> float | None:
        """The quantity where the contrast is zero, if it is monotone from the estimate to there."""
        values = self(-self.estimate * SHARES)
        with np.errstate(invalid="ignore"):
            rises = np.diff(values[:-1]) * np.sign(-self.estimate)
        if np.isnan(values).any() or (rises < -ROUNDING * abs(values[0])).any():
            return None
        return 0.0 if abs(values[-1]) < AGREEMENT * abs(values[1] - values[0]) else float(values[-1])

    def image(self, low: float, high: float) -> tuple[float, float]:
        """The least and greatest values of the quantity for changes from `low` to `high`."""
        if not np.isfinite([low, high]).all():
            return np.nan, np.nan
        return -self._highest(low, high, sign=-1), self._highest(low, high, sign=1)

    def _highest(self, low: float, high: float, sign: int) -> float:
        """Zoom in on a peak, a pole or the end of the domain. A value that never settles is infinite."""
        found: list[float] = []
        for _ in range(ZOOMS):
            changes = low + (high - low) * SHARES
            values = sign * self(changes)
            best = int(np.argmax(np.where(np.isnan(values), -np.inf, values)))
            found.append(values[best])
            if len(found) == 1 and best in (0, len(SHARES) - 1) and (np.diff(sign * values) >= 0).all():
                return float(values[best])
            low, high = changes[max(best - 1, 0)], changes[min(best + 1, len(SHARES) - 1)]
        early, late = found[ZOOMS // 2] - found[0], found[-1] - found[ZOOMS // 2]
        return np.inf if late > 0.1 * early + AGREEMENT * abs(found[0]) else float(max(found))

    def change_to(self, target: float) -> float | None:
        """The change that takes the quantity through a value, if it gets there without turning."""
        gap = self(np.zeros(1))[0] - target
        changes = -gap * np.append(0, 2.0 ** np.arange(-60, 61))
        left = (self(changes) - target) * np.sign(gap)
        crossing = int(np.argmax(~(left > 0)))
        has_turned = (np.diff(left[: crossing + 1]) > AGREEMENT * abs(gap)).any()
        is_limit = left[crossing] == 0 and not (left[crossing:] < 0).any()  # as exp underflows to 0
        if (left > 0).all() or has_turned or is_limit:
            return None
        for _ in range(ZOOMS + 1):
            before, past = changes[max(crossing - 1, 0)], changes[crossing]
            changes = before + (past - before) * SHARES
            left = (self(changes) - target) * np.sign(gap)
            crossing = int(np.argmax(~(left > 0)))
        return None if np.isnan(left[crossing]) else float(changes[crossing])

    def is_straight(self, scale: float) -> bool:
        """Looked at from afar too, since exp(b) is nearly straight across the interval of a tiny b."""
        steps = np.outer([-1, 1], scale * 10.0 ** np.arange(0, 19, 3)).ravel()
        here, near, far = np.split(self(np.concatenate([[0], steps, 2 * steps])), [1, 1 + len(steps)])
        bend = np.abs(far - 2 * near + here)
        return bool((bend < AGREEMENT * np.abs(near - here) + ROUNDING * np.abs(here)).all())


def curves_of(fit: Estimates, found: Quantities) -> dict[int, Curve]:
    """By its place, each quantity that is a function of one contrast, but not a straight one."""
    if found.is_linear:
        return {}
    sizes = np.where(fit.is_held, 0.0, np.abs(fit.values) + classical_errors(fit))
    moves = 0.05 * sizes * np.random.default_rng(0).uniform(-1, 1, (4, len(sizes)))
    moved_values = found.at(fit.values + moves)
    without_held = found.at(np.where(fit.is_held & np.isfinite(fit.values), 0.0, fit.values)[None])[0]
    curves = {}
    for place in np.flatnonzero(found.contrasts.any(axis=1)).tolist():
        contrast, value, moved = found.contrasts[place], found.values[place], moved_values[:, place]
        curve = Curve(found.at, place, fit.values, contrast, int(np.argmax(np.abs(contrast) * sizes)))
        on_curve, scale = curve(moves @ contrast), np.abs(contrast) @ sizes
        with np.errstate(all="ignore"):
            tolerance = AGREEMENT * (scale + np.abs(moved - value)) + ROUNDING * abs(value)
            agrees, is_undefined = np.abs(on_curve - moved) <= tolerance, np.isnan(on_curve) & np.isnan(moved)
            if not (agrees.any() and (agrees | is_undefined).all()) or curve.is_straight(scale):
                continue
            curves[place] = replace(curve, held_share=-(curve.change_to(without_held[place]) or 0.0))
    return curves


def solved(fit: Estimates, tested: Quantities) -> Quantities:
    """Restrictions such as exp(b) = 1 as the linear ones that they amount to. `at` is left as it was."""
    values = tested.values.copy()
    for place, curve in curves_of(fit, tested).items():
        with np.errstate(all="ignore"):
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
