"""A random intercept for the clusters of a plain regression, if their rows are alike."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.estimation.estimate import Estimate
from misspec.formula import editing
from misspec.formula.random_terms import RandomTerm
from misspec.inference.fit import Fit
from misspec.inference.misspecification.independent_units import unit_total
from misspec.models.call import Call, Change
from misspec.models.index_terms import IndexTerms
from misspec.models.regression.model import Regression

LEAST_LIKENESS = 3.0
"""In standard errors. The sum is skewed in few clusters, so 2 would be passed too often by chance."""


def random_intercept(fit: Fit, call: Call) -> Iterator[Change]:
    names = fit.sampling.clusters
    is_plain = type(fit.estimate.model) is Regression and not fit.sampling.is_serial
    if is_plain and len(names) == 1 and _likeness(fit.estimate) > LEAST_LIKENESS:
        response, (first, *others) = editing.sides(call.formula)
        first = editing.with_term(first, RandomTerm("1", names, True).written)
        changed = replace(call, formula=editing.joined(response, [first, *others]))
        yield Change(f"a level that differs by {names[0]}", f"a random intercept for {names[0]}", changed)


def _likeness(estimate: Estimate) -> float:
    """The sum of the products of residuals within clusters, over its error if the rows are independent.

    The likelihood ratio cannot tell: a random intercept also takes up the overdispersion of independent rows.
    """
    model = estimate.model

    def powers(block: Block) -> Array:
        terms = model.evaluate(estimate.theta[None], block, 1)
        assert isinstance(terms, IndexTerms)
        return terms.slopes[0] ** np.array([[1], [2], [4]])

    def products(sums: Array, counts: Array | None) -> Array:
        of_pairs: Array = sums[:2] ** 2 - sums[1:]
        return of_pairs.sum(axis=1)

    unweighted = estimate.sample.map(lambda block: replace(block, weights=None))
    total, squares = unit_total(unweighted, powers, products, model.hints.block_rows)
    return float(total / np.sqrt(2 * squares))
