"""The jackknife of a survey (JKn): leave out one PSU, and scale up the rest of its stratum by n / (n - 1).

That takes n / (n - 1) times the PSU's deviation from its stratum's mean out of the score, and likewise out of
the Hessian. So the steps are those of the plain jackknife, with deviations in place of the units' own sums.
"""

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.matrices import has_cancelled
from misspec.core.products import gram
from misspec.core.terms import inflate, leverages_of
from misspec.core.units import Units, total_within_strata
from misspec.estimation.estimate import Estimate
from misspec.inference.covariance.jackknife import Steps, cluster_block_rows, solve_steps, with_refits


def stratified_jackknife(estimate: Estimate, one_by_one: bool = False) -> Array:
    """The sum of (1 - f) (n - 1) / n d d' over the PSUs. `one_by_one` is as for the plain jackknife."""
    sample, inverse, root = estimate.sample, estimate.inverse_hessian, estimate.inverse_root
    strata = sample.sampling.strata
    assert strata is not None
    _ = estimate.scales  # found here, since a worker is not sent the rows
    reweighting, nothing = strata.reweighting, np.zeros_like(inverse)
    factors = (1 - strata.fractions) / reweighting

    def measure(block: Block, units: Units) -> tuple[Array, Array]:
        terms = estimate.leave_out_terms(block)
        hessians = terms.hessians(units.weights, units.starts, units.ends)
        return units.sum(terms.scores[0]), np.moveaxis(hessians, 0, -1)

    def of_psus(
        codes: Array, stratum: Array, deviations: list[Array], counts: Array | None
    ) -> tuple[Array, list[Steps], Array]:
        scores, hessians = (values * reweighting[stratum] for values in deviations)
        hessians = np.moveaxis(hessians, -1, 0)
        weights = factors[stratum] * (1 if counts is None else counts)
        light, leverage = inflate(scores, hessians, inverse, weights * (not one_by_one))
        if not len(units := np.flatnonzero((np.isinf(leverage) | one_by_one) & (weights > 0))):
            return light, [], nothing
        leverages = leverages_of(hessians[units], root)
        return light, *solve_steps(codes[units], np.ones(len(units)), scores[:, units], root, *leverages)

    light, solved, alone = total_within_strata(sample, measure, of_psus, cluster_block_rows(estimate))
    matrix = inverse @ light @ inverse
    if solved:
        found = with_refits(estimate, solved, alone)
        stratum = strata.of_units(found.units)
        n_empty = strata.sizes - strata.occupied(np.asarray(sample.cluster_sizes))
        matrix += gram(found.steps.T, factors[stratum] * np.where(found.units < 0, n_empty[stratum], 1))
    if not one_by_one and has_cancelled(matrix, inverse, light):
        return stratified_jackknife(estimate, one_by_one=True)
    return matrix
