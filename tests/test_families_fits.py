"""Families as users meet them: options, bad input, boundaries, and families of their own."""

import pickle
import runpy
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from conftest import HERE
from jax.scipy import stats

import misspec as ms
from misspec.models.families import FAMILIES, built_in

DESIGNS = HERE.parent / "studies" / "designs.py"
simulate = runpy.run_path(str(DESIGNS))["simulate"]
TWO_PART = ["zip", "zinb", "hurdle_poisson", "hurdle_negbin"]


def table(family, n=300, seed=0):
    return pd.DataFrame(simulate(family, np.random.default_rng(seed), n)[1])


def assert_same(fit, other):
    np.testing.assert_allclose(fit.params, other.params, rtol=1e-7, atol=1e-9)
    np.testing.assert_allclose(fit.se, other.se, rtol=1e-6)
    assert fit.loglik == pytest.approx(other.loglik, rel=1e-10)


def test_no_built_in_family_imports_jax():
    script = f"""
import runpy, sys, numpy as np, misspec as ms
designs = runpy.run_path({str(DESIGNS)!r})
for family in designs["FAMILIES"]:
    formula, data, options = designs["simulate"](family, np.random.default_rng(0), 200)
    fit = ms.fit(formula, data, **options)
    ms.check(fit, n_simulations=39), ms.bootstrap(fit, n_resamples=40)
    ms.gimt(fit, "log_gaic", variance="analytic", n_simulations=39)
print("jax" in sys.modules)"""
    assert (
        subprocess.run([sys.executable, "-c", script], check=True, stdout=-1, text=True).stdout == "False\n"
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fit_survives_pickling(family):
    formula, data, options = simulate(family, np.random.default_rng(0), 200)
    fit = ms.fit(formula, data, **options)
    assert_same(pickle.loads(pickle.dumps(fit)).with_cov("sandwich"), fit.with_cov("sandwich"))


@pytest.mark.parametrize(
    ("family", "option", "value"),
    [
        ("poisson", "trials", "x3"),
        ("logit", "trials", 5),
        ("gamma", "event", "x3"),
        ("gaussian", "left", 0),
        ("weibull", "right", 1),
        ("logit", "levels", [0, 1]),
        ("ordered_logit", "success", 1),
        ("multinomial", "offset", "x2"),
    ],
)
def test_an_option_of_another_family_is_refused(family, option, value):
    with pytest.raises(ms.SpecificationError, match=f"{family} family does not take {option}"):
        ms.fit("y ~ x1", table(family), family, **{option: value})


@pytest.mark.parametrize(
    ("family", "formula", "options", "message"),
    [
        ("binomial", "y ~ x1", {}, "needs trials"),
        ("binomial", "y ~ x1", {"trials": 2.5}, "whole number from 1 up, not 2.5"),
        ("binomial", "y ~ x1", {"trials": 3}, "from 0 to the number of trials, but y is"),
        ("binomial", "y ~ x1", {"trials": "x3"}, "trials must be a whole number from 1 up, but x3 is 0"),
        ("binomial", "I(y / trials) ~ x1", {"trials": "trials"}, "whole number of successes"),
        ("gamma", "I(y * x3) ~ x1", {}, "must be above zero"),
        ("beta", "x3 ~ x1", {}, "strictly between 0 and 1"),
        ("zip", "I(y / 2) ~ x1", {}, "whole number"),
        ("zip", "y ~ x1 | x2 | x3", {}, "has 3 parts .* takes 2"),
        ("poisson", "y ~ x1 | x2", {}, "has 2 parts .* takes 1"),
        ("tobit", "I(y - 1) ~ x1", {}, "from left = 0 to"),
        ("tobit", "y ~ x1", {"left": 2, "right": 1}, "left must be below right"),
        ("tobit", "y ~ x1", {"left": [0, 1]}, "left must be one number or the name of a column"),
        ("tobit", "y ~ x1", {"left": "x2"}, "from left = x2 to right = inf"),
        ("tobit", "y ~ x1", {"left": "y", "right": "y"}, "from left = y to right = y"),
        ("weibull", "y ~ x1", {"event": "event + 1"}, "1 for a failure and 0 .*status == 2"),
        ("weibull", "I(y * x3) ~ x1", {}, "a time above zero"),
        ("multinomial", "y ~ x1", {"levels": [0, 1, 2, 3]}, "levels has '3'.*empty level"),
        ("multinomial", "y ~ x1", {"levels": [0, 1]}, "also '2', which levels leaves out"),
        ("multinomial", "y ~ x1", {"levels": [0, 1, 1, 2]}, "repeats"),
        ("multinomial", "y ~ x1", {"levels": "012"}, "must be a list"),
        ("multinomial", "I(0 * y) ~ x1", {}, "nothing to explain"),
        ("multinomial", "x2 ~ x1", {}, "300 levels, and the limit .* is 30"),
        ("ordered_logit", "x2 ~ x1", {}, "300 levels, and the limit .* is 100"),
        ("ordered_logit", "y ~ 0 + x1", {}, "cutpoints already take the place of the intercept"),
    ],
)
def test_bad_input_is_named(family, formula, options, message):
    with pytest.raises(ms.MisspecError, match=message):
        ms.fit(formula, table(family), family, **options)


@pytest.mark.parametrize("family", TWO_PART)
def test_one_part_serves_for_both(family):
    data = table(family)
    fit = ms.fit("y ~ x1 + x2", data, family)
    assert "zero:x2" in fit.params
    assert_same(fit, ms.fit("y ~ x1 + x2 | x1 + x2", data, family))


def test_a_hurdle_is_a_logit_and_its_offset_is_for_the_counts():
    data = table("hurdle_poisson")
    fit = ms.fit("y ~ x1 | x1", data, "hurdle_poisson", offset="2 * x1")
    plain = ms.fit("y ~ x1 | x1", data, "hurdle_poisson")
    np.testing.assert_allclose(plain.params - fit.params, [0, 2, 0, 0], atol=1e-8)
    logit = ms.fit("I(y > 0) ~ x1", data, "logit")
    np.testing.assert_allclose([fit.params[2:], fit.se[2:]], [logit.params, logit.se])


def test_small_cases_are_simpler_families():
    binary, normal = table("logit"), table("gaussian")
    logit = ms.fit("y ~ x1", binary, "logit")
    assert_same(ms.fit("y ~ x1", binary, "multinomial"), logit)
    assert_same(ms.fit("y ~ x1", binary, "binomial", trials=1), logit)
    assert_same(ms.fit("y ~ x1", binary, "binomial", trials="1"), logit)
    ordered = ms.fit("y ~ x1", binary, "ordered_logit")
    np.testing.assert_allclose(ordered.params[["0|1", "x1"]] * [-1, 1], logit.params)
    np.testing.assert_allclose(ordered.se[["0|1", "x1"]], logit.se)
    assert_same(ms.fit("y ~ x1", normal, "tobit", left=-50), ms.fit("y ~ x1", normal, "tobit", right=50))


def test_censoring_on_the_right_mirrors_the_left():
    data = table("tobit")
    left, right = ms.fit("y ~ x1", data, "tobit"), ms.fit("I(-y) ~ x1", data, "tobit", right=0)
    np.testing.assert_allclose([left.params * [-1, -1, 1], left.se], [right.params, right.se])
    assert "Censored left at 0." in " ".join(left.notes)


def test_an_event_may_be_a_comparison_and_without_one_nothing_is_censored():
    data = table("weibull").assign(state=lambda d: np.where(d.event, "dead", "alive"), always=1)
    fit = ms.fit("y ~ x1", data, "weibull", event="event")
    assert_same(ms.fit("y ~ x1", data, "weibull", event="state == 'dead'"), fit)
    assert_same(ms.fit("y ~ x1", data, "weibull"), ms.fit("y ~ x1", data, "weibull", event="always"))
    with pytest.raises(ms.DataError, match="or write state == '"):
        ms.fit("y ~ x1", data, "weibull", event="state")


def test_the_order_of_labels_is_never_guessed():
    data, words = table("ordered_logit"), ["none", "low", "medium", "high"]
    by_number = ms.fit("y ~ x1", data, "ordered_logit")
    named = data.assign(y=np.array(words)[data.y])
    with pytest.raises(ms.DataError, match="order of y is not known"):
        ms.fit("y ~ x1", named, "ordered_logit")
    fit = ms.fit("y ~ x1", named, "ordered_logit", levels=words)
    assert fit.names == ("x1", "none|low", "low|medium", "medium|high")
    assert_same(fit, by_number)
    assert_same(
        ms.fit("y ~ x1", named.assign(y=pd.Categorical(named.y, words, True)), "ordered_logit"), by_number
    )
    assert_same(ms.fit("y ~ x1", data.assign(y=(data.y + 8).astype(str)), "ordered_logit"), by_number)


@pytest.mark.parametrize("family", ["multinomial", "ordered_logit"])
def test_a_level_that_one_group_lacks_is_named(family):
    data = table(family).query("not (x3 == 1 and y == 1)")
    with pytest.raises(ms.DataError, match="group x3 = 1: y is never '1'"):
        ms.fit("y ~ x1", data, family, by="x3")


@pytest.mark.parametrize("family", ["multinomial", "ordered_logit"])
def test_a_level_too_rare_for_the_start_is_still_fitted(family):
    data = table(family, 20_000)
    data.loc[data.index[data.y == 1][3:], "y"] = 0
    fit = ms.fit("y ~ 1", data, family)
    counts = np.bincount(data.y)
    assert fit.loglik == pytest.approx(counts @ np.log(counts / len(data)), rel=1e-10)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_large_gaussian_fit_is_least_squares(weighted):
    data = table("gaussian", 50_000).assign(w=lambda d: 1 + weighted * d.x2**2)
    fit = ms.fit("y ~ x1 + x3", data, "gaussian", offset="x2", weights="w" if weighted else None)
    root = np.sqrt(data.w / data.w.mean()).to_numpy()
    design = np.column_stack([root, root * data.x1, root * data.x3])
    coefficients, (squares,), *_ = np.linalg.lstsq(design, root * (data.y - data.x2))
    np.testing.assert_allclose(fit.params, [*coefficients, 0.5 * np.log(squares / len(data))], rtol=1e-10)


def underdispersed():
    data = table("poisson")
    return data.assign(y=np.random.default_rng(0).binomial(4, 1 / (1 + np.exp(-0.4 * data.x1))))


@pytest.mark.parametrize(
    ("family", "data", "terms", "reduced", "boundary"),
    [
        ("zip", underdispersed(), "x1 | 1", "poisson", ["zero:Intercept"]),
        ("zip", table("poisson").query("y > 0"), "x1", "poisson", ["zero:Intercept"]),
        ("zinb", underdispersed(), "x1 | x2", "poisson", ["log_alpha", "zero:Intercept"]),
        ("zinb", table("negbin").query("y > 0"), "x1 | 1", "negbin", ["zero:Intercept"]),
        ("zinb", underdispersed().eval("y = y * (x2 < 0)"), "x1", "zip", ["log_alpha"]),
        ("hurdle_negbin", underdispersed(), "x1", "hurdle_poisson", ["log_alpha"]),
    ],
)
def test_a_boundary_gives_the_reduced_fit(family, data, terms, reduced, boundary):
    fit = ms.fit(f"y ~ {terms}", data, family)
    smaller = ms.fit("y ~ x1", data, reduced)
    np.testing.assert_allclose(fit.params[~fit.is_held], smaller.params, rtol=1e-7, atol=1e-9)
    np.testing.assert_allclose(fit.se.dropna(), smaller.se, rtol=1e-7)
    assert fit.loglik == pytest.approx(smaller.loglik, rel=1e-10)
    assert fit.params[boundary].tolist() == [-np.inf] * len(boundary)
    assert fit.boundary == dict.fromkeys(boundary, -np.inf)
    assert "boundary" in fit.notes[0]


@pytest.mark.parametrize(
    ("family", "formula", "value", "message"),
    [
        *((family, "y ~ x1 + x3", 1, "x3 rises") for family in ("probit", "cloglog")),
        *((family, "y ~ x1 + x3", 0, "x3 falls") for family in ("binomial", "negbin", "tobit", "cloglog")),
        ("ordered_logit", "y ~ x1 + x3", 3, "x3 rises"),
        ("multinomial", "y ~ x1 + x3", 2, "2:x3 rises"),
        *((family, "y ~ x1 | x3", 0, "zero:x3 rises") for family in ("zip", "zinb")),
        *((family, "y ~ x1 | x3", 3, "zero:x3 falls.*no excess zeros") for family in ("zip", "zinb")),
        *((family, "y ~ x1 | x3", 0, "zero:x3 falls") for family in TWO_PART[2:]),
        *((family, "y ~ x1 | x3", 3, "zero:x3 rises.*no zeros") for family in TWO_PART[2:]),
        *((family, "y ~ x1 + x3 | x1", 0, "as x3 falls") for family in ("zip", "zinb")),
        *((family, "y ~ x1 + x3 | x1", 1, "as x3 falls.*all 1") for family in TWO_PART[2:]),
    ],
)
def test_a_group_with_one_outcome_has_no_estimate(family, formula, value, message):
    _, data, options = simulate(family, np.random.default_rng(0), 300)
    data["y"] = np.where(data["x3"] == 1, value, data["y"])
    with pytest.raises(ms.EstimationError, match=message):
        ms.fit(formula, data, **options)


def test_a_group_with_no_failures_has_no_estimate():
    with pytest.raises(ms.SeparationError, match="x3 rises"):
        ms.fit("y ~ x1 + x3", table("weibull"), "weibull", event="event * (1 - x3)")


def test_a_hurdle_cannot_tell_the_counts_of_a_group_that_has_none():
    with pytest.raises(ms.IdentificationError, match="flat in x3"):
        ms.fit("I(y * (1 - x3)) ~ x1 + x3 | x1", table("hurdle_poisson"), "hurdle_poisson")


def test_a_users_family_gets_what_a_built_in_one_does():
    def logpdf(y, eta, log_shape):
        z = jnp.exp(log_shape) * (jnp.log(y) - eta)
        return log_shape + z - jnp.exp(z) - jnp.log(y)

    def draw(rng, eta, log_shape):
        return np.exp(eta) * rng.weibull(np.exp(log_shape))

    own = ms.Family("own", logpdf, auxiliary=("log_shape",), simulate=draw)
    fits = [ms.fit("y ~ x1 + x3", table("gamma"), family, offset="0.1 * x2") for family in (own, "weibull")]
    assert_same(*fits)
    first, second = (ms.gimt(fit, "log_gaic", variance="analytic", n_simulations=39) for fit in fits)
    assert (first.statistic, first.pvalue) == pytest.approx((second.statistic, second.pvalue), rel=1e-6)


@pytest.mark.parametrize(
    ("logpdf", "options", "message"),
    [
        (lambda y, eta: y * eta - np.exp(eta), {}, r"log-density failed at line.*Write jnp\.exp"),
        (lambda y, eta: eta if y > 0 else -eta, {}, r"Write jnp\.where"),
        (lambda y, eta, spread: eta, {}, "arguments must be y, each linear predictor"),
        (lambda y, eta: jnp.stack([y, eta]), {}, "one number for one observation"),
        (lambda y, eta, spread: eta, {"auxiliary": "spread"}, "tuples of names"),
        (lambda y, eta, size: eta, {"columns": ("size",)}, "needs size. Give its column"),
    ],
)
def test_mistakes_in_a_users_family(logpdf, options, message):
    with pytest.raises(ms.SpecificationError, match=message):
        ms.fit("y ~ x1", table("poisson"), ms.Family("own", logpdf, **options))


def test_a_users_family_may_have_two_parts_and_labels_or_columns():
    scaled = ms.Family(
        "scaled",
        lambda y, mean, spread: stats.norm.logpdf(y, mean, jnp.exp(spread)),
        parts=(("", 0), ("sd:", 1)),
    )
    data = table("gaussian")
    fit = ms.fit("y ~ x1 | 1", data, scaled)
    assert fit.names == ("Intercept", "x1", "sd:Intercept")
    np.testing.assert_allclose(fit.params, ms.fit("y ~ x1", data, "gaussian").params)

    binary = ms.Family("own", lambda y, eta: y * eta - jnp.logaddexp(0, eta), response="binary")
    words = table("logit").assign(y=lambda d: np.where(d.y, "hit", "miss"))
    assert_same(*(ms.fit("y ~ x1", words, family, success="hit") for family in (binary, "logit")))

    counted = ms.Family(
        "own",
        lambda y, eta, trials: stats.binom.logpmf(y, trials, 1 / (1 + jnp.exp(-eta))),
        columns=("trials",),
    )
    assert_same(*(ms.fit("y ~ x1", table("binomial"), f, trials="trials") for f in (counted, "binomial")))
    with pytest.raises(ms.SpecificationError, match="own family needs trials"):
        ms.fit("y ~ x1", table("binomial"), counted)


def logistic_logpdf(y, centre, log_scale):
    return stats.logistic.logpdf(y, centre, jnp.exp(log_scale))


def normal_logpdf(y, mean, log_sigma):
    return stats.norm.logpdf(y, mean, jnp.exp(log_sigma))


@pytest.mark.parametrize("unit", [1e-9, 1e4, 1e12])
@pytest.mark.parametrize("scale", [{"auxiliary": ("log_scale",)}, {"parts": (("", 0), ("scale:", 1))}])
def test_a_users_family_starts_well_in_any_units(unit, scale):
    data, own = table("gaussian"), ms.Family("logistic", logistic_logpdf, **scale)
    plain, scaled = (ms.fit("y ~ x1", data.assign(y=(data.y + 5) * k), own) for k in (1, unit))
    assert scaled.params["x1"] == pytest.approx(unit * plain.params["x1"], rel=1e-6)


@pytest.mark.parametrize("family", ["ordered_logit", "multinomial"])
@pytest.mark.parametrize("step", [1, 0.1])
@pytest.mark.parametrize("response", ["y", "I(y + 0)"])
@pytest.mark.parametrize("is_saved", [False, True])
def test_levels_that_differ_by_rounding_are_one(family, step, response, is_saved, tmp_path):
    data = table(family).assign(y=lambda data: np.round(data.y * step, 1))
    rounded = data.assign(y=np.where(data.x3, data.y * (1 + 2**-52), data.y))
    rounded.to_csv(path := tmp_path / "data.csv", index=False)
    fit, expected = (ms.fit(f"{response} ~ x1", d, family) for d in (path if is_saved else rounded, data))
    assert fit.names == expected.names
    assert_same(fit, expected)


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"mean": lambda centre: centre}, r"mean .* a function of \(eta, log_scale\)"),
        ({"mean": np.exp}, r"mean .* a function of \(eta, log_scale\)"),
        ({"simulate": lambda centre, log_scale: centre}, r"simulate .* \(rng, eta, log_scale\)"),
        ({"guess": lambda: [0]}, r"guess .* \(y\)"),
        ({"valid": True}, r"valid .* \(y\)"),
    ],
)
def test_a_function_with_the_wrong_arguments_is_refused(functions, message):
    own = ms.Family("logistic", logistic_logpdf, auxiliary=("log_scale",), **functions)
    with pytest.raises(ms.SpecificationError, match=message):
        ms.fit("y ~ x1", table("gaussian"), own)


