"""Absorbed fixed effects. Written-out dummies are the oracle."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

import misspec as ms

SLOPES = ["x", "z"]


def panel(family="gaussian", seed=0, n_firms=24, n_years=9, kept=0.85, is_split=False):
    """Simulated. If it `is_split`, half the firms are seen in years of their own."""
    rng = np.random.default_rng(seed)
    firm, year = np.divmod(np.arange(n_firms * n_years), n_years)
    effect, shock = rng.normal(0, 0.4, n_firms)[firm], rng.normal(0, 0.3, n_years)[year]
    x, z = rng.normal(size=len(firm)) + effect, rng.normal(size=len(firm)) + shock
    eta = 0.5 * x - 0.3 * z + effect + shock
    y = {
        "gaussian": lambda: eta + rng.normal(size=len(eta)),
        "poisson": lambda: rng.poisson(np.exp(eta + 1)),
        "negbin": lambda: rng.poisson(np.exp(eta + 2) * rng.gamma(1.5, 1 / 1.5, len(eta))),
        "gamma": lambda: rng.gamma(3, np.exp(eta)),
        "tobit": lambda: np.maximum(eta + 1 + rng.normal(size=len(eta)), 0),
    }.get(family, lambda: (rng.random(len(eta)) < expit(eta)).astype(int))()
    data = pd.DataFrame({"y": y, "x": x, "z": z, "firm": firm, "year": year + 100 * is_split * (firm % 2)})
    data = data.assign(
        region=firm % 3, t=year + 2000.0, w=rng.uniform(0.5, 2, len(y)), repeats=rng.integers(1, 4, len(y))
    )
    return data[rng.random(len(y)) < kept].sample(frac=1, random_state=seed).reset_index(drop=True)


def with_dummies(data, absorb, family, **options):
    """Each factor's dummies as plain columns, less those that the others span."""
    blocks = []
    for term in absorb:
        ids, _, slope = term.rstrip("]").partition("[")
        dummies = pd.get_dummies(data.groupby(ids.split(":")).ngroup(), dtype=float).to_numpy()
        blocks += [dummies, dummies * (data[[slope]] - data[slope].mean()).to_numpy()] if slope else [dummies]
    kept = []
    span = np.empty((len(data), 0))
    for column in np.hstack(blocks).T:
        if np.linalg.norm(left := column - span @ (span.T @ column)) > 1e-7:
            kept.append(column)
            span = np.column_stack([span, left / np.linalg.norm(left)])
    columns = pd.DataFrame(np.transpose(kept), data.index).add_prefix("d")
    formula = " + ".join(["y ~ 0", *SLOPES, *columns])
    return ms.fit(formula, pd.concat([data, columns], axis=1), family, **options), len(kept)


def both(data, absorb, family, **options):
    fit = ms.fit("y ~ x + z", data, family, absorb=absorb, correct_bias=False, **options)
    rows = data.iloc[np.sort(fit.estimate.sample.table.rows)]
    return fit, *with_dummies(rows, absorb, family, **options)


def assert_close(actual, expected, rtol=1e-8):
    np.testing.assert_allclose(np.array(actual, float), np.array(expected, float), rtol=rtol, equal_nan=False)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    family=st.sampled_from(["gaussian", "poisson", "negbin", "gamma", "tobit", "logit", "probit"]),
    absorb=st.sampled_from(
        [["firm"], ["firm", "year"], ["year", "firm", "region:year"], ["firm", "region[t]"]]
    ),
    options=st.sampled_from([{}, {"cluster": "firm"}, {"weights": "w"}, {"freq_weights": "repeats"}]),
    is_split=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_estimates_and_sandwich_are_those_with_dummies(family, absorb, options, is_split, seed):
    data = panel(family, seed, is_split=is_split)
    options = options | ({"left": 0} if family == "tobit" else {})
    fit, dummies, n_effects = both(data, absorb, family, cov="sandwich", **options)
    names = list(fit.names)
    assert fit.estimate.n_absorbed == n_effects
    assert_close(fit.params, dummies.params[names])
    assert_close(fit.se, dummies.se[names])
    assert_close(fit.classical_se, dummies.classical_se[names])
    assert_close([fit.loglik, fit.aic, fit.bic], [dummies.loglik, dummies.aic, dummies.bic])


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_conjugate_gradients_agree_with_dummies_where_few_workers_move(family):
    """700 firms lie along a chain, each linked to the next by one worker."""
    rng = np.random.default_rng(1)
    firm = np.concatenate([np.repeat(np.arange(700), 3), np.arange(699), np.arange(1, 700)])
    worker = np.concatenate([firm[:2100], 700 + np.tile(np.arange(699), 2)])
    x = rng.normal(size=len(firm))
    data = pd.DataFrame({"firm": firm, "worker": worker, "x": x, "y": 1 + rng.poisson(np.exp(0.3 * x + 1))})
    fit = ms.fit("y ~ x", data, family, absorb=["worker", "firm"], cov="sandwich", correct_bias=False)
    # In a chain, each mover's two rows are fitted exactly, and so the stayers alone tell the slope.
    stayers = ms.fit("y ~ x", data[:2100], family, absorb="worker", cov="sandwich", correct_bias=False)
    assert fit.estimate.n_absorbed == 1399 + 700 - 1
    assert_close([fit.params["x"], fit.se["x"]], [stayers.params["x"], stayers.se["x"]])


