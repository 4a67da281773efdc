"""Resampling for a stream: each unit occurs a Poisson(1) number of times, whatever the others do.

A weight is a hash of the resample's key and the unit's position or code. So it is the same in every pass,
in every block of a cluster, and however the data are divided.
"""

import functools
from dataclasses import replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.sample import Sample
from misspec.core.stream import STRETCH


def poisson_resampled(sample: Sample, rng: np.random.Generator, size: int) -> Sample:
    keys = rng.integers(2**64, size=-(-size // 2), dtype=np.uint64)

    def weights(units: Array) -> Array:
        halves = hashes(keys, units).view(np.uint32).reshape(len(keys), -1, 2)
        return _poisson(halves.transpose(0, 2, 1).reshape(-1, len(units))[:size])

    def of_clusters(block: Block) -> Block:
        assert block.clusters is not None
        codes, unit = np.unique(block.clusters[:, 0], return_inverse=True)
        return replace(block, cluster_counts=weights(codes).take(unit, axis=1))

    def of_repeats(stretch: Block) -> Block:
        assert stretch.counts is not None
        own = np.random.default_rng([int(keys[0]), stretch.rows[0] // STRETCH])
        return replace(stretch, counts=own.poisson(stretch.counts, (size, len(stretch))) * 1.0)

    if sample.sampling.clusters:
        return sample.redrawn(of_clusters)
    if sample.has_counts:
        return sample.redrawn(of_repeats, aligned=True)
    return sample.redrawn(lambda block: replace(block, counts=weights(block.rows)))


def hashes(keys: Array, counters: Array) -> Array:
    """SplitMix64 (Steele, Lea and Flood 2014) for each key, at any places in its sequence."""
    bits = keys[:, None] + counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


def _poisson(bits: Array) -> Array:
    """Invert the distribution function at uniform 32-bit integers."""
    counts = np.zeros(bits.shape, dtype=np.uint8)
    for threshold in _thresholds():
        if not (beyond := bits > threshold).any():
            break
        counts += beyond
    return counts.astype(float)


@functools.cache
def _thresholds() -> Array:
    masses = np.exp(-1) * np.cumprod([1, *(1 / np.arange(1, 16))])
    return (np.minimum(np.cumsum(masses), 1) * (2**32 - 1)).astype(np.uint32)
