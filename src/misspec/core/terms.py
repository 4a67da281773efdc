"""Each row's log-likelihood and derivatives, and the sums of them that procedures need.

R is the size of the batch, k the number of parameters and n the number of rows. Row i has score g_i,
and H_i is minus its Hessian. Weights are None, or have shape (n,) or (R, n).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from misspec.core.arrays import Array
from misspec.core.products import gram
from misspec.core.quadratic_forms import Symmetric
from misspec.core.tolerances import FLAT_EIGENVALUE, SETTLED_SWEEP

LIGHT_LEVERAGE = 0.25
"""Below this, iterating finds a unit's leave-out step quicker than solving for it."""
MOST_SWEEPS = 12
"""A unit that has not settled after so many iterations is solved for."""
LOW_RANK_FROM = 48
"""From this many parameters, it pays to find only the few directions that a unit touches."""


class Terms(ABC):
    @property
    @abstractmethod
    def loglik(self) -> Array:
        """Shape (R, n)."""

    @property
    @abstractmethod
    def scores(self) -> Array:
        """Shape (R, k, n)."""

    def gradient(self, weights: Array | None = None) -> Array:
        """The weighted sum of g_i, shape (R, k)."""
        return weighted_sum(self.scores, weights)

    def outer(self, weights: Array | None = None) -> Array:
        """The weighted sum of g_i g_i', shape (R, k, k)."""
        return gram(self.scores, weights)

    @abstractmethod
    def hessian(self, weights: Array | None = None) -> Array:
        """The weighted sum of H_i, shape (R, k, k)."""

    @abstractmethod
    def traces(self, matrices: Array) -> Array:
        """tr(S H_i) for symmetric matrices S of shape (R, m, k, k). The result has shape (R, m, n)."""

    @abstractmethod
    def hessian_times(self, vectors: Array) -> Array:
        """H_i v_i, for one vector per row. Both have shape (R, k, n)."""

    @abstractmethod
    def trace_gradient(self, matrices: Array, weights: Array | None = None) -> Array:
        """The gradient in theta of the weighted sum of `traces`, shape (R, m, k). Needs third derivatives."""

    def contraction(self, matrices: Symmetric, outer: float = 1, hessian: float = -1) -> Array:
        """`outer` g'Lg + `hessian` tr(L H_i), shape (R, m, n). By default it is tr(L (g g' - H_i))."""
        total = hessian * self.traces(matrices.values) if hessian else 0.0
        if outer:
            turned = matrices.values @ self.scores[:, None]
            total = total + outer * np.einsum("rmjn,rjn->rmn", turned, self.scores)
        return np.asarray(total)

    def contraction_gradient(
        self, matrices: Symmetric, weights: Array | None, outer: float = 1, hessian: float = -1
    ) -> Array:
        """The gradient in theta of the weighted sum of `contraction`, shape (R, m, k)."""
        total = hessian * self.trace_gradient(matrices.values, weights) if hessian else 0.0
        if outer:
            turned = (self.hessian_times(each @ self.scores) for each in matrices.values.swapaxes(0, 1))
            total = total - 2 * outer * np.stack([weighted_sum(each, weights) for each in turned], axis=1)
        return np.asarray(total)

    # The rest serve leave-one-out covariances, and take a batch of one.

    @abstractmethod
    def uncoupled(self, scales: Sequence[int]) -> Terms:
        """The terms without the entries of H_i that join each of these parameters to the others."""

    @abstractmethod
    def hessians(self, weights: Array | None, starts: Array, ends: Array) -> Array:
        """The weighted sum of H_i over each of U runs of rows, shape (U, k, k)."""

    def inflated_outer(
        self, inverse: Array, weights: Array | None, counts: Array | None
    ) -> tuple[Array, Array]:
        """The sum of t t', where t = (I - w_i H_i P)^-1 w_i g_i and P is `inverse`, and each row's leverage.

        The leverage is tr(w_i H_i P), or infinite for a heavy row, which is left out of the sum.
        """
        rows = np.arange(self.scores.shape[-1])
        scores = self.scores[0] if weights is None else self.scores[0] * weights
        return inflate(scores, self.hessians(weights, rows, rows + 1), inverse, counts)

    def leverages(self, root: Array, weights: Array | None, rows: Array) -> tuple[Array, Array]:
        """For these rows, the eigenvalues (U, r) and eigenvectors (U, k, r) of root' w_i H_i root."""
        return leverages_of(self.hessians(weights, rows, rows + 1), root)

    def leverage(self, hessian: Array, weights: Array | None) -> tuple[Array, int] | None:
        """In a model with one regression, each row's hat value and the number of coefficients."""
        return None


