"""A parameter that is estimated on a bound stays a parameter, in every procedure."""

import json

import numpy as np
import pandas as pd
import pytest
from jax.scipy import stats

import misspec as ms


def line(p, row):
    return stats.norm.logpdf(row["y"], p["a"] + p["b"] * row["x"], p["s"])


RISING = ms.Likelihood(line, {"a": 0.0, "b": ms.positive(1.0), "s": ms.positive(1.0)})


def simulated(rng, slope, n=100):
    x = rng.normal(size=n)
    return pd.DataFrame({"x": x, "y": 1 + slope * x + rng.normal(size=n)})


@pytest.fixture(scope="module")
def data():
    return simulated(np.random.default_rng(0), -1.0)


@pytest.fixture(scope="module")
def held(data):
    return ms.fit(RISING, data)


@pytest.fixture(scope="module")
def counts():
    rng = np.random.default_rng(1)
    x = rng.normal(size=300)
    return pd.DataFrame({"x": x, "y": rng.binomial(6, 1 / (1 + np.exp(-0.5 - 0.3 * x)))})


def test_it_keeps_its_place_and_counts_in_the_criteria(held, data):
    flat = ms.fit("y ~ 1", data, "gaussian")
    assert list(held.params.index) == ["a", "b", "s"]
    assert held.params["b"] == 0
    assert held.params["a"] == pytest.approx(data.y.mean())
    for table in (held.se, held.classical_se, held.pvalues, held.dfs, held.conf_int().lower, held.vcov.a):
        assert table.isna().tolist() == [False, True, False]
    assert (held.aic, held.bic, held.tic) == pytest.approx(
        (flat.aic + 2, flat.bic + np.log(100), flat.tic + 2)
    )
    assert not any("single" in note for note in held.notes)


@pytest.mark.parametrize(
    ("family", "lost"),
    [
        ("negbin", {"log_alpha": -np.inf}),
        ("zip", {"zero:Intercept": -np.inf, "zero:x": np.nan}),
        ("zinb", {"zero:Intercept": -np.inf, "zero:x": np.nan, "log_alpha": -np.inf}),
    ],
)
def test_a_family_at_its_edge(counts, family, lost):
    fit, poisson = (ms.fit("y ~ x", counts, each) for each in (family, "poisson"))
    assert fit.params.to_dict() == pytest.approx(poisson.params.to_dict() | lost, nan_ok=True)
    assert fit.aic == pytest.approx(poisson.aic + 2 * len(lost))
    assert ms.compare(fit, poisson).criteria.loc["aic", "difference"] == pytest.approx(2 * len(lost))
    assert ms.rank([fit, poisson]).table.loglik.tolist() == pytest.approx([poisson.loglik] * 2)
    for hypothesis in ("x = 0.1", {"x": 1.0}, lambda p: p["x"] ** 3 + p["Intercept"]):
        assert ms.wald(fit, hypothesis).pvalue == pytest.approx(ms.wald(poisson, hypothesis).pvalue)
    assert ms.score_test(fit, "x = 0").pvalue == pytest.approx(ms.score_test(poisson, "x = 0").pvalue)
    assert ms.delta(fit, f"exp(`{next(iter(lost))}`)").params.iloc[0] == 0
    assert ms.marginal_effects(fit).se["x"] == pytest.approx(ms.marginal_effects(poisson).se["x"])
    boot = ms.bootstrap(fit, 60)
    assert boot.se.dropna().to_dict() == pytest.approx(ms.bootstrap(poisson, 60).se.to_dict())
    assert ms.check(fit).pvalue == ms.check(poisson).pvalue
    assert all(name in str(result) for name in lost for result in (fit, boot, ms.table(fit, poisson)))
    json.dumps([fit.to_dict(), boot.to_dict()], allow_nan=False)
    assert len(fit.plot(terms=fit.names).get_yticks()) == len(fit.names)


def test_hypotheses(held):
    alone = ms.wald(held, "a = 1")
    assert ms.wald(held, "b = 0").pvalue == ms.score_test(held, "b = 0").pvalue == 1
    for hypothesis in ("a = 1, b = 0", "a + b = 1"):
        test = ms.wald(held, hypothesis)
        assert (test.df, test.pvalue) == (1, pytest.approx(alone.pvalue))
    for hypothesis in ("b = 0.2", "a = 1, b = 0.2"):
        test = ms.wald(held, hypothesis)
        assert test.pvalue is None
        assert "rests on b, estimated on a bound" in str(test)
    assert ms.wald_family(held, ["b = 0", "b = 1", "a = 0"]).table.rejected.tolist() == [False, False, True]


