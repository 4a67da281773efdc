"""The score tests among `check`'s components: their values, the terms they leave out, and their power."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import misspec as ms
from misspec.inference.laws import simes
from misspec.inference.misspecification.score_tests import ScoreTests

FORMULA = "y ~ x + z"


def table(respond, n=400, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.standard_normal(n), "z": rng.standard_normal(n), "id": np.arange(n) % 40})
    data = data.assign(d=rng.integers(2, size=n), g=rng.choice(list("abc"), n))
    return data.assign(y=respond(data, rng) * 1.0)


def counts(eta, rng):
    return rng.poisson(rng.gamma(4, np.exp(eta) / 4))


def score_tests(fit):
    with np.errstate(all="ignore"):
        return ScoreTests.of(fit.estimate)


def influence(fit, scores):
    block = fit.sample.table
    terms = fit.estimate.model.evaluate(fit.estimate.theta[None], block)
    return scores.of_rows(block, terms)[0] + scores.pull @ terms.scores[0]


def test_a_product_has_the_robust_score_statistic_of_least_squares():
    data = table(lambda d, rng: rng.normal(d.x + 0.1 * d.x * d.z))
    fit = ms.fit(FORMULA, data, "gaussian")
    scores = score_tests(fit)
    (ours,) = influence(fit, scores)[scores.kinds["product"]]
    x, both = np.column_stack([np.ones(400), data.x, data.z]), np.column_stack([data.y, data.x * data.z])
    residual, product = (both - x @ np.linalg.lstsq(x, both)[0]).T
    # The estimate of sigma adds a multiple of its own score.
    rows = residual * product - np.mean(residual * product) * (residual**2 / np.mean(residual**2) - 1)
    assert_allclose(ours / np.linalg.norm(ours), rows / np.linalg.norm(rows), atol=1e-9)


@pytest.mark.parametrize("family", ["negbin", "gaussian", "multinomial"])
def test_the_gradients_are_those_of_the_scores(family):
    fit = ms.fit(
        FORMULA, table(lambda d, rng: counts(0.3 * d.x, rng).clip(0, 2 + 9 * (family == "negbin"))), family
    )
    model, theta, block, added = (
        fit.estimate.model,
        fit.estimate.theta,
        fit.sample.table,
        score_tests(fit).added,
    )
    step = 1e-6 * np.random.default_rng(0).standard_normal(len(theta))
    both = np.array([theta + step, theta - step])
    moved = added.scores(both, block, model.evaluate(both, block))
    gradients = added.gradients(block, model.evaluate(theta[None], block))
    for (columns, (up, down)), gradient in zip(moved, gradients, strict=True):
        # That of the zeros holds their weights still, which is right on average.
        atol = 1e-6 * np.sqrt(len(block)) if len(columns) == 1 else 1e-10
        assert_allclose(np.sum(up - down) / 2, np.sum(step @ gradient), rtol=1e-5, atol=atol)


@pytest.mark.parametrize(
    ("formula", "kinds"),
    [
        ("y ~ 1", {"zeros"}),
        ("y ~ g", {"zeros"}),
        ("y ~ d * g", {"zeros"}),
        ("y ~ d + g", {"link", "wave", "product", "zeros"}),
        ("y ~ bs(x, df=4)", {"link", "wave", "zeros"}),
        ("y ~ x + I(x**2)", {"link", "wave", "zeros"}),
        ("y ~ log(x + 9) + d", {"link", "curve", "wave", "product", "zeros"}),
    ],
)
@pytest.mark.parametrize("options", [{}, {"cluster": "id"}], ids=["simulation", "multipliers"])
def test_only_new_terms_in_the_variables_are_tested(formula, kinds, options):
    fit = ms.fit(formula, table(lambda d, rng: rng.poisson(np.exp(0.3 * d.x))), "poisson", **options)
    assert set(ms.check(fit).components.index) - {"score", "index", "trend", "gaic", "entry"} == kinds


def test_the_terms_are_few_however_many_the_variables():
    data = table(lambda d, rng: rng.normal(d.x), 1000)
    noise = pd.DataFrame(np.random.default_rng(1).standard_normal((1000, 60))).add_prefix("v")
    scores = score_tests(ms.fit(f"y ~ C(id) + x + {' + '.join(noise)}", data.join(noise), "gaussian"))
    sizes = {kind: len(places) for kind, places in scores.kinds.items()}
    assert sizes == {"link": 1, "curve": 16, "wave": 17, "product": 28, "dispersion": 17}


@pytest.mark.parametrize(
    ("kind", "family", "respond"),
    [
        ("curve", "negbin", lambda d, rng: counts(1 + 0.5 * d.x - 0.2 * d.z**2, rng)),
        ("product", "negbin", lambda d, rng: counts(1 + 0.5 * d.x + 0.25 * d.x * d.z, rng)),
        ("link", "gaussian", lambda d, rng: rng.normal(np.exp(0.5 * (d.x + d.z)))),
        ("dispersion", "gamma", lambda d, rng: rng.gamma(np.exp(2 + 0.5 * d.z), np.exp(d.x - 0.5 * d.z))),
        ("zeros", "poisson", lambda d, rng: rng.poisson(np.exp(1 + 0.2 * d.x)) * (rng.random(len(d)) < 0.85)),
    ],
)
@pytest.mark.parametrize("options", [{}, {"cluster": "id"}], ids=["simulation", "multipliers"])
def test_each_kind_finds_its_fault(kind, family, respond, options):
    result = ms.check(ms.fit(FORMULA, table(respond), family, **options))
    assert result.rejected
    assert result.components.pvalue[kind] <= 0.01


def test_shrinkage_is_the_leverage_of_the_rows():
    """In least squares, one step without a row multiplies its residual by 1 + h."""
    data = table(lambda d, rng: rng.normal(d.x), 40)
    scores = score_tests(ms.fit(FORMULA, data, "gaussian"))
    x, both = np.column_stack([np.ones(40), data.x, data.z]), np.column_stack([data.y, data.x * data.z])
    hat = x @ np.linalg.pinv(x)
    squares = np.prod(both - hat @ both, axis=1) ** 2
    (ours,) = scores.shrinkage()[scores.kinds["product"]]
    assert ours**2 - 1 == pytest.approx(np.average(hat.diagonal(), weights=squares), rel=0.25)


def test_weighted_simes():
    assert simes([0.04, 0.01, 0.5]) == pytest.approx(0.03)
    assert simes([0.04, 0.01, 0.5], np.array([8.0, 1, 1])) == pytest.approx(0.04 / 0.9)


def test_a_moderate_sample_is_simulated_only_if_the_multipliers_leave_doubt():
    def checks(alpha):
        data = table(lambda d, rng: rng.poisson(rng.gamma(1 / alpha, alpha * np.exp(d.x - 3.5))), 10_500)
        fit = ms.fit(FORMULA, data, "poisson", cov="hessian")
        return ms.check(fit, method="multipliers"), ms.check(fit)

    quick, final = checks(0.3)
    assert 0.001 < quick.pvalue < 0.5
    assert final.n_simulations
    quick, final = checks(3)
    assert final.pvalue == quick.pvalue < 0.001
