"""What all plots share. matplotlib is imported only when one is drawn, and its settings are left alone."""

from typing import Any

from misspec.reporting.text import printable

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, GREY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#777777"


def axes(ax: Any, width: float = 6.4, height: float = 4.0) -> Any:
    """The user's axes, or those of a new figure of this size in inches."""
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def literal(text: object) -> str:
    """A user's text for a label, which matplotlib would read as mathematics between dollar signs."""
    return printable(str(text)).replace("$", r"\$")
