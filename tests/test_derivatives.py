"""Functions at the edge of what JAX can differentiate: they fit, or the message gives a remedy."""

import functools
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from conftest import HERE
from jax.experimental.ode import odeint
from jax.scipy import special, stats
from numpy.testing import assert_allclose

import misspec as ms

RNG = np.random.default_rng(0)
X = RNG.uniform(0.2, 2, 60)
DATA = {"x": X, "y": np.exp(0.3 + 0.5 * X) + RNG.normal(0, 0.3, 60)}
DOSES = pd.read_csv(HERE / "cases" / "r46_power_at_zero_dose.csv")


def as_likelihood(curve):
    def simulate(p, data, rng):
        return {"y": rng.normal(np.exp(p["a"] + p["b"] * data["x"]))}

    def loglik(p, row):
        return -0.5 * (row["y"] - curve(p["a"] + p["b"] * row["x"])) ** 2

    return ms.fit(ms.Likelihood(loglik, {"a": 0.5, "b": 0.5}, simulate), DATA)


def as_family(curve):
    family = ms.Family(
        "own",
        lambda y, eta: -0.5 * (y - curve(eta)) ** 2,
        guess=lambda y: [np.ones_like(y)],
        simulate=lambda rng, eta: rng.normal(np.exp(eta)),
    )
    return ms.fit("y ~ x", DATA, family)


KINDS = pytest.mark.parametrize("kind", [as_likelihood, as_family])


def analytic(fit):
    return ms.gimt(fit, "log_gaic", variance="analytic", n_simulations=0).statistic


def numbers(fit):
    return [*fit.params, *fit.se, analytic(fit), *ms.bootstrap(fit, 20).se]


def callback(function, vmap_method="broadcast_all"):
    return lambda x: jax.pure_callback(
        function, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method=vmap_method
    )


def exp_with_rules(depth, last):
    """exp, with so many rules for derivatives before `last` is reached."""
    if not depth:
        return last
    outer, inner = jax.custom_jvp(last), exp_with_rules(depth - 1, last)
    outer.defjvp(lambda at, along: (inner(*at), inner(*at) * along[0]))
    return outer


@jax.custom_vjp
def reverse_exp(x):
    return jnp.exp(x)


reverse_exp.defvjp(lambda x: (reverse_exp(x),) * 2, lambda value, weight: (value * weight,))


@KINDS
@pytest.mark.parametrize("curve", [reverse_exp, exp_with_rules(3, callback(np.exp))], ids=["vjp", "callback"])
def test_a_rule_of_the_users_gives_every_order(curve, kind):
    assert_allclose(numbers(pickle.loads(pickle.dumps(kind(curve)))), numbers(kind(jnp.exp)), rtol=1e-8)


@KINDS
def test_a_differential_equation(kind):
    fit = kind(lambda rate: odeint(lambda y, t, r: r * y, 1.0, jnp.array([0.0, 1.0]), rate)[1])
    exact = kind(jnp.exp)
    assert_allclose([*fit.params, *fit.se], [*exact.params, *exact.se], rtol=1e-5)


@KINDS
@pytest.mark.parametrize(
    ("curve", "message"),
    [
        (lambda x: special.gammaincc(x, 1.0), "gammaincc twice in the shape.*Fix the shape"),
        (lambda x: special.betainc(x, 2.0, 0.5), "betainc in its shapes.*Fix the shape"),
        (callback(np.exp), "callback with no rule.*custom_jvp"),
        (exp_with_rules(1, callback(np.exp)), "any callback inside a rule"),
        (exp_with_rules(2, callback(np.exp, None)), 'Pass vmap_method="broadcast_all"'),
        (exp_with_rules(2, callback(lambda x: 1 / 0)), "ZeroDivisionError"),
        (exp_with_rules(2, callback(np.float32)), r"returned float32\[.*in place of float64"),
    ],
)
def test_what_cannot_be_differentiated_is_explained(curve, message, kind, capfd, caplog):
    with pytest.raises(ms.SpecificationError, match=message):
        kind(curve)
    assert capfd.readouterr().err == caplog.text == ""


@KINDS
def test_a_lack_of_third_derivatives_leaves_the_tests_that_are_advised(kind):
    fit, exact = kind(exp_with_rules(2, callback(np.exp))), kind(jnp.exp)
    with pytest.raises(ms.SpecificationError, match=r"no third derivatives.*variance=.bootstrap"):
        analytic(fit)
    for test in (
        functools.partial(ms.check, method="simulation"),
        functools.partial(ms.gimt, variance="bootstrap"),
    ):
        assert test(fit, n_simulations=19).pvalue == pytest.approx(test(exact, n_simulations=19).pvalue)


