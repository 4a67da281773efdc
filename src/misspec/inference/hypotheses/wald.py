"""Wald tests of hypotheses about the parameters (Golden 1995, eq. 19)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.tolerances import ACCUMULATED_ROUNDING, RANK_TOLERANCE, SINGULAR_COVARIANCE
from misspec.errors import SpecificationError, listing
from misspec.inference.covariance.degrees_of_freedom import hotelling_df, joint_welch_df
from misspec.inference.estimates import Estimates, require_estimates
from misspec.inference.hypotheses.quantities import Quantities, restrictions
from misspec.inference.hypotheses.single_index import solved
from misspec.inference.hypotheses.small_samples import small_sample_factor
from misspec.inference.hypotheses.terms import term_rows
from misspec.inference.laws import chi2_pvalue, f_pvalue
from misspec.result import Result

Hypothesis = str | Sequence[str] | Callable[..., Any] | Any


@dataclass(frozen=True, eq=False, repr=False)
class HypothesisTest(Result):
    """A test of restrictions on the parameters. If the covariance cannot support it, `reason` says why."""

    method: str
    hypothesis: str
    df: int
    """The number of independent restrictions."""
    covariance: str
    n_units: int
    chi2: float | None = None
    """The quadratic form W."""
    statistic: float | None = None
    """The F statistic if there is a `df_denominator`, and otherwise W."""
    df_denominator: float | None = None
    pvalue: float | None = None
    reason: str | None = None
    long_tailed: tuple[str, ...] = ()
    """The marked parameters that a Wald test involves."""

    view = "hypotheses"
    exported = (
        "method",
        "hypothesis",
        "statistic",
        "df",
        "df_denominator",
        "pvalue",
        "chi2",
        "covariance",
        "reason",
        "long_tailed",
    )


def wald(
    fit: Estimates,
    hypothesis: Hypothesis = None,
    values: Any = None,
    *,
    terms: str | Sequence[str] | None = None,
) -> HypothesisTest:
    """Test restrictions on the parameters, with the fit's own covariance.

    Parameters
    ----------
    fit
        A fit or a stack.
    hypothesis
        Text such as "a = b = 0, 2*c + d = 1" or "a / b = 1"; a matrix S, to test S params = `values`; or a
        function of the parameters, to test that it equals `values`. One such as "exp(a) = 2" or
        "exp(a) = exp(b)" is tested as the linear restriction that it amounts to, and other nonlinear ones by
        the delta method.
    values
        The right-hand sides for a matrix or function. They are zero by default.
    terms
        In place of a hypothesis, whole terms of the formula, such as "C(region)". All their coefficients are
        tested together against zero.

    Returns
    -------
    HypothesisTest
        If the covariance cannot support the test, its `pvalue` is None and its `reason` says why.

    Notes
    -----
    With the default covariance, no clusters and at most 100 rows for each parameter, a joint test would be
    too cautious. So its F is corrected for the jackknife's erring high, and for the curve of the likelihood
    (Hauck and Donner's effect). `chi2` stays the plain quadratic form. Redundant restrictions do not count in
    `df`.

    Where a parameter b is on its bound, "a = 1, b = 0" is tested by the error of a. A mean of b over a stack
    has an error if most fits have b inside its bounds, and a difference in b between two fits has none.

    References
    ----------
    Golden, R. M. (1995). Making correct statistical inferences using a wrong probability model. Journal of
    Mathematical Psychology, 39, 3-20, eq. 19.

    Examples
    --------
    >>> import misspec as ms
    >>> fit = ms.fit("mdvis ~ idp + physlm + disea", "examples/randhie.csv", "poisson")
    >>> test = ms.wald(fit, "physlm = 10 * disea")
    >>> test.df, round(test.pvalue, 3)
    (1, 0.154)
    """
    if (hypothesis is None) == (terms is None) or (terms is not None and values is not None):
        raise SpecificationError('Give either a hypothesis, such as "a = b", or terms, such as ["C(g)"].')
    if terms is not None:
        rows, in_words = term_rows(require_estimates(fit), terms)
        return replace(wald(fit, rows), hypothesis=in_words)
    tested = solved(fit, restrictions(fit, hypothesis, values))
    if decided := decided_by_bounds(fit, "Wald test", tested):
        return decided
    contrasts, distances = independent_rows(fit, tested)
    distances = distances - contrasts @ fit.biases
    test = joint_test(fit, "Wald test", ", ".join(tested.labels), contrasts, distances)
    test = replace(test, long_tailed=fit.long_tailed_in(tested.contrasts))
    if test.statistic is None or test.df_denominator is None:
        return test
    statistic = test.statistic * small_sample_factor(fit, contrasts, distances)
    return replace(test, statistic=statistic, pvalue=f_pvalue(statistic, test.df, test.df_denominator))


def decided_by_bounds(fit: Estimates, method: str, tested: Quantities) -> HypothesisTest | None:
    """The result, if parameters on a bound leave no covariance to test by.

    Restrictions that those parameters meet exactly are no evidence, and the rest are tested given that.
    """
    is_met = ~tested.contrasts.any(axis=1) & (tested.values == 0)
    if not np.any(tested.on_bound & ~is_met) and not is_met.all():
        return None
    covariance = listing(dict.fromkeys(part.cov for part in fit.parts))
    n_units = sum(part.estimate.sample.n_units for part in fit.parts)
    test = HypothesisTest(method, ", ".join(tested.labels), len(is_met), covariance, n_units)
    if is_met.all():
        return replace(test, chi2=0.0, statistic=0.0, pvalue=1.0)
    return replace(
        test,
        reason=f"The hypothesis rests on {listing(tested.held)}, estimated on a bound with no standard "
        "error. Leave that part out, or fit the model under the hypothesis and use compare.",
    )


def independent_rows(fit: Estimates, tested: Quantities) -> tuple[Array, Array]:
    """Equivalent restrictions with none redundant, whose classical covariance is the identity."""
    is_free = tested.contrasts.any(axis=1)
    contrasts, distances = tested.contrasts[is_free], tested.values[is_free]
    size = np.abs(np.hstack([rows for _, rows in fit.on_theta(contrasts)])).max(axis=1)
    contrasts, distances = contrasts / size[:, None], distances / size
    # The rank is a fact about the user's own rows. Their correlation in the fit must not change it.
    columns = np.abs(contrasts).max(axis=0)
    plain = contrasts[:, columns > 0] / columns[columns > 0]
    norms = np.linalg.norm(plain, axis=1)
    left, singular, _ = np.linalg.svd(plain / norms[:, None])
    rank = int(np.count_nonzero(singular > RANK_TOLERANCE * singular[0]))
    if rank < len(contrasts):
        values = np.where(fit.is_held, 0.0, fit.values)
        magnitude = np.linalg.norm((np.abs(contrasts) @ np.abs(values) + np.abs(distances)) / norms)
        if np.linalg.norm(left[:, rank:].T @ (distances / norms)) > ACCUMULATED_ROUNDING * magnitude:
            given = f", with {listing(tested.held)} on a bound" if tested.held else ""
            raise SpecificationError(
                f"The restrictions {listing(tested.labels)} contradict each other{given}. Remove one."
            )
        mix = left[:, :rank].T / norms
        contrasts, distances = mix @ contrasts, mix @ distances
    whitened = np.hstack([rows @ part.estimate.inverse_root for part, rows in fit.on_theta(contrasts)])
    mix = np.linalg.inv(np.linalg.qr(whitened.T).R.T)
    return mix @ contrasts, mix @ distances


def joint_test(
    fit: Estimates, method: str, hypothesis: str, contrasts: Array, distances: Array
) -> HypothesisTest:
    """Refer d' V^-1 d to its law, where V is the covariance of `independent_rows`."""
    q = len(contrasts)
    involved = list(fit.on_theta(contrasts))
    independent = fit.independent(contrasts)
    covariances = [covariance for covariance, _ in independent]
    pieces = fit.covariances(contrasts)
    total = np.sum(pieces, axis=0)
    described = listing(
        dict.fromkeys(c.description if len(covariances) == 1 else c.name for c in covariances)
    )
    n_units = fit.n_units_in(contrasts)

    def result(**numbers: Any) -> HypothesisTest:
        return HypothesisTest(method, hypothesis, q, described, n_units, **numbers)

    if q > (most := sum(c.most_restrictions for c in covariances)):
        units = f"{involved[0][0].sampling.unit}s"
        with_lags = ", or give HAC a number of lags" if units == "blocks" else ""
        return result(
            reason=f"There are too few {units} for {q} restrictions: this covariance ({described}) can "
            f"support at most {most:g}. Test fewer at once{with_lags}."
        )
    spectrum = np.linalg.eigvalsh(total)
    if np.isnan(fit.errors(contrasts)).any() or spectrum[0] <= SINGULAR_COVARIANCE * spectrum[-1]:
        return result(
            reason="The covariance is singular for this hypothesis: part of it rests on a single unit, or on "
            "units that do not vary. Leave that part out."
        )

    chi2 = float(distances @ np.linalg.solve(total, distances))
    df = joint_welch_df(pieces, [covariance.df.wald(rows) for covariance, rows in independent])
    if math.isinf(df):
        return result(chi2=chi2, statistic=chi2, pvalue=chi2_pvalue(chi2, q))
    is_hotelling = any(part.cov in ("jackknife", "hac") or part.sampling.strata for part, _ in involved)
    denominator = hotelling_df(df, q) if is_hotelling else df
    if denominator <= 0:
        return result(
            reason=f"Too few units inform these {q} restrictions to test them jointly. Test fewer at once."
        )
    statistic = float(chi2 * denominator / (df * q))
    return result(
        chi2=chi2,
        statistic=statistic,
        df_denominator=float(denominator),
        pvalue=f_pvalue(statistic, q, denominator),
    )
