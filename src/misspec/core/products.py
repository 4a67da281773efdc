"""Weighted sums of products over rows, which is where a large fit spends its time."""

import functools

import numpy as np

from misspec.core.arrays import Array
from misspec.core.dummies import Coded

Stored = Array | Coded
"""A transposed design matrix, shape (k, n)."""

LONG_CELLS = 2**14
"""From this size, a product is worth arranging so that BLAS does least work."""
MOST_PAIR_CELLS = 2**22
"""The limit on memory for the products of all pairs of columns."""
GIL_HELD_UP_TO = 500
"""NumPy's matmul holds the interpreter's lock, stalling the other threads, if its result is this small."""


def gram(vectors: Array, weights: Array | None = None) -> Array:
    """The weighted sum of v_i v_i', for vectors of shape (..., k, n)."""
    shape = (
        vectors.shape if weights is None else np.broadcast_shapes(vectors.shape, weights[..., None, :].shape)
    )
    if LONG_CELLS <= shape[-2] * shape[-1] == np.prod(shape):
        only = vectors.reshape(shape[-2:])
        total = _long_product(only, only, None if weights is None else weights.reshape(-1))
        return total.reshape(*shape[:-1], -1)
    scaled = vectors if weights is None else vectors * weights[..., None, :]
    return scaled @ vectors.swapaxes(-1, -2)


def column_sums(design: Stored, values: Array, weights: Array | None = None) -> Array:
    """sum(w v x) for values of shape (R, n) or (1, n), and weights of shape (R, n) or (n,)."""
    if weights is not None:
        if isinstance(design, np.ndarray) and len(values) == 1 and design.size < weights.size:
            return _long_product(weights, design * values)  # so that nothing is as large as the weights
        values = values * weights
    return design.sums(values) if isinstance(design, Coded) else _long_product(values, design)


def cross_product(left: Stored, right: Stored, weights: Array) -> Array:
    """sum(w x z') for weights of shape (R, n), or (R, 1) if constant."""
    if isinstance(left, Coded) or isinstance(right, Coded):
        return np.array([Coded.of(left).cross(Coded.of(right), w) for w in weights])
    if weights.shape[1] == 1:
        return weights[..., None] * _long_product(left, right)
    if len(left) < len(right):
        return cross_product(right, left, weights).swapaxes(1, 2)
    if not pairs_pay(len(weights), left, right):
        return np.array([_long_product(left, right, w) for w in weights])
    if left is not right:
        return (weights @ pair_products(left, right).T).reshape(-1, len(left), len(right))
    first, second, place = _triangle(len(left))
    return (weights @ (left[first] * left[second]).T)[:, place]


def bilinear_forms(left: Stored, matrices: Array, right: Stored) -> Array:
    """x' S z for each row, and for matrices of shape (R, m, ...). The result has shape (R, m, n)."""
    batch = matrices.shape[:2]
    if isinstance(left, Coded) or isinstance(right, Coded):
        each = [Coded.of(left).forms(matrices[place], Coded.of(right)) for place in np.ndindex(batch)]
        return np.reshape(each, (*batch, -1))
    if pairs_pay(batch[0] * batch[1], left, right):
        return (matrices.reshape(-1, len(left) * len(right)) @ pair_products(left, right)).reshape(*batch, -1)
    if len(left) > len(right):
        return np.einsum("...jn,jn->...n", matrices.swapaxes(-1, -2) @ left, right)
    return np.einsum("...jn,jn->...n", matrices @ right, left)


def pairs_pay(batch: int, left: Array, right: Array) -> bool:
    """Forming all products of columns once turns a whole batch into a single matrix product."""
    return batch > min(len(left), len(right)) // 2 + 1 and len(left) * right.size <= MOST_PAIR_CELLS


def pair_products(left: Array, right: Array) -> Array:
    return (left[:, None] * right).reshape(-1, left.shape[1])


def _long_product(left: Array, right: Array, weights: Array | None = None) -> Array:
    """(left * weights) @ right.T, for two matrices with a column for each row of the data."""
    is_long = max(left.size, right.size) >= LONG_CELLS
    if weights is not None:
        if is_long and left is right and ((is_positive := weights.min() >= 0) or weights.max() <= 0):
            root = left * np.sqrt(np.abs(weights))  # BLAS then needs only one triangle
            return np.dot(root, root.T) * (1 if is_positive else -1)
        right = right * weights
    pieces = GIL_HELD_UP_TO // (len(left) * len(right)) + 1
    if not is_long or not 1 < pieces <= 32:
        return left @ right.T
    end = left.shape[1] // pieces * pieces
    first, second = (side[:, :end].reshape(len(side), pieces, -1).swapaxes(0, 1) for side in (left, right))
    return (first @ second.swapaxes(1, 2)).sum(axis=0) + left[:, end:] @ right[:, end:].T


@functools.lru_cache(maxsize=16)
def _triangle(k: int) -> tuple[Array, Array, Array]:
    """The pairs j <= m, and for each entry of a symmetric matrix the number of its pair."""
    first, second = np.triu_indices(k)
    place = np.empty((k, k), dtype=int)
    place[first, second] = place[second, first] = np.arange(len(first))
    return first, second, place
