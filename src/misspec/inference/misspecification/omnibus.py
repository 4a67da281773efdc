"""`check`: the recommended misspecification test."""

import contextlib
import functools
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from misspec.core.arrays import Array, Seed
from misspec.core.blocks import Block
from misspec.core.capabilities import HasLinearPredictors
from misspec.core.resampling import seed_sequence
from misspec.core.sample import Sample
from misspec.core.terms import Terms
from misspec.core.tolerances import SATURATED
from misspec.errors import InferenceError, SpecificationError, require_choice, spelt
from misspec.estimation.estimate import Estimate
from misspec.estimation.sums import total_terms
from misspec.inference import calibration
from misspec.inference.fit import Fit
from misspec.inference.laws import simes
from misspec.inference.misspecification import METHODS, location, multipliers, simulation
from misspec.inference.misspecification.components import Studentised, can_studentise
from misspec.inference.misspecification.information import (
    Indicators,
    Information,
    fitted_information,
)
from misspec.inference.misspecification.location import Findings
from misspec.inference.misspecification.results import (
    NOT_TESTABLE,
    Check,
    distribution_null,
    equality_null,
    tested_estimate,
)
from misspec.inference.misspecification.score_tests import ScoreTests
from misspec.inference.monte_carlo import rank_pvalue
lazy from misspec.inference.repair.advice import Advice

Component = tuple[float, float, float]
"""A statistic, its degrees of freedom (NaN if it has none) and its own p-value."""


class Outcome(NamedTuple):
    components: dict[str, Component]
    entries: Findings
    parameters: Findings
    null: str
    pvalue: float | None = None
    method: str = NOT_TESTABLE
    n_simulations: int = 0
    notes: tuple[str, ...] = ()


