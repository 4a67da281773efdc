"""The coefficient plot, and the report as a file and in a browser."""

import base64
import re
import shutil
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from command_line import misspec, saved, visits
from matplotlib import pyplot
from matplotlib.figure import Figure

import misspec as ms

DATA = visits()
SCRIPT = "<img src=x onerror=alert(1)>$^$年"
LONG = "a_very_long_name_with_no_space_to_break_at_" * 3


@pytest.fixture(scope="module")
def fit():
    return ms.fit("y ~ x + z", DATA, "poisson")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A whole report with awkward names, and the file it is in."""
    data = DATA[["y", "x", "z", "arm"]].rename(columns={"x": SCRIPT, "z": LONG})
    fits = [ms.fit("y ~ .", data, family) for family in ("poisson", "negbin")]
    path = tmp_path_factory.mktemp("report") / "report.html"
    return ms.report(fits, path, title=SCRIPT, wald="arm[T.b] = 0", n_resamples=100, rng=7), path


def intervals(result, **options):
    """The labels, the robust and the classical intervals, and the axis's name."""
    ax = result.plot(Figure().subplots(), **options)
    robust, classical = (np.array(lines.get_segments())[:, :, 0] for lines in ax.collections)
    return [label.get_text() for label in ax.get_yticklabels()], robust, classical, ax.get_xlabel()


def first_answer(fit):
    return " ".join(next(iter(ms.report(fit, check=False, n_resamples=0).answers.values())))


def test_the_plot_draws_both_intervals(fit):
    labels, robust, classical, axis = intervals(fit, confidence_level=0.9)
    assert (labels, axis) == (["x", "z"], "estimate")
    np.testing.assert_allclose(robust, fit.conf_int(0.9).loc[labels])
    np.testing.assert_allclose(classical, fit.with_cov("hessian").conf_int(0.9).loc[labels])


def test_the_plot_rescales_terms_that_would_be_invisible():
    fit = ms.fit("y ~ x + z", DATA.assign(z=DATA.z * 1e6), "negbin")
    labels, robust, _, axis = intervals(fit)
    assert (labels, axis) == (["x", "z"], "estimate, in robust standard errors")
    np.testing.assert_allclose(robust, fit.conf_int().div(fit.se, axis=0).loc[labels])
    assert intervals(fit, scale="estimate", terms=["log_alpha", "z"])[::3] == (["log_alpha", "z"], "estimate")
    with pytest.raises(ms.SpecificationError, match="Did you mean 'log_alpha'"):
        fit.plot(terms="alpha")


def test_the_first_answer_follows_the_intervals():
    data = DATA.assign(x=DATA.x.where(DATA.index > 1), u=-DATA.t, only=DATA.index == 9)
    fit = ms.fit("score ~ x + z + only", data, "gaussian")
    answer = first_answer(fit)
    assert "238 rows. Dropped 2 rows of 240" in answer
    assert f"above zero for x ({fit.params.x:.3f})." in answer
    assert "includes zero for z," in answer
    assert "no interval for only." in answer
    assert "provided that the rows are independent" in answer
    assert "below zero for u" in first_answer(ms.fit("y ~ x + u", data, "poisson"))
    assert "hold only if the model is right" in first_answer(fit.with_cov("hessian"))


def test_the_first_answer_names_what_classical_errors_overstate():
    fit = ms.fit("I(20 * y) ~ x + z", DATA, "poisson", cluster="site")
    assert fit.with_cov("hessian").pvalues.z < 0.05 < fit.pvalues.z
    assert "would have made z look different from zero" in first_answer(fit)
    assert "rows that differ in site are independent" in first_answer(fit)


def test_the_answers_are_the_librarys_with_the_stated_seed(written):
    report, _ = written
    fit, rival = report.fits.values()
    compared = ms.compare(fit, rival, names=("poisson", "negbin"), rng=7)
    results = (ms.check(fit, rng=7), compared, ms.bootstrap(fit, n_resamples=100, rng=7))
    assert list(report.answers.values())[1:] == [[result.verdict] for result in results]
    assert "random seed 7" in report.methods
    assert f"misspec {ms.__version__}" in report.methods
    assert f"NumPy {np.__version__}" in report.methods


def test_only_what_was_used_is_cited(fit):
    plain = ms.report(fit, check=False, n_resamples=0).to_html()
    assert "White, H. (1982)" in plain
    assert not re.search("Vuong|Efron|Newey|Henley", plain)
    assert "Newey, W. K." in ms.report(fit.with_cov(ms.HAC(4)), check=False, n_resamples=0).to_html()


