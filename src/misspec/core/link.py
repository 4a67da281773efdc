"""The scale on which bounded parameters have no bounds."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from misspec.core.arrays import Array


@dataclass(frozen=True, eq=False)
class Link:
    """The log of the distance to a single bound, the logit of the place between two, or else theta itself."""

    lower: Array
    upper: Array

    def _cases(self, both: Array, above: Array, below: Array, neither: Array | float) -> Array:
        has_lower, has_upper = np.isfinite(self.lower), np.isfinite(self.upper)
        return np.where(has_lower, np.where(has_upper, both, above), np.where(has_upper, below, neither))

    def __call__(self, theta: Array) -> Array:
        above, below = np.log(theta - self.lower), -np.log(self.upper - theta)
        return self._cases(above + below, above, below, theta)

    def inverse(self, point: Array) -> Array:
        inside = self.lower + (self.upper - self.lower) * expit(point)
        return self._cases(inside, self.lower + np.exp(point), self.upper - np.exp(-point), point)

    def slope(self, point: Array) -> Array:
        """The derivative of the `inverse`."""
        inside = (self.upper - self.lower) * expit(point) * expit(-point)
        return self._cases(inside, np.exp(point), np.exp(-point), 1.0)

    def bend(self, point: Array) -> Array:
        """Its second derivative over its first."""
        return self._cases(-np.tanh(point / 2), np.ones(1), -np.ones(1), 0.0)

    def derivatives(self, point: Array, gradient: Array, hessian: Array) -> tuple[Array, Array]:
        """From the gradient and minus the Hessian in theta, those on this scale."""
        return chained(gradient, hessian, self.slope(point), self.bend(point))


def chained(gradient: Array, hessian: Array, slope: Array, bend: Array) -> tuple[Array, Array]:
    """The chain rule, where each parameter is a function of one other, with this `slope` and `bend`."""
    gradient = gradient * slope
    hessian = hessian * slope[..., None] * slope[..., None, :]
    return gradient, hessian - (gradient * bend)[..., None] * np.eye(slope.shape[-1])
