"""Degrees of freedom for estimates that rest on few units, such as the effect of three treated clusters.

The jackknife variance of a contrast c is a sum of one squared term per unit. If the model is right, unit i's
term has variance c' M_i c and covariance -c' M_i nA M_j c with unit j's, where M_i = (nA - H_i)^-1 - (nA)^-1.
Satterthwaite's rule turns those into degrees of freedom. A joint test matches a Wishart matrix instead.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.matrices import is_definite
from misspec.core.products import gram
from misspec.core.stream import add_up
from misspec.core.terms import leverages_of, weighted
from misspec.core.tolerances import FULL_LEVERAGE, LEAST_DIVISOR, RANK_TOLERANCE
from misspec.core.units import Units, total_over_units
from misspec.estimation.estimate import Estimate
from misspec.inference.calibration import (
    HIGH_LEVERAGE,
    MOST_COVARYING_UNITS,
    MOST_NONCONCAVE_LEVERAGE,
    SATTERTHWAITE_DF_FACTOR,
)
from misspec.inference.covariance.jackknife import UNIT_HESSIAN_CELLS, cluster_block_rows, gains
from misspec.inference.covariance.narrow_clusters import ClusterLeverages, are_narrow, narrow_leverages
from misspec.inference.covariance.observed_noise import df_of_noise, dispersion_noise, joint_noise


class _Leverages(NamedTuple):
    """Some units' leverages (U, r) and their directions (U, k, r), and how often each unit occurs."""

    leverages: Array
    vectors: Array
    counts: Array


