"""Two-way clusters: V(a) + V(b) - V(a and b), after Cameron, Gelbach and Miller (2011).

That difference can be far too small, or negative. It is repaired for each set of contrasts alone, because a
repair of the whole matrix carries the noise of nuisance terms into the others.
"""

from dataclasses import dataclass

import numpy as np

from misspec.core.arrays import Array
from misspec.core.matrices import is_definite, unit_scale
from misspec.core.products import gram
from misspec.core.tolerances import FLAT_EIGENVALUE


def two_way_variance(first: Array, second: Array, both: Array, repairs_only_negative: bool = False) -> Array:
    """The floor is the smaller one-way variance, since the other way's dependence should only add to it."""
    total, floor = first + second - both, np.minimum(first, second)
    return np.where(total > (0 if repairs_only_negative else floor), total, floor)


@dataclass(frozen=True, eq=False)
class TwoWay:
    matrices: Array
    """Clustered by the first way, by the second, and by both: shape (3, k, k)."""
    repairs_only_negative: bool

    def variances(self, rows: Array) -> Array:
        first, second, both = (np.vecdot(rows @ matrix, rows) for matrix in self.matrices)
        return two_way_variance(first, second, both, self.repairs_only_negative)

    def of(self, rows: Array) -> Array:
        """The covariance of the contrasts, which in no direction is below the floor."""
        first, second, both = rows @ self.matrices @ rows.T
        total = first + second - both
        if self.repairs_only_negative and is_definite(total):
            return total
        root, inverse_root = _roots(first + second)
        floor = first - root @ _positive_part(inverse_root.T @ (first - second) @ inverse_root) @ root.T
        return floor + root @ _positive_part(inverse_root.T @ (total - floor) @ inverse_root) @ root.T


def _roots(matrix: Array) -> tuple[Array, Array]:
    """R with R R' = matrix, and L with L' R = I. In that basis, the contrasts' units do not matter."""
    scale = unit_scale(matrix)[:, None]
    values, vectors = np.linalg.eigh(matrix * scale * scale.T)
    kept = values > FLAT_EIGENVALUE * values[-1]
    sizes, vectors = np.sqrt(values[kept]), vectors[:, kept]
    return vectors * sizes / scale, vectors / sizes * scale


def _positive_part(matrix: Array) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    return gram(vectors, values.clip(0))
