"""HAC: periods and gaps, blocks of time, and every procedure on a series. All data are simulated."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from command_line import misspec
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from statsmodels.othermod.betareg import BetaModel

import misspec as ms
from misspec.inference.covariance.persistence import Persistence
from misspec.inference.covariance.totals import covariance_of_totals

N = 120


def series(n=N, rho=0.7, seed=0):
    shocks = np.random.default_rng(seed).normal(size=(3, n + 50))
    x, z, y = lfilter([np.sqrt(1 - rho**2)], [1, -rho], shocks)[:, 50:]
    return pd.DataFrame({"t": np.arange(n), "x": x, "z": z, "y": y})


def with_gaps():
    data = series()
    data.loc[[2, 3, 17, 40, *range(60, 71), 118], "y"] = np.nan
    return data


def panel():
    """Three firms that share their shocks, with some rows missing, in no order."""
    firms = [(series() + series(seed=seed)).assign(t=range(N), firm=seed) for seed in (1, 2, 3)]
    data = pd.concat(firms).sample(frac=0.9, random_state=0).reset_index(drop=True)
    return data.assign(w=1 + data.index % 3)


def bartlett_errors(data, lags):
    """Of weighted least squares, from the weight of each pair of rows."""
    data = data.dropna()
    design, t = np.column_stack([np.ones(len(data)), data.x]), data.t.to_numpy()
    weighted = design.T * np.asarray(data.get("w", 1.0))
    pull = np.linalg.solve(weighted @ design, weighted)
    influence = pull * (data.y.to_numpy() - design @ pull @ data.y.to_numpy())
    kernel = np.maximum(1 - np.abs(t[:, None] - t) / (lags + 1), 0)
    return np.sqrt(np.diag(influence @ kernel @ influence.T))


def fit_to(data, cov, formula="y ~ x", **options):
    return ms.fit(formula, data, "gaussian", cov=cov, **options)


def in_files(data, folder):
    for start in range(0, len(data), 21):
        data.iloc[start : start + 21].to_parquet(folder / f"{start:03}.parquet")
    return folder


@pytest.mark.parametrize("lags", [0, 4, 30])
def test_lags_count_periods_so_dropped_rows_leave_gaps(lags, tmp_path):
    data = with_gaps()
    for source in data, in_files(data, tmp_path):
        assert_allclose(fit_to(source, ms.HAC(lags)).se[:2], bartlett_errors(data, lags))
    shuffled = data.dropna().sample(frac=1, random_state=0)
    assert_allclose(fit_to(shuffled, ms.HAC(lags, time="t")).se[:2], bartlett_errors(data, lags))


def test_a_file_with_gaps_has_its_reference_error():
    file = Path(__file__).parent / "cases" / "r37_hac_gaps.csv"
    assert_allclose(fit_to(file, ms.HAC(4)).se["x"], 0.1050823, rtol=1e-6)


@pytest.mark.parametrize("kind", ["weights", "freq_weights"])
def test_rows_that_share_a_period_are_summed(kind):
    fit = fit_to(panel(), ms.HAC(3, time="t"), **{kind: "w"})
    assert_allclose(fit.se[:2], bartlett_errors(panel(), 3))


QUARTERS = pd.period_range("1990Q1", periods=N, freq="Q")
MONTHS = pd.period_range("1990-01", periods=N, freq="M")
TIMES = {
    "every fifth year": 1400 + 5 * np.arange(N),
    "decimal months": np.round(1990 + np.arange(N) / 12, 2),
    "199001": MONTHS.strftime("%Y%m").astype(int),
    "19901": QUARTERS.strftime("%Y%q").astype(int),
    "19900131": pd.bdate_range("1990-01-01", periods=N).strftime("%Y%m%d").astype(int),
    "digits as text": np.arange(N).astype(str),
    "quarters": QUARTERS,
    "months": MONTHS,
    "weeks": pd.period_range("1990-01-01", periods=N, freq="W"),
    "years": pd.period_range("1890", periods=N, freq="Y"),
    "Q1 1990": QUARTERS.strftime("Q%q %Y"),
    "1990m01": MONTHS.strftime("%Ym%m"),
    "Jan 1990": MONTHS.strftime("%b %Y"),
    "1992-W53": pd.date_range("1992-01-06", periods=N, freq="7D").strftime("%G-W%V"),
    "durations": pd.to_timedelta(np.arange(N), unit="h"),
    "ordered labels": pd.Categorical.from_codes(range(N), [f"wave {i}" for i in range(N)], ordered=True),
    **{
        f"{step} in {zone}": pd.date_range("1990-01-01", periods=N, freq=step, tz=zone)
        for step in ("h", "D", "B", "W", "2W", "4W", "MS", "ME", "BME", "BMS", "QS", "YE")
        for zone in (None, "Europe/London", "Asia/Tokyo")
    },
}


@pytest.mark.parametrize("name", TIMES)
def test_times_of_any_kind_count_periods(name):
    data = with_gaps().assign(when=TIMES[name]).dropna().sample(frac=1, random_state=0)
    assert_allclose(fit_to(data, ms.HAC(4, time="when")).se[:2], bartlett_errors(data, 4))


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (MONTHS.strftime("01/%m/%Y"), "the day or the month first"),
        ([f"wave {i}" for i in range(N)], "order is unknown"),
        (np.arange(N) ** 2, "not evenly spaced"),
        (np.sqrt(np.arange(N)), "not evenly spaced"),
        ([*range(N - 1), None], "no time in data row 120"),
        ([2001] * N, "same time"),
        (np.arange(N) % 2, "only 2 periods"),
    ],
)
def test_unclear_times_are_refused(times, message):
    with pytest.raises(ms.MisspecError, match=message):
        fit_to(series().assign(when=times), ms.HAC(2, time="when"))


def test_a_subset_that_skips_most_rows_has_no_clear_lag():
    data = panel().sort_values("t")
    with pytest.raises(ms.InferenceError, match="several rows apart"):
        fit_to(data, ms.HAC(2), subset="firm == 1")
    for cov in ms.HAC(), ms.HAC(2, time="t"):
        assert_allclose(fit_to(data, cov, subset="firm == 1").se, fit_to(data[data.firm == 1], cov).se)


def test_a_series_too_long_to_mark_every_period_has_even_blocks():
    fit = fit_to(series(200_000, 0), "hac", "y ~ 1")
    assert fit.df == 511 and (fit.dfs == 511).all()
    assert_allclose(fit.with_cov(ms.HAC(2)).se, fit.se, rtol=0.1)
    assert (np.bincount(fit.covariance.timeline.codes(fit.sample.table, 100_000)) == 2).all()


def test_without_lags_only_the_order_matters():
    data = series()
    uneven = data.assign(t=data.t**2).sample(frac=1, random_state=0)
    for time in "t", uneven.t.sort_index(), uneven.t.to_numpy():
        assert_allclose(fit_to(uneven, ms.HAC(time=time)).conf_int(), fit_to(data, "hac").conf_int())


@pytest.mark.parametrize("cov", [ms.HAC(time="t"), ms.HAC(3, time="t")], ids=str)
def test_every_route_gives_a_panel_the_same_answers(cov, tmp_path):
    def answers(fit, smaller):
        tests = ms.wald(fit, "x = 0"), ms.score_test(fit, "x = 0"), ms.compare(fit, smaller), ms.check(fit)
        return [*fit.se, *fit.dfs, *(test.pvalue for test in tests)]

    data, folder = panel(), in_files(panel(), tmp_path)
    expected = answers(fit_to(data, cov), fit_to(data, cov, "y ~ 1"))
    streamed = fit_to(folder, "jackknife").with_cov(cov)
    assert_allclose(answers(streamed, fit_to(folder, "jackknife", "y ~ 1")), expected, rtol=1e-5)
    ordered = data.sort_values("t")
    found = answers(fit_to(ordered, cov), fit_to(ordered, cov, "y ~ 1"))
    assert_allclose(found[:-1], expected[:-1], rtol=1e-5)  # the random draws of check go by a row's position


@pytest.mark.parametrize("cov", [ms.HAC(), ms.HAC(3), ms.HAC(3, time="t")], ids=str)
def test_each_group_is_a_series_of_its_own(cov):
    groups = {"a": with_gaps(), "b": series(90, seed=1)}
    data = pd.concat([each.assign(g=name) for name, each in groups.items()]).sort_values("t", kind="stable")
    for stack in fit_to(data, cov, by="g"), fit_to(data, "jackknife", by="g").with_cov(cov):
        for name, each in groups.items():
            assert_allclose(stack[name].se, fit_to(each, cov).se, rtol=1e-6)


def test_the_groups_of_a_likelihood_are_consecutive_periods():
    data = series()
    model = ms.Likelihood(lambda p, row: -((row["y"] - p["mean"]) ** 2).sum() / 2, {"mean": 0.0}, group="t")
    twice = ms.fit(model, data.loc[data.index.repeat(2)], cov=ms.HAC(3))
    assert_allclose(twice.se, fit_to(data, ms.HAC(3), "y ~ 1").se[:1], rtol=1e-6)
    with pytest.raises(ms.SpecificationError, match="groups of t"):
        twice.with_cov(ms.HAC(time="t"))


@pytest.mark.parametrize(
    ("kind", "column"), [("hac-groupsum", "time"), ("hac-panel", "time"), ("hac-panel", "groups")]
)
def test_the_panel_covariances_of_statsmodels_are_kept(kind, column):
    data = panel().sort_values(["firm", "t"])
    ids = {column: (data.t if column == "time" else data.firm).to_numpy()}
    options = {"maxlags": 3, "use_correction": False, **ids}
    result = smf.ols("y ~ x", data).fit(cov_type=kind, cov_kwds=options)
    assert_allclose(ms.from_statsmodels(result).se[:2], result.bse)
    assert_allclose(ms.from_statsmodels(result, cov=ms.HAC(time="t")).se, fit_to(data, ms.HAC(time="t")).se)


def test_a_model_that_only_statsmodels_has_takes_periods_too():
    data = series().assign(share=lambda data: 1 / (1 + np.exp(data.y)))
    ordered, shuffled = (
        BetaModel.from_formula("share ~ x", rows).fit(disp=False)
        for rows in (data, data.sample(frac=1, random_state=0))
    )
    expected = ms.from_statsmodels(ordered, cov=ms.HAC(3)).se
    assert_allclose(ms.from_statsmodels(shuffled, cov=ms.HAC(3, time="t")).se, expected, rtol=1e-4)


def test_the_command_takes_the_time(tmp_path):
    panel().to_csv(file := tmp_path / "panel.csv", index=False)
    outcome = misspec("fit", file, "y ~ x", "-f", "gaussian", "--cov", "hac", "--lags", 3, "--time", "t")
    assert "HAC with 3 Bartlett lags of 120 periods" in outcome.words


def test_without_persistence_it_is_the_jackknife_of_consecutive_blocks():
    data = series(64, rho=-0.6).assign(block=np.arange(64) // 8)
    fit = ms.fit("y ~ 1", data.assign(y=data.y > 0), "logit", cov="hac")
    clustered = ms.fit("y ~ 1", data.assign(y=data.y > 0), "logit", cluster="block")
    assert fit.covariance.description == "HAC by the jackknife of 8 blocks of 8 rows"
    assert_allclose(fit.conf_int(), clustered.conf_int())


def test_the_correction_undoes_the_bias_of_blocks_in_an_autoregression():
    n, count, rho = 96, 8, 0.9
    covariance = rho ** np.abs(np.arange(n)[:, None] - np.arange(n))
    centred = np.kron(np.eye(count), np.ones(n // count)) - 1 / count
    expected = np.trace(centred @ covariance @ centred.T) * count / (count - 1)
    correction = Persistence(n, np.array([rho]), np.eye(1), np.eye(1)).correction(count)
    assert_allclose(expected * correction**2, covariance.sum())


def test_persistence_lowers_the_number_of_blocks():
    independent, persistent = (fit_to(series(1000, rho), "hac").df for rho in (0, 0.95))
    assert independent > 30 and persistent == 7


def test_errors_do_not_depend_on_how_the_terms_are_written():
    plain, mixed = (
        fit_to(series(), "hac", f"y ~ {terms}") for terms in ("x + z", "x + I(1000 * (z + x + 5))")
    )
    assert_allclose(mixed.se.iloc[2] * 1000, plain.se["z"], rtol=1e-6)


def test_totals_of_a_series_get_its_covariance():
    fit = fit_to(panel(), ms.HAC(3, time="t"), weights="w")
    estimate = fit.estimate

    def pulls(block):
        return estimate.inverse_hessian @ estimate.model.evaluate(estimate.theta[None], block, 1).scores[0]

    assert_allclose(covariance_of_totals(fit.sample, pulls, 50), fit.covariance.matrix)
    blocks = fit.with_cov(ms.HAC(time="t"))
    ratios = np.diag(covariance_of_totals(blocks.sample, pulls, 50)) / np.diag(blocks.covariance.matrix)
    assert ((ratios > 0.5) & (ratios < 1)).all()


def test_intervals_cover_under_persistence():
    """Newey and West's cover about 70% here."""
    intervals = [fit_to(series(100, 0.9, seed), "hac", "y ~ x + z").conf_int()[:3] for seed in range(100)]
    assert np.mean([each.lower * each.upper < 0 for each in intervals]) > 0.89


