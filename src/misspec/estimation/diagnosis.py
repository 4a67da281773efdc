"""Decide whether a search ended at a maximum that supports inference, and if not, say why."""

import numpy as np

from misspec.arrays import Array
from misspec.data.blocks import Block
from misspec.data.sample import Sample
from misspec.errors import (
    ConvergenceError,
    EstimationError,
    IdentificationError,
    SeparationError,
    listing,
    row_listing,
)
from misspec.estimation.bounds import coordinates_of
from misspec.estimation.newton import Ascent, Status
from misspec.estimation.sums import score_weights, total_loglik, total_terms
from misspec.models.base import Model, Reduced
from misspec.models.matrices import is_definite, unit_scale
from misspec.models.terms import Terms

GLIMPSE_ROWS = 10_000
SUSPECT = 1e-9
"""Scores this small in some direction, beside the curvature there, call for a closer look."""
PROBE = 0.01
"""How many standard errors to move for that look."""


def diagnose(model: Model, sample: Sample, start: Array, ascent: Ascent) -> Reduced | None:
    """Return None at a regular maximum and the reduced model at a boundary. Otherwise raise."""
    with np.errstate(all="ignore"):
        status, theta = Status(ascent.status[0]), ascent.theta[0]
        if status is Status.NON_FINITE:
            raise _non_finite(model, sample, theta)
        if status is not Status.CONVERGED and (ascent.sums.hessian[0].diagonal() < 0).all():
            raise _no_convergence(model, theta - start, ascent)
        if (unit_scale(ascent.sums.hessian[0]) < 1e-14 * np.abs(theta)).any():
            raise EstimationError(
                "The model fits the data exactly, to within rounding, so the likelihood has no maximum and "
                "there is no error to estimate. Check that the response is not constant or computed from "
                "the terms."
            )
        surface = _Surface(model, sample, start, ascent)
        if status is Status.CONVERGED:
            weak = surface.irregular_directions()
            if not weak.size:
                return None
        elif status in (Status.FLAT, Status.DRIFTING):
            weak = surface.flat_directions()
        else:
            raise _no_convergence(model, surface.point - surface.start, ascent)

        for direction in surface.possible_drifts(weak, ascent.step[0] if status is Status.DRIFTING else None):
            if surface.is_drift(direction):
                moving = _moving(model, direction)
                if (reduced := model.reduced(theta, moving)) and reduced.is_reached(sample):
                    return reduced
                raise _no_maximum(model, moving, surface.rows_gaining(direction))
        if status is Status.DRIFTING and not weak.size:  # a maximum so flat that Newton's method crawls to it
            weak = ascent.step.T
        raise _unidentified(model, weak, surface.scale)


