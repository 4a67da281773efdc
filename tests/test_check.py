"""`check`: its choice of calibration, its level, and what it says is wrong."""

import json
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import misspec as ms
from misspec.inference.misspecification import simulation
from misspec.inference.monte_carlo import rank_pvalue
from misspec.models.families import built_in

FORMULA = "y ~ x + z"
RIGHT = {
    "gaussian": lambda d, rng: rng.normal(d.x),
    "logit": lambda d, rng: rng.logistic(d.x - d.z) > 0,
    "poisson": lambda d, rng: rng.poisson(np.exp(0.5 + 0.4 * d.x)),
    "gamma": lambda d, rng: rng.gamma(3, np.exp(0.4 * d.x)),
}


def table(respond, n, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.standard_normal(n), "z": rng.standard_normal(n), "id": np.arange(n) // 10})
    return data.assign(y=respond(data, rng) * 1.0, w=rng.uniform(1, 3, n))


def right(family, n=300, seed=0, **options):
    return ms.fit(FORMULA, table(RIGHT[family], n, seed), family, **{"cov": "sandwich"} | options)


def overdispersed(d, rng):
    return rng.poisson(rng.gamma(2, np.exp(0.5 + 0.4 * d.x) / 2))


@pytest.mark.parametrize("family", RIGHT)
def test_simulated_pvalues_are_uniform(family):
    pvalues = np.array([ms.check(right(family, 80, s), n_simulations=19, rng=s).pvalue for s in range(120)])
    assert 0.03 < np.mean(pvalues <= 0.1) < 0.19
    assert 0.44 < pvalues.mean() < 0.61


def test_stopping_early_keeps_the_level_at_every_level():
    """With exchangeable statistics the p-value must be valid, and exact below the lowest bar for stopping."""
    estimate = right("gaussian", 20).estimate

    def run(seed):
        return simulation.calibrate(
            estimate,
            np.random.default_rng([1, seed]).random((1, 1)),
            lambda sample, theta, rng: rng.random((len(theta), 1)),
            lambda found: rank_pvalue(found[:, 0]),
            count=199,
            may_stop=True,
            rng=seed,
        )

    runs = [run(seed) for seed in range(500)]
    pvalues, sizes = np.array([(each.pvalue, len(each)) for each in runs]).T
    assert (sizes[pvalues <= 0.15] == 199).all()
    assert sizes.mean() < 100
    for level in (0.05, 0.1, 0.25, 0.5):
        assert abs(np.mean(pvalues <= level) - level) < 3 * np.sqrt(level * (1 - level) / 500)


def test_the_combination_treats_all_data_sets_alike():
    statistics = np.random.default_rng(0).chisquare(3, (200, 4))
    order = np.random.default_rng(1).permutation(200)
    assert_allclose(simulation.combined(statistics[order]), simulation.combined(statistics)[order])


def test_a_model_that_is_not_rejected_is_not_called_correct():
    result = ms.check(right("poisson"))
    assert (result.rejected, result.cause, result.n_simulations) == (False, None, 39)
    assert "may still be wrong" in result.verdict


def test_ratios_and_spectrum_are_those_of_the_sandwich():
    fit = ms.fit(FORMULA, table(overdispersed, 500), "poisson", cov="sandwich")
    result = ms.check(fit)
    assert_allclose(result.parameters.ratio, fit.se / fit.classical_se)
    spectrum = np.linalg.eigvals(np.linalg.solve(fit.with_cov("hessian").vcov, fit.vcov))
    assert_allclose(result.spectrum, np.sort(spectrum))
    assert (result.parameters.ratio > result.parameters.upper).all()
    assert "the least that 199 simulations can give" in result.verdict
    assert json.loads(json.dumps(result.to_dict()))["cause"] == "overdispersion"
    assert_allclose(result.plot().lines[-1].get_xdata(), result.parameters.ratio)


@pytest.mark.parametrize("family", RIGHT)
@pytest.mark.parametrize("options", [{}, {"cluster": "id"}])
def test_units_and_origins_do_not_matter(family, options):
    data = table(RIGHT[family], 300)
    tables = data, data.eval("x = x * 1e9").eval("z = z + 100")
    ours, moved = (ms.check(ms.fit(FORMULA, each, family, **options)) for each in tables)
    assert_allclose(ours.components, moved.components, rtol=1e-5, atol=1e-9)
    assert ours.pvalue == pytest.approx(moved.pvalue)


def test_results_depend_on_the_seed_and_not_on_the_threads():
    fit = right("logit")
    with ms.threads(1):
        serial = ms.check(fit, n_simulations=299, rng=1)
    assert serial.components.equals(ms.check(fit, n_simulations=299, rng=1).components)
    assert not serial.components.equals(ms.check(fit, n_simulations=299, rng=2).components)
    assert serial.n_simulations == 299


def test_frequency_weights_are_repeated_rows():
    data = table(RIGHT["poisson"], 150).assign(w=np.arange(150) % 3 + 1)
    weighted = ms.check(ms.fit(FORMULA, data, "poisson", freq_weights="w"))
    repeated = ms.check(ms.fit(FORMULA, data.loc[data.index.repeat(data.w)], "poisson"))
    assert_allclose(weighted.components, repeated.components, rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"cluster": "id"}, {"weights": "w"}])