def test_many_crossed_levels_agree_with_alternating_projections():
    rng = np.random.default_rng(2)
    data = pd.DataFrame(
        {name: rng.integers(count, size=12000) for name, count in {"a": 650, "b": 400, "c": 300}.items()}
    )
    data["x"] = rng.normal(size=len(data)) + data.a % 7
    data["y"] = data.x + data.b % 5 + rng.normal(size=len(data))
    left = data[["x", "y"]]
    for name in "abc" * 15:
        left = left - left.groupby(data[name]).transform("mean")
    fit = ms.fit("y ~ x", data, "gaussian", absorb="a + b + c", cov="sandwich")
    plain = ms.fit("y ~ 0 + x", left, "gaussian", cov="sandwich")
    assert_close([fit.params["x"], fit.se["x"]], [plain.params["x"], plain.se["x"]])
    assert fit.estimate.n_absorbed == 650 + 400 + 300 - 2


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("absorb", [["firm", "year"], ["firm[t]", "region:year"]], ids=str)
def test_the_jackknife_of_clusters_is_that_with_dummies(family, absorb):
    fit, dummies, _ = both(panel(family), absorb, family, cluster="firm", weights="w")
    assert_close(fit.se[SLOPES], dummies.se[SLOPES], rtol=1e-4 if family == "gaussian" else 0.01)


def test_the_jackknife_of_many_clusters_is_near_that_of_refits():
    data = panel(n_firms=40, n_years=4)
    fit = ms.fit("y ~ x + z", data, "gaussian", absorb=["firm", "year"], cluster="firm")
    firms = data.firm[fit.estimate.sample.table.rows].unique()
    refits = [
        ms.fit(
            "y ~ x + z", data[data.firm != firm], "gaussian", absorb=["firm", "year"], cov="hessian"
        ).params
        for firm in firms
    ]
    squares = ((pd.DataFrame(refits) - fit.params) ** 2).sum() * (1 - 1 / len(firms))
    assert_close(fit.se[SLOPES], np.sqrt(squares[SLOPES]), rtol=2e-3)


def treated(n_treated, **options):
    data = panel(n_firms=40, **options)
    return data.assign(x=((data.firm < n_treated) & (data.year > 4)).astype(float))


def test_few_treated_clusters_have_few_degrees_of_freedom():
    fit, dummies, _ = both(treated(3), ["firm", "year"], "gaussian", cluster="firm")
    assert fit.dfs["x"] < 5
    assert_close(fit.dfs["x"], dummies.dfs["x"], rtol=0.1)
    assert_close(fit.se["x"], dummies.se["x"], rtol=1e-3)


@pytest.mark.parametrize("family", ["gaussian", "poisson", "negbin"])
def test_one_treated_cluster_has_no_error(family):
    fit = ms.fit("y ~ x + z", treated(1, family=family), family, absorb=["firm", "year"], cluster="firm")
    assert np.isnan(fit.se["x"])
    assert fit.se["z"] > 0


def test_one_treated_row_has_no_error():
    data = panel()
    fit = ms.fit("y ~ x + z", data.assign(x=data.index == 5), "gaussian", absorb=["firm", "year"])
    assert fit.se.isna().tolist() == [True, False, False]


def test_two_periods_give_the_error_of_first_differences():
    data = panel(n_firms=400, n_years=2, kept=1).sort_values(["firm", "year"])
    differences = data.groupby("firm")[["y", "x", "z"]].diff().dropna()
    fit = ms.fit("y ~ x + z", data, "gaussian", absorb=["firm", "year"])
    assert_close(fit.se[SLOPES], ms.fit("y ~ x + z", differences, "gaussian").se[SLOPES], rtol=0.005)