def check(
    fit: Fit, *, method: str = "auto", n_simulations: int | None = None, rng: Seed = 0, executor: Any = None
) -> Check:
    """Test whether a model is misspecified, and say where.

    A correct model has A = B, where A is minus the mean Hessian and B the mean outer product of the scores.
    The test combines several measures of B - A that do not depend on units. In a regression it adds score
    tests of the link, of curves and products in the variables, of a changing dispersion and of extra zeros.

    Parameters
    ----------
    fit
        The result of `fit`.
    method
        "simulation" ranks the data among refitted draws from the fit. "chi-square" uses the model's own
        variance on a large sample. "multipliers" needs no simulator, and allows for clusters, weights and
        HAC. "auto" takes the first that is both valid and quick.
    n_simulations
        Simulate exactly this many data sets. By default there are up to 199, and fewer once the p-value is
        plainly large.
    rng
        A seed or generator.
    executor
        A Dask client or `concurrent.futures` executor to run on.

    Returns
    -------
    Check
        The `pvalue` and `verdict`, the `parameters` whose errors are affected, and after a rejection the
        `suggestions`, of which the first gives the likely `cause` and its `remedy`.

    Notes
    -----
    For n observations and k parameters, "auto" takes the first of these that applies:

    1. Multipliers, with clusters, sampling weights, HAC or no simulator.
    2. Chi-square, for a gaussian, poisson, binomial or binary family with k up to 12 and n from 5,000 to
       400,000 (160,000 at k = 12), unless a few rows dominate the statistics.
    3. Simulation, if n (1 + k^2 / 1000) is at most 10,000, or there are under 25 observations for each
       parameter. Up to 100,000 it is also used if the multipliers give a p-value between 0.001 and 0.5.
       In the first limit, an observation that is much work, such as a sequence, counts as several.
    4. Multipliers. For very rare events, "simulation" can have more power.

    The null hypothesis of simulation and chi-square is that the rows are independent, each with exactly the
    model's distribution. That of multipliers is that the model is right for one observation at a time, in the
    weighted population.

    These `components` measure B - A, and share a weight of 4:

    - "score" is all of it, weighted by its variance under the model, for the families and k of the second
      case. "index" is its part along the intercept and the linear predictor.
    - "spectrum" takes their place in other models. It is the sum of (eigenvalue - 1)^2 for A^-1 B.
    - "gaic" is tr(A^-1 B) - k.
    - "trend" is the largest entry that joins the first axis, usually the intercept, to any axis.

    A regression adds the largest score test of each of these kinds, with the weight in brackets. The 16
    variables of the largest effects get curves and the 8 largest get products, in up to three linear
    predictors.

    - "link" (8) tests the square of the linear predictor.
    - "curve" (1) tests the square of each numeric variable.
    - "wave" (0.5) tests the tanh of each of those and of the linear predictor, standardised.
    - "product" (1) tests each pair of variables. A category or spline enters by its fitted effect.
    - "dispersion" (0.5) tests one that changes with a variable or the linear predictor.
    - "zeros" (0.5) tests for more zeros than a built-in count family expects.

    Simulation gives each component a p-value among all the data sets, and ranks the weighted sum of 1 / p. It
    takes 59 draws for a large, wide model, and stopping early can never cause a rejection. A draw whose refit
    fails is replaced and counted in `notes`. With `event`, censoring times are drawn from a Cox model. The
    other methods combine the components by Simes' rule.

    Simulation ranks the two tails of "link" and "gaic" apart, since a long tail would hide the short one.

    Multipliers take part of their variance from responses drawn from the fit. That part is left out, which
    makes the test cautious, if there is no simulator, if n (1 + k^2 / 1000) passes 50,000, or if weights
    leave under 3 effective rows for each parameter. With over 16 parameters or very many rows, only the
    diagonal and first row of B - A are tested.

    References
    ----------
    White (1982). Maximum likelihood estimation of misspecified models. Econometrica, 50(1), 1-25.

    Examples
    --------
    >>> import misspec as ms
    >>> fit = ms.fit("mdvis ~ lncoins + idp + disea", "examples/randhie.csv", "poisson")
    >>> result = ms.check(fit)
    >>> result.rejected, result.cause
    (True, 'overdispersion')
    """
    estimate = tested_estimate(fit, executor, rng)
    require_choice("method", method, METHODS)
    if n_simulations is not None:
        if method not in ("auto", "simulation"):
            raise SpecificationError(
                f"The method {method!r} does not simulate. Remove {spelt('n_simulations')}."
            )
        method, n_simulations = "simulation", simulation.checked_count(n_simulations)
    if method in ("simulation", "chi-square") and (reason := simulation.obstacle(estimate)):
        raise InferenceError(f"{reason} Use the method 'multipliers'.")

    with np.errstate(all="ignore"):
        sums = fitted_information(estimate)
        checker = _Checker(Indicators(estimate), sums, seed_sequence(rng))
        result = checker.result(fit, checker.outcome(method, n_simulations))
    if result.pvalue is None or not result.rejected:
        return result
    same_check = functools.partial(check, method=method, n_simulations=n_simulations, rng=checker.seed)
    on_workers = replace(fit.estimate, sample=fit.estimate.sample.on(executor))
    advice = Advice(replace(fit, estimate=on_workers), same_check, result.pvalue)
    fit.sample.while_readable(lambda: (advice.suggestions, advice.blame))
    return replace(result, advice=advice, data=fit.data)


def _weights(components: Collection[str]) -> Array:
    known = calibration.SCORE_TEST_WEIGHTS
    each = calibration.INFORMATION_WEIGHT / max(sum(name not in known for name in components), 1)
    return np.array([known.get(name, each) for name in components])


def _simes(components: dict[str, Component]) -> float:
    return simes([p for *_, p in components.values()], _weights(components))


def _combined_pvalue(ranked: dict[str, Array], signed: dict[str, Array]) -> float:
    """Each tail of a `signed` z is ranked apart, since in a skewed z squared the long one hides the short."""
    columns, weights = [], []
    for (name, statistic), weight in zip(ranked.items(), _weights(ranked), strict=True):
        if name in signed:
            columns += [np.maximum(side, 0).max(axis=1) ** 2 for side in (signed[name], -signed[name])]
            weights += [weight * calibration.WEIGHT_OF_EACH_TAIL[name]] * 2
        else:
            columns.append(statistic)
            weights.append(weight)
    return rank_pvalue(simulation.combined(np.column_stack(columns), np.array(weights)))


