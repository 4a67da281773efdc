"""Covariances against their definitions, computed the slow way."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from conftest import HERE
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.stats import gamma, norm
from scipy import stats

import misspec as ms
from misspec.inference.calibration import HEAVY_LEVERAGE
from misspec.models.regression import Regression

CASES = HERE / "cases"


def simulate(seed, n=120, clusters=12):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {"x": rng.normal(size=n), "z": rng.exponential(size=n), "g": rng.integers(clusters, size=n)}
    )
    data["y"] = rng.poisson(np.exp(0.5 + 0.4 * data.x) * rng.gamma(1, 1, n))
    return data.assign(w=rng.uniform(0.2, 3, n), f=rng.integers(1, 4, n), h=rng.integers(8, size=n))


def poisson_terms(fit, data, weights=1.0):
    design = np.column_stack([np.ones(len(data)), data.x, data.z])
    mean = np.exp(design @ fit.params.to_numpy())
    scores = design * np.asarray(weights * (data.y - mean))[:, None]
    return scores, np.einsum("n,nj,nm->njm", np.asarray(weights * mean), design, design)


@given(st.integers(0, 999), st.sampled_from([None, "g"]), st.sampled_from([None, "w"]))
def test_the_jackknife_refits_heavy_units_and_takes_one_step_for_light_ones(seed, cluster, weights):
    data = simulate(seed)
    fit = ms.fit("y ~ x + z", data, "poisson", cluster=cluster, weights=weights)
    scores, hessians = poisson_terms(fit, data, data.w if weights else 1.0)
    units = data.groupby(cluster or data.index).indices.values()

    def step(rows):
        total, own = hessians.sum(0), hessians[rows].sum(0)
        if np.linalg.eigvals(np.linalg.solve(total, own)).real.max() < HEAVY_LEVERAGE:
            return np.linalg.solve(total - own, scores[rows].sum(0))
        return fit.params - ms.fit("y ~ x + z", data.drop(rows), "poisson", weights=weights).params

    steps = np.array([step(rows) for rows in units])
    expected = steps.T @ steps * ((len(units) - 1) / len(units) if cluster else 1)
    np.testing.assert_allclose(fit.vcov, expected, atol=1e-5 * expected.max())


@pytest.mark.parametrize("levels", [3, 60])
def test_the_linear_cluster_jackknife_equals_real_refits(levels):
    data = simulate(1, 900, 30).assign(level=np.arange(900) % levels)
    formula = "y ~ x + C(level)"
    full = smf.ols(formula, data).fit().params
    moves = np.array([smf.ols(formula, data[data.g != g]).fit().params - full for g in range(30)])
    fit = ms.fit(formula, data, "gaussian", cluster="g")
    np.testing.assert_allclose(fit.se[full.index], np.sqrt(29 / 30 * np.sum(moves**2, axis=0)), rtol=1e-7)


def test_cluster_dummies_leave_the_slope_its_error():
    data = simulate(2, 300)
    fit = ms.fit("y ~ x + C(g)", data, "gaussian", cluster="g")
    slopes = [smf.ols("y ~ x + C(g)", data[data.g != g]).fit().params.x - fit.params.x for g in range(12)]
    assert fit.se.x == pytest.approx(np.sqrt(11 / 12 * np.sum(np.square(slopes))))
    assert fit.se.filter(like="C(g)").isna().all()


@pytest.mark.parametrize("cov", ["jackknife", "sandwich", "hessian", "opg", "hc3"])
@pytest.mark.parametrize("cluster", [None, "g"])
def test_frequency_weights_repeat_rows(cov, cluster):
    if cluster and cov == "hc3":
        with pytest.raises(ms.InferenceError, match="treats rows as independent"):
            ms.fit("y ~ x", simulate(3), "poisson", cluster=cluster, cov=cov)
        return
    data = simulate(3, 40).assign(rare=np.arange(40) < 3)
    counted, repeated = (
        ms.fit("y ~ x + rare", rows, "gaussian", cov=cov, cluster=cluster, freq_weights=counts)
        for rows, counts in [(data, "f"), (data.loc[data.index.repeat(data.f)], None)]
    )
    np.testing.assert_allclose(counted.conf_int(), repeated.conf_int(), rtol=1e-7)
    assert (counted.nobs, counted.tic) == (repeated.nobs, pytest.approx(repeated.tic))


@pytest.mark.parametrize(
    "options", [{}, {"cluster": "g"}, {"cluster": ["g", "h"]}, {"cov": ms.HAC(7)}, {"cov": "hac"}], ids=str
)
def test_block_size_and_threads_change_nothing(monkeypatch, options):
    data = simulate(4, 500)
    whole = ms.fit("y ~ x + z", data, "negbin", weights="w", **options).conf_int()
    monkeypatch.setattr(Regression, "_rows_for", lambda self, batch: 17)
    with ms.threads(3):
        np.testing.assert_allclose(
            ms.fit("y ~ x + z", data, "negbin", weights="w", **options).conf_int(), whole, rtol=1e-9
        )


@pytest.mark.parametrize("seed", range(4))
def test_the_two_way_jackknife_adds_both_ways_and_takes_away_their_overlap(seed):
    data = simulate(seed, 400, 10).assign(both=lambda d: d.g * 100 + d.h)
    fits = [ms.fit("y ~ x + z", data, "poisson", cluster=c) for c in (["g", "h"], "g", "h", "both")]
    two_way, first, second, both = (fit.se**2 for fit in fits)
    np.testing.assert_allclose(two_way, np.maximum(first + second - both, np.minimum(first, second)))
    np.testing.assert_allclose(np.diag(fits[0].vcov), two_way)
    assert np.linalg.eigvalsh(fits[0].vcov)[0] > 0
    assert ms.wald(fits[0], "x = 0").pvalue == pytest.approx(fits[0].pvalues.x)


def test_nuisance_terms_do_not_leak_into_a_two_way_error():
    data, formula = CASES / "r36_twoway_repair_dummies.csv", "y ~ x + C(firm) + C(year)"
    fit = ms.fit(formula, data, "gaussian", cluster=["firm", "year"], cov="sandwich")
    assert fit.se.x == pytest.approx(0.02963549, rel=0.01)  # R's vcovCL
    assert fit.vcov.x.x == pytest.approx(fit.se.x**2)
    assert ms.marginal_effects(fit, "x").se.x == pytest.approx(fit.se.x)


def test_a_level_with_one_row_leaves_the_slope_its_error():
    fit = ms.fit("o ~ x", CASES / "r33_ordered_one_row_level.csv", "ordered_logit")
    assert fit.se.x == pytest.approx(0.1635136, rel=0.05)  # leave-one-out refits in R
    assert fit.dfs.min() >= 1


def test_a_heavy_unit_with_no_estimate_without_it_keeps_its_one_step():
    data = pd.DataFrame({"y": [1, 0, 0] + [0, 1] * 20, "rare": [1] * 3 + [0] * 40})
    fit = ms.fit("y ~ rare", data, "logit")
    np.testing.assert_allclose(fit.se, fit.with_cov("hc3").se, rtol=0.05)


def test_heavy_units_are_refitted_alike_from_a_stream(tmp_path):
    data = simulate(3, 90, 6)
    for part, rows in data.groupby(data.index % 3):
        rows.to_parquet(tmp_path / f"{part}.parquet")
    held, streamed = (ms.fit("y ~ x + z", d, "poisson", cluster="g") for d in (data, tmp_path))
    np.testing.assert_allclose(held.vcov, streamed.vcov, rtol=1e-5)


def test_equal_clusters_keep_their_nominal_degrees_of_freedom():
    fit = ms.fit("y ~ x + z", simulate(6, 3000, 30), "poisson", cluster="g")
    assert (fit.dfs == 29).all()
    np.testing.assert_allclose(fit.pvalues, 2 * stats.t.sf(abs(fit.params / fit.se), 29))


@pytest.mark.parametrize("cluster", [None, "g"])
def test_few_treated_units_lower_the_degrees_of_freedom(cluster):
    data = simulate(7, 600, 60)
    data["z"] = 1.0 * ((data.g if cluster else data.index) < 4)
    fit = ms.fit("y ~ x + z", data, "poisson", cluster=cluster)
    hessians = poisson_terms(fit, data)[1]
    total, units = hessians.sum(0), data.groupby(cluster or data.index).indices.values()
    pulls = np.array([(np.linalg.inv(total - hessians[u].sum(0)) - np.linalg.inv(total))[2] for u in units])
    covariances = -pulls @ total @ pulls.T
    np.fill_diagonal(covariances, pulls[:, 2])
    assert fit.dfs["z"] == pytest.approx(1.5 * np.trace(covariances) ** 2 / np.sum(covariances**2), rel=0.01)
    assert fit.dfs["z"] < 8 < fit.dfs["x"] == fit.df
    assert ms.wald(fit, "z = 0").pvalue == pytest.approx(fit.pvalues["z"])
    assert f"z ({fit.dfs['z']:.1f})" in " ".join(fit.notes)


def test_three_treated_clusters_hold_the_level():
    rng, cluster = np.random.default_rng(0), np.arange(300) // 3
    pvalues = [
        ms.fit(
            "y ~ z",
            {"y": rng.normal(size=300) + rng.normal(size=100)[cluster], "z": cluster < 3},
            "gaussian",
            cluster=cluster,
        ).pvalues["z"]
        for _ in range(500)
    ]
    assert 0.03 < np.mean(np.less(pvalues, 0.05)) < 0.09  # with t(99) it is 13%


def test_information_criteria():
    data = simulate(8)
    fit, theirs = ms.fit("y ~ x + z", data, "poisson"), smf.poisson("y ~ x + z", data).fit(disp=False)
    scores, hessians = poisson_terms(fit, data)
    penalty = np.trace(np.linalg.solve(hessians.sum(0), scores.T @ scores))
    np.testing.assert_allclose(
        [fit.aic, fit.bic, fit.tic], [theirs.aic, theirs.bic, 2 * (penalty - theirs.llf)]
    )


@pytest.mark.parametrize("cluster", [None, "g"])
def test_a_density_has_the_same_errors_built_in_or_written_by_a_user(cluster):
    rng = np.random.default_rng(0)
    x = rng.lognormal(size=40)
    data = {"x": x, "y": np.exp(0.2 * x + rng.normal(size=40) / 2), "g": np.arange(40) % 10}

    def line(p, row):
        return norm.logpdf(row["y"], p["a"] + p["b"] * row["x"], jnp.exp(p["s"]))

    densities = {
        "gaussian": lambda y, mean, s: norm.logpdf(y, mean, jnp.exp(s)),
        "gamma": lambda y, eta, s: gamma.logpdf(y, jnp.exp(s), scale=jnp.exp(eta - s)),
    }
    for name, density in densities.items():
        own, built_in = (
            ms.fit("y ~ x", data, family, cluster=cluster)
            for family in (ms.Family("own", density, auxiliary=("s",)), name)
        )
        np.testing.assert_allclose([own.se, own.dfs], [built_in.se, built_in.dfs], rtol=1e-6)
    own = ms.fit(ms.Likelihood(line, {"a": 0.0, "b": 0.0, "s": 0.0}), data, cluster=cluster)
    for family in ("gaussian", "tobit"):
        built_in = ms.fit("y ~ x", data, family, cluster=cluster)
        np.testing.assert_allclose([own.se, own.dfs], [built_in.se, built_in.dfs], rtol=1e-6)
