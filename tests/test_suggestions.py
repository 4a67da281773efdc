"""The advice after a rejection: what it names, what its gains mean, and that its calls run."""

import html
import json
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import special, stats

import misspec as ms
from misspec.formula import editing

FORMULA = "y ~ x + z"


def table(respond, n=600, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.standard_normal(n), "z": rng.standard_normal(n), "id": np.arange(n) // 5})
    return data.assign(y=respond(data, rng) * 1.0, w=rng.uniform(1, 3, n))


def overdispersed(d, rng):
    return rng.poisson(rng.gamma(2, np.exp(1 + 0.4 * d.x) / 2))


def checked(*arguments, **options):
    return ms.check(ms.fit(*arguments, **options), n_simulations=19)


@pytest.mark.parametrize(
    ("family", "respond", "cause", "remedy"),
    [
        ("poisson", overdispersed, "overdispersion", "the negbin family"),
        ("poisson", lambda d, rng: rng.binomial(4, special.expit(0.3 * d.x)), "underdispersion", "4 trials"),
        ("poisson", lambda d, rng: rng.poisson(np.exp(1 + 0.3 * d.x * d.z)), "of x and z", "adding x:z"),
        ("gaussian", lambda d, rng: rng.normal(d.x, np.exp(0.3 * d.z)), "changes with z", "dispersion"),
        ("gaussian", lambda d, rng: np.exp(rng.normal(d.x)), "skewness", "lognormal"),
        ("gaussian", lambda d, rng: d.x + rng.standard_t(4, len(d)), "heavy tails", "student_t"),
        ("logit", lambda d, rng: rng.logistic(d.z + d.z**2 - 1) > 0, "curve in z", "adding I(z**2)"),
    ],
)
def test_the_first_suggestion_is_the_planted_fault(family, respond, cause, remedy):
    result = checked(FORMULA, table(respond), family)
    assert cause in result.cause
    assert remedy in result.remedy
    assert result.cause in result.verdict
    assert result.suggestions.gain.is_monotonic_decreasing


def test_a_slight_fault_in_the_mean_does_not_hide_gross_overdispersion():
    data = table(lambda d, rng: rng.poisson(rng.gamma(0.5, np.exp(2 + 0.3 * d.x * d.z))))
    assert checked(FORMULA, data, "poisson").cause == "overdispersion"


def test_gains_are_the_fall_in_bic_of_the_printed_calls():
    data = table(overdispersed)
    fit = ms.fit(FORMULA, data, "poisson")
    result = ms.check(fit, n_simulations=19)
    for row in result.suggestions.itertuples():
        assert fit.bic - eval(row.call, {"ms": ms, "data": data}).bic == pytest.approx(row.gain)
        assert row.call in repr(result)
    assert json.loads(json.dumps(result.to_dict()))["suggestions"]["1"]["change"] == "the negbin family"
    assert pickle.loads(pickle.dumps(result)).suggestions.equals(result.suggestions)


def test_copies_of_a_row_in_its_cluster_gain_no_more_than_the_row():
    data = table(lambda d, rng: rng.normal(d.x + 0.5 * d.x**2), 300).assign(id=range(300))
    once = ms.fit(FORMULA, data, "gaussian").bic - ms.fit("y ~ x + z + I(x**2)", data, "gaussian").bic
    found = ms.check(ms.fit(FORMULA, pd.concat([data] * 8), "gaussian", cluster="id")).suggestions
    assert found.change[1] == "adding I(x**2)"
    assert found.gain[1] == pytest.approx(once - np.log(8), rel=0.01)


def test_the_gains_of_a_quasi_likelihood_do_not_depend_on_its_units():
    data = table(lambda d, rng: rng.gamma(4, np.exp(d.x + 0.3 * d.x * d.z)))
    small, large = (
        ms.check(ms.fit(FORMULA, data.assign(y=data.y * unit), "poisson")).suggestions for unit in (1, 1e4)
    )
    assert small.change[1] == "adding x:z"
    pd.testing.assert_frame_equal(small, large)


def test_changes_are_in_the_users_variables():
    data = table(
        lambda d, rng: np.exp(rng.standard_t(3, len(d)) / 9 + 0.1 * d.x**4 + 2 * (d.id % 3 == 0) * d.z), 300
    )
    data = data.assign(g=np.array(["a", "b", "c"])[data.id % 3], dummy=data.id % 2)
    found = checked("log(y) ~ ns(x, df=2) + z + g + dummy", data, "gaussian").suggestions
    assert "adding z:g" in found.change.tolist()
    assert not found.call.str.contains(r"lognormal|dummy\*\*2|\[|ns\(ns").any()


@pytest.mark.parametrize("term", ["{x + 1}", "I(x - x.mean())"])
def test_an_expression_is_extended_as_it_was_written(term):
    data = table(lambda d, rng: rng.normal(d.x * (d.id % 2 == 0))).assign(g=lambda d: d.id % 2)
    assert checked(f"y ~ {term} + C(g)", data, "gaussian").remedy == f"adding {term}:C(g)"


ODD = {"x": 'a "b" + `c`', "z": "lambda", "y": "y ~ | é", "id": "the id", "w": "it's"}


@pytest.mark.parametrize("source", ["table", "file", "stream"])
def test_calls_run_as_printed_and_keep_every_keyword(source, tmp_path):
    data = table(lambda d, rng: rng.poisson(rng.gamma(3, np.exp(1 + 0.4 * d.x**2 + 0.5 * d.x * d.z) / 3)))
    data = data.assign(z=data.z + 5, t=1 + data.id % 3).rename(columns=ODD)
    data.to_csv(path := tmp_path / "it's here.csv", index=False)
    given = {"table": data, "file": path, "stream": [path]}[source]
    options = {"cluster": "the id", "weights": "it's", "offset": "log(t)", "subset": "`the id` > 4"}
    fit = ms.fit('`y ~ | é` ~ `a "b" + ``c``` + lambda', given, "poisson", **options)
    found = ms.check(fit).suggestions
    assert len(found) == 5
    for call in found.call:
        again = eval(call, {"ms": ms} | ({"data": data} if source == "table" else {}))
        assert (again.nobs, again.call.keywords) == (575, options)


def test_a_group_and_another_covariance_get_calls_of_their_own():
    data = table(overdispersed).assign(g=lambda d: np.where(d.id % 2, "it's", "other"))
    part = ms.fit(FORMULA, data, "poisson", by="g", subset="z > -1 or x > 0").fits["it's"]
    call = ms.check(part.with_cov(ms.HAC(2))).suggestions.call[1]
    again = eval(call, {"ms": ms, "data": data})
    assert (again.nobs, again.covariance.description) == (part.nobs, "HAC with 2 Bartlett lags")


def test_a_statsmodels_fit_gets_suggestions_with_its_exposure_and_clusters():
    data = table(overdispersed)
    result = smf.poisson(FORMULA, data, exposure=data.w).fit(disp=False)
    fit = ms.from_statsmodels(result, cluster=data.id)
    again = eval(ms.check(fit).suggestions.call[1], {"ms": ms, "data": fit.data})
    assert again.se.tolist() == pytest.approx(
        ms.fit(FORMULA, data, "negbin", offset="log(w)", cluster="id").se.tolist()
    )


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ("x * g + `x y`", "log(x) * g + `x y`"),
        ("`x` + C(g, levels=['x'])", "log(x) + C(g, levels=['x'])"),
        (". - g", ". - g - x + log(x)"),
    ],
)
def test_a_transform_takes_the_place_of_its_column(part, expected):
    assert editing.with_transformed(part, "x", "log(x)") == expected


