"""Quantile residuals against SciPy's laws: for every family, by simulation, and from any source of data."""

import runpy
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats
from scipy.special import expit, ndtr

import misspec as ms
from misspec.models.families import FAMILIES, built_in
from misspec.reporting.residuals import band

simulate = runpy.run_path(str(Path(__file__).parents[1] / "studies" / "designs.py"))["simulate"]


def fitted(family, n=2000, wrong=None):
    formula, data, options = simulate(family, np.random.default_rng(1), n, wrong)
    return ms.fit(formula, data, cov="sandwich", **options)


def draw(result, **options):
    return result.plot(Figure().subplots(), **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_residuals_of_a_right_model_are_standard_normal(family):
    result = ms.residuals(fitted(family))
    assert stats.kstest(result.values, "norm").pvalue > 0.002
    assert result.values.std() == pytest.approx(1, abs=0.05)
    assert abs(stats.spearmanr(result.values, result.shown.prediction).statistic) < 0.07
    assert result.patterns.max(axis=None) < 3.5


def two_part(count, zero, scale):
    """The cdf and sf, where a count above 0 has `scale` times its usual chance."""
    return lambda y: zero + scale * (count.cdf(y) - count.cdf(0)), lambda y: scale * count.sf(y)


def levels(*chances):
    law = stats.rv_discrete(values=(range(len(chances)), chances))
    return law.cdf, lambda y: np.array([sum(chances[int(k) + 1 :]) for k in y])


E = np.exp
POISSON, NEGBIN = stats.poisson(E(1)), stats.nbinom(E(1), expit(0))
COUNTS, TIMES = [0, 1, 4, 30, 150], [1e-9, 0.5, 3, 40]
LAWS = {
    "gaussian": ([1, 0.5], stats.norm(1, E(0.5)), [-50, 0, 2, 50]),
    "tobit": ([1, 0.5], stats.norm(1, E(0.5)), [0, 2, 50]),
    "student_t": ([1, 0.5, 2], stats.t(E(2), 1, E(0.5)), [-1e6, 0, 1e6]),
    "gamma": ([1, 2], stats.gamma(E(2), scale=E(-1)), TIMES),
    "beta": ([0, np.log(40)], stats.beta(20, 20), [0.001, 0.4, 0.999]),
    "weibull": ([1, 0.5], stats.weibull_min(E(0.5), scale=E(1)), TIMES),
    "lognormal": ([1, -2], stats.lognorm(E(-2), scale=E(1)), TIMES[1:]),
    "loglogistic": ([1, 1], stats.burr12(E(1), 1, scale=E(1)), [*TIMES, 1e12]),
    "logit": ([50], levels(expit(-50), expit(50)), [0, 1]),
    "probit": ([10], levels(ndtr(-10), ndtr(10)), [0, 1]),
    "cloglog": ([4], levels(E(-E(4)), 1), [0, 1]),
    "binomial": ([-1], stats.binom(160, expit(-1)), COUNTS),
    "betabinomial": ([0, np.log(400)], stats.betabinom(160, 200, 200), COUNTS[:-1]),
    "poisson": ([1], POISSON, COUNTS),
    "negbin": ([1, -1], NEGBIN, COUNTS),
    "zip": ([1, 0], two_part(POISSON, 0.5 + 0.5 * POISSON.pmf(0), 0.5), COUNTS),
    "zinb": ([1, 0, -1], two_part(NEGBIN, 0.5 + 0.5 * NEGBIN.pmf(0), 0.5), COUNTS),
    "hurdle_poisson": ([1, 0], two_part(POISSON, 0.5, 0.5 / POISSON.sf(0)), COUNTS),
    "hurdle_negbin": ([1, 0, -1], two_part(NEGBIN, 0.5, 0.5 / NEGBIN.sf(0)), COUNTS),
    "multinomial": ([0, -50], levels(0.5, 0.5, E(-50) / 2), [0, 1, 2]),
    "ordered_logit": ([0, 50], levels(0.5, 0.5, expit(-50)), [0, 1, 2]),
    "ordered_probit": ([0, 10], levels(0.5, 0.5, ndtr(-10)), [0, 1, 2]),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_both_tails_are_those_of_scipy_far_out(name):
    family, (parameters, law, y) = built_in(name), LAWS[name]
    arguments = [np.array([values], dtype=float, ndmin=2) for values in (y, *parameters)]
    columns = dict.fromkeys(family.columns, np.full((1, 1), 160.0))
    expected = law if isinstance(law, tuple) else (law.cdf, law.sf)
    for ours, theirs in zip((family.cdf, family.sf), expected, strict=True):
        np.testing.assert_allclose(ours(*arguments, **columns)[0], theirs(np.array(y)), rtol=1e-8)


def test_a_far_count_lies_between_its_two_quantiles():
    y = np.append(np.random.default_rng(0).poisson(100, 500), [3, 300])
    z = ms.residuals(ms.fit("y ~ 1", {"y": y}, "poisson")).values.to_numpy()
    law = stats.poisson(y.mean())
    assert stats.norm.ppf(law.cdf(2)) < z[-2] < stats.norm.ppf(law.cdf(3)) < -12
    assert 15 < stats.norm.isf(law.sf(299)) < z[-1] < stats.norm.isf(law.sf(300))


def test_late_entry_and_limits_by_row():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"t": rng.weibull(1.5, 4000), "start": rng.uniform(0, 1.5, 4000)}).query("t > start")
    data = data.assign(y=np.minimum(data.t, data.start + 0.5), died=data.t < data.start + 0.5)
    fit = ms.fit("y ~ 1", data, "weibull", event="died", entry="start")
    z, (eta, log_shape) = ms.residuals(fit).values, fit.params
    law = stats.weibull_min(E(log_shape), scale=E(eta))
    at_exit = stats.norm.isf(law.sf(data.y) / law.sf(data.start))
    np.testing.assert_allclose(z[data.died], at_exit[data.died])
    assert (z > at_exit)[~data.died].all()

    data["y"] = np.clip(rng.normal(1, 1, len(data)), data.start, 2)
    limited = ms.residuals(ms.fit("y ~ 1", data, "tobit", left="start", right=2)).values
    assert min(stats.kstest(each, "norm").pvalue for each in (z, limited)) > 0.01


