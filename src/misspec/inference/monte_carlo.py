"""Statistics of simulated or resampled data sets that are refitted, and the p-values ranked among them.

There is one rule for failures. The data's own fit did not fail, so a data set whose refit or statistic does
is replaced by a new draw. The number replaced is reported, and the draws end if most of them fail.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from misspec.core.arrays import Array, Seed
from misspec.core.progress import progress
from misspec.core.resampling import over_batches, seed_sequence
from misspec.core.sample import Sample
from misspec.core.tolerances import TIED_STATISTICS
from misspec.errors import InferenceError
from misspec.inference import calibration


@dataclass(eq=False)
class Replicates:
    """As many data sets as have been asked for so far."""

    draw: Callable[[np.random.Generator, int], Array]
    """Draws and refits a batch, and gives a row of statistics for each. Failures are left out, or NaN."""
    seeds: Iterator[Seed]
    """One for each round of draws."""
    batch_size: int
    sample: Sample
    executor: Any = None
    found: list[Array] = field(default_factory=list)
    attempts: int = 0

    def first(self, count: int) -> Array:
        """The statistics of `count` data sets, or of fewer if most refits fail."""
        most = calibration.MOST_ATTEMPTS_PER_DRAW
        while len(self.found) < count and self.attempts < most * count:
            attempts_each = min((self.attempts + 1) / (len(self.found) + 1), most)
            size = math.ceil((count - len(self.found)) * attempts_each)
            batches = over_batches(
                self.draw, size, self.batch_size, next(self.seeds), self.sample, self.executor
            )
            for values in progress(batches, math.ceil(size / self.batch_size), "Refitting"):
                self.found.extend(values[~np.isnan(values).any(axis=1)])
            self.attempts += size
        return np.array(self.found[:count])

    def below(self, observed: Array, count: int) -> Array:
        """The same under a first row for the data, if there are enough to rank it among."""
        statistics = self.first(count)
        if len(statistics) < min(count, calibration.FEWEST_SIMULATIONS):
            raise InferenceError(
                f"Only {len(statistics)} of {self.attempts:,} data sets simulated from the fit had a "
                "maximum, too few to calibrate the test. The sample is too small for this many parameters: "
                "simplify the model or merge rare levels."
            )
        return np.vstack([observed, statistics])

    def notes(self, kind: str = "Simulated data sets") -> tuple[str, ...]:
        n_failed = self.attempts - len(self.found)
        return (f"{kind} with no interior maximum were left out ({n_failed:,} of them).",) if n_failed else ()


def children(rng: Seed) -> Iterator[np.random.SeedSequence]:
    seed = seed_sequence(rng)
    while True:
        yield seed.spawn(1)[0]


def seed_and_children(rng: Seed) -> Iterator[np.random.SeedSequence]:
    seed = seed_sequence(rng)
    return itertools.chain([seed], children(seed))


def rank_pvalue(statistics: Array) -> float:
    """The share of all the data sets whose statistic is at least the first one's."""
    return float(np.mean(statistics >= statistics[0] - TIED_STATISTICS * abs(statistics[0])))