def test_a_report_shows_the_suggestions_as_text_and_no_folder(tmp_path):
    table(overdispersed, 200).rename(columns={"x": "<b>x"}).to_csv(path := tmp_path / "data.csv", index=False)
    ms.report(ms.fit("y ~ `<b>x`", path, "poisson"), page := tmp_path / "report.html", n_resamples=0)
    source = page.read_text(encoding="utf-8")
    assert 'ms.fit("y ~ `<b>x`", data, "negbin")' in html.unescape(source)
    assert "<b>x" not in source
    assert str(tmp_path) not in source


def test_a_few_rows_that_carry_the_rejection_are_named():
    data = table(lambda d, rng: rng.normal(d.x), 200).set_axis([f"r{i}" for i in range(200)])
    data.loc[["r7", "r90"], "y"] += 9
    result = ms.check(ms.fit(FORMULA, data, "gaussian"))
    assert result.blamed_rows == ["r7", "r90"]
    assert "without rows r7 and r90" in repr(result)
    assert not checked(FORMULA, table(overdispersed), "poisson").blamed_rows


def test_a_misfit_that_hardly_moves_the_errors_is_called_so():
    light = checked(FORMULA, table(lambda d, rng: d.x + rng.random(len(d))), "gaussian")
    assert (light.rejected, light.hardly_moves_errors, light.cause) == (True, True, None)
    assert "hardly moves the errors" in repr(light)
    assert not checked(FORMULA, table(overdispersed), "poisson").hardly_moves_errors


