"""`gimt`: any one generalized information matrix test."""

import inspect
import numbers
from dataclasses import replace
from typing import Any

import numpy as np

from misspec.core.arrays import Array, Seed
from misspec.core.quadratic_forms import Matrices
from misspec.core.resampling import resampling_scheme, seed_sequence
from misspec.core.sample import Sample
from misspec.errors import InferenceError, SpecificationError, require_choice, spelt
from misspec.inference import calibration
from misspec.inference.covariance.degrees_of_freedom import hotelling_df
from misspec.inference.fit import Fit
from misspec.inference.laws import chi2_pvalue, f_pvalue, simes
from misspec.inference.misspecification import TESTS, VARIANCES, multipliers, simulation
from misspec.inference.misspecification.hypotheses import chosen_test
from misspec.inference.misspecification.independent_units import count_units
from misspec.inference.misspecification.information import Information, fitted_information, information
from misspec.inference.misspecification.redundancy import adjusted
from misspec.inference.misspecification.results import GIMT, distribution_null, equality_null, tested_estimate
from misspec.inference.misspecification.statistic import Hypothesis, Statistic, quadratic_form
from misspec.inference.monte_carlo import rank_pvalue

BATCH_DERIVATIVE_CELLS = 2**20
"""In the derivatives of s for a batch of simulated data sets."""


def gimt(
    fit: Fit,
    test: Any = "classical",
    *,
    variance: str = "analytic",
    n_simulations: int | None = None,
    n_resamples: int = 100,
    rng: Seed = 0,
    executor: Any = None,
) -> GIMT:
    """Test that s(A, B) = 0, where A is minus the mean Hessian and B the mean outer product of the scores.

    Redundant components of s are dropped, so `df` is the rank of their variance. There may be 500, and fewer
    above 129 parameters. "gaic", "log_gaic", "log_gaic_ratio" and "log_det" agree to first order, so they are
    one piece of evidence. "fisher_spectra" is unchanged by rescaling the parameters, but not by centring.

    The `pvalue` ranks the statistic among simulations from the fit. Where `check` could not simulate, it is
    the multiplier test of the components of s, and does not depend on `variance`. That is also the default
    if n (1 + k^2 / 1000) passes 200,000, with 25 or more observations for each of the k parameters.

    Parameters
    ----------
    fit
        The result of `fit`.
    test
        A selection matrix, whose rows weight the lower triangle of B - A. Or a function s(A, B), written in
        jax.numpy, that is zero when A = B. Or the name of a test, such as "classical" or "log_gaic".
    variance
        "analytic" (third derivatives), "lancaster_chesher" (a regression on the scores), "bootstrap" or
        "model" (the expectation under the fit).
    n_simulations
        Calibrate the p-value with exactly this many simulated data sets. By default there are up to 199.
        With 0, only the statistic and its asymptotic p-value are computed.
    n_resamples
        For the bootstrap variance.
    rng
        A seed or generator.
    executor
        A Dask client or `concurrent.futures` executor to run on.

    Returns
    -------
    GIMT
        The `statistic`, its `df`, a calibrated `pvalue`, and the `asymptotic_pvalue` of the literature.

    References
    ----------
    Golden, Henley, White and Kashner (2016). Generalized information matrix tests for detecting model
    misspecification. Econometrics, 4(4), 46.

    Examples
    --------
    >>> import misspec as ms
    >>> fit = ms.fit("mdvis ~ lncoins + idp", "examples/randhie.csv", "poisson")
    >>> test = ms.gimt(fit, "log_gaic", n_simulations=19)
    >>> test.df, test.pvalue
    (1, 0.05)
    """
    estimate = tested_estimate(fit, executor, rng)
    chosen = chosen_test(test, len(estimate.theta))
    require_choice("variance", variance, VARIANCES)
    if n_simulations is not None and n_simulations != 0:
        n_simulations = simulation.checked_count(n_simulations)
    if (reason := simulation.obstacle(estimate)) and (variance == "model" or n_simulations):
        raise InferenceError(
            f"{reason} Use a variance other than 'model', and leave {spelt('n_simulations')} out."
        )

    with np.errstate(all="ignore"):
        sums = fitted_information(estimate)
        found = adjusted(Hypothesis(chosen, estimate), sums)
        own = Hypothesis(replace(chosen, is_invariant=False) if chosen.has_units else chosen, estimate)
        untested = GIMT(
            model=fit.model,
            null=equality_null(fit.sampling),
            notes=estimate.notes,
            test=chosen.name,
            variance=variance,
            estimate=own.expand(sums.a, sums.b).value[0],
        )
        if found is None:
            return untested
        hypothesis, is_regular = found
        statistic = Statistic(hypothesis, variance, n_resamples)
        seeds = seed_sequence(rng).spawn(2)
        result = _with_statistic(untested, statistic, sums, is_regular, np.random.default_rng(seeds[0]))
        if n_simulations == 0:
            return result
        is_quick = simulation.work(estimate) <= calibration.GIMT_SIMULATION_WORK
        if reason or not (n_simulations or is_quick or simulation.is_wide(estimate)):
            return _by_multipliers(result, statistic, sums, seeds[1])
        return _by_simulation(result, statistic, n_simulations, seeds[1])