def known_spread(**options):
    return ms.Family(
        "known", lambda y, mean, sd: stats.norm.logpdf(y, mean, sd), mean=lambda mean, sd: mean, **options
    )


def test_a_further_column_has_any_name_and_its_own_rule():
    data = table("gaussian").assign(s=lambda data: np.exp(data.x2))
    own = known_spread(columns={"sd": (lambda sd: sd > 0, "above zero")})
    weighted = ms.fit("y ~ x1", data.assign(w=data.s**-2), "gaussian", weights="w")
    for fit in (ms.fit("y ~ x1", data, own, sd="s"), ms.fit("y ~ x1", data, own, sd="exp(x2)")):
        np.testing.assert_allclose(pickle.loads(pickle.dumps(fit)).params, weighted.params[:2])
    with pytest.raises(ms.DataError, match="sd must be above zero, but x2 is -"):
        ms.fit("y ~ x1", data, own, sd="x2")


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gaussian", {"clustr": "x3"}, "no option 'clustr'. Did you mean 'cluster'"),
        ("binomial", {"trails": "x3"}, "Did you mean 'trials'"),
        (known_spread(columns=("sd",)), {"sdd": "x3"}, "Did you mean 'sd'"),
        (known_spread(columns={"sd": "positive"}), {"sd": "x3"}, "a function and words"),
        (ms.Family("own", lambda y, eta, weights: eta, columns=("weights",)), {}, "its own use for weights"),
        (ms.Family("own", lambda y, eta, x0: eta, columns=("x0",)), {"x0": "x3"}, "cannot be named 'x0'"),
        ("poisson", {"dispersion": "x3"}, "does not take dispersion. It is for .*negbin"),
        ("ordered_logit", {"dispersion": "x3"}, "does not take dispersion"),
        ("gaussian", {"dispersion": "x3", "log_sigma": "x1"}, "Give only one"),
        ("gaussian", {"dispersion": "x1 | x3"}, "must be terms"),
        ("gaussian", {"dispersion": "y ~ x3"}, "must be terms"),
        ("gaussian", {"dispersion": 2.0}, "must be terms"),
        ("gaussian", {"dispersion": "y"}, "both sides"),
    ],
)
def test_a_wrong_keyword_is_refused(family, options, message):
    with pytest.raises(ms.SpecificationError, match=message):
        ms.fit("y ~ x1", table("gaussian"), family, **options)