def dose_response(curve):
    def loglik(p, row):
        return stats.norm.logpdf(row["y"], p["top"] * curve(row["dose"], p["k"], p["h"]), p["s"])

    params = {"top": 1.0, "h": ms.positive(1.0), "k": ms.positive(1.0), "s": ms.positive(1.0)}
    return ms.fit(ms.Likelihood(loglik, params), DOSES)


def hill(dose, k, h):
    return 1 - 1 / (1 + (dose / k) ** h)


def test_a_power_of_a_zero_dose():
    fit = dose_response(hill)
    assert fit.params["h"] == pytest.approx(1.472777, rel=1e-5)  # R's nls
    by_hand = dose_response(lambda dose, k, h: (dose > 0) * hill(jnp.where(dose > 0, dose, 1), k, h))
    assert_allclose(numbers(fit), numbers(by_hand), rtol=1e-6)


@pytest.mark.parametrize(
    "curve",
    [
        lambda dose, k, h: 1 / (1 + (k / dose) ** h),
        lambda dose, k, h: jax.nn.sigmoid(h * (jnp.log(dose) - jnp.log(k))),
        lambda dose, k, h: jnp.exp(stats.norm.logcdf(h * jnp.log(dose / k))),
        lambda dose, k, h: (1 - jnp.exp(-dose / k)) ** h,
        lambda dose, k, h: jnp.tanh(jnp.linalg.norm(jnp.array([dose / k, h * dose**2]))),
        lambda dose, k, h: jnp.tanh(dose / k + h * special.xlogy(dose, dose / k) / 10),
    ],
)
def test_a_zero_dose_is_the_limit_of_small_ones(curve):
    fit, near = dose_response(curve), dose_response(lambda dose, k, h: curve(dose + 1e-30, k, h))
    assert_allclose([*fit.params, *fit.se], [*near.params, *near.se], rtol=1e-6)


def test_a_finite_derivative_at_zero_is_kept():
    """A residual is exactly 0 at the estimate, where the curvature of its square is still 2."""

    def loglik(p, row):
        return -0.5 * (row["y"] - p["a"]) ** 2.0 + 0 * jnp.sqrt(row["zero"] * p["a"])

    fit = ms.fit(ms.Likelihood(loglik, {"a": 1.0}), {"y": [0.0, 1, 1, 2], "zero": np.zeros(4)})
    assert fit.classical_se["a"] == pytest.approx(0.5)


def test_a_family_with_a_power_of_a_zero_response():
    def weibull(y, eta, log_shape, event):
        shape, time = jnp.exp(log_shape), y * jnp.exp(-eta)
        return event * (log_shape - eta) + special.xlogy(event * (shape - 1), time) - time**shape

    data = pd.DataFrame(DATA).assign(died=1)
    with_zero = pd.concat([data, pd.DataFrame({"x": [1.0], "y": [0.0], "died": [0]})])
    own = ms.Family("own", weibull, auxiliary=("log_shape",), columns=("event",))
    assert_allclose(
        ms.fit("y ~ x", with_zero, own, event="died").classical_se,
        ms.fit("y ~ x", data, "weibull", event="died").classical_se,
    )


def test_a_matrix_in_each_row_ends():
    """In a process of its own, since a deadlock cannot be interrupted."""
    script = """
import numpy as np, jax.numpy as jnp, misspec as ms
from jax.scipy.stats import multivariate_normal
rng = np.random.default_rng(0)
x, seen = rng.normal(size=(1000, 1)) + rng.normal(size=(1000, 10)), rng.random((1000, 10)) > 0.05
def factor(p, row):
    seen = row["seen"] > 0
    cov = jnp.where(seen[:, None] & seen, jnp.outer(p["l"], p["l"]) + jnp.diag(p["psi"]), jnp.eye(10))
    return multivariate_normal.logpdf(jnp.where(seen, row["x"] - p["mu"], 0), jnp.zeros(10), cov)
params = {"l": np.ones(10), "psi": ms.positive(np.ones(10)), "mu": np.zeros(10)}
fit = ms.fit(ms.Likelihood(factor, params), {"x": x, "seen": seen * 1.0})
print(np.abs((fit.params - np.repeat([1, 1, 0], 10)) / fit.se).max())
"""
    assert float(subprocess.check_output([sys.executable, "-c", script], timeout=300)) < 4


@pytest.mark.parametrize(
    "first",
    [
        lambda m: jnp.linalg.solve(m, jnp.ones(6))[0] ** -1,
        lambda m: jnp.linalg.eigh(m)[0][0],
    ],
    ids=["solve", "eigh"],
)
def test_batches_of_matrices_keep_their_rows(first):
    fit = as_likelihood(lambda eta: first(jnp.diag(jnp.exp(eta) * jnp.arange(1.0, 7))))
    exact = as_likelihood(jnp.exp)
    assert_allclose([*fit.params, *fit.se], [*exact.params, *exact.se], rtol=1e-8)
