"""`repair`: its steps, when it stops, what it keeps, and the rows that it holds out."""

import shlex

import numpy as np
import pandas as pd
import pytest
from command_line import misspec

import misspec as ms

FORMULA = "y ~ x + z"


def counts(n=400, curve=0.3, size=3, seed=0):
    """Simulated counts with two faults: overdispersion and a square."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.standard_normal(n), "z": rng.standard_normal(n), "id": np.arange(n) // 4})
    mean = np.exp(1 + 0.3 * data.z - curve * data.x**2)
    return data.assign(y=rng.poisson(rng.gamma(size, mean / size)))


@pytest.fixture(scope="module")
def start():
    return ms.fit(FORMULA, counts(), "poisson")


@pytest.fixture(scope="module")
def repaired(start):
    return ms.repair(start)


def test_both_faults_are_mended(start, repaired):
    assert repaired.passes
    assert repaired.fit.model == "negbin: y ~ x + z + I(x**2)"
    assert repaired.steps.gain.sum() == pytest.approx(start.bic - repaired.fit.bic)
    assert repaired.steps.pvalue.tolist() == [check.pvalue for check in repaired.checks]
    assert "errors and p-values ignore" in repaired.fit.notes[0] + repr(repaired)
    assert repaired.to_dict()["steps"]["2"]["call"] in repr(repaired)


def test_movement_is_that_of_the_average_effects(start, repaired):
    before, after = ms.marginal_effects(start), ms.marginal_effects(repaired.fit)
    assert repaired.effects.iloc[-1].tolist() == pytest.approx(after.params.tolist())
    moved = ((after.params - before.params).abs() / before.se).max()
    assert repaired.steps.movement.tolist()[::2] == pytest.approx([0, moved])


def test_a_right_model_is_left_as_it_is():
    fit = ms.fit(FORMULA, counts(curve=0, size=1e9), "poisson")
    result = ms.repair(fit)
    assert (result.fit is fit, len(result.steps), result.passes) == (True, 1, True)


def test_it_says_why_it_stopped_short(start):
    assert "still rejected" in ms.repair(start, max_steps=1).verdict
    flat = counts().assign(y=np.random.default_rng(1).normal(np.tile([-1, 1], 200), 0.3))
    assert "fits better" in ms.repair(ms.fit(FORMULA, flat, "gaussian")).stopped


def test_a_power_law_becomes_a_lognormal_in_any_units():
    rng = np.random.default_rng(0)
    x = rng.lognormal(size=200)
    y = rng.lognormal(0.7 * np.log(x), 0.4)
    fits = [ms.fit("y ~ x", {"x": x * unit, "y": y / unit}, "gaussian") for unit in (1, 1e5)]
    found = [ms.repair(fit, max_steps=1) for fit in fits]
    assert [each.fit.model for each in found] == ["lognormal: y ~ log(x)"] * 2
    assert found[0].steps.gain[1] == pytest.approx(found[1].steps.gain[1])


def test_holdout_splits_the_fitted_clusters():
    data = counts(1200)
    data.loc[5, "x"] = np.nan
    fit = ms.fit(FORMULA, data, "poisson", cluster="id", subset="id < 280")
    result = ms.repair(fit, holdout=0.25, max_steps=1)
    assert "calls fit both shares" in result.notes[0]
    held = data[result.fit.call.keywords["subset"]]
    assert (held.id.nunique(), held.id.max() < 280) == (70, True)
    assert result.fit.nobs == data.id.isin(held.id)[data.x.notna()].sum()
    # Nothing in the rows held out can reach the search.
    spoilt = data.assign(y=data.y.where(~data.id.isin(held.id), data.y + 50 * (data.z > 1)))
    fit = ms.fit(FORMULA, spoilt, "poisson", cluster="id", subset="id < 280")
    pd.testing.assert_frame_equal(ms.repair(fit, holdout=0.25, max_steps=1).steps, result.steps)


def test_a_series_holds_out_its_end():
    result = ms.repair(ms.fit(FORMULA, counts(), "poisson", cov=ms.HAC(1)), holdout=0.5, max_steps=1)
    assert np.flatnonzero(result.fit.call.keywords["subset"]).tolist() == [*range(200, 400)]


def test_absorbed_effects_stay_absorbed():
    data = counts().assign(y=lambda d: d.id % 7 + d.x * d.z + np.random.default_rng(1).normal(size=400))
    result = ms.repair(ms.fit(FORMULA, data, "gaussian", absorb="id", cluster="id"), max_steps=1)
    assert result.fit.model == "gaussian: y ~ x + z + x:z, absorbing id"


@pytest.mark.parametrize(
    ("keywords", "options", "message"),
    [
        ({}, {"holdout": 1}, "between 0 and 1"),
        ({}, {"max_steps": 0}, "from 1 up"),
        ({"cluster": ["id", "y"]}, {"holdout": 0.5}, "Two-way"),
        ({"freq_weights": "id"}, {"holdout": 0.5}, "frequency weight"),
        ({}, {"holdout": 0.999}, "No rows|no rows|rows that are searched"),
    ],
)
def test_what_cannot_be_done_is_refused(keywords, options, message):
    with pytest.raises(ms.MisspecError, match=message):
        ms.repair(ms.fit(FORMULA, counts(), "poisson", **keywords), **options)


def test_the_command_prints_commands_that_run(tmp_path):
    counts().rename(columns={"x": "it's x"}).to_csv(path := tmp_path / "my data.csv", index=False)
    arguments = (path, "y ~ `it's x` + z", "-f", "poisson", "--cluster", "id", "--subset", "id > 2", "--json")
    printed = misspec("repair", *arguments, "--max-steps", 1).json
    call = printed["steps"]["1"]["call"]
    assert misspec("check", *arguments).json["suggestions"]["1"]["call"] == call
    again = misspec(*shlex.split(call)[1:], "--json", "--no-check").json
    assert (again["params"], again["se"]) == (printed["fit"]["params"], printed["fit"]["se"])


def test_what_was_seen_is_said_when_no_change_helps():
    rng = np.random.default_rng(0)
    x = rng.standard_normal(1500)
    flat = ms.fit("y ~ x", {"x": x, "y": x + rng.random(1500)}, "gaussian")
    result = ms.check(flat)
    assert result.cause is None
    assert "light tails" in result.verdict
    assert "light tails" in ms.repair(flat).verdict

    signs = pd.DataFrame(rng.choice([-1, 1], (800, 6)), columns=[*"abcdef"])
    flipped = (rng.logistic(size=800) < 2 * signs.sum(axis=1)) ^ (rng.random(800) < 0.04)
    result = ms.check(ms.fit("y ~ .", signs.assign(y=flipped), "logit"))
    assert result.cause is None
    assert "mislabelled outcomes" in result.verdict


def test_a_quasi_likelihood_with_a_right_mean_is_told_why_it_is_rejected():
    rng = np.random.default_rng(0)
    x = rng.standard_normal(400)
    shares = {"x": x, "y": rng.beta(20 / (1 + np.exp(-x)), 20 / (1 + np.exp(x)))}
    result = ms.repair(ms.fit("y ~ x", shares, "logit"))
    assert len(result.steps) == 1
    assert "rejected for its variance" in result.verdict


def test_rows_that_were_searched_cannot_be_held_out(repaired):
    with pytest.raises(ms.InferenceError, match="none is left to hold out"):
        ms.repair(repaired.fit, holdout=0.5)


def test_an_offset_keeps_its_meaning():
    rng = np.random.default_rng(0)
    x, base = rng.standard_normal(300), rng.uniform(0, 0.5, 300)
    data = {"x": x, "base": base, "y": base + rng.lognormal(x / 2, 0.6)}
    assert "lognormal" in str(ms.check(ms.fit("y ~ x", data, "gaussian")).suggestions.call.tolist())
    calls = ms.check(ms.fit("y ~ x", data, "gaussian", offset="base")).suggestions.call
    assert len(calls) > 0
    assert calls.str.contains('"gaussian"|"student_t"').all()


def test_an_amount_in_large_units_is_not_taken_for_a_share():
    rng = np.random.default_rng(0)
    x = rng.standard_normal(300)
    y = rng.gamma(np.exp(1 + x / 2))
    found = [ms.check(ms.fit("y ~ x", {"x": x, "y": y / unit}, "gaussian")).suggestions for unit in (1, 1e6)]
    pd.testing.assert_frame_equal(*found)


@pytest.mark.parametrize("term", ["x", "ns(x, df=3)", "poly(x, 2)", "bs(log(x), df=4)"])
def test_a_curve_with_several_turns_gets_a_spline_with_enough_knots(term):
    rng = np.random.default_rng(0)
    x = rng.uniform(10, 20, 200)
    data = {"x": x, "y": rng.poisson(np.exp(2 + np.sin(2 * x)))}
    found = ms.repair(ms.fit(f"y ~ {term}", data, "poisson"), max_steps=1)
    assert found.steps.change[1].startswith("ns(") and found.steps.change[1].endswith(f"in place of {term}")
    assert found.fit.bic <= ms.fit("y ~ ns(x, df=8)", data, "poisson").bic + 10