def changing_spread(n=400):
    data = table("gaussian", n)
    return data.assign(y=data.x1 + np.exp(0.5 * data.x2) * np.random.default_rng(1).standard_normal(n))


def test_a_formula_for_the_dispersion_is_a_second_part():
    data, functions = changing_spread(), {"mean": lambda mean, log_sigma: mean}
    two_part = ms.Family("normal", normal_logpdf, parts=(("", 0), ("log_sigma:", 1)), **functions)
    own = ms.Family("normal", normal_logpdf, auxiliary=("log_sigma",), **functions)
    expected = ms.fit("y ~ x1 | x2 + C(x3)", data, two_part)
    for family, keyword in [("gaussian", "dispersion"), ("gaussian", "log_sigma"), (own, "dispersion")]:
        fit = ms.fit("y ~ x1", data, family, **{keyword: "x2 + C(x3)"})
        assert fit.names == expected.names
        assert_same(fit, expected)
        np.testing.assert_allclose(fit.predict(data[:3]), expected.predict(data[:3]), rtol=1e-6)


def test_a_later_auxiliary_parameter_takes_a_formula_by_its_name():
    def logpdf(y, eta, shift, log_sigma):
        return normal_logpdf(y, eta + shift, log_sigma)

    data, own = changing_spread(), ms.Family("shifted", logpdf, auxiliary=("shift", "log_sigma"))
    fit, expected = (
        ms.fit("y ~ 0 + x1", data, own, log_sigma="x2"),
        ms.fit("y ~ x1", data, "gaussian", dispersion="x2"),
    )
    assert fit.names == ("x1", "shift:Intercept", "log_sigma:Intercept", "log_sigma:x2")
    np.testing.assert_allclose(fit.params, expected.params.iloc[[1, 0, 2, 3]], rtol=1e-6)


