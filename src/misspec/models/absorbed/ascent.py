"""Newton's method for the effects and theta together. Each step takes one pass over the rows."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from misspec.core.arrays import Array
from misspec.core.matrices import unit_scale
from misspec.core.tolerances import (
    ABSORBED_DECREMENT,
    ABSORBED_ROUGH_RESIDUAL,
    FLAT_EIGENVALUE,
    RECOMPUTED_ROUNDING,
    VALUE_ROUNDING,
)
from misspec.errors import EstimationError
from misspec.models.absorbed.equations import Equations
from misspec.models.absorbed.groupings import Products, Sums, less_fitted, products, spread, sums
from misspec.models.absorbed.profile import Panel, Panels, Point
from misspec.models.families.counts import poisson_logpdf
from misspec.models.families.family import Family
from misspec.models.index_terms import IndexTerms
from misspec.models.regression.incidental import is_normal
from misspec.models.regression.model import LARGEST_AUXILIARY_STEP

MOST_STEPS = 100
"""Of Newton's method."""
LONGEST_EFFECT_STEP = 4.0
"""In logs or log-odds, or else in a row's standard errors."""
MOST_HALVINGS = 60
"""Of one step."""
SLOW_FALL = 0.1
"""On the way to infinity, a step leaves more than this share of the decrement."""


@dataclass(frozen=True, eq=False)
class Shift:
    """A change in theta and in the effects."""

    move: Array
    effects: Array | None = None

    def plus(self, length: float, step: Shift) -> Shift:
        assert step.effects is not None
        so_far = 0.0 if self.effects is None else self.effects
        return Shift(self.move + length * step.move, so_far + length * step.effects)

    def change(self, panel: Panel) -> Array:
        """That of the linear predictor."""
        within = panel.block.columns["within"].T
        change = self.move[: len(within)] @ within
        return change if self.effects is None else change + spread(panel.groupings, self.effects)

    def predictor(self, panel: Panel) -> Array:
        start = panel.block.columns["predictor"]
        return start if self.effects is None else start + self.change(panel)


@dataclass(frozen=True, eq=False)
class Step:
    """Newton's step from the place that has been `reached` since the start."""

    reached: Shift
    step: Shift
    decrement: float
    is_last: bool
    """Whether it is too short to matter."""
    is_slow: bool
    """Whether the decrement fell as slowly as it does on the way to infinity."""
    loglik: float
    hessian: Array
    """That of theta with the effects following it. It is empty while theta is held."""
    following: Array
    """The coefficients of the `_couplings` on the dummies. The last step always has them."""

    def taken(self) -> Step:
        return replace(self, reached=self.reached.plus(1.0, self.step))

    def columns(self, panel: Panel) -> dict[str, Array]:
        """Those of the point that has been reached."""
        within = panel.block.columns["within"].T
        k, zeros = len(within), np.zeros((len(self.following) - len(within), 1))
        lines = less_fitted(panel.groupings, [*within, *zeros], self.following)
        columns = {"predictor": self.reached.predictor(panel), "within": lines[:k]}
        return columns | {"drift": lines[k:]} if len(lines) > k else columns


class _Pass(NamedTuple):
    """What a step needs of the rows, with the effects held still."""

    loglik: float
    magnitude: float
    weight: float
    curvature: float
    spread: float
    """The weighted sum of squared slopes."""
    extremes: list[tuple[float, float, float]]
    """The least and greatest curvature and the largest predictor, in each block."""
    products: Products
    sums: Sums
    """Of the slopes, and then of any couplings."""
    gradient: Array | None
    hessian: Array | None


