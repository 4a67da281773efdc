"""Excel, Parquet, Stata, SPSS and SAS files."""

import datetime
import decimal
import io
import pickle
import sys

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from file_batches import batches
from pandas.testing import assert_frame_equal

from misspec.errors import DataError
from misspec.io.files import NoRows, open_file, typed

CLEAN = pd.DataFrame(
    {
        "y": [0.0, 1.0, 1.0, 0.0],
        "x": [1.234, np.nan, 1.23456789012345e-7, -2.5],
        "g": pd.Categorical(["b", "None", None, "a"]),
    }
)
WRITERS = {
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "dta": pyreadstat.write_dta,
    "sav": pyreadstat.write_sav,
    "xpt": pyreadstat.write_xport,
}


@pytest.fixture(params=WRITERS)
def path(request, tmp_path):
    path = tmp_path / f"data.{request.param}"
    WRITERS[request.param](CLEAN.astype({"g": object}), path)
    return path


def test_each_format_gives_the_clean_table(path):
    file = pickle.loads(pickle.dumps(open_file(path)))
    assert file.names == ("y", "x", "g")
    assert_frame_equal(
        pd.concat(map(pd.DataFrame, batches(file, file.names, rows=3)), ignore_index=True),
        CLEAN,
        rtol=1e-14,
        atol=0,
    )
    assert_frame_equal(file.read(["g", "x"])[0], CLEAN[["g", "x"]], rtol=1e-14, atol=0)
    assert file.read(["y"], ["y"])[0]["y"].dtype == np.int64


def test_each_format_is_recognised_on_standard_input(path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    assert_frame_equal(open_file("-").read(CLEAN)[0], CLEAN)


def test_a_truncated_file_is_named(path):
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(DataError, match=path.name):
        open_file(path).read(["y"])


@pytest.mark.parametrize(("name", "extra"), [("a.xlsx", "excel"), ("a.sas7bdat", "stats-files")])
def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch, name, extra):
    for module in "fastexcel", "pyreadstat":
        monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / name).touch()
    with pytest.raises(DataError, match=rf'pip install "misspec\[{extra}\]"'):
        open_file(tmp_path / name)


def workbook(tmp_path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(tmp_path / "book.xlsx")
    return open_file(tmp_path / "book.xlsx")


def test_the_table_is_found_on_a_later_sheet_below_a_title(tmp_path):
    day = datetime.date(2020, 1, 2)
    rows = [
        [],
        ["Trial"],
        [],
        [None, " x ", "id", "day"],
        [None, 1, "01", day],
        [],
        *[[None, "2.5", 1, day]] * 3,
    ]
    file = workbook(tmp_path, about=[["name", "meaning"], ["x", "dose"]], trial=rows)
    frame, notes = file.read(file.names, ["id", "day"])
    assert frame[:2].to_dict("list") == {"x": [1, 2.5], "id": ["01", "1"], "day": ["2020-01-02"] * 2}
    assert "'trial' was read" in notes[0]
    assert "in row 4" in notes[1]


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (["a", "high"], "row 1503, column 'x': 'high'"),
        (["a", "1,234"], "row 1503"),
        (["Total", 10**7], "row 1503"),
    ],
)
def test_text_after_many_numbers_is_refused_with_its_row(tmp_path, last, message):
    with pytest.raises(DataError, match=message):
        workbook(tmp_path, data=[[], ["g", "x"], *[["a", 0.5]] * 1500, last]).read(["x"])


@pytest.mark.parametrize("kind", ["dta", "sav"])
def test_value_labels(tmp_path, kind):
    frame = pd.DataFrame({"level": [3, 1, 2, 1], "age": [20, 90, 35, 90], "twice": [1, 2, 3, 3]})
    labels = {
        "level": {1: "low", 2: "mid", 3: "high", 4: "unused"},
        "age": {90: "90 or more"},
        "twice": {1: "same", 2: "same", 3: "other"},
    }
    WRITERS[kind](frame, tmp_path / f"a.{kind}", variable_value_labels=labels)
    file = open_file(tmp_path / f"a.{kind}")
    read, notes = file.read(file.names)
    assert read["level"].tolist() == ["high", "low", "mid", "low"]
    assert read["level"].cat.categories.tolist() == ["low", "mid", "high", "unused"]
    assert read["level"].cat.ordered
    assert read["age"].tolist() == [20, 90, 35, 90]
    assert read["twice"].cat.categories.tolist() == ["same (1)", "same (2)", "other"]
    assert "90 = '90 or more'" in notes[1]
    assert file.read(["age"], ["age"])[0]["age"].cat.categories.tolist() == ["20", "35", "90 or more"]