def test_a_varying_precision_is_that_of_statsmodels():
    from statsmodels.othermod.betareg import BetaModel

    data = table("beta")
    theirs = BetaModel.from_formula("y ~ x1 + x3", data, exog_precision_formula="~ x1")
    theirs = theirs.fit(method="newton", disp=False)
    fit = ms.fit("y ~ x1 + x3", data, "beta", dispersion="x1")
    np.testing.assert_allclose(fit.params, theirs.params, rtol=1e-6)
    np.testing.assert_allclose(fit.classical_se, theirs.bse, rtol=1e-6)


def test_check_rejects_a_constant_spread_and_passes_its_formula():
    data = changing_spread()
    constant, varying = (ms.fit("y ~ x1 + x2", data, "gaussian", dispersion=terms) for terms in (None, "x2"))
    assert ms.check(constant).pvalue < 0.01 < 0.05 < ms.check(varying).pvalue
    assert ms.compare(constant, varying).preferred == 1


@pytest.mark.parametrize("family", [name for name in FAMILIES if "dispersion" in built_in(name).options])
def test_every_dispersion_takes_a_formula(family):
    formula, columns, options = simulate(family, np.random.default_rng(3), 600)
    data, (name, *_) = pd.DataFrame(columns), built_in(family).auxiliary
    plain, constant, fit = (ms.fit(formula, data, **options, dispersion=d) for d in (None, "1", "x2"))
    assert_same(constant, plain)
    assert {f"{name}:Intercept", f"{name}:x2"} <= set(fit.names)
    nested = ms.compare(fit, plain)
    assert nested.wilks.statistic == pytest.approx(2 * (fit.loglik - plain.loglik))
    assert ms.check(fit, n_simulations=39).pvalue > 0.05
    np.testing.assert_allclose(ms.bootstrap(fit, 100, method="model").se, fit.classical_se, rtol=0.35)
    step = 1e-4
    up, down = (fit.predict(data.assign(x2=data.x2 + h)).estimate.mean() for h in (step, -step))
    assert ms.marginal_effects(fit).params["x2"] == pytest.approx((up - down) / (2 * step), abs=1e-6)