def test_two_way_clusters_and_hac_are_those_with_dummies():
    for options in (
        {"cluster": ["firm", "year"], "cov": "sandwich"},
        {"cov": ms.HAC(2, time="year")},
        {"cov": "hc1"},
    ):
        fit, dummies, _ = both(panel(), ["firm", "year"], "gaussian", **options)
        assert_close(fit.se[SLOPES], dummies.se[SLOPES])
    fit, dummies, _ = both(panel(), ["firm", "year"], "gaussian", cluster=["firm", "year"])
    assert_close(fit.se[SLOPES], dummies.se[SLOPES], rtol=0.03)


def test_sigma_allows_for_the_effects():
    data = panel(n_years=3, kept=1)
    fit = ms.fit("y ~ x + z", data, "gaussian", absorb=["firm", "year"])
    plain = ms.fit("y ~ x + z", data, "gaussian", absorb=["firm", "year"], correct_bias=False)
    assert_close(fit.params[SLOPES], plain.params[SLOPES])
    assert_close(np.exp(2 * (plain.params - fit.params)["log_sigma"]), (72 - 26) / 72)
    assert_close(fit.loglik, plain.loglik)
    assert any("biases log_sigma" in note for note in plain.notes)


@pytest.mark.parametrize("family", ["logit", "probit", "negbin"])
def test_the_correction_removes_most_of_the_bias(family):
    data = panel(family, n_firms=500, n_years=10, kept=1)
    name, truth = {"logit": ("x", 0.5), "negbin": ("log_alpha", -np.log(1.5))}.get(family, ("x", None))
    fit, plain = (
        ms.fit("y ~ x + z", data, family, absorb=["firm", "year"], correct_bias=c) for c in (True, False)
    )
    assert any("corrected for the bias" in note for note in fit.notes)
    assert_close(fit.loglik, plain.loglik)
    if truth is None:
        assert 0.85 < fit.params[name] / plain.params[name] < 0.92
    else:
        assert abs(fit.params[name] - truth) < 2 * fit.se[name]
        assert abs(fit.params[name] - plain.params[name]) > fit.se[name]


def test_a_logit_of_two_periods_is_refused():
    with pytest.raises(ms.EstimationError, match=r"2.0 informative rows for each.*\(1 \| g\)"):
        ms.fit("y ~ x", panel("logit", n_firms=200, n_years=2), "logit", absorb="firm")


def test_uninformative_rows_are_dropped_and_counted():
    data = panel("poisson", kept=1)
    data.loc[data.firm == 0, "y"] = 0
    extra = pd.DataFrame({"y": [1, 2, 3], "x": 1.0, "z": 0.0, "firm": [50, 51, 51], "year": [0, 1, 77]})
    fit = ms.fit("y ~ x + z", pd.concat([data, extra]), "poisson", absorb=["firm", "year"], cluster="firm")
    assert (fit.nobs, fit.n_clusters) == (23 * 9, 23)
    assert "Dropped 3 rows that an effect of their own fits" in str(fit.notes)
    assert "Dropped 9 rows of levels whose responses are all at one end" in str(fit.notes)


def test_rows_that_two_factors_separate_together_are_dropped():
    """Two blocks of firms and years are linked only by zeros, all from the first's firms."""
    data = panel("poisson", is_split=True, kept=1)
    links = pd.DataFrame({"y": 0, "x": [0.1, 0.7], "z": [0.3, -1.0], "firm": [0, 2], "year": [100, 101]})
    fit = ms.fit("y ~ x + z", pd.concat([data, links]), "poisson", absorb=["firm", "year"])
    assert "Dropped 2 rows that the effects together predict perfectly" in str(fit.notes)
    assert_close(fit.params, ms.fit("y ~ x + z", data, "poisson", absorb=["firm", "year"]).params)


def test_a_term_that_separates_is_named():
    data = panel("poisson")
    with pytest.raises(ms.SeparationError, match="z can predict some rows"):
        ms.fit("y ~ x + z", data.assign(z=(data.y == 0) * 1.0), "poisson", absorb="firm")


