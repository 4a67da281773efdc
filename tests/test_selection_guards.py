"""Pairs whose likelihoods are not of the same observations, and pairs of different kinds of model."""

import itertools

import numpy as np
import pytest
from jax import numpy as jnp
from jax.scipy.special import gammaln
from test_selection import DATA, fits, gaussian, numbers

import misspec as ms

AMOUNTS = DATA.assign(y=np.exp(DATA.y / 2))
GAPS = DATA.assign(b=DATA.b.mask(DATA.index < 5), c=DATA.c.mask(DATA.index.isin(range(5, 10))))


def refused(message, first, second, **options):
    with pytest.raises(ms.MisspecError, match=message):
        ms.compare(first, second, **options)


def test_equal_numbers_of_different_rows():
    pair = gaussian("y ~ a + b", GAPS), gaussian("y ~ c", GAPS)
    assert pair[0].nobs == pair[1].nobs
    refused(r"5 only in the first .* data rows 6, 7 and 8.*common_rows=True", *pair)


@pytest.mark.parametrize("options", [{}, {"cluster": "g", "weights": "m"}, {"cov": ms.HAC(2)}])
def test_common_rows_equal_dropping_them_first(options):
    def pair(data):
        return gaussian("y ~ a + b", data, **options), gaussian("y ~ c", data, **options)

    c = ms.compare(*pair(GAPS), common_rows=True)
    np.testing.assert_allclose(numbers(c), numbers(ms.compare(*pair(GAPS.dropna()))), rtol=1e-7)
    assert "290 rows they share" in c.notes[0]


def test_a_level_lost_with_the_dropped_rows_is_named():
    data = GAPS.assign(rare=GAPS.index < 3)
    refused("On the common rows.*rare", gaussian("y ~ b", data), gaussian("y ~ rare", data), common_rows=True)


@pytest.mark.parametrize("cluster", [None, "g"])
def test_rows_are_matched_by_their_labels(cluster):
    first = gaussian("y ~ b", GAPS, cluster=cluster)
    expected = ms.compare(first, gaussian("y ~ a", GAPS.iloc[5:], cluster=cluster))
    shuffled = GAPS.iloc[5:].sample(frac=1, random_state=0)
    found = ms.compare(first, gaussian("y ~ a", shuffled, cluster=cluster))
    np.testing.assert_allclose(numbers(found), numbers(expected))
    pair = (
        gaussian(f, d, cluster=cluster) for f, d in (("y ~ b", shuffled), ("y ~ a", shuffled.reset_index()))
    )
    np.testing.assert_allclose(numbers(ms.compare(*pair)), numbers(expected))


def test_other_data_of_the_same_size():
    shuffled = DATA.sample(frac=1, random_state=0).reset_index()
    refused("different values of y", gaussian("y ~ a"), gaussian("y ~ b", shuffled))
    halves = gaussian("y ~ a", DATA[:150]), gaussian("y ~ b", DATA[150:])
    refused("different rows", *halves)
    refused("no rows in common", *halves, common_rows=True)


@pytest.mark.parametrize(
    ("own", "other", "message"),
    [
        ({"cluster": "g"}, {}, "clustered by g and the second not at all"),
        ({"cluster": "g"}, {"cluster": "h"}, "different clusters"),
        ({"cluster": "g"}, {"cluster": np.roll(DATA.g, 1)}, "different clusters"),
        ({"weights": "m"}, {}, "different sampling weights"),
        ({"weights": "m"}, {"freq_weights": "m"}, "different sampling weights"),
        ({"freq_weights": "m"}, {"freq_weights": 2 * DATA.m}, "different frequency weights"),
    ],
)
def test_different_clusters_or_weights(own, other, message):
    refused(message, gaussian("y ~ a", **own), gaussian("y ~ b", **other))


@pytest.mark.parametrize(
    ("response", "log_slope"),
    [
        ("log(y)", lambda y: -np.log(y)),
        ("np.log10(2 * y + 1)", lambda y: np.log(2 / np.log(10) / (2 * y + 1))),
        ("log1p(y)", lambda y: -np.log1p(y)),
        ("sqrt(y)", lambda y: -np.log(2 * np.sqrt(y))),
        ("I(-1000 / y)", lambda y: np.log(1000 / y**2)),
        ("I((y ** (1 / 3) - 1) * 3)", lambda y: -2 / 3 * np.log(y)),
        ("I(1 - exp(-y))", lambda y: -y),
        ("log((y / 8) / (1 - y / 8))", lambda y: np.log(8 / (y * (8 - y)))),
        ("np.arcsinh(y)", lambda y: -np.log1p(y**2) / 2),
    ],
)
def test_a_transformed_response_gets_its_jacobian(response, log_slope):
    data = AMOUNTS[AMOUNTS.y < 8]
    first, second = gaussian(f"{response} ~ a", data), gaussian("y ~ a + b", data)
    c = ms.compare(first, second)
    assert c.lr == pytest.approx(first.loglik + log_slope(data.y).sum() - second.loglik)
    assert c.contributions.sum() == pytest.approx(c.lr)
    assert c.relation == "non-nested" and "Jacobian" in c.notes[0]