@pytest.mark.parametrize(("family", "limit"), [("negbin", "poisson"), ("zinb", "zip")])
def test_a_varying_dispersion_can_vanish_in_every_row(family, limit):
    data, rng = table("poisson", 600), np.random.default_rng(0)
    data["y"] = rng.binomial(8, 0.5, len(data)) * (rng.random(len(data)) < (0.7 if limit == "zip" else 1))
    fit, expected = ms.fit("y ~ x1", data, family, dispersion="x3"), ms.fit("y ~ x1", data, limit)
    assert fit.boundary == {"log_alpha:Intercept": -np.inf}
    np.testing.assert_allclose(fit.params[list(expected.names)], expected.params, rtol=1e-6)


def test_a_varying_dispersion_stays_when_the_excess_zeros_vanish():
    data = table("negbin", 600).query("y > 0 or x2 > 1")
    fit, expected = (
        ms.fit(f, data, family, dispersion="x3")
        for f, family in [("y ~ x1 | 1", "zinb"), ("y ~ x1", "negbin")]
    )
    assert fit.boundary == {"zero:Intercept": -np.inf}
    np.testing.assert_allclose(fit.params[list(expected.names)], expected.params, rtol=1e-6)


def entering_late(n=600):
    """Those who fail before they would have entered are never seen."""
    rng, data = np.random.default_rng(0), table("gaussian", n)
    failure, entry = np.exp(0.5 * data.x1) * rng.weibull(1.5, n), rng.uniform(0, 1, n)
    end = entry + rng.uniform(0.2, 2, n)
    return data.assign(y=np.minimum(failure, end), event=failure <= end, t0=entry)[failure > entry]


