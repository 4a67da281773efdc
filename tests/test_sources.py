"""The same rows give the same fit from every source, in any order and any split. All data are simulated."""

import decimal
import itertools
import os

import dask.dataframe
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
import statsmodels.formula.api as smf
from conftest import HERE
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import misspec as ms
from misspec.io.data import as_table

N = 120
RNG = np.random.default_rng(0)
BASE = pd.DataFrame({"x": RNG.normal(5, 2, N).round(3), "k": RNG.permutation(np.arange(N) % 3)})
BASE["cl"] = RNG.permutation(np.arange(N) % 20)
BASE["y"] = (0.5 * BASE.x + BASE.k + RNG.normal(size=20)[BASE.cl] + RNG.normal(size=N)).round(3)
BASE["b"] = (RNG.logistic(size=N) < BASE.x - 5) * 1
LONG = 1541815603606036480  # floats near this are 256 apart


def with_gap(values, row):
    return values.where(values.index != row)


MIXED = BASE.assign(
    x=with_gap(BASE.x, 3),
    k=with_gap(BASE.k * 4 + 2, 5),  # 2, 6 and 10, as floats
    region=with_gap(BASE.cl.mod(3).map({0: "EU", 1: "Oceania", 2: "AS"}), 7),
    share=(BASE.cl * 3).astype(str) + "%",
    day=with_gap(pd.Series(pd.Timestamp("2021-03-01") + pd.to_timedelta(RNG.integers(90, size=N), "D")), 9),
    wave=pd.to_datetime(RNG.choice(["2020-12-31", "2021-02-01"], N)),
    single=RNG.uniform(size=N).round(2).astype("float32"),
    flag=RNG.random(N) < 0.5,
    firm="F" + BASE.cl.astype(str),
)
FORMULA = "y ~ x + C(k) + region + share + day + C(wave) + I(single == 0.07) + single + flag"
MIXED.loc[20:29, "single"] = np.float32(0.07)

IN_MEMORY = {
    "pandas": lambda frame: frame,
    "objects": lambda frame: frame.astype({name: object for name in frame if frame[name].dtype != "float32"}),
    "nullable": lambda frame: frame.convert_dtypes(),
    "Arrow dtypes": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.from_pandas,
    "Arrow": pa.Table.from_pandas,
    "arrays": lambda frame: {name: frame[name].to_numpy() for name in frame},
    "lists": lambda frame: {name: list(frame[name].array) for name in frame},
}
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "dta": lambda frame, path: stored_as_text(frame).to_stata(path, write_index=False),
    "sav": lambda frame, path: pyreadstat.write_sav(in_doubles(stored_as_text(frame)), path),
    "xlsx": lambda frame, path: in_doubles(frame).to_excel(path, index=False),
}


def stored_as_text(frame):
    return frame.fillna({"region": ""}).reset_index(drop=True)


def in_doubles(frame):
    return frame.assign(single=frame.single.astype(str).astype(float))


def saved(pieces, place, kind="csv"):
    for number, piece in enumerate(pieces):
        WRITERS[kind](piece, place / f"{number}.{kind}")
    return place


def in_dask(pieces):
    return dask.dataframe.from_map(lambda i: pieces[i], range(len(pieces)), meta=pieces[0][:0])


def fit(formula, data, family="gaussian", **options):
    return ms.fit(formula, data, family, **options)


def assert_same(actual, expected, names=True):
    assert not names or actual.names == expected.names
    assert (actual.nobs, actual.n_clusters) == (expected.nobs, expected.n_clusters)
    np.testing.assert_allclose([*actual.params, *actual.se], [*expected.params, *expected.se], rtol=1e-7)


def column(values, as_labels=False):
    columns, notes = as_table({"v": values}).read(["v"], ["v"] * as_labels)
    return columns["v"], " ".join(notes)


@pytest.fixture(scope="module")
def expected():
    return fit(FORMULA, MIXED, cluster="firm")


