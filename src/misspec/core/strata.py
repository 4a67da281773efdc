"""A survey's design: its strata, and the primary sampling units (PSUs) that were drawn from each."""

from dataclasses import dataclass

import numpy as np

from misspec.core.arrays import Array
from misspec.core.tolerances import RECOMPUTED_ROUNDING


@dataclass(frozen=True, eq=False)
class Strata:
    """These describe the whole sample, of which a fit may use a subpopulation. PSUs are its clusters."""

    name: str | None
    """Of the column. Without one, there is a single stratum."""
    of_psu: Array
    """The stratum of each cluster code. It never falls as the code rises."""
    sizes: Array
    """How many PSUs were drawn from each stratum."""
    fractions: Array
    """The share of each stratum's PSUs that were drawn, or 0 if they were drawn with replacement."""
    fpc: str | None = None
    """The name of the column that gave the fractions."""
    has_clusters: bool = True
    """If not, each row is a PSU."""

    @property
    def reweighting(self) -> Array:
        """n / (n - 1), by which the rest of a stratum makes up for one PSU."""
        return self.sizes / np.maximum(self.sizes - 1, 1)

    @property
    def variance_factors(self) -> Array:
        """What a stratum's squared deviations are multiplied by in the variance of a total."""
        return (1 - self.fractions) * self.reweighting

    def of_units(self, codes: Array) -> Array:
        """The strata of PSUs. One that has no rows may go by the code -1 - stratum."""
        return np.where(codes < 0, -1 - codes, self.of_psu[np.maximum(codes, 0)])

    def occupied(self, cluster_sizes: Array) -> Array:
        """How many PSUs of each stratum have rows."""
        return np.bincount(self.of_psu[np.flatnonzero(cluster_sizes)], minlength=len(self.sizes))

    def df(self, cluster_sizes: Array) -> int:
        """The PSUs less the strata. Of a subpopulation, the rank that its covariance can have."""
        occupied = self.occupied(cluster_sizes)
        each = np.minimum(occupied, self.sizes - 1)
        return int(min(each[self.fractions < 1].sum(), occupied.sum() - 1))

    def describe(self, cluster: str) -> str:
        """Such as "31 PSUs of psu in 15 strata of stratum"."""
        words = f"{self.sizes.sum():,} " + (f"PSUs of {cluster}" if self.has_clusters else "rows as PSUs")
        if self.name is not None:
            words += (
                f" in {len(self.sizes):,} {'stratum' if len(self.sizes) == 1 else 'strata'} of {self.name}"
            )
        return words if self.fpc is None else f"{words}, with the finite population correction {self.fpc}"

    def is_like(self, other: Strata) -> bool:
        """Whether the strata have the same sizes and fractions, in any order."""
        own, others = (np.sort(each.sizes + 1j * each.fractions) for each in (self, other))
        if own.shape != others.shape:
            return False
        return np.allclose(own, others, RECOMPUTED_ROUNDING, RECOMPUTED_ROUNDING)
