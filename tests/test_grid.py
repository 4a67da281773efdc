"""Every family crossed with every procedure, on simulated data."""

import functools
import json
import runpy

import numpy as np
import pandas as pd
import pytest
from conftest import HERE, SIBLINGS

import misspec as ms
from misspec.models.families import FAMILIES, built_in

simulate = runpy.run_path(str(HERE.parent / "studies" / "designs.py"))["simulate"]
pytestmark = pytest.mark.parametrize("family", FAMILIES)

N, CLUSTERS = 300, 50


@functools.cache
def design(family, n=N, wrong=None):
    formula, columns, options = simulate(family, rng := np.random.default_rng(7), n, wrong)
    extra = {
        "id": rng.permutation(n) % CLUSTERS,
        "repeats": rng.integers(4, size=n),
        "w": rng.uniform(1, 3, n),
    }
    return formula, pd.DataFrame(columns | extra), options


def fitted(family, data=None, without=None, **options):
    formula, usual, needed = design(family)
    formula = formula.replace(f" + {without}", "") if without else formula
    return ms.fit(formula, usual if data is None else data, **needed, **options)


def slopes(fit, term):
    return [name for name in fit.names if name.rpartition(":")[2] == term]


def assert_close(actual, expected, rtol=1e-6):
    np.testing.assert_allclose(np.array(actual, float), np.array(expected, float), rtol=rtol, equal_nan=False)


def assert_same_covariance(actual, expected):
    scale = np.sqrt(np.outer(np.diag(expected), np.diag(expected)))
    np.testing.assert_allclose(actual / scale, expected / scale, atol=1e-6, equal_nan=False)


def row_derivatives(fit):
    """Each row's score and minus its Hessian, in the user's parameters, by differences."""
    model, block, step = fit.estimate.model, fit.estimate.sample.table, 1e-5
    to_theta = np.linalg.inv(model.basis)
    up, down = (model.evaluate(fit.estimate.theta + h * to_theta.T, block) for h in (step, -step))
    hessians = np.einsum("jmn,ml->njl", down.scores - up.scores, to_theta) / (2 * step)
    return (up.loglik - down.loglik).T / (2 * step), hessians


def by_definition(scores, hessians):
    bread, meat = np.linalg.inv(hessians.sum(axis=0)), scores.T @ scores
    steps = np.linalg.solve(hessians.sum(axis=0) - hessians, scores[..., None])[..., 0]
    return {
        "hessian": bread,
        "opg": np.linalg.inv(meat),
        "sandwich": bread @ meat @ bread,
        "jackknife": steps.T @ steps,
    }


def unit_derivatives(family, fit, weights):
    """Where the coefficients do not depend on the spread, the jackknife keeps the two apart."""
    scores, hessians = row_derivatives(fit)
    if built_in(family).auxiliary and np.allclose(weights @ hessians[:, -1, :-1], 0, atol=1e-4):
        hessians[:, -1, :-1] = hessians[:, :-1, -1] = 0
    return scores, hessians


def test_covariances_follow_their_definitions(family):
    fit = fitted(family)
    scores, hessians = unit_derivatives(family, fit, np.ones(N))
    expected = by_definition(scores, hessians)
    for name, matrix in expected.items():
        assert_same_covariance(fit.with_cov(name).vcov, matrix)
    lagged = scores[1:].T @ scores[:-1]
    hac = expected["sandwich"] + expected["hessian"] @ (lagged + lagged.T) @ expected["hessian"] / 2
    assert_same_covariance(fit.with_cov(ms.HAC(lags=1)).vcov, hac)

    if len(built_in(family).parts) > 1:
        with pytest.raises(ms.InferenceError, match="single regression"):
            fit.with_cov("hc3")
    else:
        plain, hc1, hc2, hc3 = (fit.with_cov(name).se for name in ("sandwich", "hc1", "hc2", "hc3"))
        assert_close(hc1, plain * np.sqrt(N / (N - 4)))
        assert ((plain < hc2) & (hc2 < hc3) & (hc3 < 1.2 * plain)).all()


def test_weighted_clusters_follow_their_definitions(family):
    fit, data = fitted(family, weights="w", cluster="id"), design(family)[1]
    rows = data.iloc[fit.estimate.sample.table.rows]
    members = np.equal.outer(np.arange(CLUSTERS), rows.id.to_numpy()) * rows.w.to_numpy()
    scores, hessians = (
        np.tensordot(members, each, 1) for each in unit_derivatives(family, fit, rows.w.to_numpy())
    )
    expected = by_definition(scores, hessians)
    np.testing.assert_allclose(scores.sum(axis=0), 0, atol=1e-5)
    assert_same_covariance(fit.vcov, expected["jackknife"] * (CLUSTERS - 1) / CLUSTERS)
    assert_same_covariance(fit.with_cov("sandwich").vcov, expected["sandwich"] * CLUSTERS / (CLUSTERS - 1))