def test_a_saturated_model_is_not_testable(options):
    result = ms.check(ms.fit("y ~ I(x > 0) * I(z > 0)", table(RIGHT["logit"], 300), "logit", **options))
    assert (result.pvalue, result.rejected) == (None, False)
    assert "not testable" in str(result)


def test_dummies_with_no_intercept_span_the_same_test():
    data = table(overdispersed, 300).assign(g=np.arange(300) % 5)
    coded, plain = (ms.check(ms.fit(f, data, "poisson")).components for f in ("y ~ C(g)", "y ~ 0 + C(g)"))
    assert_allclose(coded.loc[["score", "gaic"]], plain.loc[["score", "gaic"]], rtol=1e-6)


def test_the_range_for_a_correct_model_ignores_how_wrong_this_one_is():
    data = table(lambda d, rng: rng.poisson(rng.gamma(0.1, 500, len(d))), 500)
    assert ms.check(ms.fit(FORMULA, data, "poisson")).parameters.upper.max() < 1.25


def test_a_row_whose_outcome_is_certain_changes_nothing():
    data = table(RIGHT["logit"], 200)
    tables = data, pd.concat([data, pd.DataFrame({"x": [1e4], "z": 0.0, "y": 1.0})])
    fits = [ms.fit(FORMULA, each, "cloglog") for each in tables]
    without, beside = (ms.check(fit, n_simulations=999).components.statistic for fit in fits)
    assert_allclose(without[:"trend"], beside[:"trend"], rtol=1e-4)
    assert_allclose(without["link":] ** 0.5, beside["link":] ** 0.5, atol=0.15)  # scaled by the draws


def test_failed_refits_are_replaced_and_reported():
    data = table(lambda d, rng: rng.logistic(3 * d.x) > 0, 25, seed=1)
    result = ms.check(ms.fit(FORMULA, data, "logit"), n_simulations=99)
    assert result.n_simulations == 99
    assert "no interior maximum" in result.notes[0]


def test_a_large_sample_uses_chi_square_laws_only_where_they_hold():
    result = ms.check(right("gaussian", 20_000))
    assert result.method.startswith("chi-square")
    laws = result.components.dropna()
    assert_allclose(laws.pvalue, stats.chi2.sf(laws.statistic, laws.df))
    data = table(RIGHT["poisson"], 6000).eval("z = exp(2 * z)")
    skewed = ms.fit(FORMULA, data, "poisson")
    assert not ms.check(skewed).method.startswith("chi-square")
    with pytest.raises(ms.InferenceError, match="too few of the rows"):
        ms.check(skewed, method="chi-square")
    with pytest.raises(ms.InferenceError, match="closed form"):
        ms.check(right("gamma"), method="chi-square")


