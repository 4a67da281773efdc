"""A user's likelihood whose parameters vary between groups."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import misspec as ms

PARAMS = {"Intercept": 0.0, "x": 0.0}


def trials(seed=1, n_groups=30, spread=1.0):
    """Simulated, in groups of unequal size whose rows are shuffled."""
    rng = np.random.default_rng(seed)
    group = rng.permutation(np.repeat(np.arange(n_groups), rng.integers(6, 12, n_groups)))
    x, effects = rng.normal(size=len(group)), rng.normal(0, spread, (2, n_groups))[:, group]
    y = rng.random(len(group)) < special.expit(effects[0] + (1 + effects[1]) * x)
    labels = [f"s{each}" for each in group]
    return pd.DataFrame({"g": labels, "x": x, "y": 1.0 * y, "school": group // 2, "w": 1 + group % 3})


def terms(p, rows):
    log_odds = p["Intercept"] + p["x"] * rows["x"]
    return jnp.where(rows.present, rows["y"] * log_odds - jax.nn.softplus(log_odds), 0)


def total(p, rows):
    return terms(p, rows).sum()


def simulate(p, rows, rng):
    return {"y": 1.0 * (rng.random(rows["x"].shape) < special.expit(p["Intercept"] + p["x"] * rows["x"]))}


def logit(random=(), series=False, params=PARAMS):
    function = terms if series else total
    return ms.Likelihood(function, params, simulate, group="g", random=random, series=series)


DATA = trials()


@pytest.mark.parametrize("options", [{}, {"cluster": "school", "weights": "w"}])
def test_a_logit_written_by_the_user_is_the_built_in_one(options):
    own = ms.fit(logit(["Intercept"]), DATA, **options)
    theirs = ms.fit("y ~ x + (1 | g)", DATA, "logit", **options)
    assert own.names == theirs.names
    assert own.loglik == pytest.approx(theirs.loglik, abs=1e-4)
    for part in ("params", "se", "classical_se", "dfs"):
        assert_allclose(getattr(own, part), getattr(theirs, part), rtol=2e-3)
    assert_allclose(own.conf_int(), theirs.conf_int(), atol=0.02)
    effects = theirs.group_effects.table
    pd.testing.assert_frame_equal(own.group_effects.table[effects.columns], effects, atol=2e-3)
    assert_allclose(ms.bootstrap(own, 20).draws, ms.bootstrap(theirs, 20).draws, atol=2e-3)
    assert ms.influence(own).summary().body[0] == ms.influence(theirs).summary().body[0]


def test_bounded_parameters_vary_on_their_link():
    """Against a sum over a fine grid, with a missing value that the function skips."""

    def counts(p, rows):
        is_seen = ~jnp.isnan(rows["n"])
        n, rate = jnp.where(is_seen, rows["n"], 0), p["rate"] * p["share"] ** rows["late"]
        return jnp.sum(jax.scipy.stats.poisson.logpmf(n, rate), where=is_seen)

    rng, late = np.random.default_rng(0), np.tile([0, 1], (12, 3))
    rates, shares = np.exp(rng.normal(3, 0.5, (12, 1))), special.expit(rng.normal(0, 0.7, (12, 1)))
    n = 1.0 * rng.poisson(rates * shares**late)
    n[3, 2] = np.nan
    params = {"rate": ms.positive(), "share": ms.between(0, 1)}
    model = ms.Likelihood(counts, params, group="g", random=["share", "rate"], missing="keep")
    fit = ms.fit(model, {"g": np.repeat(np.arange(12), 6), "n": n.ravel(), "late": late.ravel()})
    assert "log(rate) and logit(share)" in str(fit)

    line = np.linspace(-6, 6, 161)
    u, v = (each.ravel() for each in np.meshgrid(line, line))
    prior = stats.norm.pdf(u) * stats.norm.pdf(v) * (line[1] - line[0]) ** 2
    seen, constant = ~np.isnan(n), np.nansum(special.gammaln(n + 1), axis=1, keepdims=True)

    def logliks(params):
        rate, share, first, second, cor = params
        odds = special.logit(share) + second * (cor * u + np.sqrt(1 - cor**2) * v)
        means = rate * np.exp(first * u) * special.expit(odds) ** late[0, :, None]
        return np.log(np.exp(np.nan_to_num(n) @ np.log(means) - seen @ means - constant) @ prior)

    centre, root = fit.params.to_numpy(), np.linalg.cholesky(fit.with_cov("hessian").vcov)
    up, down = (np.array([logliks(centre + step * each).sum() for each in root.T]) for step in (0.01, -0.01))
    middle = logliks(centre).sum()
    assert fit.loglik == pytest.approx(middle, abs=1e-4)
    assert_allclose((up - down) / 0.02, 0, atol=1e-3)
    assert_allclose((up + down - 2 * middle) / 1e-4, -1, atol=2e-3)
    own = fit.group_effects.table.loc["g:share"]
    assert_allclose(special.logit(own.value), special.logit(fit.params["share"]) + own.estimate)


def test_a_random_frequency_is_found_among_its_aliases():
    """Each group's posterior has many hills, and ten times the start fits the pooled rows better."""

    def waves(p, rows):
        return jax.scipy.stats.norm.logpdf(rows["y"], jnp.cos(p["speed"] * rows["t"]), p["noise"]).sum()

    rng, (g, t) = np.random.default_rng(0), np.mgrid[:40, 0:24:2]
    y = np.cos(rng.normal(0.6, 0.1, (40, 1)) * t) + rng.normal(0, 0.2, t.shape)
    model = ms.Likelihood(waves, {"speed": 0.6, "noise": ms.positive(0.2)}, group="g", random=["speed"])
    fit = ms.fit(model, {"g": g.ravel(), "t": t.ravel(), "y": y.ravel()})
    (speed, noise, sd), (u, step) = fit.params, np.linspace(-6, 6, 601, retstep=True)
    heights = stats.norm.logpdf(y[..., None], np.cos(t[..., None] * (speed + sd * u)), noise).sum(axis=1)
    exact = special.logsumexp(heights + stats.norm.logpdf(u), axis=1, b=step).sum()
    assert fit.loglik == pytest.approx(exact, abs=1e-4)
    assert speed == pytest.approx(0.6, abs=0.03)

    y = np.cos(rng.normal(0.6, 0.3, (40, 1)) * t) + rng.normal(0, 0.2, t.shape)  # either sign is now likely
    with pytest.raises(ms.ConvergenceError, match="far apart fit about equally well"):
        ms.fit(model, {"g": g.ravel(), "t": t.ravel(), "y": y.ravel()})


