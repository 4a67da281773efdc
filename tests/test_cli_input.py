"""Through the command: columns are read as the output says, text stays text, and limits refuse at once."""

import numpy as np
import pandas as pd
import pytest
from command_line import misspec, refusal, saved, visits

import misspec as ms

POISSON = ("--family", "poisson", "--no-check")


def estimates(path, formula, *flags):
    return misspec("fit", path, formula, *POISSON, "--json", *flags).json["params"]


def test_output_says_how_columns_were_read_and_which_rows_were_dropped(tmp_path):
    data = visits()
    data.loc[[3, 4], "x"] = np.nan
    data.loc[[4, 9], "site"] = np.nan
    data.loc[20, "w"] = 0
    flags = ("-f", "logit", "--no-check", "--cluster", "site", "--weights", "w")
    words = misspec("fit", saved(data, tmp_path), "cured ~ x + arm", *flags).words
    assert "236 rows" in words
    assert "Dropped 3 rows of 240 with no value in x (2) and site (2)" in words
    assert "Dropped 1 row with weight zero" in words
    assert "The event is cured = 'yes'" in words
    assert "Read as numbers: x" in words
    assert "arm is a category of 3 levels, with 'a' as the reference" in words


@pytest.mark.parametrize(
    ("command", "more"), [("check", ()), ("compare", ("y ~ x + z",)), ("table", ("y ~ x + z",))]
)
def test_every_command_reports_dropped_rows(tmp_path, command, more):
    data = visits()
    data.loc[3, "x"] = np.nan
    arguments = (command, saved(data, tmp_path), "y ~ x", *more, "-f", "poisson")
    assert "Dropped 1 row of 240" in misspec(*arguments).words
    assert "Dropped 1 row of 240" in misspec(*arguments, "--json").out


def test_output_names_the_offset(tmp_path):
    assert (
        "log(t)" in misspec("fit", saved(visits(), tmp_path), "y ~ x", *POISSON, "--offset", "log(t)").words
    )


@pytest.mark.parametrize(
    ("formula", "flags", "status", "advice"),
    [
        ("y ~ montth", (), 3, "Did you mean 'month'?"),
        ("y ~ log(T)", (), 3, "Did you mean 't'?"),
        ("y ~ x", ("--cluster", "sit"), 3, "Did you mean 'site'?"),
        ("y ~ x", ("--offset", "log(trie)"), 3, "Did you mean 'tries'?"),
        ("y ~ x + x^2", (), 2, "I(x**2)"),
        ("y ~ x + x**2", (), 2, "I(x**2)"),
        ("y ~ I(x^2)", (), 2, "x ** 2"),
        ("y ~ dose (mg)", (), 2, "`dose (mg)`"),
        ("y ~ log(site)", (), 3, "rows 1, 2, 3, 4, 5 and 6"),
        ("y ~ (x", (), 2, "Cannot read the formula"),
        ("y ~ x + I(2 * x)", (), 4, "I(2 * x)"),
    ],
)
def test_a_slip_in_the_model_gets_the_remedy(tmp_path, formula, flags, status, advice):
    path = saved(visits().assign(**{"dose (mg)": np.arange(240)}), tmp_path)
    assert advice in refusal("fit", path, formula, *POISSON, *flags, status=status)


def test_names_with_spaces(tmp_path):
    plain = estimates(saved(visits(), tmp_path), "y ~ x + log(t)", "--offset", "z", "--weights", "w")
    names = {"y": "doctor visits", "x": "age (y)", "t": "time at risk", "z": "log size", "w": "my weight"}
    path = saved(visits().rename(columns=names), tmp_path)
    formula = "`doctor visits` ~ `age (y)` + log(`time at risk`)"
    spaced = estimates(path, formula, "--offset", "log size", "--weights", "my weight")
    assert list(spaced.values()) == list(plain.values())


def test_a_missing_value_under_center_drops_only_its_row(tmp_path):
    data = visits()
    data.loc[7, "x"] = np.nan
    rest = data.dropna()
    expected = ms.fit("y ~ x", rest.assign(x=rest.x - rest.x.mean()), "poisson").params
    np.testing.assert_allclose(list(estimates(saved(data, tmp_path), "y ~ center(x)").values()), expected)


