"""The likelihood with the absorbed effects at their best values, and Newton's method for finding them.

As theta moves, the effects follow it. So the linear predictor moves along the design's residuals from the
dummies, and the scores and Hessian are those of an ordinary regression on those residuals.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.matrices import unit_scale
from misspec.core.tolerances import ABSORBED_DECREMENT, FLAT_EIGENVALUE, RECOMPUTED_ROUNDING, VALUE_ROUNDING
from misspec.errors import EstimationError
from misspec.models.absorbed.projection import Grouping, Projection
from misspec.models.families.family import Family
from misspec.models.index_terms import IndexTerms, Partials
from misspec.models.regression.model import LARGEST_AUXILIARY_STEP

MOST_STEPS = 100
"""Of Newton's method."""
LONGEST_EFFECT_STEP = 4.0
"""In logs or log-odds, or else in a row's standard errors."""
MOST_HALVINGS = 60
"""Of one step."""


@dataclass(frozen=True, eq=False)
class Point:
    """Values of theta and of the effects, with how the linear predictor moves when the effects follow."""

    theta: Array
    predictor: Array
    within: Array
    """Its derivative in the slopes: the design's residuals, shape (k, n)."""
    drift: Array | None = None
    """Its derivative in each auxiliary parameter, unless that is zero."""

    @property
    def auxiliary(self) -> Array:
        return self.theta[len(self.within) :]

    def change(self, move: Array) -> Array:
        """That of the linear predictor, for a move in theta."""
        change = move[: len(self.within)] @ self.within
        return change if self.drift is None else change + move[len(self.within) :] @ self.drift

    def density(self, family: Family, block: Block, order: int) -> IndexTerms:
        """The family's own derivatives, with the effects held still."""
        extras = {name: block.column(name) for name in family.columns}
        predictors = [self.predictor[None], *self.auxiliary[:, None, None]]
        designs = [self.within, *[np.ones((1, len(block)))] * len(family.auxiliary)]
        return family.terms(designs, block.column("y"), predictors, extras, order)

    def following(self, density: IndexTerms) -> IndexTerms:
        """The same with the effects following theta."""
        designs = [self.within, *density.stored[1:]]
        return IndexTerms(designs, lambda: density.loglik, _along_drift(density, self.drift))


@dataclass(frozen=True, eq=False)
class Step:
    """Newton's step from a point. Only at the last are the point's `within` and `drift` up to date."""

    point: Point
    move: Array
    """In theta."""
    change: Array
    """In the linear predictor."""
    is_last: bool
    """Whether it is too short to matter."""


