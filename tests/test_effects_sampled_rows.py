"""Averages over the fitted rows include the sampling of those rows."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import misspec as ms

N = 120
DESIGNS = {
    "rows": {"cov": "sandwich"},
    "weights": {"cov": "sandwich", "weights": "w"},
    "repeats": {"cov": "sandwich", "freq_weights": "times"},
    "clusters": {"cov": "sandwich", "cluster": "site", "weights": "w"},
    "strata": {
        "cov": "sandwich",
        "cluster": "site",
        "strata": "region",
        "fpc": "n_sites",
        "subset": "w < 1.8",
    },
    "series": {"cov": ms.HAC(3)},
}


@pytest.fixture(scope="module")
def data():
    """Simulated, with a mean that no model here has."""
    rng = np.random.default_rng(0)
    x, d, site = rng.normal(size=N), rng.integers(2, size=N), np.arange(N) // 10
    y = rng.poisson(3 + 6 * np.abs(x + 1) + 2 * d + site % 3)
    extras = {"w": rng.uniform(0.5, 2, N), "times": rng.integers(1, 4, N), "grade": np.digitize(y, [7, 12])}
    return pd.DataFrame({"x": x, "d": d, "site": site, "y": y, "region": site % 3, "n_sites": 10, **extras})


@pytest.mark.parametrize("design", DESIGNS)
def test_an_average_prediction_that_is_the_mean_has_the_means_error(data, design):
    average = ms.fit("y ~ x + d", data, "poisson", **DESIGNS[design]).predict(average=True)
    mean = ms.fit("y ~ 1", data, "gaussian", **DESIGNS[design])
    assert_allclose(average[["estimate", "se"]].iloc[0], [mean.params.iloc[0], mean.se.iloc[0]], rtol=1e-6)


@pytest.mark.parametrize(
    ("family", "response", "how"),
    [
        ("poisson", "y", {}),
        ("poisson", "y", {"subset": "d == 1", "at": {"d": 0}}),
        ("multinomial", "grade", {}),
    ],
)
def test_the_covariance_is_that_of_nudging_each_clusters_weight(data, family, response, how):
    def effects(weights):
        fit = ms.fit(f"{response} ~ x * d", data, family, cluster="site", weights=weights, cov="sandwich")
        return ms.marginal_effects(fit, {"x": "slope", "d": [0, 1]}, **how)

    found = effects(data.w)
    nudged = [effects(data.w * (1 + 1e-3 * (data.site == site))).params for site in range(12)]
    pulls = (np.array(nudged) - found.params.to_numpy()) / 1e-3
    assert_allclose(found.vcov, pulls.T @ pulls * 12 / 11, atol=2e-3 * found.se.max() ** 2)


def test_given_rows_are_fixed(data):
    fit = ms.fit("y ~ x + d", data, "poisson")
    for how, rows in (({}, data), ({"subset": "d == 1"}, data[data.d == 1])):
        given, fixed = ms.marginal_effects(fit, data=rows), ms.marginal_effects(fit, fixed_rows=True, **how)
        assert_allclose(given.vcov, fixed.vcov)
        assert given.fixed_rows
        assert_allclose(fit.predict(rows, average=True), fit.predict(average=True, fixed_rows=True, **how))
    assert "take those rows as fixed" in " ".join(repr(fixed).split())
    assert "include the sampling of those rows" in " ".join(repr(ms.marginal_effects(fit)).split())


@pytest.mark.parametrize(
    "design", [{}, {"cluster": "site"}, {"cluster": ["site", "times"]}, {"cov": ms.HAC()}]
)
def test_an_effect_that_is_the_same_in_every_row_is_the_coefficient(data, design):
    fit = ms.fit("y ~ x + d", data, "gaussian", **design)
    assert_allclose(ms.marginal_effects(fit).conf_int(), fit.conf_int().loc[["x", "d"]], rtol=1e-6)


def test_classical_errors_take_the_two_parts_as_independent(data):
    fit = ms.fit("y ~ x + d", data, "poisson", cov="hessian")
    sampled, fixed = (fit.predict(average=True, fixed_rows=is_fixed).se.iloc[0] for is_fixed in (False, True))
    assert sampled**2 == pytest.approx(fixed**2 + fit.predict().estimate.var(ddof=0) / N)


@pytest.mark.parametrize("design", [{}, {"cluster": ["site", "times"]}, {"cov": ms.HAC()}])
def test_a_stream_gives_the_same(data, design, tmp_path):
    for part in range(3):
        data.iloc[40 * part : 40 * part + 40].to_parquet(tmp_path / f"{part}.parquet", index=False)
    fits = [ms.fit("y ~ x + d", rows, "poisson", **design) for rows in (tmp_path, data)]
    assert_allclose(*(ms.marginal_effects(fit, subset="x > 1.5").vcov for fit in fits), rtol=1e-5)


def test_one_row_in_a_level_of_its_own_leaves_averages_their_errors(data):
    lone = data.assign(g=np.where(data.index == 5, "lone", np.where(data.d, "b", "a")))
    fit, without = (ms.fit("y ~ x + g", rows, "poisson") for rows in (lone, lone.drop(5)))
    for fixed_rows in (False, True):
        ours, theirs = (ms.marginal_effects(each, fixed_rows=fixed_rows).se for each in (fit, without))
        assert np.isnan(ours.pop("g[lone - a]"))
        assert_allclose(ours, theirs, rtol=0.05)
    assert_allclose(fit.predict(average=True).se, without.predict(average=True).se, rtol=0.05)
    assert fit.predict(average=True, at={"g": "lone"}).se.isna().all()
    assert np.isfinite(ms.delta(fit, [[1, 0, 0.5, 1 / N]]).se).all()


def test_a_dummy_for_each_cluster_leaves_the_populations_average_its_error(data):
    fit = ms.fit("y ~ x + C(site)", data, "poisson", cluster="site", cov="sandwich")
    mean = ms.fit("y ~ 1", data, "gaussian", cluster="site", cov="sandwich")
    assert fit.predict(average=True).se.iloc[0] == pytest.approx(mean.se.iloc[0])
    assert fit.predict(average=True, fixed_rows=True).se.isna().all()
    assert ms.marginal_effects(fit).se.notna().tolist() == [True] + [False] * 11


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"subset": "site > 3"}, "subset can use x and d"),
        ({"subset": "x"}, "true or false"),
        ({"subset": "x > x.mean()"}, "each row's own values"),
        ({"subset": "x > 100"}, "No rows are left"),
        ({"subset": [True] * N}, "a condition on the fitted rows"),
        ({"subset": "x > 0", "data": {"x": [1], "d": [0]}}, "a condition on the fitted rows"),
    ],
)
def test_a_bad_subset_is_refused(data, how, message):
    with pytest.raises(ms.MisspecError, match=message):
        ms.marginal_effects(ms.fit("y ~ x + d", data, "poisson"), **how)


def test_effects_functions_and_tests_note_a_long_tailed_coefficient():
    size = np.random.default_rng(0).lognormal(0, 0.7, 1000)
    data = {"size": size, "y": np.round(300 * size**2)}
    fit = ms.fit("y ~ size", data, "poisson")
    for result in (ms.marginal_effects(fit), ms.delta(fit, "exp(size)"), ms.wald(fit, "size = 0")):
        assert "size" in result.long_tailed
        assert "long-tailed" in repr(result)
    assert not ms.marginal_effects(ms.fit("y ~ log(size)", data, "poisson")).long_tailed


def test_a_subset_of_few_rows_has_few_degrees_of_freedom(data):
    exact = data.assign(y=data.x + 1e-6 * data.y)  # so that only the rows vary
    rows = exact.nlargest(4, "x")
    average = ms.fit("y ~ x", exact, "gaussian").predict(average=True, subset=f"x >= {rows.x.min()}")
    interval = stats.ttest_1samp(rows.y, 0).confidence_interval()
    assert_allclose(average[["lower", "upper"]].iloc[0], interval, rtol=1e-4)


def test_a_subset_within_one_cluster_needs_fixed_rows(data):
    fit = ms.fit("y ~ x + site", data, "poisson", cluster="site")
    with pytest.raises(ms.InferenceError, match="only one cluster"):
        fit.predict(average=True, subset="site == 3")
    assert fit.predict(average=True, subset="site == 3", fixed_rows=True).se.iloc[0] > 0


def test_the_order_of_two_way_clusters_does_not_matter(data):
    fits = [ms.fit("y ~ x + d", data, "gaussian", cluster=ways) for ways in permutations(["site", "times"])]
    assert_allclose(*(fit.predict(average=True) for fit in fits))
    assert_allclose(*(fit.conf_int() for fit in fits))
