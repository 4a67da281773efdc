"""Quantile residuals: a QQ plot, smooths against the prediction and a variable, and observed frequencies."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import betaincinv, ndtr, ndtri

from misspec.core.arrays import Array
from misspec.errors import SpecificationError, require_choice
from misspec.inference.residuals.patterns import as_labels, group_means
from misspec.inference.residuals.quantile import Residuals
from misspec.io.table import Column
from misspec.reporting.figures import BLUE, GREEN, GREY, ORANGE, RED, axes, literal, tick_label
from misspec.reporting.summary import Summary, Table, number

MOST_LISTED = 8
"""How many variables the summary lists."""
SMOOTH_POINTS = 50
"""At how many quantiles a smooth is found."""
LOG_AXIS_FROM = 8
"""Positive values have a log axis if the largest is so many times their median."""
LEVEL_COLOURS = (BLUE, ORANGE, GREEN, RED, "#CC79A7", "#56B4E9", "black")


def summarise(result: Residuals) -> Summary:
    z, weights = result.shown["residual"], result.shown["weight"]
    mean = np.average(z, weights=weights)
    sd, beyond = (
        math.sqrt(np.average((z - mean) ** 2, weights=weights)),
        np.average(abs(z) > 3, weights=weights),
    )
    body: list[str | Table] = [
        f"If the model is right they are standard normal, with 0.3% beyond ±3. Their mean is {mean:z.2f}, "
        f"their standard deviation is {sd:.2f}, and {beyond:.1%} are beyond ±3. The furthest is "
        f"{z.iloc[abs(z).argmax()]:.1f}, in {z.index.name} {z.index[abs(z).argmax()]}."
    ]
    if result.worst is not None:
        rows = [[name, *(number(x, 2) for x in both)] for name, *both in result.patterns.itertuples()]
        body += [
            "The variables with the strongest patterns, as z scores. Below about 3 is usual by chance.",
            Table(["", "location", "spread"], rows[:MOST_LISTED]),
        ]
    notes = [f"Randomised quantile residuals, by {result.method}.", *result.notes]
    if result.fit.sampling.clusters or result.fit.sampling.is_serial:
        notes.append("The band and the z scores take rows as independent, so they overstate patterns here.")
    return Summary(f"Residuals of {result.fit.model}", body, notes)


def plot(result: Residuals, ax: Any = None, variable: str | None = None) -> Any:
    """Up to four panels, which take the place of `ax`. `variable` is shown in place of the worst one."""
    if variable is not None:
        require_choice("variable", variable, result.variables)
    if ax is not None and not hasattr(ax, "get_subplotspec"):
        raise SpecificationError("ax must be one set of axes, whose place the panels will share.")
    panels: list[Callable[[Any], None]] = [functools.partial(_qq, result)]
    if np.ptp(prediction := result.shown["prediction"].to_numpy()):
        panels.append(
            functools.partial(_against, result, prediction, result.prediction_name, "By prediction")
        )
    if (name := variable or result.worst) is not None:
        title = "By variable" if variable else "By the worst variable"
        panels.append(functools.partial(_against, result, result.variables[name], name, title))
    if result.frequencies is not None:
        panels.append(functools.partial(_rootogram, result.frequencies, result.response))
    if result.calibration is not None:
        panels.append(functools.partial(_calibration, result.calibration))

    n_rows, n_columns = (len(panels) + 1) // 2, min(len(panels), 2)
    whole = axes(ax, 4.2 * n_columns, 3.3 * n_rows)
    figure, grid = (
        whole.figure,
        whole.get_subplotspec().subgridspec(n_rows, n_columns, hspace=0.08, wspace=0.05),
    )
    whole.remove()
    places = [grid[0, 0], grid[0, 1], grid[1, :]] if len(panels) == 3 else list(grid)
    drawn = np.array([axes(figure.add_subplot(place)) for place in places])
    for panel, own in zip(panels, drawn, strict=True):
        panel(own)
        own.tick_params(labelsize="small")
    return drawn


def band(positions: Array, size: float) -> Array:
    """Limits at these plotting positions, within which a whole normal sample stays about 95% of the time.

    Each order statistic has the same local level, by the approximation of Gontscharuk and Finner (2017).
    It is too large for a very small sample, which takes that of a larger one.
    """
    log_size = math.log(max(size, 40))
    log_log = math.log(log_size)
    level = -math.log(0.95) / (2 * log_log * log_size) * (1 - 1.3 * math.log(log_log) / log_log)
    order = np.clip(positions * size + 0.5, 0.5, size + 0.5)
    return ndtri(betaincinv(order, size + 1 - order, [[level / 2], [1 - level / 2]]))


def _title(ax: Any, text: str) -> None:
    ax.set_title(text, loc="left", fontsize="medium", fontweight="bold")


def _points(ax: Any, x: Array, y: Array, weights: Array, alpha: float) -> None:
    """Their areas follow their weights."""
    area = np.clip(300 / math.sqrt(len(x)), 5, 14) * (np.clip(weights, 0.1, 10) if np.ptp(weights) else 1)
    ax.scatter(x, y, area, color=BLUE, alpha=alpha, linewidths=0, rasterized=True)


def _qq(result: Residuals, ax: Any) -> None:
    z, weights = result.shown.sort_values("residual")[["residual", "weight"]].to_numpy().T
    normal = ndtri((np.cumsum(weights) - weights / 2) / weights.sum())
    size = weights.sum() ** 2 / (weights @ weights)
    grid = np.linspace(normal[0], normal[-1], 100)
    ax.fill_between(grid, *band(ndtr(grid), size), color=GREY, alpha=0.25, linewidth=0)
    ax.plot(grid, grid, color=GREY, linewidth=0.8)
    _points(ax, normal, z, np.ones(len(z)), 0.9)
    ax.set(xlabel="Normal quantile", ylabel="Residual")
    _title(ax, "Normal QQ plot")


def _against(result: Residuals, values: Column, name: str, title: str, ax: Any) -> None:
    z, weights = result.shown["residual"].to_numpy(), result.shown["weight"].to_numpy()
    labels, alpha = as_labels(values), float(np.clip(14 / math.sqrt(len(z)), 0.15, 0.7))
    for height in (-1, 0, 1):
        ax.axhline(height, color="black", linewidth=0.6, linestyle=":" if height else "-", zorder=1.5)
    if labels is None:
        x = np.asarray(values, dtype=float)
        is_log = x.min() > 0 and x.max() > LOG_AXIS_FROM * np.median(x)
        _points(ax, x, z, weights, alpha)
        at, mean, sd = _smooth(np.log(x) if is_log else x, z, weights)
        at = np.exp(at) if is_log else at
        ax.plot(at, mean, color=RED, linewidth=1.8)
        ax.plot(at, np.transpose([mean - sd, mean + sd]), color=RED, linewidth=1.1, linestyle="--")
        if is_log:
            ax.set_xscale("log")
            ax.locator_params(axis="x", subs=(1, 3) if x.max() < 1000 * x.min() else (1,))
            ax.xaxis.set_major_formatter("{x:g}")
            ax.tick_params(axis="x", which="minor", labelbottom=False)
    else:
        _by_level(ax, labels, z, weights, alpha)
    ax.set(xlabel=tick_label(name), ylabel="Residual")
    _title(ax, title)


def _by_level(ax: Any, labels: pd.Categorical, z: Array, weights: Array, alpha: float) -> None:
    codes, places = labels.codes, np.arange(len(labels.categories))
    _points(ax, codes + np.random.default_rng(0).uniform(-0.3, 0.3, len(z)), z, weights, alpha)
    mean = group_means(codes, z, weights)
    sd = np.sqrt(group_means(codes, (z - mean[codes]) ** 2, weights))
    ax.errorbar(places, mean, sd, fmt="o", color=RED, markersize=4, linewidth=1.3, capsize=4)
    names = [tick_label(f"{x:.4g}" if isinstance(x, float) else str(x)) for x in labels.categories]
    is_crowded = max(map(len, names)) * len(names) > 30
    ax.set_xticks(
        places, names, **{"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    )


def _smooth(x: Array, z: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Places, with the local mean and standard deviation. The kernel is in ranks, so each has many rows."""
    ranks = pd.Series(x).rank().to_numpy() / len(x)
    width = 0.25 * len(x) ** -0.2
    centres = np.linspace(-2 * width, 1 + 2 * width, SMOOTH_POINTS)[:, None]  # to reach into the tails
    kernel = weights * np.exp(-0.5 * ((ranks - centres) / width) ** 2)
    kernel /= kernel.sum(axis=1, keepdims=True)
    mean = kernel @ z
    return kernel @ x, mean, np.sqrt(np.vecdot(kernel, (z - mean[:, None]) ** 2))


