"""A user's likelihood against the built-in families, closed forms and its own invariances."""

import pickle
import subprocess
import sys

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import misspec as ms
from misspec.core.resampling import resampled
from misspec.estimation.estimate import estimate
from misspec.estimation.refit import refit
from misspec.estimation.replicates import simulated

N = 240


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(1)
    x = rng.normal(size=N)
    return pd.DataFrame(
        {
            "x": x,
            "y": rng.poisson(np.exp(0.5 + 0.4 * x) * rng.gamma(3, 1 / 3, N)),
            "g": rng.choice(["a", "b", "c"], N),
            "site": rng.integers(20, size=N),
            "w": rng.uniform(0.5, 2, N),
            "times": rng.integers(1, 4, N),
            "half": np.arange(N) % 2,
        }
    )


def poisson(y, eta):
    return y * eta - jnp.exp(eta) - jax.scipy.special.gammaln(y + 1)


def counts(p, row):
    return poisson(row["y"], p["a"] + p["b"] * row["x"])


def draw_counts(p, data, rng):
    return {"y": rng.poisson(np.exp(p["a"] + p["b"] * data["x"]))}


COUNTS = ms.Likelihood(counts, {"a": 0.0, "b": 0.0}, draw_counts)


def assert_same_fit(ours, theirs, rtol=1e-8):
    assert_allclose(ours.params, theirs.params, rtol=rtol)
    assert_allclose(ours.se, theirs.se, rtol=rtol)
    assert ours.loglik == pytest.approx(theirs.loglik, rel=1e-12)


@pytest.mark.parametrize("cov", ["jackknife", "sandwich", "hessian", "opg"])
@pytest.mark.parametrize(
    "options", [{}, {"cluster": "site"}, {"weights": "w"}, {"freq_weights": "times"}], ids=str
)
def test_it_equals_the_built_in_family(data, cov, options):
    theirs = ms.fit("y ~ x", data, "poisson", cov=cov, **options)
    assert_same_fit(ms.fit(COUNTS, data, cov=cov, **options), theirs)


def test_a_wide_model_that_is_summed_in_blocks_gives_the_same_fit():
    rng, n, k = np.random.default_rng(0), 5201, 20
    x = rng.normal(size=(n, k))
    data = {"x": x, "y": rng.poisson(np.exp(x.mean(axis=1))), "site": rng.integers(50, size=n)}
    data["w"] = rng.uniform(0.5, 2, n)
    wide = ms.Likelihood(lambda p, row: poisson(row["y"], row["x"] @ p["b"]), {"b": np.zeros(k)})
    fit = ms.fit(wide, data, cluster="site", weights="w")
    assert fit.estimate.model.hints.has_cheap_gradient
    assert fit.estimate.model.hints.block_rows < n / 2
    assert_same_fit(fit, ms.fit("y ~ 0 + x", data, "poisson", cluster="site", weights="w"), rtol=1e-10)


@pytest.mark.parametrize("kind", ["one", "resampled", "simulated"])
def test_every_term_equals_the_closed_form(data, kind):
    rng, size = np.random.default_rng(0), 1 if kind == "one" else 19
    ours, theirs = ms.fit(COUNTS, data).estimate, ms.fit("y ~ x", data, "poisson").estimate
    sample = {"resampled": resampled(ours.sample, rng, size), "simulated": simulated(ours, rng, size)}
    block = sample.get(kind, ours.sample).table
    theta = ours.theta + 0.1 * rng.normal(size=(size, 2))
    terms, weights = ours.model.evaluate(theta, block), block.multiplier

    x = np.stack([np.ones(N), data.x])
    mean, w = np.exp(theta @ x), np.ones((size, N)) if weights is None else weights
    matrices = np.broadcast_to([[[1.0, 0.3], [0.3, 2.0]]], (size, 1, 2, 2))
    traces = mean * np.einsum("jn,jl,ln->n", x, matrices[0, 0], x)
    assert_allclose(ours.loglik, theirs.loglik)
    assert_allclose(terms.scores, (block.column("y") - mean)[:, None] * x, atol=1e-12)
    assert_allclose(terms.hessian(weights), np.einsum("rn,jn,ln->rjl", w * mean, x, x))
    assert_allclose(terms.traces(matrices)[:, 0], traces)
    assert_allclose(terms.trace_gradient(matrices, weights)[:, 0], (w * traces) @ x.T)


