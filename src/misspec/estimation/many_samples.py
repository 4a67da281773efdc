"""Climb the likelihoods of many small samples at once, as a batch in which every column is a draw."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block, product
from misspec.core.model import Model
from misspec.core.sample import Sample
from misspec.core.stream import Stream
from misspec.core.threads import in_parallel
from misspec.core.tolerances import PILOT_DECREMENT, VANISHED_LOGLIK
from misspec.estimation.newton import Ascent, Status, maximise
from misspec.estimation.sums import Sums

MOST_BATCH_ROWS = 2**16
"""How many rows, over all its samples, a batch may have."""
FEWEST_PILOT_ROWS = 256
"""The maximum for fewer could be an odd place to start."""


def typical_start(model: Model, pooled: Sample, n_rows: int) -> Array:
    """The maximum for some rows from all the samples, if there is one. It halves each sample's search."""
    pilot = pooled.thinned(max(n_rows, FEWEST_PILOT_ROWS))
    with np.errstate(all="ignore"):
        start = model.start(pilot)
    ascent = maximise(model, pilot, start[None], tolerance=PILOT_DECREMENT)
    return ascent.theta[0] if ascent.status[0] == Status.CONVERGED else start


def ascents(
    model: Model, names: Sequence[str], samples: Sequence[Sample], start: Array
) -> dict[int, tuple[Ascent, Array]]:
    """By their places, the searches that converged, each with its rows' sum of g g' at the end.

    Any other sample needs a search of its own. `names` are the columns that the model reads.
    """

    def climb(places: list[int]) -> dict[int, tuple[Ascent, Array]]:
        tables = [samples[place].table for place in places]
        batch = _padded(tables, names)
        ascent = maximise(model, batch, np.tile(start, (len(places), 1)), np.arange(len(places)))
        has_vanished = ascent.sums.magnitude < VANISHED_LOGLIK * batch.n_rows * ascent.unit
        done = np.flatnonzero((ascent.status == Status.CONVERGED) & ~has_vanished)
        weights = _in_lines([product(table.weights, table.row_weights) for table in tables])
        with np.errstate(all="ignore"):
            outers = model.evaluate(ascent.theta, batch.table, 1).outer(weights)
        return {places[i]: (_member(ascent, i), outers[i]) for i in done.tolist()}

    sizes = {place: sample.n_rows for place, sample in enumerate(samples)}
    small = {place: size for place, size in sizes.items() if len(start) < size <= model.hints.block_rows}
    batches = list(_batches(small))
    return {place: ascent for found in in_parallel(climb, batches) for place, ascent in found.items()}


def _batches(sizes: dict[int, int]) -> Iterator[list[int]]:
    """Samples of about one size, since the search's tolerances go by the padded length."""
    left = sorted(sizes, key=sizes.__getitem__, reverse=True)
    while left:
        longest = sizes[left[0]]
        batch = [place for place in left[: MOST_BATCH_ROWS // longest] if 2 * sizes[place] > longest]
        left = left[len(batch) :]
        yield batch


def _padded(tables: Sequence[Block], names: Sequence[str]) -> Sample:
    """The first sample is the longest. The others repeat their last row, with a count of zero."""
    first = tables[0]
    counts = _in_lines([table.row_weights for table in tables])
    rows = np.arange(len(first))
    draws = {
        name: np.stack([table.columns[name].take(rows, axis=0, mode="clip") for table in tables])
        for name in names
    }
    return Sample(Stream.of(Block(first.columns, first.rows, counts=counts, draws=draws)))


def _in_lines(weights: Sequence[Any]) -> Array:
    """A line for each sample's weights, which zeros lengthen to the first's."""
    lines = np.zeros((len(weights), len(weights[0])))
    for line, own in zip(lines, weights, strict=True):
        line[: len(own)] = own
    return lines


def _member(ascent: Ascent, place: int) -> Ascent:
    own = slice(place, place + 1)
    arrays = {name: values[own] for name, values in vars(ascent).items() if name != "sums"}
    return replace(ascent, sums=Sums(*(values[own] for values in ascent.sums)), **arrays)