def _rootogram(frequencies: pd.DataFrame, response: str, ax: Any) -> None:
    """Observed bars hang from the expected curve, so a gap or an overhang at zero is a misfit."""
    counts, (observed, expected) = frequencies.index.to_numpy(), np.sqrt(frequencies.to_numpy().T)
    ax.use_sticky_edges = False
    ax.bar(counts, observed, 0.85, expected - observed, color=BLUE, alpha=0.45, label="observed")
    ax.plot(counts, expected, "o-", color=RED, markersize=2.5, linewidth=1.2, label="expected")
    ax.axhline(0, color="black", linewidth=0.6)
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel=literal(response), ylabel="Square root of frequency")
    ax.legend(frameon=False, fontsize="small")
    _title(ax, "Hanging rootogram")


def _calibration(calibration: pd.DataFrame, ax: Any) -> None:
    curves = calibration.groupby("level", sort=False)
    ax.axline((0, 0), slope=1, color="black", linewidth=0.6)
    lines = []
    for (_, curve), colour in zip(curves, LEVEL_COLOURS, strict=False):
        lines += ax.plot(curve.predicted, curve.observed, "o-", color=colour, markersize=3.5, linewidth=1.2)
    if len(curves) == 1:
        centre, reach = calibration.predicted, 1.96 * calibration.se
        ends = np.clip([centre - reach, centre + reach], 0, 1)
        ax.fill_between(centre, *ends, color=GREY, alpha=0.25, linewidth=0)
    else:
        names = [tick_label(level) for level, _ in curves]
        ax.legend(lines, names, frameon=False, fontsize="small", handlelength=1, labelspacing=0.2)
    ax.set(xlabel="Predicted chance", ylabel="Observed share")
    _title(ax, "Calibration")
