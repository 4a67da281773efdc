"""The derivatives of rows' log-likelihoods that can only be called, by central differences.

`at(theta)` gives every row's log-likelihood. Steps are along the columns of `axes`, on which one length suits
every direction, whatever the parameters' units.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from misspec.core.arrays import Array
from misspec.core.differences import central_difference
from misspec.core.terms import DenseTerms
from misspec.core.tolerances import DIFFERENCE_STEP, KINKED_DIFFERENCE, THIRD_DIFFERENCE_STEP
from misspec.errors import LimitError

type Rows = Callable[[Array], Array]
type Bounds = tuple[Array | float, Array | float]

MOST_HESSIAN_CELLS = 200_000_000
"""The limit on rows times parameters squared, where every row's Hessian is held at once."""


def require_room(n_rows: int, n_parameters: int, what: str, remedy: str) -> None:
    if n_rows * n_parameters**2 > MOST_HESSIAN_CELLS:
        most = MOST_HESSIAN_CELLS // n_parameters**2
        raise LimitError(f"{what} of {n_parameters:,} parameters are limited to {most:,} rows. {remedy}")


def axis_scales(at: Rows, theta: Array, axes: Array) -> Array:
    """Such that a unit step changes a typical row by about 1, and no row by very much more."""
    moved = _moved(at, theta, axes)
    slopes = central_difference(moved, DIFFERENCE_STEP, order=2)
    bends = (moved(1) + moved(-1) - 2 * at(theta)) / DIFFERENCE_STEP**2
    effects = slopes**2 + np.abs(bends)
    sizes = np.maximum(effects.mean(axis=1), effects.max(axis=1) / 100)
    return np.where(np.isfinite(sizes), np.maximum(sizes, 1e-12) ** -0.5, 1e-3)


def along_axes(at: Rows, theta: Array, axes: Array, order: int, tries: int = 3) -> list[Array]:
    """The log-likelihoods, scores and H_i, as far as `order`. Their error is of fourth order."""
    centre, moved = at(theta), _moved(at, theta, axes)
    if order == 0:
        return [centre]
    scores = central_difference(moved, DIFFERENCE_STEP)
    if order == 1:
        return [centre, scores]

    def second_differences(count: int) -> Array:
        bends, length = moved(count) + moved(-count) - 2 * centre, count * DIFFERENCE_STEP
        hessians = np.empty((len(theta), *scores.shape))
        np.einsum("jjn->jn", hessians)[:] = -bends
        for j, m in itertools.combinations(range(len(theta)), 2):
            step = length * (axes[:, j] + axes[:, m])
            both = at(theta + step) + at(theta - step) - 2 * centre
            hessians[j, m] = hessians[m, j] = (bends[j] + bends[m] - both) / 2
        return hessians / length**2

    near, far = second_differences(1), second_differences(2)
    hessians = (4 * near - far) / 3
    # Steps that straddle a kink would take its jump for a huge curvature. Use that beside it.
    is_kinked = np.abs(near - far).max(axis=(0, 1)) > KINKED_DIFFERENCE
    if is_kinked.any() and tries:
        aside = theta + 10 * DIFFERENCE_STEP * axes @ np.cos(tries + np.arange(len(theta)))
        beside = along_axes(at, aside, axes, order, tries - 1)[2]
        hessians = np.where(is_kinked & np.isfinite(beside).all(axis=(0, 1)), beside, hessians)
    return [centre, scores, hessians]


def inside(theta: Array, axes: Array, bounds: Bounds) -> Array:
    """The nearest point from which all steps stay within the bounds."""
    reach = 5 * DIFFERENCE_STEP * np.abs(axes).max(axis=1)
    return np.clip(theta, bounds[0] + reach, bounds[1] - reach)


def differenced(
    members: Sequence[tuple[Rows, Array, Array]], order: int, bounds: Bounds = (-np.inf, np.inf)
) -> DenseTerms:
    """The terms in theta of a batch, from each member's function, theta and axes."""

    def of_member(at: Rows, theta: Array, axes: Array) -> list[Array]:
        if order == 0:
            return [at(theta)]
        centre, inverse = inside(theta, axes, bounds), np.linalg.inv(axes)
        is_moved = bool((centre != theta).any())
        found = along_axes(at, centre, axes, 2 if is_moved else order)
        found[1] = inverse.T @ found[1]
        if len(found) > 2:
            found[2] = inverse.T @ np.tensordot(inverse, found[2], (0, 0))
        if is_moved:  # shorter steps would be all rounding, so the scores are carried back
            found[:2] = at(theta), found[1] + (centre - theta) @ found[2]
        return found[: order + 1]

    def hessian(axis: int, weights: Array | None, count: int) -> Array:
        length = count * THIRD_DIFFERENCE_STEP
        moved = [(at, theta + length * axes[:, axis], axes) for at, theta, axes in members]
        return differenced(moved, 2, bounds).hessian(weights)

    def third(weights: Array | None) -> Array:
        inverses = np.stack([np.linalg.inv(axes) for _, _, axes in members])
        changes = [
            central_difference(functools.partial(hessian, axis, weights), THIRD_DIFFERENCE_STEP, order=2)
            for axis in range(inverses.shape[1])
        ]
        return np.stack(changes, axis=-1) @ inverses[:, None]

    each = [of_member(*member) for member in members]
    return DenseTerms(tuple(np.stack(values) for values in zip(*each, strict=True)), third)


def _moved(at: Rows, theta: Array, axes: Array) -> Callable[[int], Array]:
    """The rows' log-likelihoods at so many steps along each axis, shape (k, n)."""
    steps = DIFFERENCE_STEP * axes.T
    return functools.cache(lambda count: np.stack([at(theta + count * step) for step in steps]))