def test_the_bootstrap_does_not_vouch_for_too_few_lags():
    boot = ms.bootstrap(fit_to(series(300, 0.9), ms.HAC(4)), 200)
    assert "too few independent blocks" in boot.verdict and "too few independent blocks" in str(boot)
    assert "differ" in ms.bootstrap(fit_to(series(3000, 0.8), ms.HAC(1)), 200).verdict


def test_compared_fits_need_the_same_time():
    data = series().assign(year=np.arange(N) // 4)
    with pytest.raises(ms.InferenceError, match="different columns as their time"):
        ms.compare(fit_to(data, ms.HAC(time="t")), fit_to(data, ms.HAC(time="year"), "y ~ z"))


def test_another_hac_keeps_the_time():
    fit = fit_to(panel(), ms.HAC(time="t"))
    assert fit.covariance.lags is None and fit.with_cov(ms.HAC(3)).covariance.lags == 3
    assert_allclose(fit.with_cov(ms.HAC(3)).se, fit_to(panel(), ms.HAC(3, time="t")).se)
    assert "hac(3)" in str(ms.table([fit, fit.with_cov(ms.HAC(3))]))


def test_an_index_of_dates_can_be_the_time_and_must_otherwise_be_in_order():
    data = series().set_index(pd.period_range("1990Q1", periods=N, freq="Q", name="quarter"))
    shuffled, expected = data.sample(frac=1, random_state=0), fit_to(data, ms.HAC(3)).se
    for time in "quarter", shuffled.index:
        assert_allclose(fit_to(shuffled, ms.HAC(3, time=time)).se, expected)
    assert_allclose(fit_to(data[::-1], ms.HAC(3)).se, expected)
    with pytest.raises(ms.DataError, match="out of order"):
        fit_to(shuffled, "hac")
    stacked = pd.concat([data.assign(firm="a"), data.assign(firm="b")])
    assert_allclose(ms.fit("y ~ x", stacked, "gaussian", by="firm", cov=ms.HAC(3)).se, [*expected] * 2)
    panel = stacked.set_index("firm", append=True).swaplevel()
    with pytest.raises(ms.DataError, match=r"time=data.index.get_level_values\(1\)"):
        fit_to(panel, "hac")
    assert_allclose(fit_to(panel, ms.HAC(3, time=panel.index.get_level_values(1))).se, expected)


@pytest.mark.parametrize("lags", [None, 3])
def test_the_dummy_of_a_period_has_no_error(lags):
    fit = fit_to(panel().assign(crash=lambda d: d.t == 50), ms.HAC(lags, time="t"), "y ~ x + crash")
    assert fit.se.isna().tolist() == ["crash" in name for name in fit.names]


@pytest.mark.parametrize(("lags", "rtol"), [(None, 0.01), (3, 1e-9)])
def test_tic_allows_for_the_dependence_as_compare_does(lags, rtol):
    """With blocks, a comparison measures the persistence of both models together."""
    fit, smaller = (fit_to(series(), ms.HAC(lags), formula) for formula in ("y ~ x", "y ~ 1"))
    assert_allclose(sorted(ms.rank([fit, smaller]).table.tic), sorted([fit.tic, smaller.tic]), rtol)
    assert fit.tic > fit.with_cov("sandwich").tic + 3


def test_the_score_tests_of_check_allow_for_persistence_between_blocks():
    rng, n_rejected = np.random.default_rng(1), 0
    for _ in range(60):
        columns = lfilter([1], [1, -0.9], rng.normal(size=(4, 150)))[:, 50:]
        fit = ms.fit("y ~ a + b + c", dict(zip("yabc", columns, strict=True)), "gaussian", cov="hac")
        n_rejected += ms.check(fit).rejected
    assert n_rejected <= 3


def two_countries():
    """Their shocks are mostly opposed."""
    first, own = series(), series(seed=1)
    return pd.concat([first.assign(g="a"), own.assign(g="b", y=0.3 * own.y - first.y)], ignore_index=True)


def test_groups_that_share_periods_have_the_covariance_of_one_model_with_interactions():
    data = two_countries().drop(index=[3, 50, *range(N, N + 30)]).sample(frac=1, random_state=0)
    cov = ms.HAC(3, time="t")
    whole = ms.fit("y ~ 0 + g + g:x", data, "gaussian", cov=cov).vcov.iloc[[0, 2, 1, 3], [0, 2, 1, 3]]
    each = {g: ms.fit("y ~ x", data, "gaussian", subset=f"g == '{g}'", cov=cov) for g in "ab"}
    by_group = ms.fit("y ~ x", data, "gaussian", by="g", cov=ms.HAC(time="t"))
    for stack in by_group.with_cov(cov), ms.stack(each):
        names = ["a.Intercept", "a.x", "b.Intercept", "b.x"]
        assert_allclose(stack.vcov.loc[names, names], whole, rtol=1e-6)


def test_groups_are_joined_by_blocks_of_time_only_where_their_periods_overlap():
    data, cov = two_countries(), ms.HAC(time="t")
    stack = ms.fit("y ~ 1", data, "gaussian", by="g", cov=cov)
    assert stack.corr.loc["a.Intercept", "b.Intercept"] < -0.8
    assert_allclose(stack.se["a.Intercept"], ms.fit("y ~ 1", data[:N], "gaussian", cov=cov).se["Intercept"])
    assert "share periods" in " ".join(stack.notes)
    with pytest.raises(ms.InferenceError, match="share periods"):
        ms.bootstrap(stack)
    for g, are_joined in (np.arange(N) % 2, True), (np.arange(N) // 60, False):
        halves = ms.fit("y ~ 1", series().assign(g=g), "gaussian", by="g", cov=cov)
        assert (halves.corr.loc["0.Intercept", "1.Intercept"] != 0) == are_joined
