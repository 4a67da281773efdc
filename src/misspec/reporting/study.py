"""A simulation study: rejection rates, and level-power curves."""

import itertools
from typing import Any

import numpy as np

from misspec.inference.study import Study
from misspec.reporting.figures import BLUE, GREEN, GREY, ORANGE, RED, axes, literal
from misspec.reporting.summary import Summary, Table

STYLES = tuple(itertools.product(("-", "--", ":"), (BLUE, ORANGE, GREEN, RED)))
"""The line and colour of each test's curve."""


def summarise(result: Study) -> Summary:
    rates = result.rates
    kinds = [kind for kind in ("level", "power") if kind in rates]
    rows = [
        [test, f"{100 * nominal:g}", *(f"{100 * row[k]:.1f} ± {100 * row[k + '_se']:.1f}" for k in kinds)]
        for (test, nominal), row in rates.iterrows()
    ]
    body: list[str | Table] = [
        "Rejections in percent, with Monte Carlo standard errors.",
        Table(["test", "nominal", *kinds], rows),
    ]
    if result.auroc is not None:
        areas = [[test, f"{row.auroc:.3f} ± {row.se:.3f}"] for test, row in result.auroc.iterrows()]
        body += [
            Table(["test", "AUROC"], areas),
            "Power means little where the level is wrong. AUROC allows for that.",
        ]
    runs = max(len(each) for each in (result.null, result.alternative) if each is not None)
    return Summary(f"Simulation study of {runs:,} runs for each process", body, result.notes)


def plot(result: Study, ax: Any = None) -> Any:
    """Power against the level found or, with one process, its rejections against the nominal level."""
    ax = axes(ax, 5.2, 4.8)
    ax.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
    only: Any = result.alternative if result.null is None else result.null
    for test, (style, colour) in zip(result.tests, itertools.cycle(STYLES)):
        if result.auroc is not None:
            curve = result.curve(test)
            label = f"{test} (AUROC {result.auroc.auroc[test]:.2f})"
            x, y = np.r_[0, curve.level], np.r_[0, curve.power]
        else:
            pvalues, label = np.sort(only[test].dropna()), test
            x, y = np.r_[0, pvalues, 1], np.r_[0, np.arange(1, len(pvalues) + 1) / len(pvalues), 1]
        steps = "steps-post" if result.auroc is None else "default"
        ax.plot(x, y, style, color=colour, label=literal(label), drawstyle=steps)
    labels = ("nominal level", "share rejected") if result.auroc is None else ("level found", "power")
    ax.set(xlabel=labels[0], ylabel=labels[1], xlim=(0, 1), ylim=(0, 1.01))
    ax.legend(handles=ax.lines[1:], loc="lower right", frameon=False, fontsize="small")
    return ax