def test_declared_missing_codes(tmp_path):
    pyreadstat.write_sav(
        pd.DataFrame({"x": [1.5, -9, 98, 2]}),
        tmp_path / "a.sav",
        missing_ranges={"x": [-9, {"lo": 97, "hi": 99}]},
        variable_value_labels={"x": {-9: "refused"}},
    )
    pyreadstat.write_dta(
        pd.DataFrame({"x": [1.5, "a", "b", 2.0]}),
        tmp_path / "a.dta",
        missing_user_values={"x": ["a", "b"]},
        variable_value_labels={"x": {"a": "refused"}},
    )
    for name in "a.dta", "a.sav":
        frame, notes = open_file(tmp_path / name).read(["x"])
        np.testing.assert_array_equal(frame["x"], [1.5, np.nan, np.nan, 2])
    assert notes == ("In 'x', the file declares 97 to 99 and -9 missing.",)


@pytest.mark.parametrize("statistics", [True, False])
def test_parquet_is_read_from_any_row_group(tmp_path, monkeypatch, statistics):
    columns = {"s": [{"a": 1, "b": 2}] * 5, "x": np.arange(5.0), "n": np.arange(5), "id": [7, 7, 8, 8, None]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=2, write_statistics=statistics)
    file = open_file(tmp_path / "a.parquet")
    assert file.starts == (0, 2, 4, 5)
    with monkeypatch.context() as patch:
        if statistics:
            patch.setattr(typed.Parquet, "tables", None)  # the metadata decide
        assert all(each.is_enough for each in file.evidence(["x", "n", "id"], ["id"]).values())
    first, _ = map(pd.DataFrame, batches(file, ["x", "n", "id"], ["id"], rows=2, start=2))
    expected = pd.DataFrame({"x": [2.0, 3.0], "n": [2.0, 3.0], "id": pd.array([8, 8], "Int64")})
    assert_frame_equal(first, expected)


def test_a_file_with_no_rows_has_its_own_error(tmp_path):
    CLEAN[:0].to_parquet(tmp_path / "a.parquet")
    CLEAN[:0].to_csv(tmp_path / "a.csv")
    for path in tmp_path.iterdir():
        with pytest.raises(NoRows, match=path.name):
            open_file(path).read(["y"])


def test_a_stored_na_is_a_label(tmp_path):
    pd.DataFrame({"g": ["Europe", "NA", None]}).to_parquet(tmp_path / "a.parquet")
    assert open_file(tmp_path / "a.parquet").read(["g"])[0]["g"].isna().tolist() == [False, False, True]


def test_parquet_types(tmp_path, monkeypatch):
    monkeypatch.setattr(typed, "PARQUET_BATCH_ROWS", 2)
    columns = {
        "id": [2**60 + 1, 2**60, None],
        "flag": [True, None, False],
        "grade": pd.Categorical(["low", "low", "high"], ["low", "mid", "high"], ordered=True),
        "code": pd.Categorical(["2", "1", "2"]),
        "price": [decimal.Decimal("1.250"), None, decimal.Decimal("3.000")],
        "when": [datetime.datetime(2020, 1, 2), datetime.datetime(2020, 1, 2, 10, 30), None],
        "nothing": [None] * 3,
        "a.b": pa.array([0.5, 1, 2], pa.float32()),
        "nested": [[1], [2], [3]],
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=2)
    file = open_file(tmp_path / "a.parquet")
    frame = pd.concat(
        map(pd.DataFrame, batches(file, file.names[:-1], ["id", "when"], rows=2)), ignore_index=True
    )
    expected = columns | {
        "id": pd.array(columns["id"], "Int64"),
        "flag": pd.array([True, None, False], "boolean"),
        "price": [1.25, np.nan, 3],
        "when": pd.Categorical(["2020-01-02", "2020-01-02 10:30:00", None]),
        "nothing": [np.nan] * 3,
        "a.b": [0.5, 1, 2],
    }
    assert_frame_equal(frame, pd.DataFrame(expected).drop(columns="nested"))
    assert_frame_equal(file.read(file.names[:-1], ["id", "when"])[0], frame)
    for name, message in (
        ("id", "too many digits"),
        ("nested", "Save it as numbers or text"),
    ):
        with pytest.raises(DataError, match=message):
            file.read([name])
