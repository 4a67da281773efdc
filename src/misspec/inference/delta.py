"""Errors and intervals for functions of the parameters, by the delta method."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from misspec.inference.estimates import Estimates
from misspec.inference.laws import critical_value, two_sided_pvalue
from misspec.inference.quantities import quantities
from misspec.result import Result


@dataclass(frozen=True, eq=False, repr=False)
class Delta(Result):
    """Estimates of functions of the parameters. One that rests on a single unit has NaN for its error."""

    params: pd.Series
    se: pd.Series
    df: pd.Series
    vcov: pd.DataFrame
    covariance: str

    view = "hypotheses"
    exported: ClassVar[tuple[str, ...]] = ("params", "se", "pvalues", "vcov", "df", "covariance")

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided tests that each is zero."""
        return pd.Series(two_sided_pvalue(self.params / self.se, self.df), self.params.index, name="pvalue")

    def conf_int(self, confidence_level: float = 0.95) -> pd.DataFrame:
        margin = critical_value(confidence_level, self.df.to_numpy()) * self.se
        return pd.DataFrame({"lower": self.params - margin, "upper": self.params + margin})


def delta(fit: Estimates, quantity: Any) -> Delta:
    """Estimate functions of the parameters, with the fit's own covariance.

    `quantity` is text such as "a / b" or "exp(a)", a list or dict of such texts, a matrix of linear
    combinations, or a Python function of `params`.
    """
    found = quantities(fit, quantity)
    errors, dfs = fit.errors_and_dfs(found.contrasts)
    matrix = np.sum(fit.covariances(found.contrasts), axis=0) + 0 * np.outer(errors, errors)  # keeps the NaNs
    return Delta(
        pd.Series(found.values, found.labels, name="estimate"),
        pd.Series(errors, found.labels, name="se"),
        pd.Series(dfs, found.labels, name="df"),
        pd.DataFrame(matrix, found.labels, found.labels),
        " and ".join(dict.fromkeys(part.covariance.description for part, _ in fit.on_theta(found.contrasts))),
    )