@dataclass(frozen=True, eq=False)
class _Checker:
    indicators: Indicators
    sums: Information
    seed: np.random.SeedSequence

    @property
    def estimate(self) -> Estimate:
        return self.indicators.estimate

    @functools.cached_property
    def scores(self) -> ScoreTests | None:
        return ScoreTests.of(self.estimate)

    def outcome(self, method: str, count: int | None) -> Outcome:
        if np.abs(self.indicators.whitened(self.sums)[0]).max() < SATURATED:
            return self._not_testable()
        if method == "simulation":
            return self._by_simulation(count)
        if method == "chi-square":
            return self._by_chi_square()
        if method == "multipliers" or simulation.obstacle(self.estimate):
            return self._by_multipliers()
        n_entries = math.comb(len(self.estimate.theta) + 1, 2)
        most_rows = min(calibration.MOST_CHI_SQUARE_ROWS, calibration.MOST_CHI_SQUARE_WORK / n_entries**2)
        if calibration.FEWEST_CHI_SQUARE_ROWS <= self.estimate.sample.nobs <= most_rows:
            with contextlib.suppress(InferenceError):
                return self._by_chi_square()
        row_work = self.estimate.model.hints.row_work
        if simulation.work(self.estimate) * row_work <= calibration.CHECK_SIMULATION_WORK:
            return self._by_simulation()
        if simulation.is_wide(self.estimate):
            return self._by_simulation(most=calibration.WIDE_SIMULATIONS)
        outcome = self._by_multipliers()
        low, high = calibration.DOUBTFUL_PVALUES
        is_in_doubt = outcome.pvalue is not None and low < outcome.pvalue < high
        if is_in_doubt and simulation.work(self.estimate) <= calibration.DOUBTFUL_SIMULATION_WORK:
            return self._by_simulation()
        return outcome

    def _by_simulation(self, count: int | None = None, most: int = calibration.SIMULATIONS) -> Outcome:
        estimate, indicators, scores = simulation.written_out(self.estimate), self.indicators, self.scores
        is_studentised = can_studentise(estimate)

        def statistics(sample: Sample, theta: Array) -> tuple[dict[str, Array], Array]:
            def of_block(terms: Terms, block: Block) -> tuple[Array, ...]:
                sums = Information.of(terms, block.multiplier)
                return (*sums, scores.sums(theta, block, terms)) if scores else sums

            a, b, gradient, *added = total_terms(estimate.model, sample, theta, of_block)
            sums = Information(a, b, gradient)
            difference, turn = indicators.whitened(sums)
            values = indicators.read(difference, turn)
            if scores:
                values = np.hstack([values, scores.standardised(added[0], gradient)])
            if not is_studentised:
                return {"spectrum": np.sum(difference**2, axis=(1, 2))}, values
            entries = Studentised.of(estimate, sample, theta, sums)
            return entries.statistics() | {"trend": entries.trend()}, values

        def measure(sample: Sample, theta: Array, _: np.random.Generator) -> Array:
            own, values = statistics(sample, theta)
            return np.column_stack([*own.values(), values])

        own, values = statistics(estimate.sample, estimate.theta[None])
        width = len(own)

        def components(found: Array) -> dict[str, Array]:
            ranked = dict(zip(own, found[:, :width].T, strict=True))
            if not is_studentised:
                squares = location.pooled_z(found[:, width : width + 1 + len(estimate.theta)]) ** 2
                ranked |= {"gaic": squares[:, 0], "trend": squares[:, 1:].max(axis=1)}
            if scores:
                ranked |= scores.strongest(location.pooled_z(found[:, -len(scores) :]))
            return ranked

        def pvalue(found: Array) -> float:
            ranked, z = components(found), location.pooled_z(found[:, width:])
            signed = {"gaic": z[:, :1]}
            if scores and "link" in ranked:
                signed["link"] = z[:, -len(scores) :][:, scores.kinds["link"]]
            return _combined_pvalue(ranked, signed)

        observed = np.column_stack([*own.values(), values])
        draws = simulation.calibrate(
            estimate, observed, measure, pvalue, count=count or most, may_stop=count is None, rng=self.seed
        )
        df = self._studentised(estimate).df() if is_studentised else {}
        values = draws.statistics[:, width:]
        ranked = components(draws.statistics).items()
        return Outcome(
            components={name: (each[0], df.get(name, np.nan), rank_pvalue(each)) for name, each in ranked},
            entries=location.among_simulations(values[:, indicators.entries]),
            parameters=location.among_simulations(location.error_ratios(values[:, indicators.parameters])),
            null=distribution_null(estimate.model),
            pvalue=draws.pvalue,
            method=draws.method,
            n_simulations=len(draws),
            notes=draws.notes,
        )

    def _studentised(self, estimate: Estimate) -> Studentised:
        return Studentised.of(estimate, estimate.sample, estimate.theta[None], self.sums)

    def _by_chi_square(self) -> Outcome:
        if not can_studentise(self.estimate):
            raise InferenceError(
                "The chi-square method needs the model's variance in closed form, as the gaussian, poisson "
                f"and binary families have, and at most {calibration.MOST_STUDENTISED_PARAMETERS} "
                "parameters. Use the method 'auto'."
            )
        estimate = simulation.written_out(self.estimate)
        entries = self._studentised(estimate)
        excess = entries.excess_variance(estimate, np.random.default_rng(self.seed))
        if not excess <= calibration.MOST_EXCESS_VARIANCE:
            raise InferenceError(
                "The chi-square law does not hold here, as the statistics rest on too few of the "
                f"{estimate.model.observations}. Use the method 'simulation'."
            )
        df = entries.df()
        components: dict[str, Component] = {
            name: (value[0], df[name], special.chdtrc(df[name], value[0]))
            for name, value in entries.statistics().items()
            if df.get(name)
        }
        outcome = self._by_multipliers()
        components |= {
            name: each for name, each in outcome.components.items() if name not in ("entry", "gaic")
        }
        return outcome._replace(
            components=components,
            pvalue=_simes(components),
            method="chi-square laws, with the variance under the model",
            null=distribution_null(estimate.model),
        )

    def _by_multipliers(self) -> Outcome:
        indicators, estimate = self.indicators, self.estimate
        evidence = multipliers.multiplier_tests(
            estimate, indicators.matrices(), indicators.values, self.sums, self.seed, self.scores
        )
        entries = location.from_multipliers(evidence, indicators.entries)
        if np.isnan(entries.z).all():
            return self._not_testable()
        components = {"entry": (np.nanmax(entries.z**2), np.nan, np.nanmin(entries.pvalues))}
        if not np.isnan(evidence.z[0]):
            components["gaic"] = (evidence.z[0] ** 2, 1, evidence.pvalues[0])
        if scores := self.scores:
            components |= scores.by_normal_law(evidence.z[-len(scores) :])
        return Outcome(
            components=components,
            entries=entries,
            parameters=location.from_multipliers(evidence, indicators.parameters),
            null=equality_null(estimate.sample.sampling),
            pvalue=_simes(components),
            method=multipliers.describe(estimate),
        )

    def _not_testable(self) -> Outcome:
        sizes = len(self.indicators.pairs[0]), len(self.estimate.theta)
        entries, parameters = (Findings(*np.full((4, size), np.nan)) for size in sizes)
        null = equality_null(self.estimate.sample.sampling)
        return Outcome(entries=entries, parameters=parameters, null=null, components={})

    def result(self, fit: Fit, outcome: Outcome) -> Check:
        difference, turn = self.indicators.whitened(self.sums)
        values = self.indicators.read(difference, turn)[0]
        rows = np.reshape(list(outcome.components.values()), (-1, 3))
        strongest = min(rows, key=lambda row: (row[2], -row[0] / np.fmax(row[1], 1)), default=None)
        model = self.estimate.model
        parameters = location.parameter_table(self.indicators, values, outcome.parameters)
        is_effect = model.is_effect if isinstance(model, HasLinearPredictors) else None
        return Check(
            model=fit.model,
            statistic=None if strongest is None else float(strongest[0]),
            df=None if strongest is None or np.isnan(strongest[1]) else int(strongest[1]),
            pvalue=outcome.pvalue,
            method=outcome.method,
            null=outcome.null,
            notes=(*outcome.notes, *self.estimate.notes),
            n_simulations=outcome.n_simulations,
            components=pd.DataFrame(rows, list(outcome.components), ["statistic", "df", "pvalue"]),
            parameters=parameters.assign(fit_ratio=fit.se / fit.classical_se),
            directions=location.direction_table(self.indicators, values, outcome.entries),
            spectrum=1 + np.linalg.eigvalsh(difference[0]),
            effects=tuple(filter(is_effect, model.names)),
        )
