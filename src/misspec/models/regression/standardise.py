"""Put a design matrix in a well-conditioned basis, or find the combinations of its columns that are zero."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.dummies import Coded
from misspec.core.matrices import Triangle, is_definite
from misspec.core.products import cross_product, gram
from misspec.core.sample import Sample
from misspec.core.tolerances import COLLINEAR, NEARLY_COLLINEAR, VALUE_ROUNDING, WELL_CONDITIONED
from misspec.errors import LimitError
from misspec.formula.design import Design, stored_design
from misspec.formula.factors import LARGEST

CONDITIONING_ROWS = 2000
"""How many rows to try first. They settle most designs."""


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

    @functools.cached_property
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


@dataclass(frozen=True, eq=False)
class NullSpace:
    """The combinations of a design's columns that are zero in every row."""

    vectors: Array
    """An orthonormal basis, shape (k, d), for the columns once centred and scaled to one size."""
    basis: Array
    """Takes coefficients of those columns to coefficients of the raw ones."""


def learn_standardiser(
    sample: Sample, part: int, design: Design, block_rows: int
) -> Standardiser | NullSpace | None:
    """None if coded dummies are nearly collinear with the rest, and must be written out to be rotated."""
    column, has_intercept = f"x{part}", design.has_intercept
    seen = sample.thinned(CONDITIONING_ROWS + 10 * len(design.plain.names)).table.columns[column]
    # The median leaves a dummy's zeros alone, and an outlier does not drag it.
    centre = np.partition(seen.T, len(seen) // 2)[:, len(seen) // 2] * has_intercept
    centre[:1] = 0
    spread = np.abs(seen - centre).max(axis=0)
    is_settled = spread.min() > 1 / LARGEST and _is_well_conditioned(gram(((seen - centre) / spread).T))
    if not is_settled:
        spread = sample.total(
            lambda b: _Largest(np.abs(b.columns[column] - centre).max(axis=0)), block_rows
        ).values
        spread = _checked_spread(spread, centre, design.plain.names)
    plain = Standardiser(
        centre, spread, None, design.plain_places if design.coded else None, len(design.names)
    )
    if is_settled and not design.coded:
        return plain

    def scaled(block: Block, standardiser: Standardiser = plain) -> Array | Coded:
        arrays = {**block.columns, column: standardiser.apply(block.columns[column].copy(order="F"))}
        return stored_design(design, arrays, part)

    def products_of(standardiser: Standardiser) -> Array:
        return sample.total(lambda block: _products(scaled(block, standardiser)), block_rows)

    def triangle_of(columns: Callable[[Array | Coded], Array]) -> Array:
        return sample.total(lambda block: Triangle.of(columns(scaled(block)).T), block_rows).r

    if _is_well_conditioned(products := products_of(plain)):
        return plain
    offsets = np.zeros(len(design.names))
    offsets[design.plain_places] = np.abs(centre) / spread * np.sqrt(sample.n_rows)
    if (null_space := _null_space(products, triangle_of, offsets, plain.basis)) is not None:
        return null_space
    triangle = triangle_of(lambda x: Coded.of(x).dense)
    rotated = replace(plain, rotation=np.linalg.inv(triangle) * np.sqrt(sample.n_rows))
    return rotated if not design.coded or _is_well_conditioned(products_of(rotated)) else None


def _checked_spread(spread: Array, centre: Array, names: tuple[str, ...]) -> Array:
    """A constant column is measured against its own value."""
    if len(tiny := np.flatnonzero((spread > 0) & (spread < 1 / LARGEST))):
        raise LimitError(
            f"{names[tiny[0]]} varies by less than {1 / LARGEST:g}, too little to compute the "
            "variance of its effect. Measure it in smaller units."
        )
    return np.where(spread > 0, spread, np.maximum(np.abs(centre), 1 / LARGEST))


def _products(x: Array | Coded) -> Array:
    return cross_product(x, x, np.ones((1, 1)))[0] if isinstance(x, Coded) else gram(x)


@dataclass(frozen=True)
class _Largest:
    values: Array

    def __add__(self, other: _Largest) -> _Largest:
        return _Largest(np.maximum(self.values, other.values))


def _is_well_conditioned(cross_products: Array) -> bool:
    return is_definite(cross_products - np.diag(WELL_CONDITIONED * np.diag(cross_products)))


def _null_space(
    products: Array, triangle_of: Callable[[Callable[..., Array]], Array], offsets: Array, basis: Array
) -> NullSpace | None:
    """`offsets` are the norms of what was taken from each column to centre it."""
    is_zero = np.diag(products) == 0
    size = np.sqrt(np.where(is_zero, 1.0, np.diag(products)))
    values, vectors = np.linalg.eigh((products / np.outer(size, size))[np.ix_(~is_zero, ~is_zero)])
    suspects = np.zeros((np.count_nonzero(values < NEARLY_COLLINEAR), len(size)))
    suspects[:, ~is_zero] = vectors[:, values < NEARLY_COLLINEAR].T
    if len(suspects):
        _, singular, turn = np.linalg.svd(triangle_of(lambda x: (suspects / size) @ x))
        directions = turn @ suspects
        # The values were rounded before they were centred, so a large centre raises the noise.
        noise = VALUE_ROUNDING * np.abs(directions) @ (offsets / size)
        suspects = directions[np.pad(singular, (0, len(turn) - len(singular))) < COLLINEAR + noise]
    found = np.vstack([suspects, np.eye(len(size))[is_zero]])
    return NullSpace(found.T, basis / size) if len(found) else None
