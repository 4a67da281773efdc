"""The joint covariance of fits that share units: the sum over units of the products of their pulls.

Each fit keeps its own covariance as its block.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.products import gram
from misspec.core.shared_units import OwnUnits, SharedUnits
from misspec.core.tolerances import LEAST_DIVISOR, RANK_TOLERANCE
from misspec.core.units import Units, total_over_coded_units
from misspec.errors import listing
from misspec.estimation.estimate import Estimate
from misspec.inference.covariance.degrees_of_freedom import DegreesOfFreedom
from misspec.inference.covariance.estimators import Covariance
from misspec.inference.covariance.jackknife import leave_out_steps


def joint_covariance(
    shared: SharedUnits, estimates: Sequence[Estimate], covariances: Sequence[Covariance]
) -> Covariance:
    """That of the members' thetas, one after another."""
    columns = []
    for units, estimate, own in zip(shared.members.values(), estimates, covariances, strict=True):
        pulls = _scaled(_pulls(estimate, own.name, units), estimate, own.matrix)
        scatter = sparse.eye_array(shared.count, format="csc")[:, units.places]
        columns.append(scatter @ sparse.csr_array(pulls))
    joined = sparse.hstack(columns)
    matrix = (joined.T @ joined).toarray()
    ends = np.cumsum([len(estimate.theta) for estimate in estimates])
    blocks = [slice(end - len(own.matrix), end) for end, own in zip(ends, covariances, strict=True)]
    for block, own in zip(blocks, covariances, strict=True):
        matrix[block, block] = own.matrix

    name, unit = listing(dict.fromkeys(own.name for own in covariances)), estimates[0].sample.sampling.unit
    dfs = [own.df for own in covariances]
    n_further = shared.count - max(len(units.codes) for units in shared.members.values())
    return Covariance(
        name,
        f"{name}, joint over {shared.count:,} {unit}s that the groups share",
        matrix,
        _SharedDegrees(matrix=matrix, blocks=blocks, members=dfs, overlap=shared.overlap),
        most_restrictions=max(own.most_restrictions for own in covariances) + n_further,
    )


def _pulls(estimate: Estimate, cov: str, units: OwnUnits) -> Array:
    """How far each unit moves theta, up to a factor: shape (U, k)."""
    model, sample, strata = estimate.model, estimate.sample, estimate.sample.sampling.strata
    pulls = np.zeros((len(units.codes), len(estimate.theta)))
    if not pulls.size:
        return pulls
    if cov == "jackknife" and strata is None:
        return leave_out_steps(estimate).steps

    def scores(block: Block, rows: Units) -> tuple[Array]:
        return (rows.sum(model.evaluate(estimate.theta[None], block, 1).scores[0]),)

    def kept(codes: Array, totals: Array, _: Array | None) -> list[tuple[Array, Array]]:
        return [(codes, totals)]

    for codes, totals in total_over_coded_units(sample, scores, kept, model.hints.block_rows):
        pulls[np.searchsorted(units.codes, codes)] = totals.T @ estimate.inverse_hessian
    if strata is None:
        return pulls
    stratum, sums = strata.of_psu[units.codes], np.zeros((len(strata.sizes), pulls.shape[1]))
    np.add.at(sums, stratum, pulls)
    deviations = pulls - (sums / strata.sizes[:, None])[stratum]
    return deviations * np.sqrt(strata.variance_factors[stratum, None])


def _scaled(pulls: Array, estimate: Estimate, matrix: Array) -> Array:
    """The pulls, stretched so that their squares add up to the fit's covariance. Mostly by one factor."""
    if not pulls.size:
        return pulls
    root = estimate.root
    whitened = pulls @ root
    stretch = _power(gram(whitened.T), -0.5) @ _power(root.T @ matrix @ root, 0.5)
    return whitened @ stretch @ estimate.inverse_root.T


def _power(matrix: Array, exponent: float) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    kept = values > RANK_TOLERANCE * values[-1]
    return gram(vectors[:, kept], values[kept] ** exponent)


@dataclass(frozen=True, eq=False, kw_only=True)
class _SharedDegrees(DegreesOfFreedom):
    """Welch's rule, in which the noise of two fits' variances is as correlated as their units overlap.

    With no overlap it is his own. With the same units in all, it gives the paired test's degrees of freedom.
    """

    matrix: Array
    blocks: Sequence[slice]
    members: Sequence[DegreesOfFreedom]
    overlap: Array

    def each(self, rows: Array) -> Array:
        shares, dfs = np.zeros((len(self.blocks), len(rows))), np.full((len(self.blocks), len(rows)), np.inf)
        for j, own, with_all in self._involved(rows):
            used = own.any(axis=1)
            shares[j], dfs[j, used] = np.vecdot(own, with_all), self.members[j].each(own[used])
        shares /= np.maximum(shares.sum(axis=0), LEAST_DIVISOR) * np.sqrt(dfs)
        noise = np.sum(shares * (self.overlap @ shares), axis=0)
        with np.errstate(divide="ignore"):
            return np.maximum(1 / noise, dfs.min(axis=0))

    def wald(self, rows: Array) -> float:
        q, total = len(rows), rows @ self.matrix @ rows.T
        shares, dfs = np.zeros((len(self.blocks), q, q)), np.full(len(self.blocks), np.inf)
        for j, own, with_all in self._involved(rows):
            piece, dfs[j] = own @ with_all.T, self.members[j].wald(own)
            shares[j] = np.linalg.solve(total, piece + piece.T) / (2 * math.sqrt(dfs[j]))
        traces = np.trace(shares, axis1=1, axis2=2)
        products = shares.reshape(len(shares), -1) @ shares.mT.reshape(len(shares), -1).T
        noise = float(np.sum(self.overlap * (products + np.outer(traces, traces))))
        return max(q * (q + 1) / noise, float(dfs.min())) if noise > 0 else math.inf

    def _involved(self, rows: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each member that the contrasts involve, their weights on it, and their covariance with it."""
        with_all = rows @ self.matrix
        for j, block in enumerate(self.blocks):
            if rows[:, block].any():
                yield j, rows[:, block], with_all[:, block]