@pytest.mark.parametrize(
    "quantity", [["a + sqrt(b)", "exp(b)"], lambda p: [p["a"] + np.sqrt(p["b"]), np.exp(p["b"])]]
)
def test_functions_of_it(held, quantity):
    found = ms.delta(held, quantity)
    assert found.params.tolist() == pytest.approx([held.params["a"], 1])
    assert found.se.tolist() == pytest.approx([held.se["a"], np.nan], nan_ok=True)
    assert "take b as given" in str(found)
    boot = ms.bootstrap(held, 60).of(quantity)
    for method in ("studentized", "bca", "percentile"):
        assert boot.conf_int(method=method).lower.isna().tolist() == [False, True]


def test_a_stack_keeps_every_subject():
    rng = np.random.default_rng(2)
    data = pd.concat([simulated(rng, slope).assign(id=f"s{j}") for j, slope in enumerate([-1, 1, 1, 2])])
    each = ms.fit(RISING, data, by="id")
    slopes, errors = each.params.filter(like=".b"), each.se.filter(like=".b")
    assert (slopes == 0).tolist() == [True, False, False, False]
    for mean in ("(s0.b + s1.b + s2.b + s3.b) / 4", lambda p: p.filter(like=".b").mean()):
        found = ms.delta(each, mean)
        assert found.params.iloc[0] == pytest.approx(slopes.mean())
        assert found.se.iloc[0] == pytest.approx(np.sqrt((errors**2).sum()) / 4)
    # Taking one side of a difference as known would overstate the evidence.
    assert ms.wald(each, "s0.b = s1.b").pvalue is None
    assert ms.between_groups(each, "b").pvalue is None
    assert ms.between_groups(each).hypothesis.endswith("the same a and s")


def test_a_study_counts_the_runs_on_the_bound():
    found = ms.study(
        lambda rng: ms.fit(RISING, simulated(rng, 0.0)), tests=lambda fit: ms.wald(fit, "b = 0"), n_runs=20
    )
    assert found.null.iloc[:, 0].notna().all()
    assert 4 <= (found.null.iloc[:, 0] == 1).sum() <= 16


def test_it_is_refitted_on_common_rows(counts):
    data = counts.assign(z=np.where(np.arange(300) < 10, np.nan, counts.x**2))
    fits = ms.fit("y ~ x", data, "negbin"), ms.fit("y ~ z", data, "poisson")
    refitted = ms.compare(*fits, common_rows=True).fits[0]
    assert refitted.params.tolist() == pytest.approx(ms.fit("y ~ x", data[10:], "negbin").params.tolist())


def test_a_lone_parameter_on_its_bound():
    hits = pd.DataFrame({"id": np.repeat(list("abc"), 10), "y": [1] * 19 + [0] * 3 + [1] * 8})
    model = ms.Likelihood(lambda p, row: stats.bernoulli.logpmf(row["y"], p["p"]), {"p": ms.between(0, 1)})
    each = ms.fit(model, hits, by="id", starts=2)
    assert each.params.tolist() == pytest.approx([1, 0.9, 0.8])
    assert ms.delta(each, lambda p: p.mean()).se.iloc[0] == pytest.approx(np.hypot(*each.se[1:]) / 3)
    sure = each["a"]
    assert (sure.aic, sure.tic) == pytest.approx((2, 2))
    assert ms.wald(sure, "p = 1").pvalue == 1
    assert ms.wald(sure, "p = 0.5").pvalue is None
    assert "on the boundary" in ms.report(sure).to_html()
    for procedure in (ms.check, ms.gimt, ms.bootstrap, ms.conditioning):
        with pytest.raises(ms.InferenceError, match="Every parameter"):
            procedure(sure)
    rates = pd.DataFrame({"x": np.linspace(-1, 1, 40), "y": np.arange(40) % 3.0})
    capped = ms.Likelihood(lambda p, row: stats.norm.logpdf(row["y"], p["m"]), {"m": ms.between(2, 3)})
    free = ms.Likelihood(lambda p, row: stats.logistic.logpdf(row["y"], p["c"], 0.5), {"c": 0.0})
    assert ms.compare(ms.fit(capped, rates), ms.fit(free, rates)).preferred == 1


def test_a_bound_that_is_not_zero_is_part_of_a_contrast(data):
    fit = ms.fit(ms.Likelihood(line, {"a": 0.0, "b": ms.between(0.3, 2), "s": ms.positive()}), data)
    curved, linear = ms.delta(fit, "exp(a - 3 * b)"), ms.delta(fit, "a - 3 * b")
    assert (curved.null.iloc[0], curved.pvalues.iloc[0]) == pytest.approx((1, linear.pvalues.iloc[0]))


def test_a_fit_on_its_bound_keeps_the_name_of_its_family():
    data = {"y": np.arange(200) % 3 + 1, "x": np.random.default_rng(0).normal(size=200)}
    negbin, other = (ms.fit("y ~ x", data, family) for family in ("negbin", "poisson"))
    assert negbin.boundary
    assert negbin.model.startswith("negbin")
    assert ms.compare(negbin, ms.fit("y ~ 1", data, "poisson")).names[0] == negbin.model
    assert set(ms.rank([negbin, other]).table.index) == {negbin.model, other.model}