@pytest.mark.parametrize("family", ["gaussian", "poisson", "logit", "weibull", "ordered_logit"])
def test_a_missing_square_names_its_variable(family):
    result = ms.residuals(fitted(family, wrong="mean"))
    assert result.worst == "x1"
    assert result.patterns.loc["x1"].idxmax() == "location"
    assert draw(result)[2].get_xlabel() == "x1"


def test_a_changing_spread_names_the_users_variable():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.lognormal(size=600), "g": rng.choice(list("abc"), 600)})
    data["y"] = rng.normal(0, 1 + (data.g == "b"))
    result = ms.residuals(ms.fit("y ~ log(x) * g", data, "gaussian"))
    assert list(result.patterns.index) == ["g", "x"]
    assert result.patterns.loc["g"].idxmax() == "spread"
    assert draw(result, variable="x")[2].get_xlabel() == "x"
    with pytest.raises(ms.SpecificationError, match="variable"):
        draw(result, variable="z")


def test_simulation_agrees_with_the_distribution_function():
    def loglik(p, d):
        return d["y"] * (eta := p["a"] + p["b"] * d["x1"]) - jnp.exp(eta)

    def simulator(p, d, rng):
        return {"y": rng.poisson(np.exp(p["a"] + p["b"] * d["x1"]))}

    data = pd.DataFrame(simulate("poisson", np.random.default_rng(0), 500, "mean")[1])
    exact = ms.residuals(ms.fit("y ~ x1", data, "poisson"))
    model = ms.Likelihood(loglik, {"a": 1.0, "b": 0.0}, simulate=simulator, response="y", discrete=True)
    own = ms.residuals(ms.fit(model, data))
    assert (own.method, own.worst) == ("simulation", "x1")
    assert np.corrcoef(own.values, exact.values)[0, 1] > 0.95
    np.testing.assert_allclose(own.frequencies, exact.frequencies, atol=1.5)
    with pytest.raises(ms.InferenceError, match="no simulator"):
        ms.residuals(ms.fit(ms.Likelihood(loglik, {"a": 1.0, "b": 0.0}), data))


