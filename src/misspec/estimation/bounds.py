"""Coordinates without bounds or restrictions, used only while searching. Inference is on theta."""

from dataclasses import dataclass

import numpy as np

from misspec.core.arrays import Array
from misspec.core.link import Link
from misspec.core.model import Model
from misspec.estimation.sums import Sums

BOUNDED_STEP = 3.0
"""The furthest that one step moves a bounded parameter's coordinate."""


@dataclass(frozen=True, eq=False)
class Coordinates:
    """theta itself, for a model with no bounds."""

    step_limits: Array | None

    def from_theta(self, theta: Array) -> Array:
        return theta

    def to_theta(self, point: Array) -> Array:
        return point

    def slope(self, point: Array) -> Array:
        """The derivative of theta in each coordinate."""
        return np.ones_like(point)

    def derivatives(self, point: Array, sums: Sums) -> tuple[Array, Array]:
        """The gradient and minus the Hessian in these coordinates."""
        return sums.gradient, sums.hessian


@dataclass(frozen=True, eq=False)
class BoundedCoordinates(Coordinates):
    link: Link

    def from_theta(self, theta: Array) -> Array:
        return self.link(theta)

    def to_theta(self, point: Array) -> Array:
        return self.link.inverse(point)

    def slope(self, point: Array) -> Array:
        return self.link.slope(point)

    def derivatives(self, point: Array, sums: Sums) -> tuple[Array, Array]:
        return self.link.derivatives(point, sums.gradient, sums.hessian)


@dataclass(frozen=True, eq=False)
class Subspace(Coordinates):
    """The weights of the columns of `span` in a move from `origin`. Out of bounds, theta is NaN."""

    model: Model
    origin: Array
    span: Array

    def from_theta(self, theta: Array) -> Array:
        return np.linalg.lstsq(self.span, (theta - self.origin).T)[0].T

    def to_theta(self, point: Array) -> Array:
        theta = self.origin + point @ self.span.T
        return np.where(inside_bounds(self.model, theta)[..., None], theta, np.nan)

    def derivatives(self, point: Array, sums: Sums) -> tuple[Array, Array]:
        return sums.gradient @ self.span, self.span.T @ sums.hessian @ self.span


def coordinates_of(model: Model) -> Coordinates:
    if model.bounds is None or not (bounded := is_bounded(model)).any():
        return Coordinates(model.hints.step_limits)
    limits = np.where(
        bounded, BOUNDED_STEP, np.inf if model.hints.step_limits is None else model.hints.step_limits
    )
    return BoundedCoordinates(limits, Link(*model.bounds))


def is_bounded(model: Model) -> Array:
    """Which parameters have a bound."""
    return np.asarray(np.isfinite(np.stack(model.bounds)).any(axis=0) if model.bounds else False)


def inside_bounds(model: Model, theta: Array) -> Array:
    """Which members of a batch are strictly inside the model's bounds."""
    lower, upper = model.bounds or (-np.inf, np.inf)
    return np.all((lower < theta) & (theta < upper), axis=-1)
