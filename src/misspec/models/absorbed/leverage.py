"""What the absorbed effects add to a unit's leverage, which the jackknife must allow for.

Let P be a unit's block of the effects' hat matrix, X its residual design, W its curvatures and s its slopes.
With Z = (I - P)^-1 X, leaving the unit out takes Z's from the score of theta, and Z'WX from its Hessian.
An effect that is nested in a cluster leaves with it, and adds nothing.

Z is found for one factor after another, which is exact for a single factor and in a balanced panel. Where
the difference could matter, it is found exactly, as the unit's residuals from a fit without it. Where it
matters for rows at large, as when firms have few workers, their leverages come from random projections.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.terms import weighted
from misspec.core.tolerances import ABSORBED_ROUGH_RESIDUAL, FULL_LEVERAGE
from misspec.models.absorbed.groupings import Grouping, are_spanned, leverages, spread
from misspec.models.absorbed.profile import Panel, Panels
from misspec.models.absorbed.tallies import Tallies
from misspec.models.index_terms import IndexTerms, Partials

EXACT_LEVERAGE = 0.5
"""A unit with more is treated exactly, so that one on which an estimate rests alone is seen to have 1."""
MOST_EXACT_CLUSTERS, MOST_EXACT_ROWS = 30, 20_000
"""With no more clusters and rows, all the clusters are."""
NEGLIGIBLE_LEVERAGE = 1e-3
"""A factor that gives no cluster more is left out. It would add less than this share to any error."""
MOST_LEVERAGE_ERROR = 0.1
"""As a share of the residual degrees of freedom. It would move an error by about half as much."""
N_PROJECTIONS, PROJECTIONS_AT_ONCE = 32, 8
"""They find a row's variance to within about a third, and those errors cancel over the rows."""


def with_row_factors(panels: Panels, inverse: Array, n_effects: int) -> Panels:
    """The column "inflation" is 1 / sqrt(1 - P), by which to multiply a row's design.

    That gives the Hessian its Z'WX. The score gets only the square root of its factor, as in HC2. The whole
    would double the variance in groups of two rows, however many groups there are. The rows hold their
    "curvature", and `inverse` is that of the Hessian.
    """
    roots = panels.roots(_curvature)

    def as_if_balanced(panel: Panel) -> Array:
        return 1 - leverages(panel.groupings, roots, panel.per_repeat(_curvature(panel)))

    total = panels.total(lambda panel: weighted(as_if_balanced(panel), panel.block.counts).sum())
    is_off = abs(total / (panels.sample.nobs - n_effects) - 1) > MOST_LEVERAGE_ERROR
    left_by_effects = _by_projections(panels) if is_off else as_if_balanced

    def heavy_rows(panel: Panel) -> list[int]:
        within = panel.block.columns["within"].T
        own = panel.per_repeat(_curvature(panel)) * _forms(within, inverse, within)
        return list(panel.block.rows[own > EXACT_LEVERAGE * left_by_effects(panel)])

    heavy = np.array(panels.total(heavy_rows) if len(roots) > 1 else [], dtype=int)
    exact = {row: _exact_leverage(panels, row) for row in heavy}

    def inflation(panel: Panel) -> dict[str, Array]:
        left = left_by_effects(panel)
        for row, leverage in exact.items():
            left[panel.block.rows == row] = 1 - leverage
        return {"inflation": 1 / np.sqrt(np.where(left > FULL_LEVERAGE, left, 1.0))}

    return panels.with_columns(inflation)


