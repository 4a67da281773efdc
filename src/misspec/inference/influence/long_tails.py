"""Which parameters have an influence so long-tailed that no interval can hold.

A unit's pull is its leverage times its residual. The jackknife allows for leverage, so a rare level or a rare
event does no harm, though its few pulls dwarf the rest. Long-tailed residuals do: most samples miss the
largest, and nothing in a sample says what it missed. So a parameter is marked if both of these hold.

1. An outlier has a large share of its variance. A row's surprise is minus its log-likelihood. Under any right
   model that has at most an exponential tail, so an outlier is a row far beyond such a tail.
2. Its largest pulls fall off like a power law with no variance, by Hill's (1975) estimate of the index.

The first takes a pass with no derivatives. Only the parameters that it picks take another.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import gammaln, xlogy

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import HasLinearPredictors, HasResponse
from misspec.core.model import Model
from misspec.core.terms import weighted
from misspec.core.units import Units, total_over_units
from misspec.errors import listing
from misspec.estimation.estimate import Estimate
from misspec.inference import calibration
from misspec.inference.covariance.estimators import variances
from misspec.inference.influence.labels import unit_labels
from misspec.inference.influence.transforms import suggested_transforms

MARK = "!"
"""What a table puts beside a long-tailed estimate."""


class LongTails(NamedTuple):
    is_marked: Array
    """For each of the user's parameters."""
    notes: tuple[str, ...] = ()


def long_tails(estimate: Estimate, has_error: Array) -> LongTails:
    """Only parameters that have a standard error can be marked."""
    is_marked, n_units = np.zeros_like(has_error), estimate.sample.n_units
    if n_units < calibration.FEWEST_TAIL_UNITS or not has_error.any():
        return LongTails(is_marked)
    units, scores = _outliers(estimate)
    if not len(units):
        return LongTails(is_marked)

    pull = estimate.basis[has_error] @ estimate.inverse_hessian
    is_large = (scores @ pull.T) ** 2 > calibration.OUTLIER_VARIANCE_SHARE * variances(pull, estimate.outer)
    if (is_suspect := is_large.any(axis=0)).any():
        is_suspect[is_suspect] = _tail_indices(estimate, pull[is_suspect]) > calibration.LONG_TAIL_INDEX
    if not is_suspect.any():
        return LongTails(is_marked)
    is_marked[has_error] = is_suspect
    return LongTails(is_marked, (_note(estimate, is_marked, units[is_large[:, is_suspect].any(axis=1)]),))