@pytest.mark.parametrize(
    ("formula", "family", "options", "message"),
    [
        ("y ~ x + region", "gaussian", {}, "leave no variation in region"),
        ("y ~ x + z + I(x + firm + t)", "gaussian", {}, r"combination of x and I\(x \+ firm \+ t\),"),
        ("y ~ 1", "gaussian", {}, "Add a term"),
        ("I(2 * x + firm) ~ x", "gaussian", {}, "fit the data exactly"),
        ("y ~ x", "gaussian", {"dispersion": "z"}, "one linear predictor"),
        ("y ~ x", "gaussian", {"absorb": "frim"}, "no column 'frim'.*'firm'"),
        ("y ~ x", "gaussian", {"absorb": "firm[t"}, "Cannot read"),
        ("y ~ x", "gaussian", {"absorb": [np.arange(3)]}, "must name columns"),
        ("y ~ x", "gaussian", {"absorb": "x"}, "No rows are left"),
        ("y ~ x", "gaussian", {"strata": "region"}, "strata"),
        ("y ~ x", "gaussian", {"starts": 3}, "one start"),
        ("y ~ x", "gaussian", {"cov": "hc3"}, "Use 'jackknife'"),
        ("y ~ x | firm + year", "gaussian", {"absorb": None}, "For fixed effects, set absorb"),
        ("I(y > 0) ~ x", "negbin", {}, "is the poisson model"),
    ],
)
def test_refusals(formula, family, options, message):
    with pytest.raises(ms.MisspecError, match=message):
        ms.fit(formula, panel(), family, **{"absorb": ["firm", "year"]} | options)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_units_and_labels_do_not_matter(family):
    data = panel(family)
    expected = ms.fit("y ~ x + z", data, family, absorb=["firm[t]", "year"], weights="w")
    for scale in (1e-9, 1e9):
        changed = data.assign(
            y=data.y * scale, x=data.x * 1e7 + 1e11, t=data.t / scale, firm="f" + data.firm.astype(str)
        )
        fit = ms.fit("y ~ x + z", changed, family, absorb=["firm[t]", "year"], weights=data.w * scale)
        assert_close(fit.pvalues[SLOPES], expected.pvalues[SLOPES], rtol=1e-5)


@pytest.mark.parametrize("family", ["gaussian", "logit"])
def test_frequency_weights_repeat_rows(family):
    data = panel(family)
    fit = ms.fit("y ~ x + z", data, family, absorb=["firm", "year"], freq_weights="repeats")
    repeated = ms.fit("y ~ x + z", data.loc[data.index.repeat(data.repeats)], family, absorb=["firm", "year"])
    assert_close([*fit.params, *fit.se], [*repeated.params, *repeated.se], rtol=1e-6)


def test_files_groups_gaps_and_pickles(tmp_path):
    data = panel().astype({"firm": float})
    data.loc[3, "firm"] = np.nan
    for region, rows in data.groupby("region"):
        rows.to_csv(tmp_path / f"{region}.csv", index=False)
    fit = ms.fit("y ~ x + z", data, "gaussian", absorb="firm,year", cluster="year")
    assert fit.nobs == len(data) - 1
    assert_close(ms.fit("y ~ x + z", tmp_path, "gaussian", absorb="firm,year", cluster="year").se, fit.se)
    assert_close(pickle.loads(pickle.dumps(fit)).with_cov("jackknife").se, fit.se)
    each = ms.fit("y ~ x + z", data, "gaussian", absorb=["firm", "year"], by="region").parts[1]
    alone = ms.fit("y ~ x + z", data[data.region == 1], "gaussian", absorb=["firm", "year"])
    assert_close([*each.params, *each.se], [*alone.params, *alone.se], rtol=1e-6)


@pytest.mark.parametrize(
    ("family", "options", "method"),
    [
        ("gaussian", {}, "units"),
        ("poisson", {"cluster": "firm"}, "units"),
        ("gaussian", {}, "model"),
        ("logit", {}, "units"),
    ],
)
def test_the_bootstrap_agrees_with_the_errors(family, options, method):
    fit = ms.fit("y ~ x + z", panel(family, n_firms=80), family, absorb=["firm", "year"], **options)
    resampled = ms.bootstrap(fit, 100, method=method)
    assert resampled.n_failed == 0
    assert_close(resampled.se, fit.se, rtol=0.3)
    assert (abs(resampled.draws.mean() - fit.params) < 0.6 * fit.se).all()


def test_the_report_and_tables_name_the_factors():
    fit = ms.fit("y ~ x + z", panel(), "gaussian", absorb=["firm", "year"], cluster="firm")
    assert "Absorbed firm (24 levels) and year (9 levels): 32 effects" in str(fit)
    assert "firm, year" in str(ms.table(fit, ms.fit("y ~ x + z", panel(), "gaussian")))
    assert "absorbing firm and year" in ms.report(fit, n_resamples=20).to_html()
    assert_close(ms.wald(fit, "x = 0").pvalue, fit.pvalues["x"])
