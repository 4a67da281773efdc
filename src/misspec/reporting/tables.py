"""One table of estimates for one or many fits."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from misspec.core.capabilities import HasGroups, HasResponse
from misspec.errors import SpecificationError, listing
from misspec.inference.estimates import Fitted
from misspec.inference.fit import Fit
from misspec.inference.hypotheses.delta import Delta
from misspec.inference.influence.long_tails import MARK
from misspec.inference.stack import Stack
from misspec.reporting import fit as single
from misspec.reporting.markup import as_latex, as_markdown
from misspec.reporting.summary import Summary, Table, number, pvalue
from misspec.reporting.table_rows import (
    PLAIN,
    Column,
    Names,
    chosen_rows,
    exponentiated,
    numbers_of,
    row_labels,
)
from misspec.reporting.text import printable
from misspec.result import Result
lazy from misspec.inference.effects.marginal import Effects

STAR_LEVELS = (0.05, 0.01, 0.001)
"""An estimate gets a star for each that its p-value is under."""

Fits = Fit | Stack | Sequence[Fit | Stack] | Mapping[Any, Fit | Stack]


@dataclass(frozen=True, eq=False, repr=False)
class FitTable(Result):
    """Prints as text, and shows as HTML in a notebook."""

    fits: Mapping[str, Column]
    frames: Mapping[str, pd.DataFrame]
    """For each column, the numbers of the rows that are shown, by their labels."""
    labels: tuple[str, ...]
    """Of all the rows, in order."""
    notes: tuple[str, ...]
    digits: int = 4
    stars: bool = False

    view = "tables"
    exported = ("fits", "frames", "notes")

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
        return pd.concat(self.frames, names=["model", "term"]).reset_index()

    def to_csv(self) -> str:
        """The rows of `to_frame`. A name that a spreadsheet would run gets a leading apostrophe."""
        frame = self.to_frame()
        frame[["model", "term"]] = frame[["model", "term"]].map(_inert)
        return frame.to_csv(index=False, lineterminator="\n")


def table(
    fits: Fits | Delta,
    *more: Fit | Stack | Delta,
    exponentiate: bool = False,
    keep: Names | None = None,
    drop: Names | None = None,
    labels: Mapping[str, str] | None = None,
    digits: int = 4,
    stars: bool = False,
) -> FitTable:
    """A table of estimates, to print or to turn into Markdown, LaTeX, HTML, CSV or a DataFrame.

    Parameters
    ----------
    fits, *more
        A fit, several fits, or a dict of them by name. A stack gives a column for each group. Results of
        `marginal_effects` and `delta` can stand among them.
    exponentiate
        Give odds, rate, hazard and time ratios, each with its coefficient's interval and test. Other rows,
        such as intercepts and dispersions, stay as they are.
    keep, drop
        The parameters or whole terms, such as "C(state)", to show in that order, or to leave out.
    labels
        What to call parameters, or the categories whose levels they are.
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
    named = by_name(fits, more, Fit | Stack | Delta)
    pairs: list[tuple[str, Column]] = []
    for name, fit in named.items():
        prefix = f"{name}: " * (len(named) > 1)
        is_stack = isinstance(fit, Stack)
        pairs += [(prefix + group, part) for group, part in fit.fits.items()] if is_stack else [(name, fit)]
    if len(columns := dict(pairs)) < len(pairs):
        raise SpecificationError("Two columns of the table would have the same name. Rename one fit.")

    frames = {name: numbers_of(column) for name, column in columns.items()}
    every = [row for frame in frames.values() for row in frame.index]
    if exponentiate:
        frames = {name: exponentiated(columns[name], frame) for name, frame in frames.items()}
        if all((frame.scale == PLAIN).all() for frame in frames.values()):
            raise SpecificationError(
                "No estimate here is the log of a ratio. Remove exponentiate, and for ratios of expected "
                "responses, use ms.marginal_effects(fit, ratio=True)."
            )
    shown = row_labels(chosen_rows(list(columns.values()), keep, drop), every, labels or {})
    for name, frame in frames.items():
        order = frame.index if keep is None else list(shown)
        frames[name] = frame.loc[[row for row in order if row in shown and row in frame.index]].rename(shown)

    notes = merged_notes({name: _notes(fit) for name, fit in named.items()})
    if n_hidden := len(set(every)) - len(shown):
        notes.append(f"{n_hidden:,} other estimate{' is' if n_hidden == 1 else 's are'} not shown.")
    unlike = _unlike([fit for fit in named.values() if not isinstance(fit, Delta)])
    return FitTable(columns, frames, tuple(shown.values()), (*unlike, *notes), digits, stars)


