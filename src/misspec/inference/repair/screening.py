"""What each added term would gain, from its score at the present estimate. No refit is needed."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.terms import weighted
from misspec.core.tolerances import NEGLIGIBLE_COMPONENT
from misspec.estimation.estimate import Estimate
from misspec.formula.design import Design
from misspec.models.call import Addition
from misspec.models.index_terms import IndexTerms
from misspec.models.regression.variables import Variables

type Sums = tuple[Array, Array, Array]
"""The score of the new coefficients, and minus its gradients in those and in theta."""


def screened_gains(
    estimate: Estimate, variables: Variables, typical: Block, additions: Sequence[Addition]
) -> list[float]:
    """Score statistics, over the fit's mean design effect, less half of BIC's penalty, or all for many knots.

    They only choose what to refit, so they err on the generous side. The blocks hold the `variables`.
    """
    if not additions:
        return []
    designs = list(dict.fromkeys(design for addition in additions for design in addition.factors))
    columns = variables.columns(typical)
    centres = [design.matrix(columns, typical.rows).mean(axis=0) for design in designs]

    def of_block(block: Block) -> tuple[Sums, ...]:
        columns = variables.columns(block)
        terms = estimate.model.evaluate(estimate.theta[None], block, 2)
        assert isinstance(terms, IndexTerms)
        centred = {
            design: (design.matrix(columns, block.rows) - centre).T
            for design, centre in zip(designs, centres, strict=True)
        }
        return tuple(_sums(terms, block, each.predictors, _product(each, centred)) for each in additions)

    totals = estimate.sample.total(of_block, estimate.model.hints.block_rows)
    design_effect = estimate.penalty / len(estimate.theta)
    gains = []
    for addition, sums in zip(additions, totals, strict=True):
        n_added = len(sums[0]) - addition.n_replaced * len(addition.predictors)
        penalty = max(n_added * math.log(estimate.sample.nobs), 2) / (1 if addition.is_flexible else 2)
        gains.append(_statistic(estimate, *sums) / design_effect - penalty)
    return gains


def _product(addition: Addition, columns: dict[Design, Array]) -> Array:
    def crossed(left: Array, right: Array) -> Array:
        return (left[:, None] * right).reshape(-1, left.shape[1])

    return functools.reduce(crossed, [columns[design] for design in addition.factors])


def _sums(terms: IndexTerms, block: Block, predictors: Sequence[int], added: Array) -> Sums:
    second = terms.derivative(2)

    def curved(j: int, m: int) -> Array:
        return -added * weighted(second.get((min(j, m), max(j, m)), np.zeros(1)), block.multiplier)

    score = [np.sum(added * weighted(terms.slopes[j], block.multiplier), axis=1) for j in predictors]
    own = [[curved(j, m) @ added.T for m in predictors] for j in predictors]
    across = [[curved(j, m) @ x.T for m, x in enumerate(terms.designs)] for j in predictors]
    return np.concatenate(score), np.block(own), np.block(across)


def _statistic(estimate: Estimate, score: Array, own: Array, across: Array) -> float:
    """Directions that the model has already, as that of the square of a dummy, count for nothing."""
    information = own - across @ estimate.inverse_hessian @ across.T
    if not np.isfinite(information).all():
        return 0.0
    sizes = np.sqrt(np.abs(own.diagonal()))
    sizes[sizes == 0] = np.inf
    values, vectors = np.linalg.eigh(information / np.outer(sizes, sizes))
    is_new = np.abs(values) > NEGLIGIBLE_COMPONENT**2
    along = (score / sizes) @ vectors
    return float(np.sum(along[is_new] ** 2 / np.abs(values[is_new])))
