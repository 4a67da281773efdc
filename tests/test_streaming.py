"""Streamed data give the results of the same rows in memory, however they are divided. All are simulated."""

import functools
import itertools
import os
import pickle
import runpy
import shutil
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from command_line import misspec, refusal
from conftest import HERE
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import misspec as ms
from misspec.core import cluster_sizes
from misspec.core.resampling import resampled
from misspec.io import rows as row_selection
from misspec.io.parts import folder
from misspec.io.parts import joining as parts
from misspec.models.families import FAMILIES

N = 400
FORMULA = "y ~ x + scale(z) + g"
SAMPLINGS = {
    "rows": {},
    "weighted clusters": {"cluster": "site", "weights": "w"},
    "two-way clusters": {"cluster": ["month", "site"]},
    "repeats": {"freq_weights": "repeats"},
    "series": {"cov": "hac"},
}


@functools.cache
def visits(n=N):
    """Every site is in every part, z drifts, x has gaps, and the reference level of g comes last."""
    rng = np.random.default_rng(0)
    x, z, noise = rng.normal(size=(3, n))
    columns = {
        "y": rng.poisson(np.exp(0.3 + 0.4 * x + 0.4 * noise)),
        "x": np.where(np.arange(n) % 97 == 5, np.nan, x),
        "z": z + np.linspace(0, 3, n),
        "g": np.where(np.arange(n) >= 0.9 * n, "a", rng.choice(["b", "c"], n)),
        "site": rng.integers(40, size=n),
        "month": np.arange(n) * 25 // n,
        "w": rng.uniform(0.5, 2, n),
        "repeats": rng.integers(4, size=n),
    }
    return pd.DataFrame(columns)


def divided(data, cuts):
    return [data.iloc[start:stop] for start, stop in itertools.pairwise([0, *sorted(cuts), len(data)])]


def saved(pieces, place, kind="parquet"):
    place.mkdir(exist_ok=True, parents=True)
    for number, piece in enumerate(pieces):
        getattr(piece, f"to_{kind}")(place / f"part-{number}.{kind}", index=False)
    return place


def stored(pieces, place, kind):
    if kind != "dask":
        return saved(pieces, place, kind)
    import dask.dataframe

    with dask.config.set({"dataframe.convert-string": False}):  # which would take half of each pass
        return dask.dataframe.from_map(lambda i: pieces[i], range(len(pieces)), meta=pieces[0][:0])


@pytest.fixture
def files(tmp_path):
    return saved(divided(visits(), [150, 360]), tmp_path / "data")


def numbers(fit):
    return [*fit.params, *fit.se, *fit.pvalues, fit.loglik, fit.tic, fit.nobs, fit.n_clusters or 0]


def assert_same(actual, expected, name=""):
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12, equal_nan=False, err_msg=name)


def assert_same_fit(formula, streamed, in_memory, family="poisson", **options):
    actual, expected = (ms.fit(formula, data, family, **options) for data in (streamed, in_memory))
    assert actual.estimate.sample.is_streamed
    assert not expected.estimate.sample.is_streamed
    assert actual.names == expected.names
    assert_same(numbers(actual), numbers(expected))
    return actual, expected


def everything(data, sampling):
    """The result of each procedure that suits the sampling."""
    formulas = FORMULA, "y ~ x + g", "y ~ x + I(z**2)"
    fit, nested, rival = (ms.fit(formula, data, "poisson", **SAMPLINGS[sampling]) for formula in formulas)
    covariances = ["jackknife", "sandwich", "hessian"]
    covariances += ["opg"] * (sampling != "two-way clusters") + ["hc1", "hc2", "hc3"] * (not fit.n_clusters)
    tests = {
        "wald": ms.wald(fit, "x = 0.4, g[T.b] = g[T.c]"),
        "check": ms.check(fit),
        "gimt": ms.gimt(fit, "log_gaic"),
        "nested": ms.compare(fit, nested),
        "rival": ms.compare(fit, rival),
    }
    found = {"fit": numbers(fit), **{name: fit.with_cov(name).vcov for name in covariances}}
    if sampling in ("rows", "repeats"):
        found["bootstrap"] = ms.bootstrap(fit, 20, method="model").draws
    return found | {name: [test.statistic, test.pvalue] for name, test in tests.items()}


