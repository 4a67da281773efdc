"""Put a design matrix in a well-conditioned basis, or name the terms that are collinear."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from misspec.arrays import Array
from misspec.data.blocks import Block
from misspec.data.design import Design
from misspec.data.factors import LARGEST
from misspec.data.sample import Sample
from misspec.errors import IdentificationError, LimitError, listing
from misspec.models.matrices import Triangle, is_definite
from misspec.models.products import gram

GLIMPSE_ROWS = 2000
WELL_CONDITIONED = 1e-5
COLLINEAR = 1e-11
"""Columns are collinear when a combination of them is this small beside their size."""


@dataclass(frozen=True, eq=False)
class Standardiser:
    """Replaces a design X by ((X - centre) / scale) @ rotation."""

    centre: Array
    scale: Array
    rotation: Array | None = None
    """Only nearly collinear designs are rotated, so that in the others a term keeps its own axis."""
    places: Array | None = None
    """Where X lies in a design of `width` columns. The others are dummies, which stay as they are."""
    width: int = 0

    @property
    def basis(self) -> Array:
        """Takes coefficients of the new columns to coefficients of the old."""
        basis = np.diag(1 / self.scale)
        basis[:1] -= self.centre / self.scale
        basis = basis if self.rotation is None else basis @ self.rotation
        if self.places is None:
            return basis
        whole = np.eye(self.width)
        whole[np.ix_(self.places, self.places)] = basis
        return whole

    def apply(self, design: Array) -> Array:
        """Overwrite `design`, and return it."""
        columns = design.T
        columns -= self.centre[:, None]
        columns *= 1 / self.scale[:, None]
        if self.rotation is not None:
            columns[:] = self.rotation.T @ columns
        return design


def learn_standardiser(sample: Sample, column: str, design: Design, block_rows: int) -> Standardiser:
    """For the block column that holds the design's plain part."""
    plain = _learn(sample, column, design.plain.names, design.has_intercept, block_rows)
    return replace(plain, places=design.plain_places, width=len(design.names)) if design.coded else plain


def _learn(
    sample: Sample, column: str, names: Sequence[str], has_intercept: bool, block_rows: int
) -> Standardiser:
    """A glimpse of the rows settles most designs. Rare levels and near collinearity need them all."""
    glimpse = sample.thinned(GLIMPSE_ROWS + 10 * len(names))
    seen = glimpse.table.columns[column]
    # The median leaves a dummy's zeros alone, and an outlier does not drag it.
    centre = np.partition(seen.T, len(seen) // 2)[:, len(seen) // 2] * has_intercept
    centre[:1] = 0
    spread = np.abs(seen - centre).max(axis=0)
    if spread.min() > 1 / LARGEST and is_well_conditioned(gram(((seen - centre) / spread).T)):
        return Standardiser(centre, spread)

    def extremes(block: Block) -> _Largest:
        return _Largest(np.abs(block.columns[column] - centre).max(axis=0))

    spread = sample.total(extremes, block_rows).values
    if not spread.all():
        raise _constant([name for name, size in zip(names, spread, strict=True) if size == 0], has_intercept)
    if spread.min() < 1 / LARGEST:
        raise LimitError(
            f"{names[int(spread.argmin())]} varies by less than {1 / LARGEST:g}, too little to compute the "
            "variance of its effect. Measure it in smaller units."
        )
    plain = Standardiser(centre, spread)

    def scaled(block: Block) -> Array:
        return plain.apply(block.columns[column].copy(order="F"))

    if is_well_conditioned(sample.total(lambda block: gram(scaled(block).T), block_rows)):
        return plain
    triangle = sample.total(lambda block: Triangle.of(scaled(block)), block_rows).r
    return Standardiser(centre, spread, _rotation(triangle, plain, names, sample.n_rows))


@dataclass(frozen=True)
class _Largest:
    values: Array

    def __add__(self, other: "_Largest") -> "_Largest":
        return _Largest(np.maximum(self.values, other.values))


def is_well_conditioned(cross_products: Array) -> bool:
    return is_definite(cross_products - np.diag(WELL_CONDITIONED * np.diag(cross_products)))


def _rotation(triangle: Array, plain: Standardiser, names: Sequence[str], n_rows: int) -> Array:
    size = np.linalg.norm(triangle, axis=0)
    _, singular, directions = np.linalg.svd(triangle / size)
    # The values were rounded before they were centred, so a large centre raises the noise.
    noise = 1e-15 * np.abs(directions) @ (np.abs(plain.centre) / plain.scale * np.sqrt(n_rows) / size)
    flat = np.pad(singular, (0, len(size) - len(singular))) < COLLINEAR + noise
    if flat.any():
        involved = np.linalg.norm(directions[flat], axis=0) > 1e-6
        culprits = [name for name, used in zip(names, involved, strict=True) if used and name != "Intercept"]
        raise IdentificationError(
            f"The terms {listing(culprits, most=12)} are collinear: one is a linear combination of the others"
            f"{' and a constant' * (names[0] == 'Intercept' and bool(involved[0]))}, so their effects cannot "
            f"be told apart. Remove {flat.sum()} of them."
        )
    return np.linalg.inv(triangle) * np.sqrt(n_rows)


def _constant(names: Sequence[str], has_intercept: bool) -> IdentificationError:
    how = "constant, and so collinear with the intercept" if has_intercept else "zero"
    return IdentificationError(
        f"In the rows used, {listing(names)} {'is' if len(names) == 1 else 'are'} {how}. "
        "Remove the term, or merge levels if it is a combination that never occurs."
    )