def _by_projections(panels: Panels) -> Callable[[Panel], Array]:
    """1 - P, from the fitted values and residuals of random signs (Kline, Saggio and Sølvsten 2020)."""

    def solved(bits: list[int]) -> Array:
        equations, sums = panels.regression(
            lambda panel: (_curvature(panel), [signs * _root(panel) for signs in _signs(panel, bits)])
        )
        return equations.solved(sums, ABSORBED_ROUGH_RESIDUAL)[0]

    batches = np.arange(N_PROJECTIONS).reshape(-1, PROJECTIONS_AT_ONCE).tolist()
    coefficients = [line for bits in batches for line in solved(bits)]

    def left(panel: Panel) -> Array:
        root, (explained, unexplained) = _root(panel), np.zeros((2, len(panel.block)))
        for signs, line in zip(_signs(panel, range(N_PROJECTIONS)), coefficients, strict=True):
            fitted = spread(panel.groupings, line) * root
            explained += fitted**2 * (1 - 2 / N_PROJECTIONS)  # which takes the bias from the ratio
            unexplained += (signs - fitted) ** 2
        share = 1 - panel.per_repeat(explained / (explained + unexplained))
        return np.where(share > NEGLIGIBLE_LEVERAGE, share, 1.0)  # a row with no residual needs no factor

    return left


def _signs(panel: Panel, bits: Iterable[int]) -> Iterator[Array]:
    """They come from a hash of each row's position, and so are the same in every pass."""
    hashes = pd.util.hash_array(panel.block.rows.astype(np.int64) + 1)
    return (np.where(hashes & (1 << bit), 1.0, -1.0) for bit in bits)


def _root(panel: Panel) -> Array:
    return np.sqrt(np.maximum(_curvature(panel), 0.0))


def _exact_leverage(panels: Panels, row: int) -> float:
    def pull(panel: Panel) -> list[Array]:
        return [np.sqrt(np.where(panel.block.rows == row, panel.per_repeat(_curvature(panel)), 0.0))]

    equations, sums = panels.regression(lambda panel: (_curvature(panel), pull(panel)))
    return float(equations.solved(sums)[1][0, 0])


def with_cluster_excess(panels: Panels, inverse: Array) -> Panels:
    """The column "excess" is Z - X, unless that is nothing, as when every factor is nested in clusters."""
    sizes = panels.sample.cluster_sizes
    assert sizes is not None
    count = len(sizes)
    are_nested = are_spanned(
        panels.total, lambda panel: [(_clusters(count, panel), g) for g in panel.groupings]
    )
    if all(are_nested):
        return panels
    roots = panels.roots(_curvature)
    for j, root in enumerate(roots):
        for line in () if are_nested[j] else root:
            panels = _Cells(count, j, line).with_excess(panels)
    if sum(map(len, roots)) == 1:
        return panels
    is_few = panels.sample.n_units <= MOST_EXACT_CLUSTERS and panels.sample.n_rows <= MOST_EXACT_ROWS
    exact = np.flatnonzero(sizes) if is_few else _heavy_clusters(panels, count, inverse)
    if not len(exact):
        return panels
    moves = {cluster: _without(panels, cluster) for cluster in map(int, exact)}
    return panels.with_columns(functools.partial(_exact_excess, moves))


@dataclass(frozen=True, eq=False)
class _Cells:
    """One orthonormal column of each level of factor j. A cell is the rows of one level in one cluster."""

    n_clusters: int
    j: int
    root: Array

    def keys(self, panel: Panel) -> Array:
        grouping = panel.groupings[self.j]
        return _clusters(self.n_clusters, panel).codes * grouping.n_levels + grouping.codes

    def entries(self, panel: Panel) -> Array:
        return panel.groupings[self.j].spread(self.root)

    def shares(self, panel: Panel) -> Array:
        return self.entries(panel) ** 2 * _curvature(panel)

    def with_excess(self, panels: Panels) -> Panels:
        """Multiply Z by (I - P)^-1 for these columns. Only cells of several rows need their sums held."""
        of_clusters = panels.total(
            lambda panel: _clusters(self.n_clusters, panel).tallies([self.shares(panel)])
        )
        if of_clusters.dense().max() < NEGLIGIBLE_LEVERAGE:
            return panels
        if (shared := self._shared(panels)) is None:
            return panels
        keys, shares = shared

        def pulls(panel: Panel) -> tuple[Array, Array, Array]:
            """Every row's, and then the rows that share their cells and those cells' places."""
            lines = _inflated(panel) * (self.entries(panel) * _curvature(panel))
            if not len(keys):
                return lines, keys, keys
            places = np.searchsorted(keys, own := self.keys(panel))
            rows = np.flatnonzero(keys.take(places, mode="clip") == own)
            return lines, rows, places[rows]

        def of_cells(panel: Panel) -> Tallies:
            lines, rows, places = pulls(panel)
            return Tallies.of(places, len(keys), lines.take(rows, axis=1))

        sums = panels.total(of_cells).dense() if len(keys) else np.empty((1, 0))

        def excess(panel: Panel) -> dict[str, Array]:
            (lines, rows, places), left = pulls(panel), 1 - self.shares(panel)
            left[rows] = 1 - shares[places]
            for line, of_cell in zip(lines, sums, strict=False):
                line[rows] = of_cell.take(places)
            lines *= self.entries(panel) / np.where(left > FULL_LEVERAGE, left, np.inf)
            return {"excess": lines + panel.block.columns["excess"].T if _has_excess(panel) else lines}

        return panels.with_columns(excess)

    def _shared(self, panels: Panels) -> tuple[Array, Array] | None:
        """The cells of several rows, and their leverages. None if no cell's matters."""

        def of_cells(panel: Panel) -> Tallies:
            lines = [np.ones(len(panel.block)), self.shares(panel)]
            return Tallies.of(self.keys(panel), self.n_clusters * self.root.shape[1], lines)

        keys, (counts, shares) = panels.total(of_cells).sparse()
        return None if shares.max() < NEGLIGIBLE_LEVERAGE else (keys[counts > 1], shares[counts > 1])