@functools.cache
def everything_in_memory(sampling):
    return everything(visits(), sampling)


@pytest.mark.parametrize("sampling", SAMPLINGS)
@settings(max_examples=3)
@given(
    cuts=st.lists(st.integers(0, N), min_size=1, max_size=3),
    kind=st.sampled_from(["parquet", "csv"]),
    task_rows=st.sampled_from([1, 150, N]),
)
def test_every_procedure_for_any_partitioning(sampling, cuts, kind, task_rows, tmp_path_factory):
    data = saved(divided(visits(), cuts), tmp_path_factory.mktemp("parts"), kind)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "FEWEST_TASK_ROWS", task_rows)
        found = everything(data, sampling)
    for name, expected in everything_in_memory(sampling).items():
        assert_same(found[name], expected, name)


@settings(max_examples=14)
@given(
    cuts=st.lists(st.integers(0, N), max_size=6),
    kind=st.sampled_from(["parquet", "csv", "dask"]),
    sampling=st.sampled_from(list(SAMPLINGS)),
    task_rows=st.integers(1, N),
    pool_rows=st.sampled_from([1, N]),
)
def test_a_fit_for_any_partitioning(cuts, kind, sampling, task_rows, pool_rows, tmp_path_factory):
    data = stored(divided(visits(), cuts), tmp_path_factory.mktemp("parts"), kind)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "FEWEST_TASK_ROWS", task_rows)
        patch.setattr(row_selection, "POOL_ROWS", pool_rows)
        actual, expected = assert_same_fit(FORMULA, data, visits(), **SAMPLINGS[sampling])
    assert actual.notes == expected.notes


def test_every_procedure_on_a_dask_table():
    found = everything(stored(divided(visits(), [0, 201]), None, "dask"), "rows")
    for name, expected in everything_in_memory("rows").items():
        assert_same(found[name], expected, name)


def test_a_sample_too_long_to_hold_for_simulation(tmp_path):
    data = visits(45_000)
    place = saved(divided(data, [7, 20_000, 33_000]), tmp_path)
    fits = assert_same_fit("y ~ x + g", place, data)
    for test in (ms.check, functools.partial(ms.gimt, test="log_gaic", n_simulations=19)):
        assert_same(*([result.statistic, result.pvalue] for result in map(test, fits)))
    assert_same(*(ms.bootstrap(fit, 20, method="model").draws for fit in fits))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family, tmp_path):
    simulate = runpy.run_path(str(HERE.parent / "studies" / "designs.py"))["simulate"]
    formula, columns, options = simulate(family, np.random.default_rng(7), 300)
    data = pd.DataFrame(columns).sort_values("y")  # so that no part has every outcome
    assert_same_fit(formula, saved(divided(data, [90]), tmp_path), data, **options)


def test_the_other_procedures(files):
    fits = assert_same_fit(FORMULA, files, visits())
    assert_same(*(ms.marginal_effects(fit).se for fit in fits))
    assert_same(*(fit.predict(visits().head(3)) for fit in fits))
    assert_same(*(ms.score_test(fit, "x = 0.4").statistic for fit in fits))
    for variance in ("lancaster_chesher", "model"):
        assert_same(*(ms.gimt(fit, variance=variance, n_simulations=0).statistic for fit in fits))
    assert_same(*(ms.fit("y ~ x + center(z)", data, "poisson", by="g").se for data in (files, visits())))


def test_streamed_fits_compare_with_those_stored_otherwise(files, tmp_path):
    elsewhere = saved(divided(visits(), [33]), tmp_path / "other", "csv")
    for formula, family in ("y ~ z + g", "poisson"), (FORMULA, "negbin"):
        expected, *others = (
            ms.compare(ms.fit(FORMULA, own, "poisson"), ms.fit(formula, other, family), common_rows=True)
            for own, other in [(visits(), visits()), (visits(), files), (files, elsewhere)]
        )
        for found in others:
            assert_same([found.statistic, found.pvalue], [expected.statistic, expected.pvalue])
    with pytest.raises(ms.InferenceError, match="different rows"):
        ms.compare(ms.fit(FORMULA, files, "poisson"), ms.fit("y ~ z", elsewhere, "poisson"))


