"""Calibration without simulating rows: exponential multipliers on each unit's summed influence.

It serves clusters, weights, time series, models with no simulator and samples too large to refit. Three
things that ruin the plain z test are allowed for. The influences are very skewed, so the multipliers' law is
used in place of the normal. A sample often lacks the rare large unit that would cancel a departure, so one is
added. And estimating k parameters biases D by about k / sqrt(units) standard errors, which is allowed for.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from misspec.core.arrays import Array, Seed
from misspec.core.blocks import Block
from misspec.core.poisson_weights import hashes
from misspec.core.quadratic_forms import Symmetric
from misspec.core.resampling import seed_sequence
from misspec.core.stream import add_up
from misspec.core.terms import weighted
from misspec.errors import InferenceError
from misspec.estimation.estimate import Estimate
from misspec.inference import calibration
from misspec.inference.misspecification.independent_units import count_units, run_length, unit_total
from misspec.inference.misspecification.information import Information, rows_per_block

BIAS_WORK = 10**8
"""The most rows times k^2 to spend on estimating the bias."""


class Evidence(NamedTuple):
    """For each indicator. One that is zero whatever the data has no z or p-value."""

    z: Array
    pvalues: Array


def describe(estimate: Estimate) -> str:
    n_units, units = count_units(estimate)
    return f"multipliers on the influence of {n_units:,} {units}"


def simes(pvalues: Sequence[float] | Array) -> float:
    """Simes' p-value for the hypothesis that all the null hypotheses are true."""
    return float(np.min(np.sort(pvalues) * len(pvalues) / np.arange(1, len(pvalues) + 1)))


def multiplier_tests(
    estimate: Estimate,
    tested: Sequence[Symmetric],
    read: Callable[[Information], Array],
    sums: Information,
    rng: Seed,
) -> Evidence:
    """Test, one at a time, that each tr(L D) has mean zero. `read` gives them all from A and B."""
    model, theta = estimate.model, estimate.theta[None]
    n_units, units = count_units(estimate)
    if n_units < (fewest := calibration.FEWEST_MULTIPLIER_UNITS):
        raise InferenceError(
            f"There are only {n_units} independent {units}, and a test that does not simulate needs at least "
            f"{fewest}. Collect more, or refit as independent rows if they are."
        )
    if estimate.sample.nobs < (each := calibration.FEWEST_MULTIPLIER_ROWS_PER_PARAMETER) * theta.size:
        raise InferenceError(
            f"There are {estimate.sample.nobs:,} {model.observations} for {theta.size:,} parameters, and a "
            f"test that does not simulate needs {each} for each. Simplify the model or add data."
        )
    rows = rows_per_block(model, 1, sum(map(len, tested)))

    pull = _slopes(estimate, tested, rows) @ estimate.inverse_hessian

    def influence(block: Block) -> Array:
        terms = model.evaluate(theta, block)
        total, start = pull @ terms.scores[0], 0
        for matrices in tested:
            total[start : start + len(matrices)] += terms.contraction(matrices)[0]
            start += len(matrices)
        return total

    squares, cubes, extremes = unit_total(estimate.sample, influence, _powers, rows)
    largest = np.max(extremes, axis=0)
    departure = read(sums)[0]
    is_live = squares * estimate.sample.nobs > 1e-12
    sign = np.sign(departure)
    is_biased = theta.size / np.sqrt(n_units) >= calibration.NEGLIGIBLE_BIAS
    bias = _bias(estimate, read, pull, departure, rng) if is_biased else 0.0
    excused = np.maximum(sign * calibration.BIAS_FACTOR * bias, 0)
    is_deficit = sign * read(sums._replace(b=2 * sums.a))[0] < -calibration.DEFICIT_TRACE  # that is tr(L A)
    opposed = np.maximum(np.where(sign > 0, largest[1], largest[0]), 0)
    unseen = np.where(
        is_deficit,
        calibration.UNSEEN_SCORE_FACTOR * largest.max(axis=0),
        calibration.UNSEEN_UNIT_FACTOR * opposed,
    )
    z = _deviates(np.abs(departure) - excused - unseen, squares + unseen**2, sign * cubes - unseen**3)
    z = np.where(is_live, sign * z, np.nan)
    return Evidence(z, 2 * special.ndtr(-np.abs(z)))