def test_batched_refits_equal_single_ones(data):
    found = ms.fit(COUNTS, data).estimate
    batch = resampled(found.sample, np.random.default_rng(0), 19)
    refits = refit(found, batch, 19)
    assert refits.converged.all()
    for theta, times in zip(refits.theta[::6], batch.table.counts[::6], strict=True):
        single = ms.fit("y ~ x", data, "poisson", freq_weights=times)
        assert_allclose(theta, single.params, atol=1e-5)


def test_bootstrap_does_not_depend_on_threads(data):
    fit = ms.fit(COUNTS, data)
    with ms.threads(1):
        serial = ms.bootstrap(fit, n_resamples=200)
    assert_allclose(ms.bootstrap(fit, n_resamples=200).draws, serial.draws, rtol=1e-12)
    assert_allclose(serial.se, fit.se, rtol=0.2)


def test_groups_of_by_equal_separate_fits(data):
    stack = ms.fit(COUNTS, data, by="half")
    assert_same_fit(stack.fits["1"], ms.fit("y ~ x", data[data.half == 1], "poisson"))


def ex_gaussian(p, row):
    ratio, z = p["sigma"] / p["tau"], (row["rt"] - p["mu"]) / p["sigma"]
    return ratio**2 / 2 - z * ratio - jnp.log(p["tau"]) + norm.logcdf(z - ratio)


def response_times(unit, start_unit):
    rng = np.random.default_rng(2)
    rt = rng.normal(0.4, 0.05, 500) + rng.exponential(0.15, 500)
    params = {
        "mu": 0.5 * start_unit,
        "sigma": ms.positive(0.1 * start_unit),
        "tau": ms.positive(0.1 * start_unit),
    }
    return ms.fit(ms.Likelihood(ex_gaussian, params), {"rt": rt * unit})


@pytest.mark.parametrize(
    ("unit", "start_unit"),
    [(1e3, 1e3), (1e6, 1e6), (1e-9, 1e-9), (1e3, 1), (1e6, 1), (3600, 1), (1e-3, 1), (1 / 60, 1), (1, 1e6)],
)
def test_units_do_not_matter_even_if_the_start_is_in_others(unit, start_unit):
    seconds, other = response_times(1, 1), response_times(unit, start_unit)
    assert_allclose(other.params / unit, seconds.params, rtol=1e-8)
    assert_allclose(other.se / unit, seconds.se, rtol=1e-6)
    assert other.tic - 2 * 500 * np.log(unit) == pytest.approx(seconds.tic)


@pytest.mark.parametrize("unit", [1, 1e3, 1e6, 1e-3, 1e-6])
def test_a_start_of_zeros_and_ones_finds_the_fit_in_any_units(unit):
    rng = np.random.default_rng(2)
    rt = rng.normal(0.4, 0.05, 500) + rng.exponential(0.15, 500)
    model = ms.Likelihood(ex_gaussian, {"mu": 0.0, "sigma": ms.positive(), "tau": ms.positive()})
    assert_allclose(ms.fit(model, {"rt": rt * unit}).params / unit, response_times(1, 1).params, rtol=1e-8)


@pytest.mark.parametrize(("scale", "shift"), [(1e9, 0), (1e-9, 0), (1, 2000)])
def test_a_covariate_may_be_rescaled_or_shifted(data, scale, shift):
    plain, moved = ms.fit(COUNTS, data), ms.fit(COUNTS, data.assign(x=data.x * scale + shift))
    assert moved.params["b"] * scale == pytest.approx(plain.params["b"], rel=1e-7)
    assert moved.se["b"] * scale == pytest.approx(plain.se["b"], rel=1e-6)


def normal(p, row):
    return norm.logpdf(row["x"], p["mu"], p["sigma"])


@pytest.mark.parametrize(
    "mu", [0.0, ms.between(-3, 5), ms.between(-np.inf, 4, start=1), ms.between(-4, np.inf, start=1)]
)
def test_bounds_that_do_not_bind_change_nothing(data, mu):
    fit = ms.fit(ms.Likelihood(normal, {"mu": mu, "sigma": ms.positive()}), data, cov="hessian")
    sigma = data.x.std(ddof=0)
    assert_allclose(fit.params, [data.x.mean(), sigma], rtol=1e-9)
    assert_allclose(fit.se, sigma / np.sqrt([N, 2 * N]), rtol=1e-9)


