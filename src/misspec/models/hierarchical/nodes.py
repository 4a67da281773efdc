"""Adaptive Gauss-Hermite quadrature (Liu and Pierce 1994): nodes for each group, and sums over them.

In shapes, U is the number of groups, r that of each one's standard normal effects u, and Q that of the nodes.
"""

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np
from scipy.special import roots_hermitenorm

from misspec.core.arrays import Array
from misspec.core.tolerances import MODE_DECREMENT, SHORTEST_STEP
from misspec.models.hierarchical.structure import Factor

MOST_MODE_STEPS = 100
"""Far above the mode of a count, each step comes down by only 1."""
LEAST_CURVATURE = 0.25
"""What stands in where a log-density is not concave, so that the posterior is flatter than the prior."""

type LogPosterior = Callable[[Array], tuple[Array, Array, Array]]
"""From u, each group's height, slope and curvature."""


@functools.cache
def grid(n_nodes: int, n_dimensions: int) -> tuple[Array, Array]:
    """The nodes (Q, r), and the log of each one's weight over its normal density."""
    points, weights = roots_hermitenorm(n_nodes)
    log_weights = np.log(weights / weights.sum())
    places = np.array(list(itertools.product(range(n_nodes), repeat=n_dimensions)), dtype=int)
    nodes, log_products = points[places], log_weights[places].sum(axis=1)
    return nodes, log_products + np.vecdot(nodes, nodes) / 2


def _modes(log_posterior: LogPosterior, start: Array) -> tuple[Array, Array]:
    """Each posterior's mode, and a root of its inverse curvature. Each group steps on its own."""
    mode = start.copy()
    height, slope, curvature = log_posterior(mode)
    root, length = _inverse_root(curvature), np.ones(len(mode))
    for _ in range(MOST_MODE_STEPS):
        step = np.matvec(root, np.vecmat(slope, root))
        decrement = np.vecdot(step, slope)
        if not (is_moving := (decrement > MODE_DECREMENT) & (length > SHORTEST_STEP)).any():
            break
        trial = mode + length[:, None] * step
        new_height, new_slope, curvature = log_posterior(trial)
        onward = np.vecdot(new_slope, step)
        is_taken = is_moving & (onward > -0.5 * decrement) & (new_height >= height)
        shrink: Array = np.fmax(decrement / (decrement - onward), 0.1)
        length = np.where(is_taken, 1.0, length * np.minimum(shrink, 0.5))
        for kept, new in (
            (mode, trial),
            (height, new_height),
            (slope, new_slope),
            (root, _inverse_root(curvature)),
        ):
            np.copyto(kept.T, new.T, where=is_taken)
    return mode + step * (decrement <= MODE_DECREMENT)[:, None], root


def placed_nodes(log_posterior: LogPosterior, start: Array, n_nodes: int) -> tuple[Array, Array]:
    """From a first u (U, r), each group's nodes (U, Q, r) and the logs of their weights under the prior."""
    nodes, log_weights = grid(n_nodes, start.shape[1])
    mode, root = _modes(log_posterior, start)
    u = (mode[..., None] + root @ nodes.T).mT
    log_volumes = np.log(root.diagonal(axis1=1, axis2=2)).sum(axis=1, keepdims=True)
    return u, log_weights + log_volumes - np.einsum("uqr,uqr->uq", u, u) / 2


def normalised(heights: Array) -> tuple[Array, Array]:
    """From the logs of the nodes' contributions, each group's log-likelihood and its posterior weights."""
    top = heights.max(axis=1, keepdims=True)
    weights = np.exp(heights - top)
    total = weights.sum(axis=1, keepdims=True)
    return (top + np.log(total))[:, 0], weights / total


def moments(values: Array, weights: Array) -> tuple[Array, Array]:
    """The posterior means and covariances of values of shape (U, Q, k)."""
    means = np.vecmat(weights, values)
    deviations = values - means[:, None]
    return means, (deviations.mT * weights[:, None]) @ deviations


def in_parameters(factor: Factor, scores: Array, hessians: Array | None = None) -> Iterator[Array]:
    """The chain rule, from the entries of F to the parameters that give it."""
    (batch, v), n_entries = factor.first.shape[:2], factor.value[0].size
    k = scores.shape[-1] - n_entries
    jacobian = np.zeros((batch, k + v, k + n_entries))
    jacobian[:, :k, :k] = np.eye(k)
    jacobian[:, k:, k:] = factor.first.mT.reshape(batch, v, n_entries)
    yield jacobian @ scores.mT
    if hessians is not None:
        hessians = jacobian[:, None] @ hessians @ jacobian.mT[:, None]
        bend = scores[..., k:] @ factor.second.mT.reshape(batch, v * v, n_entries).mT
        hessians[..., k:, k:] -= bend.reshape(*bend.shape[:2], v, v)
        yield np.moveaxis(hessians, 1, -1)


def _inverse_root(curvature: Array) -> Array:
    """A triangular L for which L L' is the inverse, by Gram and Schmidt's method on all groups at once."""
    root = np.zeros_like(curvature) + np.eye(curvature.shape[1])
    for b in range(curvature.shape[1]):
        column = root[..., b]
        for a in range(b):
            column -= np.vecdot(root[..., a], curvature[:, b])[:, None] * root[..., a]
        size = np.vecdot(column, np.matvec(curvature, column))
        column /= np.sqrt(np.maximum(size, LEAST_CURVATURE * np.vecdot(column, column)))[:, None]
    return root
