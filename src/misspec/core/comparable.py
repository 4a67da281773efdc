"""What a model says about itself so that it can be compared with another."""

from collections.abc import Sequence
from dataclasses import dataclass

from misspec.core.arrays import Array


@dataclass(frozen=True, eq=False)
class Response:
    """What the log-likelihoods of a block are log-probabilities, or log-densities, of."""

    name: str
    """As the user wrote it, such as "log(y)"."""
    values: Array
    discrete: bool
    """Whether the likelihood is a probability mass."""
    variables: tuple[str, ...]
    """The columns of the user's table that it is made from."""
    column: str = "y"
    """The block column that holds it."""
    censoring: Array | None = None
    """-1 or 1 where the row says only that the response is below or above its value, and else 0."""
    given: str = ""
    """What the likelihood conditions on and a rival might not, such as "their lengths"."""
    is_quasi: bool = False
    """Whether some values cannot come from the model's distribution."""


@dataclass(frozen=True, eq=False)
class LinearForm:
    """How a model depends on theta, whose first entries are the coefficients of each design in turn."""

    designs: Sequence[Array]
    """For each linear predictor, its transposed design matrix."""
    offset: Array | None
    """What is added to the first predictor."""
    law: str
    limits: frozenset[str]
    """The laws that this one tends to as some parameters go to infinity."""
