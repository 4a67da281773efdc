"""What each state has in its favour at each step: V = [W_1 y ... W_h y] and the features (eqs. 24, 29).

Many sequences are walked together, a step at a time, so memory does not grow with their length.
They are held longest first, so that those still running are always the first n.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.frozen import Frozen, probe_at
from misspec.errors import SpecificationError
from misspec.models.sequence.adjacency import ALL, Adjacency, Columns, Feature

ABSENT = "absent"
"""The block column that marks the states which a short list does not have."""


@dataclass(frozen=True, eq=False)
class Design:
    """The terms in the order of their coefficients, and the rule by which memory changes."""

    n_states: int
    digraphs: tuple[Adjacency, ...]
    features: tuple[Feature, ...]
    first_step: tuple[Feature, ...]
    start: Array
    mu: float | None
    """None if it is estimated."""
    update: Update | None
    no_repeats: bool
    columns: tuple[str, ...]
    """The block columns that are read, other than the sequences themselves."""

    @property
    def terms(self) -> tuple[Adjacency | Feature, ...]:
        return (*self.digraphs, *self.features, *self.first_step)

    @property
    def n_terms(self) -> int:
        return len(self.terms)

    @functools.cached_property
    def spans(self) -> list[slice]:
        """For each row of V, a run of states outside which it is zero."""
        spans = [term.span for term in self.terms]
        return [*spans, ALL] if self.mu is None else spans

    @property
    def is_markov(self) -> bool:
        """Whether the next state depends on nothing but the last."""
        return self.mu == 0 and self.update is None and not self.no_repeats and not self.columns


class Walk:
    """The memories of n sequences, with `depth` derivatives in mu."""

    def __init__(self, design: Design, columns: Columns, n: int, mu: float | Array, depth: int = 0) -> None:
        self.design, self.columns, self.mu = design, columns, mu
        self.update = None if design.update is None else design.update.current()
        h, d = len(design.digraphs), design.n_states
        self.values = np.zeros((n, design.n_terms + (design.mu is None), d))
        """V for each sequence, with a spare last row for the slope of the logits in an estimated mu."""
        self.slopes = np.zeros((depth, n, h, d))
        """The first `depth` derivatives in mu of the digraphs' rows of V."""
        self.barred = np.zeros((n, d)) if design.no_repeats or ABSENT in columns else None
        """Minus infinity for the states that cannot come next."""
        self.memory = np.broadcast_to(design.start, (n, d))
        if self.barred is not None and ABSENT in columns:
            self.barred[columns[ABSENT]] = -np.inf
            self.memory = _within_list(design.start, columns[ABSENT])
        if design.start.any():
            self._drive()
        for j, feature in enumerate(design.features + design.first_step):
            self.values[:, h + j] = feature.of(columns, n, 0)
        self._step = 0

    def reach(self, n: int, last: Array | None) -> None:
        """Go to the next step of the first n sequences, given their last states if there are any."""
        self.values, self.slopes, self.memory = self.values[:n], self.slopes[:, :n], self.memory[:n]
        self.barred = None if self.barred is None else self.barred[:n]
        if last is not None:
            self._take_in(last)

    def _take_in(self, states: Array) -> None:
        design, n, h = self.design, len(states), len(self.design.digraphs)
        self._step += 1
        if self._step == 1:
            self.values[:, h + len(design.features) :] = 0
        for j, feature in enumerate(design.features):
            if feature.covariate is not None:
                self.values[:, h + j] = feature.of(self.columns, n, self._step)
        if self.barred is not None and design.no_repeats:
            self.barred[np.arange(n), states] = -np.inf
        if self.update is not None:
            self.memory = self.update(1.0 * (states[:, None] == np.arange(design.n_states)), self.memory)
            self._drive()
            return
        mu = self.mu[:n, None, None] if isinstance(self.mu, np.ndarray) else self.mu
        drive = self.values[:, :h]
        for order in range(len(self.slopes), 0, -1):
            self.slopes[order - 1] *= mu
            self.slopes[order - 1] += order * self.slopes[order - 2] if order > 1 else drive
        drive *= mu
        for j, digraph in enumerate(design.digraphs):
            drive[:, j] += digraph.leaving(states, self.columns)

    def _drive(self) -> None:
        for j, digraph in enumerate(self.design.digraphs):
            self.values[:, j] = digraph.driven_by(self.memory, self.columns)


def held_for_walking(design: Design, block: Block, lengths: Array) -> tuple[Array, Array, Columns]:
    """The order in which to hold sequences, how many are running at each step, and their columns.

    The lengths are those of the block's rows, perhaps several times over.
    """
    held, running = np.argsort(-lengths, kind="stable"), len(lengths) - np.bincount(lengths).cumsum()[:-1]
    return held, running, {name: block.columns[name][held % len(block)] for name in design.columns}


def _within_list(start: Array, absent: Array) -> Array:
    """A uniform start is spread over the states that a list has."""
    present = start * ~absent
    return present if np.ptp(start) else present * len(start) / (~absent).sum(axis=1, keepdims=True)


@dataclass(frozen=True, eq=False)
class Update:
    """The user's function of one state and one memory, for a row of each per sequence."""

    frozen: Frozen
    takes_rows: bool

    def current(self) -> Callable[[Array, Array], Array]:
        return functools.partial(_updated, self.frozen.current(), self.takes_rows)


def _updated(function: Callable[..., Any], takes_rows: bool, x: Array, y: Array) -> Array:
    if takes_rows:
        return np.asarray(function(x, y.copy()), dtype=float)
    return np.array(list(map(function, x, y.copy(), strict=True)), dtype=float).reshape(x.shape)


def batched_update(function: Callable[..., Any], n_states: int) -> Update:
    """It is given all the rows at once only if that gives the same answer, as `y / y.sum()` would not."""
    rng = np.random.default_rng(0)
    x = 1.0 * (np.array([0, 1, n_states - 1])[:, None] == np.arange(n_states))
    y = rng.random(x.shape) * [[0.1], [1], [10]]
    update = Frozen(function, probe_at(x[1], y[1]))
    try:
        first = update(x[0].copy(), y[0].copy())
    except Exception as error:
        raise SpecificationError(
            f"update(x, y) failed on two arrays of length {n_states:,}, the one-hot state and the memory: "
            f"{error}"
        ) from error
    if np.shape(first) != (n_states,):
        raise SpecificationError(
            f"update(x, y) must return the new memory, of shape ({n_states},), but gave {np.shape(first)}."
        )
    together, one_by_one = (Update(update, takes_rows).current() for takes_rows in (True, False))
    try:
        agrees = all(
            np.array_equal(together(x[:n].copy(), y[:n]), one_by_one(x[:n].copy(), y[:n])) for n in (1, 2, 3)
        )
    except Exception:
        agrees = False
    return Update(update, takes_rows=agrees)
