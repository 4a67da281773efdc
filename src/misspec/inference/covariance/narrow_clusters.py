"""The leverages of clusters that each touch few of a model's many dummies, as when each has its own.

Such a cluster's Hessian is formed in its own columns alone, so the work for it grows with k and not with k^2.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.dummies import Coded
from misspec.core.terms import LOW_RANK_FROM
from misspec.core.units import Units
from misspec.estimation.estimate import Estimate
from misspec.models.index_terms import IndexTerms

MOST_TOUCHED_SHARE = 0.6
"""A cluster is narrow if it touches no more of the columns."""
CELLS_AT_ONCE = 2**21
"""Rows times parameters."""


class ClusterLeverages(NamedTuple):
    """Of some U clusters, in the basis where nA is the identity."""

    codes: Array
    scores: Array
    """In theta's own basis, shape (k, U)."""
    leverages: Array
    vectors: Array


def are_narrow(estimate: Estimate) -> bool:
    if len(estimate.theta) < LOW_RANK_FROM or estimate.absorbing or not estimate.sample.fits_in_memory:
        return False
    block = estimate.sample.held().table
    terms = estimate.leave_out_terms(block.take(slice(1)))
    if not isinstance(terms, IndexTerms) or not any(isinstance(x, Coded) for x in terms.stored):
        return False
    return _compact(estimate, block)[1].shape[1] <= MOST_TOUCHED_SHARE * len(estimate.theta)


def narrow_leverages(estimate: Estimate) -> Iterator[ClusterLeverages]:
    """For a few whole clusters at a time."""
    table = estimate.sample.held().table
    root = np.pad(estimate.inverse_root, ((0, 1), (0, 0)))
    starts = Units(table).starts
    cuts = starts[np.unique(starts * len(root) // CELLS_AT_ONCE, return_index=True)[1]]
    for start, stop in itertools.pairwise([*cuts, len(table)]):
        units = Units(block := table.take(slice(start, stop)))
        assert block.clusters is not None
        terms, places = _compact(estimate, block)
        hessians = terms.hessians(units.weights, units.starts, units.ends)
        span, triangle = np.linalg.qr(root[places].mT)
        leverages, vectors = np.linalg.eigh(triangle @ hessians @ triangle.mT)
        scores = np.zeros((len(places), len(root)))
        np.put_along_axis(scores, places, units.sum(terms.scores[0]).T, axis=1)
        yield ClusterLeverages(block.clusters[units.starts, 0], scores[:, :-1].T, leverages, span @ vectors)


def _compact(estimate: Estimate, block: Block) -> tuple[IndexTerms, Array]:
    """The terms with each cluster's dummies numbered afresh, and where its c columns are in theta: (U, c).

    A column that a cluster does not use has the place k.
    """
    terms, units, k = estimate.leave_out_terms(block), Units(block), len(estimate.theta)
    assert isinstance(terms, IndexTerms)
    n_units = len(units.starts)
    unit = np.repeat(np.arange(n_units), units.ends - units.starts)
    designs, places = [], []
    for design, own in zip(map(Coded.of, terms.stored), terms.slices, strict=True):
        places.append(np.tile(own.start + design.places, (n_units, 1)))
        width, codes = len(design.places), np.empty_like(design.codes)
        for old, new in zip(design.codes, codes, strict=True):
            pairs, pair_of_row = np.unique(unit * (k + 1) + old, return_inverse=True)
            owner, column = np.divmod(pairs, k + 1)
            number = np.arange(len(pairs)) - np.searchsorted(owner, owner)
            places.append(np.full((n_units, number.max() + 1), k))
            places[-1][owner, number] = np.where(column < design.k, own.start + column, k)
            new[:] = width + number[pair_of_row]
            width += places[-1].shape[1]
        designs.append(Coded(design.dense, np.arange(len(design.places)), codes, width))
    return replace(terms, stored=designs), np.hstack(places)