def _notes(column: Fit | Stack | Delta) -> Sequence[str]:
    return column.summary().notes if isinstance(column, Delta) else column.notes


def _unlike(fits: Sequence[Fit | Stack]) -> list[str]:
    """A warning, if the criteria at the foot of the table are not on one scale."""
    responses = set()
    for estimate in (fit.parts[0].estimate for fit in fits):
        model, rows = estimate.model, estimate.sample.thinned(1).table
        if isinstance(model, HasGroups):
            rows, model = model.rows(rows), model.regression
        if isinstance(model, HasResponse) and (response := model.response(rows)):
            responses.add((response.name, response.discrete))
    if len(responses) > 1:
        reason = "explain different responses, or one in different ways"
    elif len({sum(map(_n_rows, fit.parts)) for fit in fits}) > 1:
        reason = "use different rows"
    elif len({fit.nobs for fit in fits}) > 1:
        return ["The models' BIC and TIC rest on different groups, and cannot be compared here. Use rank."]
    else:
        return []
    return [f"The models {reason}, so the log-likelihoods and criteria here cannot be compared."]


def _n_rows(fit: Fitted) -> int:
    """The observations, or where those are groups, the rows in them."""
    model, sample = fit.estimate.model, fit.estimate.sample
    if not isinstance(model, HasGroups):
        return sample.nobs
    return sample.total(lambda block: len(model.rows(block)), fit.estimate.model.hints.block_rows)


def _formula(fit: Fit) -> str:
    return fit.model.partition(": ")[2]


def by_family(fits: Sequence[Any]) -> dict[str, Fit] | None:
    """The fits by the names of their families, if they have one formula and those tell them apart."""
    if len(fits) < 2 or not all(isinstance(fit, Fit) and "~" in _formula(fit) for fit in fits):
        return None
    named = {fit.model.partition(": ")[0]: fit for fit in fits}
    return named if len(named) == len(fits) and len(set(map(_formula, fits))) == 1 else None


def named_fits(fits: Any, *more: Any) -> dict[str, Fit | Stack]:
    return by_name(fits, more, Fit | Stack)


def by_name(fits: Any, more: Sequence[Any], kinds: Any) -> dict[str, Any]:
    """Results from any of the ways to pass them. Those without names get their families' or numbers."""
    given = [*(fits if isinstance(fits, list | tuple) else [fits]), *more]
    if not isinstance(fits, Mapping) or more:
        fits = by_family(given) or {f"Model {place}": fit for place, fit in enumerate(given, 1)}
    named = [(str(name), fit) for name, fit in fits.items()]
    if not named or len(dict(named)) < len(named) or not all(isinstance(fit, kinds) for _, fit in named):
        raise SpecificationError(
            "Pass a result of ms.fit, a list of them, or a dict of them with distinct names."
        )
    return dict(named)


def summarise(result: FitTable) -> Summary:
    fits = {name: fit for name, fit in result.fits.items() if isinstance(fit, Fit)}
    others = [
        f"{name} is {_of_delta(each)}." for name, each in result.fits.items() if isinstance(each, Delta)
    ]
    frame, *more = result.frames.values()
    has_ratios = "scale" in frame
    if fits and not more and not result.stars:
        about = _about(*fits.values()) + " For a ratio, that is of its log." * has_ratios
        table = (
            _intervals(frame, result.digits)
            if has_ratios
            else single.rows_table(frame, result.digits, *fits.values())
        )
        return Summary("", [table], [about, *result.notes])
    if others and not more and not result.stars:
        (found,) = result.fits.values()
        assert isinstance(found, Delta)
        about = f"These are {_of_delta(found)}. Covariance: {found.covariance}."
        return Summary("", [_intervals(frame, result.digits)], [about, *result.notes])
    stars = ", ".join(f"{'*' * (i + 1)} p < {level}" for i, level in enumerate(STAR_LEVELS))
    is_plain = not has_ratios and not others
    null = "a null value of 0" if is_plain else "a null value of 0, or of 1 for a ratio"
    key = [f"{stars}, for {null}."] if result.stars else []
    is_robust = bool(fits) and all(map(single.is_robust, fits.values()))
    if has_ratios:
        spread = [f"{'Robust ' * is_robust}95% intervals are in brackets.", *_scales(result)]
    else:
        spread = [f"{'Robust standard' if is_robust else 'Standard'} errors are in parentheses."]
    models = (
        described(fits) if fits and not others else [f"{name} is {fit.model}." for name, fit in fits.items()]
    )
    return Summary("", [_side_by_side(result)], [*spread, *key, *models, *others, *result.notes])