@dataclass(frozen=True, eq=False)
class DenseTerms(Terms):
    """Terms held as whole arrays, for models with no structure to exploit."""

    derivatives: tuple[Array, ...]
    """Log-likelihoods (R, n), scores (R, k, n) and H_i (R, k, k, n), as far as the order asked for."""
    third: Callable[[Array | None], Array]
    """From weights, the gradient of the summed H_i: shape (R, k, k, k)."""

    @property
    def loglik(self) -> Array:
        return self.derivatives[0]

    @property
    def scores(self) -> Array:
        return self.derivatives[1]

    def hessian(self, weights: Array | None = None) -> Array:
        each = self.derivatives[2]
        flat = weighted_sum(each.reshape(len(each), -1, each.shape[-1]), weights)
        return flat.reshape(-1, *each.shape[1:3])

    def traces(self, matrices: Array) -> Array:
        each = self.derivatives[2]
        return matrices.reshape(*matrices.shape[:2], -1) @ each.reshape(len(each), -1, each.shape[-1])

    def hessian_times(self, vectors: Array) -> Array:
        return np.einsum("...jln,...ln->...jn", self.derivatives[2], vectors)

    def trace_gradient(self, matrices: Array, weights: Array | None = None) -> Array:
        third = self.third(weights)
        return matrices.reshape(*matrices.shape[:2], -1) @ third.reshape(len(third), -1, third.shape[-1])

    def uncoupled(self, scales: Sequence[int]) -> DenseTerms:
        loglik, scores, hessians = self.derivatives
        is_free = ~np.isin(np.arange(scores.shape[1]), scales)
        is_kept = np.outer(is_free, is_free) | np.eye(len(is_free), dtype=bool)
        return DenseTerms((loglik, scores, hessians * is_kept[..., None]), self.third)

    def hessians(self, weights: Array | None, starts: Array, ends: Array) -> Array:
        each = np.moveaxis(self.derivatives[2][0], -1, 0)
        if weights is not None:
            each = each * weights[:, None, None]
        if (ends - starts == 1).all():
            return each[starts]
        padded = np.concatenate([each, each[:1]])  # reduceat cannot take an index past the last row
        return np.add.reduceat(padded, np.column_stack([starts, ends]).ravel())[::2]


def weighted(values: Array, weights: Array | None) -> Array:
    """Values of shape (R, n), times their weights."""
    return values if weights is None else values * weights


def weighted_sum(values: Array, weights: Array | None) -> Array:
    """Sum values of shape (R, m, n) over rows."""
    if weights is None:
        return values.sum(axis=-1)
    if len(values) == 1:
        return np.atleast_2d(weights) @ values[0].T
    return (values @ weights[..., None])[..., 0]


def inflate(scores: Array, hessians: Array, inverse: Array, counts: Array | None) -> tuple[Array, Array]:
    """`Terms.inflated_outer` for the scores (k, U) and Hessians (U, k, k) of any U units.

    Iterating t = g + H P t settles in a few sweeps for units of low leverage, which nearly all are.
    """
    leverage = hessians.reshape(len(hessians), -1) @ inverse.ravel()
    light = np.abs(leverage) < LIGHT_LEVERAGE
    total = change = scores.T
    step = change @ inverse
    negligible = SETTLED_SWEEP * np.vecdot(step, change)
    for _ in range(MOST_SWEEPS):
        change = (hessians @ step[..., None])[..., 0]
        total = total + change
        step = change @ inverse
        settled = np.vecdot(step, change) <= negligible
        if (settled | ~light).all():
            break
    light &= settled
    return gram(np.where(light, total.T, 0.0), counts), np.where(light, leverage, np.inf)


def leverages_of(hessians: Array, root: Array) -> tuple[Array, Array]:
    """The eigenpairs of root' H root. In a wide model, only the few directions a unit touches."""
    k, rank = len(root), 8
    while k >= LOW_RANK_FROM and rank < k / 2:
        probes = root @ np.random.default_rng(0).standard_normal((k, rank))
        span = np.linalg.qr(root.T @ (hessians @ probes))[0]
        lifted = root @ span
        values, vectors = np.linalg.eigh(lifted.swapaxes(1, 2) @ hessians @ lifted)
        if (np.abs(values).min(axis=1) < FLAT_EIGENVALUE).all():
            return values, span @ vectors
        rank *= 2
    values, vectors = np.linalg.eigh(root.T @ hessians @ root)
    return values, vectors