def _heavy_clusters(panels: Panels, count: int, inverse: Array) -> Array:
    def traces(panel: Panel) -> Tallies:
        forms = _forms(_inflated(panel), inverse, panel.block.columns["within"].T)
        return _clusters(count, panel).tallies([forms * _curvature(panel)])

    if not len(suspects := np.flatnonzero(panels.total(traces).dense()[0] > EXACT_LEVERAGE)):
        return suspects

    def hessians(panel: Panel) -> Array:
        codes, inflated = _clusters(count, panel).codes, _inflated(panel)
        pulls = panel.block.columns["within"].T * _curvature(panel)
        each = map(slice, np.searchsorted(codes, suspects), np.searchsorted(codes, suspects + 1), strict=True)
        return np.array([inflated[:, rows] @ pulls[:, rows].T for rows in each])

    values = np.linalg.eigvals(inverse @ panels.total(hessians))
    return suspects[values.real.max(axis=1) > EXACT_LEVERAGE]


def _without(panels: Panels, cluster: int) -> Array:
    """The coefficients of X on the dummies, in the other clusters."""

    def weights_and_pulls(panel: Panel) -> tuple[Array, Array]:
        assert panel.block.clusters is not None
        weights = _curvature(panel) * (panel.block.clusters[:, 0] != cluster)
        return weights, panel.block.columns["within"].T * weights

    equations, sums = panels.regression(weights_and_pulls)
    return equations.solved(sums)[0]


def _exact_excess(coefficients: Mapping[int, Array], panel: Panel) -> dict[str, Array]:
    assert panel.block.clusters is not None
    excess = _inflated(panel) - panel.block.columns["within"].T
    for cluster, lines in coefficients.items():
        rows = np.flatnonzero(panel.block.clusters[:, 0] == cluster)
        groupings = [grouping.take(rows) for grouping in panel.groupings]
        excess[:, rows] = [-spread(groupings, line) for line in lines]
    return {"excess": excess}


def _curvature(panel: Panel) -> Array:
    return panel.block.columns["curvature"]


def _clusters(count: int, panel: Panel) -> Grouping:
    assert panel.block.clusters is not None
    return Grouping(np.ascontiguousarray(panel.block.clusters[:, 0], dtype=np.intp), count)


def _has_excess(panel: Panel) -> bool:
    return "excess" in panel.block.columns


def _inflated(panel: Panel) -> Array:
    """Z, as far as it is known."""
    columns = panel.block.columns
    return columns["within"].T + columns["excess"].T if _has_excess(panel) else columns["within"].T


def _forms(left: Array, matrix: Array, right: Array) -> Array:
    """z' S x for each row."""
    return np.einsum("jn,jn->n", matrix @ left, right)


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
