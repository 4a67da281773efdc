"""Intervals that stay inside a parameter's bounds."""

import numpy as np

from misspec.core.arrays import Array
from misspec.estimation.bounds import BoundedCoordinates


@np.errstate(all="ignore")
def interval_ends(centres: Array, margins: Array, lower: Array, upper: Array) -> Array:
    """The centres plus and minus the margins, on the log or logit scale where there are bounds: shape (m, 2).

    That scale stretches without limit near a bound. So an interval that would reach the bound ends there, as
    its test implies, and on the other side it grows only by the rest of its margin.
    """
    room = np.column_stack([centres - lower, upper - centres])
    sides, coordinates = np.array([[-1], [1]]), BoundedCoordinates(None, lower, upper)
    point, within = coordinates.from_theta(centres), np.minimum(margins, room.min(axis=1))
    ends = coordinates.to_theta(point + sides * within / coordinates.slope(point)) + sides * (
        margins - within
    )
    ends = np.where(margins >= room.T, [lower, upper], np.clip(ends, lower, upper))
    return ends.T
