"""The independent units of a fit: its rows, its clusters, or runs of a time series."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.sample import Sample, Sum, add_up
from misspec.core.terms import weighted
from misspec.core.units import Units, total_over_units
from misspec.estimation.estimate import Estimate
from misspec.inference.fit import Fit

RUN_PER_LAG = 3
MOST_RUNS = 4096


@dataclass(frozen=True, eq=False)
class Grouping:
    """Which rows depend on each other."""

    estimate: Estimate
    run: int | None = None
    """In a time series, the length of the runs of rows that are taken as units."""

    @classmethod
    def of(cls, fit: Fit, estimate: Estimate) -> "Grouping":
        lags, rows = fit.covariance.lags, fit.estimate.sample.n_rows
        run = None if lags is None else max(RUN_PER_LAG * (lags + 1), rows // MOST_RUNS)
        return cls(estimate, run)

    @property
    def samples(self) -> list[Sample]:
        """Two-way clusters are grouped each way. Adding both variances errs on the safe side."""
        sample = self.estimate.sample
        return (
            [sample.clustered_by(way) for way in (0, 1)] if len(sample.sampling.clusters) == 2 else [sample]
        )

    @functools.cached_property
    def count(self) -> int:
        if self.run:
            return self.estimate.sample.n_rows // self.run
        return min(sample.n_units for sample in self.samples)

    @property
    def name(self) -> str:
        if self.run:
            return f"runs of {self.run:,} rows"
        return "clusters" if self.estimate.sample.sampling.clusters else self.estimate.model.observations

    def labels(self, block: Block) -> Array:
        if self.run:
            return block.rows // self.run
        return block.rows if block.clusters is None else block.clusters[:, 0]

    def total(self, each_row: Callable[[Block], Array], summarise: Callable[..., Sum], rows: int) -> Sum:
        """Add up `summarise(sums, counts)`, where `sums` has the sum of `each_row` within each unit."""
        if not self.run:

            def measure(block: Block, units: Units) -> tuple[Array]:
                return (units.sum(each_row(block)),)

            return add_up(total_over_units(sample, measure, summarise, rows) for sample in self.samples)

        def runs(block: Block) -> _Runs:
            return _Runs(self.labels(block), weighted(each_row(block), block.weights)).merged()

        return summarise(self.estimate.sample.total(runs, rows).merged().sums, None)


@dataclass(frozen=True, eq=False)
class _Runs:
    labels: Array
    sums: Array

    def __add__(self, later: "_Runs") -> "_Runs":
        return _Runs(np.append(self.labels, later.labels), np.concatenate([self.sums, later.sums], axis=-1))

    def merged(self) -> "_Runs":
        starts = np.flatnonzero(np.diff(self.labels, prepend=-1))
        return _Runs(self.labels[starts], np.add.reduceat(self.sums, starts, axis=-1))
