"""The sums over independent units that every comparison rests on (Vuong 1989; Golden 1995, eqs. 41-43)."""

import math
from dataclasses import dataclass

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.products import gram
from misspec.core.sample import Sample
from misspec.core.terms import weighted
from misspec.core.timeline import Timeline
from misspec.core.units import Units, total_over_deviations
from misspec.inference.comparison.pair import Pair
from misspec.inference.comparison.rivals import Rivals, differences_and_scores, rows_for
from misspec.inference.covariance.degrees_of_freedom import long_run_df, residual_df
from misspec.inference.covariance.long_run import long_run_sum
from misspec.inference.covariance.two_way import two_way_variance


@dataclass(frozen=True, eq=False)
class Moments:
    lr: float
    """The first log-likelihood minus the second."""
    variance: float
    """Of `lr`: n omega^2."""
    weights: Array
    """If the models' best fits coincide, 2 `lr` is a chi-square with these weights."""
    outers: tuple[Array, Array]
    """Each model's n B, in the basis where its n A is the identity."""
    n_units: int
    df: float
    """How many degrees of freedom the variance is estimated with, going by the number of units."""
    skews: tuple[float, ...]
    """The skewness of `lr`, by each way of forming units."""
    inflation: float
    """With clusters, the jackknife variance of `lr` over `variance`, which overfitting makes too small."""

    @property
    def penalties(self) -> Array:
        """Each model's tr(A^-1 B)."""
        return np.array([np.trace(outer) for outer in self.outers])


def moments_of(pair: Pair, lr: float) -> Moments:
    sample, rivals = pair.sample, pair.rivals
    df: float = residual_df(sample, 1) if sample.sampling.clusters else math.inf
    k, both = len(rivals[0].theta), sum(len(rival.theta) for rival in rivals)
    roots = np.zeros((both, both))
    roots[:k, :k], roots[k:, k:] = (fit.estimate.inverse_root for fit in pair.fits)
    if (timeline := sample.sampling.timeline) is not None:
        products, skews, inflation = _long_run_products(sample, timeline, rivals, lr), (0.0,), 1.0
        df = long_run_df(timeline)
    elif sample.sampling.is_two_way:
        ways = [sample.clustered_by(way) for way in range(3)]
        each, skews, inflations = zip(*(_unit_products(way, rivals, lr, roots) for way in ways), strict=True)
        (first, second, crossed), inflation = each, max(inflations)
        products, df = first + second - crossed, min(residual_df(way, 1) for way in ways)
        products[0, 0] = two_way_variance(first[0, 0], second[0, 0], crossed[0, 0])
    else:
        products, skew, inflation = _unit_products(sample, rivals, lr, roots)
        skews = (skew,)

    values, vectors = np.linalg.eigh(roots.T @ products[1:, 1:] @ roots)
    factor = vectors * np.sqrt(np.maximum(values, 0))
    own, other = factor[:k], factor[k:]
    weights = np.linalg.eigvalsh(gram(own.T) - gram(other.T))
    outers = gram(own), gram(other)
    return Moments(lr, float(products[0, 0]), weights, outers, sample.n_units, df, skews, inflation)


def unit_ratios(pair: Pair) -> tuple[Array, Array, Array]:
    """For each unit, its cluster code or else its row's position, its log-likelihood ratio, and its count."""
    rivals = pair.rivals

    def of_block(block: Block) -> list[Array]:
        units = Units(block)
        keys = block.rows if block.clusters is None else block.clusters[units.starts, 0]
        counts = np.ones(len(keys)) if units.counts is None else units.counts
        return [np.stack([keys, units.sum(differences_and_scores(rivals, block)[:1])[0], counts])]

    keys, ratios, counts = np.hstack(pair.sample.total(of_block, rows_for(rivals)))
    distinct, first, unit = np.unique(keys.astype(int), return_index=True, return_inverse=True)
    return distinct, np.bincount(unit, ratios), counts[first]


def _unit_products(sample: Sample, rivals: Rivals, lr: float, roots: Array) -> tuple[Array, float, float]:
    """The units' sum of v v', where v is the centred ratio and both scores; its skew; and `inflation`."""
    n, is_clustered = sample.n_units, bool(sample.sampling.clusters)
    mean = lr / n if sample.sampling.strata is None else 0.0  # a survey's come centred
    halves = np.repeat([0.5, -0.5], [len(rival.theta) for rival in rivals])

    def measure(block: Block, units: Units) -> tuple[Array]:
        return (units.sum(differences_and_scores(rivals, block)),)

    def products(values: Array, counts: Array | None) -> tuple[Array, Array]:
        values[0] -= mean
        # Without a cluster, a maximum loses its log-likelihood and regains g' (nA)^-1 g / 2.
        lost = values[0] - halves @ (roots.T @ values[1:]) ** 2 if is_clustered else values[0]
        powers = np.stack([values[0] ** 2 * values[0], lost**2, lost])
        return gram(values, counts), weighted(powers, counts).sum(axis=1)

    total, (cubes, squares, lost) = total_over_deviations(sample, measure, products, rows_for(rivals))
    variance = max(total[0, 0], 1e-150)
    inflation = max(float((squares - lost**2 / n) / variance), 1.0)
    if is_clustered and sample.sampling.strata is None:  # a survey's deviations have this factor already
        inflation *= n / (n - 1)
    return total, float(cubes / variance**1.5), inflation


def _long_run_products(sample: Sample, timeline: Timeline, rivals: Rivals, lr: float) -> Array:
    mean = lr / sample.nobs

    def series(block: Block) -> Array:
        values = differences_and_scores(rivals, block)
        values[0] -= mean
        return values

    return long_run_sum(sample, timeline, series, rows_for(rivals))
