"""Each row's tr(L (g g' - H)), for models with several linear predictors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import misspec as ms
from misspec.core.quadratic_forms import Pairs


@pytest.mark.parametrize("n_matrices", [2, 12])  # fewer, and more, than the products of two designs' columns
@pytest.mark.parametrize("family", ["multinomial", "ordered_logit"])
def test_the_gradient_is_that_of_the_weighted_sum(family, n_matrices):
    rng = np.random.default_rng(0)
    estimate = ms.fit("y ~ x", {"y": rng.integers(4, size=80), "x": rng.normal(size=80)}, family).estimate
    k, weights = len(estimate.theta), rng.random(80)
    matrices = Pairs(rng.normal(size=(k, 5)), *rng.integers(5, size=(2, n_matrices)))

    def terms(move):
        return estimate.model.evaluate(estimate.theta + move, estimate.sample.table)

    above, below = (terms(step * np.eye(k)).contraction(matrices) @ weights for step in (1e-5, -1e-5))
    found = terms(np.zeros((1, k))).contraction_gradient(matrices, weights)[0]
    assert_allclose(found, (above - below).T / 2e-5, atol=1e-5)
