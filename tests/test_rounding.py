"""Values that rounding has left a hair from a whole number or from a limit."""

import numpy as np
import pandas as pd
import pytest
from conftest import HERE, public_data

import misspec as ms


def case(name):
    return pd.read_csv(next((HERE / "cases").glob(f"{name}_*.csv")))


@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_a_share_times_its_trials_is_a_count(precision):
    fit = ms.fit("I(p * m) ~ x", case("r45").astype({"p": precision}), "binomial", trials="m")
    assert fit.params["x"] == pytest.approx(0.3345172, rel=1e-5)  # R glm


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("family", ["poisson", "negbin", "zip", "hurdle_poisson", "binomial"])
def test_counts_trials_and_repeats_are_whole_up_to_rounding(family, is_streamed, tmp_path):
    rng = np.random.default_rng(0)
    exact = pd.DataFrame({"y": rng.negative_binomial(1, 0.3, 200), "n": 49, "r": rng.integers(4, size=200)})
    rough = exact + 1000.1 - 1000 - 0.1
    assert (rough != exact).any().all()
    fits = []
    for name, table in (("exact", exact), ("rough", rough)):
        table = table.assign(x=np.linspace(0, 1, 200))
        table.to_parquet(path := tmp_path / f"{name}.parquet")
        options = {"trials": "n"} if family == "binomial" else {}
        fits.append(ms.fit("y ~ x", [path] if is_streamed else table, family, freq_weights="r", **options))
    assert fits[1].to_dict() == fits[0].to_dict()


def test_a_fraction_among_nearly_whole_counts_is_found_in_a_stream(tmp_path):
    y = np.arange(300_000) % 7 + 1e-13
    y[123_457] = 2.5
    pd.DataFrame({"y": y}).to_parquet(tmp_path / "a.parquet")
    assert "quasi-likelihood" in str(ms.fit("y ~ 1", tmp_path, "poisson"))


def test_a_censored_fit_counts_its_rows():
    affairs = public_data("AER", "Affairs").eval("y = affairs * (affairs < 4) + 4 * (affairs >= 4)")
    fit = ms.fit("y ~ age + rating", affairs, "tobit", left=0, right=4)
    assert "Censored rows: 451 on the left and 80 on the right, of 601." in fit.notes
    lung = ms.fit("time ~ age", public_data("survival", "cancer"), "weibull", event="status == 2")
    assert "Censored rows: 63 on the right, of 228." in lung.notes
    assert "Censored rows: none, of 601." in ms.fit("rating ~ age", affairs, "tobit").notes


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("recorded", "limit"),
    [
        ([np.log(2)], 0.69),
        ([1.1], 0.0),
        ([float(np.float32(1.1))], 1.1),
        ([0.3, 0.1 + 0.2], 0.3),
        ([0.693, 0.6931], 0.693),
        ([1.0] + [1.001] * 30, 1.0),
        (np.linspace(1, 1.001, 40), 1.0),
        (0.5 + 1e-9 * np.arange(1, 50), 0.5),
    ],
)
def test_values_that_crowd_a_limit_without_meeting_it(recorded, limit, sign):
    rng = np.random.default_rng(1)
    x = rng.normal(size=200)
    y = np.maximum(1.2 + x + rng.normal(size=200), rng.choice(recorded, 200))
    side = "left" if sign > 0 else "right"
    with pytest.raises(ms.DataError, match=f"do not meet the limit {side}"):
        ms.fit("y ~ x", {"x": x, "y": sign * y}, "tobit", **{side: sign * limit})


@pytest.mark.parametrize(
    ("package", "item", "response"),
    [
        ("AER", "PSID1976", "hours"),
        ("AER", "NMES1988", "visits"),
        ("AER", "CreditCard", "expenditure"),
        ("wooldridge", "charity", "gift"),
        ("wooldridge", "fringe", "pension"),
        ("Ecdat", "MedExp", "med"),
        ("Ecdat", "PatentsHGH", "sumpat"),
    ],
)
def test_real_amounts_near_zero_are_no_heap(package, item, response):
    data = public_data(package, item)
    note = f"Censored rows: {(data[response] == 0).sum():,} on the left, of {len(data):,}."
    assert note in ms.fit(f"{response} ~ 1", data, "tobit").notes


def test_a_limit_in_single_precision():
    single = case("r34").astype({"y": "float32"})
    assert ms.fit("y ~ x", single, "tobit", left=single.y.min()).params["x"] == pytest.approx(0.5795692, 1e-4)
