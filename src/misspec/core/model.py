"""The model interface. Every procedure is a function of it, and never asks which model it has.

What only some models can do is in `capabilities`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.sample import Sample
from misspec.core.terms import Terms


def _no_other_starts(start: Array, sample: Sample) -> list[Array]:
    return []


def _unknown_units(block: Block) -> float:
    return np.inf


@dataclass(frozen=True, eq=False, kw_only=True)
class SolverHints:
    """How to search and sum efficiently. None of it changes what is estimated."""

    rows_for: Callable[[int], int]
    """How many rows to evaluate at once for a batch of this size."""
    batch_size: Callable[[int], int]
    """How many data sets of this many rows to refit at once."""
    step_limits: Array | None = None
    """The furthest that each entry of theta should move in one step."""
    has_exact_start: bool = False
    """Whether the start is already the maximum."""
    has_cheap_gradient: bool = False
    """Whether a pass for the gradient alone costs much less than one with the Hessian."""
    has_costly_hessian: bool = False
    """Whether it costs so much more that even a small fit should begin without it."""
    row_work: float = 1.0
    """What evaluating or simulating one observation costs, in rows of a regression."""
    pilot_rows: int | None = None
    """Where each row is much work, how many are enough for the early steps."""
    other_starts: Callable[[Array, Sample], list[Array]] = field(default=_no_other_starts)
    """Where the likelihood can have several maxima, more places to climb from."""
    loglik_units: Callable[[Block], Array | float] = field(default=_unknown_units)
    """A change in each row's log-likelihood that matters: 1 for a true density, and infinite if unknown."""
    advice: Mapping[str, str] = field(default_factory=dict)
    """What to add to the error for a "non-finite" likelihood, "convergence" or "no maximum"."""

    @property
    def block_rows(self) -> int:
        return self.rows_for(1)


class Model(ABC):
    """A log-likelihood with k parameters, for blocks of observations.

    `theta` is always in the model's working basis, chosen so that the arithmetic is well conditioned.
    The user's parameters are `basis @ theta`.
    """

    observations: str = "rows"
    """What to call the observations."""

    @property
    @abstractmethod
    def description(self) -> str:
        """One line for headings, such as "poisson: visits ~ age"."""

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]:
        """Of the user's parameters."""

    @property
    def axis_names(self) -> tuple[str, ...]:
        """For each entry of `theta`, the parameter that it adds to those before it."""
        return self.names

    @property
    @abstractmethod
    def basis(self) -> Array:
        """Takes `theta` to the user's parameters: shape (k, k)."""

    def reported_at(self, theta: Array) -> tuple[Array, Array]:
        """The user's parameters, and their gradients in theta."""
        return self.basis @ theta, self.basis

    @property
    def bounds(self) -> tuple[Array, Array] | None:
        """Open lower and upper bounds on `theta`, infinite where there are none."""
        return None

    @property
    @abstractmethod
    def hints(self) -> SolverHints: ...

    @abstractmethod
    def start(self, sample: Sample) -> Array:
        """Where to begin the search."""

    @abstractmethod
    def evaluate(self, theta: Array, block: Block, order: int = 2) -> Terms:
        """The terms of each row at a batch of parameters, shape (R, k).

        Either `theta` or the block's draws may have a batch of 1, which is then shared.
        `order` is the highest derivative that the caller will use.
        """


def dense_batch_size(n_parameters: int, n_rows: int) -> int:
    """How many data sets to refit at once, for a model that forms each row's Hessian."""
    return int(np.clip(2**22 // (max(n_parameters, 1) ** 2 * n_rows), 1, 32))
