"""The robust score test (White 1982), which takes the scores where the hypothesis holds."""

from dataclasses import replace
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.matrices import is_invertible, scaled_inverse
from misspec.core.products import gram
from misspec.errors import SpecificationError
from misspec.estimation.restricted import restricted
from misspec.inference.covariance.estimators import covariance, long_run_sandwich, variances
from misspec.inference.fit import Fit
from misspec.inference.hypotheses.quantities import restrictions
from misspec.inference.hypotheses.wald import (
    Hypothesis,
    HypothesisTest,
    decided_by_bounds,
    independent_rows,
    joint_test,
)
lazy from misspec.inference.absorbed.scores import for_score_test, moved


def score_test(fit: Fit, hypothesis: Hypothesis, values: Any = None) -> HypothesisTest:
    """Test linear restrictions by the slope of the likelihood at the best fit that satisfies them.

    The covariance is the sandwich, or HAC for a HAC fit. The Hessian is that of the restricted or of the full
    fit, whichever gives the smaller statistic: in small samples the first alone rejects too often in a model
    with a dispersion, and the second in one without.

    Parameters
    ----------
    fit
        One fit.
    hypothesis, values
        Linear restrictions, given as for `wald`.

    Returns
    -------
    HypothesisTest

    References
    ----------
    White, H. (1982). Maximum likelihood estimation of misspecified models. Econometrica, 50, 1-25.

    Examples
    --------
    >>> import misspec as ms
    >>> fit = ms.fit("mdvis ~ idp + physlm + disea", "examples/randhie.csv", "poisson")
    >>> round(ms.score_test(fit, "physlm = 10 * disea").pvalue, 3)
    0.151
    """
    if not isinstance(fit, Fit):
        raise SpecificationError(
            f"score_test takes one fit, not a {type(fit).__name__}. For a stack, use wald."
        )
    if fit.estimate.absorbing:
        fit = for_score_test(fit)
    tested = restrictions(fit, hypothesis, values)
    if not tested.is_linear:
        raise SpecificationError("The score test takes linear restrictions, as text or a matrix. Use wald.")
    if decided := decided_by_bounds(fit, "Robust score test", tested):
        return decided
    contrasts, distances = independent_rows(fit, tested)
    rows = contrasts @ fit.estimate.basis
    with np.errstate(all="ignore"):
        null = restricted(fit.estimate, rows, distances)

    # The statistic does not depend on the curvature across the restrictions, which need not be positive
    # there. So keep the Hessian along the free directions, and add to the others as much as they have.
    along, across = null.hessian @ null.free, rows @ fit.estimate.inverse_hessian
    sizes = np.abs(variances(across, null.hessian))
    at_null = along @ scaled_inverse(null.free.T @ along) @ along.T + gram(rows.T, sizes)
    hessians = [at_null, fit.estimate.hessian] if is_invertible(at_null) else [fit.estimate.hessian]
    timeline = fit.covariance.timeline
    # Centring a survey's strata takes the departure out of the variance, so the law is as for a Wald test.
    design_df = None if fit.sampling.strata is None else fit.covariance.df

    at_theta = replace(fit.estimate, theta=null.theta)
    if fit.estimate.absorbing:
        at_theta = moved(fit.estimate, null.theta)

    def test_with(hessian: Array) -> HypothesisTest:
        estimate = replace(at_theta, hessian=hessian)
        spread = long_run_sandwich(estimate, timeline) if timeline else covariance(estimate, "sandwich")
        spread = replace(spread, alone=fit.covariance.alone, df=design_df or spread.df)
        slopes = rows @ estimate.inverse_hessian @ null.gradient
        return joint_test(
            Fit(estimate, spread), "Robust score test", ", ".join(tested.labels), contrasts, slopes
        )

    return min(map(test_with, hessians), key=lambda test: test.chi2 or 0.0)
