"""Tables hold the fits' numbers, and a user's names stay text in every format."""

import csv
import io
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from command_line import misspec, saved, visits
from markdown_it import MarkdownIt

import misspec as ms
from misspec.reporting.markup import as_latex, as_markdown
from misspec.reporting.summary import Summary, Table
from misspec.reporting.text import as_text

DATA = visits()
AWKWARD = [
    "<script>alert(1)</script>",
    "a|b & 50% of $x_1$ #2",
    r"\input{secret} ~ ^ \|",
    "[link](page) *bold* _it_ `code`",
    "*star",
    "# heading",
    "- item -- dash",
    "1. item",
    "&amp; ![i](j)",
    "=1+1",
    "@SUM(A1)",
    "a;=2+2",
]


@pytest.fixture(scope="module")
def fits():
    return {
        "small": ms.fit("y ~ x", DATA, "poisson"),
        "large": ms.fit("y ~ z + x", DATA, "negbin", cluster="site"),
    }


@pytest.fixture(scope="module")
def awkward():
    columns = np.random.default_rng(1).normal(size=(len(AWKWARD), len(DATA)))
    return ms.fit("y ~ .", {"y": DATA.y, **dict(zip(AWKWARD, columns, strict=True))}, "poisson")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def cells(text, first):
    """The row that starts with this word, and the row below it."""
    rows = [line.split() for line in text.splitlines()]
    place = [row[:1] for row in rows].index([first])
    return rows[place][1:], rows[place + 1]


def test_the_frame_has_each_fits_own_numbers(fits):
    frame = ms.table(fits).to_frame().set_index(["model", "term"])
    for name, fit in fits.items():
        own = frame.loc[name]
        assert list(own.index) == list(fit.names)
        expected = np.column_stack([fit.params, fit.se, fit.classical_se, fit.pvalues, fit.conf_int()])
        np.testing.assert_array_equal(
            own[["estimate", "se", "classical_se", "pvalue", "lower", "upper"]], expected
        )


def test_terms_line_up_by_name(fits):
    text = ms.table(fits, digits=3).to_text()
    estimates, errors = cells(text, "x")
    assert [float(cell) for cell in estimates] == [float(f"{fit.params.x:.3g}") for fit in fits.values()]
    assert [float(cell.strip("()")) for cell in errors] == [float(f"{fit.se.x:.3g}") for fit in fits.values()]
    header, z_row = text.splitlines()[0], next(line for line in text.splitlines() if line.startswith("z "))
    assert (len(z_row), len(z_row.split())) == (len(header), 2)
    assert cells(text, "Clusters")[0] == ["40"]
    assert "large is negbin: y ~ z + x" in text


def test_stars_follow_the_p_values(fits):
    text = ms.table(fits, stars=True).to_text()
    assert fits["large"].pvalues.x < 0.001 < 0.05 < fits["large"].pvalues.z
    assert [cell.count("*") for cell in cells(text, "x")[0] + cells(text, "z")[0]] == [3, 3, 0]


def test_one_fit_shows_classical_errors_and_a_stack_a_column_for_each_group(fits):
    assert "classical se" in ms.table(fits["small"]).to_text()
    assert ms.table(ms.fit("y ~ x", DATA, "poisson", by="arm")).to_text().split()[:3] == ["a", "b", "c"]


def test_criteria_on_different_rows_are_marked(fits):
    assert "different rows" not in ms.table(fits).to_text()
    assert "different rows" in ms.table(fits["small"], ms.fit("y ~ x", DATA[1:], "poisson")).to_text()


@pytest.mark.parametrize("formula", ["y ~ x", "log1p(y) ~ x"])
def test_criteria_of_different_responses_are_marked(fits, formula):
    assert "cannot be compared" not in ms.table(fits).to_text()
    first = fits["small"] if formula == "y ~ x" else ms.fit("y ~ x", DATA, "gaussian")
    assert "different responses" in ms.table(first, ms.fit(formula, DATA, "gaussian")).to_text()


def test_classical_errors_are_not_called_robust(fits):
    assert "obust" not in ms.table(fits["small"].with_cov("hessian"), fits["large"]).to_text()


@pytest.mark.parametrize("bad", [[], {}, DATA, "y ~ x", [None]], ids=lambda bad: type(bad).__name__)
def test_only_fits_make_a_table(bad):
    with pytest.raises(ms.SpecificationError, match=r"result of ms\.fit"):
        ms.table(bad)


@pytest.mark.parametrize("format", ["markdown", "latex", "csv"])
def test_the_command_prints_the_same_table(tmp_path, format):
    path = saved(DATA, tmp_path)
    expected = ms.table([ms.fit("y ~ x", path, family) for family in ("poisson", "negbin")], stars=True)
    printed = misspec("table", path, "y ~ x", "-f", "poisson", "-f", "negbin", "--stars", "--format", format)
    assert printed.out.strip() == getattr(expected, f"to_{format}")().strip()


def test_names_stay_text_in_html(awkward):
    for result in (awkward, ms.table({AWKWARD[0]: awkward, "b": awkward})):
        page = Page(result._repr_html_())
        assert set(AWKWARD) <= set(page.texts)
        assert page.tags <= {"div", "p", "strong", "table", "thead", "tbody", "tr", "th", "td", "ul", "li"}


@pytest.mark.parametrize("text", [*AWKWARD, "12) item", "---", "~~gone~~", "log_alpha", "-0.5"])
def test_names_stay_text_in_markdown(text):
    summary = Summary(text, [text, Table([text, "n"], [[text, "1"]])], [text])
    page = Page(MarkdownIt("js-default", {"html": True}).render(as_markdown(summary)))
    assert page.texts.count(text) == 5


def test_names_stay_text_in_a_spreadsheet(awkward):
    text = ms.table({"-1+1": awkward}).to_csv()
    rows = list(csv.reader(io.StringIO(text)))[1:]
    assert [row[1] for row in rows if row[1] in AWKWARD] == [
        n for n in AWKWARD if n[0] not in "-=@" and ";=" not in n
    ]
    assert {row[0] for row in rows} == {"'-1+1"}
    assert {"'=1+1", "'@SUM(A1)", "a;'=2+2"} <= {row[1] for row in rows}
    assert [float(row[2]) for row in rows] == list(awkward.params)


def test_latex_escapes_names_and_sets_minus_signs():
    latex = as_latex(Summary("", [Table(["", "n"], [[r"[a]_\b{$}<|%", "-1.5"]])]))
    assert r"{[}a{]}\_\textbackslash{}b\{\$\}\textless{}\textbar{}\% & $-$1.5 \\" in latex


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX")
def test_latex_compiles_and_prints_the_names(awkward, tmp_path):
    body = ms.table(awkward, awkward, stars=True).to_latex()
    (tmp_path / "t.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, check=True, capture_output=True)
    printed = subprocess.check_output(["pdftotext", "-layout", tmp_path / "t.pdf", "-"], text=True)
    for name in (AWKWARD[0], "a|b & 50% of $x", r"\input{secret}", "[link](page) *bold*", "*star", "-- dash"):
        assert name in printed


def test_wide_characters_keep_text_columns_in_line():
    lines = as_text(Summary("", [Table(["", "n"], [["年齢", "1"], ["abcd", "2"]])])).splitlines()
    assert lines[2:] == ["年齢  1", "abcd  2"]
