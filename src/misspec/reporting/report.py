"""The whole analysis as one HTML file: four answers in plain words, then the evidence for each."""

import html
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from misspec.errors import InferenceError, LimitError, SpecificationError
from misspec.inference.fit import Fit
from misspec.inference.hypotheses.wald import wald as wald_test
from misspec.inference.influence.pulls import influence
from misspec.inference.misspecification.results import Check
from misspec.inference.residuals.quantile import residuals
from misspec.reporting import fit as fit_view
from misspec.reporting.analysis import (
    Analysis,
    Refusal,
    attempt,
    checked,
    compared,
    each_group,
    labelled,
    resampled,
    summaries,
)
from misspec.reporting.figures import svg_source
from misspec.reporting.html import render
from misspec.reporting.interpretation import about_estimates
from misspec.reporting.methods import describe_methods
from misspec.reporting.saving import require_writable, write_atomically
from misspec.reporting.summary import Summary
from misspec.reporting.tables import Fits, named_fits, table
from misspec.result import Result

RESAMPLES, FEWER_RESAMPLES, MANY_ROWS = 1000, 200, 100_000
"""The bootstrap's default size, and the smaller one that it has above so many rows."""
MOST_IN_FIGURE = 24
"""A figure of more parameters would not fit on a page."""
MOST_PULLS = 2_000_000
"""With more units times parameters, the influential units are left to `influence`."""


@dataclass(frozen=True)
class Figure:
    source: str
    alternative: str
    caption: str


