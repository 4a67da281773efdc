"""Many models in order of TIC."""

import math
from typing import Any

import numpy as np

from misspec.inference.comparison.ranking import Ranking
from misspec.reporting.comparison import shortened, size_of
from misspec.reporting.figures import BLUE, GREY, axes
from misspec.reporting.summary import Summary, Table, pvalue
from misspec.reporting.tables import described

PAIRS_SHOWN = 15
"""With more pairs, their table is left out."""


def summarise(result: Ranking) -> Summary:
    size = size_of(next(iter(result.comparisons.values())))
    body: list[str | Table] = [result.verdict, _models(result)]
    notes = [
        *described(result.fits),
        "Each interval is for one model's TIC minus the lowest. It is not adjusted for the number of models, "
        "and nested pairs have none.",
        *result.notes,
    ]
    if len(result.pairs) <= PAIRS_SHOWN:
        body.append(_pairs(result))
    else:
        notes.append(f"The {len(result.pairs):,} pairwise tests are in .pairs, and in the JSON.")
    return Summary(f"{len(result.table)} models of {size}, by TIC", body, notes)


def _places(result: Ranking) -> dict[str, int]:
    return {name: place for place, name in enumerate(result.table.index, 1)}


def _models(result: Ranking) -> Table:
    places, pairs, level = _places(result), result.pairs, f"{100 * (1 - result.alpha):g}%"
    rows = []
    for name, row in result.table.iterrows():
        own = pairs[((pairs["first"] == name) | (pairs["second"] == name)) & (pairs.closer != name)]
        beaten_by = ", ".join(map(str, sorted(places[closer] for closer in own.closer.dropna())))
        numbers = (
            "-" if math.isnan(v) else f"{v:,.1f}" for v in row[["tic", "difference", "lower", "upper"]]
        )
        rows.append([f"{places[name]}. {name}", f"{row.k:.0f}", *numbers, beaten_by or "none"])
    header = ["model", "k", "TIC", "excess", f"{level} low", f"{level} high", "beaten by"]
    if "n_favouring" not in result.table:
        return Table(header, rows)
    counts = result.table.n_favouring
    return Table([*header, "best in"], [[*row, f"{n:,}"] for row, n in zip(rows, counts, strict=True)])


def _pairs(result: Ranking) -> Table:
    places, rows = _places(result), []
    for row in result.pairs.itertuples():
        bound = "<=" * result.comparisons[row.first, row.second].test.is_bound
        closer = str(places.get(row.closer, "cannot tell"))
        pvalues = [bound + pvalue(p) for p in (row.pvalue, row.adjusted_pvalue)]
        cells = [row.relation, row.method, *pvalues, closer]
        rows.append((sorted((places[row.first], places[row.second])), cells))
    header = ["pair", "relation", "test", "p", "Holm p", "closer"]
    return Table(header, [[f"{a} and {b}", *cells] for (a, b), cells in sorted(rows)], 3)


def plot(result: Ranking, ax: Any = None) -> Any:
    """Each model's TIC above the lowest, with its interval."""
    table = result.table
    ax = axes(ax, height=1.6 + 0.35 * len(table))
    places, is_beaten = np.arange(len(table)), table.n_beaten_by.to_numpy() > 0
    for own, colour, label in (
        (~is_beaten, BLUE, "beaten by no other"),
        (is_beaten, GREY, "beaten by another"),
    ):
        if own.any():
            ax.hlines(places[own], table.lower[own], table.upper[own], color=colour)
            ax.plot(table.difference[own], places[own], "o", color=colour, label=label)
    ax.axvline(0, color=GREY, linewidth=0.8, zorder=0)
    ax.set_yticks(places, [shortened(name) for name in table.index])
    ax.set(ylim=(len(table) - 0.5, -0.5))
    ax.set_xlabel(f"TIC above the lowest ({100 * (1 - result.alpha):g}% intervals)")
    ax.legend(frameon=False, fontsize="small", loc="upper right")
    return ax
