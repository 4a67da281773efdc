"""Decide whether a search ended at a maximum that supports inference, and if not, say why."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import HasCells, Reduced, Reducible
from misspec.core.matrices import is_definite, unit_scale
from misspec.core.model import Model
from misspec.core.sample import Sample
from misspec.core.terms import Terms
from misspec.core.tolerances import (
    CURVATURE_STEP,
    DRIFT_ROUNDING,
    EXACT_FIT,
    LEAST_ROW_GAIN,
    ONWARD_LOSS,
    PERFECT_ROW,
    SAME_LOGLIK,
    VANISHING_SCORE,
    WEAK_EIGENVALUE,
)
from misspec.errors import (
    ConvergenceError,
    EstimationError,
    IdentificationError,
    SeparationError,
    listing,
    row_listing,
)
from misspec.estimation.bounds import coordinates_of, is_bounded
from misspec.estimation.loglik_scale import LoglikUnits
from misspec.estimation.newton import Ascent, Status
from misspec.estimation.sums import (
    Sums,
    loglik_sums,
    score_weights,
    total_gradient,
    total_loglik,
    total_terms,
)

SCORE_RANK_ROWS = 10_000
"""If so many rows have scores in every direction, so have all."""


def diagnose(
    model: Model, sample: Sample, start: Array, ascent: Ascent, outer: Array | None = None
) -> Reduced | None:
    """Return None at a regular maximum and the reduced model at a boundary. Otherwise raise.

    `outer` is the rows' sum of g g' at the end of the search, if the caller has it.
    """
    with np.errstate(all="ignore"):
        status, theta = Status(ascent.status[0]), ascent.theta[0]
        if status is Status.NON_FINITE:
            raise _non_finite(model, sample, theta)
        surface = _Surface(model, sample, start, ascent)
        if status is not Status.CONVERGED and (ascent.sums.hessian[0].diagonal() < 0).all():
            raise _no_convergence(model, surface.moving(surface.travelled), ascent)
        row_errors = unit_scale(ascent.sums.hessian[0]) * np.sqrt(sample.n_rows * surface.unit)
        if (row_errors < EXACT_FIT * np.abs(theta)).any():
            raise EstimationError(
                "The model fits the data exactly, to within rounding, so the likelihood has no maximum and "
                "there is no error to estimate. Check that the response is not constant or computed from "
                "the terms."
            )
        if status is Status.CONVERGED:
            weak = surface.irregular_directions(outer)
            if not weak.size:
                return None
        elif status in (Status.FLAT, Status.DRIFTING):
            weak = surface.flat_directions()
        else:
            raise _no_convergence(model, surface.moving(surface.travelled), ascent)

        for direction in surface.possible_drifts(weak, ascent.step[0] if status is Status.DRIFTING else None):
            if surface.is_drift(direction):
                moving = surface.moving(direction)
                reduced = model.reduced(theta, moving) if isinstance(model, Reducible) else None
                if reduced and reduced.is_reached(sample):
                    return reduced
                raise _no_maximum(model, moving, surface.rows_gaining(direction))
        if status is Status.DRIFTING and not weak.size:  # a maximum so flat that Newton's method crawls to it
            weak = ascent.step.T
        raise _unidentified(model, theta, weak, surface.scale)


class _Surface:
    """The log-likelihood around the end of a search, in the search's own coordinates."""

    def __init__(self, model: Model, sample: Sample, start: Array, ascent: Ascent) -> None:
        self.model, self.sample, self.start, self.theta = model, sample, start, ascent.theta
        self.coordinates = coordinates_of(model)
        self.point, self.sums, self.unit = ascent.point[0], ascent.sums, ascent.unit[0]
        self.travelled = self.point - self.coordinates.from_theta(start)
        self.hessian = self.coordinates.derivatives(ascent.point, ascent.sums)[1][0]
        self.scale = unit_scale(self.hessian)

    @functools.cached_property
    def finest_unit(self) -> Array:
        return LoglikUnits(self.model, self.sample).finest(self.unit)

    @functools.cached_property
    def typical_move(self) -> Array:
        """A length for each coordinate that has its units: the move that an average row would notice.

        A drift takes the curvature away, so that at the start counts too. Bounded coordinates have no units.
        """
        first = loglik_sums(self.model, self.sample, self.start[None])
        relative = [
            np.abs(sums.hessian[0].diagonal()) / (self.sample.n_rows * unit)
            for sums, unit in ((first, self._unit_of(first)), (self.sums, self.unit))
        ]
        curvature = np.fmax(*relative)
        has_no_length = is_bounded(self.model) | ~(curvature > 0) | np.isinf(curvature)
        return np.where(has_no_length, 1.0, curvature**-0.5)

    def _unit_of(self, sums: Sums) -> Array:
        return LoglikUnits(self.model, self.sample).typical(sums.magnitude[0], sums.magnitude[0])

    def moving(self, direction: Array) -> dict[str, float]:
        """The user's parameters that change along a direction, and the sign of each change."""
        basis = self.model.reported_at(self.theta[0])[1]
        change = basis @ direction / np.linalg.norm(basis * self.typical_move, axis=1)
        return {
            name: float(np.sign(c))
            for name, c in zip(self.model.names, change, strict=True)
            if abs(c) > 0.01 * np.abs(change).max()
        }

    def _after(self, total: Callable[[Model, Sample, Array], Array], moves: Array) -> Array:
        """A total over the rows after each move, a row of `moves`."""
        theta = self.coordinates.to_theta(self.point + moves)
        batches = np.array_split(theta, -(-len(theta) // self.model.hints.batch_size(self.sample.n_rows)))
        return np.concatenate([total(self.model, self.sample, batch) for batch in batches])

    def flat_directions(self) -> Array:
        values, vectors = np.linalg.eigh(np.nan_to_num(self.hessian * self.scale * self.scale[:, None]))
        return vectors[:, values < WEAK_EIGENVALUE] * self.scale[:, None]

    def irregular_directions(self, outer: Array | None) -> Array:
        """Directions in which no row has a score, and the surface is not the bowl that the Hessian says.

        A dummy for a single row has no score either, but is a proper bowl.
        """
        if outer is None:
            outer = self._outer(self.sample.thinned(self.model.hints.pilot_rows or SCORE_RANK_ROWS))
        if not self._scoreless(outer).size or not (weak := self._scoreless(self._outer(self.sample))).size:
            return np.empty((len(self.point), 0))
        weak = weak / self.coordinates.slope(self.point)[:, None]
        curvatures = np.abs(np.sum(weak * (self.hessian @ weak), axis=0))
        moves = (CURVATURE_STEP * weak * np.sqrt(self.finest_unit / curvatures)).T
        moves = np.vstack([moves, -moves])
        gradients = self._after(total_gradient, moves) * self.coordinates.slope(self.point + moves)
        fall = -np.vecdot(gradients, moves).reshape(2, -1) / (CURVATURE_STEP**2 * self.finest_unit)
        return weak[:, ~((fall > 0.5) & (fall < 2)).all(axis=0)]

    def _outer(self, sample: Sample) -> Array:
        def outer(terms: Terms, block: Block) -> Array:
            return terms.outer(score_weights(block))[0]

        return total_terms(self.model, sample, self.theta, outer, order=1)

    def _scoreless(self, outer: Array) -> Array:
        scale = unit_scale(self.sums.hessian[0])
        scaled = outer * scale * scale[:, None]
        if is_definite(scaled - VANISHING_SCORE * np.trace(scaled) * np.eye(len(scale))):
            return np.empty((len(scale), 0))
        values, vectors = np.linalg.eigh(np.nan_to_num(scaled, posinf=0, neginf=0))
        return vectors[:, ~(values > VANISHING_SCORE * values[-1])] * scale[:, None]

    def possible_drifts(self, weak: Array, last_step: Array | None) -> Iterator[Array]:
        """The ways that the search may have been running off, each as long as the way it has come."""
        for span in [weak] if last_step is None else [last_step[:, None], weak]:
            plain = span / self.typical_move[:, None]
            plain /= np.abs(plain).max(axis=0)
            if plain.size and np.isfinite(plain).all() and np.isfinite(self.travelled).all():
                yield self.typical_move * (
                    plain @ np.linalg.lstsq(plain, self.travelled / self.typical_move)[0]
                )

    def is_drift(self, direction: Array) -> bool:
        """Going on costs nothing, while going back does."""
        onward, back = self._after(total_loglik, np.outer([0.25, -1], direction)) - self.sums.loglik[0]
        rounding = DRIFT_ROUNDING * self.sums.magnitude[0]
        is_onward_free = onward > -ONWARD_LOSS * self.unit - rounding
        is_back_free = back > -SAME_LOGLIK * self.finest_unit - rounding
        return bool(is_onward_free and not is_back_free)

    def rows_gaining(self, direction: Array) -> Array:
        """The rows whose fit the drift has made perfect."""
        least = LEAST_ROW_GAIN * self.finest_unit

        def gaining(terms: Terms, block: Block) -> list[Array]:
            now, onward, back = terms.loglik * block.row_weights
            slack = least + np.fmin(ONWARD_LOSS * (now - back), PERFECT_ROW * self.unit)
            return [block.rows[(now - back > least) & (np.abs(onward - now) < slack) & (now > -slack)]]

        theta = self.coordinates.to_theta(self.point + np.outer([0, 0.25, -1], direction))
        return np.concatenate(total_terms(self.model, self.sample, theta, gaining, order=0))


def _no_maximum(model: Model, moving: dict[str, float], rows: Array) -> EstimationError:
    where = listing((f"{name} {'rises' if sign > 0 else 'falls'}" for name, sign in moving.items()), most=12)
    if not len(rows):
        return EstimationError(
            f"There is no maximum: the likelihood keeps rising as {where} to the end of its range. "
            + (model.hints.advice.get("no maximum") or "Remove or fix that part of the model.")
        )
    return SeparationError(
        f"Separation: there is no finite estimate, because the likelihood keeps rising as {where} without "
        f"limit. That predicts {len(rows):,} of the {model.observations} perfectly: {row_listing(rows)}. "
        "Remove the term, merge the level with another, or leave those rows out."
    )


def _unidentified(model: Model, theta: Array, weak: Array, scale: Array) -> IdentificationError:
    basis = model.reported_at(theta)[1]
    change = np.abs(basis @ weak) / np.linalg.norm(basis * scale, axis=1)[:, None]
    involved = (change > 0.01 * change.max(axis=0)).any(axis=1)
    names = [name for name, is_involved in zip(model.names, involved, strict=True) if is_involved]
    remedy = "Remove or fix a parameter, or add data that can tell them apart."
    if isinstance(model, HasCells) and (cells := model.empty_cells(weak / np.abs(weak).max(axis=0))):
        remedy = (
            f"The rows say nothing about {listing(cells)}, as when a cell is empty, or has only zeros in a "
            "hurdle model. Merge levels, remove that term, or fit a group's rows by themselves."
        )
    return IdentificationError(
        f"The model is not identified: the likelihood is flat in {listing(names, most=12)}, so other values "
        f"fit as well. {remedy}"
    )


def _no_convergence(model: Model, moving: dict[str, float], ascent: Ascent) -> ConvergenceError:
    values = dict(zip(model.names, model.reported_at(ascent.theta[0])[0], strict=True))
    where = listing(f"{name} = {values[name]:.4g}" for name in moving or values)
    return ConvergenceError(
        f"The search did not converge. It stopped at {where}, with log-likelihood "
        f"{ascent.sums.loglik[0]:.6g}. The likelihood may have no maximum, as when the model fits the data "
        "exactly, or it may not be smooth. "
        f"{model.hints.advice.get('convergence', '')}".strip()
    )


def _non_finite(model: Model, sample: Sample, theta: Array) -> EstimationError:
    def bad_rows(terms: Terms, block: Block) -> tuple[list[Array], list[Array]]:
        derivatives = terms.scores[0].sum(axis=0) + terms.traces(np.eye(len(theta))[None, None])[0, 0]
        return [block.rows[~np.isfinite(terms.loglik[0])]], [block.rows[~np.isfinite(derivatives)]]

    values, derivatives = map(np.concatenate, total_terms(model, sample, theta[None], bad_rows))
    what, rows = (
        ("log-likelihood is", values) if len(values) else ("log-likelihood's derivatives are", derivatives)
    )
    where = f"in {row_listing(rows)}" if len(rows) else "when added up"
    advice = (
        model.hints.advice.get("non-finite") or "Look for extreme values in those rows, or rescale the data."
    )
    return EstimationError(f"At the start values the {what} not finite {where}. {advice}")
