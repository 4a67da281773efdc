"""Draw a sample's units again, in batches that share its rows and differ only in their counts."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from misspec.core.arrays import Array, Seed
from misspec.core.blocks import Block
from misspec.core.executors import run_tasks, using
from misspec.core.poisson_weights import poisson_resampled
from misspec.core.sample import Sample
from misspec.core.shared_units import OwnUnits
from misspec.errors import InferenceError, SpecificationError

PICKS_AT_ONCE = 2**14
"""So few rows are drawn at a time that they stay in the cache, and their memory is used again."""


def seed_sequence(rng: Seed) -> np.random.SeedSequence:
    """A fresh sequence, so that the same `rng` gives the same draws again. A generator is advanced."""
    if isinstance(rng, np.random.SeedSequence):
        return np.random.SeedSequence(rng.entropy, spawn_key=rng.spawn_key)
    if isinstance(rng, np.random.Generator):
        return np.random.SeedSequence(rng.integers(2**63, size=2))
    if rng is not None and not (isinstance(rng, int | np.integer) and rng >= 0):
        raise SpecificationError(f"rng must be a whole number from 0 up or a NumPy Generator, not {rng!r}.")
    return np.random.SeedSequence(rng)


def over_batches[Outcome](
    function: Callable[[np.random.Generator, int], Outcome],
    total: int,
    most: int,
    rng: Seed,
    sample: Sample | None = None,
    executor: Any = None,
) -> Iterator[Outcome]:
    """Yield `function(generator, size)` for batches of at most `most` that add up to `total`, on all cores.

    Each batch has its own generator, so the draws do not depend on the number of threads or workers.
    The work runs on `executor`, or else on that of the `sample` that the function draws from.
    """
    count = -(-total // most)
    sizes = [total // count + (i < total % count) for i in range(count)]

    def run(task: tuple[np.random.SeedSequence, int]) -> Outcome:
        with np.errstate(all="ignore"):
            return function(np.random.default_rng(task[0]), task[1])

    def run_here(task: tuple[np.random.SeedSequence, int]) -> Outcome:
        with using(executor):
            return run(task)

    tasks = list(zip(seed_sequence(rng).spawn(count), sizes, strict=True))
    if sample is not None and sample.is_streamed:  # the workers share the rows of each batch
        return map(run_here, tasks)
    return run_tasks(run, tasks, sample.workers.current() if executor is None and sample else executor)


class Scheme(NamedTuple):
    """How a sample is drawn again, in words."""

    name: str
    notes: tuple[str, ...] = ()


def resampling_scheme(sample: Sample) -> Scheme:
    """Multinomial counts have a fixed total, which takes all the units at once. Poisson weights do not."""
    if not sample.is_streamed:
        return Scheme("resamples")
    note = "The rows are streamed, so the resamples have Poisson weights."
    return Scheme("Poisson-weight resamples", (note,))


def resampled(sample: Sample, rng: np.random.Generator, size: int) -> Sample:
    """Draw the sample's units with replacement, `size` times over."""
    if len(sample.sampling.clusters) > 1:
        raise InferenceError(
            "Rows clustered two ways have no independent units to resample. Cluster one way."
        )
    if sample.is_streamed:
        return poisson_resampled(sample, rng, size)

    def draw(block: Block) -> Block:
        if block.clusters is not None:
            unit = np.unique(block.clusters[:, 0], return_inverse=True)[1]
            return replace(block, cluster_counts=_draw_counts(rng, size, sample.n_units).take(unit, axis=1))
        if block.counts is not None:
            return replace(block, counts=rng.multinomial(sample.nobs, block.counts / sample.nobs, size) * 1.0)
        return replace(block, counts=_draw_counts(rng, size, len(block)))

    return sample.redrawn(draw)


def resampled_among(
    sample: Sample, units: OwnUnits, count: int, rng: np.random.Generator, size: int
) -> Sample:
    """Draw from `count` units, of which the sample has some. The same `rng` gives others the same draws."""
    counts = _draw_counts(rng, size, count)

    def draw(block: Block) -> Block:
        if block.clusters is None:
            return replace(block, counts=counts.take(units.places_of(block.rows), axis=1))
        return replace(block, cluster_counts=counts.take(units.places_of(block.clusters[:, 0]), axis=1))

    return sample.redrawn(draw)


def _draw_counts(rng: np.random.Generator, size: int, n: int) -> Array:
    """How often each of n units occurs in each of `size` resamples."""
    counts = np.empty((size, n))
    group = max(PICKS_AT_ONCE // n, 1)
    for start in range(0, size, group):
        lines = counts[start : start + group]
        picks = rng.integers(n, size=lines.shape)
        picks += n * np.arange(len(lines))[:, None]
        lines[:] = np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape)
    return counts