@pytest.fixture(params=["frame", "file", "folder"])
def as_text(request, tmp_path):
    """A table with these cells as the text of column v, which a folder has in a file for each spelling."""

    def table(cells):
        frame = BASE.assign(v=np.resize(np.array(cells, object), N))
        if request.param == "frame":
            return frame
        if request.param == "file":
            return saved([frame], tmp_path) / "0.csv"
        return saved([piece for _, piece in frame.groupby(frame.index % len(cells) % 4)], tmp_path)

    return table


def test_the_mixed_table_means_what_it_says(expected):
    by_hand = in_doubles(MIXED).assign(share=BASE.cl * 3, day=(MIXED.day - pd.Timestamp(0)).dt.days)
    assert_same(fit(FORMULA, by_hand, cluster="cl"), expected)
    assert {"C(k)[T.6]", "C(k)[T.10]", "region[T.EU]", "C(wave)[T.2021-02-01]", "day"} < set(expected.names)
    assert "'day' holds dates, and was read as a trend in days since 1970-01-01." in expected.notes
    assert "'share' was read in percentage points, so that 12% is 12." in expected.notes


@pytest.mark.parametrize("source", [*IN_MEMORY, *WRITERS, "dask"])
@settings(max_examples=3)
@given(seed=st.integers(0, 99), cuts=st.lists(st.integers(1, N - 1), max_size=3, unique=True))
def test_any_source_order_and_split(source, seed, cuts, expected, tmp_path_factory):
    frame = MIXED.sample(frac=1, random_state=seed)
    pieces = [frame[start:stop] for start, stop in itertools.pairwise([0, *sorted(cuts), N])]
    if source in WRITERS:
        data = saved(pieces, tmp_path_factory.mktemp("parts"), source)
        data = data if cuts else data / f"0.{source}"
    else:
        data = in_dask(pieces) if source == "dask" else IN_MEMORY[source](frame)
    actual = fit(FORMULA, data, cluster="firm")
    assert_same(actual, expected)
    np.testing.assert_allclose(actual.predict(MIXED[20:24]), expected.predict(MIXED[20:24]), rtol=1e-7)


def test_a_folder_may_mix_formats(expected, tmp_path):
    for number, (kind, write) in enumerate(WRITERS.items()):
        write(MIXED.assign(flag=MIXED.flag * 1)[number::5], tmp_path / f"{number}.{kind}")
    assert_same(fit(FORMULA, tmp_path, cluster="firm"), expected)


# Ids

IDS = [None, *(LONG + int(code) for code in BASE.cl[1:])]
GAPPED_IDS = {
    "list": IDS,
    "list with NaN": [np.nan, *IDS[1:]],
    "objects": np.array(IDS, object),
    "nullable": pd.array(IDS, "Int64"),
    "unsigned": pd.array([None, *(2**63 + each for each in IDS[1:])], "UInt64"),
    "masked": np.ma.array([0, *IDS[1:]], mask=np.arange(N) == 0),
    "decimals": [None, *map(decimal.Decimal, IDS[1:])],
    "past 64 bits": [None, *(2**70 + each for each in IDS[1:])],
    "bytes": [None, *(each.to_bytes(8) for each in IDS[1:])],
    "nanoseconds": np.array(IDS, "datetime64[ns]"),
    "polars": pl.Series(IDS),
    "Arrow": pa.array(IDS),
    "Arrow dtype": pd.array(IDS, "int64[pyarrow]"),
}


@pytest.mark.parametrize("kind", GAPPED_IDS)
def test_long_ids_with_a_gap_stay_apart(kind):
    clustered = fit("y ~ x", BASE[1:], cluster="cl")
    table = {"y": BASE.y, "x": BASE.x, "id": GAPPED_IDS[kind]}
    assert_same(fit("y ~ x", table, cluster="id"), clustered)
    assert_same(fit("y ~ x", BASE, cluster=GAPPED_IDS[kind]), clustered)
    assert fit("y ~ C(id)", table).loglik == pytest.approx(fit("y ~ C(cl)", BASE[1:]).loglik)


