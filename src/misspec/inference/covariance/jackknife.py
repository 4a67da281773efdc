"""The default covariance: the sum of d d', where leaving a unit out moves the estimate by -d.

For a light unit, d = (nA - H)^-1 g is one Newton step. The eigenvalues of (nA)^-1 H are its leverages h, and
the step inflates its score by 1 / (1 - h). For a heavy unit one step can be far out, so it is refitted.

If all are light, the errors of a logit's or poisson's coefficients without clusters are HC3, as a gaussian's
always are. A unit without which there is no estimate, such as the only event in a level, keeps its one step.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import HasSearchForm
from misspec.core.matrices import has_cancelled
from misspec.core.products import gram
from misspec.core.stream import add_up
from misspec.core.terms import inflate, leverages_of
from misspec.core.tolerances import FULL_LEVERAGE
from misspec.core.units import Units, total_over_coded_units
from misspec.estimation.estimate import Estimate
from misspec.estimation.leave_out import leave_out
from misspec.inference import calibration
from misspec.inference.covariance.narrow_clusters import ClusterLeverages, are_narrow, narrow_leverages

UNIT_HESSIAN_CELLS = 2**21
"""How many entries of the units' own Hessians to hold at once, so that they fit in the cache."""


class Jackknife(NamedTuple):
    matrix: Array
    """The sum of d d'."""
    alone: Array | None
    """The part of (nA)^-1 that lies in directions resting on a single unit, if there are any."""
    has_high_leverage: bool


class Steps(NamedTuple):
    """What some U units do to the estimate."""

    units: Array
    """Each one's cluster code, or else its row's position."""
    steps: Array
    """d, shape (U, k)."""
    counts: Array
    """How often each occurs."""
    leverages: Array
    """The largest in size, of those that are not 1."""
    n_lone: Array
    """How many directions rest on it alone."""


class _Pass(NamedTuple):
    light: Array
    """The sum of (nA d) (nA d)' over the units whose steps were not solved for one by one."""
    solved: list[Steps]
    alone: Array
    n_high_leverage: int


def jackknife(estimate: Estimate, one_by_one: bool = False) -> Jackknife:
    """Units of low leverage are summed before the Hessian is undone, unless that loses their digits."""
    light, solved, alone, n_high_leverage = _one_step(estimate, one_by_one)
    inverse = estimate.inverse_hessian
    matrix = inverse @ light @ inverse
    if solved:
        steps = with_refits(estimate, solved, alone)
        matrix += gram(steps.steps.T, steps.counts)
    if not one_by_one and has_cancelled(matrix, inverse, light):
        return jackknife(estimate, one_by_one=True)
    return Jackknife(matrix, alone if alone.any() else None, n_high_leverage > 0)


def leave_out_steps(estimate: Estimate) -> Steps:
    """Those of every unit, in the order of `units`. Two-way clusters count by the first way."""
    found = _one_step(estimate, one_by_one=True)
    return with_refits(estimate, found.solved, found.alone)