def test_results_can_be_pickled(tmp_path):
    fit = ms.fit(FORMULA, saved(divided(visits(), [99]), tmp_path, "csv"), "poisson")
    comparison = ms.compare(fit, ms.fit("y ~ x", visits(), "poisson"))
    assert_same(pickle.loads(pickle.dumps(fit)).with_cov("hc3").se, fit.with_cov("hc3").se)
    assert str(pickle.loads(pickle.dumps(comparison))) == str(comparison)


def test_clusters_too_many_to_hold_take_several_passes():
    """Each site is in both parts, and has a Hessian of some 3,000 entries."""
    data = visits(6000).assign(site=np.arange(6000) % 3000)
    table = stored(divided(data, [3000]), None, "dask")
    fit, _ = assert_same_fit("y ~ z + g + C(repeats) + C(month) * I(z > 1)", table, data, cluster="site")
    assert len(fit.estimate.sample.by_whole_clusters(lambda block: len(fit.names) ** 2)) == 3


# The first pass


@pytest.mark.parametrize(
    "terms",
    [
        "center(x) * standardize(z)",
        "poly(z, 3) + scale(log(w), ddof=0)",
        "bs(z, df=5)",
        "ns(z, df=3) + cr(w, df=3, constraints='center')",
        "x + C(month)",
        "poly(center(z), 2):g",
        "C(center(z) > 0) + C(month // 9) + C(g, contr.sum)",
    ],
)
def test_transforms_learn_from_all_the_rows(terms, files, monkeypatch):
    monkeypatch.setattr(row_selection, "POOL_ROWS", 20)
    assert_same_fit(f"y ~ {terms}", files, visits())


@pytest.mark.parametrize(
    ("terms", "message"),
    [("I(z - z.mean())", "depends on other rows"), ("scale(z, center=z.min())", "settings as numbers")],
)
def test_a_transform_that_cannot_be_streamed_is_refused(terms, message, files):
    with pytest.raises(ms.SpecificationError, match=message):
        ms.fit(f"y ~ {terms}", files, "poisson")


