"""Each mistake in a user's likelihood gets a message that says what to write instead."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import misspec as ms
from misspec.estimation.replicates import simulated

X = np.random.default_rng(0).normal(size=40)
DATA = {
    "x": X,
    "code": 1 + (np.arange(40) > 5),
    "g": np.where(X > 0, "hi", "lo"),
    "id": np.arange(40) // 3,
    "far": np.where(np.arange(40) == 3, np.inf, X),
}
ROUNDED = jnp.array(0.1)


def with_if(p, row):
    if row["x"] > 0:
        return p["a"]
    return -p["a"]


def with_while(p, row):
    return jax.lax.while_loop(lambda value: value < row["x"], lambda value: value + 1, p["a"])


@pytest.mark.parametrize(
    ("loglik", "message"),
    [
        (lambda p, row: np.exp(p["a"]) * row["x"], r"at line \d+ \(.*np.exp.*Write jnp.exp for np.exp"),
        (lambda p, row: np.log(row["x"]) * p["a"], "Write jnp.exp for np.exp"),
        (lambda p, row: scipy.stats.norm.logpdf(row["x"], p["a"]), "jax.scipy for scipy"),
        (lambda p, row: math.exp(p["a"]), "Write jnp.exp for math.exp"),
        (with_if, r'\(if row\["x"\] > 0:\).*Write jnp.where'),
        (lambda p, row: max(p["a"], row["x"]), "jnp.maximum"),
        (lambda p, row: [0.0, p["a"]][row["code"]], "Index a jnp array"),
        (lambda p, row: np.ones(3)[row["code"]] * p["a"], r"jnp.asarray\(table\)\[i\]"),
        (lambda p, row: p["b"][row["x"]], "not always whole"),
        (lambda p, row: p["b"][p["b"] > row["x"]].sum(), "picks entries by a condition"),
        (lambda p, row: p["b"][: row["code"]].sum(), "slices by a value"),
        (with_while, "loop of unknown length"),
        (lambda p: p["a"], r"arguments must be \(p, row\)"),
        (lambda p, row: p["b"] * row["x"], r"one number for one observation, but it returned shape \(2,\)"),
        (lambda p, row: None, "returned nothing"),
        (lambda p, row: -(p["a"] ** 2), "reads no data"),
        (lambda p, row: p["A"] * row["x"], "no parameter 'A' in params. Did you mean 'a'"),
        (lambda p, row: p["a"] * row["cod"], "no column 'cod'. Did you mean 'code'"),
        (lambda p, row: p["a"] * row.x, r"Write row\['x'\]"),
        (lambda p, row: p["a"] * row["g"], "A column of labels can be compared"),
        (lambda p, row: p["b"][row["g"]], r'index an array by row\["g"\].code'),
        (lambda p, row: p["a"] if row["g"] else 0.0, "neither true nor false"),
        (lambda p, row: p["a"] * (row["g"] == "high"), "'high' is not one of the levels 'hi' and 'lo'"),
        (lambda p, row: p["b"] @ row[["x", "g"]], "Only columns of numbers"),
        (lambda p, row: p["a"] * row.present, "Pass group="),
        (lambda p, row: p["a"] * row["x"] * ROUNDED, "constant 0.1, which was rounded to float32"),
        (lambda p, row: jnp.float32(p["a"]) * row["x"], "converts a value to float32"),
        (lambda p, row: p["a"] * row["far"], "far is infinite or undefined in data row 4 "),
        (lambda p, row: p["b"][row["code"]], "past the end of an array in data row 7 .*index 2.*subtract 1"),
        (lambda p, row: p["b"][2] * row["x"], "past the end of an array|out of bounds"),
        (lambda p, row: undefined * row["x"], "NameError: name 'undefined'"),  # noqa: F821
    ],
)
def test_mistakes_in_the_function(loglik, message):
    with pytest.raises(ms.MisspecError, match=message):
        ms.fit(ms.Likelihood(loglik, {"a": 1.0, "b": np.zeros(2)}), DATA)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ([1.0], "params must map each name"),
        ({}, "params must map each name"),
        ({"a": "one"}, "'a' must be a number"),
        ({"a": ms.positive}, "'a' must be a number"),
        ({"a": np.nan}, "must be finite"),
        ({"a": []}, "empty array"),
        ({"a": ms.positive(0)}, "strictly inside its bounds"),
        ({"a": ms.between(0, 1, start=1)}, "strictly inside its bounds"),
        ({"a": ms.between(0, np.inf)}, "must be finite"),
        ({"a": ms.between(1, 0)}, "must be below its upper bound"),
        ({"a": [0.0], "a[0]": 0.0}, r"Two parameters would be named a\[0\]"),
        ({"a": np.zeros(1001)}, "limit is 1,000"),
    ],
)
def test_mistakes_in_the_parameters(params, message):
    with pytest.raises(ms.MisspecError, match=message):
        ms.Likelihood(with_if, params)


def square(value):
    return -(value**2)


@pytest.mark.parametrize(
    ("loglik", "error", "message"),
    [
        (lambda p, row: square(row["x"] - p["a"] - p["c"]), ms.IdentificationError, "flat in a and c"),
        (lambda p, row: square(row["x"] - p["a"] * p["c"]), ms.IdentificationError, "flat in a and c"),
        (lambda p, row: square(row["x"] - p["a"]), ms.IdentificationError, "flat in c,"),
        (
            lambda p, row: jax.nn.log_sigmoid(jnp.sign(row["x"]) * (p["a"] * row["x"] + p["c"])),
            ms.SeparationError,
            "a rises",
        ),
        (
            lambda p, row: jnp.log(p["a"] * row["x"]) + square(p["c"]),
            ms.EstimationError,
            "log-likelihood is not finite in data rows 2, 5, ",
        ),
        (
            lambda p, row: jnp.where(row["x"] > 0, jnp.arccosh(1 + p["a"] * row["x"]), square(p["c"])),
            ms.EstimationError,
            "derivatives are not finite.*guard the argument",
        ),
        (
            lambda p, row: (row["x"] - p["a"]) ** 2 + p["c"] ** 2,
            ms.ConvergenceError,
            "not its negative",
        ),
        (
            lambda p, row: -jnp.abs(row["x"] - p["a"]) / p["c"] - jnp.log(p["c"]),
            ms.EstimationError,
            "smooth|flat in a",
        ),
    ],
)
def test_no_errors_without_a_regular_maximum(loglik, error, message):
    with pytest.raises(error, match=message):
        ms.fit(ms.Likelihood(loglik, {"a": 1.0, "c": 0.5}), DATA)


def test_options_of_formulas_are_refused():
    with pytest.raises(ms.SpecificationError, match="Only a formula takes family"):
        ms.fit(ms.Likelihood(with_if, {"a": 0.0}), DATA, family="poisson")


def test_padding_cannot_be_counted_by_mistake():
    model = ms.Likelihood(lambda p, rows: square(rows["x"] - p["a"]).sum(), {"a": 0.0}, group="id")
    with pytest.raises(ms.SpecificationError, match=r"from 1 to 3 usable rows.*row\.present"):
        ms.fit(model, DATA)
    with pytest.raises(ms.DataError, match=r"cluster must be the same in all its rows.*data row 2 "):
        ms.fit(model, DATA, cluster="g")


@pytest.mark.parametrize(
    ("simulate", "message"),
    [
        (None, "no simulator"),
        (lambda p, data, rng: data["x"], "must return a dict"),
        (lambda p, data, rng: {"x": rng.normal()}, r"'x' with shape \(\), but.*'x' of shape \(40,\)"),
        (lambda p, data, rng: {"y": data["x"]}, "returned 'y'"),
        (lambda p, data, rng: {"x": data["id"]}, "'id' is not one"),
        (lambda p, data, rng: {"g": np.full(40, "mid")}, "as its levels, 'hi' and 'lo'"),
        (lambda p, data, rng: {"x": rng.normal(scale=-1)}, "The simulator failed at line.*ValueError"),
    ],
)
def test_mistakes_in_the_simulator(simulate, message):
    model = ms.Likelihood(lambda p, row: square(row["x"] - p["a"] * (row["g"] == "hi")), {"a": 0.0}, simulate)
    with pytest.raises(ms.MisspecError, match=message):
        simulated(ms.fit(model, DATA).estimate, np.random.default_rng(0), 2)
