"""Intervals that stay inside a parameter's bounds."""

import numpy as np

from misspec.core.arrays import Array
from misspec.core.link import Link


@np.errstate(all="ignore")
def interval_ends(centres: Array, margins: Array, lower: Array, upper: Array) -> Array:
    """The centres plus and minus the margins, on the log or logit scale where there are bounds: shape (m, 2).

    That scale stretches without limit near a bound. So an interval that would reach the bound ends there, as
    its test implies, and on the other side it grows only by the rest of its margin.
    """
    room = np.column_stack([centres - lower, upper - centres])
    sides, link = np.array([[-1], [1]]), Link(lower, upper)
    point, within = link(centres), np.minimum(margins, room.min(axis=1))
    ends = link.inverse(point + sides * within / link.slope(point)) + sides * (margins - within)
    ends = np.where(margins >= room.T, [lower, upper], np.clip(ends, lower, upper))
    return ends.T