def _of_delta(found: Delta) -> str:
    if not isinstance(found, Effects):
        return "from the delta method"
    kind = "ratios of average responses" if found.is_ratio else "average marginal effects"
    return f"the {kind} in {found.model}"


def _scales(result: FitTable) -> list[str]:
    """For each column, what its commonest kind of ratio is, and which rows are of other kinds."""
    each = {}
    for name, frame in result.frames.items():
        kinds = sorted(
            dict.fromkeys(frame.scale), key=lambda kind: (kind == PLAIN, -(frame.scale == kind).sum())
        )
        rest = [f"{listing(frame.index[frame.scale == kind])} ({_in_words(kind)})" for kind in kinds[1:]]
        but = f", except for {'; '.join(rest)}" if rest else ""
        each[name] = [f"Each value is {_in_words(kind)}{but}." for kind in kinds[:1]]
    return merged_notes(each)


def _in_words(scale: str) -> str:
    return "not exponentiated" if scale == PLAIN else f"the {scale}"


def _intervals(frame: pd.DataFrame, digits: int) -> Table:
    """Ratios are named, and other estimates get their errors."""
    words = ["scale"] if "scale" in frame else []
    numbers = ["estimate", *([] if words else ["se"]), "lower", "upper"]
    rows = [
        [str(name), *row[words], *(number(value, digits) for value in row[numbers]), pvalue(row.pvalue)]
        for name, row in frame.iterrows()
    ]
    middle = ["scale", "value"] if words else ["estimate", "se"]
    table = Table(["", *middle, "95% low", "95% high", "p"], rows, text_columns=1 + len(words))
    return single.with_marks(table, frame.is_long_tailed)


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
    columns = [
        {name: _cells(row, result) for name, row in frame.iterrows()} for frame in result.frames.values()
    ]
    rows = []
    for name in result.labels:
        estimates, errors = zip(*(column.get(name, ("", "")) for column in columns), strict=True)
        rows += [[name, *estimates], ["", *errors]]
    facts = [_facts(fit) if isinstance(fit, Fit) else {} for fit in result.fits.values()]
    names = [name for name in max(facts, key=len) if any(fact.get(name) for fact in facts)]
    footer = [[name, *(fact.get(name, "") for fact in facts)] for name in names]
    return Table(["", *result.fits], rows + footer, footer_rows=len(footer))


def _facts(fit: Fit) -> dict[str, str]:
    return {
        "Observations": f"{_n_rows(fit):,}",
        "Groups": f"{fit.nobs:,}" if fit.sampling.group else "",
        "Clusters": f"{fit.n_clusters:,}" if fit.n_clusters else "",
        "Absorbed": ", ".join(absorbing.absorbed) if (absorbing := fit.estimate.absorbing) else "",
        "Strata": f"{len(strata.sizes):,}" if (strata := fit.sampling.strata) and strata.name else "",
        "Subset": fit.sampling.subset or "",
        "Covariance": fit.cov if fit.covariance.lags is None else f"hac({fit.covariance.lags})",
    } | single.criteria(fit)


def _cells(row: pd.Series, result: FitTable) -> tuple[str, str]:
    stars = "*" * result.stars * sum(row.pvalue < level for level in STAR_LEVELS)
    estimate, se, lower, upper = (
        number(row[name], result.digits) for name in ("estimate", "se", "lower", "upper")
    )
    spread = f"[{lower}, {upper}]" if "scale" in row else f"({se})"
    return estimate + stars, spread + MARK * row.is_long_tailed


def merged_notes(notes: Mapping[str, Sequence[str]]) -> list[str]:
    """Each note once, after the names of the fits that have it, unless they all do."""
    holders = {
        note: [name for name in notes if note in notes[name]] for own in notes.values() for note in own
    }
    shared = [note for note, names in holders.items() if len(names) == len(notes)]
    return shared + [f"{listing(names)}: {note}" for note, names in holders.items() if note not in shared]


def effects_as_csv(effects: pd.DataFrame) -> str:
    """A fit's `absorbed_effects`, with its text guarded as in a table."""
    frame = effects.reset_index().map(lambda cell: _inert(cell) if isinstance(cell, str) else cell)
    return frame.to_csv(index=False, lineterminator="\n")


def _inert(text: str) -> str:
    """A spreadsheet set to semicolons splits the cell there, so what follows one is guarded too."""
    return re.sub(r"""(?:^|(?<=;))(?=[\s"]*[=+\-@])""", "'", printable(text))