def test_names_and_levels_are_never_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = visits()[["y", "x", "z", "t", "arm"]]
    expected = ms.fit("y ~ x + z + t + arm", data, "poisson").params
    names = {"x": "open('ran', 'w')", "z": "a`+open('ran','w')+`b", "t": 'q"; DROP TABLE t; --{0}'}
    odd = data.rename(columns=names).replace({"arm": {"b": "b{open('ran', 'w')}", "c": "c') OR 1=1"}})
    found = estimates(saved(odd, tmp_path), "y ~ .")
    assert list(found) == ["Intercept", *names.values(), "arm[T.b{open('ran', 'w')}]", "arm[T.c') OR 1=1]"]
    np.testing.assert_allclose(list(found.values()), expected)
    assert not (tmp_path / "ran").exists()


def test_control_characters_do_not_reach_the_terminal(tmp_path):
    path = saved(visits()[["y", "x"]].rename(columns={"x": "x\x1b[2Jx"}), tmp_path)
    shown = misspec("fit", path, "y ~ .", *POISSON).out
    assert "\x1b" not in shown
    assert r"x\x1b[2Jx" in shown
    assert "\x1b" not in refusal("fit", path, "y ~ x\x1b[2Jx", *POISSON, status=2)


def test_a_terminal_without_unicode_gets_escapes_but_a_csv_stays_utf8(tmp_path):
    path = saved(visits()[["y", "x"]].rename(columns={"x": "größe"}), tmp_path)
    assert r"gr\xf6\xdfe" in misspec("fit", path, "y ~ .", *POISSON, encoding="ascii").out
    assert "größe" in misspec("fit", path, "y ~ .", *POISSON, "--format", "csv", encoding="ascii").out


def test_a_mostly_numeric_column_is_not_made_into_dummies(tmp_path):
    data = visits().astype({"x": object})
    data.loc[11, "x"] = "about 3"
    assert "about 3" in refusal("fit", saved(data, tmp_path), "y ~ x", *POISSON, status=3)


def test_an_id_is_not_a_category(tmp_path):
    data = visits()[["y", "x"]].assign(patient=[f"p{i}" for i in range(240)])
    message = refusal("fit", saved(data, tmp_path), "y ~ .", *POISSON, status=6)
    assert "patient has 240 different values" in message


def test_more_parameters_than_rows(tmp_path):
    message = refusal("fit", saved(visits(30), tmp_path), "y ~ C(month) * x", *POISSON, status=4)
    assert "40 parameters but only 30 rows" in message


@pytest.mark.parametrize(("formula", "size"), [("y ~ C(a) * C(b)", "columns"), ("y ~ C(a):b + C(b):a", "GB")])
def test_a_design_too_large_is_refused_before_it_is_built(tmp_path, formula, size):
    row = np.arange(600_000)
    pd.DataFrame({"y": row % 3, "a": row % 2000, "b": row % 2001}).to_parquet(tmp_path / "big.parquet")
    message = refusal("fit", tmp_path / "big.parquet", formula, *POISSON, status=6)
    assert size in message
    assert "limit" in message


@pytest.mark.parametrize("content", [b"", b"y,x\n", b"PAR1 cut short", bytes(range(256)) * 8])
def test_an_unusable_file_is_named(tmp_path, content):
    (tmp_path / "odd.csv").write_bytes(content)
    assert "odd.csv" in refusal("fit", tmp_path / "odd.csv", "y ~ x", *POISSON, status=3)


@pytest.mark.parametrize(
    "words",
    [
        ("fit", "y ~ x", "--no-check"),
        ("check", "y ~ x", "--simulations", 99),
        ("compare", "y ~ x", "y ~ x + z"),
        ("table", "y ~ x"),
        ("report", "y ~ x", "--no-check", "--bootstrap", 0),
    ],
    ids=lambda words: words[0],
)
def test_each_command_takes_a_sheet_and_an_encoding(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = visits(60)[["y", "x", "z"]].rename(columns={"x": "доза"})
    data.to_csv("data.csv", index=False, encoding="cp1251")
    with pd.ExcelWriter("book.xlsx") as book:
        data[:40].to_excel(book, sheet_name="2", index=False)
        data.to_excel(book, sheet_name="Wave 2", index=False)
        data.to_excel(book, sheet_name="Last", index=False)
    command, *rest = (str(word).replace("~ x", "~ доза") for word in words)

    def results(file, *flags):
        found = misspec(command, file, *rest, "-f", "poisson", "--json", *flags).json
        found = next(iter(found["fits"].values())) if command in ("table", "report") else found
        return found.get("params") or found["statistic"]

    expected = results("data.csv", "--encoding", "cp1251")
    assert results("book.xlsx", "--sheet", "Wave 2") == pytest.approx(expected)
    if command == "fit":  # a name comes before a number
        assert results("book.xlsx", "--sheet", 3) == pytest.approx(expected)
        assert results("book.xlsx", "--sheet", 2) == pytest.approx(results(saved(data[:40], tmp_path)))
