"""Predictions and marginal effects against statsmodels, and against differences of plain predictions."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.special import expit

import misspec as ms
from misspec.estimation.replicates import simulated

N = 500


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(3)
    x, z, d = rng.normal(size=N), rng.uniform(0.01, 3, N), rng.integers(2, size=N)
    g, t = rng.choice(["a", "b", "c"], N), rng.uniform(1, 3, N)
    eta = 0.3 + 0.5 * x - 0.2 * z + 0.4 * d + 0.3 * (g == "b")
    latent = eta + rng.logistic(size=N)
    columns = {"x": x, "z": z, "d": d, "g": g, "t": t, "w": rng.uniform(0.2, 3, N)}
    return pd.DataFrame(
        columns
        | {
            "times": rng.integers(1, 4, N),
            "site": rng.integers(30, size=N),
            "real": latent,
            "yes": 1 * (latent > 0),
            "floor": np.maximum(latent, 0),
            "count": rng.poisson(t * np.exp(eta) * rng.gamma(3, 1 / 3, N))
            * (rng.random(N) < expit(0.5 + z / 2)),
            "size": np.exp(eta) * rng.gamma(3, 1 / 3, N),
            "share": rng.beta(5 * expit(eta), 5 * expit(-eta)),
            "wins": rng.binomial(5 + d, expit(eta)),
            "games": 5 + d,
            "failed": rng.random(N) < 0.8,
            "grade": np.digitize(latent, [-0.5, 1]),
        },
        index=np.arange(N)[::-1] * 10,
    )


TERMS = "x*g + I(x**2) + log(z) + z:d"
MODELS = {
    "gaussian": ("real", {}),
    "gamma": ("size", {}),
    "beta": ("share", {}),
    **dict.fromkeys(["logit", "probit", "cloglog"], ("yes", {})),
    "binomial": ("wins", {"trials": "games"}),
    **dict.fromkeys(
        ["poisson", "negbin", "zip", "zinb", "hurdle_poisson", "hurdle_negbin"],
        ("count", {"offset": "log(t*z)"}),
    ),
    **dict.fromkeys(["multinomial", "ordered_logit"], ("grade", {})),
    "tobit": ("floor", {"left": 0}),
    "weibull": ("size", {"event": "failed"}),
}


def fitted(family, data, **options):
    response, own = MODELS[family]
    second = " | z + d" if family.startswith(("zi", "hurdle")) else ""
    return ms.fit(f"{response} ~ {TERMS}{second}", data, family, **own, **options)


def plain_means(fit, data, thetas):
    """Straight from the encoder and the family: shape (len(thetas), n, L)."""
    model = fit.estimate.model
    columns = {name: pd.Categorical(v) if name == "g" else v.to_numpy() for name, v in data.items()}
    block = replace(fit.estimate.sample.table, columns=model.encoder.encode(columns, np.arange(len(data))))
    means = model.family.mean(*model.predictors(thetas, block), **model.extras(block))
    return means.reshape(len(thetas), len(data), -1)


def by_differences(fit, function):
    """A function of theta at the estimate, with its delta-method errors."""
    theta, step = fit.estimate.theta, 1e-4 * np.eye(len(fit.names))
    values = function(np.vstack([theta, theta + step, theta - step])).reshape(2 * len(theta) + 1, -1)
    gradients = (values[1 : len(theta) + 1] - values[len(theta) + 1 :]) / 2e-4
    return values[0], np.sqrt(np.diag(gradients.T @ fit.covariance.matrix @ gradients))


@pytest.mark.parametrize("family", MODELS)
def test_effects_and_predictions_equal_differences_of_the_mean(data, family):
    fit = fitted(family, data, weights="w")

    def effects(thetas):
        def change(before, after):
            gap = plain_means(fit, data.assign(**after), thetas) - plain_means(
                fit, data.assign(**before), thetas
            )
            return np.average(gap, axis=1, weights=data.w)

        slopes = [change({v: data[v] - 1e-6}, {v: data[v] + 1e-6}) / 2e-6 for v in "xz"]
        levels = [change({"g": "a"}, {"g": level}) for level in "bc"]
        return np.stack([slopes[0], *levels, slopes[1], change({"d": 0}, {"d": 1})], axis=-1)

    found = ms.marginal_effects(fit, fixed_rows=True)
    value, error = by_differences(fit, effects)
    assert [name.split(":")[-1] for name in found.params.index[:5]] == [
        "x",
        "g[b - a]",
        "g[c - a]",
        "z",
        "d[1 - 0]",
    ]
    assert_allclose(found.params, value, rtol=1e-6, atol=1e-9)
    assert_allclose(found.se, error, rtol=1e-4)

    predicted = ms.predict(fit, data.drop(columns=[MODELS[family][0], "failed"]))
    value, error = by_differences(fit, lambda thetas: plain_means(fit, data, thetas))
    assert_allclose(np.ravel(predicted["estimate"]), value, rtol=1e-10)
    assert_allclose(np.ravel(predicted["se"]), error, rtol=1e-5)
    assert np.all((predicted["lower"] < predicted["estimate"]) & (predicted["estimate"] < predicted["upper"]))
    assert family == "gaussian" or np.all(predicted["lower"] >= 0)
    pd.testing.assert_frame_equal(fit.predict(), predicted)


@pytest.mark.parametrize("family", [name for name in MODELS if name != "weibull"])
def test_the_prediction_is_the_mean_of_the_models_own_draws(data, family):
    fit = fitted(family, data)
    draws = simulated(fit.estimate, np.random.default_rng(0), 200).table.draws["y"]
    predicted = ms.predict(fit, average=True)["estimate"].to_numpy()
    each = np.mean(draws[..., None] == np.arange(3), axis=1) if predicted.ndim == 2 else draws.mean(axis=1)
    assert_allclose(predicted[0], each.mean(axis=0), atol=4 * each.std(axis=0).max() / np.sqrt(200))


@pytest.mark.parametrize(
    ("family", "theirs", "response"),
    [
        ("logit", smf.logit, "yes"),
        ("probit", smf.probit, "yes"),
        ("poisson", smf.poisson, "count"),
        ("multinomial", smf.mnlogit, "grade"),
    ],
)
def test_effects_equal_statsmodels(data, family, theirs, response):
    formula = f"{response} ~ x + z + d"
    result = theirs(formula, data).fit(disp=False, cov_type="HC0", tol=1e-12)
    fit = ms.fit(formula, data, family, cov="sandwich")
    slopes = ms.marginal_effects(fit, dict.fromkeys("xzd", "slope"), fixed_rows=True)
    expected = result.get_margeff()
    assert_allclose(slopes.params, expected.margeff.T.ravel(), rtol=1e-7)
    assert_allclose(slopes.se, expected.margeff_se.T.ravel(), rtol=1e-6)

    at_means = ms.marginal_effects(
        fit, dict.fromkeys("xzd", "slope"), at=data[["x", "z", "d"]].mean().to_dict()
    )
    assert_allclose(at_means.se, result.get_margeff(at="mean").margeff_se.T.ravel(), rtol=1e-6)
    if family != "multinomial":
        found, expected = ms.marginal_effects(fit, fixed_rows=True), result.get_margeff(dummy=True)
        assert_allclose([found.params, found.se], [expected.margeff, expected.margeff_se], rtol=1e-6)


def test_intervals_equal_statsmodels(data):
    from statsmodels.api import families

    result = smf.glm("count ~ x*g", data, family=families.Poisson()).fit(cov_type="HC0", tol=1e-12)
    fit = ms.fit("count ~ x*g", data, "poisson", cov="sandwich")
    expected = result.get_prediction(data[:20]).summary_frame(alpha=0.1)
    assert_allclose(fit.predict(data[:20], confidence_level=0.9), expected, rtol=1e-7)


def test_an_effect_of_few_treated_clusters_has_few_degrees_of_freedom(data):
    fit = ms.fit("real ~ 0 + C(treated)", data.assign(treated=data.site < 3), "gaussian", cluster="site")
    contrast = ms.delta(fit, np.array([[-1, 1, 0]]))
    assert contrast.df.item() < 5
    assert_allclose(ms.marginal_effects(fit).conf_int(), contrast.conf_int(), rtol=1e-6)
    assert_allclose(
        fit.predict({"treated": [False, True]})[["lower", "upper"]], fit.conf_int()[:2], rtol=1e-6
    )


def test_a_linear_effect_is_its_coefficient(data):
    fit = ms.fit("real ~ x + g", data.assign(real=1e3 * data.real + 1e10), "gaussian", cluster="site")
    found = ms.marginal_effects(fit)
    assert_allclose(found.params, fit.params[1:4], rtol=1e-7)
    assert_allclose(found.conf_int(), fit.conf_int()[1:4], rtol=1e-7)
    assert_allclose(found.pvalues, fit.pvalues[1:4], rtol=1e-6)


@pytest.mark.parametrize(("scale", "shift"), [(1e9, 0), (1e-9, 0), (1, 1e4)])
@pytest.mark.parametrize("terms", ["x*g", "x + I(x**2)", "bs(x, df=5)", "poly(x, 2)", "scale(x):d"])
def test_units_of_a_variable_do_not_matter(data, terms, scale, shift):
    plain, moved = (
        ms.marginal_effects(ms.fit(f"yes ~ {terms}", table, "logit"), "x")
        for table in (data, data.assign(x=data.x * scale + shift))
    )
    assert_allclose([moved.params * scale, moved.se * scale], [plain.params, plain.se], rtol=1e-5)


@pytest.mark.parametrize("unit", [1e-45, 1e-9, 1e9, 1e45])
def test_units_of_the_response_do_not_matter(data, unit):
    plain, moved = (
        ms.marginal_effects(ms.fit("floor ~ x", table, "tobit", left=0))
        for table in (data, data.assign(floor=data.floor * unit))
    )
    assert_allclose([moved.params / unit, moved.se / unit], [plain.params, plain.se], rtol=1e-6)


def test_the_slope_of_a_log_is_exact_over_many_decades(data):
    wide = data.assign(z=np.exp(3 * data.x))
    fit = ms.fit("real ~ log(z)", wide, "gaussian")
    assert ms.marginal_effects(fit).params["z"] == pytest.approx(
        fit.params["log(z)"] * np.mean(1 / wide.z), rel=1e-6
    )


def test_frequency_weights_equal_repeated_rows(data):
    repeated = data.loc[data.index.repeat(data.times)]
    ours, theirs = (
        ms.marginal_effects(f) for f in (fitted("zip", data, freq_weights="times"), fitted("zip", repeated))
    )
    assert_allclose(ours.vcov, theirs.vcov, rtol=1e-6)
    assert_allclose(ours.params, theirs.params, rtol=1e-7)


def test_given_rows_keep_the_fits_weights(data):
    fit = fitted("logit", data, weights="w")
    assert_allclose(ms.marginal_effects(fit, data=data).params, ms.marginal_effects(fit).params)
    part = data[data.d == 1]
    found = ms.marginal_effects(fit, "d", data=part, weights="times")
    gap = fit.predict(part).estimate - fit.predict(part, at={"d": 0}).estimate
    assert found.params["d[1 - 0]"] == pytest.approx(np.average(gap, weights=part.times))
    assert "rows given, weighted by times" in str(found)


def test_a_file_of_several_blocks_with_missing_values_and_clusters(data, tmp_path):
    """It holds each row 35 times, which is too many for one block. The weighted table fits in one."""
    holed = data[["grade", "g", "times"]].assign(
        x=data.x.mask(data.site == 3), site=data.site % 10, copies=35
    )
    repeated = pd.concat([holed] * 35, ignore_index=True)
    repeated.to_csv(path := tmp_path / "rows.csv", index=False)
    formula = "grade ~ center(x)*g + C(times)"
    expected = ms.fit(formula, holed.dropna(), "ordered_logit", cluster="site", freq_weights="copies")
    effects, predicted = ms.marginal_effects(expected), expected.predict(holed)
    fit = ms.fit(formula, path, "ordered_logit", cluster="site")
    assert_allclose(ms.marginal_effects(fit).vcov, effects.vcov, rtol=1e-6, atol=1e-12)
    each_time = pd.concat([predicted] * 35)
    assert_allclose(fit.predict(), each_time.dropna(), rtol=1e-7)
    assert_allclose(fit.predict(holed), predicted, rtol=1e-7)
    assert_allclose(fit.predict(path), each_time, rtol=1e-7)
    assert_allclose(expected.predict(repeated), each_time, rtol=1e-7)
    assert predicted.index.equals(data.index)
    assert (predicted.isna().all(axis=1) == holed.x.isna()).all()


def test_a_group_of_by_has_its_own_effects(data):
    own = ms.fit("yes ~ x*g", data, "logit", by="d").fits["1"]
    alone = ms.fit("yes ~ x*g", data[data.d == 1], "logit")
    assert_allclose(ms.marginal_effects(own).vcov, ms.marginal_effects(alone).vcov, rtol=1e-6)
    pd.testing.assert_frame_equal(own.predict(), alone.predict())


def test_rises_and_chosen_contrasts(data):
    fit = ms.fit("count ~ x + g + C(times, contr.treatment(2))", data, "poisson", offset="log(t)")

    def average(**at):
        return fit.predict(at=at, average=True).estimate.item()

    found = ms.marginal_effects(fit, {"x": 2, "g": ["c", "a"], "t": (1, 2.5), "times": None})
    assert found.params.to_dict() == pytest.approx(
        {
            "x[+2]": average() * np.expm1(2 * fit.params["x"]),
            "g[a - c]": average(g="a") - average(g="c"),
            "t[2.5 - 1]": 1.5 * average(t=1),
            "times[1 - 2]": average(times=1) - average(times=2),
            "times[3 - 2]": average(times=3) - average(times=2),
        }
    )
    assert ms.marginal_effects(fit, "t").params["t"] == pytest.approx(average(t=1))


def test_a_step_is_not_missed_by_a_slope(data):
    fit = ms.fit("real ~ I(times > 1)", data, "gaussian")
    found = ms.marginal_effects(fit)
    assert found.params["times[+1]"] == pytest.approx(fit.params.iloc[1] * np.mean(data.times == 1))
    assert "may jump" in str(found)
    with pytest.raises(ms.SpecificationError, match="no slope at some values of times"):
        ms.marginal_effects(fit, {"times": "slope"})


def test_single_values_booleans_and_a_constant_model(data):
    fit = ms.fit("yes ~ x + failed + g", data, "logit")
    one = fit.predict({"x": [0, 1], "failed": True, "g": "b"})
    assert_allclose(one.estimate, expit(fit.params @ np.array([[1, 1], [0, 1], [1, 1], [1, 1], [0, 0]])))
    assert "failed[True - False]" in ms.marginal_effects(fit).params
    assert_allclose(ms.fit("yes ~ 1", data, "logit").predict(data[:3]).estimate, [data.yes.mean()] * 3)


def test_a_prediction_that_rests_on_one_row_has_no_error(data):
    lone = data.assign(g=np.where(data.index == 0, "lone", data.g))
    fit = ms.fit("real ~ x + g", lone, "gaussian")
    assert fit.predict().se.isna().tolist() == (lone.g == "lone").tolist()
    assert ms.marginal_effects(fit).se.isna().tolist() == [False, False, False, True]


def test_intervals_cover_a_wrong_models_own_effect():
    def draw(rng, n):
        x = rng.normal(size=n)
        return {"x": x, "y": rng.poisson(np.exp(0.5 + 0.4 * x) * rng.gamma(1, 1, n))}

    rng, hits = np.random.default_rng(0), []
    for _ in range(300):
        rows = draw(rng, 300)
        low, high = ms.marginal_effects(ms.fit("y ~ x", rows, "poisson")).conf_int().loc["x"]
        hits.append(low < 0.4 * np.exp(0.5 + 0.4 * rows["x"]).mean() < high)
    assert 0.91 < np.mean(hits) < 0.98


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.predict({"x": 0, "g": "z"}), "'z' in data row 1 .*not one of its levels"),
        (lambda fit: fit.predict(at={"g": "z"}), "not one of its levels"),
        (lambda fit: ms.marginal_effects(fit, {"g": ["a", "z"]}), "not one of its levels"),
        (lambda fit: fit.predict({"x": 0}), "no column 'g'"),
        (lambda fit: fit.predict({"x": "big", "g": "a"}), "held numbers"),
        (lambda fit: fit.predict({"x": np.inf, "g": "a"}), "infinite"),
        (lambda fit: fit.predict(at={"X": 1}), "no variable 'X'. Did you mean 'x'"),
        (lambda fit: fit.predict(at={"x": [1, 2]}), "one number or one label"),
        (lambda fit: fit.predict(at={"g": ["a", "b"]}), "one number or one label"),
        (lambda fit: fit.predict(confidence_level=95), "between 0 and 1"),
        (lambda fit: ms.marginal_effects(fit, "yes"), "no variable 'yes'"),
        (lambda fit: ms.marginal_effects(fit, {"g": "slope"}), "g is a category"),
        (lambda fit: ms.marginal_effects(fit, {"x": "steep"}), "give 'slope', a rise"),
        (lambda fit: ms.marginal_effects(fit, weights="w"), "rows of data"),
        (
            lambda fit: ms.marginal_effects(ms.stack({"a": fit, "b": replace(fit)})),
            "one of its fits|independent",
        ),
    ],
)
def test_bad_requests(data, call, message):
    with pytest.raises(ms.MisspecError, match=message):
        call(ms.fit("yes ~ x + g", data, "logit"))


def test_what_would_be_silently_wrong_is_refused(data):
    with pytest.raises(ms.InferenceError, match=r"mean\(\)\) may depend on other rows"):
        ms.fit("yes ~ I(x - x.mean())", data, "logit").predict(data[:5])
    edited = data.copy()
    fit = ms.fit("yes ~ x", edited, "logit")
    edited["x"] += 1
    with pytest.raises(ms.DataError, match="changed since the fit"):
        ms.marginal_effects(fit)
    assert_allclose(
        ms.marginal_effects(fit, data=data).se,
        ms.marginal_effects(ms.fit("yes ~ x", data, "logit"), fixed_rows=True).se,
    )


def test_the_result_prints_exports_and_plots(data):
    found = ms.marginal_effects(fitted("multinomial", data), ["x", "g"], at={"d": 1})
    assert "averaged over the 500 rows of the fit, with d = 1" in str(found)
    assert found.to_dict()["params"]["2:g[b - a]"] == found.params["2:g[b - a]"]
    assert_allclose(found.params.to_numpy().reshape(3, 3).sum(axis=0), 0, atol=1e-10)
    ax = found.plot()
    assert [label.get_text() for label in ax.get_yticklabels()] == list(found.params.index)
    assert_allclose(ax.lines[-1].get_xdata(), found.params)
