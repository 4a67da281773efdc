"""Likelihood ratio tests of a model against one inside it, which need neither to be right."""

import math

import numpy as np

from misspec.core.arrays import Array
from misspec.core.tolerances import FULL_LEVERAGE, RECOMPUTED_ROUNDING, SAME_LOGLIK
from misspec.errors import InferenceError, spelt
from misspec.inference import calibration, wchi2
from misspec.inference.comparison.moments import Moments
from misspec.inference.comparison.nesting import Nesting, estimated_restriction
from misspec.inference.comparison.pair import Pair
from misspec.inference.comparison.results import RatioTest
from misspec.inference.covariance.estimators import Covariance
from misspec.inference.fit import Fit
from misspec.inference.laws import chi2_pvalue
lazy from misspec.inference.absorbed.comparison import corrected_ratio, is_biased


def nested_tests(pair: Pair, moments: Moments, nesting: Nesting) -> tuple[RatioTest, RatioTest, RatioTest]:
    """The robust test for ordinary sample sizes, its large-sample form, and Wilks' test."""
    larger = nesting.larger
    fit, sign = pair.fits[larger], 1 - 2 * larger
    restriction = estimated_restriction(pair, larger) if nesting.restriction is None else nesting.restriction
    if fit.estimate.absorbing and is_biased(fit.estimate):
        statistic = corrected_ratio(fit.estimate, pair.fits[1 - larger].estimate, restriction)
    else:
        statistic = ratio_statistic(pair, moments, larger)
    df = len(restriction)
    root = fit.estimate.inverse_root
    directions = np.linalg.qr((restriction @ root).T).Q

    if nesting.restriction is None:
        weights = np.sort(sign * moments.weights)
    else:
        weights = np.linalg.eigvalsh(directions.T @ moments.outers[larger] @ directions)
    large_sample = RatioTest(
        "Robust likelihood ratio, large-sample", statistic, float(wchi2.sf(statistic, weights)), df, weights
    )
    wilks = RatioTest("Wilks' likelihood ratio", statistic, chi2_pvalue(statistic, df), df)

    covariance = robust_covariance(fit)
    rows = (root @ directions).T @ fit.estimate.hessian  # the restrictions, with classical covariance I
    matrix = covariance.of(rows)
    if covariance.alone is not None:
        lone = rows @ covariance.alone @ rows.T
        if fit.sampling.unit != "observation" and np.trace(lone) > FULL_LEVERAGE:
            raise lone_clusters_error(fit)
        matrix += lone * fit.inflation  # a term for one row has no robust error, so it gets a typical one
    weights = np.linalg.eigvalsh(matrix)
    noise_df = min(covariance.df.joint(rows), moments.df)
    test = RatioTest("Robust likelihood ratio", statistic, _tail(statistic, weights, noise_df), df, weights)
    return test, large_sample, wilks


def ratio_statistic(pair: Pair, moments: Moments, larger: int) -> float:
    """Twice the gain of the larger model."""
    statistic = 2 * moments.lr * (1 - 2 * larger)
    estimate = pair.fits[0].estimate
    if statistic < -SAME_LOGLIK * estimate.row_unit - RECOMPUTED_ROUNDING * abs(estimate.loglik):
        raise InferenceError(
            f"The larger model, {pair.fits[larger].model}, has the lower likelihood. Either it does not "
            "contain the smaller one, or its fit is a local maximum. "
            f"Set {spelt('nested', False)}, or try other starts."
        )
    return max(statistic, 0.0)


def robust_covariance(fit: Fit) -> Covariance:
    """That of a time series, or else the jackknife, whatever the fit itself was given."""
    return fit.covariance if fit.cov in ("jackknife", "hac") else fit.with_cov("jackknife").covariance


def lone_clusters_error(fit: Fit) -> InferenceError:
    unit = fit.sampling.unit
    return InferenceError(
        f"{fit.model} has parameters that each rest on a single {unit}, as fixed effects for the {unit}s "
        "do, and what they gain by chance cannot be estimated. Put such terms in both models or in neither."
    )


def _tail(statistic: float, weights: Array, df: float) -> float:
    """P(Q(weights) > statistic S), where S is a chi-square over its df: with one weight, an F test."""
    if df > calibration.MOST_WEIGHT_DF or statistic == 0:
        return float(wchi2.sf(statistic, weights))
    count = max(math.floor(df), 1)
    return float(wchi2.sf(0.0, np.concatenate([weights, np.full(count, -statistic / count)])))
