"""The units' pulls on the estimates: the largest as a table, and all of them as strips of points."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from misspec.inference.influence.long_tails import MARK
from misspec.inference.influence.pulls import Influence
from misspec.reporting.figures import BLUE, GREY, RED, axes, literal, tick_label
from misspec.reporting.fit import chosen_terms, with_marks
from misspec.reporting.summary import Summary, Table, number

MOST_POINTS = 1000
"""How many of a parameter's largest pulls are drawn. A band stands for the rest."""
JITTER = 0.16
"""How far a point may be from its line, in lines."""


def summarise(result: Influence) -> Summary:
    table, unit = result.table, result.unit
    rows = [
        [
            name,
            "-" if np.isnan(share) else str(label),
            *map(number, (estimate, without)),
            number(standardized, 2),
            "-" if np.isnan(share) else f"{share:.0%}",
        ]
        for name, estimate, label, without, standardized, share, _ in table.itertuples()
    ]
    header = ["", unit, "estimate", "without it", "pull / se", "share of variance"]
    body: list[str | Table] = [
        f"For each estimate, the {unit} that pulls it most, of {len(result.pulls):,}.",
        with_marks(Table(header, rows, text_columns=2), table.is_long_tailed),
    ]
    return Summary(f"Influence in {result.fit.model}", body, result.fit.long_tails.notes)


def plot(result: Influence, ax: Any = None, terms: Sequence[str] | None = None) -> Any:
    """A strip of points for each parameter, with the largest pull named. Long-tailed ones are red."""
    fit = result.fit
    names, is_marked = chosen_terms(fit, terms), fit.is_long_tailed.to_dict()
    if terms is None:
        names = [name for name in fit.names if name in names or is_marked[name]]
    ax = axes(ax, height=1.1 + 0.5 * max(len(names), 2))
    ax.axvline(0, color=GREY, linewidth=0.8, zorder=0)
    for place, name in enumerate(names):
        if len(pulls := (result.pulls[name] / fit.se[name]).dropna()):
            _strip(ax, place, pulls, RED if is_marked[name] else BLUE)
    ax.set_yticks(range(len(names)), [tick_label(name) + f" {MARK}" * is_marked[name] for name in names])
    ax.set_ylim(len(names) - 0.5, -0.6)
    ax.margins(x=0.1)
    ax.set_xlabel(f"Each {literal(result.unit)}'s pull on the estimate, in standard errors")
    return ax


def _strip(ax: Any, place: int, pulls: pd.Series, colour: str) -> None:
    order = np.argsort(-pulls.abs().to_numpy())
    drawn, rest = pulls.iloc[order[:MOST_POINTS]], pulls.iloc[order[MOST_POINTS:]]
    heights = place + JITTER * np.sin(2.4 * np.arange(len(drawn)))  # the largest is on the line
    ax.plot(drawn, heights, "o", color=colour, markersize=3, alpha=0.5, markeredgewidth=0)
    if len(rest):
        ax.fill_between([rest.min(), rest.max()], place - JITTER, place + JITTER, color=colour, linewidth=0)
    largest = drawn.iloc[0], place
    ax.plot(*largest, "o", color=colour, markersize=5)
    label = tick_label(str(drawn.index[0]))
    ax.annotate(label, largest, (0, 5), textcoords="offset points", ha="center", fontsize="small")
