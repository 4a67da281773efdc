"""A category of many levels is held as codes. Every result must be that of its dummies written out."""

import re

import numpy as np
import pandas as pd
import pytest

import misspec as ms
from misspec.core.matrices import LARGE_ORDER, scaled_inverse, triangular_inverse


def simulated(n=1500):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {name: rng.integers(count, size=n) for name, count in [("a", 20), ("b", 17), ("c", 2)]}
    )
    data = data.assign(x=rng.normal(5, size=n), w=rng.gamma(5, size=n), site=rng.integers(60, size=n))
    count = rng.negative_binomial(3, 3 / (3 + np.exp(0.2 * data["x"] + 0.02 * data["a"])))
    return data.assign(y=count * (rng.random(n) < 0.7), level=rng.integers(3, size=n))


def with_contrasts(formula):
    """Named contrasts are always written out."""
    return re.sub(r"C\((\w+)\)", r"C(\1, Treatment)", formula)


def numbers(formula, family, options):
    fit = ms.fit(formula, simulated(), family, **options)
    found = [fit.params, fit.se, fit.dfs, fit.with_cov("sandwich").se, [fit.tic], ms.bootstrap(fit, 20).se]
    found += [ms.marginal_effects(fit).se, np.ravel(fit.predict(simulated()[:5]))]
    found += [[ms.gimt(fit, "log_gaic", n_simulations=0).statistic]] if not options else []
    return np.concatenate(found), fit.estimate.model.encoder.has_codes


@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        ("y ~ C(a) + x + C(b)", "poisson", {}),
        ("y ~ 0 + C(a) + x", "gaussian", {"weights": "w"}),
        ("y ~ x + C(c)*C(b)", "negbin", {"cluster": "site"}),
        ("y ~ x + C(a) | C(b)", "hurdle_poisson", {}),
        ("y ~ x + C(a) | x", "zip", {}),
        ("level ~ x + C(b)", "multinomial", {}),
    ],
)
def test_codes_give_the_results_of_dummies(formula, family, options):
    coded, has_codes = numbers(formula, family, options)
    assert has_codes
    written_out, has_codes = numbers(with_contrasts(formula), family, options)
    assert not has_codes
    np.testing.assert_allclose(coded, written_out, rtol=1e-7, atol=1e-10)


def test_a_term_that_is_collinear_with_the_dummies_is_named():
    data = simulated().assign(z=lambda data: data["a"] == 3)
    with pytest.raises(ms.IdentificationError, match=r"C\(a\)\[T.3\] and z are collinear"):
        ms.fit("y ~ C(a) + z", data, "poisson")


@pytest.mark.parametrize(
    ("terms", "dropped"),
    [("C(a)*C(c)", "C(a)[T.3]:C(c)[T.1]"), ("x + C(a) + C(b) + C(cohort)", "C(cohort)[T.35]")],
)
def test_a_redundant_dummy_is_dropped_from_the_codes(terms, dropped):
    data = simulated().query("not (a == 3 and c == 1)").eval("cohort = a + b")
    coded = ms.fit(f"w ~ {terms}", data, "gaussian")
    assert coded.estimate.model.encoder.has_codes
    assert any(note.startswith(f"Dropped {dropped}, which") for note in coded.notes)
    written_out = ms.fit(with_contrasts(f"w ~ {terms}"), data, "gaussian")
    assert not written_out.estimate.model.encoder.has_codes
    intervals = written_out.conf_int().rename(lambda name: name.replace(", Treatment", ""))
    pd.testing.assert_frame_equal(coded.conf_int(), intervals, rtol=1e-7)
    pd.testing.assert_frame_equal(coded.predict(data), written_out.predict(), rtol=1e-7)


def test_a_large_matrix_is_inverted_as_a_small_one_is():
    x = np.random.default_rng(0).normal(size=(LARGE_ORDER, 2 * LARGE_ORDER))
    definite, identity = x @ x.T, np.eye(LARGE_ORDER)
    for matrix in (definite, -definite):
        np.testing.assert_allclose(scaled_inverse(matrix) @ matrix, identity, atol=1e-10)
    lower = np.linalg.cholesky(definite)
    np.testing.assert_allclose(triangular_inverse(lower) @ lower, identity, atol=1e-10)
