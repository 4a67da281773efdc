"""Degrees of freedom for estimates that rest on few units, such as the effect of three treated clusters.

The jackknife variance of a contrast c is a sum of one term per unit, of expected size p = c' M c, where
M = (nA - H)^-1 - (nA)^-1. Satterthwaite's rule counts that sum as (sum p)^2 / sum p^2 equal terms.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from misspec.arrays import Array
from misspec.data.blocks import Block
from misspec.estimation.estimate import Estimate
from misspec.estimation.units import Units, total_over_units
from misspec.inference.jackknife import ALONE, MOST_CELLS, MOST_NONCONCAVE_LEVERAGE, cluster_block_rows, gains
from misspec.models.terms import leverages_of, weighted

HEAVY = 0.02
"""Units of less leverage are too small a part of any variance to make it noisy."""
CREDIT = 1.5
"""Degrees of freedom per equal term. The jackknife errs high where units are few, and that offsets noise."""
MATTERS = 0.04
"""The nominal degrees of freedom stand unless restrictions / df rises by this, about a point of level."""


class _Heavy(NamedTuple):
    """Some units' leverages (U, r) and their directions (U, k, r), and how often each unit occurs."""

    leverages: Array
    vectors: Array
    counts: Array


@dataclass(frozen=True, eq=False)
class Freedom:
    """Methods take contrasts on theta. The pass over the rows waits until one is called."""

    estimate: Estimate
    nominal: float

    def each(self, rows: Array) -> Array:
        """The degrees of freedom of each contrast's t test."""
        whitened = self.estimate.inverse_root.T @ rows.T
        total, squares = np.sum(whitened**2, axis=0), np.zeros(len(rows))
        for leverages, vectors, counts in self._heavy:
            step = max(MOST_CELLS // leverages.size, 1)
            for some in (slice(start, start + step) for start in range(0, len(rows), step)):
                along = np.tensordot(vectors, whitened[:, some], (1, 0)) ** 2
                total[some] += counts @ np.einsum("ur,urm->um", gains(leverages) - leverages, along)
                squares[some] += counts @ np.einsum("ur,urm->um", gains(leverages), along) ** 2
        return self._df(squares / np.maximum(total**2, 1e-300), 1)

    def joint(self, rows: Array) -> float:
        """The same for a joint test, by matching the total variance of a Wishart matrix."""
        span, sizes, _ = np.linalg.svd(self.estimate.inverse_root.T @ rows.T, full_matrices=False)
        span = span[:, sizes > 1e-10 * sizes[0]]
        q = span.shape[1]
        pieces = [(h, span.T @ vectors, counts) for h, vectors, counts in self._heavy]
        total = np.eye(q)
        for h, along, counts in pieces:
            total += np.tensordot(
                along * (counts[:, None] * (gains(h) - h))[:, None], along, ((0, 2), (0, 2))
            )
        normalise, noise = np.linalg.inv(np.linalg.cholesky(total)), 0.0
        for h, along, counts in pieces:
            roots = normalise @ along * np.sqrt(gains(h))[:, None]
            shares = roots.swapaxes(1, 2) @ roots
            noise += counts @ (np.sum(shares**2, axis=(1, 2)) + np.trace(shares, axis1=1, axis2=2) ** 2)
        return float(self._df(np.array(noise / (q * (q + 1))), q))

    def _df(self, one_over_terms: Array, restrictions: int) -> Array:
        noise = one_over_terms / CREDIT
        matters = restrictions * (noise - 1 / self.nominal) > MATTERS
        return np.where(matters, 1 / np.maximum(noise, 1e-300), self.nominal)

    @functools.cached_property
    def _heavy(self) -> list[_Heavy]:
        estimate = self.estimate
        model, sample, theta = estimate.model, estimate.sample, estimate.theta[None]
        inverse, root = estimate.inverse_hessian, estimate.inverse_root

        def of_rows(block: Block) -> list[_Heavy]:
            terms = model.evaluate(theta, block)
            rows = np.flatnonzero(weighted(terms.traces(inverse[None, None])[0, 0], block.weights) > HEAVY)
            counts = np.ones(len(rows)) if block.counts is None else block.counts[rows]
            return [_kept(*terms.leverages(root, block.weights, rows), counts)] if len(rows) else []

        def hessians(block: Block, units: Units) -> tuple[Array]:
            each = model.evaluate(theta, block).hessians(units.weights, units.starts, units.ends)
            return (np.moveaxis(each, 0, -1),)

        def of_clusters(hessians: Array, counts: Array | None) -> list[_Heavy]:
            each = np.moveaxis(hessians, -1, 0)
            heavy = each[each.reshape(len(each), -1) @ inverse.ravel() > HEAVY]
            return [_kept(*leverages_of(heavy, root), np.ones(len(heavy)))] if len(heavy) else []

        if sample.cluster_names:
            return total_over_units(sample, hessians, of_clusters, cluster_block_rows(estimate))
        return sample.total(of_rows, model.block_rows)


def _kept(leverages: Array, vectors: Array, counts: Array) -> _Heavy:
    """Drop negative curvature, and the directions that a unit has to itself, which have no error at all."""
    leverages = np.where((leverages < 0) | (np.abs(1 - leverages) < ALONE), 0.0, leverages)
    leverages = np.where(leverages > 1, MOST_NONCONCAVE_LEVERAGE, leverages)
    used = leverages.max(axis=0) >= min(1e-3 * HEAVY, leverages.max())
    return _Heavy(leverages[:, used], vectors[..., used], counts)