def test_delayed_entry_recovers_the_law_and_is_simulated_as_it_was_seen():
    data = entering_late()
    fit, naive = (ms.fit("y ~ x1", data, "weibull", event="event", entry=entry) for entry in ("t0", None))
    truth = [0, 0.5, np.log(1.5)]
    assert (abs(fit.params - truth) < 2.5 * fit.se).all()
    assert (abs(naive.params - truth) > 2.5 * naive.se).all()
    drawn = fit.estimate.model.simulate(
        fit.estimate.theta, fit.estimate.sample.table, np.random.default_rng(0), 20
    )
    assert (drawn["y"] > data.t0.to_numpy()).all()
    assert (drawn["y"].mean(), drawn["event"].mean()) == pytest.approx(
        (data.y.mean(), data.event.mean()), rel=0.04
    )
    assert ms.check(fit, n_simulations=39).pvalue > 0.05
    with pytest.raises(ms.InferenceError, match="survival until entry as given"):
        ms.compare(fit, naive)
    renamed = ms.fit("y ~ x1", data.assign(start=data.t0), "loglogistic", event="event", entry="start")
    assert 0 <= ms.compare(fit, renamed).pvalue <= 1
    with pytest.raises(ms.InferenceError, match="different times of entry"):
        ms.compare(fit, ms.fit("y ~ x1", data.assign(t0=data.t0 / 2), "weibull", event="event", entry="t0"))


