"""The search, its verdicts and the tests that follow do not depend on the response's units or size."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy import stats as jax_stats
from scipy import stats

import misspec as ms

CASES = Path(__file__).parent / "cases"
FORMULA = "y ~ x + z + C(g)"
powers = st.sampled_from([-12, -9, -5, 5, 9, 12])
seeds = st.integers(0, 10**6)


def simulated(seed=0, n=80):
    """`normal` is linear in x, and `positive` is log-linear."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(n, 3)), columns=["x", "z", "u"])
    data["g"], data["event"] = np.arange(n) % 3, rng.random(n) < 0.7
    data["normal"] = 1 + 0.3 * data.x + rng.normal(size=n)
    return data.assign(positive=np.exp(0.7 * data.normal))


def fit_in_units(family, data, scale, formula=FORMULA):
    response = {"gaussian": data.normal, "tobit": data.normal.clip(0, 3)}.get(family, data.positive)
    options = {"tobit": {"left": 0, "right": 3 * scale}, "weibull": {"event": "event"}}.get(family, {})
    return ms.fit(formula, data.assign(y=response * scale), family, **options)


def invariants(fit, scale=1.0):
    """`scale` is that of the slopes."""
    resampled = ms.bootstrap(fit, 40)
    slopes = [fit.params, fit.se, fit.with_cov("sandwich").se, fit.with_cov("hac").se, resampled.se]
    tests = [test(fit, "x = 0, z = 0").pvalue for test in (ms.wald, ms.score_test)]
    return [*(each["x"] / scale for each in slopes), fit.pvalues["x"], fit.dfs["x"], *tests]


@pytest.mark.parametrize("family", ["gaussian", "tobit", "gamma", "weibull", "poisson"])
@settings(max_examples=3)
@given(seeds, powers)
def test_rescaling_the_response_changes_no_invariant_result(family, seed, power):
    def results(scale):
        fit = fit_in_units(family, data, scale)
        found = invariants(fit, scale if family in ("gaussian", "tobit") else 1.0)
        if family == "poisson":  # a quasi-likelihood is not compared
            return found
        rivals = (fit_in_units(family, data, scale, formula) for formula in ("y ~ x", "y ~ u + I(u**2)"))
        return [*found, *(ms.compare(fit, rival).pvalue for rival in rivals)]

    data = simulated(seed)
    np.testing.assert_allclose(results(10.0**power), results(1.0), rtol=1e-4)


@pytest.mark.parametrize("level", [0, 2])
@pytest.mark.parametrize("family", ["tobit", "poisson"])
@settings(max_examples=3)
@given(seeds, powers)
def test_separation_is_reported_alike_in_any_units(family, level, seed, power):
    data = simulated(seed)
    data.loc[data.g == level, ["normal", "positive"]] = 0.0
    messages = []
    for scale in (1.0, 10.0**power):
        with pytest.raises(ms.SeparationError) as caught:
            fit_in_units(family, data, scale)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("family", ["gaussian", "gamma", "poisson"])
def test_an_exact_fit_is_refused_in_any_units(family, scale):
    data = simulated().eval("normal = 1 + x / 5").eval("positive = exp(x / 5)")
    with pytest.raises(ms.MisspecError, match=r"fits .* exactly"):
        fit_in_units(family, data, scale)


def test_a_shift_of_the_response_is_not_an_exact_fit_however_many_rows():
    data = simulated(n=50_000).eval("y = normal / 1000")
    plain, shifted = (ms.fit("y ~ x", data.assign(y=data.y + shift), "gaussian") for shift in (0, 1e9))
    np.testing.assert_allclose(shifted.conf_int().loc["x"], plain.conf_int().loc["x"], rtol=1e-5)


@pytest.mark.parametrize("unit", [1.0, 1e6, 1e9, 1e21])
def test_small_flows_among_large_ones_are_not_separated(unit):
    rng = np.random.default_rng(0)
    pair = np.r_[np.repeat(np.arange(30), 8), 30 + np.arange(20)]
    size = np.r_[rng.normal(21, 1, 30), rng.normal(6, 3, 20)]
    flows = pd.DataFrame({"pair": pair, "x": rng.normal(size=260)})
    flows["y"] = np.exp(size[pair] + 0.3 * flows.x + 0.3 * rng.normal(size=260)) / unit
    slope = ms.fit("y ~ x + C(pair)", flows, "poisson").params["x"]
    assert slope == pytest.approx(0.33610198, rel=1e-7)  # from the conditional likelihood


@pytest.mark.parametrize("cov", ["jackknife", "sandwich", "hc3", ms.HAC(2)])
def test_a_tiny_base_level_has_the_errors_that_it_has_as_any_other_level(cov):
    data = simulated()
    data["y"] = data.positive * np.where(data.g == 0, 1e-9, 1)
    as_base = ms.fit("y ~ x + C(g)", data, "poisson", cov=cov)
    as_last = ms.fit("y ~ x + C(g)", data.assign(g=2 - data.g), "poisson", cov=cov)
    assert as_base.se["C(g)[T.2]"] == pytest.approx(as_last.se["C(g)[T.2]"], rel=1e-4)


