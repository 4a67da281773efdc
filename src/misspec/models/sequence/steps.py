"""Many steps of a walk side by side, with the step on the last axis, where NumPy works fastest."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from misspec.core.arrays import Array
from misspec.core.threads import stop_if_abandoned
from misspec.models.sequence.adjacency import Columns
from misspec.models.sequence.memory import Design, Walk

STEP_BATCH_CELLS = 2**20
"""How many entries of V to work on at once."""
MOST_KEPT_CELLS = 2**22
"""The limit on the entries of a block's V that are kept from one pass to the next."""


@dataclass(frozen=True, eq=False)
class StepBatch:
    """S steps in all: one from each sequence that is still running, then the next from each, and so on."""

    owners: Array
    """The sequence of each step, shape (S,)."""
    states: Array
    """The state that came next."""
    values: Array
    """Shape (k, d, S). This and the next two are as in `Walk`."""
    slopes: Array
    barred: Array | None = None

    @functools.cached_property
    def places(self) -> Array:
        """Where the states that came next are in a flattened array of shape (d, S)."""
        return self.states.astype(int) * len(self.states) + np.arange(len(self.states))

    def picked(self, by_state: Array) -> Array:
        """From shape (m, d, S) to the entries of the state that came next, shape (m, S)."""
        return by_state.reshape(len(by_state), by_state.shape[1] * len(self.states)).take(self.places, axis=1)

    @functools.cached_property
    def chosen(self) -> Array:
        return self.picked(self.values)

    @functools.cached_property
    def _runs(self) -> tuple[Array, Array]:
        lengths = np.bincount(self.owners)
        return np.argsort(self.owners, kind="stable"), lengths.cumsum() - lengths

    def by_sequence(self, by_step: Array) -> Array:
        order, starts = self._runs
        return np.add.reduceat(by_step.take(order, axis=-1), starts, axis=-1)


def step_batches(walk: Walk, y: Array, running: Array, batch: int = 1) -> Iterator[StepBatch]:
    """Walk along the rows of `y`, which are held longest first."""
    most_steps = STEP_BATCH_CELLS // max(walk.values[0].size * batch + walk.slopes[:, 0].size, 1)
    ends, first = running.cumsum(), 0
    while first < len(running):
        stop_if_abandoned()
        before = ends[first] - running[first]
        last = max(int(ends.searchsorted(before + most_steps, "right")), first + 1)
        held = [np.empty((*now.shape[:-1], ends[last - 1] - before)) for now in _sequence_last(walk)]
        for t in range(first, last):
            walk.reach(n := running[t], y[:n, t - 1] if t else None)
            for steps, now in zip(held, _sequence_last(walk), strict=True):
                steps[..., ends[t] - before - n : ends[t] - before] = now
        states = y[: running[first], first:last].T
        values, slopes, *barred = held
        yield StepBatch(np.nonzero(states >= 0)[1], states[states >= 0], values, slopes, *barred)
        first = last


def _sequence_last(walk: Walk) -> list[Array]:
    barred = [] if walk.barred is None else [walk.barred.T]
    return [walk.values.transpose(1, 2, 0), walk.slopes.transpose(0, 2, 3, 1), *barred]


def kept_step_batches(
    design: Design, columns: Columns, y: Array, running: Array, batch: int
) -> Iterable[StepBatch]:
    """With mu fixed, V is the same at every pass of a search, so that of a small block is kept."""

    def walked() -> Iterator[StepBatch]:
        assert design.mu is not None
        return step_batches(Walk(design, columns, len(y), design.mu), y, running, batch)

    if running.sum() * design.n_terms * design.n_states * batch > MOST_KEPT_CELLS:
        return walked()
    contents = ((each.shape, each.tobytes()) for each in (y, *columns.values()))
    return _kept(_Call((design, *contents), walked))


@dataclass(frozen=True)
class _Call:
    """Blocks are cut anew for each pass, so they are known by their contents."""

    key: Hashable
    walked: Callable[[], Iterator[StepBatch]] = field(compare=False)


@functools.lru_cache(maxsize=4)
def _kept(call: _Call) -> list[StepBatch]:
    return list(call.walked())
