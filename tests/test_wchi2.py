import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from misspec.errors import SpecificationError
from misspec.inference import wchi2

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

REFERENCE = json.loads((Path(__file__).parent / "reference" / "wchisq_reference.json").read_text())
FUNCTIONS = [wchi2.sf, wchi2.cdf, wchi2.logsf, wchi2.logcdf, wchi2.ppf, wchi2.isf]


def random_weights(seed):
    """Up to 12 weights over six orders of magnitude: positive, negative or mixed."""
    rng = np.random.default_rng(seed)
    count = rng.integers(2, 13)
    signs = [1, -1, (-1) ** np.arange(count)][seed % 3]
    return signs * 10 ** rng.uniform(-3, 3, count)


def grid(weights):
    return weights.sum() + np.linalg.norm(weights) * np.sinh(np.linspace(-6, 6, 101))


@pytest.mark.parametrize("tail", ["sf", "cdf"])
def test_reference_values(tail):
    found = [getattr(wchi2, tail)(case["x"], case["weights"]) for case in REFERENCE]
    assert_allclose(found, [case[tail] for case in REFERENCE], rtol=1e-10)


@pytest.mark.parametrize("df", [1, 2, 3, 10, 500])
def test_equal_weights_give_the_chi_square_law(df):
    p = np.logspace(-140, -0.01, 40)
    x = np.concatenate([special.chdtri(df, p), 2 * special.gammaincinv(df / 2, p)])
    assert_allclose(wchi2.sf(x / 4, [0.25] * df), special.chdtrc(df, x), rtol=1e-10)
    assert_allclose(wchi2.cdf(x / 4, [0.25] * df), special.chdtr(df, x), rtol=1e-10)


@pytest.mark.parametrize("ratio", [1e-300, 1e-30, 1e-6, 1, 1e12, 1e200])
def test_paired_weights_give_an_asymmetric_laplace_law(ratio):
    x, weights = np.array([0, 1e-9, 1, 50, 1e4, 1e20, 1e40]), [1, 1, -ratio, -ratio]
    assert_allclose(wchi2.logsf(x, weights), -np.log1p(ratio) - x / 2, rtol=1e-11)
    assert_allclose(wchi2.logcdf(-x * ratio, weights), -np.log1p(1 / ratio) - x / 2, rtol=1e-11)


@pytest.mark.parametrize(("m", "n"), [(1, 1), (1, 30), (7, 2), (400, 900)])
def test_the_tail_at_zero_is_an_f_tail(m, n):
    for f in [1e-8, 0.5, 1, 3]:
        assert wchi2.sf(0, [1 / m] * m + [-f / n] * n) == pytest.approx(special.fdtrc(m, n, f), 1e-10, 0)


def test_many_small_weights_act_as_a_shift():
    assert wchi2.sf(-0.5, [1] + [-0.001] * 1999) == pytest.approx(0.2211, abs=5e-5)


@pytest.mark.parametrize("seed", range(9))
def test_identities(seed):
    weights = random_weights(seed)
    x = grid(weights)
    logsf, logcdf = wchi2.logsf(x, weights), wchi2.logcdf(x, weights)
    assert np.all(logsf[1:] <= logsf[:-1]) and np.all(logcdf[1:] >= logcdf[:-1])
    assert_allclose(np.exp(logsf) + np.exp(logcdf), 1, rtol=1e-14)
    assert_allclose(wchi2.logcdf(-x, -weights), logsf, rtol=1e-10)
    assert_allclose(wchi2.logsf(x, [0, *weights[::-1], 0]), logsf, rtol=1e-10)
    assert_allclose([wchi2.logsf(one, weights) for one in x[::10]], logsf[::10], rtol=1e-10)
    for scale in [1e-290, 3.7, 1e290]:
        assert_allclose(wchi2.logsf(scale * x, scale * weights), logsf, rtol=1e-10)


@pytest.mark.parametrize("seed", range(6))
def test_quantiles_round_trip(seed):
    weights, p = random_weights(seed), np.array([1e-250, 1e-20, 0.05, 0.5, 0.9, 1 - 1e-9])
    x = wchi2.isf(p, weights)
    assert_allclose(wchi2.sf(x, weights), p, rtol=1e-9)
    assert_allclose(wchi2.cdf(x, weights), 1 - p, rtol=1e-9)
    assert_allclose(wchi2.cdf(wchi2.ppf(p, weights), weights), p, rtol=1e-9)


def test_quantiles_at_the_ends():
    assert_array_equal(wchi2.ppf([0, 1, np.nan], [1, 2]), [0, np.inf, np.nan])
    assert_array_equal(wchi2.isf([0, 1], [-1, -2]), [0, -np.inf])
    assert_array_equal(wchi2.ppf([0, 1], [1, -2]), [-np.inf, np.inf])
    assert wchi2.ppf(0.5, [1, -1]) == pytest.approx(0, abs=1e-14)
    assert wchi2.ppf(1e-300, [1]) < 1e-320
    assert wchi2.isf(1e-5, [1e308]) == np.inf


@pytest.mark.parametrize("function", FUNCTIONS)
def test_shapes(function):
    assert type(function(0.3, [1, 2])) is float
    assert function(np.full((2, 1, 3), 0.3), [1, 2]).shape == (2, 1, 3)
    assert function([], [1, 2]).shape == (0,)


def test_special_x_and_the_support():
    x = [np.nan, -np.inf, np.inf]
    assert_array_equal(wchi2.sf(x, [1, -2]), [np.nan, 1, 0])
    assert_array_equal(wchi2.cdf([*x, -1, 0], [1, 2]), [np.nan, 0, 1, 0, 0])
    assert_array_equal(wchi2.sf([*x, 0, 1], [-1, -2]), [np.nan, 1, 0, 0, 0])


@pytest.mark.parametrize("weights", [[], [0, 0]])
def test_no_weights_put_all_the_mass_at_zero(weights):
    assert_array_equal(wchi2.sf([-1, 0, 1, np.nan], weights), [1, 0, 0, np.nan])
    assert_array_equal(wchi2.cdf([-1, 0, 1], weights), [0, 1, 1])
    assert_array_equal(wchi2.isf([0, 0.3, 1], weights), 0)


def test_the_ends_of_the_floating_point_range():
    assert wchi2.logsf(1e308, [1]) == -5e307
    assert wchi2.cdf(1e-300, [1e100]) == pytest.approx(np.sqrt(2 / np.pi) * 1e-200, 1e-10, 0)
    assert wchi2.sf(1e-320, [1e-320]) == pytest.approx(special.chdtrc(1, 1), 1e-12)
    assert wchi2.sf(1e308, [1e308] * 3) == pytest.approx(special.chdtrc(3, 1), 1e-12)
    assert wchi2.sf(0, [1e308, -5e-324]) == 1


@pytest.mark.parametrize("function", FUNCTIONS)
def test_bad_input(function):
    for weights in [[1, np.nan], [np.inf], np.eye(2), ["a"], [1j], None, [[1], [1, 2]]]:
        with pytest.raises(SpecificationError, match="weights must"):
            function(0.5, weights)
    with pytest.raises(SpecificationError, match="real number"):
        function("0.5", [1])


def test_a_percentage_is_not_a_probability():
    with pytest.raises(SpecificationError, match="from 0 to 1, but 95"):
        wchi2.ppf([0.5, 95], [1])


def test_memory_is_bounded():
    tracemalloc.start()
    wchi2.sf(np.linspace(50, 200, 300), np.linspace(0.1, 1, 200))  # 80 MB an array, if done at once
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6
