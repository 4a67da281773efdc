"""Wald, between-groups and score tests, the delta method, replication size and conditioning."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from statsmodels.stats.multitest import multipletests

import misspec as ms

RNG = np.random.default_rng(7)
DATA = pd.DataFrame({name: RNG.normal(size=300) for name in "abc"} | {"g": RNG.choice(list("pqr"), 300)})
DATA["site"] = np.arange(300) // 10
DATA["y"] = RNG.poisson(np.exp(0.5 + 0.3 * DATA.a + 0.1 * DATA.b + 0.5 * RNG.normal(size=300)))
FIT = ms.fit("y ~ a * b + c + g", DATA, "poisson", cov="sandwich")


def quadratic_form(fit, rows, values):
    matrix = pd.DataFrame(rows).reindex(columns=fit.names).fillna(0).to_numpy()
    distance = matrix @ fit.params - values
    return distance @ np.linalg.solve(matrix @ fit.vcov.to_numpy() @ matrix.T, distance)


@pytest.mark.parametrize(
    ("text", "rows", "values"),
    [
        ("a = b = 0", [{"a": 1}, {"b": 1}], [0, 0]),
        ("a = -b", [{"a": 1, "b": 1}], [0]),
        ("2*a + b = 1e-3", [{"a": 2, "b": 1}], [1e-3]),
        ("g[T.q] = a:b", [{"g[T.q]": 1, "a:b": -1}], [0]),
        ("a = 0, b = 0, a + b = 0", [{"a": 1}, {"b": 1}], [0, 0]),
    ],
)
def test_wald_from_text(text, rows, values):
    test = ms.wald(FIT, text)
    assert test.df == len(rows)
    assert test.statistic == pytest.approx(quadratic_form(FIT, rows, values))
    assert test.pvalue == pytest.approx(stats.chi2.sf(test.statistic, len(rows)))
    assert f"chi-square({len(rows)})" in str(test)


def test_the_default_refers_to_hotellings_law():
    fit = ms.fit("y ~ a + b + c", DATA, "poisson", cluster="site")
    test = ms.wald(fit, "b = c = 0")
    assert test.statistic == pytest.approx(quadratic_form(fit, [{"b": 1}, {"c": 1}], [0, 0]) * 28 / (29 * 2))
    assert test.pvalue == pytest.approx(stats.f.sf(test.statistic, 2, 28))
    assert ms.wald(fit, "b = 0").pvalue == pytest.approx(fit.pvalues["b"])


def test_the_delta_method_for_a_ratio():
    a, b = FIT.params[["a", "b"]]
    gradient = np.array([1 / b, -a / b**2])
    error = np.sqrt(gradient @ FIT.vcov.loc[["a", "b"], ["a", "b"]] @ gradient)
    for form in ("a / b", {"ratio": "a / b"}, lambda p: p["a"] / p["b"]):
        found = ms.delta(FIT, form)
        np.testing.assert_allclose(
            found.conf_int().iloc[0], a / b + 1.959964 * error * np.array([-1, 1]), rtol=1e-6
        )
    assert ms.wald(FIT, "a / b = 2").statistic == pytest.approx(((a / b - 2) / error) ** 2)
    assert found.pvalues.iloc[0] == pytest.approx(ms.wald(FIT, "a / b = 0").pvalue)


def test_between_two_groups_each_block_has_its_own_sample_size():
    small, large = (ms.fit("y ~ a", rows, "poisson", cov="sandwich") for rows in (DATA[:60], DATA[60:]))
    stack = ms.stack({"small": small, "large": large})
    difference = small.params - large.params
    test = ms.between_groups(stack)
    assert (test.df, test.statistic) == (
        2,
        pytest.approx(difference @ np.linalg.solve(small.vcov + large.vcov, difference)),
    )
    assert ms.between_groups(stack, "a").pvalue == pytest.approx(ms.wald(stack, "small.a = large.a").pvalue)


def test_by_equals_a_stack_and_a_full_interaction():
    by = ms.fit("y ~ a", DATA, "poisson", by="g", cov="sandwich")
    stack = ms.stack({g: ms.fit("y ~ a", rows, "poisson", cov="sandwich") for g, rows in DATA.groupby("g")})
    pd.testing.assert_frame_equal(by.vcov, stack.vcov, rtol=1e-8)
    interacted = ms.wald(ms.fit("y ~ a * g", DATA, "poisson", cov="sandwich"), "a:g[T.q] = a:g[T.r] = 0")
    assert ms.between_groups(by, ["a"]).statistic == pytest.approx(interacted.statistic)
    assert ms.between_groups(by).df == 4


def test_between_groups_holds_its_level_with_unequal_groups():
    rng = np.random.default_rng(0)

    def group(n):
        x = rng.normal(size=n)
        return ms.fit("y ~ x", {"x": x, "y": rng.poisson(np.exp(0.3 * x) * rng.gamma(2, 0.5, n))}, "poisson")

    small, large = [group(100) for _ in range(150)], [group(400) for _ in range(150)]
    pvalues = [ms.between_groups(ms.stack(pair)).pvalue for pair in zip(small, large, strict=True)]
    assert stats.kstest(pvalues, "uniform").pvalue > 0.01


@pytest.mark.parametrize("method", ["holm", "bonferroni"])
def test_families_of_tests(method):
    family = ms.wald_family(FIT, ["a = 0", "b = 0", "c = 0", "g[T.q] = g[T.r] = 0"], method=method)
    rejected, adjusted, *_ = multipletests(family.table["pvalue"], method=method)
    np.testing.assert_allclose(family.table["adjusted"], adjusted)
    assert family.table["rejected"].tolist() == rejected.tolist()
    assert family.table["df"].tolist() == [1, 1, 1, 2]


def test_replication_size():
    test = ms.wald(FIT, "b = c = 0")
    size, critical = ms.replication_size(test, power=0.9), stats.chi2.isf(0.05, 2)
    assert size.n_significant - 1 <= 300 * critical / test.chi2 < size.n_significant
    below, at = stats.ncx2.sf(critical, 2, test.chi2 / 300 * np.array([size.n - 1, size.n]))
    assert below < 0.9 <= at


def test_conditioning():
    data = DATA.assign(near=DATA.a + 0.01 * DATA.c, b=DATA.b * 100)
    fit = ms.fit("y ~ a + near + b", data, "poisson")
    found = ms.conditioning(fit)
    for name, cov in {"A": "hessian", "B": "opg"}.items():
        matrix = np.linalg.inv(fit.with_cov(cov).vcov)
        assert found.condition[name] == pytest.approx(np.linalg.cond(matrix))
        size = np.sqrt(np.diag(matrix))
        assert found.scaled_condition[name] == pytest.approx(np.linalg.cond(matrix / np.outer(size, size)))
    assert "a and near" in str(found)
    few = ms.fit("y ~ a + b + c", DATA, "poisson", cluster="g")
    assert ms.conditioning(few).condition["B"] == np.inf


@pytest.mark.parametrize("cluster", [None, "site"])
def test_the_score_test_equals_its_formula_at_a_fit_of_the_smaller_model(cluster):
    smaller = smf.poisson("y ~ a", DATA, offset=0.2 * DATA.b).fit(disp=False, tol=1e-12)
    mean, kept, added = (
        smaller.predict(DATA, offset=0.2 * DATA.b).to_numpy(),
        smaller.model.exog,
        DATA[["b", "c"]].to_numpy(),
    )

    def statistic(curvature):
        partialled = added - kept @ np.linalg.solve(kept.T * curvature @ kept, kept.T * curvature @ added)
        scores = pd.DataFrame(partialled * (DATA.y.to_numpy() - mean)[:, None])
        scores = scores.groupby(DATA[cluster] if cluster else DATA.index).sum()
        return scores.sum() @ np.linalg.solve(scores.T @ scores, scores.sum()) * (29 / 30 if cluster else 1)

    larger = smf.poisson("y ~ a + b + c", DATA).fit(disp=False, tol=1e-12)
    expected = min(statistic(mean), statistic(larger.predict()))
    test = ms.score_test(ms.fit("y ~ a + b + c", DATA, "poisson", cluster=cluster), "b = 0.2, c = 0")
    assert (test.statistic, test.df) == (pytest.approx(expected, rel=1e-6), 2)


def test_the_score_test_far_from_the_estimate_and_of_every_parameter():
    y = DATA.a.to_numpy()
    fit = ms.fit("a ~ 1", DATA, "gaussian")
    residual = y - 5
    expected = residual.sum() ** 2 / np.sum(residual**2)
    assert ms.score_test(fit, "Intercept = 5").statistic == pytest.approx(expected)
    scores = np.column_stack([y, y**2 - 1])
    expected = scores.sum(0) @ np.linalg.solve(scores.T @ scores, scores.sum(0))
    assert ms.score_test(fit, "Intercept = log_sigma = 0").statistic == pytest.approx(expected)


@pytest.mark.parametrize(
    ("make", "words", "key"),
    [
        (lambda: ms.wald(FIT, "a = 0"), "Covariance: sandwich", "pvalue"),
        (lambda: ms.score_test(FIT, "a = 0"), "Robust score test", "pvalue"),
        (lambda: ms.delta(FIT, ["exp(a)", "a * b"]), "exp(a)", "se"),
        (lambda: ms.wald_family(FIT, {"first": "a = 0", "second": ms.wald(FIT, "c = 0")}), "Holm", "table"),
        (lambda: ms.replication_size(ms.wald(FIT, "c = 0")), "80% power", "n"),
        (lambda: ms.conditioning(FIT), "unit diagonal", "weakest"),
    ],
)
def test_results_print_and_export(make, words, key):
    result = make()
    assert words in str(result)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))[key] is not None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ms.wald(FIT, "a = 0, a = 1"), "contradict"),
        (lambda: ms.wald(FIT, [[1, 0]]), "one column for each of the 7"),
        (lambda: ms.wald(DATA, "a = 0"), "must be a fit"),
        (lambda: ms.stack([FIT, ms.fit("y ~ a", DATA, "poisson", cluster="site")]), "cannot be matched"),
        (lambda: ms.stack([FIT, FIT.with_cov(ms.HAC(2))]), "takes no two-way clusters, HAC"),
        (lambda: ms.fit("y ~ a", DATA, "poisson", by="g", cluster=["site", "g"]), "span the groups"),
        (lambda: ms.between_groups(FIT), "result of ms.stack"),
        (lambda: ms.between_groups(ms.fit("y ~ a", DATA, "poisson", by="g"), "A"), "Did you mean 'a'"),
        (lambda: ms.wald_family(FIT, "a = 0"), "list of hypotheses"),
        (lambda: ms.score_test(FIT, "a / b = 1"), "linear restrictions"),
        (lambda: ms.replication_size(ms.wald(FIT, "a = 0"), power=80), "between 0 and 1"),
    ],
)
def test_bad_requests_are_explained(call, message):
    with pytest.raises(ms.MisspecError, match=message):
        call()


def test_long_tailed_scores_lower_the_degrees_of_freedom_of_a_joint_test():
    rng = np.random.default_rng(1)
    x = np.column_stack([np.ones(150), rng.normal(size=(150, 2))])
    y = rng.poisson(np.exp(1 + 1.2 * rng.normal(size=150)))
    fit = ms.fit("y ~ a + b", {"y": y, "a": x[:, 1], "b": x[:, 2]}, "poisson")
    mean = np.exp(x @ fit.params)
    pulls = ((x * (y - mean)[:, None]) @ np.linalg.inv(x.T * mean @ x))[:, 1:]
    shares = np.sum(np.linalg.qr(pulls).Q ** 2, axis=1)
    df = 6 / (shares @ shares - 2 / 150)
    assert df < 40
    assert ms.wald(fit, "a = b = 0").df_denominator == pytest.approx(df - 1)
    assert ms.wald(fit, "a = 0").pvalue == pytest.approx(fit.pvalues["a"])
