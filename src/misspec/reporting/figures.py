"""What all plots share. matplotlib is imported only when one is drawn, and its settings are left alone."""

import threading
from typing import Any

from misspec.reporting.text import printable

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, GREY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#777777"
LABEL_WIDTH = 26
"""The most characters on a line of a tick's label."""
_PYPLOT = threading.Lock()
"""Without it, pyplot can hand one new figure to two threads."""


def axes(ax: Any, width: float = 6.4, height: float = 4.0) -> Any:
    """The user's axes, or those of a new figure of this size in inches."""
    if ax is None:
        with _PYPLOT:
            import matplotlib.pyplot as plt

            ax = plt.subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines.top.set_visible(False)
    ax.spines.right.set_visible(False)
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
