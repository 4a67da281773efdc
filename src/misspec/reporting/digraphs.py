"""The fitted digraphs of a sequence model, as arcs between the states or as one matrix."""

import itertools
from typing import Any

import numpy as np
lazy from matplotlib.patches import FancyArrowPatch
lazy from matplotlib.path import Path

from misspec.errors import LimitError, listing, require_choice
from misspec.inference.effects.transitions import FittedDigraphs
from misspec.reporting.figures import BLUE, GREEN, GREY, ORANGE, RED, axes, literal
from misspec.reporting.summary import Summary, Table, number

READABLE_ARCS = 150
"""With more edges than this, a digraph is drawn as a matrix by default."""
MOST_ARCS = 2000
"""The limit on edges drawn as arcs."""
MOST_TICKS = 30
"""The most states to name along an axis."""
COLOURS = (BLUE, ORANGE, GREEN, RED, "#CC79A7", "#56B4E9", "#000000", GREY)
"""One for each digraph, from Okabe and Ito's palette."""


def summarise(result: FittedDigraphs) -> Summary:
    rows = [
        [
            name,
            number(result.weights[name]),
            f"{np.count_nonzero(effect):,}",
            number(np.abs(effect.to_numpy()).max()),
        ]
        for name, effect in result.effects.items()
    ]
    notes = [f"Averaged over the sequences: {listing(result.averaged)}."] if result.averaged else []
    return Summary("Fitted digraphs", [Table(["", "weight", "edges", "largest effect"], rows)], notes)


def plot(result: FittedDigraphs, ax: Any = None, kind: str | None = None) -> Any:
    """`kind` is "arcs" or "matrix". By default it is arcs, unless there are too many to read."""
    n_edges = sum(np.count_nonzero(effect) for effect in result.effects.values())
    kind = kind or ("arcs" if n_edges <= READABLE_ARCS else "matrix")
    require_choice("plot", kind, ("arcs", "matrix"))
    if kind == "arcs" and n_edges > MOST_ARCS:
        raise LimitError(
            f"There are {n_edges:,} edges, and at most {MOST_ARCS:,} are drawn. Use kind='matrix'."
        )
    return _arcs(result, axes(ax, 8.0, 4.4)) if kind == "arcs" else _matrix(result, axes(ax, 5.8, 4.8))


def _arcs(result: FittedDigraphs, ax: Any) -> Any:
    """Forward edges arch above the line of states, and backward ones below."""
    total, keys, heights = result.total, [], [-0.15, 0.15]
    strongest = max(np.abs(effect.to_numpy()).max() for effect in result.effects.values())
    drawn = np.zeros(total.shape)
    for (name, table), colour in zip(result.effects.items(), itertools.cycle(COLOURS)):
        effect, weight = table.to_numpy(), result.weights[name]
        for source, target in zip(*np.nonzero(effect), strict=True):
            size, lag = effect[source, target], target - source
            rise = np.copysign(max(abs(lag), 0.6) ** 0.6 + 0.3 * drawn[source, target], lag)
            style = {"color": colour, "lw": 0.4 + 2 * abs(size) / strongest, "ls": "-" if size > 0 else ":"}
            path = _arc(source, target, rise)
            ax.add_patch(FancyArrowPatch(path=path, arrowstyle="-|>", mutation_scale=9, **style))
            drawn[source, target] += 1
            heights.append(rise)
        keys += ax.plot([], [], "-" if weight > 0 else ":", color=colour)
    ax.plot(range(len(total)), np.zeros(len(total)), "o", color=GREY, markersize=3)
    _name_states(ax.xaxis, total.index)
    ax.set(xlim=(-0.7, len(total) - 0.3), ylim=(1.08 * min(heights), 1.08 * max(heights)), yticks=[])
    ax.set_xlabel("State (forward edges above, backward below)")
    ax.spines["left"].set_visible(False)
    labels = [f"{literal(name)}: {number(weight, 3)}" for name, weight in result.weights.items()]
    ax.legend(keys, labels, title="Weight", frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _arc(source: int, target: int, rise: float) -> Any:
    """Its ends are drawn in a little, so that arrowheads stay clear of the arcs that leave a state."""
    inset, bulge, top = 0.08 * np.sign(target - source), 0.6 * (source == target), rise / 0.75
    start, end = source + inset, target - inset
    corners = [(start, 0), (start - bulge, top), (end + bulge, top), (end, 0)]
    return Path(corners, [Path.MOVETO, *[Path.CURVE4] * 3])


def _matrix(result: FittedDigraphs, ax: Any) -> Any:
    total = result.total
    limit = np.abs(total.to_numpy()).max()
    image = ax.imshow(total.to_numpy(), cmap="RdBu_r", vmin=-limit, vmax=limit)
    ax.figure.colorbar(image, ax=ax, label="Added to the logit, over all digraphs")
    _name_states(ax.xaxis, total.columns)
    _name_states(ax.yaxis, total.index)
    ax.set(xlabel="To", ylabel="From")
    return ax


def _name_states(axis: Any, states: Any) -> None:
    places = range(0, len(states), -(-len(states) // MOST_TICKS))
    labels = [literal(states[place]) for place in places]
    is_tight = axis.axis_name == "x" and len(labels) * max(map(len, labels)) > 60
    axis.set_ticks(places, labels, fontsize=8, rotation=90 * is_tight)