@pytest.mark.parametrize("kind", ["parquet", "csv", "dask"])
def test_a_level_that_only_the_last_part_has(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(row_selection, "POOL_ROWS", 1)
    pieces = divided(visits(), [200, 360])
    assert set(pieces[-1].g) == {"a"} == set(visits().g) - set(visits().g[:360])
    fit, _ = assert_same_fit("y ~ g + C(month // 24)", stored(pieces, tmp_path, kind), visits())
    assert fit.names == ("Intercept", "g[T.b]", "g[T.c]", "C(month // 24)[T.1]")


def test_a_level_seen_only_in_dropped_rows_is_no_level(tmp_path):
    data = visits().assign(g=visits().g.where(visits().x.notna(), "ghost"))
    assert_same_fit(FORMULA, saved(divided(data, [100]), tmp_path), data)


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_parts_may_type_a_column_differently(kind, tmp_path):
    first, gaps, last = divided(visits(), [150, 200])
    pieces = [
        first.assign(z=first.z.round().astype(int), site=first.site.astype(str)),
        gaps.assign(g=None),
        last.assign(site=last.site.astype(str).replace("7", "A7"), month=last.month.where(last.site != 3)),
    ]
    whole = pd.concat(pieces).astype({"site": str})
    assert_same_fit("y ~ z + g", saved(pieces, tmp_path, kind), whole, cluster=["site", "month"])


def test_ordered_levels_keep_their_order(tmp_path):
    grades = pd.cut(visits().y, [-1, 0, 2, 99], labels=["none", "few", "many"])
    data = visits().assign(y=grades).sort_values("y")
    fit, _ = assert_same_fit("y ~ x", saved(divided(data, [50]), tmp_path), data, "ordered_logit")
    assert fit.names[-2:] == ("none|few", "few|many")


# Resampling


def weights_of(batch):
    blocks = batch.total(lambda block: [block.sorted_by_row()], 2**16)
    rows = np.concatenate([block.rows for block in blocks])
    return np.hstack([block.multiplier for block in blocks])[:, np.argsort(rows)]


@pytest.mark.parametrize("sampling", ["rows", "weighted clusters", "repeats", "series"])
def test_the_bootstrap_does_not_depend_on_the_partitioning(sampling, tmp_path):
    one_file, table = saved([visits()], tmp_path), stored(divided(visits(), [150, 360]), None, "dask")
    fits = [ms.fit("y ~ x + g", data, "poisson", **SAMPLINGS[sampling]) for data in (one_file, table)]
    whole, in_parts = (ms.bootstrap(fit, 20) for fit in fits)
    assert_same(in_parts.draws, whole.draws)
    assert "Poisson-weight" in in_parts.method
    assert "Poisson-weight" in str(whole)


@pytest.mark.parametrize("sampling", ["rows", "weighted clusters", "repeats", "series"])
def test_the_bootstrap_agrees_with_the_sandwich(sampling, tmp_path):
    fit = ms.fit("y ~ x", saved([visits()], tmp_path), "poisson", **{"cov": "sandwich"} | SAMPLINGS[sampling])
    np.testing.assert_allclose(ms.bootstrap(fit, 256).se, fit.se, rtol=0.15)


def test_a_resample_is_a_fit_with_poisson_weights(files):
    fit = ms.fit("y ~ z", files, "poisson")
    result = ms.bootstrap(fit, 20, rng=3)
    seed = np.random.SeedSequence(3).spawn(1)[0].spawn(1)[0]
    counts = weights_of(resampled(fit.estimate.sample, np.random.default_rng(seed), 20))
    refitted = ms.fit("y ~ z", visits(), "poisson", freq_weights=counts[7])
    assert (abs(result.draws.loc[7] - refitted.params) < 1e-4 * fit.se).all()
    tested = ms.gimt(fit, "log_gaic", variance="bootstrap", n_resamples=20, n_simulations=0)
    assert "Poisson weights" in str(tested)


def test_the_weights_are_independent_and_poisson(files):
    rng, sample = np.random.default_rng(0), ms.fit("y ~ z", files, "poisson").estimate.sample
    counts = weights_of(resampled(sample, rng, 500))
    masses = np.exp(-1) / special.factorial(np.arange(6))
    shares = np.bincount(counts.astype(int).ravel())[:6] / counts.size
    assert (abs(shares - masses) < 4 * np.sqrt(masses / counts.size)).all()
    for lines in (counts, counts.T):
        assert abs(np.corrcoef(lines) - np.eye(len(lines))).max() < 5.5 / np.sqrt(lines.shape[1])

    clustered = ms.fit("y ~ z", files, "poisson", cluster="site").estimate.sample
    by_site = pd.DataFrame(weights_of(resampled(clustered, rng, 5)).T).groupby(visits().site)
    assert (by_site.nunique() == 1).all(axis=None)


# Naming the data


def test_a_pattern_a_list_and_the_command(files):
    paths = sorted(files.iterdir())
    (files / "_SUCCESS").touch()
    (files / "README.md").write_text("Simulated visits.")
    for data in (files / "*.parquet", paths, str(files)):
        fit, _ = assert_same_fit(FORMULA, data, visits())
    assert "README.md, as not data" in " ".join(fit.notes)
    for data in ([files], [files / "part-*"], paths):
        assert_same(
            list(misspec("fit", *data, FORMULA, "--family=poisson", "--json").json["se"].values()), fit.se
        )


def test_files_are_in_the_order_of_their_numbers(tmp_path):
    assert_same_fit("y ~ z", saved(divided(visits(), range(30, 330, 30)), tmp_path), visits(), cov=ms.HAC(5))


def test_folders_named_for_a_value_give_a_column(tmp_path):
    for (g, half), piece in visits().groupby(["g", visits().month // 13]):
        saved([piece.drop(columns="g")], tmp_path / f"g={g}" / f"half={half}")
    assert_same_fit("y ~ g + half", tmp_path, visits().assign(half=visits().month // 13))


@pytest.mark.parametrize("name", ["large.parquet", "large.csv", "large.csv.gz"])
def test_one_large_file_is_streamed(name, tmp_path, monkeypatch):
    path = tmp_path / name
    visits().to_csv(path, index=False) if "csv" in name else visits().to_parquet(path, row_group_size=90)
    assert not ms.fit(FORMULA, path, "poisson").estimate.sample.is_streamed
    monkeypatch.setattr(folder, "MOST_CELLS_IN_MEMORY", 1000)
    monkeypatch.setattr(parts, "FEWEST_TASK_ROWS", 1)
    assert_same_fit(FORMULA, path, visits(), cluster="site")


def test_text_is_parsed_again_when_the_disk_is_full(tmp_path, monkeypatch):
    full = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: full)
    assert_same_fit(FORMULA, saved(divided(visits(), [99]), tmp_path, "csv"), visits())


def test_memory_does_not_grow_with_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(row_selection, "POOL_ROWS", 5000)
    visits(30_000).to_parquet(tmp_path / "rows")

    def peak(copies):
        (place := tmp_path / str(copies)).mkdir()
        for number in range(copies):
            os.link(tmp_path / "rows", place / f"{number}.parquet")
        tracemalloc.start()
        try:
            with ms.threads(1):
                assert ms.fit("y ~ z + g", place, "poisson", cluster="site").nobs == 30_000 * copies
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2) * 1.5 > peak(10)


def test_a_column_may_have_the_name_that_is_kept_for_groups(tmp_path):
    data = visits().rename(columns={"z": "(group)"})
    expected = ms.fit("y ~ z", visits(), "poisson", by="g")
    for each in (data, saved(divided(data, [99]), tmp_path)):
        assert_same(ms.fit("y ~ `(group)`", each, "poisson", by="g").params, expected.params)


def test_weights_given_as_an_array_do_not_hide_a_column_named_weights():
    data, weights = visits().rename(columns={"x": "weights"}), visits().w.to_numpy()
    fit = ms.fit("y ~ weights", data, "poisson", weights=weights)
    assert_same(numbers(fit), numbers(ms.fit("y ~ x", visits(), "poisson", weights="w")))


@pytest.mark.parametrize("n", [N, 21_000])
def test_effects_on_given_rows_take_the_kind_of_a_variable_from_the_fitted_rows(n, tmp_path):
    """In these rows z looks like a dummy. The larger stream is never held in memory."""
    streamed, in_memory = (
        ms.marginal_effects(ms.fit("y ~ z", data, "poisson"), data={"z": [0, 1]})
        for data in (saved([visits(n)], tmp_path, "parquet"), visits(n))
    )
    assert_same(streamed.params, in_memory.params)


# Bad data


@pytest.mark.parametrize("kind", ["parquet", "csv", "dask"])
def test_empty_parts_are_fine(kind, tmp_path):
    data = stored(divided(visits(), [0, 200, 200, N]), tmp_path, kind)
    assert_same_fit(FORMULA, data, visits())
    with pytest.raises(ms.DataError, match="no rows"):
        ms.fit(FORMULA, stored([visits()[:0]] * 2, tmp_path / "empty", kind), "poisson")


def test_a_part_whose_rows_are_all_dropped_is_fine(tmp_path):
    data = visits().assign(x=visits().x.where(visits().index >= 100))
    assert_same_fit(FORMULA, saved(divided(data, [100]), tmp_path, "csv"), data, cluster="site")


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[: len(b) // 2], lambda b: b[:4] + bytes(len(b) // 2) + b[len(b) // 2 + 4 :], lambda b: b""],
    ids=["cut short", "overwritten", "no bytes"],
)
@pytest.mark.parametrize("number", [0, 2])
def test_a_corrupt_file_is_named(damage, number, files):
    path = files / f"part-{number}.parquet"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ms.DataError, match=f"part-{number}.parquet"):
        ms.fit(FORMULA, files, "poisson")
    assert path.name in refusal("fit", files, FORMULA, "--family=poisson", status=3)


def test_one_line_of_text_is_an_empty_part_only_if_it_holds_the_names(tmp_path):
    path = saved(divided(visits(), [0]), tmp_path, "csv") / "part-0.csv"
    for text in ("", ";".join(visits())):
        path.write_text(text)
        assert ms.fit("y ~ z", tmp_path, "poisson").nobs == N
    path.write_text("Internal server error")
    with pytest.raises(ms.DataError, match=r"part-0\.csv differ"):
        ms.fit("y ~ z", tmp_path, "poisson")


def test_text_that_is_cut_short_is_named(tmp_path):
    path = saved(divided(visits(), [200]), tmp_path, "csv") / "part-1.csv"
    path.write_text(path.read_text()[:-30])
    with pytest.raises(ms.DataError, match=r"part-1\.csv"):
        ms.fit(FORMULA, tmp_path, "poisson")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda part: part.drop(columns="z"), r"part-1\.\w+ differ .* lacks 'z'"),
        (lambda part: part.rename(columns={"w": "W"}), r"part-1\.\w+ differ .* lacks 'w' and also has 'W'"),
        (lambda part: part.assign(z=part.g), r"'z' holds numbers in .*part-0.*labels in .*part-1"),
    ],
)
@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_a_file_whose_columns_differ_is_named(change, message, kind, tmp_path):
    first, second = divided(visits(), [200])
    with pytest.raises(ms.DataError, match=message):
        ms.fit("y ~ z", saved([first, change(second)], tmp_path, kind), "poisson")


