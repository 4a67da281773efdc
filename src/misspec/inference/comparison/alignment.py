"""Check that two fits have the same rows, weights and clusters, or refit them on the rows they share."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.sample import Sample
from misspec.core.tolerances import ACCUMULATED_ROUNDING
from misspec.errors import InferenceError, MisspecError, listing, row_listing, spelt
from misspec.estimation.estimate import estimate
from misspec.inference.comparison.rivals import both_columns
from misspec.inference.covariance.estimators import covariance
from misspec.inference.fit import Fit

ROWS_AT_ONCE = 2**18
"""The size of a block for checks that evaluate no model."""


def numberings(first: Sample, second: Sample) -> Iterator[Array | None]:
    """The ways in which the second's rows may be the first's, the likeliest first.

    Each gives the position in the first's table of every row of the second's. None keeps the positions.
    """
    own, other = first.index, second.index
    if own is None or other is None or own.equals(other) or not (own.is_unique and other.is_unique):
        yield None
        return
    places = own.get_indexer(other)
    yield np.where(places < 0, len(own) + np.arange(len(other)), places)
    if len(own) == len(other) and any(index.equals(pd.RangeIndex(len(own))) for index in (own, other)):
        yield None  # one table may be the other with its index reset


def side_by_side(first: Sample, second: Sample, numbering: Array | None) -> Sample:
    """The sample with the columns of both."""
    second = _renumbered(second, numbering)
    if len(first.sampling.clusters) != len(second.sampling.clusters):
        raise _different_clusters(first, second)
    try:
        return _with_same_sampling(first, second)
    except InferenceError:
        require_same_rows(*_rows_used(first, second))  # the likeliest cause, which takes a pass to describe
        raise


def _with_same_sampling(first: Sample, second: Sample) -> Sample:
    clusters_error = _different_clusters(first, second)
    if first.sampling.clusters and first.n_units != second.n_units and len(first.sampling.clusters) == 1:
        raise clusters_error
    strata, others = first.sampling.strata, second.sampling.strata
    design_error = InferenceError(
        "The fits have different designs. Fit both with the same strata, fpc and subset."
    )
    if (strata is None) != (others is None) or (strata and others and not strata.is_like(others)):
        raise design_error

    def combine(own: Block, other: Block) -> Block:
        for kind, ours, theirs in (
            ("sampling", own.weights, other.weights),
            ("frequency", own.counts, other.counts),
        ):
            left, right = (1 if weights is None else weights for weights in (ours, theirs))
            if not np.allclose(left, right, rtol=ACCUMULATED_ROUNDING, atol=0):
                raise InferenceError(
                    f"The fits have different {kind} weights, so they describe different populations. "
                    "Fit both with the same weights."
                )
        if own.clusters is not None and other.clusters is not None:
            for ours in own.clusters.T:
                if not any(is_one_to_one(ours, theirs) for theirs in other.clusters.T):
                    raise clusters_error
            if strata and others:
                ours, theirs = strata.of_psu[own.clusters[:, 0]], others.of_psu[other.clusters[:, 0]]
                if not is_one_to_one(ours, theirs):
                    raise design_error
        return both_columns(own, other)

    return first.beside(second, combine)


def is_one_to_one(left: Array, right: Array) -> bool:
    """Whether the two are the same up to the names of their values."""
    if np.array_equal(left, right):
        return True
    (own, own_values), (other, other_values) = pd.factorize(left), pd.factorize(right)
    return len(own_values) == len(other_values) and np.array_equal(own, other)


def on_common_rows(first: Fit, second: Fit, numbering: Array | None) -> tuple[Fit, Fit]:
    own, other = _rows_used(first.estimate.sample, _renumbered(second.estimate.sample, numbering))
    if not (shared := own & other).any():
        raise InferenceError("The fits have no rows in common. Fit both models to the same data.")
    # A row that neither fit uses may lie past the end of `shared`, and is never looked up.
    in_second = shared if numbering is None else shared.take(numbering, mode="clip")
    return (
        _refitted(first, shared) if (own != shared).any() else first,
        _refitted(second, in_second) if (other != shared).any() else second,
    )


def _refitted(fit: Fit, is_kept: Array) -> Fit:
    remedy = "Drop the rows that either model lacks a value for, and fit both again."
    sample = fit.estimate.sample.subset(lambda block: block.take(np.flatnonzero(is_kept[block.rows])))
    try:
        found = estimate(fit.estimate.specified, sample, None if fit.boundary else fit.estimate.theta)
        return replace(fit, estimate=found, covariance=covariance(found, fit.sampling.timeline or fit.cov))
    except MisspecError as error:
        raise type(error)(f"On the common rows, {fit.model} cannot be fitted. {error} {remedy}") from error


def _rows_used(*samples: Sample) -> Array:
    """For each sample, which positions it has. Blocks report them as bits, since a stream may be long."""

    def packed(block: Block) -> list[tuple[int, int, Array]]:
        start = int(block.rows.min())
        is_used = np.bincount(block.rows - start) > 0
        return [(start, start + len(is_used), np.packbits(is_used))]

    pieces = [sample.total(packed, ROWS_AT_ONCE) for sample in samples]
    used = np.zeros((len(samples), max(stop for own in pieces for _, stop, _ in own)), dtype=bool)
    for line, own in zip(used, pieces, strict=True):
        for start, stop, bits in own:
            line[start:stop] |= np.unpackbits(bits, count=stop - start).view(bool)
    return used


def _renumbered(sample: Sample, numbering: Array | None) -> Sample:
    return sample if numbering is None else sample.map(lambda b: replace(b, rows=numbering[b.rows]))


def require_same_rows(own: Array, other: Array) -> None:
    only_first, n_only_second = np.flatnonzero(own & ~other), np.count_nonzero(other & ~own)
    if len(only_first) or n_only_second:
        where = f" Only the first has {row_listing(only_first[:3])}." if len(only_first) else ""
        raise InferenceError(
            f"The fits use different rows: {len(only_first):,} only in the first and {n_only_second:,} only "
            f"in the second.{where} Likelihoods compare only on the same observations. "
            f"Set {spelt('common_rows', True)} "
            "to refit both on the rows they share."
        )


def _different_clusters(first: Sample, second: Sample) -> InferenceError:
    own, other = (
        f"by {listing(s.sampling.clusters)}" if s.sampling.clusters else "not at all" for s in (first, second)
    )
    return InferenceError(
        f"The fits have different clusters: the first is clustered {own} and the second {other}. "
        "Fit both with the same cluster."
    )
