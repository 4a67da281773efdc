"""Tail areas and quantiles of the reference laws. Infinite degrees of freedom give the large-sample law."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from misspec.core.arrays import Array
from misspec.errors import SpecificationError


def two_sided_pvalue(statistic: Array | float, df: Array | float = np.inf) -> Array:
    return 2 * special.stdtr(df, -np.abs(statistic))


def critical_value(confidence_level: float, df: Array | float = np.inf) -> Array:
    """The half-width of a two-sided interval, in standard errors."""
    return -special.stdtrit(df, (1 - probability("confidence_level", confidence_level)) / 2)


def chi2_pvalue(statistic: float, df: float) -> float:
    return float(special.chdtrc(df, max(statistic, 0.0)))


def f_pvalue(statistic: float, df: float, df_denominator: float) -> float:
    return float(special.fdtrc(df, df_denominator, max(statistic, 0.0)))


def probability(name: str, value: float) -> float:
    if not 0 < value < 1:
        raise SpecificationError(f"{name} must be between 0 and 1, such as 0.05 or 0.95, but it is {value}.")
    return value


def adjust_pvalues(pvalues: Array, method: str = "holm") -> Array:
    """P-values that control the chance of any false rejection in the family."""
    if method == "bonferroni":
        return np.minimum(pvalues * len(pvalues), 1.0)
    if method != "holm":
        raise SpecificationError(f"method must be 'holm' or 'bonferroni', not {method!r}.")
    order = np.argsort(pvalues, kind="stable")
    adjusted = np.empty(len(pvalues))
    adjusted[order] = np.maximum.accumulate(pvalues[order] * np.arange(len(pvalues), 0, -1))
    return np.minimum(adjusted, 1.0)


def simes(pvalues: Sequence[float] | Array, weights: Array | None = None) -> float:
    """Simes' p-value for the hypothesis that all the null hypotheses are true, with a weight for each."""
    order = np.argsort(pvalues)
    shares = np.cumsum(np.ones(len(order)) if weights is None else weights[order])
    return float(np.min(np.asarray(pvalues)[order] * shares[-1] / shares))
