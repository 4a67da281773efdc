"""`influence`: each unit's pull on each estimate."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.errors import LimitError, SpecificationError
from misspec.inference.covariance.jackknife import leave_out_steps
from misspec.inference.fit import Fit
from misspec.inference.influence.labels import unit_labels
from misspec.result import Plottable

MOST_PULLS = 200_000_000
"""The limit on units times parameters."""


@dataclass(frozen=True, eq=False, repr=False)
class Influence(Plottable):
    """A unit's pull is the estimate, less the estimate without that unit.

    A parameter that has no standard error has NaN for its pulls.
    """

    fit: Fit
    pulls: pd.DataFrame
    """A row for each unit, and a column for each parameter."""
    counts: Array
    """How often each unit occurs. With frequency weights, a pull is that of one copy of the row."""

    view = "influence"
    exported = ("unit", "table")

    @property
    def unit(self) -> str:
        """What is left out, such as "row" or "firm"."""
        return str(self.pulls.index.name)

    @property
    def standardized(self) -> pd.DataFrame:
        """The pulls in standard errors, known as DFBETAS."""
        return self.pulls / self.fit.se

    @property
    def table(self) -> pd.DataFrame:
        """For each parameter, the unit that pulls most, and its share of the sum of squared pulls."""
        fit, pulls = self.fit, self.pulls.dropna(axis=1, how="all")
        values = pulls.to_numpy()
        places = np.abs(values).argmax(axis=0)
        largest = pd.Series(values[places, np.arange(len(places))], pulls.columns)
        columns = {
            "estimate": fit.params,
            "unit": pd.Series(list(pulls.index[places]), pulls.columns, dtype=object),
            "without": fit.params - largest,
            "standardized": largest / fit.se,
            "share": largest**2 / (self.counts @ values**2),
            "is_long_tailed": fit.is_long_tailed,
        }
        return pd.DataFrame(columns, fit.params.index)

    def largest(self, count: int = 10) -> pd.DataFrame:
        """The `standardized` pulls of the units that move some estimate most, the largest first."""
        standardized = self.standardized
        return standardized.iloc[
            np.argsort(-standardized.abs().max(axis=1).to_numpy(), kind="stable")[:count]
        ]


def influence(fit: Fit) -> Influence:
    """How far each row, sequence or cluster pulls each estimate.

    The pulls are the jackknife's: a refit without each heavy unit, and one Newton step for each light one.

    Parameters
    ----------
    fit
        One fit, of any model. With two-way clusters, the units are those of the first kind.

    Returns
    -------
    Influence
        With all the `pulls`, a `table` of each parameter's largest, `largest()` and `plot()`. Units have the
        table's labels or the clusters' ids. Rows that have no labels are counted from 1.

    References
    ----------
    Belsley, D. A., Kuh, E. and Welsch, R. E. (1980). Regression diagnostics: Identifying influential data and
    sources of collinearity. New York: Wiley.

    Examples
    --------
    >>> import misspec as ms
    >>> fit = ms.fit("y ~ 1", {"y": [1, 2, 3, 4, 15]}, "gaussian")
    >>> ms.influence(fit).pulls["Intercept"].round(2).to_dict()
    {1: -1.0, 2: -0.75, 3: -0.5, 4: -0.25, 5: 2.5}
    """
    if not isinstance(fit, Fit):
        raise SpecificationError(
            f"influence takes one fit, not a {type(fit).__name__}. Of a stack, pass one of its fits."
        )
    fit.require_free_parameter()
    estimate, sample = fit.estimate, fit.estimate.sample
    if (n_pulls := min(sample.n_units, sample.n_rows) * len(fit.names)) > MOST_PULLS:
        raise LimitError(
            f"There would be {n_pulls:,} pulls, and the limit is {MOST_PULLS:,}. The fit's notes name any "
            "outliers that matter. For all the pulls, fit a part of the data, or cluster the rows."
        )
    found = leave_out_steps(estimate)
    pulls = found.steps @ estimate.basis.T
    pulls[:, fit.se.isna()] = np.nan
    return Influence(
        fit,
        pd.DataFrame(pulls, unit_labels(estimate, found.units), fit.params.index, copy=False),
        found.counts,
    )
