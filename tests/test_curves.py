"""A function of one linear contrast takes that contrast's interval and test."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import misspec as ms


@pytest.fixture(scope="module")
def fit():
    rng = np.random.default_rng(3)
    data = pd.DataFrame(rng.normal(size=(150, 3)), columns=["a", "b", "weak"]).assign(g=np.arange(150) % 15)
    data["y"] = rng.logistic(size=150) < 1.2 * data.a + 0.6 * data.b
    return ms.fit("y ~ a + b + weak", data, "logit", cluster="g")


@pytest.mark.parametrize(
    ("quantity", "contrast", "function"),
    [
        ("exp(b)", "b", np.exp),
        ("exp(weak)", "weak", np.exp),
        ("1 / exp(2 * b)", "2 * b", lambda c: np.exp(-c)),
        ("100 * (exp(a - b) - 1)", "a - b", lambda c: 100 * np.expm1(c)),
        ("exp(a) / exp(b)", "a - b", np.exp),
        ("expit(Intercept + 3 * a)", "Intercept + 3 * a", expit),
        ("weak ** 3", "weak", lambda c: c**3),
        ("log(a)", "a", np.log),
        ("1 / a", "a", lambda c: 1 / c),
        (lambda p: np.exp(p["b"]), "b", np.exp),
        (lambda p: 100 * np.expm1(p["a"] - p["b"]), "a - b", lambda c: 100 * np.expm1(c)),
    ],
)
def test_a_monotone_function_agrees_with_its_contrast(fit, quantity, contrast, function):
    found, linear = ms.delta(fit, quantity), ms.delta(fit, contrast)
    for level in (0.95, 0.5):
        ends = np.sort(function(linear.conf_int(level).to_numpy()[0]))
        assert found.conf_int(level).to_numpy()[0] == pytest.approx(ends, rel=1e-7)
    assert found.pvalues.iloc[0] == pytest.approx(linear.pvalues.iloc[0], rel=1e-6)
    with np.errstate(divide="ignore"):
        assert found.null.iloc[0] == pytest.approx(function(np.float64(0)), rel=1e-7, abs=0)


def test_all_odds_ratios_at_once(fit):
    found = ms.delta(fit, np.exp)
    assert found.conf_int().to_numpy() == pytest.approx(np.exp(fit.conf_int().to_numpy()), rel=1e-7)
    assert found.pvalues.tolist() == pytest.approx(fit.pvalues.tolist(), rel=1e-6)


@pytest.mark.parametrize("quantity", ["a / b", "a * b", "exp(a) - exp(b)", "b - 1", lambda p: p["b"] - 1])
def test_other_functions_have_symmetric_intervals_and_test_zero(fit, quantity):
    found = ms.delta(fit, quantity)
    assert found.null.iloc[0] == 0
    assert found.conf_int().mean(axis=1).iloc[0] == pytest.approx(found.params.iloc[0])
    assert found.pvalues.iloc[0] == pytest.approx(ms.wald(fit, quantity).pvalue)


def test_an_interval_that_reaches_a_turn_a_pole_or_the_end_of_the_domain(fit):
    low, high = fit.conf_int().loc["weak"]
    sign = np.sign(fit.params["weak"])
    assert low < 0 < high
    far = max(-low, high)
    found = ms.delta(fit, ["weak ** 2", "1 / weak", f"log({sign} * weak)", f"sqrt({sign} * weak)"])
    expected = [[0, far**2], [-np.inf, np.inf], [-np.inf, np.log(far)], [0, np.sqrt(far)]]
    assert found.conf_int().to_numpy() == pytest.approx(np.array(expected), abs=1e-5)


@pytest.mark.parametrize(
    ("curved", "linear"),
    [
        ("exp(b) = 1", "b = 0"),
        ("exp(b) = 1e6", "b = log(1e6)"),
        ("exp(a) = 2, expit(b) = 0.5", "a = log(2), b = 0"),
        ("1 / a = 4", "a = 0.25"),
        ("log(a) = -5", "a = exp(-5)"),
    ],
)
def test_a_wald_test_does_not_depend_on_how_the_value_is_written(fit, curved, linear):
    assert ms.wald(fit, curved).statistic == pytest.approx(ms.wald(fit, linear).statistic, rel=1e-8)


def test_the_bootstrap_interval_of_an_odds_ratio(fit):
    boot = ms.bootstrap(fit, 200)
    found = boot.of(["exp(b)", "a * b"]).conf_int()
    assert found.iloc[0].tolist() == pytest.approx(np.exp(boot.conf_int().loc["b"]).tolist(), rel=1e-6)
    assert found.iloc[1].tolist() == pytest.approx(boot.of("a * b").conf_int().iloc[0].tolist())


def test_the_null_value_is_stated(fit):
    found = pickle.loads(pickle.dumps(ms.delta(fit, {"odds ratio": "exp(b)", "gap": "a - b"})))
    assert found.to_dict()["null"] == {"odds ratio": 1, "gap": 0}
    for result in (found, fit, ms.table(fit), ms.table(fit, stars=True), ms.marginal_effects(fit)):
        assert "null value" in " ".join(str(result).split())


def test_a_function_is_kept_as_it_was_when_given(fit):
    found = []
    for units in (1, 10):
        found.append(ms.delta(fit, lambda p: np.exp(units * p["b"] + 0 * fit.nobs)))  # noqa: B023
    first = pickle.loads(pickle.dumps(found[0]))
    assert first.conf_int().to_numpy()[0] == pytest.approx(np.exp(fit.conf_int().loc["b"]))


def test_a_value_that_is_only_a_limit_is_tested_by_the_delta_method(fit):
    ratio = ms.delta(fit, "exp(b)")
    assert ms.wald(fit, "exp(b) = 0").chi2 == pytest.approx((ratio.params / ratio.se).iloc[0] ** 2)


@pytest.mark.parametrize("quantity", ["exp(x)", lambda p: np.exp(p["x"])])
def test_the_odds_ratio_of_a_tiny_coefficient(quantity):
    rng = np.random.default_rng(0)
    small = ms.fit("y ~ x", {"x": 1e8 * rng.normal(size=100), "y": rng.integers(2, size=100)}, "logit")
    found = ms.delta(small, quantity)
    assert (found.null.iloc[0], found.pvalues.iloc[0]) == pytest.approx((1, small.pvalues["x"]), rel=1e-6)


def test_a_function_that_raises_outside_its_domain(fit):
    found = ms.delta(fit, lambda p: math.log(p["a"]))
    assert found.conf_int().to_numpy()[0] == pytest.approx(np.log(fit.conf_int().loc["a"]))
    assert ms.wald(fit, lambda p: math.log(p["a"])).chi2 == pytest.approx(ms.wald(fit, "a = 1").chi2)


@pytest.mark.parametrize("share", [0.03, 0.1, 1 / 6, 0.4, 3, -0.1, -2])
@pytest.mark.parametrize("contrast", ["weak", "a - b"])
def test_a_value_beside_or_beyond_a_pole(fit, contrast, share):
    value = float(share * ms.delta(fit, contrast).params.iloc[0])
    expected = ms.wald(fit, f"{contrast} = {value}").chi2
    assert ms.wald(fit, f"1 / ({contrast}) = {1 / value}").chi2 == pytest.approx(expected)


@pytest.mark.parametrize(
    ("quantity", "root"), [("b ** 2", "b = 0"), ("sqrt(a + b)", "a + b = 0"), ("(a - 0.5) ** 2", "a = 0.5")]
)
def test_a_value_that_is_touched_but_not_crossed(fit, quantity, root):
    expected = ms.wald(fit, root).pvalue
    assert ms.wald(fit, f"{quantity} = 0").pvalue == pytest.approx(expected, rel=1e-4)
    assert ms.delta(fit, quantity).pvalues.iloc[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("quantity", "null"),
    [("exp(30 * a)", 1), ("log(a + 3 * b)", -np.inf), ("1 / (a + 3 * b)", np.inf), ("sqrt(a + 3 * b)", 0)],
)
def test_the_null_value_of_a_steep_function(fit, quantity, null):
    assert ms.delta(fit, quantity).null.iloc[0] == null


def test_an_interval_holds_a_null_value_that_is_not_rejected(fit):
    assert ms.delta(fit, "weak ** 2").conf_int().lower.iloc[0] == 0


@pytest.mark.parametrize("function", [lambda p: max(p["a"], p["b"]), lambda p: max(p["a"], 0.5)])
def test_a_maximum_is_not_tested_against_its_floor(fit, function):
    found = ms.delta(fit, function)
    assert (found.null.iloc[0], found.pvalues.iloc[0]) == pytest.approx((0, fit.pvalues["a"]))


def test_a_python_function_of_collinear_parameters():
    rng = np.random.default_rng(0)
    data = {"year": rng.integers(1998, 2003, size=100), "y": rng.integers(2, size=100)}
    trend = ms.fit("y ~ year", data, "logit")
    found = ms.delta(trend, lambda p: np.exp(p["Intercept"] + 2000 * p["year"]))
    expected = np.exp(ms.delta(trend, "Intercept + 2000 * year").conf_int().to_numpy())
    assert found.conf_int().to_numpy() == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize(
    "side", ["exp({})", "100 * (exp({}) - 1)", "1 / (1 + exp(-{}))", "10^{}", "{}^3", "log(2 * {})", "1 / {}"]
)
def test_a_one_to_one_function_on_both_sides_cancels(fit, side):
    found = ms.wald(fit, " = ".join(map(side.format, ["a", "b", "(weak + 1)"])))
    assert found.pvalue == pytest.approx(ms.wald(fit, "a = b = weak + 1").pvalue)


@pytest.mark.parametrize("sides", [("a^2", "b^2"), ("2 * exp(a)", "3 * exp(b)"), ("a * weak", "b * weak")])
def test_other_functions_do_not_cancel(fit, sides):
    assert ms.wald(fit, " = ".join(sides)).pvalue == pytest.approx(
        ms.delta(fit, " - ".join(sides)).pvalues.iloc[0]
    )
