"""A column means the same whatever its type, its index or the file that it came from."""

import pickle

import numpy as np
import pandas as pd
import pytest

import misspec as ms

RNG = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "x": RNG.normal(size=200),
        "y": RNG.gamma(2, size=200),
        "size": RNG.integers(10**9, 10**10, 200),
        "a": RNG.random(200) < 0.5,
        "b": RNG.random(200) < 0.7,
        "status": RNG.choice(["alive", "dead"], 200),
        "g": RNG.integers(20, size=200),
        "w": RNG.integers(1, 9, 200),
    }
)


def numbers(formula, data=DATA, family="gaussian", **options):
    fit = ms.fit(formula, data, family, **options)
    return np.concatenate([fit.params, fit.se])


@pytest.fixture(params=["table", "csv", "parquet", "folder"])
def source(request, tmp_path):
    if request.param == "csv":
        DATA.to_csv(path := tmp_path / "data.csv", index=False)
    elif request.param == "parquet":
        DATA.to_parquet(path := tmp_path / "data.parquet")
    elif request.param == "folder":
        DATA[:90].to_parquet((path := tmp_path) / "0.parquet")
        DATA[90:].to_parquet(path / "1.parquet")
    return DATA if request.param == "table" else path


@pytest.mark.parametrize(
    ("term", "values"),
    [
        ("I(size**3)", (1.0 * DATA["size"]) ** 3),
        ("np.square(size)", (1.0 * DATA["size"]) ** 2),
        ("a", 1 * DATA.a),
        ("I(a + b)", 1 * DATA.a + DATA.b),
        ("I((x > 0) + (g > 9))", 1 * (DATA.x > 0) + (DATA.g > 9)),
        ("I((a == True) | (x > 0))", DATA.a | (DATA.x > 0)),
        ("I(a & ~b)", DATA.a & ~DATA.b),
    ],
)
def test_integers_and_conditions_follow_ordinary_arithmetic(term, values, source):
    np.testing.assert_allclose(numbers(f"y ~ {term}", source), numbers("y ~ v", DATA.assign(v=values)))


def test_a_condition_can_mark_events_and_be_set_in_predictions(source):
    fit = ms.fit("y ~ a", source, "weibull", event="b")
    plain = ms.fit("y ~ a", DATA.astype({"a": float, "b": float}), "weibull", event="b")
    np.testing.assert_allclose(fit.predict({"a": True}), plain.predict({"a": 1}))


@pytest.mark.parametrize(
    ("event", "message"),
    [
        ("status != 'Alive'", "not one of the labels of status. Did you mean 'alive'"),
        ("status == 1", "not one of the labels of status"),
        ("g == '3'", "must not be in quotes"),
        ("status", "with the label that marks a failure"),
    ],
)
def test_a_comparison_that_no_row_could_meet_is_refused(event, message):
    with pytest.raises(ms.DataError, match=message):
        ms.fit("y ~ x", DATA, "weibull", event=event)


@pytest.mark.parametrize("term", ["scale(x)", "poly(x, 2)", "bs(x, df=5)"])
def test_transforms_count_repeated_rows(term, source):
    repeated = DATA.loc[DATA.index.repeat(DATA.w)]
    np.testing.assert_allclose(
        numbers(f"y ~ {term}", source, freq_weights="w"), numbers(f"y ~ {term}", repeated)
    )


def test_a_series_is_aligned_by_its_index_or_refused():
    some = DATA.sort_values("x")[:150]
    by_name = numbers("y ~ x", some, cluster="g", weights="w")
    np.testing.assert_allclose(numbers("y ~ x", some, cluster=DATA.g, weights=DATA.w), by_name)
    with pytest.raises(ms.SpecificationError, match="index does not match"):
        numbers("y ~ x", some, weights=some.w.reset_index(drop=True))
    with pytest.raises(ms.DataError, match="different indexes"):
        numbers("y ~ x", {"y": DATA.y, "x": DATA.x.sort_values()})


@pytest.mark.parametrize("term", ["I(x - min(x))", "I(x - sum(x)/len(x))", "I(x - x.iloc[0])"])
def test_a_term_that_reads_other_rows_is_not_applied_to_new_ones(term):
    with pytest.raises(ms.InferenceError, match="may depend on other rows"):
        ms.fit(f"y ~ {term}", DATA, "gaussian").predict(DATA[:3])


def test_two_models_of_the_same_rows_are_not_independent(source):
    both = ms.stack([ms.fit(formula, source, "gaussian") for formula in ("y ~ x", "y ~ x + w")])
    assert both.corr.loc["g1.x", "g2.x"] > 0.5


def test_results_can_be_stored_and_bad_arguments_are_explained():
    fit = ms.fit("y ~ x", DATA, "gaussian")
    boot = ms.bootstrap(fit, 40)
    assert pickle.loads(pickle.dumps(boot)).se.equals(boot.se)
    for call in (lambda: ms.stack(fit), lambda: ms.check(fit, rng=-1), lambda: ms.bootstrap(fit, rng="1")):
        with pytest.raises(ms.SpecificationError):
            call()


def test_the_hour_of_a_category_of_zoned_times_is_refused():
    times = pd.date_range("2020", periods=6, freq="7h", tz="Asia/Tokyo").repeat(3)
    with pytest.raises(ms.DataError, match="another time zone"):
        ms.fit("y ~ I(t.dt.hour)", {"t": pd.Categorical(times), "y": np.arange(18) % 5}, "gaussian")
