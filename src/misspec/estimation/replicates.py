"""Batches of data sets like the sample: resampled, or simulated from a fit. Neither copies the design."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from misspec.core.arrays import Array, Seed
from misspec.core.blocks import Block
from misspec.core.capabilities import simulator_of
from misspec.core.executors import run_tasks, using
from misspec.core.sample import Sample
from misspec.core.stream import STRETCH, Streamed
from misspec.errors import InferenceError, LimitError, SpecificationError
from misspec.estimation.estimate import Estimate
from misspec.estimation.poisson_weights import poisson_resampled, poisson_runs

Outcome = TypeVar("Outcome")

MOST_EXPANDED_CELLS = 200_000_000
WIDE_BATCHES_FROM = 2**19


def seed_sequence(rng: Seed) -> np.random.SeedSequence:
    """A fresh sequence, so that the same `rng` gives the same draws again. A generator is advanced."""
    if isinstance(rng, np.random.SeedSequence):
        return np.random.SeedSequence(rng.entropy, spawn_key=rng.spawn_key)
    if isinstance(rng, np.random.Generator):
        return np.random.SeedSequence(rng.integers(2**63, size=2))
    if rng is not None and not (isinstance(rng, int | np.integer) and rng >= 0):
        raise SpecificationError(f"rng must be a whole number from 0 up or a NumPy Generator, not {rng!r}.")
    return np.random.SeedSequence(rng)


def batch_size(estimate: Estimate) -> int:
    """How many data sets to refit at once. A long stream takes many, since each batch reads it anew."""
    sample = estimate.sample
    is_long_stream = sample.is_streamed and sample.n_rows > WIDE_BATCHES_FROM
    return estimate.model.hints.batch_size(2**12 if is_long_stream else sample.n_rows)


def over_batches(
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


def resampled(sample: Sample, rng: np.random.Generator, size: int) -> Sample:
    """Draw the sample's units with replacement, `size` times over."""
    if len(sample.sampling.clusters) > 1:
        raise InferenceError(
            "Rows clustered two ways have no independent units to resample. Cluster one way."
        )
    if isinstance(sample, Streamed):
        return poisson_resampled(sample, rng, size)

    def draw(block: Block) -> Block:
        if block.clusters is not None:
            unit = np.unique(block.clusters[:, 0], return_inverse=True)[1]
            return replace(block, cluster_counts=_draw_counts(rng, size, sample.n_units).take(unit, axis=1))
        if block.counts is not None:
            return replace(block, counts=rng.multinomial(sample.nobs, block.counts / sample.nobs, size) * 1.0)
        return replace(block, counts=_draw_counts(rng, size, len(block)))

    return sample.map(draw)


def block_resampled(sample: Sample, length: int, rng: np.random.Generator, size: int) -> Sample:
    """Draw runs of `length` consecutive rows, which wrap round so that every row is equally likely."""
    if isinstance(sample, Streamed):
        return poisson_runs(sample, length, rng, size)

    def draw(block: Block) -> Block:
        n = len(block)
        starts = rng.integers(n, size=(size, -(-n // length), 1))
        return replace(block, counts=_tally(((starts + np.arange(length)) % n).reshape(size, -1)[:, :n]))

    return sample.map(draw)


def expanded(estimate: Estimate) -> Estimate:
    """The same estimate with repeated rows written out, as each repeat needs its own simulated response."""
    sample = estimate.sample
    if not sample.has_counts:
        return estimate
    if sample.nobs * len(estimate.theta) > MOST_EXPANDED_CELLS:
        raise LimitError(
            f"The frequency weights stand for {sample.nobs:,} observations, and at most "
            f"{MOST_EXPANDED_CELLS // len(estimate.theta):,} can be simulated. Resample them instead."
        )

    def repeat(block: Block) -> Block:
        assert block.counts is not None
        return replace(block.take(np.repeat(np.arange(len(block)), block.counts.astype(int))), counts=None)

    return replace(estimate, sample=sample.map(repeat))


def simulated(estimate: Estimate, rng: np.random.Generator, size: int) -> Sample:
    """Draw `size` new responses for each row of an `expanded` estimate, keeping all else fixed."""
    model, sample = simulator_of(estimate.model), estimate.sample
    assert not sample.has_counts
    if sample.sampling.clusters:
        raise InferenceError(
            "The model would simulate independent rows, but these are clustered. Resample the clusters "
            "instead."
        )
    if sample.is_streamed and not model.simulates_rows_alone:
        raise InferenceError(
            "Simulating from this model needs all the rows in memory, but these data are streamed. Resample "
            "the rows instead, or read them into a table."
        )
    theta, key = estimate.theta, int(rng.integers(2**63))

    def draws(stretch: Block) -> dict[str, Array]:
        """Each stretch has its own generator, so that the draws do not depend on how the rows are stored."""
        return model.simulate(theta, stretch, np.random.default_rng([key, stretch.rows[0] // STRETCH]), size)

    def draw(block: Block) -> Block:
        first, *others = map(draws, block.stretches(STRETCH) if model.simulates_rows_alone else [block])
        joined = {
            name: np.concatenate([first[name], *(o[name] for o in others)], 1) for name in first if others
        }
        return replace(block, draws=joined or first)

    return sample.redrawn(draw, aligned=True) if isinstance(sample, Streamed) else sample.map(draw)


def _draw_counts(rng: np.random.Generator, size: int, n: int) -> Array:
    return _tally(rng.integers(n, size=(size, n)))


def _tally(picks: Array) -> Array:
    """How often each row occurs in each line of `picks`."""
    size, n = picks.shape
    counts = np.empty((size, n))
    group = max(2**15 // n, 1)  # as many lines as keep the tally in the cache
    for start in range(0, size, group):
        lines = picks[start : start + group]
        lines += n * np.arange(len(lines))[:, None]
        counts[start : start + group] = np.bincount(lines.ravel(), minlength=lines.size).reshape(lines.shape)
    return counts
