"""Find the rows that say nothing about the slopes, because an absorbed effect fits them perfectly."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from misspec.core.arrays import Array
from misspec.core.tolerances import FULL_LEVERAGE, SEPARATING_STEP
from misspec.models.absorbed.ascent import Shift
from misspec.models.absorbed.groupings import leverages
from misspec.models.absorbed.profile import Panel, Panels
from misspec.models.absorbed.tallies import Tallies
from misspec.models.families.family import Family

SATURATING_PREDICTOR = 40.0
"""Here a chance has rounded to 1."""

type Rule = Callable[[Panel], Array]
"""It marks some rows."""


def can_escape(family: Family) -> bool:
    return bool(family.censoring or family.discrete)


def escapes(panel: Panel) -> Array:
    """-1 or 1 for a row whose fit improves all the way to that infinity, else 0."""
    family, y = panel.family, panel.block.columns["y"]
    if family.censoring:
        return np.zeros(len(y)) + family.censoring(y, **panel.extras)
    sides = np.zeros(len(y))
    if family.mean:
        far = np.full(1, SATURATING_PREDICTOR), *np.zeros((len(family.auxiliary), 1))
        sides += y == family.mean(*far, **panel.extras)
    return sides - (y == 0)


def level_counts(panel: Panel) -> tuple[Tallies, ...]:
    """For each factor, the observations in each level, and the sum of their `escapes` if they can."""
    repeats = repeats_in(panel)
    lines = [repeats, repeats * escapes(panel)] if can_escape(panel.family) else [repeats]
    return tuple(grouping.tallies(lines) for grouping in panel.groupings)


def plain_cases(panels: Panels, counts: Sequence[Array]) -> Iterator[tuple[str, Rule]]:
    """Rules for rows to drop, each with its reason, from the `level_counts`."""
    if panels.panel_of.has_slopes:
        yield "lone", functools.partial(_fitted_exactly, panels.roots(repeats_in))
    elif any(map(np.any, are_single := [each[0] == 1 for each in counts])):
        yield "lone", functools.partial(_in_levels, are_single)
    if len(counts[0]) > 1 and any(map(np.any, are_level := [(n > 0) & (abs(s) == n) for n, s in counts])):
        yield "one-sided", functools.partial(_in_levels, are_level)


def separated_rows(panels: Panels, step: Shift) -> Rule | None:
    """The rows that a step takes towards a perfect fit, if it moves no others."""

    def extremes(panel: Panel) -> list[tuple[float, float]]:
        change = step.change(panel)
        gains = escapes(panel) * change
        return [(gains.max(), np.max(np.abs(change) - gains))]

    largest, others = np.max(panels.total(extremes), axis=0)
    if not others < SEPARATING_STEP * largest:
        return None
    return lambda panel: escapes(panel) * step.change(panel) > SEPARATING_STEP**0.5 * largest


def repeats_in(panel: Panel) -> Array:
    return np.ones(len(panel.block)) if panel.block.counts is None else panel.block.counts


def _in_levels(are_marked: Sequence[Array], panel: Panel) -> Array:
    marks = [each.of_rows(own) for each, own in zip(panel.groupings, are_marked, strict=True)]
    return np.any(marks, axis=0)


def _fitted_exactly(roots: Sequence[Array], panel: Panel) -> Array:
    """Singletons, and rows that their level's own slopes fit exactly."""
    each = [leverages([own], [root], np.ones(1)) for own, root in zip(panel.groupings, roots, strict=True)]
    return np.max(each, axis=0) > 1 - FULL_LEVERAGE
