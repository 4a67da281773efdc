"""Delimited text as people save it gives the clean file's result, or an error that says where."""

import gzip
import io
import pickle
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from file_batches import batches
from pandas.testing import assert_frame_equal

from misspec.errors import DataError
from misspec.io.files import delimited, layout, open_file

N = 24
CLEAN = pd.DataFrame(
    {
        "site": pd.Categorical(["Zürich", "Genève", "São Paulo"] * (N // 3)),
        "y": np.arange(N) % 2 * 1.0,
        "body mass": [np.nan if i == 4 else 20.25 + i / 2 for i in range(N)],
        "income": 950.0 + 37 * np.arange(N),
    }
)
TEXT = CLEAN.to_csv(index=False, float_format="%g", lineterminator="\n")
HEADER, BODY = TEXT.split("\n", 1)
GERMAN = TEXT.replace(",", ";").replace(".", ",")


@pytest.fixture(params=["row by row", "in blocks"])
def save(request, tmp_path, monkeypatch):
    """Save a file and open it, by each of the two parsers."""
    if request.param == "in blocks":
        monkeypatch.setattr(delimited, "BLOCK_BYTES", 200)
        monkeypatch.setattr(layout, "BATCH_ROWS", 10)
        monkeypatch.setattr(layout.Grid, "preview", lambda *_: (pa.array([], pa.string()), False))
    else:
        monkeypatch.setattr(delimited.Delimited, "_parse", lambda *_: None)

    def save(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return open_file(tmp_path / name)

    return save


def column(save, cells, as_labels=False, separator="\t", other="1"):
    """Read these cells as a column, whole and in batches."""
    text = "".join(f"{a}{separator}{b}\n" for a, b in [("other", "x"), *((other, cell) for cell in cells)])
    request = ["x"], ["x"] * as_labels
    frame, notes = save(text).read(*request)
    file = save(text)
    assert_frame_equal(
        pd.concat(map(pd.DataFrame, batches(file, *request, rows=3)), ignore_index=True), frame
    )
    return frame["x"], " ".join(notes)


FORMS = {
    "clean": TEXT,
    "semicolons and decimal commas": GERMAN,
    "thousands points": GERMAN.replace(";1", ";1.").replace(";1.;", ";1;"),
    "tabs": TEXT.replace(",", "\t"),
    "bars": TEXT.replace(",", "|"),
    "spaces": CLEAN.to_csv(index=False, sep=" ", na_rep="NA"),
    "sep line": "sep=;\n" + GERMAN,
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.replace(",", "\t").encode("utf-16"),
    "windows-1252": TEXT.encode("cp1252"),
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "mixed line ends": TEXT.replace("\n", "\r\n", 9).replace("\r\n", "\r", 3),
    "no last line end": TEXT.rstrip(),
    "title": "Trial, second wave\n\n" + TEXT,
    "padded title": "Trial,,,\nExported,2024,,\n,,,\n" + TEXT,
    "comments": "# made by a, b, c, d, e\n" + TEXT + "# end\n",
    "empty rows": TEXT.replace("\nG", "\n\n,,,\n   \nG") + ",,,\n\n",
    "last row empty": TEXT + ",,,\n",
    "ruled line": f"{HEADER}\n---,---,---,---\n{BODY}",
    "footer": TEXT + "\nSource: our survey\n",
    "padded footer": TEXT + "Source: our survey,,,\n",
    "spaces around": TEXT.replace(",", " , ").replace("\n", " \n"),
    "quotes after spaces": TEXT.replace(",", '", "').replace("\n", '"\n"').join('""')[:-2],
    "no-break spaces": TEXT.replace(" ", "\xa0"),
    "decomposed accent": TEXT.replace("ü", "u\u0308", 1),
    "trailing separators": TEXT.replace("\n", ",\n"),
    "trailing separators below the header": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "trailing separator in the header": f"{HEADER},\n{BODY}",
    "index column": CLEAN.to_csv(),
    "R row names": '"site" "y" "body mass" "income"\n' + CLEAN.to_csv(sep=" ", header=False, na_rep="NA"),
    "units": f"{HEADER}\nname,0/1,kg,EUR\n{BODY}",
    "one unit": f"{HEADER}\n,,(kg),\n{BODY}",
    "group headings": "Where,Measures,,\n" + TEXT,
    "totals": TEXT + "Yhteensä,12,601.75,33012\n",
    "totals with no label": TEXT + ",12,,33012\n",
    "means above a footnote": TEXT + ",0.5,26.16,1375.5\nSource: our survey\n",
    "summaries with decimal commas": GERMAN + ";;;\nMW;0,5;26,2;1375,5\nn;24;23;24\n",
    "dot": TEXT.replace(",,", ",.,"),
    "NA": TEXT.replace(",,", ",NA,"),
}


@pytest.mark.parametrize("form", FORMS)
def test_saved_forms_give_the_clean_table(save, form):
    file = save(FORMS[form])
    assert file.names == tuple(CLEAN)
    assert_frame_equal(
        pd.concat(map(pd.DataFrame, batches(file, file.names, rows=7)), ignore_index=True), CLEAN
    )
    assert_frame_equal(file.read(file.names)[0], CLEAN)
    for name in "site", "body mass":
        assert_frame_equal(file.read([name])[0], CLEAN[[name]])


def test_notes_say_what_was_not_obvious(save):
    assert save("x,y\n1,2\n").read(["x"])[1] == ()
    assert save(TEXT).read(CLEAN)[1] == ("The text was decoded as utf-8.",)
    assert save(("Trial\n" + GERMAN.replace(";;", ";NA;")).encode("utf-16")).read(CLEAN)[1] == (
        "The text was decoded as utf-16.",
        "Columns are separated by semicolons.",
        "The column names are in line 2; what is above was skipped.",
        "Numbers were read with decimal commas.",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT + "\nSkew,0.1,0.2,0.3\n", "line 27 looks like a row of summaries"),
        (f"{HEADER}\n,,kg,\n{BODY}", "line 2 looks like units.*'kg'"),
        (TEXT + TEXT, "line 26 repeats the column names"),
        (TEXT + "Bern,1,2\n", "line 26 has 3 cells, but there are 4 columns"),
        (TEXT + "Bern,1,2,5,3\n", "line 26 has 5 cells"),
        (TEXT + 'Bern,1,2,"3\n' + BODY, "line 26 has a cell that does not end"),
        (TEXT + '",1,2,3\nBern,1,2,3\n",1,2,3\n', "line 26 has a cell that does not end"),
        ("1,2\n3,4\n", "line 1 holds numbers where the column names should be"),
        (HEADER, "has no data"),
        ("", "has no data"),
        (bytes(range(256)) * 9, "is not a CSV"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "binary",
)
@pytest.mark.parametrize("name", ["site", "y"])
def test_rows_that_are_not_data_stop_the_read_whichever_column_is_asked_for(save, text, message, name):
    with pytest.raises(DataError, match=f"data.csv.*{message}"):
        save(text).read([name])


def test_data_that_resemble_totals_are_read(save):
    assert len(column(save, [1, -1] * 6 + [1, 1])[0]) == 14
    assert len(save("surgery,y\n" + "Partial,1\nTotal,2\n" * 3).read(["y"])[0]) == 6


def test_a_problem_in_another_column_does_not_stop_the_read(save):
    file = save('y,bad,z,z,text\n1,oops,1,1,"two\nlines"\n2,"1,234",2,2,Yes\n3,4,3,3,yes\n4,x5,4,4,no\n')
    assert file.read(["y"])[0]["y"].tolist() == [1, 2, 3, 4]
    with pytest.raises(DataError, match="columns 3 and 4 are each named 'z'"):
        file.read(["z"])
    with pytest.raises(DataError, match=r"line 5, column 'text': 'yes'.*'Yes' \(line 4\)"):
        file.read(["text"])
    with pytest.raises(DataError, match="Did you mean 'text'"):
        file.read(["txt"])


@pytest.mark.parametrize(
    ("cells", "other", "expected"),
    [
        (["1,234", "5"], "0.5", [1234, 5]),
        (["1,234", "5"], "0,5", [1.234, 5]),
        (["1.234", "5"], "0,5", [1234, 5]),
        (["1.234", "5"], "0.5", [1.234, 5]),
        (["1,234", "0,5"], "1", [1.234, 0.5]),
        (["1,234", "2,345.5"], "1", [1234, 2345.5]),
        (["1.5", "2.125"], "0,5", [1.5, 2.125]),
        (["1 234,5", "\u22122", "+1e3"], "1", [1234.5, -2, 1000]),
        (["$1,200.50", "-$3"], "1", [1200.5, -3]),
        (["1", "", ".", " NA ", "#N/A", "-inf"], "1", [1, np.nan, np.nan, np.nan, np.nan, -np.inf]),
        (["1e300", "12345678901234567890"], "1", [1e300, 12345678901234567890.0]),
        (["", "NA"], "1", [np.nan, np.nan]),
    ],
)
def test_numbers(save, cells, other, expected):
    values, _ = column(save, cells, other=other)
    assert values.dtype == np.float64
    np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["5", "1,234"], "line 3.*'1,234' could have a decimal mark or a thousands mark"),
        (["1.5", "2.5", "3,5"], "line 4.*'3,5' and '1.5' .line 2. use different marks"),
        (["1.5", "2.5", "3,125"], "line 4.*use different marks"),
        (["1", "2", "3", "two"], "line 5.*'two' is not a plain number"),
        (["1", "2", "None"], "line 4.*'None' is not a plain number"),
        (["1", "2", "-"], "line 4.*'-' is not a plain number"),
        (["1.5", "2.5", *["<LOD"] * 5], "line 4.*not a plain number"),
        (["10%", "0.2"], "line 3.*has no percent sign"),
        ([f"{i} kg" for i in range(20)], "line 2.*not a plain number"),
        (["01/02/2024", "01/03/2024"], "line 2.*could have the day or the month first"),
        (["1/2/24", "13/2/24 10:30"], "line 2.*is a date or time"),
        ([f"R$ {i},50" for i in range(20)], "line 2.*not a plain number"),
        (["950", "1.200"], "line 3.*could have a decimal mark or a thousands mark"),
        (["$1", "€2"], "one currency"),
        (["Yes", "no", "yes"], "line 4.*another spelling of 'Yes'"),
        (["non-smoker", "non smoker"], "another spelling"),
        (["9007199254740993", "9007199254740992"], "too many digits"),
    ],
)
def test_unclear_cells_are_refused_with_their_line_and_column(save, cells, message):
    with pytest.raises(DataError, match=message) as error:
        column(save, cells)
    assert "column 'x'" in str(error.value)


