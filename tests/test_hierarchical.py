"""Random effects: reference values, identities, and every procedure. Data are simulated unless named."""

import functools
import json
import pickle
import runpy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from command_line import misspec
from conftest import HERE, SIBLINGS, public_data, reference
from scipy import integrate, special, stats
from test_streaming import divided, saved

import misspec as ms
from misspec.formula.random_terms import split_random_terms
from misspec.models.families import FAMILIES

simulate = runpy.run_path(str(HERE.parent / "studies" / "designs.py"))["simulate"]
close = functools.partial(np.testing.assert_allclose, equal_nan=False)

MODELS = {
    "nested": ("gaussian", "y ~ x + w + (1 + x | g) + (1 | g:h)"),
    "logit": ("logit", "hit ~ x + w + (1 | g)"),
    "poisson": ("poisson", "count ~ x + w + (1 + x || g)"),
}
each_model = pytest.mark.parametrize("name", MODELS)


@functools.cache
def table(n_groups=60, seed=1):
    """Groups of unequal size, whose rows are scattered through the table."""
    rng = np.random.default_rng(seed)
    g = rng.permutation(np.repeat(np.arange(n_groups), rng.integers(4, 13, n_groups)))
    h, (x, w, noise) = rng.integers(3, size=len(g)), rng.standard_normal((3, len(g)))
    eta = 0.3 + 0.5 * x + rng.normal(0, 0.9, n_groups)[g] + rng.normal(0, 0.5, n_groups)[g] * x
    return pd.DataFrame({
        "y": eta + rng.normal(0, 0.7, (n_groups, 3))[g, h] + noise,
        "hit": rng.random(len(g)) < special.expit(1.5 * eta),
        "count": rng.poisson(np.exp(eta)),
        **{"x": x, "w": w, "g": g, "h": h, "pair": g // 2, "weight": 1.0 + g % 3, "noise": noise},
    })  # fmt: skip


def fitted(name, data=None, without="", **options):
    family, formula = MODELS[name]
    return ms.fit(formula.replace(without, ""), table() if data is None else data, family, **options)


@pytest.mark.parametrize("case", reference("mixed"), ids=lambda case: f"{case['item']}-{case['family']}")
def test_reference_values(case):
    data = public_data(case["package"], case["item"])
    fit = ms.fit(case["formula"], data, case["family"], **case["options"])
    assert fit.loglik == pytest.approx(case["loglik"], abs=1e-4)
    assert fit.nobs == case.get("n_groups", fit.nobs)
    close(fit.params[list(case["params"])], list(case["params"].values()), rtol=1e-3)
    for cov, errors in case.get("se", {}).items():
        close(fit.with_cov(cov).se[list(errors)], list(errors.values()), rtol=1e-3)


def assert_derivatives_match_differences(fit, rtol):
    model, block = fit.estimate.model, fit.estimate.sample.table.take(slice(8))
    steps = 1e-4 * np.diag(fit.estimate.hessian) ** -0.5
    theta = fit.estimate.theta + 300 * steps
    terms = model.evaluate(theta[None], block)
    up, down = (model.evaluate(theta + sign * np.diag(steps), block) for sign in (1, -1))
    scores, hessian = terms.scores[0] * steps[:, None], terms.hessian()[0] * np.outer(steps, steps)
    close((up.loglik - down.loglik) / 2, scores, atol=rtol * np.abs(scores).max())
    close((down.gradient() - up.gradient()) * steps / 2, hessian, atol=rtol * np.abs(hessian).max())


@pytest.mark.parametrize("family", [f for f in FAMILIES if f not in ("multinomial", *SIBLINGS)])
def test_every_family_takes_random_effects(family):
    formula, data, options = simulate(family, np.random.default_rng(3), 320, clusters=40)
    del options["cluster"]
    fit = ms.fit(formula.replace("x3", "x3 + (1 | id)"), data, **options)
    assert fit.nobs == 40
    assert fit.loglik > ms.fit(formula, data, **options).loglik
    assert_derivatives_match_differences(fit, 1e-3)
    step = 1e-4
    up, down = (fit.predict(data | {"x1": data["x1"] + h})["estimate"].mean() for h in (step, -step))
    close(ms.marginal_effects(fit, "x1").params, np.ravel(up - down) / (2 * step), rtol=1e-4)
    assert abs(ms.residuals(fit).values.std() - 1) < 0.15


@pytest.mark.parametrize("random", ["(x + w | g)", "(x | g/h)"])
def test_derivatives_in_closed_form(random):
    assert_derivatives_match_differences(ms.fit(f"y ~ x + {random}", table(), "gaussian"), 1e-6)


def test_nested_levels_give_the_multivariate_normal_law():
    data = table()
    fit = ms.fit("y ~ x + (1 | pair) + (1 + x | g) + (1 | g:h)", data, "gaussian")
    p, x = fit.params, data.x.to_numpy()
    sds, cor = p[["sd(g:Intercept)", "sd(g:x)"]].to_numpy(), p["cor(g:Intercept,x)"]
    z, spread = np.column_stack([np.ones(len(x)), x]), np.outer(sds, sds) * [[1, cor], [cor, 1]]
    same = {name: np.equal.outer(*[data[name].to_numpy()] * 2) for name in ("pair", "g", "h")}
    noise = np.exp(2 * p["log_sigma"]) * np.eye(len(x))
    shared = same["pair"] * p["sd(pair:Intercept)"] ** 2
    shared += same["g"] * (z @ spread @ z.T + same["h"] * p["sd(g:h:Intercept)"] ** 2)
    residuals = data.y.to_numpy() - p["Intercept"] - p["x"] * x
    close(fit.loglik, stats.multivariate_normal.logpdf(residuals, cov=shared + noise), rtol=1e-10)

    solved = np.linalg.solve(shared + noise, residuals)
    slopes = pd.Series(z @ spread[1] * solved).groupby(data.g).sum()
    close(fit.group_effects.table.estimate["g:x"], slopes, atol=1e-9)
    own = fit.predict(conditional=True)
    close(own.estimate, data.y - noise @ solved, atol=1e-9)
    given_parameters = np.sqrt(np.diag(shared - shared @ np.linalg.solve(shared + noise, shared)))
    assert (given_parameters < own.se).all()
    assert (own.se < 1.3 * given_parameters).all()
    close(fit.predict(data.iloc[::-7], conditional=True), own.iloc[::-7])

    # An average over known groups, new ones within known ones, and a wholly new one.
    new = pd.DataFrame(
        {"pair": [0, 0, 0, 0, 77, 77], "g": [0, 0, 1, 98, 99, 99], "h": [0, 5, 0, 0, 0, 1], "x": 0}
    )
    ids = pd.concat([new, data])
    pair, g, h = (np.equal.outer(new[name].to_numpy(), ids[name].to_numpy()) for name in ("pair", "g", "h"))
    inner = spread[0, 0] + spread[0, 1] * ids.x.to_numpy() + h * p["sd(g:h:Intercept)"] ** 2
    prior, cross = np.split((pair * p["sd(pair:Intercept)"] ** 2 + g * inner).mean(axis=0), [len(new)])
    average = fit.predict(new, conditional=True, average=True).iloc[0]
    close(average.estimate, p["Intercept"] + cross @ solved)
    assert 1 < average.se / np.sqrt(prior.mean() - cross @ np.linalg.solve(shared + noise, cross)) < 1.05
    assert_derivatives_match_differences(fit, 1e-6)


def test_quadrature_agrees_with_the_closed_form():
    closed = ms.fit("y ~ x + (x | g)", table(), "gaussian")
    integrated = ms.fit("y ~ x + (x | g)", table(), "gaussian", dispersion="1")
    close(integrated.params, closed.params, rtol=1e-7)
    close(integrated.se, closed.se, rtol=1e-6)
    close(integrated.group_effects.table, closed.group_effects.table, atol=1e-6)
    for is_own in False, True:
        close(*(fit.predict(table()[:9], conditional=is_own) for fit in (integrated, closed)), atol=1e-4)


def test_predictions_average_over_the_effects():
    fit = ms.fit("count ~ x + (x | g)", table(), "poisson")

    def mean(p, x):
        sd, slope, cor = p["sd(g:Intercept)"], p["sd(g:x)"] * x, p["cor(g:Intercept,x)"]
        return np.exp(p["Intercept"] + p["x"] * x + (sd**2 + 2 * cor * sd * slope + slope**2) / 2)

    found = fit.predict({"x": [1.5]}).iloc[0]
    gradient = [(mean(fit.params + h, 1.5) - mean(fit.params - h, 1.5)) / 2e-6 for h in 1e-6 * np.eye(5)]
    close([found.estimate, found.se**2], [mean(fit.params, 1.5), gradient @ fit.vcov @ gradient], rtol=1e-6)
    x = table().x
    slope = (mean(fit.params, x + 1e-5) - mean(fit.params, x - 1e-5)).mean() / 2e-5
    close(ms.marginal_effects(fit).params, slope, rtol=1e-6)

    logit = fitted("logit")
    a, sd = logit.params[["Intercept", "sd(g:Intercept)"]]
    chance = integrate.quad(lambda u: special.expit(a + sd * u) * stats.norm.pdf(u), -10, 10)[0]
    close(logit.predict({"x": 0, "w": 0}).estimate, chance, rtol=1e-7)


@pytest.mark.parametrize("options", [{}, {"dispersion": "1"}], ids=["closed form", "quadrature"])
def test_a_variance_at_zero_is_the_plain_fit(options):
    data = table().assign(y=table().noise - table().noise.groupby(table().g).transform("mean"))
    fit = ms.fit("y ~ 1 + (1 | g)", data, "gaussian", **options)
    assert fit.boundary == {"sd(g:Intercept)": 0}
    assert np.isnan(fit.se["sd(g:Intercept)"])
    close(fit.loglik, ms.fit("y ~ 1", data, "gaussian").loglik)


@pytest.mark.parametrize("excess", [1e-3, 1e-2])
def test_a_variance_near_zero_leaves_finite_intervals(excess):
    """The groups' means vary only a little more than their rows' noise explains."""
    noise = np.random.default_rng(0).standard_normal((10, 6))
    means = noise.mean(axis=1, keepdims=True)
    within, between = noise - means, (means - means.mean()) / means.std()
    y = within + between * np.sqrt((1 + excess) * within.var() / 5)
    fit = ms.fit("y ~ 1 + (1 | g)", {"y": y.ravel(), "g": np.arange(60) // 6}, "gaussian")
    assert not fit.boundary
    assert (fit.conf_int().abs() < 100).all(axis=None)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_correlation_at_one_is_on_its_bound(sign):
    data = table()
    rest = data.groupby("g").apply(
        lambda rows: rows.noise - np.polyval(np.polyfit(rows.x, rows.noise, 1), rows.x)
    )
    data = data.assign(y=np.sin(data.g) * (1 + sign * data.x) + rest.droplevel(0))
    fit = ms.fit("y ~ x + (x | g)", data, "gaussian")
    assert fit.boundary == {"cor(g:Intercept,x)": sign}
    ratio = sign * fit.params["sd(g:x)"] / fit.params["sd(g:Intercept)"]
    close(fit.loglik, ms.fit("y ~ x + (0 + z | g)", data.assign(z=1 + ratio * data.x), "gaussian").loglik)
    assert_derivatives_match_differences(fit, 1e-6)


@pytest.mark.parametrize("family", ["gaussian", "lognormal"])
def test_the_higher_of_two_maxima_is_found(family):
    """The slope is -1 within groups and 1 between them, and there is a maximum near each."""
    data = table().assign(x=lambda rows: 0.3 * rows.x + 3 * np.sin(rows.g))
    means = data.x.groupby(data.g).transform("mean")
    y = 2 * means - data.x + 0.05 * data.noise
    fit = ms.fit("y ~ x + (1 | g)", data.assign(y=y if family == "gaussian" else np.exp(y)), family)
    close(fit.params["x"], -1, atol=0.03)


def test_a_large_sample_stops_at_the_maximum_and_not_in_a_drift():
    data = table(700)
    found = ms.fit("hit ~ x + (1 | g)", data, "logit").estimate
    gradient = found.model.evaluate(found.theta[None], found.sample.table).gradient()[0]
    assert gradient @ found.inverse_hessian @ gradient < 1e-8
    with pytest.raises(ms.EstimationError, match="keeps rising as rare rises"):
        ms.fit("hit ~ x + rare + (1 | g)", data.assign(rare=1.0 * (data.hit & (data.g < 3))), "logit")


def test_slopes_that_the_design_cannot_show_are_refused():
    data = table().assign(arm=table().g % 2, visit=table().groupby("g").cumcount())
    for family, response in ("gaussian", "y"), ("poisson", "count"):
        with pytest.raises(ms.IdentificationError, match="same in all of a group's rows"):
            ms.fit(f"{response} ~ arm + (arm | g)", data, family)
    with pytest.raises(ms.IdentificationError, match="no more rows than effects"):
        ms.fit("y ~ visit + (visit | g)", data[data.visit < 2], "gaussian")
    assert ms.fit("y ~ arm + (0 + C(arm) || g)", data, "gaussian").se.notna().all()


def test_a_family_at_its_limit_keeps_its_random_effects():
    rng, data = np.random.default_rng(0), table()
    data = data.assign(y=rng.binomial(12, special.expit(np.sin(data.g))))
    fit, limit = (ms.fit("y ~ x + (1 | g)", data, family) for family in ("negbin", "poisson"))
    assert fit.boundary == {"log_alpha": -np.inf}
    close(fit.params.drop("log_alpha"), limit.params, rtol=1e-3)


@each_model
def test_results_do_not_depend_on_units_or_order(name):
    data, fit = table(), fitted(name)
    changed = data.assign(x=1e6 * data.x, w=data.w + 1e5, y=1e-5 * data.y, g=data.g.astype(str)).iloc[::-1]
    other = fitted(name, changed)
    names = [name for name in fit.names if name not in ("Intercept", "log_sigma")]
    close((other.params / other.se)[names], (fit.params / fit.se)[names], rtol=1e-5)


@pytest.mark.parametrize(("family", "response"), [("gaussian", "y"), ("poisson", "count")])
def test_a_slope_need_not_be_centred(family, response):
    def results(origin, sign):
        data = table(15).assign(x=origin + sign * table(15).x)
        fit = ms.fit(f"{response} ~ x + (x | g)", data, family)
        yield from (fit.loglik, fit.se[["x", "sd(g:x)"]], fit.pvalues["x"], fit.predict(data.head(3)))
        yield 1 + ms.gimt(fit, "log_gaic", n_simulations=0).statistic

    for found, expected in zip(results(2020, -1), results(0, 1), strict=True):
        close(found, expected, rtol=1e-5 if family == "gaussian" else 2e-3)


@each_model
def test_weights_and_clusters_apply_to_groups(name):
    data = table()
    copies = pd.concat([data[data.weight > j].assign(g=lambda d, j=j: d.g + 100 * j) for j in range(3)])
    weighted = fitted(name, weights="weight", cluster="pair", cov="sandwich")
    repeated = fitted(name, copies, cluster="pair", cov="sandwich")
    assert (weighted.nobs, weighted.n_clusters) == (60, 30)
    close(weighted.params, repeated.params, rtol=1e-3)
    close(weighted.se, repeated.se, rtol=1e-3)
    close(ms.marginal_effects(weighted).se, ms.marginal_effects(repeated).se, rtol=1e-3)
    close(fitted(name, cluster="g").se, fitted(name).se, rtol=1e-6)


@each_model
def test_influence_is_by_group(name):
    data = table().assign(g=lambda d: "g" + d.g.astype(str))
    fit = fitted(name, data)
    row = ms.influence(fit).table.loc["x"]
    without = fitted(name, data[data.g != row.iloc[1]])
    assert abs(row.iloc[2] - without.params["x"]) < 0.05 * fit.se["x"]


@each_model
def test_the_bootstrap_agrees_with_the_sandwich(name):
    fit = fitted(name, cov="sandwich")
    close(ms.bootstrap(fit, 60).se, fit.se, rtol=0.35)


def test_resamples_that_reach_a_bound_count():
    fit = ms.fit("Reaction ~ Days + (Days | Subject)", public_data("lme4", "sleepstudy"), "gaussian")
    boot = ms.bootstrap(fit, 200)
    assert boot.n_failed == 0
    assert (boot.draws["cor(Subject:Intercept,Days)"] == 1).mean() > 0.02
    close(boot.se["Days"], fit.se["Days"], rtol=0.15)
    close(boot.conf_int().loc["Days"], fit.conf_int().loc["Days"], rtol=0.1)
    assert (boot.conf_int().abs() < 300).all(axis=None)


@pytest.mark.parametrize("name", ["nested", "poisson"])
def test_refits_map_back_to_the_reported_parameters(name):
    fit = fitted(name)
    model, theta = fit.estimate.model, fit.estimate.theta
    point, steps = model.to_search(theta), 1e-6 * np.eye(len(theta))
    found, jacobian = model.from_search(point[None], fit.estimate.hessian)
    above, below = (model.from_search(point + step, fit.estimate.hessian)[0] for step in (steps, -steps))
    close(found[0], theta)
    close(jacobian[0], (above - below).T / 2e-6, atol=1e-7)
    close(model.search_form.reported_at(point)[0], fit.params)  # what a failed search prints


def test_simulated_data_have_the_fitted_law():
    fit = fitted("nested")
    draws = ms.bootstrap(fit, 100, method="model").draws
    close(draws.std(), fit.classical_se, rtol=0.25)
    assert (abs(draws.mean() - fit.params) < 0.5 * fit.classical_se).all()


def test_check_tells_a_wrong_model_from_a_right_one():
    assert ms.check(fitted("nested"), n_simulations=39).pvalue > 0.05
    assert ms.check(ms.fit("count ~ x + (1 | g)", table(), "poisson"), n_simulations=39).pvalue <= 0.05
    assert ms.check(ms.fit("count ~ x + (1 | g)", table(400), "poisson", cluster="pair")).pvalue <= 0.05


def test_repair_adds_a_random_slope_and_holds_out_whole_groups():
    data = table(120).assign(y=lambda d: d.y + 2 * np.sin(d.g) * d.x)
    result = ms.repair(ms.fit("y ~ x + (1 | g/h)", data, "gaussian"), holdout=0.5, max_steps=1)
    assert result.fit.model == "gaussian: y ~ x + (1 + x | g) + (1 | g:h)"
    held = result.fit.group_effects.table.loc["g:x"].index
    assert list(ms.residuals(result.fit).values.index) == list(np.flatnonzero(table(120).g.isin(held)))


def test_check_says_when_the_effects_are_not_normal():
    data = table().assign(y=table().noise + np.random.default_rng(0).exponential(3, 60)[table().g] ** 1.5)
    result = ms.check(ms.fit("y ~ 1 + (1 | g)", data, "gaussian"), n_simulations=19)
    assert "g:Intercept do not look normal" in " ".join(str(result).split())


def test_stacked_fits_of_the_same_groups_are_dependent():
    data = table().assign(shifted=table().y + 0.1 * table().w)
    first = ms.fit("y ~ x + (1 | g)", data, "gaussian")
    for formula, options in ("shifted ~ x + (1 | g)", {}), ("shifted ~ x", {"cluster": "g"}):
        both = ms.stack({"a": first, "b": ms.fit(formula, data.iloc[:0:-1], "gaussian", **options)})
        assert both.corr.loc["a.Intercept", "b.Intercept"] > 0.9


@each_model
def test_gimt_follows_its_definition(name):
    """log tr(A^-1 B) / k, studentised by each group's influence, which is found here by reweighting."""
    fit, step = fitted(name, table(25)), 1e-5
    model, block, theta = fit.estimate.model, fit.estimate.sample.table, fit.estimate.theta
    pulls, sides = model.evaluate(theta[None], block).scores[0].T @ fit.estimate.inverse_hessian, []
    for h in (step, -step):
        terms, counts = model.evaluate(theta + h * pulls, block), 1 + h * np.eye(fit.nobs)
        sides.append(
            np.log(np.linalg.solve(terms.hessian(counts), terms.outer(counts)).trace(axis1=1, axis2=2))
        )
    influence, test = (sides[0] - sides[1]) / (2 * step), ms.gimt(fit, "log_gaic", n_simulations=0)
    close(test.statistic, np.square(test.estimate) / (influence @ influence), rtol=1e-3)


def test_compare_finds_how_models_relate():
    data = table()

    def fit(right, data=data, **options):
        return ms.fit(f"y ~ {right}", data, "gaussian", **options)

    intercepts = fit("x + (1 | g)")
    for other, relation, preferred in [
        (fit("x", cluster="g"), "boundary", 0),
        (fit("x", data.iloc[::-1]), "boundary", 0),
        (fit("x + (x | g)"), "boundary", 1),
        (fit("poly(x, 2) + (1 | g/h)", data.iloc[::-1]), "boundary", 1),
        (fit("poly(x, 2) + (1 | g)"), "nested", None),
        (fit("w + (1 | g)"), "non-nested", 0),
    ]:
        result = ms.compare(intercepts, other, n_simulations=19)
        assert (result.relation, result.preferred) == (relation, preferred)
        close(result.lr, intercepts.loglik - other.loglik)
    assert ms.compare(fit("x + (x | g)"), fit("x + (x || g)")).relation == "nested"
    ranking = ms.rank({"plain": fit("x"), "mixed": intercepts, "other": fit("w + (1 | g)")}, n_simulations=59)
    assert ranking.best == "mixed"


def test_compare_tests_whether_an_outer_level_is_needed():
    data = table().assign(cell=3 * table().g + table().h)
    inner, both = (ms.fit(f"y ~ x + (1 | {groups})", data, "gaussian") for groups in ("cell", "g/h"))
    result = ms.compare(inner, both, n_simulations=39)
    assert (result.relation, result.pvalue) == ("boundary", 0.025)
    close(result.test.statistic, 2 * (both.loglik - inner.loglik))


def test_a_weighted_boundary_test_finds_plain_random_effects():
    """Half the simulated fits end on the boundary, and must not outrank the data."""
    plain, mixed = (
        ms.fit(f"y ~ x{random}", table(), "gaussian", weights="weight") for random in ("", " + (1 | g)")
    )
    assert ms.compare(plain, mixed).pvalue == 0.005


def test_groups_that_need_quadrature_compare_within_larger_ones():
    inner, outer = (ms.fit(f"hit ~ x + (1 | {name})", table(), "logit") for name in ("g", "pair"))
    found = ms.compare(inner, outer)
    assert (found.relation, found.nobs) == ("non-nested", 30)
    close(found.lr, inner.loglik - outer.loglik, atol=1e-4)
    clustered = ms.fit("hit ~ x + (1 | g)", table(), "logit", cluster="pair", cov="sandwich")
    close(found.fits[0].with_cov("sandwich").se * np.sqrt(30 / 29), clustered.se, rtol=1e-4)
    pd.testing.assert_series_equal(
        *(fit.group_effects.table.estimate for fit in (found.fits[0], inner)), atol=1e-4
    )


def test_a_random_intercept_is_suggested_only_for_clusters_whose_rows_are_alike():
    data = table(30).rename(columns={"g": "the group"})
    fit = ms.fit("count ~ x", data, "poisson", cluster="the group")
    calls = ms.check(fit).suggestions.set_index("change").call
    suggested = eval(calls["a random intercept for the group"], {"ms": ms, "data": data})
    assert suggested.names[-1] == "sd(the group:Intercept)"
    assert ms.repair(fit, max_steps=1).fit.nobs == fit.nobs

    data["shuffled"] = np.arange(len(data)) % 30
    plain, mixed = (
        ms.fit(f"count ~ x{more}", data, "poisson", cluster="shuffled") for more in ("", " + (1 | shuffled)")
    )
    assert mixed.bic < plain.bic - 50  # it takes up some overdispersion
    assert "random intercept" not in str(ms.check(plain))


def test_messages_speak_of_groups_and_of_the_keyword_that_was_given():
    data, effects = table(), np.random.default_rng(0).normal(size=60)
    data = data.assign(y=effects[data.g] + data.noise * np.where(data.g == 3, 8, 1), half=data.g // 30)
    check = ms.check(ms.fit("y ~ 1 + (1 | g)", data.query("g < 25"), "gaussian"), n_simulations=59)
    assert "One group carries the rejection" in str(check)
    with pytest.raises(ms.DataError, match="so strata must be the same"):
        fitted("logit", strata="h")
    for random in ("(1 | h:g)", "(1 | g) + (1 | pair)"):
        with pytest.raises(ms.SpecificationError, match="name the survey's PSUs"):
            ms.fit(f"y ~ x + {random}", data, "gaussian", strata="half")


def test_compare_checks_the_rows_within_groups():
    data = table().assign(t=np.exp(table().y / 3), gap=table().w.where(table().index != 400))
    fit = ms.fit("t ~ x + (1 | g)", data, "gaussian")
    logged, fewer = (ms.fit(f"{left} + (1 | g)", data, "gaussian") for left in ("log(t) ~ x", "t ~ gap"))
    close(ms.compare(logged, fit).lr, logged.loglik - np.log(data.t).sum() - fit.loglik)
    shared = ms.fit("t ~ x + (1 | g)", data.dropna(), "gaussian")
    close(ms.compare(fit, fewer, common_rows=True).lr, shared.loglik - fewer.loglik)
    for other, message in [
        (fewer, "different rows"),
        (ms.fit("y ~ x + (1 | g)", data, "gaussian"), "different responses"),
        (ms.fit("t ~ x + (1 | row)", data.assign(row=data.index % 20), "gaussian"), "same outermost groups"),
        (ms.fit("t ~ x", data, "gaussian", cluster="pair"), "different clusters"),
    ]:
        with pytest.raises(ms.InferenceError, match=message):
            ms.compare(fit, other)


def test_a_limit_of_the_family_is_no_boundary_if_it_has_more_effects():
    mixed, plain = (
        ms.fit("count ~ x + (1 | g)", table(), "poisson"),
        ms.fit("count ~ x + w", table(), "negbin"),
    )
    assert ms.compare(mixed, plain).relation == "non-nested"


@each_model
def test_residuals_are_standard_normal(name):
    values = ms.residuals(fitted(name)).values
    assert list(values.index) == list(table().index)
    assert stats.kstest(values, "norm").pvalue > 0.01


@pytest.fixture
def in_parts(tmp_path, monkeypatch):
    """Saves a table as files that cut through its groups, and that count as large."""
    monkeypatch.setattr("misspec.core.sample.MOST_HELD_ROWS", 10)
    monkeypatch.setattr("misspec.io.parts.joining.FEWEST_TASK_ROWS", 1)
    return lambda data: saved(divided(data, [101, 103, 300]), tmp_path)


@pytest.mark.parametrize(
    ("name", "options"), [("nested", {"cluster": "pair", "weights": "weight"}), ("logit", {})]
)
def test_streamed_groups_give_the_results_of_a_table(name, options, in_parts):
    data = table().sort_values("g", ascending=False, ignore_index=True)
    data = data.assign(g="g" + data.g.astype(str), w=data.w.mask(data.index % 50 == 0))

    def results(fit):
        rival = fitted(name, data, without=" + w", **options)
        yield from (fit.loglik, fit.params, fit.conf_int(), fit.group_effects.table)
        yield from (ms.marginal_effects(fit, "x").se, ms.residuals(fit).values)
        yield from (ms.influence(fit).table.iloc[:, 2], ms.compare(fit, rival, common_rows=True).lr)

    with ThreadPoolExecutor(2) as executor:
        streamed = fitted(name, in_parts(data), executor=executor, **options)
        assert streamed.sample.is_streamed
        for found, expected in zip(results(streamed), results(fitted(name, data, **options)), strict=True):
            close(found, expected, rtol=1e-6, atol=1e-6)


def test_scattered_groups_are_gathered_if_there_is_room(in_parts, monkeypatch):
    files = in_parts(table())
    close(fitted("logit", files).se, fitted("logit").se, rtol=1e-9)
    monkeypatch.setattr("misspec.models.hierarchical.gathering.MOST_GATHERED_CELLS", 1000)
    with pytest.raises(ms.LimitError, match="Sort the data by g"):
        fitted("logit", files)


def test_results_print_plot_and_export():
    fit = fitted("nested")
    assert "60 groups of g" in str(fit)
    assert str(pickle.loads(pickle.dumps(fit))) == str(fit)
    assert "g:h:Intercept" in str(fit.group_effects)
    assert json.loads(json.dumps(fit.group_effects.to_dict()))["model"] == fit.model
    points = fit.group_effects.plot(effect="g:x").lines[-1].get_xdata()
    close(points, np.sort(fit.group_effects.table.estimate["g:x"]))


def test_a_table_counts_rows_and_groups_and_says_what_compares():
    plain, mixed, other = (
        ms.fit(formula, table(), "gaussian") for formula in ("y ~ x", "y ~ x + (1 | g)", "w ~ x + (1 | g)")
    )
    words = " ".join(str(ms.table([plain, mixed])).split())
    assert f"Observations {len(table())} {len(table())} Groups 60" in words
    assert "rest on different groups" in words
    assert "different responses" in " ".join(str(ms.table([mixed, other])).split())


def test_the_command_takes_random_effects(tmp_path):
    table().to_csv(tmp_path / "rows.csv", index=False)
    printed = misspec("fit", tmp_path / "rows.csv", "y ~ x + (1 | g)", "--family", "gaussian").out
    assert "sd(g:Intercept)" in printed


@pytest.mark.parametrize(
    ("formula", "fixed", "groups"),
    [
        ("y ~ (1 | g)", "y ~ 1", [("g",)]),
        ("y ~ 0 + x + (x || `a b`/c) - w | z", "y ~ 0 + x - w | z", [("a b",), ("a b", "c")]),
        ("y ~ I((a > 0) | b) + C(x == '(1|g)')", "y ~ I((a > 0) | b) + C(x == '(1|g)')", []),
    ],
)
def test_random_terms_leave_the_rest_of_the_formula(formula, fixed, groups):
    found, terms = split_random_terms(formula)
    assert (found, [term.columns for term in terms]) == (fixed, groups)


@pytest.mark.parametrize(
    ("formula", "family", "options", "message"),
    [
        ("y ~ x + (1 | g) + (1 | h)", "gaussian", {}, "crossed.*cluster both ways"),
        ("hit ~ x + (1 | g/h)", "logit", {}, "several levels.*cluster='g'"),
        ("hit ~ (x * w | g)", "logit", {}, "4 random effects"),
        ("h ~ x + (1 | g)", "multinomial", {}, "predictor for each level"),
        ("weight ~ x + (1 | g)", "poisson", {"offset": "w", "freq_weights": "weight"}, "whole group"),
        ("I(count / 3) ~ x + (1 | g)", "poisson", {}, "not whole"),
        ("y ~ x + (1 | g)", "gaussian", {"cluster": "h"}, "cluster must be the same"),
        ("y ~ x + (1 | g)", "gaussian", {"weights": "count"}, "weights must be the same"),
        ("y ~ x + (1 | g) + (x | g)", "gaussian", {}, r"sd\(g:Intercept\) twice"),
        ("y ~ x * (1 | g)", "gaussian", {}, "are added"),
        ("count ~ x | (1 | g)", "zip", {}, "first part"),
        ("y ~ x + (1 | g + h)", "gaussian", {}, "Cannot read"),
        ("y ~ x + (I(x + 1e7) | g)", "gaussian", {}, r"Write center\(I\(x"),
        ("y ~ x + (1 | gg)", "gaussian", {}, "no column 'gg'"),
        ("y ~ x + (1 | noise)", "gaussian", {}, "has one row"),
    ],
)
def test_refusals(formula, family, options, message):
    with pytest.raises(ms.MisspecError, match=message):
        ms.fit(formula, table(), family, **options)


def test_one_group_can_stand_for_every_row():
    fit = fitted("logit")
    short, long = (fit.predict({"x": [0, 1], "w": 0, "g": g}, conditional=True) for g in (3, [3, 3]))
    close(short, long)


def test_a_new_group_has_the_prior_and_a_missing_one_has_no_prediction():
    fit, rows = fitted("logit"), {"x": 0, "w": 0, "g": [3, 99, None]}
    found = fit.predict(rows, conditional=True)
    close(found.iloc[:1], fit.predict(rows | {"g": "3"}, conditional=True))
    close(found.estimate[1], fit.predict({"x": [0], "w": 0}).estimate, rtol=1e-6)
    margin = stats.t.ppf(0.975, fit.nobs - 1) * np.hypot(fit.params["sd(g:Intercept)"], fit.se["Intercept"])
    close(special.logit(found.iloc[1, 2:]) - fit.params["Intercept"], [-margin, margin], rtol=1e-2)
    assert found.iloc[2].isna().all()
    assert "lack g were left out: 1" in str(ms.marginal_effects(fit, data=rows, conditional=True))


@pytest.mark.parametrize(("name", "response"), [("logit", "hit"), ("poisson", "count")])
def test_conditional_predictions_add_up_to_the_response(name, response):
    """This is the intercept's score equation, which holds only for averages over the true posteriors."""
    close(fitted(name).predict(conditional=True).estimate.mean(), table()[response].mean(), rtol=1e-5)


def test_a_conditional_effect_is_averaged_over_the_posterior():
    fit, rows, u = fitted("logit"), table().query("g == 3"), np.linspace(-8, 8, 401)[:, None]
    intercept, x, w, sd = fit.params
    p = special.expit(intercept + (x * rows.x + w * rows.w).to_numpy() + sd * u)
    weights = special.softmax(stats.bernoulli.logpmf(rows.hit, p).sum(axis=1) - u[:, 0] ** 2 / 2)
    found = ms.marginal_effects(fit, "x", data=rows, conditional=True)
    close(found.params, weights @ (x * p * (1 - p)).mean(axis=1), rtol=1e-4)


@each_model
def test_a_conditional_effect_is_the_slope_of_conditional_predictions(name):
    fit, rows, step = fitted(name), table().query("g < 3"), 1e-4
    up, down = (fit.predict(rows.assign(x=rows.x + h), conditional=True).estimate for h in (step, -step))
    found = ms.marginal_effects(fit, "x", data=rows, conditional=True)
    close(found.params, (up - down).mean() / (2 * step), rtol=1e-6)
    one, average = (fit.predict(rows[:1], conditional=True, average=each) for each in (False, True))
    close(one[["estimate", "se"]], average[["estimate", "se"]], rtol=1e-6)


def test_a_groups_own_slope_is_its_conditional_effect():
    fit = ms.fit("y ~ 1 + (0 + x | g)", table(), "gaussian")
    found = ms.marginal_effects(fit, "x", data=table().query("g == 7"), conditional=True)
    close([*found.params, *found.se], fit.group_effects.table.loc[("g:x", 7), ["estimate", "se"]], rtol=1e-6)


def test_group_effects_need_random_effects():
    with pytest.raises(ms.InferenceError, match="no random effects"):
        _ = ms.fit("y ~ x", table(), "gaussian").group_effects
