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
NEGLIGIBLE_LEVERAGE = 1e-3
"""A factor that gives no cluster more is left out. It would add less than this share to any error."""
CACHED_ROWS = 2**13


def row_factors(panel: Panel, point: Point, inverse: Array) -> Array:
    """1 / sqrt(1 - P) for each row, by which to multiply its design. `inverse` is that of the Hessian.

    That gives the Hessian its Z'WX. The score gets only the square root of its factor, as in HC2. The whole
    would double the variance in groups of two rows, however many groups there are.
    """
    density = point.density(panel.family, panel.block, 2)
    projection, counts = panel.projection(density), panel.block.counts
    curvature = projection.weights if counts is None else projection.weights / counts
    left = 1 - projection.leverages(counts)
    own = curvature * _forms(point.within, inverse, point.within)
    for row in np.flatnonzero((own > EXACT_LEVERAGE * left) & (len(panel.groupings) > 1)):
        pull = np.where(np.arange(len(left)) == row, curvature, 0.0)
        left[row] = 1 - projection.fitted([pull])[0, row]
    return 1 / np.sqrt(np.where(left > FULL_LEVERAGE, left, 1.0))


def cluster_excess(panel: Panel, point: Point, inverse: Array) -> Array | None:
    """Z - X, or None if that is nothing, as when every factor is nested in the clusters."""
    assert panel.block.clusters is not None
    codes = panel.block.clusters[:, 0].astype(np.intp)
    clusters = Grouping(codes, int(codes[-1]) + 1)
    if not (crossing := [grouping for grouping in panel.groupings if not is_spanned(clusters, grouping)]):
        return None
    projection, within = panel.projection(point.density(panel.family, panel.block, 2)), point.within
    units, inflated = Units(panel.block), within
    for dummies in projection.dummies:
        if dummies.grouping in crossing:
            inflated = _inflated(inflated, dummies, clusters, projection.weights)
    if len(projection.dummies) > 1 and (
        exact := _exact_clusters(units, inflated, within, projection, inverse)
    ):
        inflated = inflated.copy()
        for rows in exact:
            others = projection.weights.copy()
            others[rows] = 0
            inflated[:, rows] = Projection(panel.groupings, others).residuals(within)[:, rows]
    return None if inflated is within else inflated - within


def _inflated(design: Array, dummies: Dummies, clusters: Grouping, weights: Array) -> Array:
    """(I - P)^-1 times the design, for one set of dummies. A cell is the rows of one level in one cluster."""
    cells = clusters.codes * len(dummies.scale) + dummies.grouping.codes
    if clusters.n_levels * len(dummies.scale) > 4 * len(cells):
        cells = _numbered_cells(cells)
    entries = dummies.entries
    pulls = entries * weights
    shares = np.bincount(cells, pulls * entries)
    if shares.max() < NEGLIGIBLE_LEVERAGE:
        return design
    gains = entries / np.where(shares < 1 - FULL_LEVERAGE, 1 - shares, np.inf).take(cells)
    out = np.empty_like(design)
    for column, line in zip(design, out, strict=True):
        np.add(column, gains * np.bincount(cells, pulls * column).take(cells), out=line)
    return out


def _numbered_cells(cells: Array) -> Array:
    """The clusters are in order, which makes sorting quicker than hashing."""
    order = np.argsort(cells, kind="stable")
    numbers = np.empty_like(cells)
    numbers[order] = np.cumsum(np.diff(cells[order], prepend=cells[order[0]]) > 0)
    return numbers


def _exact_clusters(
    units: Units, inflated: Array, within: Array, projection: Projection, inverse: Array
) -> list[slice]:
    starts, ends, weights = units.starts, units.ends, projection.weights
    if len(starts) <= MOST_EXACT_CLUSTERS and ends[-1] <= MOST_EXACT_ROWS:
        return list(map(slice, starts, ends, strict=True))

    def is_heavy(rows: slice) -> bool:
        leverages = np.linalg.eigvals(inverse @ inflated[:, rows] @ (within[:, rows] * weights[rows]).T)
        return bool(leverages.real.max() > EXACT_LEVERAGE)

    traces = np.add.reduceat(_forms(inflated, inverse, within) * weights, starts)
    has_enough = traces > EXACT_LEVERAGE
    return list(filter(is_heavy, map(slice, starts[has_enough], ends[has_enough], strict=True)))


def _forms(left: Array, matrix: Array, right: Array) -> Array:
    """z' S x for each row, a few rows at a time so that they stay in the cache."""
    pieces = (slice(start, start + CACHED_ROWS) for start in range(0, left.shape[1], CACHED_ROWS))
    return np.concatenate([np.einsum("jn,jn->n", matrix @ left[:, rows], right[:, rows]) for rows in pieces])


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