def test_three_decimals_need_other_evidence_except_between_commas(save):
    assert column(save, ["1.234", "5"], separator=",")[0].tolist() == [1.234, 5]
    with pytest.raises(DataError, match="decimal mark or a thousands mark"):
        column(save, ["1.234", "5"], separator=";")
    with pytest.raises(DataError, match="decimal mark or a thousands mark"):
        column(save, ["1.234", "5"], separator=",", other='"1,2"')


@pytest.mark.parametrize(
    ("cells", "expected", "dtype"),
    [
        (["1", "2.0", "1.0", "1e+05"], [1, 2, 1, 100000], "int64"),
        (["01", "", "02"], [1, pd.NA, 2], "Int64"),
        (["0.5", "1"], [0.5, 1], "float64"),
        (["9007199254740993", "9007199254740992"], [9007199254740993, 9007199254740992], "int64"),
        *(
            (cells, cells, "category")
            for cells in (["01", "1"], ["1.1", "1.10"], ["1", "2", "3+"], ["9" * 25, "1"], ["AA", "Aa", "aa"])
        ),
    ],
)
def test_ids_and_levels_stay_distinct(save, cells, expected, dtype):
    values, _ = column(save, cells, as_labels=True)
    assert (values.tolist(), str(values.dtype)) == (expected, dtype)


