"""What a regression family is: one log-density of a few linear predictors."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
import scipy.special

from misspec.arrays import Array
from misspec.models.autodiff import elementwise_derivatives
from misspec.models.index import IndexTerms, Partials


@dataclass(frozen=True, eq=False)
class Family:
    """A regression family.

    Its functions take the linear predictors, then the auxiliary parameters, then any `columns` by name.
    All are arrays that broadcast against each other.
    """

    name: str
    logpdf: Callable[..., Any]
    """`logpdf(y, *predictors)`, with all its constants, written in jax.numpy."""
    _: KW_ONLY
    auxiliary: tuple[str, ...] = ()
    """Names of the unbounded parameters that all rows share, such as "log_sigma"."""
    parts: tuple[tuple[str, int], ...] = (("", 0),)
    """For each linear predictor, the prefix of its names and the part of `y ~ a | b` that it uses."""
    columns: tuple[str, ...] = ()
    """Options of `fit` that name a further column, such as "trials"."""
    simulate: Callable[..., Array] | None = None
    """`simulate(rng, *predictors)` draws a response for each entry, in NumPy."""
    mean: Callable[..., Array] | None = None
    """`mean(*predictors)` is the expected response."""
    guess: Callable[..., Sequence[Array]] | None = None
    """`guess(y)` is a rough value of each linear predictor in each row. Regressing it gives the start."""
    guess_auxiliary: Callable[..., Sequence[float]] | None = None
    """`guess_auxiliary(y, *linear_predictors)` starts the auxiliary parameters, which are otherwise 0."""
    valid: Callable[..., Array] | None = None
    """`valid(y)` marks the responses that can be fitted."""
    support: str = ""
    """The valid responses in words."""
    discrete: bool = False
    """Whether `logpdf` is a probability mass."""
    limits: Mapping[str, "Family"] = field(default_factory=dict)
    """The family that remains when the named auxiliary parameter goes to minus infinity."""
    derivatives: Callable[..., Iterator[Partials]] | None = None
    """Closed forms, yielded order by order. With them `logpdf` must also take NumPy arrays."""
    orthogonal: bool = False
    """Whether the coefficients' estimate is the same at every value of the auxiliary parameters."""

    def terms(
        self,
        designs: Sequence[Array],
        y: Array,
        predictors: Sequence[Array],
        extras: Mapping[str, Array],
        order: int,
    ) -> IndexTerms:
        """The terms of a block. JAX supplies whatever has no closed form, and is imported only then."""
        automatic = elementwise_derivatives(self.logpdf, y, predictors, extras, order)
        if self.derivatives is None:
            density = next(automatic)
            return IndexTerms(designs, lambda: density, automatic, self.orthogonal)
        partials = _continued(self.derivatives(y, *predictors, **extras), automatic)
        return IndexTerms(designs, lambda: self.logpdf(y, *predictors, **extras), partials, self.orthogonal)


def _continued(closed_forms: Iterator[Partials], automatic: Iterator[Any]) -> Iterator[Partials]:
    given = 0
    for partials in closed_forms:
        given += 1
        yield partials
    yield from itertools.islice(automatic, given + 1, None)


def libraries(*values: Any) -> tuple[Any, Any]:
    """The array and special-function modules for these values, so that one density serves NumPy and JAX."""
    if all(isinstance(value, np.ndarray | np.generic | float) for value in values):
        return np, scipy.special
    import jax.numpy
    import jax.scipy.special

    return jax.numpy, jax.scipy.special


def log_expit(x: Any) -> Any:
    """log(1 / (1 + exp(-x))), accurate in both tails."""
    xp, _ = libraries(x)
    if xp is np:
        return np.minimum(x, 0) - np.log1p(np.exp(-np.abs(x)))  # faster than logaddexp, but kinked for JAX
    return -xp.logaddexp(0.0, -x)
