"""What a regression family is: one log-density of a few linear predictors."""

import functools
import itertools
import pickle
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from misspec.core.arrays import Array
from misspec.core.frozen import Frozen, signature
from misspec.core.pickling import dumps
from misspec.core.products import Stored
from misspec.errors import SpecificationError, listing, require_choice
from misspec.models.families import FAMILIES, built_in
from misspec.models.families.columns import ColumnRule, column_rule
from misspec.models.families.diagnostics import NullMoments
from misspec.models.families.jets import ORDERS, Jet
from misspec.models.index_terms import IndexTerms, Partials
lazy from misspec.models.families.density import LogDensity

ZERO = np.zeros((1, 1))
"""A derivative that vanishes in every row."""
OTHER_NAMES = {
    "normal": "gaussian",
    "linear": "gaussian",
    "ols": "gaussian",
    "t": "student_t",
    "student": "student_t",
    "negative_binomial": "negbin",
    "beta_binomial": "betabinomial",
}
"""What other programs call a family. An error suggests ours."""


class Boundary(NamedTuple):
    """The simpler family that is left when a parameter goes to one end of its range."""

    family: Family
    at: float = -np.inf
    """Minus infinity for the log of what vanishes, and infinity for that of a precision."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Traits:
    """What only a built-in family needs to say."""

    summary: str = ""
    """The model in the linear predictor eta, for the manual's table."""
    note: str = ""
    """How to read the parameters, shown with each fit."""
    ratios: tuple[str | None, ...] = ()
    """For each linear predictor, what the exponential of a coefficient is, such as "odds ratio"."""
    advice: str = ""
    """What to do when the likelihood has no maximum, or the search finds none."""
    build: Callable[..., Family] | None = None
    """Makes the family for given options of `fit`, which are its parameters. `levels` is always given."""
    limits: Mapping[str, Boundary] = field(default_factory=dict)
    """By the name of the auxiliary parameter, or the prefix of the predictor, that goes to infinity."""
    levels: tuple[str, ...] = ()
    """For a response of several levels, their names. They reach `logpdf` as 0, 1, 2 and so on."""
    varying: tuple[str, ...] = ()
    """The auxiliary parameters that were given formulas, and so became the last linear predictors."""
    uses_jax: bool = False
    """If not, `logpdf` is written with the functions of `special`, whose derivatives are closed forms."""
    derivatives: Callable[..., Iterator[Partials]] | None = None
    """A shortcut that yields all the derivatives, order by order, without the log-density."""
    null_moments: Callable[..., NullMoments] | None = None
    """`null_moments(*predictors)`, where they have a closed form. They make `check` more powerful."""
    neighbours: Mapping[str, str] = field(default_factory=dict)
    """The families to try in its place, each with what is wrong with this one if that fits better."""
    require_mean: Callable[..., None] | None = None
    """`require_mean(*predictors)` raises where the law has no mean."""
    least_squares: bool = False
    """Whether the estimate is the least-squares fit, followed by the log of its residuals' spread."""
    resists_outliers: bool = False
    """Whether far responses lose their pull, so that rows of high leverage can make a second maximum."""


