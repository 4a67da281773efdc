"""`gimt` against reference values, and identities that hold for any data."""

import functools
import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from conftest import HERE, public_data, reference
from numpy.testing import assert_allclose
from scipy import special, stats

import misspec as ms
from misspec.inference.misspecification import TESTS, VARIANCES

REFERENCES = {entry["family"]: entry for entry in reference("gimt")["fits"]}
FORMULA = "y ~ x + z"
INVARIANT = [name for name, test in TESTS.items() if test.is_invariant]
FUNCTIONS = json.loads((HERE / "reference" / "gimt_functions.json").read_text())
statistic_of = functools.partial(ms.gimt, n_simulations=0)


@functools.cache
def reference_fit(family):
    entry = REFERENCES[family]
    data = public_data(entry["package"], entry["item"])
    if family == "poisson":
        data["fem"] = data["fem"] == "Women"
    return ms.fit(entry["formula"].replace("^", "**"), data, family)


def counts(n=300, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.standard_normal(n), "z": rng.uniform(-1, 1, n), "id": np.arange(n) // 5})
    return data.assign(y=rng.poisson(np.exp(0.5 + 0.4 * data.x)), w=rng.integers(1, 4, n))


def poisson(p, row):
    eta = p["a"] + p["b"] * row["x"] + p["c"] * row["z"]
    return row["y"] * eta - jnp.exp(eta)


def draw_poisson(p, data, rng):
    return {"y": rng.poisson(np.exp(p["a"] + p["b"] * data["x"] + p["c"] * data["z"]))}


@pytest.fixture(scope="module")
def fit():
    return ms.fit(FORMULA, counts(), "poisson")


@pytest.fixture(scope="module")
def written_by_hand():
    return ms.fit(ms.Likelihood(poisson, dict.fromkeys("abc", 0.0), draw_poisson), counts())


@pytest.mark.parametrize(
    ("family", "test", "variance"),
    [
        (family, test, variance)
        for family, entry in REFERENCES.items()
        for test, variances in entry["tests"].items()
        for variance in variances
        if variance != "model"
    ],
)
def test_reference_values(family, test, variance):
    expected = REFERENCES[family]["tests"][test][variance]
    result = statistic_of(reference_fit(family), test, variance=variance)
    assert result.df == expected["df"]
    assert_allclose(result.statistic, expected["statistic"], rtol=1e-6)
    assert_allclose(result.estimate, expected["s_hat"], rtol=1e-6, atol=1e-9)
    assert_allclose(result.asymptotic_pvalue, expected["p_value"], rtol=1e-6)


@pytest.mark.parametrize("name", TESTS)
def test_a_named_test_has_its_reference_value_and_derivatives(name):
    a, b = (np.array([FUNCTIONS[matrix]]) for matrix in "ab")
    function = TESTS[name].function
    value, in_a, in_b = function(a, b)
    assert_allclose(value[0], FUNCTIONS["s"][name], atol=1e-9)
    assert value.shape[1] <= TESTS[name].components(3)
    assert_allclose(function(a, a).value, 0, atol=1e-12)
    noise = 1e-6 * np.random.default_rng(0).standard_normal((2, 3, 3))
    step_a, step_b = noise + noise.mT
    change = (function(a + step_a, b + step_b).value - function(a - step_a, b - step_b).value) / 2
    assert_allclose(change, np.sum(in_a * step_a + in_b * step_b, axis=(2, 3)), rtol=1e-6, atol=1e-14)


def test_resamples_with_no_maximum_are_replaced():
    data = counts(60).assign(row=np.arange(60), y=lambda d: d.y + (d.index < 2))
    fit = ms.fit("y ~ x + I(row < 2)", data, "poisson")
    result = statistic_of(fit, "gaic", variance="bootstrap", n_resamples=50)
    assert any("no interior maximum" in note for note in result.notes)
    assert result.asymptotic_pvalue == pytest.approx(stats.f.sf(result.statistic, 1, 49))


@pytest.mark.parametrize("family", REFERENCES)
def test_reference_values_with_the_variance_under_the_model(family):
    fit = reference_fit(family)
    components = ms.check(fit, n_simulations=19).components
    for name, variances in REFERENCES[family]["tests"].items():
        if expected := variances.get("model"):
            assert_allclose(components.statistic[name], expected["statistic"], rtol=1e-6)
            assert components.df[name] == expected["df"]
            if name != "index":
                result = statistic_of(fit, {"score": "classical"}.get(name, name), variance="model")
                assert_allclose(result.statistic, expected["statistic"], rtol=1e-6)
                assert_allclose(result.asymptotic_pvalue, expected["p_value"], rtol=1e-6)


@pytest.mark.parametrize("variance", ["analytic", "lancaster_chesher"])
def test_a_family_and_the_same_density_written_by_hand_agree(fit, written_by_hand, variance):
    for test in TESTS:
        ours, theirs = (statistic_of(each, test, variance=variance) for each in (fit, written_by_hand))
        assert ours.df == theirs.df
        assert_allclose([ours.statistic, *ours.estimate], [theirs.statistic, *theirs.estimate], rtol=1e-6)


def test_the_drawn_model_variance_is_near_the_closed_form(fit, written_by_hand):
    exact, drawn = (statistic_of(each, "gaic", variance="model").statistic for each in (fit, written_by_hand))
    assert drawn == pytest.approx(exact, rel=0.15)


@pytest.mark.parametrize("family", ["logit", "probit", "cloglog", "binomial"])
def test_closed_form_variances_match_a_sum_over_all_outcomes(family):
    trials = 6 if family == "binomial" else 1
    data = counts().assign(y=lambda d: np.minimum(d.y, trials))
    fit = ms.fit(FORMULA, data, family, **({"trials": trials} if family == "binomial" else {}))
    chance = {"probit": special.ndtr, "cloglog": stats.gumbel_l.cdf}.get(family, special.expit)
    x = np.array([np.ones(len(data)), data.x, data.z])
    eta, step = fit.params.to_numpy() @ x, 1e-4
    products = np.array([x[j] * x[k] for j, k in zip(*np.triu_indices(3), strict=True)])

    def moments(y):
        """Each row's probability of y, and its six indicators above its three scores."""
        down, mass, up = (stats.binom.pmf(y, trials, chance(eta + move)) for move in (-step, 0, step))
        slope, bend = (up - down) / (2 * step), (up - 2 * mass + down) / step**2
        return mass, np.vstack([products * bend, x * slope]) / mass

    joint = sum(mass * both @ both.T for mass, both in map(moments, range(trials + 1)))
    total = moments(data.y.to_numpy())[1][:6].sum(axis=1)
    variance = joint[:6, :6] - joint[:6, 6:] @ np.linalg.solve(joint[6:, 6:], joint[6:, :6])
    expected = total @ np.linalg.pinv(variance, rtol=1e-9) @ total  # one of a probit's is a sum of scores
    assert statistic_of(fit, variance="model").statistic == pytest.approx(expected, rel=1e-4)


def test_the_bootstrap_variance_is_near_the_analytic_one():
    fit = ms.fit(FORMULA, counts(2000), "poisson")
    resampled = statistic_of(fit, "log_gaic", variance="bootstrap", n_resamples=600)
    assert resampled.statistic == pytest.approx(statistic_of(fit, "log_gaic").statistic, rel=0.2)
    assert resampled.asymptotic_pvalue == pytest.approx(stats.f.sf(resampled.statistic, 1, 599))


def test_the_regression_form_is_n_r_squared(fit):
    data = counts()
    x = np.column_stack([np.ones(len(data)), data.x, data.z])
    mean = np.exp(x @ fit.params.to_numpy())
    residual, (left, right) = data.y.to_numpy() - mean, np.triu_indices(3)
    columns = np.hstack([x * residual[:, None], x[:, left] * x[:, right] * (residual**2 - mean)[:, None]])
    explained = len(data) - np.linalg.lstsq(columns, np.ones(len(data)))[1][0]
    w = statistic_of(fit, variance="lancaster_chesher").statistic
    assert_allclose(w / (1 + w / len(data)), explained)


@pytest.mark.parametrize("variance", ["analytic", "lancaster_chesher", "model"])
def test_invariant_tests_ignore_units_origin_and_mixing(fit, variance):
    moved = ms.fit(FORMULA, counts().eval("z = z + 3 * x + 50").eval("x = x * 1e9"), "poisson")
    for test in INVARIANT:
        assert_allclose(
            *(statistic_of(f, test, variance=variance).statistic for f in (fit, moved)), rtol=1e-6
        )


def test_other_tests_depend_on_units_or_origin(fit):
    scaled, shifted = (
        ms.fit(FORMULA, counts().eval(edit), "poisson") for edit in ("x = x * 100", "x = x + 5")
    )

    def is_same(test, other):
        return np.allclose(*(statistic_of(each, test).estimate for each in (fit, other)))

    assert is_same("fisher_spectra", scaled)
    assert not is_same("fisher_spectra", shifted)
    assert not is_same("trace", scaled)


def test_a_function_or_selection_can_restate_a_named_test(fit):
    def own_log_det(a, b):
        return jnp.linalg.slogdet(jnp.linalg.solve(a, b))[1]

    for own, name in [(own_log_det, "log_det"), (np.eye(6), "classical"), ([1, 0, 1, 0, 0, 1], "trace")]:
        ours, named = (ms.gimt(fit, test, n_simulations=39) for test in (own, name))
        assert (ours.df, ours.pvalue) == (named.df, named.pvalue)
        assert_allclose(ours.statistic, named.statistic, rtol=1e-7)


def test_redundant_components_lose_their_degrees_of_freedom(fit):
    rng = np.random.default_rng(1)
    x = rng.uniform(-1, 1, 1000)
    y = rng.random(1000) < special.expit(np.polyval([1.2, 1.7, 4, -2], x))
    cubic = ms.fit("y ~ x + I(x**2) + I(x**3)", {"x": x, "y": y}, "logit")
    assert {statistic_of(cubic, variance=variance).df for variance in VARIANCES} == {7}
    assert statistic_of(fit, [[1, 0, 0, 0, 0, 0], [2, 0, 0, 0, 0, 0]]).df == 1
    centred = ms.fit("y ~ center(x)", counts(), "gaussian")
    assert statistic_of(centred, "fisher_spectra").df == 2


def eigenvalues(a, b):
    root = jnp.linalg.inv(jnp.linalg.cholesky(a))
    return jnp.linalg.eigvalsh(root @ b @ root.T) - 1


@pytest.mark.parametrize("test", ["composite_gaic", "composite_log_gaic", eigenvalues])
def test_statistics_that_are_never_chi_square_have_only_a_simulated_pvalue(fit, test):
    result = ms.gimt(fit, test, n_simulations=19)
    assert result.asymptotic_pvalue is None
    assert 0.05 <= result.pvalue <= 1
    assert "no chi-square law" in " ".join(str(result).split())


@pytest.mark.parametrize("test", ["log_det", "log_gaic_ratio", "log_trace", "composite_gaic"])
def test_a_singular_b_is_refused_in_the_data_and_survived_in_simulations(test):
    data = counts(60).assign(row=np.arange(60), y=lambda d: d.y + (d.index == 0) + 3 * (d.index == 1))
    with pytest.raises(ms.InferenceError, match="B has no inverse"):
        ms.gimt(ms.fit("y ~ x + I(row == 0)", data, "poisson"), test)
    assert ms.gimt(ms.fit("y ~ I(row < 2)", data, "poisson"), test, n_simulations=99).n_simulations == 99


def test_a_saturated_model_is_not_testable():
    fit = ms.fit("y ~ C(w)", counts().assign(y=lambda d: d.y > 1), "logit")
    for test in TESTS:
        result = ms.gimt(fit, test)
        assert (result.statistic, result.pvalue, result.rejected) == (None, None, False)
    assert "not testable" in result.verdict


@pytest.mark.parametrize("variance", ["analytic", "lancaster_chesher", "model"])
def test_frequency_weights_are_repeated_rows(variance):
    data = counts()
    weighted = ms.fit(FORMULA, data, "poisson", freq_weights="w")
    repeated = ms.fit(FORMULA, data.loc[data.index.repeat(data.w)], "poisson")
    ours, theirs = (ms.gimt(f, variance=variance, n_simulations=19) for f in (weighted, repeated))
    assert_allclose([ours.statistic, ours.pvalue], [theirs.statistic, theirs.pvalue], rtol=1e-7)


def test_copies_of_a_row_in_one_cluster_add_no_evidence(fit):
    copies = ms.fit(FORMULA, counts().reset_index().loc[np.arange(900) // 3], "poisson", cluster="index")
    assert_allclose(statistic_of(copies).statistic, statistic_of(fit).statistic, rtol=1e-7)


@pytest.mark.parametrize("options", [{"cluster": "id"}, {"weights": "w"}, {"cov": ms.HAC(2)}])
def test_dependent_or_weighted_rows_are_never_simulated(options):
    right = ms.fit(FORMULA, counts(1000), "poisson", **options)
    wrong = ms.fit(FORMULA, counts(1000).eval("y = 3 * y"), "poisson", **options)
    for test in ("classical", "log_gaic", "composite_gaic"):
        result = ms.gimt(right, test)
        assert (result.n_simulations, result.rejected) == (0, False)
        assert ms.gimt(wrong, test).pvalue < 0.01
    for request in ({"n_simulations": 99}, {"variance": "model"}):
        with pytest.raises(ms.InferenceError, match="simulate"):
            ms.gimt(right, **request)
    with pytest.raises(ms.InferenceError, match="linear in B - A"):
        ms.gimt(right, eigenvalues)


def test_simulation_repairs_the_level_of_the_classical_test():
    def gaussian(rng):
        return ms.fit(FORMULA, counts(100, rng).assign(y=rng.standard_normal(100)), "gaussian", cov="hessian")

    results = [
        ms.gimt(gaussian(np.random.default_rng(seed)), n_simulations=19, rng=seed) for seed in range(150)
    ]
    assert np.mean([result.asymptotic_pvalue <= 0.1 for result in results]) > 0.5
    assert 0.04 < np.mean([result.pvalue <= 0.1 for result in results]) < 0.17


def test_the_bootstrap_variance_is_calibrated_too(fit):
    result = ms.gimt(fit, "log_gaic", variance="bootstrap", n_resamples=20, n_simulations=19)
    assert result.n_simulations == 19
    assert not result.rejected


def test_the_result_prints_and_exports(fit):
    result = ms.gimt(fit, "log_gaic")
    assert "not rejected" in result.verdict
    assert json.loads(json.dumps(result.to_dict()))["asymptotic_pvalue"] == result.asymptotic_pvalue
    assert statistic_of(fit).pvalue is None
    assert "no verdict" in str(statistic_of(fit))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test": "log_gaik"}, "Did you mean 'log_gaic'"),
        ({"variance": "analitic"}, "Did you mean 'analytic'"),
        ({"test": np.eye(4)}, "6 columns"),
        ({"test": np.zeros(6)}, "not all zero"),
        ({"test": {"a": 1}}, "it is a dict"),
        ({"test": lambda a, b: jnp.trace(b)}, "zero when they are equal"),
        ({"test": lambda a, b: np.trace(np.asarray(b - a))}, "jax.numpy"),
        ({"n_simulations": 5}, "at least 19"),
        ({"variance": "bootstrap", "n_resamples": 10}, "at least 22"),
    ],
)
def test_bad_options_are_named(fit, options, message):
    with pytest.raises(ms.SpecificationError, match=message):
        ms.gimt(fit, **options)


def test_too_many_components_are_refused_with_another_test():
    rng = np.random.default_rng(0)
    data = {f"x{j}": rng.standard_normal(1500) for j in range(99)} | {"y": rng.poisson(2, 1500)}
    wide = ms.fit("y ~ " + " + ".join(list(data)[:-1]), data, "poisson", cov="sandwich")
    with pytest.raises(ms.LimitError, match=r"5,050 components.*log_gaic"):
        ms.gimt(wide)
    assert statistic_of(wide, "log_gaic").df == 1


def test_clusters_must_outnumber_the_components_but_not_the_parameters():
    with pytest.raises(ms.InferenceError, match=r"only 7 independent clusters.*needs 8.*log_gaic"):
        ms.gimt(ms.fit(FORMULA, counts(35), "poisson", cluster="id"))
    data = counts(1000).assign(site=np.arange(1000) // 50, level=np.arange(1000) % 30)
    assert not ms.gimt(ms.fit("y ~ x + C(level)", data, "poisson", cluster="site"), "log_gaic").rejected


def test_the_help_lists_every_named_test():
    for name, test in TESTS.items():
        assert f'"{name}": {test.description}' in ms.gimt.__doc__