@pytest.mark.parametrize("kind", ["csv", "parquet", "dask", "folder names"])
def test_long_ids_stay_apart_in_parts(kind, tmp_path):
    frame = BASE.assign(id=pd.array(IDS, "Int64"))
    if kind == "folder names":
        frame.to_parquet(tmp_path, partition_cols="id")
    pieces = [frame[:50], frame[50:]]
    data = in_dask(pieces) if kind == "dask" else saved(pieces * (kind in WRITERS), tmp_path, kind)
    assert_same(fit("y ~ x", data, cluster="id"), fit("y ~ x", BASE[1:], cluster="cl"))


def test_ids_that_floats_have_already_merged_are_refused():
    with pytest.raises(ms.DataError, match="'id' are floats with too many digits"):
        fit("y ~ x", BASE.assign(id=np.array(IDS, float)), cluster="id")


@pytest.mark.parametrize("kind", ["pandas", "polars", "parquet", "dta"])
def test_ids_that_single_precision_has_merged_are_refused(kind, tmp_path):
    frame = BASE.assign(id=(BASE.cl + 2**24).astype("float32"))
    data = IN_MEMORY[kind](frame) if kind in IN_MEMORY else tmp_path / f"d.{kind}"
    if kind in WRITERS:
        getattr(frame, "to_stata" if kind == "dta" else "to_parquet")(data)
    with pytest.raises(ms.DataError, match="'id' are float32 with too many digits"):
        fit("y ~ x", data, cluster="id")


@pytest.mark.parametrize("kind", ["csv", "xlsx"])
def test_long_ids_in_a_file_are_refused_if_they_were_floats(kind, tmp_path):
    ids = BASE.cl + 10**16
    with pytest.raises(ms.DataError, match="rounded to a float"):
        fit("y ~ x", saved([BASE.assign(id=ids * 1.0, single=0)], tmp_path, kind), cluster="id")
    as_text = saved([BASE.assign(id=ids.astype(str), single=0)], tmp_path, kind)
    assert_same(fit("y ~ x", as_text, cluster="id"), fit("y ~ x", BASE, cluster="cl"))


def test_whole_numbers_with_a_gap_are_still_numbers_beside_c():
    gapped = BASE.assign(cl=with_gap(BASE.cl, 0).astype("Int64"))
    assert_same(fit("y ~ cl + C(cl > 9)", gapped), fit("y ~ cl + C(cl > 9)", BASE[1:]))


# Categories


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("source", ["Arrow", "Arrow dtypes", "parquet", "folder", "dask"])
def test_a_declared_order_is_kept(source, ordered, tmp_path):
    fate = pd.Categorical(BASE.b.map({0: "survived", 1: "died"}), ["survived", "died"], ordered)
    dose = pd.Categorical.from_codes(BASE.k, ["low", "mid", "high", "N/A"], ordered)
    frame = BASE.assign(b=fate, dose=dose, site=BASE.cl.mod(2).astype("category")).sort_values("b")
    pieces = [frame[:30], frame[30:]] if source in ("folder", "dask") else [frame]
    folder = saved(pieces, tmp_path, "parquet")
    data = {
        "Arrow": lambda: pa.table(frame),
        "Arrow dtypes": lambda: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
        "parquet": lambda: folder / "0.parquet",
        "folder": lambda: folder,
        "dask": lambda: in_dask(pieces),
    }[source]()
    actual = fit("b ~ x + dose + site", data, "logit")
    assert actual.names == ("Intercept", "x", "dose[T.mid]", "dose[T.high]", "site[T.1]")
    assert_same(actual, fit("b ~ x + dose + site", frame, "logit"))
    assert actual.params["x"] > 0


def test_an_arrow_backed_category_from_parquet(tmp_path):
    frame = BASE.assign(g=BASE.k.map(dict(enumerate("abc"))))
    frame.astype({"g": "category"}).to_parquet(tmp_path / "d.parquet")
    assert_same(
        fit("y ~ g", pd.read_parquet(tmp_path / "d.parquet", dtype_backend="pyarrow")), fit("y ~ g", frame)
    )


