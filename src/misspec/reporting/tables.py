"""One table of estimates for one or many fits."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from misspec.core.capabilities import HasResponse
from misspec.errors import SpecificationError, listing
from misspec.inference.fit import Fit
from misspec.inference.influence.long_tails import MARK
from misspec.inference.stack import Stack
from misspec.reporting import fit as single
from misspec.reporting.markup import as_latex, as_markdown
from misspec.reporting.summary import Summary, Table, number
from misspec.reporting.text import printable
from misspec.result import Result

STAR_LEVELS = (0.05, 0.01, 0.001)
"""An estimate gets a star for each that its p-value is under."""

Fits = Fit | Stack | Sequence[Fit | Stack] | Mapping[Any, Fit | Stack]


@dataclass(frozen=True, eq=False, repr=False)
class FitTable(Result):
    """Prints as text, and shows as HTML in a notebook."""

    fits: Mapping[str, Fit]
    notes: tuple[str, ...]
    digits: int = 4
    stars: bool = False

    view = "tables"
    exported = ("fits", "notes")

    def to_text(self) -> str:
        return repr(self)

    def to_markdown(self) -> str:
        return as_markdown(self.summary())

    def to_latex(self) -> str:
        """A tabular and its notes, for a document that loads booktabs."""
        return as_latex(self.summary())

    def to_html(self) -> str:
        return self._repr_html_()

    def to_frame(self) -> pd.DataFrame:
        """A row for each model and term, with unrounded numbers."""
        frames = {name: single.coefficients(fit) for name, fit in self.fits.items()}
        return pd.concat(frames, names=["model", "term"]).reset_index()

    def to_csv(self) -> str:
        """The rows of `to_frame`. A name that a spreadsheet would run gets a leading apostrophe."""
        frame = self.to_frame()
        frame[["model", "term"]] = frame[["model", "term"]].map(_inert)
        return frame.to_csv(index=False, lineterminator="\n")


def table(fits: Fits, *more: Fit | Stack, digits: int = 4, stars: bool = False) -> FitTable:
    """A table of estimates, to print or to turn into Markdown, LaTeX, HTML, CSV or a DataFrame.

    Parameters
    ----------
    fits, *more
        A fit, several fits, or a dict of them by name. A stack gives a column for each group.
    digits
        Significant figures.
    stars
        Mark estimates whose p-value is under 0.05, 0.01 and 0.001.

    Returns
    -------
    FitTable
        With `to_markdown`, `to_latex`, `to_html`, `to_csv` and `to_frame`.

    Examples
    --------
    >>> import misspec as ms
    >>> fit = ms.fit("mdvis ~ idp + physlm + disea", "examples/randhie.csv", "poisson")
    >>> ms.table(fit).to_frame()[["term", "estimate"]].round(3)
            term  estimate
    0  Intercept     0.618
    1        idp    -0.190
    2     physlm     0.294
    3      disea     0.035
    """
    if not isinstance(digits, int) or not 1 <= digits <= 17:
        raise SpecificationError(f"digits must be a whole number from 1 to 17, not {digits!r}.")
    named = named_fits(fits, *more)
    columns: list[tuple[str, Fit]] = []
    for name, fit in named.items():
        prefix = f"{name}: " * (len(named) > 1)
        groups = fit.fits if isinstance(fit, Stack) else {}
        columns += [(prefix + group, part) for group, part in groups.items()] or [(name, fit.parts[0])]
    if len(dict(columns)) < len(columns):
        raise SpecificationError("Two columns of the table would have the same name. Rename one fit.")
    notes = merged_notes({name: fit.notes for name, fit in named.items()})
    return FitTable(dict(columns), (*_unlike(list(named.values())), *notes), digits, stars)


def _unlike(fits: Sequence[Fit | Stack]) -> list[str]:
    """A warning, if the criteria at the foot of the table are not on one scale."""
    responses = set()
    for estimate in (fit.parts[0].estimate for fit in fits):
        model, rows = estimate.model, estimate.sample.thinned(1).table
        if isinstance(model, HasResponse) and (response := model.response(rows)):
            responses.add((response.name, response.discrete))
    if len(responses) > 1:
        reason = "explain different responses, or one in different ways"
    elif len({fit.nobs for fit in fits}) > 1:
        reason = "use different rows"
    else:
        return []
    return [f"The models {reason}, so the log-likelihoods and criteria here cannot be compared."]


def _formula(fit: Fit) -> str:
    return fit.model.partition(": ")[2]


def by_family(fits: Sequence[Any]) -> dict[str, Fit] | None:
    """The fits by the names of their families, if they have one formula and those tell them apart."""
    if len(fits) < 2 or not all(isinstance(fit, Fit) and "~" in _formula(fit) for fit in fits):
        return None
    named = {fit.model.partition(": ")[0]: fit for fit in fits}
    return named if len(named) == len(fits) and len(set(map(_formula, fits))) == 1 else None


def named_fits(fits: Any, *more: Any) -> dict[str, Fit | Stack]:
    """Fits by name, from any of the ways to pass them. Those without names get their families' or numbers."""
    given = [*(fits if isinstance(fits, list | tuple) else [fits]), *more]
    if not isinstance(fits, Mapping) or more:
        fits = by_family(given) or {f"Model {place}": fit for place, fit in enumerate(given, 1)}
    named = [(str(name), fit) for name, fit in fits.items()]
    if (
        not named
        or len(dict(named)) < len(named)
        or not all(isinstance(fit, Fit | Stack) for _, fit in named)
    ):
        raise SpecificationError(
            "Pass a result of ms.fit, a list of them, or a dict of them with distinct names."
        )
    return dict(named)


