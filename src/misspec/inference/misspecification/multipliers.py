"""Tests that refit nothing: each unit's influence on an indicator is summed, and the sum is studentised.

They serve clusters, weights, time series, models with no simulator and samples too large to refit. The
influences are very skewed, which ruins the plain z test. There are two remedies.

From the data alone, the sum is referred to its law under exponential multipliers. A sample often lacks the
rare large unit that would cancel a departure, so one is added.

Where the model can simulate, the skew is taken out. A sum over its own standard error has skewness -2 g, and
over the model's it has g. So there is none if the variance is one part the data's to two parts the model's,
on the log scale. The data still say how much dependence and weights add to the variance of single rows.

The first is better at finding a wrong mean, and the second a wrong spread. The larger z is taken. That is
not adjusted for, as the first is cautious and so is the adjustment for many indicators.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from misspec.core.arrays import Array, Seed
from misspec.core.blocks import Block
from misspec.core.quadratic_forms import Symmetric
from misspec.core.sample import Sample
from misspec.core.terms import Terms, weighted
from misspec.core.tolerances import ZERO_STATISTIC
from misspec.errors import InferenceError
from misspec.estimation.estimate import Estimate
from misspec.inference import calibration
from misspec.inference.misspecification.independent_units import (
    count_units,
    each_way,
    missed_variance,
    unit_total,
)
from misspec.inference.misspecification.information import Information, rows_per_block, share_of
from misspec.inference.misspecification.null_moments import null_moments
from misspec.inference.misspecification.score_tests import ScoreTests

FEWEST_SLOPE_BLOCK_ROWS = 2048
"""A block takes a step for every triple of linear predictors, so small ones would be all overhead."""


class Evidence(NamedTuple):
    """For each indicator. One that is zero whatever the data has no z or p-value."""

    z: Array
    pvalues: Array


def describe(estimate: Estimate) -> str:
    n_units, units = count_units(estimate)
    return f"multipliers on the influence of {n_units:,} {units}"


def multiplier_tests(
    estimate: Estimate,
    tested: Sequence[Symmetric],
    read: Callable[[Information], Array],
    sums: Information,
    rng: Seed,
    scores: ScoreTests | None = None,
) -> Evidence:
    """Test, one at a time, that each tr(L D) has mean zero, and then that each of the `scores` has.

    `read` gives the former from A and B.
    """
    model, theta = estimate.model, estimate.theta[None]
    n_units, units = count_units(estimate)
    if n_units < (fewest := calibration.FEWEST_MULTIPLIER_UNITS):
        are_clustered = units != model.observations
        raise InferenceError(
            f"There are only {n_units} independent {units}, and a test that does not simulate needs at least "
            f"{fewest}. Collect more"
            + (f", or refit as independent {model.observations} if they are." if are_clustered else ".")
        )
    if estimate.sample.nobs < (each := calibration.FEWEST_MULTIPLIER_ROWS_PER_PARAMETER) * theta.size:
        raise InferenceError(
            f"There are {estimate.sample.nobs:,} {model.observations} for {theta.size:,} parameters, and a "
            f"test that does not simulate needs {each} for each. Simplify the model or add data."
        )
    n_entries = sum(map(len, tested))
    n_indicators = n_entries + len(scores or ())
    rows = rows_per_block(model, 1, n_indicators)

    def of_rows(block: Block, terms: Terms) -> Array:
        each = [terms.contraction(matrices) for matrices in tested]
        return np.concatenate([*each, scores.of_rows(block, terms)] if scores else each, axis=1)

    def powers(pull: Array) -> _Powers:
        def influence(block: Block) -> Array:
            terms = model.evaluate(theta, block)
            total = pull @ terms.scores[0]
            total += of_rows(block, terms)[0]
            return total

        found = _Powers(*unit_total(estimate.sample, influence, _Powers.of, rows))
        if not estimate.sample.sampling.is_two_way:
            return found
        # Each cell was counted both ways. The variance is kept at least at the mean of the two ways'.
        cells = _Powers(*unit_total(estimate.sample.clustered_by(2), influence, _Powers.of, rows))
        return found._replace(squares=np.maximum(found.squares - cells.squares, found.squares / 2))

    levels = read(sums._replace(b=2 * sums.a))[0]  # that is tr(L A)
    departure = _less_overfitting(read(sums)[0], levels, theta.size, estimate.sample.nobs)
    share = scores.share if scores else share_of(estimate)
    pull = _slopes(estimate, share, tested, max(rows, FEWEST_SLOPE_BLOCK_ROWS)) @ estimate.inverse_hessian
    observed = powers(np.vstack([pull, scores.pull]) if scores else pull)
    if scores:
        n_ways = len(each_way(estimate.sample))
        understated = scores.shrinkage() * np.sqrt(1 + missed_variance(estimate))
        departure = np.append(departure, observed.totals[n_entries:] / n_ways / understated)
        levels = np.append(levels, np.zeros(len(scores)))
    z = _with_unseen_unit(departure, levels, observed)
    if null := null_moments(estimate, of_rows, n_indicators, rng):
        has_groups = n_units < estimate.sample.nobs
        z = np.where(null.excess < calibration.LEAST_SEEN_VARIANCE, 0.0, z)
        z = np.fmax(z, _with_model_variance(departure, powers(null.pull), null.excess, has_groups))
    is_live = observed.squares * estimate.sample.nobs > ZERO_STATISTIC
    z = np.where(is_live, np.sign(departure) * z, np.nan)
    return Evidence(z, 2 * special.ndtr(-np.abs(z)))


class _Powers(NamedTuple):
    """Sums over units of the powers of each indicator's influence."""

    totals: Array
    squares: Array
    cubes: Array
    fourths: Array
    extremes: list[Array]
    """For each block, the largest influence upwards and the largest downwards."""

    @classmethod
    def of(cls, values: Array, counts: Array | None) -> _Powers:
        squares = values**2
        repeated = weighted(squares, counts)
        extremes = np.stack([values.max(axis=-1), -values.min(axis=-1)])
        totals, cubes = weighted(values, counts).sum(axis=-1), np.vecdot(repeated, values)
        return cls(totals, repeated.sum(axis=-1), cubes, np.vecdot(repeated, squares), [extremes])


