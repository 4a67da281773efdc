"""The joint covariance of fits that share units: the sum over units of the products of their pulls.

For fits that share periods it is the pulls' long-run covariance. Each fit keeps its own as its block.
"""

import math
from collections.abc import Sequence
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
from misspec.inference.covariance.degrees_of_freedom import DegreesOfFreedom, joint_welch_df, welch_df
from misspec.inference.covariance.estimators import Covariance
from misspec.inference.covariance.jackknife import leave_out_steps
from misspec.inference.covariance.long_run import joint_meat


def joint_covariance(
    shared: SharedUnits, estimates: Sequence[Estimate], covariances: Sequence[Covariance]
) -> Covariance:
    """That of the members' thetas, one after another."""
    if shared.is_serial:
        meat, df = joint_meat(estimates, [own.timeline for own in covariances if own.timeline])
        unit, most_restrictions = "period", df
    else:
        meat, df = _products(shared, estimates, covariances), math.inf
        n_further = shared.count - max(len(units.codes) for units in shared.members.values())
        unit = estimates[0].sample.sampling.unit
        most_restrictions = max(own.most_restrictions for own in covariances) + n_further
    ends = np.cumsum([len(estimate.theta) for estimate in estimates])
    blocks = [slice(end - len(own.matrix), end) for end, own in zip(ends, covariances, strict=True)]
    stretches = [
        _stretch(meat[block, block], estimate, own.matrix)
        for block, estimate, own in zip(blocks, estimates, covariances, strict=True)
    ]
    stretch = sparse.block_diag([sparse.csr_array(each) for each in stretches], format="csr")
    matrix = stretch.T @ meat @ stretch
    for block, own in zip(blocks, covariances, strict=True):
        matrix[block, block] = own.matrix

    name = listing(dict.fromkeys(own.name for own in covariances))
    return Covariance(
        name,
        f"{name}, joint over {shared.count:,} {unit}s that the groups share",
        matrix,
        _SharedDegrees(df, shared=shared, members=covariances, blocks=blocks),
        most_restrictions=most_restrictions,
    )


def _products(shared: SharedUnits, estimates: Sequence[Estimate], covariances: Sequence[Covariance]) -> Array:
    """The sum over units of the products of their pulls, in the bases where each Hessian is the identity."""
    columns = []
    for units, estimate, own in zip(shared.members.values(), estimates, covariances, strict=True):
        pulls = _pulls(estimate, own.name, units)
        scatter = sparse.eye_array(shared.count, format="csc")[:, units.places]
        columns.append(scatter @ sparse.csr_array(pulls @ estimate.root if pulls.size else pulls))
    joined = sparse.hstack(columns)
    return np.asarray((joined.T @ joined).toarray())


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


def _stretch(meat: Array, estimate: Estimate, matrix: Array) -> Array:
    """S such that S' meat S is the fit's covariance. But for the change of basis, it is mostly one factor."""
    if not meat.size:
        return meat
    root = estimate.root
    return _power(meat, -0.5) @ _power(root.T @ matrix @ root, 0.5) @ estimate.inverse_root.T


def _power(matrix: Array, exponent: float) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    kept = values > RANK_TOLERANCE * values[-1]
    return gram(vectors[:, kept], values[kept] ** exponent)


@dataclass(frozen=True, eq=False, kw_only=True)
class _SharedDegrees(DegreesOfFreedom):
    """Welch's rule as if the fits were independent, but no more than all their units together can give.

    With the same units in every fit, that is the paired test's.
    """

    shared: SharedUnits
    members: Sequence[Covariance]
    blocks: Sequence[slice]

    def each(self, rows: Array) -> Array:
        variances, dfs = (
            np.zeros((len(self.blocks), len(rows))),
            np.full((len(self.blocks), len(rows)), np.inf),
        )
        is_used = np.array([rows[:, block].any(axis=1) for block in self.blocks])
        for j in np.flatnonzero(is_used.any(axis=1)).tolist():
            own = rows[is_used[j], self.blocks[j]]
            variances[j, is_used[j]], dfs[j, is_used[j]] = (
                self.members[j].variances(own),
                self.members[j].dfs(own),
            )
        shares = variances / np.maximum(variances.sum(axis=0), LEAST_DIVISOR)
        return self._limited(welch_df(list(shares), list(dfs)), dfs, is_used)

    def wald(self, rows: Array) -> float:
        is_used = np.array([rows[:, block].any() for block in self.blocks])
        pieces, dfs = [], np.full(len(self.blocks), np.inf)
        for j in np.flatnonzero(is_used).tolist():
            own = rows[:, self.blocks[j]]
            pieces.append(self.members[j].of(own))
            dfs[j] = self.members[j].df.wald(own)
        welch = joint_welch_df(pieces, list(dfs[is_used]))
        return float(self._limited(np.array([welch]), dfs[:, None], is_used[:, None])[0])

    def _limited(self, welch: Array, dfs: Array, is_used: Array) -> Array:
        """A fit whose own units are worth few degrees of freedom makes the others' worth as few."""
        sizes = np.array([[len(units.codes)] for units in self.shared.members.values()])
        most = (dfs + 1) * np.maximum(self.shared.count_among(is_used), sizes) / sizes - 1
        return np.clip(welch, dfs.min(axis=0), most.min(axis=0)).clip(max=self.nominal)