def test_the_order_of_columns_does_not_matter(tmp_path):
    first, second = divided(visits(), [200])
    assert_same_fit(FORMULA, saved([first, second.iloc[:, ::-1]], tmp_path, "csv"), visits())


@pytest.mark.parametrize(("column", "value"), [("z", np.inf), ("y", -1), ("w", -1)])
def test_a_bad_value_is_placed_in_its_file(column, value, tmp_path, monkeypatch):
    monkeypatch.setattr(row_selection, "POOL_ROWS", 20)
    data = visits().copy()
    data.loc[250, column] = value
    with pytest.raises(ms.DataError, match=r"data row 251 .* row 51 of .*part-1\.parquet"):
        ms.fit("y ~ z", saved(divided(data, [200, 300]), tmp_path), "poisson", weights="w")


def test_a_partition_that_fails_is_named():
    import dask.dataframe

    broken = dask.dataframe.from_map(lambda i: visits()[: 100 // i], [1, 0], meta=visits()[:0])
    with pytest.raises(ms.DataError, match="partition 1"):
        ms.fit(FORMULA, broken, "poisson")


def test_files_that_change_after_the_fit_are_noticed(files):
    fit = ms.fit(FORMULA, files, "poisson")
    saved([visits()[:149]], files)
    with pytest.raises(ms.DataError, match=r"part-0\.parquet has changed"):
        ms.check(fit)
    (files / "part-0.parquet").unlink()
    with pytest.raises(ms.DataError, match=r"part-0\.parquet cannot be read"):
        ms.check(fit)
    assert "scale(z)" in str(fit)


def test_frequency_weights_whose_sum_overflows_are_refused(tmp_path):
    data = visits().assign(repeats=1e308)
    for each in (data, saved(divided(data, [99]), tmp_path)):
        with pytest.raises(ms.DataError, match="'repeats' add up to infinity"):
            ms.fit("y ~ z", each, "poisson", freq_weights="repeats")


def test_bad_names(files):
    with pytest.raises(ms.DataError, match="no data files"):
        ms.fit(FORMULA, files / "*.csv", "poisson")
    with pytest.raises(ms.DataError, match="count twice"):
        ms.fit(FORMULA, [files, files / "part-0.parquet"], "poisson")
    with pytest.raises(ms.SpecificationError, match="name of a column"):
        ms.fit(FORMULA, files, "poisson", weights=np.ones(N))


def test_too_many_clusters_are_refused(files, monkeypatch):
    monkeypatch.setattr(cluster_sizes, "MOST_CLUSTERS", 39)
    with pytest.raises(ms.LimitError, match="39 clusters"):
        ms.fit(FORMULA, files, "poisson", cluster="site")


def test_a_category_with_too_many_levels_is_refused(tmp_path):
    data = pd.DataFrame({"y": np.arange(100_001) % 3, "site": np.arange(100_001)})
    with pytest.raises(ms.LimitError, match="100,000 different values"):
        ms.fit("y ~ C(site)", saved([data], tmp_path), "poisson")
