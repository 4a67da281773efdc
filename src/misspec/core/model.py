"""The model interface. Every procedure is a function of it, and never asks which model it has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.comparable import LinearForm, Response
from misspec.core.sample import Sample
from misspec.core.terms import Terms
from misspec.errors import InferenceError
from misspec.io.rows import Sampling
from misspec.io.table import Notes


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
    @abstractmethod
    def basis(self) -> Array:
        """Takes `theta` to the user's parameters: shape (k, k)."""

    @property
    @abstractmethod
    def block_rows(self) -> int:
        """How many rows to evaluate at once for one `theta`."""

    @property
    def bounds(self) -> tuple[Array, Array] | None:
        """Open lower and upper bounds on `theta`, infinite where there are none."""
        return None

    @property
    def step_limits(self) -> Array | None:
        """The furthest that each entry of `theta` should move in one step of the search."""
        return None

    @property
    def cannot_simulate(self) -> str | None:
        """Why `simulate` is not available, or None if it is."""
        return "The model has no simulator."

    @property
    def simulates_rows_alone(self) -> bool:
        """Whether `simulate` draws each row without regard to the others, and so can be given any block."""
        return True

    @property
    def has_exact_start(self) -> bool:
        """Whether `start` is already the maximum."""
        return False

    @property
    def has_cheap_gradient(self) -> bool:
        """Whether a pass for the gradient alone costs much less than one with the Hessian."""
        return False

    @property
    def pilot_rows(self) -> int | None:
        """Where each row is much work, how many are enough for the early steps of the search."""
        return None

    @abstractmethod
    def start(self, sample: Sample) -> Array:
        """Where to begin the search."""

    @abstractmethod
    def evaluate(self, theta: Array, block: Block, order: int = 2) -> Terms:
        """The terms of each row at a batch of parameters, shape (R, k).

        Either `theta` or the block's draws may have a batch of 1, which is then shared.
        `order` is the highest derivative that the caller will use.
        """

    def other_starts(self, start: Array) -> Array:
        """Where the likelihood can have several maxima, more places to climb from: shape (S, k)."""
        return np.empty((0, len(start)))

    def loglik_units(self, block: Block) -> Array | float:
        """A change in each row's log-likelihood that matters: 1 for a true density. Infinite if unknown."""
        return np.inf

    def remarks(self, hessian: Array, nobs: int) -> tuple[str, ...]:
        """What the model has to say about a regular maximum with this Hessian."""
        return ()

    def batch_size(self, n_rows: int) -> int:
        """How many data sets of this size to refit at once."""
        return int(np.clip(2**22 // (max(len(self.names), 1) ** 2 * min(n_rows, self.block_rows)), 1, 32))

    def rows_for(self, batch: int) -> int:
        """How many rows to evaluate at once for a batch of this size."""
        return self.block_rows

    def simulate(self, theta: Array, block: Block, rng: np.random.Generator, size: int) -> dict[str, Array]:
        """`size` new responses for each row at one `theta`, as a block's `draws`."""
        raise InferenceError(self.cannot_simulate)

    def reduced(self, theta: Array, moving: Mapping[str, float]) -> "Reduced | None":
        """The model left when the `moving` parameters, each going up (+1) or down (-1), reach a limit.

        None means that they run to infinity with no model there, so that no estimate exists.
        """
        return None

    def response(self, block: Block) -> Response | None:
        """What the likelihood is a probability of. None leaves it among the block's columns, unnamed."""
        return None

    def linear_form(self, block: Block) -> LinearForm | None:
        """The linear predictors, if theta acts through some. They show which models lie inside this one."""
        return None

    @property
    def fixed(self) -> Mapping[str, float]:
        """Settings that a larger model might estimate, with their values here."""
        return {}

    @property
    def dispersions(self) -> tuple[str, ...]:
        """The parameters that only set the spread of the response."""
        return ()

    def is_effect(self, name: str) -> bool:
        """Whether a parameter is one to show first, as an intercept, a cutpoint or a spread is not."""
        return True

    def hint(self, problem: str) -> str:
        """Advice to add to the error for a "non-finite" likelihood, "convergence" or "no maximum"."""
        return ""


@dataclass(frozen=True, eq=False)
class Reduced:
    """What remains of a model whose maximum is on the boundary of its parameters."""

    model: Model
    boundary: Mapping[str, float]
    """The parameters that were removed, and the limits they reached."""
    note: str
    is_reached: Callable[[Sample], bool] = lambda sample: True
    """Whether every row is at the limit. If only some are, there is no estimate."""


@dataclass(frozen=True, eq=False)
class Bound:
    """A model joined to its data, ready to be estimated."""

    model: Model
    sample: Sample
    notes: Notes = ()
    groups: tuple[Any, ...] = ()
    """The levels of `by`, whose codes are the sample's column `GROUP`."""


@runtime_checkable
class Specification(Protocol):
    """What `fit` accepts as a model: anything that can read its own data."""

    def bind(self, data: Any, sampling: Sampling) -> Bound: ...
