"""How strongly residuals vary with a variable, and how predicted frequencies meet the observed ones."""

import math

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.inference.residuals.distributions import Distribution
from misspec.io.table import Column

GROUPS = 8
"""Numbers are cut into this many groups at their quantiles."""
MOST_LEVELS = 12
"""A variable of no more values has a group for each. Beyond that, the rarest labels are pooled."""
SHARE_IN_BARS, LARGEST_COUNT = 0.99, 50
"""A rootogram goes on until it has this share of the observations, or reaches this count."""


def as_labels(values: Column) -> pd.Categorical | None:
    """The levels of a variable, or None for numbers of many values."""
    if not isinstance(values, pd.Categorical) and len(np.unique(values)) > MOST_LEVELS:
        return None
    labels = pd.Categorical(values).remove_unused_categories()
    if len(labels.categories) <= MOST_LEVELS:
        return labels
    kept = np.sort(np.argsort(-np.bincount(labels.codes), kind="stable")[: MOST_LEVELS - 1])
    codes = np.full(len(labels.categories), len(kept))
    codes[kept] = np.arange(len(kept))
    return pd.Categorical.from_codes(codes[labels.codes], [*labels.categories[kept], "(all others)"])


def quantile_groups(values: Array, count: int) -> Array:
    """Codes from 0 with no gaps. Ties stay together, and a heap at the lowest value is a group."""
    cuts = np.quantile(values, np.arange(1, count) / count)
    return np.unique(np.searchsorted(cuts, values), return_inverse=True)[1]


def group_means(codes: Array, values: Array, weights: Array) -> Array:
    return np.bincount(codes, weights * values) / np.bincount(codes, weights)


def effective_sizes(codes: Array, weights: Array) -> Array:
    """Kish's, for each group."""
    return np.bincount(codes, weights) ** 2 / np.bincount(codes, weights**2)


def strengths(variable: Column, residuals: Array, weights: Array) -> tuple[float, float]:
    """Of the pattern in location and in spread: analyses of variance, the second of them Levene's."""
    labels = as_labels(variable)
    codes: Array = quantile_groups(np.asarray(variable), GROUPS) if labels is None else labels.codes
    means: Array = group_means(codes, residuals, weights)[codes]
    deviations: Array = residuals - means
    distances: Array = np.abs(deviations)
    return _between_groups(codes, residuals, weights), _between_groups(codes, distances, weights)


def _between_groups(codes: Array, values: Array, weights: Array) -> float:
    """A chi-square on Wilson and Hilferty's normal scale, so that any numbers of groups compare."""
    means, sizes = group_means(codes, values, weights), effective_sizes(codes, weights)
    within, df = np.average((values - means[codes]) ** 2, weights=weights), len(means) - 1
    if not (df and within):
        return math.nan
    chi2 = sizes @ (means - np.average(means, weights=sizes)) ** 2 / within
    return float((np.cbrt(chi2 / df) - 1 + 2 / (9 * df)) / math.sqrt(2 / (9 * df)))


def frequencies(distribution: Distribution, y: Array, weights: Array) -> pd.DataFrame | None:
    """The observed and expected frequency of each count from 0 up, unless most counts are large."""
    if y.min() < 0 or np.median(y) > LARGEST_COUNT / 2:
        return None
    counts = range(int(min(np.quantile(y, SHARE_IN_BARS) + 1, LARGEST_COUNT)) + 1)
    found = [(weights @ (y == count), weights @ distribution.mass(count)) for count in counts]
    return pd.DataFrame(found, pd.Index(counts, name="count"), ["observed", "expected"])


def calibration(chances: Array, events: Array, weights: Array) -> pd.DataFrame:
    """In groups of like chances: their mean, the share of events, and its error if the chances are right."""
    codes = quantile_groups(chances, int(np.clip(len(events) // 20, 2, 10)))
    variance = np.bincount(codes, weights**2 * np.abs(chances * (1 - chances)))
    columns = {
        "predicted": group_means(codes, chances, weights),
        "observed": group_means(codes, events, weights),
        "se": np.sqrt(variance) / np.bincount(codes, weights),
    }
    return pd.DataFrame(columns).rename_axis("group")