@dataclass(frozen=True, eq=False)
class Family:
    """A regression family of your own, to pass to `fit`.

    Its functions take the linear predictors, then the auxiliary parameters, then any `columns` by name.
    All but `logpdf` get NumPy arrays that broadcast against each other.

    Parameters
    ----------
    name
        What results call it.
    logpdf
        `logpdf(y, *predictors)`, one observation's log-density with all its constants, in jax.numpy.
    auxiliary
        Names of the unbounded parameters that all rows share, such as "log_sigma". The first is the one
        to which `dispersion` of `fit` gives a formula.
    parts
        For each linear predictor, the prefix of its names and the part of `y ~ a | b` that it uses.
    columns
        Names of further columns, each of which `fit` then takes as a keyword. Or a dict from each name to a
        function that marks its allowed values, and the same in words.
    response
        "numbers", or "binary" for any two values, which reach `logpdf` as 0 and 1.
    simulate
        `simulate(rng, *predictors)` draws a response for each entry.
    mean
        `mean(*predictors)` is the expected response.
    cdf
        `cdf(y, *predictors)` is the chance of a response of at most y.
    sf
        `sf(y, *predictors)` is the chance of more than y. It keeps the digits that 1 - `cdf` loses far out.
    guess
        `guess(y)` lists a rough value of each linear predictor in each row. Regressing it gives the start.
    guess_auxiliary
        `guess_auxiliary(y, *linear_predictors)` lists a start for each auxiliary parameter.
    valid, support
        `valid(y)` marks the responses that can be fitted, and `support` says which in words.
    discrete
        Whether `logpdf` is a probability mass.
    censoring
        `censoring(y)` is -1 or 1 where the response is known only to be below or above y, and else 0.
        By default, a column named "event" censors from above where it is 0.
    traits
        For built-in families only.

    Examples
    --------
    >>> import misspec as ms
    >>> import jax.numpy as jnp
    >>> geometric = ms.Family(
    ...     "geometric", lambda y, eta: y * eta - (y + 1) * jnp.logaddexp(0, eta), mean=jnp.exp, discrete=True
    ... )
    >>> ms.fit("mdvis ~ idp", "examples/randhie.csv", geometric).names
    ('Intercept', 'idp')
    """

    name: str
    logpdf: Callable[..., Any]
    _: KW_ONLY
    auxiliary: tuple[str, ...] = ()
    parts: tuple[tuple[str, int], ...] = (("", 0),)
    columns: Collection[str] = ()
    response: Literal["numbers", "binary", "nominal", "ordinal"] = "numbers"
    simulate: Callable[..., Array] | None = None
    mean: Callable[..., Array] | None = None
    cdf: Callable[..., Array] | None = None
    sf: Callable[..., Array] | None = None
    guess: Callable[..., Sequence[Array]] | None = None
    guess_auxiliary: Callable[..., Sequence[float]] | None = None
    valid: Callable[..., Array] | None = None
    support: str = ""
    discrete: bool = False
    censoring: Callable[..., Array] | None = None
    traits: Traits = Traits(uses_jax=True)

    def __post_init__(self) -> None:
        if isinstance(self.auxiliary, str) or isinstance(self.columns, str):
            raise SpecificationError('auxiliary and columns are tuples of names, as in ("log_sigma",).')
        if self.censoring is None and "event" in self.columns:
            object.__setattr__(self, "censoring", _censored_without_event)

    @property
    def rules(self) -> dict[str, ColumnRule]:
        """That of each further column."""
        given = self.columns if isinstance(self.columns, Mapping) else dict.fromkeys(self.columns)
        return {name: column_rule(name, rule) for name, rule in given.items()}

    @property
    def levels(self) -> tuple[str, ...]:
        return self.traits.levels

    @property
    def cutpoint(self) -> str | None:
        """In an ordered model, the name of minus the intercept.

        The auxiliary parameters are the later cutpoints, less this one.
        """
        return "|".join(self.levels[:2]) if self.response == "ordinal" else None

    @property
    def settings(self) -> tuple[str, ...]:
        """The options of `fit` from which it is built."""
        return _parameters_of(self.traits.build) if self.traits.build else ()

    @property
    def options(self) -> tuple[str, ...]:
        """All the options of `fit` that apply to it."""
        options = [*self.columns, *self.settings]
        if self.response != "nominal":
            options.append("offset")
        if self.response == "binary":
            options.append("success")
        if self.auxiliary and not self.cutpoint:
            options += ["dispersion", *self.auxiliary]
        return tuple(dict.fromkeys(options))

    @property
    def limiting(self) -> frozenset[str]:
        """The names of all the families on this one's boundary."""
        limits = [boundary.family for boundary in self.traits.limits.values()]
        return frozenset(name for family in limits for name in (family.name, *family.limiting))

    def __reduce__(self) -> tuple[Any, ...]:
        """Its functions are often closures, which plain pickle refuses. A built-in one stays itself."""
        if self.name in FAMILIES and built_in(self.name) is self:
            return built_in, (self.name,)
        return _unpickled, (dumps(vars(self)),)

    def frozen(self) -> Family:
        """The family as a fit keeps it, out of reach of later changes to what its functions read."""
        if not self.traits.uses_jax:
            return self
        self._check_arguments()
        changes: dict[str, Any] = {
            name: Frozen(each) for name, each in vars(self).items() if _can_change(each)
        }
        if not isinstance(self.logpdf, LogDensity):
            n_predictors = len(self.parts) + len(self.auxiliary)
            changes["logpdf"] = LogDensity(Frozen(self.logpdf), n_predictors, tuple(self.columns))
        return replace(self, **changes)

    def _check_arguments(self) -> None:
        linear = [f"{prefix.rstrip(':')}_eta".lstrip("_") for prefix, _ in self.parts]
        expected = {
            "simulate": ["rng", *linear, *self.auxiliary],
            "mean": [*linear, *self.auxiliary],
            **{role: ["y", *linear, *self.auxiliary] for role in ("cdf", "sf")},
            "guess_auxiliary": ["y", *linear],
            **{role: ["y"] for role in ("guess", "valid", "censoring")},
        }
        for role, arguments in expected.items():
            if (function := getattr(self, role)) is not None and not _takes(
                function, arguments, self.columns
            ):
                raise SpecificationError(
                    f"The {role} of the family {self.name!r} must be a function of "
                    f"({', '.join([*arguments, *self.columns])}). Give it those arguments, used or not."
                )

    def on_parts(self, count: int) -> Family:
        """The family for a formula of `count` parts. The last stands in for any that were left out."""
        if all(part < count for _, part in self.parts):
            return self
        return replace(self, parts=tuple((prefix, min(part, count - 1)) for prefix, part in self.parts))

    def with_formulas(self, parts: Sequence[int]) -> Family:
        """The family in which the first auxiliary parameters are linear predictors, on these parts."""
        if not parts:
            return self
        varying = self.auxiliary[: len(parts)]
        limits = {
            f"{name}:" if name in varying else name: limit for name, limit in self.traits.limits.items()
        }
        return replace(
            self,
            parts=(*self.parts, *((f"{name}:", part) for name, part in zip(varying, parts, strict=True))),
            auxiliary=self.auxiliary[len(parts) :],
            traits=replace(self.traits, varying=varying, limits=limits, least_squares=False),
        )

    def limit(self, name: str) -> Family:
        """One of its limits, with each predictor on the part of the formula that it has here."""
        limit, own = self.traits.limits[name].family, dict(self.parts)
        limit = limit.with_formulas([own[f"{each}:"] for each in limit.auxiliary if f"{each}:" in own])
        parts = tuple((prefix, own[prefix]) for prefix, _ in limit.parts)
        return limit if parts == limit.parts else replace(limit, parts=parts)

    def terms(
        self,
        designs: Sequence[Stored],
        y: Array,
        predictors: Sequence[Array],
        extras: Mapping[str, Array],
        order: int,
    ) -> IndexTerms:
        """The terms of a block."""
        if self.traits.derivatives is not None:
            partials = self.traits.derivatives(y, *predictors, **extras)
            return IndexTerms(designs, lambda: self.logpdf(y, *predictors, **extras), partials)
        if self.traits.uses_jax:
            assert isinstance(self.logpdf, LogDensity)
            expansion = self.logpdf.expansion(y, predictors, extras, order)
        else:
            variables = [Jet.variable(value, j) for j, value in enumerate(predictors)]
            expansion = _expansion(self.logpdf(y, *variables, **extras), len(variables))
        density = next(expansion)
        return IndexTerms(designs, lambda: density, expansion)