@dataclass(frozen=True, eq=False)
class Panel:
    """All the rows of one data set."""

    family: Family
    block: Block
    groupings: Sequence[Grouping]

    @functools.cached_property
    def weights(self) -> Array:
        return self.block.row_weights.reshape(-1)

    def weighted(self, values: Array) -> Array:
        """From a derivative of shape (1, n) or (1, 1) to one of shape (n,)."""
        if self.block.multiplier is None:
            return np.broadcast_to(values[0], len(self.block))
        return values[0] * self.weights

    def projection(self, density: IndexTerms) -> Projection:
        curvature = -self.weighted(density.derivative(2)[0, 0])
        if curvature.min() < -RECOMPUTED_ROUNDING * curvature.max():
            raise EstimationError(
                f"The {self.family.name} log-likelihood is not concave in these rows, so an absorbed effect "
                "can have several best values. Write the factors into the formula with C(), or choose "
                "another family."
            )
        return Projection(self.groupings, curvature)

    def steps(self, point: Point, tilt: Array | None) -> Iterator[Step]:
        """Newton's steps, which end early if none leads uphill.

        They maximise the log-likelihood less `tilt` @ theta. Without a tilt, only the effects move.
        """
        density = point.density(self.family, self.block, 2)
        for _ in range(MOST_STEPS):
            yield (step := self._step(point, density, tilt))
            if step.is_last or (found := self._uphill(step, density, tilt)) is None:
                return
            point, density = found

    def at_best_effects(self, point: Point) -> Point | None:
        """None if they are not found."""
        for step in self.steps(point, None):
            if step.is_last:
                return replace(step.point, predictor=step.point.predictor + step.change)
        return None

    def _step(self, point: Point, density: IndexTerms, tilt: Array | None) -> Step:
        projection, slope = self.projection(density), self.weighted(density.slopes[0])
        pulls = [slope] if tilt is None else [slope, *self._couplings(point, density, projection)]
        sums = projection.sums(pulls)
        coefficients = projection.solved(sums, pulls)
        explained = sums @ coefficients.T
        effects, move, decrement = coefficients[0], np.zeros_like(point.theta), explained[0, 0]
        farthest = projection.farthest(effects)
        if tilt is not None:  # the effects are eliminated from the joint system
            gradient = density.gradient(self.block.multiplier)[0] - tilt - explained[1:, 0]
            move = _ascent(gradient, self._plain_hessian(point, density, pulls[1:]) - explained[1:, 1:])
            effects, decrement = effects - move @ coefficients[1:], decrement + move @ gradient

        # The scores' spread over the curvature is the unit in which a quasi-likelihood's gains count.
        curvature, total = projection.weights.sum(), self.weights.sum()
        unit = (slope @ density.slopes[0][0]) / curvature
        rounding = curvature * (VALUE_ROUNDING * max(point.predictor.max(), -point.predictor.min())) ** 2
        is_last = bool(decrement <= ABSORBED_DECREMENT * unit * total + rounding)
        reach = LONGEST_EFFECT_STEP * (1.0 if self.family.discrete else np.sqrt(total / curvature))
        if self.family.traits.least_squares:
            is_last = True
        elif farthest > reach and not is_last:
            # Some effect lies in a flat tail. More curvature in its rows holds it back, and theta waits.
            damped = Projection(self.groupings, projection.weights + np.abs(slope) / reach)
            return Step(point, np.zeros_like(move), damped.fitted([slope])[0], is_last=False)
        change = projection.spread(effects) + move[: len(point.within)] @ point.within
        if is_last:
            following = coefficients[1:]
            if tilt is None:
                following = projection.coefficients(self._couplings(point, density, projection))
            point = self._refreshed(point, projection, following)
        return Step(point, move, change, is_last)

    def _couplings(self, point: Point, density: IndexTerms, projection: Projection) -> list[Array]:
        """Each row's entries of the Hessian that join its linear predictor to theta."""
        second = density.derivative(2)
        n_drifting = 0 if self.family.traits.least_squares else len(point.auxiliary)
        crossed = [-self.weighted(second[0, j + 1]) for j in range(n_drifting)]
        return [*(x * projection.weights for x in point.within), *crossed]

    def _plain_hessian(self, point: Point, density: IndexTerms, couplings: Sequence[Array]) -> Array:
        """That of theta, with the effects held still."""
        if len(point.auxiliary):
            return density.hessian(self.block.multiplier)[0]
        return np.array([point.within @ line for line in couplings])

    def _refreshed(self, point: Point, projection: Projection, coefficients: Array) -> Point:
        """From the `_couplings`' regressions on the dummies."""
        k = len(point.within)
        lines = projection.less_fitted([*point.within, *np.zeros((len(coefficients) - k, 1))], coefficients)
        return replace(point, within=lines[:k], drift=lines[k:] if len(lines) > k else None)

    def _uphill(self, step: Step, density: IndexTerms, tilt: Array | None) -> tuple[Point, IndexTerms] | None:
        point, before = step.point, self.weighted(density.loglik)
        least = before.sum() - RECOMPUTED_ROUNDING * np.abs(before).sum()
        longest = np.abs(step.move[len(point.within) :]).max(initial=LARGEST_AUXILIARY_STEP)
        for length in LARGEST_AUXILIARY_STEP / longest * 0.5 ** np.arange(MOST_HALVINGS):
            move, change = length * step.move, length * step.change
            trial = replace(point, theta=point.theta + move, predictor=point.predictor + change)
            density = trial.density(self.family, self.block, 2)
            if self.weighted(density.loglik).sum() - (0 if tilt is None else tilt @ move) >= least:
                return trial, density
        return None


def _ascent(gradient: Array, hessian: Array) -> Array:
    """Newton's move, turned uphill wherever the surface is not concave."""
    scale = unit_scale(hessian)
    values, vectors = np.linalg.eigh(np.nan_to_num(hessian * np.outer(scale, scale)))
    along = (gradient * scale) @ vectors / np.maximum(np.abs(values), FLAT_EIGENVALUE)
    return scale * (vectors @ along)


def _along_drift(density: IndexTerms, drift: Array | None) -> Iterator[Partials]:
    """The chain rule, order by order: each auxiliary parameter acts directly, or through the predictor."""
    for order in (1, 2, 3):
        partials = density.derivative(order)
        keys = itertools.combinations_with_replacement(range(len(density.stored)), order)
        yield partials if drift is None else {key: _chained(partials, key, drift) for key in keys}


def _chained(partials: Partials, key: tuple[int, ...], drift: Array) -> Array:
    total = np.zeros((1, drift.shape[1]))
    for route in itertools.product(*((j, 0) if j else (0,) for j in key)):
        term = partials.get(tuple(sorted(route)), np.zeros((1, 1)))
        for j, taken in zip(key, route, strict=True):
            term = term if j == taken else term * drift[j - 1]
        total += term
    return total