@pytest.mark.parametrize(("entry", "message"), [("y", "later than its entry, y"), ("-t0", "zero or more")])
def test_an_impossible_entry_is_refused(entry, message):
    with pytest.raises(ms.DataError, match=message):
        ms.fit("y ~ x1", entering_late(), "lognormal", entry=entry)


def test_a_users_family_with_an_event_compares_with_ours():
    def exponential(y, eta, event, entry):
        return -event * eta - (y - entry) * jnp.exp(-eta)

    own = ms.Family("exponential", exponential, columns=("event", "entry"))
    fits = [ms.fit("y ~ x1", entering_late(), f, event="event", entry="t0") for f in ("weibull", own)]
    comparison = ms.compare(*fits)
    assert (comparison.relation, comparison.preferred) == ("nested", 0)


def test_a_lognormal_is_a_gaussian_of_the_log():
    data = table("gamma")
    fit, logged = ms.fit("y ~ x1", data, "lognormal"), ms.fit("log(y) ~ x1", data, "gaussian")
    np.testing.assert_allclose([fit.params, fit.se], [logged.params, logged.se], rtol=1e-6)
    np.testing.assert_allclose(fit.conf_int(), logged.conf_int(), rtol=1e-6)
    assert ms.compare(fit, logged).relation == "identical"
    nested = ms.compare(ms.fit("y ~ x1 + x3", data, "lognormal"), logged)
    expected = ms.compare(ms.fit("log(y) ~ x1 + x3", data, "gaussian"), logged)
    assert (nested.relation, nested.pvalue) == ("nested", pytest.approx(expected.pvalue, rel=1e-4))


