"""The errors of predictions, and of their averages over rows.

An average over the fitted rows varies for two reasons: the estimates vary, and other rows might have been
sampled. So a unit's influence is its pull through the estimates plus its own deviation from the average. The
two are uncorrelated only if the mean is right.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.sample import Sample
from misspec.core.units import count_units
from misspec.errors import InferenceError
from misspec.inference.calibration import MOST_LONE_SHARE
from misspec.inference.choices import CLASSICAL_COVARIANCES
from misspec.inference.covariance.estimators import lone_shares
from misspec.inference.covariance.long_run import Series
from misspec.inference.covariance.totals import covariance_of_totals
from misspec.inference.effects.population import Population
from misspec.inference.estimates import Fitted, with_errors
lazy from misspec.inference.absorbed.averages import Dependence

type Choice = Callable[[Block], Array]
"""The places of a block's rows that are averaged over."""


class Averages(NamedTuple):
    values: Array
    errors: Array
    dfs: Array
    matrix: Array


@dataclass(frozen=True, eq=False)
class RowQuantities:
    """Some m quantities that each row has, such as its predictions."""

    totals: Callable[[Block], Array]
    """A block's weighted sums, each with its gradient in theta: shape (m, 1 + k)."""
    values: Series
    """Shape (m, n)."""
    stays_in_row: Array | bool
    """Which ones use a parameter that rests on one unit only in that unit's own rows."""
    block_rows: int


def averages(
    fit: Fitted, quantities: RowQuantities, population: Population | None, fixed_rows: bool
) -> Averages:
    """With no population, over the fitted rows."""
    sample = fit.estimate.sample if population is None else population.sample
    choose = None if population is None or population.subset is None else population.chosen
    is_sampled = not fixed_rows and (population is None or population.n_given is None)

    means, weight = mean_of_rows(fit, quantities.totals, population, quantities.block_rows)
    values, gradients = means[:, 0], means[:, 1:]

    def deviations(block: Block) -> Array:
        if choose is None:
            return (quantities.values(block) - values[:, None]) / weight
        each = np.zeros((len(values), len(block)))  # the other rows stay, as they are part of the design
        if len(rows := choose(block)):
            each[:, rows] = (quantities.values(block.take(rows)) - values[:, None]) / weight
        return each

    absorbed = Dependence.of(fit.estimate, sample, deviations) if fit.estimate.absorbing else None
    if absorbed is not None:
        gradients = gradients + absorbed.gradients
    variances = np.maximum(fit.covariance.variances(gradients), 0)
    matrix = with_errors(fit.covariance.of(gradients), np.sqrt(variances))
    errors, dfs = errors_and_dfs(fit, gradients)
    series: Series = deviations
    if absorbed is not None and is_sampled:
        sample, series = absorbed.with_pulls()
    elif absorbed is not None:
        absorbed.require_none(variances)
    if is_sampled:
        df = _df_of_rows(fit, sample, choose, quantities.block_rows)
        of_rows, cross = _sampling_covariances(fit, sample, series, gradients, quantities.block_rows)
        if fit.sampling.strata is None:  # a survey's totals have their factor for few units
            of_rows, cross = of_rows * (1 + 1 / df), cross * (1 + 1 / df)
        matrix, dfs = _with_rows(matrix, of_rows, cross), _dfs_with_rows(fit, dfs, df, matrix, of_rows)
        # A lone unit has no residual, so its deviation holds all of its noise.
        is_valid = ~np.isnan(errors) | quantities.stays_in_row
        errors = np.sqrt(np.where(is_valid, matrix.diagonal(), np.nan))
        values = values if absorbed is None else values - absorbed.biases(errors)
    return Averages(values, errors, dfs, matrix + 0 * np.outer(errors, errors))  # keeps the NaNs


