"""Covariances of an estimate, each with the reference law for its tests."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block, product
from misspec.core.matrices import is_definite, scaled_inverse, unit_scale
from misspec.core.products import gram
from misspec.core.timeline import Timeline
from misspec.core.tolerances import FULL_LEVERAGE, NO_VARIATION
from misspec.errors import InferenceError, listing, require_choice, row_listing
from misspec.estimation.estimate import Estimate
from misspec.estimation.score_products import sandwiches
from misspec.estimation.sums import score_weights
from misspec.inference.calibration import FEWEST_BLOCKS
from misspec.inference.choices import COVARIANCES
from misspec.inference.covariance import long_run
from misspec.inference.covariance.degrees_of_freedom import DegreesOfFreedom, residual_df
from misspec.inference.covariance.design_df import DesignSatterthwaite
from misspec.inference.covariance.hac import placed
from misspec.inference.covariance.jackknife import jackknife
from misspec.inference.covariance.rare_events import rare_event_df
from misspec.inference.covariance.satterthwaite import Satterthwaite
from misspec.inference.covariance.stratified import stratified_jackknife
from misspec.inference.covariance.two_way import TwoWay

FEW_CLUSTERS = 15
"""With fewer, a note warns that the errors are rough."""


@dataclass(frozen=True, eq=False)
class Covariance:
    """The covariance of theta, in the model's working basis."""

    name: str
    description: str
    matrix: Array
    df: DegreesOfFreedom = field(default_factory=DegreesOfFreedom)
    most_restrictions: float = math.inf
    alone: Array | None = None
    """The part of the inverse Hessian in directions that rest on one unit. They have no robust error."""
    timeline: Timeline | None = None
    notes: tuple[str, ...] = ()
    two_way: TwoWay | None = None
    is_small_sample: bool = False
    """Whether tests and intervals of dispersions allow for their bias."""

    @property
    def lags(self) -> int | None:
        """Those of a Newey-West covariance."""
        return None if self.timeline is None else self.timeline.lags

    def of(self, rows: Array) -> Array:
        """The covariance of contrasts on theta."""
        return self.two_way.of(rows) if self.two_way else rows @ self.matrix @ rows.T

    def variances(self, rows: Array) -> Array:
        """The variance of each contrast on theta, taken alone."""
        return self.two_way.variances(rows) if self.two_way else variances(rows, self.matrix)

    def dfs(self, rows: Array) -> Array:
        """The degrees of freedom of each contrast on theta."""
        return self.df.each(rows)


def covariance(estimate: Estimate, choice: str | Timeline) -> Covariance:
    if estimate.sample.sampling.clusters and estimate.sample.n_units < 2:
        raise InferenceError(
            f"All rows are in one cluster of {estimate.sample.sampling.clusters[0]}, and two are needed."
        )
    if not isinstance(choice, Timeline):
        require_choice("covariance", choice, COVARIANCES)
    if not len(estimate.theta):
        return Covariance("none", "none, as every parameter is on a bound", np.empty((0, 0)))
    with np.errstate(over="ignore", invalid="ignore"):
        found = _hac(estimate, choice) if isinstance(choice, Timeline) else _BY_NAME[choice](estimate)
    if _is_rounding(estimate, found.matrix):
        unit = estimate.sample.sampling.unit
        raise InferenceError(
            f"There are no robust errors, because the model fits every {unit} exactly, to within rounding. "
            f"Check that the response varies and is not in tiny units, and that each {unit} does not have "
            "its own terms."
        )
    return found


def _is_rounding(estimate: Estimate, matrix: Array) -> bool:
    """Whether a covariance is no more than the rounding of theta, or of the scores, would give."""
    of_theta = estimate.hessian.diagonal() @ np.spacing(estimate.theta) ** 2
    return bool(np.sum(matrix * estimate.hessian) < of_theta + NO_VARIATION * estimate.row_unit)


def _jackknife(estimate: Estimate) -> Covariance:
    sample = estimate.sample
    if sample.sampling.is_two_way:
        return _two_way(estimate, _jackknife)
    if sample.sampling.strata is not None:
        return _of_survey(estimate, "jackknife", stratified_jackknife(estimate))
    matrix, alone, has_high_leverage = jackknife(estimate)
    df = max(residual_df(sample, len(matrix) + estimate.n_absorbed), 1)
    corrections = [Satterthwaite(estimate, df)] if has_high_leverage else []
    result = Covariance(
        "jackknife",
        "jackknife",
        matrix,
        DegreesOfFreedom(df, corrections, rare_event_df(estimate, df)),
        most_restrictions=df,
        alone=alone,
        is_small_sample=True,
    )
    if sample.sampling.clusters or sample.sampling.group:
        result = replace(result, matrix=matrix * df / (df + 1))
    if sample.sampling.clusters:
        return _clustered(estimate, result)
    return replace(result, notes=(_few_rows_note(estimate),)) if sample.nobs < FEW_CLUSTERS else result


def _few_rows_note(estimate: Estimate) -> str:
    observations = estimate.model.observations
    note = f"So few {observations} cannot carry robust errors, which are wide and erratic."
    if observations != "rows" or estimate.scales:
        return note
    return (
        f"{note} If a row sums up independent trials, give each outcome a row of its own, with its count in "
        "freq_weights."
    )


