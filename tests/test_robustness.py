"""Tiny, constant, huge and degenerate data give a finite answer or a MisspecError, from any thread."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import SIBLINGS
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

import misspec as ms
from misspec.models.families import FAMILIES, built_in

SHAPES = {
    "plain": lambda v, rng: v,
    "constant": lambda v, rng: np.full_like(v, v[0]),
    "one differs": lambda v, rng: np.where(np.arange(len(v)) == 0, v.max(), v.min()),
    "two values": lambda v, rng: rng.choice([v.min(), v.max()], len(v)),
    "sorted": lambda v, rng: np.sort(v),
    "huge": lambda v, rng: v * 1e12,
    "vast": lambda v, rng: v * 10.0 ** rng.choice([45, 200]),
    "tiny": lambda v, rng: v * 10.0 ** -rng.choice([12, 45, 200]),
    "shifted": lambda v, rng: v + 1e9,
    "outlier": lambda v, rng: np.where(np.arange(len(v)) == 0, 1e8, v),
    "gaps": lambda v, rng: np.where(rng.random(len(v)) < 0.4, np.nan, v),
    "infinite": lambda v, rng: np.where(np.arange(len(v)) == 0, np.inf, v),
}
OPTIONS = {"trials": 5, "event": "event"}
SAMPLING = [
    {},
    {"cluster": "g"},
    {"weights": "w"},
    {"freq_weights": "f"},
    {"cov": "hac"},
    {"cov": "sandwich"},
]
shapes = st.sampled_from([*SHAPES, *["plain"] * 8])


def response(family, rng, n):
    declared = built_in(family)
    if declared.response == "binary":
        return 1.0 * rng.integers(2, size=n)
    if not declared.discrete:
        return rng.random(n) * (rng.random(n) < 0.7 if family == "tobit" else 1)
    return 1.0 * rng.choice([0, 0, 1, 2] if declared.levels else [0, 0, 0, 1, 1, 2, 5], n)


def exercise(family, seed, n, y_shape, x_shape, sampling):
    rng = np.random.default_rng(seed)
    data = {
        "y": SHAPES[y_shape](response(family, rng, n), rng),
        "x": SHAPES[x_shape](rng.normal(size=n), rng),
    }
    data |= {"g": rng.integers(5, size=n), "w": rng.lognormal(0, 3, n), "f": rng.integers(4, size=n)}
    data |= {"z": rng.normal(size=n), "event": rng.integers(2, size=n)}
    options = {name: value for name, value in OPTIONS.items() if name in built_in(family).options}
    options |= {"family": family, **sampling}
    try:
        fit = ms.fit("y ~ x", data, **options)
    except ms.MisspecError:
        return
    free = ~fit.is_held
    assert np.isfinite([*fit.params[free], *fit.classical_se[free], fit.loglik, fit.tic]).all()
    has_error = fit.se.notna()
    assert has_error.all() or "no standard error" in " ".join(fit.notes)
    assert np.isfinite(fit.conf_int()[has_error]).all(axis=None)
    assert fit.pvalues[has_error].between(0, 1).all()
    procedures = [
        lambda: fit,
        lambda: ms.wald(fit, np.eye(len(fit.names))),
        lambda: ms.score_test(fit, np.eye(len(fit.names))[:1]),
        lambda: ms.bootstrap(fit, 40),
        lambda: ms.check(fit, n_simulations=39),
        lambda: ms.gimt(fit, "log_gaic", n_simulations=39),
        lambda: ms.compare(fit, ms.fit("y ~ z", data, **options)),
        lambda: ms.conditioning(fit),
        lambda: ms.marginal_effects(fit),
    ]
    for procedure in procedures:
        with contextlib.suppress(ms.MisspecError):
            result = procedure()
            assert "nan" not in str(result).split()
            json.dumps(result.to_dict(), allow_nan=False)
            assert getattr(result, "pvalue", None) is None or 0 <= result.pvalue <= 1


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in SIBLINGS])
@settings(max_examples=20)
@given(
    st.integers(0, 10**6),
    st.sampled_from([1, 2, 3, 4, 6, 9, 15, 40]),
    shapes,
    shapes,
    st.sampled_from(SAMPLING),
)
def test_awkward_data_give_an_answer_or_an_explanation(family, seed, n, y_shape, x_shape, sampling):
    exercise(family, seed, n, y_shape, x_shape, sampling)


def test_a_simulated_fit_whose_curvature_is_lost_to_rounding_counts_as_failed():
    exercise("negbin", 791131, 6, "shifted", "plain", {})


def with_wild_offset(seed, n):
    rng = np.random.default_rng(seed)
    return {"y": rng.random(n), "x": rng.normal(size=n), "g": np.arange(n) % 3, "o": rng.normal(0, 30, n)}


def test_refits_whose_hessian_is_singular_to_rounding_count_as_failed():
    for seed in range(3):
        fit = ms.fit("y ~ x + C(g)", with_wild_offset(seed, 40), "gamma", offset="o", cov="sandwich")
        assert np.isfinite(ms.bootstrap(fit, 40, method="model").draws).all(axis=None)


def test_a_score_test_far_from_the_data_rejects_or_explains():
    data = with_wild_offset(0, 40)
    shifted = ms.fit("I(y + 1e9) ~ x + C(g)", data, "tobit")
    test = ms.score_test(shifted, "Intercept = 0")
    assert test.reason or test.pvalue < 0.01
    with pytest.raises(ms.InferenceError, match="too far from the data"):
        ms.score_test(ms.fit("y ~ x", data, "poisson"), "Intercept = 400, x = 0")


def test_calls_from_several_threads_agree_and_leave_blas_as_it_was():
    def analyse(seed):
        rng = np.random.default_rng(seed)
        data = {"x": rng.normal(size=600), "z": rng.normal(size=600), "y": rng.poisson(2, 600)}
        fit, other = (ms.fit(f"y ~ center({term})", data, "poisson") for term in "xz")
        return [*fit.se, *ms.bootstrap(fit, 300).se, ms.check(fit).pvalue, ms.compare(fit, other).pvalue]

    with threadpool_limits(2):
        before = {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}
        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(analyse, range(8)))
        after = {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}
    assert before.items() <= after.items()
    np.testing.assert_allclose(together, [analyse(seed) for seed in range(8)], rtol=1e-9)
