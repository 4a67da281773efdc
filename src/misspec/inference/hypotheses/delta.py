"""Errors and intervals for functions of the parameters, by the delta method."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.inference.estimates import Estimates
from misspec.inference.hypotheses.quantities import quantities
from misspec.inference.hypotheses.single_index import Curve, curves_of
from misspec.inference.intervals import interval_ends
from misspec.inference.laws import critical_value, two_sided_pvalue
from misspec.result import Result


@dataclass(frozen=True, eq=False, repr=False)
class Delta(Result):
    """Estimates of functions of the parameters.

    One that rests on a single unit, or on a parameter on its bound, has NaN for its error.
    """

    params: pd.Series
    se: pd.Series
    df: pd.Series
    vcov: pd.DataFrame
    covariance: str
    _: KW_ONLY
    curves: Mapping[int, Curve] = field(default_factory=dict)
    """By their places, those that are functions of one linear contrast."""
    held: tuple[str, ...] = ()
    """The parameters on a bound that are involved."""
    biases: Array | float = 0.0
    """How far each estimate lies from the centre of its test and interval."""
    room: Array | None = None
    """How far down and up each can move before a parameter reaches a bound."""
    long_tailed: tuple[str, ...] = ()
    """The marked parameters that are involved."""

    view = "hypotheses"
    exported: ClassVar[tuple[str, ...]] = (
        *("params", "se", "null", "pvalues", "vcov", "df", "covariance"),
        "long_tailed",
    )

    @property
    def null(self) -> pd.Series:
        """The value that each p-value tests: 0, or for a function of one contrast, its value at 0."""
        values = np.zeros(len(self.params))
        for place, curve in self.curves.items():
            values[place] = curve.null or 0.0
        return pd.Series(values, self.params.index, name="null")

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided tests that each has its `null` value."""
        distances = self.params.to_numpy(copy=True)
        for place, curve in self.curves.items():
            if (distance := curve.change_to(0.0) if curve.null is None else curve.estimate) is not None:
                distances[place] = distance
        statistics = (distances - self.biases) / self.se
        return pd.Series(two_sided_pvalue(statistics, self.df), self.params.index, name="pvalue")

    def conf_int(self, confidence_level: float = 0.95) -> pd.DataFrame:
        """For a function of one contrast, the interval is the image of that contrast's."""
        margins = critical_value(confidence_level, self.df.to_numpy()) * self.se.to_numpy()
        room = np.outer([-np.inf, np.inf], np.ones(len(margins))) if self.room is None else self.room
        changes = interval_ends(np.zeros(len(margins)) - self.biases, margins, *room)
        ends = self.params.to_numpy()[:, None] + changes
        for place, curve in self.curves.items():
            ends[place] = curve.image(*changes[place])
        return pd.DataFrame(ends, self.params.index, ["lower", "upper"])


def delta(fit: Estimates, quantity: Any) -> Delta:
    """Estimate functions of the parameters, with the fit's own covariance.

    A monotone function of one linear contrast, such as "exp(a - b)", takes that contrast's interval and test.

    Parameters
    ----------
    fit
        A fit or a stack.
    quantity
        Text such as "a / b" or "exp(a)", a list or dict of such texts, a matrix of linear combinations, or a
        Python function of `params`.

    Returns
    -------
    Delta
        With `params`, `se` and `conf_int()`, and `pvalues` for the values in `null`.

    Examples
    --------
    >>> import misspec as ms
    >>> fit = ms.fit("mdvis ~ idp + physlm + disea", "examples/randhie.csv", "poisson")
    >>> ratio = ms.delta(fit, {"rate ratio": "exp(idp)"})
    >>> ratio.conf_int().round(3)
                lower  upper
    rate ratio  0.786   0.87
    >>> ratio.null.to_dict()
    {'rate ratio': 1.0}
    """
    found = quantities(fit, quantity)
    contrasts = np.where(np.c_[found.on_bound], 0.0, found.contrasts)
    errors, dfs = fit.errors_and_dfs(contrasts)
    involved = [each for each, _ in fit.independent(contrasts)] or [part.covariance for part in fit.parts]
    return Delta(
        pd.Series(found.values, found.labels, name="estimate"),
        pd.Series(errors, found.labels, name="se"),
        pd.Series(dfs, found.labels, name="df"),
        pd.DataFrame(fit.covariance_of(contrasts, errors), found.labels, found.labels),
        " and ".join(dict.fromkeys(covariance.description for covariance in involved)),
        curves=curves_of(fit, replace(found, contrasts=contrasts)),
        held=found.held,
        biases=contrasts @ fit.biases,
        room=fit.room(contrasts),
        long_tailed=fit.long_tailed_in(contrasts),
    )
