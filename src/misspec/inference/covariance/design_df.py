"""Degrees of freedom for a survey whose strata do not count equally, as with unequal weights or sizes.

If the model is right, a PSU's total score has covariance S, the sum of w^2 H over its rows. A stratum of n
PSUs adds (n / (n - 1))^2 ((1 - 2 / n) sum(S_i^2) + sum(S_i)^2 / n^2) to half the variance of the estimated
variance. Satterthwaite's rule turns that into degrees of freedom, and a joint test matches a Wishart matrix.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block, product
from misspec.core.strata import Strata
from misspec.core.tolerances import LEAST_DIVISOR, RANK_TOLERANCE
from misspec.core.units import Units, total_over_coded_units
from misspec.estimation.estimate import Estimate
from misspec.inference.calibration import HIGH_LEVERAGE
from misspec.inference.covariance.jackknife import cluster_block_rows
from misspec.inference.covariance.observed_noise import df_of_noise, dispersion_noise, joint_noise

MOST_PART_CELLS = 2**24
"""How many numbers to hold for the heavy PSUs. In a very wide model, only the heaviest count."""


class _Shares(NamedTuple):
    """The covariance of theta if the model is right, and its parts that are large enough to be noisy."""

    total: Array
    parts: Array
    """Those of the heavy PSUs and of their strata, shape (U, k, k)."""
    factors: Array
    """What each part's square is multiplied by."""


@dataclass(frozen=True, eq=False)
class DesignSatterthwaite:
    """Methods take contrasts on theta. The passes over the rows wait until one is called."""

    estimate: Estimate
    strata: Strata
    nominal: float

    def each(self, rows: Array) -> Array:
        """The degrees of freedom of each contrast's t test."""
        total, parts, factors = self._shares
        if not len(parts):
            return np.full(len(rows), self.nominal)
        noise = np.zeros(len(rows))
        for part, factor in zip(parts, factors, strict=True):
            noise += factor * np.vecdot(rows @ part, rows) ** 2
        noise /= np.maximum(np.vecdot(rows @ total, rows) ** 2, LEAST_DIVISOR)
        return df_of_noise(np.maximum(noise, dispersion_noise(self.estimate, rows)), 1, self.nominal)

    def joint(self, rows: Array) -> float:
        """The same for the joint test of all the contrasts."""
        total, parts, factors = self._shares
        values, vectors = np.linalg.eigh(rows @ total @ rows.T)
        if not (q := int((kept := values > RANK_TOLERANCE * abs(values[-1])).sum())):
            return self.nominal
        whitened = (vectors[:, kept] / np.sqrt(values[kept])).T @ rows
        shares = whitened @ parts @ whitened.T
        squares = np.sum(shares**2, axis=(1, 2)) + np.trace(shares, axis1=1, axis2=2) ** 2
        return float(df_of_noise(factors @ squares / (q * (q + 1)), q, self.nominal, fewest=q))

    def observed(self, rows: Array) -> float:
        """The same from the PSUs' own pulls. Long tails make it low."""
        if not len(self._shares.parts):
            return self.nominal
        noise, q = joint_noise(self.estimate, rows)
        return float(df_of_noise(noise, q, self.nominal, fewest=q)[0])

    @functools.cached_property
    def _shares(self) -> _Shares:
        estimate, strata, inverse = self.estimate, self.strata, self.estimate.inverse_hessian

        def weights(block: Block) -> Array:
            assert block.clusters is not None
            unsampled = 1 - strata.fractions[strata.of_psu[block.clusters[:, 0]]]
            return np.asarray(product(unsampled, block.weights, block.multiplier))

        def of_rows(block: Block) -> Array:
            return estimate.leave_out_terms(block).hessian(weights(block))[0]

        total = estimate.sample.total(of_rows, estimate.model.hints.block_rows)
        root = estimate.inverse_root
        precision = root @ np.linalg.pinv(root.T @ total @ root, RANK_TOLERANCE, hermitian=True) @ root.T

        least = max(HIGH_LEVERAGE, len(root) ** 3 / MOST_PART_CELLS)  # the PSUs' shares add up to k

        def measure(block: Block, units: Units) -> tuple[Array]:
            each = estimate.leave_out_terms(block).hessians(weights(block), units.starts, units.ends)
            return (np.moveaxis(each, 0, -1),)

        def heavy(codes: Array, each: Array, _: Array | None) -> list[tuple[Array, Array]]:
            is_heavy = np.tensordot(precision, each) > least
            return [(codes[is_heavy], np.moveaxis(each, -1, 0)[is_heavy])]

        pieces = total_over_coded_units(estimate.sample, measure, heavy, cluster_block_rows(estimate))
        codes, of_psus = map(np.concatenate, zip(*pieces, strict=True))
        present, stratum = np.unique(strata.of_psu[codes], return_inverse=True)
        of_strata = np.zeros((len(present), *total.shape))
        np.add.at(of_strata, stratum, of_psus)
        n, squares = strata.sizes[present], strata.reweighting[present] ** 2
        factors = np.concatenate([(squares * (1 - 2 / n))[stratum], squares / n**2])
        parts = np.concatenate([of_psus, of_strata])[factors > 0]
        return _Shares(inverse @ total @ inverse, inverse @ parts @ inverse, factors[factors > 0])
