"""The estimates of many groups, such as subjects, with a panel for each parameter."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from misspec.errors import LimitError, require_choice
from misspec.inference.stack import Stack
from misspec.reporting.figures import BLUE, GREY, axes, literal, tick_label

MOST_PANELS = 12
"""The limit on parameters in one plot."""
MOST_NAMED_GROUPS = 60
"""The names of more would overlap."""


def plot_by_group(result: Stack, ax: Any, terms: Sequence[str] | None, confidence_level: float) -> Any:
    """The panels divide the axes, and are its `child_axes`. A single parameter is drawn on them directly."""
    known = list(result.by_group)
    names = known if terms is None else [terms] if isinstance(terms, str) else list(terms)
    for name in names:
        require_choice("parameter", name, known)
    if not 0 < len(names) <= MOST_PANELS:
        raise LimitError(
            f"This plot shows 1 to {MOST_PANELS} parameters, not {len(names):,}. Choose with terms."
        )
    ends = {
        group: fit.conf_int(confidence_level).assign(estimate=fit.params)
        for group, fit in result.fits.items()
    }
    table = pd.concat(ends).swaplevel()

    ax = axes(ax, max(2.4 * len(names), 4), 1.2 + 0.13 * min(len(ends), MOST_NAMED_GROUPS))
    panels = [ax]
    if len(names) > 1:
        ax.set_axis_off()
        width = 1 / len(names)
        panels = [axes(ax.inset_axes(((j + 0.2) * width, 0, 0.8 * width, 1))) for j in range(len(names))]
    for panel, name in zip(panels, names, strict=True):
        _draw(panel, name, table.loc[name].sort_values("estimate"))
    ax.set_title(f"Estimates with {100 * confidence_level:g}% intervals, and their median", fontsize="medium")
    return ax


def _draw(panel: Any, name: str, rows: pd.DataFrame) -> None:
    places = np.arange(len(rows))
    panel.axvline(rows.estimate.median(), color=GREY, linewidth=0.8, zorder=0)
    panel.hlines(places, rows.lower, rows.upper, color=BLUE, linewidth=1)
    panel.plot(rows.estimate, places, "o", color=BLUE, markersize=3)
    shown = places if len(rows) <= MOST_NAMED_GROUPS else places[:0]
    panel.set_yticks(shown, [tick_label(group) for group in rows.index[shown]], fontsize="x-small")
    reach = 3 * (rows.upper - rows.lower).median()
    if reach > 0:  # one very wide interval must not flatten the others
        low, high = panel.get_xlim()
        panel.set_xlim(max(low, rows.estimate.min() - reach), min(high, rows.estimate.max() + reach))
    panel.set(xlabel=literal(name), ylim=(-1, len(rows)))