def _outliers(estimate: Estimate) -> tuple[Array, Array]:
    """The U units that hold outliers, by code or position, and the outliers' summed scores, (U, k)."""
    model, theta = estimate.model, estimate.theta[None]
    n_tail = min(estimate.sample.nobs // 2, calibration.MOST_SURPRISE_ROWS)

    def of_block(block: Block) -> tuple[_Largest, _Suspects, list[Array]]:
        surprise, smallest = -model.evaluate(theta, block, 0).loglik, np.array([0.0, 1.0])
        if (y := _poisson_response(model, block)) is not None:
            surprise = surprise + xlogy(y, y) - y - gammaln(y + 1)  # half the deviance, in the units of y
            smallest = np.array([y.min(), y.min(where=y > 0, initial=np.inf)])
        rows = np.sort(_places_of_largest(surprise[0], calibration.MOST_OUTLIERS))
        chosen = block.take(rows)
        scores = weighted(model.evaluate(theta, chosen, 1).scores[0], Units(chosen).weights)
        units = chosen.rows if chosen.clusters is None else chosen.clusters[:, 0]
        suspects = _Suspects(surprise[0, rows], units, scores.T)
        return _Largest.of(surprise, block.counts, n_tail + 1), suspects, [smallest]

    largest, suspects, smallest = estimate.sample.total(of_block, model.hints.block_rows)
    (tail,) = largest.descending()
    # The scale is 1 under a right model, and more if it is overdispersed. The least amount stands for 1.
    least, least_positive = np.min(smallest, axis=0)
    scale = max(tail[n_tail // 5] - tail[n_tail], least_positive if least == 0 else min(least, 1.0))
    reach = calibration.OUTLIER_SURPRISE * scale * math.log(2 * n_tail)
    is_outlier = suspects.surprise > tail[n_tail] + reach
    units, places = np.unique(suspects.units[is_outlier], return_inverse=True)
    scores = np.zeros((len(units), theta.size))
    np.add.at(scores, places, suspects.scores[is_outlier])
    return units, scores


def _poisson_response(model: Model, block: Block) -> Array | None:
    """It can be an amount in any units, on which neither the slopes nor their marks should depend."""
    if not isinstance(model, HasLinearPredictors) or not isinstance(model, HasResponse):
        return None
    response, law = model.response(block), model.linear_form(block.take(np.arange(1))).law
    return response.values if response and law == "poisson" else None


def _tail_indices(estimate: Estimate, pull: Array) -> Array:
    """Hill's estimate for each row of `pull`, which takes scores to pulls. From 1/2 there is no variance."""
    model, n_units = estimate.model, estimate.sample.n_units
    n_tail = int(min(n_units / 20, 0.75 * math.sqrt(n_units), calibration.MOST_TAIL_UNITS))

    def pulls(block: Block, units: Units) -> tuple[Array]:
        return (units.sum(pull @ model.evaluate(estimate.theta[None], block, 1).scores[0]),)

    def largest(pulls: Array, counts: Array | None) -> _Largest:
        return _Largest.of(np.abs(pulls), counts, n_tail + 1)

    sizes = total_over_units(estimate.sample, pulls, largest, model.hints.block_rows).descending()
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(sizes[:, :-1] / sizes[:, -1:]).mean(axis=1)


def _note(estimate: Estimate, is_marked: Array, units: Array) -> str:
    names = [name for name, is_named in zip(estimate.names, is_marked, strict=True) if is_named]
    intervals, their = ("intervals", "their") if len(names) > 1 else ("interval", "its")
    transforms = suggested_transforms(estimate, names) or ["a transform or a cap of what is extreme there"]
    return (
        f"Do not rely on the {intervals} for {listing(names)}, marked {MARK}: {their} influence is "
        f"long-tailed, so a sample can miss the values that matter most. Look for errors in "
        f"{_named(estimate, units)}, or try {', or '.join(transforms)}."
    )


def _named(estimate: Estimate, units: Array) -> str:
    sample, labels = estimate.sample, unit_labels(estimate, units)
    if sample.sampling.clusters or sample.sampling.group:
        return listing(f"{labels.name} {label}" for label in labels)
    if sample.index is None:
        return f"{labels.name}{'s' * (len(units) > 1)} {listing(labels)} (counting from 1)"
    observations = estimate.model.observations.removesuffix("s" * (len(units) == 1))
    return f"the {observations} labelled {listing(labels)}"


def _places_of_largest(values: Array, most: int) -> Array:
    """Along the last axis, in no order."""
    first = max(values.shape[-1] - most, 0)
    return np.argpartition(values, first, axis=-1)[..., first:]


@dataclass(frozen=True, eq=False)
class _Largest:
    """The `most` largest values in each of m series, and how often each occurs: shape (m, most)."""

    values: Array
    counts: Array
    most: int

    @classmethod
    def of(cls, values: Array, counts: Array | None, most: int) -> Self:
        places = _places_of_largest(values, most)
        counts = np.broadcast_to(1.0 if counts is None else counts, values.shape)
        return cls(np.take_along_axis(values, places, -1), np.take_along_axis(counts, places, -1), most)

    def __add__(self, other: Self) -> Self:
        return self.of(
            np.hstack([self.values, other.values]), np.hstack([self.counts, other.counts]), self.most
        )

    def descending(self) -> Array:
        """With the repeats written out."""
        repeats = np.rint(np.minimum(self.counts, self.most)).astype(int)
        each = map(np.repeat, self.values, repeats, strict=True)
        largest: list[Array] = [np.sort(values)[::-1][: self.most] for values in each]
        return np.array(largest)


@dataclass(frozen=True, eq=False)
class _Suspects:
    """The most surprising rows, with their units and weighted scores."""

    surprise: Array
    units: Array
    scores: Array

    def __add__(self, other: _Suspects) -> _Suspects:
        surprise = np.concatenate([self.surprise, other.surprise])
        kept = _places_of_largest(surprise, calibration.MOST_OUTLIERS)
        units, scores = np.concatenate([self.units, other.units]), np.vstack([self.scores, other.scores])
        return _Suspects(surprise[kept], units[kept], scores[kept])
