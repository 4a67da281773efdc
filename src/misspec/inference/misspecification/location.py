"""Where a model is wrong: the parameters and directions in which B departs from A, and the likely cause."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import Cause, Extensions
from misspec.core.terms import weighted
from misspec.core.tolerances import ACCUMULATED_ROUNDING, NEGLIGIBLE_COMPONENT, NEGLIGIBLE_SPREAD
from misspec.estimation.estimate import Estimate
from misspec.inference.calibration import MINOR_GAIN_SHARE, MISSING_TERM_LEVEL, SIMPLER_CAUSE_SHARE
from misspec.inference.laws import adjust_pvalues, two_sided_pvalue
from misspec.inference.misspecification.independent_units import unit_total
from misspec.inference.misspecification.information import Indicators, rows_per_block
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
    names = indicators.extensions.axis_names if indicators.extensions else indicators.estimate.model.names
    labels = [f"{names[left[j]]}, {names[right[j]]}" for j in order]
    numbers = np.column_stack([values[indicators.entries], findings.z, findings.pvalues])[order]
    return pd.DataFrame(numbers, labels, ["departure", "z", "pvalue"])


def cause_of(indicators: Indicators, findings: Findings, spectrum: Array) -> Cause | None:
    """A wrong mean comes first, as it disturbs every direction, unless it is too slight to be the reason."""
    if (extensions := indicators.extensions) is None:
        return None
    spread_gain = indicators.estimate.sample.nobs * np.mean(np.log(np.maximum(spectrum, 0.2)) ** 2) / 4
    if cause := _missing_term(indicators.estimate, extensions, MINOR_GAIN_SHARE * spread_gain):
        return cause
    strength = np.where(findings.pvalues <= 2 * LEVEL, np.abs(findings.z), 0.0)
    if not strength.any():
        return None
    # The strongest direction, or an earlier and so simpler one that is nearly as strong.
    chosen = int(np.argmax(strength >= SIMPLER_CAUSE_SHARE * strength.max()))
    left, right = indicators.pairs
    return extensions.usual_cause(left[chosen], right[chosen], findings.z[chosen] > 0)


def _missing_term(estimate: Estimate, extensions: Extensions, least_gain: float) -> Cause | None:
    """By robust score tests, which a wrong spread does not mislead. Gains are in log-likelihood."""
    rows = rows_per_block(estimate.model, 1, len(extensions))
    slopes, curvatures = estimate.sample.total(extensions.curvatures, rows)
    pull = slopes @ estimate.inverse_hessian

    def influence(block: Block) -> Array:
        own, others = extensions.scores(block)
        return np.stack([own + pull @ others, own])

    def sums(values: Array, counts: Array | None) -> tuple[Array, Array]:
        repeated = weighted(values, counts)
        return repeated[0].sum(axis=-1), np.vecdot(repeated, values)

    total, (variance, unprojected) = unit_total(estimate.sample, influence, sums, rows)
    # The square of a dummy, say, is in the model already.
    is_new = variance > NEGLIGIBLE_COMPONENT**2 * unprojected
    if estimate.sample.sampling.is_two_way:
        total = total / 2  # each row was counted both ways
    gains = total**2 / np.abs(curvatures + np.vecdot(pull, slopes)) / 2
    strengths = np.where(is_new & (gains >= least_gain), np.abs(total) / np.sqrt(variance), 0.0)
    is_missing = is_new.any() and two_sided_pvalue(strengths.max()) * is_new.sum() <= MISSING_TERM_LEVEL
    return extensions.missing_term(strengths) if is_missing else None
