"""The groups' own effects: the extreme ones as a table, and all of them as a caterpillar plot."""

from typing import Any

import numpy as np

from misspec.errors import require_choice
from misspec.inference.hierarchical.group_effects import GroupEffects
from misspec.reporting.figures import BLUE, GREY, axes, literal, tick_label
from misspec.reporting.summary import Summary, Table, number

SHOWN_AT_EACH_END = 5
"""How many of an effect's lowest and highest groups are printed."""
MOST_LABELS = 40
"""A plot of more groups does not name them."""


def summarise(result: GroupEffects) -> Summary:
    body = list[str | Table]()
    for effect in result.table.index.unique("effect"):
        table = result.table.loc[effect].sort_values("estimate")
        rows = [[_name(group), *map(number, values)] for group, *values in table.itertuples()]
        if (hidden := len(rows) - 2 * SHOWN_AT_EACH_END) > 1:
            rows[SHOWN_AT_EACH_END:-SHOWN_AT_EACH_END] = [[f"({hidden:,} more)", *[""] * table.shape[1]]]
        body.append(Table([effect, "estimate", "se", "95% low", "95% high", *table.columns[4:]], rows))
    note = (
        "Each is the mean of a group's effect given its rows, and so is shrunk towards 0. The intervals are "
        "valid only if the model is right, and for groups on average."
    )
    if "value" in result.table:
        note += " They are on the scale where the effects are normal, and value is the group's own parameter."
    return Summary(f"Group effects in {result.model}", body, [note])


def plot(result: GroupEffects, ax: Any = None, effect: str | None = None) -> Any:
    """The groups in the order of one effect, by default the first, each with its interval."""
    effects = list(result.table.index.unique("effect"))
    effect = effects[0] if effect is None else effect
    require_choice("effect", effect, effects)
    table = result.table.loc[effect].sort_values("estimate")
    places, is_named = np.arange(len(table)), len(table) <= MOST_LABELS
    ax = axes(ax, height=1.2 + 0.2 * len(table) if is_named else 5.0)
    ax.axvline(0, color=GREY, linewidth=0.8)
    ax.hlines(places, table.lower, table.upper, color=BLUE, linewidth=1 if is_named else 0.4, alpha=0.6)
    ax.plot(table.estimate, places, "o", color=BLUE, markersize=4 if is_named else 1.5)
    ax.set_yticks(*((places, [tick_label(_name(group)) for group in table.index]) if is_named else ([],)))
    ax.set_xlabel(f"{literal(effect)}, with 95% interval")
    return ax


def _name(group: object) -> str:
    return ":".join(map(str, group)) if isinstance(group, tuple) else str(group)