def test_the_units_of_the_response_do_not_matter():
    def z(data):
        return ms.compare(gaussian("log(`the y`) ~ a", data), gaussian("`the y` ~ a", data)).vuong.statistic

    assert z(AMOUNTS.assign(**{"the y": AMOUNTS.y})) == pytest.approx(
        z(AMOUNTS.assign(**{"the y": AMOUNTS.y * 1e6}))
    )
    assert ms.compare(gaussian("y ~ a"), gaussian("I(y / 1000) ~ a")).relation == "identical"


@pytest.mark.parametrize(
    ("own", "other", "message"),
    [
        (("y ~ a", "gaussian"), ("c ~ a", "gaussian"), "different responses, y and c"),
        (("y ~ a", "gaussian"), ("I(y - b) ~ a", "gaussian"), "different responses"),
        (("y ~ a", "gaussian"), ("scale(y) ~ a", "gaussian"), r"Jacobian of scale\(y\) is not known"),
        (("y ~ a", "gaussian"), ("I(y**2) ~ a", "gaussian"), "do not lead back to the same y"),
        (("count ~ a", "gaussian"), ("sqrt(count) ~ a", "gaussian"), "zero or infinite"),
        (("count ~ a", "poisson"), ("count ~ a", "gaussian"), "first model gives a probability mass"),
        (("count ~ a", "poisson"), ("I(count > 0) ~ a", "logit"), "different responses"),
        (("I(y > 1) ~ a", "logit"), ("I(y > 0) ~ b", "logit"), "different responses"),
        (("exp(y) ~ a", "poisson"), ("exp(y) ~ b", "poisson"), "quasi-likelihood"),
    ],
)
def test_different_responses(own, other, message):
    refused(message, *(ms.fit(formula, DATA, family) for formula, family in (own, other)))


def test_relabelled_outcomes_are_the_same_observations():
    data = DATA.assign(won=np.where(DATA.y > 1, "up", "down"))
    rival = ms.fit("won ~ b", data, "probit")
    up, down = (ms.compare(ms.fit("won ~ a", data, "logit", success=s), rival) for s in ("up", "down"))
    np.testing.assert_allclose(numbers(up), numbers(down))


def test_censoring_must_agree():
    data = DATA.assign(y=DATA.y.clip(0))
    tobit = ms.fit("y ~ a", data, "tobit", left=0)
    refused("censor different rows", tobit, gaussian("y ~ a", data))
    assert ms.compare(tobit, ms.fit("y ~ a + b", data, "tobit", left=0)).df == 1


def test_fixed_effects_for_the_clusters_cannot_be_tested():
    effects = gaussian("y ~ a + C(g)", cluster="g")
    for rival in "y ~ a", "y ~ b":
        refused("rest on a single cluster", effects, gaussian(rival, cluster="g"))
    assert ms.compare(effects, gaussian("y ~ b + C(g)", cluster="g")).preferred == 0
    assert ms.compare(effects, gaussian("y ~ C(g)", cluster="g")).preferred == 0


@pytest.mark.parametrize(
    ("relation", "options", "message"),
    [
        ("nested", {"method": "vuong"}, "nested, and there the method 'vuong' is not valid"),
        ("boundary", {"method": "wilks"}, "on a boundary"),
        ("non-nested", {"method": "robust_lr"}, "non-nested"),
        ("non-nested", {"method": "twostep"}, "Did you mean 'two_step'"),
        ("non-nested", {"nested": True}, "has the lower likelihood"),
        ("nested", {"nested": "b = 0"}, "2 further parameters"),
        ("nested", {"nested": 3}, "nested must be"),
        ("nested", {"alpha": 5}, "between 0 and 1"),
        ("nested", {"alpha": 0.95}, "to 0.5"),
        ("nested", {"names": "ab"}, "name both"),
        ("boundary", {"n_simulations": 5}, "at least 19"),
    ],
)
def test_bad_options(relation, options, message):
    refused(message, *fits(relation), **options)


def test_bad_arguments():
    fit = gaussian("y ~ a")
    refused("not a str", fit, "y ~ b")
    for given, message in [
        ([fit], "at least two"),
        (fit, "at least two"),
        ([fit] * 41, "the limit is 40"),
        ({"y": fit, "c": gaussian("c ~ a")}, 'Comparing "y" with "c"'),
    ]:
        with pytest.raises(ms.MisspecError, match=message):
            ms.rank(given)


def normal(value, mean, sigma):
    return -(((value - mean) / sigma) ** 2) / 2 - jnp.log(sigma * np.sqrt(2 * np.pi))


def line(p, row):
    return normal(row["y"], p["level"] + p["slope"] * row["a"], p["sigma"])