@pytest.mark.parametrize("descending", [False, True])
def test_levels_listed_as_they_were_met_are_sorted(descending, tmp_path):
    frame = BASE.assign(r=BASE.b.map({1: "ill", 0: "well"})).sort_values("b", ascending=not descending)
    in_polars = pl.from_pandas(frame).with_columns(pl.col("r").cast(pl.Categorical))
    in_arrow = pa.table(frame.drop(columns="r")).append_column("r", pa.array(frame.r).dictionary_encode())
    in_polars.write_parquet(tmp_path / "polars.parquet")
    pq.write_table(in_arrow, tmp_path / "arrow.parquet", row_group_size=25)
    for data in in_polars, in_arrow, *tmp_path.iterdir():
        assert_same(fit("r ~ x", data, "logit"), fit("r ~ x", frame, "logit"))


def test_an_arrow_table_from_pandas_has_its_intervals_but_not_its_index():
    frame = BASE[["x", "y"]].assign(g=pd.cut(BASE.cl, [-1, 4, 12, 20])).sample(frac=1, random_state=0)
    assert_same(fit("y ~ .", pa.Table.from_pandas(frame)), fit("y ~ .", frame))


@pytest.mark.parametrize("spelling", ["2024-01-{:02}", "{} Jan 2024", "{}%", "({}%)"])
def test_a_category_of_many_dates_or_percentages_must_be_asked_for(spelling):
    frame = BASE.assign(v=(BASE.cl + 1).map(spelling.format).astype("category"))
    for data in frame, pl.from_pandas(frame):
        with pytest.raises(ms.DataError, match=r"20 dates or percentages.*C\(v\)"):
            fit("y ~ v", data)
        assert fit("y ~ C(v)", data).loglik == pytest.approx(fit("y ~ C(cl)", BASE).loglik)


def test_a_response_whose_order_folders_have_lost_needs_its_event(tmp_path):
    frame = BASE.assign(b=pd.Categorical.from_codes(BASE.b, ["normal", "low"]))
    frame.to_parquet(tmp_path, partition_cols="b")
    with pytest.raises(ms.DataError, match="success="):
        fit("b ~ x", tmp_path, "logit")
    assert_same(fit("b ~ x", tmp_path, "logit", success="low"), fit("b ~ x", frame, "logit"))
    assert fit("y ~ b", tmp_path).loglik == pytest.approx(fit("y ~ b", frame).loglik)


def test_a_polars_enum_keeps_its_order(tmp_path):
    levels = ["low", "mid", "high"]
    table = pl.from_pandas(BASE).with_columns(g=pl.Series(np.take(levels, BASE.k), dtype=pl.Enum(levels)))
    table.sort("g", descending=True).write_parquet(tmp_path / "d.parquet", row_group_size=25)
    for data in table, tmp_path / "d.parquet":
        assert fit("y ~ g", data).names[1:3] == ("g[T.mid]", "g[T.high]")


def test_numbers_stored_as_text_are_refused_or_are_levels(tmp_path):
    frame = BASE.assign(k=(BASE.k * 4 + 2).astype(str))
    for data in frame, saved([frame], tmp_path, "parquet") / "0.parquet":
        with pytest.raises(ms.DataError, match=r"numbers stored as text.*C\(k\)"):
            fit("y ~ k", data)
        assert fit("y ~ C(k)", data).names[1:3] == ("C(k)[T.6]", "C(k)[T.10]")


@pytest.mark.parametrize("levels", [["10%", "20%", "30%"], ["1", "2", "3"], ["True", "False", "Unsure"]])
def test_new_data_name_the_levels_of_a_fitted_category(levels):
    frame = BASE.assign(v=pd.Categorical.from_codes(BASE.k, levels))
    predicted = fit("y ~ v", frame).predict({"v": levels[1]})["estimate"]
    np.testing.assert_allclose(predicted, BASE.y[BASE.k == 1].mean())


