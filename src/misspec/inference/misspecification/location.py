"""Where a model is wrong: the parameters and directions in which B departs from A."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.tolerances import ACCUMULATED_ROUNDING, NEGLIGIBLE_SPREAD
from misspec.inference.laws import adjust_pvalues
from misspec.inference.misspecification.information import Indicators
from misspec.inference.misspecification.multipliers import Evidence
from misspec.inference.misspecification.results import LEVEL


class Findings(NamedTuple):
    """For one family of indicators, with p-values and limits that hold for all its members at once."""

    z: Array
    pvalues: Array
    lower: Array
    upper: Array


def pooled_z(values: Array) -> Array:
    """Each column less its mean, over its standard deviation, or zero if it does not vary."""
    spread = values.std(axis=0)
    return (values - values.mean(axis=0)) / np.where(spread > NEGLIGIBLE_SPREAD, spread, np.inf)


def among_simulations(values: Array) -> Findings:
    """Refer each z of the first row to the largest z of each row. The limits come from the other rows."""
    sizes = np.abs(pooled_z(values))
    pvalues = np.mean(sizes.max(axis=1, keepdims=True) >= sizes[0] - ACCUMULATED_ROUNDING, axis=0)
    centre, spread = values[1:].mean(axis=0), np.maximum(values[1:].std(axis=0), NEGLIGIBLE_SPREAD)
    z = (values - centre) / spread
    reach = np.quantile(np.abs(z[1:]).max(axis=1), 1 - LEVEL, method="higher") * spread
    found = [z[0], pvalues, centre - reach, centre + reach]
    return Findings(*np.where(values.std(axis=0) > NEGLIGIBLE_SPREAD, found, np.nan))


def from_multipliers(evidence: Evidence, which: slice) -> Findings:
    """Holm's adjustment. The multipliers' law is skewed and centred on the data, so it gives no limits."""
    z, pvalues = evidence.z[which], evidence.pvalues[which].copy()
    is_live = ~np.isnan(z)
    pvalues[is_live] = adjust_pvalues(pvalues[is_live])
    return Findings(z, pvalues, lower=np.full(len(z), np.nan), upper=np.full(len(z), np.nan))


def parameter_table(indicators: Indicators, values: Array, findings: Findings) -> pd.DataFrame:
    """The limits in `findings` are on the scale of `error_ratios`."""
    columns = {
        "ratio": error_ratios(values[indicators.parameters]),
        "lower": np.maximum(findings.lower, 0),
        "upper": findings.upper,
        "pvalue": findings.pvalues,
    }
    return pd.DataFrame(columns, list(indicators.estimate.model.names))


def error_ratios(indicators: Array) -> Array:
    return np.sqrt(np.maximum(1 + indicators, 0))


def direction_table(indicators: Indicators, values: Array, findings: Findings) -> pd.DataFrame:
    order = np.argsort(-np.abs(findings.z), kind="stable")[: np.count_nonzero(~np.isnan(findings.z))]
    left, right = indicators.pairs
    names = indicators.estimate.model.axis_names
    labels = [f"{names[left[j]]}, {names[right[j]]}" for j in order]
    numbers = np.column_stack([values[indicators.entries], findings.z, findings.pvalues])[order]
    return pd.DataFrame(numbers, labels, ["departure", "z", "pvalue"])