@dataclass(frozen=True)
class Section:
    anchor: str
    question: str
    answer: Sequence[str]
    heading: str
    details: Sequence[Summary | Figure] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Report(Analysis, Result):
    """An analysis, written up."""

    residuals: Any = None
    influence: Any = None

    exported = ("title", "answers", "fits", "wald", "check", "comparison", "bootstrap", "methods", "seed")

    @property
    def answers(self) -> dict[str, list[str]]:
        return {
            "What are the estimates, and how sure are they?": list(about_estimates(self.fit)),
            "Is the model misspecified, and where?": _verdicts(self.check, "The check was turned off."),
            "Which model is closest to the truth?": _verdicts(
                self.comparison, "Only one model was fitted, so there is nothing to compare it with."
            ),
            "Is the sample large enough for these answers?": _verdicts(
                self.bootstrap, "The bootstrap, which shows this, was turned off."
            ),
        }

    @property
    def methods(self) -> str:
        return describe_methods(self).paragraph

    def summary(self) -> Summary:
        return Summary(
            self.title, [part for question, answer in self.answers.items() for part in (question, *answer)]
        )

    def to_html(self) -> str:
        """A whole page, with no scripts and nothing to fetch."""
        is_wrong = any(getattr(result, "rejected", False) for _, result in labelled(self.check))
        evidence = [
            ("estimates", "Estimates", _estimates(self)),
            ("misspecification", f"Where the model {'is' if is_wrong else 'may be'} wrong", _check(self)),
            ("comparison", "Comparison of models", _comparison(self)),
            (
                "sample-size",
                "Whether the sample is large enough",
                _evidence(self.bootstrap, *_SPECTRUM_FIGURE),
            ),
        ]
        sections = [
            Section(anchor, question, answer, heading, list(details))
            for (question, answer), (anchor, heading, details) in zip(
                self.answers.items(), evidence, strict=True
            )
        ]
        shown = [sections[place] for place in (0, 1, 3, 2) if sections[place].details]
        if pictures := list(_residuals_and_influence(self)):
            shown.insert(2, Section("residuals", "", (), "Residuals and influential units", pictures))
        model = fit_view.title(self.fit)
        return render(
            "report.html",
            title=self.title,
            subtitles=[line for line in (model, self.subtitle) if line and line != self.title],
            sections=sections,
            details=shown,
            methods=describe_methods(self),
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(html_path(path), self.to_html())

    def _repr_html_(self) -> str:
        """In a frame, so that the page's styles and the notebook's leave each other alone."""
        style = "width: 100%; height: 48rem; border: 1px solid #ccc"
        return (
            f'<iframe title="Report" sandbox style="{style}" srcdoc="{html.escape(self.to_html())}"></iframe>'
        )


def report(
    fits: Fits,
    path: str | os.PathLike[str] | None = None,
    *,
    title: str | None = None,
    subtitle: str | None = None,
    wald: str | Sequence[str] = (),
    check: bool = True,
    common_rows: bool = False,
    n_resamples: int | None = None,
    rng: int = 0,
) -> Report:
    """Check a fit, bootstrap it, compare it with any rivals, and write it all up as one HTML file.

    Parameters
    ----------
    fits
        A fit or a stack; or a list or dict of fits, the first being the subject and the rest its rivals.
    path
        The .html file to write. Without it nothing is written, and the result shows itself in a notebook.
    title, subtitle
        The heading, which by default is the model, and a line below it.
    wald
        Hypotheses to test, each by itself.
    check
        Whether to test for misspecification, and show the residuals and the influential units.
    common_rows
        Compare rivals on the rows that they share, if missing values leave them with different ones.
    n_resamples
        For the bootstrap; 0 leaves it out. By default 1000, or 200 with more than 100,000 rows.
    rng
        The seed, which the report states.

    Returns
    -------
    Report
        The results, with `to_html()` and `save(path)`.

    Examples
    --------
    >>> import misspec as ms
    >>> fit = ms.fit("mdvis ~ idp + physlm", "examples/randhie.csv", "poisson")
    >>> report = ms.report(fit, "report.html", n_resamples=0)
    >>> report.check.cause
    'overdispersion'
    """
    named, target = named_fits(fits), None if path is None else html_path(path)
    if isinstance(rng, bool) or not hasattr(rng, "__index__") or rng < 0:
        raise SpecificationError(
            f"A report states its seed, so rng must be a whole number from 0 up, not {rng!r}."
        )
    fit = next(iter(named.values()))
    if n_resamples is None:
        n_resamples = RESAMPLES if fit.nobs <= MANY_ROWS else FEWER_RESAMPLES
    tests = [wald_test(fit, hypothesis) for hypothesis in ([wald] if isinstance(wald, str) else wald)]
    result = Report(
        title or fit_view.title(fit),
        named,
        checked(fit, rng) if check else None,
        attempt("comparison", lambda: compared(fits, common_rows=common_rows, rng=rng))
        if len(named) > 1
        else None,
        resampled(fit, n_resamples, rng) if n_resamples else None,
        int(rng),
        tests,
        subtitle,
        each_group(fit, "plot of residuals", lambda one: residuals(one, rng=rng)) if check else None,
        each_group(fit, "search for influential units", _influence) if check else None,
    )
    if target is not None:
        result.save(target)
    return result


def html_path(path: str | os.PathLike[str]) -> Path:
    """Only a name that ends in .html is written to, so a slip cannot overwrite the data."""
    if not isinstance(path, str | os.PathLike):
        raise SpecificationError("The second argument is the file to write. Put several fits in a list.")
    target = Path(path).expanduser()
    if {name.suffix.lower() for name in (target, target.resolve())} - {".html", ".htm"}:
        raise SpecificationError(
            f"A report is an HTML file, so its name must end in .html, unlike {target.resolve().name}."
        )
    require_writable(target)
    return target


def _influence(fit: Fit) -> Result:
    if min(fit.sample.n_units, fit.sample.n_rows) * len(fit.names) > MOST_PULLS:
        raise LimitError("It would slow the report of so large a fit. Use ms.influence.")
    return influence(fit)


def _verdicts(results: Any, otherwise: str) -> list[str]:
    return [prefix + result.verdict for prefix, result in labelled(results)] or [otherwise]


_CHECK_FIGURE = (
    "Plot of where the model departs from the data",
    "If the model were right, each ratio would be near 1, because the curvature of the likelihood (A) would "
    "equal the spread of its scores (B).",
)
"""A figure's alternative text and caption, as are the next three."""
_SPECTRUM_FIGURE = (
    "Eigenspectra of the classical, robust and bootstrap covariances",
    "Each curve gives the sizes of one estimate of the covariance, direction by direction. The sample is "
    "large enough when the robust curve follows the bootstrap's.",
)
"""For the bootstrap."""
_PAIR_FIGURE = (
    "Each unit's share of the difference between the two models",
    "Bars above zero favour the first model. A difference that comes from a few tall bars is fragile.",
)
"""For two models."""
_RANKING_FIGURE = (
    "The models in order of Takeuchi's criterion",
    "A lower TIC means a model estimated to be closer to the truth.",
)
"""For three or more."""
_RESIDUAL_FIGURE = (
    "Plots of the quantile residuals",
    "If the model were right, the QQ plot would stay in its 95% band, and the residuals' local mean and "
    "standard deviation (red) would follow the lines at 0 and ±1.",
)
"""For the residuals."""


def _estimates(result: Report) -> Iterator[Summary | Figure]:
    names = fit_view.effects(result.fit)
    caption = (
        "Each estimate with its 95% interval, and the classical interval that assumes the model is right."
    )
    if len(names) > MOST_IN_FIGURE:
        caption += f" The first {MOST_IN_FIGURE} of {len(names):,} are drawn, and the table has them all."
        names = names[:MOST_IN_FIGURE]
    source = svg_source(lambda ax: result.fit.plot(ax, terms=names), fit_view.plot_height(len(names)))
    yield Figure(source, "Estimates with robust and classical intervals", caption)
    yield replace(result.fit.summary(), title="")
    yield from summaries(list(result.wald))


def _check(result: Report) -> Iterator[Summary | Figure]:
    height = fit_view.plot_height(min(len(result.fit.parts[0].names), MOST_IN_FIGURE))
    checks = result.check
    unnamed = (
        {group: _without_paths(each) for group, each in checks.items()}
        if isinstance(checks, Mapping)
        else _without_paths(checks)
    )
    return _evidence(unnamed, *_CHECK_FIGURE, height)


def _without_paths(check: Any) -> Any:
    """The suggested calls should not show the sender's folders."""
    return replace(check, data=None) if isinstance(check, Check) else check


def _residuals_and_influence(result: Report) -> Iterator[Summary | Figure]:
    alternative, caption = _RESIDUAL_FIGURE
    for (prefix, found), summary in zip(labelled(result.residuals), summaries(result.residuals), strict=True):
        if not isinstance(found, Refusal):  # some models have none, and no answer rests on them
            yield Figure(svg_source(found.plot, 5.4), alternative, prefix + caption)
            yield summary
    for summary in summaries(result.influence):
        yield replace(summary, notes=())  # they stand under the estimates


def _comparison(result: Report) -> Iterator[Summary | Figure]:
    if result.comparison is not None:
        yield from _evidence(result.comparison, *(_PAIR_FIGURE if len(result.fits) == 2 else _RANKING_FIGURE))
        yield table(_compared_fits(result)).summary()


def _compared_fits(result: Report) -> Fits:
    """Columns are numbered as in the ranking above them, unless the fits have names."""
    if isinstance(result.comparison, Refusal):
        return result.fits
    fits = result.comparison.fits
    named = fits if isinstance(fits, Mapping) else dict(zip(result.comparison.names, fits, strict=True))
    return named if named.keys() == result.fits.keys() else list(named.values())


def _evidence(
    results: Any, alternative: str, caption: str, height: float = 3.8
) -> Iterator[Summary | Figure]:
    """Each result's plot and summary, less the verdict that the report opens with."""
    for (prefix, result), summary in zip(labelled(results), summaries(results), strict=True):
        if not isinstance(result, Refusal):
            with suppress(InferenceError):  # there is nothing to draw, and the verdict has said why
                yield Figure(svg_source(result.plot, height), alternative, prefix + caption)
            yield replace(summary, body=[part for part in summary.body if part != result.verdict])