@dataclass(frozen=True, eq=False)
class Satterthwaite:
    """Methods take contrasts on theta. The pass over the rows waits until one is called."""

    estimate: Estimate
    nominal: float

    def each(self, rows: Array) -> Array:
        """The degrees of freedom of each contrast's t test."""
        if (heavy := self._high_leverage) is None:
            return np.full(len(rows), self.nominal)
        whitened = rows @ self.estimate.inverse_root
        whitened /= np.maximum(np.linalg.norm(whitened, axis=1, keepdims=True), LEAST_DIVISOR)
        by_parameter = np.ascontiguousarray(heavy.vectors.swapaxes(0, 1))  # so that no chunk copies them
        heavy = heavy._replace(vectors=by_parameter.swapaxes(0, 1))
        cells = heavy.leverages.size + MOST_COVARYING_UNITS * whitened.shape[1]
        chunks = np.array_split(
            whitened[..., None], min(1 + len(rows) * cells // UNIT_HESSIAN_CELLS, len(rows))
        )
        noise = np.concatenate([_noise(heavy, spans) for spans in chunks]) / SATTERTHWAITE_DF_FACTOR
        return df_of_noise(np.maximum(noise, dispersion_noise(self.estimate, rows)), 1, self.nominal)

    def joint(self, rows: Array) -> float:
        """The same for the joint test of all the contrasts."""
        if self._high_leverage is None:
            return self.nominal
        span, sizes, _ = np.linalg.svd((rows @ self.estimate.inverse_root).T, full_matrices=False)
        span = span[:, sizes > RANK_TOLERANCE * sizes[0]]
        noise = _noise(self._high_leverage, span[None]) / SATTERTHWAITE_DF_FACTOR
        return float(df_of_noise(noise, span.shape[1], self.nominal)[0])

    def observed(self, rows: Array) -> float:
        """Satterthwaite's rule on the units' own pulls on several contrasts. Long tails make it low."""
        return float(df_of_noise(*joint_noise(self.estimate, rows), self.nominal)[0])

    @functools.cached_property
    def _high_leverage(self) -> _Leverages | None:
        estimate = self.estimate
        model, sample = estimate.model, estimate.leave_out_sample
        inverse, root = estimate.inverse_hessian, estimate.inverse_root

        def of_rows(block: Block) -> list[_Leverages]:
            terms = estimate.leave_out_terms(block)
            rows = np.flatnonzero(
                weighted(terms.traces(inverse[None, None])[0, 0], block.weights) > HIGH_LEVERAGE
            )
            counts = np.ones(len(rows)) if block.counts is None else block.counts[rows]
            return [_kept(*terms.leverages(root, block.weights, rows), counts)] if len(rows) else []

        def hessians(block: Block, units: Units) -> tuple[Array]:
            each = estimate.leave_out_terms(block).hessians(units.weights, units.starts, units.ends)
            return (np.moveaxis(each, 0, -1),)

        def of_clusters(hessians: Array, counts: Array | None) -> list[_Leverages]:
            each = np.moveaxis(hessians, -1, 0)
            heavy = each[each.reshape(len(each), -1) @ inverse.ravel() > HIGH_LEVERAGE]
            return [_kept(*leverages_of(heavy, root), np.ones(len(heavy)))] if len(heavy) else []

        def of_narrow(some: ClusterLeverages) -> list[_Leverages]:
            heavy = np.flatnonzero(some.leverages.sum(axis=1) > HIGH_LEVERAGE)
            return (
                [_kept(some.leverages[heavy], some.vectors[heavy], np.ones(len(heavy)))] if len(heavy) else []
            )

        if sample.sampling.clusters and are_narrow(estimate):
            pieces = add_up(map(of_narrow, narrow_leverages(estimate)))
        elif sample.sampling.clusters:
            pieces = total_over_units(sample, hessians, of_clusters, cluster_block_rows(estimate))
        else:
            pieces = sample.total(of_rows, model.hints.block_rows)
        return _as_shares(_joined(pieces)) if pieces else None


def _noise(heavy: _Leverages, spans: Array) -> Array:
    """One over the degrees of freedom, for m sets of q orthonormal contrasts: shape (m, k, q)."""
    leverages, vectors, counts = heavy
    (m, _, q), gain = spans.shape, gains(leverages)[..., None]
    # Shape (m, U, r, q).
    along = np.tensordot(spans, vectors, (1, 1)).transpose(0, 2, 3, 1)
    held, inflated = (
        (along * (counts[:, None, None] * each)).reshape(m, -1, q).mT @ along.reshape(m, -1, q)
        for each in (leverages[..., None], gain)
    )
    mean = inflated + np.eye(q) - held  # the light units hold the rest
    along = (along.reshape(m, -1, q) @ np.linalg.inv(np.linalg.cholesky(mean)).mT).reshape(along.shape)
    roots = along * np.sqrt(gain)
    own = _moments(roots.mT @ roots if q <= roots.shape[2] else roots @ roots.mT)

    shares = np.sum(roots**2, axis=(2, 3)) / q
    top = np.argsort(-shares, axis=1)[:, : np.sum(shares > 1 / MOST_COVARYING_UNITS, axis=1).max()]
    along *= (shares > 1 / MOST_COVARYING_UNITS)[..., None, None]
    pulls = _pulls(vectors, along * gain, top)
    pairs = counts[top][:, :, None] * (counts[top][:, None] - np.eye(top.shape[1]))
    shared = np.sum(pairs * _moments(pulls.mT[:, :, None] @ pulls[:, None]), axis=(1, 2))
    return (own @ counts + shared) / (q * (q + 1))


def _pulls(vectors: Array, along: Array, top: Array) -> Array:
    """Those of each set's `top` units, shape (m, top, k, q), with one matrix product for each unit."""
    pulls = np.empty((*top.shape, vectors.shape[1], along.shape[-1]))
    for unit in np.unique(top):
        sets, places = np.nonzero(top == unit)
        pulls[sets, places] = np.tensordot(along[sets, unit], vectors[unit], (1, 1)).mT
    return pulls


def _moments(matrices: Array) -> Array:
    """tr(S S) + tr(S)^2: what a covariance S between two units' terms adds to the variance of their sum."""
    return np.sum(matrices * matrices.mT, axis=(-2, -1)) + np.trace(matrices, axis1=-2, axis2=-1) ** 2


def _joined(pieces: list[_Leverages]) -> _Leverages:
    rank = max(piece.leverages.shape[1] for piece in pieces)

    def widened(values: Array) -> Array:
        return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, rank - values.shape[-1])])

    each = [(widened(leverages), widened(vectors), counts) for leverages, vectors, counts in pieces]
    return _Leverages(*map(np.concatenate, zip(*each, strict=True)))


def _as_shares(heavy: _Leverages) -> _Leverages:
    """Where other units curve the wrong way, leverages add up to more than the whole. Scale them down."""
    leverages, vectors, counts = heavy
    roots = vectors * np.sqrt(leverages)[:, None]
    columns: Array = roots.swapaxes(0, 1).reshape(vectors.shape[1], -1)
    total = gram(columns, np.repeat(counts, leverages.shape[1]))
    if not is_definite((1 + FULL_LEVERAGE) * np.eye(len(total)) - total):
        sizes, axes = np.linalg.eigh(total)
        excess: Array = np.maximum(sizes, 1)
        shrink = gram(axes, excess**-0.5)
        vectors, singular, _ = np.linalg.svd(shrink @ roots, full_matrices=False)
        leverages = singular**2
    # A refit does not go as far as one step would.
    return _Leverages(np.minimum(leverages, MOST_NONCONCAVE_LEVERAGE), vectors, counts)


def _kept(leverages: Array, vectors: Array, counts: Array) -> _Leverages:
    """Drop negative curvature, and the directions that a unit has to itself, which have no error at all."""
    leverages = np.where((leverages < 0) | (np.abs(1 - leverages) < FULL_LEVERAGE), 0.0, leverages)
    used = leverages.max(axis=0) >= min(1e-3 * HIGH_LEVERAGE, leverages.max())
    return _Leverages(leverages[:, used], vectors[..., used], counts)
