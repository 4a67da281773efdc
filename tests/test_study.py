"""`study`, on tests whose level, power and AUROC are known exactly."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import ndtr, ndtri

import misspec as ms

SHIFT = 1.5
TESTS = {"z": lambda z: ndtr(-z), "coin": lambda z, rng: rng.random()}


def null(rng):
    return rng.standard_normal()


def alternative(rng):
    return SHIFT + rng.standard_normal()


@pytest.fixture(scope="module")
def study():
    return ms.study(null, alternative, tests=TESTS, n_runs=2000)


def test_rates_match_theory_within_their_errors(study):
    z, coin = study.rates.loc["z"], study.rates.loc["coin"]
    nominal = z.index.to_numpy()
    assert list(nominal) == [0.01, 0.025, 0.05, 0.1]
    assert (abs(z.level - nominal) < 3.5 * z.level_se).all()
    assert (abs(z.power - ndtr(SHIFT + ndtri(nominal))) < 3.5 * z.power_se).all()
    assert (abs(coin.power - nominal) < 3.5 * coin.power_se).all()
    assert_allclose(z.level_se, np.sqrt(nominal * (1 - nominal) / 2000), rtol=0.25)


def test_auroc_is_the_mann_whitney_share_and_the_area_under_the_curve(study):
    area = study.auroc.loc["z"]
    assert_allclose(area.auroc, stats.mannwhitneyu(study.null.z, study.alternative.z).statistic / 2000**2)
    assert abs(area.auroc - ndtr(SHIFT / np.sqrt(2))) < 3.5 * area.se
    assert_allclose(study.auroc.se["coin"], np.sqrt(2 / 12 / 2000), rtol=0.05)
    curve = study.curve("z")
    assert_allclose(np.trapezoid(np.r_[0, curve.power], np.r_[0, curve.level]), area.auroc)


def test_ties_count_half():
    assert ms.study(null, alternative, tests=lambda z: 0.5, n_runs=5).auroc.auroc.item() == 0.5


def test_results_depend_on_the_seed_and_not_on_the_workers():
    def run(**options):
        return ms.study(null, tests=TESTS, n_runs=150, **options).null

    with ThreadPoolExecutor(2) as executor:
        assert run(executor=executor).equals(run())
    assert not run(rng=1).equals(run())


def test_named_tests_run_on_fits():
    def overdispersed(rng):
        return ms.fit("y ~ x", {"x": rng.random(200), "y": rng.negative_binomial(1, 0.2, 200)}, "poisson")

    rates = ms.study(None, overdispersed, tests=["check", "log_gaic"], n_runs=4, levels=0.05).rates
    assert rates.power.to_dict() == {("check", 0.05): 1, ("log_gaic", 0.05): 1}


def test_refused_runs_are_counted_and_left_out():
    def choosy(z):
        if z > 0:
            raise ms.InferenceError("It is positive.")
        return 0.0

    result = ms.study(null, tests=choosy, n_runs=50)
    assert (result.rates.level == 1).all()
    assert f"{result.null.choosy.isna().sum()} of 50 runs of choosy were refused" in result.notes[0]
    with pytest.raises(ms.InferenceError, match=r"No run of choosy.*It is positive"):
        ms.study(lambda rng: 1.0, tests=choosy, n_runs=5)


def test_a_study_prints_exports_and_plots(study):
    assert f"{study.auroc.auroc['z']:.3f}" in str(study)
    assert set(json.loads(json.dumps(study.to_dict()))) == {"rates", "auroc", "notes"}
    assert_allclose(study.plot().lines[1].get_ydata()[1:], study.curve("z").power)
    level_only = ms.study(null, tests=TESTS, n_runs=10)
    assert level_only.plot().get_xlabel() == "nominal level"
    with pytest.raises(ms.InferenceError, match="needs both"):
        level_only.curve()
    with pytest.raises(ms.SpecificationError, match="no test 'y'"):
        study.curve("y")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"null": None}, "must be functions"),
        ({"null": 3}, "must be functions"),
        ({"n_runs": 1}, "at least 2"),
        ({"levels": [5]}, "between 0 and 1"),
        ({"tests": []}, "Each test must be"),
        ({"tests": lambda z: z > 0}, "must return a p-value"),
        ({"tests": "check"}, "takes one fit"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ms.SpecificationError, match=message):
        ms.study(**{"null": null, "tests": TESTS, "n_runs": 5} | options)