@pytest.mark.parametrize(
    ("mu", "limit"), [(ms.between(0.5, 3), 0.5), (ms.between(-3, -0.5), -0.5), (ms.positive(), 0.0)]
)
def test_a_boundary_estimate_gives_the_reduced_model(data, mu, limit):
    x = data.x - data.x.mean() - 0.01
    fit = ms.fit(ms.Likelihood(normal, {"mu": mu, "sigma": ms.positive()}), {"x": x}, cov="hessian")
    sigma = np.sqrt(np.mean((x - limit) ** 2))
    assert fit.boundary == {"mu": limit}
    assert fit.params.to_dict() == pytest.approx({"mu": limit, "sigma": sigma}, rel=1e-7)
    assert fit.se["sigma"] == pytest.approx(sigma / np.sqrt(2 * N), rel=1e-7)
    assert f"boundary, at mu = {limit:g}" in str(fit)


def random_intercept(p, rows):
    residual, n = rows["y"] - p["mu"], rows.present.sum()
    within, total = p["sigma"] ** 2, p["sigma"] ** 2 + n * p["tau"] ** 2
    square = jnp.sum(residual**2, where=rows.present)
    shared = p["tau"] ** 2 / total * jnp.sum(residual, where=rows.present) ** 2
    return -0.5 * (n * jnp.log(2 * np.pi * within) + jnp.log(total / within) + (square - shared) / within)


MIXED = ms.Likelihood(
    random_intercept, {"mu": 0.0, "sigma": ms.positive(), "tau": ms.positive()}, group="site"
)


def test_unequal_groups_with_gaps_match_a_mixed_model(data):
    from statsmodels.api import MixedLM

    data = data.assign(y=(data.x + np.sin(data.site)).mask(data.index % 17 == 0))
    fit = ms.fit(MIXED, data)
    theirs = MixedLM.from_formula("y ~ 1", data.dropna(), groups="site").fit(reml=False, gtol=1e-10)
    assert fit.loglik == pytest.approx(theirs.llf, rel=1e-9)
    assert_allclose(
        fit.params, [theirs.params.iloc[0], theirs.scale**0.5, theirs.cov_re.iloc[0, 0] ** 0.5], rtol=1e-4
    )
    assert "20 groups of site" in str(fit)
    assert "Dropped 15 rows" in str(fit)


def test_a_variance_component_of_zero_is_a_boundary(data):
    flat = data.assign(y=data.x - data.groupby("site").x.transform("mean") + 1)
    fit = ms.fit(MIXED, flat)
    assert fit.boundary == {"tau": 0.0}
    assert_allclose(fit.params, [1, flat.y.std(ddof=0), 0], rtol=1e-7)


def grouped_counts(p, rows):
    return jnp.sum(poisson(rows["y"], p["a"] + p["b"] * rows["x"]), where=rows.present)


@pytest.mark.parametrize("options", [{}, {"weights": "site_weight"}, {"cluster": "region"}], ids=str)
def test_summing_a_group_equals_clustering_by_it(data, options):
    data = data.assign(site_weight=1 + data.site % 3, region=data.site % 10)
    fit = ms.fit(
        ms.Likelihood(grouped_counts, {"a": 0.0, "b": 0.0}, group="site"), data, cov="sandwich", **options
    )
    theirs = ms.fit("y ~ x", data, "poisson", cov="sandwich", **{"cluster": "site"} | options)
    assert_allclose(fit.params, theirs.params)
    assert_allclose(fit.vcov * (1 if "cluster" in options else 20 / 19), theirs.vcov)
    assert fit.loglik == pytest.approx(theirs.loglik)


def test_a_dropped_row_leaves_a_gap_in_its_group():
    table = {"id": [7, 8, 7, 8, 7, 9, 9, 9], "y": [1.0, 2.0, np.nan, 4.0, 5.0, 1.0, 0.0, 3.0]}
    model = ms.Likelihood(
        lambda p, rows: -jnp.sum((rows["y"] - p["mu"]) ** 2, where=rows.present), {"mu": 0.0}, group="id"
    )
    columns = ms.fit(model, table).estimate.sample.table.columns
    seen = np.where(columns["(present)"], columns["y"], np.nan)
    assert_allclose(seen, [[1, np.nan, 5], [2, 4, np.nan], [1, 0, 3]])


