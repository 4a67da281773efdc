"""Intervals of dispersions and of bounded parameters, and joint tests in small samples."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from conftest import HERE, public_data
from jax.scipy.stats import norm

import misspec as ms


def panel(seed, groups=40, size=4):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(groups), size)
    x, z = rng.normal(size=(2, len(g)))
    return pd.DataFrame(
        {"g": g, "x": x, "z": z, "y": x + rng.normal(size=groups)[g] + rng.normal(size=len(g))}
    )


@pytest.mark.parametrize("size", [2, 4, 10])
def test_the_interval_of_sigma_is_centred_on_n_less_k(size):
    data = panel(1, size=size)
    fit = ms.fit("y ~ x + C(g)", data, "gaussian", cluster="g")
    ols = smf.ols("y ~ x + C(g)", data).fit()
    assert fit.params.log_sigma == pytest.approx(np.log(ols.ssr / len(data)) / 2)
    assert fit.conf_int().loc["log_sigma"].mean() == pytest.approx(np.log(ols.scale) / 2, abs=0.003)
    assert fit.conf_int().loc["x"].mean() == pytest.approx(fit.params.x)
    assert "centred on an adjusted estimate for log_sigma" in " ".join(fit.notes)
    plain = fit.with_cov("sandwich")
    assert plain.conf_int().loc["log_sigma"].mean() == pytest.approx(plain.params.log_sigma)


def test_a_persistent_series_loses_more_of_its_spread_to_its_coefficients():
    data = panel(1).assign(y=lambda d: d.z.cumsum())
    series, rows = (ms.fit("y ~ g", data, "gaussian", cov=cov) for cov in (ms.HAC(), "jackknife"))
    assert series.biases[-1] < 5 * rows.biases[-1] < 0


def test_the_bootstraps_t_interval_is_centred_as_the_fits_is():
    fit = ms.fit("y ~ x + z", panel(2, 10, 6), "gaussian")
    boot = ms.bootstrap(fit, 50)
    ends = boot.conf_int(method="t")
    np.testing.assert_allclose(ends.mean(axis=1), fit.conf_int().mean(axis=1))
    np.testing.assert_allclose(boot.of("exp(x)").conf_int(method="t").iloc[0], np.exp(ends.loc["x"]))


@pytest.mark.parametrize("family", ["gaussian", "gamma", "negbin", "weibull"])
def test_a_dispersion_has_one_interval_and_test_by_every_route(family):
    data = panel(2, 10, 6).assign(y=lambda d: np.ceil(np.exp(2 + d.y)))
    fit = ms.fit("y ~ x + z", data, family)
    name, ends = fit.names[-1], fit.conf_int().iloc[-1]
    assert abs(ends.mean() - fit.params[name]) > 0.02
    np.testing.assert_allclose(ms.delta(fit, name).conf_int().iloc[0], ends)
    np.testing.assert_allclose(ms.delta(fit, f"exp({name})").conf_int().iloc[0], np.exp(ends), rtol=1e-6)
    assert ms.wald(fit, f"{name} = {ends.upper}").pvalue == pytest.approx(0.05)
    assert ms.wald(fit, f"{name} = 0").pvalue == pytest.approx(fit.pvalues[name])
    assert ms.delta(fit, name).pvalues.iloc[0] == pytest.approx(fit.pvalues[name])


def test_a_positive_sigma_of_your_own_gets_the_interval_of_log_sigma():
    data = panel(3, 10, 6)
    own = ms.Likelihood(
        lambda p, row: norm.logpdf(row["y"], p["a"] + p["b"] * row["x"] + p["c"] * row["z"], p["sigma"]),
        {"a": 0.0, "b": 0.0, "c": 0.0, "sigma": ms.positive(1.0)},
    )
    built_in = ms.fit("y ~ x + z", data, "gaussian").conf_int().loc["log_sigma"]
    np.testing.assert_allclose(ms.fit(own, data).conf_int().loc["sigma"], np.exp(built_in), rtol=0.02)


RATE = ms.Likelihood(
    lambda p, row: jnp.log(jnp.where(row["y"] > 0, p["rate"], 1 - p["rate"])), {"rate": ms.between(0, 1, 0.5)}
)


@pytest.mark.parametrize("events", [1, 3, 10, 17, 19])
@pytest.mark.parametrize("cov", ["jackknife", "hessian"])
def test_an_interval_stays_inside_the_bounds(events, cov):
    fit = ms.fit(RATE, {"y": (np.arange(20) < events) * 1.0}, cov=cov)
    lower, upper = fit.conf_int().iloc[0]
    assert 0 <= lower < events / 20 < upper <= 1
    assert upper - lower < 0.6
    assert (lower > 0) == (fit.pvalues.rate < 0.05)
    np.testing.assert_allclose(
        ms.delta(fit, "1 - rate").conf_int().iloc[0], [1 - upper, 1 - lower], atol=1e-12
    )


def test_an_interval_that_ends_at_a_bound_has_an_endless_log():
    fit = ms.fit(RATE, {"y": (np.arange(20) < 19) * 1.0})
    assert ms.delta(fit, "log(rate / (1 - rate))").conf_int().upper.iloc[0] == np.inf


def test_the_bootstraps_t_interval_stays_inside_the_bounds():
    boot = ms.bootstrap(ms.fit(RATE, {"y": (np.arange(20) < 7) * 1.0}), 50)
    assert boot.conf_int(0.9999, method="t").lower.rate == 0


def test_away_from_its_bounds_a_rate_has_the_interval_of_its_logit():
    data = {"y": (np.arange(60) < 15) * 1.0}
    logit = ms.fit("y ~ 1", data, "logit", cov="hessian").conf_int()
    np.testing.assert_allclose(ms.fit(RATE, data, cov="hessian").conf_int(), 1 / (1 + np.exp(-logit)))


def test_a_joint_test_in_a_small_logit_follows_the_likelihood_ratio():
    data = panel(4, 10, 5).assign(y=lambda d: 1 * (d.y > 0))
    fit, peer = ms.fit("y ~ x + z", data, "logit"), smf.logit("y ~ x + z", data).fit(disp=False)
    test = ms.wald(fit, "x = z = 0")
    jackknife, sandwich = (each.vcov.iloc[1:, 1:] for each in (fit, fit.with_cov("sandwich")))
    unbiased = 2 / (1 + np.trace(np.linalg.solve(jackknife, sandwich)) / 2)
    curvature = peer.llr / peer.wald_test("x = 0, z = 0", scalar=True).statistic
    hotelling = test.df_denominator / (test.df_denominator + 1) / 2
    assert test.chi2 == pytest.approx(fit.params[1:] @ np.linalg.solve(jackknife, fit.params[1:]))
    design_effects = np.linalg.eigvals(np.linalg.solve(peer.cov_params().iloc[1:, 1:], sandwich)).real
    trust = design_effects.min() / design_effects.max()
    assert test.statistic == pytest.approx(test.chi2 * (unbiased * curvature) ** trust * hotelling, rel=1e-5)
    assert unbiased * curvature > 1.3


def q_learning(p, row):
    def trial(values, event):
        choice, reward = event
        chance = jax.nn.log_softmax(p["beta"] * values)[choice]
        return values.at[choice].add(p["rate"] * (reward - values[choice])), chance

    return jax.lax.scan(trial, jnp.full(2, 0.5), (row["choice"].astype(int), row["reward"]))[1].sum()


LEARNING = ms.Likelihood(q_learning, {"rate": ms.between(0, 1, 0.3), "beta": ms.positive(2.0)})


def learner(seed, rate=0.5, beta=2.5, blocks=12, trials=12):
    rng = np.random.default_rng(seed)
    values, choices, rewards = np.full((2, blocks), 0.5), [], []
    for _ in range(trials):
        choices.append(1 * (rng.logistic(size=blocks) < beta * (values[1] - values[0])))
        rewards.append(1.0 * (rng.random(blocks) < 0.3 + 0.4 * choices[-1]))
        chosen = choices[-1], np.arange(blocks)
        values[chosen] += rate * (rewards[-1] - values[chosen])
    return {"choice": np.transpose(choices), "reward": np.transpose(rewards)}


def test_a_learning_rate_from_few_blocks_has_the_error_of_real_refits():
    for seed in (0, 2):  # seed 1 has a block without which there is no estimate to compare with
        fit = ms.fit(LEARNING, data := learner(seed))
        without = [ms.fit(LEARNING, data, freq_weights=kept, cov="hessian").params for kept in 1 - np.eye(12)]
        np.testing.assert_allclose(fit.se, np.linalg.norm(without - fit.values, axis=0), rtol=0.06)
        assert fit.dfs.min() > 2.5


def test_a_few_rows_of_trials_are_told_how_to_enter_them():
    data = {"x": np.arange(7), "y": [1, 3, 8, 9, 14, 19, 19], "n": [20] * 7}
    assert "freq_weights" in " ".join(ms.fit("y ~ x", data, "binomial", trials="n").notes)


def test_a_rate_that_vanishes_while_its_gain_grows_has_no_estimate():
    with pytest.raises(ms.EstimationError, match="rate falls and beta rises"):
        ms.fit(LEARNING, learner(1), freq_weights=1 - np.eye(12)[9])


@pytest.mark.parametrize("family", ["logit", "poisson", "gaussian"])
def test_a_few_events_leave_one_degree_of_freedom_less_than_their_number(family):
    data = panel(5, 2000).assign(y=lambda d: 1 * d.index.isin([10, 11, 3000, 5001, 7002]))
    assert ms.fit("y ~ x", data, family).dfs.x == pytest.approx(4, abs=0.02)
    assert ms.fit("y ~ x", data, family, cluster="g").dfs.x == pytest.approx(3, abs=0.05)
    assert ms.fit("y ~ x", data.assign(y=1 * (data.z > 2)), family).dfs.x > 7000


@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        ("I(100 - 7 * y) ~ x", "gaussian", {}),
        ("I(n - y) ~ x", "binomial", {"trials": "n"}),
        ("I(5 + y * n) ~ x", "tobit", {"left": 5}),
        ("exp(z) ~ x", "weibull", {"event": "y"}),
        ("y ~ x", "logit", {"strata": "n"}),
    ],
)
def test_rare_events_count_however_they_are_recorded(formula, family, options):
    data = panel(5, 400).assign(y=lambda d: 1 * (d.index % 399 == 0), n=lambda d: 2 + d.index % 3)
    assert ms.fit(formula, data, family, **options).covariance.df.most == pytest.approx(4.05, abs=0.01)


@pytest.mark.parametrize("seed", [32, 49])
def test_a_dispersion_with_no_adjusted_maximum_keeps_an_interval_near_its_estimate(seed):
    simulate = runpy.run_path(str(HERE.parent / "studies" / "designs.py"))["simulate"]
    formula, data, options = simulate("hurdle_negbin", np.random.default_rng(seed), 50, "spread")
    fit = ms.fit(formula, data, **options)
    lower, upper = fit.conf_int().loc["log_alpha"]
    assert lower < fit.params.log_alpha < upper


@pytest.mark.parametrize(
    ("table", "formula", "draw"),
    [
        (("pscl", "bioChemists"), "art ~ ment + phd", {"n": 35, "random_state": 5}),
        (("AER", "NMES1988"), "visits ~ chronic + school", {"n": 50, "replace": True, "random_state": 1006}),
    ],
)
def test_a_barely_identified_part_does_not_carry_a_dispersions_interval_away(table, formula, draw):
    """These samples show almost no excess zeros. The whole table's estimate stands for the truth."""
    people = public_data(*table)
    whole, fit = (ms.fit(formula, rows, "zinb") for rows in (people, people.sample(**draw)))
    lower, upper = fit.conf_int().loc["log_alpha"]
    assert lower < fit.params.log_alpha < upper
    assert lower < whole.params.log_alpha < upper