@pytest.mark.parametrize(
    ("options", "units", "null"),
    [
        ({"cluster": "id"}, "100 clusters", "within clusters"),
        ({"cluster": ["id", "other"]}, "37 clusters", "within clusters"),
        ({"weights": "w"}, "1,000 rows", "population"),
        ({"cov": ms.HAC(2)}, "111 blocks of about 9 rows", "nearby rows"),
    ],
)
def test_dependent_or_weighted_rows_are_never_simulated(options, units, null):
    def fitted(respond):
        return ms.fit(FORMULA, table(respond, 1000).assign(other=np.arange(1000) % 37), "poisson", **options)

    result = ms.check(fitted(RIGHT["poisson"]))
    assert (result.rejected, result.n_simulations) == (False, 0)
    assert units in result.method
    assert null in result.null
    assert ms.check(fitted(overdispersed)).cause == "overdispersion"
    for request in ({"method": "simulation"}, {"method": "chi-square"}, {"n_simulations": 99}):
        with pytest.raises(ms.InferenceError, match="multipliers"):
            ms.check(fitted(RIGHT["poisson"]), **request)


def test_dependence_within_clusters_is_not_misspecification():
    def respond(d, rng):
        return rng.standard_normal(30)[d.id] + 0.3 * rng.standard_normal(300)

    def rejections(**options):
        tables = (table(respond, 300, s).assign(z=lambda d: d.z.to_numpy()[d.id]) for s in range(60))
        fits = (ms.fit(FORMULA, each, "gaussian", cov="sandwich", **options) for each in tables)
        return np.mean([ms.check(fit).rejected for fit in fits])

    assert rejections(cluster="id") <= 0.1
    assert rejections() > 0.2


def test_weights_undo_sampling_on_the_response():
    data = table(RIGHT["gaussian"], 6000).assign(w=lambda d: np.where(d.y > 0, 1, 5))
    data = data[np.random.default_rng(1).random(6000) < 1 / data.w]
    assert ms.check(ms.fit(FORMULA, data, "gaussian")).rejected
    assert not ms.check(ms.fit(FORMULA, data, "gaussian", weights="w")).rejected


def test_a_likelihood_with_no_simulator_gets_the_multipliers_of_its_family():
    def poisson(p, row):
        eta = p["a"] + p["b"] * row["x"] + p["c"] * row["z"]
        return row["y"] * eta - jnp.exp(eta)

    data = table(overdispersed, 500)
    fit = ms.fit(ms.Likelihood(poisson, dict.fromkeys("abc", 0.0)), data)
    ours, family = ms.check(fit), ms.check(ms.fit(FORMULA, data, replace(built_in("poisson"), simulate=None)))
    assert ours.rejected
    assert_allclose(ours.components, family.components.loc[["entry", "gaic"]], rtol=1e-5)
    with pytest.raises(ms.InferenceError, match="simulat"):
        ms.check(fit, method="simulation")


def test_multipliers_take_two_thirds_of_the_variance_from_the_model():
    """For a Poisson mean, the indicator is (y - mean)^2 - mean. Less the score, its variance is 2 mean^2."""
    y, cluster = np.random.default_rng(0).negative_binomial(12, 0.8, 400), np.arange(400) // 8
    result = ms.check(ms.fit("y ~ 1", {"y": y}, "poisson", cluster=cluster))
    rows = (y - y.mean()) ** 2 - y
    sums = np.bincount(cluster, rows)
    t = sums.sum() / np.linalg.norm(sums) * np.cbrt(np.mean(rows**2) / (2 * y.mean() ** 2))
    z = t + np.sum(sums**4) / np.sum(sums**2) ** 2 * t * (t**2 - 3) / 12
    assert result.directions.z.item() == pytest.approx(z, rel=0.04)