def vector_mean(p, row):
    return norm.logpdf(row["v"], p["mu"]).sum()


def test_an_observation_may_be_an_array_in_any_container():
    import polars as pl
    import pyarrow as pa

    values = np.random.default_rng(0).normal(size=(50, 2, 3))
    fit = ms.fit(ms.Likelihood(vector_mean, {"mu": np.zeros((2, 3))}), {"v": values}, cov="sandwich")
    assert fit.names[:4] == ("mu[0,0]", "mu[0,1]", "mu[0,2]", "mu[1,0]")
    assert_allclose(fit.vcov, np.cov(values.reshape(50, 6).T, ddof=0) / 50)

    lists = {"v": values[:, 0].tolist()}
    model = ms.Likelihood(vector_mean, {"mu": pd.Series(0.0, ["r", "g", "b"])})
    for table in (lists, pd.DataFrame(lists), pl.DataFrame(lists), pa.table(lists)):
        params = ms.fit(model, table).params
        assert params.to_dict() == pytest.approx(
            dict(zip(["mu[r]", "mu[g]", "mu[b]"], values[:, 0].mean(0), strict=True))
        )


def test_several_columns_are_read_as_one_array(data):
    model = ms.Likelihood(lambda p, row: poisson(row["y"], row[["x", "w"]] @ p["b"]), {"b": np.zeros(2)})
    assert_same_fit(ms.fit(model, data), ms.fit("y ~ 0 + x + w", data, "poisson"))


@pytest.mark.parametrize(
    "level",
    [
        lambda p, row: p["b"][row["g"].code],
        lambda p, row: p["b"][row["number"] - 1],
        lambda p, row: jnp.where(
            row["g"] == "a", p["b"][0], jnp.where(row["g"] != "c", p["b"][1], p["b"][2])
        ),
    ],
    ids=["code", "whole number", "comparison"],
)
def test_labels_and_whole_numbers_choose_a_parameter(data, level):
    data = data.assign(number=data.g.map({"a": 1.0, "b": 2.0, "c": 3.0}))
    model = ms.Likelihood(lambda p, row: poisson(row["y"], level(p, row)), {"b": np.zeros(3)})
    fit = ms.fit(model, data)
    assert_same_fit(fit, ms.fit("y ~ 0 + g", data, "poisson"))
    assert fit.estimate.sample.table.columns["y"].dtype == float


def test_two_columns_of_labels_are_compared_by_level(data):
    data = data.assign(h=np.where(data.half, "c", "b"))
    model = ms.Likelihood(lambda p, row: poisson(row["y"], p["b"] * (row["g"] == row["h"])), {"b": 0.0})
    fit = ms.fit(model, data)
    assert fit.params["b"] == pytest.approx(np.log(data.y[data.g == data.h].mean()))
    assert "The codes of h count from 0 in the order b and c." in fit.notes


@pytest.mark.parametrize("combine", [lambda a, b: a + b, lambda a, b: 2 * (a & b) + (a ^ b)])
def test_booleans_add_as_numbers_and_combine_as_logic(data, combine):
    data = data.assign(u=data.x > 0, v=data.w > 1, sum=1 * (data.x > 0) + (data.w > 1))
    model = ms.Likelihood(lambda p, row: poisson(row["y"], p["b"] * combine(row["u"], row["v"])), {"b": 0.0})
    assert_same_fit(ms.fit(model, data), ms.fit("y ~ 0 + sum", data, "poisson"))


def test_get_and_in_see_the_table(data):
    def optional(p, row):
        return poisson(row["y"], p["a"] + p["b"] * row.get("x", 0) + row.get("offset", 0) + ("z" in row))

    assert_same_fit(ms.fit(ms.Likelihood(optional, {"a": 0.0, "b": 0.0}), data), ms.fit(COUNTS, data))


def test_a_file_and_missing_values(data, tmp_path):
    holed = data.assign(x=data.x.mask(data.index < 5), unused=np.nan)
    holed.to_csv(tmp_path / "counts.csv", index=False)
    fit = ms.fit(COUNTS, tmp_path / "counts.csv", cluster="site")
    assert_same_fit(fit, ms.fit("y ~ x", data[5:], "poisson", cluster="site"))