def mean_of_rows(
    fit: Fitted, totals: Callable[[Block], Array], population: Population | None, block_rows: int
) -> tuple[Array, float]:
    """From each block's weighted totals, their weighted mean and the sum of the weights."""
    sample = fit.estimate.sample if population is None else population.sample

    def of_block(block: Block) -> tuple[Array, float] | None:
        if population is not None and population.subset is not None:
            block = block.take(population.chosen(block))
        return (totals(block), float(block.row_weights.sum())) if len(block) else None

    total, weight = sample.total(of_block, block_rows)
    if not (np.abs(total / weight) < 1e100).all():  # their variances have to be finite too
        raise InferenceError("The expected response overflows in some rows. Check the values asked for.")
    return total / weight, weight


def _df_of_rows(fit: Fitted, sample: Sample, choose: Choice | None, block_rows: int) -> float:
    """The degrees of freedom of the units' deviations. A subset may hold few of the units."""
    if choose is None and not fit.sampling.clusters:
        return fit.covariance.df.nominal

    def is_chosen(block: Block) -> Array:
        assert choose is not None
        return np.bincount(choose(block), minlength=len(block)) > 0

    ways = [sample.clustered_by(way) for way in range(2)] if sample.sampling.is_two_way else [sample]
    count = min(way.n_units if choose is None else count_units(way, is_chosen, block_rows) for way in ways)
    if count < 2:
        unit = fit.sampling.unit if fit.sampling.clusters else "row"
        raise InferenceError(
            f"The subset has only one {unit}, so nothing shows how others like it vary. Widen it, or pass "
            "fixed_rows=True for the average in these very rows."
        )
    return min(fit.covariance.df.nominal, count - 1)


def _sampling_covariances(
    fit: Fitted, sample: Sample, deviations: Series, gradients: Array, block_rows: int
) -> tuple[Array, Array]:
    """That of the units' deviations, and theirs with the units' pulls, under the fit's design."""
    model, theta, m = fit.estimate.model, fit.estimate.theta[None], len(gradients)
    pull = gradients @ fit.estimate.inverse_hessian

    def series(block: Block) -> Array:
        return np.vstack([deviations(block), pull @ model.evaluate(theta, block, 1).scores[0]])

    joint = covariance_of_totals(replace(sample, sampling=fit.sampling), series, block_rows)
    return joint[:m, :m], joint[:m, m:] * (fit.cov not in CLASSICAL_COVARIANCES)


def _with_rows(of_estimates: Array, of_rows: Array, cross: Array) -> Array:
    """The parts are estimated in different ways, so their sum could imply a correlation below -1."""
    matrix = of_estimates + of_rows + cross + cross.T
    first, second = np.sqrt(np.maximum([of_estimates.diagonal(), of_rows.diagonal()], 0))
    np.fill_diagonal(matrix, np.maximum(matrix.diagonal(), (first - second) ** 2))
    return matrix


def _dfs_with_rows(fit: Fitted, dfs: Array, df_of_rows: float, of_estimates: Array, of_rows: Array) -> Array:
    """Where few units inform one part, only its share of the variance is the noisier for it."""
    nominal, own = fit.covariance.df.nominal, of_estimates.diagonal()
    if math.isinf(nominal):
        return dfs
    with np.errstate(divide="ignore", invalid="ignore"):
        total: Array = own + np.abs(of_rows.diagonal())
        share = np.nan_to_num(own / total, nan=1.0)
        excess = share**2 * (1 / dfs - 1 / nominal) + (1 - share) ** 2 * (1 / df_of_rows - 1 / nominal)
    return nominal / (1 + nominal * excess)


def errors_and_dfs(fit: Fitted, gradients: Array) -> tuple[Array, Array]:
    """Standard errors from gradients in theta, for fixed rows. One that rests on a single unit is NaN."""
    size = np.abs(gradients).max(axis=-1, keepdims=True)
    with np.errstate(all="ignore"):
        unit = np.where(size > 0, gradients / size, 0.0)  # so that squares neither overflow nor vanish
        errors = size[..., 0] * np.sqrt(np.maximum(fit.covariance.variances(unit), 0))
        if fit.covariance.alone is not None:
            shares = lone_shares(unit, fit.covariance.alone, fit.estimate.inverse_hessian)
            errors[shares > MOST_LONE_SHARE] = np.nan
    dfs = fit.covariance.dfs(np.nan_to_num(unit).reshape(-1, unit.shape[-1]))
    return errors, dfs.reshape(errors.shape)