def bend(p, row):
    return normal(row["y"], p["level"] + p["slope"] * row["a"] + p["bend"] * row["a"] ** 2, p["sigma"])


def power(p, row):
    return normal(
        row["y"], p["level"] + p["slope"] * row["a"] * jnp.abs(row["a"]) ** (p["power"] - 1), p["sigma"]
    )


def logged(p, row):
    return normal(jnp.log(row["y"]), p["level"] + p["slope"] * row["a"], p["sigma"])


def lognormal(p, row):
    return logged(p, row) - jnp.log(row["y"])


def kernel(p, row):
    index = p["level"] + p["slope"] * row["b"]
    return row["count"] * index - jnp.exp(index)


def poisson(p, row):
    return kernel(p, row) - gammaln(row["count"] + 1)


def fitted(function, data=AMOUNTS, more=None, **options):
    params = {"level": 0.0, "slope": 0.0} | (
        {} if function in (kernel, poisson) else {"sigma": ms.positive(1)}
    )
    return ms.fit(ms.Likelihood(function, params | (more or {}), **options), data)


def test_a_family_against_a_likelihood():
    rival = gaussian("y ~ b", AMOUNTS)
    expected = ms.compare(gaussian("log(y) ~ a", AMOUNTS), rival)
    np.testing.assert_allclose(numbers(ms.compare(fitted(lognormal), rival)), numbers(expected), rtol=1e-6)
    assert ms.compare(gaussian("log(y) ~ a", AMOUNTS), fitted(lognormal)).relation == "identical"
    assert ms.compare(fitted(poisson), ms.fit("count ~ b", DATA, "poisson")).relation == "identical"
    refused("reads only", fitted(line), gaussian("c ~ b"))


def test_a_likelihood_must_add_up_to_one():
    counts = ms.fit("count ~ a", DATA, "poisson")
    refused("kernel adds up to .* may lack a constant", fitted(kernel), counts)
    refused("logged adds up to .* Jacobian", gaussian("y ~ a", AMOUNTS), fitted(logged))
    refused("logged adds up to", fitted(line), fitted(logged))
    refused("poisson is a distribution of count", fitted(poisson), fitted(other_response))
    refused("probability mass", fitted(poisson, response="count", discrete=True), gaussian("count ~ a"))
    rare = DATA.assign(y=DATA["count"].clip(0, 1) * 1.0)
    refused("line adds up to", fitted(line, rare), ms.fit("y ~ a", rare, "logit"))


def other_response(p, row):
    return normal(row["y"], p["level"] + p["slope"] * row["b"], 2 * p["sigma"]) + 1


def test_nested_likelihoods():
    expected = ms.compare(gaussian("y ~ a", AMOUNTS), gaussian("y ~ a + I(a**2)", AMOUNTS))
    found = ms.compare(fitted(line), fitted(bend, more={"bend": 0.0}))
    assert found.robust_lr.pvalue == pytest.approx(expected.robust_lr.pvalue, rel=1e-6)

    pair = fitted(line, DATA), fitted(power, DATA, {"power": ms.positive(1.1)})
    assert ms.compare(*pair).relation == "non-nested"
    declared, stated = (ms.compare(*pair, nested=how) for how in (True, "power = 1"))
    assert declared.robust_lr.pvalue == pytest.approx(ms.wchi2.sf(declared.statistic, -declared.weights))
    assert len(stated.robust_lr.weights) == 1
    assert declared.pvalue == pytest.approx(stated.pvalue, abs=0.02)


def test_a_likelihood_on_a_bound_of_another():
    def simulate(p, data, rng):
        return {"y": rng.normal(p["level"] + p["slope"] * data["a"], p["sigma"])}

    large = fitted(bend, more={"bend": ms.positive(0.1)})
    refused("must simulate from it.*no simulator", fitted(line), large)
    c = ms.compare(fitted(line, simulate=simulate), large, n_simulations=19)
    assert (c.relation, c.preferred) == ("boundary", 1)


def test_two_sequence_models():
    states = list("abcde")
    forward = list(itertools.pairwise(states))
    back = [edge[::-1] for edge in forward]
    truth = ms.SequenceModel(states, {"forward": forward})
    data = truth.simulate({"forward": 1.5, "lambda": 6}, 150)

    def fit(digraphs, order=states, **options):
        return ms.fit(ms.SequenceModel(order, digraphs, **options), data)

    right = fit({"forward": forward})
    c = ms.compare(right, fit({"back": back}))
    assert (c.relation, c.preferred) == ("non-nested", 0)
    assert ms.compare(right, fit({"back": back}, states[::-1])).statistic == pytest.approx(c.statistic)
    assert ms.compare(right, fit({"back": back, "forward": forward})).df == 1
    assert ms.compare(right, fit({"forward": forward}, mu="estimate")).df == 1
    refused("their lengths", right, fit({"back": back}, length=None))