def test_overfitting_is_not_taken_for_underdispersion():
    def gaic_pvalue(seed):
        rng = np.random.default_rng(seed)
        data = {"y": rng.poisson(5, 300), "level": np.arange(300) % 30}
        return ms.check(ms.fit("y ~ C(level)", data, "poisson"), method="multipliers").components.pvalue.gaic

    assert np.median([gaic_pvalue(seed) for seed in range(7)]) > 0.5


def test_very_unequal_weights_are_not_taken_for_a_fault():
    def is_rejected(seed):
        rng = np.random.default_rng(seed)
        data = dict(zip("xzy", rng.standard_normal((3, 400)), strict=True))
        return ms.check(ms.fit(FORMULA, data, "gaussian", weights=rng.lognormal(0, 2, 400))).rejected

    assert sum(map(is_rejected, range(50))) <= 4


def test_multipliers_draw_alike_for_repeated_rows_and_their_counts():
    data = table(overdispersed, 300).assign(id=np.arange(300) % 20, count=np.arange(300) % 3 + 1)
    counted = ms.fit(FORMULA, data, "poisson", cluster="id", freq_weights="count")
    repeated = ms.fit(FORMULA, data.loc[data.index.repeat(data["count"])], "poisson", cluster="id")
    assert_allclose(ms.check(counted).directions, ms.check(repeated).directions, rtol=1e-6)


def test_ten_clusters_can_show_a_large_fault():
    data = table(overdispersed, 300).assign(id=np.arange(300) // 30)
    assert ms.check(ms.fit(FORMULA, data, "poisson", cluster="id")).pvalue < 0.001


def test_slopes_from_a_share_of_a_large_sample_give_the_same_evidence():
    """With weights, the slopes come from all the rows."""
    data = table(overdispersed, 100_000).assign(one=1.0)
    fits = (ms.fit(FORMULA, data, "poisson", cov="sandwich", weights=weights) for weights in (None, "one"))
    quick, full = (ms.check(fit, method="multipliers").directions.z.sort_index() for fit in fits)
    assert not np.allclose(quick, full, rtol=1e-6)
    assert_allclose(quick, full, rtol=0.03, atol=0.05)


def test_too_few_units_are_refused():
    with pytest.raises(ms.InferenceError, match="only 9 independent clusters"):
        ms.check(right("poisson", 90, cluster="id"))
    with pytest.raises(ms.InferenceError, match="25 rows for 3 parameters"):
        ms.check(right("poisson", 25, weights="w"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "simulate"}, "Did you mean 'simulation'"),
        ({"n_simulations": 10}, "at least 19"),
        ({"n_simulations": 99.5}, "whole number"),
        ({"method": "multipliers", "n_simulations": 99}, "does not simulate"),
        ({"fit": "y ~ x"}, "result of ms.fit"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ms.SpecificationError, match=message):
        ms.check(**{"fit": right("poisson")} | options)


def test_the_long_tail_of_a_skewed_statistic_does_not_hide_underdispersion():
    n_rejected = 0
    for rng in map(np.random.default_rng, range(20)):
        x = rng.standard_normal(150)
        fit = ms.fit("y ~ x", {"x": x, "y": rng.binomial(5, 0.3 * np.exp(0.2 * x))}, "poisson")
        n_rejected += ms.check(fit).rejected
    assert n_rejected >= 10


def test_with_clusters_the_fits_own_ratio_is_shown_beside_that_of_the_misfit():
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(60), 8)
    x, shared = rng.normal(size=(2, 60))[:, g]
    fit = ms.fit("y ~ x", {"y": x + shared + rng.normal(size=480), "x": x, "g": g}, "gaussian", cluster="g")
    result = ms.check(fit)
    assert result.parameters.fit_ratio.x == pytest.approx(fit.se.x / fit.classical_se.x)
    assert result.parameters.fit_ratio.x > 1.5 * result.parameters.ratio.x
    assert "ratio in the fit" in str(result)