class _Surface:
    """The log-likelihood around the end of a search, in the search's own coordinates."""

    def __init__(self, model: Model, sample: Sample, start: Array, ascent: Ascent) -> None:
        self.model, self.sample, self.theta = model, sample, ascent.theta
        self.coordinates = coordinates_of(model)
        self.start, self.point = self.coordinates.from_theta(np.stack([start, ascent.theta[0]]))
        self.sums = ascent.sums
        self.hessian = self.coordinates.derivatives(self.point[None], ascent.sums)[1][0]
        self.scale = unit_scale(self.hessian)

    def change(self, moves: Array) -> Array:
        """The change in log-likelihood from each move, a row of `moves`."""
        theta = self.coordinates.to_theta(self.point + moves)
        batches = np.array_split(theta, -(-len(theta) // self.model.batch_size(self.sample.n_rows)))
        return (
            np.concatenate([total_loglik(self.model, self.sample, batch) for batch in batches])
            - self.sums.loglik[0]
        )

    def flat_directions(self) -> Array:
        values, vectors = np.linalg.eigh(self.hessian * np.outer(self.scale, self.scale))
        return vectors[:, values < 1e-10] * self.scale[:, None]

    def irregular_directions(self) -> Array:
        """Directions in which no row has a score, and the surface is not the bowl that the Hessian says.

        A dummy for a single row has no score either, but is a proper bowl.
        """
        if (
            not self._scoreless(self.sample.thinned(self.model.pilot_rows or GLIMPSE_ROWS)).size
            or not (weak := self._scoreless(self.sample)).size
        ):
            return np.empty((len(self.point), 0))
        weak = weak / self.coordinates.slope(self.point)[:, None]
        moves = (PROBE * weak / np.sqrt(np.abs(np.sum(weak * (self.hessian @ weak), axis=0)))).T
        fall = -np.stack([self.change(moves), self.change(-moves)]) / (0.5 * PROBE**2)
        return weak[:, ~((fall > 0.5) & (fall < 2)).all(axis=0)]

    def _scoreless(self, sample: Sample) -> Array:
        def outer(terms: Terms, block: Block) -> Array:
            return terms.outer(score_weights(block))[0]

        scale = unit_scale(self.sums.hessian[0])
        scaled = total_terms(self.model, sample, self.theta, outer, order=1) * np.outer(scale, scale)
        if is_definite(scaled - SUSPECT * np.trace(scaled) * np.eye(len(scale))):
            return np.empty((len(scale), 0))
        values, vectors = np.linalg.eigh(scaled)
        return vectors[:, ~(values > SUSPECT * values[-1])] * scale[:, None]

    def possible_drifts(self, weak: Array, last_step: Array | None) -> list[Array]:
        """The ways that the search may have been running off, each as long as the way it has come."""
        travelled = self.point - self.start
        spans = [weak] if last_step is None else [last_step[:, None], weak]
        spans = [span / np.abs(span).max(axis=0) for span in spans if span.size]
        return [span @ np.linalg.lstsq(span, travelled)[0] for span in spans]

    def is_drift(self, direction: Array) -> bool:
        """Going on costs nothing, while going back does."""
        onward, back = self.change(np.stack([0.25 * direction, -direction]))
        return bool(onward > -1e-4 and not back > -1e-6)

    def rows_gaining(self, direction: Array) -> Array:
        """The rows whose fit the drift has made perfect."""

        def gaining(terms: Terms, block: Block) -> list[Array]:
            now, onward, back = terms.loglik
            return [block.rows[(now - back > 1e-5) & (np.abs(onward - now) < 1e-5) & (now > -1e-5)]]

        theta = self.coordinates.to_theta(self.point + np.outer([0, 0.25, -1], direction))
        return np.concatenate(total_terms(self.model, self.sample, theta, gaining, order=0))


def _moving(model: Model, direction: Array) -> dict[str, float]:
    """The user's parameters that change along a direction, and the sign of each change."""
    change = model.basis @ direction / np.linalg.norm(model.basis, axis=1)
    return {
        name: float(np.sign(c))
        for name, c in zip(model.names, change, strict=True)
        if abs(c) > 0.01 * np.abs(change).max()
    }


def _no_maximum(model: Model, moving: dict[str, float], rows: Array) -> EstimationError:
    where = listing((f"{name} {'rises' if sign > 0 else 'falls'}" for name, sign in moving.items()), most=12)
    if not len(rows):
        return EstimationError(
            f"There is no maximum: the likelihood keeps rising as {where} to the end of its range. "
            + (model.hint("no maximum") or "Remove or fix that part of the model.")
        )
    return SeparationError(
        f"Separation: there is no finite estimate, because the likelihood keeps rising as {where} without "
        f"limit. That predicts {len(rows):,} of the {model.observations} perfectly: {row_listing(rows)}. "
        "Remove the term, merge the level with another, or leave those rows out."
    )


def _unidentified(model: Model, weak: Array, scale: Array) -> IdentificationError:
    change = np.abs(model.basis @ weak) / np.linalg.norm(model.basis * scale, axis=1)[:, None]
    involved = (change > 0.01 * change.max(axis=0)).any(axis=1)
    names = [name for name, is_involved in zip(model.names, involved, strict=True) if is_involved]
    return IdentificationError(
        f"The model is not identified: the likelihood is flat in {listing(names, most=12)}, so other values "
        "fit as well. Remove or fix a parameter, or add data that can tell them apart."
    )


def _no_convergence(model: Model, travelled: Array, ascent: Ascent) -> ConvergenceError:
    values = dict(zip(model.names, model.basis @ ascent.theta[0], strict=True))
    where = listing(f"{name} = {values[name]:.4g}" for name in _moving(model, travelled) or values)
    return ConvergenceError(
        f"The search did not converge. It stopped at {where}, with log-likelihood "
        f"{ascent.sums.loglik[0]:.6g}. The likelihood may have no maximum, as when the model fits the data "
        "exactly, or it may not be smooth. "
        f"{model.hint('convergence')}".strip()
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
    advice = model.hint("non-finite") or "Look for extreme values in those rows, or rescale the data."
    return EstimationError(f"At the start values the {what} not finite {where}. {advice}")
