"""Digraphs and features as the arithmetic reads them: by state code, and scaled so that no weight exceeds 1.

One that differs by sequence keeps what differs in a block column, so that it follows the rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from misspec.core.arrays import Array

Columns = Mapping[str, Array]

MOST_DENSE_CELLS = 2**21
"""A sparse digraph with more pairs of states than this stays sparse."""
ALL = slice(None)
"""The run of all the states."""


class Adjacency(ABC):
    scale: float = 1.0
    """What the user's weights were divided by."""
    span: slice = ALL
    """A run of states outside which no edge ends."""

    @abstractmethod
    def leaving(self, sources: Array, columns: Columns) -> Array:
        """The weights of the edges out of one state in each of the first n sequences, shape (n, d)."""

    def driven_by(self, memory: Array, columns: Columns) -> Array:
        """W y for the memories y of the first n sequences. Both have shape (n, d)."""
        drive = np.zeros(memory.shape)
        for state in np.flatnonzero(memory.any(axis=0)):
            drive += memory[:, state, None] * self.leaving(np.full(len(memory), state), columns)
        return drive


class Shared(Adjacency):
    """The same matrix, indexed [from, to], for all sequences."""

    def __init__(self, matrix: Any) -> None:
        if sparse.issparse(matrix) and matrix.shape[0] ** 2 <= MOST_DENSE_CELLS:
            matrix = matrix.toarray()
        self.scale, self.span = largest(matrix), _span(abs(matrix).sum(axis=0))
        self.matrix = matrix / self.scale

    def leaving(self, sources: Array, columns: Columns) -> Array:
        if isinstance(self.matrix, np.ndarray):
            return self.matrix.take(sources, axis=0)
        return self.matrix[sources].toarray()

    def driven_by(self, memory: Array, columns: Columns) -> Array:
        return memory @ self.matrix


class Chosen(Adjacency):
    """One of a stack of matrices, whose number is in the column."""

    def __init__(self, matrices: Array, column: str) -> None:
        self.scale, self.column = largest(matrices), column
        self.matrices = matrices / self.scale

    def leaving(self, sources: Array, columns: Columns) -> Array:
        return self.matrices[columns[self.column][: len(sources)], sources]


class BetweenItems(Adjacency):
    """A matrix over items, where the column says which item each state holds, or -1 for none."""

    def __init__(self, matrix: Array, column: str) -> None:
        self.scale, self.column = largest(matrix), column
        self.matrix = np.pad(matrix / self.scale, (0, 1))

    def leaving(self, sources: Array, columns: Columns) -> Array:
        items = columns[self.column][: len(sources)]
        return self.matrix[items[np.arange(len(sources)), sources, None], items]


@dataclass(frozen=True, eq=False)
class SameClass(Adjacency):
    """Edges between different states of one class, where the column holds each state's class, or -1."""

    column: str

    def leaving(self, sources: Array, columns: Columns) -> Array:
        rows, classes = np.arange(len(sources)), columns[self.column][: len(sources)]
        own = classes[rows, sources, None]
        same = classes == np.where(own < 0, -2, own)
        same[rows, sources] = False
        return same


@dataclass(frozen=True, eq=False)
class Feature:
    """A number for each state, which enters its logit directly."""

    values: Array | str
    """Shape (d,), or the column that holds them for each sequence."""
    scale: float
    covariate: str | None = None
    """A column that multiplies them: shape (n, steps), whose last step stands for all later ones."""

    @property
    def span(self) -> slice:
        return ALL if isinstance(self.values, str) else _span(self.values)

    def of(self, columns: Columns, n: int, step: int) -> Array:
        """For the first n sequences, at a step counted from 0."""
        values = columns[self.values][:n] if isinstance(self.values, str) else self.values
        if self.covariate is None:
            return values
        by_step = columns[self.covariate]
        return values * by_step[:n, min(step, by_step.shape[1] - 1), None]


def _span(values: Array) -> slice:
    used = np.flatnonzero(values)
    return slice(used[0], used[-1] + 1) if len(used) else ALL


def largest(weights: Any) -> float:
    return float(abs(weights).max()) or 1.0
