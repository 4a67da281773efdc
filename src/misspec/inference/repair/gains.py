"""What a refit gains in a penalised likelihood, allowing for how the rows were sampled."""

import math
from dataclasses import replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import HasResponse
from misspec.core.terms import weighted
from misspec.errors import InferenceError
from misspec.estimation.estimate import Estimate
from misspec.estimation.sums import total_loglik
from misspec.inference.fit import Fit
from misspec.inference.misspecification.independent_units import (
    count_units,
    unit_total,
    with_independent_units,
)


def gain(old: Fit, new: Fit) -> float:
    """The fall in BIC, with the likelihood ratio divided by its design effect, as by Rao and Scott."""
    if old.call and new.call and old.call.family != new.call.family == "tobit":
        old = _censored_like(old, new)
    ratio = 2 * (new.estimate.loglik - old.estimate.loglik)
    if ratio > 0 and (is_quasi(old.estimate) or not old.sampling.is_simple):
        ratio /= _design_effect(old, new, ratio)
    return ratio - (len(new.names) - len(old.names)) * math.log(old.nobs)


def _censored_like(gaussian: Fit, tobit: Fit) -> Fit:
    """A density is no rival to a chance, so a row at a limit gets the gaussian fit's chance of passing it."""
    plain, censored = gaussian.estimate, tobit.estimate
    if plain.model.names != censored.model.names:
        raise InferenceError("The two fits have different parameters on their bounds.")
    theta = np.linalg.solve(censored.model.basis, plain.model.basis @ plain.theta)
    loglik = float(total_loglik(censored.model, censored.sample, theta[None])[0])
    return replace(tobit, estimate=replace(censored, theta=theta, loglik=loglik))


def is_quasi(estimate: Estimate) -> bool:
    if not isinstance(estimate.model, HasResponse):
        return False
    response = estimate.model.response(estimate.sample.thinned(1).table)
    return response is not None and response.is_quasi


def _design_effect(old: Fit, new: Fit, ratio: float) -> float:
    """The variance of the gain in log-likelihood, over what it would be with independent rows.

    A quasi-likelihood has no scale of its own. There the second is `ratio`, as for a true likelihood that
    gains only by chance.
    """
    before, after = with_independent_units(replace(old.estimate, sample=old.sample)), new.estimate
    mean = ratio / 2 / old.nobs

    def deviations(own: Block, other: Block) -> Block:
        first = before.model.evaluate(before.theta[None], own, 0).loglik[0]
        second = after.model.evaluate(after.theta[None], other, 0).loglik[0]
        return replace(own, columns={"deviation": second - first - mean})

    def squares(values: Array, counts: Array | None) -> float:
        return float(np.sum(weighted(values**2, counts)))

    sample, rows = before.sample.beside(after.sample, deviations), before.model.hints.block_rows
    n_units, _ = count_units(before)
    variance = unit_total(sample, lambda block: block.columns["deviation"], squares, rows)
    variance *= n_units / max(n_units - 1, 1)
    if is_quasi(before):
        return variance / ratio
    independent = sample.total(lambda block: squares(block.columns["deviation"], block.multiplier), rows)
    return max(variance / independent, 1.0)