def test_a_variance_at_zero_and_a_shared_parameter_can_be_on_their_bounds():
    data = trials(seed=2, spread=0.0)
    fit = ms.fit(logit("Intercept", params={"Intercept": 0.0, "x": ms.between(0, 0.5)}), data)
    assert dict(fit.boundary) == {"x": 0.5, "sd(g:Intercept)": 0.0}
    assert fit.loglik == pytest.approx(ms.fit("y ~ 1", data, "logit", offset="x / 2").loglik)
    with pytest.raises(ms.EstimationError, match="take the parameter out of random"):
        ms.fit(logit("x", params={"Intercept": 0.0, "x": ms.between(0, 0.5)}), data)


@pytest.mark.parametrize("series", [False, True])
def test_the_same_function_without_random_is_on_the_boundary(series):
    mixed, plain = (ms.fit(logit(random, series), DATA) for random in ("Intercept", ()))
    formulas = [ms.fit(formula, DATA, "logit") for formula in ("y ~ x", "y ~ x + (1 | g)")]
    found, expected = ms.compare(plain, mixed, n_simulations=19), ms.compare(*formulas, n_simulations=19)
    assert (found.relation, found.preferred) == ("boundary", 1)
    assert_allclose(found.criteria, expected.criteria, rtol=1e-4)
    with pytest.raises(ms.InferenceError, match="cannot be put in those groups"):
        ms.rank([mixed, formulas[0]])


def test_padding_does_not_pass_for_a_row_in_a_comparison():
    repeat = DATA.index[DATA.g.duplicated() & DATA.y.eq(DATA.groupby("g").y.transform("first"))][0]
    model = ms.Likelihood(total, PARAMS, group="g", random="Intercept", response="y", discrete=True)
    with pytest.raises(ms.InferenceError, match="different values of y"):
        ms.compare(ms.fit(model, DATA), ms.fit(model, DATA, subset=DATA.index != repeat))


def test_simulated_groups_have_effects_of_their_own():
    fit = ms.fit(logit("Intercept"), DATA)
    assert_allclose(ms.bootstrap(fit, 40, method="model").se, fit.classical_se, rtol=0.35)
    assert "groups of g are independent" in ms.check(fit, n_simulations=19).null
    for procedure in (ms.residuals, ms.predict, ms.marginal_effects):
        with pytest.raises(ms.InferenceError, match="only the likelihood of whole groups"):
            procedure(fit)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"random": "b[1]"}, "Add group="),
        ({"group": "g", "random": ["ratee"]}, "no parameter 'ratee'.*rate"),
        ({"group": "g", "random": ["rate", "b"]}, "has 4 parameters, and at most 3"),
        ({"group": "g", "random": True}, "must list names"),
        ({"group": "g", "random": "rate", "numpy": True}, "Write the function in jax.numpy"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ms.MisspecError, match=message):
        ms.Likelihood(total, {"rate": 0.0, "b": np.zeros(3)}, **options)
