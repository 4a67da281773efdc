"""Observed against predicted steps of a sequence model."""

from typing import Any

import numpy as np

from misspec.errors import require_choice
from misspec.inference.effects.transitions import Transitions
from misspec.reporting.figures import BLUE, GREY, ORANGE, axes, literal
from misspec.reporting.summary import Summary, Table, number

LABELLED = 4
"""How many of the worst-fitted transitions are named in the plot."""
MOST_VECTOR_POINTS = 5000
"""More points than this are drawn as one image, which keeps the file small."""


def summarise(result: Transitions) -> Summary:
    rows = [
        [str(source), str(target), f"{observed:,.6g}", number(predicted, 3), f"{residual:+.1f}"]
        for (source, target), observed, predicted, residual in result.misfits().itertuples()
    ]
    note = (
        "Residuals are Freeman and Tukey's. They show where the model is furthest off, and are not tests: "
        "steps are dependent, and these are the largest of many."
    )
    return Summary(
        f"The worst predicted pairs of states, of {result.observed.to_numpy().sum():,.0f} transitions",
        [Table(["from", "to", "observed", "predicted", "residual"], rows, text_columns=2)],
        [note],
    )


def plot(result: Transitions, ax: Any = None, kind: str = "pairs", most_lag: int = 8) -> Any:
    """`kind` is "pairs", with a point for each pair of states, or "lag", for the lag-CRP curve."""
    require_choice("plot", kind, ("pairs", "lag"))
    return _pairs(result, axes(ax, 5.0, 4.8)) if kind == "pairs" else _lags(result, axes(ax), most_lag)


def _pairs(result: Transitions, ax: Any) -> Any:
    was_open = result.possible.to_numpy() > 0
    predicted, observed = result.predicted.to_numpy()[was_open], result.observed.to_numpy()[was_open]
    top = 1.15 * max(predicted.max(initial=1), observed.max(initial=1), result.first.to_numpy().max())
    ax.plot([0, top], [0, top], color=GREY, linewidth=0.8)
    style = {"s": 16, "alpha": 0.6, "linewidths": 0, "clip_on": False}
    is_crowded = len(observed) > MOST_VECTOR_POINTS
    ax.scatter(predicted, observed, color=BLUE, label="pair of states", rasterized=is_crowded, **style)
    ax.scatter("predicted", "observed", data=result.first, c=ORANGE, marker="s", label="first step", **style)
    placed: list[Any] = []
    for (source, target), count, prediction, _ in result.misfits(LABELLED).itertuples():
        place = np.sqrt(np.array([prediction, count]) / top)
        if not any((np.abs(place - other) < [0.2, 0.035]).all() for other in placed):
            placed.append(place)
            label = f"{literal(source)} → {literal(target)}"
            ax.annotate(label, (prediction, count), xytext=(4, 2), textcoords="offset points", fontsize=8)
    # A square root evens out the noise of counts.
    root = (lambda x: np.sign(x) * np.sqrt(np.abs(x)), lambda x: x * np.abs(x))
    ax.set_xscale("function", functions=root)
    ax.set_yscale("function", functions=root)
    ticks = sorted({float(f"{value:.1g}") for value in np.linspace(0, np.sqrt(0.8 * top), 7) ** 2})
    ax.set(xticks=ticks, yticks=ticks, xlim=(0, top), ylim=(0, top))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.yaxis.set_major_formatter("{x:g}")
    ax.set(xlabel="Predicted count (square-root scale)", ylabel="Observed count")
    ax.legend(frameon=False, loc="lower right")
    return ax


def _lags(result: Transitions, ax: Any, most_lag: int) -> Any:
    most_lag = min(most_lag, len(result.observed) - 1)
    shares = result.by_lag.reindex(range(-most_lag, most_lag + 1))
    ax.plot(shares.index, shares["predicted"], color=ORANGE, marker="_", label="predicted")
    ax.plot(shares.index, shares["observed"], "o", color=BLUE, label="observed")
    ax.set(xlabel="Lag", ylabel="Chance of the lag when it is open", ylim=(0, None))
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.legend(frameon=False)
    return ax