@dataclass(frozen=True, eq=False)
class Ascent:
    """From `theta`, at which the rows hold their linear predictor, it maximises loglik - `tilt` @ theta."""

    panels: Panels
    theta: Array
    tilt: Array | None
    """Without one, only the effects move."""

    @property
    def family(self) -> Family:
        return self.panels.panel_of.family

    def steps(self) -> Iterator[Step]:
        """They end early if none leads uphill."""
        reached = Shift(np.zeros_like(self.theta))
        seen, before = self._pass(reached), np.inf
        for _ in range(MOST_STEPS):
            yield (step := self._step(reached, seen, before))
            if step.is_last or (found := self._uphill(step, seen)) is None:
                return
            (reached, seen), before = found, step.decrement

    def last(self) -> Step | None:
        """None if there is no end."""
        return next((step for step in self.steps() if step.is_last), None)

    def _pass(self, at: Shift) -> _Pass:
        return _Pass(*self.panels.total(functools.partial(_measure, self.theta, at, self.tilt is not None)))

    def _step(self, reached: Shift, seen: _Pass, before: float) -> Step:
        """`before` is the last decrement."""
        least, greatest, _ = np.transpose(seen.extremes)
        if least.min() < -RECOMPUTED_ROUNDING * greatest.max():
            raise EstimationError(
                f"The {self.family.name} log-likelihood is not concave in these rows, so an absorbed effect "
                "can have several best values. Write the factors into the formula with C(), or choose "
                "another family."
            )
        equations = Equations(Products(*seen.products))
        is_rough = not (equations.is_small or is_normal(self.family))
        step, alone = self._newton(reached, seen, before, equations, ABSORBED_ROUGH_RESIDUAL * is_rough)
        if is_rough and (step.is_last or step.is_slow):
            step, alone = self._newton(reached, seen, before, equations, 0.0)
        if step.is_last and not len(step.following):
            couplings = self.panels.total(functools.partial(_coupling_sums, self.theta, reached))
            return replace(step, following=equations.solved(Sums(*couplings))[0])
        if step.is_last or is_normal(self.family):
            return step
        reach = LONGEST_EFFECT_STEP * (1.0 if self.family.discrete else np.sqrt(seen.weight / seen.curvature))
        if self._moves_beyond(reach, alone):
            return replace(step, step=Shift(np.zeros_like(self.theta), self._damped(reached, reach)))
        if self.family.logpdf is poisson_logpdf and not self.panels.panel_of.has_slopes:
            return replace(step, step=_in_logs(step.step, seen, equations))
        return step

    def _newton(
        self, reached: Shift, seen: _Pass, before: float, equations: Equations, precision: float
    ) -> tuple[Step, Array]:
        """Also the effects' step if theta were held."""
        coefficients, explained = equations.solved(Sums(*seen.sums), precision)
        alone, following = coefficients[0], coefficients[1:]
        step, decrement, hessian = Shift(np.zeros_like(self.theta), alone), explained[0, 0], np.empty((0, 0))
        if self.tilt is not None:  # the effects are eliminated from the joint system
            assert seen.gradient is not None
            assert seen.hessian is not None
            explained = np.pad(explained, (0, len(self.theta) - len(following)))
            gradient, hessian = seen.gradient - self.tilt - explained[1:, 0], seen.hessian - explained[1:, 1:]
            move = _ascent(gradient, hessian)
            step = Shift(move, alone - move[: len(following)] @ following)
            decrement += move @ gradient

        # The scores' spread over the curvature is the unit in which a quasi-likelihood's gains count.
        unit = seen.spread / seen.curvature
        rounding = seen.curvature * (VALUE_ROUNDING * max(size for _, _, size in seen.extremes)) ** 2
        is_last = bool(decrement <= ABSORBED_DECREMENT * unit * seen.weight + rounding)
        is_last |= is_normal(self.family) and self.tilt is None
        is_slow = bool(decrement > SLOW_FALL * before)
        return Step(reached, step, decrement, is_last, is_slow, seen.loglik, hessian, following), alone

    def _moves_beyond(self, reach: float, effects: Array) -> bool:
        layout = self.panels.panel_of
        if not layout.has_slopes and len(layout.factors) * np.abs(effects).max() <= reach:
            return False
        return max(self.panels.total(lambda panel: [np.abs(spread(panel.groupings, effects)).max()])) > reach

    def _damped(self, at: Shift, reach: float) -> Array:
        """Some effect lies in a flat tail. More curvature in its rows holds it back, and theta waits."""
        theta = self.theta

        def weights_and_pulls(panel: Panel) -> tuple[Array, list[Array]]:
            density = _point(theta, at, panel).density(panel.family, panel.block, 2)
            slope = panel.weighted(density.slopes[0])
            return panel.curvature(density) + np.abs(slope) / reach, [slope]

        equations, of_slopes = self.panels.regression(weights_and_pulls)
        return equations.solved(of_slopes)[0][0]

    def _uphill(self, step: Step, before: _Pass) -> tuple[Shift, _Pass] | None:
        least, move = before.loglik - RECOMPUTED_ROUNDING * before.magnitude, step.step.move
        longest = np.abs(move[len(move) - len(self.family.auxiliary) :]).max(initial=LARGEST_AUXILIARY_STEP)
        for length in LARGEST_AUXILIARY_STEP / longest * 0.5 ** np.arange(MOST_HALVINGS):
            seen = self._pass(trial := step.reached.plus(length, step.step))
            if seen.loglik - (0 if self.tilt is None else length * self.tilt @ move) >= least:
                return trial, seen
        return None


