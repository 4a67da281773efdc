"""Many steps of a walk side by side, with the step on the last axis, where NumPy works fastest."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from misspec.arrays import Array
from misspec.data.threads import stop_if_abandoned
from misspec.models.sequence.links import Columns
from misspec.models.sequence.memory import Design, Walk
from misspec.models.sequence.recent import Recent

MOST_CELLS = 3 * 2**19
PIECE = 512

_recent = Recent()


@dataclass(frozen=True, eq=False)
class Stretch:
    """S steps in all: `lengths[i]` consecutive ones from each sequence i that is still running."""

    lengths: Array
    states: Array
    """The state that came next, shape (S,)."""
    values: Array
    """Shape (k, d, S). This and the next two are as in `Walk`."""
    slopes: Array
    barred: Array | None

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

    def by_sequence(self, by_step: Array) -> Array:
        return np.add.reduceat(by_step, self.lengths.cumsum() - self.lengths, axis=-1)


def stretches(walk: Walk, y: Array, running: Array, batch: int = 1) -> Iterator[Stretch]:
    """Walk along the rows of `y`, which are held longest first."""
    most_steps = MOST_CELLS // max(walk.values[0].size * batch + walk.slopes[:, 0].size, 1)
    ends, first = running.cumsum(), 0
    while first < len(running):
        last = max(int(ends.searchsorted(ends[first] - running[first] + most_steps, "right")), first + 1)
        stop_if_abandoned()
        states = y[: running[first], first:last]
        lengths = np.count_nonzero(states >= 0, axis=1)
        starts, size = lengths.cumsum() - lengths, lengths.sum()
        held = [np.empty((size, *now.shape[1:])) for now in _by_sequence(walk)]
        for t in range(first, last):
            walk.reach(n := running[t], y[:n, t - 1] if t else None)
            for steps, now in zip(held, _by_sequence(walk), strict=True):
                steps[starts[:n] + (t - first)] = now
        values, slopes, *barred = map(_steps_last, held)
        yield Stretch(lengths, states[states >= 0], values, slopes, barred[0] if barred else None)
        first = last


def _by_sequence(walk: Walk) -> list[Array]:
    return [walk.values, walk.slopes.swapaxes(0, 1), *([] if walk.barred is None else [walk.barred])]


def _steps_last(steps: Array) -> Array:
    """Transposed a piece at a time, which stays in the cache."""
    turned = np.empty((*steps.shape[1:], len(steps)))
    for start in range(0, len(steps), PIECE):
        turned[..., start : start + PIECE] = np.moveaxis(steps[start : start + PIECE], 0, -1)
    return turned


def fixed_stretches(
    design: Design, columns: Columns, y: Array, running: Array, batch: int
) -> Iterable[Stretch]:
    """With mu fixed, V is the same at every pass of a search, so that of a small block is kept."""

    def walked() -> Iterator[Stretch]:
        assert design.mu is not None
        return stretches(Walk(design, columns, len(y), design.mu), y, running, batch)

    if running.sum() * design.n_terms * design.n_states * batch > MOST_CELLS:
        return walked()
    return _recent.get(design, (y, *columns.values()), lambda: list(walked()))
