"""The search needs only sums over sequences, which BLAS gives in half the time of each sequence's terms."""

import functools
from collections.abc import Callable

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.terms import DenseTerms
from misspec.models.sequence.choices import combine, softmax_in_place
from misspec.models.sequence.memory import Design, held_for_walking
from misspec.models.sequence.states import lengths_of
from misspec.models.sequence.steps import kept_step_batches


class PooledTerms(DenseTerms):
    """Terms at one theta. Each sequence's derivatives are worked out only if they are asked for."""

    def __init__(self, pool: Callable[[], list[Array]], each: Callable[[], DenseTerms]) -> None:
        self._pool, self._each = functools.cache(pool), functools.cache(each)

    @property
    def derivatives(self) -> tuple[Array, ...]:
        return self._each().derivatives

    @property
    def third(self) -> Callable[[Array | None], Array]:
        return self._each().third

    @property
    def loglik(self) -> Array:
        return self._pool()[0][None]

    def gradient(self, weights: Array | None = None) -> Array:
        return self._pool()[1][None] if weights is None else super().gradient(weights)

    def hessian(self, weights: Array | None = None) -> Array:
        return self._pool()[2][None] if weights is None else super().hessian(weights)


def pooled_derivatives(design: Design, theta: Array, block: Block) -> list[Array]:
    """With mu fixed: the log-likelihood of each sequence's order, the summed score and minus its Hessian."""
    held, running, columns = held_for_walking(design, block, lengths_of(y := block.columns["y"]))
    k = design.n_terms
    loglik, gradient, hessian = np.zeros(len(y)), np.zeros(len(theta)), np.zeros((len(theta),) * 2)
    for part in kept_step_batches(design, columns, y[held], running, 1):
        chances = combine(theta[None, :k, None], part.values)
        if part.barred is not None:
            chances += part.barred
        by_step = part.picked(chances)[0] - softmax_in_place(chances)[0, 0]
        loglik[held] += np.bincount(part.owners, by_step, len(y))
        mean, weighted = np.empty((k, len(by_step))), np.empty_like(chances[0])
        for a, span in enumerate(design.spans):
            chance, value, own = chances[0, span], part.values[a, span], weighted[span]
            np.multiply(chance, value, out=own)
            np.matmul(np.ones(len(own)), own, out=mean[a])
            hessian[a, : a + 1] += part.values[: a + 1, span].reshape(a + 1, -1) @ own.ravel()
        gradient[:k] += (part.chosen - mean).sum(axis=1)
        hessian[:k, :k] -= mean @ mean.T
    return [loglik, gradient, np.tril(hessian) + np.tril(hessian, -1).T]