def towards_best_effects(panel: Panel, point: Point, most_steps: int) -> Point:
    """Only the linear predictor is brought up to date."""
    panels = Panels.of(panel, point)
    *_, last = itertools.islice(Ascent(panels, point.theta, None).steps(), most_steps)
    return replace(point, predictor=last.taken().reached.predictor(panels.panel_of(panels.sample.table)))


def at_best_effects(panel: Panel, point: Point) -> Point | None:
    """For a block that has all the rows. None if they are not found."""
    panels = Panels.of(panel, point)
    if (last := Ascent(panels, point.theta, None).last()) is None:
        return None
    found = last.taken().columns(panels.panel_of(panels.sample.table))
    return Point(point.theta, found["predictor"], found["within"], found.get("drift"))


def _in_logs(step: Shift, seen: _Pass, equations: Equations) -> Shift:
    """A Poisson effect that Newton's method would move by d, if nothing else moved, is best at log(1 + d)."""
    assert step.effects is not None
    scores = [tallies.dense()[0] for tallies in Sums(*seen.sums).tallies]
    first, *others = (own * root[0, 0] ** 2 for own, root in zip(scores, equations.roots, strict=True))
    # The first factor takes the change that all rows share. Only the others' falls are sure to lead uphill.
    shared = scores[0].sum() / seen.curvature
    falls = [np.where(own < min(shared, 0), (own - shared) / (1 + shared), 0.0) for own in others]
    changes = np.maximum(np.concatenate([first, *falls]), np.expm1(-LONGEST_EFFECT_STEP))
    return Shift(step.move, step.effects + np.log1p(changes) - changes)


def _point(theta: Array, at: Shift, panel: Panel) -> Point:
    return replace(Point.of(theta + at.move, panel.block), predictor=at.predictor(panel))


def _measure(theta: Array, at: Shift, has_theta: bool, panel: Panel) -> _Pass:
    point, weights = _point(theta, at, panel), panel.block.multiplier
    density = point.density(panel.family, panel.block, 2)
    loglik, slope = panel.weighted(density.loglik), panel.weighted(density.slopes[0])
    curvature = panel.curvature(density)
    couplings: list[Array] = []
    gradient = hessian = None
    if has_theta or is_normal(panel.family):  # whose first step is its last
        couplings = _couplings(panel, point, density, curvature)
    if has_theta:
        gradient = density.gradient(weights)[0]
        if len(point.auxiliary):
            hessian = density.hessian(weights)[0]
        else:
            hessian = np.array([point.within @ line for line in couplings])
    return _Pass(
        loglik.sum(),
        np.abs(loglik).sum(),
        len(slope) if weights is None else weights.sum(),
        curvature.sum(),
        slope @ density.slopes[0][0],
        [(curvature.min(), curvature.max(), max(point.predictor.max(), -point.predictor.min()))],
        products(panel.groupings, curvature),
        sums(panel.groupings, [slope, *couplings]),
        gradient,
        hessian,
    )


def _coupling_sums(theta: Array, at: Shift, panel: Panel) -> Sums:
    point = _point(theta, at, panel)
    density = point.density(panel.family, panel.block, 2)
    return sums(panel.groupings, _couplings(panel, point, density, panel.curvature(density)))


def _couplings(panel: Panel, point: Point, density: IndexTerms, curvature: Array) -> list[Array]:
    """Each row's entries of the Hessian that join its linear predictor to theta. Sigma moves no effect."""
    n_drifting = 0 if is_normal(panel.family) else len(point.auxiliary)
    crossed = [-panel.weighted(density.derivative(2)[0, j + 1]) for j in range(n_drifting)]
    return [*(x * curvature for x in point.within), *crossed]


def _ascent(gradient: Array, hessian: Array) -> Array:
    """Newton's move, turned uphill wherever the surface is not concave."""
    scale = unit_scale(hessian)
    values, vectors = np.linalg.eigh(np.nan_to_num(hessian * np.outer(scale, scale)))
    along = (gradient * scale) @ vectors / np.maximum(np.abs(values), FLAT_EIGENVALUE)
    return scale * (vectors @ along)