def test_a_panels_citations_have_their_references():
    panel = DATA.assign(period=np.arange(len(DATA)) // 2)
    fit = ms.fit("y ~ x", panel, "poisson", cov=ms.HAC(time="period"))
    page = ms.report(fit, check=False, n_resamples=0).to_html()
    assert "Bester, C. A." in page
    assert "Driscoll, J. C." in page


def test_names_stay_text_in_the_page_and_its_figures(written):
    page = written[1].read_text(encoding="utf-8")
    assert "<img src=x" not in page
    figures = [ElementTree.fromstring(base64.b64decode(text)) for text in re.findall(r'base64,([^"]+)', page)]
    assert len(figures) == 5
    assert "onerror=alert(1)>$^$年" in "".join(map(str.strip, figures[0].itertext()))


def test_a_report_is_reproducible_and_leaves_matplotlib_alone(fit):
    report = ms.report(fit, check=False, n_resamples=0)
    page = report.to_html()
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        before = dict(matplotlib.rcParams)
        assert report.to_html() == page
        assert dict(matplotlib.rcParams) == before
    assert report._repr_html_().count("<") == 2


def test_reports_from_several_threads_are_the_same_and_leave_the_settings_as_they_were(fit):
    def page():
        return ms.report(fit, n_resamples=50).to_html()

    expected = page()
    with matplotlib.rc_context({"font.size": 30}), ThreadPoolExecutor(3) as pool:
        before, filters = matplotlib.rcParams.copy(), list(warnings.filters)
        pages = [pool.submit(page) for _ in range(3)]
        wait(pages)
        assert matplotlib.rcParams.copy() == before
    assert [each.result() == expected for each in pages] == [True] * 3
    assert warnings.filters == filters


def test_each_thread_gets_a_figure_of_its_own(fit):
    matplotlib.use("agg")
    pyplot.close("all")
    with ThreadPoolExecutor(8) as pool:
        drawn = list(pool.map(lambda _: fit.plot(), range(16)))
    assert len({ax.figure.number for ax in drawn}) == 16
    assert [len(ax.figure.axes) for ax in drawn] == [1] * 16
    pyplot.close("all")


def test_a_procedure_that_refuses_is_explained_and_the_rest_is_reported():
    fits = [ms.fit("y ~ x + z + t", DATA, "poisson", cluster="arm"), ms.fit("y ~ x", DATA[9:], "poisson")]
    page = ms.report(fits, n_resamples=0).to_html()
    assert "The misspecification check was not done." in page
    assert "The comparison was not done." in page
    assert "robust se" in page
    assert "Vuong" not in page


@pytest.mark.parametrize("rivals", [("t",), ("t", "z")])
def test_rivals_keep_their_names_and_can_be_compared_on_common_rows(rivals):
    data = DATA.assign(t=DATA.t.where(DATA.index > 0))
    fits = {f"by {term}": ms.fit(f"score ~ {term}", data, "gaussian") for term in ("x", *rivals)}
    report = ms.report(fits, check=False, n_resamples=0, common_rows=True)
    assert '"by x"' in report.answers["Which model is closest to the truth?"][0]
    page = report.to_html()
    assert "Shi, X. (2015)" in page
    assert ("Holm, S. (1979)" in page) == (len(rivals) > 1)


def test_the_table_of_rivals_is_numbered_as_the_ranking_is():
    fits = [ms.fit(f"score ~ {terms}", DATA, "gaussian") for terms in ("z + t", "x", "t")]
    page = ms.report(fits, check=False, n_resamples=0).to_html()
    assert "1. gaussian: score ~ x<" in page
    assert "Model 1 is gaussian: score ~ x." in page


def test_the_data_cannot_be_the_reports_file(fit, tmp_path):
    path = saved(DATA, tmp_path)
    (tmp_path / "link.html").symlink_to(path)
    for target in (path, tmp_path / "link.html"):
        with pytest.raises(ms.SpecificationError, match=r"must end in \.html"):
            ms.report(fit, target)
    assert path.read_text().startswith("y,")


def test_the_command_reports_on_groups(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ("report", saved(DATA, tmp_path), "y ~ x", "-f", "poisson", "--by", "arm", "--bootstrap", 0)
    printed = misspec(*arguments, "--json").json
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert list(printed["check"]) == ["a", "b", "c"]
    assert page.count("<figure>") == 7
    assert "Data: data.csv" in page
    assert str(tmp_path) not in page


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    quiet = [
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=quiet)


def test_on_a_phone_nothing_is_fetched_and_only_tables_scroll_sideways(written, browser):
    page, events = browser.new_page(viewport={"width": 360, "height": 640}, offline=True), []
    for event in ("request", "console", "dialog", "pageerror"):
        page.on(event, lambda what: events.append(getattr(what, "url", what)))
    page.goto(written[1].as_uri())
    assert events == [written[1].as_uri()]
    assert page.title() == page.inner_text("h1") == SCRIPT
    assert page.locator("h2").all_inner_texts()[:4] == list(written[0].answers)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0 && i.width > 300)") == [True] * 5
    last_column = page.get_by_role("columnheader", name="95% high").first
    last_column.scroll_into_view_if_needed()
    assert last_column.bounding_box()["x"] < 320


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs poppler")
def test_in_print_no_column_or_figure_is_lost(written, browser, tmp_path):
    report, path = written
    page = browser.new_page(viewport={"width": 657, "height": 900}, offline=True)  # A4 less its margins
    page.goto(path.as_uri())
    page.emulate_media(media="print")
    assert page.evaluate("document.documentElement.scrollWidth") == 657
    page.pdf(path=tmp_path / "report.pdf", format="A4")
    printed = subprocess.check_output(["pdftotext", tmp_path / "report.pdf", "-"], text=True)
    for upper in report.fit.conf_int().upper:
        assert f"{upper:#.4g}" in printed
    for words in ("classical 95% interval", "Eigenvalue", "Methods"):
        assert words in printed
