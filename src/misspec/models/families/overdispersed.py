"""Successes in several trials, whose chance varies from row to row by a beta law."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import betainc, betaincc, betaincinv, expit, ndtr

from misspec.core.arrays import Array
from misspec.models.families.binary import BINOMIAL, draw_binomial, with_trials
from misspec.models.families.continuous import beta_shapes
from misspec.models.families.counts import negbin_logpdf
from misspec.models.families.family import Boundary, Traits
from misspec.models.families.special import log1p_exp

__all__ = ["BETABINOMIAL"]

LONGEST_SUM = 200
"""A tail of more counts than this is found by quadrature."""
NODES = 24
"""Of that quadrature."""


def betabinomial_logpdf(y: Array, eta: Any, log_precision: Any, trials: Array) -> Any:
    """Two negbin counts, given their sum. This form tends smoothly to the binomial as the precision grows."""
    trials = np.atleast_2d(trials)
    log_trials = np.log(trials)
    if trials.max() == 1:  # single trials say nothing of the precision, and rounding must not seem to
        log_precision = 0 * log_precision

    def count(observed: Array, log_share: Any) -> Any:
        return negbin_logpdf(observed, log_share + log_trials, -(log_precision + log_share))

    return count(y, -log1p_exp(-eta)) + count(trials - y, -log1p_exp(eta)) - count(trials, 0.0)


def _cdf(y: Array, eta: Array, log_precision: Array, trials: Array) -> Array:
    """From the tail that lies away from the mean. Counting misses turns an upper tail into a lower one."""
    hits, eta, log_precision, trials = np.broadcast_arrays(np.floor(y), eta, log_precision, trials)
    is_upper = hits + 0.5 > trials * expit(eta)
    last, eta = np.where(is_upper, trials - hits - 1, hits), np.where(is_upper, -eta, eta)
    tail, is_long = np.zeros(last.shape), last >= LONGEST_SUM
    for count in range(int(last[~is_long].max(initial=-1)) + 1):
        rows = (last >= count) & ~is_long
        given = (each[rows][None] for each in (eta, log_precision, trials))
        tail[rows] += np.exp(betabinomial_logpdf(np.full((1, 1), float(count)), *given))[0]
    tail[is_long] = _long_tail(*(each[is_long] for each in (last, eta, log_precision, trials)))
    return np.clip(np.where(is_upper, 1 - tail, tail), 0, 1)


def _long_tail(last: Array, eta: Array, log_precision: Array, trials: Array) -> Array:
    """There are at most `last` hits if the row's chance is below the next of the trials' uniform draws.

    Both are beta variables. The integral is over the narrower, which is nearly normal.
    """
    chance, draw = np.array(beta_shapes(eta, log_precision)), np.array([last + 1, trials - last])
    is_draw_narrower = (1 / draw).sum(axis=0) < (1 / chance).sum(axis=0)
    narrow, wide = np.where(is_draw_narrower, [draw, chance], [chance, draw])[..., None]
    nodes, weights = np.polynomial.hermite_e.hermegauss(NODES)
    points = betaincinv(*narrow, ndtr(nodes))
    below = np.where(is_draw_narrower[:, None], betainc(*wide, points), betaincc(*wide, points))
    return below @ weights / weights.sum()


def _simulate(rng: np.random.Generator, eta: Array, log_precision: Array, trials: Array) -> Array:
    return draw_binomial(rng, rng.beta(*beta_shapes(eta, log_precision)), trials)


def _guess_log_precision(y: Array, eta: Array, trials: Array) -> list[float]:
    """From the correlation between two trials of a row, which is 1 / (1 + precision)."""
    chance = expit(eta)
    variance = chance * (1 - chance)
    excess = np.mean((y / trials - chance) ** 2 - variance / trials)
    correlation = excess / (np.mean(variance * (1 - 1 / trials)) or 1.0)
    return [np.log(1 / np.clip(correlation, 0.1 / np.mean(trials), 0.5) - 1)]


BETABINOMIAL = replace(
    BINOMIAL,
    name="betabinomial",
    logpdf=betabinomial_logpdf,
    auxiliary=("log_precision",),
    simulate=_simulate,
    mean=lambda eta, log_precision, trials: trials * expit(eta),
    cdf=_cdf,
    sf=lambda y, eta, log_precision, trials: _cdf(trials - np.floor(y) - 1, -eta, log_precision, trials),
    guess_auxiliary=_guess_log_precision,
    traits=Traits(
        summary="The chance in a row's trials is beta, with mean expit(eta)",
        ratios=("odds ratio",),
        note="Two trials of a row have the correlation 1 / (1 + precision).",
        advice="If log_precision falls, each row's trials are all alike. Fit the rows with the logit family.",
        build=functools.partial(with_trials, "betabinomial"),
        limits={"log_precision": Boundary(BINOMIAL, at=np.inf)},
    ),
)