def test_a_large_table_is_searched_on_the_same_rows_in_memory_and_streamed(tmp_path):
    data = table(lambda d, rng: rng.normal(d.x + 0.3 * d.x * d.z), 40_000)
    data.to_parquet(path := tmp_path / "data.parquet")
    kept, streamed = (ms.check(ms.fit(FORMULA, each, "gaussian")) for each in (data, [path]))
    assert kept.remedy == "adding x:z"
    assert streamed.suggestions.gain.tolist() == pytest.approx(kept.suggestions.gain.tolist())
    assert "on a sample of 30,00" in repr(streamed)


def test_data_that_changed_since_the_fit_get_no_suggestions():
    data = table(overdispersed)
    fit = ms.fit(FORMULA, data, "poisson")
    data.loc[:20, "y"] += 3
    result = ms.check(fit, n_simulations=19)
    assert result.suggestions.empty
    assert "The data have changed" in repr(result)


@pytest.mark.parametrize("unit", [1, 1e6])
def test_heaps_at_the_ends_suggest_a_tobit_whose_gain_is_free_of_units(unit):
    data = table(lambda d, rng: unit * rng.normal(d.x).clip(0, 2.5))
    fit = ms.fit(FORMULA, data, "gaussian")
    first = ms.check(fit, n_simulations=19).suggestions.loc[1]
    assert first.call == f'ms.fit("{FORMULA}", data, "tobit", left=0.0, right={2.5 * unit})'

    law = stats.norm(
        fit.params.Intercept + data[["x", "z"]] @ fit.params[["x", "z"]], np.exp(fit.params.log_sigma)
    )
    at_ends = [data.y == 0, data.y == data.y.max()]
    loglik = np.select(at_ends, [law.logcdf(data.y), law.logsf(data.y)], law.logpdf(data.y)).sum()
    assert first.gain == pytest.approx(2 * (eval(first.call).loglik - loglik))


def test_rounding_is_no_heap():
    data = table(lambda d, rng: np.round(rng.uniform(0, 4, len(d)) + 0.1 * d.x))
    result = checked(FORMULA, data, "gaussian")
    assert result.rejected and not any("tobit" in call for call in result.suggestions.call)


def test_a_heap_counts_the_repeats_of_a_row():
    rng = np.random.default_rng(0)
    x = rng.integers(3, size=300)
    rows = pd.DataFrame({"x": x, "y": rng.normal(x / 2).clip(0).round(1)})
    fits = (
        ms.fit("y ~ x", rows, "gaussian"),
        ms.fit("y ~ x", rows.value_counts().reset_index(), "gaussian", freq_weights="count"),
    )
    written, counted = (ms.check(fit, method="multipliers").suggestions.loc[1] for fit in fits)
    assert "tobit" in counted.call
    assert counted.gain == pytest.approx(written.gain)
