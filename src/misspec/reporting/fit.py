"""A fit or a stack of fits: robust errors beside the classical ones."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.capabilities import HasLinearPredictors
from misspec.errors import LimitError, SpecificationError, listing, require_choice
from misspec.inference.choices import CLASSICAL_COVARIANCES
from misspec.inference.estimates import Estimates
from misspec.inference.fit import Fit
from misspec.inference.influence.long_tails import MARK
from misspec.inference.laws import critical_value
from misspec.inference.stack import Stack
from misspec.reporting.figures import BLUE, GREY, ORANGE, axes, tick_label
from misspec.reporting.groups import plot_by_group
from misspec.reporting.summary import Summary, Table, number, pvalue

NULL = "Each p is for a null value of 0."
"""What a table of coefficients says of its p-values."""
MOST_PLOTTED = 200
"""The limit on parameters in one plot."""
MOST_LISTED_GROUPS = 12
"""A stack of more is printed with a row for each group, and not for each parameter."""
VISIBLE_SHARE = 0.015
"""An interval shorter than this share of the axis cannot be told from its marker."""


def summarise(result: Fit | Stack) -> Summary:
    if isinstance(result, Stack) and len(result.fits) > MOST_LISTED_GROUPS:
        return _many_groups(result)
    if isinstance(result, Stack):
        groups = " ".join(f"{group}: {size(fit)}, {errors(fit)}." for group, fit in result.fits.items())
        return Summary(title(result), [coefficient_table(result), f"{groups} {NULL}"], result.notes)
    body: list[str | Table] = [
        f"{size(result)}. Standard errors: {errors(result)}. {NULL}",
        coefficient_table(result),
        ", ".join(f"{name} {value}" for name, value in criteria(result).items()) + ".",
    ]
    return Summary(title(result), body, result.notes)


def _many_groups(result: Stack) -> Summary:
    """A row for each group, with each error in brackets."""
    columns = list(result.by_group)

    def cell(fit: Fit, name: str) -> str:
        if name not in fit.names:
            return ""
        return (
            f"{number(fit.params[name])} ({number(fit.se[name], 3)}){MARK * bool(fit.is_long_tailed[name])}"
        )

    rows = [[group, *(cell(fit, name) for name in columns)] for group, fit in result.fits.items()]
    spread = result.by_group.agg(["median", "mean", "std"])
    rows += [[str(name), *map(number, row)] for name, row in spread.iterrows()]
    table = Table([":".join(map(str, result.by_group.index.names)), *columns], rows, footer_rows=len(spread))
    covariances = listing(dict.fromkeys(fit.cov for fit in result.parts))
    about = f"{result.nobs:,} {result.parts[0].estimate.model.observations}. Standard errors: {covariances}."
    notes = result.overall_notes
    if n_noted := sum(bool(set(fit.notes) - set(notes)) for fit in result.parts):
        notes += (f"There are further notes on {n_noted:,} of the groups, in notes and in the JSON.",)
    return Summary(title(result), [about, table], notes)


def title(result: Estimates) -> str:
    models = " and ".join(dict.fromkeys(fit.model for fit in result.parts))
    kind = "fits" if result.sharing else "independent fits"
    return models if len(result.parts) == 1 else f"{len(result.parts)} {kind} of {models}"


def size(fit: Fit) -> str:
    return f"{fit.nobs:,} {fit.estimate.model.observations}"


def errors(fit: Fit) -> str:
    law = f"t({fit.df:,.0f})" if math.isfinite(fit.df) else "the normal law"
    exceptions = ", or fewer degrees of freedom where noted" * bool((fit.dfs[fit.se.notna()] < fit.df).any())
    return f"{fit.covariance.description}; tests and intervals use {law}{exceptions}"


def criteria(fit: Fit) -> dict[str, str]:
    values = {"Log-likelihood": fit.loglik, "AIC": fit.aic, "BIC": fit.bic, "TIC": fit.tic}
    return {name: f"{value:,.2f}" for name, value in values.items()}


def is_robust(result: Estimates) -> bool:
    return all(fit.cov not in CLASSICAL_COVARIANCES for fit in result.parts)


def coefficients(result: Estimates, confidence_level: float = 0.95) -> pd.DataFrame:
    """A row for each parameter, with the numbers that tables and plots show."""
    classical = np.concatenate([fit.classical_se for fit in result.parts])
    frame = pd.DataFrame(
        {"estimate": result.params, "se": result.se, "classical_se": classical, "pvalue": result.pvalues}
    )
    return frame.assign(**result.conf_int(confidence_level), is_long_tailed=result.is_long_tailed)


def coefficient_table(result: Estimates) -> Table:
    return rows_table(coefficients(result), 4, result)


def rows_table(frame: pd.DataFrame, digits: int, result: Estimates) -> Table:
    """Of some of the result's `coefficients`."""
    rows = [
        [
            name,
            *(number(value, digits) for value in (estimate, se, classical)),
            number(se / classical, 3),
            pvalue(p),
            *(number(value, digits) for value in interval),
        ]
        for name, estimate, se, classical, p, *interval, _ in frame.itertuples()
    ]
    se = "robust se" if is_robust(result) else "se"
    table = Table(["", "estimate", se, "classical se", "ratio", "p", "95% low", "95% high"], rows)
    return with_marks(table, frame.is_long_tailed)


