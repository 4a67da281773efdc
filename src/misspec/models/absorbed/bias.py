"""The incidental-parameter bias: each effect's noise gives the other parameters' scores a mean of order 1/T.

If a row's effect is off by e, its score g moves by g' e + g'' e^2 / 2, where primes are derivatives in the
linear predictor. The error e covaries with the row's own slope s. So the mean is

    Cov(g', s) w v + E(g'') Var(e) / 2,

where w is the row's sampling weight and v is one over its level's summed curvature. Several factors add up.
See Hahn and Newey (2004), and Fernández-Val and Weidner (2016).
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.terms import weighted
from misspec.core.tolerances import FULL_LEVERAGE
from misspec.models.absorbed.groupings import leverages
from misspec.models.absorbed.profile import Panel, Panels, Point
from misspec.models.absorbed.tallies import Tallies


def score_bias(panel: Panel, point: Point, is_binary: bool) -> Array:
    """The mean of each row's derivative in the linear predictor and each auxiliary one: shape (1 + a, n)."""
    return with_score_bias(Panels.of(panel, point), point.theta, is_binary).sample.table.columns["bias"].T


def with_score_bias(panels: Panels, theta: Array, is_binary: bool) -> Panels:
    """The same for any rows, as their column "bias"."""
    roots = panels.roots(lambda panel: panel.curvature(panel.density(theta)))

    def squared_entries(panel: Panel) -> list[list[Array]]:
        each = zip(panel.groupings, roots, strict=True)
        return [[grouping.spread(line) ** 2 for line in root] for grouping, root in each]

    def moments(panel: Panel) -> dict[str, Array]:
        point = Point.of(theta, panel.block)
        found = _expected(panel, point) if is_binary else _observed(panel, point, roots)
        return dict(zip(("squares", "covariances", "thirds"), found, strict=True))

    def of_levels(panel: Panel) -> tuple[Tallies, ...]:
        squares = weighted(panel.block.columns["squares"], panel.block.weights) * panel.weights
        each = zip(panel.groupings, squared_entries(panel), strict=True)
        return tuple(grouping.tallies([own * squares for own in entries]) for grouping, entries in each)

    panels = panels.with_columns(moments)
    variances = [each.dense() for each in panels.total(of_levels)]

    def bias(panel: Panel) -> dict[str, Array]:
        columns, (inverse, variance) = panel.block.columns, np.zeros((2, len(panel.block)))
        for grouping, entries, lines in zip(panel.groupings, squared_entries(panel), variances, strict=True):
            for own, line in zip(entries, lines, strict=True):
                inverse += own
                variance += own * grouping.of_rows(line)
        inverse = weighted(inverse, panel.block.weights)
        return {"bias": columns["covariances"].T * inverse + columns["thirds"].T * variance / 2}

    return panels.with_columns(bias).without_columns("squares", "covariances", "thirds")


def with_normal_bias(panels: Panels, roots: Sequence[Array], n_effects: int) -> tuple[Panels, float]:
    """The same for a normal regression, where each effect takes one row from sigma, and its weighted sum."""

    def hat(panel: Panel) -> Array:
        return leverages(panel.groupings, roots, panel.per_repeat(panel.weights))

    def totals(panel: Panel) -> tuple[float, float]:
        own = hat(panel)
        return weighted(own, panel.block.counts).sum(), weighted(own, panel.block.multiplier).sum()

    plain, with_weights = panels.total(totals)
    scales = np.array([0.0, -n_effects / plain])
    return panels.with_columns(lambda panel: {"bias": scales[:, None] * hat(panel)}), scales[1] * with_weights


def _observed(panel: Panel, point: Point, roots: Sequence[Array]) -> tuple[Array, Array, Array]:
    """s s, s g' and g''. A fitted effect shrinks the slopes of its own rows, which is undone."""
    density = point.density(panel.family, panel.block, 3)
    terms = point.following(density)
    slope, second, third = terms.slopes[0][0], terms.derivative(2), terms.derivative(3)
    left = 1 - leverages(panel.groupings, roots, panel.per_repeat(panel.curvature(density)))
    unshrunk = slope / np.where(left > FULL_LEVERAGE, left, np.inf)
    keys = range(len(terms.stored))
    thirds = [np.broadcast_to(third.get((0, 0, j), 0.0), (1, len(slope)))[0] for j in keys]
    return slope * unshrunk, np.array([unshrunk * second[0, j][0] for j in keys]), np.array(thirds)


def _expected(panel: Panel, point: Point) -> tuple[Array, Array, Array]:
    """E(s s), E(s s') and E(s''), over the two outcomes. They are far less noisy than the rows' own."""
    moments = np.zeros((3, len(panel.block)))
    for outcome in (0.0, 1.0):
        columns = {**panel.block.columns, "y": np.full(len(panel.block), outcome)}
        density = point.density(panel.family, replace(panel.block, columns=columns), 3)
        slope, chance = density.slopes[0], np.exp(density.loglik)
        each = np.vstack([slope * slope, slope * density.derivative(2)[0, 0], density.derivative(3)[0, 0, 0]])
        moments += np.where(chance > 0, chance * each, 0.0)
    return moments[0], moments[1:2], moments[2:]