def test_a_converted_fit_keeps_the_levels_that_statsmodels_found():
    frame = BASE.assign(k=BASE.k * 1.0, code=BASE.b.map({0: "2", 1: "10"}))
    result = smf.ols("y ~ x + C(k) + code", frame).fit()
    converted = ms.from_statsmodels(result)
    assert set(result.params.index) < set(converted.names)
    np.testing.assert_allclose(converted.predict(frame[:3])["estimate"], result.predict(frame[:3]))


def test_a_run_of_spaces_matters_only_in_stored_text(tmp_path):
    frame = BASE.assign(v=np.take(["New York", "New  York", "Rome"], BASE.k))
    assert fit("y ~ v", saved([frame], tmp_path)).names[1:-1] == ("v[T.Rome]",)
    assert fit("y ~ C(v)", frame).names[1:-1] == ("C(v)[T.New York]", "C(v)[T.Rome]")
    with pytest.raises(ms.DataError, match="another spelling"):
        fit("y ~ v", frame)


# Single precision


def test_a_single_precision_response_meets_its_limit(tmp_path):
    frame = pd.read_csv(HERE / "cases" / "r34_tobit_float_limit.csv").astype({"y": "float32"})
    frame.to_parquet(tmp_path / "d.parquet")
    frame.to_stata(tmp_path / "d.dta")
    for data in frame, pl.from_pandas(frame), *tmp_path.iterdir():
        assert fit("y ~ x", data, "tobit", left=1.1).params["x"] == pytest.approx(
            0.5795692, rel=1e-4
        )  # R AER


@given(
    st.sampled_from(["float16", "float32"]).flatmap(
        lambda kind: arrays(kind, st.tuples(st.integers(1, 9), st.just(2)))
    )
)
def test_a_narrow_float_is_its_shortest_decimal(values):
    np.testing.assert_array_equal(column(values)[0], values.astype(str).astype(float))


def test_single_precision_over_its_whole_range():
    bits = np.random.default_rng(0).integers(0, 0x7F800000, 40_000, dtype=np.int32)
    values = np.concatenate([bits.view("float32"), np.float32(2) ** np.arange(-149, 128, dtype="float32")])
    np.testing.assert_array_equal(column(values)[0], values.astype(str).astype(float))


# Dates and percentages


def test_a_date_is_a_trend_in_fits_and_predictions():
    path = HERE / "cases" / "r49_date_covariate.csv"
    for data in path, pd.read_csv(path), pd.read_csv(path, parse_dates=["day"]):
        dated = fit("y ~ x + day", data)
        assert dated.params["x"] == pytest.approx(0.5816513, rel=1e-5)  # R lm
    by_number = dated.predict({"x": 0, "day": 18630})
    for day in "2021-01-03", "3 Jan 2021", pd.Timestamp("2021-01-03"), np.datetime64("2021-01-03"):
        np.testing.assert_allclose(dated.predict({"x": [0], "day": [day]}), by_number)


MOMENT = pd.Timestamp("2020-01-25 18:00")


@pytest.mark.parametrize(
    "values",
    [
        *(
            ["2020-01-25 18:00"],
            ["2020-01-25T18:00:00.000Z"],
            ["2020-01-25 23:30:00+05:30"],
            ["2020/1/25 18:00"],
        ),
        *(["25/01/2020 18:00"], ["1/25/2020 6:00 PM"], ["25.1.2020 18:00:00"], ["25jan2020 18:00:00"]),
        *(["Jan 25, 2020, 6:00 pm"], ["Saturday, 25th January 2020 18:00"], [MOMENT.to_pydatetime()]),
        *(pd.Series([MOMENT]).dt.as_unit(unit) for unit in ("s", "ns")),
        np.array([MOMENT], "datetime64[h]"),
        pd.Series([MOMENT]).dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
        pl.Series([MOMENT.to_pydatetime()]),
    ],
    ids=lambda values: str(values[0]),
)
def test_spellings_of_one_moment(values):
    assert column(values)[0].tolist() == [18286.75]
    assert column(values, as_labels=True)[0].tolist() == ["2020-01-25 18:00:00"]