def test_simulated_ranks_allow_for_censoring():
    formula, data, options = simulate("weibull", np.random.default_rng(0), 1000)
    family = built_in("weibull").traits.build(event="event")
    family = replace(family, cdf=None, traits=replace(family.traits, build=None))
    result = ms.residuals(ms.fit(formula, data, **options | {"family": family}))
    assert result.method == "simulation"
    assert stats.kstest(result.values, "norm").pvalue > 0.01


def test_a_quasi_likelihood_is_refused():
    with pytest.raises(ms.InferenceError, match="quasi-likelihood"):
        ms.residuals(ms.fit("y ~ 1", {"y": [0.5, 1.5, 2, 4]}, "poisson"))


def test_rows_keep_their_labels_in_clusters():
    data = pd.DataFrame({"y": [3, 1, None, 4, 1, 5, 9], "g": list("abcabca")}, index=list("tuvwxyz"))
    y = data.y.dropna()
    z = ms.residuals(ms.fit("y ~ 1", data, "gaussian", cluster="g")).values
    assert z.to_dict() == pytest.approx(((y - y.mean()) / y.std(ddof=0)).to_dict())


def test_each_copy_of_a_row_is_shown():
    data = pd.DataFrame({"y": [0, 1, 0, 1], "x": [0, 0, 1, 1], "n": [700, 300, 200, 800]})
    for scale in 1, 1000:
        result = ms.residuals(ms.fit("y ~ x", data.assign(n=data.n * scale), "logit", freq_weights="n"))
        assert (len(result.values), len(result.shown)) == (4, min(2000 * scale, 10_000))
        assert stats.kstest(result.shown.residual, "norm").pvalue > 0.01
        np.testing.assert_allclose(result.calibration[["predicted", "observed"]].T, [[0.3, 0.8]] * 2)


def test_sampling_weights_undo_selection_on_the_response():
    rng = np.random.default_rng(0)
    y = rng.poisson(2, 6000)
    data = pd.DataFrame({"y": y, "w": np.where(y == 0, 1, 4)})
    result = ms.residuals(ms.fit("y ~ 1", data[rng.random(6000) < 1 / data.w], "poisson", weights="w"))
    np.testing.assert_allclose(*result.frequencies[:4].T.to_numpy(), rtol=0.12)
    normal, z = draw(result)[0].collections[-1].get_offsets().T
    assert np.abs(z - normal).mean() < 0.06 < 0.3 < -z.mean()


def test_a_stream_gives_the_same_residuals_and_a_thinned_plot(tmp_path):
    formula, columns, options = simulate("poisson", np.random.default_rng(0), 25_000, "mean")
    data = pd.DataFrame(columns)
    data[:7000].to_parquet(tmp_path / "0.parquet", index=False)
    data[7000:].to_parquet(tmp_path / "1.parquet", index=False)
    held, streamed = (ms.residuals(ms.fit(formula, rows, **options)) for rows in (data, tmp_path))
    assert len(streamed.values) == 25_000
    assert len(streamed.shown) == pytest.approx(10_000, abs=10)
    np.testing.assert_allclose(streamed.values, held.values, atol=1e-6)
    np.testing.assert_allclose(streamed.patterns, held.patterns, atol=1e-6)
    assert "of the 25,000 observations" in streamed.notes[0]


@pytest.mark.parametrize("n", [20, 100, 1000])
def test_the_band_holds_a_whole_normal_sample(n):
    z = np.sort(np.random.default_rng(0).standard_normal((10_000, n)))
    low, high = band((np.arange(n) + 0.5) / n, n)
    assert ((low < z) & (z < high)).all(axis=1).mean() == pytest.approx(0.95, abs=0.01)


def test_the_report_shows_residuals_and_influential_rows():
    page = ms.report(fitted("logit", 200), n_resamples=0).to_html()
    assert 'alt="Plots of the quantile residuals"' in page
    assert "the row that pulls it most" in page