def summarise(result: FitTable) -> Summary:
    fits = list(result.fits.values())
    stars = ", ".join(f"{'*' * (i + 1)} p < {level}" for i, level in enumerate(STAR_LEVELS))
    key = [f"{stars}, for a null value of 0."] if result.stars else []
    if len(fits) == 1 and not result.stars:
        return Summary(
            "", [single.coefficient_table(fits[0], result.digits)], [_about(fits[0]), *result.notes]
        )
    kind = "Robust standard" if all(map(single.is_robust, fits)) else "Standard"
    notes = [f"{kind} errors are in parentheses.", *key, *described(result.fits), *result.notes]
    return Summary("", [_side_by_side(result)], notes)


def described(named: Mapping[str, Any]) -> list[str]:
    """Which model each name stands for, unless the name says so."""
    fits = list(named.values())
    if list(by_family(fits) or ()) == list(named):
        return [f"The formula is {_formula(fits[0])}."]
    if len({fit.model for fit in fits}) == 1:
        return [f"The model is {fits[0].model}."]
    return [f"{name} is {fit.model}." for name, fit in named.items() if name != fit.model]


def _about(fit: Fit) -> str:
    return f"{fit.model}. {single.size(fit)}. Standard errors: {single.errors(fit)}. {single.NULL}"


def _side_by_side(result: FitTable) -> Table:
    fits, rows = list(result.fits.values()), []
    columns = [
        {name: _cells(row, result) for name, row in single.coefficients(fit).iterrows()} for fit in fits
    ]
    for name in dict.fromkeys(name for column in columns for name in column):
        estimates, errors = zip(*(column.get(name, ("", "")) for column in columns), strict=True)
        rows += [[name, *estimates], ["", *errors]]
    facts = [
        {
            "Observations": f"{fit.nobs:,}",
            "Clusters": f"{fit.n_clusters:,}" if fit.n_clusters else "",
            "Absorbed": ", ".join(absorbing.absorbed) if (absorbing := fit.estimate.absorbing) else "",
            "Strata": f"{len(strata.sizes):,}" if (strata := fit.sampling.strata) and strata.name else "",
            "Subset": fit.sampling.subset or "",
            "Covariance": fit.cov if fit.covariance.lags is None else f"hac({fit.covariance.lags})",
        }
        | single.criteria(fit)
        for fit in fits
    ]
    footer = [
        [name, *(fact[name] for fact in facts)] for name in facts[0] if any(fact[name] for fact in facts)
    ]
    return Table(["", *result.fits], rows + footer, footer_rows=len(footer))


def _cells(row: pd.Series, result: FitTable) -> tuple[str, str]:
    stars = "*" * result.stars * sum(row.pvalue < level for level in STAR_LEVELS)
    error = f"({number(row.se, result.digits)})" + MARK * row.is_long_tailed
    return number(row.estimate, result.digits) + stars, error


def merged_notes(notes: Mapping[str, Sequence[str]]) -> list[str]:
    """Each note once, after the names of the fits that have it, unless they all do."""
    holders = {
        note: [name for name in notes if note in notes[name]] for own in notes.values() for note in own
    }
    shared = [note for note, names in holders.items() if len(names) == len(notes)]
    return shared + [f"{listing(names)}: {note}" for note, names in holders.items() if note not in shared]


def _inert(text: str) -> str:
    """A spreadsheet set to semicolons splits the cell there, so what follows one is guarded too."""
    return re.sub(r"""(?:^|(?<=;))(?=[\s"]*[=+\-@])""", "'", printable(text))
