"""Each family's density, derivatives, mean and simulator, against JAX, SciPy and each other."""

import functools
import itertools
from decimal import Decimal, localcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.special
import scipy.stats
from jax.nn import log_sigmoid, log_softmax, sigmoid
from jax.scipy import stats
from jax.scipy.special import gammaln

from misspec.models.autodiff.compiling import run_jax
from misspec.models.families import FAMILIES, OPTIONS, built_in, special
from misspec.models.families.follow_up import followed_up
from misspec.models.families.jets import Jet

SETTINGS = {
    "binomial": {"trials": "n"},
    "betabinomial": {"trials": "n"},
    "multinomial": {"levels": tuple("abcd")},
    "ordered_logit": {"levels": tuple("abcd")},
    "ordered_probit": {"levels": tuple("abcd")},
    "tobit": {"left": -0.5, "right": 1.0},
}


def poisson(y, eta):
    return stats.poisson.logpmf(y, jnp.exp(eta))


def negbin(y, eta, log_alpha):
    size, mean = jnp.exp(-log_alpha), jnp.exp(eta)
    ways = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
    return ways + y * jnp.log(mean / (mean + size)) + size * jnp.log(size / (mean + size))


def inflated(count):
    return lambda y, eta, zero, *rest: jnp.log(
        (y == 0) * sigmoid(zero) + sigmoid(-zero) * jnp.exp(count(y, eta, *rest))
    )


def hurdle(count):
    def logpdf(y, eta, zero, *rest):
        truncated = count(y, eta, *rest) - jnp.log1p(-jnp.exp(count(0 * y, eta, *rest)))
        return jnp.where(y == 0, log_sigmoid(-zero), log_sigmoid(zero) + truncated)

    return logpdf


def beta(y, eta, log_precision):
    a, b = sigmoid(eta) * jnp.exp(log_precision), sigmoid(-eta) * jnp.exp(log_precision)
    return (a - 1) * jnp.log(y) + (b - 1) * jnp.log1p(-y) + gammaln(a + b) - gammaln(a) - gammaln(b)


def student_t(y, centre, log_sigma, log_df):
    df, z = jnp.exp(log_df), (y - centre) / jnp.exp(log_sigma)
    constant = gammaln((df + 1) / 2) - gammaln(df / 2) - jnp.log(df * jnp.pi) / 2
    return constant - log_sigma - (df + 1) / 2 * jnp.log1p(z * z / df)


def betabinomial(y, eta, log_precision, trials):
    a, b = sigmoid(eta) * jnp.exp(log_precision), sigmoid(-eta) * jnp.exp(log_precision)
    ways = gammaln(trials + 1) - gammaln(y + 1) - gammaln(trials - y + 1)
    rising = gammaln(jnp.stack([a + y, b + trials - y, a + b, a, b, a + b + trials]))
    return ways + rising[:3].sum() - rising[3:].sum()


def bernoulli(chance):
    return lambda y, eta: jnp.log(jnp.where(y == 1, chance(eta), 1 - chance(eta)))


def pick(y, each):
    return sum((y == level) * value for level, value in enumerate(each))


def ordered(chance):
    def logpdf(y, eta, *later):
        below = [0.0, *(chance(cut - eta) for cut in (0.0, *later)), 1.0]
        return jnp.log(pick(y, below[1:]) - pick(y, below[:-1]))

    return logpdf


def tobit(y, mean, log_sigma):
    z = (y - mean) / jnp.exp(log_sigma)
    inside = jnp.where(y == 1, jnp.log(stats.norm.cdf(-z)), stats.norm.logpdf(z) - log_sigma)
    return jnp.where(y == -0.5, jnp.log(stats.norm.cdf(z)), inside)


def weibull(y, eta, log_shape, event):
    power = (y / jnp.exp(eta)) ** jnp.exp(log_shape)
    return event * jnp.log(jnp.exp(log_shape) * power / y) - power


def lognormal(y, eta, log_sigma, event):
    law = jnp.log(y), eta, jnp.exp(log_sigma)
    return jnp.where(event, stats.norm.logpdf(*law) - jnp.log(y), stats.norm.logsf(*law))


