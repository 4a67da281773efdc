"""Several starts find and report distinct maxima."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import misspec as ms

RNG = np.random.default_rng(0)
X = np.concatenate([RNG.normal(-6, 0.5, 40), RNG.normal(5, 0.5, 60)])


def cauchy(p, row):
    return jax.scipy.stats.cauchy.logpdf(row["x"], p["centre"])


def mixture(p, row):
    each = jax.scipy.stats.norm.logpdf(row["x"], p["mu"], p["sigma"])
    return jax.nn.logsumexp(each, b=jnp.array([p["share"], 1 - p["share"]]))


LOCATION = ms.Likelihood(cauchy, {"centre": -4.0})
MIXTURE = ms.Likelihood(
    mixture, {"mu": [-1.0, 1.0], "sigma": ms.positive([2.0, 2.0]), "share": ms.between(0, 1)}
)


def test_the_higher_of_two_maxima_is_kept_and_both_are_reported():
    peaks = [
        optimize.minimize_scalar(lambda c: -stats.cauchy.logpdf(X, c).sum(), bounds=side)
        for side in [(2, 8), (-8, -2)]
    ]
    single, several = ms.fit(LOCATION, {"x": X}), ms.fit(LOCATION, {"x": X}, starts=30)
    assert single.maxima is None
    assert single.params["centre"] == pytest.approx(peaks[1].x, abs=1e-4)
    assert several.params["centre"] == pytest.approx(peaks[0].x, abs=1e-4)
    assert_allclose(several.maxima[["loglik", "centre"]], [[-peak.fun, peak.x] for peak in peaks], atol=1e-4)
    assert several.maxima.starts.sum() == 30
    assert f"lower in log-likelihood by {peaks[1].fun - peaks[0].fun:.3g}" in " ".join(several.notes)


def test_starts_may_be_given_by_name():
    fit = ms.fit(MIXTURE, {"x": X}, starts=[{"mu": [5, -6]}, {"mu[0]": -6, "mu[1]": 5, "share": 0.3}])
    assert_allclose(fit.maxima[["starts", "share"]], [[2, 0.4], [1, 0.6]])
    assert "The same height is reached at 1 other point" in " ".join(fit.notes)


def test_swapped_labels_keep_the_order_of_the_users_start_on_any_threads():
    with ms.threads(1):
        serial = ms.fit(MIXTURE, {"x": X}, starts=12)
    fit = ms.fit(MIXTURE, {"x": X}, starts=12)
    assert_allclose(fit.params, [X[:40].mean(), X[40:].mean(), X[:40].std(), X[40:].std(), 0.4])
    assert_allclose(fit.maxima, serial.maxima, rtol=1e-12)


def test_a_start_that_climbs_higher_without_a_maximum_is_reported():
    spike = {"mu": [0, X[0]], "sigma": [5, 1e-6], "share": 0.99}
    model = ms.Likelihood(
        mixture, {"mu": [-1.0, 1.0], "sigma": ms.positive([2.0, 2.0]), "share": ms.between(0, 1)}
    )
    fit = ms.fit(model, {"x": np.append(X, [X[0]] * 20)}, starts=[spike])
    assert "1 start reached no maximum. 1 climbed higher than this fit" in " ".join(fit.notes)


def test_a_concave_model_has_one_maximum():
    data = {"x": X, "y": np.random.default_rng(1).poisson(2, 100)}
    fit = ms.fit("y ~ x", data, "poisson", starts=6)
    assert fit.maxima.starts.tolist() == [6]
    assert_allclose(fit.se, ms.fit("y ~ x", data, "poisson").se)
    assert "6 of 6 starts reached this maximum, and none found another." in fit.notes


def test_the_first_error_is_raised_if_no_start_succeeds():
    with pytest.raises(ms.SeparationError, match="None of the 3 starts reached a maximum"):
        ms.fit("I(x > 0) ~ x", {"x": X}, "logit", starts=3)


@pytest.mark.parametrize(
    ("starts", "message"),
    [
        (0, "must be a number of starts"),
        ({"mu": 1}, "list of dicts"),
        (10**6, "limit is 10,000"),
        ([{"shar": 0.1}], "Did you mean 'share'"),
        ([{"mu": [1, 2, 3]}], "must be 2 number"),
        ([{"share": 1.5}], "inside the bounds"),
    ],
)
def test_bad_starts(starts, message):
    with pytest.raises(ms.MisspecError, match=message):
        ms.fit(MIXTURE, {"x": X}, starts=starts)


def test_a_leap_into_rounding_is_tried_again_more_gently():
    """From this start, Newton's method goes to where the density cancels to noise, and stays there."""

    def ex_gaussian(p, row):
        ratio = jnp.exp(p["log_sigma"] - p["log_tau"])
        z = (row["rt"] - p["mu"] - p["effect"] * row["hard"]) * jnp.exp(-p["log_sigma"])
        return ratio**2 / 2 - z * ratio - p["log_tau"] + jax.scipy.special.log_ndtr(z - ratio)

    start = {"mu": 0.4, "effect": 0.0, "log_sigma": np.log(0.1), "log_tau": np.log(0.1)}
    rng = np.random.default_rng(29)
    hard = rng.integers(2, size=1000)
    rt = rng.normal(0.44 + 0.05 * hard, 0.06) + rng.exponential(0.15, 1000)
    fit = ms.fit(ms.Likelihood(ex_gaussian, start), {"hard": hard, "rt": rt}, cov="sandwich")
    truth = [0.44, 0.05, np.log(0.06), np.log(0.15)]
    assert (np.abs(fit.params - truth) < 3.5 * fit.se).all()