def test_wald(family):
    fit = fitted(family, cov="sandwich")
    names = slopes(fit, "x1") + slopes(fit, "x3")
    test = ms.wald(fit, " = ".join([*names, "0"]))
    assert test.df == len(names)
    assert_close(
        test.statistic, fit.params[names] @ np.linalg.solve(fit.vcov.loc[names, names], fit.params[names])
    )
    default = fit.with_cov("jackknife")
    assert_close([ms.wald(default, f"{name} = 0").pvalue for name in fit.names], default.pvalues)


def test_check_tells_a_wrong_model_from_a_right_one(family):
    assert ms.check(fitted(family), n_simulations=39).pvalue > 0.05
    wrong = design(family, 2000, "mean")[1]
    assert ms.check(fitted(family, wrong), n_simulations=39).pvalue <= 0.05
    assert ms.check(fitted(family, wrong, cluster="id", weights="w")).pvalue <= 0.05


def test_gimt_follows_its_definition(family):
    """log tr(A^-1 B) / k, studentised by each row's influence, which is found here by reweighting."""
    data = design(family)[1].head(120)
    fit = fitted(family, data)
    test = ms.gimt(fit, "log_gaic", n_simulations=0)
    assert_close(np.abs(test.estimate), abs(np.log(fit.estimate.penalty / len(fit.names))))

    model, block, step = fit.estimate.model, fit.estimate.sample.table, 1e-5
    pulls = model.evaluate(fit.estimate.theta[None], block).scores[0].T @ fit.estimate.inverse_hessian
    sides = []
    for h in (step, -step):
        terms, counts = model.evaluate(fit.estimate.theta + h * pulls, block), 1 + h * np.eye(len(data))
        sides.append(
            np.log(np.linalg.solve(terms.hessian(counts), terms.outer(counts)).trace(axis1=1, axis2=2))
        )
    influence = (sides[0] - sides[1]) / (2 * step)
    assert_close(test.statistic, np.square(test.estimate) / (influence @ influence), rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"cluster": "id", "weights": "w"}], ids=["rows", "clusters"])
def test_compare(family, options):
    data = design(family, 2000)[1]
    full, small, other = (fitted(family, data, without, **options) for without in (None, "x3", "x2"))
    nested, rivals = ms.compare(full, small), ms.compare(small, other)
    assert (nested.preferred, rivals.preferred) == (0, 1)
    assert rivals.wilks is None
    assert_close(nested.wilks.statistic, small.aic - full.aic + 2 * len(slopes(full, "x3")))
    assert_close(ms.compare(other, small).pvalue, rivals.pvalue)


@pytest.mark.parametrize(
    ("options", "method"),
    [({}, "units"), ({}, "model"), ({"cluster": "id", "weights": "w"}, "units")],
    ids=["rows", "model", "clusters"],
)
def test_bootstrap_agrees_with_the_sandwich(family, options, method):
    fit = fitted(family, design(family, 1000)[1], cov="sandwich", **options)
    resampled = ms.bootstrap(fit, 150, method=method)
    assert resampled.n_failed == 0
    assert_close(resampled.se, fit.se, rtol=0.25)
    assert (abs(resampled.draws.mean() - fit.params) < 0.5 * fit.se).all()


def summary(family, data, **options):
    """Results that depend neither on the units of x1 nor on random draws."""
    fit, small, other = (fitted(family, data, without, **options) for without in (None, "x3", "x2"))
    tests = [
        *(ms.wald(fit, " = ".join([*slopes(fit, term), "0"])) for term in ("x1", "x2")),
        *(ms.gimt(fit, name, n_simulations=0) for name in ("log_gaic", "composite_gaic", "log_det")),
        ms.compare(fit, small),
        ms.compare(small, other),
    ]
    errors = [fit.with_cov(cov).se[slopes(fit, "x3")[0]] for cov in ("jackknife", "sandwich")]
    return [fit.aic, fit.bic, fit.tic, *errors, *(test.statistic for test in tests)]


def test_frequency_weights_repeat_rows(family):
    data = design(family)[1]
    repeated = data.loc[data.index.repeat(data.repeats)]
    assert_close(summary(family, data, freq_weights="repeats"), summary(family, repeated))
    fits = fitted(family, freq_weights="repeats"), fitted(family, repeated)
    assert_close(*(ms.check(fit, n_simulations=19).statistic for fit in fits))