@pytest.mark.parametrize("cells", [["Boston", "boston"], ["1.23457E+17", "2.34568E+17"]])
def test_damaged_ids_are_refused(save, cells):
    with pytest.raises(DataError, match="column 'x'"):
        column(save, cells, as_labels=True)


@pytest.mark.parametrize(
    ("cells", "other", "levels", "note"),
    [
        (["EU", "NA", "AS"], "1", ["AS", "EU", "NA"], "'NA' were read as labels"),
        (["Mild", "None", "N/A"], "1", ["Mild", "None"], "'None' were read as labels"),
        (["yes", "no", "NA"], "1", ["no", "yes"], "'NA' were read as missing"),
        (["drug", "sham", "NA"], "1", ["drug", "sham"], "'NA' were read as missing"),
        (["5 mg", "10 mg", "<5", "A", "A*", "A-"], "1", ["10 mg", "5 mg", "<5", "A", "A*", "A-"], ""),
        (["'; DROP TABLE t; --", "=1+1"], "1", ["'; DROP TABLE t; --", "=1+1"], ""),
    ],
)
def test_labels(save, cells, other, levels, note):
    values, notes = column(save, cells, other=other)
    assert values.cat.categories.tolist() == levels
    assert note in notes


def test_true_and_false_are_a_condition(save):
    assert column(save, ["TRUE", "FALSE", "NA"], other="1")[0].tolist()[:3] == [True, False, pd.NA]


