"""Long-run variances of sums over time: by Bartlett's weights, or from blocks of consecutive periods."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.matrices import unit_scale
from misspec.core.products import gram
from misspec.core.sample import Sample
from misspec.core.terms import weighted
from misspec.core.timeline import Timeline
from misspec.core.units import PartialSums
from misspec.estimation.estimate import Estimate
from misspec.inference.covariance.persistence import Persistence, count_spans

Series = Callable[[Block], Array]
"""Gives m values for each of a block's rows, before any weights: shape (m, n)."""


def long_run_sum(sample: Sample, timeline: Timeline, series: Series, block_rows: int) -> Array:
    """The covariance of the series' weighted totals, with no factor for the number of blocks."""
    if (lags := timeline.lags) is None:
        spans = _centred_sums(sample, timeline, series, count_spans(timeline.n_periods), block_rows)
        scale = unit_scale(gram(spans))[:, None]
        correction = Persistence.of(spans * scale).correction(timeline.n_blocks)
        blocks = _centred_sums(sample, timeline, series, timeline.n_blocks, block_rows)
        return gram(correction @ (blocks * scale) / scale)
    if timeline.period_of_row is not None:
        return _Segment.of(*_sums_by(sample, timeline.periods, series, block_rows), lags).total

    def of_block(block: Block) -> _Segment:
        return _Segment.of(block.rows, weighted(series(block), block.multiplier), lags)

    return sample.total(of_block, block_rows).total


def whitened_scores(estimate: Estimate) -> Series:
    """In the basis where the Hessian is the identity, rows that count for little keep their digits."""
    model, theta, root = estimate.model, estimate.theta[None], estimate.inverse_root
    return lambda block: root.T @ model.evaluate(theta, block, 1).scores[0]


def long_run_meat(estimate: Estimate, timeline: Timeline) -> Array:
    """The covariance of the total of `whitened_scores`."""
    return long_run_sum(estimate.sample, timeline, whitened_scores(estimate), estimate.model.hints.block_rows)


def joint_meat(estimates: Sequence[Estimate], timelines: Sequence[Timeline]) -> tuple[Array, float]:
    """`long_run_meat` of several fits side by side, with its degrees of freedom.

    It is from blocks of all their periods if any fit has blocks, and otherwise with the most lags.
    """
    each = [
        _sums_by(
            estimate.sample, timeline.periods, whitened_scores(estimate), estimate.model.hints.block_rows
        )
        for estimate, timeline in zip(estimates, timelines, strict=True)
    ]
    periods = np.unique(np.concatenate([own for own, _ in each]))
    sums = np.vstack(
        [pd.DataFrame(values, columns=own).reindex(columns=periods, fill_value=0.0) for own, values in each]
    )
    lags = [timeline.lags for timeline in timelines if timeline.lags is not None]
    if len(lags) == len(timelines):
        return _bartlett(periods, sums, max(lags)), math.inf

    def in_stretches(count: int) -> Array:
        return np.add.reduceat(sums, np.arange(count) * len(periods) // count, axis=1)

    spans = in_stretches(count_spans(len(periods)))
    scale = unit_scale(gram(spans))[:, None]
    persistence = Persistence.of(spans * scale)
    count = persistence.count_blocks(len(periods))
    return gram(persistence.correction(count) @ (in_stretches(count) * scale) / scale), count - 1


def score_persistence(estimate: Estimate, timeline: Timeline) -> Persistence:
    count, block_rows = count_spans(timeline.n_periods), estimate.model.hints.block_rows
    spans = _centred_sums(estimate.sample, timeline, whitened_scores(estimate), count, block_rows)
    return Persistence.of(spans)


def correction_of_theta(estimate: Estimate, persistence: Persistence, n_blocks: int) -> Array:
    """`Persistence.correction`, from the basis of `whitened_scores` to that of theta."""
    root = estimate.inverse_root
    return root @ persistence.correction(n_blocks) @ root.T @ estimate.hessian


def in_blocks(estimate: Estimate, timeline: Timeline, count: int) -> Estimate:
    """The estimate with blocks of consecutive periods as its clusters."""

    def cut(block: Block) -> Block:
        return replace(block, clusters=timeline.codes(block, count)[:, None]).sorted_by_cluster()

    sample = estimate.sample.map(cut)
    blocks = replace(timeline, lags=None, n_blocks=count)
    return replace(estimate, sample=sample.with_sampling(clusters=("time",), timeline=blocks))


def _centred_sums(sample: Sample, timeline: Timeline, series: Series, count: int, block_rows: int) -> Array:
    """The sums in `count` blocks of time, each less its share of the total."""

    def with_ones(block: Block) -> Array:
        return np.vstack([series(block), np.ones(len(block))])

    sums = _sums_by(sample, lambda block: timeline.codes(block, count), with_ones, block_rows)[1]
    totals: Array = sums.sum(axis=1)
    shares: Array = sums[-1] / totals[-1]
    return sums[:-1] - np.outer(totals[:-1], shares)


def _sums_by(sample: Sample, label: Series, series: Series, block_rows: int) -> tuple[Array, Array]:
    """The labels that occur, in order, and the weighted sums of the rows that have each."""

    def of_block(block: Block) -> PartialSums:
        labels, places = np.unique(label(block), return_inverse=True)
        values = weighted(series(block), block.multiplier)
        return PartialSums([(labels, np.stack([np.bincount(places, each) for each in values]))])

    labels, sums = sample.total(of_block, block_rows).merged()
    return labels, sums


@dataclass(frozen=True, eq=False)
class _Segment:
    """Bartlett's sum within some periods, with their first and last few so that segments can be joined."""

    total: Array
    periods: Array
    values: Array
    lags: int

    @classmethod
    def of(cls, periods: Array, values: Array, lags: int) -> _Segment:
        return cls(_bartlett(periods, values, lags), *_ends(periods, values, lags), lags)

    def __add__(self, later: _Segment) -> _Segment:
        periods, values = np.append(self.periods, later.periods), np.hstack([self.values, later.values])
        within = sum(_bartlett(each.periods, each.values, self.lags) for each in (self, later))
        across = _bartlett(periods, values, self.lags) - within
        return _Segment(self.total + later.total + across, *_ends(periods, values, self.lags), self.lags)


def _ends(periods: Array, values: Array, lags: int) -> tuple[Array, Array]:
    kept = (periods <= periods[0] + lags) | (periods >= periods[-1] - lags)
    return periods[kept], values[:, kept]


def _bartlett(periods: Array, values: Array, lags: int) -> Array:
    """Two periods j apart share lags + 1 - j windows of length lags + 1, so one product does every lag."""
    gaps: Array = np.diff(periods, prepend=periods[0])
    places = gaps.clip(max=lags + 1).cumsum()  # longer gaps are the same
    padded = np.zeros((len(values), places[-1] + 2 * lags + 2))
    padded[:, places + lags + 1] = values
    running = np.cumsum(padded, axis=1)
    return gram(running[:, lags + 1 :] - running[:, : -lags - 1]) / (lags + 1)