def loglogistic(y, eta, log_shape, event):
    power = (y / jnp.exp(eta)) ** jnp.exp(log_shape)
    return event * jnp.log(jnp.exp(log_shape) * power / y / (1 + power)) - jnp.log1p(power)


TEXTBOOK = {
    "gaussian": lambda y, mean, log_sigma: stats.norm.logpdf(y, mean, jnp.exp(log_sigma)),
    "gamma": lambda y, eta, s: stats.gamma.logpdf(y, jnp.exp(s), scale=jnp.exp(eta - s)),
    "beta": beta,
    "student_t": student_t,
    "logit": bernoulli(sigmoid),
    "probit": bernoulli(stats.norm.cdf),
    "cloglog": bernoulli(lambda eta: 1 - jnp.exp(-jnp.exp(eta))),
    "binomial": lambda y, eta, trials: stats.binom.logpmf(y, trials, sigmoid(eta)),
    "betabinomial": betabinomial,
    "poisson": poisson,
    "negbin": negbin,
    "zip": inflated(poisson),
    "zinb": inflated(negbin),
    "hurdle_poisson": hurdle(poisson),
    "hurdle_negbin": hurdle(negbin),
    "multinomial": lambda y, *etas: pick(y, log_softmax(jnp.stack([0 * y, *etas]), axis=0)),
    "ordered_logit": ordered(sigmoid),
    "ordered_probit": ordered(stats.norm.cdf),
    "tobit": tobit,
    "weibull": weibull,
    "lognormal": lognormal,
    "loglogistic": loglogistic,
}
each_family = pytest.mark.parametrize("name", FAMILIES)


def built(name):
    family = built_in(name)
    settings = SETTINGS.get(name, {"event": "failed"} if "event" in family.options else {})
    return family.traits.build(**settings) if settings else family


def arguments(family, rng, batch, n):
    """Random predictors, auxiliary parameters in rising order, and further columns."""
    linear = list(rng.uniform(-1.5, 1.5, (len(family.parts), batch, n)))
    auxiliary = list(np.sort(rng.uniform(0.2, 1.2, (len(family.auxiliary), batch, 1)), axis=0))
    columns = {"trials": rng.integers(1, 9, (1, n)) * 1.0, "event": rng.integers(2, size=(1, n)) * 1.0}
    return [*linear, *auxiliary], {column: columns[column] for column in family.columns}


def draw(family, rng, predictors, extras):
    return family.simulate(rng, *np.broadcast_arrays(*predictors), **extras) * 1.0


def expansion(family, y, predictors, extras):
    with np.errstate(all="ignore"):
        terms = family.terms([], y, predictors, extras, 3)
        return terms.loglik, terms.derivative(1) | terms.derivative(2) | terms.derivative(3)


def differentiated(logpdf, count):
    """From rows of `count` predictors, the response and any columns, to the value and three derivatives."""

    def deepened(function):
        def one_more(at, given):
            highest, lower = jax.jacfwd(function, has_aux=True)(at, given)
            return highest, (*lower, highest)

        return one_more

    def value(at, given):
        return (density := logpdf(given[0], *at, *given[1:])), (density,)

    each = jax.vmap(jax.vmap(lambda row: deepened(deepened(deepened(value)))(row[:count], row[count:])[1]))
    return jax.jit(each, compiler_options={"xla_backend_optimization_level": 0})