def _sandwich(estimate: Estimate) -> Covariance:
    sample = estimate.sample
    if sample.sampling.is_two_way:
        return _two_way(estimate, _sandwich)
    if sample.sampling.strata is not None:
        return _of_survey(estimate, "sandwich", plain_sandwich(estimate))
    result = _with_lone_directions(estimate, "sandwich", plain_sandwich(estimate))
    if not sample.sampling.clusters:
        return result
    return _clustered(estimate, replace(result, matrix=result.matrix * sample.n_units / (sample.n_units - 1)))


def plain_sandwich(estimate: Estimate) -> Array:
    """A^-1 B A^-1 / n, with no small-sample factor."""
    bread, meat = estimate.inverse_hessian[None], estimate.outer[None]
    return sandwiches(estimate.model, estimate.sample, estimate.theta[None], bread, meat)[0]


def _with_lone_directions(
    estimate: Estimate, name: str, matrix: Array, timeline: Timeline | None = None
) -> Covariance:
    """A direction that rests on one unit has no score, so only a singular meat calls for finding them."""
    meat = estimate.hessian @ matrix @ estimate.hessian
    if not np.isfinite(meat).all():
        raise InferenceError(
            "The scores overflow, so there are no robust errors. Look for extreme values in the data or the "
            "offset. If this is a score test, the hypothesis is too far from the data: use wald."
        )
    # Absorbed effects lend such a direction a little score from the other units.
    if not (estimate.absorbing or _is_singular(meat, estimate)):
        return Covariance(name, name, matrix, timeline=timeline)
    if timeline is not None and timeline.time is not None:  # the rows of a period are one unit
        estimate = long_run.in_blocks(estimate, timeline, timeline.n_periods)
    return Covariance(name, name, matrix, alone=jackknife(estimate).alone, timeline=timeline)


def _is_singular(meat: Array, estimate: Estimate) -> bool:
    scale = unit_scale(estimate.hessian)
    scaled = meat * np.outer(scale, scale)
    return not is_definite(scaled - 1e-12 * np.trace(scaled) * np.eye(len(scale)))


def _clustered(estimate: Estimate, result: Covariance) -> Covariance:
    count, name = estimate.sample.n_units, estimate.sample.sampling.clusters[0]
    notes: tuple[str, ...] = ()
    if count < FEW_CLUSTERS:
        is_jackknife = result.name == "jackknife"
        trust = "rough" if is_jackknife else "too small and tests too eager; the jackknife does better"
        notes = (f"With so few clusters ({count} of {name}), the standard errors are {trust}.",)
    description = f"{result.name}, {count:,} clusters of {name}"
    return replace(result, description=description, most_restrictions=count - 1, notes=notes)


def _of_survey(estimate: Estimate, name: str, matrix: Array) -> Covariance:
    sampling, df = estimate.sample.sampling, residual_df(estimate.sample, len(matrix))
    assert sampling.strata is not None
    dfs = DegreesOfFreedom(df)
    if name == "jackknife":
        corrections = [DesignSatterthwaite(estimate, sampling.strata, df)]
        dfs = DegreesOfFreedom(df, corrections, rare_event_df(estimate, df))
    count, design = estimate.sample.n_units, sampling.strata.describe(sampling.clusters[0])
    if sampling.strata.has_clusters and count < sampling.strata.sizes.sum():
        design += f" ({count:,} PSUs have fitted rows)"
    note = f"With so few PSUs ({count}), the standard errors are rough."
    return replace(
        _with_lone_directions(estimate, name, matrix),
        description=f"{name}, {design}",
        notes=(note,) if count < FEW_CLUSTERS else (),
        df=dfs,
        most_restrictions=df,
        is_small_sample=name == "jackknife",
    )


def _two_way(estimate: Estimate, one_way: Callable[[Estimate], Covariance]) -> Covariance:
    first, second, both = (
        one_way(replace(estimate, sample=estimate.sample.clustered_by(way))) for way in range(3)
    )
    two_way = TwoWay(np.stack([first.matrix, second.matrix, both.matrix]), first.name == "sandwich")
    alone = [part.alone for part in (first, second) if part.alone is not None]
    return replace(
        first,
        description=f"{first.description} and {second.description.partition(', ')[2]}",
        matrix=two_way.of(np.eye(len(estimate.theta))),
        df=first.df.two_way(second.df),
        most_restrictions=min(first.most_restrictions, second.most_restrictions),
        alone=np.sum(alone, axis=0) if alone else None,
        notes=first.notes + second.notes,
        two_way=two_way,
    )


def _hessian(estimate: Estimate) -> Covariance:
    return Covariance(
        "hessian", "inverse Hessian", estimate.inverse_hessian, notes=_classical_notes(estimate)
    )


def _opg(estimate: Estimate) -> Covariance:
    if estimate.sample.sampling.is_two_way or _is_singular(estimate.outer, estimate):
        raise InferenceError(
            "The outer product of the scores has no inverse here: that needs more independent units than "
            "parameters, and no parameter that rests on one unit. Use another covariance."
        )
    matrix = scaled_inverse(estimate.outer)
    return Covariance("opg", "outer product of scores", matrix, notes=_classical_notes(estimate))