def find_family(family: str | Family | None) -> Family:
    if isinstance(family, Family):
        return family
    if family is None:
        raise SpecificationError(f"A formula needs a family. The families are {listing(FAMILIES, most=30)}.")
    if isinstance(family, str) and (name := OTHER_NAMES.get(family.lower())):
        raise SpecificationError(f"There is no family {family!r}. Did you mean {name!r}?")
    require_choice("family", family, FAMILIES)
    return built_in(family)


@functools.lru_cache
def _parameters_of(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(signature(function).parameters)


def _takes(function: Any, arguments: Sequence[str], columns: Collection[str]) -> bool:
    if isinstance(function, np.ufunc):  # which would write its result into a further argument
        return function.nin == len(arguments) and not columns
    try:
        signature(function).bind(*arguments, **dict.fromkeys(columns))
    except TypeError:
        return False
    except ValueError:  # a compiled function need not tell
        pass
    return True


def _can_change(value: Any) -> bool:
    """Whether it is a function, other than a ufunc, a built-in family's or one that is already frozen."""
    function = value.func if isinstance(value, functools.partial) else value
    is_ours = str(getattr(function, "__module__", "")).startswith("misspec.")
    return callable(value) and not is_ours and not isinstance(value, np.ufunc)


def _censored_without_event(y: Array, event: Array, **others: Array) -> Array:
    return 1 - event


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