@each_family
def test_closed_forms_agree_with_jax_on_the_textbook_density(name):
    family, rng = built(name), np.random.default_rng(1)
    predictors, extras = arguments(family, rng, 2, 400)
    responses = draw(family, rng, predictors, extras)
    if name in (
        "gamma",
        "beta",
        "negbin",
        "student_t",
        "betabinomial",
    ):  # either side of where Stirling's series takes over
        predictors[-1] = np.array([[-2.5], [3.5]])
    by_jax = differentiated(TEXTBOOK[name], len(predictors))
    for y in (responses[:1], responses):  # one response for the batch, and one for each member
        inputs = np.stack(np.broadcast_arrays(*predictors, y, *extras.values()), axis=-1)
        expected = run_jax(by_jax, inputs)
        for rows in (400, 2):  # two are too few for a table of counts
            columns = {column: values[:, :rows] for column, values in extras.items()}
            loglik, partials = expansion(family, y[:, :rows], [p[:, :rows] for p in predictors], columns)
            np.testing.assert_allclose(loglik, expected[0][:, :rows], rtol=1e-9, atol=1e-11)
            for order in (1, 2, 3):
                for key in itertools.combinations_with_replacement(range(len(predictors)), order):
                    actual = np.broadcast_to(partials.get(key, 0.0), loglik.shape)
                    np.testing.assert_allclose(actual, expected[order][:, :rows, *key], rtol=1e-7, atol=1e-8)


@each_family
def test_the_density_the_mean_and_the_simulator_describe_one_law(name):
    family, rng, n = built(name), np.random.default_rng(2), 40_000
    predictors, extras = arguments(family, rng, 1, 1)
    extras |= {"event": np.ones((1, 1))} if "event" in extras else {}
    if name == "beta":
        predictors[1] += 2
    if name == "lognormal":  # or its tail is too long to integrate
        predictors[1] -= 1

    def density(y):
        with np.errstate(all="ignore"):
            return np.exp(family.logpdf(np.atleast_2d(y), *predictors, **extras))[0]

    def expectation(function, cut):
        if family.discrete:
            last = len(family.levels) - 1 if family.levels else 1 if family.response == "binary" else 2000
            values = np.arange(np.ravel(extras.get("trials", last))[0] + 1.0)
            return density(values) @ function(values)
        limits = list(family.censoring.sides.values()) if family.name == "tobit" else []
        valid = family.valid(np.array([-1.0, 2.0]), **extras).ravel() if family.valid else (True, True)
        low, high = limits or (-np.inf if valid[0] else 0, np.inf if valid[1] else 1)
        inside = sum(
            scipy.integrate.quad(lambda y: density(y)[0] * function(y), *ends)[0]
            for ends in ((low, cut), (cut, high))
        )
        return inside + sum(density(y)[0] * function(y) for y in limits)

    drawn = draw(family, rng, [np.broadcast_to(p, (1, n)) for p in predictors], extras)[0]
    mean = family.mean(*predictors, **extras)[0, 0]
    assert expectation(lambda y: 1 + 0 * y, drawn.mean()) == pytest.approx(1, abs=1e-7)
    if family.levels:
        np.testing.assert_allclose(mean, density(np.arange(4.0)))
    else:
        assert mean == pytest.approx(expectation(lambda y: y, drawn.mean()), rel=1e-6)
    for cut in np.quantile(drawn, [0.1, 0.5, 0.8], method="lower"):
        below = expectation(lambda y, cut=cut: y <= cut, cut)
        assert np.mean(drawn <= cut) == pytest.approx(below, abs=0.01)
        assert family.cdf(np.array([[cut]]), *predictors, **extras) == pytest.approx(below, abs=1e-7)


@each_family
def test_the_distribution_function_rises_from_0_to_1_and_jumps_by_each_mass(name):
    family, rng = built(name), np.random.default_rng(3)
    predictors, extras = arguments(family, rng, 2, 50)
    y = draw(family, rng, predictors, extras)
    places = (y - 1e12, y - 1, y - 0.5, y, y + 0.5, y + 1e12)
    lowest, before, between, at, after, highest = values = np.array(
        [family.cdf(place, *predictors, **extras) for place in places]
    )
    assert (np.diff(values, axis=0) >= -1e-15).all()
    np.testing.assert_allclose(lowest, 0, atol=1e-12)
    np.testing.assert_allclose(highest, 1, atol=1e-12)
    if family.discrete:
        np.testing.assert_allclose(at - before, np.exp(family.logpdf(y, *predictors, **extras)), atol=1e-12)
        np.testing.assert_array_equal([between, after], [before, at])