@pytest.mark.parametrize("family", ["loglogistic", "student_t"])
def test_too_long_a_tail_has_no_mean(family):
    fit = ms.fit("I(y**5) ~ x1", table(family), family)
    for procedure in (ms.predict, ms.marginal_effects):
        with pytest.raises(ms.InferenceError, match=r"has no (finite )?mean"):
            procedure(fit)


@pytest.mark.parametrize("options", [{}, {"dispersion": "x3"}, {"log_df": "x3"}], ids=str)
def test_a_t_with_short_tails_is_the_gaussian(options):
    data = table("gaussian").eval("y = x1 + x2")
    fit = ms.fit("y ~ x1", data, "student_t", **options)
    expected = ms.fit("y ~ x1", data, "gaussian", dispersion=options.get("dispersion"))
    assert list(fit.boundary.values()) == [np.inf]
    np.testing.assert_allclose([fit.params[~fit.is_held], fit.se.dropna()], [expected.params, expected.se])


def test_a_t_is_hardly_moved_by_a_wild_value_and_has_the_gaussian_on_its_boundary():
    data = table("student_t")
    fit = ms.fit("y ~ x1", data, "student_t")
    wild = ms.fit("y ~ x1", data.assign(y=data.y.mask(data.index == 0, 1e12)), "student_t")
    assert abs(wild.params["x1"] - fit.params["x1"]) < fit.se["x1"]
    comparison = ms.compare(ms.fit("y ~ x1", data, "gaussian"), fit, n_simulations=39)
    assert (comparison.relation, comparison.preferred) == ("boundary", 1)


@pytest.mark.parametrize("options", [{"trials": 4}, {"trials": "n", "dispersion": "x3"}], ids=str)
def test_a_betabinomial_without_overdispersion_is_the_binomial(options):
    data = underdispersed().assign(n=4, y=lambda data: data.y.clip(1, 3))
    fit, expected = (
        ms.fit("y ~ x1", data, "betabinomial", **options),
        ms.fit("y ~ x1", data, "binomial", trials=4),
    )
    assert list(fit.boundary.values()) == [np.inf]
    np.testing.assert_allclose([fit.params[~fit.is_held], fit.se.dropna()], [expected.params, expected.se])


def test_the_binomial_is_on_the_betabinomials_boundary():
    fits = [ms.fit("y ~ x1", table("betabinomial"), f, trials="trials") for f in ("binomial", "betabinomial")]
    comparison = ms.compare(*fits, n_simulations=39)
    assert (comparison.relation, comparison.preferred) == ("boundary", 1)


def test_a_betabinomial_of_very_many_trials_is_the_beta():
    data = table("beta")
    fit = ms.fit("y ~ x1", data.assign(y=np.round(data.y * 1e12)), "betabinomial", trials=1e12)
    np.testing.assert_allclose(fit.params, ms.fit("y ~ x1", data, "beta").params, rtol=1e-6)


@pytest.mark.parametrize(
    ("family", "source", "options", "message"),
    [
        ("betabinomial", "logit", {"trials": 1}, "flat in log_precision"),
        ("student_t", "logit", {}, "many responses are tied"),
    ],
)
def test_a_spread_that_the_data_cannot_give_is_explained(family, source, options, message):
    with pytest.raises(ms.EstimationError, match=message):
        ms.fit("I(y * x3) ~ x1", table(source, 60), family, **options)


def test_student_t_is_not_held_at_a_lower_maximum_by_bad_leverage_points(tmp_path):
    x, noise = np.random.default_rng(0).normal(size=(2, 100))
    x[:10] = 8 + 0.1 * x[:10]
    data = pd.DataFrame({"x": x, "y": np.where(np.arange(100) < 10, -4, x) + 0.1 * noise})
    data[:50].to_parquet(tmp_path / "0.parquet")
    data[50:].to_parquet(tmp_path / "1.parquet")
    for source in data, data * 1e6 + 1e7, tmp_path:
        assert ms.fit("y ~ x", source, "student_t").params["x"] == pytest.approx(1, abs=0.05)