def _slopes(estimate: Estimate, tested: Sequence[Symmetric], rows: int) -> Array:
    """The gradient in theta of each tr(L D). A share of a large sample will do: noise only adds variance."""
    model, sample = estimate.model, estimate.sample
    is_even = not (sample.has_counts or sample.sampling.weights)
    enough = calibration.SLOPE_ROWS + calibration.SLOPE_ROWS_PER_PARAMETER * len(estimate.theta)
    surplus = max(sample.n_rows // enough, 1)
    halvings = min(surplus.bit_length() - 1, 16) if is_even else 0

    def of_piece(piece: Block) -> Array:
        terms = model.evaluate(estimate.theta[None], piece)
        return np.vstack([terms.contraction_gradient(each, piece.multiplier)[0] for each in tested])

    def of_block(block: Block) -> Array:
        if halvings:
            lots = hashes(np.zeros(1, np.uint64), block.rows)[0] % np.uint64(2**halvings)
            block = block.take(np.flatnonzero(lots == 0))
        if not len(block):
            return np.zeros((sum(map(len, tested)), len(estimate.theta)))
        return add_up(map(of_piece, block.split(rows)))

    return sample.total(of_block, min(rows << halvings, 2**16)) * 2**halvings


def _powers(values: Array, counts: Array | None) -> tuple[Array, Array, list[Array]]:
    squares = weighted(values, counts) * values
    extremes = np.stack([values.max(axis=-1), -values.min(axis=-1)])
    return squares.sum(axis=-1), np.vecdot(squares, values), [extremes]


def _deviates(total: Array, squares: Array, cubes: Array) -> Array:
    """The normal deviate of the chance that the multiplied sum is negative, from three sums of powers."""
    t, skew = np.maximum(total, 0) / np.sqrt(squares), cubes / squares**1.5
    # Against the skew this is Wilson and Hilferty's cube root. With it, the gain is capped.
    against = np.minimum(skew, -1e-6)
    cautious = 3 / -against * (np.cbrt(1 - against * t) - 1) + against / 6
    z = np.where(skew < 0, cautious, t + np.minimum(skew * (2 * t**2 + 1) / 6, calibration.MOST_SKEW_GAIN))
    return np.where(t > 0, np.maximum(z, 0), 0.0)


def _bias(
    estimate: Estimate, read: Callable[[Information], Array], pull: Array, observed: Array, rng: Seed
) -> Array:
    """The second-order change in the indicators when weights are nudged at random, up and down.

    Rows are nudged as well as their units, since a parameter of one cluster's own feels only those.
    """
    model, sample, k = estimate.model, estimate.sample, len(estimate.theta)
    count = int(np.clip(BIAS_WORK // (sample.n_rows * (k**2 + 100)), *calibration.BIAS_NUDGES))
    keys = seed_sequence(rng).generate_state(2, np.uint64)
    run = run_length(sample)

    def nudges(block: Block) -> Array:
        signs = _signs(block.rows, keys[0], count)
        if block.counts is not None:
            signs /= np.sqrt(block.counts)
        if run:
            signs += _signs(block.rows // run, keys[1], count)
        elif block.clusters is not None:
            signs += _signs(block.clusters[:, 0], keys[1], count)
        return weighted(calibration.BIAS_NUDGE * signs, block.multiplier)

    def gradients(block: Block) -> Array:
        return model.evaluate(estimate.theta[None], block, 1).gradient(nudges(block))

    steps = sample.total(gradients, model.hints.rows_for(count)) @ estimate.inverse_hessian
    theta = estimate.theta + np.vstack([steps, -steps])

    def nudged(block: Block) -> Information:
        change = nudges(block)
        weights = np.vstack([change, -change]) + block.row_weights
        return Information.of(model.evaluate(theta, block), weights)

    sums = Information(*sample.total(nudged, max(model.hints.rows_for(len(theta)) // 4, 64)))
    return ((read(sums) + sums.gradient @ pull.T).mean(axis=0) - observed) / calibration.BIAS_NUDGE**2


def _signs(labels: Array, key: np.uint64, count: int) -> Array:
    """Random signs of shape (count, n) that depend only on the label."""
    bits = hashes(np.array([key]), labels) >> np.arange(count, dtype=np.uint64)[:, None]
    return 2.0 * (bits & np.uint64(1)) - 1