def _less_overfitting(departure: Array, levels: Array, k: int, nobs: int) -> Array:
    """Fitting shrinks each squared score by its leverage, so a deficit of that size is excused."""
    shrinkage = calibration.LEVERAGE_FACTOR * k / nobs * levels
    return departure - np.clip(departure, np.minimum(-shrinkage, 0), np.maximum(-shrinkage, 0))


def _with_model_variance(departure: Array, powers: _Powers, excess: Array, has_groups: bool) -> Array:
    """The size of z. Dividing by the squares of a few groups leaves it short tails, which are allowed for."""
    t = np.abs(departure) / np.sqrt(powers.squares) * np.cbrt(excess)
    if not has_groups:
        return t
    kurtosis = -2 * powers.fourths / powers.squares**2
    return t + np.minimum(-kurtosis * t * (t**2 - 3) / 24, calibration.MOST_EXPANSION_GAIN)  # Cornish-Fisher


def _with_unseen_unit(departure: Array, levels: Array, powers: _Powers) -> Array:
    """The size of z, from the data alone."""
    sign: Array = np.sign(departure)
    largest: Array = np.max(powers.extremes, axis=0)
    is_deficit = sign * levels < -calibration.DEFICIT_TRACE
    opposed: Array = np.where(sign > 0, largest[1], largest[0])
    opposed = opposed.clip(0)
    unseen = np.where(
        is_deficit,
        calibration.UNSEEN_SCORE_FACTOR * largest.max(axis=0),
        calibration.UNSEEN_UNIT_FACTOR * opposed,
    )
    return _deviates(np.abs(departure) - unseen, powers.squares + unseen**2, sign * powers.cubes - unseen**3)


def _slopes(estimate: Estimate, share: Sample, tested: Sequence[Symmetric], rows: int) -> Array:
    """The gradient in theta of each tr(L D). A share of a large sample will do: noise only adds variance."""

    def of_block(block: Block) -> Array:
        terms = estimate.model.evaluate(estimate.theta[None], block)
        return np.vstack([terms.contraction_gradient(each, block.multiplier)[0] for each in tested])

    return share.total(of_block, rows) * (estimate.sample.nobs / share.nobs)


def _deviates(total: Array, squares: Array, cubes: Array) -> Array:
    """The normal deviate of the chance that the multiplied sum is negative, from three sums of powers."""
    t, skew = np.maximum(total, 0) / np.sqrt(squares), cubes / squares**1.5
    # Against the skew this is Wilson and Hilferty's cube root. With it, the gain is capped.
    against = np.minimum(skew, -1e-6)
    cautious = 3 / -against * (np.cbrt(1 - against * t) - 1) + against / 6
    gain = np.minimum(skew * (2 * t**2 + 1) / 6, calibration.MOST_EXPANSION_GAIN)
    z = np.where(skew < 0, cautious, t + gain)
    return np.where(t > 0, np.maximum(z, 0), 0.0)