def _classical_notes(estimate: Estimate) -> tuple[str, ...]:
    if estimate.sample.sampling.weights:
        return ("These errors ignore the sampling design, and take the weights scaled to mean 1.",)
    return ("These errors are valid only if the model is right.",)


def _hc(estimate: Estimate, name: str, power: int) -> Covariance:
    """Each row's score is divided by (1 - h)^(power / 2), where h is its hat value."""
    model, sample = estimate.model, estimate.sample
    if power:
        estimate.require_no_absorbed(name, "Use 'jackknife', which does.")
    if sample.sampling.clusters:
        raise InferenceError(
            f"{name} treats rows as independent. With clusters use 'jackknife' or 'sandwich'."
        )

    def sandwich(block: Block) -> tuple[Array, list[Array], list[int]]:
        terms = model.evaluate(estimate.theta[None], block)
        if (found := terms.leverage(estimate.hessian, block.weights)) is None:
            raise InferenceError(
                f"{name} is for models with a single regression. Use 'jackknife', its general form."
            )
        hat, n_coefficients = found
        weights = product(score_weights(block), (1 - hat) ** -power)
        return (
            gram(estimate.inverse_hessian @ terms.scores[0], weights),
            [block.rows[hat > 1 - FULL_LEVERAGE]],
            [n_coefficients],
        )

    total, lone_rows, (n_coefficients, *_) = sample.total(sandwich, model.hints.block_rows)
    if power and len(rows := np.concatenate(lone_rows)):
        alone = jackknife(estimate).alone
        shares = lone_shares(model.basis, 0 * total if alone is None else alone, estimate.inverse_hessian)
        terms = listing(
            term for term, share in zip(model.names, shares, strict=True) if share > FULL_LEVERAGE
        )
        raise InferenceError(
            f"{name} is undefined, because the leverage is 1 in {row_listing(rows)}, on which "
            f"{terms or 'the fit'} rests alone. Use 'jackknife', which gives errors for the other "
            "parameters, or remove the term."
        )
    df = residual_df(sample, n_coefficients + estimate.n_absorbed)
    matrix = total if power else total * sample.nobs / df
    return replace(_with_lone_directions(estimate, name, matrix), df=DegreesOfFreedom(df))


def _hac(estimate: Estimate, timeline: Timeline) -> Covariance:
    """Without lags, the jackknife of blocks of time, corrected for the dependence between them."""
    timeline = placed(estimate.sample, timeline)
    if timeline.lags is not None:
        return long_run_sandwich(estimate, timeline)
    persistence = long_run.score_persistence(estimate, timeline)
    count = persistence.count_blocks(timeline.n_periods)
    result = _jackknife(long_run.in_blocks(estimate, timeline, count))
    correction = long_run.correction_of_theta(estimate, persistence, count)
    note = "The series is short for how persistent it is, so the standard errors are rough."
    return replace(
        result,
        name="hac",
        description=f"HAC by the jackknife of {timeline.describe_blocks(count)}",
        matrix=correction @ result.matrix @ correction.T,
        timeline=replace(timeline, n_blocks=count),
        notes=(note,) if min(persistence.n_independent, timeline.n_periods) < FEWEST_BLOCKS else (),
    )


def long_run_sandwich(estimate: Estimate, timeline: Timeline) -> Covariance:
    """Newey and West's covariance, or without lags the sandwich of the timeline's blocks."""
    meat, root = long_run.long_run_meat(estimate, timeline), estimate.inverse_root
    result = _with_lone_directions(estimate, "hac", root @ meat @ root.T, timeline)
    if timeline.lags is not None:
        periods = "" if timeline.time is None else f" of {timeline.n_periods:,} periods"
        return replace(result, description=f"HAC with {timeline.lags} Bartlett lags{periods}")
    df = timeline.n_blocks - 1
    return replace(
        result,
        description=f"HAC by the sandwich of {timeline.describe_blocks(timeline.n_blocks)}",
        matrix=result.matrix * (df + 1) / df,
        df=DegreesOfFreedom(df),
        most_restrictions=df,
    )


def variances(rows: Array, matrix: Array) -> Array:
    """The variance of each linear combination of theta in `rows`."""
    return np.vecdot(rows @ matrix, rows)


def lone_shares(rows: Array, alone: Array, inverse_hessian: Array) -> Array:
    """The share of each combination's classical variance that rests on a single unit."""
    return variances(rows, alone) / variances(rows, inverse_hessian)


_BY_NAME: dict[str, Callable[[Estimate], Covariance]] = {
    "jackknife": _jackknife,
    "sandwich": _sandwich,
    "hessian": _hessian,
    "opg": _opg,
    "hc1": lambda estimate: _hc(estimate, "hc1", 0),
    "hc2": lambda estimate: _hc(estimate, "hc2", 1),
    "hc3": lambda estimate: _hc(estimate, "hc3", 2),
}
"""The choices of `cov`."""
