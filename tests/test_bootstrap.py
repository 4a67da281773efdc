"""The bootstrap: refits against one-by-one fits, intervals against theory, and the validity check."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import misspec as ms
from misspec.core.resampling import resampled
from misspec.estimation.refit import refit
from misspec.estimation.replicates import simulated

MODELS = {
    "gaussian": "y ~ x + z",
    "logit": "event ~ x + z",
    "poisson": "count ~ x + z",
    "negbin": "count ~ x + z",
}


def simulate(n, seed=1):
    rng = np.random.default_rng(seed)
    x, z, noise = rng.normal(size=(3, n))
    count = rng.poisson(np.exp(0.5 + 0.3 * x + 0.8 * noise))
    columns = {"y": 2 + x + noise * np.exp(0.5 * x), "count": count, "event": count > 1, "x": x, "z": z}
    return pd.DataFrame(
        columns | {"g": np.arange(n) % 40, "w": rng.uniform(1, 3, n), "f": rng.integers(1, 4, n)}
    )


DATA = simulate(400)


@pytest.mark.parametrize("options", [{}, {"cluster": "g"}, {"weights": "w"}, {"freq_weights": "f"}], ids=str)
@pytest.mark.parametrize("family", MODELS)
def test_batched_refits_equal_fits_to_the_resampled_rows(family, options):
    fit = ms.fit(MODELS[family], DATA, family, **options)
    batch = resampled(fit.estimate.sample, np.random.default_rng(2), 4)
    refits = refit(fit.estimate, batch, 4)
    counts = batch.table.cluster_counts if "cluster" in options else batch.table.counts
    assert refits.converged.all()
    for theta, times in zip(refits.theta, counts.astype(int), strict=True):
        rows = DATA.iloc[np.repeat(batch.table.rows, times)]
        alone = ms.fit(MODELS[family], rows, family, weights=options.get("weights"))
        assert (abs(fit.estimate.model.basis @ theta - alone.params) < 1e-4 * fit.se).all()


@pytest.mark.parametrize("family", MODELS)
def test_batched_refits_equal_fits_to_the_simulated_responses(family):
    fit = ms.fit(MODELS[family], DATA, family)
    batch = simulated(fit.estimate, np.random.default_rng(2), 4)
    for theta, y in zip(refit(fit.estimate, batch, 4).theta, batch.table.draws["y"], strict=True):
        alone = ms.fit("new ~ x + z", DATA.assign(new=y), family)
        assert (abs(fit.estimate.model.basis @ theta - alone.params) < 1e-4 * fit.se).all()


def test_the_bootstrap_error_of_a_mean_is_known_exactly():
    boot = ms.bootstrap(ms.fit("y ~ 1", DATA, "gaussian"), 8000)
    assert boot.se["Intercept"] == pytest.approx(DATA.y.std(ddof=0) / 20, rel=0.025)
    assert boot.draws.shape == (8000, 2)
    assert boot.n_failed == 0


def test_simulating_from_the_model_gives_the_classical_errors():
    fit = ms.fit(MODELS["poisson"], DATA, "poisson")
    np.testing.assert_allclose(ms.bootstrap(fit, 2000, method="model").se, fit.classical_se, rtol=0.06)


def test_a_seed_gives_the_same_draws_on_any_number_of_threads():
    fit = ms.fit(MODELS["logit"], DATA, "logit")
    found = []
    for count, seed in [(1, 5), (3, 5), (3, 6)]:
        with ms.threads(count):
            boot = ms.bootstrap(fit, 400, rng=seed)
            found.append(np.append(boot.draws, boot.conf_int()))
    np.testing.assert_array_equal(found[0], found[1])
    assert not np.allclose(found[0], found[2])


@pytest.mark.parametrize("method", ["percentile", "bca"])
def test_intervals_match_scipy_on_a_skewed_mean(method):
    y = np.random.default_rng(3).lognormal(size=60)
    ours = (
        ms.bootstrap(ms.fit("y ~ 1", {"y": y}, "poisson"), 20_000).of("exp(Intercept)").conf_int(0.9, method)
    )
    theirs = stats.bootstrap((y,), np.mean, n_resamples=40_000, confidence_level=0.9, method=method, rng=0)
    np.testing.assert_allclose(ours.iloc[0], theirs.confidence_interval, atol=0.06 * theirs.standard_error)


def test_the_studentized_interval_of_a_mean_matches_a_direct_computation():
    rng = np.random.default_rng(3)
    y = rng.lognormal(size=25)
    resamples = rng.choice(y, (40_000, 25))
    means = resamples.mean(axis=1)
    pivots = abs(np.log(means / y.mean())) / (resamples.std(axis=1) / means)  # on the scale of the intercept
    margin = y.std() / y.mean() * np.quantile(pivots, 0.9)
    boot = ms.bootstrap(ms.fit("y ~ 1", {"y": y}, "poisson"), 6000)
    lower, upper = np.log(boot.of("exp(Intercept)").conf_int(0.9).iloc[0])
    assert (upper + lower) / 2 == pytest.approx(np.log(y.mean()))
    assert (upper - lower) / 2 == pytest.approx(margin, rel=0.05)


@pytest.mark.parametrize("method", ["studentized", "bca", "percentile"])
def test_text_matrix_and_function_give_the_same_interval(method):
    boot = ms.bootstrap(ms.fit(MODELS["poisson"], DATA, "poisson", cluster="g"), 60)
    forms = ["x - 2*z", [[0, 1, -2]], lambda p: p["x"] - 2 * p["z"]]
    text, *others = (boot.of(form).conf_int(0.9, method).to_numpy() for form in forms)
    np.testing.assert_allclose(others, [text, text], rtol=1e-6)
    np.testing.assert_allclose(boot.of("x / Intercept").draws.iloc[:, 0], boot.draws.x / boot.draws.Intercept)


def test_blocks_recover_the_hac_errors_of_dependent_rows():
    noise = np.convolve(np.random.default_rng(4).normal(size=2004), np.ones(5), "valid")
    fit = ms.fit("y ~ 1", {"y": noise}, "gaussian", cov=ms.HAC(15))
    boot = ms.bootstrap(fit)
    assert boot.method == "resamples of 82 blocks of about 24 rows"
    np.testing.assert_allclose(boot.se, fit.se, rtol=0.08)
    assert (abs(boot.conf_int() - fit.conf_int()).max(axis=1) < 0.4 * fit.se).all()
    assert ms.bootstrap(fit, method="units").se["Intercept"] < 0.6 * fit.se["Intercept"]


def test_a_stack_resamples_each_group_on_its_own():
    stack = ms.fit(MODELS["poisson"], DATA.assign(half=DATA.g % 2), "poisson", by="half")
    boot = ms.bootstrap(stack, 1000)
    np.testing.assert_allclose(boot.se, stack.se, rtol=0.12)
    assert abs(boot.draws.corr().iloc[:3, 3:]).to_numpy().max() < 0.12
    expected = np.linalg.eigvalsh(stack.with_cov("sandwich").vcov)[::-1]
    np.testing.assert_allclose(boot.spectra["sandwich"], expected)
    difference = "`0.x` - `1.x`"
    np.testing.assert_allclose(
        boot.of(difference).conf_int(), ms.delta(stack, difference).conf_int(), atol=0.04
    )


def test_failed_resamples_are_those_with_no_maximum():
    rare = DATA.assign(rare=DATA.index < 12, event=DATA.event.where(DATA.index >= 12, DATA.index < 2))
    fit = ms.fit("event ~ x + rare", rare, "logit")
    batch = resampled(fit.estimate.sample, np.random.default_rng(0), 200)
    counts = batch.table.counts
    exists = (counts[:, :2].sum(axis=1) > 0) & (counts[:, 2:12].sum(axis=1) > 0)
    np.testing.assert_array_equal(refit(fit.estimate, batch, 200).converged, exists)

    boot = ms.bootstrap(fit, 200)
    assert 10 < boot.n_failed == 200 - len(boot.draws)
    assert "biased selection" in boot.verdict
    assert "biased selection" in " ".join(str(boot).split())
    assert boot.to_dict()["se"] is None
    for refused in (boot.conf_int, lambda: boot.se, lambda: boot.spectra):
        with pytest.raises(ms.InferenceError, match="no interior maximum"):
            refused()


def test_a_wild_first_step_is_not_taken_for_convergence():
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"x": rng.normal(size=40), "y": rng.integers(2, size=40)})
    data.loc[0] = 1e8, 1
    data["x"] *= np.where(data.index == 0, 1, np.sign(data[1:].corr().loc["x", "y"]))
    draws = ms.bootstrap(ms.fit("y ~ x", data, "logit"), 200).draws
    assert len(draws) > 150
    assert draws.abs().max(axis=None) < 5


def test_a_wrong_model_in_a_large_sample_vindicates_only_the_sandwich():
    fit = ms.fit(MODELS["poisson"], simulate(2000), "poisson")
    boot = ms.bootstrap(fit)
    assert boot.validity.agreement["agrees"].to_dict() == {
        "jackknife": True,
        "sandwich": True,
        "A^-1": False,
        "B^-1": False,
    }
    assert boot.gaps["sandwich"] < 0.15 < 0.8 < boot.gaps["A^-1"] < boot.gaps["B^-1"]
    assert "large enough" in boot.verdict
    np.testing.assert_allclose(boot.spectra["A^-1"], np.linalg.eigvalsh(fit.with_cov("hessian").vcov)[::-1])
    np.testing.assert_allclose(boot.spectra["bootstrap"], np.linalg.eigvalsh(boot.vcov)[::-1])
    assert [line.get_ydata()[0] for line in boot.plot().lines] == pytest.approx(-np.log(boot.spectra.iloc[0]))
    assert json.loads(json.dumps(boot.to_dict()))["n_failed"] == 0
    assert "cannot tell" in ms.bootstrap(fit, 30).verdict


def test_a_small_sample_fails_the_check():
    fit = ms.fit(MODELS["poisson"], simulate(20), "poisson", cov="sandwich")
    assert "may be too small" in ms.bootstrap(fit).verdict


def test_the_check_does_not_depend_on_units():
    plain, scaled = (
        ms.bootstrap(ms.fit(MODELS["poisson"], d, "poisson"), 100)
        for d in (DATA, DATA.assign(x=DATA.x * 1e9))
    )
    assert plain.verdict == scaled.verdict
    np.testing.assert_allclose(scaled.spectra.prod() * 1e18, plain.spectra.prod(), rtol=1e-6)


def test_few_clusters_leave_out_what_does_not_exist():
    boot = ms.bootstrap(ms.fit(MODELS["gaussian"], DATA.assign(g=DATA.g % 4), "gaussian", cluster="g"), 100)
    assert "B^-1" not in boot.spectra
    assert boot.spectra["sandwich"].isna().tolist() == [False, False, False, True]
    assert "nan" not in str(boot)


def test_correlations_have_intervals_round_the_sandwich_value():
    fit = ms.fit("y ~ x + I(x + z)", DATA, "gaussian", cov="sandwich")
    table = ms.bootstrap(fit, 200).correlations()
    np.testing.assert_allclose(table["correlation"], [fit.corr.loc[pair] for pair in table.index])
    assert ((table.lower < table.correlation) & (table.correlation < table.upper)).all()
    assert table.loc[("x", "I(x + z)"), "upper"] < -0.2


def test_memory_does_not_grow_with_the_number_of_resamples():
    fit = ms.fit(MODELS["logit"], simulate(3000), "logit")

    def peak(count):
        tracemalloc.start()
        with ms.threads(1):
            ms.bootstrap(fit, count)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(2560) < 1.2 * peak(256)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: ms.bootstrap(fit, 5), "at least 20"),
        (lambda fit: ms.bootstrap(fit, 10**9), "limit is"),
        (lambda fit: ms.bootstrap(DATA), "must be a fit"),
        (lambda fit: ms.bootstrap(fit, method="unit"), "Did you mean 'units'"),
        (lambda fit: ms.bootstrap(fit, method="model"), "these are clustered"),
        (lambda fit: ms.bootstrap(fit, block_length=5), "no clusters"),
        (lambda fit: ms.bootstrap(fit, 50).conf_int(0.99), "at least 199 resamples"),
        (lambda fit: ms.bootstrap(fit, 50).conf_int(method="basic"), "no interval 'basic'"),
        (lambda fit: ms.bootstrap(fit, 200).of(f"log(z - {fit.params.z - 1e-3})").se, "undefined in"),
    ],
)
def test_bad_requests_are_explained(call, message):
    with pytest.raises(ms.MisspecError, match=message):
        call(ms.fit(MODELS["poisson"], DATA, "poisson", cluster="g"))