def cluster_block_rows(estimate: Estimate) -> int:
    """Few enough rows that a Hessian for each cluster of a block fits in the cache."""
    sizes = estimate.sample.cluster_sizes
    assert sizes is not None
    most_units = max(UNIT_HESSIAN_CELLS // len(estimate.theta) ** 2, 1)
    return min(estimate.model.hints.block_rows, int(most_units * np.quantile(sizes[sizes > 0], 0.1)))


def gains(leverages: Array) -> Array:
    """How much leaving a unit out adds to its pull in each direction."""
    return leverages / (1 - leverages)


def _one_step(estimate: Estimate, one_by_one: bool) -> _Pass:
    model, sample, inverse = estimate.model, estimate.leave_out_sample, estimate.inverse_hessian
    root, nothing = estimate.inverse_root, np.zeros_like(inverse)
    _ = estimate.scales  # found here, since a worker is not sent the rows

    def of_rows(block: Block) -> tuple[Array, list[Steps], Array, int]:
        terms = estimate.leave_out_terms(block)
        light, leverage = terms.inflated_outer(inverse, block.weights, block.counts)
        solved, alone = list[Steps](), nothing
        if len(rows := np.flatnonzero(np.isinf(leverage) | one_by_one)):
            scores = terms.scores[0][:, rows] * (1 if block.weights is None else block.weights[rows])
            counts = np.ones(len(rows)) if block.counts is None else block.counts[rows]
            leverages = terms.leverages(root, block.weights, rows)
            solved, alone = solve_steps(block.rows[rows], counts, scores, root, *leverages)
        return light, solved, alone, int(np.count_nonzero(leverage > calibration.HIGH_LEVERAGE))

    def measure(block: Block, units: Units) -> tuple[Array, Array]:
        terms = estimate.leave_out_terms(block)
        hessians = np.moveaxis(terms.hessians(units.weights, units.starts, units.ends), 0, -1)
        return units.sum(terms.scores[0]), hessians

    def of_clusters(
        codes: Array, scores: Array, hessians: Array, _: Array | None
    ) -> tuple[Array, list[Steps], Array, int]:
        hessians = np.moveaxis(hessians, -1, 0)
        light, leverage = inflate(scores, hessians, inverse, None)
        solved, alone = list[Steps](), nothing
        if len(units := np.flatnonzero(np.isinf(leverage) | one_by_one)):
            leverages = leverages_of(hessians[units], root)
            solved, alone = solve_steps(codes[units], np.ones(len(units)), scores[:, units], root, *leverages)
        return light, solved, alone, int(np.count_nonzero(leverage > calibration.HIGH_LEVERAGE))

    def of_narrow(some: ClusterLeverages) -> tuple[Array, list[Steps], Array, int]:
        codes, scores, leverages, vectors = some
        solved, alone = solve_steps(codes, np.ones(len(codes)), scores, root, leverages, vectors)
        return (
            nothing,
            solved,
            alone,
            int(np.count_nonzero(leverages.sum(axis=1) > calibration.HIGH_LEVERAGE)),
        )

    if sample.sampling.clusters and are_narrow(estimate):
        found = _Pass(*add_up(map(of_narrow, narrow_leverages(estimate))))
    elif sample.sampling.clusters:
        found = _Pass(*total_over_coded_units(sample, measure, of_clusters, cluster_block_rows(estimate)))
    else:
        found = _Pass(*sample.total(of_rows, model.hints.block_rows))
    return found._replace(light=nothing) if one_by_one else found


def solve_steps(
    units: Array, counts: Array, scores: Array, root: Array, leverages: Array, vectors: Array
) -> tuple[list[Steps], Array]:
    """One step for each unit, and the sum of the projections on their lone directions."""
    scores = scores.T @ root  # in this basis, nA is the identity
    is_lone = np.abs(1 - leverages) < FULL_LEVERAGE
    is_concave = (leverages[:, :1] > -FULL_LEVERAGE) & (leverages[:, -1:] < 1 + FULL_LEVERAGE)
    capped = np.where(is_concave, leverages, np.minimum(leverages, calibration.MOST_NONCONCAVE_LEVERAGE))
    along = np.where(is_lone, -1.0, gains(capped)) * (scores[:, None] @ vectors)[:, 0]
    steps = (scores + np.matvec(vectors, along)) @ root.T
    largest = np.abs(leverages).max(axis=1, where=~is_lone, initial=0.0)
    alone = gram(root @ vectors.mT[is_lone].T)
    return [Steps(units, steps, counts, largest, is_lone.sum(axis=1))], alone


def with_refits(estimate: Estimate, pieces: list[Steps], alone: Array) -> Steps:
    """A heavy unit keeps its one step only if there is no estimate without it."""
    joined = [np.concatenate(values) for values in zip(*pieces, strict=True)]
    order = np.argsort(joined[0])
    found = Steps(*(values[order] for values in joined))
    centred, axes = _centring(estimate)
    (centre,) = centred(estimate.theta[None])
    if len(heavy := _heavy_units(estimate, found)):
        theta, n_flat = leave_out(estimate, found.units[heavy])
        steps = (centre - centred(theta)) @ axes.T
        if alone.any():  # lone directions mean nothing without their unit
            values, vectors = np.linalg.eigh(estimate.root.T @ alone @ estimate.root)
            lone = vectors[:, values > 0.5]
            steps -= steps @ estimate.root @ lone @ (estimate.inverse_root @ lone).T
        exists = n_flat <= found.n_lone[heavy]
        found.steps[heavy[exists]] = steps[exists]
    if estimate.model.bounds is not None:
        lower, upper = estimate.model.bounds
        along_axes = np.linalg.solve(axes, found.steps.T).T
        found.steps[:] = np.clip(along_axes, centre - upper, centre - lower) @ axes.T
    return found


def _centring(estimate: Estimate) -> tuple[Callable[[Array], Array], Array]:
    """The parameters in which steps are measured, and theta's gradients in them."""
    if isinstance(model := estimate.model, HasSearchForm):
        return model.centred, model.centred_axes(estimate.theta)
    return np.asarray, np.eye(len(estimate.theta))


def _heavy_units(estimate: Estimate, found: Steps) -> Array:
    """The heaviest that the work allows. Units of equal leverage are refitted all or none."""
    work = estimate.sample.nobs * (1 + calibration.WORK_PER_SQUARED_PARAMETER * len(estimate.theta) ** 2)
    order = np.argsort(-found.leverages)

    def level_within(most: float) -> float:
        left = order[np.cumsum(found.counts[order]) > most]
        return found.leverages[left[0]] + FULL_LEVERAGE if len(left) else 0.0

    affordable = max(calibration.HEAVY_LEVERAGE, level_within(calibration.LEAVE_OUT_WORK / work))
    needed = max(calibration.EXTREME_LEVERAGE, level_within(calibration.MOST_EXTREME_UNITS))
    return np.flatnonzero(found.leverages > min(affordable, needed))