def test_na_is_missing_where_the_file_shows_that_it_is_a_code(save):
    file = save("x,arm,country\n1,drug,NA\nNA,NA,ZA\n2,sham,DE\n")
    assert file.read(["arm"])[0]["arm"].isna().tolist() == [False, True, False]
    with pytest.raises(DataError, match="line 2, column 'country': 'NA' could be a code"):
        file.read(["country"])
    frame, _ = save('"x","state"\n1,"NY"\n2,NA\n3,"CA"\n').read(["state"])
    assert frame["state"].isna().tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("text", "values"), [("x\n1,5\n2,5\n", [1.5, 2.5]), ("x\nNew York\nSan Jose\n", None)]
)
def test_one_column(save, text, values):
    assert save(text).read(["x"])[0]["x"].tolist() == (values or text.splitlines()[1:])


def test_a_large_file_has_one_decision_for_all_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 300_000)
    monkeypatch.setattr(delimited, "ENCODING_BYTES", 1_000_000)
    monkeypatch.setattr(layout.Grid, "tables_of", None)  # a regular file needs no look at each row
    path = tmp_path / "large.csv"
    path.write_text("x,g,id,bad,text\n" + f'1,"b",7,1,{"z" * 30}\n' * 30_000 + "1.5,é,07,?!,z\n\n", "utf-8")
    file = open_file(path)
    frames = list(map(pd.DataFrame, batches(file, ["x", "g", "id"], ["id"], rows=5_000)))
    assert max(map(len, frames)) == 5_000
    assert all(batch["g"].cat.categories.tolist() == ["b", "é"] for batch in frames)
    frame = pd.concat(frames, ignore_index=True)
    assert frame.iloc[-1].tolist() == [1.5, "é", "07"]
    assert_frame_equal(frame, open_file(path).read(["x", "g", "id"], ["id"])[0])
    with pytest.raises(DataError, match="line 30002, column 'bad'"):
        map(pd.DataFrame, batches(file, ["bad"]))


@pytest.mark.parametrize("size", range(1, 40, 3))
def test_a_block_may_end_inside_a_cell(tmp_path, monkeypatch, size):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", size)
    (tmp_path / "a.csv").write_text('x,g\n1,"a"\n2,"two\nlines"\n3, "b"\n4,c\n')
    assert open_file(tmp_path / "a.csv").read(["g"])[0]["g"].tolist() == ["a", "two lines", "b", "c"]


def test_two_spellings(save):
    with pytest.raises(DataError, match="'male' looks like another spelling of 'Male'"):
        save("x,g\n1,Male\n2,female\n3,male\n").read(["g"], ["g"])
    assert save("x,g\n1,AA\n2,Aa\n").read(["g"], ["g"])[0]["g"].tolist() == ["AA", "Aa"]


def test_bytes_that_cannot_be_decoded_do_not_become_labels(save):
    """They come after the start of the file, from which its encoding is judged."""
    long = "z" * (delimited.ENCODING_BYTES // 40)
    file = save(("y,g,text\n" + f"1,a,{long}\n" * 40 + "2,é,z\n").encode("cp1252"))
    assert len(file.read(["y"])[0]) == 41
    with pytest.raises(DataError, match=r"line 42, column 'g'.*Save the file as UTF-8"):
        file.read(["g"])


def test_compressed_text(save):
    assert_frame_equal(save(gzip.compress(TEXT.encode()), "data.csv.gz").read(CLEAN)[0], CLEAN)


def test_standard_input_can_be_read_twice_and_pickled(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode())))
    file = open_file("-")
    assert_frame_equal(file.read(CLEAN)[0], CLEAN)
    for again in open_file("-"), pickle.loads(pickle.dumps(file)):
        assert_frame_equal(pd.concat(map(pd.DataFrame, batches(again, CLEAN))), CLEAN)


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    with pytest.raises(DataError, match=r"no file .*absent\.csv"):
        open_file(tmp_path / "absent.csv")
    with pytest.raises(DataError, match="is a folder"):
        open_file(tmp_path)