def with_marks(table: Table, is_long_tailed: pd.Series) -> Table:
    """With a last column that marks these rows, if there are any."""
    if not is_long_tailed.any():
        return table
    rows = [[*row, MARK * is_marked] for row, is_marked in zip(table.rows, is_long_tailed, strict=True)]
    return Table([*table.header, ""], rows)


def plot(
    result: Estimates,
    ax: Any = None,
    terms: Sequence[str] | None = None,
    scale: str = "auto",
    confidence_level: float = 0.95,
    kind: str = "estimates",
) -> Any:
    """Each estimate with its robust interval, and the classical interval below it.

    `scale` is "estimate", or "se" to divide each row by its standard error. "auto" divides only if
    the parameters differ so much in size that some intervals would not be seen. For a stack, the `kind`
    "by_group" gives each parameter a panel of its own, with the groups in order of their estimates.
    """
    require_choice(
        "kind of plot", kind, ("estimates", "by_group") if isinstance(result, Stack) else ("estimates",)
    )
    if isinstance(result, Stack) and kind == "by_group":
        return plot_by_group(result, ax, terms, confidence_level)
    if scale not in ("auto", "estimate", "se"):
        raise SpecificationError(f"scale must be 'auto', 'estimate' or 'se', not {scale!r}.")
    rows = coefficients(result, confidence_level).loc[chosen_terms(result, terms)]
    margin = critical_value(confidence_level) * rows.classical_se
    ends = pd.concat([rows.lower, rows.upper, rows.estimate - margin, rows.estimate + margin, 0 * margin])
    is_divided = scale == "se" or (
        scale == "auto"
        and len(rows) > 1
        and 2 * margin.min() < VISIBLE_SHARE * (ends.max() - ends.min())
        and _gains_from_division(rows)
    )
    unit = rows.se.fillna(rows.classical_se) if is_divided else 1.0

    ax = axes(ax, height=plot_height(len(rows)))
    y, level = np.arange(len(rows)), f"{100 * confidence_level:g}%"
    own = "robust" if is_robust(result) else result.parts[0].cov
    ax.axvline(0, color=GREY, linewidth=0.8, zorder=0)
    for shift, low, high, colour, marker, name in (
        (-0.14, rows.lower, rows.upper, BLUE, "o", own),
        (0.14, rows.estimate - margin, rows.estimate + margin, ORANGE, "s", "classical"),
    ):
        ax.hlines(
            y + shift, low / unit, high / unit, color=colour, linewidth=2, label=f"{name} {level} interval"
        )
        ax.plot(rows.estimate / unit, y + shift, marker, color=colour, markersize=3.5)
    labels = [tick_label(name) + f" {MARK}" * is_marked for name, is_marked in rows.is_long_tailed.items()]
    ax.set_yticks(y, labels)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.set_xlabel(f"estimate, in {own} standard errors" if is_divided else "estimate")
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, fontsize="small")
    return ax


def plot_height(n_terms: int) -> float:
    return 1.1 + 0.33 * max(n_terms, 2)


def effects(result: Estimates) -> list[str]:
    """The parameters to show first: not intercepts, cutpoints or spreads, unless there is nothing else."""
    is_effect: list[bool] = []
    for model in (fit.estimate.specified for fit in result.parts):
        is_effect += (
            map(model.is_effect, model.names)
            if isinstance(model, HasLinearPredictors)
            else [True] * len(model.names)
        )
    return list(itertools.compress(result.names, is_effect)) or list(result.names)


def chosen_terms(result: Estimates, terms: Sequence[str] | None) -> list[str]:
    names = effects(result) if terms is None else [terms] if isinstance(terms, str) else list(terms)
    for name in names:
        require_choice("parameter", name, result.names)
    if not names:
        raise SpecificationError("terms is empty. Name at least one parameter.")
    if len(names) > MOST_PLOTTED:
        raise LimitError(
            f"A plot can show {MOST_PLOTTED} parameters, not {len(names):,}. Choose some with terms."
        )
    return names


def _gains_from_division(rows: pd.DataFrame) -> bool:
    return bool(rows.classical_se.max() > 4 * rows.classical_se.min())
