"""Fits on public data against values computed elsewhere, and files on which other packages go wrong."""

import json

import numpy as np
import pandas as pd
import pytest
from conftest import HERE, public_data, reference

import misspec as ms

FITS = reference("fits")
CASES = {case["id"][:3]: case for case in json.loads((HERE / "cases" / "cases.json").read_text())}


def assert_close(series, expected):
    np.testing.assert_allclose(series[list(expected)], list(expected.values()), rtol=1e-6)


def fit_entry(entry, **overrides):
    given = entry["options"]
    options = {
        name: given[name] for name in ("success", "trials", "event", "left", "levels") if name in given
    }
    if "weights" in given:
        options["weights" if given["weight_type"] == "sampling" else "freq_weights"] = given["weights"]
    if "offset" in given:
        options["offset"] = given["offset"]
    data = public_data(entry["package"], entry["item"])
    return ms.fit(entry["formula"], data, family=entry["family"], **options, **overrides)


@pytest.mark.parametrize("entry", FITS, ids=lambda entry: entry["id"])
def test_estimates_and_errors(entry):
    fit = fit_entry(entry)
    assert sorted(fit.params.index) == sorted(entry["params"])
    assert_close(fit.params, entry["params"])
    assert fit.nobs == entry["nobs"]
    assert fit.loglik == pytest.approx(entry["loglik"], rel=1e-9)
    # The reference leaves sampling weights unscaled, which the classical errors must not depend on.
    scale = fit.estimate.sample.sampling.weight_scale
    for name, expected in entry["se"].items():
        if name.startswith("cluster"):
            cluster = name.partition("_")[2] or entry["options"]["cluster"]
            assert_close(fit_entry(entry, cluster=cluster, cov="sandwich").se, expected)
        elif name == "hac":
            assert_close(fit.with_cov(ms.HAC(lags=entry["options"]["hac_lag"])).se, expected)
        elif name != "cr2":
            assert_close(fit.with_cov(name).se / scale ** {"hessian": 0.5, "opg": 1}.get(name, 0), expected)


@pytest.mark.parametrize("entry", [entry for entry in FITS if "wald" in entry], ids=lambda entry: entry["id"])
def test_wald(entry):
    expected = entry["wald"]
    rows, values = zip(*expected["restrictions"], strict=True)
    test = ms.wald(fit_entry(entry, cov=expected["vcov"]), pd.DataFrame(rows), values)
    assert test.statistic == pytest.approx(expected["statistic"], rel=1e-6)
    assert test.pvalue == pytest.approx(expected["p"], rel=1e-6)
    assert [df for df in (test.df, test.df_denominator) if df] == expected["df"]


def fit_case(name, **overrides):
    case = CASES[name]
    return ms.fit(
        case["formula"], HERE / "cases" / case["file"], family=case["family"], **case["options"] | overrides
    )


@pytest.mark.parametrize("name", [n for n, case in CASES.items() if "se" in case["expect"]])
def test_cases_with_numbers(name):
    fit = fit_case(name)
    assert_close(fit.params, CASES[name]["expect"]["params"])
    assert_close(fit.se, CASES[name]["expect"]["se"])


def test_the_cases_without_numbers_are_those_tested_below():
    others = [name for name, case in CASES.items() if "se" not in case["expect"]]
    assert others == ["r02", "r07", "r08", "r09", "r11", "r18"]


def test_rows_without_a_cluster_id_are_dropped_and_counted():
    fit = fit_case("r02", cov="sandwich")
    assert (fit.nobs, fit.n_clusters) == (115, 20)
    assert_close(fit.params, {"x": 1.090238819})
    assert_close(fit.se, {"x": 0.1483790138})
    assert "Dropped 5 rows of 120 with no value in site (5)." in fit.notes


def test_hc3_names_the_row_of_leverage_one():
    with pytest.raises(ms.InferenceError, match=r"leverage is 1 in data row 30 .*g\[T\.c\]"):
        fit_case("r07")


@pytest.mark.parametrize("cov", ["jackknife", "sandwich", "hc1"])
def test_a_dummy_for_one_row_loses_only_its_own_error(cov):
    fit = fit_case("r07", cov=cov)
    assert list(fit.se.index[fit.se.isna()]) == ["g[T.c]"]
    assert "no standard error for g[T.c]" in " ".join(fit.notes)
    assert ms.wald(fit, "g[T.c] = 0").pvalue is None
    if cov == "jackknife":
        without = ms.fit(
            "y ~ x + g", pd.read_csv(HERE / "cases" / CASES["r07"]["file"]).query("g != 'c'"), "gaussian"
        )
        assert_close(fit.se, without.se.drop("log_sigma").to_dict())


def test_four_clusters_cannot_test_five_slopes():
    fit = fit_case("r08")
    test = ms.wald(fit, "x1 = x2 = x3 = x4 = x5 = 0")
    assert test.pvalue is None
    assert "too few clusters" in test.reason
    assert fit.df == 3
    assert "few clusters" in " ".join(fit.notes)


def test_separation_names_the_term():
    with pytest.raises(ms.SeparationError, match=r"as g\[T\.c\] rises without limit\. That predicts 10 of"):
        fit_case("r09")


def test_negbin_on_its_boundary_is_the_poisson_fit():
    fit = fit_case("r11")
    assert list(fit.params.index) == ["Intercept", "x", "log_alpha"]
    assert_close(fit.params, {"Intercept": 1.076073762, "x": 0.1510801257})
    assert_close(fit.se, {"Intercept": 0.0311134987, "x": 0.02975604539})
    assert fit.loglik == pytest.approx(-251.3198531)
    assert fit.boundary == {"log_alpha": -np.inf}
    assert "boundary" in fit.notes[0]


def test_collinearity_names_the_terms():
    with pytest.raises(ms.IdentificationError, match="part_a, part_b and total are collinear"):
        fit_case("r18")