def test_durations_are_days(tmp_path):
    frame = BASE.assign(stay=pd.to_timedelta(6 * BASE.cl - 12, "h"))
    for data in frame, pl.from_pandas(frame), saved([frame], tmp_path) / "0.csv":
        assert_same(fit("y ~ stay", data), fit("y ~ stay", BASE.assign(stay=BASE.cl / 4 - 0.5)))
        assert fit("y ~ C(stay)", data).names[1:3] == ("C(stay)[T.-1 days 18:00:00]", "C(stay)[T.0 days]")


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["01/02/2024", "13/02/2024", "01/03/2024"], [19754, 19766, 19783]),
        (["01/02/2024", "01/13/2024", "01/03/2024"], [19724, 19735, 19725]),
        (["10%", "12.5 %", "0", "-3%"], [10, 12.5, 0, -3]),
        (["1,5%", "1,250%", "3%"], [1.5, 1.25, 3]),
        (["1.250", "1,5", "3"], None),
        (["1,250", "0,5", "3"], [1.25, 0.5, 3]),
    ],
)
def test_all_the_rows_settle_how_text_is_read(cells, numbers, as_text):
    if numbers is None:
        with pytest.raises(ms.DataError, match="use different marks"):
            fit("y ~ v", as_text(cells))
    else:
        assert_same(fit("y ~ v", as_text(cells)), fit("y ~ v", BASE.assign(v=np.resize(numbers, N))))


DAYS = pd.date_range("2020-01-05", periods=20, freq="97D")


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2024", "03/04/2024"], "could have the day or the month first.*YYYY-MM-DD"),
        (["13/02/2024", "02/13/2024"], "has the day first, but .* has the month first"),
        (["2024-02-28", "2024-02-29", "2024-02-30"], "'2024-02-30' is not a date"),
        (["12%", "0.12"], "has no percent sign"),
        ([f"({i}%)" for i in range(20)], "is not a plain number"),
        (["12%", "15%", "<1%"], "'<1%' is not a plain number"),
        (["Male", "female", "male"], "another spelling"),
        (list(DAYS.to_period("Q").astype(str)), "is a date or time"),
        *(
            (list(DAYS.strftime(spelling)), "is a date or time")
            for spelling in ("%d-%b-%y", "%m/%d/%y", "%Y-%m", "%b-%y", "%B %Y", "%Y-W%U", "%d %b", "%Y年%m月")
        ),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_unclear_text_never_becomes_dummies(cells, message, as_text):
    with pytest.raises(ms.DataError, match=message):
        fit("y ~ v", as_text(cells))


@pytest.mark.parametrize(
    ("term", "cells"),
    [
        ("C(v)", ["250.1", "250.10", "250.2"]),
        ("C(v)", ["007", "7", "A7"]),
        ("C(v)", ["10%", "20%", "30%"]),
        ("C(v)", ["01/02/2024", "02/01/2024", "03/01/2024"]),
        ("v", ["AS", "EU", "NA"]),
        ("v", ["1", "many", "none", "some"]),
        ("v", ["14 days", "21 days", "7 days"]),
        ("v", ["2020Q1", "2020Q2", "2020Q3"]),
    ],
)
def test_labels_that_could_be_taken_for_something_else(term, cells, as_text):
    actual = fit(f"y ~ {term}", as_text(cells))
    assert actual.names[1:-1] == tuple(f"{term}[T.{cell}]" for cell in cells[1:])
    assert_same(actual, fit("y ~ C(v)", BASE.assign(v=np.arange(N) % len(cells))), names=False)


def test_the_names_of_folders_are_read_like_cells(tmp_path):
    frame = BASE.assign(
        day=BASE.k.map(lambda k: f"2024-01-{2**k:02}"), code=BASE.b.map({0: "1.1", 1: "1.10"})
    )
    frame.to_parquet(tmp_path, partition_cols=["day", "code"])
    assert_same(fit("y ~ day + C(code)", tmp_path), fit("y ~ day + C(code)", frame))


# Folders


