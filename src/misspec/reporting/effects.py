"""Average marginal effects, as a table or as points with intervals."""

from typing import Any

import numpy as np

from misspec.inference.effects.marginal import Effects
from misspec.inference.hypotheses.delta import Delta
from misspec.reporting import hypotheses
from misspec.reporting.figures import BLUE, GREY, axes, literal
from misspec.reporting.summary import Summary


def summarise(result: Effects) -> Summary:
    plain = hypotheses.summarise.dispatch(Delta)(result)
    rows = "take those rows as fixed" if result.fixed_rows else "include the sampling of those rows"
    kind = "Ratios of" if result.is_ratio else "Changes in"
    what = f"{kind} the expected response, averaged over {result.averaged_over}. The errors {rows}."
    return Summary(f"Marginal effects in {result.model}", [what, *plain.body], [*plain.notes, *result.notes])


def plot(result: Effects, ax: Any = None, confidence_level: float = 0.95) -> Any:
    interval, places = result.conf_int(confidence_level), np.arange(len(result.params))
    ax = axes(ax, height=1.2 + 0.3 * len(places))
    ax.axvline(float(result.is_ratio), color=GREY, linewidth=0.8)
    ax.hlines(places, interval.lower, interval.upper, color=BLUE)
    ax.plot(result.params, places, "o", color=BLUE)
    ax.set_yticks(places, list(map(literal, result.params.index)))
    ax.set_ylim(len(places) - 0.5, -0.5)
    kind = (
        "Ratio of average expected responses"
        if result.is_ratio
        else "Average change in the expected response"
    )
    ax.set_xlabel(f"{kind}, with {100 * confidence_level:g}% interval")
    return ax
