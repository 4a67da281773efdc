"""The log-likelihood of a whole sample and its derivatives, for one parameter vector or a batch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block, product
from misspec.core.model import Model
from misspec.core.sample import Sample
from misspec.core.terms import Terms


class Sums(NamedTuple):
    """Sums over rows, not means, with a leading batch axis."""

    loglik: Array
    gradient: Array
    hessian: Array
    """Minus the second derivative: n times A."""
    magnitude: Array
    """The sum of the sizes of the rows' log-likelihoods, which sets the rounding error of `loglik`."""


def total_terms[Sum](
    model: Model,
    sample: Sample,
    theta: Array,
    function: Callable[[Terms, Block], Sum],
    *,
    order: int = 2,
    members: Array | None = None,
    block_rows: int | None = None,
) -> Sum:
    """Add up a function of each block's terms at a batch of parameters, shape (R, k).

    If the sample is a batch of data sets, `members` picks those that the rows of `theta` belong to.
    """

    def of_block(block: Block) -> Sum:
        block = block if members is None else block.members(members)
        return function(model.evaluate(theta, block, order), block)

    return sample.total(
        of_block, block_rows or model.hints.rows_for(len(theta if members is None else members))
    )


def loglik_sums(
    model: Model, sample: Sample, theta: Array, members: Array | None = None, block_rows: int | None = None
) -> Sums:
    def of_terms(terms: Terms, block: Block) -> tuple[Array, ...]:
        weights, each = block.multiplier, _weighted_loglik(terms, block)
        return each.sum(axis=-1), terms.gradient(weights), terms.hessian(weights), np.abs(each).sum(axis=-1)

    return Sums(*total_terms(model, sample, theta, of_terms, members=members, block_rows=block_rows))


def total_loglik(model: Model, sample: Sample, theta: Array) -> Array:
    def loglik(terms: Terms, block: Block) -> Array:
        return _weighted_loglik(terms, block).sum(axis=-1)

    return total_terms(model, sample, theta, loglik, order=0)


def total_gradient(model: Model, sample: Sample, theta: Array, members: Array | None = None) -> Array:
    def gradient(terms: Terms, block: Block) -> Array:
        return terms.gradient(block.multiplier)

    return total_terms(model, sample, theta, gradient, order=1, members=members)


def score_weights(block: Block) -> Array | None:
    """The weights of g_i g_i' when rows are the units: sampling weights enter squared, repeats do not."""
    return product(block.weights, block.multiplier)


def _weighted_loglik(terms: Terms, block: Block) -> Array:
    weights = block.multiplier
    return terms.loglik if weights is None else np.where(weights > 0, terms.loglik * weights, 0.0)
