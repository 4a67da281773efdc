"""Batches of data sets simulated from a fit, which share its design."""

from dataclasses import replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import simulator_of
from misspec.core.sample import Sample
from misspec.core.stream import STRETCH
from misspec.errors import InferenceError, LimitError
from misspec.estimation.estimate import Estimate

MOST_EXPANDED_CELLS = 200_000_000
"""The most rows times parameters that frequency weights are written out to."""


def batch_size(estimate: Estimate) -> int:
    """How many data sets to refit at once."""
    return estimate.model.hints.batch_size(estimate.sample.batch_rows)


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
            f"The model would simulate independent {estimate.model.observations}, but these are clustered. "
            "Resample the clusters instead."
        )
    if not model.simulates_rows_alone:
        sample.require_table(
            InferenceError(
                "Simulating from this model needs all the rows in memory, but these data are streamed. "
                "Resample the rows instead, or read them into a table."
            )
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

    return sample.redrawn(draw, aligned=True)