def test_a_negbin_fits_huge_counts():
    fit = ms.fit("y ~ x", pd.read_csv(CASES / "r42_negbin_huge_counts.csv"), "negbin")
    assert fit.params["x"] == pytest.approx(0.6233461, rel=1e-5)  # R's glm.nb


@pytest.mark.parametrize("family", ["negbin", "zinb", "hurdle_negbin"])
def test_a_negbin_of_huge_counts_is_a_gamma(family):
    data = simulated()
    data["y"] = (1e12 * data.positive).round() * (data.event | (family == "negbin"))
    fit = ms.fit("y ~ x" if family == "negbin" else "y ~ x | 1", data, family)
    gamma = ms.fit("y ~ x", data[data.y > 0], "gamma")
    np.testing.assert_allclose(fit.params[["x", "log_alpha"]], gamma.params.iloc[1:] * [1, -1], rtol=1e-7)


def test_huge_counts_that_vary_too_little_are_on_the_poisson_boundary():
    data = simulated()
    mean = 1e12 * np.exp(0.3 * data.x)
    data["y"] = (mean + 0.5 * np.sqrt(mean) * data.u).round()
    fit = ms.fit("y ~ x", data, "negbin")
    fitted = np.exp(fit.params["Intercept"] + fit.params["x"] * data.x)
    assert fit.params["log_alpha"] == -np.inf
    assert fit.loglik == pytest.approx(stats.norm.logpdf(data.y, fitted, np.sqrt(fitted)).sum(), abs=1e-3)


def test_the_log_likelihoods_of_large_counts_are_those_of_scipy():
    data = simulated().eval("trials = 1e6")
    data["y"] = (1e5 * data.positive).round().clip(upper=1e6) * (data.index > 0)
    binomial, negbin = ms.fit("y ~ 1", data, "binomial", trials="trials"), ms.fit("y ~ 1", data, "negbin")
    size, mean = np.exp(-negbin.params["log_alpha"]), data.y.mean()
    theirs = [stats.binom(10**6, mean / 1e6), stats.nbinom(size, size / (size + mean)), stats.poisson(mean)]
    ours = [binomial.loglik, negbin.loglik, ms.fit("y ~ 1", data, "poisson").loglik]
    np.testing.assert_allclose(ours, [law.logpmf(data.y).sum() for law in theirs], rtol=1e-9)


@pytest.mark.parametrize("size", [1e3, 1e9])
def test_separation_is_found_under_many_trials_and_large_weights(size):
    data = simulated().assign(size=size)
    data["y"] = data.event | (data.g == 0)
    with pytest.raises(ms.SeparationError, match="predicts 27 of the rows"):
        ms.fit(FORMULA, data, "logit", freq_weights="size")
    data["y"] = np.where(data.g == 0, size, (size / (1 + data.positive)).round())
    with pytest.raises(ms.SeparationError, match="predicts 27 of the rows"):
        ms.fit(FORMULA, data, "binomial", trials="size")


def squares(p, row):
    return -row["factor"] * (row["y"] - jnp.exp(p["a"] + p["x"] * row["x"] + p["z"] * row["z"])) ** 2


@pytest.mark.parametrize(("factor", "scale"), [(1e-12, 1.0), (1e12, 1.0), (1.0, 1e-9), (1.0, 1e6)])
def test_a_likelihood_may_be_multiplied_by_a_constant_or_started_in_other_units(factor, scale):
    data, model = simulated(), ms.Likelihood(squares, {"a": 0.0, "x": 0.0, "z": 0.0})
    plain = ms.fit(model, data.assign(y=data.positive, factor=1.0))
    other = ms.fit(model, data.assign(y=data.positive * scale, factor=factor))
    np.testing.assert_allclose(invariants(other), invariants(plain), rtol=1e-4)


@pytest.mark.parametrize("factor", [1e-12, 1e12])
def test_several_starts_tell_maxima_apart_in_any_units(factor):
    def cauchy(p, row):
        return -row["factor"] * jnp.log1p((row["y"] - p["centre"]) ** 2)

    data = pd.DataFrame({"y": [-5.2, -5.0, -4.9, 4.8, 5.0, 5.1, 5.3], "factor": factor})
    fit = ms.fit(ms.Likelihood(cauchy, {"centre": -4.0}), data, starts=[{"centre": c} for c in (4, 6, -6)])
    assert list(fit.maxima.starts) == [2, 2]
    assert fit.params["centre"] == pytest.approx(5, abs=0.1)


def test_a_parameter_that_rounds_to_its_bound_gives_no_raw_error():
    def counts(p, row):
        chance = 0.5 + (0.5 - p["lapse"]) * jax_stats.norm.cdf((row["x"] - p["m"]) / p["s"])
        return jax_stats.binom.logpmf(row["k"], 40, chance)

    model = ms.Likelihood(counts, {"m": 0.0, "s": ms.positive(1.0), "lapse": ms.between(0, 0.06, start=0.02)})
    with pytest.raises(ms.EstimationError, match="m and s"):  # a step at the third x fits best
        ms.fit(model, {"x": np.linspace(-2.5, 2.5, 7), "k": [15, 21, 18, 33, 35, 39, 38]})
