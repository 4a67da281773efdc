"""What the absorbed effects add to a unit's leverage, which the jackknife must allow for.

Let P be a unit's block of the effects' hat matrix, X its residual design, W its curvatures and s its slopes.
With Z = (I - P)^-1 X, leaving the unit out takes Z's from the score of theta, and Z'WX from its Hessian.
An effect that is nested in a cluster leaves with it, and adds nothing.

Z is found for one factor after another, which is exact for a single factor and in a balanced panel. Where
the difference could matter, it is found exactly, as the unit's residuals from a fit without it.
"""

import functools
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.tolerances import FULL_LEVERAGE
from misspec.core.units import Units
from misspec.models.absorbed.factors import is_spanned
from misspec.models.absorbed.profile import Panel, Point
from misspec.models.absorbed.projection import Dummies, Grouping, Projection
from misspec.models.index_terms import IndexTerms, Partials

EXACT_LEVERAGE = 0.5
"""A unit with more is treated exactly, so that one on which an estimate rests alone is seen to have 1."""
MOST_EXACT_CLUSTERS, MOST_EXACT_ROWS = 30, 20_000
"""With no more clusters and rows, all the clusters are."""


def row_factors(panel: Panel, point: Point, inverse: Array) -> Array:
    """1 / sqrt(1 - P) for each row, by which to multiply its design. `inverse` is that of the Hessian.

    That gives the Hessian its Z'WX. The score gets only the square root of its factor, as in HC2. The whole
    would double the variance in groups of two rows, however many groups there are.
    """
    density = point.density(panel.family, panel.block, 2)
    projection, counts = panel.projection(density), panel.block.counts
    curvature = projection.weights if counts is None else projection.weights / counts
    left = 1 - projection.leverages(counts)
    own = curvature * np.einsum("jn,jn->n", inverse @ point.within, point.within)
    for row in np.flatnonzero((own > EXACT_LEVERAGE * left) & (len(panel.groupings) > 1)):
        pull = np.where(np.arange(len(left)) == row, curvature, 0.0)
        left[row] = 1 - projection.fitted([pull])[0, row]
    return 1 / np.sqrt(np.where(left > FULL_LEVERAGE, left, 1.0))


def cluster_excess(panel: Panel, point: Point, inverse: Array) -> Array | None:
    """Z - X, or None if every factor is nested in the clusters."""
    assert panel.block.clusters is not None
    codes = panel.block.clusters[:, 0].astype(np.intp)
    clusters = Grouping(codes, int(codes[-1]) + 1)
    if not (crossing := [grouping for grouping in panel.groupings if not is_spanned(clusters, grouping)]):
        return None
    projection, within = panel.projection(point.density(panel.family, panel.block, 2)), point.within
    inflated = within.copy()
    for dummies in projection.dummies:
        if dummies.grouping in crossing:
            _inflate(inflated, dummies, clusters, projection.weights)
    if len(projection.dummies) > 1:
        for rows in _exact_clusters(Units(panel.block), inflated, within * projection.weights, inverse):
            others = projection.weights.copy()
            others[rows] = 0
            inflated[:, rows] = Projection(panel.groupings, others).residuals(within)[:, rows]
    return np.subtract(inflated, within, out=inflated)


def _inflate(design: Array, dummies: Dummies, clusters: Grouping, weights: Array) -> None:
    """Apply (I - P)^-1 in place, for one set of dummies. A cell is the rows of one level in one cluster."""
    cells = clusters.codes * len(dummies.scale) + dummies.grouping.codes
    if clusters.n_levels * len(dummies.scale) > 4 * len(cells):
        cells = pd.factorize(cells)[0]
    entries = dummies.entries
    pulls = entries * weights
    left = 1 - np.bincount(cells, pulls * entries)
    gains = entries / np.where(left > FULL_LEVERAGE, left, np.inf).take(cells)
    for column in design:
        column += gains * np.bincount(cells, pulls * column).take(cells)


def _exact_clusters(units: Units, inflated: Array, pulls: Array, inverse: Array) -> list[slice]:
    starts, ends = units.starts, units.ends
    if len(starts) <= MOST_EXACT_CLUSTERS and ends[-1] <= MOST_EXACT_ROWS:
        return list(map(slice, starts, ends, strict=True))

    def is_heavy(rows: slice) -> bool:
        leverages = np.linalg.eigvals(inverse @ inflated[:, rows] @ pulls[:, rows].T)
        return bool(leverages.real.max() > EXACT_LEVERAGE)

    has_enough = np.add.reduceat(np.einsum("jn,jn->n", inverse @ inflated, pulls), starts) > EXACT_LEVERAGE
    return list(filter(is_heavy, map(slice, starts[has_enough], ends[has_enough], strict=True)))


@dataclass(frozen=True, eq=False)
class LeftOutClusters(IndexTerms):
    """Terms whose `scores` and `hessians` add up, over a cluster, to what leaving it out takes away."""

    excess: Array = field(kw_only=True)
    """Z - X."""
    slope: Array = field(kw_only=True)
    """s, with no correction for bias."""

    @functools.cached_property
    def scores(self) -> Array:
        scores = self._spread(self.slopes)
        scores[:, : len(self.excess)] += self.excess * self.slope
        return scores

    def hessians(self, weights: Array | None, starts: Array, ends: Array) -> Array:
        """X comes first as a further predictor, which is paired only with Z."""
        within, k = self.designs[0], len(self.excess)
        second: Partials = {
            (0, 1) if key == (0, 0) else (key[0] + 1, key[1] + 1): -value
            for key, value in self._curvature(None).items()
        }
        designs = [within, within + self.excess, *self.designs[1:]]
        wider = IndexTerms(designs, self.density, iter([{}, second])).hessians(weights, starts, ends)
        sums = wider[:, k:, k:]
        sums[:, :k, :k] = (wider[:, :k, k : 2 * k] + wider[:, k : 2 * k, :k]) / 2
        return sums
