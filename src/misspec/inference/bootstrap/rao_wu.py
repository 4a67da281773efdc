"""The bootstrap of a survey (Rao and Wu 1988; Rao, Wu and Yue 1992)."""

from dataclasses import replace

import numpy as np

from misspec.core.blocks import Block
from misspec.core.sample import Sample
from misspec.core.strata import Strata


def rao_wu_resampled(sample: Sample, strata: Strata, rng: np.random.Generator, size: int) -> Sample:
    """Draw n - 1 of each stratum's n PSUs, and rescale the weights so that totals vary as the design says."""
    stratum = np.repeat(np.arange(len(strata.sizes)), strata.sizes - 1)  # of each draw
    first_psus = np.cumsum(strata.sizes) - strata.sizes
    sizes, first = strata.sizes[stratum], first_psus[stratum]
    counts = np.empty((size, len(strata.of_psu)), dtype=np.uint8)
    for line in counts:
        line[:] = np.bincount(first + rng.integers(sizes), minlength=len(line))
    spread = np.sqrt(1 - strata.fractions)

    def draw(block: Block) -> Block:
        assert block.clusters is not None
        codes = block.clusters[:, 0]
        own = strata.of_psu[codes]
        change = strata.reweighting[own] * counts.take(codes, axis=1) - 1
        return replace(block, cluster_counts=1 + spread[own] * change)

    return sample.redrawn(draw)