def test_a_folder_says_which_files_it_skipped(tmp_path):
    saved([BASE[:60], BASE[60:]], tmp_path)
    others = ["Thumbs.db", "desktop.ini", "~$0.xlsx", ".~lock.0.csv#", "_old.csv", "1.csv.bak", "clean.R"]
    for name in others:
        (tmp_path / name).write_bytes(b"\xd0\xcf\x11\xe0" + bytes(50))
    (tmp_path / "__MACOSX").mkdir()
    saved([BASE], tmp_path / "__MACOSX")
    actual = fit("y ~ x", tmp_path)
    assert_same(actual, fit("y ~ x", BASE))
    assert all(name in actual.notes[0] for name in [*others, "__MACOSX"])


@pytest.mark.parametrize(
    "name", ["0.parquet", "0.csv.gz", "0 (1).csv", "0 - Copy.csv", "0 2.csv", "0.csv.orig", "other.csv"]
)
def test_a_copy_in_a_folder_is_refused(name, tmp_path):
    saved([BASE], tmp_path)
    WRITERS["csv" if "csv" in name else "parquet"](BASE, tmp_path / name)
    with pytest.raises(ms.DataError, match="look like copies"):
        fit("y ~ x", tmp_path)
    assert fit("y ~ x", sorted(tmp_path.iterdir())).nobs == 2 * N


def test_a_table_of_licenses_is_data(tmp_path):
    BASE[:60].to_excel(tmp_path / "licenses_2020.xlsx", index=False)
    BASE[60:].to_excel(tmp_path / "permits_2020.xlsx", index=False)
    (tmp_path / "LICENSE.txt").write_text("Free to use")
    assert_same(fit("y ~ x", tmp_path), fit("y ~ x", BASE))


def test_a_file_rewritten_within_a_second_is_noticed(tmp_path):
    BASE.to_parquet(path := tmp_path / "d.parquet", compression=None)
    os.utime(path, ns=(10**18, 10**18))
    first = fit("y ~ x", [path])
    BASE.assign(x=BASE.x * 10).to_parquet(path, compression=None)
    os.utime(path, ns=(10**18 + 1000, 10**18 + 1000))
    with pytest.raises(ms.DataError, match="has changed"):
        first.predict()


@pytest.mark.parametrize("name", ["0.dta", "0.sav", "."])
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("k ~ x", {}),
        ("y ~ log(k)", {}),
        ("y ~ x", {"weights": "k"}),
        ("y ~ x", {"freq_weights": "k"}),
        ("b ~ x", {"family": "binomial", "trials": "k"}),
    ],
)
def test_value_labelled_codes_serve_as_numbers(formula, options, name, tmp_path):
    frame, labels = BASE.assign(k=2**BASE.k), {"k": {1: "seldom", 2: "at times", 4: "often"}}
    if name == "0.sav":
        pyreadstat.write_sav(frame, tmp_path / name, variable_value_labels=labels)
    else:
        frame.to_stata(tmp_path / "0.dta", value_labels=labels)
    actual = fit(formula, tmp_path / name, **options)
    assert_same(actual, fit(formula, frame, **options))
    assert "the codes are used" in " ".join(actual.notes)


def test_value_labels_must_agree_between_files(tmp_path):
    for number, names in enumerate(["abc", "acb"]):
        BASE.to_stata(tmp_path / f"{number}.dta", value_labels={"k": dict(enumerate(names))})
    with pytest.raises(ms.DataError, match=r"code 1 means 'b' in .*0\.dta, but 'c' in .*1\.dta"):
        fit("y ~ k", tmp_path)


# Odd columns


@pytest.mark.parametrize(
    "values",
    [[None, None], ["", "NA"], pd.Categorical([None, None]), pl.Series([None, None], dtype=pl.Categorical)],
)
def test_a_column_with_no_values_is_missing(values):
    assert pd.isna(column(values)[0]).tolist() == [True, True]


@pytest.mark.parametrize("values", [[{"a": 1}, {"a": 2}], pd.Series([None, [1, 2]]), ["a\udc80", "b"]])
def test_cells_that_are_neither_numbers_nor_labels_are_refused(values):
    with pytest.raises(ms.DataError, match="Column 'v' cannot be read"):
        column(values)
