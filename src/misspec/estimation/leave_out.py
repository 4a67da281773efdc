"""Refit without each of some units, in batches."""

import functools
from dataclasses import replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.strata import Strata
from misspec.core.tolerances import LEFT_OUT_CURVATURE, LEFT_OUT_WEIGHT, REFIT_PRECISION
from misspec.estimation.estimate import Estimate
from misspec.estimation.newton import Status, maximise


def leave_out(estimate: Estimate, units: Array) -> tuple[Array, Array]:
    """The maximum without each unit, given by its cluster code or its row's position, shape (U, k).

    Also, in how many directions the likelihood is flat there. That is infinite where the search failed.
    """
    model, sample = estimate.model, estimate.sample
    if estimate.absorbing:
        found = [_with_new_effects(estimate, unit) for unit in units[:, None]]
        return np.array([theta for theta, _ in found]), np.array([count for _, count in found])
    size = model.hints.batch_size(sample.batch_rows)
    theta, n_flat = [], []
    for batch in np.split(units, range(size, len(units), size)):
        without = sample.redrawn(functools.partial(_without, batch, sample.sampling.strata))
        start = np.tile(estimate.theta, (len(batch), 1))
        ascent = maximise(model, without, start, np.arange(len(batch)), REFIT_PRECISION**2 / sample.n_rows)
        has_ended = np.isin(ascent.status, (Status.CONVERGED, Status.DRIFTING, Status.FLAT))
        theta.append(ascent.theta)
        n_flat.append(np.where(has_ended, _count_flat(estimate, ascent.sums.hessian), np.inf))
    return np.concatenate(theta), np.concatenate(n_flat)


def _with_new_effects(estimate: Estimate, unit: Array) -> tuple[Array, float]:
    assert estimate.absorbing
    found = estimate.absorbing.refit(estimate.sample.redrawn(functools.partial(_without, unit, None)))
    return (estimate.theta, np.inf) if found is None else (found[0], _count_flat(estimate, found[1][None])[0])


def _count_flat(estimate: Estimate, hessians: Array) -> Array:
    """Far along a bent ridge, rounding hides the small eigenvalue, but the diagonal still shows it."""
    hessians, root = np.nan_to_num(hessians), estimate.inverse_root
    eigenvalues = np.linalg.eigvalsh(root.T @ hessians @ root)
    diagonals = hessians.diagonal(axis1=1, axis2=2) / estimate.hessian.diagonal()
    return np.sum(np.abs([eigenvalues, diagonals]) < LEFT_OUT_CURVATURE, axis=2).max(axis=0)


def _without(units: Array, strata: Strata | None, block: Block) -> Block:
    """A trace of the unit stays, so that thresholds round a level of its own meet and do not cross."""
    own = block.rows if block.clusters is None else block.clusters[:, 0]
    removed = (1 - LEFT_OUT_WEIGHT) * (own == units[:, None])
    if strata is not None:  # the rest of its stratum makes up for a PSU
        stratum = strata.of_psu[own]
        rest = np.where(stratum == strata.of_units(units)[:, None], strata.reweighting[stratum], 1.0)
        return replace(block, cluster_counts=rest * (1 - removed))
    if block.clusters is not None:
        return replace(block, cluster_counts=1 - removed)
    return replace(block, counts=(1 if block.counts is None else block.counts) - removed)
