"""Find the rows that say nothing about the slopes, because an absorbed effect fits them perfectly."""

import numpy as np

from misspec.core.arrays import Array
from misspec.core.tolerances import FULL_LEVERAGE, SEPARATING_STEP
from misspec.models.absorbed.profile import Panel
from misspec.models.absorbed.projection import Projection

SATURATING_PREDICTOR = 40.0
"""Here a chance has rounded to 1."""


def escapes(panel: Panel) -> Array | None:
    """-1 or 1 for a row whose fit improves all the way to that infinity, else 0. None if all are 0."""
    family, columns = panel.family, panel.block.columns
    y, extras = columns["y"], {name: columns[name] for name in family.columns}
    sides = np.zeros(len(y))
    if family.censoring:
        sides += family.censoring(y, **extras)
    elif family.discrete:
        if family.mean:
            far = np.full(1, SATURATING_PREDICTOR), *np.zeros((len(family.auxiliary), 1))
            sides[y == family.mean(*far, **extras)] = 1
        sides[y == 0] = -1
    return sides if sides.any() else None


def lone_rows(panel: Panel) -> Array:
    """Singletons, and rows that their level's own slopes fit exactly."""
    counts, found = panel.block.counts, np.zeros(len(panel.block), dtype=bool)
    for grouping in panel.groupings:
        if grouping.slopes:
            repeats = np.ones(len(found)) if counts is None else counts
            found |= Projection([grouping], repeats).leverages(counts) > 1 - FULL_LEVERAGE
        elif (is_single := grouping.tally(counts) == 1).any():
            found |= is_single.take(grouping.codes)
    return found


def one_sided_rows(panel: Panel) -> Array:
    """Those of a level in which all rows escape the same way, as when all its counts are zero."""
    found = np.zeros(len(panel.block), dtype=bool)
    if (sides := escapes(panel)) is not None:
        for grouping in panel.groupings:
            found |= (np.abs(grouping.tally(sides)) == grouping.tally()).take(grouping.codes)
    return found


def separated_rows(sides: Array, change: Array) -> Array | None:
    """The rows that a change of the linear predictor takes towards a perfect fit, if it moves no others."""
    gains = sides * change
    largest = gains.max()
    if np.max(np.abs(change) - gains) < SEPARATING_STEP * largest:
        return gains > SEPARATING_STEP**0.5 * largest
    return None
