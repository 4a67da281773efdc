"""A bootstrap: its errors and intervals, and the eigenspectra of Golden's (1995) Figure 2."""

from typing import Any

import numpy as np

from misspec.inference.bootstrap import Bootstrap
from misspec.inference.calibration import AGREEING_ERROR_RATIO
from misspec.reporting.figures import BLUE, GREEN, GREY, ORANGE, axes
from misspec.reporting.summary import Summary, Table, number

FEWEST_FOR_INTERVALS = 39
"""Fewer resamples have none in the tails of a 95% interval."""
STYLES: dict[str, dict[str, Any]] = {
    "sandwich": {"color": BLUE, "marker": "s", "label": "sandwich"},
    "A^-1": {"color": ORANGE, "marker": "^", "label": "$A^{-1}$ (classical)"},
    "B^-1": {"color": GREY, "marker": "v", "label": "$B^{-1}$"},
    "bootstrap": {
        "color": "black",
        "marker": "o",
        "label": "bootstrap",
        "linestyle": "none",
        "fillstyle": "none",
        "markersize": 9,
    },
}
"""How each covariance's spectrum is drawn."""


def summarise(result: Bootstrap) -> Summary:
    title = f"Bootstrap: {result.n_resamples:,} {result.method}"
    if result.reason:
        return Summary(title, [result.reason])
    check = result.validity
    notes = [
        "The gap is the root mean square difference from the bootstrap's sorted log eigenvalues. Monte Carlo "
        f"error alone gives about {check.noise:.2f}. Errors agree if they are within "
        f"{AGREEING_ERROR_RATIO - 1:.0%} of the bootstrap's, for each parameter and each axis of B against A."
    ]
    if result.n_failed:
        notes.insert(0, f"{result.n_failed:,} resamples had no interior maximum, and were left out.")
    return Summary(title, [result.verdict, _estimates(result), _agreement(result)], notes)


def _estimates(result: Bootstrap) -> Table:
    columns = {"estimate": result.params, "bootstrap se": result.se}
    if result.n_resamples - result.n_failed >= FEWEST_FOR_INTERVALS:
        interval = result.conf_int()
        columns |= {f"{result.default_interval} 95% low": interval["lower"], "high": interval["upper"]}
    rows = zip(result.params.index, *columns.values(), strict=True)
    return Table(["", *columns], [[label, *map(number, values)] for label, *values in rows])


def _agreement(result: Bootstrap) -> Table:
    words = {True: "yes", False: "no", None: "unclear"}
    rows = [
        [name, f"{gap:.2f}", f"{lowest:.2f} to {highest:.2f}", words[agrees]]
        for name, gap, lowest, highest, agrees in result.validity.agreement.itertuples()
    ]
    return Table(["covariance", "eigenspectrum gap", "errors / bootstrap's", "agrees"], rows)


def plot(result: Bootstrap, ax: Any = None) -> Any:
    """Minus the log eigenvalues of each covariance. The one to trust runs through the bootstrap's circles."""
    ax = axes(ax)
    for name, values in result.spectra.items():
        style = STYLES.get(name, {"color": GREEN, "marker": "D", "label": name})
        ax.plot(values.index, -np.log(values), **{"markersize": 4, "linewidth": 1.2, **style})
    ax.set(xlabel="Eigenvalue, largest first", ylabel="Minus log eigenvalue of the covariance")
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.legend(frameon=False)
    return ax