def test_a_changed_global_reaches_new_fits_and_not_old_ones(data):
    shift = np.zeros(2)
    model = ms.Likelihood(lambda p, row: poisson(row["y"], p["a"] + jnp.sum(shift)), {"a": 0.0})
    before = ms.fit(model, data)
    shift += 0.5
    assert ms.fit(model, data).params["a"] == pytest.approx(before.params["a"] - 1)
    draws = ms.bootstrap(before, n_resamples=50).draws
    assert np.mean(draws) == pytest.approx(before.params["a"], abs=0.05)


def test_a_changed_rule_for_derivatives_is_not_served_from_the_cache(data):
    def fit_with(slope):
        same = jax.custom_jvp(lambda x: x)
        same.defjvp(lambda at, along: (same(*at), slope * along[0]))
        model = ms.Likelihood(lambda p, row: -0.5 * (row["x"] - same(p["mu"])) ** 2, {"mu": 0.0})
        return ms.fit(model, data).classical_se["mu"]

    assert fit_with(1.0) / fit_with(1.1) == pytest.approx(1.1, rel=1e-6)


def test_there_is_no_advice_for_an_unknown_problem(data):
    model = ms.fit(COUNTS, data).estimate.model
    assert model.hints.advice.get("no maximum", "") == ""
    assert "start values" in model.hints.advice.get("convergence", "")


def test_a_fit_survives_pickling(data):
    found = pickle.loads(cloudpickle.dumps(ms.fit(COUNTS, data).estimate))
    assert_allclose(estimate(found.model, found.sample).theta, found.theta)


def test_a_simulator_may_overwrite_its_data_and_return_labels_or_several_columns(data):
    def loglik(p, row):
        return norm.logpdf(row[["x", "w"]], p["mu"] * (row["g"] == "a")).sum()

    def simulate(p, data, rng):
        x = data["x"]
        x += rng.normal(size=len(x))
        return {("x", "w"): np.column_stack([x, -x]), "g": np.where(x > 0, "c", "a")}

    found = ms.fit(ms.Likelihood(loglik, {"mu": 0.0}, simulate), data).estimate
    draws = simulated(found, np.random.default_rng(0), 2).table.draws
    noise = draws["x"] - data.x.to_numpy()
    assert_allclose(np.cov(noise), np.eye(2), atol=0.25)
    assert_allclose(draws["w"], -draws["x"])
    assert (draws["g"] == 2 * (draws["x"] > 0)).all()
    assert_allclose(found.sample.table.columns["x"], data.x)


def test_arithmetic_is_float64_in_every_thread():
    x = 1 + 1e-9 * np.random.default_rng(0).normal(size=20_000)
    model = ms.Likelihood(lambda p, row: -(((row["x"] - p["mu"]) / 1e-9) ** 2) * row["one"], {"mu": 1.0})
    with ms.threads(2):
        fit = ms.fit(model, {"x": x, "one": np.ones(len(x), np.float32)})
    assert fit.params["mu"] - 1 == pytest.approx(np.mean(x - 1), rel=1e-3)
    assert fit.se["mu"] == pytest.approx(x.std() / np.sqrt(len(x)), rel=1e-3)


def test_global_state_is_left_alone():
    script = """
import os, sys, warnings
import numpy as np, scipy.special, pandas, threadpoolctl
import misspec as ms
model = ms.Likelihood(lambda p, row: -((row["x"] - p["mu"]) ** 2), {"mu": 0.0})
ms.fit
assert "jax" not in sys.modules
import jax, jax.numpy as jnp
def state():
    blas = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
    return dict(jax.config.values), np.geterr(), list(warnings.filters), dict(os.environ), blas
before = state()
ms.fit(model, {"x": np.arange(20_000.0)})
assert state() == before
assert jnp.ones(1).dtype == np.float32
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("sign", [1, -1], ids=["log scale", "log precision"])
@pytest.mark.parametrize("units", [1e-9, 1e5, 1e9, 1e15])
def test_a_log_scale_may_start_in_other_units(data, units, sign):
    def loglik(p, row):
        return jax.scipy.stats.logistic.logpdf(row["x"], p["a"] + p["b"] * row["w"], jnp.exp(sign * p["s"]))

    model = ms.Likelihood(loglik, {"a": 0.0, "b": 0.0, "s": 0.0})
    scaled = ms.fit(model, data.assign(x=data.x * units))
    assert scaled.params["b"] == pytest.approx(units * ms.fit(model, data).params["b"])
