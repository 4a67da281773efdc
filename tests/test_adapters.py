"""Converted statsmodels fits keep their estimates, log-likelihood and robust errors."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import special, stats
from statsmodels.base.model import GenericLikelihoodModel
from statsmodels.discrete.truncated_model import HurdleCountModel
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.othermod.betareg import BetaModel

import misspec as ms
from misspec.estimation.replicates import simulated

pytestmark = pytest.mark.filterwarnings("ignore:::statsmodels")

N = 400
families, links = sm.families, sm.families.links
TIGHT = {"disp": False, "method": "bfgs", "gtol": 1e-9, "maxiter": 500}


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(5)
    x, g, t = rng.uniform(-1, 1, N), rng.choice(["a", "b", "c"], N), rng.uniform(1, 2, N)
    eta = 0.5 + 0.5 * x + 0.3 * (g == "b")
    latent, wins = eta + rng.logistic(size=N), rng.binomial(6, special.expit(eta))
    return pd.DataFrame(
        {
            **{
                "x": x,
                "g": g,
                "t": t,
                "real": latent,
                "yes": 1 * (latent > 0),
                "wins": wins,
                "losses": 6 - wins,
            },
            "count": rng.poisson(t * np.exp(eta) * rng.gamma(3, 1 / 3, N)) * (rng.random(N) < 0.75),
            "size": np.exp(eta) * rng.gamma(6, 1 / 6, N),
            "share": rng.beta(5 * special.expit(eta), 5 * special.expit(-eta)),
            "grade": np.digitize(latent, [-0.5, 1]),
            "site": rng.integers(25, size=N),
            "year": rng.integers(20, size=N),
            "times": rng.integers(1, 4, N),
        },
        index=np.arange(N) + 1000,
    )


def assert_same_coefficients(fit, result, rtol=1e-6):
    names = result.params.index.intersection(fit.names)
    assert len(names) >= result.model.exog.shape[1]
    assert_allclose(fit.params[names], result.params[names], rtol=rtol, atol=1e-8)
    assert_allclose(fit.with_cov("sandwich").se[names], result.bse[names], rtol=rtol)
    assert "stopped short" not in str(fit)


@pytest.mark.parametrize(
    ("make", "response", "family"),
    [
        (smf.ols, "real", "gaussian"),
        (smf.logit, "yes", "logit"),
        (smf.probit, "yes", "probit"),
        (smf.poisson, "count", "poisson"),
        (smf.negativebinomial, "count", "negbin"),
    ],
)
def test_a_formula_fit_becomes_the_built_in_one(data, make, response, family):
    holed, formula = data.assign(x=data.x.mask(data.site == 0)), f"{response} ~ x*g + I(x**2)"
    result = make(formula, holed).fit(cov_type="HC0", **TIGHT if family == "negbin" else {})
    fit, direct = ms.from_statsmodels(result), ms.fit(formula, holed, family)
    assert_same_coefficients(fit, result, rtol=1e-4 if family == "negbin" else 1e-6)
    assert fit.loglik == pytest.approx(result.llf, rel=1e-10)
    assert_allclose(ms.marginal_effects(fit).vcov, ms.marginal_effects(direct).vcov, rtol=1e-6)
    pd.testing.assert_frame_equal(fit.predict(), direct.predict())


@pytest.mark.parametrize(
    ("response", "family"),
    [
        ("real", families.Gaussian()),
        ("size", families.Gaussian(links.Log())),
        ("size", families.Gamma(links.Log())),
        ("size", families.Gamma()),
        ("size", families.InverseGaussian(links.Log())),
        ("count", families.Poisson()),
        ("count", families.Poisson(links.Sqrt())),
        ("count", families.NegativeBinomial(alpha=0.7)),
        ("yes", families.Binomial(links.CLogLog())),
        ("yes", families.Binomial(links.Cauchy())),
        ("share", families.Binomial()),
        ("wins + losses", families.Binomial()),
        ("wins + losses", families.Binomial(links.LogLog())),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__ + type(value.link).__name__,
)
def test_a_glm_of_any_family_and_link(data, response, family):
    model = smf.glm(f"{response} ~ x + g", data, family=family)
    result = model.fit(start_params=model.fit(tol=1e-13).params, method="newton", cov_type="HC0")
    fit = ms.from_statsmodels(result)
    assert_same_coefficients(fit, result)
    means = fit.predict().estimate
    assert_allclose(means / (6 if "+" in response else 1), result.fittedvalues, rtol=1e-6)
    if response != "share":
        draws = simulated(fit.estimate, np.random.default_rng(0), 100).table.draws["y"]
        scale = np.exp(2 * fit.params.get("log_sigma", 0) - fit.params.get("log_shape", 0))
        variance = scale * family.variance(result.mu) * (6 if "+" in response else 1)
        assert np.mean((draws - means.to_numpy()) ** 2 / variance) == pytest.approx(1, abs=0.05)


def test_plain_arrays_keep_their_names_as_text(data):
    names = ["const", "a b", "0", "x`) + __import__('os') + (`\\", "u | v ~ w"]
    x = pd.DataFrame(np.column_stack([np.ones(N), data[["x", "t", "size", "share"]]]), columns=names)
    result = sm.OLS(data.real.to_numpy(), x).fit(cov_type="HC3")
    fit = ms.from_statsmodels(result, cov="hc3")
    assert fit.names[:3] == ("const", "a b", "0")
    assert_allclose([fit.params[:5], fit.se[:5]], [result.params, result.bse])
    assert_allclose(ms.marginal_effects(fit).params, result.params[1:], rtol=1e-7)


def doubled(x):
    return 2 * x


@pytest.mark.parametrize("terms", ["doubled(x) + g", "bs(x, df=4)", "standardize(x)", "C(g, Sum)"])
def test_a_formula_that_means_something_else_here_falls_back_on_the_matrix(data, terms):
    result = smf.poisson(f"count ~ {terms}", data).fit(disp=False, cov_type="HC0")
    assert_same_coefficients(ms.from_statsmodels(result), result)


@pytest.mark.parametrize(
    "options", [{"offset": "x", "exposure": "t"}, {"freq_weights": "times"}, {"var_weights": "t"}]
)
def test_offsets_and_weights_carry_over(data, options):
    options = {role: data[name] for role, name in options.items()}
    result = smf.glm("count ~ g", data, family=families.Poisson(), **options).fit(cov_type="HC0", tol=1e-13)
    fit = ms.from_statsmodels(result)
    assert_allclose(fit.params, result.params, rtol=1e-7)
    assert fit.loglik == pytest.approx(result.llf)
    assert fit.nobs == np.sum(options.get("freq_weights", N))
    if "freq_weights" not in options:
        assert_same_coefficients(fit, result)


def test_weighted_least_squares(data):
    result = smf.wls("real ~ x", data, weights=data.t).fit(cov_type="HC0")
    assert_same_coefficients(ms.from_statsmodels(result), result)


def test_clusters_and_lags_are_not_dropped(data):
    model = smf.ols("real ~ x", data)
    for names in (["site"], ["site", "year"]):
        expected = ms.fit("real ~ x", data, "gaussian", cluster=names).se
        clustered = model.fit(cov_type="cluster", cov_kwds={"groups": data[names].squeeze().to_numpy()})
        assert_allclose(ms.from_statsmodels(clustered).se, expected)
        assert_allclose(ms.from_statsmodels(model.fit(), cluster=names).se, expected)
    serial = model.fit(cov_type="HAC", cov_kwds={"maxlags": 3})
    assert_allclose(ms.from_statsmodels(serial).se[:2], serial.bse)


def test_several_levels_and_two_parts(data):
    x = sm.add_constant(data[["x", "t"]])
    nominal = smf.mnlogit("grade ~ x + t", data).fit(disp=False)
    ordered = OrderedModel(data.grade, data[["x", "t"]], distr="logit").fit(**TIGHT)
    inflated = sm.ZeroInflatedPoisson(data["count"], x, x[["const", "x"]], exposure=data.t).fit(**TIGHT)
    dispersed = sm.ZeroInflatedNegativeBinomialP(data["count"], x).fit(**TIGHT)
    for result in (nominal, ordered, inflated, dispersed):
        fit = ms.from_statsmodels(result)
        assert fit.loglik == pytest.approx(result.llf, rel=1e-9)
        assert_allclose(fit.predict()["estimate"], result.predict(), rtol=1e-4)
    direct = ms.fit("count ~ x + t | x", data, "zip", offset="log(t)")
    assert_allclose(
        ms.marginal_effects(ms.from_statsmodels(inflated), "x").se, ms.marginal_effects(direct, "x").se
    )


@pytest.mark.parametrize("count", ["poisson", "negbin"])
def test_a_hurdle_gets_robust_errors(data, count):
    result = HurdleCountModel.from_formula("count ~ x + g", data, dist=count).fit(**TIGHT)
    fit = ms.from_statsmodels(result)
    assert fit.loglik == pytest.approx(result.llf, rel=1e-9)
    assert_allclose(fit.predict().estimate, result.predict(), rtol=1e-5)
    zeros = ms.fit("I(count > 0) ~ x + g", data, "cloglog")
    assert_allclose(fit.se[[f"zero:{name}" for name in zeros.names]], zeros.se, rtol=1e-6)


def test_a_transformed_response_can_be_compared(data):
    fit = ms.from_statsmodels(smf.ols("np.log(size) ~ x", data).fit())
    direct, rival = ms.fit("log(size) ~ x", data, "gaussian"), ms.fit("size ~ x", data, "gamma")
    assert ms.compare(fit, rival).statistic == pytest.approx(ms.compare(direct, rival).statistic)


class Counts(GenericLikelihoodModel):
    def loglikeobs(self, params):
        return stats.poisson.logpmf(self.endog, np.exp(self.exog @ params))


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e9, 0), (1e-9, 0), (1, 2000)])
def test_a_generic_model_equals_the_exact_one_in_any_units(data, scale, shift):
    data = data.assign(x=data.x * scale + shift)
    direct = ms.fit("count ~ x + t", data, "poisson", cluster="site")
    model = Counts(data["count"], sm.add_constant(data[["x", "t"]]))
    result = model.fit(direct.params.to_numpy(), maxiter=0, disp=False, skip_hessian=True)
    fit = ms.from_statsmodels(result, cluster=data.site)
    assert fit.names == ("const", "x", "t")
    assert_allclose(fit.params, direct.params, rtol=1e-8)
    assert_allclose(fit.se, direct.se, rtol=1e-5)


def test_a_generic_model_gets_the_other_procedures(data):
    fit = ms.from_statsmodels(Counts(data["count"], sm.add_constant(data[["x"]])).fit(disp=False, maxiter=8))
    direct = ms.fit("count ~ x", data, "poisson")
    assert "stopped short of the maximum" in str(fit)
    assert_allclose(fit.params, direct.params, rtol=1e-8)
    assert_allclose(ms.bootstrap(fit, n_resamples=100).se, direct.se, rtol=0.25)
    ours, exact = (ms.gimt(each, "log_gaic", variance="analytic", n_simulations=0) for each in (fit, direct))
    assert ours.statistic == pytest.approx(exact.statistic, rel=1e-4)
    rival = ms.fit("count ~ t", data, "negbin")
    assert ms.compare(fit, rival).vuong.statistic == pytest.approx(
        ms.compare(direct, rival).vuong.statistic, rel=1e-5
    )
    with pytest.raises(ms.InferenceError, match=r"use ms\.delta"):
        fit.predict()


@pytest.mark.parametrize(
    "make",
    [
        lambda data: sm.GeneralizedPoisson.from_formula("count ~ x", data),
        lambda data: smf.negativebinomial("count ~ x", data, loglike_method="nb1"),
        lambda data: BetaModel.from_formula("share ~ x", data),
        lambda data: OrderedModel(data.grade, data[["x"]], distr="probit"),
    ],
)
def test_other_models_are_differentiated_numerically(data, make):
    result = make(data).fit(**TIGHT)
    fit = ms.from_statsmodels(result)
    assert fit.loglik == pytest.approx(result.llf, rel=1e-10)
    assert_allclose([fit.params, fit.classical_se], [result.params, result.bse], rtol=1e-3)


@pytest.mark.parametrize("combine", [np.add, np.multiply])
def test_a_generic_model_that_is_not_identified_is_refused(data, combine):
    class Twice(GenericLikelihoodModel):
        def loglikeobs(self, params):
            return stats.poisson.logpmf(
                self.endog, np.exp(combine(*params[:2]) + params[2] * self.exog[:, 0])
            )

    result = Twice(data["count"], data[["x", "t", "size"]]).fit([0.5, 0.7, 0], skip_hessian=True, **TIGHT)
    with pytest.raises(ms.IdentificationError, match="flat in x and t"):
        ms.from_statsmodels(result)


class Ridge(Counts):
    def loglike(self, params):
        return super().loglike(params) - params @ params


class OnlyTotal(GenericLikelihoodModel):
    def loglike(self, params):
        return -np.sum((self.endog - self.exog @ params) ** 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda data: smf.ols("real ~ x", data).fit_regularized(alpha=0.1), "penalised"),
        (lambda data: smf.ols("real ~ x", data).fit_regularized(alpha=0.1, L1_wt=0), "penalised"),
        (lambda data: smf.ols("real ~ x", data).fit_regularized(alpha=0.1, refit=True), "penalised"),
        (lambda data: smf.glm("real ~ x", data).fit_regularized(alpha=0.1), "penalised"),
        (lambda data: smf.logit("yes ~ x", data).fit_regularized(alpha=1, disp=False), "penalised"),
        (lambda data: smf.poisson("count ~ x", data).fit_regularized(alpha=1, disp=False), "penalised"),
        (
            lambda data: sm.GLMGam(data.real, data[["t"]], sm.gam.BSplines(data.x, 5, 3), alpha=1).fit(),
            "penalised",
        ),
        (lambda data: Ridge(data["count"], data[["x"]]).fit(disp=False), "does not agree"),
        (lambda data: smf.glm("real ~ x + t", data).fit_constrained("x = t"), "constrained"),
        (lambda data: OnlyTotal(data.real, data[["x"]]).fit(disp=False), "Define its loglikeobs"),
        (lambda data: smf.rlm("real ~ x", data).fit(), "RLM does not give a log-likelihood"),
        (lambda data: smf.quantreg("real ~ x", data).fit(), "does not give a log-likelihood"),
        (lambda data: smf.gee("real ~ x", "site", data).fit(), "does not give a log-likelihood"),
        (
            lambda data: smf.glm("size ~ x", data, family=families.Tweedie(var_power=1.5)).fit(),
            "cannot be converted",
        ),
        (lambda data: smf.logit("share ~ x", data).fit(disp=False), "has fractions"),
        (
            lambda data: sm.tsa.MarkovRegression(data.real.to_numpy(), 2).smooth([0.9, 0.1, 0, 1, 3]),
            "each independent row",
        ),
        (lambda data: smf.ols("real ~ x", data), "needs the result"),
    ],
)
def test_what_is_not_a_maximum_likelihood_fit_is_refused(data, make, message):
    result = make(data)
    with pytest.raises(ms.SpecificationError, match=message):
        ms.from_statsmodels(result)


def test_separation_that_statsmodels_lets_through_is_an_error(data):
    result = smf.logit("yes ~ x + sure", data.assign(sure=1.0 * ((data.yes == 1) & (data.x > 0.8)))).fit(
        disp=False
    )
    with pytest.raises(ms.SeparationError, match="sure"):
        ms.from_statsmodels(result)


def test_a_dispersion_that_statsmodels_drove_to_zero_is_a_boundary(data):
    fit = ms.from_statsmodels(smf.negativebinomial("wins ~ x", data).fit(disp=False))
    assert_allclose(fit.params, [*ms.fit("wins ~ x", data, "poisson").params, -np.inf])
    assert "log_alpha" in fit.boundary