# The named tests, as a list for the docstring.
_NAMED = "\n".join(f'- "{name}": {test.description}' for name, test in TESTS.items())
gimt.__doc__ = f"{inspect.getdoc(gimt)}\n\nNotes\n-----\nThe named tests, for k parameters:\n\n{_NAMED}"


def _with_statistic(
    result: GIMT, statistic: Statistic, sums: Information, is_regular: bool, rng: np.random.Generator
) -> GIMT:
    hypothesis, notes = statistic.hypothesis, result.notes
    estimate, df = hypothesis.estimate, hypothesis.df
    n_units, units = count_units(estimate)
    needed = df + 2 if n_units < estimate.sample.nobs else df + len(estimate.theta) + 1
    if statistic.variance != "model" and n_units < needed:
        simpler = f"Use {spelt('ms.check')}, or a test with one component such as 'log_gaic'"
        raise InferenceError(
            f"There are only {n_units:,} independent {units}, and the variance of the "
            f"{result.test} test needs {needed:,}. {simpler if df > 1 else 'Add data'}."
        )
    if statistic.variance == "bootstrap":
        if not isinstance(statistic.n_resamples, numbers.Integral) or statistic.n_resamples < 2 * df + 10:
            raise SpecificationError(
                f"The bootstrap variance of {df} components needs n_resamples of at least {2 * df + 10}."
            )
        variance, count, failures = statistic.bootstrap_variance(estimate, rng)
        value = quadratic_form(hypothesis.expand(sums.a, sums.b).value, variance[None])[0]
        denominator = hotelling_df(count - 1, df)
        asymptotic = f_pvalue(value * denominator / (df * (count - 1)), df, denominator)
        notes += failures
        notes += resampling_scheme(estimate.sample).notes
    else:
        value = statistic.of(estimate.sample, estimate.theta[None], sums, rng)[0]
        asymptotic = chi2_pvalue(value, df)
    if not np.isfinite(value):
        raise InferenceError(
            f"The {statistic.variance} variance of the {result.test} test could not be computed for this "
            f"fit. Use another variance, or {spelt('ms.check')}."
        )
    if not is_regular:
        notes += (
            "This statistic has no chi-square law at any sample size, so it has no asymptotic p-value.",
        )
    notes += hypothesis.test.cautions(hypothesis.frame.T @ sums.a[0] @ hypothesis.frame, estimate.sample.nobs)
    return replace(
        result,
        statistic=float(value),
        df=df,
        asymptotic_pvalue=asymptotic if is_regular else None,
        method="not calibrated",
        notes=notes,
    )


def _by_simulation(result: GIMT, statistic: Statistic, count: int | None, rng: Seed) -> GIMT:
    estimate = simulation.written_out(statistic.hypothesis.estimate)
    k = len(estimate.theta)

    def measure(sample: Sample, theta: Array, generator: np.random.Generator) -> Array:
        return statistic.of(sample, theta, information(estimate.model, sample, theta), generator)[:, None]

    draws = simulation.calibrate(
        estimate,
        np.array([[result.statistic]]),
        measure,
        lambda found: rank_pvalue(found[:, 0]),
        count=count or calibration.SIMULATIONS,
        may_stop=count is None,
        rng=rng,
        widest=max(BATCH_DERIVATIVE_CELLS // (statistic.hypothesis.test.components(k) * k * max(k, 64)), 1),
    )
    return replace(
        result,
        pvalue=draws.pvalue,
        method=draws.method,
        null=distribution_null(estimate.model),
        n_simulations=len(draws),
        notes=(*result.notes, *draws.notes),
    )


def _by_multipliers(result: GIMT, statistic: Statistic, sums: Information, rng: Seed) -> GIMT:
    """W has no usable law here, so the components' first-order parts are tested one at a time."""
    whole = replace(statistic.hypothesis, combinations=None)
    frame, slopes = np.linalg.inv(whole.estimate.inverse_root), whole.null_slopes(sums.a)
    sizes = np.linalg.norm(frame @ slopes[0] @ frame.T, axis=(1, 2))
    if result.asymptotic_pvalue is None and not (whole.test in TESTS.values() and (sizes > 0).all()):
        raise InferenceError(
            "Without simulation only a function that is linear in B - A near A = B can be calibrated, and "
            f"this one is not. Use {spelt('ms.check')}, or a named test."
        )
    matrices = Matrices(slopes[:, sizes > 0] / sizes[sizes > 0, None, None])
    evidence = multipliers.multiplier_tests(
        whole.estimate, [matrices], lambda each: matrices.of(each.b - each.a), sums, rng
    )
    pvalues = evidence.pvalues[~np.isnan(evidence.pvalues)]
    method = multipliers.describe(whole.estimate)
    if len(pvalues) > 1:
        method += ", for the strongest component"
    return replace(result, pvalue=simes(pvalues) if len(pvalues) else 1.0, method=method)