def test_the_scale_of_sampling_weights_does_not_matter(family):
    data = design(family)[1]
    assert_close(
        summary(family, data.assign(w=data.w * 1e6), weights="w"), summary(family, data, weights="w")
    )


@pytest.mark.parametrize("options", [{}, {"cluster": "id"}], ids=["rows", "clusters"])
def test_rescaling_or_shifting_a_covariate_changes_nothing(family, options):
    if family in SIBLINGS:
        pytest.skip("another family has the same form")

    def results(data):
        fit = fitted(family, data, **options)
        check = ms.check(fit, **({} if options else {"n_simulations": 19}))
        spread = ms.bootstrap(fit, 40).draws[slopes(fit, "x3")].std()
        return [*summary(family, data, **options), check.statistic, check.pvalue, *spread]

    data = design(family)[1]
    expected = results(data)
    for x1 in (data.x1 * 1e9, data.x1 + 1e6):
        assert_close(results(data.assign(x1=x1)), expected, rtol=1e-5)


def test_an_effect_is_the_slope_of_the_predictions(family):
    fit, data, step = fitted(family), design(family)[1], 1e-4
    up, down = (fit.predict(data.assign(x1=data.x1 + h))["estimate"].mean() for h in (step, -step))
    effects = ms.marginal_effects(fit, "x1").params
    assert_close(effects, np.ravel(up - down) / (2 * step), rtol=1e-5)


def test_results_print_and_export(family):
    fit = fitted(family)
    results = [ms.check(fit, n_simulations=19), ms.compare(fit, fitted(family, without="x3"))]
    assert all(name in str(fit) for name in fit.names)
    for result in results:
        assert family in str(result)
        assert json.loads(json.dumps(result.to_dict()))["pvalue"] == result.pvalue


def test_random_effects_make_the_groups_the_observations(family):
    if family in SIBLINGS:
        pytest.skip("another family has the same form")
    formula, data, options = simulate(family, np.random.default_rng(3), 240, clusters=30)
    del options["cluster"]

    def mixed(terms):
        return ms.fit(formula.replace("x3", f"{terms} + (1 | id)"), data, **options)

    if built_in(family).response == "nominal":
        with pytest.raises(ms.SpecificationError, match="allow for the groups with cluster"):
            mixed("x3")
        return
    fit = mixed("x3")
    expected = by_definition(*row_derivatives(fit))["sandwich"]
    assert_close(fit.with_cov("sandwich").se, np.sqrt(expected.diagonal()), rtol=1e-3)
    assert_close([ms.wald(fit, f"{name} = 0").pvalue for name in fit.names[:2]], fit.pvalues[:2])
    test = ms.gimt(fit, "log_gaic", n_simulations=0)
    assert_close(np.abs(test.estimate), abs(np.log(fit.estimate.penalty / len(fit.names))))
    assert fit.nobs == 30
    if family in ("binomial", "gaussian", "ordered_logit"):  # the binomial's two fits take different nodes
        larger = mixed("x3 + I(x1**2)")
        assert_close(ms.compare(fit, larger).wilks.statistic, 2 * (larger.loglik - fit.loglik))


def test_absorbed_effects_are_dummies_or_are_refused(family):
    formula, data, options = design(family)
    data, declared = data.assign(g=data.id % 6), built_in(family)
    if len(declared.parts) > 1 or declared.response in ("nominal", "ordinal") or family == "student_t":
        with pytest.raises(ms.MisspecError, match=r"into the formula with C\(\)"):
            ms.fit(formula, data, **options, absorb="g")
        return
    fit = ms.fit(formula, data, **options, absorb="g", correct_bias=False, cov="sandwich")
    dummies, names = ms.fit(f"{formula} + C(g)", data, **options, cov="sandwich"), list(fit.names)
    assert_close([fit.params, fit.se], [dummies.params[names], dummies.se[names]])
    corrected = ms.fit(formula, data, **options, absorb="g", cluster="id")
    assert (abs(corrected.params - fit.params) < corrected.se).all()
    assert_close(ms.wald(corrected, "x1 = 0").pvalue, corrected.pvalues["x1"])
    assert_close(fit.predict().se, dummies.predict().se, rtol=1e-4)
    assert_close(*(ms.marginal_effects(each, "x1").params for each in (fit, dummies)))
    assert ms.check(corrected).pvalue > 0.05 / len(FAMILIES)
    smaller = ms.fit(formula.replace(" + x3", ""), data, **options, absorb="g", cluster="id")
    assert ms.compare(corrected, smaller).relation == "nested"