def test_the_negbins_distribution_function_tends_to_the_poissons():
    y, eta = np.arange(12.0), np.log(3.5)
    expected = scipy.stats.poisson.cdf(y, 3.5)
    np.testing.assert_allclose(built_in("poisson").cdf(y, eta), expected, rtol=1e-12)
    np.testing.assert_allclose(built_in("negbin").cdf(y, eta, -30.0), expected, rtol=1e-9)


@pytest.mark.parametrize(("eta", "log_precision"), [(0.3, -1.0), (-2.0, 3.0), (1.0, 6.5), (-1.0, 11.0)])
def test_the_betabinomials_distribution_function_in_many_trials(eta, log_precision):
    a, b = np.exp(log_precision) * scipy.special.expit([eta, -eta])
    expected = scipy.stats.betabinom.pmf(np.arange(3001), 3000, a, b).cumsum()
    y = np.arange(20, 3000, 90)
    np.testing.assert_allclose(
        built_in("betabinomial").cdf(y, eta, log_precision, 3000.0), expected[y], atol=1e-8
    )


@each_family
def test_a_family_is_registered_under_its_own_name(name):
    assert (built_in(name).name, bool(built_in(name).traits.summary)) == (name, True)


def test_the_declared_options_are_those_that_the_families_take():
    taken = {name for family in map(built_in, FAMILIES) for name in {*family.options} - {*family.auxiliary}}
    assert taken - {"offset", "dispersion", "levels"} == OPTIONS.keys()


def exact_log_normal_cdf(z):
    """By Laplace's continued fraction, less a constant."""
    tail = 0
    for depth in range(3000, 0, -1):
        tail = depth / (tail - z)
    return -z * z / 2 - (tail - z).ln()


def exact_stirling_error(log_x):
    """By the recurrence of the gamma function, up to where the first terms of the series are enough."""
    x, steps = log_x.exp(), 400
    far = x + steps
    product = functools.reduce(lambda total, j: total * (x + j), range(steps), 1)
    series = 1 / (12 * far) - 1 / (360 * far**3) + 1 / (1260 * far**5)
    half = Decimal("0.5")
    return (far - half) * far.ln() - steps + series - product.ln() - (x - half) * log_x


