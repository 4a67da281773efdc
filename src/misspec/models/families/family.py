"""What a regression family is: one log-density of a few linear predictors."""

import functools
import itertools
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

import numpy as np

from misspec.core.arrays import Array
from misspec.core.frozen import Frozen
from misspec.core.products import Stored
from misspec.errors import SpecificationError, listing
from misspec.models.families.density import LogDensity
from misspec.models.families.jets import ORDERS, Jet
from misspec.models.index_terms import IndexTerms, Partials

ResponseKind = Literal["numbers", "binary", "nominal", "ordinal"]
ZERO = np.zeros((1, 1))


@dataclass(frozen=True, eq=False)
class Family:
    """A regression family.

    Its functions take the linear predictors, then the auxiliary parameters, then any `columns` by name.
    All are arrays that broadcast against each other.
    """

    name: str
    logpdf: Callable[..., Any]
    """`logpdf(y, *predictors)`, one observation's log-density with all its constants, in jax.numpy."""
    _: KW_ONLY
    auxiliary: tuple[str, ...] = ()
    """Names of the unbounded parameters that all rows share, such as "log_sigma"."""
    parts: tuple[tuple[str, int], ...] = (("", 0),)
    """For each linear predictor, the prefix of its names and the part of `y ~ a | b` that it uses."""
    columns: tuple[str, ...] = ()
    """Options of `fit` that name a further column: "trials" or "event"."""
    response: ResponseKind = "numbers"
    """A "binary" response may be any two values, and reaches `logpdf` as 0 and 1."""
    simulate: Callable[..., Array] | None = None
    """`simulate(rng, *predictors)` draws a response for each entry, in NumPy."""
    mean: Callable[..., Array] | None = None
    """`mean(*predictors)` is the expected response, or the probability of each level on a last axis."""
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
    censoring: Callable[..., Array] | None = None
    """`censoring(y)` is -1 or 1 where the response is known only to be below or above y, and else 0."""
    limits: Mapping[str, "Family"] = field(default_factory=dict)
    """What is left when an auxiliary parameter, or the predictor with a prefix, goes to minus infinity."""
    advice: str = ""
    """What to do when the likelihood has no maximum."""
    note: str = ""
    """How to read the parameters, shown with each fit."""
    levels: tuple[str, ...] = ()
    """For a response of several levels, their names. They reach `logpdf` as 0, 1, 2 and so on."""
    cutpoint: str | None = None
    """A name for minus the intercept. The auxiliary parameters are then later cutpoints, less this one."""
    uses_jax: bool = True
    """If not, `logpdf` is written with the functions of `special`, whose derivatives are closed forms."""
    derivatives: Callable[..., Iterator[Partials]] | None = None
    """A shortcut that yields all the derivatives, order by order, without the log-density."""
    least_squares: bool = False
    """Whether the estimate is the least-squares fit, followed by the log of its residuals' spread."""

    def __post_init__(self) -> None:
        if isinstance(self.auxiliary, str) or isinstance(self.columns, str):
            raise SpecificationError('auxiliary and columns are tuples of names, as in ("log_sigma",).')
        if unknown := set(self.columns) - {"trials", "event"}:
            raise SpecificationError(
                f"A family's columns can be 'trials' and 'event', not {listing(unknown)}."
            )

    @property
    def options(self) -> tuple[str, ...]:
        """The options of `fit` that apply to it."""
        return ("offset", *self.columns, *["success"] * (self.response == "binary"))

    @property
    def limiting(self) -> frozenset[str]:
        """The names of all the families on this one's boundary."""
        return frozenset(name for family in self.limits.values() for name in (family.name, *family.limiting))

    def __reduce__(self) -> tuple[Any, ...]:
        """Its functions are often closures, which plain pickle refuses. A built-in one stays itself."""
        import cloudpickle

        from misspec.models.families import FAMILIES, find_family

        if FAMILIES.get(self.name) is self:
            return find_family, (self.name,)
        return _unpickled, (cloudpickle.dumps(vars(self)),)

    def frozen(self) -> "Family":
        """The family as a fit keeps it, out of reach of later changes to what its functions read."""
        changes: dict[str, Any] = {
            name: Frozen(value) for name, value in vars(self).items() if _can_change(value)
        }
        if self.uses_jax and self.derivatives is None:
            logpdf = self.logpdf.frozen if isinstance(self.logpdf, LogDensity) else changes.get("logpdf")
            n_predictors = len(self.parts) + len(self.auxiliary)
            changes["logpdf"] = LogDensity(logpdf or Frozen(self.logpdf), n_predictors, self.columns)
        if (limits := {name: family.frozen() for name, family in self.limits.items()}) != self.limits:
            changes["limits"] = limits
        return replace(self, **changes) if changes else self

    def on_parts(self, count: int) -> "Family":
        """The family for a formula of `count` parts. The last stands in for any that were left out."""
        if all(part < count for _, part in self.parts):
            return self
        return replace(self, parts=tuple((prefix, min(part, count - 1)) for prefix, part in self.parts))

    def terms(
        self,
        designs: Sequence[Stored],
        y: Array,
        predictors: Sequence[Array],
        extras: Mapping[str, Array],
        order: int,
    ) -> IndexTerms:
        """The terms of a block."""
        if self.derivatives is not None:
            partials = self.derivatives(y, *predictors, **extras)
            return IndexTerms(designs, lambda: self.logpdf(y, *predictors, **extras), partials)
        if isinstance(self.logpdf, LogDensity):
            expansion = self.logpdf.expansion(y, predictors, extras, order)
        else:
            variables = [Jet.variable(value, j) for j, value in enumerate(predictors)]
            expansion = _expansion(self.logpdf(y, *variables, **extras), len(variables))
        density = next(expansion)
        return IndexTerms(designs, lambda: density, expansion)


@dataclass(frozen=True, eq=False)
class Template:
    """A family that is complete only once it has its options, or the levels of its response."""

    name: str
    build: Callable[..., Family]
    """Takes the `options` that were given, other than the offset. `levels` is always given."""
    options: tuple[str, ...]
    response: ResponseKind = "numbers"


def _can_change(value: Any) -> bool:
    """Whether it is a function, other than a ufunc, a built-in family's or one that is already frozen."""
    function = value.func if isinstance(value, functools.partial) else value
    is_ours = str(getattr(function, "__module__", "")).startswith("misspec.")
    return callable(value) and not is_ours and not isinstance(value, np.ufunc)


def _unpickled(fields: bytes) -> Family:
    return Family(**pickle.loads(fields))


def _expansion(jet: Jet, count: int) -> Iterator[Any]:
    """The value and then each order of derivatives, with every first and second one present."""
    yield jet.value
    shape = jet.value.shape
    for order in ORDERS:
        partials = {
            key: value if value.shape == shape else np.broadcast_to(value, shape)
            for key, value in jet.partials(order).items()
        }
        pairs = itertools.combinations_with_replacement(range(count), 2)
        yield dict.fromkeys(pairs, ZERO) | partials if order == 2 else partials
