"""Predictions of y from a regression of log(y), against the definition and a jackknife of it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import misspec as ms

NEW = {"x": [-1.0, 2.0]}


def sample(n=400):
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    y = np.exp(1 + 0.5 * x - rng.exponential(size=n))
    return pd.DataFrame({"x": x, "y": y, "g": np.arange(n) // 4, "w": rng.uniform(1, 3, n)})


def by_hand(data, weights):
    line = np.polyfit(data.x, np.log(data.y), 1, w=np.sqrt(weights))
    factor = np.average(data.y / np.exp(np.polyval(line, data.x)), weights=weights)
    return factor * np.exp(np.polyval(line, NEW["x"]))


@pytest.mark.parametrize("options", [{}, {"weights": "w", "cluster": "g"}], ids=str)
def test_errors_are_those_of_each_units_influence(options):
    data = sample()
    weights = data.w.to_numpy() if options else np.ones(len(data))
    units = data.g.to_numpy() if options else np.arange(len(data))
    fit = ms.fit("log(y) ~ x", data, "gaussian", cov="sandwich", **options)
    found, value = fit.predict(NEW, original_scale=True), by_hand(data, weights)
    pulls = [(by_hand(data, weights * (1 + 1e-6 * (units == unit))) - value) / 1e-6 for unit in set(units)]
    assert_allclose(found.estimate, value)
    assert_allclose(found.se, np.linalg.norm(pulls, axis=0), rtol=1e-2 if options else 1e-5)


def test_a_slope_is_the_coefficient_times_the_average():
    fit = ms.fit("log(y) ~ x", sample(), "gaussian")
    average = fit.predict(average=True, original_scale=True).estimate.item()
    effects = ms.marginal_effects(fit, original_scale=True)
    assert effects.params.x == pytest.approx(fit.params.x * average)
    assert "not on its log" in str(effects)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x", {}),
        ("log(y + 1) ~ x", {}),
        ("log(y) ~ x", {"dispersion": "x"}),
        ("log(y) ~ x", {"absorb": "g"}),
    ],
)
def test_other_models_are_refused(formula, options):
    with pytest.raises(ms.InferenceError, match="lognormal or gamma"):
        ms.fit(formula, sample(), "gaussian", **options).predict(original_scale=True)
