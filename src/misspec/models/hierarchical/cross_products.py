"""All that a normal likelihood needs of a group: the cross-products of its columns [X, residual, Z]."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import DERIVED, Block
from misspec.core.sample import GROUP_CODE
from misspec.models.hierarchical.groups import LEVELS, run_starts, stacks
from misspec.models.regression.model import Regression

ROWS_PER_STACK = 2**12
"""Few enough for the cache."""
PRODUCTS, PRODUCTS_AT = f"{DERIVED}cross-products", f"{DERIVED}coefficients"
"""A group's columns: its products, and the coefficients whose residuals they have."""


class CrossProducts(NamedTuple):
    value: Array
    """Of each of the U innermost groups, for a batch of R: shape (R, p, p, U)."""
    starts: list[Array]
    """For each level from the outermost, where each group begins. A resample may repeat a group."""
    codes: list[Array]

    @classmethod
    def of_rows(cls, regression: Regression, rows: Block, sizes: Array, z: Array, theta: Array) -> Self:
        codes, outermost = rows.columns[LEVELS], np.cumsum(sizes) - sizes
        order = np.arange(len(codes))
        if codes.shape[1] > 1:  # to put each inner group's rows together
            order = np.lexsort([*codes.T[:0:-1], np.repeat(np.arange(len(sizes)), sizes)])
        starts = [outermost, *(np.union1d(outermost, run_starts(own[order])) for own in codes.T[1:])]

        residuals = rows.column("y") - regression.predictors(theta, rows)[0]
        x, innermost = regression.designs(rows)[0], starts[-1]
        known, e = np.vstack([x, residuals[:1], z.T]), len(x)
        products = np.empty((len(residuals), len(known), len(known), len(innermost)))
        for chosen, places, is_real in stacks(np.diff(innermost, append=len(rows)), ROWS_PER_STACK):
            picked = order[innermost[chosen, None] + places]
            columns = known.take(picked, axis=1).swapaxes(0, 1)
            found = (columns * is_real[:, None] @ columns.mT)[None]
            if len(residuals) > 1:
                found, own = np.repeat(found, len(residuals), axis=0), residuals[:, picked] * is_real
                found[..., e] = found[..., e, :] = np.matvec(columns, own)
                found[..., e, e] = np.vecdot(own, own)
            products[..., chosen] = np.moveaxis(found, 1, -1)
        return cls(products, starts, [codes[order[own], level] for level, own in enumerate(starts)])

    @classmethod
    def recalled(cls, groups: Block, coefficients: Array) -> Self:
        """From those that were kept, at a batch of other coefficients."""
        kept, e = groups.columns[PRODUCTS].transpose(1, 2, 0), coefficients.shape[1]
        moves = coefficients - groups.columns[PRODUCTS_AT][0]
        of_residuals = kept[e] - np.einsum("ra,abu->rbu", moves, kept[:e])
        of_residuals[:, e] -= np.vecmat(moves, of_residuals[:, :e])
        products = np.empty((len(moves), *kept.shape))
        products[:] = kept
        products[:, e] = products[:, :, e] = of_residuals
        return cls(products, [np.arange(len(groups))], [groups.columns[GROUP_CODE]])


def with_products(products: Array, coefficients: Array, groups: Block) -> Block:
    """For groups of one level. The coefficients should fit roughly, so that moving them loses no digits."""
    at = np.broadcast_to(coefficients, (len(groups), len(coefficients)))
    return replace(
        groups, columns={**groups.columns, PRODUCTS: products[0].transpose(2, 0, 1), PRODUCTS_AT: at}
    )