@pytest.mark.parametrize(
    ("function", "exact", "points"),
    [
        (special.log1p_exp, lambda x: (1 + x.exp()).ln(), [-100, -30, 0.5, 30, 100]),
        (special.log1m_exp, lambda x: (1 - x.exp()).ln(), [-100, -2, -0.5, -1e-12]),
        (special.log_gumbel_cdf, lambda x: (1 - (-x.exp()).exp()).ln(), [-5, 0, 2, 4.5]),
        (special.log_normal_cdf, exact_log_normal_cdf, [-1e5, -300, -6.1, -5.9, -2]),
        (special.stirling_error, exact_stirling_error, [-100, -3, 0, 2.4, 2.6, 25]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_tails_keep_their_relative_accuracy(function, exact, points):
    """Against differences in 200 digits. Many copies of each point take the path for long arrays."""
    for point in points:
        with localcontext(prec=200):
            step = Decimal("1e-30")
            a, b, c, d, e = (exact(Decimal(point) + j * step) for j in range(-2, 3))
            expected = [
                (d - b) / (2 * step),
                (b - 2 * c + d) / step**2,
                (e - a + 2 * (b - d)) / (2 * step**3),
            ]
        for copies in (1, 300):
            jet = function(Jet.variable(np.full((1, copies), float(point)), 0))
            actual = [jet.partials(order)[(0,) * order][0, 0] for order in (1, 2, 3)]
            floor = 1e-13 * (function is special.stirling_error and point < 0)
            np.testing.assert_allclose(actual, np.array(expected, float), rtol=1e-8, atol=floor)
            constant = special.LOG_ROOT_2PI * (function is special.log_normal_cdf)
            assert jet.value[0, 0] + constant == pytest.approx(float(c), rel=1e-11, abs=0)


@each_family
@pytest.mark.parametrize("far", [-60.0, 60.0])
def test_far_predictors_leave_everything_finite(name, far):
    family, rng = built(name), np.random.default_rng(3)
    predictors, extras = arguments(family, rng, 1, 200)
    y = draw(family, rng, predictors, extras)
    for j in range(len(family.parts)):
        loglik, partials = expansion(
            family, y, [p + far * (i == j) for i, p in enumerate(predictors)], extras
        )
        assert np.isfinite(loglik).all()
        assert all(np.isfinite(value).all() for value in partials.values())
        assert not family.discrete or (loglik <= 1e-12).all()


@pytest.mark.parametrize(
    "name", [name for name in FAMILIES if built(name).auxiliary and built(name).limiting]
)
def test_the_last_parameter_at_its_end_gives_the_limit(name):
    family, rng = built(name), np.random.default_rng(4)
    (*others, _), extras = arguments(family, rng, 1, 200)
    limit, at = family.traits.limits[family.auxiliary[-1]]
    end = 35 * np.sign(at)
    y = draw(limit, rng, others, extras)
    loglik, partials = expansion(family, y, [*others, np.full((1, 1), end)], extras)
    limit_loglik, limit_partials = expansion(limit, y, others, extras)
    np.testing.assert_allclose(loglik, limit_loglik, atol=1e-11)
    for key, value in partials.items():
        np.testing.assert_allclose(value - limit_partials.get(key, 0), 0, atol=1e-10)


def test_simulated_follow_up_recovers_censoring_that_depends_on_a_covariate():
    rng, n = np.random.default_rng(5), 6000
    group = rng.integers(2, size=n) * 1.0
    ends = rng.exponential(np.where(group, 0.5, 4))
    failures = rng.weibull(1.5, (21, n))
    time, event = np.minimum(failures[0], ends), (failures[0] <= ends) * 1.0
    seen = followed_up(rng, failures[1:], time, event, np.stack([np.ones(n), group]))
    assert (seen["y"][:, event == 0] <= time[event == 0]).all()
    for rows in (group == 0, group == 1):
        assert seen["event"][:, rows].mean() == pytest.approx((failures <= ends)[:, rows].mean(), abs=0.02)
        assert seen["y"][:, rows].mean() == pytest.approx(
            np.minimum(failures, ends)[:, rows].mean(), rel=0.04
        )


def test_a_common_end_of_study_is_simulated_exactly():
    rng = np.random.default_rng(6)
    failures = rng.weibull(1.5, (6, 200))
    seen = followed_up(
        rng, failures[1:], np.minimum(failures[0], 1), (failures[0] <= 1) * 1.0, np.ones((1, 200))
    )
    np.testing.assert_array_equal(seen["y"], np.minimum(failures[1:], 1))
    np.testing.assert_array_equal(seen["event"], failures[1:] <= 1)


@pytest.mark.parametrize("name", ["weibull", "lognormal", "loglogistic"])
@pytest.mark.parametrize("entry", [0.0, 1.5, 1e3])
def test_delayed_entry_truncates_the_density_the_distribution_and_the_draws(name, entry):
    """At the last entry the chance of lasting so long is tiny, and for the weibull it underflows."""
    family, eta, spread = (
        built_in(name).traits.build(entry="t0"),
        np.full((1, 5000), 0.3),
        np.full((1, 1), 0.2),
    )
    law = {
        "weibull": scipy.stats.weibull_min,
        "lognormal": scipy.stats.lognorm,
        "loglogistic": scipy.stats.fisk,
    }
    law, late = law[name](np.exp(0.2), scale=np.exp(0.3)), np.full((1, 1), entry)
    y = family.simulate(np.random.default_rng(7), eta, spread, entry=late)
    assert (y > entry).all()
    np.testing.assert_allclose(
        family.logpdf(y, eta, spread, entry=late), law.logpdf(y) - law.logsf(entry), atol=1e-8
    )
    below = -np.expm1(law.logsf(y) - law.logsf(entry))
    np.testing.assert_allclose(family.cdf(y, eta, spread, entry=late), below, atol=1e-8)
    assert not family.cdf(late / 2, eta, spread, entry=late).any()
    assert scipy.stats.kstest(below[0], "uniform").pvalue > 0.01
