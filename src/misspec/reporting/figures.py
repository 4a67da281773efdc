"""What all plots share. matplotlib is imported only when one is drawn, and its settings are left alone."""

import base64
import io
import threading
import warnings
from collections.abc import Callable
from typing import Any

lazy import matplotlib.pyplot as plt
lazy import matplotlib.style
lazy from matplotlib.figure import Figure

from misspec.reporting.text import printable

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, GREY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#777777"
LABEL_WIDTH = 26
"""The most characters on a line of a tick's label."""
_MATPLOTLIB = threading.RLock()
"""Its settings and its list of figures are shared by all threads."""


def axes(ax: Any, width: float = 6.4, height: float = 4.0) -> Any:
    """The user's axes, or those of a new figure of this size in inches."""
    if ax is None:
        with _MATPLOTLIB:
            ax = plt.subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def literal(text: object) -> str:
    """A user's text for a label, which matplotlib would read as mathematics between dollar signs."""
    return printable(str(text)).replace("$", r"\$")


def tick_label(name: str) -> str:
    """A name on at most two lines. A very long one loses its middle, as the end often tells names apart."""
    short = name if len(name) <= 2 * LABEL_WIDTH else f"{name[:LABEL_WIDTH]}…{name[1 - LABEL_WIDTH :]}"
    return "\n".join(
        literal(short[start : start + LABEL_WIDTH]) for start in range(0, len(short), LABEL_WIDTH)
    )


def svg_source(draw: Callable[[Any], object], height: float = 3.8) -> str:
    """What `draw(ax)` plots, as the source of an HTML image. It is narrow, so that a phone can show it."""
    # Text stays text, for the browser to set in a font that has the glyphs; the salt fixes the ids.
    settings = {"svg.fonttype": "none", "svg.hashsalt": "misspec"}
    with _MATPLOTLIB, matplotlib.style.context(["default", settings]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure, svg = Figure(figsize=(5.6, height), layout="constrained"), io.BytesIO()
        draw(figure.subplots())
        figure.savefig(
            svg, format="svg", dpi=150, metadata=dict.fromkeys(("Date", "Creator", "Type", "Format"))
        )
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
