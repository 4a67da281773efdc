"""No standard error without its conditions: the maximum exists, is identified, and was reached."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

import misspec as ms


def has_no_maximum(x, y, family):
    """Whether some direction never lowers any row's likelihood, and raises one."""
    if family == "logit":
        gains, level = x * (2 * y - 1)[:, None], np.empty((0, x.shape[1]))
    else:
        gains, level = -x[y == 0], x[y > 0]
    found = linprog(-gains.sum(axis=0), -gains, np.zeros(len(gains)), level, np.zeros(len(level)), (-1, 1))
    return -found.fun > 1e-7


@settings(max_examples=300)
@given(st.integers(0, 10**6), st.integers(8, 40), st.sampled_from(["logit", "poisson"]), st.booleans())
def test_separation_is_reported_just_when_a_linear_program_finds_it(seed, n, family, is_discrete):
    rng = np.random.default_rng(seed)
    x = np.column_stack([np.ones(n), rng.normal(size=(n, 2)), rng.random(n) < 0.25])
    x = x.round() if is_discrete else x
    eta = x @ [-0.7, 1.5, -1, 1]
    y = 1.0 * (rng.logistic(size=n) < eta) if family == "logit" else rng.poisson(np.exp(eta / 2 - 0.7))
    if np.linalg.matrix_rank(x) < 4 or np.ptp(y) == 0:
        return
    data = {"y": y, "a": x[:, 1], "b": x[:, 2], "c": x[:, 3]}
    if has_no_maximum(x, y, family):
        with pytest.raises(ms.SeparationError):
            ms.fit("y ~ a + b + c", data, family)
    else:
        eta = x @ ms.fit("y ~ a + b + c", data, family, cov="hessian").params.to_numpy()
        mean = np.exp(eta - np.logaddexp(0, eta) * (family == "logit"))
        np.testing.assert_allclose(x.T @ (y - mean), 0, atol=1e-7)


@pytest.mark.parametrize(("n", "k"), [(60_000, 14), (3000, 70)])
@pytest.mark.parametrize("family", ["logit", "poisson"])
def test_the_short_cuts_for_large_fits_reach_the_same_maximum(family, n, k):
    rng = np.random.default_rng(0)
    x = rng.standard_t(8, size=(n, k))
    eta = x @ rng.normal(size=k) / k
    y = rng.logistic(size=n) < eta if family == "logit" else rng.poisson(np.exp(eta))
    fit = ms.fit("y ~ .", pd.DataFrame(x).add_prefix("x").assign(y=y), family, cov="sandwich")
    model = {"logit": sm.Logit, "poisson": sm.Poisson}[family](y, sm.add_constant(x))
    theirs = model.fit(disp=False, cov_type="HC0")
    np.testing.assert_allclose(fit.params, theirs.params, atol=1e-10)
    np.testing.assert_allclose(fit.se, theirs.bse, rtol=1e-8)


def test_one_separated_level_is_found_among_many_rows():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(100_000, 10))).add_prefix("x")
    data["rare"] = np.isin(data.index, [5, 70_001, 99_000])
    data["y"] = (rng.random(len(data)) < 0.3) & ~data.rare
    with pytest.raises(ms.SeparationError, match=r"rare falls.*data rows 6, 70002 and 99001"):
        ms.fit("y ~ .", data, "logit")


def test_an_ill_conditioned_polynomial_keeps_its_digits():
    rng = np.random.default_rng(0)
    data = {"year": rng.uniform(1990, 2020, 200), "y": rng.normal(size=200)}
    raw = ms.fit("y ~ year + I(year**2) + I(year**3)", data, "gaussian")
    centred = ms.fit("y ~ I(year - 2005) + I((year - 2005)**2) + I((year - 2005)**3)", data, "gaussian")
    np.testing.assert_allclose(raw.conf_int().iloc[3], centred.conf_int().iloc[3], rtol=1e-6)


X = np.linspace(-1, 1, 30)


@pytest.mark.parametrize(
    ("formula", "data", "error", "message"),
    [
        ("y ~ x", {"y": 2 * X + 1, "x": X}, ms.EstimationError, "fits the data exactly"),
        ("y ~ x", {"y": 0 * X + 3, "x": X}, ms.EstimationError, "fits the data exactly"),
        ("y ~ x + z", {"y": X**2, "x": X, "z": 3 * X - 1}, ms.IdentificationError, "x and z are collinear"),
        ("y ~ x + z", {"y": X**2, "x": X, "z": 0 * X + 2}, ms.IdentificationError, "z is constant"),
        ("y ~ x", {"y": X[:3], "x": X[:3] ** 2}, ms.IdentificationError, "3 parameters but only 3 rows"),
        (
            "y ~ x",
            {"y": np.where(X == 1, 1e300, X**2), "x": X},
            ms.LimitError,
            "larger than 1e.50 in data row 30",
        ),
    ],
)
def test_fits_without_valid_errors_are_refused(formula, data, error, message):
    with pytest.raises(error, match=message):
        ms.fit(formula, data, "gaussian")
